"""The report's figures."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sldisent.evaluation.metrics import MIN_SIGNER_CLIPS
from sldisent.inference.embeddings import LAYERS
from sldisent.io.fonts import FontSelection, add_direction_marks, select_fonts
from sldisent.reporting.report_data import ReportData

type LabelFormatter = Callable[[str], str]

_WIDTH_INCHES = 10.0
_COLOURS = matplotlib.color_sequences["tab10"]
_MAX_CURVE_POINTS = 200
_MAX_COMPARED_RUNS = 3  # In one row of scatter plots.
_MAX_LABEL_LENGTH = 33
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def render_figures(
    runs: Sequence[ReportData], heads: Sequence[str], file_format: Literal["svg", "pdf"]
) -> dict[str, bytes]:
    """Return the content of each figure of `runs` in `file_format`, by name.

    An SVG keeps its labels as text, which the viewer draws with its own fonts. A PDF embeds the
    glyphs, so it shows the code point of a character that no installed font has.
    """
    fonts = select_fonts([*heads, *(label for run in runs for label in _list_labels(run))])
    if file_format == "svg":
        fonts = FontSelection([*fonts.families, "sans-serif"])
    fonts.warn_if_incomplete("PDF figures")

    def format_label(label: str) -> str:
        label = fonts.escape_text(label)
        if len(label) > _MAX_LABEL_LENGTH:  # The variants of a gloss differ in their suffixes.
            half_length = _MAX_LABEL_LENGTH // 2
            label = f"{label[:half_length]}…{label[-half_length:]}"
        return add_direction_marks(label)

    style: Any = _STYLE | {"font.family": fonts.families}
    metadata = {"Date": None} if file_format == "svg" else None
    contents = {}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        if file_format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in _plot_figures(runs, heads, format_label):
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, metadata=metadata)
            contents[name] = buffer.getvalue()
    return contents


def _list_labels(run: ReportData) -> list[str]:
    return [run.name, *run.scores["signers"], *run.embeddings.signers, *run.embeddings.glosses]


def _plot_figures(
    runs: Sequence[ReportData], heads: Sequence[str], format_label: LabelFormatter
) -> Iterator[tuple[str, Figure]]:
    yield "curves", _plot_learning_curves(runs, format_label)
    yield "likeness", _plot_pair_similarity(runs, format_label)
    for number, head in enumerate(heads, 1):
        yield f"signers-{number}", _plot_signer_scores(runs, head, format_label)
        yield f"coverage-{number}", _plot_coverage_curves(runs, head, format_label)
    if 1 < len(runs) <= _MAX_COMPARED_RUNS:
        yield "embeddings", _plot_embedding_comparison(runs, format_label)
    for number, run in enumerate(runs, 1):
        yield f"embeddings-{number}", _plot_embeddings(run, format_label)


def _get_colour(index: int) -> Any:
    return _COLOURS[index % len(_COLOURS)]


def _add_run_legend(
    figure: Figure, handles: Sequence[Any], runs: Sequence[ReportData], format_label: LabelFormatter
) -> None:
    names = [format_label(run.name) for run in runs]
    figure.legend(handles, names, loc="outside lower center", ncols=min(4, len(runs)))


def _plot_learning_curves(runs: Sequence[ReportData], format_label: LabelFormatter) -> Figure:
    """Plot each metric's mean over the heads against the step."""
    panels = {
        "Training loss of the heads": ("train", ("loss/head/",)),
        "Training accuracy": ("train", ("accuracy/head/",)),
        "Validation top-1 or micro-F1": ("val", ("top1/", "micro_f1/")),
    }
    if any("accuracy/signer" in row for run in runs for row in run.history):
        panels["The adversary's accuracy"] = ("train", ("accuracy/signer",))
    figure = Figure((_WIDTH_INCHES, 3))
    for axes, (title, (split, prefixes)) in zip(
        figure.subplots(1, len(panels)), panels.items(), strict=True
    ):
        line_format = ".-" if split == "val" else "-"
        for run_index, run in enumerate(runs):
            points = [
                (row["step"], np.mean(values))
                for row in run.history
                if row["split"] == split
                and (values := [row[key] for key in row if key.startswith(prefixes)])
            ]
            chunks = np.array_split(points, min(len(points), _MAX_CURVE_POINTS)) if points else []
            curve = np.reshape([chunk.mean(axis=0) for chunk in chunks], (-1, 2))
            axes.plot(*curve.T, line_format, color=_get_colour(run_index), linewidth=1)
        axes.set(title=title, xlabel="step", ylim=(0, None if "loss" in title else 1.02))
    _add_run_legend(figure, figure.axes[0].lines, runs, format_label)
    return figure


