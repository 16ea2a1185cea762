"""Simulations of the confidence interval's coverage and of the p-value's false-positive rate."""

import itertools

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from sldisent.evaluation.comparison import ClipPoints, compare_rows
from sldisent.evaluation.uncertainty import (
    compare_scores,
    compute_interval_bounds,
    compute_score_interval,
)

SIMULATION_COUNT = 1000


def simulate_intervals(clip_counts, accuracy, correlation, rng):
    """Draw each signer's accuracy from a beta distribution whose mean is `accuracy`."""
    concentration = 1 / correlation - 1
    signer_accuracies = rng.beta(
        accuracy * concentration, (1 - accuracy) * concentration, clip_counts.shape
    )
    correct_counts = rng.binomial(clip_counts, signer_accuracies)
    lower, upper = compute_interval_bounds(correct_counts, clip_counts, clip_counts)
    return lower, upper, correct_counts.sum(axis=1) / clip_counts.sum(axis=1)


def make_points(is_correct):
    return np.stack([is_correct, np.ones_like(is_correct)], axis=-1).astype(float)


@pytest.mark.parametrize("signer_count", [2, 3, 5, 10, 40])
def test_interval_coverage_reaches_93_percent(signer_count):
    rng = np.random.default_rng(0)
    shape = (SIMULATION_COUNT, signer_count)
    designs = {
        "3 clips each": np.full(shape, 3),
        "300 clips each": np.full(shape, 300),
        "unbalanced": np.ceil(rng.lognormal(2.5, 1.5, shape)).astype(int),
    }
    for design, accuracy, correlation in itertools.product(
        designs, (0.01, 0.5, 0.8, 0.95), (0.002, 0.05, 0.3)
    ):
        lower, upper, _ = simulate_intervals(designs[design], accuracy, correlation, rng)
        coverage = np.mean((lower <= accuracy) & (accuracy <= upper))
        assert coverage >= 0.93, (design, accuracy, correlation)


def test_interval_width_is_near_sampling_range_with_many_signers():
    clip_counts = np.full((SIMULATION_COUNT, 40), 30)
    lower, upper, scores = simulate_intervals(clip_counts, 0.8, 0.05, np.random.default_rng(0))
    sampling_range = np.ptp(np.quantile(scores, (0.025, 0.975)))
    assert np.median(upper - lower) < 1.25 * sampling_range


@pytest.mark.parametrize("correct_count", [0, 140, 200])
def test_interval_matches_clopper_pearson_with_single_clip_per_unit(correct_count):
    expected = stats.binomtest(correct_count, 200).proportion_ci()
    actual = compute_score_interval(np.arange(200) < correct_count, np.arange(200).astype(str))
    assert actual == pytest.approx(list(expected), abs=0.001)


def test_interval_of_perfectly_correlated_clips_depends_on_signer_count():
    signers = np.repeat(np.arange(20), 100)
    expected = stats.binomtest(10, 20).proportion_ci()
    actual = compute_score_interval(signers < 10, signers.astype(str))
    assert actual == pytest.approx(list(expected), abs=0.03)


@pytest.mark.parametrize("signers", [["a", "a", "a"], ["a", "b", ""]])
def test_interval_is_none_without_two_known_units(signers):
    assert compute_score_interval(np.array([1, 0, 1]), signers) is None


@pytest.mark.parametrize(("signer_count", "seed_count"), [(2, 3), (3, 1), (4, 3), (10, 3)])
def test_false_positive_rate_is_nominal_under_signer_variant_interaction(signer_count, seed_count):
    rng = np.random.default_rng(0)
    signers = np.repeat(np.arange(signer_count), 60)
    p_values = []
    for _ in range(400):
        signer_effects = rng.normal(1, 0.7, signer_count)
        interactions = rng.normal(0, 0.5, (2, 1, signer_count))
        seed_effects = rng.normal(0, 0.1, (2, seed_count, 1))
        accuracies = expit(signer_effects + interactions + seed_effects)[..., signers]
        points = make_points(rng.random(accuracies.shape) < accuracies)
        p_values.append(compare_scores(*points, signers.astype(str))[1])
    assert np.mean(np.array(p_values) < 0.05) <= 0.07


