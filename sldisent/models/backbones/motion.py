"""The base of the backbones that encode each frame and then convolve over time."""

import abc

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Real

from sldisent.models.backbones.base import Encoding, Mode
from sldisent.models.backbones.cosine import CosineBackbone
from sldisent.models.backbones.temporal import (
    apply_dense_layer,
    convolve_over_time,
    standardise_features,
)
from sldisent.models.pixels import PIXEL_KEYS, prepare_pixels

_BASE_CHANNEL_COUNT = 128


class MotionBackbone(CosineBackbone):
    """A frame encoder followed by `MotionEncoder`."""

    shape_keys = frozenset({"model.width"})
    config_keys = CosineBackbone.config_keys | PIXEL_KEYS | shape_keys | {"model.dropout"}

    def scale_channel_count(self, base_count: int) -> int:
        """Return `base_count` multiplied by `model.width`."""
        return max(4, round(base_count * self.config.model.width))

    @property
    def channel_count(self) -> int:
        """The width of the convolutions over time."""
        return self.scale_channel_count(_BASE_CHANNEL_COUNT)

    @property
    def embedding_size(self) -> int:
        return 4 * self.channel_count

    @abc.abstractmethod
    def encode_frames(
        self, pixels: Float[Array, "frames size size 3"], mode: Mode
    ) -> Float[Array, "frames features"]:
        """Return the embedding of each frame in `pixels`."""

    def encode_inputs(
        self, inputs: Real[Array, "batch time size size 3"], keys: PRNGKeyArray | None, mode: Mode
    ) -> Encoding:
        steps = self.encode_frames(prepare_pixels(inputs, self.config, mode.dtype), mode)
        steps = steps.reshape(*inputs.shape[:2], -1).astype(jnp.float32)
        motion = MotionEncoder(self.channel_count, self.config.model.dropout, mode, name="motion")
        return Encoding(steps, steps, motion(steps, keys))


class MotionEncoder(nn.Module):
    """Convolutions over time of each step's embedding and of its offset from the clip's mean.

    The offset is standardised separately, so that small movements are not lost beside appearance.
    """

    channel_count: int
    dropout_rate: float
    mode: Mode

    @nn.compact
    def __call__(
        self, steps: Float[Array, "batch time features"], keys: PRNGKeyArray | None
    ) -> Float[Array, "batch 4*channels"]:
        offsets = steps - steps.mean(axis=1, keepdims=True)
        x = jnp.concatenate([steps, standardise_features(offsets, "offset_norm", self.mode)], -1)
        x = apply_dense_layer(x, "mix", self.channel_count, self.mode)
        return convolve_over_time(x, self.dropout_rate, keys, self.mode)
