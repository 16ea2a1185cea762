"""Recognition of the segments of one recording, in batches."""

import itertools
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from sldisent.annotation.signer_track import SignerTrack
from sldisent.data.clips import prefix_errors
from sldisent.inference.prediction import Prediction, get_status
from sldisent.inference.recognizer import ClipInputs, Recognizer
from sldisent.inference.status import Status
from sldisent.io.storage_errors import wrap_write_errors
from sldisent.io.video import Video, VideoArray
from sldisent.keypoints.files import wrap_keypoint_array
from sldisent.keypoints.recording import KeypointRecording

_MAX_BATCH_SIZE = 16  # A small batch returns the first results sooner.


@dataclass(frozen=True)
class AnnotatedSegment:
    """One sign of the recording `video`, from `start` to `end` seconds.

    `heads` is as in `Recognizer.predict`, and `status` is `get_status` of it.
    """

    video: Path
    start: float
    end: float
    status: Status
    heads: dict[str, Prediction]


class SegmentFrames(NamedTuple):
    """A segment from `start` to `end` seconds, and the `frames` that the recognizer reads."""

    start: float
    end: float
    frames: range


def label_segments(
    recognizer: Recognizer,
    path: Path,
    video: Video,
    track: SignerTrack | None,
    segments: Sequence[SegmentFrames],
) -> Iterator[AnnotatedSegment]:
    """Yield the predictions of `recognizer` for `segments` of `video`, which are in time order.

    `path` is the file of `video`. `track` may be None if `recognizer` reads no keypoints.
    """
    modalities = [part.run.modality for part in recognizer.parts]
    if not any(modality.requires_keypoints for modality in modalities):
        track = None
    clips: Iterable[Video | None] = [None] * len(segments)
    # The frames tell whether keypoints are in stored or in square pixels.
    if video.pixel_aspect_ratio != 1 or any(modality.requires_frames for modality in modalities):
        clips = _cut_video(video, [segment.frames for segment in segments])

    def preprocess_segment(segment: SegmentFrames, clip: Video | None) -> ClipInputs:
        keypoints = track.read_keypoints(segment.frames) if track else None
        if clip is None:
            assert keypoints is not None
            clip = KeypointRecording(wrap_keypoint_array(keypoints), video.fps)
        with prefix_errors(f"{path}, {segment.start:.2f} s to {segment.end:.2f} s"):
            return recognizer.preprocess_clip(clip, keypoints)

    inputs = zip(segments, map(preprocess_segment, segments, clips), strict=True)
    for batch in itertools.batched(inputs, _MAX_BATCH_SIZE):
        predictions = recognizer.classify_clips([clip for _, clip in batch], _MAX_BATCH_SIZE)
        for (segment, _), heads in zip(batch, predictions, strict=True):
            yield AnnotatedSegment(path, segment.start, segment.end, get_status(heads), heads)


def _cut_video(video: Video, spans: Sequence[range]) -> Iterator[VideoArray]:
    """Yield the frames of each of `spans`, which are sorted by start, in one pass over `video`.

    The frames are in temporary files, since a few seconds at a high resolution take gigabytes.
    """
    indices = sorted({index for span in spans for index in span})
    pending = deque(spans)
    active: deque[tuple[range, IO[bytes]]] = deque()
    try:
        for index, (_, frame) in zip(indices, video.iterate_frames(indices), strict=True):
            with wrap_write_errors(Path(tempfile.gettempdir())):
                while pending and pending[0].start == index:
                    active.append((pending.popleft(), tempfile.TemporaryFile()))  # noqa: SIM115
                for span, file in active:
                    if index in span:
                        file.write(frame.tobytes())
                        file.flush()
            while active and active[0][0].stop <= index + 1:
                with active.popleft()[1] as file:
                    pixels = np.memmap(file, np.uint8, "r").reshape(-1, *frame.shape)
                yield VideoArray(pixels, video.fps, video.is_keypoint_source)
    finally:
        for _, file in active:
            file.close()
