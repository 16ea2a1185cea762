"""Every speed target, beside tuned PyTorch on the same model and batch.

    python tools/benchmark.py [--only train vknet] [--eager] [--rounds 2] [--manifest CORPUS]

Each measurement runs in a separate process, one at a time. sldisent runs through its public API,
input included. "Tuned" PyTorch is channels-last with a fused optimiser, bfloat16 where the hardware
supports it, and compiled on a GPU. In `train` and `evaluate` it receives preprocessed tensors,
which for the skeleton backbone are the features. "Loader" is tuned PyTorch that reads the store
through a `DataLoader`. In `predict` both sides decode the videos with the same code. In "end to
end" both start from the videos, and the time includes imports and compilation.
Nothing is downloaded.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from benchmark_jobs import Job
from benchmark_scheduler import Scheduler, Task
from benchmark_tasks import (
    TaskFactory,
    create_parser,
    create_work_directory,
    describe_host,
    format_median_and_range,
    format_row,
    print_log,
    print_table_header,
    select_names,
)

ENCODERS = ("shallow", "resnet18")
ALL_TERMS = "shallow:reversal+kl+ot+mse"


@dataclass(frozen=True)
class Case:
    """The workers' function `benchmark_{work}` for `config`, and PyTorch's implementations."""

    work: str
    config: str
    settings: dict = field(default_factory=dict)
    references: tuple[str, ...] = ("tuned",)


def create_shape_settings(batch_size: int, frame_count: int, size: int) -> dict[str, int]:
    return {"train.batch_size": batch_size, "data.frames": frame_count, "data.size": size}


CASES = {
    **{f"train {name}": Case("train", name) for name in ("skeleton", *ENCODERS)},
    # Nothing was tuned on the small and the large shape.
    "train shallow, small": Case(
        "train", "shallow", create_shape_settings(6, 10, 80), ("tuned", "eager")
    ),
    "train resnet34, large": Case("train", "resnet34", create_shape_settings(4, 24, 208)),
    "train bosphorus_shallow": Case("train", "bosphorus_shallow"),
    "train vknet": Case("train", "vknet", {"train.batch_size": 1}),
    "evaluate skeleton": Case("evaluate", "skeleton"),
    **{f"evaluate {x}": Case("evaluate", x, references=("tuned", "loader")) for x in ENCODERS},
    **{f"{work} {name}": Case(work, name) for work in ("predict", "explain") for name in ENCODERS},
    "predict vknet": Case("predict_arrays", "vknet"),
    "annotate asl2000": Case("annotate", "skeleton", references=()),
    "enroll asl2000": Case("enroll", "skeleton", references=()),
    "end to end shallow": Case("end_to_end", "shallow"),
}


class Benchmark:
    """Measures the rows. They share the inputs that `scheduler` has already created."""

    def __init__(
        self, scheduler: Scheduler, factory: TaskFactory, arguments: argparse.Namespace
    ) -> None:
        self.scheduler = scheduler
        self.factory = factory
        self.arguments = arguments
        jax_machine = self.run_task(factory.create_machine_task("sldisent"))
        torch_machine = self.run_task(factory.create_machine_task("eager"))
        self.matrix_rates = torch_machine["matrix_rates"]
        self.versions = f"{jax_machine['versions']}; {torch_machine['versions']}"
        if jax_machine["platform"] != torch_machine["platform"]:
            sys.exit(f"the two sides must run on the same device, not {self.versions}")

    def run_task(self, task: Task) -> dict:
        """Return the values of `task`, or raise `ChildProcessError` if it fails."""
        for finished_task, result in self.scheduler.run_tasks([task]):
            print_log(finished_task, result)
        result = self.scheduler.results[task.name]
        if result.error:
            raise ChildProcessError(f"{task.name} {result.error}")
        return result.values

    def create_input_tasks(self, case: Case, job: Job) -> list[Task]:
        factory = self.factory
        store = factory.create_store_task(case.config)
        run = factory.create_run_task(case.config)
        match case.work:
            case "predict_arrays":
                return [factory.create_release_task()]
            case "evaluate" | "predict":
                return [run]
            case "explain":
                return [factory.create_input_task(f"{case.config} tubes", "create_tubes", job, run)]
            case "annotate":
                return [factory.create_input_task("recording", "create_recording", job, store)]
            case _:
                return [store]

    def measure_case(self, name: str, case: Case) -> dict[str, list[dict]]:
        """Return the values of `case` by implementation and round. Implementations alternate."""
        settings = {}
        if case.work == "end_to_end":
            settings = {"train.epochs": self.arguments.epochs, "train.least_steps": 0}
        job = self.factory.create_job(case.config, case.settings | settings)
        if case.work == "predict_arrays":  # The release has one shape.
            job = replace(job, settings={})
        implementations = ["sldisent", *case.references]
        if self.arguments.eager and case.references:
            implementations.append("eager")
        results: dict[str, list[dict]] = {x: [] for x in implementations}
        for round_index in range(self.arguments.rounds):
            for implementation, rounds in results.items():
                task = self.factory.create_timing_task(
                    f"{name}, round {round_index + 1}",
                    case.work,
                    replace(job, implementation=implementation),
                    *self.create_input_tasks(case, job),
                )
                rounds.append(self.run_task(task))
        return results

    def compare_implementations(self, name: str) -> Iterator[str]:
        """Yield a table row for each implementation of `CASES[name]`."""
        results = self.measure_case(name, CASES[name])
        tuned = results.get("tuned")
        operations = tuned[0].get("operations") if tuned else None
        for implementation, rounds in results.items():
            first = rounds[0]
            rate = compute_median_rate(rounds)
            matrix_rate = self.matrix_rates.get(first["precision"], math.nan)
            note = first.get("summary", "")
            if "input_fraction" in first:
                note = f"waits for input {max(x['input_fraction'] for x in rounds):.1%} of the time"
            yield format_row(
                name,
                f"{implementation}, {first['precision']}",
                format_median_and_range([x for values in rounds for x in values["rates"]]),
                f"{rate / compute_median_rate(tuned):.2f}" if tuned else "",
                f"{max(values['memory_gb'] for values in rounds):.1f}",
                f"{first['warmup_seconds']:.0f}" if "warmup_seconds" in first else "",
                f"{operations * rate / matrix_rate:.0%}" if operations else "",
                note,
            )

    def measure_loss_terms(self) -> Iterator[str]:
        """Yield the relative step time with the adversary and the regularisers."""
        plain = Case("train", "shallow", references=())
        full = replace(plain, config=ALL_TERMS, settings={"loss.terms_from": 0.0})
        plain_rate = compute_median_rate(self.measure_case("plain", plain)["sldisent"])
        rounds = self.measure_case("terms", full)["sldisent"]
        ratios = [plain_rate / rate for values in rounds for rate in values["rates"]]
        yield format_row(
            f"A step of `{ALL_TERMS}`, times the plain one", format_median_and_range(ratios)
        )

    def measure_prepare_speedup(self) -> Iterator[str]:
        """Yield the speed-up of `prepare` from one core to two."""
        if not shutil.which("taskset"):
            return
        store = self.factory.create_store_task("shallow")
        self.run_task(store)

        def measure_prepare(core_count: int) -> float:
            with tempfile.TemporaryDirectory(dir=store.job.directory) as output_directory:
                arguments = "prepare", store.job.manifest_path, "--out", output_directory
                return measure_cli_command(*arguments, core_count=core_count)

        speedups = [measure_prepare(1) / measure_prepare(2) for _ in range(self.arguments.rounds)]
        yield format_row(
            "`prepare` on two cores, times as fast as on one", format_median_and_range(speedups)
        )

    def measure_startup(self) -> Iterator[str]:
        """Yield the wall-clock time of short commands, including process start-up."""
        seconds = [measure_cli_command("--help") for _ in range(5)]
        yield format_row("`--help`, s", format_median_and_range(seconds))
        for config in ("recommended", "resnet18"):
            run = self.factory.create_run_task(config)
            self.run_task(run)
            video, keypoints, _ = run.job.list_clips()[0]
            arguments = "predict", run.job.run_path, video, "--keypoints", keypoints
            _, *seconds = (measure_cli_command(*arguments) for _ in range(4))
            yield format_row(
                f"A second `predict` of one clip with `{config}`, s",
                format_median_and_range(seconds),
            )


OTHER_MEASUREMENTS = {
    "terms": Benchmark.measure_loss_terms,
    "prepare": Benchmark.measure_prepare_speedup,
    "start": Benchmark.measure_startup,
}


def measure_cli_command(*arguments: object, core_count: int = 0) -> float:
    """Return the duration of `sldisent` with `arguments` on `core_count` cores (0 for all)."""
    command = [sys.executable, "-m", "sldisent", *map(str, arguments)]
    if core_count:
        cores = sorted(os.sched_getaffinity(0))[:core_count]
        command = ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]
    start = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        print(process.stderr, file=sys.stderr)
        raise ChildProcessError(f"{arguments[0]} failed: exit status {process.returncode}")
    return time.perf_counter() - start


def compute_median_rate(rounds: list[dict]) -> float:
    return statistics.median(rate for values in rounds for rate in values["rates"])


def print_rows(name: str, rows: Iterator[str]) -> None:
    """Print `rows`. If a worker fails, print its error under `name`."""
    try:
        for row in rows:
            print(row, flush=True)
    except ChildProcessError as error:
        print(format_row(name, str(error)), flush=True)


def main() -> None:
    parser = create_parser(__doc__, [*CASES, *OTHER_MEASUREMENTS])
    parser.add_argument("--rounds", type=int, default=1, help="of each row (default: 1)")
    parser.add_argument("--eager", action="store_true", help="add eager PyTorch to every row")
    parser.add_argument("--epochs", type=int, default=4, help='of "end to end" (default: 4)')
    arguments = parser.parse_args()
    names = select_names([*CASES, *OTHER_MEASUREMENTS], arguments)

    start_time = time.monotonic()
    with create_work_directory() as directory:
        factory = TaskFactory(Job(str(directory), counts_operations=True), arguments)
        benchmark = Benchmark(Scheduler(directory), factory, arguments)
        print(f"{describe_host()}; {benchmark.versions}")
        rates = (f"{x / 1e9:.0f} GFLOP/s in {name}" for name, x in benchmark.matrix_rates.items())
        print(f"Matrix products: {', '.join(rates)}")
        if case_names := [name for name in names if name in CASES]:
            columns = "Clips/s (range)", "Times tuned", "Peak GB", "Warm-up, s", "Of matrix rate"
            print_table_header("Work", "Implementation", *columns, "Note")
        for name in case_names:
            print_rows(name, benchmark.compare_implementations(name))
        if other_names := [name for name in names if name in OTHER_MEASUREMENTS]:
            print_table_header("Measure", "Median (range)")
        for name in other_names:
            print_rows(name, OTHER_MEASUREMENTS[name](benchmark))
    print(f"\nTotal: {(time.monotonic() - start_time) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
