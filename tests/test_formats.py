"""Directories that released versions wrote, from synthetic signers. Never regenerate them.

A new format version adds a directory beside these.
"""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import snapshot

import sldisent
from sldisent.cli.main import main
from sldisent.config import settings
from sldisent.experiments import run_names

FORMATS = sorted(Path(__file__).parent.glob("formats/v*"))


@pytest.mark.parametrize("directory", FORMATS, ids=lambda directory: directory.name)
def test_released_store_and_run_give_recorded_probabilities(directory):
    expected = json.loads((directory / "expected.json").read_text())
    evaluation = sldisent.evaluate(directory / "run", directory / "data")
    actual = [heads["gloss"].probabilities for heads in evaluation.predictions]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert evaluation.scores["protocol"] == "signer-independent"


@pytest.mark.parametrize("directory", FORMATS, ids=lambda directory: directory.name)
def test_released_run_resumes(directory, tmp_path):
    run = shutil.copytree(directory / "run", tmp_path / "run")
    overrides = json.loads((run / "run.json").read_text())["config"]
    assert sldisent.load(run, "latest").step < overrides["train.steps"]
    assert (
        sldisent.train("skeleton", directory / "data", run, overrides).step
        == overrides["train.steps"]
    )


@pytest.mark.parametrize("directory", FORMATS, ids=lambda directory: directory.name)
def test_released_sweep_is_reproduced_without_training(directory, tmp_path):
    sweep_directory = shutil.copytree(directory / "sweep", tmp_path / "sweep")
    overrides = {"model.width": 0.03, "train.steps": 2, "train.batch_size": 2}
    expected = snapshot(sweep_directory / "runs")

    sldisent.sweep(
        "skeleton", directory / "data", sweep_directory, overrides, variants=["baseline"], seeds=[0]
    )

    assert snapshot(sweep_directory / "runs") == expected
    actual_figures, expected_figures = (
        json.loads((parent / "sweep.json").read_text())["figures"]
        for parent in (sweep_directory, directory / "sweep")
    )
    # The worst signer now needs ten clips, and these signers have fewer.
    assert actual_figures == [figure for figure in expected_figures if figure[3] != "worst_signer"]


@pytest.mark.parametrize("directory", FORMATS, ids=lambda directory: directory.name)
def test_export_metadata_keeps_released_fields(directory, tmp_path):
    sldisent.export(directory / "run", tmp_path / "export.jax", preprocessed=True)
    actual, expected = (
        json.loads((parent / "export.json").read_text()) for parent in (tmp_path, directory)
    )
    del expected["jax"]
    assert actual["settings"].items() >= expected.pop("settings").items()
    assert {key: actual[key] for key in expected} == expected


def test_v1_sweep_run_is_reused_after_defaults_change(tmp_path, monkeypatch):
    (v1_run,) = FORMATS[0].glob("sweep/runs/*")
    (tmp_path / v1_run.name).mkdir()
    overrides = {"model.width": 0.03, "train.steps": 2, "train.batch_size": 2, "seed": 0}
    defaults = settings.default_config().unlock()
    defaults.train.calibrate = True  # The config sets this key to the same value.
    defaults.loss.margin = 0.25  # The config does not set this key.
    defaults.train.added_key = 1
    for module in (settings, run_names):
        monkeypatch.setattr(module, "default_config", lambda: copy.deepcopy(defaults))
    monkeypatch.setattr("sldisent.config.default_config", settings.default_config)

    def resolve_directory(extra_overrides):
        config = "skeleton:baseline"
        return run_names.resolve_run_directory(config, overrides | extra_overrides, tmp_path)

    actual_path, actual_overrides = resolve_directory({})
    assert actual_path.name == v1_run.name
    assert actual_overrides["loss.margin"] == 0.05
    for extra_overrides in ({"loss.margin": 0.25}, {"train.added_key": 2}):
        assert not resolve_directory(extra_overrides)[0].exists()


def test_per_clip_lines_keep_released_keys(tmp_path):
    arguments = ["evaluate", FORMATS[0] / "run", "--data", FORMATS[0] / "data"]
    assert main([*map(str, arguments), "--per-clip", str(tmp_path / "clips.jsonl")]) == 0
    actual = [json.loads(line) for line in (tmp_path / "clips.jsonl").read_text().splitlines()]
    assert all(row.pop("heads") for row in actual)
    assert actual == json.loads((FORMATS[0] / "data/store.json").read_text())["entries"]["test"]
