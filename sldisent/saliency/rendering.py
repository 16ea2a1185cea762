"""Rendering of importance maps as a video that plays in a browser, or as a contact sheet."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import matplotlib.style
import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from sldisent.io.documents import create_file_atomically
from sldisent.io.fonts import FontSelection, add_direction_marks, select_fonts
from sldisent.io.video import Frame, write_video
from sldisent.saliency.scores import Scores

VIDEO_FORMATS = (".webm", ".mp4")
SHEET_FORMATS = (".png", ".jpg", ".jpeg")
_VIDEO_HEIGHT = 360
_VIDEO_SECONDS = 4  # Slow motion: a sign lasts about one second.
_SHEET_ROW_HEIGHT = 200
_SHEET_COLUMN_COUNT = 8
_MAX_ASPECT_RATIO = 3.0
_MAX_OPACITY = 0.7
_CAPTION_FONT_SIZE = 14
_CAPTION_LINE_HEIGHT = 28
_CAPTION_MARGIN = 6
_POINTS_PER_INCH = 72  # As the resolution, it makes one point one pixel.


@dataclass(frozen=True)
class Explanation:
    """The importance of each pixel of `frames` for `label`, according to `run`.

    Attributes:
        frames: The input of `run`, or for a skeleton run, frames of the sign with its keypoints.
        importance: For a skeleton run, this is a drawing of the positive `joint_importance`.
        aspect: The width of the frames over their height before they were resized.
        joint_importance: For a skeleton run, the importance of each keypoint in each frame of the
            whole clip.
        scores: The deletion and insertion scores, if they were computed.
        random_scores: Those of a random map.
    """

    run: str
    head: str
    label: str
    probability: float
    frames: UInt8[np.ndarray, "time height width 3"]
    importance: Float[np.ndarray, "time height width"]
    aspect: float
    joint_importance: Float[np.ndarray, "frames 133"] | None = None
    scores: Scores | None = None
    random_scores: Scores | None = None


def write_explanations(path: Path, explanations: Sequence[Explanation]) -> None:
    """Write a video with `explanations` side by side, or a sheet with a row for each."""
    captions = list(map(_format_caption, explanations))
    fonts = select_fonts(captions)
    fonts.warn_if_incomplete(path)
    with create_file_atomically(
        path, path.suffix
    ) as temporary_path:  # The suffix selects the container.
        if path.suffix.lower() in VIDEO_FORMATS:
            frames = _render_video(explanations, captions, fonts)
            write_video(temporary_path, frames, len(frames) / _VIDEO_SECONDS, "vp09")
        else:
            sheet = _render_sheet(explanations, captions, fonts)
            temporary_path.write_bytes(cv2.imencode(path.suffix, sheet[..., ::-1])[1].tobytes())


def render_caption(caption: str, width: int, fonts: FontSelection) -> Frame:
    """Return `caption` in white on black, wrapped to `width` pixels."""
    caption = fonts.escape_text(caption)
    with matplotlib.style.context("default"):  # Ignore the user's matplotlibrc.
        figure = Figure(dpi=_POINTS_PER_INCH, facecolor="black")
        canvas = FigureCanvasAgg(figure)
        text = figure.text(
            _CAPTION_MARGIN / width,
            0.5,
            caption,
            color="white",
            family=fonts.families,
            size=_CAPTION_FONT_SIZE,
            verticalalignment="center",
            parse_math=False,
        )
        # Matplotlib wraps only at spaces, which Chinese, Japanese and Thai do not have.
        lines = [caption]
        line_length = len(caption)
        while text.get_window_extent().width > width - 2 * _CAPTION_MARGIN and line_length > 1:
            line_length = int(0.9 * line_length)
            lines = textwrap.wrap(caption, line_length)
            text.set_text("\n".join(map(add_direction_marks, lines)))
        height = _CAPTION_LINE_HEIGHT * len(lines)
        figure.set_size_inches(width / _POINTS_PER_INCH, height / _POINTS_PER_INCH)
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def _format_caption(explanation: Explanation) -> str:
    label, head, run = map(
        add_direction_marks, (explanation.label, explanation.head, explanation.run)
    )
    caption = f"{explanation.probability:.0%} {label} ({head}, {run})"
    if explanation.scores and explanation.random_scores:
        for name, score, random_score in zip(
            Scores._fields, explanation.scores, explanation.random_scores, strict=True
        ):
            caption += f"; {name} {score:.2f} (random {random_score:.2f})"
    return caption


def _render_video(
    explanations: Sequence[Explanation], captions: Sequence[str], fonts: FontSelection
) -> UInt8[np.ndarray, "time height width 3"]:
    frame_count = max(len(explanation.frames) for explanation in explanations)
    panels = [
        np.stack(_render_overlays(explanation, frame_count, _VIDEO_HEIGHT))
        for explanation in explanations
    ]
    strips = [
        render_caption(caption, panel.shape[2], fonts)
        for caption, panel in zip(captions, panels, strict=True)
    ]
    height = max(map(len, strips))
    header = np.hstack([_pad_image(strip, height, strip.shape[1]) for strip in strips])
    return np.stack([np.vstack([header, frame]) for frame in np.concatenate(panels, axis=2)])


def _render_sheet(
    explanations: Sequence[Explanation], captions: Sequence[str], fonts: FontSelection
) -> Frame:
    rows = [
        np.hstack(_render_overlays(explanation, _SHEET_COLUMN_COUNT, _SHEET_ROW_HEIGHT))
        for explanation in explanations
    ]
    width = max(row.shape[1] for row in rows)
    images = []
    for caption, row in zip(captions, rows, strict=True):
        images += [render_caption(caption, width, fonts), _pad_image(row, len(row), width)]
    return np.vstack(images)


def _pad_image(image: Frame, height: int, width: int) -> Frame:
    return np.pad(image, ((0, height - image.shape[0]), (0, width - image.shape[1]), (0, 0)))


def _render_overlays(explanation: Explanation, frame_count: int, height: int) -> list[Frame]:
    """Return evenly spaced greyscale frames, with positive importance in red to yellow."""
    importance = np.maximum(explanation.importance, 0)
    importance /= max(importance.max(), np.finfo(np.float32).tiny)
    aspect_ratio = np.clip(explanation.aspect, 1 / _MAX_ASPECT_RATIO, _MAX_ASPECT_RATIO)
    size = (2 * round(height * aspect_ratio / 2), height)  # The video codec needs an even width.
    overlays = []
    for index in ((np.arange(frame_count) + 0.5) * len(importance) / frame_count).astype(int):
        grey = cv2.resize(cv2.cvtColor(explanation.frames[index], cv2.COLOR_RGB2GRAY), size)
        heatmap = cv2.resize(importance[index], size)
        colour = cv2.applyColorMap((255 * heatmap).astype(np.uint8), cv2.COLORMAP_AUTUMN)[..., ::-1]
        opacity = _MAX_OPACITY * np.minimum(2 * heatmap, 1)[..., None]
        overlays.append(((1 - opacity) * grey[..., None] + opacity * colour).astype(np.uint8))
    return overlays
