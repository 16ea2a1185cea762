import csv
import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import SKELETON, snapshot
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import sldisent
from sldisent.cli.main import main
from sldisent.config.loading import SHIPPED, load_config
from sldisent.errors import UserError
from sldisent.evaluation.comparison import ScoreSummary
from sldisent.evaluation.probe import compute_pair_similarity, probe_signers
from sldisent.evaluation.uncertainty import Gain
from sldisent.experiments.design import Design, create_signer_folds
from sldisent.experiments.run_names import resolve_run_directory
from sldisent.experiments.tuning import tune_hyperparameters
from sldisent.reporting.table import Table
from sldisent.training.signers import select_run_signers


def test_folds_score_each_signer_once_and_rerun_skips_training(store, tmp_path, capsys):
    arguments = ["sweep", "--config", "skeleton", "--data", store.path, "--workdir", tmp_path]
    arguments += ["--variants", "baseline", "--seeds", 0, "--folds", 2]
    arguments += [f"--config.{key}={value}" for key, value in SKELETON.items()]
    assert main(list(map(str, arguments))) == 0
    assert capsys.readouterr().out == (tmp_path / "table.md").read_text()

    table = Table.open(tmp_path)
    folds = [sldisent.evaluate(tmp_path / run).scores for run in table.runs["baseline"]]
    assert {fold["protocol"] for fold in folds} == {"signer-independent"}
    assert sorted(name for fold in folds for name in fold["signers"]) == sorted(
        {entry.signer for entry in store.list_entries()}
    )
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        rows = {tuple(row[:4]): row for row in csv.reader(file)}
    pooled = sum(fold["clips"] * fold["heads"]["gloss"]["top1"] for fold in folds) / 30
    assert float(rows["baseline", "test", "gloss", "top1"][5]) == pytest.approx(pooled)
    evaluations = [sldisent.evaluate(tmp_path / run) for run in table.runs["baseline"]]
    labels = [clip.labels["gloss"][0] for result in evaluations for clip in result.clips]
    predictions = [
        heads["gloss"].answer()[0] for result in evaluations for heads in result.predictions
    ]
    macro_f1 = f1_score(labels, predictions, average="macro")
    assert float(rows["baseline", "test", "gloss", "macro_f1"][5]) == pytest.approx(macro_f1)

    expected_files = snapshot(tmp_path / "runs")
    assert main(list(map(str, arguments))) == 0
    assert snapshot(tmp_path / "runs") == expected_files
    page = sldisent.report(tmp_path, tmp_path / "report.html").read_text()
    assert f"<td>{100 * pooled:.1f}</td>" in page


def test_tuning_adds_row_and_does_not_score_trials_on_test(store, tmp_path):
    options = {"variants": ["baseline+data.trim_rest=false"], "seeds": [0], "trials": 2}
    search_space = {"data.mirror_left_handed": "true,false"}
    table = sldisent.sweep(
        "skeleton", store.path, tmp_path, SKELETON, tune=search_space, probe=False, **options
    )
    assert list(table.runs) == [*options["variants"], "tuned"]
    assert not sldisent.load(tmp_path / table.runs["tuned"][0]).run.config.data.trim_rest
    with (tmp_path / "table.csv").open(encoding="utf-8-sig") as file:
        (row,) = (row for row in csv.reader(file) if row[:4] == ["tuned", "test", "gloss", "top1"])
    assert 0 < float(row[7]) <= 1
    for path in tmp_path.glob("runs/*/scores.json"):
        is_row = [f"runs/{path.parent.name}"] in table.runs.values()
        assert ("test" in json.loads(path.read_text())) == is_row
    with pytest.raises(UserError, match="tuning on folds needs"):
        sldisent.sweep("skeleton", store.path, tmp_path, tune=search_space, folds=2)
    with pytest.raises(UserError, match="is not a sweep directory"):
        sldisent.sweep("skeleton", store.path, store.path)


def test_sweep_rejects_row_with_too_many_signers_before_training(store, tmp_path):
    variants = ["baseline", "baseline+data.train_signer_count=99"]
    with pytest.raises(UserError, match="train_signer_count is 99"):
        sldisent.sweep("skeleton", store.path, tmp_path, variants=variants)
    assert not any(tmp_path.iterdir())


def test_validation_folds_exclude_test_signers(store):
    held_out = [
        fold["data.val_signers"] for fold in create_signer_folds(store, "signers", with_test=False)
    ]
    others = {entry.signer for split in ("train", "val") for entry in store.split(split)}
    assert sorted(held_out) == sorted((name,) for name in others)


def test_signer_id_variants_share_fold(store):
    first, *others = store.split("train")
    renamed_entry = replace(first, signer=first.signer.replace("synthetic", "synthetic0"))
    mixed = replace(store, entries=store.entries | {"train": [renamed_entry, *others]})
    assert len(create_signer_folds(mixed, "signers", True)) == len(
        create_signer_folds(store, "signers", True)
    )


