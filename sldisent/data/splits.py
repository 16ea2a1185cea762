"""Splits that are disjoint in signers or in signs, and the resulting evaluation protocol."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy

from sldisent.data.entries import (
    COMPONENTS,
    SPLITS,
    Entry,
    compute_sign_key,
    compute_signer_key,
    strip_zero_padding,
)
from sldisent.data.shared_videos import SharedVideos, check_shared_videos, find_shared_videos
from sldisent.errors import UserError, format_truncated_list

logger = logging.getLogger(__name__)

INDEPENDENT = "signer-independent"
DEPENDENT = "signer-dependent"
UNVERIFIED = "signers-unknown"
_HELD_OUT_FRACTION = 0.15
_DRAW_COUNT = 200


def classify_protocol(seen: Iterable[str], scored: Iterable[str]) -> str:
    """Return the protocol for a model fitted on the signers `seen` and tested on `scored`."""
    seen = set(map(compute_signer_key, seen))
    scored = set(map(compute_signer_key, scored))
    if seen & scored - {""}:
        return DEPENDENT
    return UNVERIFIED if "" in seen | scored else INDEPENDENT


def assign_splits(
    entries: list[Entry],
    manifest: Path,
    *,
    signer_dependent: bool,
    seed: int,
    unusable: Container[int] = (),
    shared_videos: SharedVideos | None = None,
) -> list[Entry]:
    """Validate the splits of `entries`, and draw missing ones: val, or both val and test.

    In a split by signer, the signers of each of `shared_videos` must be in one split.
    """
    unassigned = [entry for entry in entries if not entry.split]
    if 0 < len(unassigned) < len(entries):
        raise UserError(
            f"{manifest}, row {unassigned[0].row}: the split is empty, but other rows have one"
        )
    if not signer_dependent:
        _check_signer_spellings(entries, manifest)
    has_glosses = any(entry.labels.get("gloss") for entry in entries)
    if has_glosses and not (signer_dependent or _is_split_by_sign(entries)):
        _check_disjoint_signers(entries, manifest)

    entries = link_overlapping_entries(entries)
    has_single_signer = len({entry.signer for entry in entries}) == 1
    by_sign = (
        has_single_signer
        and not signer_dependent
        and not set(COMPONENTS).isdisjoint(entries[0].labels)
    )
    by_sign |= _is_split_by_sign(entries)
    by_signer = not (by_sign or signer_dependent)
    get_group = (
        _group_signers(entries, unusable, shared_videos)
        if by_signer
        else _group_clips(entries, by_sign)
    )

    rng = np.random.default_rng(seed)
    if unassigned:
        if by_signer:
            _require_signers(entries, manifest)
        entries = _draw_split(
            [replace(entry, split="train") for entry in entries], "test", get_group, rng, unusable
        )
    splittable = not by_signer or all(entry.signer for entry in entries if entry.split == "train")
    if splittable and not any(entry.split == "val" for entry in entries):
        entries = _draw_split(entries, "val", get_group, rng, unusable)
    if shared_videos and by_signer and not describe_shared_signers(entries):
        check_shared_videos(entries, shared_videos, manifest)
    return entries


def hold_out_signers(
    entries: list[Entry],
    source: Path,
    test: Sequence[str],
    val: Sequence[str],
    seed: int,
    shared_videos: SharedVideos | None = None,
) -> list[Entry]:
    """Assign the signers `test` and `val` to those splits, and all others to train.

    If `test` is empty, the existing test signers are retained, provided that the splits share no
    signer. Otherwise test signers are drawn with `seed`.
    """
    if not test and not describe_shared_signers(entries):
        test_keys = {_get_signer_key(entry) for entry in entries if entry.split == "test"}
        test = sorted(test_keys - {"", *map(compute_signer_key, val)})
    entries = _assign_signers(entries, source, test, val)
    if test:
        return entries
    get_group = _group_signers(entries, shared_videos=shared_videos)
    return _draw_split(entries, "test", get_group, np.random.default_rng(seed))


def _assign_signers(
    entries: list[Entry], manifest: Path, test: Sequence[str], val: Sequence[str]
) -> list[Entry]:
    _require_signers(entries, manifest)
    known = {compute_signer_key(entry.signer): entry.signer for entry in entries}
    splits: dict[str, str] = {}
    for split, name in [*(("test", name) for name in test), *(("val", name) for name in val)]:
        if compute_signer_key(name) not in known:
            raise UserError(
                f"{manifest}: has no signer {name!r}; it has "
                f"{format_truncated_list(known.values(), 20)}"
            )
        if splits.setdefault(compute_signer_key(name), split) != split:
            raise UserError(f"the signer {name!r} cannot be in both test and val")
    return [replace(e, split=splits.get(compute_signer_key(e.signer), "train")) for e in entries]


def resplit_signers(
    entries: list[Entry],
    store: Path,
    test: Sequence[str],
    val: Sequence[str],
    *,
    has_full_frames: bool = False,
) -> list[Entry]:
    """Reassign `entries` by the signers `test` and `val`. An empty `test` retains that split.

    With `has_full_frames`, signers who take turns in one video must be in one split.
    """
    shared_videos = find_shared_videos(entries) if has_full_frames else {}
    test = test or sorted({entry.signer for entry in entries if entry.split == "test"})
    entries = _assign_signers(entries, store, test, val)
    if not val:
        get_group = _group_signers(entries, shared_videos=shared_videos)
        entries = _draw_split(entries, "val", get_group, np.random.default_rng(0))
    check_shared_videos(entries, shared_videos, store)
    # Overlaps are recomputed, since a row that `prepare` skipped may have joined two clips.
    videos = {entry.row: entry.digest or entry.source_file for entry in entries}
    linked = link_overlapping_entries(entries)
    for old, new in zip(entries, linked, strict=True):
        video = videos[old.row]
        new.footage.extend(row for row in old.footage if videos.get(row, video) != video)
    for error_message in find_cross_split_copies(linked).values():
        raise UserError(f"{store}: with these signers held out, {error_message}")
    return entries


def find_cross_split_copies(entries: list[Entry]) -> dict[int, str]:
    """Return an error message by row for `entries` that overlap a clip of an earlier split."""
    get_group = _group_clips(entries, by_sign=False)
    errors = {}
    originals: dict[Hashable, Entry] = {}
    for entry in sorted(entries, key=lambda entry: SPLITS.index(entry.split)):
        original = originals.setdefault(get_group(entry), entry)
        if original.split != entry.split:
            errors[entry.row] = format_duplicate_error(original, entry)
    return errors


def redraw_splits(entries: list[Entry], *, by_sign: bool, seed: int) -> list[Entry]:
    """Draw new splits for `entries` that group overlapping clips, and signs if `by_sign`."""
    get_group = _group_clips(entries, by_sign)
    rng = np.random.default_rng(seed)
    entries = [replace(entry, split="train") for entry in entries]
    return _draw_split(_draw_split(entries, "test", get_group, rng), "val", get_group, rng)


def _get_signer_key(entry: Entry) -> str:
    return compute_signer_key(entry.signer)


def _group_signers(
    entries: list[Entry], unusable: Container[int] = (), shared_videos: SharedVideos | None = None
) -> Callable[[Entry], Hashable]:
    """Return a function from an entry to the name of its group of signers.

    The signers of each of `shared_videos` form one group, unless only one group would remain.
    So do signers who share footage, unless too few groups for three splits would remain.
    """
    names = {_get_signer_key(entry): strip_zero_padding(entry.signer) for entry in entries}
    signers_by_row = {entry.row: _get_signer_key(entry) for entry in entries}
    get_overlap_group = _group_clips(entries, by_sign=False)
    overlapping_rows = defaultdict(list)
    for entry in entries:
        if entry.row not in unusable:
            overlapping_rows[get_overlap_group(entry)].append(entry.row)
    for row_groups, min_group_count in (
        ((shared_videos or {}).values(), 2),
        (overlapping_rows.values(), len(SPLITS)),
    ):
        signer_sets = scipy.cluster.hierarchy.DisjointSet(names.values())
        for rows in row_groups:
            for row in rows:
                signer_sets.merge(names[signers_by_row[rows[0]]], names[signers_by_row[row]])
        if signer_sets.n_subsets >= min_group_count:
            names = {key: min(signer_sets.subset(name)) for key, name in names.items()}
    return lambda entry: names[_get_signer_key(entry)]


def find_linked_entries(entries: list[Entry], members: Iterable[Entry]) -> list[Entry]:
    """Return the `entries` that share footage with any of `members`, directly or transitively."""
    get_group = _group_clips(entries, by_sign=False)
    groups = set(map(get_group, members))
    return [entry for entry in entries if get_group(entry) in groups]


def _group_clips(entries: list[Entry], by_sign: bool) -> Callable[[Entry], Hashable]:
    """Return a function from an entry to its component of overlaps, and signs if `by_sign`."""
    sets = scipy.cluster.hierarchy.DisjointSet()
    for entry in entries:
        for link in [
            entry.row,
            *entry.footage,
            *map(compute_sign_key, entry.labels.get("gloss", []) if by_sign else []),
        ]:
            sets.add(link)
            sets.merge(entry.row, link)
    return lambda entry: sets[entry.row]


def _is_split_by_sign(entries: list[Entry]) -> bool:
    """Return whether the splits of `entries` share no gloss, and other label columns exist."""
    signs = {
        (compute_sign_key(gloss), entry.split)
        for entry in entries
        for gloss in entry.labels.get("gloss", [])
    }
    is_disjoint = len(signs) == len({gloss for gloss, _ in signs})
    return is_disjoint and len({split for _, split in signs}) > 1 and len(entries[0].labels) > 1


def _draw_split(
    entries: list[Entry],
    split: str,
    get_group: Callable[[Entry], Hashable],
    rng: np.random.Generator,
    unusable: Container[int] = (),
) -> list[Entry]:
    """Move groups from train to `split`, selecting the draw that removes the fewest classes.

    The `unusable` rows move with their groups, but do not count in the selection.
    """
    members = defaultdict(list)
    for entry in entries:
        if entry.split == "train" and entry.row not in unusable:
            members[get_group(entry)].append(entry)
    groups = [members[key] for key in sorted(members, key=str)]
    if len(groups) < 2:
        return entries
    classes = [
        {(head, label) for entry in clips for head in entry.labels for label in entry.labels[head]}
        for clips in groups
    ]
    groups_with_class = Counter(label for labels in classes for label in labels)
    sizes = np.array([len(clips) for clips in groups])
    count = max(1, round(_HELD_OUT_FRACTION * len(groups)))

    def compute_cost(selected: np.ndarray) -> tuple[int, float]:
        selected_counts = Counter(label for index in selected for label in classes[index])
        missing_class_count = sum(
            n == groups_with_class[label] for label, n in selected_counts.items()
        )
        return missing_class_count, abs(sizes[selected].sum() / sizes.sum() - _HELD_OUT_FRACTION)

    selected = min(
        (rng.choice(len(groups), count, replace=False) for _ in range(_DRAW_COUNT)),
        key=compute_cost,
    )
    held_out_groups = {get_group(groups[index][0]) for index in selected}
    moved = {e.row: e for e in entries if e.split == "train" and get_group(e) in held_out_groups}
    signers = sorted({entry.signer or "unknown" for entry in moved.values()})
    logger.info(
        "Drew a %s split of %d clips. Its signers: %s",
        split,
        len(moved),
        format_truncated_list(signers, 10),
    )
    return [replace(entry, split=split) if entry.row in moved else entry for entry in entries]


def _require_signers(entries: list[Entry], manifest: Path) -> None:
    hint = "or pass --signer-dependent to split by clip, which does not measure unseen signers"
    if anonymous_entries := [entry for entry in entries if not entry.signer]:
        raise UserError(
            f"{manifest}, row {anonymous_entries[0].row}: has no signer, so the clips cannot be "
            f"split by signer. Fill in a 'signer' column, {hint}"
        )
    if len({entry.signer for entry in entries}) == 1:
        raise UserError(
            f"{manifest}: has one signer, {entries[0].signer!r}, so none can be held out. Add "
            f"signers, {hint}"
        )


def _check_signer_spellings(entries: list[Entry], manifest: Path) -> None:
    """Raise a `UserError` if ids with one `compute_signer_key` differ in more than zero padding."""
    first_entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in entries:
        first_entries[_get_signer_key(entry)].setdefault(strip_zero_padding(entry.signer), entry)
    conflicts = [
        " and ".join(f"{entry.signer!r} (row {entry.row})" for entry in spellings.values())
        for spellings in first_entries.values()
        if len(spellings) > 1
    ]
    if conflicts:
        raise UserError(
            f"{manifest}: signer ids differ only in spelling (separators, accents or look-alike "
            f"letters): {format_truncated_list(conflicts, separator='; ')}. Use one spelling if "
            "they name one signer, or else ids that differ in a letter or digit"
        )


def describe_shared_signers(entries: list[Entry]) -> list[str]:
    """Return a description of each signer who is in several splits, with rows and spellings."""
    first_entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    for entry in sorted(entries, key=lambda entry: entry.row):
        if entry.signer:
            first_entries[_get_signer_key(entry)].setdefault(entry.split, entry)
    descriptions = []
    for entries_by_split in first_entries.values():
        name = next(iter(entries_by_split.values())).signer
        locations = [
            f"{split} (row {first.row})" + ("" if first.signer == name else f" as {first.signer!r}")
            for split in SPLITS
            if (first := entries_by_split.get(split))
        ]
        if len(locations) > 1:
            descriptions.append(f"{name!r} is in {' and '.join(locations)}")
    return descriptions


def _check_disjoint_signers(entries: list[Entry], manifest: Path) -> None:
    if shared := describe_shared_signers(entries):
        raise UserError(
            f"{manifest}: signer {format_truncated_list(shared, separator='; ')}. Scores would not "
            "show how the model does on unseen signers. Remove the split column to split by "
            "signer, or pass --signer-dependent"
        )


def link_overlapping_entries(entries: list[Entry]) -> list[Entry]:
    """Set `footage` to the first row of each chain of overlapping segments that an entry is in."""
    segments = [(segment, entry.row) for entry in entries for segment in entry.list_segments()]
    chains: dict[str, tuple[int, float]] = {}  # The first row and end of each digest's last chain.
    first_rows = defaultdict(set)
    for segment, row in sorted(segments, key=lambda item: item[0].start):
        first_row, chain_end = chains.get(segment.digest, (row, 0))
        if chain_end <= segment.start:
            first_row = row
        first_rows[row].add(first_row)
        chains[segment.digest] = (first_row, max(chain_end, segment.end or math.inf))
    return [
        replace(entry, footage=sorted(first_rows[entry.row] - {entry.row})) for entry in entries
    ]


def format_duplicate_error(original: Entry, copy: Entry) -> str:
    """Return the error message for `copy`, which duplicates `original` in another split."""
    message = (
        f"the same footage is in both {original.split} ({original.source_file}, "
        f"row {original.row}) and {copy.split} ({copy.source_file})"
    )
    if original.digest != copy.digest and copy.video and copy.keypoints:
        return f"{message}, as video frames or as keypoints ({copy.keypoints})"
    return message
