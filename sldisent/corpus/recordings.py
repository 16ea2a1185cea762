"""The clips of one recording, with keypoints from their files or from an extractor."""

import bisect
import functools
import hashlib
import pickle
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sldisent.corpus.reuse import ReusableClips
from sldisent.data.clips import Clip, Span, cut_clips, find_frames_between
from sldisent.data.entries import Entry
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.documents import create_file_atomically
from sldisent.io.files import resolve_cell_path
from sldisent.io.storage_errors import StorageError
from sldisent.io.video import Video, VideoFile, mark_as_keypoint_source
from sldisent.keypoints.body import check_person_detected
from sldisent.keypoints.extractor import Extractor, ExtractorError
from sldisent.keypoints.files import KeypointFile, Keypoints, open_keypoints
from sldisent.keypoints.numpy_files import MIN_MAPPED_BYTES
from sldisent.keypoints.person_tracking import Detections, assign_signers, track_people
from sldisent.keypoints.recording import KeypointRecording, open_keypoint_recording
from sldisent.keypoints.wholebody import KEYPOINT_COUNT

type ClipResult = tuple[Entry, Clip | UserError]
type _DetectionLoader = Callable[[range], Detections]  # From a clip's frames to its detections.


@dataclass(frozen=True)
class ClipReader:
    """The arguments of `read_recording` for one corpus, and the clips that need no decoding."""

    source: Path
    view: View | None
    extractor: Extractor | None
    cache_directory: Path
    fps: float | None = None
    reusable_clips: ReusableClips | None = None

    def spool_clips(self, entries: list[Entry], directory: Path) -> Path:
        """Pickle each result of `read_clips` to a new file in `directory`, and return its path."""
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
            for result in self.read_clips(entries):
                pickle.dump(result, file)
        return Path(file.name)

    def read_clips(self, entries: list[Entry]) -> Iterator[ClipResult]:
        """Yield each of `entries`, which share one recording, with its clip or error."""
        copied_rows = set()
        if self.reusable_clips:
            for entry, clip in self.reusable_clips.iterate_clips(entries):
                copied_rows.add(entry.row)
                yield entry, clip
        failed_rows = set()
        remaining = [entry for entry in entries if entry.row not in copied_rows]
        for entry, result in self._decode_clips(remaining) if remaining else ():
            if copied_rows and entry.has_keypoints and isinstance(result, UserError):
                failed_rows.add(entry.row)
            else:
                yield entry, result
        if failed_rows:  # The copied clips may determine which of several people is the signer.
            yield from (item for item in self._decode_clips(entries) if item[0].row in failed_rows)

    def _decode_clips(self, entries: list[Entry]) -> Iterator[ClipResult]:
        for entry, result in read_recording(
            entries, self.source, self.view, self.extractor, self.cache_directory, self.fps
        ):
            if isinstance(result, Clip) and entry.has_keypoints:
                try:
                    check_person_detected(result.keypoints)
                except UserError as error:
                    result = UserError(f"{entry.source_file}: {error}")
            yield entry, result


def read_recording(
    entries: list[Entry],
    source: Path,
    view: View | None,
    extractor: Extractor | None,
    cache_directory: Path,
    fps: float | None = None,
) -> Iterator[ClipResult]:
    """Yield each entry's clip or error. Extracted keypoints are cached in `cache_directory`.

    `fps` applies to a keypoint file that has no video and states no rate.
    """
    path = resolve_cell_path(source, entries[0].source_file)
    pending = dict(enumerate(entries))
    try:
        video: VideoFile | KeypointRecording
        video = VideoFile(path) if entries[0].video else open_keypoint_recording(path, fps)
        keypoints: dict[int, Keypoints | UserError | None] = {}
        groups: dict[str, list[int]] = {}
        for index, entry in enumerate(entries):
            groups.setdefault(entry.keypoints, []).append(index)
        for cell, indices in groups.items():
            group = [entries[index] for index in indices]
            if isinstance(video, KeypointRecording):
                results = _read_file_keypoints(group, video, video.file)
            elif cell:
                file = open_keypoints(resolve_cell_path(source, cell), path)
                results = _read_file_keypoints(group, video, file)
            elif extractor:
                results = _extract_keypoints(group, video, extractor, cache_directory)
            else:
                continue
            keypoints.update(zip(indices, results, strict=True))
        spans = {}
        for index, entry in enumerate(entries):
            if isinstance(result := keypoints.get(index), UserError):
                yield pending.pop(index), UserError(f"{video}: {result}")
            else:
                spans[index] = Span(entry.start, entry.end, result)
        span_indices = list(spans)
        if extractor and not any(groups):
            video = mark_as_keypoint_source(video)
        for span_index, clip in cut_clips(video, list(spans.values()), view) if spans else ():
            yield pending.pop(span_indices[span_index]), clip
    except (ExtractorError, StorageError):
        raise
    except UserError as error:
        yield from ((entry, error) for entry in pending.values())


