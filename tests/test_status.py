"""The status of predictions: clips without a sign, unknown signs, and their outputs."""

import csv
import dataclasses
import json

import numpy as np
import pympi
import pytest
from assemble_recordings import Style, load_clips, write_recordings
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import sldisent
from sldisent import Prediction
from sldisent.cli.main import main
from sldisent.cli.text import describe_prediction
from sldisent.evaluation.rejection import compute_logit_score, fit_logit_threshold, fit_threshold
from sldisent.inference.motion import has_hand_motion, has_pixel_motion
from sldisent.keypoints.wholebody import HANDS
from sldisent.runs.checkpoints import Checkpoints, Progress
from sldisent.runs.metadata import Run
from sldisent.runs.weights import load_weights, write_compact_run

TIMES = np.arange(50) / 25


@pytest.fixture(scope="module")
def clips(manifest):
    return load_clips(manifest, "")["synthetic01"]


@pytest.fixture(scope="module")
def keypoints(clips):
    return clips[0].keypoints.astype(np.float32)


@pytest.fixture(scope="module")
def recognizer(skeleton_run):
    return sldisent.load(skeleton_run)


def create_still_clip(keypoints, index):
    return keypoints[[index] * len(TIMES)]


def get_shoulder_width(keypoints):
    return np.linalg.norm(keypoints[0, 5, :2] - keypoints[0, 6, :2])


@given(st.floats(0, 0.03), st.floats(0, 1), st.integers(0, 100))
def test_hand_motion_ignores_jitter_and_sway(keypoints, jitter, position, seed):
    clip = create_still_clip(keypoints, int(position * (len(keypoints) - 1)))
    width = get_shoulder_width(keypoints)
    clip[..., :2] += np.random.default_rng(seed).normal(0, jitter * width, clip[..., :2].shape)
    clip[..., 0] += 0.3 * width * np.sin(3 * TIMES)[:, None]
    assert not has_hand_motion(clip, TIMES)


