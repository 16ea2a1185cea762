"""3x3 convolutions with a quarter of the multiplications, for the CPU.

This is F(4x4, 3x3) of Lavin and Gray 2016 (arXiv:1509.09308). In float32 its error is about 1e-5 of
the output's standard deviation.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

# With infinity, six interpolation points. They have less rounding error than 0, ±1 and ±2.
_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
_CHUNK_VALUES = 1 << 19  # Input values per chunk, so that their tiles stay in the cache.
_MIN_CHUNK_TILES = 128  # Amortises reading the transformed kernel.


def _make_evaluation_matrix(coefficients: int) -> Float[np.ndarray, "6 coefficients"]:
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _make_2d_transform(matrix: np.ndarray) -> np.ndarray:
    return np.kron(matrix, matrix).astype(np.float32)


_OUTPUT_TRANSFORM = _make_2d_transform(_make_evaluation_matrix(4))
_KERNEL_TRANSFORM = _make_2d_transform(_make_evaluation_matrix(3))
_INPUT_TRANSFORM = _make_2d_transform(np.linalg.inv(_make_evaluation_matrix(6)).T)


def is_applicable(x: Array, window: tuple[int, int], strides: tuple[int, int]) -> bool:
    """Return whether `window` is 3x3, `strides` is 1, and `x` is float32 and large enough.

    `x` must have at least `_MIN_CHUNK_TILES // 2` tiles, and fill more than half their area.
    """
    batch, height, width, _ = x.shape
    tiles = _count_tiles(height) * _count_tiles(width)
    return (
        (window, strides, x.dtype) == ((3, 3), (1, 1), jnp.float32)
        and batch * tiles >= _MIN_CHUNK_TILES // 2
        and 2 * height * width > 16 * tiles
    )


def convolve_images(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    """Cross-correlate `x` with `kernel`, with stride 1 and padding 1."""
    batch, height, width, _ = x.shape
    rows = _count_tiles(height)
    columns = _count_tiles(width)
    outputs = kernel.shape[-1]
    transformed_kernel = jnp.matmul(_KERNEL_TRANSFORM, kernel.reshape(9, -1)).reshape(
        36, *kernel.shape[2:]
    )

    def convolve_chunk(chunk: Array) -> Array:
        tiles = jnp.matmul(
            _OUTPUT_TRANSFORM.T,
            (_transform_tiles(chunk, _INPUT_TRANSFORM) @ transformed_kernel).reshape(36, -1),
        )
        y = tiles.reshape(4, 4, -1, rows, columns, outputs).transpose(2, 3, 0, 4, 1, 5)
        return y.reshape(-1, 4 * rows, 4 * columns, outputs)[:, :height, :width]

    chunks = x.reshape(_count_chunks(x), -1, *x.shape[1:])
    return lax.map(convolve_chunk, chunks).reshape(batch, height, width, outputs)


def compute_kernel_gradient(
    x: Float[Array, "batch height width inputs"],
    cotangent: Float[Array, "batch height width outputs"],
) -> Float[Array, "3 3 inputs outputs"]:
    """Return the kernel gradient of `convolve_images` for input `x` and output `cotangent`."""
    inputs = x.shape[-1]
    outputs = cotangent.shape[-1]

    def accumulate_chunk(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        transformed_cotangent = lax.optimization_barrier(
            _transform_tiles(chunk[1], _OUTPUT_TRANSFORM).swapaxes(1, 2)
        )
        return total + transformed_cotangent @ _transform_tiles(chunk[0], _INPUT_TRANSFORM), None

    chunks = tuple(y.reshape(_count_chunks(x), -1, *y.shape[1:]) for y in (x, cotangent))
    total, _ = lax.scan(accumulate_chunk, jnp.zeros((36, outputs, inputs)), chunks)
    gradient = jnp.matmul(_KERNEL_TRANSFORM.T, total.reshape(36, -1))
    return gradient.reshape(3, 3, outputs, inputs).swapaxes(2, 3)


def _count_tiles(pixels: int) -> int:
    return math.ceil(pixels / 4)


def _count_chunks(x: Array) -> int:
    batch, height, width, channels = x.shape
    tiles = _count_tiles(height) * _count_tiles(width)
    images = max(_CHUNK_VALUES // (16 * tiles * channels), _MIN_CHUNK_TILES // tiles, 1)
    return min(count for count in range(math.ceil(batch / images), batch + 1) if batch % count == 0)


def _transform_tiles(
    x: Float[Array, "batch height width channels"], matrix: Float[np.ndarray, "36 pixels"]
) -> Float[Array, "36 tiles channels"]:
    """Apply `matrix` to each tile of `x`: 4x4 for outputs, overlapping 6x6 for inputs."""
    batch, height, width, channels = x.shape
    rows = _count_tiles(height)
    columns = _count_tiles(width)
    overlap = 1 if matrix is _INPUT_TRANSFORM else 0
    padding = (overlap, 4 * rows - height + overlap), (overlap, 4 * columns - width + overlap)
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    if overlap:
        tiles = jnp.stack(
            [
                x[:, i : i + 4 * rows - 3 : 4, j : j + 4 * columns - 3 : 4]
                for i, j in np.ndindex(6, 6)
            ]
        )
    else:
        tiles = x.reshape(batch, rows, 4, columns, 4, channels).transpose(2, 4, 0, 1, 3, 5)
    return (matrix @ tiles.reshape(matrix.shape[1], -1)).reshape(36, -1, channels)
