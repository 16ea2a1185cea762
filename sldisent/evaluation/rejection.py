"""Open-set rejection: a score for whether a clip's sign is in the vocabulary, and its threshold."""

import numpy as np
from jaxtyping import Float, Int

from sldisent.evaluation.calibration import MIN_PROBABILITY

MIN_CLIP_COUNT = 20
_REJECTED_FRACTION = 0.15  # Of the known signs.
# Of the median score. Without this limit, uniformly high scores would reject typical clips.
_MAX_THRESHOLD_FRACTION = 0.75


def compute_logit_score(
    probabilities: Float[np.ndarray, "*clips classes"],
) -> Float[np.ndarray, "*clips"]:
    """Return the maximum logit of the softmax `probabilities`, relative to the mean logit.

    Unlike the maximum probability, it stays high when two known signs are similar.
    """
    logits = np.log(np.maximum(probabilities, MIN_PROBABILITY))
    return np.asarray(logits.max(axis=-1) - logits.mean(axis=-1))


def compute_rejection_score(
    probabilities: Float[np.ndarray, " classes"],
    similarities: Float[np.ndarray, " references"] | None,
) -> float:
    """Return the highest of an enrolled head's `similarities`, or else the logit score."""
    if similarities is not None and len(similarities):
        return float(similarities.max())
    return float(compute_logit_score(probabilities))


def fit_threshold(scores: Float[np.ndarray, " clips"]) -> float | None:
    """Return a threshold that at least 85% of known signs reach, from a sample of their `scores`.

    The result is None for fewer than `MIN_CLIP_COUNT` scores, or if they are not positive.
    """
    if len(scores) < MIN_CLIP_COUNT:
        return None
    # The order statistic of conformal prediction, which errs towards acceptance for few clips.
    quantile = np.sort(scores)[int(_REJECTED_FRACTION * (len(scores) + 1)) - 1]
    threshold = min(quantile, _MAX_THRESHOLD_FRACTION * np.median(scores))
    # Further digits would depend on the batch size and the devices.
    return round(float(threshold), 2) if threshold > 0 else None


def fit_logit_threshold(
    probabilities: Float[np.ndarray, "clips classes"], labels: Int[np.ndarray, " clips"]
) -> float | None:
    """Return `fit_threshold` of the logit scores of the clips whose `labels` are classes."""
    is_known = (labels >= 0) & (labels < probabilities.shape[1])
    return fit_threshold(compute_logit_score(probabilities[is_known]))
