"""Random transforms of frames, on the device. All frames of a clip share one sample."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Real, UInt8
from ml_collections import ConfigDict

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_GREYSCALE_PROBABILITY = 0.2
_ASPECT_RATIO_RANGE = (0.75, 1.3)
_ANISOTROPY = 0.3  # The zoom of one axis, relative to the zoom of both.


def draw_values(key: PRNGKeyArray, *counts: int) -> list[Float[Array, " count"]]:
    """Return an array of uniform values from -1 to 1 for each of `counts`.

    They come from one draw, since each use of a key adds most of a second to compilation on a CPU.
    """
    values = jax.random.uniform(key, (sum(counts),), minval=-1)
    return jnp.split(values, np.cumsum(counts)[:-1])


def select_integer(value: Float[Array, "*shape"], count: Int[Array, "*shape"] | int) -> Array:
    """Map a `value` of `draw_values` to a uniform integer from 0 up to, but excluding, `count`."""
    return jnp.minimum(((value + 1) / 2 * count).astype(jnp.int32), count - 1)


def is_selected(value: Float[Array, ""], probability: float) -> Array:
    """Map a `value` of `draw_values` to a boolean that is true with `probability`."""
    return value < 2 * probability - 1


def create_warps(strength: ConfigDict, values: Float[Array, " 24"]) -> Float[Array, "4 2 3"]:
    """Map random `values` to an affine map for each tile, within `strength` (`config.augment`).

    Each maps the output to the stored image, both with the tile spanning -1 to 1.
    """
    values = values.reshape(4, 6)
    angle = np.radians(strength.rotation) * values[:, 0]
    rotation = jnp.stack([jnp.cos(angle), -jnp.sin(angle), jnp.sin(angle), jnp.cos(angle)], -1)
    zoom = jnp.exp(strength.zoom * (values[:, 1:2] + _ANISOTROPY * values[:, 2:4]))
    shift = 2 * strength.shift * values[:, 4:]
    return jnp.dstack([rotation.reshape(4, 2, 2) * zoom[:, None], shift])


def create_box(strength: float, side: int, values: Float[Array, " 4"]) -> Int[Array, " 4"]:
    """Map `values` to a crop (top, left, height, width) without up to `strength` of the area."""
    area = 1 - strength * (values[0] + 1) / 2
    low, high = np.log(_ASPECT_RATIO_RANGE)
    aspect = jnp.exp(low + (high - low) * (values[1] + 1) / 2)
    extent = jnp.minimum(jnp.rint(side * jnp.sqrt(jnp.stack([area / aspect, area * aspect]))), side)
    extent = extent.astype(jnp.int32)
    return jnp.concatenate([select_integer(values[2:], side - extent + 1), extent])


def create_colours(strength: float, values: Float[Array, " 5"]) -> Float[Array, "3 4"]:
    """Map random `values` to hue, saturation, contrast and brightness jitter of `strength`.

    The resulting matrix maps (r, g, b, 1) to (r, g, b).
    """
    angle = values[0] * np.pi * strength / 2
    cross_product = np.cross(np.eye(3), np.full(3, 3**-0.5))
    hue = jnp.cos(angle) * np.eye(3) + jnp.sin(angle) * cross_product + (1 - jnp.cos(angle)) / 3
    saturation, contrast, brightness = jnp.exp(strength * values[1:4] * np.array([1, 0.5, 0.5]))
    saturation = jnp.where(is_selected(values[4], _GREYSCALE_PROBABILITY), 0, saturation)
    mixing = jnp.matmul(
        saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS, hue, precision="highest"
    )
    return brightness * jnp.column_stack([contrast * mixing, jnp.full(3, 128 * (1 - contrast))])


def transform_colours(
    frames: Real[Array, "*pixels 3"], colours: Float[Array, "3 4"]
) -> UInt8[Array, "*pixels 3"]:
    """Apply the matrix `colours` of `create_colours` to `frames`, with saturation at 0 and 255."""
    pixels = colours[:, 3] + sum(frames[..., i, None] * colours[:, i] for i in range(3))
    return round_pixels(pixels)


def round_pixels(pixels: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """Round `pixels` to the nearest integer from 0 to 255."""
    return (pixels + 0.5).clip(0, 255).astype(jnp.uint8)


def remap_frames(
    frames: UInt8[Array, "time side side 3"], coordinates: Float[Array, "size size 2"]
) -> UInt8[Array, "time size size 3"]:
    """Interpolate `frames` bilinearly at `coordinates`, which are x and y within the frame."""
    time, side = frames.shape[:2]
    corner = jnp.minimum(coordinates.astype(jnp.int32), side - 2)
    x_weight, y_weight = jnp.split((coordinates - corner).reshape(-1, 2), 2, axis=1)
    indices = (corner[..., 1] * side + corner[..., 0]).ravel()
    # With all frames of a pixel adjacent, each gather copies a row instead of three bytes.
    rows = jax.lax.optimization_barrier(
        frames.reshape(time, -1, 3).swapaxes(0, 1).reshape(side * side, -1)
    )

    def interpolate_row(offset: int) -> Array:
        left, right = (
            rows.at[indices + offset + i].get(mode="promise_in_bounds").astype(jnp.float32)
            for i in range(2)
        )
        return left + x_weight * (right - left)

    top = interpolate_row(0)
    pixels = jax.lax.optimization_barrier(
        round_pixels(top + y_weight * (interpolate_row(side) - top))
    )
    return pixels.reshape(-1, time, 3).swapaxes(0, 1).reshape(time, *coordinates.shape[:2], 3)
