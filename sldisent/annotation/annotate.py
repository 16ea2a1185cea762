"""`annotate`: find and label the signs in whole recordings."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from os import PathLike
from pathlib import Path

import numpy as np

from sldisent.annotation.elan_files import ElanWriter, UserDocument
from sldisent.annotation.extraction import extract_signer_track
from sldisent.annotation.labelling import AnnotatedSegment, SegmentFrames, label_segments
from sldisent.annotation.signer_track import SignerTrack
from sldisent.data.clips import check_clip_duration, find_frames_between, prefix_errors
from sldisent.errors import UserError
from sldisent.inference.inputs import find_recordings
from sldisent.inference.recognizer import Recognizer, load
from sldisent.io.progress import create_progress_bar
from sldisent.io.storage_errors import StorageError, wrap_write_errors
from sldisent.io.video import Video, VideoFile, mark_as_keypoint_source
from sldisent.keypoints.extractor import ExtractorError
from sldisent.keypoints.files import KeypointFile, open_keypoints
from sldisent.keypoints.lookup import create_keypoint_finder
from sldisent.keypoints.recording import (
    KeypointRecording,
    check_fps,
    is_keypoint_file,
    open_keypoint_recording,
)
from sldisent.segmentation.segmenter import find_signs

logger = logging.getLogger(__name__)

type _Interval = tuple[float, float]  # Start and end, in seconds.

# A clip for recognition includes part of an adjacent rest, as the training clips do, and excludes
# the transition to an adjacent sign.
_REST_CONTEXT_SECONDS = 0.3
_TRANSITION_SECONDS = 0.08


def annotate(
    run: str | PathLike | Recognizer,
    recordings: Sequence[str | PathLike] | str | PathLike,
    keypoints: str | PathLike | None = None,
    *,
    fps: float | None = None,
    segments: str | PathLike | None = None,
    tier: str | None = None,
    elan: str | PathLike | None = None,
    merge: str | PathLike | None = None,
    signer: str = "",
    top_k: int = 5,
    on_error: Callable[[Path, UserError], None] | None = None,
) -> Iterator[AnnotatedSegment]:
    """Yield the labelled signs of each recording, in time order.

    Args:
        run: A run, or the result of `load`.
        recordings: Videos, keypoint files for a skeleton run, or directories of either.
        keypoints: A directory of files named like the videos, or the file of a single video.
        fps: The frame rate of keypoint files that have no video and state none.
        segments: An ELAN file whose segments are labelled, instead of finding the signs; or a
            directory of files named like the recordings.
        tier: The tier of `segments`.
        elan: A directory. Each recording gets a new ELAN file in it after its last segment.
        merge: An ELAN file or directory like `segments`, which is the default. The new file is a
            copy of it with additional tiers.
        signer: The participant of the new tiers. The default is that of `tier`, or else the only
            participant in `merge`.
        top_k: The number of alternatives in the ELAN file.
        on_error: Called with a failed recording and its error, after which the other recordings
            continue. By default the error is raised.
    """
    check_fps(fps)
    if tier and not segments:
        raise UserError("--tier needs --segments, the ELAN file that has the tier")
    if merge and not elan:
        raise UserError("--merge needs --elan, the directory for the merged copy")
    paths = find_recordings([recordings] if isinstance(recordings, str | PathLike) else recordings)
    for source in (segments, merge):
        if source and len(paths) > 1 and not Path(source).is_dir():
            raise UserError(
                f"{source}: is not a directory, which the ELAN files of {len(paths)} recordings "
                "must be in"
            )
    videos = [path for path in paths if not is_keypoint_file(path)]
    find_keypoints = create_keypoint_finder(Path(keypoints), videos) if keypoints else None
    recognizer = run if isinstance(run, Recognizer) else load(run)
    annotator = Annotator(recognizer, fps)
    if elan:
        with wrap_write_errors(Path(elan)):
            Path(elan).mkdir(parents=True, exist_ok=True)

    def annotate_file(path: Path) -> Iterator[AnnotatedSegment]:
        intervals = None
        original = None
        participant = signer
        if segments:
            original = UserDocument.open(Path(segments), path)
            marked_tier = original.find_tier(tier)
            intervals = original.read_intervals(marked_tier)
            participant = signer or marked_tier.participant
        if merge:
            original = UserDocument.open(Path(merge), path)
        if original:
            participant = participant or original.find_only_participant()
        writer = ElanWriter(recognizer.run.vocabularies, top_k, original)
        keypoint_path = find_keypoints(path) if find_keypoints and path in videos else None
        for segment in annotator.annotate_recording(path, keypoint_path, intervals):
            if elan:
                writer.add_segment(segment)
            yield segment
        if elan:
            logger.info("Wrote %s", writer.write_file(Path(elan), path, participant))

    def generate_segments() -> Iterator[AnnotatedSegment]:
        for path in paths:
            try:
                yield from annotate_file(path)
            except UserError as error:
                if on_error is None or isinstance(error, ExtractorError | StorageError):
                    raise
                on_error(path, error)

    return generate_segments()


class Annotator:
    """Applies `recognizer` to recordings. `fps` is for keypoint files that state no frame rate."""

    def __init__(self, recognizer: Recognizer, fps: float | None = None) -> None:
        self._recognizer = recognizer
        self._fps = fps
        self._reads_keypoints = any(x.run.modality.requires_keypoints for x in recognizer.parts)

    def annotate_recording(
        self, path: Path, keypoints: Path | None, intervals: Sequence[_Interval] | None = None
    ) -> Iterator[AnnotatedSegment]:
        """Yield the segments of the recording `path`: the sorted `intervals`, or its signs.

        `keypoints` is the keypoint file of a video. Without it, they are extracted if needed.
        """
        video = self._open_recording(path)
        needs_track = intervals is None or self._reads_keypoints
        segments = [_locate_interval(video, *interval) for interval in intervals or ()]
        with (
            self._open_track(video, keypoints) if needs_track else contextlib.nullcontext() as track
        ):
            if intervals is None:
                assert track is not None
                segments = _find_segments(video, track)
            if not keypoints:
                video = mark_as_keypoint_source(video)
            with create_progress_bar(f"signs of {path.name}", len(segments), "sign") as bar:
                for segment in label_segments(self._recognizer, path, video, track, segments):
                    yield segment
                    bar.update()

    def _open_recording(self, path: Path) -> VideoFile | KeypointRecording:
        if not is_keypoint_file(path):
            return VideoFile(path)
        recording = open_keypoint_recording(path, self._fps)
        if any(part.run.modality.requires_frames for part in self._recognizer.parts):
            recording.iterate_frames()  # Raises the error that names the cause.
        recording.require_fps()
        return recording

    def _open_track(
        self, video: VideoFile | KeypointRecording, keypoints: Path | None
    ) -> contextlib.AbstractContextManager[SignerTrack]:
        file: KeypointFile
        if isinstance(video, KeypointRecording):
            file = video.file
        elif keypoints:
            file = open_keypoints(keypoints, video.path)
        else:
            self._warn_about_extractor(self._recognizer.extractor.name)
            return extract_signer_track(video, self._recognizer.extractor)
        self._warn_about_extractor(file.extractor)
        if (frame_count := len(video.get_timestamps())) != len(file.detections):
            raise UserError(
                f"{video}: has {frame_count} frames, but its keypoints in {file.path} have "
                f"{len(file.detections)}"
            )
        with prefix_errors(file.path):
            return contextlib.nullcontext(SignerTrack.from_detections(file.detections))

    def _warn_about_extractor(self, name: str) -> None:
        if self._reads_keypoints:
            self._recognizer.warn_about_extractor(name)


def _locate_interval(video: Video, start: float, end: float) -> SegmentFrames:
    """Return the frames of a user's segment. One that is shorter than a frame gets one."""
    times = video.get_timestamps()
    duration = times[-1] + 1 / video.fps
    if start >= duration or end <= 0:
        raise UserError(
            f"{video}: lasts {duration:.2f} s, and has no segment from {start:g} s to {end:g} s"
        )
    check_clip_duration(video, end - start)
    frames = find_frames_between(times, start, end)
    first = min(frames.start, len(times) - 1)
    return SegmentFrames(start, end, range(first, max(first + 1, frames.stop)))


def _find_segments(video: Video, track: SignerTrack) -> list[SegmentFrames]:
    times = video.get_timestamps()
    duration = times[-1] + 1 / video.fps
    if not track.has_shoulders():
        raise UserError(
            f"{video}: no frame has keypoints for both shoulders, which finding the signs needs. "
            "Mark the signs in ELAN, and pass that file with --segments"
        )
    signs = find_signs(track.read_keypoints, np.array(times))
    segments = []
    for index, (start, end) in enumerate(signs):
        gap_before = start - signs[index - 1][1] if index else np.inf
        gap_after = signs[index + 1][0] - end if index + 1 < len(signs) else np.inf
        clip_start = start - _get_context_seconds(gap_before)
        clip_end = end + _get_context_seconds(gap_after)
        frames = _locate_interval(video, clip_start, clip_end).frames
        segments.append(SegmentFrames(round(start, 3), round(min(end, duration), 3), frames))
    return segments


def _get_context_seconds(gap_seconds: float) -> float:
    return min(_REST_CONTEXT_SECONDS, gap_seconds / 2 - _TRANSITION_SECONDS)
