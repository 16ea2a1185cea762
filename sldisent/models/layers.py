"""Layers shared by the encoders and heads. Parameters are float32; inputs set the precision."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from sldisent.ops.channels import add_bias, apply_batch_norm, normalise_channels
from sldisent.ops.convolution import convolve_2d
from sldisent.ops.recurrence import run_lstm

LEAKY_RELU_SLOPE = 0.2
NORM_MOMENTUM = 0.9
he_normal = nn.initializers.variance_scaling(2.0, "fan_in", "normal")


class Conv(nn.Module):
    """A square convolution with the same padding on every side."""

    features: int
    size: int
    stride: int = 1
    use_bias: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width inputs"]
    ) -> Float[Array, "batch rows columns features"]:
        kernel = self.param("kernel", he_normal, (self.size, self.size, x.shape[-1], self.features))
        y = convolve_2d(x, kernel.astype(x.dtype), (self.stride, self.stride))
        if self.use_bias:
            y = add_bias(y, self.param("bias", nn.initializers.zeros, (self.features,)))
        return y


class BatchNorm(nn.Module):
    """Linen's BatchNorm, on `apply_batch_norm`. Devices along `axis_name` share a batch."""

    training: bool
    axis_name: str | None = None
    epsilon: float = 1e-5
    initial_bias: float = 0.0

    @nn.compact
    def __call__(self, x: Float[Array, "*batch channels"]) -> Float[Array, "*batch channels"]:
        shape = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "var", jnp.ones, shape)
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.constant(self.initial_bias), shape)
        if not self.training or self.is_initializing():
            return normalise_channels(x, mean.value, variance.value, scale, bias, self.epsilon)
        y, *statistics = apply_batch_norm(x, scale, bias, self.epsilon, self.axis_name)
        for running, value in zip((mean, variance), statistics, strict=True):
            running.value = NORM_MOMENTUM * running.value + (1 - NORM_MOMENTUM) * value
        return y


class LSTM(nn.Module):
    """One LSTM layer (Eq. 3), with a single bias whose forget gate starts open."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "batch time inputs"]) -> Float[Array, "batch time features"]:
        def initialise_gate_biases(*_: object) -> Array:
            return jnp.repeat(jnp.array([0.0, 1.0, 0.0, 0.0]), self.features)

        project = nn.Dense(
            4 * self.features, dtype=x.dtype, bias_init=initialise_gate_biases, name="input"
        )
        kernel = self.param(
            "kernel", nn.initializers.lecun_normal(), (self.features, 4 * self.features)
        )
        drive = project(x.swapaxes(0, 1)).astype(jnp.float32)
        return run_lstm(drive, kernel.astype(x.dtype)).swapaxes(0, 1)


def apply_dropout(
    x: Float[Array, "batch ..."], rate: float, keys: PRNGKeyArray | None, salt: int
) -> Float[Array, "batch ..."]:
    """Apply dropout at `rate`, unless `keys` is None. `salt` distinguishes the layers.

    Each clip has its own key, so its mask does not depend on the device that it is on.
    """
    if keys is None or rate == 0:
        return x
    keep = jax.vmap(
        lambda key: jax.random.bernoulli(jax.random.fold_in(key, salt), 1 - rate, x.shape[1:])
    )(keys)
    return jnp.where(keep, x / (1 - rate), 0)
