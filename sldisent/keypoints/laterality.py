"""Correction of keypoints whose left and right labels contradict the signer's anatomy.

The arrays are NumPy's or JAX's.
"""

import numpy as np
from jaxtyping import Bool, Float

from sldisent.keypoints.body import compute_shoulder_width, find_detected_hands, mask_missing_points
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import HANDS, KEYPOINT_COUNT, NOSE, SHOULDERS, WRISTS
from sldisent.ops.padded_arrays import (
    Scalar,
    compute_nanmedian,
    find_true_indices,
    get_namespace,
    interpolate_gaps,
    is_statically_true,
    scan_frames,
    take_frames,
)

_SWAPPED_HANDS = np.r_[: HANDS[0].start, HANDS[1], HANDS[0]]
# Points 1 to 16 are (left, right) pairs, and each foot has three points.
_SWAPPED_SIDES = np.r_[
    0, np.arange(1, 17).reshape(-1, 2)[:, ::-1].ravel(), 20:23, 17:20, 23:KEYPOINT_COUNT
]

# Lengths are in shoulder widths.
_MAX_HAND_RADIUS = 0.5
_MAX_NOSE_DISTANCE = 1.0  # From the neck. It is larger in a profile view, which has no clear sides.
_MISSING_WRIST_DISTANCE = 0.35
_MAX_DISPLACEMENT = 0.3  # Between frames. It is also the cost of a hand that appears or disappears.
# Thresholds on `_compute_swap_gains`, above the noise of MediaPipe's output on crossed hands.
_MIN_MEAN_GAIN = 0.02
_MIN_SINGLE_FRAME_GAIN = 0.5
_MIN_REPEATED_GAIN = 0.25
_MIN_REPEAT_COUNT = 3


def correct_laterality(keypoints: Keypoints) -> Keypoints:
    """Label the body's sides as the signer's own, and assign each hand to its wrist.

    Consistent `keypoints` are returned unchanged, and so are those that give no evidence: without
    shoulders, or without human proportions.
    """
    xp = get_namespace(keypoints)
    width = compute_shoulder_width(keypoints)
    has_evidence = ~xp.isnan(width) & _has_compact_hands(keypoints, width)
    if is_statically_true(~has_evidence):
        return keypoints
    is_reversed = has_evidence & _find_reversed_frames(keypoints)
    keypoints = _permute_points(keypoints, _SWAPPED_SIDES[_SWAPPED_HANDS], is_reversed)
    is_swapped = has_evidence & _find_swapped_hands(keypoints, width)
    return _permute_points(keypoints, _SWAPPED_HANDS, is_swapped)


def _permute_points(
    keypoints: Keypoints, order: np.ndarray, selected: Bool[np.ndarray, " frames"]
) -> Keypoints:
    if is_statically_true(~selected.any()):
        return keypoints
    return get_namespace(keypoints).where(selected[:, None, None], keypoints[:, order], keypoints)


def _has_compact_hands(keypoints: Keypoints, width: float) -> Scalar:
    xp = get_namespace(keypoints)
    hands = xp.concatenate([keypoints[:, hand] for hand in HANDS]).transpose(1, 2, 0).copy()
    radii = xp.linalg.norm(hands[:, :2].std(axis=0), axis=0)
    radius = compute_nanmedian(xp.where((hands[:, 2] > 0).all(axis=0), radii, np.nan))
    return xp.isnan(radius) | (radius < _MAX_HAND_RADIUS * width)


def _find_reversed_frames(keypoints: Keypoints) -> Bool[np.ndarray, " frames"]:
    """Find the frames that put the left shoulder on the right of a signer who faces the camera.

    The nose gives the upward direction, so the result is the same for a rotated video. A frame
    without a frontal view of the nose and shoulders takes the result of the nearest ones.
    """
    xp = get_namespace(keypoints)
    points = mask_missing_points(keypoints[:, : SHOULDERS[1] + 1])
    left, right = (points[:, shoulder] for shoulder in SHOULDERS)
    across = left - right
    upward = points[:, NOSE] - (left + right) / 2
    cross_product = across[:, 0] * upward[:, 1] - across[:, 1] * upward[:, 0]
    width = xp.linalg.norm(across, axis=-1)
    is_frontal = xp.linalg.norm(upward, axis=-1) < _MAX_NOSE_DISTANCE * width
    is_frontal &= xp.abs(cross_product) > 0.15 * width**2  # The nose is off the shoulder line.
    is_reversed = is_frontal & (cross_product > 0)
    if is_statically_true(~is_reversed.any()):
        return is_reversed
    signs = xp.sign(cross_product)[:, None, None]
    return interpolate_gaps(signs, is_frontal[:, None], 0)[:, 0, 0] > 0


