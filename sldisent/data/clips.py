"""Conversion of a video and its keypoints to compressed clips, for `prepare` and `predict`."""

import bisect
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from sldisent.data.resampling import TIME_RESOLUTION, compute_clip_times, resample_frame_indices
from sldisent.data.views import View, compute_cue_boxes
from sldisent.errors import UserError
from sldisent.io.video import DEFAULT_FPS, MAX_CLIP_SECONDS, Frame, Video
from sldisent.keypoints.alignment import KeypointAligner
from sldisent.keypoints.files import Keypoints, convert_keypoints
from sldisent.keypoints.laterality import correct_laterality
from sldisent.keypoints.recording import NO_FRAMES_MESSAGE, KeypointRecording
from sldisent.keypoints.wholebody import KEYPOINT_COUNT

_TOO_LONG_MESSAGE = (
    f"a clip is one sign, and may last at most {MAX_CLIP_SECONDS} s; `sldisent annotate` labels "
    "a recording of several signs"
)
_END_TOLERANCE_SECONDS = 1.0  # An end further past the video's suggests frames or milliseconds.


class Span(NamedTuple):
    """An interval of a video in seconds, with keypoints for each frame of it or of the video."""

    start: float | None
    end: float | None
    keypoints: Keypoints | None


@dataclass(frozen=True)
class Clip:
    """One sign. Positions are in pixels of the source video, whose size is `height` x `width`."""

    frames: Sequence[bytes]  # JPEG. Each is empty if the clip has only keypoints.
    times: Float[np.ndarray, " frames"]  # Seconds from the first frame.
    keypoints: Keypoints  # Zeros if there are none.
    boxes: Float[np.ndarray, "frames 4 3"]  # Of the cues; zeros in the full view.
    height: int
    width: int

    @classmethod
    def from_keypoints(
        cls, times: Float[np.ndarray, " frames"], keypoints: Keypoints, frame_shape: tuple[int, ...]
    ) -> "Clip":
        """Return a clip without frames. `frame_shape` is (0, 0) if it is unknown."""
        boxes = np.zeros((len(times), 4, 3), np.float32)
        return cls([b""] * len(times), times, keypoints, boxes, *frame_shape)

    @property
    def has_frames(self) -> bool:
        """Whether the clip has rendered frames, and not only keypoints."""
        return any(self.frames)

    def resample_frames(self, fps: float) -> "Clip":
        """Resample the clip to `fps`, so that the result does not depend on the source's rate."""
        indices = resample_frame_indices(self.times, fps)
        return replace(
            self,
            frames=[self.frames[index] for index in indices],
            times=(np.arange(len(indices)) / fps).astype(np.float32) if fps else self.times,
            keypoints=self.keypoints[indices],
            boxes=self.boxes[indices],
        )

    def slice_frames(self, indices: slice) -> "Clip":
        """Return the frames `indices` as a clip whose times start at 0."""
        return replace(
            self,
            frames=self.frames[indices],
            times=self.times[indices] - self.times[indices][0],
            keypoints=self.keypoints[indices],
            boxes=self.boxes[indices],
        )

    def picture(self, index: int) -> Frame:
        """Decode frame `index`."""
        if not self.has_frames:
            raise UserError(f"the clip {NO_FRAMES_MESSAGE}")
        frame = cv2.imdecode(np.frombuffer(self.frames[index], np.uint8), cv2.IMREAD_COLOR_RGB)
        if frame is None:
            raise UserError("a stored frame is damaged; prepare the data again")
        return frame


