"""Keypoints are validated against anatomy, the video frames and the parts that a run reads."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import pytest
from conftest import build_modality
from hypothesis import given
from hypothesis import strategies as st

import sldisent
from sldisent.config.loading import load_config
from sldisent.corpus.synthetic import motion
from sldisent.corpus.synthetic.corpus import SIGNS
from sldisent.data.clips import Span, cut_clips, read_timed_keypoints, render_full_clip
from sldisent.data.store import StoredClips
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.inference.inputs import open_recording
from sldisent.io.video import VideoArray
from sldisent.keypoints.files import read_keypoints
from sldisent.keypoints.laterality import correct_laterality
from sldisent.keypoints.reaches import find_frames_between_reaches
from sldisent.modalities.body_parts import check_body_parts

FPS = 25
CUES = View("cues", 64)
SKELETON_CONFIG = load_config("skeleton")
VKNET_CONFIG = load_config("vknet", {"data.frames": 16, "data.size": 64})
SHOULDER_WIDTH = 40
NECK = np.array([80, 50])
HANDS = (slice(91, 112), slice(112, 133))
SWAPPED_HANDS = np.r_[:91, 112:133, 91:112]
SWAPPED_BODY = np.r_[0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 11:133]


def generate_keypoints(seed=0):
    """Return 40 frames of a right-handed sign that starts and ends at rest."""
    points = motion.generate_sign_poses(SIGNS[seed % 8], 40, np.random.default_rng(seed))
    coordinates = np.nan_to_num(NECK + SHOULDER_WIDTH * points)
    return np.dstack([coordinates, np.isfinite(points[..., 0])]).astype(np.float32)


def render_frames(keypoints, height=120, width=160):
    frames = np.full((len(keypoints), height, width, 3), 60, np.uint8)
    for frame, points in zip(frames, keypoints, strict=True):
        for x, y, _ in points[points[:, 2] > 0]:
            cv2.circle(frame, (round(x), round(y)), 1, (250, 200, 150), -1)
    return frames


def generate_times(keypoints):
    return np.arange(len(keypoints)) / FPS


def append_boundary_artefact(keypoints, side, target, rest_frames, *, growth=1.0, has_hand=True):
    """Append rest, then move wrist `side` to `target` (in shoulder widths) and hold it there."""
    start = keypoints[-1]
    frames = [start] * rest_frames
    for progress in np.linspace(0.15, 2, 14).clip(max=1):
        frame = start.copy()
        wrist = start[9 + side, :2]
        position = wrist + progress * (NECK + SHOULDER_WIDTH * np.array(target) - wrist)
        hand = (start[HANDS[side], :2] - wrist) * (1 + progress * (growth - 1))
        frame[9 + side, :2] = position
        frame[HANDS[side], :2] = position + hand
        frame[HANDS[side], 2] = has_hand
        frames.append(frame)
    return np.concatenate([keypoints, frames])


@given(st.integers(0, 99), st.floats(0, 1), st.booleans())
def test_swapped_hands_are_restored_in_any_frames(seed, swapped_fraction, is_one_handed):
    expected = generate_keypoints(seed)
    if is_one_handed:
        expected[:, HANDS[0]] = 0
    is_swapped = np.random.default_rng(seed).random((40, 1, 1)) <= swapped_fraction

    actual = correct_laterality(np.where(is_swapped, expected[:, SWAPPED_HANDS], expected))

    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("order", [SWAPPED_BODY, SWAPPED_BODY[SWAPPED_HANDS]])
@pytest.mark.parametrize("rotation", [1, -1])
def test_swapped_body_sides_are_restored(order, rotation):
    expected = generate_keypoints() * np.float32([rotation, rotation, 1])
    np.testing.assert_array_equal(correct_laterality(expected[:, order]), expected)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_touching_and_crossed_hands_are_assigned_correctly(is_swapped):
    expected = generate_keypoints()[:1].repeat(40, axis=0)
    # The wrists meet in the middle, rest together, and cross.
    shift = np.interp(np.arange(40), (0, 12, 28, 39), (0, 1, 1, 2)) * (expected[0, 9, 0] - NECK[0])
    expected[:, np.r_[9, HANDS[0]], 0] -= shift[:, None]
    expected[:, np.r_[10, HANDS[1]], 0] += shift[:, None]
    expected[:, 9:11, :2] += np.random.default_rng(0).normal(0, 1, (40, 2, 2))

    actual = correct_laterality(expected[:, SWAPPED_HANDS] if is_swapped else expected)

    np.testing.assert_array_equal(actual, expected)


def test_swapped_hands_are_corrected_in_new_and_stored_clips():
    keypoints = generate_keypoints()
    video = VideoArray(render_frames(keypoints), FPS)
    expected = render_full_clip(video, keypoints, CUES)
    assert render_full_clip(video, keypoints[:, SWAPPED_HANDS], CUES).frames == expected.frames
    stored = replace(expected, keypoints=keypoints[:, SWAPPED_HANDS])
    np.testing.assert_array_equal(
        build_modality(SKELETON_CONFIG, CUES).preprocess_clip(stored),
        build_modality(SKELETON_CONFIG, CUES).preprocess_clip(expected),
    )


@pytest.mark.parametrize(
    ("scale", "offset"),
    [((0.5, 0.5), 0), ((0.75, 0.75), 0), ((1.4, 1.4), 0), ((0.6, 1), 0), ((0.5, 0.5), 10)],
    ids=["half", "three_quarters", "larger", "stretched", "padded"],
)
def test_keypoints_from_resized_copy_are_rejected(scale, offset):
    keypoints = generate_keypoints()
    video = VideoArray(render_frames(keypoints), FPS)
    resized = keypoints * (*scale, 1) + (0, offset, 0)
    with pytest.raises(UserError, match="not in pixels of this 160x120 video"):
        render_full_clip(video, resized, CUES)
    results = dict(cut_clips(video, [Span(0, 1.5, resized), Span(0, 1.5, keypoints)], CUES))
    assert "not in pixels" in str(results[0])
    assert len(results[1].frames) == 38


def test_better_fit_of_resized_copy_requires_many_frame_pairs():
    """A hand is on changed pixels in half of the pairs, and a scale moves it onto a flicker."""

    def render_clip(pair_count):
        frame_count = pair_count + 2
        keypoints = np.repeat(generate_keypoints()[20:21], frame_count, axis=0)
        frames = np.zeros((frame_count, 120, 160, 3), np.uint8)
        phases = np.arange(frame_count) // 2 % 2
        keypoints[:, HANDS[0], 2] = 0
        keypoints[:, HANDS[1], :2] = (60 + 4 * phases)[:, None, None]
        frames[:, 25:45, 25:45] = 200 * phases[:, None, None, None]
        for start in range(pair_count):
            frames[start + 2, 55:70, 55:70] = frames[start, 55:70, 55:70] ^ 128 * (start % 2)
        return read_timed_keypoints(VideoArray(frames, FPS), keypoints)

    assert len(render_clip(6)[1]) == 8
    with pytest.raises(UserError, match="not in pixels"):
        render_clip(20)


def test_extracted_keypoints_are_not_checked_against_pixels():
    keypoints = generate_keypoints()
    video = open_recording(render_frames(keypoints), FPS, extracts=True)
    expected = keypoints * np.float32([0.5, 0.5, 1])
    np.testing.assert_array_equal(render_full_clip(video, expected, CUES).keypoints, expected)


def test_skeleton_accepts_uniformly_scaled_keypoints_only():
    keypoints = generate_keypoints()
    video = VideoArray(render_frames(keypoints), FPS)
    expected = build_modality(SKELETON_CONFIG).preprocess_video(video, keypoints)
    actual = build_modality(SKELETON_CONFIG).preprocess_video(video, keypoints * (0.5, 0.5, 1))
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    with pytest.raises(UserError, match="not in pixels"):
        build_modality(SKELETON_CONFIG).preprocess_video(video, keypoints * (0.55, 1, 1))


@pytest.mark.parametrize("has_second_person", [False, True])
def test_small_signer_in_corner_is_accepted(has_second_person):
    expected = generate_keypoints()
    frames = render_frames(expected, height=240, width=320)
    if has_second_person:  # At the position that a copy of half the size would imply.
        frames = np.maximum(frames, render_frames(expected * (2, 2, 1), height=240, width=320))
    actual = render_full_clip(VideoArray(frames, FPS), expected, CUES).keypoints
    np.testing.assert_array_equal(actual, expected)


@dataclass(frozen=True)
class AnamorphicVideo(VideoArray):
    pixel_aspect_ratio: float = 1.0


@pytest.mark.parametrize("ratio", [0.75, 4 / 3, 2])
@pytest.mark.parametrize("in_stored_pixels", [False, True])
def test_anamorphic_video_accepts_stored_and_square_pixels(ratio, in_stored_pixels):
    expected = generate_keypoints() + np.float32([20, 0, 0])
    frames = render_frames(expected)
    video = AnamorphicVideo(frames, FPS, pixel_aspect_ratio=ratio)
    keypoints = expected / (ratio, 1, 1) if in_stored_pixels else expected

    clip = render_full_clip(video, keypoints, CUES)

    np.testing.assert_allclose(clip.keypoints, expected, atol=1e-3)
    np.testing.assert_allclose(read_timed_keypoints(video, keypoints)[1], expected, atol=1e-3)
    expected_boxes = render_full_clip(VideoArray(frames, FPS), expected, CUES).boxes
    np.testing.assert_allclose(clip.boxes, expected_boxes, atol=1e-3)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("direction", [1, -1], ids=["trailing", "leading"])
@pytest.mark.parametrize(
    ("target", "rest_frames", "options"),
    [
        ((0, 0.3), 25, {}),
        ((0, 0.3), 25, {"has_hand": False}),
        ((0, 0.3), 6, {}),
        ((0, 0.3), 0, {"growth": 2.5}),
        ((-1.8, 0.2), 0, {}),
        ((1.8, 0.2), 0, {}),
    ],
)
def test_boundary_artefact_does_not_change_skeleton(side, direction, target, rest_frames, options):
    keypoints = generate_keypoints()
    extended = append_boundary_artefact(
        keypoints[::direction], side, target, rest_frames, **options
    )
    frames = np.zeros((len(extended), 120, 160, 3), np.uint8)
    (expected,) = build_modality(SKELETON_CONFIG).preprocess_video(
        VideoArray(frames[:40], FPS), keypoints
    )

    (actual,) = build_modality(SKELETON_CONFIG).preprocess_video(
        VideoArray(frames, FPS), extended[::direction]
    )

    # Steps 8 to 39 are the sign without its margins.
    np.testing.assert_allclose(actual.points[8:40], expected.points[8:40], atol=2e-3)


def test_boundary_artefact_does_not_change_sampled_frames():
    keypoints = generate_keypoints()
    config = load_config("shallow", {"data.size": 32})
    expected, actual = (
        build_modality(config, CUES).preprocess_video(
            VideoArray(render_frames(points), FPS), points
        )
        for points in (keypoints, append_boundary_artefact(keypoints, 0, (0.5, 0.3), 25))
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "indices",
    [np.r_[:40, [39] * 25, :40], np.r_[:40, :30], np.r_[10:40, :30], np.r_[[0] * 25, :20]],
    ids=["two_parts_with_pause", "dip_then_cut_off", "cut_off_at_both_ends", "rest_then_cut_off"],
)
def test_sign_with_pause_or_cut_off_end_is_not_trimmed(indices):
    keypoints = generate_keypoints()[indices]
    actual = find_frames_between_reaches(keypoints, generate_times(keypoints))
    assert actual == slice(0, len(keypoints))


@pytest.mark.parametrize(
    ("config_name", "points", "expected"),
    [
        ("skeleton", np.r_[91:133], "hands"),
        ("skeleton", np.r_[112:133], "signing hand"),
        ("skeleton", np.r_[7:11], "arms"),
        ("skeleton", np.r_[5], "shoulders"),
        ("skeleton", np.r_[:91], "nose, shoulders, arms"),
        ("shallow", np.r_[:5], "face"),
        ("vknet", np.r_[71:91], "mouth"),
    ],
)
def test_missing_body_part_is_named_unless_optional(config_name, points, expected):
    keypoints = generate_keypoints()
    keypoints[:, points] = 0
    arguments = (keypoints, build_modality(load_config(config_name), CUES))
    with pytest.raises(UserError, match=f"reads: {expected}\\."):
        check_body_parts(*arguments, set)
    check_body_parts(*arguments, lambda: {"signing hand", *expected.split(", ")})


def test_predict_requires_only_parts_in_training_data(skeleton_run, store, manifest, monkeypatch):
    entry = store.split("test")[0]
    video = manifest.parent / entry.video
    keypoints = read_keypoints(manifest.parent / entry.keypoints)
    is_hand = (np.arange(133) >= 91)[:, None]
    hands_only = np.where(is_hand, keypoints, 0)
    with pytest.raises(UserError, match=f"{video.name}: .* nose, shoulders, arms"):
        sldisent.load(skeleton_run).inputs(video, hands_only)

    get_clip = StoredClips.__getitem__

    def get_hands_only_clip(clips, index):
        clip = get_clip(clips, index)
        return replace(clip, keypoints=np.where(is_hand, clip.keypoints, 0))

    monkeypatch.setattr(StoredClips, "__getitem__", get_hands_only_clip)
    released_run = replace(sldisent.load(skeleton_run).run, optional_body_parts=None)
    (actual,) = sldisent.Recognizer(released_run, "best").inputs(video, hands_only)
    assert actual.points[:, 11:, 2].any()


def test_vknet_hides_missing_points_and_ignores_low_confidence():
    keypoints = np.full((16, 133, 3), (20, 20, 0.01), np.float32)
    keypoints[3, HANDS[0]] = 0
    keypoints[5] = 0  # The release draws a frame without a person at the origin.
    video = VideoArray(np.zeros((16, 32, 32, 3), np.uint8), FPS)
    expected = np.ones((16, 63))
    expected[3, :21] = 0

    (window,) = build_modality(VKNET_CONFIG).preprocess_video(video, keypoints)

    np.testing.assert_array_equal(window.points[..., 2], expected)
