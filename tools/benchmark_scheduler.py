"""Runs worker processes in parallel, and gives each timed section exclusive use of the machine."""

import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmark_jobs import READY_FILENAME, RESULT_FILENAME, Job

_POLL_SECONDS = 0.1
_DRAIN_SECONDS = 0.5  # For the kernels that suspended workers have already enqueued.
_TIMED_SECTION_TIMEOUT_SECONDS = 150
_LOG_TAIL_LENGTH = 3000
_OUT_OF_MEMORY_PATTERN = re.compile(r"out.of.memory|RESOURCE_EXHAUSTED|ALLOC_FAILED", re.IGNORECASE)
_EXCEPTION_PATTERN = re.compile(r"^[\w.]*(?:Error|Exception|Failed)\b.*", re.MULTILINE)


@dataclass(frozen=True)
class Task:
    """A call of `function` in the worker `script`, after `dependencies` have succeeded.

    Tasks with the same `name` run once. `memory_gb` is an estimate of the device memory.
    """

    name: str
    script: Path
    function: str
    job: Job
    dependencies: tuple["Task", ...] = ()
    memory_gb: float = 0.0
    environment: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable


@dataclass(frozen=True)
class Result:
    """The `values` that a task returned, or its `error` and the end of its `log`."""

    values: dict = field(default_factory=dict)
    error: str = ""
    log: str = ""


class _Worker:
    """The process group that runs `task`, with its files in a subdirectory of `parent`."""

    def __init__(self, task: Task, parent: Path, is_concurrent: bool) -> None:
        self.task = task
        self.has_timed_out = False
        prefix = re.sub(r"\W+", "_", f"{task.name} ")
        self.directory = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        job = dataclasses.replace(
            task.job,
            output_directory=str(self.directory),
            is_concurrent=is_concurrent,
            start_time=time.time(),
        )
        with (self.directory / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                [task.python, "-u", task.script, task.function, json.dumps(vars(job))],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env=os.environ | task.environment,
                process_group=0,
            )

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The group has exited.
            os.killpg(self.process.pid, number)

    def collect_result(self) -> Result:
        """Kill the process group, and return the result. A running worker has timed out."""
        status = self.process.poll()
        self.send_signal(signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        if status == 0:
            return Result(json.loads((self.directory / RESULT_FILENAME).read_text()))
        if status is None or self.has_timed_out:
            return Result(error="timed out")
        log = (self.directory / "log.txt").read_text(errors="replace")
        cause = [f"exit status {status}", *_EXCEPTION_PATTERN.findall(log)][-1]
        return Result(error=f"failed: {cause[:200]}", log=log[-_LOG_TAIL_LENGTH:])


class Scheduler:
    """Runs at most `process_count` tasks at once, within `memory_gb` of device memory.

    Tasks that are unfinished at `deadline`, in `time.monotonic` seconds, time out.
    """

    def __init__(
        self,
        directory: Path,
        process_count: int = 1,
        memory_gb: float = math.inf,
        deadline: float = math.inf,
    ) -> None:
        self.directory = directory
        self.process_count = process_count
        self.memory_gb = memory_gb
        self.deadline = deadline
        self.results: dict[str, Result] = {}
        self._retried_names: set[str] = set()

    def run_tasks(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Result]]:
        """Yield `tasks` and their dependencies as they finish. Earlier tasks have priority."""
        pending = {x.name: x for x in _include_dependencies(tasks) if x.name not in self.results}
        workers: list[_Worker] = []
        try:
            while pending or workers:
                for task, result in self._collect_results(pending, workers):
                    self.results[task.name] = result
                    yield task, result
                self._start_tasks(pending, workers)
                ready = [x for x in workers if (x.directory / READY_FILENAME).exists()]
                if ready:
                    self._run_timed_section(ready[0], workers)
                else:
                    time.sleep(_POLL_SECONDS)
        finally:
            for worker in workers:
                worker.collect_result()

    def _collect_results(
        self, pending: dict[str, Task], workers: list[_Worker]
    ) -> Iterator[tuple[Task, Result]]:
        """Remove and yield the `workers` that have finished and `pending` tasks that cannot run."""
        is_expired = time.monotonic() >= self.deadline
        for worker in [x for x in workers if is_expired or x.process.poll() is not None]:
            workers.remove(worker)
            task = worker.task
            result = worker.collect_result()
            can_retry = self.process_count > 1 and task.name not in self._retried_names
            if can_retry and _OUT_OF_MEMORY_PATTERN.search(result.error + result.log):
                self._retried_names.add(task.name)
                memory_gb = max(2 * task.memory_gb, self.memory_gb / 2)
                pending[task.name] = dataclasses.replace(task, memory_gb=memory_gb)
            else:
                yield task, result
        for task in list(pending.values()):
            failed = [x.name for x in task.dependencies if self.results.get(x.name, Result()).error]
            if is_expired:
                yield pending.pop(task.name), Result(error="timed out")
            elif failed:
                yield pending.pop(task.name), Result(error=f"skipped: requires {failed[0]}")

    def _start_tasks(self, pending: dict[str, Task], workers: list[_Worker]) -> None:
        for task in list(pending.values()):
            results = [self.results.get(x.name) for x in task.dependencies]
            if not all(result and not result.error for result in results):
                continue
            memory_gb = task.memory_gb + sum(x.task.memory_gb for x in workers)
            if workers and (len(workers) >= self.process_count or memory_gb > self.memory_gb):
                return  # Starting smaller tasks instead could starve this one.
            del pending[task.name]
            workers.append(_Worker(task, self.directory, self.process_count > 1))

    def _run_timed_section(self, worker: _Worker, workers: list[_Worker]) -> None:
        """Suspend the other `workers` until `worker` exits. A slow compilation delays no timing."""
        (worker.directory / READY_FILENAME).unlink()
        others = [x for x in workers if x is not worker]
        for other in others:
            other.send_signal(signal.SIGSTOP)
        time.sleep(_DRAIN_SECONDS)
        timeout = min(_TIMED_SECTION_TIMEOUT_SECONDS, max(0, self.deadline - time.monotonic()))
        try:
            worker.process.communicate(b"\n", timeout)
        except subprocess.TimeoutExpired:
            worker.has_timed_out = True
            worker.send_signal(signal.SIGKILL)
        for other in others:
            other.send_signal(signal.SIGCONT)


def _include_dependencies(tasks: Iterable[Task]) -> Iterator[Task]:
    for task in tasks:
        yield from _include_dependencies(task.dependencies)
        yield task
