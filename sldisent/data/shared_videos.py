"""Signers who are filmed together, so that whole frames of one also show the other."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from sldisent.data.entries import Entry, compute_signer_key
from sldisent.errors import UserError

type SharedVideos = dict[str, list[int]]  # The rows of each video that shows several signers.


def find_shared_videos(entries: Iterable[Entry], *, require_turns: bool = True) -> SharedVideos:
    """Return the videos of `entries` that have clips of several signers.

    With `require_turns`, a video in which each signer's clips are consecutive is taken to be a
    concatenation of separate recordings, and is omitted.
    """
    entries_by_video = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.start or 0):
        if entry.video and entry.signer and (entry.start or entry.end):
            entries_by_video[os.path.normpath(entry.video)].append(entry)
    shared_videos = {}
    for video, clips in entries_by_video.items():
        signers = [compute_signer_key(clip.signer) for clip in clips]
        turns = [signer for signer, _ in itertools.groupby(signers)]
        if len(turns) > (len(set(turns)) if require_turns else 1):
            shared_videos[video] = [clip.row for clip in clips]
    return shared_videos


def check_shared_videos(entries: list[Entry], shared_videos: SharedVideos, source: Path) -> None:
    """Raise `UserError` if `entries` put the signers of one of `shared_videos` in two splits."""
    entries_by_row = {entry.row: entry for entry in entries}
    for video, rows in shared_videos.items():
        first = entries_by_row[rows[0]]
        for other in map(entries_by_row.__getitem__, rows):
            if other.split != first.split:
                raise UserError(
                    f"{source}: {first.signer!r} ({first.split}) and {other.signer!r} "
                    f"({other.split}) share the video {video}, so whole frames of one may show the "
                    "other. Put them in one split, or prepare with --view cues, which crops to "
                    "the signer"
                )
