"""Conversion of MediaPipe Holistic landmarks to COCO-WholeBody keypoints."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float, Real

from sldisent.errors import UserError
from sldisent.keypoints import wholebody

# By part name. The values are x, y, and optionally depth and visibility; NaN or 0 if missing.
type Landmarks = Mapping[str, Real[np.ndarray, "frames points values"]]

HAND_PARTS = ("left_hand", "right_hand")
POINT_COUNTS = {"pose": 33, "face": 478, "left_hand": 21, "right_hand": 21}
CONVERSION_HINT = (
    "Convert it to an array of shape (frames, 133, 3) in COCO-WholeBody order, with x and y in "
    "pixels and a confidence"
)
_POSE_INDICES = [0, 2, 5, 7, 8, *range(11, 17), *range(23, 29)]  # Of COCO's 17 body points.
_MAX_SAMPLE_FRAMES = 128
# The (points, values) of each part, by the number of values in a frame. The face mesh has 478
# points with irises, and only the pose has a visibility in the most common layout.
_PART_SHAPES = {
    33 * pose_values + (face_points + 42) * values: {
        "pose": (33, pose_values),
        **({"face": (face_points, values)} if face_points else {}),
        **dict.fromkeys(HAND_PARTS, (21, values)),
    }
    for face_points in (0, 468, 478)
    for pose_values, values in ((2, 2), (3, 3), (4, 3), (4, 4))
}


def is_holistic_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is (frames, values) or (frames, points, values) of Holistic."""
    if len(shape) == 3:
        return shape[1] in (75, 543, 553) and shape[2] in (2, 3, 4)
    return len(shape) == 2 and shape[1] in _PART_SHAPES


def is_normalised(keypoints: Float[np.ndarray, "*leading 133 3"]) -> bool:
    """Return whether the coordinates are fractions of the frame size rather than pixels."""
    coordinates = keypoints[keypoints[..., 2] > 0][:, :2]
    return bool(
        len(coordinates) and np.median(np.abs(coordinates)) < wholebody.MAX_NORMALISED_COORDINATE
    )


def split_parts(array: Real[np.ndarray, "frames ..."]) -> Landmarks:
    """Split an array of a Holistic shape, in the order of parts that forms a human body.

    The left hand is assumed to precede the right; hands are assigned to wrists later.
    """
    flat = array.reshape(len(array), -1)
    non_empty = np.flatnonzero(np.fmax.reduce(flat, axis=1) > 0)
    orders = list(_iterate_part_orders(flat.shape[1]))
    if not len(non_empty):
        return _slice_parts(flat, orders[0])
    stride = math.ceil(len(non_empty) / _MAX_SAMPLE_FRAMES)
    sample = flat[non_empty[::stride]].astype(np.float32)
    candidates = [_slice_parts(sample, order) for order in orders]
    scores = np.array([_score_anatomy(parts) for parts in candidates])
    best, *ties = np.flatnonzero(scores >= scores.max() - 1e-3)
    best_keypoints = _gather_points(candidates[best])
    if scores[best] <= 0 or any(
        not np.array_equal(_gather_points(candidates[index]), best_keypoints) for index in ties
    ):
        raise UserError(
            f"shape {array.shape} is that of MediaPipe Holistic, but the order of pose, face and "
            f"hands cannot be determined from the coordinates. {CONVERSION_HINT}"
        )
    return _slice_parts(flat, orders[best])


def _iterate_part_orders(value_count: int) -> Iterator[tuple[str, ...]]:
    for order in itertools.permutations(_PART_SHAPES[value_count]):
        if order.index("left_hand") < order.index("right_hand"):
            yield order


def _slice_parts(flat: Real[np.ndarray, "frames values"], order: tuple[str, ...]) -> Landmarks:
    shapes = [_PART_SHAPES[flat.shape[1]][part] for part in order]
    blocks = np.split(flat, np.cumsum(np.prod(shapes, axis=1))[:-1], axis=1)
    return {
        part: block.reshape(len(flat), *shape)
        for part, block, shape in zip(order, blocks, shapes, strict=True)
    }


def _mask_missing(points: Real[np.ndarray, "frames points values"]) -> np.ndarray:
    """Return x and y, with NaN for the points that are not finite or are at the reference."""
    coordinates = points[..., :2].astype(np.float32)
    present = np.isfinite(coordinates).all(axis=-1) & coordinates.any(axis=-1)
    return np.where(present[..., None], coordinates, np.nan)


