"""Detection of boundary artefacts, in NumPy or JAX arrays.

A boundary artefact is a hand movement that the start or end of a clip truncates, typically to
operate the camera. It is either separated from the sign by rest, or it ends outside the signing
space: far to the side or close to the camera.
"""

import numpy as np
from jaxtyping import Bool, Float

from sldisent.keypoints.body import (
    Body,
    find_detected_hands,
    find_raised_frames,
    mask_missing_points,
)
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import HANDS
from sldisent.ops.padded_arrays import (
    AnyArray,
    Scalar,
    compute_nanmedian,
    convert_scalar,
    find_last_index,
    find_nearest_indices,
    find_true_indices,
    get_namespace,
    interpolate_gaps,
    is_statically_true,
    slice_frames,
)

_PALM_POINTS = np.array([[hand.start + index for index in (0, 5, 9, 13, 17)] for hand in HANDS])
_MEDIAN_FILTER_RADIUS = 2  # In frames.
_EDGE_SECONDS = 0.1  # A segment that ends this close to the end of the clip is cut off by it.
_MAX_ARTEFACT_SECONDS = 2.0
_MIN_SIGN_SECONDS = 0.4
_SHORT_REST_SECONDS = 0.25
_LONG_REST_SECONDS = 0.5
_MIN_UNDETECTED_SECONDS = 0.4  # A shorter raised wrist without a hand is extractor noise.
_UNDETECTED_WEIGHT = 0.25
# The limits of the signing space. Lengths are in shoulder widths from the neck.
_MAX_LATERAL_OFFSET = 1.45
_MAX_HEIGHT = 1.3
_MAX_PALM_GROWTH = 1.75
_MAX_RAISED_DEPTH = 0.85
_MIN_SPEED = 0.5  # In shoulder widths per second.


def find_frames_between_reaches(keypoints: Keypoints, times: Float[np.ndarray, " frames"]) -> slice:
    """Return the frames of `keypoints` after a leading boundary artefact and before a trailing one.

    In JAX arrays, `times` is NaN for padding frames.
    """
    xp = get_namespace(keypoints)
    frame_count = convert_scalar((~xp.isnan(times)).sum())
    if is_statically_true(frame_count < 2):
        return slice(0, frame_count)
    interval = convert_scalar((times[frame_count - 1] - times[0]).astype(float) / (frame_count - 1))
    stop = _find_trailing_artefact(keypoints, frame_count, interval)
    reversed_keypoints = slice_frames(keypoints, 0, stop, 0, reverse=True)
    return slice(stop - _find_trailing_artefact(reversed_keypoints, stop, interval), stop)


def _find_trailing_artefact(keypoints: Keypoints, frame_count: Scalar, interval: Scalar) -> Scalar:
    """Return the first frame of the trailing artefact, or `frame_count` if there is none.

    `interval` is the seconds per frame.
    """
    xp = get_namespace(keypoints)
    body = Body.from_keypoints(keypoints)
    if is_statically_true(xp.isnan(body.width)):
        return frame_count
    hand_depths = body.compute_hand_depths()
    depths = hand_depths.min(axis=0)
    is_detected = (find_detected_hands(keypoints) & (hand_depths == depths)).any(axis=0)
    start = _find_artefact_after_rest(depths, is_detected, frame_count, interval)
    left, right = (
        _find_outward_artefact(keypoints, body, side, frame_count, interval) for side in (0, 1)
    )
    return convert_scalar(xp.where(start < frame_count, start, xp.minimum(left, right)))


def _find_artefact_after_rest(
    depths: Float[AnyArray, " frames"],
    is_detected: Bool[AnyArray, " frames"],
    frame_count: Scalar,
    interval: Scalar,
) -> Scalar:
    """Return the start of a final raised segment that is less like a sign than the earlier ones.

    `depths` and `is_detected` describe the higher hand.
    """
    xp = get_namespace(depths)
    indices = xp.arange(depths.shape[0])
    is_raised = find_raised_frames(xp.where(indices < frame_count, depths, np.inf))
    start, stop = _find_last_segment(is_raised)
    seconds = (stop - start) * interval
    is_artefact = (start > 0) & (seconds <= _MAX_ARTEFACT_SECONDS)
    is_artefact &= (frame_count - stop) * interval <= _EDGE_SECONDS
    if is_statically_true(xp.logical_not(is_artefact)):
        return frame_count
    is_rising = -xp.diff(depths, prepend=depths[:1]) > _MIN_SPEED * interval
    onset = find_last_index(~is_rising & (indices < start)) + 1
    is_raised_earlier = find_raised_frames(xp.where(indices < onset, depths, np.inf))
    earlier_start, earlier_stop = _find_last_segment(is_raised_earlier)
    is_artefact &= earlier_stop < onset  # Otherwise the hand was never higher than at rest.

    weights = xp.where(is_detected, 1, _UNDETECTED_WEIGHT)
    ratio = weights.sum(where=is_raised & (indices >= start)) / weights.sum(where=is_raised_earlier)
    rest_seconds = (start - earlier_stop) * interval
    is_wrist_only = (seconds >= _MIN_UNDETECTED_SECONDS) & (find_last_index(is_detected) < start)
    max_ratio = xp.where(
        rest_seconds >= _LONG_REST_SECONDS,
        # An earlier segment that the clip's start truncates may itself be the artefact.
        xp.where(earlier_start * interval <= _EDGE_SECONDS, 1.0, 2.0),
        xp.where((rest_seconds >= _SHORT_REST_SECONDS) | is_wrist_only, 0.6, 0.0),
    )
    return xp.where(is_artefact & (ratio < max_ratio), onset, frame_count)


