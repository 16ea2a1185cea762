"""Which clips and signers of a store influenced a run's weights, regardless of the signer ids."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sldisent.data.digests import compute_content_digests
from sldisent.data.entries import Entry, Segment, compute_signer_key
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.runs.metadata import Run

SEEN_SPLITS = ("train", "val")
_MIN_CLIP_SECONDS = 0.01


def collect_segments(entries: Iterable[Entry]) -> list[Segment]:
    """Return the distinct segments of `entries`, in order of first occurrence."""
    return list(dict.fromkeys(segment for entry in entries for segment in entry.list_segments()))


def load_seen_segments(run: Run, store: Store) -> dict[str, list[Segment]]:
    """Return the train and val segments of `run` and its parent runs, to compare with `store`.

    A run of an earlier release lists only the start of each training clip. The rest is recovered
    from the run's own store, if that still exists.
    """
    sources = [run.segments or _rebuild_segments(run, store)]
    keys = [] if sources[0] else list(run.clips)
    if run.parent_run:
        sources.append(run.parent_run.segments)
        if not run.parent_run.segments:
            keys += run.parent_run.clips
    sources.append({"train": [_parse_clip_key(key) for key in keys]})
    return {
        split: list(dict.fromkeys(item for source in sources for item in source.get(split, [])))
        for split in SEEN_SPLITS
    }


def load_comparable_entries(run: Run, store: Store) -> list[Entry]:
    """Return the entries of `store`, with content digests unless it is the store of `run`."""
    if store.fingerprint == run.data_fingerprint:
        return store.list_entries()
    return [entry for split in store.entries for entry in _load_digests(store, split)]


def find_overlapping_entries(entries: Sequence[Entry], segments: Iterable[Segment]) -> list[Entry]:
    """Return the `entries` that overlap any of `segments`."""
    intervals = defaultdict(list)
    for segment in segments:
        intervals[segment.digest].append((segment.start, segment.end or math.inf))
    bounds = {digest: np.transpose(pairs) for digest, pairs in intervals.items()}

    def has_overlap(segment: Segment) -> bool:
        if segment.digest not in bounds:
            return False
        starts, ends = bounds[segment.digest]
        return bool(((starts < (segment.end or math.inf)) & (ends > segment.start)).any())

    return [
        entry
        for entry in entries
        if any(map(has_overlap, [*entry.list_segments(), _build_named_segment(entry)]))
    ]


def find_overlapping_signers(entries: Sequence[Entry], segments: Sequence[Segment]) -> set[str]:
    """Return the signer ids that `entries` give to the people in `segments`.

    If all entries of a recording have one signer, any segment of that recording shows that signer.
    """
    signers_by_digest: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        for digest in (entry.digest, *entry.source_digests):
            signers_by_digest[digest][compute_signer_key(entry.signer)] = entry.signer
    signers = {entry.signer for entry in find_overlapping_entries(entries, segments)}
    for segment in segments:
        if len(signers_by_digest.get(segment.digest, ())) == 1:
            signers.update(signers_by_digest[segment.digest].values())
    return signers


def find_seen_signers(run: Run, store: Store) -> dict[str, set[str]]:
    """Return the train and val signers of `run` and its parents, with their ids in `store`."""
    segments = load_seen_segments(run, store)
    entries = load_comparable_entries(run, store)
    return {
        split: {*signers, *find_overlapping_signers(entries, segments[split])}
        for split, signers in run.get_seen_signers().items()
    }


def _rebuild_segments(run: Run, compared_store: Store) -> dict[str, list[Segment]]:
    """Return the segments from the store of `run`, or {} if it is missing, changed or damaged."""
    if not run.data_path:
        return {}
    with contextlib.suppress(UserError, OSError):
        store = Store.open(Path(run.data_path))
        if store.fingerprint == run.data_fingerprint:
            store = store.reassign_splits(run.splits)
            is_training_store = compared_store.fingerprint == store.fingerprint
            return {
                split: collect_segments(
                    store.split(split) if is_training_store else _load_digests(store, split)
                )
                for split in SEEN_SPLITS
                if split in store.entries
            }
    return {}


def _load_digests(store: Store, split: str) -> list[Entry]:
    """Return the entries of `split`, computing content digests that an earlier release omitted."""
    entries = store.split(split)
    if all(entry.content_digests for entry in entries):
        return entries
    clips = store.clips(split)
    return [
        replace(entry, content_digests=compute_content_digests(clips[index]))
        for index, entry in enumerate(entries)
    ]


def _build_named_segment(entry: Entry) -> Segment:
    """Identify `entry` by file name and signer, as a packaged run lists a published corpus."""
    return Segment(f"{Path(entry.source_file).stem}/{entry.signer}", 0, None)


def _parse_clip_key(key: str) -> Segment:
    """Return the first instant of the clip whose `Entry.key` is `key`."""
    digest, _, start = key.rpartition("@")
    return Segment(digest, float(start), float(start) + _MIN_CLIP_SECONDS)
