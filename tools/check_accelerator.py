"""Check every backbone on this machine's GPU or TPU, and time it beside tuned PyTorch.

    python tools/check_accelerator.py [--only skeleton "train shallow"] [--timeout 540]

Nothing is downloaded. Checks and compilations run in parallel processes, which are suspended while
another process is timed. The exit status is 1 if a check fails or times out, or if a timing of
sldisent fails. See docs/accelerators.md.
"""

import argparse
import math
import mmap
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from benchmark_jobs import Job
from benchmark_scheduler import Result, Scheduler, Task
from benchmark_tasks import (
    TOOLS,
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

BACKBONES = ("skeleton", "shallow", "resnet18", "resnet34", "vknet")
CHECKS = {"trains": "", "resumes": "check_resume", "predicts and exports": "check_export"}
GOLDENS = "vknet meets its goldens"
CHECKED_CONFIGS = (*BACKBONES, "few_signers")  # PyTorch has no counterpart of the last to time.
CHECK_NAMES = [*(f"{name} {check}" for name in CHECKED_CONFIGS for check in CHECKS), GOLDENS]
TIMING_NAMES = [f"{work} {name}" for name in BACKBONES for work in ("train", "evaluate")]

# Inference batches grow with the memory limit, so a check's limit leaves memory for other workers.
_CHECK_MEMORY_LIMIT_GB = 16
_MEMORY_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_HOST_MEMORY_GB_PER_PROCESS = 5
_MIN_LARGE_DEVICE_GB = 32  # A smaller device trains VKNet on one clip at a time.
_MIN_MANY_PROCESSES = 8
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    _MEMORY_FRACTION_VARIABLE: "0.92",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
}


def create_run_task(factory: TaskFactory, backbone: str, machine: dict) -> Task:
    """Return the task that trains `backbone` on `machine`, for the checks and `evaluate`."""
    if backbone == "vknet":  # Less than an epoch streams its clips. More uses the device cache.
        task = factory.create_run_task(backbone, step_count=16, batch_size=1)
    else:
        task = factory.create_run_task(backbone, step_count=48, batch_size=8)
    scale = _CHECK_MEMORY_LIMIT_GB / max(_CHECK_MEMORY_LIMIT_GB, machine["device_memory_gb"])
    fraction = scale * float(os.environ[_MEMORY_FRACTION_VARIABLE])
    return replace(task, environment={_MEMORY_FRACTION_VARIABLE: f"{fraction:.3f}"})


def create_check_task(factory: TaskFactory, name: str, machine: dict) -> Task:
    """Return the task of the check `name`, one of `CHECK_NAMES`."""
    backbone, check = name.split(" ", 1)
    run = create_run_task(factory, backbone, machine)
    if name == run.name:
        return run
    if name == GOLDENS:
        release = factory.create_release_task()
        task = factory.create_task(name, "check_goldens", factory.create_job(backbone), release)
    else:
        task = factory.create_task(name, CHECKS[check], run.job, run)
    return replace(task, script=TOOLS / "check_backbones.py", environment=run.environment)


def create_timing_tasks(
    factory: TaskFactory, name: str, machine: dict, has_torch: bool
) -> list[Task]:
    """Return sldisent's task for `name`, one of `TIMING_NAMES`, followed by PyTorch's."""
    work, backbone = name.split()
    job = factory.create_job(backbone)
    references = ["tuned"]
    if backbone == "vknet":
        batch_size = 4 if machine["device_memory_gb"] >= _MIN_LARGE_DEVICE_GB else 1
        job = factory.create_job(backbone, {"train.batch_size": batch_size})
        references.append("uncompiled")  # The compilation may time out.
    elif work == "evaluate" and backbone in ("shallow", "resnet18"):
        references.append("loader")
    source = factory.create_store_task(backbone)
    if work == "evaluate":
        source = create_run_task(factory, backbone, machine)
    return [
        factory.create_timing_task(name, work, replace(job, implementation=x), source)
        for x in ["sldisent", *(references if has_torch else [])]
    ]


def choose_process_count(platform: str) -> int:
    """Return the number of concurrent workers. Only one process can open a TPU."""
    if platform != "gpu":
        return 1
    host_memory_gb = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 1e9
    core_count = len(os.sched_getaffinity(0))
    return max(1, min(core_count, int(host_memory_gb / _HOST_MEMORY_GB_PER_PROCESS)))