def _plot_signer_scores(
    runs: Sequence[ReportData], head: str, format_label: LabelFormatter
) -> Figure:
    """Plot a row for each signer, in ascending order of the first run's score.

    Signers with fewer than `MIN_SIGNER_CLIPS` clips come last, and their markers are faint.
    """
    run_scores = [
        {
            signer: scores["heads"][head]
            for signer, scores in run.scores["signers"].items()
            if head in scores["heads"]
        }
        for run in runs
    ]
    first_scores = {
        signer: scores for by_signer in reversed(run_scores) for signer, scores in by_signer.items()
    }

    def get_percentage(scores: dict[str, Any]) -> float:
        return 100 * scores["top1" if "top1" in scores else "micro_f1"]

    def get_sort_key(signer: str) -> tuple[bool, float, int]:
        scores = first_scores[signer]
        return scores["clips"] < MIN_SIGNER_CLIPS, get_percentage(scores), -scores["clips"]

    signers = sorted(first_scores, key=get_sort_key)
    figure = Figure((_WIDTH_INCHES, min(40, 1.2 + 0.2 * len(signers))))
    axes = figure.subplots()
    handles = []
    for run_index, by_signer in enumerate(run_scores):
        colour = _get_colour(run_index)
        offset = 0.5 * ((run_index + 0.5) / len(runs) - 0.5)
        handles.append(axes.scatter([], [], 22, color=colour))
        axes.scatter(
            [get_percentage(scores) for scores in by_signer.values()],
            [signers.index(signer) + offset for signer in by_signer],
            22,
            color=[
                (*colour, 0.35 if scores["clips"] < MIN_SIGNER_CLIPS else 1)
                for scores in by_signer.values()
            ],
            zorder=2,
        )
    tick_labels = [f"{format_label(name)} ({first_scores[name]['clips']})" for name in signers]
    axes.set_yticks(range(len(signers)), tick_labels)
    axes.set(xlim=(-2, 102), ylim=(len(signers) - 0.4, -0.6), ylabel="signer (clips)")
    axes.set_xlabel(f"{format_label(head)}: top-1 or micro-F1, %")
    axes.grid(color="0.9")
    _add_run_legend(figure, handles, runs, format_label)
    return figure


def _plot_coverage_curves(
    runs: Sequence[ReportData], head: str, format_label: LabelFormatter
) -> Figure:
    """Plot the accuracy of `head` on its most confident clips against their share of all clips."""
    figure = Figure((_WIDTH_INCHES, 3))
    axes = figure.subplots()
    plotted_runs = []
    for run_index, run in enumerate(runs):
        if head in run.errors and (curve := run.errors[head].coverage_curve):
            points = (100 * curve.coverages, 100 * curve.accuracies)
            axes.plot(*points, ".-", markevery=[-1], color=_get_colour(run_index), linewidth=1.2)
            plotted_runs.append(run)
    axes.set(xlim=(0, 101), xlabel="coverage, %", ylabel="accuracy, %", title=format_label(head))
    axes.grid(color="0.9")
    if plotted_runs:
        _add_run_legend(figure, axes.lines, plotted_runs, format_label)
    return figure


def _plot_embeddings(run: ReportData, format_label: LabelFormatter) -> Figure:
    """Plot t-SNE as in the first paper's Figures 3 and 4."""
    figure = Figure((_WIDTH_INCHES, 6.4))
    for axes_row, grouping in zip(figure.subplots(2, 2), ("signer", "gloss"), strict=True):
        panels = [
            (f"{layer.capitalize()} embeddings by {grouping}", run, layer) for layer in LAYERS
        ]
        _scatter_embeddings(axes_row, panels, grouping, format_label)
    return figure


def _plot_embedding_comparison(runs: Sequence[ReportData], format_label: LabelFormatter) -> Figure:
    """Plot the t-SNE of the embeddings that the heads read, with a column for each of `runs`."""
    figure = Figure((_WIDTH_INCHES, 6.4))
    for axes_row, grouping in zip(figure.subplots(2, len(runs)), ("signer", "gloss"), strict=True):
        panels = [(f"{format_label(run.name)}, by {grouping}", run, "temporal") for run in runs]
        _scatter_embeddings(axes_row, panels, grouping, format_label)
    return figure


def _scatter_embeddings(
    axes_row: Sequence[Any],
    panels: Sequence[tuple[str, ReportData, str]],
    grouping: str,
    format_label: LabelFormatter,
) -> None:
    """Draw each (title, run, layer) of `panels`. The most frequent names have colours."""
    names_by_panel = [
        run.embeddings.signers if grouping == "signer" else run.embeddings.glosses
        for _, run, _ in panels
    ]
    name_counts = Counter(name for names in names_by_panel for name in names if name)
    frequent_names = [name for name, _ in name_counts.most_common(len(_COLOURS))]
    for axes, (title, run, layer), names in zip(axes_row, panels, names_by_panel, strict=True):
        points = run.projections[layer]
        axes.scatter(*points[~np.isin(names, frequent_names)].T, 8, color="0.87")
        handles = [
            axes.scatter(*points[names == name].T, 14, color=colour)
            for name, colour in zip(frequent_names, _COLOURS, strict=False)
        ]
        axes.set(title=title, xticks=[], yticks=[])
    labels = list(map(format_label, frequent_names))
    axes_row[-1].legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5))


def _plot_pair_similarity(runs: Sequence[ReportData], format_label: LabelFormatter) -> Figure:
    """Plot the similarity of each type of clip pair, as in the first paper's Figure 5."""
    pair_types = list(dict.fromkeys(key for run in runs for key in run.pair_similarity))
    figure = Figure((_WIDTH_INCHES, 3))
    bar_width = 0.8 / len(runs)
    titles = {"cosine": "Mean cosine similarity", "distance": "Mean Euclidean distance"}
    for axes, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        handles = [
            axes.bar(
                np.arange(len(pair_types)) - 0.4 + (run_index + 0.5) * bar_width,
                [run.pair_similarity.get(key, {}).get(measure, np.nan) for key in pair_types],
                bar_width,
                color=_get_colour(run_index),
            )
            for run_index, run in enumerate(runs)
        ]
        axes.set_xticks(range(len(pair_types)), pair_types)
        axes.set_title(title)
    _add_run_legend(figure, handles, runs, format_label)
    return figure
