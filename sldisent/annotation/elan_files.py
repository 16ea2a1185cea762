"""The ELAN files of `annotate`: a user's own segments and tiers, and the predicted tiers."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sldisent.annotation.labelling import AnnotatedSegment
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.elan import Annotation, ElanDocument, MediaLink, Tier, read_elan, write_annotations
from sldisent.io.files import list_files
from sldisent.io.storage_errors import wrap_write_errors
from sldisent.io.tables import normalise_column_name, normalise_text
from sldisent.io.video import VIDEO_SUFFIXES
from sldisent.keypoints.recording import is_keypoint_file

_STATUS_TIER = "status"


@dataclass(frozen=True)
class UserDocument:
    """A user's ELAN file at `path`, and its `link` to the recording, if it has one."""

    path: Path
    content: ElanDocument
    link: MediaLink | None

    @classmethod
    def open(cls, source: Path, recording: Path) -> "UserDocument":
        """Read `source`: a file, or a directory with a file named like `recording`."""
        stem = normalise_text(recording.stem)
        if source.is_dir():
            paths = [p for p in list_files(source, [".eaf"]) if normalise_text(p.stem) == stem]
            if len(paths) != 1:
                raise UserError(f"{source}: has {len(paths)} files named {stem}.eaf; expected 1")
            source = paths[0]
        content = read_elan(source)
        videos = [link for link in content.media if not link.mime_type.startswith("audio/")]
        links = [
            link
            for link in videos
            if any(normalise_text(Path(path).stem) == stem for path in link.candidate_paths)
        ]
        # A renamed recording is still the linked one, if the choice does not affect the times.
        if not links and any(link.time_offset for link in videos):
            raise UserError(
                f"{source}: links to {format_truncated_list(link.name for link in videos)} with a "
                f"time offset, and not to {recording.name}; link the recording in ELAN"
            )
        if links and math.isnan(links[0].time_offset):
            raise UserError(f"{source}: the TIME_ORIGIN of {links[0].name} is not a number")
        return cls(source, content, links[0] if links else None)

    @property
    def time_offset(self) -> float:
        """The recording's time at annotation time 0, in milliseconds."""
        return self.link.time_offset if self.link else 0

    def find_tier(self, name: str | None) -> Tier:
        """Return the tier `name`, or without a name the only tier that has annotations."""
        tiers = self.content.tiers
        matches = [tier for tier in tiers if (tier.name == name if name else tier.annotations)]
        if len(matches) != 1:
            cause = f"has no tier {name!r}" if name else "choose a tier with --tier"
            names = format_truncated_list((repr(tier.name) for tier in tiers), 20) or "none"
            raise UserError(f"{self.path}: {cause}; its tiers are {names}")
        return matches[0]

    def find_only_participant(self) -> str:
        """Return the participant of the tiers, or "" if they name none or several."""
        participants = {tier.participant for tier in self.content.tiers} - {""}
        return participants.pop() if len(participants) == 1 else ""

    def read_intervals(self, tier: Tier) -> list[tuple[float, float]]:
        """Return the sorted, distinct intervals of `tier`, in seconds of the recording."""
        intervals = set()
        for start, end, text, _, error_message in tier.annotations:
            if error_message:
                raise UserError(f"{self.path}: {text!r} on the tier {tier.name!r} {error_message}")
            intervals.add(((start + self.time_offset) / 1000, (end + self.time_offset) / 1000))
        return sorted(intervals)


class ElanWriter:
    """Collects one recording's segments as tiers: each head, its alternatives, and the status.

    Args:
        heads: The names of the run's heads.
        top_k: The number of alternatives.
        original: The user's file, whose copy gets the tiers; None for a new file.
    """

    def __init__(self, heads: Iterable[str], top_k: int, original: UserDocument | None) -> None:
        self._top_k = top_k
        self._original = original
        used_names = [tier.name for tier in original.content.tiers] if original else []
        self._tiers: dict[str, list[Annotation]] = {}

        def add_tier(name: str) -> list[Annotation]:
            used_names.append(_get_unused_name(name, used_names))
            return self._tiers.setdefault(used_names[-1], [])

        self._predictions = {head: add_tier(head) for head in heads}
        self._alternatives = {head: add_tier(f"{head} alternatives") for head in self._predictions}
        self._statuses = add_tier(_STATUS_TIER)

    def add_segment(self, segment: AnnotatedSegment) -> None:
        """Add `segment`. Only an accepted prediction gets an annotation on its head's tier."""
        offset = self._original.time_offset if self._original else 0
        start = max(0, round(1000 * segment.start - offset))
        end = round(1000 * segment.end - offset)
        if end <= start:  # It precedes the timeline of the user's file.
            return
        self._statuses.append(Annotation(start, end, segment.status))
        for head, prediction in segment.heads.items():
            if prediction.status == "accepted":
                self._predictions[head].append(
                    Annotation(start, end, "|".join(prediction.answer()))
                )
            if segment.status != "no_sign":
                text = prediction.format_alternatives(self._top_k)
                self._alternatives[head].append(Annotation(start, end, text))

    def write_file(self, output_directory: Path, recording: Path, participant: str) -> Path:
        """Write a new file for `recording` in `output_directory`, and return its path.

        The new tiers have `participant`. For a keypoint file, a video beside it is linked.
        """
        videos = [recording]
        if is_keypoint_file(recording):
            videos = list(filter(Path.is_file, map(recording.with_suffix, VIDEO_SUFFIXES)))
        original = self._original
        with wrap_write_errors(output_directory):
            return write_annotations(
                output_directory,
                videos[0] if videos else recording,
                self._tiers,
                participant=participant,
                link_video=bool(videos) and not (original and original.link),
                original=original.path if original else None,
            )


def _get_unused_name(name: str, used_names: list[str]) -> str:
    used_keys = set(map(normalise_column_name, used_names))
    numbered = (f"{name} (sldisent {number})" for number in itertools.count(2))
    candidates = itertools.chain([name, f"{name} (sldisent)"], numbered)
    return next(text for text in candidates if normalise_column_name(text) not in used_keys)
