"""Convolutions: `lax` on accelerators, `cpu_convolution` on the CPU.

Each spatial axis is padded with (kernel size - 1) // 2 zeros on both sides, as in PyTorch.
"""

from functools import partial

import jax
from jax import lax
from jaxtyping import Array, Float

from sldisent.ops import cpu_convolution
from sldisent.ops.cpu_convolution import Features, Images, Kernel, Pair


def convolve_with_lax(x: Images, kernel: Kernel, strides: Pair) -> Features:
    """Cross-correlate `x` with `kernel` using XLA's convolution, the fastest on a GPU or TPU."""
    padding = [((size - 1) // 2,) * 2 for size in kernel.shape[:2]]
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve_2d(x: Images, kernel: Kernel, strides: Pair) -> Features:
    """Cross-correlate `x` with `kernel`. `strides` is (vertical, horizontal)."""
    return lax.platform_dependent(
        x,
        kernel,
        cpu=partial(cpu_convolution.convolve_images, strides=strides),
        default=partial(convolve_with_lax, strides=strides),
    )


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_transposed(y: Features, kernel: Kernel, strides: Pair, input_size: Pair) -> Images:
    """Apply to `y` the adjoint of `conv2d` for inputs whose (height, width) is `input_size`."""

    def transpose_with_lax(y: Array, kernel: Array) -> Array:
        x = jax.ShapeDtypeStruct((len(y), *input_size, kernel.shape[2]), y.dtype)
        return jax.linear_transpose(lambda x: convolve_with_lax(x, kernel, strides), x)(y)[0]

    cpu_branch = partial(
        cpu_convolution.convolve_transposed, strides=strides, input_size=input_size
    )
    return lax.platform_dependent(y, kernel, cpu=cpu_branch, default=transpose_with_lax)


def _compute_kernel_gradient(
    x: Images, cotangent: Features, kernel: Kernel, strides: Pair
) -> Kernel:
    def transpose_with_lax(x: Array, cotangent: Array) -> Array:
        return jax.linear_transpose(lambda k: convolve_with_lax(x, k, strides), kernel)(cotangent)[
            0
        ]

    window = kernel.shape[0], kernel.shape[1]
    cpu_branch = partial(cpu_convolution.compute_kernel_gradient, window=window, strides=strides)
    return lax.platform_dependent(x, cotangent, cpu=cpu_branch, default=transpose_with_lax)


def _run_conv2d_backward(
    strides: Pair, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    x, kernel = residuals
    return (
        convolve_transposed(cotangent, kernel, strides, (x.shape[1], x.shape[2])),
        _compute_kernel_gradient(x, cotangent, kernel, strides),
    )


def _run_transposed_backward(
    strides: Pair, _: Pair, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    y, kernel = residuals
    return convolve_2d(cotangent, kernel, strides), _compute_kernel_gradient(
        cotangent, y, kernel, strides
    )


convolve_2d.defvjp(
    lambda x, kernel, *args: (convolve_2d(x, kernel, *args), (x, kernel)), _run_conv2d_backward
)
convolve_transposed.defvjp(
    lambda y, kernel, *args: (convolve_transposed(y, kernel, *args), (y, kernel)),
    _run_transposed_backward,
)


# Jitted, so that a network's many layers of one shape are traced once.
@partial(jax.jit, static_argnums=(2, 3))
def convolve_3d(
    x: Float[Array, "batch time height width channels"],
    kernel: Float[Array, "kernel_time kernel_height kernel_width inputs outputs"],
    stride: int = 1,
    transpose: bool = False,
) -> Float[Array, "batch steps rows columns features"]:
    """Convolve `x` over space only or time only, as a 2-D convolution of a reshaped `x`.

    Args:
        x: The input volumes.
        kernel: Its size is 1 either in time or in both height and width.
        stride: The stride along the convolved axes.
        transpose: Whether to apply the transposed convolution, which upsamples by `stride`.
    """
    batch, time, height, width, channels = x.shape
    if kernel.shape[:3] == (1, 1, 1):
        return (x.reshape(-1, channels) @ kernel[0, 0, 0]).reshape(*x.shape[:-1], -1)
    is_spatial = len(kernel) == 1
    if is_spatial:
        x = x.reshape(-1, height, width, channels)
        kernel = kernel[0]
        strides = (stride, stride)
    else:
        x = x.reshape(batch, time, -1, channels)
        kernel = kernel[:, 0]
        strides = (stride, 1)
    if transpose:
        y = convolve_transposed(x, kernel, strides, (x.shape[1] * stride, x.shape[2] * strides[1]))
    else:
        y = convolve_2d(x, kernel, strides)
    if is_spatial:
        return y.reshape(batch, time, *y.shape[1:])
    return y.reshape(batch, -1, height, width, y.shape[-1])
