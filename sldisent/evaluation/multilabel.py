"""Scores of one multi-label head. A class outside the vocabulary is a false negative."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from sldisent.evaluation.metrics import compute_macro_scores, find_worst_signer
from sldisent.evaluation.uncertainty import compute_score_interval

THRESHOLD = 0.5


def score_multilabel_head(
    probabilities: Float[np.ndarray, "clips classes"],
    labels: Int[np.ndarray, "clips all_classes"],
    signers: Sequence[str],
    majority: int | None,
    *,
    resampling_units: Sequence[str] | None = None,
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the head's scores, and the scores of each signer.

    `labels` is multi-hot, and a clip with a negative row is excluded. The other arguments are those
    of `score_head`.
    """
    is_labelled = labels[:, 0] >= 0
    if not is_labelled.any():
        return {"clips": 0}, {}
    class_count = probabilities.shape[1]
    targets = labels[is_labelled] > 0
    clip_signers = np.asarray(signers)[is_labelled]
    clip_units = np.asarray(signers if resampling_units is None else resampling_units)[is_labelled]

    unseen_class_count = targets.shape[1] - class_count
    predicted = np.pad(probabilities[is_labelled] > THRESHOLD, ((0, 0), (0, unseen_class_count)))
    true_positives = targets & predicted
    scores_by_signer = {
        signer: {
            "clips": int(np.sum(clip_signers == signer)),
            "micro_f1": _compute_micro_f1(
                targets[clip_signers == signer], predicted[clip_signers == signer]
            ),
        }
        for signer in np.unique(clip_signers).tolist()
        if signer
    }
    majority_predicted = np.broadcast_to(np.arange(targets.shape[1]) == majority, targets.shape)
    scores = {
        "clips": len(targets),
        "micro_f1": _compute_micro_f1(targets, predicted),
        "micro_precision": float(true_positives.sum() / max(int(predicted.sum()), 1)),
        "micro_recall": float(true_positives.sum() / targets.sum()),
        **compute_macro_scores(
            true_positives.sum(axis=0), targets.sum(axis=0), predicted.sum(axis=0)
        ),
        "micro_f1_interval": compute_score_interval(
            2 * true_positives.sum(axis=1),
            clip_units.tolist(),
            targets.sum(axis=1) + predicted.sum(axis=1),
        ),
        "worst_signer": find_worst_signer(scores_by_signer, "micro_f1"),
        "majority_micro_f1": _compute_micro_f1(targets, majority_predicted),
        "clips_of_unseen_classes": int(targets[:, class_count:].any(axis=1).sum()),
    }
    return scores, scores_by_signer


def _compute_micro_f1(
    targets: Bool[np.ndarray, "clips classes"], predicted: Bool[np.ndarray, "clips classes"]
) -> float:
    return float(2 * np.sum(targets & predicted) / (targets.sum() + predicted.sum()))
