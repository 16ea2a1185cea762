import cv2
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import build_modality
from scipy.ndimage import gaussian_filter
from test_anatomy import SWAPPED_BODY, SWAPPED_HANDS, append_boundary_artefact, generate_keypoints

import sldisent
from sldisent.cli.main import main
from sldisent.config.loading import load_config
from sldisent.errors import UserError
from sldisent.io.video import VideoFile
from sldisent.modalities.skeleton import compute_skeleton
from sldisent.modalities.window import Window
from sldisent.saliency.joints import CELL_SHAPE, map_cells_to_clip
from sldisent.saliency.occlusion import Occluder
from sldisent.saliency.scores import compute_scores
from sldisent.saliency.tubes import render_tube_mask, trace_tubes


@pytest.fixture
def clip(store, manifest):
    entry = store.split("test")[0]
    return manifest.parent / entry.video, manifest.parent / entry.keypoints


def test_tubes_follow_flow_end_at_edge_and_group_by_motion():
    texture = gaussian_filter(np.random.default_rng(0).random((112, 112)), 2, mode="wrap")
    texture = (255 * (texture - texture.min()) / np.ptp(texture)).astype(np.uint8)
    frames = np.stack(
        [
            np.vstack([np.roll(texture[:56], 2 * t, 1), np.roll(texture[56:], -2 * t, 1)])
            for t in range(6)
        ]
    )

    centres, groups = trace_tubes(np.repeat(frames[..., None], 3, axis=-1))

    grid = centres.reshape(14, 14, 6, 2) * 112
    np.testing.assert_allclose(grid[3, 5], [(44 + 2 * (t - 3), 28) for t in range(6)], atol=1)
    assert np.isnan(grid[2:5, 0, 0]).all()
    assert np.isfinite(grid[2:5, 0, 3:]).all()
    np.testing.assert_array_equal(groups[:, 0], np.arange(196))
    assert (groups[:70] < 98).all()
    assert (groups[-70:] >= 98).all()
    mask = render_tube_mask(centres[[3 * 14 + 5, 3 * 14]], 112)
    assert (mask[0].sum(), mask[3].sum()) == (16 * 16, 16 * 16 + 16 * 12)


def test_occlusion_hides_covered_keypoints():
    points = np.float32([[[40, 200, 1], [200, 40, 1], [-216, 200, 1], [40, 300, 1]]])
    frames = np.arange(48, dtype=np.float32).reshape(1, 4, 4, 3)
    mask = np.zeros((1, 4, 4), np.float32)
    mask[0, 3, 0] = 1
    hidden = build_modality(load_config("vknet")).occlude_example(
        Window(frames, points, None, None), jnp.asarray(mask)
    )
    np.testing.assert_array_equal(hidden.points[0, :, 2], [0, 1, 1, 1])
    np.testing.assert_array_equal(
        hidden.frames, np.where(mask[..., None], [22.5, 23.5, 24.5], frames)
    )


def test_importance_matches_probability_drops_and_first_order_estimate(run, clip):
    recognizer = sldisent.load(run)
    recognizer.classifier.temperatures = {}  # Importance is measured before calibration.
    occluder, (frames,) = Occluder(recognizer, "location"), recognizer.inputs(*clip)
    centres, groups = trace_tubes(frames)
    masks = np.stack([render_tube_mask(centres[group], frames.shape[1]) for group in groups])

    def compute_expected(strength, start=0):
        weights = start + strength * np.concatenate([0 * masks[:1], masks])[..., None]
        pixels = (frames + weights * (frames.mean(axis=(0, 1, 2)) - frames)).astype(np.float32)
        results = recognizer.classifier.classify_clips(recognizer.variables, pixels[:, None], 8)
        plain, *masked = (result["location"][1] for result in results)
        return np.tensordot(
            (plain - np.array(masked)) / strength / masks.sum(axis=(1, 2, 3)), masks, 1
        )

    for fast, expected, tolerance in (
        (False, compute_expected(1), 1e-2),
        (True, compute_expected(0.005, start=0.5), 0.2),
    ):
        importance = occluder.compute_importance(frames, 1, fast=fast).importance
        assert np.linalg.norm(importance - expected) < tolerance * np.linalg.norm(expected)


def test_explain_renders_compared_runs(run, clip, tmp_path):
    def run_explain(name, *more):
        return main(
            [
                "explain",
                str(run),
                str(clip[0]),
                "--keypoints",
                str(clip[1].parent),
                "--fast",
                "--out",
                str(tmp_path / name),
                *more,
            ]
        )

    assert (
        run_explain("two.webm", "--compare", str(run))
        == run_explain("one.png", "--head", "location", "--label", "chin")
        == 0
    )
    frames = [frame for _, frame in VideoFile(tmp_path / "two.webm").iterate_frames()]
    assert np.shape(frames) == (4, 388, 720, 3)
    assert b"V_VP9" in (tmp_path / "two.webm").read_bytes()
    sheet = (tmp_path / "one.png").read_bytes()
    assert cv2.imread(tmp_path / "one.png").shape == (228, 1600, 3)
    assert (
        run_explain("one.png")
        == run_explain("one.gif")
        == run_explain("new.png", "--label", "x")
        == 1
    )
    assert (tmp_path / "one.png").read_bytes() == sheet
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one.png", "two.webm"]


