"""The metrics that a run recorded during training, and whether they show that it learned."""

import json
import logging
import math
import statistics
from pathlib import Path
from typing import Any

from sldisent.errors import format_truncated_list
from sldisent.runs.metadata import Run

logger = logging.getLogger(__name__)

METRICS_FILENAME = "metrics.jsonl"
_FINAL_CLIP_COUNT = 512
_MIN_ERROR_REDUCTION = 0.1  # Of the errors of always answering the most frequent label.


def read_history(path: Path) -> list[dict[str, Any]]:
    """Return the `step`, `split` and numeric metrics of each valid line of a metrics.jsonl."""
    rows = []
    invalid_line_numbers = []
    for line_number, line in enumerate(_read_lines(path), 1):
        if row := _parse_row(line):
            rows.append(row)
        else:
            invalid_line_numbers.append(line_number)
    if invalid_line_numbers:
        logger.warning(
            "%s: the learning curves omit these lines, which are not JSON objects with `step` and "
            "`split`: %s",
            path,
            format_truncated_list(invalid_line_numbers),
        )
    return rows


def find_stalled_heads(run: Run) -> dict[str, float]:
    """Return the final training accuracy of each single-label head of `run` that is near chance.

    It is the mean over the last batches, which are augmented. The result is empty unless the run
    has finished.
    """
    step_count = math.ceil(min(_FINAL_CLIP_COUNT / run.config.train.batch_size, run.steps / 4))
    # A step has a line for training, and at most one for validation.
    lines = _read_lines(run.path / METRICS_FILENAME)[-2 * step_count :]
    rows = [row for row in map(_parse_row, lines) if row and row["split"] == "train"][-step_count:]
    if not rows or rows[-1]["step"] != run.steps:
        return {}
    stalled_heads = {}
    for head, labels in run.vocabularies.items():
        # A batch without a label for this head has a loss of 0.
        accuracies = [
            row.get(f"accuracy/head/{head}", 1) for row in rows if row.get(f"loss/head/{head}")
        ]
        if accuracies and head not in run.config.model.multi_label:
            chance = run.majority_rates.get(head, 1 / len(labels))
            accuracy = statistics.fmean(accuracies)
            if accuracy < chance + _MIN_ERROR_REDUCTION * (1 - chance):
                stalled_heads[head] = accuracy
    return stalled_heads


def warn_about_stalled_heads(run: Run) -> dict[str, float]:
    """Return `find_stalled_heads` of `run`, and log a warning for each."""
    stalled_heads = find_stalled_heads(run)
    for head, accuracy in stalled_heads.items():
        logger.warning(
            "%s: the head %r ended near chance on its own training clips (%.1f%%), so its scores "
            "say little about the method. Train for more steps, or with a lower "
            "optimizer.learning_rate, in a new directory",
            run.path,
            head,
            100 * accuracy,
        )
    return stalled_heads


def _read_lines(path: Path) -> list[bytes]:
    # The text after the last newline is empty, or a line that training is still writing.
    return path.read_bytes().split(b"\n")[:-1] if path.is_file() else []


def _parse_row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    match row:
        case {"step": int(), "split": str(split)}:
            return {key: row[key] for key in row if isinstance(row[key], int | float)} | {
                "split": split
            }
    return None
