"""`report`: one self-contained HTML page about runs and sweeps."""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from os import PathLike
from pathlib import Path

import jinja2

from sldisent.config.settings import flatten_config
from sldisent.errors import UserError
from sldisent.evaluation.metrics import MIN_SIGNER_CLIPS
from sldisent.io.documents import check_new_file, check_output_directory, create_file_atomically
from sldisent.io.urls import restore_urls
from sldisent.reporting.animation import FRAME_COUNT
from sldisent.reporting.figures import render_figures
from sldisent.reporting.report_data import ReportData, collect_report_data
from sldisent.reporting.table import SWEEP_FILENAME, Table
from sldisent.runs.metadata import Run
from sldisent.runs.pretrained import resolve_run_path

_COVERAGES = (0.25, 0.5, 0.75, 0.9, 1.0)


def report(
    sources: Sequence[str | PathLike] | str | PathLike,
    out: str | PathLike,
    *,
    data: str | PathLike | None = None,
    split: str | None = None,
    figures: str | PathLike | None = None,
    frames: bool = False,
) -> Path:
    """Write the report to `out`, and return that path.

    Args:
        sources: Run or sweep directories. Each row of a sweep is represented by its first run.
        out: The HTML file, which must not exist.
        data: The store to evaluate on; by default the one that each run was trained on.
        split: By default test, or val if there is no test split or the sweeps scored only val.
        figures: A new directory that receives each figure as PDF and SVG.
        frames: Whether to show video frames instead of keypoints, for the clips that have
            frames. The frames show the signers' faces.
    """
    sources = [sources] if isinstance(sources, str | PathLike) else sources
    paths = list(map(resolve_run_path, sources))
    tables, run_directories = _resolve_sources(paths)
    if figures:
        check_output_directory(Path(figures))
    check_new_file(Path(out))
    scored_splits = {figure.split for table in tables.values() for figure in table.figures}
    if tables and "test" not in scored_splits:
        split = split or "val"
    runs = [
        collect_report_data(name, directory, data, split, frames, len(run_directories))
        for name, directory in run_directories.items()
    ]
    heads = list(dict.fromkeys(head for run in runs for head in run.scores["heads"]))

    svg_figures = render_figures(runs, heads, "svg")
    if figures:
        pdf_figures = render_figures(runs, heads, "pdf")
        Path(figures).mkdir(parents=True, exist_ok=True)
        for suffix, contents in ((".svg", svg_figures), (".pdf", pdf_figures)):
            for name, content in contents.items():
                with create_file_atomically(Path(figures, name + suffix)) as temporary_path:
                    temporary_path.write_bytes(content)

    page = _render_page(runs, heads, tables, svg_figures, frames)
    with create_file_atomically(Path(out)) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="replace")
    return Path(out)


def _render_page(
    runs: list[ReportData],
    heads: list[str],
    tables: dict[str, Table],
    svg_figures: dict[str, bytes],
    show_frames: bool,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sldisent.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "percent": lambda fraction: f"{fraction:.1%}" if isinstance(fraction, float) else "",
    }
    # The script is not a template, and the Content-Security-Policy allows only its hash.
    script = resources.files("sldisent.reporting").joinpath("sort_tables.js").read_text("utf-8")
    runs_by_head = {head: [run for run in runs if head in run.errors] for head in heads}
    return environment.get_template("page.html").render(
        runs=runs,
        heads=heads,
        runs_by_head=runs_by_head,
        labels_by_head={head: _sort_labels(runs_by_head[head], head) for head in heads},
        tables=tables,
        svg_figures=svg_figures,
        settings=_get_differing_settings(runs),
        min_signer_clips=MIN_SIGNER_CLIPS,
        coverages=_COVERAGES,
        frame_count=FRAME_COUNT,
        show_frames=show_frames,
        script=script,
        script_digest=hashlib.sha256(script.encode()).digest(),
    )


def _sort_labels(runs: list[ReportData], head: str) -> list[str]:
    """Return the labels of `head` in ascending order of recall, in the first run that has each."""
    sort_keys: dict[str, tuple[float, int, str]] = {}
    for run in runs:
        for label, scores in run.errors[head].label_scores.items():
            recall = math.inf if scores.recall is None else scores.recall
            sort_keys.setdefault(label, (recall, -scores.true_count, label))
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _resolve_sources(paths: list[Path]) -> tuple[dict[str, Table], dict[str, Path]]:
    """Return the sweep tables and the run directories in `paths`, each by display name."""
    tables = {}
    run_directories = {}
    name_counts = Counter(path.resolve().name for path in paths)
    for path in paths:
        name = (
            path.resolve().name
            if name_counts[path.resolve().name] == 1
            else restore_urls(str(path))
        )
        if not (path / SWEEP_FILENAME).exists():
            run_directories[name] = Run.open(path).path
            continue
        table = Table.open(path)
        if not table.figures:
            raise UserError(f"{path}: this sweep has not finished; run it again to resume")
        tables[name] = table
        for row, runs in table.runs.items():
            run_directories[row if len(paths) == 1 else f"{name}: {row}"] = path / runs[0]
    if not run_directories:
        raise UserError("`sources` is empty; a report needs a run or a sweep")
    return tables, run_directories


def _get_differing_settings(runs: list[ReportData]) -> dict[str, list[object]]:
    """Return each run's value of `model.backbone` and of the config keys that differ."""
    configs = [flatten_config(run.run.config) for run in runs]
    values_by_key = {key: [config[key] for config in configs] for key in configs[0]}
    return {
        key: values
        for key, values in values_by_key.items()
        if len(set(values)) > 1 or key == "model.backbone"
    }