@pytest.mark.slow
def test_keypoint_stream_importance_is_limited_to_keypoints(vknet_run, clip):
    (explanation,) = sldisent.explain(vknet_run, *clip, head="movement", fast=True)
    assert explanation.importance.shape == (16, 64, 64)
    (window,) = sldisent.load(vknet_run).inputs(*clip)
    points = window.points[..., :2]
    seen = points.any(axis=-1) & ((points >= 0) & (points < 256)).all(axis=-1)
    (time, _), (x, y) = seen.nonzero(), (points[seen] / 4).astype(int).T
    centres, groups = trace_tubes(explanation.frames)
    masks = np.stack([render_tube_mask(centres[group], 64) for group in groups]).astype(bool)
    # Whatever the weights, a mask matters only if it hides a keypoint.
    reached = masks[masks[:, time, y, x].any(axis=1)].any(axis=0)
    assert reached.mean() < 0.9
    np.testing.assert_array_equal(explanation.importance != 0, reached)
    with pytest.raises(UserError, match="has no head 'location'"):
        sldisent.explain(vknet_run, *clip, head="location")


def test_scores_match_closed_form_for_additive_model():
    weights = np.arange(15.0).reshape(3, 5) / 105

    actual = compute_scores(lambda masks: np.tensordot(1 - masks, weights), [weights])

    # After deleting all but the n smallest weights, n (n - 1) / 210 remains.
    expected = np.mean([n * (n - 1) / 210 for n in range(16)])
    assert actual == pytest.approx((expected, 1 - expected))


@pytest.mark.parametrize("fps", [12.5, 25, 50])
@pytest.mark.parametrize("is_left_handed", [False, True])
def test_cell_importance_maps_to_source_joints_and_frames(fps, is_left_handed):
    sign = generate_keypoints()
    keypoints = append_boundary_artefact(sign[::-1], 0, (0, 0.3), 25)[::-1]
    keypoints = keypoints[np.arange(0, len(keypoints), 25 / fps).astype(int)]
    # The confidence of the nose passes through the preprocessing, and so labels each frame.
    keypoints[:, 0, 2] = 1 + np.arange(len(keypoints)) / 4
    expected_joints = np.r_[117:121]  # The right index finger.
    if is_left_handed:
        keypoints = keypoints[:, SWAPPED_BODY][:, SWAPPED_HANDS] * np.float32([-1, 1, 1])
        expected_joints = np.r_[96:100]
    times = np.arange(len(keypoints)) / fps
    skeleton, source = compute_skeleton(keypoints, times, load_config("skeleton").data)
    cells = np.zeros(CELL_SHAPE)
    cells[2, 9] = 1  # Steps 16 to 19 of the dominant index finger.

    actual = map_cells_to_clip(cells, source, len(keypoints))

    assert source.frame_indices[0] > 0
    assert actual.sum() == pytest.approx(1)
    np.testing.assert_array_equal(np.flatnonzero(actual.any(axis=0)), expected_joints)
    expected_frame = 4 * (skeleton.points[16:20, 0, 2].astype(float).mean() - 1)
    assert actual.sum(axis=1) @ np.arange(len(actual)) == pytest.approx(expected_frame, abs=0.5)


def test_skeleton_explanation_follows_handedness_and_beats_random_map(skeleton_run):
    keypoints = generate_keypoints()
    keypoints[:, 91:112] = 0
    order = SWAPPED_BODY[SWAPPED_HANDS]
    mirrored = keypoints[:, order] * np.float32([-1, 1, 1]) + np.float32([160, 0, 0])

    (expected,) = sldisent.explain(skeleton_run, keypoints)
    (actual,) = sldisent.explain(skeleton_run, mirrored)

    assert expected.scores.deletion < expected.random_scores.deletion
    assert expected.scores.insertion > expected.random_scores.insertion
    assert np.abs(expected.joint_importance[:, 92:112]).max() < 1e-5
    assert np.abs(expected.joint_importance[:, 113:]).max() > 1e-4
    np.testing.assert_allclose(
        actual.joint_importance[:, order], expected.joint_importance, atol=2e-5
    )


def test_explain_renders_skeleton_run_beside_rgb_run(skeleton_run, run, clip, tmp_path):
    actual, _ = sldisent.explain(
        skeleton_run, *clip, compare=[run], fast=True, out=tmp_path / "both.webm"
    )

    expected = sldisent.load(skeleton_run).predict(*clip)["gloss"].top(1)[0]
    assert (actual.label, actual.probability) == pytest.approx(expected, abs=1e-4)
    assert actual.joint_importance.shape == (len(VideoFile(clip[0]).get_timestamps()), 133)
    assert actual.importance.max() > 0
    assert VideoFile(tmp_path / "both.webm").count_packets() == len(actual.frames)
