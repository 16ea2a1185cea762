"""The worker that times sldisent, through its public API and metrics.jsonl."""

import itertools
import json
import logging
import logging.handlers
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
from benchmark_jobs import (
    MAX_VIDEO_COUNT,
    Job,
    has_sufficient_samples,
    measure_repeated_calls,
    run_job,
    run_worker,
    summarise_end_to_end,
    wait_for_exclusive_access,
)

import sldisent

_MAX_SAMPLE_COUNT = 12
_POLL_SECONDS = 0.2
# Dispatches overlap, so a compilation or a suspension affects the durations of two groups.
_DISCARDED_GROUP_COUNT = 2
_UNBOUNDED_STEPS = dict.fromkeys(
    ("train.steps", "train.checkpoint_every", "train.validate_every"), 10**6
)


def describe_machine(job: Job) -> dict:
    from sldisent.ops.kernels import has_onednn

    device = jax.local_devices()[0]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "jaxlib", "flax"))
    devices = f"{jax.local_device_count()} x {device.device_kind}"
    kernels = ", with oneDNN" if has_onednn() else ""
    return {
        "platform": device.platform,
        "device_memory_gb": (device.memory_stats() or {}).get("bytes_limit", 0) / 1e9,
        "versions": f"sldisent {sldisent.__version__}, {libraries} on {devices}{kernels}",
    }


def get_inference_precision(run: Path | str, example_count: int) -> str:
    """Return the precision in which `run` classifies a job of `example_count` examples."""
    return sldisent.load(run).classifier.select_precision(example_count)


def get_peak_device_memory_gb() -> float:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9


def record_training_precision() -> Callable[[], str]:
    """Record the log of `train`, and return a function that finds the precision in it."""
    handler = logging.handlers.BufferingHandler(capacity=10**6)
    logger = logging.getLogger("sldisent")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)

    def find_precision() -> str:
        log = "\n".join(record.getMessage() for record in handler.buffer)
        match = re.search(r"Starting .* in (b?float\d+)", log)
        return match[1] if match else "unknown precision"

    return find_precision


class StepReader:
    """Follows the metrics file at `path`, whose rows are written in groups of equal `seconds`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read_new_rows(self) -> list[dict]:
        """Return the complete training rows that were appended since the previous call."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file.read().splitlines(True) if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return [row for row in map(json.loads, lines) if row["split"] == "train"]

    def poll_groups(self) -> Iterator[list[list[dict]]]:
        """Periodically yield all groups of rows that were appended since the first iteration."""
        rows: list[dict] = []
        while True:
            rows += self.read_new_rows()
            yield [list(group) for _, group in itertools.groupby(rows, lambda x: x["seconds"])]
            time.sleep(_POLL_SECONDS)


def measure_training_steps(job: Job, metrics_path: Path, batch_size: int) -> dict:
    """Return the steady-state clips/s of the running `train` that writes `metrics_path`."""
    reader = StepReader(metrics_path)
    polls = reader.poll_groups()
    next(groups for groups in polls if len(groups) >= _DISCARDED_GROUP_COUNT)
    warmup_seconds = job.get_elapsed_seconds()
    if job.is_concurrent:
        wait_for_exclusive_access(job)
        reader.read_new_rows()
        polls = reader.poll_groups()
    for all_groups in polls:
        groups = all_groups[_DISCARDED_GROUP_COUNT:]
        if has_sufficient_samples(job, [len(group) * group[0]["seconds"] for group in groups]):
            break
    rows = list(itertools.chain.from_iterable(groups))
    seconds = [row["seconds"] for row in rows]
    # Short steps are averaged, since their median would omit intermittent waits for input.
    samples = np.array_split(seconds, min(len(groups), _MAX_SAMPLE_COUNT))
    return {
        "rates": [batch_size / sample.mean() for sample in samples],
        "warmup_seconds": warmup_seconds,
        "input_fraction": sum(row["input_seconds"] for row in rows) / sum(seconds),
    }


