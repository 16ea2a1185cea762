import jax
import numpy as np
import pytest
from conftest import SKELETON
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

import sldisent
from sldisent.config.loading import load_config
from sldisent.corpus.synthetic import motion
from sldisent.corpus.synthetic.corpus import SIGNS
from sldisent.errors import UserError
from sldisent.evaluation.calibration import (
    apply_temperature,
    compute_calibration_error,
    fit_temperature,
)
from sldisent.modalities.skeleton import preprocess_skeleton
from sldisent.modalities.skeleton_augmentation import sample_gesture
from sldisent.models.skeleton_features import compute_handshape_features, compute_position_features

DATA = load_config("skeleton").data


def generate_keypoints(seed, transform=lambda points: points, scale=100, offset=300):
    points = transform(motion.generate_sign_poses(SIGNS[seed % 8], 40, np.random.default_rng(seed)))
    return np.dstack([np.nan_to_num(offset + scale * points), np.isfinite(points[..., 0])])


def compute_skeleton(keypoints):
    return preprocess_skeleton(keypoints, np.arange(len(keypoints)) / 25, DATA).points.astype(float)


@given(st.integers(0, 99), st.floats(20, 900), st.floats(-500, 500))
def test_skeleton_is_invariant_to_scale_offset_and_handedness(seed, scale, offset):
    other = generate_keypoints(seed, motion.mirror_points, scale, offset)
    np.testing.assert_allclose(
        compute_skeleton(other), compute_skeleton(generate_keypoints(seed)), atol=2e-3
    )


def test_missing_hand_is_interpolated_relative_to_wrist():
    complete, incomplete = generate_keypoints(0), generate_keypoints(0)
    incomplete[15:25, 112:] = 0
    expected, actual = compute_skeleton(complete), compute_skeleton(incomplete)
    np.testing.assert_allclose(actual[..., :2], expected[..., :2], atol=2e-3)
    assert actual[24, 32, 2] == 0.5 < expected[24, 32, 2]


@given(st.integers(0, 99), st.integers(1, 40), st.floats(0, 0.97))
def test_sparse_keypoints_give_finite_features(seed, frames, missing_fraction):
    keypoints = generate_keypoints(seed)[:frames]
    keypoints *= np.random.default_rng(seed).random((1, 133, 1)) > missing_fraction
    keypoints[0, 112] = (5, 5, 1)
    features = compute_features(compute_skeleton(keypoints).astype(np.float16))
    assert all(np.isfinite(x).all() for x in features)


@jax.jit
def compute_features(points):
    strength = load_config("skeleton", {"augment.mirror": 0.5, "augment.hide": 1}).augment
    gesture = sample_gesture(points, 16, strength, jax.random.key(0))
    return compute_handshape_features(gesture), compute_position_features(gesture)


def test_skeleton_predict_matches_evaluate_for_both_views(skeleton_run, manifest, full_store):
    evaluation = sldisent.evaluate(skeleton_run, full_store.path)
    assert evaluation.scores == sldisent.evaluate(skeleton_run).scores
    assert evaluation.scores["heads"]["gloss"]["top1"] == 1
    recognizer, clip = sldisent.load(skeleton_run), evaluation.clips[0]
    assert recognizer.classifier.temperatures.keys() == {"gloss", "movement"}
    heads = recognizer.predict(manifest.parent / clip.video, manifest.parent / clip.keypoints)
    for head, prediction in evaluation.predictions[0].items():
        np.testing.assert_allclose(heads[head].probabilities, prediction.probabilities, atol=1e-4)
    heads = recognizer.predict(np.zeros((3, 8, 8, 3), np.uint8), np.zeros((3, 133, 3)))
    assert sldisent.get_status(heads) == "no_sign"


def test_fused_runs_average_probabilities_and_pool_signers(run, store, manifest, tmp_path):
    seen = (store.split("train")[0].signer,)
    settings = SKELETON | {"model.heads": "gloss,location", "data.test_signers": seen}
    sldisent.train("skeleton", store.path, tmp_path, settings | {"train.steps": 1})
    assert list(sldisent.evaluate(tmp_path).scores["signers"]) == [*seen]
    fused = sldisent.evaluate(run, fuse=[tmp_path])
    assert fused.scores["protocol"] == "signer-dependent"

    files = manifest.parent / fused.clips[0].video, manifest.parent / fused.clips[0].keypoints
    individual = [
        sldisent.load(run_directory).predict(*files)["gloss"].probabilities
        for run_directory in (run, tmp_path)
    ]
    for heads in (fused.predictions[0], sldisent.load(run, fuse=[tmp_path]).predict(*files)):
        np.testing.assert_allclose(
            heads["gloss"].probabilities, np.mean(individual, axis=0), atol=1e-5
        )


def test_fusing_different_vocabularies_raises(run, skeleton_run):
    with pytest.raises(UserError, match="other heads or labels"):
        sldisent.load(run, fuse=[skeleton_run])


@pytest.mark.parametrize("temperature", [0.4, 3])
def test_fit_temperature_recovers_true_temperature(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    distorted = softmax(logits * temperature, axis=1)
    assert fit_temperature(distorted, labels) == pytest.approx(temperature, rel=0.08)
    calibrated = apply_temperature(distorted, temperature, multi_label=False)
    np.testing.assert_allclose(calibrated, softmax(logits, axis=1))
    correct = logits.argmax(axis=1) == labels
    assert (
        compute_calibration_error(calibrated.max(1), correct)
        < 0.03
        < compute_calibration_error(distorted.max(1), correct)
    )
    multi_labels = (rng.random(logits.shape) < expit(logits)).astype(int)
    assert fit_temperature(expit(logits * temperature), multi_labels) == pytest.approx(
        temperature, rel=0.08
    )


def test_fit_temperature_is_bounded_on_small_error_free_split():
    probabilities = np.tile([0.7, 0.3], (8, 1))
    temperature = fit_temperature(probabilities, np.zeros(8, int))
    assert apply_temperature(probabilities, temperature, False)[0, 0] == pytest.approx(
        0.95, abs=0.005
    )
