"""A write to /dev/full fails with ENOSPC, so a link to it simulates a full disk for one file."""

import errno
import os
import re
import resource
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
from conftest import snapshot

from sldisent.cli.main import main
from sldisent.errors import UserError
from sldisent.io.documents import (
    append_record,
    create_directory_atomically,
    get_temporary_path,
    write_document,
)
from sldisent.runs import checkpoints
from sldisent.training.loop import _wrap_device_errors
from sldisent.training.metrics_writer import MetricsWriter

V1 = Path(__file__).parent / "formats/v1"
FULL_DEVICE = Path("/dev/full")
FULL_DISK_MESSAGE = "cannot be written: the disk is full"

pytestmark = pytest.mark.skipif(not FULL_DEVICE.exists(), reason="requires /dev/full")


@pytest.mark.parametrize(
    ("arguments", "failing_name"),
    [
        ("evaluate {run} --data {data} --per-clip a.jsonl", "a.jsonl"),
        ("evaluate {run} --data {data} --per-clip a.jsonl --embeddings b.npz", "b.npz"),
        ("predict {run} {video} --keypoints {keypoints} --csv a.csv", "a.csv"),
        ("export {run} --out a.jax", "a.json"),  # The last of three files.
    ],
)
def test_full_disk_names_file_and_leaves_no_output(
    arguments, failing_name, manifest, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    get_temporary_path(Path(failing_name)).symlink_to(FULL_DEVICE)
    paths = {
        "run": V1 / "run",
        "data": V1 / "data",
        "video": min(manifest.parent.glob("videos/*")),
        "keypoints": manifest.parent / "keypoints",
    }
    assert main([argument.format(**paths) for argument in arguments.split()]) == 1
    assert f"error: {failing_name}: {FULL_DISK_MESSAGE}" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_full_standard_output_is_reported_once(manifest, monkeypatch, capsys):
    with FULL_DEVICE.open("w") as stdout:  # Closing raises if the output is flushed again.
        monkeypatch.setattr(sys, "stdout", stdout)
        assert main(["prepare", str(manifest), "--dry-run"]) == 1
    assert f"standard output: {FULL_DISK_MESSAGE}" in capsys.readouterr().err


def test_full_disk_names_final_directory_and_removes_temporary_directory(tmp_path):
    def write_directory():
        with create_directory_atomically(tmp_path / "data") as directory:
            get_temporary_path(directory / "store.json").symlink_to(FULL_DEVICE)
            write_document(directory / "store.json", {}, 1)

    with pytest.raises(UserError, match=re.escape(f"{tmp_path / 'data'}: {FULL_DISK_MESSAGE}")):
        write_directory()
    assert not any(tmp_path.iterdir())


def test_full_disk_during_save_keeps_earlier_checkpoint(tmp_path, monkeypatch):
    def fail_like_tensorstore(path, *arguments, **options):
        path.with_name(f"{path.name}.orbax-checkpoint-tmp").mkdir()
        raise ValueError(f"RESOURCE_EXHAUSTED: Failed writing [{os.strerror(errno.ENOSPC)}]")

    run_checkpoints = checkpoints.Checkpoints(tmp_path)
    run_checkpoints.save(checkpoints.Progress(1, 1), variables={"kernel": np.ones(2)})
    expected = snapshot(tmp_path)
    monkeypatch.setattr(checkpoints.ocp, "save_checkpointables", fail_like_tensorstore)
    with (
        pytest.raises(UserError, match=f"checkpoints/2: {FULL_DISK_MESSAGE}"),
        _wrap_device_errors(MagicMock()),
    ):
        run_checkpoints.save(checkpoints.Progress(2, 2), variables={"kernel": np.ones(2)})
    assert snapshot(tmp_path) == expected
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["1"]


@pytest.mark.parametrize(
    ("attribute", "name"), [("_metrics_file", "metrics.jsonl"), ("_events_file", "tfevents")]
)
def test_full_disk_during_metrics_write_names_file(attribute, name, tmp_path):
    metrics_writer = MetricsWriter(tmp_path, step=0)
    with FULL_DEVICE.open("wb") as device:
        os.dup2(device.fileno(), getattr(metrics_writer, attribute).fileno())
    with pytest.raises(UserError, match=f"{name}.*{FULL_DISK_MESSAGE}"):
        metrics_writer.write(1, "train", {"loss": 1.0})
    metrics_writer.close()


def test_append_record_removes_partial_write(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (tmp_path / "records").open("ab", buffering=0) as file:
        append_record(file, b"first")
        resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
        try:
            with pytest.raises(UserError, match="records: cannot be written"):
                append_record(file, b"second")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "records").read_bytes() == b"first"
