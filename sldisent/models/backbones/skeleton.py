"""The skeleton backbone: an ensemble of temporal convolutions over keypoint features."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sldisent.modalities.base import Examples
from sldisent.modalities.skeleton import SkeletonModality
from sldisent.modalities.skeleton_augmentation import Gesture
from sldisent.models.backbones.base import Encoding, Mode
from sldisent.models.backbones.cosine import CosineBackbone
from sldisent.models.backbones.temporal import apply_dense_layer, convolve_over_time
from sldisent.models.skeleton_features import compute_handshape_features, compute_position_features

_BASE_CHANNEL_COUNT = 128


class SkeletonBackbone(CosineBackbone):
    """`model.members` networks, each with its own weights and augmentation, and cosine heads."""

    modality_class = SkeletonModality
    shape_keys = frozenset({"model.width", "model.members"})
    config_keys = CosineBackbone.config_keys | shape_keys | {"model.dropout"}

    @property
    def member_count(self) -> int:
        return self.config.model.members

    @property
    def channel_count(self) -> int:
        """The width of one member's layers."""
        return max(4, round(_BASE_CHANNEL_COUNT * self.config.model.width))

    @property
    def embedding_size(self) -> int:
        return self.member_count * 4 * self.channel_count

    def augment_examples(self, examples: Examples, keys: PRNGKeyArray | None) -> Gesture:
        """Return a batch for each member, or without `keys` one batch that all members share."""
        if keys is None:
            return super().augment_examples(examples, None)
        return jax.vmap(super().augment_examples, (None, 0))(examples, self._split_keys(keys))

    def encode_inputs(self, inputs: Gesture, keys: PRNGKeyArray | None, mode: Mode) -> Encoding:
        ensemble = nn.vmap(
            SkeletonNetwork,
            in_axes=(None if keys is None else 0, 0),
            out_axes=-2,
            variable_axes={"params": 0, "batch_stats": 0},
            split_rngs={"params": True},
            axis_size=self.member_count,
        )(self.channel_count, self.config.model.dropout, mode, name="encoder")
        steps, embedding = ensemble(inputs, None if keys is None else self._split_keys(keys))
        steps = steps.reshape(*steps.shape[:2], -1)
        return Encoding(steps, steps, embedding.reshape(len(embedding), -1))

    def _split_keys(self, keys: PRNGKeyArray) -> PRNGKeyArray:
        """Return keys of shape (members, batch)."""
        return jax.vmap(lambda key: jax.random.split(key, self.member_count), 0, 1)(keys)


class SkeletonNetwork(nn.Module):
    """One member. It returns each step's embedding before the convolutions, and the clip's."""

    channel_count: int
    dropout_rate: float
    mode: Mode

    @nn.compact
    def __call__(
        self, gestures: Gesture, keys: PRNGKeyArray | None
    ) -> tuple[Float[Array, "batch time channels"], Float[Array, "batch 4*channels"]]:
        apply_layer = partial(apply_dense_layer, features=self.channel_count, mode=self.mode)
        hands = nn.relu(apply_layer(jax.vmap(compute_handshape_features)(gestures), "hand"))
        positions = nn.relu(apply_layer(jax.vmap(compute_position_features)(gestures), "place"))
        steps = apply_layer(jnp.concatenate([hands[:, :, 0], hands[:, :, 1], positions], -1), "mix")
        return steps, convolve_over_time(steps, self.dropout_rate, keys, self.mode)