class _ClipBuilder:
    """Renders one clip from consecutive frames of `video`.

    The frames decide between the aligner's keypoint candidates only after the last one is decoded,
    so each candidate is rendered. There are two only if the video's pixels are not square.
    If `view` is None, nothing is rendered, and the frames only validate the keypoints.
    """

    def __init__(self, video: Video, keypoints: Keypoints | None, view: View | None) -> None:
        self._view = view
        self._aligner = None
        self._extent: tuple[int, ...] = ()
        self._times: list[float] = []
        self._boxes: list[Float[np.ndarray, "frames 4 3"] | None] = [None]
        if keypoints is not None:
            self._aligner = KeypointAligner(load_keypoints(keypoints), video)
        if view and view.needs_keypoints:
            if self._aligner is None:
                raise UserError("the cues view needs its keypoints")
            self._boxes = [_compute_boxes(points, video) for points in self._aligner.candidates]
        self._jpegs: list[list[bytes]] = [[] for _ in self._boxes]

    def add_frame(self, time: float, frame: Frame) -> None:
        index = len(self._times)
        self._times.append(time)
        if time - self._times[0] > MAX_CLIP_SECONDS:
            raise UserError(_TOO_LONG_MESSAGE)
        self._extent = frame.shape[:2]
        if self._aligner:
            self._aligner.add_frame(index, frame)
        if self._view is None:
            return
        parameters = [cv2.IMWRITE_JPEG_QUALITY, self._view.jpeg_quality]
        for boxes, jpegs in zip(self._boxes, self._jpegs, strict=True):
            image = self._view.render_frame(frame, None if boxes is None else boxes[index])
            _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), parameters)
            jpegs.append(jpeg.tobytes())

    def build_clip(self) -> Clip:
        times = compute_clip_times(np.array(self._times))
        index = 0
        keypoints = np.zeros((len(times), KEYPOINT_COUNT, 3), np.float32)
        if self._aligner:
            index = self._aligner.select_candidate(allow_uniform_scale=self._view is None)
            keypoints = self._aligner.candidates[index]
        if self._view is None:
            return Clip.from_keypoints(times, keypoints, self._extent)
        rendering_index = index if self._view.needs_keypoints else 0
        boxes = self._boxes[rendering_index]
        if boxes is None:
            boxes = np.zeros((len(times), 4, 3), np.float32)
        return Clip(self._jpegs[rendering_index], times, keypoints, boxes, *self._extent)


def load_keypoints(keypoints: Keypoints) -> Keypoints:
    """Return a finite copy of `keypoints`, which may be memory-mapped, with correct laterality."""
    return correct_laterality(convert_keypoints(keypoints, "its keypoints"))


def _compute_boxes(keypoints: Keypoints, video: Video) -> Float[np.ndarray, "frames 4 3"]:
    # Smoothing at one rate gives a copy at another frame rate the same boxes.
    indices = np.arange(len(keypoints))
    resampled = resample_frame_indices(indices / video.fps, DEFAULT_FPS)
    boxes = compute_cue_boxes(keypoints[resampled], DEFAULT_FPS, *video.frame_shape)
    return boxes.take(np.searchsorted(resampled, indices), axis=0, mode="clip")


@contextlib.contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix the message of a `UserError` with the name of `source`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def check_clip_duration(video: Video, seconds: float) -> None:
    """Raise `UserError` if `seconds` exceeds `MAX_CLIP_SECONDS`."""
    if seconds > MAX_CLIP_SECONDS:
        raise UserError(f"{video}: {_TOO_LONG_MESSAGE}")


def read_timed_keypoints(
    video: Video, keypoints: Keypoints | None, *, allow_uniform_scale: bool = False
) -> tuple[Float[np.ndarray, " frames"], Keypoints]:
    """Return the times and keypoints of `render_full_clip` without rendering any frame.

    `allow_uniform_scale` is that of `KeypointAligner.select_candidate`.
    """
    times = compute_clip_times(np.array(video.get_timestamps()))
    check_clip_duration(video, times[-1])
    if keypoints is None:
        return times, np.zeros((len(times), KEYPOINT_COUNT, 3), np.float32)
    with prefix_errors(video):
        _check_frame_count(len(times), keypoints)
        if isinstance(video, KeypointRecording):
            return times, load_keypoints(keypoints)
        aligner = KeypointAligner(correct_laterality(keypoints), video)
    indices = aligner.frame_indices
    for index, (_, frame) in zip(indices, video.iterate_frames(indices), strict=True):
        aligner.add_frame(index, frame)
    with prefix_errors(video):
        index = aligner.select_candidate(allow_uniform_scale=allow_uniform_scale)
    return times, aligner.candidates[index]


def render_full_clip(video: Video, keypoints: Keypoints | None, view: View | None) -> Clip:
    """Render all of `video` as one clip."""
    builder = None
    frame_count = 0
    # Frames beyond the keypoints are only counted, for the error message.
    for frame_count, (time, frame) in enumerate(video.iterate_frames(), 1):
        if keypoints is None or frame_count <= len(keypoints):
            with prefix_errors(video):
                builder = builder or _ClipBuilder(video, keypoints, view)
                builder.add_frame(time, frame)
    with prefix_errors(video):
        _check_frame_count(frame_count, keypoints)
        assert builder is not None  # A video has at least one frame.
        return builder.build_clip()


