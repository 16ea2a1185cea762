"""Biases and normalisation, whose gradients are sums over every axis but the last.

XLA's CPU backend materialises the terms of such a sum in float32. These functions minimise the
number of reductions, and fuse partial sums into the computation of the terms.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

type Values = Float[Array, "*batch channels"]
type Channels = Float[Array, " channels"]  # Always float32.

_SLICE_COUNT = 8
_MIN_SLICED_SIZE = 1 << 21  # Below this size, slicing saves less than its compile time.


def _sum_per_channel(term: Callable[..., Array], *values: Values) -> Channels:
    """Return the float32 sum of `term(*values)` over every axis but the last."""

    def sum_directly(*values: Array) -> Array:
        terms = term(*(x.astype(jnp.float32) for x in values))
        return terms.sum(axis=range(terms.ndim - 1))

    def sum_in_slices(*values: Array) -> Array:
        slices = [x.reshape(_SLICE_COUNT, -1, x.shape[-1]) for x in values]
        partial_sums = sum(
            term(*(x[i].astype(jnp.float32) for x in slices)) for i in range(_SLICE_COUNT)
        )
        return lax.optimization_barrier(jnp.asarray(partial_sums)).sum(axis=0)

    x = values[0]
    if x.dtype == jnp.float32 or x.size < _MIN_SLICED_SIZE or x.size % (_SLICE_COUNT * x.shape[-1]):
        return sum_directly(*values)
    return lax.platform_dependent(*values, cpu=sum_in_slices, default=sum_directly)


@jax.custom_vjp
def add_bias(x: Values, bias: Channels) -> Values:
    """Return `x + bias` in the dtype of `x`."""
    return x + bias.astype(x.dtype)


add_bias.defvjp(
    lambda x, bias: (add_bias(x, bias), None),
    lambda _, cotangent: (cotangent, _sum_per_channel(lambda g: g, cotangent)),
)


def _compute_global_mean(sums: Array, x: Values, axis_name: str | None) -> Array:
    mean = sums / (x.size // x.shape[-1])
    return lax.pmean(mean, axis_name) if axis_name else mean


def normalise_channels(
    x: Values, mean: Channels, variance: Channels, scale: Channels, bias: Channels, epsilon: float
) -> Values:
    """Return `scale * (x - mean) / sqrt(variance + epsilon) + bias` in the dtype of `x`."""
    return ((x - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def apply_batch_norm(
    x: Values, scale: Channels, bias: Channels, epsilon: float, axis_name: str | None
) -> tuple[Values, Channels, Channels]:
    """Normalise `x` with its batch statistics, over all devices of `axis_name` if that is set.

    Returns:
        The normalised `x` times `scale` plus `bias`, the mean and the variance. The last two are
            not differentiated.
    """
    sums = jnp.stack([_sum_per_channel(lambda x: x, x), _sum_per_channel(jnp.square, x)])
    mean, mean_square = _compute_global_mean(sums, x, axis_name)
    variance = jnp.maximum(mean_square - mean**2, 0)
    return normalise_channels(x, mean, variance, scale, bias, epsilon), mean, variance


def _run_batch_norm_forward(x: Values, scale: Channels, *args: object) -> tuple[tuple, tuple]:
    y, mean, variance = apply_batch_norm(x, scale, *args)
    return (y, mean, variance), (x, scale, mean, variance)


def _run_batch_norm_backward(
    epsilon: float, axis_name: str | None, residuals: tuple, cotangents: tuple
) -> tuple:
    (x, scale, mean, variance) = residuals
    cotangent = cotangents[0]
    inverse_std = lax.rsqrt(variance + epsilon)
    bias_gradient = _sum_per_channel(lambda g: g, cotangent)
    scale_gradient = _sum_per_channel(lambda g, x: g * (x - mean), cotangent, x) * inverse_std
    shift, slope = _compute_global_mean(jnp.stack([bias_gradient, scale_gradient]), x, axis_name)
    x_gradient = (cotangent - shift - (x - mean) * (slope * inverse_std)) * (scale * inverse_std)
    return x_gradient.astype(x.dtype), scale_gradient, bias_gradient


apply_batch_norm.defvjp(_run_batch_norm_forward, _run_batch_norm_backward)
