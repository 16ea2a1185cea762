import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from conftest import TINY, snapshot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sldisent
from sldisent.errors import UserError
from sldisent.io.documents import lock_directory
from sldisent.runs.checkpoints import Checkpoints, Progress
from sldisent.training.metrics_writer import MetricsWriter
from sldisent.training.transfer import find_parent_run

SETTINGS = TINY | {"model.heads": "gloss,location"}


def read_metrics_without_timings(run_directory):
    rows = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if "seconds" not in key} for row in rows]


def test_resume_after_kill_is_bit_exact(command, store, tmp_path):
    def start_training(run_directory):
        settings = [f"--config.{key}={value}" for key, value in TINY.items()]
        return command(
            "train",
            "--config",
            "shallow:reversal+kl+ot+mse+ridge",
            "--data",
            store.path,
            "--workdir",
            run_directory,
            *settings,
            optimised=True,
        )

    uninterrupted = tmp_path / "uninterrupted"
    killed = tmp_path / "killed"
    assert start_training(uninterrupted).wait() == 0
    # Before the first checkpoint, in the middle of a save, and just after one.
    for pattern in ("run.json", "checkpoints/.4.partial*", "checkpoints/8"):
        with start_training(killed) as process:
            while process.poll() is None and not any(killed.glob(pattern)):
                time.sleep(0.001)
            process.kill()
        assert process.returncode == -9
    with (killed / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    assert start_training(killed).wait() == 0

    assert read_metrics_without_timings(killed) == read_metrics_without_timings(uninterrupted)
    assert {path.name for path in killed.glob("checkpoints/*")} == {
        path.name for path in uninterrupted.glob("checkpoints/*")
    }
    for checkpoint in ("best", "latest"):
        jax.tree.map(
            np.testing.assert_array_equal,
            *(
                sldisent.load(run_directory, checkpoint).variables
                for run_directory in (uninterrupted, killed)
            ),
        )


def test_run_keeps_metrics_and_latest_and_best_checkpoints(run):
    rows = read_metrics_without_timings(run)
    assert [row["step"] for row in rows if row["split"] == "train"] == list(range(1, 13))
    scores = {
        row["step"]: row["top1/gloss"] + row["top1/location"]
        for row in rows
        if row["split"] == "val"
    }
    assert list(scores) == [4, 8, 12]
    best = max(reversed(scores), key=scores.get)
    assert {path.name for path in run.glob("checkpoints/*")} == {str(best), "12"}
    assert (sldisent.load(run).step, sldisent.load(run, "latest").step) == (best, 12)
    assert b"val/top1/gloss" in next(run.glob("tensorboard/events.out.tfevents.*")).read_bytes()


def test_prune_keeps_best_checkpoint(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    progress = Progress()
    for step, score in enumerate([None, 0.2, 0.5, None, 0.4], start=1):
        progress = progress.advance_to(step, score)
        checkpoints.save(progress, variables={"w": np.full(2, step)})
    assert checkpoints.read_progress() == Progress(5, 3, 0.5)
    assert {path.name for path in tmp_path.glob("checkpoints/*")} == {"3", "5"}
    assert checkpoints.load(3, variables={"w": np.zeros(2, int)})["variables"]["w"].tolist() == [
        3,
        3,
    ]


def test_resume_discards_null_bytes_after_checkpoint(tmp_path):
    expected = b'{"step": 1, "split": "train", "loss": 2.5}\n'
    (tmp_path / "metrics.jsonl").write_bytes(expected + bytes(30) + b'"loss": 2.0}\n')
    MetricsWriter(tmp_path, step=1).close()
    assert (tmp_path / "metrics.jsonl").read_bytes() == expected


def test_tensorboard_reads_each_step_once_after_resume(tmp_path):
    for start_step, losses in [(0, [1.0, 2.0, 3.0]), (1, [5.0])]:
        metrics_writer = MetricsWriter(tmp_path, start_step)
        for step, loss in enumerate(losses, start_step + 1):
            metrics_writer.write(step, "train", {"loss": loss})
        metrics_writer.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == [(1, 1.0), (2, 5.0)]


def test_non_finite_metrics_are_written_as_null(tmp_path):
    metrics_writer = MetricsWriter(tmp_path, step=0)
    metrics_writer.write(1, "train", {"loss": 1.0, "nan": np.nan, "infinity": -np.inf})
    metrics_writer.close()
    actual = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert actual == {"step": 1, "split": "train", "loss": 1.0, "nan": None, "infinity": None}


def test_training_does_not_import_or_block_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("print('imported'); Tensor = object")
    script = "import sldisent.training.loop; print('ready'); import torch"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == ["ready", "imported"]


def test_imagenet_weights_name_is_not_directory_path(run, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("imagenet").symlink_to(run)
    assert find_parent_run("resnet18", {}, store, None) is None
    assert find_parent_run("resnet18", {"model.weights": "./imagenet"}, store, None)


def test_train_never_overwrites_existing_directory(run, store, manifest, tmp_path):
    expected_files = snapshot(run)
    assert sldisent.train("shallow", store.path, run, SETTINGS).step == 12
    with pytest.raises(UserError, match=r"another config \(train.steps is 12, not 20\)"):
        sldisent.train("shallow", store.path, run, SETTINGS | {"train.steps": 20})
    other = sldisent.prepare(manifest, tmp_path / "other", size=48, seed=1)
    with pytest.raises(UserError, match="other data"):
        sldisent.train("shallow", other.path, run, SETTINGS)
    with pytest.raises(UserError, match=r"not a run (folder|directory)"):
        sldisent.train("shallow", store.path, store.path, SETTINGS)
    with lock_directory(run), pytest.raises(UserError, match="another sldisent process"):
        sldisent.train("shallow", store.path, run, SETTINGS)
    assert snapshot(run) == expected_files


def test_non_finite_loss_stops_run_and_keeps_last_checkpoint(store, tmp_path):
    # The cyclical rate starts at 0, so the first update is harmless.
    settings = {
        "optimizer.schedule": "cyclical",
        "optimizer.learning_rate": 1e30,
        "train.checkpoint_every": 1,
    }
    with pytest.raises(
        UserError, match=r"loss is not finite at step 3\. The checkpoint of step 2 is kept"
    ):
        sldisent.train("shallow", store.path, tmp_path, TINY | settings)
    recognizer = sldisent.load(tmp_path, "latest")
    assert recognizer.step == 2
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(recognizer.variables))


def test_config_incompatible_with_data_creates_no_directory(store, tmp_path):
    with pytest.raises(UserError, match="has no 'mouthing' labels"):
        sldisent.train("shallow", store.path, tmp_path / "run", {"model.heads": "mouthing"})
    assert not (tmp_path / "run").exists()


def test_corrupt_checkpoint_error_names_path(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for path in copy.glob("checkpoints/12/variables/**/d/*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="12/variables: this checkpoint cannot be read"):
        sldisent.load(copy, "latest")
