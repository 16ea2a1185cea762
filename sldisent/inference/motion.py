"""Whether a clip has enough motion to be a sign, from its keypoints or from its pixels."""

import cv2
import numpy as np
from jaxtyping import Bool, Float, UInt8
from numpy.lib.stride_tricks import sliding_window_view

from sldisent.keypoints.body import (
    MAX_SIGNING_DEPTH,
    Body,
    compute_median,
    find_detected_hands,
    mask_missing_points,
)
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import HANDS, WRISTS

# Lengths are in shoulder widths.
_MIN_RANGE = 0.3
_MIN_AMPLITUDE = 0.012
_MAX_VISIBLE_DEPTH = 1.2  # Below the neck. A lower wrist is often outside the frame.
_HAND_SIZE = 0.5
_STANDARD_ERROR_COUNT = 1.5
_FILTER_SECONDS = 0.2
_GRID_SIZE = 24
_MIN_INTENSITY_RANGE = 12  # Out of 255.

type _Tracks = Float[np.ndarray, "frames points 2"]


def has_hand_motion(keypoints: Keypoints, times: Float[np.ndarray, " frames"]) -> bool:
    """Return whether a hand in `keypoints`, with timestamps `times`, moves as in a sign.

    A large motion counts anywhere. A small one, such as that of the fingers alone, counts in the
    signing space if it is correlated over time, which an extractor's jitter is not.
    """
    body = Body.from_keypoints(keypoints)
    points = _normalise_points(keypoints, times, body)
    has_shoulders = not np.isnan(body.width)
    depths = body.compute_hand_depths()
    window = 2 * (int(np.searchsorted(times, times[0] + _FILTER_SECONDS)) // 2) + 1
    are_detected = find_detected_hands(keypoints)
    for side, is_detected in enumerate(are_detected):
        hand = _select_tracks(points[:, HANDS[side]], is_detected)
        wrist = points[:, WRISTS[side], None]
        wrist = _select_tracks(wrist, ~np.isnan(wrist[:, 0, 0]))
        if has_shoulders and (wrist[..., 1] < _MAX_VISIBLE_DEPTH).sum() <= window // 2:
            wrist = wrist[:0]
        if max(_measure_range(hand, window), _measure_range(wrist, window)) > _MIN_RANGE:
            return True
        is_raised = not has_shoulders or depths[side].min() < MAX_SIGNING_DEPTH
        if is_raised and _measure_amplitude(hand if are_detected.any() else wrist) > _MIN_AMPLITUDE:
            return True
    return False


def has_pixel_motion(frames: UInt8[np.ndarray, "time size size 3"]) -> bool:
    """Return whether a region of `frames` changes by more than noise and exposure explain."""
    if len(frames) < 2:  # A model that reads one frame has no evidence against motion.
        return True
    size = (_GRID_SIZE, _GRID_SIZE)
    cells = np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])
    changes = cells.astype(np.float32) - cells[0]
    changes -= np.median(changes, axis=(1, 2), keepdims=True)
    return bool(np.ptp(changes, axis=0).max() > _MIN_INTENSITY_RANGE)


def _normalise_points(
    keypoints: Keypoints, times: Float[np.ndarray, " frames"], body: Body
) -> _Tracks:
    """Return positions in shoulder widths from the neck, so that body sway is not hand motion."""
    points = mask_missing_points(keypoints)
    if np.isnan(body.width):
        hands = np.concatenate([points[:, hand] for hand in HANDS])
        sizes = np.fmax.reduce(hands, axis=1) - np.fmin.reduce(hands, axis=1)
        return points * _HAND_SIZE / (compute_median(np.linalg.norm(sizes, axis=1)) or np.nan)
    has_neck = ~np.isnan(body.neck[:, 0])
    neck = np.column_stack([np.interp(times, times[has_neck], x) for x in body.neck[has_neck].T])
    return (points - neck[:, None]) / body.width


def _select_tracks(points: _Tracks, is_selected: Bool[np.ndarray, " frames"]) -> _Tracks:
    """Return the frames `is_selected` of `points`, with each missing point at its mean offset."""
    points = points[is_selected]
    is_valid = ~np.isnan(points)
    means = np.nansum(points, axis=1, keepdims=True) / is_valid.sum(axis=1, keepdims=True).clip(1)
    offsets = points - means
    mean_offsets = np.nansum(offsets, axis=0) / is_valid.sum(axis=0).clip(1)
    return np.where(is_valid, points, means + mean_offsets)


def _measure_range(tracks: _Tracks, window: int) -> float:
    """Return the range of the centre of `tracks`, after a median filter of `window` frames."""
    if len(tracks) < 2:
        return 0.0
    window = min(window, 2 * (len(tracks) // 8) + 1)  # A longer window would erase a short track.
    # Importing SciPy for its median filter would add a fifth to the time of a prediction.
    padded = np.pad(tracks.mean(axis=1), ((window // 2,) * 2, (0, 0)), mode="reflect")
    centres = np.median(sliding_window_view(padded, window, axis=0), axis=-1)
    return float(np.linalg.norm(np.ptp(centres, axis=0)))


def _measure_amplitude(tracks: _Tracks) -> float:
    """Return a lower confidence bound on the RMS displacement of `tracks` without white noise.

    White noise adds to the variance, but not to the autocovariance at a lag of one frame.
    """
    if len(tracks) < 3:
        return 0.0
    offsets = tracks - tracks.mean(axis=0)
    variance = np.square(offsets).sum(axis=-1).mean()
    autocovariance = (offsets[1:] * offsets[:-1]).sum(axis=-1).mean()
    standard_error = variance / np.sqrt(len(tracks))
    return float(np.sqrt(max(0, autocovariance - _STANDARD_ERROR_COUNT * standard_error)))