def _read_file_keypoints(
    entries: list[Entry], video: Video, file: KeypointFile
) -> list[Keypoints | UserError]:
    """Return each entry's keypoints in `file`, for the frames of its clip or of all `video`."""
    detections = file.detections
    if detections.shape[1] == 1:
        return [file.array] * len(entries)

    def load_detections(frames: range) -> Detections:
        if len(detections) == len(frames):
            return detections
        if len(detections) != len(video.get_timestamps()):
            raise UserError(
                f"{video}: has {len(video.get_timestamps())} frames, but its keypoints have "
                f"{len(detections)}"
            )
        return detections[frames.start : frames.stop]

    return _select_signers(entries, video, load_detections)


def _extract_keypoints(
    entries: list[Entry], video: VideoFile, extractor: Extractor, cache_directory: Path
) -> list[Keypoints | UserError]:
    """Return each entry's keypoints. Only the frames of the clips are extracted."""

    def get_cache_path(frames: range | None) -> Path:
        key = repr((entries[0].video, entries[0].digest, frames, extractor.name))
        return cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"

    def save_array(frames: range | None, array: np.ndarray) -> None:
        cache_directory.mkdir(exist_ok=True)
        with (
            create_file_atomically(get_cache_path(frames)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.save(file, array)

    if [(entry.start, entry.end) for entry in entries] == [(None, None)]:
        if not get_cache_path(None).exists():
            save_array(None, extractor.extract_all_frames(video))
        return [open_keypoints(get_cache_path(None)).array]

    segments = _merge_ranges(
        [find_frames_between(video.get_timestamps(), e.start, e.end) for e in entries]
    )
    if missing := [segment for segment in segments if not get_cache_path(segment).exists()]:
        for segment, array in zip(missing, extractor.detect_people(video, missing), strict=True):
            save_array(segment, array)

    @functools.lru_cache(maxsize=1)
    def load_segment(segment: range) -> Detections:
        return open_keypoints(get_cache_path(segment)).detections

    def load_detections(frames: range) -> Detections:
        segment = segments[bisect.bisect_right(segments, frames.start, key=lambda s: s.start) - 1]
        return load_segment(segment)[frames.start - segment.start : frames.stop - segment.start]

    return _select_signers(entries, video, load_detections)


def _select_signers(
    entries: list[Entry], video: Video, load_detections: _DetectionLoader
) -> list[Keypoints | UserError]:
    """Return the signer's keypoints for each entry, memory-mapped from one temporary file."""
    all_frames = [
        find_frames_between(video.get_timestamps(), entry.start, entry.end) for entry in entries
    ]
    # `cut_clips` reports a clip that has no frames.
    indices = [index for index, frames in enumerate(all_frames) if frames]
    tracks = assign_signers(
        [track_people(load_detections(all_frames[index])) for index in indices],
        [entries[index].signer for index in indices],
    )
    results: list[Keypoints | UserError] = [np.zeros((0, KEYPOINT_COUNT, 3), np.float32)] * len(
        entries
    )
    selected_indices = []
    # Appending reports a full disk as an OSError; a write through a map would raise SIGBUS.
    with tempfile.TemporaryFile() as file:
        for index, track in zip(indices, tracks, strict=True):
            if isinstance(track, UserError):
                results[index] = track
            else:
                file.write(track.gather_keypoints(load_detections(all_frames[index])).tobytes())
                selected_indices.append(index)
        file.flush()
        if selected_indices:
            keypoints: np.ndarray = np.memmap(file, np.float32, "r").reshape(-1, KEYPOINT_COUNT, 3)
            if keypoints.nbytes < MIN_MAPPED_BYTES:  # A map holds a file descriptor.
                keypoints = np.array(keypoints)
            ends = np.cumsum([len(all_frames[index]) for index in selected_indices])
            for index, array in zip(selected_indices, np.split(keypoints, ends[:-1]), strict=True):
                results[index] = array
    return results


def _merge_ranges(ranges: list[range]) -> list[range]:
    """Sort the non-empty `ranges`, and merge those that overlap."""
    merged: list[range] = []
    for frames in sorted(filter(None, ranges), key=lambda frames: frames.start):
        if merged and frames.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, frames.stop))
        else:
            merged.append(frames)
    return merged
