"""The segmenter's input: positions, shapes and speeds of both hands, at a fixed rate."""

import numpy as np
import scipy
from jaxtyping import Bool, Float

from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import ELBOWS, HANDS, MIN_CONFIDENCE, SHOULDERS, WRISTS

FEATURE_RATE = 25  # In Hz.
_BODY_FILTER_SECONDS = 1.0
# The root, the five fingertips, and the knuckles of the index and little fingers.
_HAND_POINTS = np.array([0, 4, 8, 12, 16, 20, 5, 17])
# Lengths are in shoulder widths, from the neck.
_RESTING_WRIST = (0.5, 1.7)
_RESTING_ELBOW = (0.65, 0.95)
_MAX_OFFSET = 1.7
_MAX_HAND_SIZE = 0.8
_MAX_GAP_SECONDS = 0.2  # A wrist that is missing for longer is at rest, outside the frame.
_MIN_SPEED = 0.01  # Per frame. Slower motion is of the order of an extractor's jitter.
_WRIST_CENTRE = (0.3, 0.8)  # It centres the wrist's features, and `_SHAPE_SCALE` scales the hand's.
_SHAPE_SCALE = 3
_SHAPE_COLUMNS = slice(6, 4 + 2 * len(_HAND_POINTS))
_MIN_RESTING_DEPTH = 1.15
_MAX_SIGNING_DEPTH = 0.7
_MAX_STILL_RANGE = 0.08
_MIN_REST_SAMPLES = 21
_MAX_HOLD_SAMPLES = 51

type _Series = Float[np.ndarray, "frames channels"]
type _Times = Float[np.ndarray, " frames"]


