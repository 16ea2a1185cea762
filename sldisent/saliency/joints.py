"""Importance of a skeleton's joints over time, as Shapley values of (interval, part) cells."""

import numpy as np
from jaxtyping import Float

from sldisent.io.progress import create_progress_bar
from sldisent.keypoints.wholebody import ELBOWS, FACE, KEYPOINT_COUNT, SHOULDERS, WRISTS
from sldisent.modalities.skeleton import SKELETON_HANDS, SKELETON_POINTS, Skeleton, SkeletonSource
from sldisent.modalities.skeleton_augmentation import (
    SKELETON_MARGIN,
    SKELETON_STEPS,
    mirror_skeleton,
)
from sldisent.saliency.occlusion import Occluder

type CellMap = Float[np.ndarray, "intervals parts"]

_INTERVAL_COUNT = 8
_PERMUTATION_COUNT = 32
_FAST_PERMUTATION_COUNT = 6
# Indices into SKELETON_POINTS: the head, each arm up to the hand's root, and each finger.
_PARTS = [
    list(range(FACE.stop)),
    *map(list, zip(SHOULDERS, ELBOWS, WRISTS, [x.start for x in SKELETON_HANDS], strict=True)),
    *(list(range(i, i + 4)) for x in SKELETON_HANDS for i in range(x.start + 1, x.stop, 4)),
]
CELL_SHAPE = (_INTERVAL_COUNT, len(_PARTS))
# Only training reads the margins.
_MARGIN_STEPS = round(SKELETON_STEPS * SKELETON_MARGIN / (1 + 2 * SKELETON_MARGIN))
_SIGN_STEPS = np.arange(_MARGIN_STEPS, SKELETON_STEPS - _MARGIN_STEPS)
# Membership matrices, of shapes (intervals, steps) and (parts, points).
_INTERVAL_STEPS = np.array(
    [np.isin(np.arange(SKELETON_STEPS), x) for x in np.array_split(_SIGN_STEPS, _INTERVAL_COUNT)],
    np.float32,
)
_PART_POINTS = np.array([np.isin(np.arange(len(SKELETON_POINTS)), x) for x in _PARTS], np.float32)


def expand_cells(cells: Float[np.ndarray, "*masks intervals parts"]) -> Float[np.ndarray, "..."]:
    """Return the value of each step and point of a `Skeleton` in `cells`, and 0 in the margins."""
    return _INTERVAL_STEPS.T @ cells.astype(np.float32) @ _PART_POINTS


def compute_cell_importance(
    occluder: Occluder, skeleton: Skeleton, target: int, *, fast: bool
) -> CellMap:
    """Return each cell's contribution to the probability of class `target`.

    It is the mean drop when the cell is occluded, over random orders of occluding all cells (Castro
    et al. 2009). Occluding one cell alone would show nothing, because the others are redundant.
    `fast` uses fewer orders. Integrated gradients would not beat a random map in deletion.
    """
    permutation_count = _FAST_PERMUTATION_COUNT if fast else _PERMUTATION_COUNT
    rng = np.random.default_rng(0)
    importance = np.zeros(CELL_SHAPE)
    with create_progress_bar("explain", permutation_count, "permutation") as bar:
        for _ in range(permutation_count):
            ranks = rng.permutation(importance.size).reshape(CELL_SHAPE)
            masks = expand_cells(np.greater.outer(np.arange(importance.size + 1), ranks))
            probabilities = occluder.compute_masked_probabilities(skeleton, masks)[:, target]
            importance -= np.diff(probabilities)[ranks]
            bar.update()
    return importance / permutation_count


def map_cells_to_clip(
    cells: CellMap, source: SkeletonSource, frame_count: int
) -> Float[np.ndarray, "frames 133"]:
    """Distribute each of `cells` evenly over its joints and frames, among a clip's `frame_count`.

    This inverts the trimming, resampling and mirroring in `source`, and preserves the sum.
    """
    sizes = np.outer(_INTERVAL_STEPS.sum(axis=1), _PART_POINTS.sum(axis=1))
    steps = expand_cells(cells / sizes)
    if source.is_mirrored:
        steps = mirror_skeleton(steps[..., None])[..., -1]
    cumulative = np.cumsum(np.pad(steps, ((1, 0), (0, 0))), axis=0, dtype=float)
    step_edges = _locate_steps(np.arange(SKELETON_STEPS + 1) - 0.5, source)
    frame_edges = np.arange(frame_count + 1) - 0.5
    importance = np.zeros((frame_count, KEYPOINT_COUNT), np.float32)
    for point, column in zip(SKELETON_POINTS, cumulative.T, strict=True):
        importance[:, point] = np.diff(np.interp(frame_edges, step_edges, column))
    return importance


def find_sign_frames(source: SkeletonSource) -> range:
    """Return the frames of the clip that the network reads, given its `source`."""
    first, last = _locate_steps(_SIGN_STEPS[[0, -1]], source)
    return range(round(first), round(last) + 1)


def _locate_steps(steps: np.ndarray, source: SkeletonSource) -> Float[np.ndarray, " steps"]:
    """Return the fractional index among the clip's frames of each of the fractional `steps`."""
    positions = np.interp(steps, np.arange(SKELETON_STEPS), source.positions)
    return np.interp(positions, np.arange(len(source.frame_indices)), source.frame_indices)
