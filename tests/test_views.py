import cv2
import numpy as np
import pytest
from conftest import build_modality, sample_training_inputs

from sldisent.config.loading import load_config
from sldisent.corpus.synthetic.motion import mirror_points
from sldisent.data.clips import Span, cut_clips, render_full_clip
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.video import VideoArray, VideoFile, write_video
from sldisent.keypoints.body import Body

CUES, FULL = View("cues", 80), View("full", 64)
RED, GREEN, BLUE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 0, 0)


def generate_figure(frames=20):
    """A blue face, a red right hand that is up in frames 5 to 14, and a green left hand at rest."""
    video, keypoints = (
        np.full((frames, 240, 320, 3), 90, np.uint8),
        np.zeros((frames, 133, 3), np.float32),
    )
    keypoints[:, 5], keypoints[:, 6] = (200, 100, 1), (120, 100, 1)
    for t in range(frames):
        right = (60 + 2 * t, 80) if 5 <= t < 15 else (70, 220)
        for points, centre, colour in [
            (slice(0, 5), (160, 50), BLUE),
            (slice(112, 133), right, RED),
            (slice(91, 112), (250, 220), GREEN),
        ]:
            keypoints[t, points] = (*centre, 1)
            cv2.circle(video[t], centre, 14, colour, -1)
    return video, keypoints


def sample_clip_frames(video, keypoints, augment=None, view=CUES, fps=25, **settings):
    """Return the inference input, or with the strengths `augment` a training input."""
    overrides = {"data.frames": 16, "data.size": 64, "data.spotlight": 0}
    overrides |= {f"data.{key}": value for key, value in settings.items()}
    config = load_config("shallow", overrides)
    config.augment.update(dict.fromkeys(("time", "shift", "zoom", "rotation", "colour"), 0.0))
    config.augment.update(augment or {})
    modality = build_modality(config, view)
    clip = render_full_clip(VideoArray(video, fps), keypoints, view)
    if augment is None:
        return modality.preprocess_clip(clip)[0].astype(int)
    return sample_training_inputs(modality, [clip])[0].astype(int)


def assert_tiles(frame, face, right, left):
    np.testing.assert_allclose(
        [frame[16, 48], frame[48, 16], frame[48, 48]], [face, right, left], atol=30
    )


def test_cues_show_face_and_hands_and_trim_rest():
    video, keypoints = generate_figure()
    assert Body.from_keypoints(keypoints).find_signing_frames() == (5, 14)
    for frame in sample_clip_frames(video, keypoints, frames=4):
        assert_tiles(frame, BLUE, RED, GREEN)


@pytest.mark.parametrize("confidence", [0, 0.05])
def test_background_mask_keeps_detected_and_undetected_hands(confidence):
    video, keypoints = generate_figure()
    keypoints[:, 9], keypoints[:, 91:112] = keypoints[:, 91].copy(), confidence
    plain, lit = (
        sample_clip_frames(video, keypoints, frames=1, spotlight=value)[0] for value in (0, 0.75)
    )
    assert_tiles(lit, np.divide(BLUE, 4), RED, GREEN)
    np.testing.assert_allclose(lit[:32, 32:], plain[:32, 32:] / 4, atol=2)
    np.testing.assert_allclose(lit[33:36], plain[33:36] / 4, atol=2)


def test_false_detection_does_not_extend_signing_frames():
    _, keypoints = generate_figure()
    keypoints[19, 91:112, 1] = 50
    assert Body.from_keypoints(keypoints).find_signing_frames() == (5, 14)


def test_undetected_hand_tile_uses_wrist_interpolation_or_black():
    video, keypoints = generate_figure()
    keypoints[:, 9] = keypoints[:, 91]
    keypoints[:, 91:112] = keypoints[9:11, 112:] = 0
    assert_tiles(sample_clip_frames(video, keypoints, frames=1)[0], BLUE, RED, GREEN)
    keypoints[:, 9] = 0
    assert_tiles(sample_clip_frames(video, keypoints, frames=1)[0], BLUE, RED, BLACK)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("frames", [1, 20])
def test_body_tile_is_full_frame_without_shoulders(frames):
    video, keypoints = generate_figure(frames)
    keypoints[:, :112] = 0
    frame = sample_clip_frames(video, keypoints, spotlight=0.5)[0]
    assert_tiles(frame, BLACK, RED, BLACK)
    np.testing.assert_allclose(frame[16, 16], 45, atol=5)


def flip_figure(video, keypoints):
    coordinates = mirror_points(keypoints[..., :2]) + np.array([320, 0])
    confidence = np.abs(mirror_points(keypoints[..., 1:]))[..., 1]
    return video[:, :, ::-1], np.dstack([coordinates, confidence])


def test_left_handed_clip_is_mirrored():
    video, keypoints = generate_figure()
    flipped = flip_figure(video, keypoints)
    left_handed = sample_clip_frames(*flipped)
    assert np.abs(left_handed - sample_clip_frames(video, keypoints)).mean() < 2
    as_recorded = sample_clip_frames(*flipped, mirror_left_handed=False)
    assert_tiles(as_recorded[8], BLUE, GREEN, RED)


