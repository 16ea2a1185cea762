"""S3D (Xie et al. 2018, arXiv:1712.04851), cut into the stages that VKNet's laterals join."""

import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sldisent.modalities.window import VKNET_POINTS
from sldisent.models.layers import BatchNorm
from sldisent.ops.convolution import convolve_3d
from sldisent.ops.heatmaps import convolve_heatmaps
from sldisent.ops.pooling import apply_max_pool

type Volume = Float[Array, "batch time height width channels"]
type Profiles = tuple[Float[Array, "batch time 63 height"], Float[Array, "batch time 63 width"]]

STAGES = (range(1), range(1, 4), range(4, 7), range(7, 13), range(13, 16))
_POOLS = {  # Window and strides.
    1: ((1, 3, 3), (1, 2, 2)),
    4: ((1, 3, 3), (1, 2, 2)),
    7: ((3, 3, 3), (2, 2, 2)),
    13: ((2, 2, 2), (2, 2, 2)),
}
_MIXES = {
    5: (64, 96, 128, 16, 32, 32),
    6: (128, 128, 192, 32, 96, 64),
    8: (192, 96, 208, 16, 48, 64),
    9: (160, 112, 224, 24, 64, 64),
    10: (128, 128, 256, 24, 64, 64),
    11: (112, 144, 288, 32, 64, 64),
    12: (256, 160, 320, 32, 128, 128),
    14: (256, 160, 320, 32, 128, 128),
    15: (384, 192, 384, 48, 128, 128),
}


@dataclass(frozen=True)
class LayerSettings:
    """What every layer shares. `width` multiplies the channels."""

    width: float
    training: bool
    rematerialise: bool
    dtype: Any
    axis_name: str | None


def scale_channels(full_channels: int, width: float) -> int:
    """Return `full_channels` times `width`, rounded to a multiple of 8."""
    return 8 * max(1, round(full_channels * width / 8))


def count_output_channels(width: float) -> int:
    """Return the size of a stream's feature at `width`."""
    return sum(scale_channels(_MIXES[15][i], width) for i in (0, 2, 4, 5))


def initialise_kernels(params: Any, seed: int) -> Any:
    """Return `params` with every `Conv3d` kernel drawn from `seed`.

    The scale is small, since the laterals have no normalisation. NumPy draws the kernels,
    because XLA takes over a minute to compile a generator for each.
    """
    rng = np.random.default_rng(seed)

    def draw_kernel(x: Array) -> Any:
        if x.ndim != 5:
            return x
        kernel = (2 * rng.random(x.shape, np.float32) - 1) * 0.4 / math.sqrt(x.size / x.shape[-1])
        if x.shape[3] == len(VKNET_POINTS):  # So that the heatmaps' background cancels out.
            kernel -= kernel.mean(axis=3, keepdims=True)
        return kernel

    return jax.tree.map(draw_kernel, params)


class Conv3d(nn.Module):
    """A convolution over space or time, which `initialise_kernels` initialises.

    Heatmaps come as their profiles.
    """

    features: int
    window: tuple[int, int, int]
    stride: int = 1
    transpose: bool = False

    @nn.compact
    def __call__(self, x: Volume | Profiles, dtype: Any) -> Volume:
        inputs = x[0].shape[2] if isinstance(x, tuple) else x.shape[-1]
        kernel = self.param("kernel", nn.initializers.zeros, (*self.window, inputs, self.features))
        if isinstance(x, tuple):
            return convolve_heatmaps(*x, kernel.astype(dtype), self.stride)
        return convolve_3d(x, kernel.astype(dtype), self.stride, self.transpose)


class Layer(nn.Module):
    """Layer `index` of S3D, with the release's names for its parts."""

    index: int
    settings: LayerSettings

    @nn.compact
    def __call__(self, x: Any) -> Volume:
        if self.index in _POOLS:
            return apply_max_pool(x, *_POOLS[self.index])
        if self.index == 0:
            return self._apply_separable(x, "", 64, size=7, stride=2)
        if self.index == 2:
            return self._apply_unit(x, "conv", 64)
        if self.index == 3:
            return self._apply_separable(x, "", 192)
        a, b1, b2, c1, c2, d = _MIXES[self.index]
        branches = [
            self._apply_unit(x, "branch0_0_conv", a),
            self._apply_separable(self._apply_unit(x, "branch1_0_conv", b1), "branch1_1_", b2),
            self._apply_separable(self._apply_unit(x, "branch2_0_conv", c1), "branch2_1_", c2),
            self._apply_unit(apply_max_pool(x, (3, 3, 3), (1, 1, 1)), "branch3_1_conv", d),
        ]
        return jnp.concatenate(branches, axis=-1)

    def _apply_separable(
        self, x: Any, prefix: str, full_channels: int, size: int = 3, stride: int = 1
    ) -> Volume:
        x = self._apply_unit(x, prefix + "conv_s", full_channels, (1, size, size), stride)
        return self._apply_unit(x, prefix + "conv_t", full_channels, (size, 1, 1), stride)

    def _apply_unit(
        self,
        x: Any,
        name: str,
        full_channels: int,
        window: tuple[int, int, int] = (1, 1, 1),
        stride: int = 1,
    ) -> Volume:
        settings = self.settings
        norm = BatchNorm(
            settings.training,
            settings.axis_name,
            epsilon=1e-3,
            # Without shortcuts, a network this deep is slow to learn unless its ReLUs start open.
            initial_bias=float(self.index < max(_MIXES)),
            name=name.replace("conv", "bn"),
        )
        convolution = Conv3d(
            scale_channels(full_channels, settings.width), window, stride, name=name
        )
        return nn.relu(norm(convolution(x, settings.dtype)))


class S3D(nn.Module):
    """One stream. Call it once for each of `STAGES`, in order."""

    settings: LayerSettings

    @nn.compact
    def __call__(self, x: Any, stage: range) -> Volume:
        layer = nn.remat(Layer) if self.settings.rematerialise else Layer
        for index in stage:
            x = layer(index, self.settings, name=f"layer{index}")(x)
        return x
