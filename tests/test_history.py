import json
from dataclasses import replace
from pathlib import Path

import pytest

from sldisent.config.loading import load_config
from sldisent.experiments.sweep import _describe_stalled_runs, _needs_paired_rows
from sldisent.runs.history import find_stalled_heads, warn_about_stalled_heads
from sldisent.runs.metadata import Run


def write_run(path, accuracies, config="shallow", **fields):
    """Write a run of 400 steps and 50 glosses whose training accuracies are `accuracies`."""
    path.mkdir(parents=True)
    run = Run(path, load_config(config), {"gloss": list(map(str, range(50)))}, 400, **fields)
    run.write()
    rows = [
        {"step": step, "split": "train", "loss/head/gloss": 1.0, "accuracy/head/gloss": accuracy}
        for step, accuracy in enumerate(accuracies, 1)
    ]
    rows.append({"step": len(rows), "split": "val", "top1/gloss": 1.0})
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return run


@pytest.mark.parametrize(
    ("accuracies", "majority_rates", "expected"),
    [
        ([0.5] * 300 + [0.03] * 100, {}, {"gloss": 0.03}),
        ([0.03] * 360 + [0.13] * 40, {}, {}),
        ([0.47] * 400, {"gloss": 0.45}, {"gloss": 0.47}),
        ([0.03] * 399, {}, {}),
    ],
)
def test_stalled_head_is_near_majority_rate_at_last_step(
    tmp_path, caplog, accuracies, majority_rates, expected
):
    write_run(tmp_path / "run", accuracies, majority_rates=majority_rates)
    assert warn_about_stalled_heads(Run.open(tmp_path / "run")) == pytest.approx(expected)
    assert ("near chance" in caplog.text) == bool(expected)


def test_run_without_metrics_has_no_stalled_heads(tmp_path):
    run = write_run(tmp_path / "run", [0.0] * 400)
    assert find_stalled_heads(run) == {"gloss": 0}
    assert find_stalled_heads(replace(run, path=Path(tmp_path))) == {}


def test_sweep_footnote_counts_stalled_runs(tmp_path):
    write_run(tmp_path / "runs/good", [0.9] * 400)
    write_run(tmp_path / "runs/stalled", [0.02] * 400)
    results = {"baseline": [[{"run": "good"}]], "mse": [[{"run": "good"}], [{"run": "stalled"}]]}
    (actual,) = _describe_stalled_runs(results, tmp_path)
    assert actual.endswith(": mse (1 of 2 runs).")


def test_sweep_pairs_all_rows_unless_it_started_without(tmp_path):
    baseline, kl, mse = (load_config(f"skeleton:{name}") for name in ("baseline", "kl", "mse"))
    assert _needs_paired_rows([baseline, mse], tmp_path)
    assert not _needs_paired_rows([baseline, kl], tmp_path)
    write_run(tmp_path / "runs/mse", [], "skeleton:mse")
    assert not _needs_paired_rows([baseline, mse], tmp_path)
