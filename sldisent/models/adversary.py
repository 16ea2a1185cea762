"""The signer classifier f_s, and the routing of gradients around it (Eq. 10, 11 and 14)."""

from typing import NamedTuple

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from sldisent.models.layers import LEAKY_RELU_SLOPE, he_normal
from sldisent.ops.reversal import reverse_gradient

_HIDDEN_SIZE = 256


class SignerLogits(NamedTuple):
    """Three outputs of one classifier, which differ in where their gradients go.

    `reversed` trains the classifier and sends -alpha times the gradient to the backbone. The other
    two do not train the classifier and reach the backbone unreversed.
    """

    reversed: Float[Array, "batch signers"]  # f_s(R(summary)), for Eq. 10.
    direct: Float[Array, "batch signers"]  # f_s(summary), for Eq. 5.
    time_averaged: Float[Array, "batch signers"]  # The mean of f_s(step), for Eq. 6.


class SignerAdversary(nn.Module):
    """Fully connected layers with leaky ReLU, and one output for each training signer."""

    signer_count: int
    layer_count: int

    @nn.compact
    def __call__(
        self,
        summary: Float[Array, "batch size"],
        steps: Float[Array, "batch time size"],
        alpha: Float[Array, ""],
    ) -> SignerLogits:
        sizes = [summary.shape[-1], *[_HIDDEN_SIZE] * (self.layer_count - 1), self.signer_count]
        weights = [
            (
                self.param(f"kernel{i}", he_normal, (sizes[i], sizes[i + 1])),
                self.param(f"bias{i}", nn.initializers.zeros, (sizes[i + 1],)),
            )
            for i in range(self.layer_count)
        ]
        fixed = jax.lax.stop_gradient(weights)
        return SignerLogits(
            reversed=_classify_signer(weights, reverse_gradient(summary, alpha)),
            direct=_classify_signer(fixed, summary),
            time_averaged=_classify_signer(fixed, steps).mean(axis=1),
        )


def _classify_signer(
    weights: list[tuple[Array, Array]], x: Float[Array, "*batch size"]
) -> Float[Array, "*batch signers"]:
    # Otherwise the backbone raises the reversed loss without bound, just by growing its output.
    x = jax.nn.standardize(x, variance=x.var(axis=-1, keepdims=True))
    for kernel, bias in weights[:-1]:
        x = nn.leaky_relu(x @ kernel + bias, LEAKY_RELU_SLOPE)
    kernel, bias = weights[-1]
    return x @ kernel + bias
