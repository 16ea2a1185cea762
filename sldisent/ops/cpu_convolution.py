"""A convolution and its gradients, reformulated for XLA's CPU backend.

That backend is near peak throughput on matrix products and on forward convolutions with many
channels. It is several times slower with few channels and on the convolutions that autodiff
derives. Each function here expresses a slow operation in terms of fast ones.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from sldisent.ops import kernels, winograd

type Pair = tuple[int, int]
type Images = Float[Array, "batch height width inputs"]
type Kernel = Float[Array, "kernel_height kernel_width inputs outputs"]
type Features = Float[Array, "batch rows columns outputs"]

_VECTOR_LANES = 16
_MIN_EFFICIENT_CHANNELS = 64  # From this width, a convolution is near peak throughput.
# Below these widths, Winograd's transforms cost more than they save.
_WINOGRAD_CHANNELS = 96
_WINOGRAD_GRADIENT_CHANNELS = 64
# The minimum reduction size of each chunk of a kernel gradient.
_MIN_CHUNK_IMAGES = 16
_MIN_CHUNK_PIXELS = 4096
_MAX_DIRECT_PIXELS = 128  # In a batch this small, rearranging a kernel costs more than using it.
_CACHE_BYTES = 2 << 20  # Patches are built and consumed in chunks of about this size.


def convolve_images(x: Images, kernel: Kernel, *, strides: Pair) -> Features:
    """Cross-correlate `x` with `kernel`: the CPU implementation of `convolution.conv2d`."""
    if _is_small(x.shape, kernel.shape):
        return _multiply_patches(x, kernel, strides)
    top, left = _get_padding(kernel.shape)
    return _convolve_padded(x, kernel, strides, (top, top), (left, left))


def convolve_transposed(y: Features, kernel: Kernel, *, strides: Pair, input_size: Pair) -> Images:
    """Return `convolution.convolve_transposed(y, kernel, strides, input_size)`.

    A stride-1 convolution of `y` computes each phase of the output, and depth-to-space
    interleaves the phases.
    """
    x = jax.ShapeDtypeStruct((len(y), *input_size, kernel.shape[2]), y.dtype)
    if _is_small(x.shape, kernel.shape):
        return jax.linear_transpose(lambda x: _multiply_patches(x, kernel, strides), x)(y)[0]
    if kernel.shape[2] >= _MIN_EFFICIENT_CHANNELS and all(
        np.greater_equal(kernel.shape[:2], strides)
    ):
        return _convolve_transposed_by_phase(y, kernel, strides, input_size)
    kernel_height, kernel_width, inputs, outputs = kernel.shape
    taps = math.ceil(kernel_height / strides[0]), math.ceil(kernel_width / strides[1])
    kernel_padding = (
        (0, taps[0] * strides[0] - kernel_height),
        (0, taps[1] * strides[1] - kernel_width),
    )
    phases = jnp.pad(kernel, (*kernel_padding, (0, 0), (0, 0)))
    phases = phases.reshape(taps[0], strides[0], taps[1], strides[1], inputs, outputs)
    phases = (
        _flip_axis(_flip_axis(phases, 0), 2).transpose(0, 2, 5, 1, 3, 4).reshape(*taps, outputs, -1)
    )

    # Block b holds pixels b * stride onwards of the padded input; pure padding is skipped.
    offsets = []
    counts = []
    pads = []
    for axis, padding in enumerate(_get_padding(kernel.shape)):
        first, offset = divmod(padding, strides[axis])
        offsets.append(offset)
        counts.append(math.ceil((offset + input_size[axis]) / strides[axis]))
        pads.append((taps[axis] - 1 - first, first + counts[axis] - y.shape[axis + 1]))
    blocks = _convolve_padded(y, phases, (1, 1), *pads)
    blocks = blocks.reshape(len(y), *counts, strides[0], -1).swapaxes(2, 3)
    pixels = blocks.reshape(len(y), counts[0] * strides[0], -1, inputs)
    return pixels[
        :, offsets[0] : offsets[0] + input_size[0], offsets[1] : offsets[1] + input_size[1]
    ]


def _convolve_transposed_by_phase(
    y: Features, kernel: Kernel, strides: Pair, input_size: Pair
) -> Images:
    """Convolve `y` once per phase. A joint convolution is wider, but pads `kernel` with zeros."""

    def convolve_phase(*remainders: int) -> Array:
        taps = kernel.swapaxes(2, 3)
        pads = []
        for axis, padding in enumerate(_get_padding(kernel.shape)):
            shift, first = divmod(remainders[axis] + padding, strides[axis])
            taps = _flip_axis(lax.slice_in_dim(taps, first, None, strides[axis], axis), axis)
            count = math.ceil(input_size[axis] / strides[axis])
            pads.append((taps.shape[axis] - 1 - shift, count + shift - y.shape[axis + 1]))
        return _convolve_padded(y, taps, (1, 1), *pads)

    phase_rows = [
        jnp.concatenate([convolve_phase(i, j) for j in range(strides[1])], axis=-1)
        for i in range(strides[0])
    ]
    pixels = jnp.stack(phase_rows, axis=2).reshape(
        len(y), phase_rows[0].shape[1] * strides[0], -1, kernel.shape[2]
    )
    return pixels[:, : input_size[0], : input_size[1]]


def compute_kernel_gradient(
    x: Images, cotangent: Features, *, window: Pair, strides: Pair
) -> Kernel:
    """Return the gradient of a kernel of spatial size `window`.

    This is the product of `cotangent` and the patches of `x`, accumulated over chunks of the
    batch that fit in the CPU cache.
    """
    batch, rows, columns, outputs = cotangent.shape
    inputs = x.shape[-1]
    if _is_small(x.shape, window):
        patches = _extract_patches(x, window, strides, _get_padding(window), (rows, columns))
        return jnp.tensordot(patches, cotangent, ((0, 1, 2),) * 2).reshape(*window, inputs, outputs)
    if inputs >= _WINOGRAD_GRADIENT_CHANNELS and winograd.is_applicable(x, window, strides):
        return winograd.compute_kernel_gradient(x, cotangent)
    is_narrow = strides == (1, 1) and inputs < _MIN_EFFICIENT_CHANNELS
    if (x.dtype == jnp.bfloat16 or is_narrow) and kernels.has_onednn():
        return _convolve_over_batch(x, cotangent, window, strides)
    fold = _get_fold_factor(outputs, columns, window[1])
    width = window[1] + (fold - 1) * strides[1]
    grid = (rows, columns // fold)
    patch_size = window[0] * width * inputs
    cotangent = cotangent.reshape(batch, *grid, fold * outputs)

    def accumulate_chunk(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        patches = _extract_patches(
            chunk[0],
            (window[0], width),
            (strides[0], strides[1] * fold),
            _get_padding(window),
            grid,
        )
        patches = patches.reshape(len(total), -1, patch_size)
        # The barrier keeps XLA from moving the transposition onto the far larger patches.
        transposed_cotangent = lax.optimization_barrier(
            chunk[1].reshape(len(total), -1, fold * outputs).swapaxes(1, 2)
        )
        return total + jnp.matmul(
            transposed_cotangent, patches, preferred_element_type=jnp.float32
        ), None

    result_size = patch_size * fold * outputs
    chunks = _split_into_chunks(x, grid[0] * grid[1] * patch_size, result_size)
    # A small product is not split over threads, but a batch of two runs in parallel.
    partition_count = 2 if result_size < 1 << 16 and chunks.shape[1] * rows % 2 == 0 else 1
    total, _ = lax.scan(
        accumulate_chunk,
        jnp.zeros((partition_count, fold * outputs, patch_size)),
        (chunks, cotangent.reshape(*chunks.shape[:2], *cotangent.shape[1:])),
        unroll=len(chunks) == 1,
    )
    folded = total.sum(0).reshape(fold, outputs, window[0], width, inputs)
    gradient = jnp.stack(
        [folded[i, :, :, i * strides[1] :][:, :, : window[1]] for i in range(fold)]
    ).sum(0)
    return gradient.transpose(1, 2, 3, 0).astype(x.dtype)


def _is_small(input_shape: tuple[int, ...], window: tuple[int, ...]) -> bool:
    """Return whether the input has few pixels, or is smaller than `window`.

    XLA runs a convolution of the latter kind in a scalar loop, which is about 50 times slower.
    """
    batch, height, width, _ = input_shape
    return batch * height * width <= _MAX_DIRECT_PIXELS or height < window[0] or width < window[1]


def _multiply_patches(x: Images, kernel: Kernel, strides: Pair) -> Features:
    """Cross-correlate `x` with `kernel` as one matrix product, which reads `kernel` in place."""
    window = kernel.shape[0], kernel.shape[1]
    padding = _get_padding(window)
    rows, columns = (
        (x.shape[axis + 1] + 2 * padding[axis] - window[axis]) // strides[axis] + 1
        for axis in range(2)
    )
    patches = _extract_patches(x, window, strides, padding, (rows, columns))
    y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(len(x), rows, columns, -1)


def _convolve_over_batch(x: Images, cotangent: Features, window: Pair, strides: Pair) -> Kernel:
    """Return the kernel gradient by convolving `x` with `cotangent`, with images as channels."""
    inputs = x.shape[-1]
    outputs = cotangent.shape[-1]
    if window[1] == strides[1] == 1:  # Independent columns can join the batch axis.
        x, cotangent = (
            y.swapaxes(1, 2).reshape(-1, y.shape[1], 1, y.shape[3]) for y in (x, cotangent)
        )
    grid = cotangent.shape[1:3]
    padding_config = [
        (before, (output_size - 1) * stride + size - input_size - before, 0)
        for before, output_size, stride, size, input_size in zip(
            _get_padding(window), grid, strides, window, x.shape[1:3], strict=True
        )
    ]
    max_images = max(_MIN_CHUNK_IMAGES, _MIN_CHUNK_PIXELS // (grid[0] * grid[1]))
    chunk_count = math.ceil(len(x) / max_images)
    chunk_size = math.ceil(len(x) / (2 * chunk_count)) * 2  # bfloat16 is multiplied in pairs.

    def accumulate_chunk(total: Array, chunk: tuple[Array, ...]) -> tuple[Array, None]:
        padded = lax.pad(chunk[0], jnp.zeros((), x.dtype), [(0, 0, 0), *padding_config, (0, 0, 0)])
        return total + lax.conv_general_dilated(
            padded.transpose(1, 2, 3, 0).reshape(1, padded.shape[1], -1, chunk_size),
            chunk[1].transpose(1, 2, 0, 3),
            (1, 1),
            "VALID",
            rhs_dilation=(strides[0], strides[1] * inputs),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        ), None

    batch_padding = ((0, chunk_count * chunk_size - len(x)), (0, 0), (0, 0), (0, 0))
    chunks = tuple(
        jnp.pad(y, batch_padding).reshape(chunk_count, chunk_size, *y.shape[1:])
        for y in (x, cotangent)
    )
    total, _ = lax.scan(
        accumulate_chunk, jnp.zeros((1, window[0], window[1] * inputs, outputs)), chunks
    )
    return total.reshape(*window, inputs, outputs).astype(x.dtype)


def _flip_axis(x: Array, axis: int) -> Array:
    """Reverse `axis` of `x`. XLA does not use oneDNN for a kernel that comes from `lax.rev`."""
    return jnp.concatenate(jnp.split(x, x.shape[axis], axis)[::-1], axis)


def _get_padding(window: tuple[int, ...]) -> Pair:
    return (window[0] - 1) // 2, (window[1] - 1) // 2


def _convolve_padded(
    x: Images, kernel: Kernel, strides: Pair, pad_rows: Pair, pad_columns: Pair
) -> Features:
    kernel_height, kernel_width, inputs, outputs = kernel.shape
    rows = (x.shape[1] + sum(pad_rows) - kernel_height) // strides[0] + 1
    columns = (x.shape[2] + sum(pad_columns) - kernel_width) // strides[1] + 1
    if (
        pad_rows == pad_columns == (1, 1)
        and min(inputs, outputs) >= _WINOGRAD_CHANNELS
        and winograd.is_applicable(x, (kernel_height, kernel_width), strides)
    ):
        return winograd.convolve_images(x, kernel)
    fold = _get_fold_factor(outputs, columns, kernel_width) if x.dtype == jnp.float32 else 1
    y = lax.conv_general_dilated(
        x,
        _fold_kernel(kernel, strides[1], fold),
        (strides[0], strides[1] * fold),
        [pad_rows, pad_columns],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return y.reshape(len(x), rows, columns, outputs)


def _get_fold_factor(outputs: int, columns: int, kernel_width: int) -> int:
    """Return how many adjacent output pixels to fold into channels to fill the vector lanes."""
    return 8 if outputs < _VECTOR_LANES and columns % 8 == 0 and kernel_width > 1 else 1


def _fold_kernel(
    kernel: Kernel, stride: int, fold: int
) -> Float[Array, "kernel_height folded_width inputs fold*outputs"]:
    shifts = [((0, 0), (i * stride, (fold - 1 - i) * stride), (0, 0), (0, 0)) for i in range(fold)]
    return jnp.concatenate([jnp.pad(kernel, shift) for shift in shifts], axis=-1)


def _split_into_chunks(
    x: Float[Array, "batch height width channels"], patch_size: int, kernel_size: int
) -> Float[Array, "chunks images height width channels"]:
    """Split the batch of `x` evenly. Each chunk reads the kernel, so `kernel_size` enlarges it."""
    max_images = max(2, max(_CACHE_BYTES // x.dtype.itemsize, 2 * kernel_size) // patch_size)
    images = max(n for n in range(1, min(max_images, len(x)) + 1) if len(x) % n == 0)
    return x.reshape(-1, images, *x.shape[1:])


def _extract_patches(
    x: Float[Array, "batch height width channels"],
    window: Pair,
    strides: Pair,
    before: Pair,
    grid: Pair,
) -> Float[Array, "batch rows columns patch_size"]:
    """Return each `window` of `x`, flattened. One gather copies a row of a window at a time."""
    batch, height, width, channels = x.shape
    rows, columns = grid
    below = (rows - 1) * strides[0] + window[0] - height - before[0]
    right = (columns - 1) * strides[1] + window[1] - width - before[1]
    padded = lax.pad(
        x.reshape(batch, height, width * channels),
        jnp.zeros((), x.dtype),
        [(0, 0, 0), (before[0], below, 0), (before[1] * channels, right * channels, 0)],
    )
    image, row, column, tap = np.ogrid[:batch, :rows, :columns, : window[0]]
    padded_row = image * padded.shape[1] + row * strides[0] + tap
    starts = padded_row * padded.shape[2] + column * strides[1] * channels
    patches = lax.gather(
        lax.optimization_barrier(padded).ravel(),
        starts.reshape(-1, 1).astype(np.int32),
        lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,)),
        (window[1] * channels,),
        mode="promise_in_bounds",
    )
    return patches.reshape(batch, rows, columns, -1)
