"""Video files, decoded by OpenCV's FFmpeg backend."""

import contextlib
import functools
import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, cast, runtime_checkable

import cv2
import numpy as np
from jaxtyping import UInt8

from sldisent.errors import UserError
from sldisent.io.containers import is_truncated, measure_duration, read_start_offset
from sldisent.io.files import list_files
from sldisent.io.workers import get_worker_cpu_count, raise_if_cancelled

type Frame = UInt8[np.ndarray, "height width 3"]  # RGB.

VIDEO_SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".dv", ".f4v", ".flv", ".gif", ".h264", ".h265", ".hevc", ".m2t"),
    *(".m2ts", ".m2v", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"),
    *(".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
)

DEFAULT_FPS = 25.0
MAX_SIDE = 8192
MAX_CLIP_SECONDS = 600
MAX_RECORDING_HOURS = 24
_MAX_RECORDING_SECONDS = 3600 * MAX_RECORDING_HOURS
_MAX_PLAUSIBLE_FPS = 500  # A higher nominal rate is the container's clock rate.
# Scaling to even dimensions leaves ratios such as 1280:1281. Anamorphic formats start at 16:15.
_SQUARE_PIXEL_TOLERANCE = 0.02

# Suppress FFmpeg's and OpenCV's logs: an unreadable file raises a UserError instead.
os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
# By default, OpenCV reports the end of the video after 4096 consecutive audio packets.
os.environ.setdefault("OPENCV_FFMPEG_READ_ATTEMPTS", str(2**30))


class Header(NamedTuple):
    """The stated properties of a video stream, after rotation. `frame_count` is 0 if unstated."""

    fps: float
    frame_count: float
    height: int
    width: int  # In square pixels.
    pixel_aspect_ratio: float

    @property
    def duration(self) -> float:
        """The stated duration in seconds. It can be that of a longer audio stream, or wrong."""
        return self.frame_count / self.fps


def _read_header(capture: cv2.VideoCapture) -> Header:
    numerator = capture.get(cv2.CAP_PROP_SAR_NUM)
    denominator = capture.get(cv2.CAP_PROP_SAR_DEN)
    ratio = numerator / denominator if numerator > 0 and denominator > 0 else 1.0
    if abs(ratio - 1) < _SQUARE_PIXEL_TOLERANCE:
        ratio = 1.0
    if capture.get(cv2.CAP_PROP_ORIENTATION_META) % 180 == 90:
        ratio = 1 / ratio
    return Header(
        fps=capture.get(cv2.CAP_PROP_FPS),
        frame_count=max(0, capture.get(cv2.CAP_PROP_FRAME_COUNT)),
        height=int(capture.get(cv2.CAP_PROP_FRAME_HEIGHT)),
        width=max(1, round(capture.get(cv2.CAP_PROP_FRAME_WIDTH) * ratio)),
        pixel_aspect_ratio=ratio,
    )


@dataclass(frozen=True)
class VideoFile:
    """A video on disk, decoded sequentially because seeks and frame counts are unreliable.

    Timestamps count from the start of the file's earliest stream, as in `ffmpeg -ss`.
    """

    path: Path
    is_keypoint_source: bool = False

    def __str__(self) -> str:
        return str(self.path)

    def open_capture(self) -> cv2.VideoCapture:
        """Return a capture at the first frame. Raise UserError if unreadable or over a limit."""
        if not self.path.is_file():
            raise UserError(f"{self.path}: no such video file")
        with _get_utf8_name(self.path) as name:
            capture = cv2.VideoCapture(
                name, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, get_worker_cpu_count()]
            )
        is_open = capture.isOpened() and capture.get(cv2.CAP_PROP_FPS) > 0
        # FFmpeg decodes a text file as an ANSI terminal animation.
        if not is_open or capture.get(cv2.CAP_PROP_FOURCC) == cv2.VideoWriter.fourcc(*"ansi"):
            raise UserError(f"{self.path}: cannot be read as a video")
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        header = _read_header(capture)
        if max(header.height, header.width) > MAX_SIDE:
            raise UserError(
                f"{self.path}: a video may be at most {MAX_SIDE} pixels wide and high; "
                f"got width={header.width}, height={header.height}"
            )
        if self._verify_duration(header, _MAX_RECORDING_SECONDS) > _MAX_RECORDING_SECONDS:
            raise UserError(
                f"{self.path}: a video may last at most {MAX_RECORDING_HOURS} hours; "
                f"got {header.duration / 3600:.1f} hours"
            )
        return capture

    def _verify_duration(self, header: Header, max_seconds: float) -> float:
        """Return `header.duration`, unless it exceeds `max_seconds` and the packets do not."""
        if header.duration <= max_seconds:
            return header.duration
        measured_seconds = measure_duration(self.path, max_seconds)
        return header.duration if measured_seconds > max_seconds else measured_seconds

    def compute_digest(self) -> str:
        """Return the first 16 hexadecimal digits of the file's SHA-256."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    @functools.cached_property
    def header(self) -> Header:
        """The stated properties of the video stream."""
        return _read_header(self.open_capture())

    @functools.cached_property
    def fps(self) -> float:
        """The mean frame rate. It is measured if the header has no frame count or a clock rate."""
        if self.header.frame_count and self.header.fps < _MAX_PLAUSIBLE_FPS:
            return self.header.fps
        times = self.get_timestamps()
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else self.header.fps

    @property
    def pixel_aspect_ratio(self) -> float:
        """The width of a stored pixel over its height, after rotation.

        Multiply an x coordinate in stored pixels by it to convert it to square pixels.
        """
        return self.header.pixel_aspect_ratio

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The height and width of the upright frames, in square pixels."""
        return self.header.height, self.header.width

    @functools.cached_property
    def estimated_duration(self) -> float:
        """The estimated duration, or 0. It exceeds `MAX_CLIP_SECONDS` only if the frames do."""
        return self._verify_duration(self.header, MAX_CLIP_SECONDS)

    @functools.cached_property
    def _start_offset(self) -> float:
        return read_start_offset(self.path)

    def _decode_frames(self) -> Iterator[tuple[float, cv2.VideoCapture]]:
        """Decode each frame, and yield its timestamp and the capture to retrieve it from."""
        capture = self.open_capture()
        header = _read_header(capture)
        interval = 1 / header.fps
        time = -interval  # From the start of the video stream.
        while capture.grab():
            raise_if_cancelled()
            timestamp = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            # Some containers have no timestamps, or none for the last frames.
            time = timestamp if timestamp > time else time + interval
            yield self._start_offset + time, capture
        if time < 0:
            raise UserError(f"{self.path}: has no frames")
        end = time + interval
        reaches_stated_end = 0 < header.duration <= end + interval / 2
        if not reaches_stated_end and is_truncated(self.path, end, interval):
            expected = f" of {header.duration:.2f} s" if header.duration else ""
            raise UserError(
                f"{self.path}: is cut off after {end:.2f} s{expected}; "
                "the file is truncated or corrupt"
            )

    def count_packets(self) -> int:
        """Return the number of stored frames, including hidden ones, without decoding them."""
        capture = self.open_capture()
        capture.set(cv2.CAP_PROP_FORMAT, -1)
        return sum(1 for _ in iter(capture.grab, False))

    def get_timestamps(self) -> list[float]:
        """Return the timestamp of every frame, in seconds."""
        return self._times

    @functools.cached_property
    def _times(self) -> list[float]:
        return [time for time, _ in self._decode_frames()]

    def iterate_frames(self, indices: Sequence[int] | None = None) -> Iterator[tuple[float, Frame]]:
        """Yield (timestamp, frame) for ascending `indices`, by default for all."""
        grabbed = self._decode_frames()
        if indices is not None:
            mask = np.bincount(np.array(indices, int)) > 0
            grabbed = itertools.compress(itertools.islice(grabbed, len(mask)), mask)
        for time, capture in grabbed:
            is_decoded, frame = capture.retrieve()
            if not is_decoded:
                raise UserError(f"{self.path}: the frame at {time:.2f} s cannot be decoded")
            if frame.shape[:2] != self.frame_shape:
                frame = cv2.resize(frame, self.frame_shape[::-1], interpolation=cv2.INTER_CUBIC)
            yield time, cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


