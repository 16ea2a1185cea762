"""Temperature scaling (Guo et al. 2017, arXiv:1706.04599), which preserves the predicted labels."""

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

_TEMPERATURE_BOUNDS = (0.01, 1000.0)
MIN_PROBABILITY = 1e-30  # Replaces a probability that underflowed to 0.
# Standard deviations of the normal prior on log(temperature), above and below 0. The prior on
# sharpening is weak, because label smoothing already limits it.
_SOFTENING_PRIOR_STD = 1.0
_SHARPENING_PRIOR_STD = 8.0
_BIN_COUNT = 10


def apply_temperature(
    probabilities: Float[np.ndarray, "*clips classes"], temperature: float, multi_label: bool
) -> Float[np.ndarray, "*clips classes"]:
    """Return `probabilities` with their logits divided by `temperature`."""
    if temperature == 1:
        return probabilities
    xp = probabilities.__array_namespace__()  # JAX in an exported program, otherwise NumPy.
    logits = _compute_logits(probabilities, multi_label) / temperature
    weights = xp.exp(logits - logits.max(axis=-1, keepdims=True))
    calibrated = weights / weights.sum(axis=-1, keepdims=True)
    return calibrated[..., 0] if multi_label else calibrated


def fit_temperature(
    probabilities: Float[np.ndarray, "clips classes"], labels: Int[np.ndarray, "clips ..."]
) -> float:
    """Return the temperature that minimises the regularised cross-entropy of `labels`.

    `labels` holds class indices, or multi-hot rows for a multi-label head. Clips without a label
    in the vocabulary are excluded, and the result is 1 if no clip remains.

    Two terms regularise a small validation set. Labels are smoothed by 1 / (clips + 2), as in
    Platt scaling, so a few correct clips do not imply certainty. A prior on log(temperature)
    keeps a few incorrect clips from making all probabilities uniform.
    """
    class_count = probabilities.shape[1]
    multi_label = labels.ndim == 2
    if multi_label:
        is_usable = labels[:, 0] >= 0
        targets = labels[:, :class_count]
    else:
        is_usable = (labels >= 0) & (labels < class_count)
        targets = labels[:, None] == np.arange(class_count)
    is_usable &= np.isfinite(probabilities).all(axis=1)
    if not is_usable.any():
        return 1.0
    smoothing = 1 / (is_usable.sum() + 2)
    targets = (1 - smoothing) * targets[is_usable] + smoothing / class_count
    if multi_label:
        targets = np.stack([targets, 1 - targets], axis=-1)
    logits = _compute_logits(probabilities[is_usable], multi_label)

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = scipy.special.log_softmax(logits / np.exp(log_temperature), axis=-1)
        prior_std = _SOFTENING_PRIOR_STD if log_temperature > 0 else _SHARPENING_PRIOR_STD
        return (log_temperature / prior_std) ** 2 / 2 - (targets * log_probabilities).sum()

    result = scipy.optimize.minimize_scalar(compute_loss, bounds=np.log(_TEMPERATURE_BOUNDS))
    # Further digits would depend on the batch size and the devices.
    return float(np.exp(round(result.x, 2)))


def compute_calibration_error(
    confidence: Float[np.ndarray, " clips"], correct: Bool[np.ndarray, " clips"]
) -> float:
    """Return the expected calibration error over ten equal-width bins of `confidence`."""
    confidence = np.nan_to_num(confidence)
    bin_indices = np.minimum((confidence * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    bin_errors = np.bincount(bin_indices, confidence - correct)
    # Further digits would depend on the batch size and the devices.
    return round(float(np.abs(bin_errors).sum() / len(confidence)), 4)


def _compute_logits(
    probabilities: Float[np.ndarray, "*clips classes"], multi_label: bool
) -> Float[np.ndarray, "..."]:
    """Return log-probabilities, with a last axis (present, absent) if `multi_label`."""
    xp = probabilities.__array_namespace__()
    # In float32, scaling would round close probabilities to a tie and so change the prediction.
    probabilities = probabilities.astype(float)
    if multi_label:
        probabilities = xp.stack([probabilities, 1 - probabilities], axis=-1)
    return xp.log(xp.maximum(probabilities, MIN_PROBABILITY))
