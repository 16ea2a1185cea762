"""Detection of labels that depend on the side of the body, which mirroring would merge."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.special import bdtrc

from sldisent.keypoints.body import Body
from sldisent.keypoints.files import Keypoints

type Side = Literal["left", "right"]

_MAX_CLIPS_PER_LABEL = 16
_MAX_CLIPS_PER_SIGNER = 12
_MAX_COUNTEREXAMPLES = 3
_MIN_AGREEMENT = 0.75
_CHANCE_PROBABILITY = 0.1  # That a clip is led by the signer's non-dominant hand.
_SIGNIFICANCE_LEVEL = 0.05
# A signer is evidence for a side unless it leads more than this fraction of the signer's other
# clips. The left limit is higher because half of the labels may be left-sided.
_MAX_USUAL_FRACTION: dict[Side, float] = {"left": 0.7, "right": 0.25}


def find_side_dependent_labels(
    labels: Sequence[Sequence[str]],
    signers: Sequence[str],
    get_side: Callable[[int], Side | None],
) -> list[str]:
    """Return the labels that signers lead with the hand that they do not otherwise lead with.

    A label that left-handed signers dominate does not qualify, since they lead their other labels
    with the left hand too. A bounded sample of each label's and each signer's clips is read.

    Args:
        labels: Each clip's labels for one head.
        signers: Each clip's signer.
        get_side: Returns `find_leading_side` for a clip index.
    """
    indices_by_label = defaultdict(list)
    indices_by_signer = defaultdict(list)
    for index in np.random.default_rng(0).permutation(len(labels)).tolist():
        indices_by_signer[signers[index]].append(index)
        for label in labels[index]:
            indices_by_label[label].append(index)

    @functools.cache
    def is_informative(signer: str, label: str, side: Side) -> bool:
        others = (index for index in indices_by_signer[signer] if label not in labels[index])
        sides = [*filter(None, map(get_side, itertools.islice(others, _MAX_CLIPS_PER_SIGNER)))]
        return bool(sides) and sides.count(side) <= _MAX_USUAL_FRACTION[side] * len(sides)

    def is_side_dependent(label: str, side: Side) -> bool:
        indices = (i for i in indices_by_label[label] if is_informative(signers[i], label, side))
        matches, clip_count = _sample_matches(indices, lambda index: get_side(index) == side)
        signer_count = len({signers[index] for index in matches})
        return bool(
            signer_count >= min(2, len(indices_by_signer))
            and len(matches) >= _MIN_AGREEMENT * clip_count
            # The binomial tail, with a Bonferroni correction for the number of labels.
            and bdtrc(len(matches) - 1, clip_count, _CHANCE_PROBABILITY) * len(indices_by_label)
            < _SIGNIFICANCE_LEVEL
        )

    return [
        label
        for label in sorted(indices_by_label)
        if any(is_side_dependent(label, side) for side in _MAX_USUAL_FRACTION)
    ]


def find_leading_side(keypoints: Keypoints) -> Side | None:
    """Return the side of the hand that clearly leads, or None for a symmetrical sign."""
    body = Body.from_keypoints(keypoints)
    if body.is_left_dominant():
        return "left"
    swapped = replace(body, hands=(body.hands[1], body.hands[0]))
    return "right" if swapped.is_left_dominant() else None


def _sample_matches(
    indices: Iterable[int], predicate: Callable[[int], bool]
) -> tuple[list[int], int]:
    """Return the first `indices` that satisfy `predicate`, and how many were tested."""
    matches = []
    tested_count = 0
    for index in itertools.islice(indices, _MAX_CLIPS_PER_LABEL):
        tested_count += 1
        if predicate(index):
            matches.append(index)
        elif tested_count - len(matches) > max(_MAX_COUNTEREXAMPLES - 1, len(matches)):
            break
    return matches, tested_count