def _find_swapped_hands(keypoints: Keypoints, width: float) -> Bool[np.ndarray, " frames"]:
    """Find the frames whose hand arrays are stored at the opposite wrists."""
    xp = get_namespace(keypoints)

    def normalise_points(points: np.ndarray) -> np.ndarray:
        return xp.where(points[..., 2:] > 0, points[..., :2] / width, np.nan)

    hands = normalise_points(xp.stack([keypoints[:, hand] for hand in HANDS], axis=1))
    hands = xp.where(find_detected_hands(keypoints).T[:, :, None, None], hands, np.nan)
    hand_counts = xp.isfinite(hands[:, :, 0, 0]).sum(axis=1)
    has_hand = hand_counts > 0
    wrists = normalise_points(keypoints[:, np.array(WRISTS)])
    total_gains = _compute_swap_gains(hands[:, :, 0], wrists)
    gains = total_gains / xp.maximum(hand_counts, 1)  # 0 in a frame without a hand.
    is_clip_swapped = gains.sum() > _MIN_MEAN_GAIN * has_hand.sum()
    gains = xp.where(is_clip_swapped, -gains, gains)
    repeat_count = (gains > _MIN_REPEATED_GAIN).sum()
    is_mixed = (gains.max() > _MIN_SINGLE_FRAME_GAIN) | (repeat_count >= _MIN_REPEAT_COUNT)
    if is_statically_true(~is_mixed):
        return np.full(len(keypoints), is_clip_swapped)
    indices = find_true_indices(has_hand)
    states = _decode_swaps(
        take_frames(total_gains, indices, 0), take_frames(hands, indices, np.nan)
    )
    return xp.where(is_mixed & has_hand, states[xp.cumsum(has_hand) - 1], is_clip_swapped)


def _compute_swap_gains(
    roots: Float[np.ndarray, "frames 2 2"], wrists: Float[np.ndarray, "frames 2 2"]
) -> Float[np.ndarray, " frames"]:
    """Return by how much a swap reduces the summed distance from hand `roots` to `wrists`."""
    xp = get_namespace(roots)

    def sum_distances(targets: np.ndarray) -> np.ndarray:
        distances = xp.linalg.norm(roots - targets, axis=-1)
        distances = xp.where(xp.isnan(distances), _MISSING_WRIST_DISTANCE, distances)
        return distances.sum(axis=1, where=xp.isfinite(roots[..., 0]))

    return sum_distances(wrists) - sum_distances(wrists[:, ::-1])


def _decode_swaps(
    gains: Float[np.ndarray, " frames"], hands: Float[np.ndarray, "frames 2 21 2"]
) -> Bool[np.ndarray, " frames"]:
    """Minimise wrist distances plus hand displacements with the Viterbi algorithm.

    The displacements decide the frames in which the wrists are too close together to do so.
    """
    xp = get_namespace(hands)
    previous = xp.concatenate([xp.full_like(hands[:1], np.nan), hands[:-1]])

    def sum_displacements(current: np.ndarray) -> np.ndarray:
        distances = xp.linalg.norm(current[:, :, ::4] - previous[:, :, ::4], axis=-1).mean(axis=-1)
        is_absent = xp.isnan(current[:, :, 0, 0]) & xp.isnan(previous[:, :, 0, 0])
        return xp.fmin(distances, _MAX_DISPLACEMENT).sum(axis=1, where=~is_absent)

    # Costs are indexed by state: 0 keeps the labels, 1 swaps them.
    def update_costs(costs: np.ndarray, frame: tuple) -> tuple[np.ndarray, np.ndarray]:
        transition_costs, state_costs = frame
        path_costs = costs + transition_costs
        return path_costs.min(axis=1) + state_costs, path_costs.argmin(axis=1)

    def backtrack_state(state: Scalar, frame: tuple) -> tuple[Scalar, Scalar]:
        (previous_states,) = frame
        return previous_states[state], state

    switch_costs = sum_displacements(hands[:, ::-1]) - sum_displacements(hands)
    frames = (switch_costs[:, None, None] * (1 - np.eye(2)), gains[:, None] * np.array([0, -1]))
    costs, backpointers = scan_frames(update_costs, xp.zeros(2), frames)
    _, states = scan_frames(backtrack_state, costs.argmin(), (backpointers,), reverse=True)
    return states == 1
