import itertools
import json
import shutil
from pathlib import Path

import fake_bucket
import pytest
from conftest import TINY
from etils import epath
from fake_bucket import copy_to_bucket, get_object_path, list_keys, mutate_object, read_tree

import sldisent
from sldisent.cli.main import main
from sldisent.errors import UserError
from sldisent.io.remote import fetch_directory, open_output_directory, upload_changes
from sldisent.io.working_copy import INCOMPLETE_MARKER

URL = "gs://bucket/run"
RUN_SETTINGS = TINY | {"model.heads": "gloss,location"}  # Those of the `run` fixture.
STATES = [
    {},
    {"run.json": "{}", "backbone.py": "pass"},
    {"metrics.jsonl": "3", "checkpoints/3/metadata": "a", "checkpoints/3/arrays/0": "b"},
    {"metrics.jsonl": "3,6", "checkpoints/6/metadata": "c", "checkpoints/6/arrays/0": "d"},
]


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    fake_bucket.create_bucket(tmp_path / "bucket", monkeypatch)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "bucket"


@pytest.fixture(autouse=True)
def switch_host(tmp_path, monkeypatch):
    """Return a function that selects the cache of a named host, or of a new one."""
    host_indices = itertools.count()

    def select_cache(name=None):
        monkeypatch.setenv("SLDISENT_CACHE", str(tmp_path / (name or f"{next(host_indices)}")))

    select_cache()
    return select_cache


def read_losses(path):
    return [
        (row["step"], row.get("loss")) for row in map(json.loads, path.read_text().splitlines())
    ]


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def simulate_training():
    """Write `STATES` in turn, resuming from the latest checkpoint as `train` does."""
    with open_output_directory(URL) as directory:
        if not (directory / "run.json").exists():
            write_files(directory, STATES[1])
            upload_changes(directory)
        if not (directory / "checkpoints").exists():
            write_files(directory, STATES[2])
            upload_changes(directory)
        if not (directory / "checkpoints/6").exists():
            write_files(directory, STATES[3])
        shutil.rmtree(directory / "checkpoints/3", ignore_errors=True)


def inject_disconnection(monkeypatch, predicate):
    """Fail every mutation of the bucket from the first whose key satisfies `predicate`."""
    failed_keys = []

    def mutate_object_or_fail(key, content):
        if failed_keys or predicate(key):
            failed_keys.append(key)
            raise ConnectionError("disconnected")
        mutate_object(key, content)

    monkeypatch.setattr(fake_bucket, "mutate_object", mutate_object_or_fail)


@pytest.mark.parametrize("resuming_host", ["first", None])
def test_upload_interrupted_at_each_request_stays_consistent(bucket, switch_host, resuming_host):
    contents = {(name, text.encode()) for state in STATES for name, text in state.items()}
    for request_limit in itertools.count():
        for path in bucket.iterdir():
            path.unlink()
        switch_host("first")
        requests = itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            inject_disconnection(patch, lambda _: next(requests) >= request_limit)  # noqa: B023
            try:
                simulate_training()
                break
            except UserError as error:
                message = str(error)
        assert message.startswith(f"{URL}: cannot be written")

        switch_host()
        actual = read_tree(fetch_directory(URL))
        assert set(actual.items()) <= contents
        assert not actual or set(STATES[1]) <= set(actual)
        steps = {name.split("/")[1] for name in actual if name.startswith("checkpoints/")}
        for step in steps:
            assert {f"checkpoints/{step}/metadata", f"checkpoints/{step}/arrays/0"} <= set(actual)
            assert step.encode() in actual["metrics.jsonl"]
        assert steps or actual.get("metrics.jsonl") != b"3,6"

        switch_host(resuming_host)
        simulate_training()
        assert list_keys() == sorted(f"bucket/run/{name}" for name in STATES[1] | STATES[3])
    assert request_limit > 20


def test_fetch_directory_transfers_only_changes(switch_host):
    simulate_training()
    switch_host()
    directory = fetch_directory(epath.Path(URL))
    expected_inode = (directory / "run.json").stat().st_ino
    mutate_object("bucket/run/metrics.jsonl", b"3,6,9")
    mutate_object("bucket/run/checkpoints/6/arrays/0", None)

    assert fetch_directory(Path(f"{URL}/")) == directory
    assert (directory / "metrics.jsonl").read_text() == "3,6,9"
    assert not (directory / "checkpoints/6/arrays").exists()
    assert (directory / "run.json").stat().st_ino == expected_inode


def test_local_writer_excludes_writers_and_keeps_pending_files():
    with open_output_directory(URL) as directory:
        write_files(directory, STATES[1])
        assert (fetch_directory(URL) / "run.json").exists()
        with pytest.raises(UserError, match="another sldisent process"):
            simulate_training()


