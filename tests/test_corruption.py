"""Corrupt each file of a run, a store and a sweep in turn.

Each operation must return its result for intact files or raise a `UserError` that names the file,
and must not delete or modify any file that it cannot recompute.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest
from conftest import snapshot

import sldisent
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.experiments.tuning import tune_hyperparameters
from sldisent.io.storage_errors import StorageError
from sldisent.runs.checkpoints import Checkpoints, Progress
from sldisent.training import examples, loop
from sldisent.training.metrics_writer import MetricsWriter

V1 = Path(__file__).parent / "formats/v1"
V1_SWEEP_OVERRIDES = {"model.width": 0.03, "train.steps": 2, "train.batch_size": 2}
TREE = {"params": {"kernel": np.random.default_rng(0).normal(size=500).astype(np.float32)}}

# After one failed read, Orbax closes the event loop of the others.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def generate_corruptions(content, rng):
    """Yield (description, corrupted `content`) pairs; None means a deleted file."""
    yield "deleted", None
    if not content:
        return
    yield "emptied", b""
    yield "truncated", content[: len(content) // 2]
    yield "zeroed", bytes(len(content))
    flipped = np.frombuffer(content, np.uint8).copy()
    flipped[rng.integers(len(content), size=1 + len(content) // 500)] ^= 0xFF
    yield "flipped", flipped.tobytes()
    try:
        document = json.loads(content)
    except ValueError:
        return
    fields = document.get("custom_metadata") or document
    for key, value in list(fields.items()):
        del fields[key]
        yield f"without {key}", json.dumps(document).encode()
        fields[key] = [[0]]
        yield f"mistyped {key}", json.dumps(document).encode()
        fields[key] = value


def check_corruptions(directory, paths, operation, get_error_text=lambda path: path.name):
    """Run `operation` after each corruption of each of `paths`, which are under `directory`."""
    expected = operation()
    original_files = snapshot(directory)
    rng = np.random.default_rng(0)
    failures = []
    assert paths
    for path in sorted(paths):
        for description, content in generate_corruptions(original_files[path], rng):
            path.unlink()
            if content is not None:
                path.write_bytes(content)
            expected_files = snapshot(directory)
            try:
                np.testing.assert_equal(operation(), expected)
            except UserError as error:
                if get_error_text(path) not in str(error):
                    failures.append(f"{path} {description}: not named in {error}")
                assert snapshot(directory).items() >= expected_files.items(), (path, description)
            except Exception as error:
                failures.append(f"{path} {description}: {error!r:.200}")
            assert snapshot(directory).keys() >= expected_files.keys(), (path, description)
            for original_path, original_content in original_files.items():
                original_path.write_bytes(original_content)
    assert not failures, "\n".join(failures)


@pytest.fixture
def interrupted_run(tmp_path):
    """An unfinished run with small arrays. The best step is 2, and the latest is 4."""
    directory = tmp_path / "run"
    shutil.copytree(V1 / "run", directory, ignore=shutil.ignore_patterns("checkpoints"))
    for step in (2, 4):
        progress = Progress(step, 2, 0.5, {"gloss": 1.5 * step})
        Checkpoints(directory).save(progress, variables=TREE, optimizer=TREE)
    return directory


@pytest.fixture
def resume(interrupted_run, monkeypatch):
    """Runs `train` up to its first step, and returns the progress and the state that it loaded."""
    states = []

    def load_state(run, checkpoints, step):
        states.append(checkpoints.load(step, variables=TREE, optimizer=TREE))

    monkeypatch.setattr(loop, "load_initial_state", load_state)
    for name in ("TrainStepRunner", "create_clip_reader", "create_source"):
        monkeypatch.setattr(loop, name, MagicMock())
    monkeypatch.setattr(
        loop, "_run_training_loop", lambda *arguments: (arguments[-1], states.pop())
    )
    settings = json.loads((V1 / "run/run.json").read_text())["config"]
    return lambda: sldisent.train("skeleton", V1 / "data", interrupted_run, settings)


def load_best(run_directory):
    recognizer = sldisent.load(run_directory)
    kernel = np.asarray(recognizer.variables["params"]["kernel"])
    return recognizer.step, recognizer.classifier.temperatures, kernel


def get_checkpoint_error_text(path):
    """Orbax does not say which array file is damaged, so the error names the part's directory."""
    if not path.exists() and path.name == "run.json":
        return f"{path.parent}: "
    if "checkpoints" not in path.parts:
        return path.name
    index = path.parts.index("checkpoints")
    is_marker = path.name in ("commit_success.txt", "orbax.checkpoint")
    return str(Path(*path.parts[: index + (2 if is_marker else 3)]))


def test_resume_with_corrupted_file_is_exact_or_names_file(interrupted_run, resume):
    paths = [
        path
        for path in snapshot(interrupted_run)
        if path.is_relative_to(interrupted_run / "checkpoints/4") or path.parent == interrupted_run
    ]
    paths.append(interrupted_run / "checkpoints/2/_CHECKPOINT_METADATA")
    check_corruptions(interrupted_run, paths, resume, get_checkpoint_error_text)


def test_load_with_corrupted_file_is_exact_or_names_file(interrupted_run):
    paths = [
        path
        for path in snapshot(interrupted_run / "checkpoints/2")
        if "optimizer" not in path.parts
    ]
    paths.append(interrupted_run / "checkpoints/4/_CHECKPOINT_METADATA")
    check_corruptions(
        interrupted_run, paths, lambda: load_best(interrupted_run), get_checkpoint_error_text
    )


