"""Keypoint files and arrays, converted to COCO-WholeBody order."""

import functools
import hashlib
import math
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Real

from sldisent.errors import UserError, format_truncated_list
from sldisent.io.documents import create_file_atomically
from sldisent.io.pickles import read_pickle
from sldisent.io.video import VideoFile
from sldisent.keypoints import holistic, numpy_files
from sldisent.keypoints.landmark_tables import TABLE_SUFFIXES, parse_part_name, read_landmark_table
from sldisent.keypoints.lookup import find_keypoint_file
from sldisent.keypoints.person_tracking import Detections, select_signer, track_people
from sldisent.keypoints.pose_files import read_openpose, read_pose
from sldisent.keypoints.wholebody import KEYPOINT_COUNT

type Keypoints = Float[np.ndarray, "frames 133 3"]  # x and y in video pixels, and a confidence.
type Extent = tuple[int, ...]  # Height and width in pixels.

_TEXT_KEYS = ("extractor", "digest")
_NUMBER_KEYS = ("fps", "width", "height")
_PICKLE_LOCK = threading.Lock()  # Prevents each thread from loading its own copy.


@dataclass(frozen=True)
class KeypointFile:
    """An opened keypoint file. A large NumPy array stays on disk until it is sliced.

    Attributes:
        path: The file.
        detections: The keypoints of every person in it.
        text_metadata: The text metadata: "extractor", and the "digest" of the video.
        fps: The frame rate that the file states; None if unknown.
        extent: The (height, width) of the frame, if the file states a size; otherwise None.
    """

    path: Path
    detections: Detections
    text_metadata: dict[str, str]
    fps: float | None = None
    extent: Extent | None = None

    @functools.cached_property
    def array(self) -> Real[np.ndarray, "frames 133 3"]:
        """The most active person of the whole file. For a clip's signer, use `detections`."""
        return _select_active_person(self.detections)

    @property
    def extractor(self) -> str:
        """The program that made the keypoints, such as "mediapipe"; "" if unknown."""
        return re.split(r"\W", self.text_metadata.get("extractor", "").lower())[0]

    def compute_digest(self) -> str:
        """Return the first 16 hexadecimal digits of the SHA-256 of `detections`."""
        return hashlib.sha256(np.ascontiguousarray(self.detections).data).hexdigest()[:16]


def convert_keypoints(array: np.ndarray, name: str, extent: Extent | None = None) -> Keypoints:
    """Convert a COCO-WholeBody or MediaPipe Holistic array to the signer's finite keypoints.

    Args:
        array: Any array that a keypoint file may hold.
        name: The source of `array`, for error messages.
        extent: The (height, width) of the video, which scales normalised MediaPipe coordinates.
    """
    with _wrap_errors(name):
        detections = _convert_array(array, lambda: extent)
    keypoints = np.array(select_signer(detections, name), np.float32)
    keypoints[~np.isfinite(keypoints).all(axis=-1)] = 0
    return keypoints


def wrap_keypoint_array(array: np.ndarray) -> KeypointFile:
    """Return `array`, which is any array that a keypoint file may hold, as an opened file."""
    name = "the keypoint array"
    with _wrap_errors(name):
        return _convert_arrays(Path(name), {"keypoints": array}, lambda: None)


def read_keypoints(path: Path, video: Path | None = None) -> Keypoints:
    """Load the signer's keypoints from `open_keypoints(path, video)`."""
    return convert_keypoints(open_keypoints(path, video).detections, str(path))


def open_keypoints(path: Path, video: Path | None = None) -> KeypointFile:
    """Open a keypoint file, or the keypoints of `video` in a directory or a .pkl file.

    `video` also gives the frame size, to which normalised coordinates are scaled.
    """
    if path.is_dir():
        path = find_keypoint_file(path, video)
    if not path.is_file():
        raise UserError(f"{path}: no such keypoint file")

    def read_extent() -> Extent | None:
        return VideoFile(video).frame_shape if video and video.is_file() else None

    with _wrap_errors(str(path)):
        numpy_files.check_file_size(path.stat().st_size)
    suffix = path.suffix.lower()
    clips = _load_pickled_clips(path) if suffix == ".pkl" else {}
    with _wrap_errors(str(path)):
        if suffix == ".pkl":
            if video is None or video.stem not in clips:
                raise UserError(f"has no clip named like {video or 'a video file'}")
            return _convert_arrays(path, {"keypoints": np.asarray(clips[video.stem])}, read_extent)
        if suffix == ".json":
            return KeypointFile(path, read_openpose(path), {"extractor": "openpose"})
        if suffix == ".pose":
            detections, extractor, fps, extent = read_pose(path, read_extent())
            _check_shape(detections)
            text_metadata = {"extractor": extractor}
            return KeypointFile(
                path, detections, text_metadata, _parse_positive_number(fps), extent
            )
        if suffix in TABLE_SUFFIXES:
            parts, metadata = read_landmark_table(path)
            arrays: dict[str, Any] = {**parts, **metadata}
        elif numpy_files.is_frame_sequence(path):
            arrays = {"keypoints": numpy_files.load_frame_sequence(path.parent)}
        else:
            arrays = numpy_files.load_arrays(path, _select_array_names)
        return _convert_arrays(path, arrays, read_extent)