def cut_clips(
    video: Video, spans: Sequence[Span], view: View | None
) -> Iterator[tuple[int, Clip | UserError]]:
    """Yield each span's index and clip as soon as it ends. Only unfinished clips are in memory.

    An error in `video` is raised. An error in one span is yielded instead of its clip.
    The clips have no frames if `view` is None or `video` is a `KeypointRecording`.
    """
    if isinstance(video, KeypointRecording):
        for span_index, span in enumerate(spans):
            try:
                yield span_index, _cut_keypoint_clip(video, span)
            except UserError as error:
                yield span_index, error
        return
    if len(spans) == 1 and spans[0][:2] == (None, None):  # This needs no pass to find its frames.
        yield 0, render_full_clip(video, spans[0].keypoints, view)
        return
    is_selected = np.zeros(len(video.get_timestamps()), bool)
    pending: list[_Segment] = []
    for span_index, span in enumerate(spans):
        try:
            segment = _locate_span(span_index, span, video)
        except UserError as error:
            yield span_index, UserError(f"{video}: {error}")
        else:
            is_selected[segment.start : segment.stop] = True
            pending.append(segment)
    pending.sort(key=lambda segment: (segment.start, segment.span_index), reverse=True)
    indices = np.flatnonzero(is_selected).tolist()
    active: list[_Segment] = []
    builders: dict[int, _ClipBuilder] = {}
    for index, (time, frame) in zip(indices, video.iterate_frames(indices), strict=True):
        while pending and pending[-1].start == index:
            active.append(pending.pop())
        unfinished = []
        for segment in active:
            span_index = segment.span_index
            result: Clip | UserError
            try:
                if index == segment.start:
                    builders[span_index] = _ClipBuilder(video, segment.keypoints, view)
                builders[span_index].add_frame(time, frame)
                if index + 1 < segment.stop:
                    unfinished.append(segment)
                    continue
                result = builders[span_index].build_clip()
            except UserError as error:
                result = UserError(f"{video}: {error}")
            builders.pop(span_index, None)
            yield span_index, result
        active = unfinished


def _cut_keypoint_clip(recording: KeypointRecording, span: Span) -> Clip:
    if span.start or span.end:
        recording.require_fps()
    with prefix_errors(recording):
        segment = _locate_span(0, span, recording)
    times = compute_clip_times(np.array(recording.get_timestamps()[segment.start : segment.stop]))
    check_clip_duration(recording, times[-1])
    assert segment.keypoints is not None
    return Clip.from_keypoints(times, load_keypoints(segment.keypoints), recording.frame_shape)


def find_frames_between(times: list[float], start: float | None, end: float | None) -> range:
    """Return the indices of the frames from `start` seconds up to, but excluding, `end`."""
    return range(
        bisect.bisect_left(times, (start or 0) - TIME_RESOLUTION),
        bisect.bisect_left(times, (end or math.inf) - TIME_RESOLUTION),
    )


class _Segment(NamedTuple):
    """A span as frame indices, with the keypoints of those frames."""

    span_index: int
    start: int
    stop: int
    keypoints: Keypoints | None


def _locate_span(span_index: int, span: Span, video: Video) -> _Segment:
    times = video.get_timestamps()
    duration = times[-1] + 1 / video.fps
    frames = find_frames_between(times, span.start, span.end)
    end = span.end or duration
    if not frames or end > duration + _END_TOLERANCE_SECONDS:
        raise UserError(
            f"lasts {duration:.2f} s, and has no clip from {span.start or 0:g} s to {end:g} s"
        )
    keypoints = span.keypoints
    if keypoints is not None and len(keypoints) != len(frames):
        _check_frame_count(len(times), keypoints)
        keypoints = keypoints[frames.start : frames.stop]
    return _Segment(span_index, frames.start, frames.stop, keypoints)


def _check_frame_count(frame_count: int, keypoints: Keypoints | None) -> None:
    if keypoints is not None and len(keypoints) != frame_count:
        raise UserError(f"has {frame_count} frames, but its keypoints have {len(keypoints)}")
