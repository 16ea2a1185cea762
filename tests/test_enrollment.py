"""`enroll`, `embed`, keypoint files as inputs, and the packaged run."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import SKELETON, snapshot
from scipy.special import softmax

import sldisent
from sldisent.cli.main import main
from sldisent.data.entries import Entry
from sldisent.errors import UserError
from sldisent.inference.matching_calibration import fit_confidence_temperature
from sldisent.keypoints.files import read_keypoints
from sldisent.models.matching import compute_class_logits
from sldisent.runs import pretrained
from sldisent.runs.leakage import find_overlapping_entries
from sldisent.runs.metadata import Run
from sldisent.runs.weights import load_weights
from sldisent.training.plan import plan_run
from sldisent.training.transfer import load_backbone_variables

TOOL_PATH = Path(__file__).parents[1] / "tools/package_run.py"
package_run = runpy.run_path(str(TOOL_PATH))["package_run"]


@pytest.fixture(scope="module")
def dictionary(store, manifest, tmp_path_factory):
    """One test signer's keypoint file for each gloss, named by a new gloss."""
    directory = tmp_path_factory.mktemp("dictionary")
    entries = store.split("test")
    for entry in entries:
        if entry.signer == entries[0].signer:
            name = f"new {entry.labels['gloss'][0]}.npz"
            shutil.copy(manifest.parent / entry.keypoints, directory / name)
    return directory


@pytest.fixture(scope="module")
def enrolled_run(skeleton_run, store, tmp_path_factory):
    return sldisent.enroll(skeleton_run, store.path, tmp_path_factory.mktemp("enrolled"))


