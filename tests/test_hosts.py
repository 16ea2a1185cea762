import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import fake_bucket
import numpy as np
import pytest
from conftest import TINY

import sldisent
from sldisent.runs.checkpoints import Checkpoints
from sldisent.runs.pretrained import resolve_run_path

CONFIG = "shallow:reversal+mse"
OVERRIDES = TINY | {"train.steps": 6, "train.accumulate": 2, "train.precision": "float32"}


def get_coordinator_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def read_losses(run_directory):
    rows = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if row["split"] == "train"]


def start_bucket_host(arguments, cache_directory):
    return subprocess.Popen(
        [sys.executable, fake_bucket.__file__, *map(str, arguments)],
        env=os.environ | {"SLDISENT_CACHE": str(cache_directory)},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


@pytest.mark.parametrize("is_remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_resume_on_two_hosts_matches_single_host(command, store, tmp_path, monkeypatch, is_remote):
    single_host_run = tmp_path / "single_host"
    multi_host_run = tmp_path / "multi_host"
    save = Checkpoints.save

    def copy_run_and_save(checkpoints, progress, **parts):
        if progress.step == 4:  # The state after a kill: metrics are ahead of checkpoint 3.
            shutil.copytree(single_host_run, multi_host_run)
        save(checkpoints, progress, **parts)

    monkeypatch.setattr(Checkpoints, "save", copy_run_and_save)
    sldisent.train(CONFIG, store.path, single_host_run, OVERRIDES)  # On four devices.

    data = store.path
    if is_remote:
        fake_bucket.create_bucket(tmp_path / "bucket", monkeypatch)
        fake_bucket.copy_to_bucket(data, "gs://bucket/data")
        fake_bucket.copy_to_bucket(multi_host_run, "gs://bucket/run")
        data = "gs://bucket/data"
        multi_host_run = "gs://bucket/run"
    arguments = ["train", "--config", CONFIG, "--data", data, "--workdir", multi_host_run]
    arguments += [f"--config.{key}={value}" for key, value in OVERRIDES.items()]
    arguments += ["--coordinator", get_coordinator_address(), "--hosts", 2]
    processes = [
        start_bucket_host([*arguments, "--host-id", host_id], tmp_path / f"cache{host_id}")
        if is_remote
        else command(*arguments, "--host-id", host_id)
        for host_id in (0, 1)
    ]
    try:
        for process in processes:
            stdout, stderr = process.communicate(timeout=200)
            assert "at step 3 of 6, on 2 x cpu" in stderr
            assert "finished at step 6" in stdout, stderr
    finally:
        for process in processes:
            process.kill()

    actual_losses = read_losses(resolve_run_path(multi_host_run))
    np.testing.assert_allclose(actual_losses, read_losses(single_host_run), rtol=2e-3)
    assert sldisent.load(multi_host_run, "latest").step == 6


def test_sigterm_ends_distributed_process():
    script = (
        "import signal, sys, sldisent; sldisent.join_hosts(sys.argv[1], 1, 0); "
        "signal.raise_signal(signal.SIGTERM)"
    )
    process = subprocess.run([sys.executable, "-c", script, get_coordinator_address()], timeout=100)
    assert process.returncode == -signal.SIGTERM
