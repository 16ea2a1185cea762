"""Aggregation of a sweep's runs into each row's scores and gains."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sldisent.evaluation.metrics import MIN_SIGNER_CLIPS, compute_macro_scores, find_worst_signer
from sldisent.evaluation.uncertainty import Gain, compare_scores, get_unit_indices

type SeedResults = Sequence[Mapping[str, Any]]  # One run for each fold and each part of a row.
type RowResults = Sequence[SeedResults]

_CLIP_MEAN_SCORES = ("top1", "top3", "top5", "majority_micro_f1")
_ALL_SCORES = (
    *_CLIP_MEAN_SCORES,
    *("top1_per_class", "top3_per_class", "top5_per_class", "calibration_error"),
    *("micro_f1", "macro_precision", "macro_recall", "macro_f1"),
)
_TESTED_SCORES = ("top1", "micro_f1")
_TEST_SCOPES = {
    "signer": "signers",
    "sign": "signs",
    "clip": "clips, so it says nothing about other signers or signs",
}


class ClipPoints(NamedTuple):
    """One clip's contribution to micro-F1, which is sum(`numerator`) / sum(`denominator`).

    Sweeps store the fields in this order.
    """

    row: int
    signer: str
    numerator: int
    denominator: int
    true_labels: list[str]
    predicted_labels: list[str]


class ScoreSummary(NamedTuple):
    """One score of one row, as a fraction for each seed. A probe has no split and no head.

    `p` and `gain` compare it with the reference row.
    """

    row: str
    split: str
    head: str
    score: str
    values: list[float]
    p: float | None = None
    gain: Gain | None = None


def compare_rows(
    rows: Mapping[str, RowResults], splits: Sequence[str], against: str
) -> tuple[list[ScoreSummary], list[str]]:
    """Return the figures of `rows`, and the footnotes.

    `against` selects each row's reference: "first", "previous", or "baseline" for the nearest
    preceding row with that word in its name, or else the first.
    """
    figures = []
    row_results = list(rows.values())
    heads_by_unit: dict[str, dict[str, None]] = defaultdict(dict)
    reference = row_results[0]
    for row_name, results in rows.items():
        seed_values = defaultdict(list)
        for runs in results:
            for key, value in _pool_scores(runs, splits):
                seed_values[key].append(value)
        if against == "baseline" and "baseline" in row_name:
            reference = results
        for (split, head, score), values in seed_values.items():
            figure = ScoreSummary(row_name, split, head, score, values)
            if reference is not results and score in _TESTED_SCORES:
                unit, unit_names = _select_resampling_unit(results[0], split, head)
                if comparison := _compare_row(results, reference, split, head, unit_names):
                    gain, p_value = comparison
                    figure = figure._replace(p=p_value, gain=gain)
                    heads_by_unit[unit][f"{split} {head}"] = None
            figures.append(figure)
        if against == "previous":
            reference = results

    seed_count = len(row_results[0])
    footnotes = [
        f"Per cent: mean ± standard deviation of {seed_count} seeds."
        if seed_count > 1
        else "Per cent, of one seed, so the spread over seeds is unknown."
    ]
    reference_name = "preceding baseline" if against == "baseline" else against
    for unit, heads in heads_by_unit.items():
        subject = f"p ({', '.join(heads)})" if len(heads_by_unit) > 1 else "p"
        sources = f"seeds and {_TEST_SCOPES[unit]}" if seed_count > 1 else _TEST_SCOPES[unit]
        footnotes.append(
            f"{subject}: two-sided paired t-test against the {reference_name} row, not corrected "
            f"for the number of rows, from the variation over {sources}. A gain is the difference "
            "from that row, with the same test's 95% interval."
        )
    footnotes.append(f"The worst signer is among those with {MIN_SIGNER_CLIPS} clips or more.")
    return figures, [*footnotes, *_describe_splits(row_results, splits)]


def _describe_splits(row_results: Sequence[RowResults], splits: Sequence[str]) -> Iterator[str]:
    """Yield a note with the protocol and the coverage of each scored split."""
    for split in splits:
        run_scores = [run[split]["scores"] for row in row_results for run in row[0] if run[split]]
        if run_scores:
            protocols = " and ".join(sorted({scores["protocol"] for scores in run_scores}))
            clip_count = sum(scores["clips"] for scores in run_scores)
            skipped_count = sum(scores["skipped"] for scores in run_scores)
            coverage = clip_count / (clip_count + skipped_count)
            yield f"{split}: {protocols}, coverage {coverage:.1%}."


def _pool_scores(
    runs: SeedResults, splits: Sequence[str]
) -> Iterator[tuple[tuple[str, str, str], float]]:
    """Yield ((split, head, score name), value) over the clips of all folds."""
    for split in splits:
        folds_by_head = defaultdict(list)
        for run in runs:
            for head, scores in run[split]["scores"]["heads"].items() if run[split] else ():
                if scores["clips"]:
                    folds_by_head[head].append(scores)
        for head, folds in folds_by_head.items():
            clips = _get_clip_points(runs, split, head)
            clip_counts = [fold["clips"] for fold in folds]
            pooled_scores = {
                score: float(np.average([fold[score] for fold in folds], weights=clip_counts))
                for score in (_ALL_SCORES if len(folds) == 1 else _CLIP_MEAN_SCORES)
                if folds[0].get(score) is not None
            }
            if len(folds) > 1:
                pooled_scores |= _compute_class_scores(clips)
            if worst_signer := find_worst_signer(_score_signers(clips), "micro_f1"):
                pooled_scores["worst_signer"] = worst_signer["micro_f1"]
            yield from (((split, head, score), value) for score, value in pooled_scores.items())
    for layer in ("spatial", "temporal"):
        if probes := [run["probe"][layer] for run in runs if run["probe"] and run["probe"][layer]]:
            accuracy = np.mean([probe["accuracy"] for probe in probes])
            yield ("", "", f"probe_{layer}"), float(accuracy)
            if layer == "temporal":
                chance = np.mean([probe["chance"] for probe in probes])
                yield ("", "", "probe_chance"), float(chance)


def _compute_class_scores(clips: Sequence[ClipPoints]) -> dict[str, float]:
    """Return the macro scores and micro-F1, which are not means of the folds' scores."""
    true_counts = Counter(label for clip in clips for label in clip.true_labels)
    predicted_counts = Counter(label for clip in clips for label in clip.predicted_labels)
    true_positive_counts = Counter(
        label for clip in clips for label in set(clip.true_labels) & set(clip.predicted_labels)
    )
    class_counts = (
        np.array([counts[label] for label in true_counts | predicted_counts])
        for counts in (true_positive_counts, true_counts, predicted_counts)
    )
    micro_f1 = 2 * true_positive_counts.total() / (true_counts.total() + predicted_counts.total())
    return compute_macro_scores(*class_counts) | {"micro_f1": micro_f1}


