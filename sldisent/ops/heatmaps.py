"""VKNet's keypoint heatmaps, each represented as the outer product of two 1-D profiles."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

SIGMA = 8.0


def compute_gaussian_profiles(
    centres: Float[Array, "*points"], start: Array, length: Array, size: int
) -> Float[Array, "*points size"]:
    """Return 1-D Gaussians sampled at the integers, cropped, and resized.

    Args:
        centres: The mean of each Gaussian.
        start: The first coordinate of the crop.
        length: The length of the crop.
        size: The output length. Resizing is linear, with half-pixel centres and no antialiasing.
    """
    position = start + jnp.clip((jnp.arange(size) + 0.5) * length / size - 0.5, 0, length - 1)
    lower = jnp.floor(position)

    def evaluate_gaussian(positions: Array) -> Array:
        return jnp.exp(-jnp.square(positions - centres[..., None]) / (2 * SIGMA**2))

    values = (lower + 1 - position) * evaluate_gaussian(lower) + (
        position - lower
    ) * evaluate_gaussian(lower + 1)
    # Products of smaller values would be subnormal, which is slow on a CPU.
    return jnp.where(values < 1e-9, 0, values)


def convolve_heatmaps(
    rows: Float[Array, "batch time points height"],
    columns: Float[Array, "batch time points width"],
    kernel: Float[Array, "1 size size points outputs"],
    stride: int,
) -> Float[Array, "batch time output_height output_width outputs"]:
    """Return `conv3d` of the heatmaps `2 * outer(rows, columns) - 1`, without building them.

    `kernel` and `stride` are as in `conv3d`. This takes a seventh of the arithmetic.
    """
    size = kernel.shape[1]
    # The background is one more outer product, since zero padding makes it differ at the border.
    taps = jnp.concatenate([2 * kernel[0], -kernel[0].sum(axis=2, keepdims=True)], axis=2)
    taps = taps.transpose(2, 0, 1, 3).reshape(-1, size, kernel.shape[-1])

    def extract_patches(profile: Array) -> Float[Array, "frames points positions size"]:
        profile = jnp.pad(
            profile.reshape(-1, *profile.shape[2:]), ((0, 0), (0, 1), (0, 0)), constant_values=1
        )
        index = np.arange(0, profile.shape[-1], stride)[:, None] + np.arange(size)
        return jnp.pad(profile, ((0, 0), (0, 0), (size // 2, size // 2)))[..., index]

    @jax.checkpoint  # `convolved_columns` is larger than the heatmaps would be.
    def convolve_frame(pair: tuple[Array, Array]) -> Array:
        row_patches = pair[0].swapaxes(0, 1).reshape(pair[0].shape[1], -1)
        convolved_columns = jnp.repeat(pair[1], size, axis=0) @ taps
        return (row_patches @ convolved_columns.reshape(len(taps), -1)).reshape(
            len(row_patches), *convolved_columns.shape[1:]
        )

    pairs = (
        extract_patches(rows).astype(kernel.dtype),
        extract_patches(columns).astype(kernel.dtype),
    )
    y = lax.map(convolve_frame, pairs)
    return y.reshape(*rows.shape[:2], *y.shape[1:])
