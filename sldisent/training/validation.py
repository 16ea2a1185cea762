"""Validation and calibration during training."""

import logging
from collections.abc import Mapping

import numpy as np

from sldisent.data.labels import is_known
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.evaluation.calibration import apply_temperature, fit_temperature
from sldisent.evaluation.rejection import fit_logit_threshold
from sldisent.inference.classifier import Classifier, Probabilities
from sldisent.inference.evaluate import encode_split_labels, open_evaluation_store, score_split
from sldisent.inference.recognizer import Recognizer
from sldisent.runs.metadata import ENROLLED_HEAD, Run
from sldisent.training.metrics_writer import MetricsWriter

logger = logging.getLogger(__name__)


def can_validate(run: Run, store: Store) -> bool:
    """Return whether the val split of `store` has a label for any head of `run`."""
    labels = encode_split_labels(run, store, "val") if "val" in store.entries else {}
    if any(is_known(indices).any() for indices in labels.values()):
        return True
    logger.info(
        "%s has no labelled val clips, so the last checkpoint counts as the best", store.path
    )
    return False


def fit_temperatures(
    run: Run, store: Store, probabilities: list[Probabilities]
) -> dict[str, float]:
    """Fit each head's temperature to the val `probabilities`, if `train.calibrate` is set."""
    if not run.config.train.calibrate:
        return {}
    return {
        head: fit_temperature(np.stack([clip[head] for clip in probabilities]), labels)
        for head, labels in encode_split_labels(run, store, "val").items()
    }


def fit_rejection_threshold(
    run: Run, store: Store, probabilities: list[Probabilities], temperatures: Mapping[str, float]
) -> float | None:
    """Fit the gloss head's threshold to the uncalibrated val `probabilities` of `store`.

    The result is None without a single-label gloss head, or with too few labelled clips.
    """
    labels = encode_split_labels(run, store, "val").get(ENROLLED_HEAD)
    if labels is None or ENROLLED_HEAD in run.config.model.multi_label:
        return None
    matrix = np.stack([clip[ENROLLED_HEAD] for clip in probabilities])
    temperature = temperatures.get(ENROLLED_HEAD, 1)
    return fit_logit_threshold(apply_temperature(matrix, temperature, multi_label=False), labels)


def resolve_rejection_threshold(recognizer: Recognizer) -> float | None:
    """Return the threshold of `recognizer`. If it has none, fit one on its run's val split."""
    run = recognizer.run
    if recognizer.rejection_threshold or run.references:
        return recognizer.rejection_threshold
    try:
        store = open_evaluation_store(run, None)
        store.split("val")
    except UserError:
        return None
    probabilities = Classifier(run).classify_split(recognizer.variables, store, "val")
    return fit_rejection_threshold(run, store, probabilities, recognizer.classifier.temperatures)


def record_validation(
    run: Run,
    store: Store,
    probabilities: list[Probabilities],
    step: int,
    metrics_writer: MetricsWriter,
) -> float:
    """Log the val scores, and return the checkpoint selection score: the heads' mean micro-F1.

    The micro-F1 of a softmax head equals its top-1 accuracy.
    """
    scores = score_split(run, store, "val", encode_split_labels(run, store, "val"), probabilities)
    heads = {name: head for name, head in scores["heads"].items() if head["clips"]}
    metrics = {
        f"{key}/{name}": head[key]
        for name, head in heads.items()
        for key in (("top1", "top5") if "top1" in head else ("micro_f1",))
    }
    metrics_writer.write(step, "val", metrics, protocol=scores["protocol"])
    summary = ", ".join(
        f"{name} {'top-1' if 'top1' in head else 'micro-F1'} {head['micro_f1']:.1%}"
        for name, head in heads.items()
    )
    logger.info("Step %d: validation %s (%s)", step, summary, scores["protocol"])
    return float(np.mean([head["micro_f1"] for head in heads.values()]))
