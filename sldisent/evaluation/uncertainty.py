"""Confidence intervals and p-values of scores whose clips are correlated within a signer or sign.

The sampling variance comes from a jackknife that omits one resampling unit at a time. A percentile
bootstrap is not used, because it understates the variance when there are few units.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int, Num

# The last axis holds a numerator and a denominator. The ratio of their sums is the score.
type Points = Float[np.ndarray, "seeds clips 2"]
type UnitTotals = Num[np.ndarray, "*batch units"]

_TAIL_PROBABILITY = 0.025
# The intra-unit correlation that is assumed where the observed units give no evidence about it.
_PRIOR_CORRELATION = 0.25


class Gain(NamedTuple):
    """A difference of scores, with 95% confidence intervals. Sweeps store the fields in this order.

    `low` and `high` are for new units and new seeds. `seed_low` and `seed_high` are for new seeds
    on the scored clips, and None for a single seed.
    """

    mean: float
    low: float
    high: float
    seed_low: float | None = None
    seed_high: float | None = None


def get_unit_indices(unit_names: Sequence[str]) -> Int[np.ndarray, " clips"] | None:
    """Return each clip's unit index, or None if a name is empty or there are under two units."""
    unique_names, unit_indices = np.unique(unit_names, return_inverse=True)
    return None if len(unique_names) < 2 or "" in unique_names else unit_indices


def compute_score_interval(
    numerators: Num[np.ndarray, " clips"],
    unit_names: Sequence[str],
    denominators: Num[np.ndarray, " clips"] | None = None,
) -> list[float] | None:
    """Return a 95% confidence interval of sum(`numerators`) / sum(`denominators`) on new units.

    The default `denominators` are 1. The result is None if `get_unit_indices` is.
    """
    unit_indices = get_unit_indices(unit_names)
    if unit_indices is None:
        return None
    bounds = compute_interval_bounds(
        np.bincount(unit_indices, numerators),
        np.bincount(unit_indices, denominators),
        np.bincount(unit_indices),
    )
    return [float(bound) for bound in bounds]


def compute_interval_bounds(
    numerators: UnitTotals, denominators: UnitTotals, clip_counts: UnitTotals
) -> tuple[Float[np.ndarray, "*batch"], Float[np.ndarray, "*batch"]]:
    """Return the bounds of `compute_score_interval` from the sums and `clip_counts` of each unit.

    They are Clopper-Pearson bounds at an effective number of clips.

    That number is score * (1 - score) / variance, as in the Korn-Graubard interval for survey data.
    The variance is the jackknife's, widened by Student's t, and at least that of independent clips.

    A few units can agree by chance, and a score near 1 can hide a rare unit that scores far lower.
    So a prior variance between units is added, which decays with the evidence: the effective
    number of units times 4 * score * (1 - score). Its constants were chosen by simulation.
    """
    score = numerators.sum(axis=-1) / denominators.sum(axis=-1)
    clip_variance = score * (1 - score)
    unit_count = _compute_effective_count(denominators)
    quantile = 1 - _TAIL_PROBABILITY
    t_quantile = scipy.special.stdtrit(np.maximum(unit_count - 1, 1), quantile)
    variance = _compute_jackknife_variance(_compute_jackknife_shifts(numerators, denominators))
    variance = variance * (t_quantile / scipy.special.ndtri(quantile)) ** 2

    # These three are variances divided by `clip_variance`.
    independent_term = 1 / clip_counts.sum(axis=-1)
    observed_term = variance / np.maximum(clip_variance, np.finfo(float).eps)
    prior_term = np.maximum(1 / unit_count - independent_term, 0) * (
        _PRIOR_CORRELATION / (1 + 4 * clip_variance * unit_count)
    )
    effective_clip_count = 1 / (np.maximum(observed_term, independent_term) + prior_term)

    successes = score * effective_clip_count
    failures = (1 - score) * effective_clip_count
    lower = scipy.special.betaincinv(successes, failures + 1, _TAIL_PROBABILITY)
    upper = scipy.special.betaincinv(successes + 1, failures, quantile)
    return np.where(score > 0, lower, 0), np.where(score < 1, upper, 1)