def test_difference_of_single_seed_matches_paired_t_test_on_signers():
    rng = np.random.default_rng(1)
    gains = np.repeat(rng.normal(0.05, 0.2, 60), 20)
    accuracies = np.stack([0.5 + gains, np.full(1200, 0.5)])
    is_correct = rng.random((2, 1, 1200)) < accuracies[:, None]
    points = make_points(is_correct)
    signers = np.repeat(np.arange(60), 20).astype(str)

    expected = stats.ttest_rel(*is_correct.reshape(2, 60, 20).mean(axis=-1))

    actual, p_value = compare_scores(*points, signers)

    assert 0.01 < expected.pvalue < 0.9
    assert p_value == pytest.approx(expected.pvalue)
    assert (actual.low, actual.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert actual.mean == pytest.approx(is_correct[0].mean() - is_correct[1].mean())
    assert compare_scores(points[0], points[0], signers)[1] == 1


def test_p_value_of_gain_in_single_seed_matches_t_test_on_seeds():
    is_correct = np.zeros((2, 3, 500))
    is_correct[0, 0] = 1
    expected = stats.ttest_1samp([1, 0, 0], 0).pvalue
    _, actual = compare_scores(*make_points(is_correct), [""] * 500)
    assert actual == pytest.approx(expected, abs=0.001)


def test_seed_interval_matches_paired_t_test_on_seeds():
    is_correct = np.random.default_rng(0).random((2, 5, 100)) < 0.6
    expected = stats.ttest_rel(*is_correct.mean(axis=-1)).confidence_interval()
    actual, _ = compare_scores(*make_points(is_correct), [*"xy"] * 50)
    assert (actual.seed_low, actual.seed_high) == pytest.approx(tuple(expected))


def make_row_results(is_correct, signers, signs, **extra_scores):
    points = [
        ClipPoints(row, signer, 2 * int(correct), 2, ["a"], ["a" if correct else "b"])
        for row, (correct, signer) in enumerate(zip(is_correct, signers, strict=True))
    ]
    scores = {
        "heads": {"gloss": {"clips": len(points), "top1": np.mean(is_correct)}},
        "protocol": "signer-independent",
        "clips": len(points),
        "skipped": 0,
        **extra_scores,
    }
    results = {"scores": scores, "points": {"gloss": points}, "signs": list(enumerate(signs))}
    return [[{"probe": None, "test": results}]]


@pytest.mark.parametrize(
    ("signer_count", "extra_scores", "expected_note", "is_significant"),
    [
        (10, {}, "over signers.", True),
        (10, {"resampling_unit": "sign"}, "over signs.", False),
        (1, {}, "over clips, so it says nothing about other signers", True),
    ],
)
def test_compare_tests_and_names_resampling_unit(
    signer_count, extra_scores, expected_note, is_significant
):
    # The variant gains on every signer, but on only one of four signs.
    signers = (np.arange(200) % signer_count).astype(str)
    signs = (np.arange(200) // 50).astype(str)
    rows = {
        "baseline": make_row_results(np.zeros(200), signers, signs, **extra_scores),
        "variant": make_row_results(signs == "0", signers, signs, **extra_scores),
    }

    figures, footnotes = compare_rows(rows, ["test"], "first")

    (p_value,) = (figure.p for figure in figures if figure.p is not None)
    assert (p_value < 0.05) == is_significant
    assert expected_note in " ".join(footnotes)


@pytest.mark.parametrize(
    ("against", "expected"),
    [
        ("first", {"a": 0.1, "b:baseline": 0.4, "b": 0.6}),
        ("previous", {"a": 0.1, "b:baseline": 0.3, "b": 0.2}),
        ("baseline", {"a": 0.1, "b": 0.2}),
    ],
)
def test_gain_is_difference_from_selected_reference_row(against, expected):
    names = [*"xy"] * 5
    correct_counts = {"a:baseline": 1, "a": 2, "b:baseline": 5, "b": 7}
    rows = {
        row: make_row_results(np.arange(10) < count, names, names)
        for row, count in correct_counts.items()
    }

    figures, _ = compare_rows(rows, ["test"], against)

    actual = {figure.row: figure.gain.mean for figure in figures if figure.gain}
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("clip_count", "expected"), [(10, [[0.9]]), (9, [])])
def test_compare_excludes_signers_with_few_clips_from_worst_signer(clip_count, expected):
    signers = ["rare"] * 2 + ["frequent"] * clip_count
    results = make_row_results(np.arange(len(signers)) > 2, signers, signers)
    figures, _ = compare_rows({"baseline": results}, ["test"], "first")
    assert [figure.values for figure in figures if figure.score == "worst_signer"] == expected