def _get_clip_points(runs: SeedResults, split: str, head: str) -> list[ClipPoints]:
    return [
        ClipPoints(*clip)
        for run in runs
        if run[split]
        for clip in run[split]["points"].get(head, [])
    ]


def _score_signers(clips: Sequence[ClipPoints]) -> dict[str, dict[str, float]]:
    """Return the clip count and micro-F1 of each named signer."""
    points_by_signer = defaultdict(list)
    for clip in clips:
        if clip.signer:
            points_by_signer[clip.signer].append((clip.numerator, clip.denominator))
    scores_by_signer = {}
    for signer, points in points_by_signer.items():
        numerator, denominator = np.sum(points, axis=0)
        scores_by_signer[signer] = {
            "clips": len(points),
            "micro_f1": float(numerator / denominator),
        }
    return scores_by_signer


def _select_resampling_unit(runs: SeedResults, split: str, head: str) -> tuple[str, list[str]]:
    """Return the kind of unit ("signer", "sign" or "clip"), and each clip's signer or sign."""
    results = [run[split] for run in runs if run[split]]
    # Sweeps of version 0.3 have neither `resampling_unit` nor `signs`.
    unit = results[0]["scores"].get("resampling_unit", "signer")
    sign_by_row = dict(pair for result in results for pair in result.get("signs", []))
    unit_names = [
        sign_by_row.get(clip.row, "") if unit == "sign" else clip.signer
        for clip in _get_clip_points(runs, split, head)
    ]
    return ("clip" if get_unit_indices(unit_names) is None else unit), unit_names


def _compare_row(
    results: RowResults, reference: RowResults, split: str, head: str, unit_names: Sequence[str]
) -> tuple[Gain, float] | None:
    """Return `compare_scores`, or None unless all seeds of both rows scored the same clips."""
    seed_clips = [_get_clip_points(runs, split, head) for runs in (*results, *reference)]
    if len({tuple(clip.row for clip in clips) for clips in seed_clips}) > 1:
        return None
    points = np.array(
        [[(clip.numerator, clip.denominator) for clip in clips] for clips in seed_clips]
    )
    return compare_scores(points[: len(results)], points[len(results) :], unit_names)
