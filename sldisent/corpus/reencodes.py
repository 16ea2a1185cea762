"""Detection of re-encoded copies of a video that keep its frames but not its bytes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float
from scipy.spatial import KDTree

from sldisent.errors import UserError
from sldisent.io.video import Frame, VideoFile

type Descriptor = Float[np.ndarray, " 65"]

_MAX_DESCRIPTOR_DISTANCE = 0.5
_DURATION_WEIGHT = 3.0  # Per second.
_NEIGHBOUR_COUNT = 6
_MAX_COMPARED_FRAMES = 250
_MIN_COMPARED_FRAMES = 8
# Repetitions by one signer in one studio (LSA64) reach 0.88, and a copy at x264 CRF 23 exceeds
# 0.99.
_MIN_MOTION_CORRELATION = 0.97


def compute_descriptor(video: VideoFile) -> Descriptor:
    """Return the standardised 8x8 thumbnail of the first frame of `video`, and its duration."""
    _, frame = next(iter(video.iterate_frames([0])))
    thumbnail = _compute_thumbnail(frame, 8).ravel()
    standardised = (thumbnail - thumbnail.mean()) / (thumbnail.std() + 1)
    return np.concatenate([standardised, [_DURATION_WEIGHT * video.estimated_duration]])


def find_reencoded_pairs(
    paths: Sequence[Path],
    descriptors: Sequence[Descriptor],
    should_compare: Callable[[int, int], bool],
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of `paths` that show the same motion, frame for frame.

    Only nearest neighbours by `descriptors` for which `should_compare` is true are decoded.
    """
    if len(paths) < 2:
        return
    _, neighbours = KDTree(descriptors).query(
        descriptors, _NEIGHBOUR_COUNT, distance_upper_bound=_MAX_DESCRIPTOR_DISTANCE
    )
    candidates = {
        (min(index, neighbour), max(index, neighbour))
        for index, row in enumerate(neighbours.tolist())
        for neighbour in row
        if neighbour not in (index, len(paths))  # KDTree pads with len(paths).
    }
    read_motion = functools.lru_cache(maxsize=128)(_read_motion)
    for first, second in sorted(candidates):
        if should_compare(first, second):
            motions = read_motion(paths[first]), read_motion(paths[second])
            if _compute_correlation(*motions) >= _MIN_MOTION_CORRELATION:
                yield first, second


def _read_motion(path: Path) -> Float[np.ndarray, "frames 32 32"]:
    """Return the differences of consecutive thumbnails, which cancel the static background."""
    frames = itertools.islice(VideoFile(path).iterate_frames(), _MAX_COMPARED_FRAMES)
    try:
        return np.diff([_compute_thumbnail(frame, 32) for _, frame in frames], axis=0)
    except UserError:  # `prepare` reports the error when it decodes the clip.
        return np.zeros((0, 32, 32), np.float32)


def _compute_correlation(
    first: Float[np.ndarray, "frames 32 32"], second: Float[np.ndarray, "other_frames 32 32"]
) -> float:
    """Return the median over frames with motion, so that a shared cut or fade cannot dominate."""
    if len(first) != len(second):
        return 0.0
    norms = np.linalg.norm(first, axis=(1, 2)) * np.linalg.norm(second, axis=(1, 2))
    if np.count_nonzero(norms) < _MIN_COMPARED_FRAMES:
        return 0.0
    has_motion = (norms > 0) & (norms >= np.median(norms))
    return float(np.median((first * second).sum(axis=(1, 2))[has_motion] / norms[has_motion]))


def _compute_thumbnail(frame: Frame, size: int) -> Float[np.ndarray, "size size"]:
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)
    return cv2.resize(grey, (size, size), interpolation=cv2.INTER_AREA)
