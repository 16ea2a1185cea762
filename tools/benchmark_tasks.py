"""The tasks and the report format that benchmark.py and check_accelerator.py share."""

import argparse
import contextlib
import os
import platform
import signal
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmark_jobs import Job
from benchmark_scheduler import Result, Task

TOOLS = Path(__file__).resolve().parent
# sldisent configures malloc to avoid page faults (`ops.allocator`), so tuned PyTorch does too.
_RETAIN_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_NO_JAX_DEVICE = {"JAX_PLATFORMS": "cpu"}
# Estimates of a worker's device memory. VKNet's timings add some for each clip in a batch.
_MEMORY_GB = {"skeleton": 1, "shallow": 2, "resnet18": 3, "resnet34": 4, "vknet": 6}
_VKNET_CLIP_MEMORY_GB = 2
_TINY_SETTINGS = {"data.frames": 4, "data.size": 32, "train.batch_size": 2}
_TINY_VKNET_SETTINGS = {"data.frames": 16, "data.size": 64, "model.width": 0.125}


def create_parser(description: str, row_names: list[str]) -> argparse.ArgumentParser:
    """Return a parser with the options of both commands. `--only` selects from `row_names`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        help=f"rows with any of these in their names: {'; '.join(row_names)}",
    )
    parser.add_argument(
        "--manifest",
        type=lambda path: str(Path(path).resolve()),
        help="a corpus with keypoints (default: synthetic signers)",
    )
    parser.add_argument(
        "--torch-python", default=sys.executable, help="a Python with PyTorch and sldisent"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="use tiny shapes, to test the command itself"
    )
    return parser


def select_names(names: list[str], arguments: argparse.Namespace) -> list[str]:
    """Return the `names` that `arguments.only` selects, or exit if there are none."""
    selected = [name for name in names if any(word in name for word in arguments.only)]
    return selected or sys.exit(f"--only {' '.join(arguments.only)} matches no row; see --help")


@contextlib.contextmanager
def create_work_directory() -> Iterator[Path]:
    """Yield a temporary directory, and configure the environment that the workers inherit."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Kills the workers.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        # PyTorch uses one GPU, so sldisent does too.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ["SLDISENT_CACHE"] = f"{directory}/cache"
        # sldisent's own cache has a file lock, which a suspended worker could hold.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{directory}/cache/jax")
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{directory}/cache/inductor")
        yield Path(directory)


class TaskFactory:
    """Creates tasks and their dependencies, with the defaults of `job`."""

    def __init__(self, job: Job, arguments: argparse.Namespace) -> None:
        self._job = replace(job, manifest=arguments.manifest or "")
        self._arguments = arguments
        if arguments.tiny:
            self._job = replace(self._job, take_count=1, min_seconds=0.2)

    def create_job(self, config: str = "", settings: dict | None = None, **fields: object) -> Job:
        """Return the job for `config` with `settings`, and with other `fields` of `Job`."""
        settings = dict(settings or {})
        if self._arguments.tiny and config != "skeleton":
            settings |= _TINY_SETTINGS | (_TINY_VKNET_SETTINGS if config == "vknet" else {})
        return replace(self._job, config=config, settings=settings, **fields)

    def create_task(self, name: str, function: str, job: Job, *dependencies: Task) -> Task:
        """Return a call of `function` in the timing worker of `job.implementation`."""
        memory_gb = _MEMORY_GB.get(job.config, 1)
        if job.config == "vknet" and function in ("benchmark_train", "benchmark_evaluate"):
            memory_gb += _VKNET_CLIP_MEMORY_GB * job.settings["train.batch_size"]
        task = Task(name, TOOLS / "benchmark_sldisent.py", function, job, dependencies, memory_gb)
        if job.implementation == "sldisent":
            return task
        return replace(
            task,
            script=TOOLS / "benchmark_torch.py",
            environment=_NO_JAX_DEVICE | ({} if job.implementation == "eager" else _RETAIN_MEMORY),
            python=self._arguments.torch_python,
        )

    def create_input_task(self, name: str, function: str, job: Job, *dependencies: Task) -> Task:
        """Return a call of `function` in benchmark_inputs.py, which does not use the device."""
        script = TOOLS / "benchmark_inputs.py"
        return Task(name, script, function, job, dependencies, environment=_NO_JAX_DEVICE)

    def create_store_task(self, config: str) -> Task:
        """Return the task that prepares the store of `config`."""
        job = self.create_job(config)
        corpus = [] if job.manifest else [self.create_input_task("corpus", "create_corpus", job)]
        return self.create_input_task(f"{job.view} store", "create_store", job, *corpus)

    def create_run_task(self, config: str, step_count: int = 2, batch_size: int = 2) -> Task:
        """Return the task that trains `config` for `step_count` steps, into `Job.run_path`."""
        job = self.create_job(config, {"train.steps": step_count, "train.batch_size": batch_size})
        store = self.create_store_task(config)
        task = self.create_task(f"{config} trains", "create_run", job, store)
        return replace(task, script=TOOLS / "benchmark_inputs.py")

    def create_release_task(self) -> Task:
        """Return the task that converts synthetic VKNet weights into `Job.release_path`."""
        return self.create_input_task("converted VKNet", "convert_release", self._job)

    def create_timing_task(self, row_name: str, work: str, job: Job, *inputs: Task) -> Task:
        """Return the task that times `work` for `job`, after the tasks that create `inputs`."""
        if job.implementation == "loader":
            work = "loader"
        elif job.implementation != "sldisent" and work in ("train", "evaluate"):
            # The tensors are random, and only a user's corpus has an unknown class count.
            inputs = (self.create_store_task(job.config),) if job.manifest else ()
        name = f"{row_name}: {job.implementation}"
        return self.create_task(name, f"benchmark_{work}", job, *inputs)

    def create_machine_task(self, implementation: str) -> Task:
        """Return the task that describes the device and the versions of `implementation`."""
        job = self.create_job(implementation=implementation, min_seconds=0.5)
        return self.create_task(f"machine: {implementation}", "describe_machine", job)


def describe_host() -> str:
    """Return the processor architecture, the core count and the version of Python."""
    return f"{platform.machine()}, {os.cpu_count()} cores; Python {platform.python_version()}"


def print_log(task: Task, result: Result) -> None:
    """Print the end of the log of a failed `task` to stderr."""
    if result.log:
        print(f"The log of {task.name!r} ends with:\n{result.log}", file=sys.stderr, flush=True)


def format_number(value: float) -> str:
    """Format `value` with three significant digits, and without an exponent if it is large."""
    return f"{float(f'{value:.3g}'):g}"


def format_median_and_range(values: list[float]) -> str:
    median = format_number(statistics.median(values))
    if len(values) == 1:
        return median
    return f"{median} ({format_number(min(values))} to {format_number(max(values))})"


def format_row(*cells: str) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"


def print_table_header(*header: str) -> None:
    print("", format_row(*header), format_row(*["---"] * len(header)), sep="\n", flush=True)
