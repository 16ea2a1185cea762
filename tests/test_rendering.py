"""Captions in any script, and skeleton drawings."""

import cv2
import numpy as np
import pytest
from matplotlib import font_manager

from sldisent.io import fonts
from sldisent.io.video import VideoFile
from sldisent.keypoints.drawing import draw_skeletons
from sldisent.saliency.rendering import Explanation, render_caption, write_explanations

# A glyph that Matplotlib draws as a placeholder box raises this warning.
pytestmark = pytest.mark.filterwarnings("error:Glyph .* missing")

LABEL_PAIRS = [("飲む", "書く"), ("책", "물"), ("किताब", "पानी"), ("น้ำ", "ข้าว"), ("ٹھیک", "ہے")]


def make_explanation(label):
    frames = np.zeros((2, 8, 8, 3), np.uint8)
    return Explanation("run", "gloss", label, 0.5, frames, np.zeros((2, 8, 8), np.float32), 1)


def render_text(text):
    return render_caption(text, 200, fonts.select_fonts([text]))


@pytest.fixture
def without_system_fonts(monkeypatch):
    families = {"DejaVu Sans": font_manager.findfont("DejaVu Sans")}
    monkeypatch.setattr(fonts, "_list_font_families", lambda: families)


@pytest.mark.parametrize("has_system_fonts", [True, False])
def test_labels_in_any_script_have_distinct_captions(has_system_fonts, request, tmp_path):
    if not has_system_fonts:
        request.getfixturevalue("without_system_fonts")
    labels = [*(label for pair in LABEL_PAIRS for label in pair), "?", "??", "$^$\n\udcff"]

    write_explanations(tmp_path / "sheet.png", list(map(make_explanation, labels)))

    rows = np.split(cv2.imread(tmp_path / "sheet.png"), len(labels))
    assert len({row.tobytes() for row in rows}) == len(labels)


@pytest.mark.usefixtures("without_system_fonts")
def test_missing_glyphs_are_drawn_as_code_points():
    np.testing.assert_array_equal(render_text("飲む ğ"), render_text("[U+98F2][U+3080] ğ"))


def test_installed_font_is_selected_for_missing_glyph():
    # DejaVu Sans lacks this mathematical letter, and Matplotlib includes other fonts that have it.
    selection = fonts.select_fonts(["\U0001d400"])
    assert len(selection.families) == 2
    assert not selection.missing_characters


def test_arabic_is_joined_and_hebrew_is_right_to_left():
    # These are the initial and final presentation forms of the letter beh.
    np.testing.assert_array_equal(render_text("\u0628\u0628"), render_text("\ufe91\ufe90"))
    # U+202D forces left-to-right order.
    np.testing.assert_array_equal(render_text("\u05d0\u05d1"), render_text("\u202d\u05d1\u05d0"))


def test_long_caption_wraps_within_video_panel(tmp_path):
    write_explanations(tmp_path / "video.webm", [make_explanation("w" * 60), make_explanation("a")])
    _, frame = next(iter(VideoFile(tmp_path / "video.webm").iterate_frames()))
    assert frame.shape[0] > 360 + 28
    assert frame.shape[1] == 720
    assert not render_text("w" * 60)[:, -3:].any()


def make_keypoints():
    """Return one frame with the left hand raised, and no right hand."""
    keypoints = np.zeros((1, 133, 3))
    keypoints[0, [0, 5, 6, 7, 9], :2] = [(100, 40), (140, 90), (60, 90), (170, 150), (170, 60)]
    keypoints[0, 91:112, :2] = np.random.default_rng(0).uniform((160, 30), (190, 60), (21, 2))
    keypoints[..., 2] = keypoints[..., 0] > 0
    return keypoints


def test_skeleton_shows_only_detected_hand_at_correct_position():
    (image,) = draw_skeletons(make_keypoints(), 200).astype(int)
    blueness = image[..., 2] - image[..., 0]
    rows, columns = np.nonzero(blueness > 80)
    assert len(rows) > 100
    assert rows.max() < 100 < columns.min()
    assert blueness.min() >= 0


def test_skeleton_is_independent_of_camera_and_facial_landmarks():
    keypoints = make_keypoints()
    transformed = keypoints * (4, 4, 1) + (512, 256, 0)
    transformed[:, 23:91] = (600, 300, 1)
    np.testing.assert_array_equal(draw_skeletons(transformed, 100), draw_skeletons(keypoints, 100))


def test_skeleton_without_keypoints_is_blank():
    images = draw_skeletons(np.zeros((2, 133, 3)), 32)
    assert (images == images[0, 0, 0]).all()
