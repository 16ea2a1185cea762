"""`KeypointRecording`: keypoints that stand in for a video."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sldisent.errors import UserError
from sldisent.io.video import DEFAULT_FPS, Frame
from sldisent.keypoints.files import KeypointFile, Keypoints, open_keypoints, wrap_keypoint_array
from sldisent.keypoints.holistic import is_normalised
from sldisent.keypoints.lookup import is_keypoint_file
from sldisent.keypoints.person_tracking import select_signer

__all__ = [
    "NO_FRAMES_MESSAGE",
    "KeypointRecording",
    "check_fps",
    "is_keypoint_file",
    "open_keypoint_recording",
]

NO_FRAMES_MESSAGE = (
    "has keypoints but no video frames, which this model needs. Give the video, or use a run of "
    "the skeleton backbone"
)
_MAX_SAMPLED_FRAMES = 256


@dataclass(frozen=True, eq=False)
class KeypointRecording:
    """A `Video` that has keypoints and no frames.

    Attributes:
        file: The keypoints of every person, and their metadata.
        stated_fps: The rate from the file or from the caller; None if neither gives one.
    """

    file: KeypointFile
    stated_fps: float | None
    is_keypoint_source = False

    def __str__(self) -> str:
        return str(self.file.path)

    @functools.cached_property
    def keypoints(self) -> Keypoints:
        """The signer's keypoints as stored, so possibly memory-mapped. See `convert_keypoints`."""
        return select_signer(self.file.detections, str(self))

    @property
    def fps(self) -> float:
        """`stated_fps`, or else `DEFAULT_FPS`. Call `require_fps` before using absolute times."""
        return self.stated_fps or DEFAULT_FPS

    @property
    def pixel_aspect_ratio(self) -> float:
        """1.0: x and y have the same unit."""
        return 1.0

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The height and width that the file states, or (0, 0)."""
        return self.file.extent or (0, 0)

    @property
    def estimated_duration(self) -> float:
        """The duration in seconds."""
        return len(self.file.detections) / self.fps

    def require_fps(self) -> None:
        """Raise `UserError` if `stated_fps` is None."""
        if self.stated_fps is None:
            raise UserError(
                f"{self}: states no frame rate, so times in seconds cannot be converted to frames. "
                "Pass --fps, or save the rate in an .npz file as `fps`"
            )

    def get_timestamps(self) -> list[float]:
        """Return the timestamp of every frame, in seconds."""
        return self._times

    @functools.cached_property
    def _times(self) -> list[float]:
        return [index / self.fps for index in range(len(self.file.detections))]

    def iterate_frames(self, indices: Sequence[int] | None = None) -> Iterator[tuple[float, Frame]]:
        """Raise `UserError` for any `indices`, since there are no frames."""
        raise UserError(f"{self}: {NO_FRAMES_MESSAGE}")


def open_keypoint_recording(
    source: str | os.PathLike | np.ndarray, fps: float | None = None
) -> KeypointRecording:
    """Open `source`, a keypoint file or array. `fps` applies if `source` states no frame rate."""
    check_fps(fps)
    if isinstance(source, str | os.PathLike):
        file = open_keypoints(Path(source))
    else:
        file = wrap_keypoint_array(np.asarray(source))
    stride = len(file.detections) // _MAX_SAMPLED_FRAMES + 1
    if is_normalised(np.nan_to_num(file.detections[::stride])):
        raise UserError(
            f"{file.path}: the keypoints lie between 0 and 1; they must be in pixels. Multiply x "
            "by the video's width and y by its height"
        )
    return KeypointRecording(file, file.fps or fps)


def check_fps(fps: float | None) -> None:
    """Raise `UserError` unless `fps` is None or a finite positive number."""
    if fps is not None and not 0 < fps < math.inf:
        raise UserError(f"fps must be a positive number, not {fps}")
