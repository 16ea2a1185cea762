"""Formatting of results for the terminal."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sldisent.io.urls import restore_urls

if TYPE_CHECKING:
    from sldisent.data.store import Store
    from sldisent.inference.prediction import Match, Prediction

_UNPRINTABLE_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_PROTOCOL_DESCRIPTIONS = {
    "signer-independent": "none of these signers was in training",
    "signer-dependent": "the model has seen some of these signers, so expect less on new ones",
    "signers-unknown": "the model may have seen these signers, as some clips or weights name none",
}


def escape_control_characters(text: object) -> str:
    """Return `text` with control characters and surrogates escaped, for output to a terminal."""
    return _UNPRINTABLE_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(text))


def describe_store(store: "Store") -> str:
    """Format the number of clips, signers and classes in each split of `store`."""
    heads = list(next(iter(store.entries.values()))[0].labels)
    rows: list[list[object]] = [["clips", "signers", *heads, "split"]]
    for split, entries in store.entries.items():
        class_counts = [
            len({label for entry in entries for label in entry.labels[head]}) for head in heads
        ]
        signer_count = len({entry.signer for entry in entries} - {""})
        rows.append([len(entries), signer_count, *class_counts, split])
    skipped = f"; {len(store.skipped)} unreadable clips left out" if store.skipped else ""
    title = restore_urls(
        f"{store.path}: the {store.view.name} view at {store.view.size} px{skipped}"
    )
    return f"{escape_control_characters(title)}\n{_format_table(rows)}"


def describe_scores(scores: dict[str, Any]) -> str:
    """Format the `scores` of an evaluation."""
    coverage = (
        f" ({scores['coverage']:.1%} of the split; {scores['skipped']} were unusable)"
        if scores["skipped"]
        else ""
    )
    lines = [
        f"{scores['split']}: {scores['clips']} clips{coverage} by {len(scores['signers'])} "
        f"signers, checkpoint of step {scores['step']}",
        f"{scores['protocol']}: {_PROTOCOL_DESCRIPTIONS[scores['protocol']]}",
    ]
    if set(scores["heads"]) - {"gloss"} and (seen_count := scores["clips_of_seen_signs"]):
        lines.append(
            f"{seen_count} of the clips show a sign that was in training, so expect less on new "
            "signs"
        )
    for head, head_scores in scores["heads"].items():
        lines += ["", f"{escape_control_characters(head)}: {head_scores['clips']} labelled clips"]
        if head_scores["clips"]:
            scores_by_signer = {
                signer: signer_scores["heads"][head]
                for signer, signer_scores in scores["signers"].items()
                if head in signer_scores["heads"]
            }
            resampling_unit = scores.get("resampling_unit", "signer")
            lines += _describe_head(head_scores, scores_by_signer, resampling_unit)
    for layer, probe in scores.get("probe", {}).items():
        result = (
            f"{probe['accuracy']:.1%} (chance {probe['chance']:.1%}, {probe['signers']} signers)"
            if probe
            else "needs two signers with four or more clips of several glosses"
        )
        lines.append(f"signer probe on {layer} embeddings: {result}")
    return "\n".join(lines)


def describe_prediction(video: object, heads: "dict[str, Prediction]", top_k: int) -> str:
    """Format the `top_k` most probable labels of each head for `video`, and its status."""
    lines = [str(video)]
    status = "accepted"
    for head, prediction in heads.items():
        labels = ", ".join(
            f"{label} {probability:.1%}" for label, probability in prediction.top(top_k)
        )
        if prediction.status != "accepted":
            status = f"{prediction.status} ({prediction.reason})"
            labels = f"no answer (rejected: {labels})"
        if prediction.status == "no_sign":
            continue
        lines.append(f"  {head}: {labels}")
        if matches := prediction.find_nearest(top_k):
            lines.append(f"  nearest references: {', '.join(map(_describe_match, matches))}")
    return "\n".join(map(escape_control_characters, [*lines, f"  status: {status}"]))


def describe_recording_scores(scores: dict[str, Any]) -> str:
    """Format the `scores` of `evaluate_recordings`."""
    protocols = {True: "signer-independent", False: "signer-dependent", None: "signers-unknown"}
    protocol = protocols[scores["signer_independent"]]
    titles = {
        "segment_precision": "segment precision",
        "segment_recall": "segment recall",
        "segment_f1": "segment F1 at IoU 0.5",
        "label_accuracy": "label accuracy",
        "gloss_error_rate": "gloss error rate",
    }
    rows = [
        [f"{scores[key]:.1%}", title] for key, title in titles.items() if scores[key] is not None
    ]
    return (
        f"{scores['recordings']} recordings: {scores['signs']} reference signs, "
        f"{scores['segments']} segments found\n"
        f"{protocol}: {_PROTOCOL_DESCRIPTIONS[protocol]}\n{_format_table(rows)}"
    )


def describe_settings(settings: dict[str, Any]) -> list[str]:
    """Format each of `settings` as the KEY=VALUE that follows `--config.`."""
    return [
        f"{key}={','.join(value) if isinstance(value, tuple) else value}"
        for key, value in settings.items()
    ]


def _describe_match(match: "Match") -> str:
    reference = match.reference
    position = "" if reference.start is None else f" at {reference.start:g} s"
    return f"{reference.video}{position} ({reference.gloss}, {match.similarity:.2f})"


def _describe_head(
    scores: dict[str, Any], scores_by_signer: dict[str, Any], resampling_unit: str
) -> list[str]:
    from sldisent.evaluation.metrics import MIN_SIGNER_CLIPS  # Keeps NumPy out of `--help`.

    is_softmax = "top1" in scores
    titles = {f"top{k}": f"top-{k}" for k in (1, 3, 5)} if is_softmax else {"micro_f1": "micro-F1"}
    main_key, main_title = next(iter(titles.items()))

    def format_percentages(values: dict[str, Any], suffix: str = "") -> list[str]:
        return [f"{values[key + suffix]:.1%}" for key in titles]

    if is_softmax:
        rows = [
            [*format_percentages(scores), "per clip (top-1 is also micro-F1)"],
            [*format_percentages(scores, "_per_class"), "per class"],
        ]
        lines = [_format_table([[*titles.values(), ""], *rows])]
    else:
        lines = [_format_precision_recall(scores, "micro")]
    lines.append(_format_precision_recall(scores, "macro"))
    if interval := scores[f"{main_key}_interval"]:
        lines.append(
            f"  95% interval of {main_title}, resampling {resampling_unit}s: "
            f"{interval[0]:.1%} to {interval[1]:.1%}"
        )
    else:
        lines.append(f"  no confidence interval: it needs two or more known {resampling_unit}s")
    if (baseline := scores["majority_micro_f1"]) is not None:
        lines.append(f"  always answering the most frequent training label: {baseline:.1%}")
    if unseen_count := scores["clips_of_unseen_classes"]:
        lines.append(
            f"  {unseen_count} clips have a label that the model has no class for, which counts "
            "as missed"
        )
    if worst := scores["worst_signer"]:
        lines.append(
            f"  worst signer: {escape_control_characters(worst['signer'])}, {worst[main_key]:.1%} "
            f"of {worst['clips']} clips (among signers with {MIN_SIGNER_CLIPS} clips or more)"
        )
    if scores_by_signer:
        rows = [
            [*format_percentages(signer_scores), signer_scores["clips"], signer]
            for signer, signer_scores in scores_by_signer.items()
        ]
        lines += ["", _format_table([[*titles.values(), "clips", "signer"], *rows])]
    return lines


def _format_precision_recall(scores: dict[str, Any], average: str) -> str:
    precision, recall, f1 = (scores[f"{average}_{name}"] for name in ("precision", "recall", "f1"))
    return f"  {average} precision {precision:.1%}, recall {recall:.1%}, F1 {f1:.1%}"


def _format_table(rows: Sequence[Sequence[object]]) -> str:
    """Right-align all columns but the last, whose display width depends on its script."""
    cells = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  " + "  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in cells
    )
