"""Deletion and insertion scores of an importance map (Petsiuk et al. 2018, arXiv:1806.07421)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

# Returns the probability of the explained label under each mask. A mask is 1 where it occludes.
type MaskedPredictor = Callable[[Float[np.ndarray, "masks ..."]], Float[np.ndarray, " masks"]]

_FRACTIONS = np.linspace(0, 1, 16)  # Of the elements, deleted or inserted in order of importance.


class Scores(NamedTuple):
    """The label's mean probability as the most important elements are deleted or inserted first.

    A faithful map has a lower `deletion` and a higher `insertion` than a random map.
    """

    deletion: float
    insertion: float


def compute_scores(predict: MaskedPredictor, maps: Sequence[Float[np.ndarray, "..."]]) -> Scores:
    """Return the mean scores of the importance `maps`, each shaped like a mask of `predict`."""
    deletion = []
    insertion = []
    for importance in maps:
        order = np.argsort(-importance, axis=None, kind="stable")
        ranks = np.argsort(order).reshape(importance.shape)
        is_selected = np.greater.outer(_FRACTIONS * ranks.size, ranks)
        deletion.append(predict(is_selected.astype(np.float32)))
        insertion.append(predict((~is_selected).astype(np.float32)))
    return Scores(float(np.mean(deletion)), float(np.mean(insertion)))