def test_upload_detects_writer_on_other_host(switch_host):
    simulate_training()
    with open_output_directory(URL) as directory:
        write_files(directory, {"metrics.jsonl": "3,6,9", "checkpoints/9/metadata": "e"})
        mutate_object("bucket/run/metrics.jsonl", b"3,6,9,12")
        expected = list_keys()
        with pytest.raises(UserError, match=r"metrics\.jsonl: was changed by another process"):
            upload_changes(directory)
        assert list_keys() == expected
        (directory / "metrics.jsonl").unlink()


def test_working_copy_path_is_equivalent_to_url():
    with open_output_directory(fetch_directory(URL)) as directory:
        write_files(directory, STATES[1])
    assert list_keys() == ["bucket/run/backbone.py", "bucket/run/run.json"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("evaluate gs://bucket/absent", "gs://bucket/absent: is not a run folder: no such dir"),
        ("evaluate gs://bucket/other", "gs://bucket/other: is neither empty nor a store"),
        ("prepare corpus --out gs://bucket/other", "gs://bucket/other: is neither empty"),
        ("prepare corpus --out gs://bucket/marked", "gs://bucket/marked: is neither empty"),
        ("evaluate gs://bucket/other/notes.txt", "notes.txt: is not a directory"),
        ("evaluate gs://", "expected gs://BUCKET/DIRECTORY"),
        ("evaluate gs://bucket/../run", "expected gs://BUCKET/DIRECTORY"),
        ("predict asl2000 gs://bucket/a.mp4", "gs://bucket/a.mp4: must be a local path"),
        ("report asl2000 --out gs://bucket/a.html", "gs://bucket/a.html: must be a local path"),
    ],
)
def test_invalid_url_reports_cause(capsys, arguments, expected):
    keys = [f"bucket/marked/{INCOMPLETE_MARKER}", "bucket/marked/a.txt", "bucket/other/notes.txt"]
    for key in keys:
        mutate_object(key, b"")
    assert main(arguments.split()) == 1
    assert expected in capsys.readouterr().err
    assert list_keys() == keys


def test_interrupted_remote_run_resumes_on_new_host(manifest, store, run, switch_host, capsys):
    data = "gs://bucket/data"
    assert main(["prepare", str(manifest), "--out", data, "--size", "48"]) == 0
    assert f"{data}: the cues view" in capsys.readouterr().out
    with pytest.MonkeyPatch.context() as patch:
        inject_disconnection(patch, lambda key: "checkpoints/6/variables" in key)
        with pytest.raises(UserError, match="disconnected"):
            sldisent.train("shallow", epath.Path(data), epath.Path(URL), RUN_SETTINGS)

    switch_host()
    settings = [f"--config.{key}={value}" for key, value in RUN_SETTINGS.items()]
    assert main(["train", "--config", "shallow", "--data", data, "--workdir", URL, *settings]) == 0
    assert f"Resuming {URL} at step 4 of 12" in capsys.readouterr().err
    assert read_losses(get_object_path("bucket/run/metrics.jsonl")) == read_losses(
        run / "metrics.jsonl"
    )
    assert not [key for key in list_keys() if "/." in key]

    switch_host()  # The store is found from run.json.
    assert main(["evaluate", URL, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["heads"] == sldisent.evaluate(run).scores["heads"]


def test_enrolled_remote_run_predicts_as_local_run(manifest, store, skeleton_run, switch_host):
    copy_to_bucket(store.path, "gs://bucket/data")
    copy_to_bucket(skeleton_run, URL)
    sldisent.enroll(URL, "gs://bucket/data", out="gs://bucket/enrolled")
    sldisent.enroll(skeleton_run, store.path, "enrolled")
    switch_host()
    keypoints = min(manifest.parent.glob("keypoints/*"))
    actual, expected = (
        sldisent.load(location).predict(keypoints)["gloss"].top(3)
        for location in ("gs://bucket/enrolled", "enrolled")
    )
    assert actual == expected
    assert sldisent.load("gs://bucket/enrolled").run.data_path == "gs://bucket/data"


def test_remote_sweep_is_reused_on_new_host(store, run, switch_host, monkeypatch):
    def copy_run(config, data, workdir, overrides):
        with open_output_directory(workdir) as directory:
            shutil.copytree(run, directory)

    monkeypatch.setattr("sldisent.experiments.cells.train", copy_run)
    arguments = ("shallow", store.path, "gs://bucket/sweep", RUN_SETTINGS)
    options = {"variants": ["baseline"], "seeds": [0], "splits": ["val"], "probe": False}
    expected = sldisent.sweep(*arguments, **options).markdown()
    assert get_object_path("bucket/sweep/table.md").read_text() == expected
    switch_host()
    monkeypatch.setattr("sldisent.experiments.cells.train", pytest.fail)
    assert sldisent.sweep(*arguments, **options).markdown() == expected
