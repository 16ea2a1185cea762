"""The targets and the error of `loss.pose`."""

import cv2
import jax
import numpy as np
import pytest
from conftest import build_modality

from sldisent.config.loading import load_config
from sldisent.corpus.synthetic import motion
from sldisent.corpus.synthetic.corpus import SIGNS
from sldisent.data.clips import render_full_clip
from sldisent.data.views import CUE_MARGIN, View
from sldisent.io.video import VideoArray
from sldisent.training.losses.objective import compute_pose_error

FINGERTIP = 8  # Of the index finger, among a hand's points.
TILE_SIZE = 48
UNWARPED = {
    "data.size": 2 * TILE_SIZE,
    "data.spotlight": 0,
    "augment.mirror": 0.5,
    **dict.fromkeys(("augment.shift", "augment.zoom", "augment.rotation", "augment.colour"), 0),
}


def render_marked_clip(is_left_handed):
    """Return a one-handed sign whose frames show only the signing hand's fingertip."""
    points = motion.generate_sign_poses(SIGNS[0], 40, np.random.default_rng(0))
    keypoints = np.dstack([np.nan_to_num(120 + 80 * points), np.isfinite(points[..., 0])])
    keypoints[:, 91:112] = 0
    fingertip_index = 112 + FINGERTIP
    if is_left_handed:
        body_order = np.r_[0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9]
        keypoints = keypoints[:, np.r_[body_order, 11:91, 112:133, 91:112]]
        keypoints[..., 0] = 240 - keypoints[..., 0]
        fingertip_index = 91 + FINGERTIP
    frames = np.zeros((40, 280, 240, 3), np.uint8)
    for frame, (x, y, _) in zip(frames, keypoints[:, fingertip_index], strict=True):
        cv2.circle(frame, (round(x), round(y)), 4, (255, 255, 255), -1)
    video = VideoArray(frames, 25, is_keypoint_source=True)
    return render_full_clip(video, keypoints.astype(np.float32), View("cues", 120))


def locate_marker(tile):
    """Return the centroid of the bright pixels of `tile`, in tenths of the stored tile."""
    rows, columns = np.nonzero(tile[..., 0] > 60)
    return 10 * ((np.array([columns.mean(), rows.mean()]) + 0.5) / TILE_SIZE - 0.5) / CUE_MARGIN


@pytest.mark.parametrize("is_left_handed", [False, True])
def test_targets_locate_fingertip_in_sampled_and_mirrored_frames(is_left_handed):
    modality = build_modality(load_config("shallow", UNWARPED), View("cues", 120))
    example = modality.preprocess_training_clip(render_marked_clip(is_left_handed))
    keys = jax.random.split(jax.random.key(0), 6)
    all_frames, all_poses = (
        np.concatenate(jax.jit(jax.vmap(function, (None, 0)))(example, keys))
        for function in (modality.augment_example, modality.sample_pose_targets)
    )

    hand_indices = set()
    for frame, poses in zip(all_frames, all_poses, strict=True):
        (hand_index,) = np.flatnonzero(np.isfinite(poses[:, FINGERTIP, 0]))
        fingertip, position = poses[hand_index, [FINGERTIP, -1]]
        hand_tile = np.split(frame[TILE_SIZE:], 2, axis=1)[1 - hand_index]
        np.testing.assert_allclose(fingertip, locate_marker(hand_tile), atol=0.2)
        # The upper body's tile spans 2.2 shoulder widths, and a hand's 0.9.
        in_body_tile = position + fingertip * 0.9 / 2.2
        if np.abs(in_body_tile).max() < 3.5:  # A resting hand is below the tile.
            expected = locate_marker(frame[:TILE_SIZE, :TILE_SIZE])
            np.testing.assert_allclose(in_body_tile, expected, atol=0.2)
            hand_indices.add(hand_index)
    assert hand_indices == {0, 1}


def test_full_view_has_no_targets(full_store):
    modality = build_modality(load_config("shallow"), full_store.view)
    assert modality.preprocess_training_clip(full_store.clips("train")[0]).poses is None


def test_error_and_gradient_match_pytorch_and_ignore_missing_targets():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    predicted, targets = rng.normal(size=(2, 2, 3, 8)).astype(np.float32)
    is_known = rng.random((3, 8)) < 0.7
    targets[0, ~is_known] = targets[1] = np.nan

    errors, pullback = jax.vjp(lambda x: compute_pose_error(x, targets), predicted)
    (gradient,) = pullback(np.ones(2, np.float32))

    tensor = torch.tensor(predicted, requires_grad=True)
    known_targets = torch.tensor(targets[0, is_known])
    expected = torch.nn.functional.smooth_l1_loss(tensor[0, is_known], known_targets, beta=0.5)
    expected.backward()
    np.testing.assert_allclose(errors, [expected.item(), 0], rtol=1e-5)
    np.testing.assert_allclose(gradient, tensor.grad, atol=1e-6)
