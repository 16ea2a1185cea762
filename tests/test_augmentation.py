import cv2
import jax
import numpy as np
import pytest
from conftest import build_modality, sample_training_inputs

from sldisent.config.loading import load_config
from sldisent.data.clips import render_full_clip
from sldisent.data.views import View
from sldisent.io.video import VideoArray
from sldisent.modalities.augmentation import (
    create_box,
    create_colours,
    remap_frames,
    transform_colours,
)

rng = np.random.default_rng(0)
FRAMES = rng.integers(256, size=(3, 20, 20, 3), dtype=np.uint8)


def test_remap_matches_opencv():
    # OpenCV may round coordinates to 1/32 of a pixel.
    coordinates = (rng.integers(19 * 32 + 1, size=(16, 16, 2)) / 32).astype(np.float32)
    coordinates[0, :2] = [(0, 0), (19, 19)]
    expected = [cv2.remap(frame, coordinates, None, cv2.INTER_LINEAR) for frame in FRAMES]
    actual = jax.jit(remap_frames)(FRAMES, coordinates)
    np.testing.assert_allclose(np.asarray(actual, int), expected, atol=1)


def test_colour_transform_matches_opencv_and_keeps_grey_neutral():
    values = rng.uniform(-1, 1, (200, 5))
    matrices = np.asarray(jax.jit(jax.vmap(lambda x: create_colours(0.5, x)))(values))
    expected = [cv2.transform(frame, matrices[0]) for frame in FRAMES]
    actual = jax.jit(transform_colours)(FRAMES, matrices[0])
    np.testing.assert_allclose(np.asarray(actual, int), expected, atol=1)
    assert np.ptp(matrices @ (90, 90, 90, 1), axis=1).max() < 1e-3
    is_greyscale = np.ptp(matrices, axis=1).max(axis=1) < 1e-5
    assert is_greyscale.mean() == pytest.approx(0.2, abs=0.08)


def test_boxes_lie_within_frame_and_reach_its_edges():
    values = rng.uniform(-1, 1, (500, 4))
    boxes = np.asarray(jax.jit(jax.vmap(lambda x: create_box(0.3, 256, x)))(values))
    assert boxes[:, :2].min() == 0
    assert (boxes[:, :2] + boxes[:, 2:]).max() == 256
    assert 0.69 < (boxes[:, 2:].prod(axis=1) / 256**2).min() < 0.72


@pytest.mark.parametrize(("frame_count", "expected"), [(20, range(4)), (13, range(-2, 1))])
def test_training_windows_start_anywhere_in_clip(frame_count, expected):
    settings = {"data.size": 64, "data.fps": 0, "augment.crop": 0, "augment.colour": 0}
    view = View("full", 64)
    modality = build_modality(load_config("vknet:small", settings), view)
    brightness = np.arange(frame_count, dtype=np.uint8)[:, None, None, None] * 10
    video = VideoArray(np.broadcast_to(brightness, (frame_count, 64, 64, 3)), 25)
    windows = sample_training_inputs(modality, [render_full_clip(video, None, view)] * 30)
    actual = {tuple(np.rint(window.frames.mean(axis=(1, 2, 3)) / 10)) for window in windows}
    assert actual == {tuple(np.clip(np.arange(16) + i, 0, frame_count - 1)) for i in expected}
