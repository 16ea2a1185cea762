"""Scores by label, confusions, accuracy against coverage, and the detection of wrong labels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support
from sklearn.preprocessing import MultiLabelBinarizer

from sldisent.evaluation import label_errors
from sldisent.evaluation.error_analysis import (
    Outcome,
    compute_confidence,
    compute_coverage_curve,
    group_confusions,
    score_labels,
)
from sldisent.evaluation.label_errors import assign_signer_groups, build_features, find_label_errors

LABEL_SETS = st.sets(st.sampled_from("abc")).map(sorted).map(tuple)
CONFIDENCES = st.sampled_from([0.2, 0.5, 0.9, 1.0])
OUTCOMES = st.lists(
    st.builds(Outcome, st.just(0), LABEL_SETS.filter(bool), LABEL_SETS, CONFIDENCES), min_size=1
)


@given(OUTCOMES)
def test_score_labels_matches_scikit_learn(outcomes):
    binarizer = MultiLabelBinarizer().fit(["abc"])
    precisions, recalls, _, supports = precision_recall_fscore_support(
        binarizer.transform([outcome.true for outcome in outcomes]),
        binarizer.transform([outcome.predicted for outcome in outcomes]),
        average=None,
        zero_division=np.nan,
    )
    expected = np.stack([precisions, recalls, supports], axis=1)

    scores = score_labels(outcomes)

    for label, expected_row in zip("abc", expected, strict=True):
        actual = [None, None, 0]
        if label in scores:
            actual = [scores[label].precision, scores[label].recall, scores[label].true_count]
        np.testing.assert_allclose(np.array(actual, float), expected_row)


def test_score_labels_counts_only_false_labels_as_substitutes():
    scores = score_labels([Outcome(0, ("a", "b"), ("b", "c"), 1), Outcome(1, ("a",), (), 1)])
    assert scores["a"].substitutes == {"c": 1}
    assert not scores["b"].substitutes


def test_group_confusions_orders_by_count_then_confidence():
    rows = [("a", "b", 0.5), ("b", "a", 0.3), ("a", "a", 1), ("b", "a", 0.4), ("a", "c", 0.9)]
    outcomes = [
        Outcome(index, (true,), (predicted,), confidence)
        for index, (true, predicted, confidence) in enumerate(rows)
    ]
    actual = [[outcome.clip_index for outcome in group] for group in group_confusions(outcomes)]
    assert actual == [[3, 1], [4], [0]]


@given(OUTCOMES, st.sampled_from([0.25, 0.5, 1]))
def test_coverage_curve_matches_exhaustive_threshold_search(outcomes, min_coverage):
    for expected_threshold in (1.0, 0.9, 0.5, 0.2):
        accepted = [outcome for outcome in outcomes if outcome.confidence >= expected_threshold]
        if len(accepted) >= min_coverage * len(outcomes):
            break
    expected_accuracy = np.mean([outcome.true == outcome.predicted for outcome in accepted])

    actual = compute_coverage_curve(outcomes).find_operating_point(min_coverage)

    assert actual == pytest.approx((expected_threshold, expected_accuracy))


@pytest.mark.parametrize("multi_label", [False, True])
def test_confidence_is_max_probability_or_min_decision_probability(multi_label):
    probabilities = [0.95, 0.3, 0.01] if multi_label else [0.1, 0.7, 0.2]
    assert compute_confidence(np.array(probabilities), multi_label) == pytest.approx(0.7)


@given(st.integers(0, 1000), st.integers(1, 30))
def test_find_label_errors_matches_naive_implementation(seed, clip_count):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(clip_count, 3))
    classes = rng.choice([-1, 0, 2, 3, 7], clip_count)
    groups = rng.integers(3, size=clip_count)
    expected = {}
    for index in range(clip_count):
        similarities = {}
        for class_id in set(classes[groups != groups[index]]) - {-1}:
            neighbours = features[(classes == class_id) & (groups != groups[index])]
            similarities[class_id] = np.mean(sorted(neighbours @ features[index])[-2:])
        if classes[index] in similarities:
            best_class = max(similarities, key=similarities.get)
            margin = similarities[best_class] - similarities[classes[index]]
            if margin > label_errors.MIN_MARGIN:
                expected[index, best_class] = margin

    errors = find_label_errors(features, classes, groups)

    assert {error[:2]: error.margin for error in errors} == pytest.approx(expected)
    assert [error.margin for error in errors] == pytest.approx(sorted(expected.values())[::-1])


@pytest.mark.parametrize("max_reference_count", [10_000, 100])
def test_find_label_errors_detects_repeated_wrong_label_of_one_signer(
    max_reference_count, monkeypatch
):
    monkeypatch.setattr(label_errors, "_MAX_REFERENCE_COUNT", max_reference_count)
    rng = np.random.default_rng(0)
    classes, signers, _ = np.indices((10, 12, 3)).reshape(3, -1)  # Three takes of each sign.
    embeddings = 5 + rng.normal(size=(10, 64))[classes] + 0.3 * rng.normal(size=(360, 64))
    embeddings += 0.5 * rng.normal(size=(12, 64))[signers]
    expected_indices = np.flatnonzero((classes == 9) & (signers == 4))
    classes[expected_indices] = 2

    errors = find_label_errors(build_features([embeddings]), classes, signers)

    assert sorted(error[:2] for error in errors) == [(index, 9) for index in expected_indices]


@pytest.mark.parametrize(
    ("signers", "expected_group_count"),
    [(["a", "a", "b"], 2), (["a", "a", "a"], 3), (["", "", ""], 3), (["a", "a", "", ""], 3)],
)
def test_assign_signer_groups_separates_clips_of_unknown_signers(signers, expected_group_count):
    assert len(set(assign_signer_groups(signers))) == expected_group_count
