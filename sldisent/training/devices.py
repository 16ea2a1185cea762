"""Placement of arrays and functions: `jit` on one device, `pmap` on multiple devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped
from ml_collections import ConfigDict

from sldisent.errors import UserError
from sldisent.ops.kernels import compile_with_onednn

_AXIS_NAME = "devices"


class DeviceGroup:
    """The devices that share each training batch.

    Attributes:
        devices: The devices of all hosts.
        local_indices: The indices in `devices` of this host's devices.
        axis_name: The name of `pmap`'s axis, or None with a single device.
    """

    def __init__(self, config: ConfigDict, devices: list[Any] | None = None) -> None:
        devices = devices or jax.devices()
        self._microbatch_count = config.train.accumulate
        microbatch_size = config.train.batch_size // self._microbatch_count
        if jax.process_count() > 1 and microbatch_size % len(devices):
            raise UserError(
                "config.train.batch_size must be a multiple of "
                f"{self._microbatch_count * len(devices)}, to divide over the {len(devices)} "
                "devices of all hosts"
            )
        # Use the largest device count that divides the microbatch size; other devices stay idle.
        device_count = max(n for n in range(1, len(devices) + 1) if microbatch_size % n == 0)
        self.devices = devices[:device_count]
        self.axis_name = _AXIS_NAME if device_count > 1 else None
        self.local_indices = [
            index
            for index, device in enumerate(self.devices)
            if device.process_index == jax.process_index()
        ]
        self._sharding: Any = self.devices[0]
        if self.axis_name:
            mesh = jax.sharding.Mesh([self.devices[i] for i in self.local_indices], _AXIS_NAME)
            self._sharding = jax.NamedSharding(mesh, jax.P(_AXIS_NAME))

    def split_batches(
        self, values: Shaped[np.ndarray, "steps batch"]
    ) -> Shaped[np.ndarray, "steps devices clips"]:
        """Divide each microbatch of `values` over the devices of all hosts."""
        shape = (len(values), len(self.devices), -1)
        return (
            values.reshape(shape[0], self._microbatch_count, *shape[1:])
            .swapaxes(1, 2)
            .reshape(shape)
        )

    def compile_function(self, function: Callable, *, donate_first: bool = False) -> Callable:
        """Compile `function` for each device. With `donate_first`, it reuses its first argument."""
        donated = (0,) if donate_first else ()
        if self.axis_name is None:
            return compile_with_onednn(jax.jit(function, donate_argnums=donated))
        return compile_with_onednn(
            jax.pmap(function, self.axis_name, devices=self.devices, donate_argnums=donated)
        )

    def shard_tree(self, tree: Any) -> Any:
        """Copy `tree`, whose arrays have a leading axis of local devices, to those devices."""
        if self.axis_name is None:
            tree = jax.tree.map(lambda x: x[0], tree)
        return jax.device_put(tree, self._sharding)

    def replicate_tree(self, tree: Any) -> Any:
        """Copy `tree` to each local device."""
        if self.axis_name is None:
            return jax.device_put(tree, self._sharding)
        count = len(self.local_indices)
        return self.shard_tree(jax.tree.map(lambda x: np.stack([x] * count), tree))

    def create_zeros(self, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """Allocate zeros of `shape` and `dtype` on each local device, without a host copy."""
        if self.axis_name:
            shape = (len(self.local_indices), *shape)
        return jnp.zeros(shape, dtype, device=self._sharding)

    def fetch_tree(self, tree: Any) -> Any:
        """Return a host copy of the first local device's part of `tree`."""
        if self.axis_name is None:
            return jax.tree.map(np.array, tree)
        return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)