def test_corrupted_v1_checkpoint_metadata_never_drops_calibration(tmp_path):
    directory = shutil.copytree(V1 / "run", tmp_path / "run")
    paths = [directory / "checkpoints/4/_CHECKPOINT_METADATA"]
    check_corruptions(directory, paths, Checkpoints(directory).read_progress)


def test_corrupted_store_file_is_read_exactly_or_named(tmp_path):
    directory = shutil.copytree(V1 / "data", tmp_path / "data")

    def read_clips():
        store = Store.open(directory)
        clips = store.clips("test")
        return store.entries, [(clips[i].frames, clips[i].keypoints) for i in range(len(clips))]

    paths = [*directory.glob("*.json"), *directory.glob("*-test.*")]
    check_corruptions(directory, paths, read_clips, lambda path: str(directory))


def test_corrupted_sweep_file_gives_same_table_or_names_file(tmp_path, monkeypatch):
    directory = shutil.copytree(V1 / "sweep", tmp_path / "sweep")
    (scores_path,) = directory.glob("runs/*/scores.json")
    shutil.rmtree(scores_path.parent / "checkpoints")
    # Recomputing a missing score is covered by test_sweep.py.
    monkeypatch.setattr(
        "sldisent.experiments.cells.train", MagicMock(side_effect=UserError(scores_path))
    )

    def run_sweep():
        options = {"variants": ["baseline"], "seeds": [0]}
        table = sldisent.sweep("skeleton", V1 / "data", directory, V1_SWEEP_OVERRIDES, **options)
        return table.figures

    paths = [*directory.glob("*.json"), directory / "table.csv", scores_path]
    check_corruptions(directory, paths, run_sweep)


def test_corrupted_features_are_recomputed(tmp_path):
    expected = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    run = SimpleNamespace(path=tmp_path, backbone=SimpleNamespace(embedding_size=3))
    store = SimpleNamespace(split=lambda _: range(5))
    start_indices = []

    def read_split(variables, store, split, start_index, show):
        start_indices.append(start_index)
        return (SimpleNamespace(temporal=row) for row in expected[start_index:])

    def load_features():
        classifier = SimpleNamespace(batch_size=2, read_split=read_split)
        return examples._load_features(run, store, "train", classifier, dict)

    for _ in range(2):
        np.testing.assert_array_equal(load_features(), expected)
    assert start_indices == [0]
    check_corruptions(tmp_path, list(tmp_path.iterdir()), load_features)


@pytest.mark.parametrize(
    ("original", "replacement"), [("3.0", "7.0"), ('"gloss"', '"glosr"'), ("0.5", "0.4")]
)
def test_checksum_detects_changed_checkpoint_metadata_value(interrupted_run, original, replacement):
    path = interrupted_run / "checkpoints/2/_CHECKPOINT_METADATA"
    path.write_text(path.read_text().replace(original, replacement))
    with pytest.raises(UserError, match=r"2/_CHECKPOINT_METADATA.*checksum"):
        sldisent.load(interrupted_run)


@pytest.mark.parametrize(
    ("removed_step", "expected"),
    [(4, Progress(2, 2, 0.5, {"gloss": 3.0})), (2, Progress(4, 4, None, {"gloss": 6.0}))],
)
def test_resume_continues_after_checkpoint_removal(interrupted_run, resume, removed_step, expected):
    shutil.rmtree(interrupted_run / f"checkpoints/{removed_step}")
    actual, _ = resume()
    assert actual == expected


def test_prune_keeps_unreadable_and_later_checkpoints(interrupted_run):
    (interrupted_run / "checkpoints/2/_CHECKPOINT_METADATA").write_text("")
    checkpoints = Checkpoints(interrupted_run)
    checkpoints.save(Progress(3, 3), variables=TREE)
    assert checkpoints.list_steps() == [2, 3, 4]


@pytest.mark.parametrize(
    ("original", "replacement", "line_number"),
    [(b'"step": 2', bytes(9), 2), (b'"step": 2', b'"step": 5', 2), (b'"step": 3', b'"stop": 3', 3)],
)
def test_corrupted_metrics_line_is_named_and_preserved(
    tmp_path, original, replacement, line_number
):
    expected = (V1 / "run/metrics.jsonl").read_bytes().replace(original, replacement)
    (tmp_path / "metrics.jsonl").write_bytes(expected)
    with pytest.raises(UserError, match=f"metrics.jsonl, line {line_number}"):
        MetricsWriter(tmp_path, step=4)
    assert (tmp_path / "metrics.jsonl").read_bytes() == expected


def test_tuning_does_not_score_storage_error_as_failed_trial():
    score = MagicMock(side_effect=[0.5, StorageError("scores.json: is damaged")])
    with pytest.raises(StorageError, match=r"scores\.json"):
        tune_hyperparameters({"loss.kl": "0:1"}, ["gloss"], 2, score)


def test_non_finite_outputs_raise_instead_of_giving_labels(tmp_path):
    directory = shutil.copytree(V1 / "run", tmp_path / "run")
    checkpoints = Checkpoints(directory)
    variables, _ = checkpoints.load_variables("best")
    variables["params"] = jax.tree.map(lambda leaf: np.full_like(leaf, 1e30), variables["params"])
    checkpoints.save(Progress(5, 5), variables=variables)
    with pytest.raises(UserError, match=r"run: the network's outputs are not finite"):
        sldisent.evaluate(directory, V1 / "data")
