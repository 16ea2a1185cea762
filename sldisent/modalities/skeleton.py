"""The skeleton modality: normalised, trimmed and interpolated keypoints."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from sldisent.data.clips import Clip, prefix_errors, read_timed_keypoints
from sldisent.data.resampling import resample_frame_indices
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.video import Video
from sldisent.keypoints.body import Body, check_person_detected, find_detected_hands
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.reaches import find_frames_between_reaches
from sldisent.keypoints.wholebody import MIN_CONFIDENCE, WRISTS
from sldisent.modalities.base import Modality, correct_clip_laterality
from sldisent.modalities.skeleton_augmentation import (
    SKELETON_MARGIN,
    SKELETON_STEPS,
    Gesture,
    mirror_skeleton,
    sample_gesture,
)
from sldisent.ops.padded_arrays import (
    AnyArray,
    Scalar,
    compute_nanmedian,
    convert_scalar,
    get_namespace,
    interpolate_gaps,
    is_statically_true,
    slice_frames,
    take_frames,
)

SKELETON_POINTS = np.r_[0:11, 91:133]  # Head and arms, left hand, right hand.
SKELETON_HANDS = (slice(11, 32), slice(32, 53))  # Indices into SKELETON_POINTS.
_MAX_BATCH_SIZE = 64
# Defaults for points that are missing in every frame: head, shoulders, elbows and wrists at rest.
_REST_POSE = np.array(
    [(0, -0.6)]
    + [
        (side * x, y)
        for x, y in ((0.1, -0.7), (0.25, -0.65), (0.5, 0), (0.6, 0.9), (0.5, 1.6))
        for side in (1, -1)
    ]
)
_MAX_RAISED_WRIST_DEPTH = 1.1  # In shoulder widths below the shoulders.


class Skeleton(NamedTuple):
    """Keypoints at even times: x and y in shoulder widths, and for a hand its presence."""

    points: Float[np.ndarray | Array, "48 53 3"]


class SkeletonSource(NamedTuple):
    """The origin of a `Skeleton` in its clip.

    Step `i` lies at the fractional index `positions[i]` into `frame_indices`, which are the clip's
    frames after trimming and resampling. `has_person` is false if none of them has a keypoint.
    """

    frame_indices: Int[AnyArray, " resampled"]
    positions: Float[AnyArray, " 48"]
    is_mirrored: Scalar
    has_person: Scalar


class SkeletonModality(Modality[Skeleton]):
    """Keypoints of the head, arms and hands. An example takes 15 kB."""

    config_keys = frozenset().union(
        ("data.frames", "data.fps", "data.trim_rest", "data.mirror_left_handed"),
        ("augment.time", "augment.mirror", "augment.shift", "augment.zoom"),
        ("augment.rotation", "augment.hide"),
    )
    input_names = ("points",)
    requires_frames = False

    def __init__(self, config: ConfigDict, view: View | None) -> None:
        super().__init__(config, view)
        if config.data.frames < 2:
            raise UserError("the skeleton backbone needs config.data.frames of 2 or more")

    @property
    def body_parts(self) -> tuple[str, ...]:
        # Elbows and wrists are one part, since either can be missing without a loss of accuracy.
        return ("nose", "shoulders", "arms", "hands", "signing hand")

    @property
    def max_batch_size(self) -> int:
        return _MAX_BATCH_SIZE

    def get_example_spec(self) -> Skeleton:
        spec: Any = jax.ShapeDtypeStruct((SKELETON_STEPS, len(SKELETON_POINTS), 3), np.float16)
        return Skeleton(spec)

    def preprocess_clip(self, clip: Clip, window_count: int = 1) -> list[Skeleton]:
        keypoints = correct_clip_laterality(clip).keypoints
        return [preprocess_skeleton(keypoints, clip.times, self.config.data)]

    def preprocess_video(
        self, video: Video, keypoints: Keypoints | None, window_count: int = 1
    ) -> list[Skeleton]:
        times, keypoints = read_timed_keypoints(video, keypoints, allow_uniform_scale=True)
        with prefix_errors(video):
            return [preprocess_skeleton(keypoints, times, self.config.data)]

    def augment_example(self, example: Skeleton, key: PRNGKeyArray | None) -> Gesture:
        points = jnp.asarray(example.points)
        return sample_gesture(points, self.config.data.frames, self.config.augment, key)

    def occlude_example(self, example: Skeleton, mask: Float[Array, "48 53"]) -> Skeleton:
        """Move the head and arm points under `mask` to rest, and hand points to the hand's centre.

        A hand keeps its offset from its wrist, so the arm determines its location and the fingers
        its shape. Its presence decreases in proportion to its masked points.
        """
        points = jnp.asarray(example.points, jnp.float32)
        body = points[:, : len(_REST_POSE)]
        shifts = mask[:, : len(_REST_POSE), None] * (_REST_POSE.astype(np.float32) - body[..., :2])
        parts = [body.at[..., :2].add(shifts)]
        for wrist, hand in zip(WRISTS, SKELETON_HANDS, strict=True):
            weights = mask[:, hand, None]
            coordinates = points[:, hand, :2]
            coordinates += weights * (coordinates.mean(axis=1, keepdims=True) - coordinates)
            presence = points[:, hand, 2:] * (1 - weights.mean(axis=1, keepdims=True))
            parts.append(jnp.concatenate([coordinates + shifts[:, wrist, None], presence], axis=-1))
        return Skeleton(jnp.concatenate(parts, axis=1))


def preprocess_skeleton(
    keypoints: Keypoints, times: Float[np.ndarray, " frames"], data: ConfigDict
) -> Skeleton:
    """Resample `keypoints` over the sign and its margins, in shoulder widths from the neck."""
    return compute_skeleton(keypoints, times, data)[0]


def compute_skeleton(
    keypoints: Keypoints, times: Float[AnyArray, " frames"], data: ConfigDict
) -> tuple[Skeleton, SkeletonSource]:
    """Return the result of `preprocess_skeleton` and its origin, for NumPy or JAX arrays.

    JAX arrays need 64-bit types, and may end in padding frames with `keypoints` 0 and `times` NaN.
    NumPy `keypoints` without a person raise `UserError`.
    """
    xp = get_namespace(keypoints)
    start = 0
    if data.trim_rest:
        sign = find_frames_between_reaches(keypoints, times)
        start = sign.start
        times = slice_frames(times, start, sign.stop, np.nan) - times[start]
    indices = resample_frame_indices(times, data.fps)
    frame_count = convert_scalar((indices >= 0).sum())
    indices = xp.where(indices >= 0, start + indices, -1)
    keypoints = take_frames(keypoints, indices, 0)
    has_person = (keypoints[..., 2] >= MIN_CONFIDENCE).any()
    if is_statically_true(~has_person):
        check_person_detected(keypoints)
    body = Body.from_keypoints(keypoints)
    points = _fill_missing_points(
        _normalise_coordinates(keypoints, body), find_detected_hands(keypoints)
    )

    first, last = body.find_signing_frames(frame_count) if data.trim_rest else (0, frame_count - 1)
    margin = SKELETON_MARGIN * (last - first)
    positions = xp.linspace(first - margin, last + margin, SKELETON_STEPS).clip(0, frame_count - 1)
    before = points[xp.floor(positions).astype(int)].clip(-100, 100)
    after = points[xp.ceil(positions).astype(int)].clip(-100, 100)
    points = before + (positions % 1)[:, None, None] * (after - before)
    is_mirrored = body.is_left_dominant() if data.mirror_left_handed else False
    if not is_statically_true(xp.logical_not(is_mirrored)):
        points = xp.where(is_mirrored, mirror_skeleton(points), points)
    source = SkeletonSource(indices, positions, is_mirrored, has_person)
    return Skeleton(points.astype(np.float16)), source


def _normalise_coordinates(keypoints: Keypoints, body: Body) -> Float[AnyArray, "frames 53 3"]:
    """Return the `SKELETON_POINTS` of `keypoints`, in shoulder widths from the neck."""
    xp = get_namespace(keypoints)
    centre = compute_nanmedian(body.neck)
    scale = body.width
    has_shoulders = ~xp.isnan(scale)
    if not is_statically_true(has_shoulders):  # The hands give the origin and the scale.
        rows = keypoints.reshape(-1, 3)
        is_confident = rows[:, 2:] >= MIN_CONFIDENCE
        deviation = rows[:, :2].std(axis=0, where=is_confident).mean()
        centre = xp.where(has_shoulders, centre, rows[:, :2].mean(axis=0, where=is_confident))
        scale = xp.where(has_shoulders, scale, xp.maximum(1.0, 4 * deviation))
    points = keypoints[:, SKELETON_POINTS]
    return xp.concatenate([(points[..., :2] - centre) / scale, points[..., 2:]], axis=-1)


def _fill_missing_points(
    points: Float[AnyArray, "frames 53 3"], is_hand_detected: Bool[AnyArray, "2 frames"]
) -> Float[AnyArray, "frames 53 3"]:
    """Interpolate `points`, and replace each hand's confidence with its presence."""
    xp = get_namespace(points)
    hands = xp.stack([points[:, hand] for hand in SKELETON_HANDS], axis=1)
    confidences = xp.where(is_hand_detected.T[..., None], hands[..., 2], 0)
    roots = xp.concatenate([hands[:, :, 0, :2], confidences[:, :, :1]], axis=-1)
    wrists = points[:, WRISTS[0] : WRISTS[1] + 1]
    wrists = xp.where(wrists[..., 2:] <= 0, roots, wrists)
    body = xp.concatenate([points[:, : WRISTS[0]], wrists], axis=1)
    coordinates = interpolate_gaps(body[..., :2], body[..., 2] > 0, _REST_POSE).astype(points.dtype)
    parts = [xp.concatenate([coordinates, body[..., 2:]], axis=-1)]
    for side, wrist in enumerate(WRISTS):
        # Extractors miss a hand far more often than a wrist, so interpolate relative to the wrist.
        anchor = coordinates[:, wrist, None]
        is_present = confidences[:, side] > 0
        hand = anchor + interpolate_gaps(hands[:, side, :, :2] - anchor, is_present, 0)
        is_interpolated = (anchor[..., 1] < _MAX_RAISED_WRIST_DEPTH) & is_present.any()
        presence = xp.where(is_present, 1, xp.where(is_interpolated, 0.5, 0))
        parts.append(xp.concatenate([hand, presence[..., None]], axis=-1).astype(points.dtype))
    return xp.concatenate(parts, axis=1)
