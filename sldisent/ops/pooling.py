"""Max-pooling: `reduce_window` on accelerators, and maxima of gathered slices on the CPU."""

from functools import partial, reduce

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

type Sizes = tuple[int, ...]  # One for each axis of the grid.
type Unpooled = Float[Array, "batch *grid channels"]
type Pooled = Float[Array, "batch *pooled_grid channels"]
type WindowIndices = Int[np.ndarray, "windows taps"]


def pool_with_lax(x: Unpooled, window: Sizes, strides: Sizes) -> Pooled:
    """Max-pool `x` over `window` using XLA's `reduce_window`, the fastest on a GPU or TPU."""
    return nn.max_pool(x, window, strides, [((size - 1) // 2,) * 2 for size in window])


@partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def apply_max_pool(x: Unpooled, window: Sizes, strides: Sizes) -> Pooled:
    """Max-pool `x` over `window` with `strides`, padding each axis by (size - 1) // 2.

    As in PyTorch, the first of equal maxima receives the gradient.
    """

    def pool_axes(x: Array) -> Array:
        for axis, indices in _list_axis_windows(x, window, strides):
            x = _pool_axis(x, axis, indices)
        return x

    return lax.platform_dependent(
        x,
        cpu=pool_axes,
        default=lambda x: pool_with_lax(x, window, strides),
    )


def _list_axis_windows(
    x: Unpooled, window: Sizes, strides: Sizes
) -> list[tuple[int, WindowIndices]]:
    """Return each pooled axis, last first, with the indices of its windows, clipped to `x`."""
    axis_windows = []
    for axis, (size, stride) in enumerate(zip(window, strides, strict=True), 1):
        padding = (size - 1) // 2
        extent = x.shape[axis]
        starts = np.arange(-padding, extent + padding - size + 1, stride)
        if (size, stride) != (1, 1):
            axis_windows.append((axis, np.clip(starts[:, None] + np.arange(size), 0, extent - 1)))
    return axis_windows[::-1]


def _take_clipped(x: Array, axis: int, indices: np.ndarray) -> Array:
    return jnp.take(x, indices, axis, mode="clip")


def _pool_axis(x: Unpooled, axis: int, indices: WindowIndices) -> Pooled:
    taps = [_take_clipped(x, axis, tap).astype(jnp.float32) for tap in indices.T]
    y = reduce(jnp.maximum, taps).astype(x.dtype)
    # At stride 1, fusing the next axis's taps with these would compute each three times.
    return lax.optimization_barrier(y) if y.shape == x.shape else y


def _backpropagate_axis(
    x: Unpooled, cotangent: Pooled, axis: int, indices: WindowIndices
) -> Unpooled:
    """Return the cotangent of `x` for `_pool_axis`.

    Each position gathers `cotangent` from the windows whose argmax it is, because XLA's scatter
    is serial.
    """

    def align_to_axis(values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *[1] * (x.ndim - axis - 1))

    taps = [_take_clipped(x, axis, tap).astype(jnp.float32) for tap in indices.T]
    maximum = taps[0]
    argmax = jnp.zeros(cotangent.shape, jnp.int8)
    for tap_index, tap in enumerate(taps[1:], 1):
        next_maximum = jnp.maximum(maximum, tap)
        argmax = jnp.where(tap > maximum, jnp.int8(tap_index), argmax)
        maximum = next_maximum
    argmax = lax.optimization_barrier(argmax)

    covers = indices == np.arange(x.shape[axis])[:, None, None]  # Axes: position, window, tap.
    total = jnp.zeros(x.shape)
    positions = np.arange(len(covers))
    while covers.any():
        windows = covers.any(axis=2).argmax(axis=1)
        tap_mask = covers[positions, windows]
        position_taps = np.where(tap_mask.any(axis=1), tap_mask.argmax(axis=1), -1).astype(np.int8)
        is_argmax = _take_clipped(argmax, axis, windows) == align_to_axis(position_taps)
        total += jnp.where(
            is_argmax, _take_clipped(cotangent, axis, windows).astype(jnp.float32), 0
        )
        covers[positions, windows] = False
    return total.astype(x.dtype)


def _run_max_pool_backward(
    window: Sizes, strides: Sizes, x: Array, cotangent: Array
) -> tuple[Array]:
    def backpropagate_axes(x: Array, cotangent: Array, axis_windows: list) -> Array:
        if axis_windows[1:]:
            cotangent = backpropagate_axes(
                _pool_axis(x, *axis_windows[0]), cotangent, axis_windows[1:]
            )
        return _backpropagate_axis(x, cotangent, *axis_windows[0])

    def backpropagate_with_lax(x: Array, cotangent: Array) -> Array:
        return jax.vjp(lambda x: pool_with_lax(x, window, strides), x)[1](cotangent)[0]

    cpu_branch = partial(backpropagate_axes, axis_windows=_list_axis_windows(x, window, strides))
    return (lax.platform_dependent(x, cotangent, cpu=cpu_branch, default=backpropagate_with_lax),)


apply_max_pool.defvjp(lambda x, *args: (apply_max_pool(x, *args), x), _run_max_pool_backward)


def compute_maximum(x: Float[Array, "..."], axis: int) -> Float[Array, "..."]:
    """Return the maximum of `x` along `axis`, with a gradient that is always finite."""
    # The gradient of `max` is 0 / 0 if XLA recomputes `x` for it and rounds differently.
    return lax.optimization_barrier(x).max(axis=axis)
