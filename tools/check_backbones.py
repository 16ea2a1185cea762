"""The worker of check_accelerator.py's correctness checks. A failed check raises an error."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
from benchmark_inputs import VKNET_FIXTURES, get_run_overrides, read_losses
from benchmark_jobs import Job, run_worker

import sldisent
from sldisent.io.video import VideoFile
from sldisent.keypoints.files import read_keypoints

_GOLDEN_TOLERANCE = 5e-3  # As in tests/test_vknet_goldens.py.
_EXPORT_TOLERANCE = 0.02  # The two programs may differ in precision.


def check_difference(subject: str, actual: np.ndarray, expected: np.ndarray, limit: float) -> str:
    """Describe the largest difference in `subject`, or raise if it exceeds `limit` or is NaN."""
    difference = np.abs(actual - expected).max()
    summary = f"{subject} differ by {difference:.1e} (limit {limit:g})"
    if not difference <= limit:
        raise AssertionError(summary)
    return summary


def check_resume(job: Job) -> dict:
    """Resume a copy of the run from its intermediate checkpoint, and compare it with the run."""
    step_count = job.settings["train.steps"]
    resumed_path = shutil.copytree(job.run_path, Path(job.output_directory, "run"))
    shutil.rmtree(resumed_path / f"checkpoints/{step_count}")
    if not (resumed_path / f"checkpoints/{step_count // 2}").is_dir():
        raise AssertionError(f"{job.run_path} has no checkpoint of step {step_count // 2}")
    sldisent.train(job.config, job.store_path, resumed_path, get_run_overrides(job))

    def read_weights(run_path: Path) -> np.ndarray:
        variables = jax.device_get(sldisent.load(run_path, "latest").variables)
        return np.concatenate([np.ravel(x).astype(np.float32) for x in jax.tree.leaves(variables)])

    check_difference("weights", read_weights(resumed_path), read_weights(job.run_path), 0)
    check_difference("losses", np.array(read_losses(resumed_path)), read_losses(job.run_path), 0)
    return {"summary": f"identical weights and losses from step {step_count // 2}"}


def check_export(job: Job) -> dict:
    """Compare `predict` of a test clip with the exported program."""
    video, keypoints, _ = job.list_clips("test")[0]
    recognizer = sldisent.load(job.run_path)
    expected = recognizer.predict(video, keypoints)["gloss"].probabilities
    program_path, metadata_path, _ = sldisent.export(
        job.run_path, Path(job.output_directory, "model.jax")
    )
    program = jax.export.deserialize(bytearray(program_path.read_bytes()))
    if json.loads(metadata_path.read_text())["inputs"][0]["name"] == "keypoints":
        arrays = [read_keypoints(keypoints), np.float32(VideoFile(video).get_timestamps())]
    else:
        arrays = [x[None] for x in jax.tree.leaves(recognizer.inputs(video, keypoints))]
    actual = np.ravel(program.call(*arrays)["gloss"])
    return {"summary": check_difference("probabilities", actual, expected, _EXPORT_TOLERANCE)}


def check_goldens(job: Job) -> dict:
    """Compare the full-size converted VKNet with the outputs of its PyTorch release."""
    video, keypoints = np.load(Path(job.directory, "clip.npz")).values()
    prediction = sldisent.load(job.release_path).predict(video, keypoints)["gloss"]
    expected = np.load(VKNET_FIXTURES / "golden_seed0.npz")["full/logits/ensemble_last"]
    actual = np.log(3 * prediction.probabilities)  # The release sums three heads' probabilities.
    return {"summary": check_difference("logits", actual, expected, _GOLDEN_TOLERANCE)}


if __name__ == "__main__":
    run_worker(globals())
