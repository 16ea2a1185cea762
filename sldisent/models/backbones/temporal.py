"""Dilated convolutions over time, which turn the embeddings of a clip's steps into one.

These functions create their modules in the calling linen module.
"""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sldisent.models.backbones.base import Mode
from sldisent.models.layers import NORM_MOMENTUM, apply_dropout
from sldisent.ops.pooling import compute_maximum

_DILATIONS = (1, 2, 2)


def apply_dense_layer(
    x: Float[Array, "*batch inputs"], name: str, features: int, mode: Mode
) -> Float[Array, "*batch features"]:
    """Apply the linear layer `name` with `features` outputs to `x`, and then BatchNorm."""
    rows = nn.Dense(features, use_bias=False, name=name)(x.reshape(-1, x.shape[-1]))
    return standardise_features(rows, f"{name}_norm", mode).reshape(*x.shape[:-1], features)


def standardise_features(
    x: Float[Array, "*batch features"], name: str, mode: Mode
) -> Float[Array, "*batch features"]:
    """Apply linen's BatchNorm `name` to `x`."""
    return nn.BatchNorm(
        not mode.training, momentum=NORM_MOMENTUM, axis_name=mode.axis_name, name=name
    )(x)


def convolve_over_time(
    x: Float[Array, "batch time channels"],
    dropout_rate: float,
    keys: PRNGKeyArray | None,
    mode: Mode,
) -> Float[Array, "batch 4*channels"]:
    """Apply residual convolutions to `x`, and return their mean and maximum over time.

    With `keys`, each convolution's channels are dropped at `dropout_rate`.
    """
    _, step_count, channel_count = x.shape
    for index, dilation in enumerate(_DILATIONS):
        # A convolution as one matrix product, which is faster at this size.
        padded = jnp.pad(x, ((0, 0), (dilation, dilation), (0, 0)))
        taps = [padded[:, tap * dilation : tap * dilation + step_count] for tap in range(3)]
        residual = apply_dense_layer(jnp.concatenate(taps, -1), f"time{index}", channel_count, mode)
        channel_mask = apply_dropout(jnp.ones_like(x[:, :1]), dropout_rate, keys, 2 + index)
        x += nn.relu(residual) * channel_mask
    x = nn.relu(apply_dense_layer(x, "wide", 2 * channel_count, mode))
    return jnp.concatenate([x.mean(axis=1), compute_maximum(x, axis=1)], axis=-1)
