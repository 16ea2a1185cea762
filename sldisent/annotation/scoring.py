"""`evaluate_recordings`: scores of `annotate` against reference annotations."""

from collections import Counter
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from sldisent.annotation.annotate import Annotator
from sldisent.annotation.labelling import AnnotatedSegment
from sldisent.corpus.file_checks import group_by_recording
from sldisent.corpus.layouts import read_corpus
from sldisent.corpus.manifest import parse_entries
from sldisent.corpus.options import CorpusOptions
from sldisent.data.entries import Entry, compute_sign_key, compute_signer_key
from sldisent.errors import UserError
from sldisent.evaluation.segmentation import compute_edit_distance, match_segments
from sldisent.inference.recognizer import Recognizer, load
from sldisent.io.files import resolve_cell_path
from sldisent.keypoints.lookup import create_keypoint_finder


def evaluate_recordings(
    run: str | PathLike | Recognizer, reference: str | PathLike, **options: Any
) -> dict[str, Any]:
    """Annotate the recordings of `reference` with `run`, and return the scores.

    Args:
        run: A run with a gloss head, or the result of `load`.
        reference: ELAN files, or a manifest with times, in which every sign is annotated.
        options: The options of `prepare` for reading `reference`, such as `tiers` or `keypoints`.
    """
    options["signer_dependent"] = True
    settings = CorpusOptions(**options)
    _, source, rows = read_corpus(Path(reference), settings)
    for row in rows:
        if row.error_message:
            raise UserError(f"{source}, row {row.line}: {row.error_message}")
    entries = parse_entries(rows, source, settings.labels)
    for entry in entries:
        if entry.end is None:
            raise UserError(f"{source}, row {entry.row}: a reference sign needs a start and an end")
    recognizer = run if isinstance(run, Recognizer) else load(run)
    if "gloss" not in recognizer.run.vocabularies:
        raise UserError(f"{recognizer.run.path}: has no gloss head, which the scores need")

    annotator = Annotator(recognizer, settings.fps)
    groups = group_by_recording(entries)
    paths = [resolve_cell_path(source, group[0].source_file) for group in groups]
    counts: Counter[str] = Counter()
    finder = create_keypoint_finder(Path(settings.keypoints), paths) if settings.keypoints else None
    for path, group in zip(paths, groups, strict=True):
        cells = {entry.keypoints for entry in group}
        keypoints = finder(path) if finder and group[0].video else None
        if len(cells) == 1 and group[0].keypoints:  # Several files hold one clip each.
            keypoints = resolve_cell_path(source, group[0].keypoints)
        counts.update(count_errors(group, annotator.annotate_recording(path, keypoints)))

    seen_names = recognizer.run.get_seen_signers()
    seen_keys = {
        compute_signer_key(name) for split in ("train", "val") for name in seen_names.get(split, ())
    }
    signers = {entry.signer for entry in entries}
    seen = {name for name in signers - {""} if compute_signer_key(name) in seen_keys}
    return {
        "recordings": len(groups),
        **summarise_counts(counts),
        "signers": {"seen": sorted(seen), "unseen": sorted(signers - seen - {""})},
        # None if a recording names no signer, and no other signer was seen.
        "signer_independent": False if seen else (None if "" in signers else True),
    }


def count_errors(reference: Sequence[Entry], segments: Iterable[AnnotatedSegment]) -> Counter[str]:
    """Return the counts that `summarise_counts` needs, for one recording's `reference` signs."""
    reference = sorted(reference, key=lambda entry: entry.start or 0)
    glosses = [set(map(compute_sign_key, entry.labels.get("gloss", ()))) for entry in reference]
    intervals = []
    top_labels = []
    for segment in segments:
        if segment.status != "no_sign":
            intervals.append((segment.start, segment.end))
            label = compute_sign_key(segment.heads["gloss"].top(1)[0][0])
            top_labels.append(label if segment.status == "accepted" else None)
    matches = match_segments(
        np.array([(entry.start or 0, entry.end) for entry in reference]),
        np.array(intervals).reshape(-1, 2),
    ).tolist()
    pairs = [(gloss, index) for gloss, index in zip(glosses, matches, strict=True) if index >= 0]
    # A reference sign without a gloss has no right answer, so its match is left out too.
    ignored = {index for gloss, index in pairs if not gloss}
    predicted = [label for index, label in enumerate(top_labels) if label and index not in ignored]
    expected = ["|".join(sorted(gloss)) for gloss in glosses if gloss]
    return Counter(
        signs=len(reference),
        segments=len(intervals),
        matches=len(pairs),
        glosses=len(expected),
        correct=sum(top_labels[index] in gloss for gloss, index in pairs),
        edits=compute_edit_distance(expected, predicted),
    )


def summarise_counts(counts: Counter[str]) -> dict[str, float | None]:
    """Return the scores for `counts`, a sum of `count_errors`. An undefined score is None."""

    def divide_counts(numerator: str, denominator: str) -> float | None:
        return counts[numerator] / counts[denominator] if counts[denominator] else None

    return {
        "signs": counts["signs"],
        "segments": counts["segments"],
        "segment_precision": divide_counts("matches", "segments"),
        "segment_recall": divide_counts("matches", "signs"),
        "segment_f1": 2 * counts["matches"] / (counts["signs"] + counts["segments"]),
        "label_accuracy": divide_counts("correct", "glosses"),
        "gloss_error_rate": divide_counts("edits", "glosses"),
    }
