"""Class probabilities of clips, in batches. Shared by validation, evaluation and prediction."""

import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Float

from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.evaluation.calibration import apply_temperature
from sldisent.modalities.base import Examples
from sldisent.models.variables import Variables
from sldisent.ops.allocator import release_freed_memory
from sldisent.ops.hardware import get_memory_size, resolve_precision
from sldisent.ops.kernels import compile_with_onednn, set_matmul_precision
from sldisent.runs.metadata import Run

type Probabilities = dict[str, Float[np.ndarray, " classes"]]  # By head.

PRECISION_VARIABLE = "SLDISENT_PRECISION"
_MIN_BFLOAT16_EXAMPLES = 128  # For fewer, compiling a second program takes longer than it saves.
_MIN_BFLOAT16_MARGIN = 0.1  # In logits. A closer decision is repeated in float32.
_RECHECK_BATCH_DIVISOR = 8
_MAX_ACCELERATOR_BATCH_SIZE = 64  # Per device. Decoding cannot overlap with a larger first batch.
_BYTES_PER_INPUT_VALUE = 340  # An upper estimate of the activations, from VKNet in float32.


class InferenceOutputs(NamedTuple):
    """The network's outputs for one example. `spatial` is the mean over time.

    `similarities` are to the run's references, and None if it has none.
    """

    probabilities: Probabilities
    spatial: Float[np.ndarray, " size"]
    temporal: Float[np.ndarray, " hidden"]
    similarities: Float[np.ndarray, " references"] | None = None


def build_inference_function(
    run: Run, *, rematerialise: bool = False, precision: str = "float32"
) -> Callable[[Variables, Examples], InferenceOutputs]:
    """Return the network of `run` as a pure function of variables and a batch, in `precision`."""
    network = run.build_network().clone(rematerialise=rematerialise, dtype=jnp.dtype(precision))

    def infer(variables: Variables, inputs: Examples) -> Any:
        with set_matmul_precision(network.dtype):
            outputs: Any = network.apply(variables, inputs)
        heads: Any = network.compute_probabilities(outputs)
        return InferenceOutputs(
            heads, outputs.spatial.mean(axis=1), outputs.temporal, outputs.similarities
        )

    return infer


