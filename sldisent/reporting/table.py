"""A sweep's table, as sweep.json and as Markdown, CSV and LaTeX."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NotRequired, TypedDict

import msgspec
import numpy as np

from sldisent.evaluation.comparison import ScoreSummary
from sldisent.evaluation.uncertainty import Gain
from sldisent.io.documents import (
    add_checksum,
    create_file_atomically,
    read_document,
    validate_content,
    write_document,
)
from sldisent.io.tables import write_csv

FORMAT_VERSION = 1
SWEEP_FILENAME = "sweep.json"
_CSV_HEADER = ("row", "split", "head", "score", "seeds", "mean", "sd", "p")
_CSV_GAIN_HEADER = ("gain", "gain_low", "gain_high", "gain_seed_low", "gain_seed_high")
_DEFAULT_COLUMNS = ("main", "worst_signer", "probe_spatial", "probe_temporal")
_TITLES = {
    **{f"top{k}": f"top-{k}" for k in (1, 3, 5)},
    **{f"top{k}_per_class": f"top-{k} per class" for k in (1, 3, 5)},
    "micro_f1": "micro-F1",
    "macro_f1": "macro F1",
    "probe_spatial": "spatial probe",
    "probe_temporal": "temporal probe",
}
_LATEX_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # After a row terminator, LaTeX would parse "[" and "*" as its options.
    "[": "{[}",
    "*": "{*}",
    "\n": " ",
}


class _SweepSchema(TypedDict):
    """The content of sweep.json. A figure is [row, split, head, score, values, p].

    `gains` has the `ScoreSummary.gain` of each figure. Sweeps of 0.5 and earlier lack it.
    """

    data_fingerprint: str
    figures: list[
        tuple[str, str, str, str, Annotated[list[float], msgspec.Meta(min_length=1)], float | None]
    ]
    gains: NotRequired[list[Gain | None]]
    columns: list[str]
    notes: list[str]
    runs: dict[str, list[str]]


@dataclass(frozen=True)
class Table:
    """`columns` names the scores to show, and `runs` each row's first-seed directories."""

    data_fingerprint: str
    figures: list[ScoreSummary] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def open(cls, directory: Path) -> "Table":
        """Read the table in `directory`. It is empty until the sweep has finished once."""
        content = read_document(directory / SWEEP_FILENAME, "a sweep directory", FORMAT_VERSION)
        content = validate_content(content, _SweepSchema, directory / SWEEP_FILENAME)
        gains = itertools.chain(content.get("gains", []), itertools.repeat(None))
        return cls(
            data_fingerprint=content["data_fingerprint"],
            figures=[
                ScoreSummary(row, split, head, score, values, p, gain and Gain(*gain))
                for (row, split, head, score, values, p), gain in zip(
                    content["figures"], gains, strict=False
                )
            ],
            columns=content["columns"],
            notes=content["notes"],
            runs=content["runs"],
        )

    def save(self, directory: Path) -> None:
        """Write sweep.json and table.{md,tex,csv} to `directory`. The CSV has every score."""
        content = {
            "data_fingerprint": self.data_fingerprint,
            "figures": [[*_get_key(figure), figure.values, figure.p] for figure in self.figures],
            "gains": [figure.gain for figure in self.figures],
            "columns": self.columns,
            "notes": self.notes,
            "runs": self.runs,
        }
        write_document(directory / SWEEP_FILENAME, add_checksum(content), FORMAT_VERSION)
        if not self.figures:
            return
        for name, text in (("table.md", self.markdown()), ("table.tex", self.latex())):
            with create_file_atomically(directory / name) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        rows = [
            [
                *_get_key(figure),
                len(figure.values),
                float(np.mean(figure.values)),
                _compute_standard_deviation(figure),
                figure.p,
                *(figure.gain or [None] * len(_CSV_GAIN_HEADER)),
            ]
            for figure in self.figures
        ]
        write_csv(directory / "table.csv", [_CSV_HEADER + _CSV_GAIN_HEADER, *rows])

    def format_cells(self) -> list[list[str]]:
        """Return the header and the rows as strings."""
        figures = {_get_key(figure): figure for figure in self.figures}
        available_keys = dict.fromkeys(key[1:] for key in figures)
        groups = dict.fromkeys(key[:2] for key in available_keys)
        is_multi_head = len({head for _, head in groups if head}) > 1
        keys = [
            key
            for group in groups
            for score in self.columns or _DEFAULT_COLUMNS
            for main_score in ["top1" if (*group, "top1") in available_keys else "micro_f1"]
            if (key := (*group, main_score if score == "main" else score)) in available_keys
        ]
        rows = list(dict.fromkeys(figure.row for figure in self.figures))
        columns = [["Variant", *rows]]
        for split, head, score in keys:
            prefix = [*filter(None, (split, head if is_multi_head else ""))]
            title = " ".join([*prefix, _TITLES.get(score, score.replace("_", " "))])
            cells = [figures.get((row, split, head, score)) for row in rows]
            columns.append([title, *map(_format_cell, cells)])
            if any(gains := [_format_gain(figure) for figure in cells]):
                columns.append([f"{title} gain", *gains])
        return [list(row) for row in zip(*columns, strict=True)]

    def format_footnotes(self) -> list[str]:
        """Return `notes` and the majority-class baselines of the first row."""
        first_row_figures = [figure for figure in self.figures if figure.row == self.figures[0].row]
        baselines = [
            f"{figure.split} {figure.head} {np.mean(figure.values):.1%}"
            for figure in first_row_figures
            if figure.score == "majority_micro_f1"
        ]
        chance = [
            figure.values[0] for figure in first_row_figures if figure.score == "probe_chance"
        ]
        return [
            *self.notes,
            f"Always answering the most frequent training label: {', '.join(baselines)}.",
            *(f"A probe at chance scores {value:.1%}; lower is better." for value in chance),
        ]

    def markdown(self) -> str:
        """Return a Markdown pipe table followed by the footnotes."""

        def escape_markdown(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))

        header, *rows = [[escape_markdown(cell) for cell in row] for row in self.format_cells()]
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([*lines, "", *map(escape_markdown, self.format_footnotes()), ""])

    def latex(self) -> str:
        """Return a LaTeX table for the booktabs package."""
        escapes = str.maketrans(_LATEX_ESCAPES)
        header, *rows = [
            " & ".join(cell.translate(escapes) for cell in row) + r" \\"
            for row in self.format_cells()
        ]
        return "\n".join(
            [
                r"\begin{table}",
                rf"\caption{{{' '.join(self.format_footnotes()).translate(escapes)}}}",
                rf"\begin{{tabular}}{{l{'r' * (len(self.format_cells()[0]) - 1)}}}",
                *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
                *(r"\end{tabular}", r"\end{table}", ""),
            ]
        )


def _get_key(figure: ScoreSummary) -> tuple[str, str, str, str]:
    return figure.row, figure.split, figure.head, figure.score


def _compute_standard_deviation(figure: ScoreSummary) -> float | None:
    return float(np.std(figure.values, ddof=1)) if len(figure.values) > 1 else None


def _format_cell(figure: ScoreSummary | None) -> str:
    if figure is None:
        return ""
    text = f"{100 * np.mean(figure.values):.1f}"
    if (deviation := _compute_standard_deviation(figure)) is not None:
        text += f" ± {100 * deviation:.1f}"
    if figure.p is not None:
        text += " (p < 0.01)" if figure.p < 0.01 else f" (p = {figure.p:.2f})"
    return text


def _format_gain(figure: ScoreSummary | None) -> str:
    if figure is None or figure.gain is None:
        return ""
    gain = figure.gain
    return f"{100 * gain.mean:+.1f} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})"
