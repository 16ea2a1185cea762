"""Execution of train steps on the devices, several in each dispatch."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from ml_collections import ConfigDict

from sldisent.models.network import Network
from sldisent.models.variables import Variables
from sldisent.ops.allocator import release_freed_memory
from sldisent.ops.hardware import resolve_precision
from sldisent.training.batches import Block, select_batch
from sldisent.training.devices import DeviceGroup
from sldisent.training.step import Metrics, TrainState, recompute_batch_stats, train_step

_MIN_RELEASE_SECONDS = 0.25  # Shorter dispatches free too little memory to justify a trim.


class TrainStepRunner:
    """Holds the `TrainState` on the devices and updates it, donating its buffers to each step.

    A dispatch runs up to `dispatch_size` steps in a compiled loop. The loop's bound is dynamic, so
    one program runs every step, and the results do not depend on how the steps are grouped.
    """

    def __init__(
        self,
        state: TrainState,
        network: Network,
        config: ConfigDict,
        steps: int,
        group: DeviceGroup,
        dispatch_size: int = 1,
    ) -> None:
        self._group = group
        self._dispatch_size = dispatch_size
        self.precision = resolve_precision(config.train.precision, group.devices[0])
        network = network.clone(dtype=jnp.dtype(self.precision), axis_name=group.axis_name)
        select = partial(
            select_batch, microbatch_count=config.train.accumulate, axis_name=group.axis_name
        )

        @jax.jit  # So that `eval_shape` and the loop share one trace.
        def apply_step(state: TrainState, block: Block) -> tuple[TrainState, Metrics]:
            batch = select(block, state.step)
            return train_step(state, batch, network=network, config=config, steps=steps)

        def apply_steps(state: TrainState, block: Block) -> tuple[TrainState, Metrics]:
            def apply_and_record(index: Any, carry: tuple[TrainState, Metrics]) -> Any:
                state, metrics = apply_step(carry[0], block)
                return state, jax.tree.map(lambda x, y: x.at[index].set(y), carry[1], metrics)

            shapes = jax.eval_shape(apply_step, state, block)[1]
            history = {name: jnp.zeros(dispatch_size) for name in shapes}
            count = jnp.minimum(dispatch_size, block.stop_step - state.step)
            return lax.fori_loop(0, count, apply_and_record, (state, history))

        def add_batch_stats(batch_stats: Variables, params: Any, block: Block, step: Any) -> Any:
            return recompute_batch_stats(
                params, batch_stats, select(block, step), step, network=network, config=config
            )

        self._apply_steps = group.compile_function(apply_steps, donate_first=True)
        self._add_batch_stats = group.compile_function(add_batch_stats)
        self._state = group.replicate_tree(state)

    def run_steps(
        self, blocks: Iterator[tuple[range, Block]], stop_step: int
    ) -> Iterator[dict[str, float]]:
        """Train on `blocks` up to `stop_step`, and yield the metrics of each step.

        The next block is copied and dispatched before the metrics of the current one are read, so
        the devices stay busy. The steps of a dispatch share its duration equally.
        """
        previous_time = time.perf_counter()
        dispatches = self._dispatch_steps(blocks, stop_step)
        current = next(dispatches, None)
        while current:
            count, input_seconds, history = current
            current = next(dispatches, None)
            history = self._group.fetch_tree(history)
            seconds = time.perf_counter() - previous_time
            previous_time += seconds
            if seconds > _MIN_RELEASE_SECONDS:
                release_freed_memory()
            for index in range(count):
                metrics = {name: float(values[index]) for name, values in history.items()}
                yield {
                    "input_seconds": input_seconds / count,
                    **metrics,
                    "seconds": seconds / count,
                }

    def recompute_batch_stats(self, blocks: Iterable[tuple[range, Block]]) -> Variables:
        """Return the BatchNorm statistics of `blocks`, from step 0, at the current parameters."""
        variables = self._state.variables
        zeros = jax.tree.map(np.zeros_like, self._group.fetch_tree(variables["batch_stats"]))
        batch_stats = self._group.replicate_tree({"batch_stats": zeros})
        for steps, block in blocks:
            for step in steps:
                batch_stats = self._add_batch_stats(
                    batch_stats,
                    variables["params"],
                    block,
                    self._group.replicate_tree(np.int32(step)),
                )
                jax.block_until_ready(batch_stats)
                release_freed_memory()
        return self._group.fetch_tree(batch_stats)

    def fetch_state(self) -> TrainState:
        """Return a host copy of the state, which later steps do not overwrite."""
        return self._group.fetch_tree(self._state)

    def _dispatch_steps(
        self, blocks: Iterator[tuple[range, Block]], stop_step: int
    ) -> Iterator[tuple[int, float, Metrics]]:
        """Yield each dispatch's step count, wait for input and metrics, without blocking on it."""
        steps = range(0)
        while steps.stop < stop_step:
            start_time = time.perf_counter()
            steps, block = next(blocks)
            input_seconds = time.perf_counter() - start_time
            for step in steps[:: self._dispatch_size]:
                self._state, history = self._apply_steps(self._state, block)
                yield min(self._dispatch_size, steps.stop - step), input_seconds, history
                input_seconds = 0
