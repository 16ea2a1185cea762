"""The asymmetric loss, for multi-label heads."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def compute_asymmetric_loss(
    logits: Float[Array, "*batch classes"],
    labels: Int[Array, "*batch classes"],
    *,
    gamma_negative: float,
    gamma_positive: float,
    margin: float,
) -> Float[Array, "*batch"]:
    """Return the asymmetric loss, summed over the classes.

    With p = sigmoid(`logits`) and q = max(p - `margin`, 0), a class whose entry in `labels` is
    positive contributes -(1 - p)^`gamma_positive` log p, and any other contributes
    -q^`gamma_negative` log(1 - q). These are Eq. 1 and 2 of Inoue et al., after Ridnik et al.
    2021 (arXiv:2009.14119). As in the latter, the powers are not differentiated.
    """
    logits = logits.astype(jnp.float32)
    p = jax.lax.stop_gradient(jax.nn.sigmoid(logits))
    log_q_complement = jnp.minimum(jnp.logaddexp(jax.nn.log_sigmoid(-logits), jnp.log(margin)), 0)
    positive = (1 - p) ** gamma_positive * jax.nn.log_sigmoid(logits)
    negative = jnp.maximum(p - margin, 0) ** gamma_negative * log_q_complement
    return -jnp.where(labels > 0, positive, negative).sum(axis=-1)
