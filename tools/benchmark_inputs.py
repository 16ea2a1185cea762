"""The worker that creates the corpus, stores and runs which the other workers read."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy
from benchmark_jobs import Job, run_worker

import sldisent

VKNET_FIXTURES = Path(__file__).resolve().parents[1] / "tests/vknet"
_SIGNER_COUNT = 10
_RECORDING_SECONDS = 120


def create_corpus(job: Job) -> None:
    sldisent.synthetic_corpus(job.manifest_path.parent, signers=_SIGNER_COUNT, takes=job.take_count)


def create_store(job: Job) -> None:
    sldisent.prepare(job.manifest_path, job.store_path, view=job.view)


def get_run_overrides(job: Job) -> dict:
    """Return the overrides of `create_run`, which saves a checkpoint after half of its steps."""
    step_count = job.settings["train.steps"]
    return job.overrides | {
        "train.checkpoint_every": step_count // 2,
        "train.validate_every": step_count,
    }


def read_losses(run_path: Path) -> list[float]:
    """Return the training loss of each step of the run at `run_path`."""
    rows = map(json.loads, (run_path / "metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if row["split"] == "train"]


def create_run(job: Job) -> dict:
    """Train `job.config`, and retain the intermediate checkpoint. A non-finite loss raises."""
    from sldisent.runs.checkpoints import Checkpoints

    shutil.rmtree(job.run_path, ignore_errors=True)  # From an attempt that ran out of memory.
    with mock.patch.object(Checkpoints, "prune"):
        sldisent.train(job.config, job.store_path, job.run_path, get_run_overrides(job))
    losses = read_losses(job.run_path)
    return {"summary": f"loss {losses[0]:.3f} to {losses[-1]:.3f} in {len(losses)} steps"}


def convert_release(job: Job) -> None:
    """Write the synthetic weights and clip of VKNet's goldens, and convert the weights."""
    sys.path.append(str(VKNET_FIXTURES))
    import synthetic

    weights = synthetic.make_weights(VKNET_FIXTURES / "state_dict_wlasl2000.tsv", seed=0)
    weights_path = Path(job.directory, "vknet.safetensors")
    safetensors.numpy.save_file(weights, weights_path)
    sldisent.convert(weights_path, job.release_path)
    np.savez(Path(job.directory, "clip.npz"), synthetic.make_video(0), synthetic.make_keypoints(0))


def create_tubes(job: Job) -> None:
    """Write the occlusion tubes of the first clip, which PyTorch's `explain` is given."""
    from sldisent.saliency.tubes import trace_tubes

    recognizer = sldisent.load(job.run_path)
    video, keypoints, _ = job.list_clips()[0]
    frames = recognizer.run.modality.get_frames(recognizer.inputs(video, keypoints)[0])
    np.savez(job.run_path.with_suffix(".npz"), frames=frames, **trace_tubes(frames)._asdict())


def create_recording(job: Job) -> None:
    """Write a keypoint recording, which repeats the first signer's clips at 25 frames/s."""
    from sldisent.io.video import DEFAULT_FPS
    from sldisent.keypoints.files import read_keypoints

    entries = sldisent.Store.open(job.store_path).split("train")
    paths = [
        job.manifest_path.parent / x.keypoints for x in entries if x.signer == entries[0].signer
    ]
    keypoints = np.concatenate([read_keypoints(path) for path in paths])
    indices = np.arange(round(_RECORDING_SECONDS * DEFAULT_FPS)) % len(keypoints)
    np.savez(Path(job.directory, "recording.npz"), keypoints=keypoints[indices])


if __name__ == "__main__":
    run_worker(globals())