@dataclass(frozen=True)
class VideoArray:
    """Frames in memory, with the interface of `VideoFile`."""

    pixels: UInt8[np.ndarray, "frames height width 3"]
    fps: float
    is_keypoint_source: bool = False

    def __post_init__(self) -> None:
        shape, dtype = self.pixels.shape, self.pixels.dtype
        if dtype != np.uint8 or len(shape) != 4 or shape[-1] != 3 or 0 in shape:
            raise UserError(
                f"a video must be a uint8 array (frames, height, width, 3), not {dtype} {shape}"
            )
        if not 0 < self.fps < np.inf:
            raise UserError(f"fps must be a positive number, not {self.fps}")

    def __str__(self) -> str:
        return "the video array"

    def get_timestamps(self) -> list[float]:
        """Return the timestamp of every frame, in seconds."""
        return [index / self.fps for index in range(len(self.pixels))]

    @property
    def pixel_aspect_ratio(self) -> float:
        """1.0: an array has square pixels."""
        return 1.0

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The height and width of the frames."""
        return self.pixels.shape[1:3]

    @property
    def estimated_duration(self) -> float:
        """The duration in seconds."""
        return len(self.pixels) / self.fps

    def iterate_frames(self, indices: Sequence[int] | None = None) -> Iterator[tuple[float, Frame]]:
        """Yield (timestamp in seconds, frame) for `indices`, by default for all frames."""
        if indices is None:
            indices = range(len(self.pixels))
        return ((index / self.fps, self.pixels[index]) for index in indices)


@runtime_checkable
class Video(Protocol):
    """A recording: a `VideoFile`, a `VideoArray`, or a `KeypointRecording`, which has no frames."""

    @property
    def fps(self) -> float:
        """The mean frame rate."""

    @property
    def pixel_aspect_ratio(self) -> float:
        """The width of a stored pixel over its height."""

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The height and width of the frames."""

    @property
    def estimated_duration(self) -> float:
        """The estimated duration in seconds, or 0."""

    @property
    def is_keypoint_source(self) -> bool:
        """Whether its keypoints were extracted from it, and so need no check against its pixels."""

    def get_timestamps(self) -> list[float]:
        """Return the timestamp of every frame, in seconds."""

    def iterate_frames(self, indices: Sequence[int] | None = None) -> Iterator[tuple[float, Frame]]:
        """Yield (timestamp, frame) for ascending `indices`, by default for all frames."""