def _score_anatomy(parts: Landmarks) -> float:
    """Return the evidence that `parts` are correctly named; 0 or less if they form no body.

    Each part adds to the score in frames where it is attached to the pose, subtracts from it
    where it is not, and is neutral where it is missing. Distances are in shoulder widths.
    """
    pose = _mask_missing(parts["pose"])
    width = np.linalg.norm(pose[:, 11] - pose[:, 12], axis=-1)
    has_pose = (width > 0) & np.isfinite(pose[:, 0, 0])
    if not has_pose.any():
        return 0.0

    def measure_distances(points: np.ndarray, reference: np.ndarray) -> np.ndarray:
        distances = np.linalg.norm(points - reference[:, None], axis=-1)
        return distances[has_pose] / width[has_pose, None]

    nose = pose[:, 0]
    is_distorted = (measure_distances(pose[:, [2, 5]], nose) > 0.8).any(axis=1)
    is_distorted |= (measure_distances(pose[:, [11, 12]], nose) > 3).any(axis=1)
    if is_distorted.mean() > 0.5:
        return 0.0
    score = np.where(is_distorted, 0.0, 4.0)
    if "face" in parts:
        radii = measure_distances(_mask_missing(parts["face"]), nose)
        is_missing = np.isnan(radii)
        is_detached = (radii > 1.2).any(axis=1)
        # A complete mesh outweighs two hands, which a wrong order could cut from the mesh.
        conditions = [is_missing.all(axis=1), is_detached, is_missing.any(axis=1)]
        score += np.select(conditions, [0, -1, 0.1], 3)
    for part in HAND_PARTS:
        hand = _mask_missing(parts[part])
        length = measure_distances(hand, hand[:, 0]).max(axis=1)  # NaN if incomplete.
        gap = np.fmin.reduce(measure_distances(pose[:, [15, 16]], hand[:, 0]), axis=1)
        gap = np.nan_to_num(gap, nan=0.5)
        is_missing = np.isnan(hand[has_pose]).all(axis=(1, 2))
        is_attached = (length < 2) & (gap < 1)
        score += np.select([is_missing, is_attached], [0, 0.2 + np.exp(-gap / 0.1)], -1)
    return float(score.sum() / len(pose))


def _gather_points(parts: Landmarks) -> Float[np.ndarray, "frames 133 3"]:
    """Return the points in COCO-WholeBody order, in the units of `parts`."""
    keypoints = np.zeros((len(parts["pose"]), wholebody.KEYPOINT_COUNT, 3), np.float32)
    for part, source, target in (
        ("pose", _POSE_INDICES, slice(0, len(_POSE_INDICES))),
        ("face", list(wholebody.MEDIAPIPE_LIPS), wholebody.LIPS),
        ("left_hand", list(range(21)), wholebody.HANDS[0]),
        ("right_hand", list(range(21)), wholebody.HANDS[1]),
    ):
        if part not in parts:
            continue
        points = parts[part][:, source]
        coordinates = _mask_missing(points)
        # MediaPipe leaves the visibility of the face and the hands at 0.
        has_visibility = _has_visibility(points)
        confidence = np.nan_to_num(points[..., 3]) if has_visibility else np.ones(points.shape[:2])
        values = np.dstack([coordinates, confidence])
        keypoints[:, target] = np.where(np.isnan(coordinates[..., :1]), 0, values)
    return keypoints


def _has_visibility(points: Real[np.ndarray, "frames points values"]) -> bool:
    return bool((points[..., 3:] > 0).any())


def check_parts(parts: Landmarks) -> None:
    """Raise a UserError unless `parts` has the pose, and Holistic's shape for each part."""
    if "pose" not in parts:
        raise UserError("has no pose landmarks; MediaPipe Holistic's pose and hands are required")
    for part, points in parts.items():
        point_counts = (468, 478) if part == "face" else (POINT_COUNTS[part],)
        shapes = itertools.product(parts["pose"].shape[:1], point_counts, (2, 3, 4))
        if points.shape not in shapes or not points.size or points.dtype.kind not in "fiu":
            raise UserError(
                f"{part} is {points.dtype} {points.shape}; expected numbers of shape (frames, "
                f"{point_counts[0]}, 2 to 4), with the same frames for each part"
            )


def convert_landmarks(
    parts: Landmarks, extent: tuple[int, ...] | None
) -> Float[np.ndarray, "frames 133 3"]:
    """Convert `parts` to keypoints. Normalised coordinates are scaled by `extent`.

    Args:
        parts: Landmarks, which must include the pose.
        extent: The (height, width) of the video in pixels; None if unknown.
    """
    keypoints = _gather_points(parts)
    nose = keypoints[keypoints[:, 0, 2] > 0, 0, :2]
    if len(nose) and np.median(nose, axis=0).min() <= 0:
        raise UserError(
            "the nose has negative coordinates, as in world landmarks or landmarks centred on the "
            f"body; image coordinates are required. {CONVERSION_HINT}"
        )
    if is_normalised(keypoints):
        if extent is None:
            raise UserError(
                "the coordinates are normalised to [0, 1] and the frame size is unknown. Give the "
                "video, or store `width` and `height` in the file, or multiply x and y by them"
            )
        keypoints[..., :2] *= extent[1], extent[0]
    if extent and not _has_visibility(parts["pose"]):
        # The pose model extrapolates points outside the frame, and gives them a low visibility.
        body = keypoints[:, : len(_POSE_INDICES)]
        is_outside = (body[..., :2] < 0) | (body[..., :2] > (extent[1], extent[0]))
        body[is_outside.any(axis=-1), 2] = 0
    return keypoints