def _find_last_segment(mask: Bool[AnyArray, " frames"]) -> tuple[Scalar, Scalar]:
    """Return the start and stop index of the last run of true values in `mask`."""
    indices = get_namespace(mask).arange(mask.shape[0])
    stop = find_last_index(mask) + 1
    return find_last_index(~mask & (indices < stop)) + 1, stop


def _find_outward_artefact(
    keypoints: Keypoints, body: Body, side: int, frame_count: Scalar, interval: Scalar
) -> Scalar:
    """Return the start of a final movement that takes hand `side` out of the signing space."""
    xp = get_namespace(keypoints)
    positions = (body.hands[side] - compute_nanmedian(body.neck)) / body.width
    is_tracked = xp.isfinite(positions[:, 0])
    last = find_last_index(is_tracked)
    is_artefact = positions[last, 1] <= _MAX_RAISED_DEPTH
    is_artefact &= (frame_count - 1 - last) * interval <= _EDGE_SECONDS
    if is_statically_true(~is_artefact):
        return frame_count
    growth = _compute_palm_growth(keypoints, side)
    is_outside = (xp.abs(positions[:, 0]) > _MAX_LATERAL_OFFSET) | (growth > _MAX_PALM_GROWTH)
    is_outside |= positions[:, 1] < -_MAX_HEIGHT
    last_inside = find_last_index(is_tracked & ~is_outside)
    is_artefact &= is_outside[last] & (last_inside >= 0)
    if is_statically_true(~is_artefact):
        return frame_count

    # The logarithm of the palm's size stands for the distance from the camera.
    positions = xp.concatenate([positions, xp.log(growth)[:, None]], axis=1)
    distances = xp.linalg.norm(positions - positions[last], axis=-1)
    indices = xp.arange(keypoints.shape[0])
    previous = xp.where(indices > 0, find_nearest_indices(is_tracked)[0][indices - 1], -1)
    speeds = (distances[previous] - distances) / ((indices - previous) * interval)
    is_moving = (previous >= 0) & (speeds > _MIN_SPEED)
    start = find_last_index(is_tracked & ~is_moving & (indices <= last_inside)) + 1
    is_raised = (body.compute_hand_depths() < _MAX_RAISED_DEPTH).any(axis=0)
    is_artefact &= (is_raised & (indices < start)).sum() * interval >= _MIN_SIGN_SECONDS
    is_artefact &= (frame_count - start) * interval <= _MAX_ARTEFACT_SECONDS
    return xp.where(is_artefact, start, frame_count)


def _compute_palm_growth(keypoints: Keypoints, side: int) -> Float[AnyArray, " frames"]:
    """Return the palm size of hand `side` over the median of both hands, interpolated in gaps."""
    xp = get_namespace(keypoints)
    sizes = xp.linalg.norm(mask_missing_points(keypoints[:, _PALM_POINTS]).std(axis=2), axis=-1)
    is_present = sizes[:, side] > 0
    if is_statically_true(~is_present.any()):
        return np.ones(len(keypoints))
    # A median filter over the present frames, mirrored at the first and last one.
    last_rank = is_present.sum() - 1
    offsets = np.arange(-_MEDIAN_FILTER_RADIUS, _MEDIAN_FILTER_RADIUS + 1)
    ranks = xp.cumsum(is_present)[:, None] - 1 + offsets
    ranks = xp.abs((ranks + last_rank) % xp.maximum(2 * last_rank, 1) - last_rank)
    windows = sizes[find_true_indices(is_present)[ranks], side]
    growth = xp.sort(windows, axis=1)[:, _MEDIAN_FILTER_RADIUS]
    growth /= compute_nanmedian(xp.where(sizes > 0, sizes, np.nan).ravel())
    return interpolate_gaps(growth[:, None, None], is_present[:, None], 1)[:, 0, 0]
