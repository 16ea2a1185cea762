"""Scores by label, confusions, and accuracy against coverage, for one head."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

type LabelSet = tuple[str, ...]  # Sorted. It has at most one label unless the head is multi-label.


class Outcome(NamedTuple):
    """The `true` and `predicted` labels of clip `clip_index`, with the model's `confidence`."""

    clip_index: int
    true: LabelSet
    predicted: LabelSet
    confidence: float


class LabelScores(NamedTuple):
    """`substitutes` counts the false labels that were predicted where this label was missed."""

    true_count: int
    predicted_count: int
    correct_count: int
    substitutes: Counter[str]

    @property
    def recall(self) -> float | None:
        """The fraction of the label's clips that received it, or None if it has no clips."""
        return self.correct_count / self.true_count if self.true_count else None

    @property
    def precision(self) -> float | None:
        """The fraction of the label's predictions that are correct, or None if there are none."""
        return self.correct_count / self.predicted_count if self.predicted_count else None


class CoverageCurve(NamedTuple):
    """A fraction `coverages[i]` of the clips has a confidence of at least `thresholds[i]`.

    `accuracies[i]` is the accuracy on those clips. The thresholds are in descending order.
    """

    thresholds: Float[np.ndarray, " points"]
    coverages: Float[np.ndarray, " points"]
    accuracies: Float[np.ndarray, " points"]

    def find_operating_point(self, min_coverage: float) -> tuple[float, float]:
        """Return the highest threshold that reaches `min_coverage`, and its accuracy."""
        index = np.searchsorted(self.coverages, min_coverage)
        return float(self.thresholds[index]), float(self.accuracies[index])


def compute_confidence(probabilities: Float[np.ndarray, " classes"], multi_label: bool) -> float:
    """Return the top of `probabilities`, or that of the least certain `multi_label` decision."""
    if multi_label:
        return float(np.maximum(probabilities, 1 - probabilities).min())
    return float(probabilities.max())


def score_labels(outcomes: Sequence[Outcome]) -> dict[str, LabelScores]:
    """Return the scores of each label that is true or predicted in `outcomes`."""
    true_counts = Counter(label for outcome in outcomes for label in outcome.true)
    predicted_counts = Counter(label for outcome in outcomes for label in outcome.predicted)
    correct_counts: Counter[str] = Counter()
    substitutes: dict[str, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        false_labels = [label for label in outcome.predicted if label not in outcome.true]
        for label in outcome.true:
            if label in outcome.predicted:
                correct_counts[label] += 1
            else:
                substitutes[label].update(false_labels)
    return {
        label: LabelScores(
            true_counts[label], predicted_counts[label], correct_counts[label], substitutes[label]
        )
        for label in true_counts | predicted_counts
    }


def group_confusions(outcomes: Sequence[Outcome]) -> list[list[Outcome]]:
    """Group the wrong `outcomes` by their true and predicted labels, with the largest group first.

    Ties between groups, and the outcomes within a group, are in descending order of confidence.
    """
    groups = defaultdict(list)
    for outcome in sorted(outcomes, key=lambda outcome: -outcome.confidence):
        if outcome.true != outcome.predicted:
            groups[outcome.true, outcome.predicted].append(outcome)
    return sorted(groups.values(), key=len, reverse=True)


def compute_coverage_curve(outcomes: Sequence[Outcome]) -> CoverageCurve:
    """Return a point for each distinct confidence in `outcomes`. All labels must be correct."""
    negated_thresholds, point_indices, clip_counts = np.unique(
        [-outcome.confidence for outcome in outcomes], return_inverse=True, return_counts=True
    )
    is_correct = [outcome.true == outcome.predicted for outcome in outcomes]
    correct_counts = np.bincount(point_indices, weights=is_correct).cumsum()
    accepted_counts = clip_counts.cumsum()
    return CoverageCurve(
        -negated_thresholds, accepted_counts / len(outcomes), correct_counts / accepted_counts
    )
