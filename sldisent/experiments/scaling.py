"""`measure_scaling`: training throughput as a function of the number of local devices."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jax
from flax import jax_utils
from matplotlib.figure import Figure

from sldisent.config.loading import load_config
from sldisent.data.store import Store
from sldisent.models.network import initialise_variables
from sldisent.runs.runtime import configure_process
from sldisent.training.devices import DeviceGroup
from sldisent.training.examples import create_clip_reader
from sldisent.training.plan import plan_run
from sldisent.training.runner import TrainStepRunner
from sldisent.training.sources import create_source
from sldisent.training.step import create_train_state

_WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Measurement:
    """The median step time. `collectives` and `input` are fractions of `seconds`."""

    kind: str  # "strong" fixes the global batch size, and "weak" the per-device batch size.
    devices: int
    batch_size: int
    seconds: float
    collectives: float
    input: float


@dataclass(frozen=True)
class Scaling:
    """The result of `measure_scaling`. `measurements[0]` is the single-device baseline."""

    device_kind: str
    gradient_bytes: int
    measurements: list[Measurement]

    def compute_efficiency(self, measurement: Measurement) -> float:
        """Return the per-device throughput of `measurement`, relative to the baseline."""
        baseline = self.measurements[0]
        throughput = measurement.batch_size / measurement.seconds / measurement.devices
        return throughput / (baseline.batch_size / baseline.seconds)

    def projected_efficiency(self, devices: int, bytes_a_second: float) -> float:
        """Return the weak-scaling efficiency projected for `devices` devices.

        Assumes that the only overhead is a ring all-reduce at a bandwidth of `bytes_a_second`.
        """
        all_reduce_seconds = 2 * (devices - 1) / devices * self.gradient_bytes / bytes_a_second
        return self.measurements[0].seconds / (self.measurements[0].seconds + all_reduce_seconds)

    def markdown(self) -> str:
        """Return a Markdown table of the measurements, with the device kind and gradient size."""
        rows = [
            f"| {row.kind} | {row.devices} | {row.batch_size} | {row.batch_size / row.seconds:.1f} "
            f"| {self.compute_efficiency(row):.0%} | {row.collectives:.1%} | {row.input:.1%} |"
            for row in self.measurements
        ]
        header = "| Scaling | Devices | Batch | Clips/s | Efficiency | Collectives | Input wait |"
        summary = f"On {self.device_kind}, with {self.gradient_bytes / 1e6:.1f} MB of gradients."
        return "\n".join([header, "| --- " * 7 + "|", *rows, "", summary, self._get_caveat()])

    def plot(self) -> Figure:
        """Return a figure of the speed-up against the device count."""
        figure = Figure((5.5, 3.8), layout="constrained")
        axes = figure.subplots()
        device_counts = sorted({measurement.devices for measurement in self.measurements})
        axes.plot(device_counts, device_counts, ":", color="grey", label="ideal")
        for kind in ("strong", "weak"):
            series = [
                measurement
                for measurement in self.measurements
                if measurement.kind == kind or measurement.devices == 1
            ]
            speedups = [
                measurement.devices * self.compute_efficiency(measurement) for measurement in series
            ]
            axes.plot([measurement.devices for measurement in series], speedups, "o-", label=kind)
        axes.set(
            xlabel=f"devices ({self.device_kind})", ylabel="speed-up", xticks=device_counts, ylim=0
        )
        axes.set_title(self._get_caveat(), fontsize=9)
        axes.legend()
        return figure

    def _get_caveat(self) -> str:
        caveat = "Virtual CPU devices share the same cores, so they say little of real ones."
        return caveat if self.device_kind == "cpu" else ""


def measure_scaling(
    config: str | PathLike,
    data: str | PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    steps: int = 10,
) -> Scaling:
    """Time training steps, including input, on 1, 2, 4, ... local devices. No run is written.

    Args:
        config: A config name or file, as in `train`.
        data: The directory of a prepared store.
        overrides: Config values by dotted key.
        steps: The number of timed steps for each measurement.
    """
    configure_process()
    timed_step_count = _WARM_UP_STEPS + steps + 1
    settings = {**(overrides or {}), "model.weights": ""}
    base_batch_size = load_config(config, settings).train.batch_size
    local_devices = jax.local_devices()
    device_counts = [1 << power for power in range(len(local_devices).bit_length())]
    plans = [("strong", n, base_batch_size) for n in device_counts if base_batch_size % n == 0]
    measurements = []
    for kind, device_count, batch_size in plans + [
        ("weak", n, n * base_batch_size) for n in device_counts[1:]
    ]:
        batch_settings = settings | {"train.batch_size": batch_size}
        run, store = plan_run(config, batch_settings, Store.open(data), Path(data))
        variables = initialise_variables(run.build_network(), run.config.seed)
        state = create_train_state(variables, run.config, run.steps)
        params = jax.device_get(variables["params"])
        group = DeviceGroup(run.config, local_devices[:device_count])
        source = create_source(run, store, create_clip_reader(run, store).read_example, group)
        step_runner = TrainStepRunner(state, run.build_network(), run.config, run.steps, group)
        with source.open_blocks((0, timed_step_count)) as blocks:
            step_metrics = list(step_runner.run_steps(blocks, timed_step_count))
        # Exclude the last step, whose time includes no input for a next step.
        step_metrics = step_metrics[_WARM_UP_STEPS:-1]
        seconds = statistics.median(step["seconds"] for step in step_metrics)
        input_seconds = statistics.median(step["input_seconds"] for step in step_metrics)
        all_reduce_seconds = (
            _measure_all_reduce_seconds(params, group.devices) if device_count > 1 else 0
        )
        measurements.append(
            Measurement(
                kind,
                len(group.devices),
                batch_size,
                seconds,
                collectives=all_reduce_seconds / seconds,
                input=input_seconds / seconds,
            )
        )
    gradient_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    return Scaling(local_devices[0].device_kind, gradient_bytes, measurements)


def _measure_all_reduce_seconds(gradients: Any, devices: list[Any]) -> float:
    """Time an isolated all-reduce of `gradients`. In a step, it may overlap with computation."""
    all_reduce = jax.pmap(lambda tree: jax.lax.pmean(tree, "devices"), "devices", devices=devices)
    replicas = jax_utils.replicate(gradients, devices)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready(all_reduce(replicas))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
