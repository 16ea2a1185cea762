"""The signer's keypoints throughout a recording, read in chunks so that memory stays constant."""

import contextlib
import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from sldisent.keypoints.files import Keypoints, convert_keypoints
from sldisent.keypoints.person_tracking import Detections, select_recording_signer, track_people
from sldisent.keypoints.wholebody import KEYPOINT_COUNT, MIN_CONFIDENCE, SHOULDERS

CHUNK_SAMPLES = 200


class SignerTrack:
    """The keypoints of one person, selected from the detections of a recording.

    Args:
        load_chunk: Returns the detections of the `CHUNK_SAMPLES` samples with a chunk index.
        sample_count: The number of samples in all chunks.
        frame_step: The number of frames from one sample to the next.
    """

    def __init__(
        self, load_chunk: Callable[[int], Detections], sample_count: int, frame_step: int = 1
    ) -> None:
        self._load_chunk = load_chunk
        self._sample_count = sample_count
        self._frame_step = frame_step
        self._read_chunk = functools.lru_cache(maxsize=4)(self._gather_chunk)
        self._chunk_count = math.ceil(sample_count / CHUNK_SAMPLES)
        indices = range(self._chunk_count)
        self._tracks = None
        if any(load_chunk(index).shape[1] > 1 for index in indices):
            self._tracks = select_recording_signer([track_people(load_chunk(i)) for i in indices])

    @classmethod
    def from_detections(cls, detections: Detections) -> "SignerTrack":
        """Return the track in `detections`, which may be memory-mapped."""

        def load_chunk(index: int) -> Detections:
            _release_mapped_pages(detections)
            return detections[index * CHUNK_SAMPLES : (index + 1) * CHUNK_SAMPLES]

        return cls(load_chunk, len(detections))

    def read_keypoints(self, frames: range) -> Keypoints:
        """Return the keypoints of `frames`. Those between two samples are interpolated."""
        positions = np.minimum(np.array(frames) / self._frame_step, self._sample_count - 1)
        first = int(positions[0]) // CHUNK_SAMPLES
        last = math.ceil(positions[-1]) // CHUNK_SAMPLES
        samples = np.concatenate([self._read_chunk(index) for index in range(first, last + 1)])
        positions -= first * CHUNK_SAMPLES
        if self._frame_step == 1:
            return samples[positions.astype(int)]
        return resample_keypoints(samples, positions)

    def has_shoulders(self) -> bool:
        """Return whether any frame has both shoulders."""
        chunks = map(self._read_chunk, range(self._chunk_count))
        return any((x[:, SHOULDERS, 2] >= MIN_CONFIDENCE).all(axis=1).any() for x in chunks)

    def _gather_chunk(self, index: int) -> Keypoints:
        detections = self._load_chunk(index)
        if self._tracks is not None:
            if (track := self._tracks[index]) is None:
                return np.zeros((len(detections), KEYPOINT_COUNT, 3), np.float32)
            detections = track.gather_keypoints(detections)
        return convert_keypoints(detections, "its keypoints")


def resample_keypoints(keypoints: Keypoints, positions: Float[np.ndarray, " samples"]) -> Keypoints:
    """Interpolate `keypoints` at frame `positions`; next to a missing point, take the nearest."""
    before = keypoints[np.floor(positions).astype(int)]
    after = keypoints[np.ceil(positions).astype(int)]
    weights = (positions % 1).astype(np.float32)[:, None, None]
    is_present = (before[..., 2:] > 0) & (after[..., 2:] > 0)
    return before + np.where(is_present, weights, weights.round()) * (after - before)


def _release_mapped_pages(array: np.ndarray) -> None:
    """Remove the pages of a read-only memory-mapped `array` from the resident set."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, mmap.mmap) and not array.flags.writeable:
        with contextlib.suppress(AttributeError):  # Windows has no madvise.
            base.madvise(mmap.MADV_DONTNEED)
