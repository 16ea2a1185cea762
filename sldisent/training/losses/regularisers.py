"""The paper's three regularisers (section 3.3)."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def compute_kl_from_uniform(logits: Float[Array, "batch signers"]) -> Float[Array, " batch"]:
    """Return KL(uniform || softmax(`logits`)) for each clip (Eq. 5)."""
    return -jax.nn.log_softmax(logits).mean(axis=-1) - jnp.log(logits.shape[-1])


def compute_mean_squared_error(
    x: Float[Array, "pairs size"], y: Float[Array, "pairs size"]
) -> Float[Array, " pairs"]:
    """Return Eq. 7 for each row of `x` and `y`, divided by their width so its scale is fixed."""
    return jnp.square(x - y).mean(axis=-1)


def compute_transport_cost(
    x: Float[Array, "pairs size"],
    y: Float[Array, "pairs size"],
    valid: Bool[Array, " pairs"],
    epsilon: float,
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """Return the entropic optimal transport cost between the rows of `x` and of `y` (Eq. 6).

    Args:
        x: The source points. The ground cost is the Euclidean distance.
        y: The target points.
        valid: Which rows of `x` and `y` to include.
        epsilon: The strength of the entropic regularisation.

    Returns:
        The cost, which is 0 if no row is valid, and whether Sinkhorn converged.
    """
    # Imported lazily, because OTT takes over a second to import and few runs use this term.
    from ott.geometry import geometry
    from ott.solvers import linear

    # OTT's Euclidean cost has an incorrect value under `grad` where two points coincide.
    cost = jnp.sqrt(jnp.square(x[:, None] - y[None]).sum(axis=-1) + 1e-12)
    weights = jnp.where(valid.any(), valid, True)
    weights = weights / weights.sum()
    solution: Any = linear.solve(geometry.Geometry(cost, epsilon=epsilon), a=weights, b=weights)
    return jnp.where(valid.any(), solution.reg_ot_cost, 0), solution.converged
