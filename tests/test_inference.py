import csv
import shutil

import numpy as np
import pytest
from conftest import TINY

import sldisent
from sldisent.errors import UserError
from sldisent.inference.classifier import Classifier
from sldisent.io.video import VideoFile
from sldisent.keypoints.files import read_keypoints


def stack_probabilities(evaluation):
    return np.stack([heads["gloss"].probabilities for heads in evaluation.predictions])


def assert_predict_matches_evaluate(run, directory, with_keypoints=True):
    evaluation, recognizer = sldisent.evaluate(run), sldisent.load(run)
    assert np.ptp(stack_probabilities(evaluation), axis=0).max() > 1e-3
    for clip, expected in zip(evaluation.clips, stack_probabilities(evaluation), strict=True):
        video, keypoints = (
            directory / clip.video,
            directory / clip.keypoints if with_keypoints else None,
        )
        frames = np.stack([frame for _, frame in VideoFile(video).iterate_frames()])
        for inputs in ((video, keypoints), (frames, keypoints and read_keypoints(keypoints))):
            np.testing.assert_allclose(
                recognizer.predict(*inputs)["gloss"].probabilities, expected, atol=1e-5
            )


def test_predict_matches_evaluate(run, manifest):
    assert_predict_matches_evaluate(run, manifest.parent)


def test_full_view_predict_matches_evaluate_without_keypoints(manifest, tmp_path):
    sldisent.prepare(manifest, tmp_path / "data", view="full", size=48)
    sldisent.train(
        "shallow",
        tmp_path / "data",
        tmp_path / "run",
        TINY | {"model.heads": "gloss,location"},
    )
    assert_predict_matches_evaluate(tmp_path / "run", manifest.parent, with_keypoints=False)


def test_predict_matches_evaluate_on_real_video(wlasl, tmp_path):
    with (wlasl / "manifest.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["gloss"] in ("book", "drink")]
    lines = [
        "{0}/{video},{0}/{keypoints},{signer},{split},{gloss}".format(wlasl, **row) for row in rows
    ]
    (tmp_path / "manifest.csv").write_text(
        "\n".join(["video,keypoints,signer,split,gloss", *lines])
    )
    sldisent.prepare(tmp_path, tmp_path / "data")
    sldisent.train("shallow", tmp_path / "data", tmp_path / "run", TINY | {"train.steps": 2})
    assert_predict_matches_evaluate(tmp_path / "run", wlasl)


def test_scores_are_invariant_to_batch_size(run, store):
    first, *others = (
        sldisent.evaluate(run, split="train", batch_size=size) for size in (1, 5, 1000)
    )
    count = len(store.split("train"))
    assert (
        first.scores["clips"]
        == first.scores["heads"]["gloss"]["clips"]
        == len(first.predictions)
        == count
    )
    assert sum(signer["clips"] for signer in first.scores["signers"].values()) == count
    hits = [
        heads["gloss"].top(1)[0][0] == clip.labels["gloss"][0]
        for clip, heads in zip(first.clips, first.predictions, strict=True)
    ]
    assert first.scores["heads"]["gloss"]["top1"] == np.mean(hits)
    for other in others:
        assert other.scores == first.scores
        np.testing.assert_allclose(
            stack_probabilities(other), stack_probabilities(first), atol=1e-5
        )


def test_protocol_reports_seen_signers(run, manifest, tmp_path):
    scores = sldisent.evaluate(run).scores
    assert scores["protocol"] == "signer-independent"
    assert scores["resampling_unit"] == "signer"
    mixed = sldisent.prepare(manifest, tmp_path / "mixed", size=48, signer_dependent=True)
    assert sldisent.evaluate(run, mixed.path).scores["protocol"] == "signer-dependent"


def test_copied_run_predicts_without_store(run, store, manifest, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    metadata_path = copy / "run.json"
    metadata_path.write_text(metadata_path.read_text().replace(str(store.path.resolve()), "/gone"))
    clip = store.split("test")[0]
    heads = sldisent.load(copy).predict(
        manifest.parent / clip.video, manifest.parent / clip.keypoints
    )
    assert list(heads) == ["gloss", "location"]
    assert heads["location"].labels == ["chin", "forehead", "side"]
    assert heads["location"].probabilities.sum() == pytest.approx(1)
    with pytest.raises(UserError, match="name a store with --data"):
        sldisent.evaluate(copy)


def test_invalid_inputs_are_rejected(run, manifest, tmp_path):
    recognizer = sldisent.load(run)
    with pytest.raises(UserError, match="may last at most 600 s"):
        recognizer.predict(np.zeros((700, 2, 2, 3), np.uint8), fps=1)
    with pytest.raises(UserError, match=r"uint8 array .* not float64"):
        recognizer.predict(np.zeros((3, 32, 32, 3)))
    other = sldisent.prepare(manifest, tmp_path / "full", view="full", size=32)
    with pytest.raises(UserError, match="prepare it with --view cues --size 48"):
        sldisent.evaluate(run, other.path)


def test_bfloat16_inference_repeats_close_decisions_in_float32(run, monkeypatch):
    monkeypatch.setenv("SLDISENT_PRECISION", "bfloat16")
    recognizer = sldisent.load(run)
    classifier = Classifier(recognizer.run)
    assert [classifier.select_precision(n) for n in (127, 128)] == ["float32", "bfloat16"]
    clips = np.random.default_rng(0).integers(256, size=(32, 1, 4, 32, 32, 3), dtype=np.uint8)

    def classify(precision):
        results = list(classifier.classify_clips(recognizer.variables, clips, 8, precision))
        return np.array([[np.sort(np.log(x))[-2:] for x in row.values()] for row in results])

    expected = classify("float32")
    margins = np.diff(expected).min(axis=(1, 2))
    monkeypatch.setattr("sldisent.inference.classifier._MIN_BFLOAT16_MARGIN", np.median(margins))
    errors = np.abs(classify("bfloat16") - expected).max(axis=(1, 2))
    closest, widest = np.argsort(margins)[[0, -1]]
    assert errors[closest] < 1e-5 < errors[widest] < 0.05
