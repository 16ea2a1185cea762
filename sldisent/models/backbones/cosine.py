"""The base of the backbones whose heads classify by cosine similarity."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from sldisent.models.backbones.base import Backbone, Head, HeadLogits, Mode
from sldisent.models.layers import NORM_MOMENTUM
from sldisent.models.matching import EmbeddingSpace, normalise_vectors
from sldisent.models.variables import Variables

_DIRECTION_DEVIATION = 0.05
_HEAD_NORM_EPSILON = 1e-5


class CosineBackbone(Backbone):
    """A backbone with a `CosineHead` for each label column."""

    config_keys = frozenset({"model.centres", "model.cosine_scale", "model.imprint"})

    @property
    def member_count(self) -> int:
        """The number of ensemble members whose embeddings `Encoding.temporal` concatenates."""
        return 1

    def apply_head(
        self, embedding: Float[Array, "batch size"], head: Head, name: str, mode: Mode
    ) -> HeadLogits:
        model = self.config.model
        members = CosineHead(
            self.member_count, head.class_count, model.centres, model.cosine_scale, mode, name=name
        )(embedding)
        return HeadLogits(members.mean(axis=1), members)

    def imprint_head(
        self,
        parameters: Variables,
        embeddings: Float[np.ndarray, "clips size"],
        is_in_class: Bool[np.ndarray, "clips classes"],
    ) -> Variables:
        """Set each class's first direction to the mean direction of its `embeddings`."""
        shape = (self.member_count, -1)
        scale = (embeddings.var(axis=0) + _HEAD_NORM_EPSILON) ** -0.5
        space = EmbeddingSpace(embeddings.mean(axis=0).reshape(shape), scale.reshape(shape))
        sums = is_in_class.T @ space.normalise_embeddings(embeddings)
        means = normalise_vectors(sums.reshape(len(sums), *shape)).swapaxes(0, 1)
        # The norm of a random direction, since it determines the effective learning rate.
        norm = _DIRECTION_DEVIATION * means.shape[-1] ** 0.5
        return {"directions": parameters["directions"].at[:, : len(sums)].set(norm * means)}

    def get_embedding_space(self, variables: Variables) -> EmbeddingSpace:
        """All heads standardise the same embedding, so the first one's statistics serve."""
        statistics = variables["batch_stats"]["head0"]["BatchNorm_0"]
        shape = (self.member_count, -1)
        scale = (statistics["var"] + _HEAD_NORM_EPSILON) ** -0.5
        return EmbeddingSpace(statistics["mean"].reshape(shape), scale.reshape(shape))


class CosineHead(nn.Module):
    """Each member's logits are `scale` times the cosines of its embedding and the classes.

    A class has `centre_count` directions, one for each variant of a sign. Its logit is their
    log-mean-exp, a smooth maximum.
    """

    member_count: int
    class_count: int
    centre_count: int
    scale: float
    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "batch size"]) -> Float[Array, "batch members classes"]:
        x = nn.BatchNorm(
            not self.mode.training,
            momentum=NORM_MOMENTUM,
            epsilon=_HEAD_NORM_EPSILON,
            use_bias=False,
            use_scale=False,
            axis_name=self.mode.axis_name,
        )(x).reshape(len(x), self.member_count, -1)
        shape = (self.member_count, self.centre_count * self.class_count, x.shape[-1])
        directions = self.param("directions", nn.initializers.normal(_DIRECTION_DEVIATION), shape)
        cosines = jnp.einsum("bmd,mcd->bmc", normalise_vectors(x), normalise_vectors(directions))
        logits = self.scale * cosines
        if self.centre_count == 1:
            return logits
        logits = logits.reshape(len(x), self.member_count, self.centre_count, self.class_count)
        return nn.logsumexp(logits, axis=2) - math.log(self.centre_count)
