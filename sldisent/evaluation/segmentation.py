"""Scores of predicted segments and label sequences against reference annotations."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching

MIN_IOU = 0.5
_IOU_TOLERANCE = 1e-9


def match_segments(
    reference: Float[np.ndarray, "references 2"], predicted: Float[np.ndarray, "predictions 2"]
) -> Int[np.ndarray, " references"]:
    """Return the index in `predicted` that matches each (start, end) in `reference`, or -1.

    The matching is a largest one-to-one matching of pairs whose IoU is at least `MIN_IOU`.
    """
    is_match = sparse.lil_array((len(reference), len(predicted)), dtype=bool)
    for index, (start, end) in enumerate(reference):
        intersections = np.minimum(end, predicted[:, 1]) - np.maximum(start, predicted[:, 0])
        unions = np.maximum(end, predicted[:, 1]) - np.minimum(start, predicted[:, 0])
        for other in np.flatnonzero(intersections >= (MIN_IOU - _IOU_TOLERANCE) * unions):
            is_match[index, other] = True
    return maximum_bipartite_matching(is_match.tocsr(), perm_type="column")


def compute_edit_distance(reference: Sequence[str], predicted: Sequence[str]) -> int:
    """Return the fewest substitutions, deletions and insertions from `reference` to `predicted`."""
    labels = np.array(predicted, str)
    offsets = np.arange(len(predicted) + 1)
    distances = offsets
    for label in reference:
        row = distances + 1
        row[1:] = np.minimum(row[1:], distances[:-1] + (labels != label))
        distances = np.minimum.accumulate(row - offsets) + offsets  # Applies the insertions.
    return int(distances[-1])