def mark_as_keypoint_source[T](video: T) -> T:
    """Return `video`, if it has frames, with `is_keypoint_source` set."""
    if isinstance(video, VideoFile | VideoArray):
        return cast(T, replace(video, is_keypoint_source=True))
    return video


def open_video(video: str | os.PathLike | np.ndarray, fps: float) -> VideoFile | VideoArray:
    """Wrap `video`, a path or an array of frames. `fps` applies to an array only."""
    if isinstance(video, str | os.PathLike):
        return VideoFile(Path(video))
    return VideoArray(np.asarray(video), fps)


@contextlib.contextmanager
def _get_utf8_name(path: Path) -> Iterator[str]:
    """Yield a name for `path` that OpenCV accepts: it crashes on names that are not UTF-8."""
    name = str(path.absolute())  # FFmpeg parses a relative name with a colon as a protocol.
    if name == name.encode(errors="replace").decode():
        yield name
        return
    with tempfile.TemporaryDirectory() as directory:
        link = Path(directory, "video" + path.suffix.encode(errors="replace").decode())
        link.symlink_to(name)
        yield str(link)


def find_videos(paths: Iterable[str | os.PathLike]) -> list[Path]:
    """Return `paths`, with each directory replaced by the videos under it.

    A GIF with the same stem as another video in its directory is a preview, and is omitted.
    """
    videos = []
    for path in map(Path, paths):
        if not path.is_dir():
            videos.append(path)
            continue
        files = list_files(path, VIDEO_SUFFIXES)
        if not files:
            raise UserError(
                f"{path}: no videos in this folder (looked for {' '.join(VIDEO_SUFFIXES)})"
            )
        previews = {file.with_suffix(".gif") for file in files if file.suffix != ".gif"}
        videos += [file for file in files if file not in previews]
    return videos


def write_video(
    path: Path, frames: UInt8[np.ndarray, "frames height width 3"], fps: float, codec: str = "mp4v"
) -> None:
    """Write RGB `frames`. OpenCV's wheels encode MPEG-4 Part 2 and VP9 ("vp09"), but not H.264."""
    size = (frames.shape[2], frames.shape[1])
    with _get_utf8_name(path) as name:
        writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), fps, size)
    if not writer.isOpened():
        raise UserError(f"{path}: cannot write a video here")
    for frame in frames:
        writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
    writer.release()
    try:  # The writer does not report a full disk.
        is_complete = VideoFile(path).count_packets() == len(frames)
    except UserError:
        is_complete = False
    if not is_complete:
        raise UserError(f"{path}: could not be written completely; is the disk full?")
