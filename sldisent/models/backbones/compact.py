"""The compact backbone: a small frame encoder with global pooling, and convolutions over time."""

from functools import partial

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from sldisent.models.backbones.base import Mode
from sldisent.models.backbones.motion import MotionBackbone
from sldisent.models.backbones.temporal import apply_dense_layer
from sldisent.models.layers import BatchNorm, Conv, he_normal
from sldisent.ops.pooling import compute_maximum

_PATCH_SIZE = 4
_BASE_CHANNEL_COUNTS = (32, 48, 64)


class CompactBackbone(MotionBackbone):
    """`CompactEncoder` followed by convolutions over time."""

    def encode_frames(
        self, pixels: Float[Array, "frames size size 3"], mode: Mode
    ) -> Float[Array, "frames features"]:
        channel_counts = (*map(self.scale_channel_count, _BASE_CHANNEL_COUNTS), self.channel_count)
        return CompactEncoder(channel_counts, mode, name="encoder")(pixels)


class CompactEncoder(nn.Module):
    """Four layers, and then each channel's maximum over the frame.

    The maximum makes a feature independent of the rest of the frame, which shows the signer's
    build and clothes. Position enters as a linear function of the coordinates.
    """

    channel_counts: tuple[int, ...]
    mode: Mode

    @nn.compact
    def __call__(self, x: Float[Array, "frames size size 3"]) -> Float[Array, "frames features"]:
        dense = partial(nn.Dense, use_bias=False, kernel_init=he_normal, dtype=x.dtype)
        norm = partial(BatchNorm, self.mode.training, self.mode.axis_name)
        channels = self.channel_counts
        frame_count = len(x)
        side = x.shape[1] // _PATCH_SIZE

        x = x.reshape(frame_count, side, _PATCH_SIZE, side, -1).swapaxes(2, 3)
        x = dense(channels[0], name="patch")(x.reshape(frame_count * side**2, -1))
        x = nn.relu(norm(name="norm1")(x)).reshape(frame_count, side, side, -1)
        x = norm(name="norm2")(Conv(channels[1], 3, stride=2, name="conv2")(x))
        axis = (2 * np.arange(x.shape[1]) + 1) / x.shape[1] - 1
        coordinates = np.stack(np.meshgrid(axis, axis), axis=-1)
        # Added after the norm: oneDNN has no fast kernel for a convolution fused with this sum.
        x = nn.relu(x + dense(channels[1], name="position")(coordinates))
        x = nn.relu(norm(name="norm3")(Conv(channels[2], 3, name="conv3")(x)))
        x = dense(channels[3], name="wide")(x.reshape(-1, channels[2]))
        x = nn.relu(norm(name="norm4")(x)).reshape(frame_count, -1, channels[3])
        return apply_dense_layer(compute_maximum(x, axis=1), "projection", channels[3], self.mode)