def benchmark_train(job: Job) -> None:
    """Train in the main thread, until another thread has timed the steps and ends the process."""
    run_path = Path(job.output_directory, "run")
    batch_size = job.load_flat_config()["train.batch_size"]
    find_precision = record_training_precision()

    def measure_training(job: Job) -> dict:
        result = measure_training_steps(job, run_path / "metrics.jsonl", batch_size)
        return result | {"precision": find_precision(), "memory_gb": get_peak_device_memory_gb()}

    threading.Thread(target=run_job, args=(job, measure_training), daemon=True).start()
    sldisent.train(job.config, job.store_path, run_path, job.overrides | _UNBOUNDED_STEPS)


def measure_inference(
    job: Job, run: Path | str, call: Callable, clip_count: int, pass_count: int = 1
) -> dict:
    """Time `call`, which applies `run` `pass_count` times to each of `clip_count` clips."""
    precision = get_inference_precision(run, clip_count * pass_count)
    result = measure_repeated_calls(job, call, clip_count)
    return result | {"precision": precision, "memory_gb": get_peak_device_memory_gb()}


def benchmark_evaluate(job: Job) -> dict:
    return measure_inference(
        job,
        job.run_path,
        lambda: sldisent.evaluate(job.run_path, split="train"),
        len(job.list_clips()),
    )


def benchmark_predict(job: Job) -> dict:
    recognizer = sldisent.load(job.run_path)
    clips = job.list_clips()[:MAX_VIDEO_COUNT]
    keypoint_directory = Path(job.output_directory, "keypoints")
    keypoint_directory.mkdir()
    for video, keypoints, _ in clips:
        shutil.copyfile(keypoints, keypoint_directory / (video.stem + keypoints.suffix))

    def predict_videos() -> None:
        for _, result in recognizer.predict_files([clip[0] for clip in clips], keypoint_directory):
            if isinstance(result, sldisent.UserError):
                raise result

    return measure_inference(job, job.run_path, predict_videos, len(clips))


def benchmark_predict_arrays(job: Job) -> dict:
    recognizer = sldisent.load(job.release_path)
    video, keypoints = np.load(Path(job.directory, "clip.npz")).values()
    return measure_inference(job, job.release_path, lambda: recognizer.predict(video, keypoints), 1)


def benchmark_explain(job: Job) -> dict:
    video, keypoints, _ = job.list_clips()[0]
    mask_count = len(np.load(job.run_path.with_suffix(".npz"))["groups"])
    return measure_inference(
        job, job.run_path, lambda: sldisent.explain(job.run_path, video, keypoints), 1, mask_count
    )


def benchmark_annotate(job: Job) -> dict:
    """Time `annotate` of a keypoint recording. Each detected sign counts as a clip."""

    def count_segments() -> int:
        recording_path = Path(job.directory, "recording.npz")
        return len(list(sldisent.annotate("asl2000", recording_path, fps=25)))

    return measure_inference(job, "asl2000", count_segments, count_segments())


def benchmark_enroll(job: Job) -> dict:
    def enroll_store() -> None:
        sldisent.enroll("asl2000", job.store_path, tempfile.mkdtemp(dir=job.output_directory))

    return measure_inference(job, "asl2000", enroll_store, len(job.list_clips()))


def benchmark_end_to_end(job: Job) -> dict:
    """Time the whole process: imports, `prepare`, compilation, `train` and `evaluate`."""
    jax.config.update("jax_compilation_cache_dir", f"{job.output_directory}/empty_cache")
    find_precision = record_training_precision()
    store = sldisent.prepare(job.manifest_path, Path(job.output_directory, "store"), view=job.view)
    run_path = Path(job.output_directory, "run")
    sldisent.train(job.config, store.path, run_path, job.overrides)
    evaluation = sldisent.evaluate(run_path)
    is_correct = [
        prediction["gloss"].top(1)[0][0] in entry.labels["gloss"]
        for entry, prediction in zip(evaluation.clips, evaluation.predictions, strict=True)
    ]
    usage = {"precision": find_precision(), "memory_gb": get_peak_device_memory_gb()}
    return usage | summarise_end_to_end(job, np.mean(is_correct))


if __name__ == "__main__":
    run_worker(globals())