def write_keypoints(path: Path, keypoints: Keypoints | Detections, **metadata: Any) -> None:
    """Write `keypoints` and `metadata` to the .npz file `path` atomically.

    Of several people, the most active is stored as "keypoints", and everybody as "all_people".
    """
    if keypoints.ndim == 4:
        if keypoints.shape[1] > 1:
            metadata["all_people"] = keypoints
        keypoints = _select_active_person(keypoints)
    with create_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, keypoints=keypoints, **metadata)


def _select_active_person(detections: Detections) -> Keypoints:
    if detections.shape[1] == 1:
        return detections[:, 0]
    return track_people(detections)[0].gather_keypoints(detections)


@contextmanager
def _wrap_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except OSError as error:
        raise UserError(f"{name}: {error.strerror or error}") from None


def _select_array_names(names: list[str]) -> list[str]:
    """Return the members of an .npz file that hold the keypoints and their metadata."""
    metadata_names = [name for name in names if name in (*_TEXT_KEYS, *_NUMBER_KEYS)]
    array_names = [name for name in names if name not in metadata_names]
    for name in ("all_people", "keypoints"):
        if name in names:
            return [name, *metadata_names]
    if len(array_names) == 1:
        return names
    if {"pose", *holistic.HAND_PARTS} <= set(map(parse_part_name, names)):
        return [*filter(parse_part_name, names), *metadata_names]
    raise UserError(
        f"has no array named 'keypoints', and {len(array_names)} others "
        f"({format_truncated_list(array_names)}); save the keypoints under that name"
    )


def _parse_positive_number(value: Any) -> float | None:
    array = np.asarray(value)
    if array.size == 1 and array.dtype.kind in "fiu" and 0 < array.item() < math.inf:
        return float(array.item())
    return None


def _convert_arrays(
    path: Path, arrays: Mapping[str, Any], read_extent: Callable[[], Extent | None]
) -> KeypointFile:
    """Convert one array, or one for each MediaPipe part, with the metadata in `arrays`."""
    text_metadata = {key: str(arrays[key]) for key in _TEXT_KEYS if key in arrays}
    fps, width, height = (_parse_positive_number(arrays.get(key)) for key in _NUMBER_KEYS)
    stated_extent = (round(height), round(width)) if height and width else None
    data = {
        key: array for key, array in arrays.items() if key not in (*text_metadata, *_NUMBER_KEYS)
    }
    if len(data) == 1 and path.suffix.lower() not in TABLE_SUFFIXES:
        (array,) = data.values()
        is_holistic = holistic.is_holistic_shape(array.shape)
        detections = _convert_array(array, lambda: stated_extent or read_extent())
    else:
        is_holistic = True
        parts = {str(parse_part_name(name)): array for name, array in data.items()}
        holistic.check_parts(parts)
        detections = holistic.convert_landmarks(parts, stated_extent or read_extent())[:, None]
    if is_holistic:
        text_metadata.setdefault("extractor", "mediapipe")
    extent = stated_extent and (read_extent() or stated_extent)
    if extent and stated_extent and extent != stated_extent:
        scale = np.array(
            [extent[1] / stated_extent[1], extent[0] / stated_extent[0], 1], np.float32
        )
        detections = detections * scale
    return KeypointFile(path, detections, text_metadata, fps, extent)


def _convert_array(array: np.ndarray, read_extent: Callable[[], Extent | None]) -> Detections:
    if array.ndim == 4 and array.shape[1] == 1:
        array = array[:, 0]
    if holistic.is_holistic_shape(array.shape) and len(array) and array.dtype.kind in "fiu":
        array = holistic.convert_landmarks(holistic.split_parts(array), read_extent())
    _check_shape(array)
    return array if array.ndim == 4 else array[:, None]


def _check_shape(array: np.ndarray) -> None:
    has_shape = array.ndim in (3, 4) and array.shape[-2:] == (KEYPOINT_COUNT, 3) and array.size
    if not has_shape or array.dtype.kind not in "fiu":
        raise UserError(
            f"keypoints must be numbers of shape (frames, 133, 3), not {array.dtype} "
            f"{array.shape}. MediaPipe Holistic's pose and hands are also accepted, with or "
            "without the face: (frames, 543 or 75, 2 to 4), or flat, as in (frames, 1662 or 258)"
        )


def _load_pickled_clips(path: Path) -> dict[str, Any]:
    with _PICKLE_LOCK:
        return _load_pickled_clips_cached(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=3)  # A corpus may have one file for each split.
def _load_pickled_clips_cached(path: Path, mtime_ns: int) -> dict[str, Any]:
    """Load the dictionary in which VKNet's release keeps a whole corpus."""
    clips = read_pickle(path)
    if not isinstance(clips, dict):
        raise UserError(f"{path}: is not a dictionary from clip names to keypoints")
    return clips
