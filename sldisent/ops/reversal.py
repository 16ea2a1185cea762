"""Gradient reversal (Ganin and Lempitsky 2015, arXiv:1409.7495)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.custom_vjp
def reverse_gradient(x: Float[Array, "*shape"], alpha: Float[Array, ""]) -> Float[Array, "*shape"]:
    """Return `x`, and multiply its gradient by `-alpha` (Eq. 4)."""
    return x


def _run_reversal_forward(x: Array, alpha: Array) -> tuple[Array, Array]:
    return x, alpha


def _run_reversal_backward(alpha: Array, cotangent: Array) -> tuple[Array, None]:
    return (-alpha * cotangent).astype(cotangent.dtype), None


reverse_gradient.defvjp(_run_reversal_forward, _run_reversal_backward)


def compute_reversal_weight(progress: Float[Array, ""]) -> Float[Array, ""]:
    """Return 2 / (1 + exp(-10 p)) - 1, where p is `progress`, the fraction of steps completed."""
    return 2 / (1 + jnp.exp(-10 * progress)) - 1
