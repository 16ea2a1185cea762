import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics

from sldisent.cli.text import describe_scores
from sldisent.evaluation.calibration import (
    apply_temperature,
    compute_calibration_error,
    fit_temperature,
)
from sldisent.evaluation.metrics import score_head
from sldisent.evaluation.multilabel import score_multilabel_head


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(seed=st.integers(0, 10**6), clip_count=st.integers(1, 60), class_count=st.integers(6, 12))
def test_scores_match_scikit_learn(seed, clip_count, class_count):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(class_count), clip_count)
    labels = rng.integers(class_count, size=clip_count)
    signers = rng.choice(["a", "b", "c"], clip_count)

    scores, scores_by_signer = score_head(probabilities, labels, signers, majority=0)

    predicted = probabilities.argmax(axis=1)
    for k in (1, 3, 5):
        for key, weights in (
            (f"top{k}", None),
            (f"top{k}_per_class", 1 / np.bincount(labels)[labels]),
        ):
            expected = metrics.top_k_accuracy_score(
                labels, probabilities, k=k, labels=range(class_count), sample_weight=weights
            )
            assert scores[key] == pytest.approx(expected)
    expected = metrics.precision_recall_fscore_support(
        labels, predicted, average="macro", zero_division=0
    )
    actual = [scores[f"macro_{name}"] for name in ("precision", "recall", "f1")]
    assert actual == pytest.approx(expected[:3])
    expected = {
        signer: metrics.accuracy_score(labels[signers == signer], predicted[signers == signer])
        for signer in set(signers)
    }
    actual = {signer: values["top1"] for signer, values in scores_by_signer.items()}
    assert actual == pytest.approx(expected)
    assert scores["majority_top1"] == np.mean(labels == 0)


def test_unknown_labels_are_masked_and_unseen_labels_are_incorrect():
    scores, _ = score_head(np.tile([0.1, 0.9], (4, 1)), np.array([1, -1, 2, 0]), list("aabb"), 0)
    assert (scores["clips"], scores["clips_of_unseen_classes"]) == (3, 1)
    assert (scores["top1"], scores["top5"]) == (1 / 3, 2 / 3)


@pytest.mark.parametrize(("probability", "expected_top1"), [(0.1, 0.1), (np.nan, 0)])
def test_constant_probabilities_do_not_exceed_chance(probability, expected_top1):
    scores, _ = score_head(np.full((10, 10), probability), np.arange(10), [""] * 10, 0)
    assert (scores["top1"], scores["top5"]) == pytest.approx((expected_top1, 5 * expected_top1))
    assert scores["worst_signer"] is scores["top1_interval"] is None


@given(seed=st.integers(0, 10**6), clip_count=st.integers(1, 40), unseen_count=st.integers(0, 2))
def test_multi_label_scores_match_scikit_learn(seed, clip_count, unseen_count):
    rng = np.random.default_rng(seed)
    class_count = 4 + unseen_count
    probabilities = rng.random((clip_count, 4))
    targets = rng.random((clip_count, class_count)) < 0.3
    targets[np.arange(clip_count), rng.integers(class_count, size=clip_count)] = True
    unlabelled_row = np.full((1, class_count), -1)

    scores, _ = score_multilabel_head(
        np.vstack([probabilities, np.ones(4)]),
        np.vstack([targets, unlabelled_row]),
        ["a"] * (clip_count + 1),
        majority=1,
    )

    predicted = np.hstack([probabilities > 0.5, np.zeros((clip_count, unseen_count), bool)])
    present_classes = np.flatnonzero((targets | predicted).any(axis=0))
    for average in ("micro", "macro"):
        expected = metrics.precision_recall_fscore_support(
            targets, predicted, labels=present_classes, average=average, zero_division=0
        )
        actual = [scores[f"{average}_{name}"] for name in ("precision", "recall", "f1")]
        assert actual == pytest.approx(expected[:3])
    majority = np.tile(np.arange(class_count) == 1, (clip_count, 1))
    assert scores["majority_micro_f1"] == pytest.approx(
        metrics.f1_score(targets, majority, average="micro")
    )
    assert scores["clips"] == clip_count


