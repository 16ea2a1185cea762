"""Scores of one single-label head. A label index outside the vocabulary is never predicted."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from sldisent.evaluation.calibration import compute_calibration_error
from sldisent.evaluation.uncertainty import compute_score_interval

TOP_K = (1, 3, 5)
MIN_SIGNER_CLIPS = 10  # With fewer clips, the lowest score is mostly sampling noise.


def compute_macro_scores(
    true_positive_counts: Int[np.ndarray, " classes"],
    true_counts: Int[np.ndarray, " classes"],
    predicted_counts: Int[np.ndarray, " classes"],
) -> dict[str, float]:
    """Average over the classes that are true or predicted, with 0 / 0 = 0 as in scikit-learn."""
    is_present = true_counts + predicted_counts > 0
    fractions = {
        "macro_precision": (true_positive_counts, predicted_counts),
        "macro_recall": (true_positive_counts, true_counts),
        "macro_f1": (2 * true_positive_counts, true_counts + predicted_counts),
    }
    return {
        name: float((numerator / np.maximum(denominator, 1))[is_present].mean())
        for name, (numerator, denominator) in fractions.items()
    }


def find_worst_signer(
    scores_by_signer: Mapping[str, Mapping[str, Any]], score_key: str
) -> dict[str, Any] | None:
    """Return the lowest `score_key` among the signers with at least `MIN_SIGNER_CLIPS` clips.

    The result has the signer's name and scores, and is None if no signer has that many clips.
    A tie goes to the signer with more clips.
    """
    candidates = [
        {"signer": signer, **scores}
        for signer, scores in scores_by_signer.items()
        if scores["clips"] >= MIN_SIGNER_CLIPS
    ]
    return min(candidates, key=lambda scores: (scores[score_key], -scores["clips"]), default=None)


def score_head(
    probabilities: Float[np.ndarray, "clips classes"],
    labels: Int[np.ndarray, " clips"],
    signers: Sequence[str],
    majority: int | None,
    *,
    resampling_units: Sequence[str] | None = None,
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the head's scores, and the scores of each signer.

    Args:
        probabilities: The model's output.
        labels: Class indices. A clip with a negative index is excluded.
        signers: Each clip's signer, or "" if unknown.
        majority: The index of the most frequent training label.
        resampling_units: Each clip's unit for the confidence interval; by default `signers`.
    """
    is_labelled = labels >= 0
    if not is_labelled.any():
        return {"clips": 0}, {}
    probabilities = probabilities[is_labelled]
    labels = labels[is_labelled]
    clip_signers = np.asarray(signers)[is_labelled]
    clip_units = np.asarray(signers if resampling_units is None else resampling_units)[is_labelled]

    ranks = _compute_label_ranks(probabilities, labels)
    is_correct = ranks < 1
    class_scores = [_compute_top_k(ranks[labels == label]) for label in np.unique(labels)]
    scores_by_signer = {
        signer: {
            "clips": int(np.sum(clip_signers == signer)),
            **_compute_top_k(ranks[clip_signers == signer]),
        }
        for signer in np.unique(clip_signers).tolist()
        if signer
    }
    predicted = probabilities.argmax(axis=1)
    class_count = max(probabilities.shape[1], labels.max() + 1)
    class_counts = (
        np.bincount(indices, minlength=class_count)
        for indices in (labels[predicted == labels], labels, predicted)
    )
    majority_accuracy = None if majority is None else float(np.mean(labels == majority))
    scores = {
        "clips": len(labels),
        **_compute_top_k(ranks),
        **{
            f"top{k}_per_class": float(np.mean([top_k[f"top{k}"] for top_k in class_scores]))
            for k in TOP_K
        },
        **compute_macro_scores(*class_counts),
        # Each error is one false positive and one false negative, so micro-F1 equals top-1.
        "micro_f1": float(np.mean(is_correct)),
        "calibration_error": compute_calibration_error(probabilities.max(axis=1), is_correct),
        "top1_interval": compute_score_interval(is_correct, clip_units.tolist()),
        "worst_signer": find_worst_signer(scores_by_signer, "top1"),
        "majority_top1": majority_accuracy,
        "majority_micro_f1": majority_accuracy,
        "clips_of_unseen_classes": int(np.sum(labels >= probabilities.shape[1])),
    }
    return scores, scores_by_signer


def _compute_label_ranks(
    probabilities: Float[np.ndarray, "clips classes"], labels: Int[np.ndarray, " clips"]
) -> Float[np.ndarray, " clips"]:
    """Return the zero-based rank of each label. A tie goes to the lower index, as in `argmax`."""
    class_count = probabilities.shape[1]
    label_indices = labels.clip(0, class_count - 1)[:, None]
    label_probabilities = np.take_along_axis(probabilities, label_indices, axis=1)
    ranks_higher = (probabilities > label_probabilities) | (
        (probabilities == label_probabilities) & (np.arange(class_count) < labels[:, None])
    )
    is_valid = (labels < class_count) & np.isfinite(label_probabilities[:, 0])
    return np.where(is_valid, ranks_higher.sum(axis=1), np.inf)


def _compute_top_k(ranks: Float[np.ndarray, " clips"]) -> dict[str, float]:
    return {f"top{k}": float(np.mean(ranks < k)) for k in TOP_K}
