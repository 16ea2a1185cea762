import os
import signal
import subprocess
import sys

import pytest

import sldisent
from sldisent.corpus import file_checks
from sldisent.errors import UserError
from sldisent.io import processes

# It has no `__main__` guard, and its function is defined in `__main__`, as in a notebook.
SCRIPT = """
import os, signal, time
from sldisent.io import processes

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
processes.get_cpu_count = lambda: 2
def wait(seconds):
    time.sleep(seconds)
    return os.getpid()

try:
    with processes.map_on_all_cpus(wait, [0, 600, 600], use_processes=True) as results:
        print(next(results) != os.getpid(), flush=True)
        next(results)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture
def two_cpus(monkeypatch):
    monkeypatch.setattr(processes, "get_cpu_count", lambda: 2)


@pytest.mark.usefixtures("two_cpus")
def test_prepare_in_processes_matches_threads(manifest, store, tmp_path, monkeypatch):
    monkeypatch.setattr(file_checks, "_MIN_PROCESS_CLIP_COUNT", 1)
    monkeypatch.delattr(processes, "map_with_prefetch")

    actual = sldisent.prepare(manifest, tmp_path / "data", size=48)

    assert (actual.fingerprint, actual.entries) == (store.fingerprint, store.entries)
    assert {x.name for x in actual.path.iterdir()} == {x.name for x in store.path.iterdir()}


@pytest.mark.parametrize(
    ("send_signal", "number", "expected"),
    [(os.killpg, signal.SIGINT, "interrupted\n"), (os.kill, signal.SIGKILL, "")],
)
def test_workers_exit_with_unguarded_script(tmp_path, send_signal, number, expected):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline() == "True\n"
        send_signal(process.pid, number)
        actual, errors = process.communicate(timeout=60)  # The workers hold the pipes open.

    assert actual == expected
    assert "Traceback" not in errors


@pytest.mark.usefixtures("two_cpus")
def test_terminated_worker_raises_user_error():
    with (
        pytest.raises(UserError, match="worker process was terminated"),
        processes.map_on_all_cpus(os._exit, [1, 1], use_processes=True) as results,
    ):
        next(results)
