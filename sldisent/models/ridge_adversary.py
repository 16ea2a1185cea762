"""A linear signer adversary in closed form, so that the encoder cannot outrun it."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

RIDGE_COLLECTION = "ridge_stats"
_MOMENTUM = 0.97
_PENALTY = 0.01  # Relative to each feature's variance, as if the features were standardised.
_MIN_VARIANCE = 1e-6


class RidgeAdversary(nn.Module):
    """A ridge regression from embeddings to one-hot signers, fitted to the preceding batches.

    The regression is optimal, so the gradient of the variance that it explains is that of the best
    linear probe. A learned adversary lags behind, and the encoder can mislead it instead.
    """

    signer_count: int
    axis_name: str | None = None  # The devices of this axis share a batch.

    @nn.compact
    def __call__(
        self, embeddings: Float[Array, "batch size"], signers: Int[Array, " batch"]
    ) -> Float[Array, " batch"]:
        """Return the squared error that the regression removes for each clip, and update it.

        Clips whose `signers` are negative, which means unknown, are ignored.
        """
        size = embeddings.shape[1]
        covariance = self.variable(RIDGE_COLLECTION, "covariance", jnp.zeros, (size, size))
        cross_covariance = self.variable(
            RIDGE_COLLECTION, "cross_covariance", jnp.zeros, (size, self.signer_count)
        )
        is_known = (signers >= 0)[:, None].astype(jnp.float32)
        clip_count = jnp.maximum(self._sum_over_devices(is_known.sum()), 1)

        def centre_rows(rows: Array) -> Array:
            mean = self._sum_over_devices((rows * is_known).sum(axis=0)) / clip_count
            return (rows - mean) * is_known

        x = centre_rows(embeddings)
        y = centre_rows(jax.nn.one_hot(signers, self.signer_count))
        penalty = jnp.diag(_PENALTY * jnp.diag(covariance.value) + _MIN_VARIANCE)
        coefficients = jax.scipy.linalg.solve(
            covariance.value + penalty, cross_covariance.value, assume_a="pos"
        )
        if not self.is_initializing():
            for running, columns in ((covariance, x), (cross_covariance, y)):
                moment = self._sum_over_devices(lax.stop_gradient(x.T @ columns)) / clip_count
                running.value = _MOMENTUM * running.value + (1 - _MOMENTUM) * moment
        return (jnp.square(y) - jnp.square(y - x @ coefficients)).sum(axis=1)

    def _sum_over_devices(self, value: Any) -> Array:
        return lax.psum(value, self.axis_name) if self.axis_name else value
