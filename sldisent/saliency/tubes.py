"""AOSA's masks (Uchiyama et al. 2023, arXiv:2207.12859): patches that follow the optical flow."""

import itertools
from typing import NamedTuple

import cv2
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8
from scipy.ndimage import map_coordinates

# At 112 px, a stride of 8 and a patch of 16.
ANCHORS_PER_SIDE = 14
PATCH_FRACTION = 1 / 7
_NEIGHBOUR_COUNT = 3
_FLOW_SIZE = 112
_MIN_PATH_LENGTH = 1 / ANCHORS_PER_SIDE  # A shorter path is noise with a random direction.


class Tubes(NamedTuple):
    """Mask `i` is the union of the tubes `groups[i]`.

    `centres` are x and y as fractions of the frame, and NaN once a tube has left it.
    """

    centres: Float[np.ndarray, "tubes time 2"]
    groups: Int[np.ndarray, "tubes 4"]


def trace_tubes(frames: UInt8[np.ndarray, "time size size 3"]) -> Tubes:
    """Track a grid of anchors through `frames`, and group those with similar motion."""
    grey_frames = [
        cv2.resize(
            cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (_FLOW_SIZE,) * 2, interpolation=cv2.INTER_AREA
        )
        for frame in frames
    ]
    axis = (np.arange(ANCHORS_PER_SIDE) + 0.5) / ANCHORS_PER_SIDE
    anchors = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    # From the middle outwards, because in the first frame the hands rest or are out of sight.
    middle = len(grey_frames) // 2
    centres = np.stack(
        _track_anchors(anchors, grey_frames[middle::-1])[:0:-1]
        + _track_anchors(anchors, grey_frames[middle:]),
        axis=1,
    )

    steps = np.nan_to_num(np.diff(centres, axis=1)).reshape(len(centres), -1)
    steps[np.abs(steps).sum(axis=1) < _MIN_PATH_LENGTH] = 0
    directions = steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True), 1e-12)
    similarity = directions @ directions.T
    np.fill_diagonal(similarity, np.inf)
    # Static tubes are all equally similar, so distance breaks the tie.
    distance = np.linalg.norm(anchors[:, None] - anchors, axis=-1)
    return Tubes(centres, np.lexsort((distance, -similarity))[:, : 1 + _NEIGHBOUR_COUNT])


def _track_anchors(
    anchors: Float[np.ndarray, "tubes 2"], grey_frames: list[np.ndarray]
) -> list[np.ndarray]:
    path = [anchors]
    for before, after in itertools.pairwise(grey_frames):
        flow = cv2.calcOpticalFlowFarneback(before, after, np.empty(0), 0.5, 3, 15, 3, 5, 1.2, 0)
        rows_and_columns = np.nan_to_num(path[-1][:, ::-1].T) * _FLOW_SIZE - 0.5
        shift = [
            map_coordinates(flow[..., i], rows_and_columns, order=1, mode="nearest") for i in (0, 1)
        ]
        moved = path[-1] + np.transpose(shift) / _FLOW_SIZE
        path.append(
            np.where(((moved >= 0) & (moved <= 1)).all(axis=1, keepdims=True), moved, np.nan)
        )
    return path


def sample_random_map(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return a random static map of `shape` on the anchor grid. Per-pixel masks would be noise."""
    cells = np.arange(shape[-1]) * ANCHORS_PER_SIDE // shape[-1]
    return np.broadcast_to(rng.random((ANCHORS_PER_SIDE,) * 2)[cells][:, cells], shape)


def render_tube_mask(
    centres: Float[Array, "tubes time 2"], size: int
) -> Float[Array, "time size size"]:
    """Return a mask of `size` pixels that is 1 under any of the tubes at `centres`."""
    inside = jnp.abs((jnp.arange(size) + 0.5) / size - centres[..., None]) < PATCH_FRACTION / 2
    return (inside[:, :, 1, :, None] & inside[:, :, 0, None, :]).any(axis=0).astype(jnp.float32)