def compare_scores(
    points: Points, reference_points: Points, unit_names: Sequence[str]
) -> tuple[Gain, float]:
    """Return the gain of `points` over `reference_points`, and the two-sided p-value of no gain.

    This is a t-test. Its variance is the sum of the jackknife variance over units and the variance
    over seeds, both paired, with Welch-Satterthwaite degrees of freedom. If `unit_names` gives
    no units (see `get_unit_indices`), each clip is a unit.
    """
    both_points = np.stack([points, reference_points])
    _, seed_count, clip_count, _ = both_points.shape
    seed_scores = both_points[..., 0].sum(axis=-1) / both_points[..., 1].sum(axis=-1)
    difference = seed_scores[0].mean() - seed_scores[1].mean()
    if clip_count < 2:
        return Gain(float(difference), -1.0, 1.0), 1.0

    unit_variance, unit_count = _compute_difference_variance(both_points)
    unit_indices = get_unit_indices(unit_names)
    if unit_indices is not None:
        totals = np.zeros((2, seed_count, unit_indices.max() + 1, 2))
        np.add.at(totals, (slice(None), slice(None), unit_indices), both_points)
        jackknife_variance, unit_count = _compute_difference_variance(totals)
        # A few units can agree by chance, so the variance over clips is a lower bound.
        unit_variance = max(unit_variance, jackknife_variance)

    # A difference that is equal in all clips has no sample variance, so one clip is the resolution.
    variances = [max(unit_variance, 1 / clip_count**2)]
    degrees_of_freedom = [max(unit_count - 1, 1)]
    seed_bounds = []
    if seed_count > 1:
        # Runs with one seed share their initial weights and batches, so their scores correlate.
        variances.append(np.var(seed_scores[0] - seed_scores[1], ddof=1) / seed_count)
        degrees_of_freedom.append(seed_count - 1)
        seed_bounds = _compute_t_interval(difference, variances[-1], seed_count - 1)
    variance = sum(variances)
    pooled_degrees = variance**2 / np.sum(np.square(variances) / degrees_of_freedom)
    bounds = _compute_t_interval(difference, variance, pooled_degrees)
    p_value = 2 * scipy.special.stdtr(pooled_degrees, -abs(difference) / np.sqrt(variance))
    return Gain(float(difference), *bounds, *seed_bounds), float(p_value)


def _compute_t_interval(mean: float, variance: float, degrees_of_freedom: float) -> list[float]:
    """Return the 95% confidence interval of a difference of scores, within -1 and 1."""
    margin = -scipy.special.stdtrit(degrees_of_freedom, _TAIL_PROBABILITY) * np.sqrt(variance)
    return np.clip([mean - margin, mean + margin], -1, 1).tolist()


def _compute_difference_variance(
    totals: Float[np.ndarray, "2 seeds units 2"],
) -> tuple[float, float]:
    """Return the variance of the models' mean score difference, and the effective unit count."""
    numerators = totals[..., 0]
    denominators = totals[..., 1]
    shifts = _compute_jackknife_shifts(numerators, denominators).mean(axis=1)
    variance = _compute_jackknife_variance(shifts[0] - shifts[1])
    return float(variance), float(_compute_effective_count(denominators.sum(axis=(0, 1))))


def _compute_jackknife_shifts(numerators: UnitTotals, denominators: UnitTotals) -> UnitTotals:
    """Return the change in the score when each unit is omitted."""
    numerator_sum = numerators.sum(axis=-1, keepdims=True)
    denominator_sum = denominators.sum(axis=-1, keepdims=True)
    return (numerator_sum - numerators) / (
        denominator_sum - denominators
    ) - numerator_sum / denominator_sum


def _compute_jackknife_variance(shifts: UnitTotals) -> Float[np.ndarray, "*batch"]:
    return (shifts.shape[-1] - 1) * np.square(shifts).mean(axis=-1)


def _compute_effective_count(weights: UnitTotals) -> Float[np.ndarray, "*batch"]:
    """Return Kish's effective sample size: the number of equal units with the same variance."""
    return np.square(weights.sum(axis=-1)) / np.square(weights).sum(axis=-1)
