"""Clips, predictions, scores and files as the output of a notebook cell."""

import html
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from IPython.display import HTML, Image, display
from matplotlib.figure import Figure

from sldisent.data.store import Store
from sldisent.inference.evaluate import Evaluation
from sldisent.inference.prediction import Prediction
from sldisent.keypoints.drawing import draw_skeletons

_FRAME_COUNT = 6
_SKELETON_SIZE = 192


def show_clips(store: Store, clip_count: int = 2) -> None:
    """Show frames and keypoints of `clip_count` training clips of `store`, each in its own rows."""
    clips = store.clips("train")
    rows = []
    for clip_index in np.unique(np.linspace(0, len(clips) - 1, clip_count, dtype=int)):
        clip = clips[clip_index]
        indices = np.linspace(0, len(clip.times) - 1, _FRAME_COUNT + 2, dtype=int)[1:-1]
        if clip.has_frames:
            rows.append(np.hstack([clip.picture(index) for index in indices]))
        if clip.keypoints.any():
            rows.append(np.hstack(draw_skeletons(clip.keypoints[indices], _SKELETON_SIZE)))
    figure = Figure((9, 1.55 * len(rows)), layout="constrained")
    for axes, row in zip(figure.subplots(len(rows), squeeze=False).flat, rows, strict=True):
        axes.imshow(row)
        axes.set_axis_off()
    show_figure(figure)


def show_prediction(heads: Mapping[str, Prediction], top_k: int = 3) -> None:
    """Show the status and the `top_k` most probable labels of each of `heads`."""
    _show_table(
        ["Head", "Status", "Most probable labels"],
        [
            [name, prediction.status, prediction.format_alternatives(top_k)]
            for name, prediction in heads.items()
        ],
    )


def show_scores(evaluations: Mapping[str, Evaluation], heads: Sequence[str] = ()) -> None:
    """Show the micro F1 of `heads` in `evaluations`, by name, beside that of the majority label.

    By default, all heads are shown. With one label per clip, micro F1 equals top-1 accuracy.
    """
    rows = []
    for name, evaluation in evaluations.items():
        scores = evaluation.scores
        for head, head_scores in scores["heads"].items():
            if head_scores["clips"] and (not heads or head in heads):
                values = [f"{head_scores[key]:.1%}" for key in ("micro_f1", "majority_micro_f1")]
                rows.append([name, head, *values, head_scores["clips"], scores["protocol"]])
    _show_table(["Model", "Head", "Micro F1", "Most frequent label", "Clips", "Protocol"], rows)


def show_figure(figure: Figure) -> None:
    """Show `figure`, whatever Matplotlib's backend is."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    display(Image(buffer.getvalue()))


def show_file(path: Path) -> None:
    """Show the HTML page or the image at `path`."""
    if path.suffix != ".html":
        display(Image(filename=path))
        return
    page = html.escape(path.read_text(encoding="utf-8"))
    display(HTML(f'<div><iframe srcdoc="{page}" width="100%" height="700"></iframe></div>'))


def _show_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def format_row(cells: Sequence[Any], tag: str) -> str:
        content = (f'<{tag} style="text-align: left">{html.escape(str(x))}</{tag}>' for x in cells)
        return f"<tr>{''.join(content)}</tr>"

    body = "".join(format_row(row, "td") for row in rows)
    display(HTML(f"<table>{format_row(header, 'th')}{body}</table>"))