def compute_features(
    keypoints: Keypoints, times: _Times, sample_times: Float[np.ndarray, " samples"]
) -> Float[np.ndarray, "samples features"]:
    """Return the features of `keypoints`, whose timestamps are `times`, at `sample_times`.

    The first half of the features describes the left arm. The second half describes the right arm
    in mirrored coordinates, so swapping the halves mirrors the signer.
    """
    shoulders = _mask_points(keypoints[:, SHOULDERS])
    widths = np.linalg.norm(shoulders[:, 0] - shoulders[:, 1], axis=-1)
    body = np.column_stack([shoulders.mean(axis=1), np.where(widths > 0, widths, np.nan)])
    body = _interpolate_series(body, times, times, default=np.nan)
    window = 2 * (int(np.searchsorted(times, times[0] + _BODY_FILTER_SECONDS)) // 2) + 1
    body = np.column_stack([scipy.ndimage.median_filter(x, window, mode="mirror") for x in body.T])

    features = []
    for side, direction in enumerate((1, -1)):
        indices = [ELBOWS[side], WRISTS[side], *(HANDS[side].start + _HAND_POINTS)]
        points = (_mask_points(keypoints[:, indices]) - body[:, None, :2]) / body[:, None, 2:]
        features += _compute_arm_features(points * (direction, 1), times, sample_times)
    return np.column_stack(features).astype(np.float32)


def _compute_arm_features(
    points: Float[np.ndarray, "frames 10 2"], times: _Times, sample_times: _Times
) -> list[np.ndarray]:
    """Return the features of `points`: the elbow, the wrist and `_HAND_POINTS`."""
    points = points.clip(-2 * _MAX_OFFSET, 2 * _MAX_OFFSET)
    hand_root = points[:, 2]
    has_hand = ~np.isnan(hand_root[:, :1])
    wrist = np.where(has_hand, hand_root, points[:, 1])
    has_wrist = ~np.isnan(wrist[:, :1])
    gap_length = max(1, int(np.searchsorted(times, times[0] + _MAX_GAP_SECONDS)))
    wrist[scipy.ndimage.binary_opening(~has_wrist[:, 0], np.ones(gap_length))] = _RESTING_WRIST
    wrist = _interpolate_series(wrist, times, sample_times, _RESTING_WRIST)
    wrist = wrist.clip(-_MAX_OFFSET, _MAX_OFFSET)
    elbow = _interpolate_series(points[:, 0], times, sample_times, _RESTING_ELBOW)
    presence = _interpolate_series(np.hstack([has_hand, has_wrist]), times, sample_times)

    shape = (points[:, 3:] - hand_root[:, None]).reshape(len(points), -1)
    shape = _interpolate_series(shape, times, sample_times).clip(-_MAX_HAND_SIZE, _MAX_HAND_SIZE)
    # A long gap is not interpolated, so the features depend on nearby frames only.
    is_tracked = scipy.ndimage.maximum_filter1d(presence[:, :1], 7, axis=0) > 0
    shape = np.where(is_tracked, shape, 0)
    velocity = _differentiate_series(wrist)
    shape_velocity = _differentiate_series(shape)
    derivatives = (velocity, _differentiate_series(velocity), shape_velocity)
    speeds = [np.log1p(np.linalg.norm(x, axis=1) / _MIN_SPEED) / 2 for x in derivatives]
    # The factors give each feature a range of about 1.
    return [
        wrist - _WRIST_CENTRE,
        2 * (elbow - _RESTING_ELBOW).clip(-1, 1),
        presence - 0.5,
        _SHAPE_SCALE * shape,
        np.tanh(10 * velocity),
        *speeds,
    ]


def classify_by_height(
    features: Float[np.ndarray, "samples features"],
) -> tuple[Bool[np.ndarray, " samples"], Bool[np.ndarray, " samples"]]:
    """Return where the hands in `features` clearly rest, and where they clearly sign.

    They rest if both are below the signing space, or are low and still. They sign if one is high,
    unless it is still for longer than a sign is held.
    """
    is_resting = np.ones(len(features), bool)
    is_signing = np.zeros(len(features), bool)
    for arm in np.hsplit(features, 2):
        offsets = arm[:, _SHAPE_COLUMNS].reshape(len(arm), -1, 2) / _SHAPE_SCALE
        centres = arm[:, :2] + _WRIST_CENTRE + offsets.mean(axis=1)
        centres = scipy.ndimage.median_filter(centres, (5, 1), mode="nearest")
        is_high = centres[:, 1] < _MAX_SIGNING_DEPTH
        is_still = _find_still_samples(centres, _MIN_REST_SAMPLES)
        is_resting &= (centres[:, 1] > _MIN_RESTING_DEPTH) | (is_still & ~is_high)
        is_signing |= is_high & ~_find_still_samples(centres, _MAX_HOLD_SAMPLES)
    return is_resting, is_signing


def _find_still_samples(positions: _Series, window: int) -> Bool[np.ndarray, " samples"]:
    ranges = scipy.ndimage.morphological_gradient(positions, (window, 1)).max(axis=1)
    return scipy.ndimage.maximum_filter1d(ranges < _MAX_STILL_RANGE, window)


def _mask_points(points: np.ndarray) -> Float[np.ndarray, "frames points 2"]:
    points = points.astype(np.float32)
    is_valid = (points[..., 2] >= MIN_CONFIDENCE) & np.isfinite(points).all(axis=-1)
    return np.where(is_valid[..., None], points[..., :2], np.nan)


def _interpolate_series(
    series: _Series, times: _Times, sample_times: _Times, default: float | tuple[float, ...] = 0
) -> _Series:
    """Interpolate between the rows of `series` that have no NaN; without any, return `default`."""
    is_valid = ~np.isnan(series).any(axis=1)
    if not is_valid.any():
        return np.full((len(sample_times), series.shape[1]), default, float)
    valid_times = times[is_valid]
    return np.column_stack([np.interp(sample_times, valid_times, x) for x in series[is_valid].T])


def _differentiate_series(series: _Series) -> _Series:
    return np.diff(series, axis=0, prepend=series[:1])