def format_result(result: Result) -> str:
    values = result.values
    if "rates" in values:
        return f"{format_median_and_range(values['rates'])}, {values['precision']}"
    return result.error or (f"passed: {values['summary']}" if "summary" in values else "done")


def format_timing_rows(name: str, tasks: list[Task], results: dict[str, Result]) -> Iterator[str]:
    """Yield a row for each of `tasks`, and compare the first, sldisent's, with the others."""
    sldisent_result = results[tasks[0].name]
    for task in tasks:
        result = results[task.name]
        ratio = ""
        if task is not tasks[0] and not sldisent_result.error and not result.error:
            sldisent_rate, rate = (
                statistics.median(x.values["rates"]) for x in (sldisent_result, result)
            )
            ratio = f"{sldisent_rate / rate:.2f}"
        memory = "" if result.error else f"{result.values['memory_gb']:.1f}"
        yield format_row(name, task.job.implementation, format_result(result), ratio, memory)


def check_machine(
    scheduler: Scheduler, factory: TaskFactory, arguments: argparse.Namespace
) -> bool:
    """Run the rows that `arguments` selects, print the report, and return whether all passed."""
    start_time = time.monotonic()
    names = select_names([*CHECK_NAMES, *TIMING_NAMES], arguments)
    machine_tasks = [factory.create_machine_task(x) for x in ("sldisent", "tuned")]
    list(scheduler.run_tasks(machine_tasks))
    jax_result, torch_result = (scheduler.results[task.name] for task in machine_tasks)
    if jax_result.error:
        sys.exit(f"{jax_result.log}\nThe initialisation of JAX {jax_result.error}")
    machine = jax_result.values
    has_torch = torch_result.values.get("platform") == machine["platform"]
    torch_versions = torch_result.values.get("versions") or f"PyTorch {torch_result.error}"
    description = f"{describe_host()}; {machine['versions']}; {torch_versions}"
    if machine["platform"] == "cpu":
        description += ". JAX found no accelerator"
    print(description, flush=True)
    scheduler.process_count = arguments.processes or choose_process_count(machine["platform"])
    scheduler.memory_gb = machine["device_memory_gb"] or math.inf

    checks = [create_check_task(factory, name, machine) for name in names if name in CHECK_NAMES]
    timings = {
        name: create_timing_tasks(factory, name, machine, has_torch)
        for name in names
        if name in TIMING_NAMES
    }
    tasks = [*checks, *(task for row in timings.values() for task in row)]
    if scheduler.process_count >= _MIN_MANY_PROCESSES:  # VKNet compiles longest, so it is first.
        tasks.sort(key=lambda task: task.job.config != "vknet")
    tasks.sort(key=lambda task: task.job.implementation == "uncompiled")  # Brief, but large.
    with closing(scheduler.run_tasks(tasks)) as finished_tasks:
        for task, result in finished_tasks:
            print_log(task, result)
            unit = ", clips/s" if "rates" in result.values else ""
            timestamp = f"[{time.monotonic() - start_time:3.0f} s]"
            print(f"{timestamp} {task.name}{unit}: {format_result(result)}", flush=True)

    results = scheduler.results
    duration = f"{time.monotonic() - start_time:.0f} s with --processes {scheduler.process_count}"
    print(f"\n{description}. {duration}{' --tiny' if arguments.tiny else ''}.")
    if checks:
        print_table_header("Check", "Result")
        print(*(format_row(x.name, format_result(results[x.name])) for x in checks), sep="\n")
    if timings:
        columns = "Implementation", "Clips/s (range)", "sldisent's speed-up", "Peak GB"
        print_table_header("Work", *columns)
    for name, row_tasks in timings.items():
        print(*format_timing_rows(name, row_tasks, results), sep="\n")
    timing_errors = {results[row[0].name].error for row in timings.values()} - {"", "timed out"}
    return not timing_errors and not any(results[task.name].error for task in checks)


def main() -> int:
    parser = create_parser(__doc__, [*CHECK_NAMES, *TIMING_NAMES])
    parser.add_argument(
        "--timeout", type=float, default=540, help="for the whole command, in s (default: 540)"
    )
    parser.add_argument(
        "--processes", type=int, help="concurrent workers (default: one for each core, on a GPU)"
    )
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.timeout
    os.environ.update(_ENVIRONMENT | dict(os.environ))
    with create_work_directory() as directory:
        factory = TaskFactory(Job(str(directory), take_count=6, min_seconds=2.0), arguments)
        scheduler = Scheduler(directory, process_count=2, deadline=deadline)
        return 0 if check_machine(scheduler, factory, arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