def score_outcomes(is_correct, signers, multi_label, **options):
    """Score a two-class head that always predicts class 1."""
    probabilities = np.tile([0.1, 0.9], (len(signers), 1))
    labels = np.asarray(is_correct, int)
    if multi_label:
        return score_multilabel_head(probabilities, np.eye(2)[labels], signers, 0, **options)
    return score_head(probabilities, labels, signers, 0, **options)


@pytest.mark.parametrize("multi_label", [False, True])
def test_worst_signer_needs_ten_clips(multi_label):
    signers = np.array(["rare"] * 2 + ["low"] * 10 + ["high"] * 12)
    is_correct = np.arange(24) >= 5

    scores, _ = score_outcomes(is_correct, signers, multi_label)
    small_scores, _ = score_outcomes(is_correct[:11], signers[:11], multi_label)

    assert (scores["worst_signer"]["signer"], scores["worst_signer"]["clips"]) == ("low", 10)
    assert small_scores["worst_signer"] is None


@pytest.mark.parametrize(("multi_label", "key"), [(False, "top1"), (True, "micro_f1")])
def test_interval_uses_resampling_units(multi_label, key):
    signs = (np.arange(40) // 4).astype(str)
    is_correct = np.arange(40) < 28

    expected, _ = score_outcomes(is_correct, signs, multi_label)
    actual, _ = score_outcomes(is_correct, ["a"] * 40, multi_label, resampling_units=signs)

    assert actual[f"{key}_interval"] == expected[f"{key}_interval"]
    assert actual[f"{key}_interval"][0] < 0.7 < actual[f"{key}_interval"][1]


@pytest.mark.parametrize(
    ("extra_scores", "expected"),
    [({}, "resampling signers:"), ({"resampling_unit": "sign"}, "resampling signs:")],
)
def test_describe_scores_names_resampling_unit_and_lists_all_signers(extra_scores, expected):
    head_scores, scores_by_signer = score_outcomes([0, 1, 1], ["P1", "P2", "P2"], False)
    scores = {
        "split": "test",
        "protocol": "signer-independent",
        "step": 1,
        "clips": 3,
        "skipped": 0,
        "heads": {"gloss": head_scores},
        "signers": {
            name: {"heads": {"gloss": values}} for name, values in scores_by_signer.items()
        },
    }
    text = describe_scores(scores | extra_scores)
    assert expected in text
    assert "P1" in text
    assert "worst signer" not in text


@pytest.mark.parametrize("scale", [0.03, 15])
def test_fit_temperature_recovers_extreme_scale(scale):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, (3000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    probabilities = softmax(logits * scale, axis=1).astype(np.float32)
    assert fit_temperature(probabilities, labels) == pytest.approx(scale, rel=0.1)


def test_fit_temperature_calibrates_underflowed_probabilities():
    probabilities = np.tile(np.array([1, 0, 0], np.float32), (300, 1))
    labels = np.repeat([0, 1, 2], [180, 60, 60])
    calibrated = apply_temperature(probabilities, fit_temperature(probabilities, labels), False)
    assert compute_calibration_error(calibrated.max(axis=1), labels == 0) < 0.05


def test_fit_temperature_stays_moderate_on_single_incorrect_clip():
    assert 1 < fit_temperature(np.array([[0.9, 0.1]]), np.array([1])) < 3


@pytest.mark.parametrize(
    ("probabilities", "labels"),
    [([[0.5, 0.5]], [0]), ([[1.0]], [0]), ([[0.9, 0.1]] * 2, [-1, 2]), ([[np.nan] * 2], [0])],
    ids=["uniform", "one class", "no known label", "not finite"],
)
def test_fit_temperature_is_identity_without_evidence(probabilities, labels):
    assert fit_temperature(np.array(probabilities), np.array(labels)) == 1


@given(seed=st.integers(0, 10**6), temperature=st.sampled_from([0.01, 0.3, 7, 1000]))
def test_temperature_preserves_predicted_labels(seed, temperature):
    logits = np.random.default_rng(seed).normal(size=(4, 6)) * [[1e-6], [1e-3], [1], [100]]
    single = softmax(logits, axis=1).astype(np.float32)
    multiple = expit(logits).astype(np.float32)
    np.testing.assert_array_equal(
        apply_temperature(single, temperature, False).argmax(1), single.argmax(1)
    )
    np.testing.assert_array_equal(
        apply_temperature(multiple, temperature, True) > 0.5, multiple > 0.5
    )
