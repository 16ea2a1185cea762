"""Lookup of the clips in an earlier store that need not be decoded again."""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np

from sldisent.data.clips import Clip, load_keypoints
from sldisent.data.entries import Entry
from sldisent.data.store import Store
from sldisent.data.views import View
from sldisent.io.containers import read_start_offset
from sldisent.io.files import resolve_cell_path
from sldisent.io.video import VideoFile
from sldisent.keypoints.files import KeypointFile, open_keypoints

logger = logging.getLogger(__name__)


class ReusableClips:
    """The clips of `store` that are valid for the corpus `source` in `view`.

    Attributes:
        copied_rows: The rows of `source` whose clips `iterate_clips` has yielded.
    """

    def __init__(self, store: Store, source: Path, view: View) -> None:
        self.copied_rows: set[int] = set()
        self._source = source
        self._clips = {split: store.clips(split) for split in store.entries}
        self._records: dict[Hashable, list[tuple[Entry, int]]] = defaultdict(list)
        if store.view != view:
            logger.warning(
                "%s has the %s view at %d px, so its clips cannot be reused",
                store.path,
                store.view.name,
                store.view.size,
            )
            return
        for entries in store.entries.values():
            for index, entry in enumerate(entries):
                self._records[_get_reuse_key(entry)].append((entry, index))

    def iterate_clips(self, entries: list[Entry]) -> Iterator[tuple[Entry, Clip]]:
        """Yield those `entries` of one recording that are stored, in the order of `cut_clips`."""
        if not entries[0].video:  # A keypoint file is read as quickly as a record.
            return
        video = VideoFile(resolve_cell_path(self._source, entries[0].video))

        @functools.lru_cache(maxsize=1)
        def open_file(cell: str) -> KeypointFile:
            return open_keypoints(resolve_cell_path(self._source, cell), video.path)

        for entry in sorted(entries, key=lambda entry: (entry.end or math.inf, entry.start or 0)):
            for stored, index in self._records.get(_get_reuse_key(entry), ()):
                clip = self._clips[stored.split][index]
                if stored.keypoint_digest or not entry.keypoints:
                    is_unchanged = stored.keypoint_digest == entry.keypoint_digest
                else:  # Earlier releases stored no `keypoint_digest`.
                    is_unchanged = _has_keypoints(clip, open_file(entry.keypoints), entry, video)
                if is_unchanged and (stored.content_digests or _is_decoded_as_before(entry, video)):
                    self.copied_rows.add(entry.row)
                    yield entry, clip
                    break


def _get_reuse_key(entry: Entry) -> Hashable:
    """Return what determines the clip of `entry`, apart from the view and the keypoint file."""
    # In a recording of several people, the signer id selects whose keypoints a clip has.
    signer = entry.signer if entry.has_keypoints and (entry.start or entry.end) else ""
    keypoint_source = "file" if entry.keypoints else entry.extractor
    return entry.digest, entry.start or 0, entry.end, keypoint_source, signer


def _has_keypoints(clip: Clip, file: KeypointFile, entry: Entry, video: VideoFile) -> bool:
    """Return whether the keypoints of `clip` are those that `file` has at the start of `entry`."""
    frame_count = len(clip.times)
    first_frame = round((entry.start or 0) * video.fps)
    if len(file.array) == frame_count:
        offsets = [0]
    elif entry.start or entry.end:
        offsets = [first_frame, first_frame + 1]
    else:
        return False
    slices = (file.array[offset : offset + frame_count] for offset in offsets)
    return any(
        len(keypoints) == frame_count and np.array_equal(load_keypoints(keypoints), clip.keypoints)
        for keypoints in slices
    )


def _is_decoded_as_before(entry: Entry, video: VideoFile) -> bool:
    """Return whether earlier releases, which ignored pixel shape and stream offsets, agree."""
    has_offset = (entry.start or entry.end) and read_start_offset(video.path)
    return video.pixel_aspect_ratio == 1 and not has_offset
