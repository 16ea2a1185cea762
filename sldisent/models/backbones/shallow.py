"""The shallow convolutional encoder of Erdoğan and Baytaş."""

from functools import partial

import flax.linen as nn
from jaxtyping import Array, Float

from sldisent.models.backbones.base import Mode
from sldisent.models.backbones.motion import MotionBackbone
from sldisent.models.backbones.recurrent import FRAME_EMBEDDING_SIZE, RecurrentBackbone
from sldisent.models.layers import LEAKY_RELU_SLOPE, BatchNorm, Conv, he_normal

_NORM_KEYS = frozenset({"model.batch_norm", "model.conv_batch_norm"})


class ShallowBackbone(RecurrentBackbone):
    """`ShallowEncoder` followed by an LSTM."""

    config_keys = RecurrentBackbone.config_keys | _NORM_KEYS
    shape_keys = RecurrentBackbone.shape_keys | _NORM_KEYS | {"data.size"}

    def build_frame_encoder(self, mode: Mode) -> nn.Module:
        model = self.config.model
        return ShallowEncoder(mode, model.batch_norm, model.conv_batch_norm, name="encoder")


class ShallowMotionBackbone(MotionBackbone):
    """`ShallowEncoder` with BatchNorm and narrow linear layers, and convolutions over time."""

    shape_keys = MotionBackbone.shape_keys | {"data.size"}

    def encode_frames(
        self, pixels: Float[Array, "frames size size 3"], mode: Mode
    ) -> Float[Array, "frames features"]:
        size = 2 * self.channel_count
        return ShallowEncoder(mode, hidden_size=size, embedding_size=size, name="encoder")(pixels)


class ShallowEncoder(nn.Module):
    """Eight convolutions of 8 to 64 channels, then two linear layers, by default the paper's.

    `batch_norm` standardises the last two layers. Without it, the embeddings acquire a large
    component that all frames share, and the loss can rest near chance for hundreds of steps.
    `conv_batch_norm` standardises the convolutions, which allows a higher learning rate.
    """

    mode: Mode
    batch_norm: bool = True
    conv_batch_norm: bool = True
    hidden_size: int = 1024
    embedding_size: int = FRAME_EMBEDDING_SIZE

    @nn.compact
    def __call__(self, x: Float[Array, "frames height width 3"]) -> Float[Array, "frames size"]:
        norm = partial(BatchNorm, self.mode.training, self.mode.axis_name)
        for layer in range(1, 9):
            size, stride = (3, 1) if layer % 2 else (4, 2)
            x = Conv(8 * layer, size, stride, not self.conv_batch_norm, name=f"conv{layer}")(x)
            if self.conv_batch_norm:
                x = norm(name=f"conv{layer}_norm")(x)
            x = nn.leaky_relu(x, LEAKY_RELU_SLOPE)

        def normalise_features(x: Array, name: str) -> Array:
            return norm(name=name)(x) if self.batch_norm else x

        dense = partial(nn.Dense, use_bias=not self.batch_norm, dtype=x.dtype)
        x = dense(self.hidden_size, kernel_init=he_normal, name="hidden")(x.reshape(len(x), -1))
        x = nn.leaky_relu(normalise_features(x, "norm1"), LEAKY_RELU_SLOPE)
        return normalise_features(dense(self.embedding_size, name="projection")(x), "norm2")
