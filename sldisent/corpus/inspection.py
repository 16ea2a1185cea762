"""`survey`: validation and summary of a corpus before its clips are decoded."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from sldisent.corpus.file_checks import inspect_recordings, link_reencoded_videos, merge_inspections
from sldisent.corpus.layouts import read_corpus
from sldisent.corpus.lexicon import join_labels
from sldisent.corpus.manifest import parse_entries, parse_request
from sldisent.corpus.options import CorpusOptions
from sldisent.data.entries import SPLITS, Entry, compute_signer_key
from sldisent.data.shared_videos import find_shared_videos
from sldisent.data.splits import (
    assign_splits,
    describe_shared_signers,
    find_cross_split_copies,
    hold_out_signers,
    link_overlapping_entries,
)
from sldisent.data.views import DEFAULT_SIZES, View
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.tables import normalise_column_name, read_table

logger = logging.getLogger(__name__)

_JPEG_BYTES_PER_PIXEL = 0.18
_KEYPOINT_BYTES_PER_FRAME = 700


@dataclass(frozen=True)
class Survey:
    """A corpus with its splits. Paths are relative to `source`; `faults` has errors by row."""

    layout: str
    source: Path
    view: View
    entries: list[Entry]
    faults: dict[int, str]
    splits_given: bool
    frames: float
    keypoint_only_frames: float = 0.0

    @property
    def estimated_bytes(self) -> int:
        """The estimated size of the store."""
        jpeg_bytes = self.frames * _JPEG_BYTES_PER_PIXEL * self.view.size**2
        frame_count = self.frames + self.keypoint_only_frames
        return round(jpeg_bytes + frame_count * _KEYPOINT_BYTES_PER_FRAME)

    def summary(self) -> list[str]:
        """Return the clip, signer and class counts of each split, as lines of text."""
        lines = [f"{self.source}: {len(self.entries)} clips in the {self.layout} layout"]
        for split in SPLITS:
            if clips := [entry for entry in self.entries if entry.split == split]:
                signers = sorted({entry.signer for entry in clips} - {""})
                counts = [
                    f"{len(clips)} clips",
                    f"{len(signers)} signers ({format_truncated_list(signers, 3)})",
                    *(
                        f"{len(_collect_classes(clips, head))} {head} classes"
                        for head in clips[0].labels
                    ),
                ]
                invalid_count = sum(entry.row in self.faults for entry in clips)
                lines.append(
                    f"  {split}: {', '.join(counts)}"
                    + (f"; {invalid_count} unusable" if invalid_count else "")
                )
        if self.faults:
            lines.append(f"  {len(self.faults)} clips are missing, unreadable or in two splits")
        usable = [entry for entry in self.entries if entry.row not in self.faults]
        if pending_extractors := [
            entry.extractor for entry in usable if entry.extractor and not entry.keypoints
        ]:
            lines.append(
                f"  {pending_extractors[0]} will extract the keypoints of "
                f"{len(pending_extractors)} clips"
            )
        size = f"about {self.estimated_bytes / 1e6:,.1f} MB"
        if keypoint_only_count := sum(not entry.video for entry in usable):
            lines.append(
                f"  {keypoint_only_count} clips have no video, and need the skeleton backbone"
            )
        if keypoint_only_count and not self.frames:
            return [*lines, f"  the keypoints will take {size}"]
        return [*lines, f"  the {self.view.name} view at {self.view.size} px will take {size}"]


def survey(source: str | PathLike, **options: Any) -> Survey:
    """Read the corpus `source`, check its files and assign splits. See `CorpusOptions`."""
    settings = CorpusOptions(**options)
    layout, path, entries, row_errors = read_entries(Path(source), settings)
    invalid_entries = [entry for entry in entries if entry.row in row_errors]
    entries = [entry for entry in entries if entry.row not in row_errors]
    if layout != "manifest" and not settings.signer_dependent and describe_shared_signers(entries):
        logger.info(
            "The splits of %s share signers, so new ones are drawn; --signer-dependent keeps them",
            path,
        )
        entries = [replace(entry, split="") for entry in entries]
    has_keypoints = settings.keypoints or settings.extractor or any(e.keypoints for e in entries)
    name = settings.view or ("cues" if has_keypoints else "full")
    view = View(name, DEFAULT_SIZES.get(name, 0) if settings.size is None else settings.size)
    # The participants of an ELAN file were recorded together, even if they take no turns.
    shared_videos = (
        {} if view.needs_keypoints else find_shared_videos(entries, require_turns=layout != "elan")
    )
    if settings.test_signers or settings.val_signers:
        entries = hold_out_signers(
            entries, path, settings.test_signers, settings.val_signers, settings.seed, shared_videos
        )
    splits_given = bool(entries[0].split)

    extractor = settings.extractor or ("mediapipe" if view.needs_keypoints else "")
    inspections = inspect_recordings(entries, path, settings, extractor)
    exact_digests = {e.row: e.source_digests for item in inspections for e in item.entries}
    link_reencoded_videos(inspections, settings.signer_dependent and not splits_given)
    entries, errors = merge_inspections(inspections)
    entries = assign_splits(
        entries,
        path,
        signer_dependent=settings.signer_dependent,
        seed=settings.seed,
        unusable=errors,
        shared_videos=shared_videos,
    )
    errors |= _find_copies([e for e in entries if e.row not in errors], exact_digests, path)
    errors |= row_errors
    entries = _merge_invalid_entries(entries, invalid_entries, splits_given)
    return Survey(
        layout,
        path,
        view,
        entries,
        dict(sorted(errors.items())),
        splits_given,
        frames=sum(item.frame_count for item in inspections if item.entries[0].video),
        keypoint_only_frames=sum(
            item.frame_count for item in inspections if not item.entries[0].video
        ),
    )


def _find_copies(
    entries: list[Entry], exact_digests: dict[int, list[str]], source: Path
) -> dict[int, str]:
    """Return an error message by row for `entries` that are copies of a clip in another split.

    If every held-out clip is a re-encoded copy, omitting the copies would leave nothing to score.
    They are then kept, and their `source_digests` make the protocol signer-dependent.
    `exact_digests` has the `source_digests` of each row without the links between re-encodes.
    """
    errors = find_cross_split_copies(link_overlapping_entries(entries))
    if not errors or any(e.split != "train" and e.row not in errors for e in entries):
        return errors
    unlinked_entries = [replace(e, source_digests=exact_digests[e.row]) for e in entries]
    if find_cross_split_copies(link_overlapping_entries(unlinked_entries)):
        return errors
    logger.warning(
        "%s: every held-out clip is a re-encoded copy of a clip in another split, so scores will "
        "be signer-dependent. For example, %s",
        source,
        next(iter(errors.values())),
    )
    return {}


def find_untrained_classes(entries: list[Entry]) -> dict[str, list[str]]:
    """Return, by head, the classes of `entries` that occur only outside the train split."""
    training = [entry for entry in entries if entry.split == "train"]
    absent = {
        head: _collect_classes(entries, head) - _collect_classes(training, head)
        for head in entries[0].labels
    }
    return {head: sorted(names) for head, names in absent.items() if names}


def _collect_classes(entries: list[Entry], head: str) -> set[str]:
    return {label for entry in entries for label in entry.labels[head]}


def _merge_invalid_entries(
    entries: list[Entry], invalid_entries: list[Entry], splits_given: bool
) -> list[Entry]:
    """Add `invalid_entries` in row order, each in its signer's split or else in its given one.

    An entry with neither gets the split "", which counts in the coverage of every split.
    """
    splits_by_signer = defaultdict(set)
    for entry in entries:
        if entry.signer:
            splits_by_signer[compute_signer_key(entry.signer)].add(entry.split)
    merged = list(entries)
    for entry in invalid_entries:
        splits = splits_by_signer[compute_signer_key(entry.signer)]
        manifest_split = entry.split if splits_given else ""
        merged.append(replace(entry, split=min(splits) if len(splits) == 1 else manifest_split))
    return sorted(merged, key=lambda entry: entry.row)


def read_entries(
    source: Path, options: CorpusOptions, *, require_labels: bool = True
) -> tuple[str, Path, list[Entry], dict[int, str]]:
    """Return the layout of `source`, the base for relative paths, its entries and errors by row."""
    layout, path, rows = read_corpus(source, options)
    heads = [request.rpartition("=")[0] for request in options.tiers]
    entries = parse_entries(
        rows, path, [*options.labels, *filter(None, heads)], require_labels=require_labels
    )
    columns = {name for row in rows for name in row.cells}
    if options.join:
        join = Path(options.join)
        key = normalise_column_name(options.join_on)
        table = read_table(join, key, options.encoding)
        entries = join_labels(entries, table, join, key, options.labels)
        columns |= set(table[0].cells)
    if missing := [name for _, name in map(parse_request, options.labels) if name not in columns]:
        join_suffix = f", nor has {options.join}" if options.join else ""
        raise UserError(f"{path}: has no column {missing[0]!r}{join_suffix}")
    row_errors = {row.line: row.error_message for row in rows if row.error_message}
    if len(row_errors) == len(rows):
        causes = format_truncated_list(row_errors.values(), separator="; ")
        raise UserError(f"{path}: none of its {len(rows)} clips can be read: {causes}")
    return layout, path, entries, row_errors
