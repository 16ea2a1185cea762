"""ResNet-18 and ResNet-34 as frame encoders, optionally with ImageNet weights from timm."""

from functools import partial
from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array, Float

from sldisent.models.backbones.base import Backbone, Mode
from sldisent.models.backbones.motion import MotionBackbone
from sldisent.models.backbones.recurrent import FRAME_EMBEDDING_SIZE, RecurrentBackbone
from sldisent.models.backbones.temporal import apply_dense_layer
from sldisent.models.layers import BatchNorm, Conv
from sldisent.models.timm_weights import find_timm_weights, load_timm_weights
from sldisent.models.variables import Variables
from sldisent.ops.pooling import apply_max_pool


class _ResNetBackbone(Backbone):
    """A backbone whose module `encoder` is a `ResNetEncoder`."""

    has_pretrained_weights = True
    block_counts: ClassVar[tuple[int, ...]]
    imagenet_model: ClassVar[str]

    def load_pretrained_variables(self, variables: Variables, source: str) -> Variables:
        return load_timm_weights(variables, find_timm_weights(source, self.imagenet_model))


class ResNet18Backbone(_ResNetBackbone, RecurrentBackbone):
    """A ResNet-18 followed by an LSTM."""

    block_counts: ClassVar[tuple[int, ...]] = (2, 2, 2, 2)
    imagenet_model = "timm/resnet18.a1_in1k"

    def build_frame_encoder(self, mode: Mode) -> nn.Module:
        return ResNetEncoder(self.block_counts, mode, FRAME_EMBEDDING_SIZE, name="encoder")


class ResNet34Backbone(ResNet18Backbone):
    """A ResNet-34 followed by an LSTM."""

    block_counts = (3, 4, 6, 3)
    imagenet_model = "timm/resnet34.a1_in1k"


class ResNet18MotionBackbone(_ResNetBackbone, MotionBackbone):
    """Three stages of a ResNet-18, and convolutions over time.

    The feature map is flattened, since its average would lose where the hands are.
    """

    shape_keys = MotionBackbone.shape_keys | {"data.size"}
    block_counts: ClassVar[tuple[int, ...]] = (2, 2, 2)
    imagenet_model = "timm/resnet18.tv_in1k"

    def encode_frames(
        self, pixels: Float[Array, "frames size size 3"], mode: Mode
    ) -> Float[Array, "frames features"]:
        features = ResNetEncoder(self.block_counts, mode, name="encoder")(pixels)
        features = features.reshape(len(pixels), -1)
        return apply_dense_layer(features, "projection", 2 * self.channel_count, mode)


class ResNet34MotionBackbone(ResNet18MotionBackbone):
    """Three stages of a ResNet-34, and convolutions over time."""

    block_counts = (3, 4, 6)
    imagenet_model = "timm/resnet34.tv_in1k"


class ResNetEncoder(nn.Module):
    """A ResNet of basic blocks (He et al. 2016, arXiv:1512.03385), with timm's layer names.

    It returns the last feature map or, with `embedding_size`, a projection of its average.
    """

    block_counts: tuple[int, ...]
    mode: Mode
    embedding_size: int | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "frames height width 3"]) -> Float[Array, "frames ..."]:
        norm = partial(BatchNorm, self.mode.training, self.mode.axis_name)
        # ReLU and max-pool commute, and this order leaves the ReLU a quarter of the pixels.
        x = nn.relu(
            apply_max_pool(norm(name="bn1")(Conv(64, 7, 2, name="conv1")(x)), (3, 3), (2, 2))
        )
        for stage, count in enumerate(self.block_counts):
            features = 64 << stage
            for block in range(count):
                prefix = f"layer{stage + 1}_{block}_"
                stride = 2 if stage and not block else 1
                y = nn.relu(
                    norm(name=prefix + "bn1")(Conv(features, 3, stride, name=prefix + "conv1")(x))
                )
                y = norm(name=prefix + "bn2")(Conv(features, 3, name=prefix + "conv2")(y))
                if stride == 2:
                    x = Conv(features, 1, name=prefix + "downsample_0")(x[:, ::2, ::2])
                    x = norm(name=prefix + "downsample_1")(x)
                x = nn.relu(x + y)
        if self.embedding_size is None:
            return x
        return nn.Dense(self.embedding_size, dtype=x.dtype, name="projection")(x.mean(axis=(1, 2)))