def test_variants_extend_config_name_variant():
    design = Design.from_config("vknet:small", ["baseline", "mse"])
    configs = [design.load_variant(variant, {}) for (variant,) in design.rows.values()]
    assert [(config.model.width, config.loss.mse) for config in configs] == [(0.125, 0), (0.125, 1)]


def test_tune_optimises_head_weights_on_simplex():
    def parse_weights(settings):
        return np.array([float(item.partition("=")[2]) for item in settings["loss.head_weights"]])

    def compute_score(settings):
        return 1 - np.abs(parse_weights(settings) - (0.1, 0.6, 0.3)).max()

    trials = tune_hyperparameters({"loss.head_weights": ""}, "abc", 70, compute_score)
    assert all(
        parse_weights(settings).sum() == pytest.approx(1, abs=1e-5) for settings, _ in trials
    )
    assert trials[0][1] > 0.95
    assert trials == tune_hyperparameters({"loss.head_weights": ""}, "abc", 70, compute_score)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("[!_]*.py")), ids=lambda path: path.stem)
def test_shipped_sweep_rows_have_distinct_configs(path):
    design = Design.from_config(path.stem, [])
    configs = [
        repr(design.load_variant(variant, {})) for row in design.rows.values() for variant in row
    ]
    assert len(set(configs)) == len(configs) > 0


def test_probe_detects_signers_independently_of_glosses():
    rng = np.random.default_rng(0)
    signers, glosses = np.repeat(np.arange(4), 100), np.arange(400) // 10
    noise, names = rng.normal(size=(400, 40)), (signers.astype(str), glosses.astype(str))
    assert probe_signers(noise + 9 * np.eye(40)[signers], *names)["accuracy"] > 0.95
    # Here every gloss has one signer, so a probe tested on the same glosses would score 100%.
    by_gloss = probe_signers(noise + 9 * np.eye(40)[glosses], *names)
    assert by_gloss["accuracy"] == pytest.approx(by_gloss["chance"], abs=0.1)
    assert probe_signers(noise, np.array(["one"] * 400), names[1]) is None


def test_pair_similarity_matches_known_values():
    actual = compute_pair_similarity(
        np.array([[1, 0], [0, 1], [2, 0]]), np.array([*"aab"]), np.array([*"xyx"])
    )
    assert actual["same signer"] == pytest.approx({"cosine": 0, "distance": 2**0.5})
    assert actual["same gloss"] == pytest.approx({"cosine": 1, "distance": 1})
    assert actual["other signer"]["cosine"] == pytest.approx(0.5)


@given(st.text("a|&_%\\\n<*{", min_size=1))
def test_table_escapes_row_names(name):
    table = Table("", [ScoreSummary(name, "test", "gloss", "top1", [0.5, 0.7], 0.2)])
    row = table.markdown().splitlines()[2]
    assert row.replace("\\\\", "").replace("\\|", "").count("|") == 3
    assert row.endswith("| 60.0 ± 14.1 (p = 0.20) |")
    row = table.latex().splitlines()[6]
    assert row.replace("\\&", "").count("&") == 1
    assert not {*"%_"} & {*row.replace("\\%", "").replace("\\_", "")}


def test_table_saves_and_formats_gains(tmp_path):
    baseline = ScoreSummary("baseline", "test", "gloss", "top1", [0.5])
    variant = ScoreSummary("mse", "test", "gloss", "top1", [0.6], 0.3, Gain(0.1, -0.02, 0.22))
    Table("", [baseline, variant]).save(tmp_path)

    assert Table.open(tmp_path).format_cells() == [
        ["Variant", "test top-1", "test top-1 gain"],
        ["baseline", "50.0", ""],
        ["mse", "60.0 (p = 0.30)", "+10.0 (-2.0 to +22.0)"],
    ]
    assert ",0.3,0.1,-0.02,0.22," in (tmp_path / "table.csv").read_text("utf-8")


def test_train_signer_count_draws_nested_subsets_and_keeps_test_split(store):
    def select_signers(count, seed, split="train"):
        config = load_config("few_signers", {"data.train_signer_count": count, "seed": seed})
        return {entry.signer for entry in select_run_signers(config, store) if entry.split == split}

    all_signers = select_signers(0, 0)
    for seed in range(4):
        (signer,) = select_signers(1, seed)
        assert {signer} < select_signers(2, seed) <= all_signers
        assert select_signers(1, seed, "val") == select_signers(0, 0, "val") | all_signers - {
            signer
        }
        assert select_signers(1, seed, "test") == select_signers(0, 0, "test")
    assert len({select_signers(1, seed).pop() for seed in range(8)}) > 1
    with pytest.raises(UserError, match=f"is 99, but the train split has {len(all_signers)}"):
        select_signers(99, 0)


def test_overriding_data_dependent_key_changes_run_directory(tmp_path):
    default_path, _ = resolve_run_directory("skeleton", {}, tmp_path)
    assert resolve_run_directory("skeleton", {"seed": 0}, tmp_path)[0] == default_path
    assert resolve_run_directory("skeleton", {"model.multi_label": ()}, tmp_path)[0] != default_path