class Classifier:
    """A run's network, compiled for inference on every local device.

    A clip comes as the list of its `windows` inputs, whose probabilities are averaged, and then
    calibrated by the heads' `temperatures`.

    Attributes:
        precision: The precision of large jobs. In bfloat16, an example whose decision is close
            is computed again in float32, so that rounding does not change its label.
        batch_size: The number of examples in a batch, over all devices.
    """

    def __init__(
        self, run: Run, windows: int = 1, temperatures: Mapping[str, float] | None = None
    ) -> None:
        if windows not in run.modality.window_counts:
            raise UserError(f"the number of windows must be 1, or 3 for VKNet, not {windows}")
        self._run = run
        self.windows = windows
        self.temperatures = temperatures or {}
        self._mesh = Mesh(jax.local_devices(), "clips")
        self.precision = _resolve_inference_precision(run)
        self._functions = {
            name: self._compile_network(name) for name in {"float32", self.precision}
        }
        self.batch_size = _compute_batch_size(run, self._mesh.size)

    def select_precision(self, example_count: int) -> str:
        """Return the precision for a job of `example_count` examples."""
        return self.precision if example_count >= _MIN_BFLOAT16_EXAMPLES else "float32"

    def replicate_variables(self, variables: Variables) -> Variables:
        """Copy `variables` to every local device, so that no batch has to."""
        return jax.device_put(variables, NamedSharding(self._mesh, PartitionSpec()))

    def classify_clips(
        self,
        variables: Variables,
        clips: Iterable[list[Examples]],
        batch_size: int,
        precision: str = "float32",
    ) -> Iterator[Probabilities]:
        """Yield the calibrated probabilities of each of `clips`, in order."""
        return (x.probabilities for x in self.infer_clips(variables, clips, batch_size, precision))

    def infer_clips(
        self,
        variables: Variables,
        clips: Iterable[list[Examples]],
        batch_size: int,
        precision: str = "float32",
    ) -> Iterator[InferenceOutputs]:
        """Yield the outputs of each of `clips`, averaged over its windows and calibrated."""
        examples = itertools.chain.from_iterable(clips)
        results = self._compute_outputs(variables, examples, batch_size, precision)
        for windows in itertools.batched(results, self.windows):
            outputs = jax.tree.map(lambda *x: np.mean(x, axis=0), *windows)
            probabilities = {
                head: self.calibrate_probabilities(head, outputs.probabilities[head])
                for head in self._run.config.model.heads
            }
            yield outputs._replace(probabilities=probabilities)

    def calibrate_probabilities(
        self, head: str, probabilities: Float[np.ndarray, " classes"]
    ) -> np.ndarray:
        """Return `probabilities` at the temperature of `head`."""
        is_multi_label = head in self._run.config.model.multi_label
        return apply_temperature(probabilities, self.temperatures.get(head, 1), is_multi_label)

    def classify_split(
        self,
        variables: Variables,
        store: Store,
        split: str,
        batch_size: int | None = None,
        *,
        show: bool = False,
    ) -> list[Probabilities]:
        """Return the probabilities of the clips of `split`, in the order of `store`."""
        clip_count = len(store.split(split))
        batch_size = min(batch_size or self.batch_size, clip_count)
        clips = self._run.modality.iterate_examples(
            store, split, window_count=self.windows, prefetch_count=batch_size, show_progress=show
        )
        return list(
            self.classify_clips(variables, clips, batch_size, self.select_precision(clip_count))
        )

    def read_split(
        self,
        variables: Variables,
        store: Store,
        split: str,
        start_index: int = 0,
        *,
        show: bool = False,
    ) -> Iterator[InferenceOutputs]:
        """Yield the outputs for the clips of `split`, from `start_index` on."""
        clips = self._run.modality.iterate_examples(
            store,
            split,
            start_index=start_index,
            prefetch_count=self.batch_size,
            show_progress=show,
        )
        return self._compute_outputs(variables, (window for (window,) in clips), self.batch_size)

    def _compile_network(self, precision: str) -> Callable:
        sharded = PartitionSpec("clips")
        infer = jax.shard_map(
            build_inference_function(self._run, precision=precision),
            mesh=self._mesh,
            in_specs=(PartitionSpec(), sharded),
            out_specs=sharded,
            check_vma=False,
        )
        return compile_with_onednn(jax.jit(infer))

    def _compute_outputs(
        self,
        variables: Variables,
        inputs: Iterable[Examples],
        batch_size: int,
        precision: str = "float32",
    ) -> Iterator[InferenceOutputs]:
        """Batches are padded to one shape, so they compile once."""
        padded_size = math.ceil(batch_size / self._mesh.size) * self._mesh.size
        for batch in itertools.batched(inputs, batch_size):
            padding = batch[:1] * (padded_size - len(batch))
            stacked = jax.tree.map(lambda *x: np.stack(x), *batch, *padding)
            outputs = jax.device_get(self._functions[precision](variables, stacked))
            release_freed_memory()
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(outputs)):
                raise UserError(
                    f"{self._run.path}: the network's outputs are not finite, so training has "
                    "diverged. Train in a new directory with a lower optimizer.learning_rate"
                )
            rows = [jax.tree.map(operator.itemgetter(i), outputs) for i in range(len(batch))]
            if precision != "float32":
                indices = [i for i, row in enumerate(rows) if self._is_decision_close(row)]
                recheck_size = max(self._mesh.size, self.batch_size // _RECHECK_BATCH_DIVISOR)
                exact = self._compute_outputs(variables, (batch[i] for i in indices), recheck_size)
                for index, row in zip(indices, exact, strict=True):
                    rows[index] = row
            yield from rows

    def _is_decision_close(self, outputs: InferenceOutputs) -> bool:
        """Return whether any head's answer is within `_MIN_BFLOAT16_MARGIN` of another answer."""
        for head, probabilities in outputs.probabilities.items():
            if head in self._run.config.model.multi_label:
                first = np.maximum(probabilities, 1 - probabilities)
                second = 1 - first
            else:
                second, first = np.sort(np.r_[0, probabilities])[-2:]
            if np.any(first < second * math.exp(_MIN_BFLOAT16_MARGIN)):
                return True
        return False


def _resolve_inference_precision(run: Run) -> str:
    """Return the environment's precision, or that in which `run` would train on this device.

    A converted or enrolled run uses float32, to match its release or its references.
    """
    is_exact = not run.steps or bool(run.references)
    precision = os.environ.get(PRECISION_VARIABLE, "")
    if precision not in ("", "float32", "bfloat16"):
        raise UserError(f"{PRECISION_VARIABLE} must be float32 or bfloat16, not {precision!r}")
    if is_exact or run.config.train.precision == "float32":
        return precision or "float32"
    return resolve_precision(precision or "auto", jax.local_devices()[0])


def _compute_batch_size(run: Run, device_count: int) -> int:
    """Return a size that fits the caches of a CPU, or the memory of `device_count` devices."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return max(run.modality.max_batch_size, device_count)
    value_count = sum(x.size for x in jax.tree.leaves(run.modality.get_example_spec()))
    # Half of the memory is left for the weights, and in training for the cache and the optimiser.
    capacity = get_memory_size(device) // (2 * _BYTES_PER_INPUT_VALUE * value_count)
    # A power of two, so that small changes of the memory limit compile no new program.
    return device_count * min(1 << max(0, capacity.bit_length() - 1), _MAX_ACCELERATOR_BATCH_SIZE)
