"""Tracks of the signer's body parts, and the signing interval and dominant hand that they give.

The arrays are NumPy's or JAX's. In JAX arrays, a padding frame has no confident point.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from sldisent.errors import UserError
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import ELBOWS, FACE, HANDS, MIN_CONFIDENCE, SHOULDERS, WRISTS
from sldisent.ops.padded_arrays import (
    AnyArray,
    Scalar,
    compute_nanmedian,
    convert_scalar,
    find_last_index,
    find_nearest_indices,
    get_namespace,
    slice_frames,
)

type Track = Float[np.ndarray, "frames 2"]  # x and y in pixels; NaN where the part is missing.

MIN_HAND_POINTS = 5
_HAND_OFFSET = 0.35  # From the wrist, as a fraction of the forearm's length.
_MIN_SEGMENT_FRACTION = 0.15  # Of the longest raised segment. A shorter one is a false detection.
_MIN_DOMINANCE_RATIO = 1.3
# Depths are in shoulder widths below the shoulders.
MAX_SIGNING_DEPTH = 0.9
_MIN_SIGNING_DEPTH_RANGE = 0.3
_RESTING_DEPTH = 1.4


@dataclass(frozen=True)
class Body:
    """Tracks of the signer's parts. `width` is the shoulder width, or NaN without shoulders."""

    width: float
    neck: Track
    face: Track
    hands: tuple[Track, Track]  # Left, right.

    @classmethod
    def from_keypoints(cls, keypoints: Keypoints) -> "Body":
        """Compute the tracks. An undetected hand is extrapolated from its elbow and wrist."""
        xp = get_namespace(keypoints)
        points = mask_missing_points(keypoints[:, : WRISTS[1] + 1])
        left, right = (points[:, shoulder] for shoulder in SHOULDERS)

        def track_hand(side: int) -> Track:
            wrist = points[:, WRISTS[side]]
            forearm = wrist - points[:, ELBOWS[side]]
            extrapolated = wrist + _HAND_OFFSET * xp.where(xp.isnan(forearm), 0, forearm)
            detected = _compute_box_centre(keypoints[:, HANDS[side]], MIN_HAND_POINTS)
            return xp.where(xp.isnan(detected), extrapolated, detected)

        return cls(
            width=compute_shoulder_width(keypoints),
            neck=(left + right) / 2,
            face=_compute_box_centre(keypoints[:, FACE], 1),
            hands=(track_hand(0), track_hand(1)),
        )

    def compute_hand_depths(self) -> Float[np.ndarray, "2 frames"]:
        """Return each hand's depth below the shoulders. A missing hand is at the resting depth."""
        xp = get_namespace(self.neck)
        depths = (xp.stack(self.hands)[..., 1] - compute_median(self.neck[:, 1])) / self.width
        return xp.fmin(depths, _RESTING_DEPTH)

    def find_signing_frames(self, frame_count: Scalar = None) -> tuple[int, int]:
        """Return the first and last frame with a hand in the signing space, or of the clip.

        `frame_count` is the number of frames before the padding, if there is any.
        """
        depths = self.compute_hand_depths().min(axis=0)
        if frame_count is not None:
            depths = slice_frames(depths, 0, frame_count, np.inf)
        is_raised = find_raised_frames(depths)
        return convert_scalar(is_raised.argmax()), find_last_index(is_raised)

    def is_left_dominant(self) -> bool:
        """Return whether the left hand is clearly higher and moves more than the right hand."""
        xp = get_namespace(self.neck)
        heights = _RESTING_DEPTH - self.compute_hand_depths()
        steps = xp.linalg.norm(xp.diff(xp.stack(self.hands), axis=1), axis=-1) / self.width
        is_raised = xp.minimum(heights[:, 1:], heights[:, :-1]) > 0
        path_lengths = xp.nansum(xp.where(is_raised, steps, 0), axis=1)
        left, right = heights.mean(axis=1) * (1 + path_lengths)
        return convert_scalar(left > _MIN_DOMINANCE_RATIO * right)


def compute_shoulder_width(keypoints: Keypoints) -> float:
    """Return the median distance between the shoulders, or NaN if it is unknown or 0."""
    xp = get_namespace(keypoints)
    left, right = (mask_missing_points(keypoints[:, shoulder]) for shoulder in SHOULDERS)
    width = compute_nanmedian(xp.linalg.norm(left - right, axis=-1))
    return convert_scalar(xp.where(width > 0, width, np.nan))


def find_raised_frames(depths: Float[AnyArray, " frames"]) -> Bool[AnyArray, " frames"]:
    """Return whether each of `depths` is in a segment in the signing space. Padding is infinite."""
    xp = get_namespace(depths)
    # A sign below MAX_SIGNING_DEPTH is still higher than the rest position.
    is_raised = depths <= xp.maximum(MAX_SIGNING_DEPTH, depths.min() + _MIN_SIGNING_DEPTH_RANGE)
    previous, following = find_nearest_indices(~is_raised)
    lengths = following - previous - 1
    return lengths >= _MIN_SEGMENT_FRACTION * lengths.max()


def find_detected_hands(keypoints: Keypoints) -> Bool[np.ndarray, "2 frames"]:
    """Return whether each hand has at least `MIN_HAND_POINTS` confident points in each frame."""
    confidences = get_namespace(keypoints).stack([keypoints[:, hand, 2] for hand in HANDS])
    return (confidences >= MIN_CONFIDENCE).sum(axis=-1) >= MIN_HAND_POINTS


def mask_missing_points(keypoints: Keypoints) -> Float[np.ndarray, "*points 2"]:
    """Return the coordinates, with NaN where the confidence is below `MIN_CONFIDENCE`."""
    xp = get_namespace(keypoints)
    return xp.where(keypoints[..., 2:] >= MIN_CONFIDENCE, keypoints[..., :2], np.nan)


def check_person_detected(keypoints: Keypoints) -> None:
    """Raise `UserError` if no point in `keypoints` is confident."""
    if not (keypoints[..., 2] >= MIN_CONFIDENCE).any():
        raise UserError(
            f"its keypoints show nobody: none has a confidence of {MIN_CONFIDENCE} or more. "
            "MediaPipe requires a visible head and shoulders; for other videos, use --view full "
            "and an RGB config"
        )


def compute_median(values: np.ndarray) -> float:
    """Return the median of the `values` that are not NaN, or NaN if there is none."""
    return convert_scalar(compute_nanmedian(values)) if values.shape[0] != 0 else np.nan


def _compute_box_centre(keypoints: Float[np.ndarray, "frames points 3"], min_points: int) -> Track:
    xp = get_namespace(keypoints)
    # With the points first, NumPy reduces over contiguous rows, which is several times faster.
    points = keypoints.transpose(1, 2, 0).copy()
    is_confident = points[:, 2:] >= MIN_CONFIDENCE
    lower = xp.where(is_confident, points[:, :2], np.inf).min(axis=0)
    upper = xp.where(is_confident, points[:, :2], -np.inf).max(axis=0)
    return ((xp.where(is_confident.sum(axis=0) >= min_points, lower, np.nan) + upper) / 2).T
