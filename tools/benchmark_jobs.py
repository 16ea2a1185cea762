"""The worker's side of a benchmark process: its job description, its timer and its result."""

import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

READY_FILENAME = "ready"
RESULT_FILENAME = "result.json"
MAX_VIDEO_COUNT = 128  # For `predict`.
_MIN_SAMPLE_COUNT = 3
_MAX_TIMED_SECONDS = 10.0  # After this duration, fewer than `_MIN_SAMPLE_COUNT` samples suffice.


@dataclass(frozen=True)
class Job:
    """The parameters of one worker process, and the paths of the inputs that workers share.

    Attributes:
        directory: The parent directory of all inputs.
        manifest: A corpus with keypoints, or "" for synthetic signers.
        take_count: The number of clips of each synthetic signer and sign.
        config: The name of a shipped config.
        settings: Overrides of `config`, by dotted key.
        implementation: "sldisent", or PyTorch's "eager", "tuned", "uncompiled" or "loader".
        min_seconds: The minimum duration of the timed section.
        counts_operations: Whether PyTorch reports the floating-point operations per clip.
        output_directory: The directory of this process. The scheduler sets it and the fields below.
        is_concurrent: Whether other workers run concurrently.
        start_time: The Unix time at which the process was started.
    """

    directory: str
    manifest: str = ""
    take_count: int = 3
    config: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    implementation: str = "sldisent"
    min_seconds: float = 4.0
    counts_operations: bool = False
    output_directory: str = ""
    is_concurrent: bool = False
    start_time: float = 0.0

    @property
    def overrides(self) -> dict[str, Any]:
        """`settings`, without pre-trained weights, so that nothing is downloaded."""
        return self.settings | {"model.weights": ""}

    @property
    def manifest_path(self) -> Path:
        return Path(self.manifest or Path(self.directory, "corpus/manifest.csv"))

    @property
    def view(self) -> str:
        return "full" if self.config == "vknet" else "cues"

    @property
    def store_path(self) -> Path:
        return Path(self.directory, self.view)

    @property
    def run_path(self) -> Path:
        return Path(self.directory, "runs", self.config)

    @property
    def release_path(self) -> Path:
        """The run that is converted from synthetic VKNet weights."""
        return Path(self.directory, "runs/release")

    def load_flat_config(self) -> dict[str, Any]:
        """Return the values of `config` with `overrides`, by dotted key."""
        from sldisent.config.loading import load_config
        from sldisent.config.settings import flatten_config

        return flatten_config(load_config(self.config, self.overrides))

    def list_clips(self, split: str = "train") -> list[tuple[Path, Path, str]]:
        """Return the video, keypoint file and gloss of each clip in `split` of the store."""
        from sldisent import Store

        root = self.manifest_path.parent
        return [
            (root / entry.video, root / entry.keypoints, entry.labels["gloss"][0])
            for entry in Store.open(self.store_path).split(split)
        ]

    def get_elapsed_seconds(self) -> float:
        """Return the wall-clock time since the process was started, including its imports."""
        return time.time() - self.start_time


def wait_for_exclusive_access(job: Job) -> None:
    """Block until the scheduler has suspended all other workers, if `job.is_concurrent`."""
    if job.is_concurrent:
        Path(job.output_directory, READY_FILENAME).touch()
        input()


def has_sufficient_samples(job: Job, seconds: list[float]) -> bool:
    """Return whether the durations `seconds` complete the timed section of `job`."""
    if len(seconds) < _MIN_SAMPLE_COUNT:
        return sum(seconds) >= _MAX_TIMED_SECONDS
    return sum(seconds) >= job.min_seconds


def measure_repeated_calls(job: Job, call: Callable[[], object], clip_count: float) -> dict:
    """Warm up `call`, which processes `clip_count` clips, and return the clips/s of later calls."""
    call()
    warmup_seconds = job.get_elapsed_seconds()
    wait_for_exclusive_access(job)
    seconds: list[float] = []
    while not has_sufficient_samples(job, seconds):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return {"rates": [clip_count / x for x in seconds], "warmup_seconds": warmup_seconds}


def summarise_end_to_end(job: Job, accuracy: float) -> dict:
    """Return the training clips per second of the whole process, and its test `accuracy`."""
    seconds = job.get_elapsed_seconds()
    return {
        "rates": [job.settings["train.epochs"] * len(job.list_clips()) / seconds],
        "summary": f"{seconds:.0f} s, test accuracy {accuracy:.0%}",
    }


def run_job(job: Job, function: Callable[[Job], dict | None]) -> NoReturn:
    """Write the result of `function(job)`, and terminate the process with all of its threads."""
    status = 1
    try:
        result = function(job) or {}
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
        result["memory_gb"] = result.get("memory_gb") or peak_bytes / 1e9
        Path(job.output_directory, RESULT_FILENAME).write_text(json.dumps(result))
        status = 0
    except Exception:
        traceback.print_exc()
    os._exit(status)


def run_worker(namespace: dict[str, Any]) -> NoReturn:
    """Call the function of `namespace` that the command line names, with the job that follows."""
    function_name, description = sys.argv[1:]
    run_job(Job(**json.loads(description)), namespace[function_name])
