"""The conversion of a clip's pixels to the input of a frame encoder."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Real
from ml_collections import ConfigDict

PIXEL_KEYS = frozenset({"model.normalise", "model.subtract_median"})
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_MAX_MEDIAN_FRAMES = 7
_SLICE_COUNT = 8  # It divides `data.size`.
_MIN_DEVIATION = 0.04  # Limits the amplification of noise in a uniform clip.


def prepare_pixels(
    frames: Real[Array, "batch time size size 3"], config: ConfigDict, dtype: Any
) -> Float[Array, "batch*time size size 3"]:
    """Return `frames` in `dtype` as one batch of images, as the `PIXEL_KEYS` of `config` select."""
    if config.model.subtract_median:
        frames = subtract_median_frame(frames)
    return lax.collapse(normalise_frames(frames, config.model.normalise).astype(dtype), 0, 2)


def subtract_median_frame(
    frames: Real[Array, "batch time size size 3"],
) -> Float[Array, "batch time size size 3"]:
    """Replace what is static in each clip of `frames`, such as clothes and face, with mid-grey.

    The median is that of an odd number of evenly spaced frames, up to `_MAX_MEDIAN_FRAMES`.
    """
    frame_count = frames.shape[1]
    rank = min(frame_count - 1, _MAX_MEDIAN_FRAMES) // 2
    indices = np.linspace(0, frame_count - 1, 2 * rank + 1).round().astype(int)
    # A partial selection sort is elementwise, and so much faster than XLA's sort of short rows.
    values = [frames[:, index] for index in indices]
    for _ in range(rank + 1):
        median = values.pop()
        for index, value in enumerate(values):
            values[index] = jnp.minimum(median, value)
            median = jnp.maximum(median, value)
    return frames.astype(jnp.float32) - lax.optimization_barrier(median)[:, None] + 128


def normalise_frames(
    frames: Real[Array, "batch time size size 3"], statistics: str
) -> Float[Array, "batch time size size 3"]:
    """Standardise `frames` by the `statistics` of "imagenet", or of each "clip"."""
    # The last axis is a full row, since three channels would not fill the vector units.
    rows = frames.reshape(len(frames), _SLICE_COUNT, -1, frames.shape[3] * 3)
    mean = 255 * jnp.array([IMAGENET_MEAN])
    deviation = 255 * jnp.array([IMAGENET_STD])
    if statistics == "clip":
        mean = _compute_channel_means(rows, exponent=1)
        variance = (_compute_channel_means(rows, exponent=2) - mean**2).mean(axis=1, keepdims=True)
        deviation = jnp.broadcast_to(
            jnp.sqrt(jnp.maximum(variance, 0)) + 255 * _MIN_DEVIATION, mean.shape
        )
    mean, scale = (jnp.tile(x, frames.shape[3])[:, None, None] for x in (mean, 1 / deviation))
    return ((rows - mean) * scale).reshape(frames.shape)


def _compute_channel_means(
    rows: Real[Array, "batch slices rows size*3"], exponent: int
) -> Float[Array, "batch 3"]:
    """Average `rows` to the power of `exponent`. Adding slices first avoids a float32 copy."""
    total: Any = sum(rows[:, i].astype(jnp.float32) ** exponent for i in range(_SLICE_COUNT))
    return total.mean(axis=1).reshape(len(rows), -1, 3).mean(axis=1) / _SLICE_COUNT