def test_full_view_at_stored_size_is_identity_and_mirrors_exactly():
    video = np.broadcast_to(np.arange(0, 256, 4, dtype=np.uint8)[:, None], (3, 64, 64, 3))
    frames = sample_clip_frames(video, None, view=FULL, frames=3)
    np.testing.assert_allclose(frames, video, atol=2)
    np.testing.assert_array_equal(
        sample_clip_frames(video, None, {"mirror": 1.0}, FULL, frames=3),
        frames[:, :, ::-1],
    )


def test_frame_sampling_is_invariant_to_frame_rate():
    def compute_brightness(fps):
        ramp = np.linspace(0, 250, 2 * fps + 1).round().astype(np.uint8)
        video = np.broadcast_to(ramp[:, None, None, None], (len(ramp), 32, 32, 3))
        return sample_clip_frames(video, None, view=FULL, fps=fps, frames=5).mean(axis=(1, 2, 3))

    for fps, tolerance in ((25, 2), (60, 5)):  # One frame at the model's 25 fps is 5 levels.
        np.testing.assert_allclose(compute_brightness(fps), [25, 75, 125, 175, 225], atol=tolerance)


def test_augmentation_is_constant_across_frames():
    video, keypoints = generate_figure(1)
    change = load_config("shallow").augment
    frames = sample_clip_frames(video.repeat(8, 0), keypoints.repeat(8, 0), change)
    assert (frames == frames[0]).all()
    assert np.abs(frames - sample_clip_frames(video, keypoints)).mean() > 3


@pytest.mark.parametrize("is_left_handed", [False, True])
@pytest.mark.parametrize(("augment", "tolerance"), [({}, 0), ({"shift": 1e-9}, 1)])
def test_training_input_equals_inference_input_without_augmentation(
    augment, tolerance, is_left_handed
):
    video, keypoints = flip_figure(*generate_figure()) if is_left_handed else generate_figure()
    expected = sample_clip_frames(video, keypoints, frames=4)
    actual = sample_clip_frames(video, keypoints, augment, frames=4)
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_mirror_augmentation_swaps_hand_tiles():
    frames = sample_clip_frames(*generate_figure(), {"mirror": 1.0}, frames=1)
    assert_tiles(frames[0], BLUE, GREEN, RED)


def test_temporal_augmentation_keeps_order_within_strength():
    ramp = np.linspace(0, 250, 51).round().astype(np.uint8)
    video = np.broadcast_to(ramp[:, None, None, None], (51, 32, 32, 3))
    frames = sample_clip_frames(video, None, {"time": 0.2}, FULL, frames=10)
    errors = frames.mean(axis=(1, 2, 3)) / 250 - (np.arange(10) + 0.5) / 10
    assert (np.diff(frames.mean(axis=(1, 2, 3))) >= 0).all()
    assert 0.02 < np.abs(errors).max() < 0.2 + 1 / 30 + 1 / 50


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k: k[:15], "has 20 frames, but its keypoints have 15"),
        (lambda k: k.repeat(2, 0), "has 20 frames, but its keypoints have 40"),
        (lambda k: 0 * k, "show nobody"),
        (lambda k: k / (320, 240, 1), "between 0 and 1"),
        (lambda k: k * (6, 6, 1), "outside the 320x240 picture"),
    ],
)
def test_mismatched_keypoints_raise(change, message):
    video, keypoints = generate_figure()
    with pytest.raises(UserError, match=message):
        sample_clip_frames(video, change(keypoints))


def test_spans_are_cut_by_time_and_fail_independently(tmp_path):
    path = tmp_path / "işaret 手話: 1.mp4"
    write_video(
        path,
        np.broadcast_to(np.arange(0, 250, 5, dtype=np.uint8)[:, None, None, None], (50, 32, 32, 3)),
        25,
    )
    keypoints = np.zeros((50, 133, 3), np.float32)
    keypoints[:, 0, 0] = np.arange(50)

    spans = [Span(*times, keypoints) for times in [(1.0, None), (5, 6), (0.4, 1.2), (0, 50)]]
    clips = dict(cut_clips(VideoFile(path), [*spans, Span(0, 0.2, keypoints[7:12])], FULL))
    late, beyond, early, in_frames, per_clip = (clips[number] for number in range(5))

    assert per_clip.keypoints[:, 0, 0].tolist() == list(range(7, 12))
    assert late.keypoints[:, 0, 0].tolist() == list(range(25, 50))
    assert early.keypoints[:, 0, 0].tolist() == list(range(10, 30))
    np.testing.assert_allclose(early.times, np.arange(20) / 25, atol=1e-6)
    assert early.frames == render_full_clip(VideoFile(path), None, FULL).frames[10:30]
    assert early.frames[0] != early.frames[1]
    assert "lasts 2.00 s, and has no clip from 5 s to 6 s" in str(beyond)
    assert isinstance(in_frames, UserError)
