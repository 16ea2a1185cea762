"""The calibration of an enrolled head, from trial enrolments on its parent's val split."""

import logging
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Float, Int

from sldisent.data.entries import Entry
from sldisent.errors import UserError
from sldisent.evaluation.rejection import fit_threshold
from sldisent.inference.evaluate import open_evaluation_store
from sldisent.inference.recognizer import Recognizer
from sldisent.inference.sources import infer_entries
from sldisent.models.matching import compute_class_logits
from sldisent.runs.metadata import ENROLLED_HEAD

logger = logging.getLogger(__name__)

_MIN_GLOSS_COUNT = 10
_MAX_GLOSS_COUNT = 100
_TRIAL_COUNT = 3  # Also the largest number of clips of one gloss.
_TEMPERATURE_BOUNDS = (0.01, 3.0)
_MAX_THRESHOLD_REFERENCES = 8
# The trials use signs from training, whose clips are more alike than those of new signs.
_NEW_SIGN_SIMILARITY_RATIO = 0.85


class MatchingCalibration(NamedTuple):
    """The values for 100 signs with one reference each. One that cannot be fitted is None."""

    temperature: float | None
    threshold: float | None


def fit_matching_calibration(recognizer: Recognizer) -> MatchingCalibration:
    """Return the calibration of runs that are enrolled from `recognizer`.

    Unless its run records it, it is fitted on that run's val split. In each trial, one clip of
    each gloss is its reference, and other signers' clips are the queries.
    """
    run = recognizer.run
    stored = MatchingCalibration(run.matching_temperature, run.matching_threshold)
    if stored.temperature:
        return stored
    try:
        store = open_evaluation_store(run, None)
        groups = _group_by_gloss(store.split("val"))
    except UserError:
        return stored
    if len(groups) < _MIN_GLOSS_COUNT:
        return stored
    logger.info("Calibrating the probabilities on the val clips of %s", store.path)
    entries = [entry for group in groups for entry in group]
    features = [outputs.temporal for _, outputs in infer_entries(recognizer, store, entries)]
    embeddings = recognizer.normalise_embeddings(np.stack(features))
    class_indices = np.arange(len(groups))
    sizes = np.array([len(group) for group in groups])
    labels = np.repeat(class_indices, sizes)
    similarities = []
    query_labels = []
    for trial in range(_TRIAL_COUNT):
        references = np.cumsum(sizes) - sizes + trial % sizes
        similarities.append(np.delete(embeddings, references, axis=0) @ embeddings[references].T)
        query_labels.append(np.delete(labels, references))
    matrix = np.concatenate(similarities)
    logits = compute_class_logits(matrix, class_indices, len(groups))
    scale = _NEW_SIGN_SIMILARITY_RATIO / compute_threshold_scale(len(groups), 1)
    return MatchingCalibration(
        fit_confidence_temperature(np.asarray(logits), np.concatenate(query_labels)),
        fit_threshold(scale * matrix.max(axis=1)),
    )


def compute_threshold_scale(sign_count: int, references_per_sign: float) -> float:
    """Return the ratio of an enrolled run's threshold to `MatchingCalibration.threshold`.

    A clip's highest similarity rises with `references_per_sign`, and with `sign_count` if those
    are few. The exponents were fitted on WLASL100's validation signers.
    """
    reference_count = min(references_per_sign, _MAX_THRESHOLD_REFERENCES)
    vocabulary_fraction = min(1, sign_count / _MAX_GLOSS_COUNT)
    return float(reference_count**0.2 * vocabulary_fraction ** (0.25 / reference_count))


def fit_confidence_temperature(
    logits: Float[np.ndarray, "clips classes"], labels: Int[np.ndarray, " clips"]
) -> float:
    """Return the temperature at which the mean confidence of `logits` is the accuracy on `labels`.

    Cross-entropy would be dominated by queries that show another variant than their reference, and
    would make all other predictions underconfident.
    """
    accuracy = ((logits.argmax(axis=1) == labels).sum() + 1) / (len(labels) + 2)

    def compute_error(log_temperature: float) -> float:
        probabilities = scipy.special.softmax(logits / np.exp(log_temperature), axis=1)
        return float(abs(probabilities.max(axis=1).mean() - accuracy))

    result = scipy.optimize.minimize_scalar(compute_error, bounds=np.log(_TEMPERATURE_BOUNDS))
    # Further digits would depend on the batch size and the devices.
    return float(np.exp(round(result.x, 2)))


def _group_by_gloss(entries: list[Entry]) -> list[list[Entry]]:
    """Return clips by distinct signers, for each gloss in `entries` that has at least two."""
    entries_by_gloss: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        for gloss in entry.labels.get(ENROLLED_HEAD, [])[:1]:
            entries_by_gloss[gloss].setdefault(entry.signer, entry)
    groups = [list(group.values())[:_TRIAL_COUNT] for group in entries_by_gloss.values()]
    return [group for group in groups if len(group) > 1][:_MAX_GLOSS_COUNT]
