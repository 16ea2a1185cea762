"""A head that classifies a clip by its cosine similarity to labelled reference clips."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

REFERENCE_COLLECTION = "references"
_CONCENTRATION = 16.0


class EmbeddingSpace(NamedTuple):
    """The standardisation of embeddings before they are compared, for each ensemble member."""

    mean: Float[ArrayLike, "members size"]
    scale: Float[ArrayLike, "members size"]

    def normalise_embeddings(
        self, embeddings: Float[ArrayLike, "clips features"]
    ) -> Float[Array, "clips features"]:
        """Return unit vectors whose dot product is the members' mean cosine of `embeddings`."""
        members = jnp.asarray(embeddings).reshape(-1, *jnp.shape(self.mean))
        members = normalise_vectors((members - self.mean) * self.scale)
        return jax.lax.collapse(members, 1) / members.shape[1] ** 0.5


def normalise_vectors(x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
    """Scale `x` to unit length along its last axis."""
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-8)


def compute_class_logits(
    similarities: Float[ArrayLike, "clips references"],
    class_indices: Int[ArrayLike, " references"],
    class_count: int,
) -> Float[Array, "clips classes"]:
    """Return the logarithm of each class's mean of exp(16 * `similarities`).

    This is a kernel density estimate. The nearest reference dominates it, so a rare variant of a
    sign is recognised, and the mean does not favour a class for having many references.
    `class_indices` has each reference's class, below `class_count`.
    """
    kernels = jnp.exp(_CONCENTRATION * jnp.transpose(similarities))
    sums = jax.ops.segment_sum(kernels, class_indices, class_count)
    return jnp.log(sums.T / jnp.bincount(class_indices, length=class_count))


class MatchingHead(nn.Module):
    """It has no parameters: `enroll` writes its variables, in `REFERENCE_COLLECTION`."""

    class_count: int

    def __call__(
        self, embedding: Float[Array, "batch size"]
    ) -> tuple[Float[Array, "batch classes"], Float[Array, "batch references"]]:
        """Return the logits of `embedding`, and its similarity to each reference."""
        references = self.variables[REFERENCE_COLLECTION]
        space = EmbeddingSpace(references["mean"], references["scale"])
        similarities = jnp.inner(space.normalise_embeddings(embedding), references["embeddings"])
        logits = compute_class_logits(similarities, references["class_indices"], self.class_count)
        return logits, similarities
