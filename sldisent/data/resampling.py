"""Frame times, and resampling to another frame rate, for NumPy and JAX arrays."""

import math

import numpy as np
from jaxtyping import Float, Int

from sldisent.io.video import DEFAULT_FPS, MAX_CLIP_SECONDS
from sldisent.ops.padded_arrays import (
    AnyArray,
    compute_nanmedian,
    create_indices,
    get_namespace,
    is_statically_true,
    search_sorted,
)

TIME_RESOLUTION = 1e-4  # Times are rounded to this, so a file and an array of its frames agree.
# The padded result for JAX arrays holds a clip of at least this rate, or of at most this duration.
_MIN_PADDED_FPS = 5
_MIN_PADDED_SECONDS = 20


def compute_clip_times(times: Float[AnyArray, " frames"]) -> Float[AnyArray, " frames"]:
    """Return `times` relative to the first one, rounded to `TIME_RESOLUTION`."""
    ticks = get_namespace(times).round((times.astype(float) - times[0]) / TIME_RESOLUTION)
    return (ticks * TIME_RESOLUTION).astype(np.float32)


def resample_frame_indices(
    times: Float[AnyArray, " frames"], fps: float
) -> Int[AnyArray, " positions"]:
    """Return the frame displayed at the midpoint of each 1 / `fps` seconds; all frames for 0.

    If `times` is a JAX array, it may be padded with NaN, and the result is padded with -1.
    """
    xp = get_namespace(times)
    frame_count = (~xp.isnan(times)).sum()
    if not fps or is_statically_true(frame_count == 1):
        return create_indices(frame_count, times.shape[0])
    duration = (times[frame_count - 1] + compute_nanmedian(xp.diff(times))).astype(float)
    rate = max(fps, DEFAULT_FPS)
    midpoint_count = xp.fmax(1, xp.round(duration * rate))
    count = xp.where(frame_count == 1, 1, xp.maximum(1, xp.round(midpoint_count * fps / rate)))
    indices = create_indices(count, _compute_capacity(times, fps))
    # A lower rate subsamples the midpoints, since its own could fall on frame boundaries.
    positions = xp.minimum(xp.floor((indices + 0.5) * rate / fps), midpoint_count - 1)
    frames = search_sorted(times, (positions + 0.5) / rate - 2 * TIME_RESOLUTION)
    return xp.where(indices >= 0, frames, -1)


def _compute_capacity(times: Float[AnyArray, " frames"], fps: float) -> int | None:
    """Return the padded length of a clip at `fps`, or None for NumPy `times`."""
    if get_namespace(times) is np:
        return None
    from jax.core import max_dim, min_dim

    seconds = max_dim(times.shape[0] // _MIN_PADDED_FPS, _MIN_PADDED_SECONDS)
    return math.ceil(fps) * (min_dim(seconds, MAX_CLIP_SECONDS) + 1)