def test_hand_motion_detects_single_finger(keypoints):
    clip = create_still_clip(keypoints, len(keypoints) // 2)
    offsets = 0.08 * get_shoulder_width(keypoints) * np.sin(12 * TIMES)
    for hand in HANDS:
        clip[:, hand.start + 6 : hand.start + 9, 1] += offsets[:, None]
    assert has_hand_motion(clip, TIMES)


def test_pixel_motion_ignores_noise_and_exposure():
    rng = np.random.default_rng(0)
    frames = rng.integers(60, 160, (96, 96, 3)) + rng.normal(0, 4, (8, 96, 96, 3))
    frames = (frames + np.linspace(0, 40, 8)[:, None, None, None]).astype(np.uint8)
    assert not has_pixel_motion(frames)
    frames[4, 40:48, 40:48] = 255
    assert has_pixel_motion(frames)


def test_predict_ranks_labels_for_clips_without_sign(recognizer, keypoints):
    handless = keypoints.copy()
    handless[:, np.r_[HANDS]] = 0
    still = create_still_clip(keypoints, len(keypoints) // 2)
    actual = [recognizer.predict(clip) for clip in (keypoints, still, handless, 0 * keypoints)]
    assert list(map(sldisent.get_status, actual)) == ["accepted", *3 * ["no_sign"]]
    assert [len(heads["gloss"].get_accepted_labels()) for heads in actual] == [1, 0, 0, 0]
    assert all(len(heads["gloss"].top(3)) == 3 for heads in actual)


def test_threshold_rejects_gloss_and_keeps_components(recognizer, keypoints, monkeypatch):
    score = recognizer.predict(keypoints)["gloss"].compute_score()
    for factor, expected in ((0.99, "accepted"), (1.01, "unknown")):
        monkeypatch.setattr(recognizer, "rejection_threshold", factor * score)
        actual = recognizer.predict(keypoints)
        assert sldisent.get_status(actual) == actual["gloss"].status == expected
        assert actual["movement"].status == "accepted"


def test_logit_score_recovers_centred_maximum_logit():
    logits = np.random.default_rng(0).normal(0, 4, (5, 30))
    expected = logits.max(axis=1) - logits.mean(axis=1)
    np.testing.assert_allclose(compute_logit_score(softmax(logits, axis=1)), expected)


@given(st.lists(st.integers(1, 50), min_size=20, max_size=200))
def test_fit_threshold_accepts_85_percent(scores):
    assert np.mean(np.array(scores) >= fit_threshold(np.array(scores))) >= 0.85


def test_fit_threshold_handles_small_and_uniform_samples():
    assert fit_threshold(np.arange(1.0, 100)) == 15
    assert fit_threshold(np.linspace(9.9, 10.1, 50)) == 7.5
    probabilities = np.tile([0.9, 0.1], (30, 1))
    assert fit_logit_threshold(probabilities, np.repeat([0, -1, 2], 10)) is None


def test_threshold_survives_checkpoint_and_compact_run(skeleton_run, tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(Progress(1, 1, 0.5, {}, 6.25), variables={"x": np.zeros(1)})
    assert checkpoints.read_progress().rejection_threshold == 6.25
    run = Run.open(skeleton_run)
    weights = load_weights(run)._replace(rejection_threshold=6.25)
    write_compact_run(dataclasses.replace(run, path=tmp_path / "compact"), weights)
    assert load_weights(Run.open(tmp_path / "compact")).rejection_threshold == 6.25


def test_enrolled_threshold_follows_reference_count(skeleton_run, store, tmp_path):
    run = Run.open(skeleton_run)
    parent = dataclasses.replace(
        run, path=tmp_path / "parent", matching_temperature=1.0, matching_threshold=0.3
    )
    write_compact_run(parent, load_weights(run))
    actual = sldisent.enroll(parent.path, store.path, tmp_path / "enrolled")
    reference_count = len(actual.references) / 3
    expected = 0.3 * reference_count**0.2 * 0.03 ** (0.25 / reference_count)
    assert Run.open(actual.path).rejection_threshold == pytest.approx(expected)


def test_outputs_omit_unknown_gloss_and_keep_components(keypoints, tmp_path):
    path = tmp_path / "clip.npy"
    np.save(path, keypoints)
    heads = {
        "gloss": Prediction(["book", "tea"], np.array([0.25, 0.75]), status="unknown"),
        "location": Prediction(["head", "chest"], np.array([0.9, 0.1])),
    }
    sldisent.save_csv([(path, heads)], tmp_path / "signs.csv", top_k=1)
    with (tmp_path / "signs.csv").open(encoding="utf-8-sig") as file:
        actual = [(row["status"], row["answer"]) for row in csv.DictReader(file)]
    assert actual == [("unknown", ""), ("unknown", "head")]
    document = pympi.Eaf(str(sldisent.save_elan(path, heads, tmp_path)))
    assert {
        name: [text for *_, text in document.get_annotation_data_for_tier(name)]
        for name in ("gloss", "location", "status")
    } == {"gloss": [], "location": ["head"], "status": ["unknown"]}
    assert describe_prediction(path, heads, 1).splitlines()[1:3] == [
        "  gloss: no answer (rejected: tea 75.0%)",
        "  location: head 90.0%",
    ]


def test_cli_annotates_and_evaluates_recording(skeleton_run, clips, tmp_path, capsys):
    reference = write_recordings({"new": clips}, Style(rest_frames=(20, 25)), tmp_path, 1, 0)
    arguments = [str(skeleton_run), str(tmp_path / "new.npz"), "--json"]
    outputs = ["--csv", str(tmp_path / "signs.csv"), "--elan", str(tmp_path / "drafts")]

    assert main(["annotate", *arguments, *outputs]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [list(row) for row in rows] == 3 * [["video", "start", "end", "status", "heads"]]
    assert (tmp_path / "signs.csv").is_file()

    segments = ["--segments", str(tmp_path / "drafts/new.eaf"), "--tier", "gloss"]
    assert main(["annotate", *arguments, *segments]) == 0
    actual = [json.loads(line)["start"] for line in capsys.readouterr().out.splitlines()]
    assert actual == [row["start"] for row in rows]

    assert main(["predict", *arguments]) == 0
    assert "several signs (3)" in capsys.readouterr().err

    assert main(["evaluate", str(skeleton_run), "--recordings", str(reference)]) == 0
    assert "100.0%  segment F1" in capsys.readouterr().out