@pytest.fixture(scope="module")
def pretrained_directory(skeleton_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    package_run(skeleton_run, directory / "asl2000")
    return directory


@pytest.fixture
def packaged_run(pretrained_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "PRETRAINED_DIRECTORY", pretrained_directory)
    monkeypatch.chdir(tmp_path)
    return pretrained_directory / "asl2000"


def stack_probabilities(evaluation, head):
    return np.stack([heads[head].probabilities for heads in evaluation.predictions])


def test_class_logits_are_invariant_to_repeated_references():
    similarities = np.array([[0.5, 0.5, 0.5, 0.5, -1]], np.float32)
    actual = compute_class_logits(similarities, np.array([0, 1, 1, 1, 2]), 3)
    np.testing.assert_allclose(actual, [[8, 8, -16]], rtol=1e-5)


def test_confidence_temperature_equates_confidence_and_accuracy():
    # The accuracy is 3 / 4, so the logit 2 must be scaled to log(3).
    actual = fit_confidence_temperature(np.tile([2.0, 0], (4000, 1)), np.tile([0, 0, 0, 1], 1000))
    assert actual == pytest.approx(2 / np.log(3), rel=0.01)


def test_enrolled_probabilities_match_numpy_oracle(enrolled_run, skeleton_run):
    embeddings = sldisent.embed(skeleton_run, split="train")
    queries = sldisent.embed(skeleton_run)
    statistics = load_weights(Run.open(skeleton_run)).variables["batch_stats"]["head0"]
    mean, variance = (statistics["BatchNorm_0"][key] for key in ("mean", "var"))

    def normalise_members(rows):
        members = ((rows - mean) / np.sqrt(variance + 1e-5)).reshape(len(rows), 2, -1)
        return members / np.linalg.norm(members, axis=2, keepdims=True)

    members = map(normalise_members, (queries.temporal, embeddings.temporal))
    cosines = np.einsum("qmd,rmd->qr", *members) / 2
    densities = [
        np.exp(16 * cosines[:, embeddings.glosses == gloss]).mean(axis=1)
        for gloss in enrolled_run.vocabularies["gloss"]
    ]
    expected = softmax(np.log(densities).T / enrolled_run.temperatures["gloss"], axis=1)

    actual = sldisent.evaluate(enrolled_run.path)

    np.testing.assert_allclose(stack_probabilities(actual, "gloss"), expected, atol=1e-4)
    np.testing.assert_allclose(queries.normalised @ embeddings.normalised.T, cosines, atol=1e-4)
    assert actual.scores["protocol"] == "signer-independent"
    np.testing.assert_allclose(
        stack_probabilities(actual, "movement"),
        stack_probabilities(sldisent.evaluate(skeleton_run), "movement"),
        atol=1e-6,
    )


def test_enroll_adds_signs_and_predict_names_nearest_reference(
    enrolled_run, dictionary, tmp_path, capsys
):
    output_directory = str(tmp_path / "more")
    files = sorted(dictionary.iterdir())
    assert main(["enroll", str(enrolled_run.path), str(dictionary), "--out", output_directory]) == 0
    expected_glosses = sorted([*enrolled_run.vocabularies["gloss"], *(x.stem for x in files)])
    assert Run.open(Path(output_directory)).vocabularies["gloss"] == expected_glosses
    capsys.readouterr()

    assert main(["predict", output_directory, str(dictionary), "--json"]) == 0

    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    for path, line in zip(files, lines, strict=True):
        assert line["video"] == str(path)
        assert line["heads"]["gloss"][0]["label"] == line["references"][0]["label"] == path.stem
        assert line["references"][0]["video"] == path.name
        assert line["references"][0]["similarity"] == pytest.approx(1, abs=1e-4)
    # The files have no signer ids, so only their content shows that they are test clips.
    assert sldisent.evaluate(output_directory).scores["protocol"] == "signer-dependent"


def test_enroll_skips_references_that_run_already_has(enrolled_run, store, tmp_path):
    actual = sldisent.enroll(enrolled_run.path, store.path, tmp_path / "again")
    assert actual.references == enrolled_run.references


def test_frame_backbone_matches_enrolled_videos(run, manifest, dictionary, tmp_path):
    rows = manifest.read_text().splitlines()[1:3]
    files = [[manifest.parent / cell for cell in row.split(",")[:2]] for row in rows]
    lines = [f"{video},{keypoints},{video.stem}" for video, keypoints in files]
    (tmp_path / "signs.csv").write_text("\n".join(["video,keypoints,gloss", *lines]))

    enrolled = sldisent.enroll(run, tmp_path / "signs.csv", tmp_path / "enrolled")

    actual = sldisent.load(enrolled.path).predict(*files[1])["gloss"]
    assert actual.answer() == [files[1][0].stem]
    assert actual.find_nearest(1)[0].similarity == pytest.approx(1, abs=1e-4)
    with pytest.raises(UserError, match="has keypoints but no video frames"):
        sldisent.enroll(run, dictionary, tmp_path / "other")


def test_keypoint_input_predicts_like_video_input(skeleton_run, store, manifest, tmp_path):
    entry = store.split("test")[0]
    path = manifest.parent / entry.keypoints
    array = read_keypoints(path)
    recognizer = sldisent.load(skeleton_run)
    expected = recognizer.predict(manifest.parent / entry.video, path)
    for actual in map(recognizer.predict, (path, array)):
        np.testing.assert_allclose(
            actual["gloss"].probabilities, expected["gloss"].probabilities, atol=1e-5
        )
    np.save(tmp_path / "clip.npy", array)
    document = sldisent.save_elan(tmp_path / "clip.npy", expected, tmp_path, fps=50).read_text()
    assert f'TIME_VALUE="{20 * len(array)}"' in document


def test_embed_reads_unlabelled_files(skeleton_run, store, manifest, tmp_path):
    files = [str(manifest.parent / entry.keypoints) for entry in store.split("test")[:2]]
    assert main(["embed", str(skeleton_run), *files, "--out", str(tmp_path / "out.npz")]) == 0
    with np.load(tmp_path / "out.npz") as actual:
        assert list(actual["videos"]) == [Path(file).name for file in files]
        expected = sldisent.embed(skeleton_run).temporal[:2]
        np.testing.assert_allclose(actual["temporal"], expected, atol=1e-4)


def test_packaged_run_predicts_like_trained_run_and_keeps_provenance(
    packaged_run, skeleton_run, store
):
    actual = sldisent.evaluate("asl2000", store.path, split="train")
    expected = sldisent.evaluate(skeleton_run, split="train")
    np.testing.assert_allclose(
        stack_probabilities(actual, "gloss"), stack_probabilities(expected, "gloss"), atol=0.02
    )
    assert actual.scores["protocol"] == "signer-dependent"
    assert Run.open(packaged_run).segments == Run.open(skeleton_run).segments
    assert str(store.path) not in (packaged_run / "run.json").read_text()
    with pytest.raises(UserError, match="name that store with --data"):
        sldisent.evaluate("asl2000")


def test_shipped_name_is_distinct_from_local_directory(packaged_run, dictionary, store):
    expected_files = snapshot(packaged_run)

    assert main(["enroll", "asl2000", str(dictionary), "--out", "asl2000"]) == 0

    assert snapshot(packaged_run) == expected_files
    assert sldisent.load("asl2000").run.path == packaged_run
    assert sldisent.load("./asl2000").run.config.model.weights == "asl2000"
    overrides = SKELETON | {"model.weights": "asl2000"}
    child_run, _ = plan_run("skeleton", overrides, store, Path("child"))
    assert child_run.config.model.weights == "asl2000"
    assert child_run.parent_run.signers == Run.open(packaged_run).signers
    assert set(load_backbone_variables("./asl2000")["params"]) == {"encoder"}


@pytest.mark.parametrize("filename", ["weights.safetensors", "provenance.json.gz"])
def test_load_rejects_corrupt_compact_run(enrolled_run, filename, tmp_path):
    path = shutil.copytree(enrolled_run.path, tmp_path / "copy") / filename
    path.write_bytes(path.read_bytes()[:-9] + b"\x01" * 9)
    with pytest.raises(UserError, match=f"{filename}: is missing or damaged"):
        sldisent.load(path.parent)


def test_named_segments_match_only_same_video_and_signer_id(tmp_path):
    path = tmp_path / "index.csv"
    path.write_text("video_id,signer_id,signer_group\n00633,5,aslu-5\n00634,6,other\n")
    names = [("videos/00633.mp4", "5"), ("00633.mp4", "6"), ("00634.mp4", "6"), ("a.mp4", "5")]
    entries = [Entry(0, video, "", signer, "test", None, None, {}) for video, signer in names]
    segments = runpy.run_path(str(TOOL_PATH))["read_named_segments"](path, ["aslu-5"])
    assert find_overlapping_entries(entries, segments) == entries[:1]
