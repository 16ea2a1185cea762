"""The shipped run, and the configs that produce it and start from it."""

import csv
import logging

import pytest
from conftest import SKELETON

import sldisent
from sldisent.configs.pretrain import COMPONENTS
from sldisent.training.plan import plan_run


@pytest.fixture(scope="module")
def recognizer():
    return sldisent.load("asl2000")


def test_shipped_run_is_small_calibrated_and_has_six_heads(recognizer):
    run = recognizer.run
    assert sum(path.stat().st_size for path in run.path.iterdir()) <= 8_000_000
    assert (
        list(run.vocabularies) == list(recognizer.classifier.temperatures) == ["gloss", *COMPONENTS]
    )
    assert len(run.vocabularies["gloss"]) > 1990
    assert run.matching_threshold is not None


def test_shipped_run_recognises_training_clips(recognizer, wlasl):
    with (wlasl / "manifest.csv").open() as file:
        rows = list(csv.DictReader(file))[::100]
    results = recognizer.predict_files([wlasl / row["keypoints"] for row in rows])
    actual = [heads["gloss"].answer() for _, heads in results]
    correct_count = sum(labels == [row["gloss"]] for labels, row in zip(actual, rows, strict=True))
    assert correct_count >= 0.8 * len(rows)


def test_shipped_run_scores_renamed_training_signer_as_dependent(wlasl, tmp_path):
    with (wlasl / "manifest.csv").open() as file:
        rows = list(csv.DictReader(file))[:3]
    lines = [f"{wlasl / row['keypoints']},new{index},book" for index, row in enumerate(rows)]
    (tmp_path / "manifest.csv").write_text("\n".join(["keypoints,signer,gloss", *lines]))
    store = sldisent.prepare(tmp_path / "manifest.csv", tmp_path / "data")
    assert sldisent.evaluate("asl2000", store.path).scores["protocol"] == "signer-dependent"


def test_finetune_inherits_shipped_backbone_and_signers(recognizer, store, tmp_path):
    run, _ = plan_run("finetune", {}, store, tmp_path)
    assert run.config.data.fps == recognizer.run.config.data.fps == 0
    assert run.parent_run.signers["train"] == recognizer.run.signers["train"]


@pytest.mark.parametrize(("config", "expected"), [("recommended", True), ("finetune", False)])
def test_small_corpus_logs_finetune_hint(config, expected, store, tmp_path, caplog):
    signers = sorted({entry.signer for entry in store.list_entries()})
    overrides = {"data.test_signers": signers[:4], "data.val_signers": signers[4:7]}
    with caplog.at_level(logging.INFO, "sldisent"):
        plan_run(config, overrides, store, tmp_path)
    assert ("--config finetune" in caplog.text) == expected


def test_split_none_trains_on_every_clip(store, tmp_path):
    run, actual = plan_run("skeleton", SKELETON | {"data.split": "none"}, store, tmp_path)
    assert list(actual.entries) == ["train"]
    assert run.signers["train"] == sorted({entry.signer for entry in store.list_entries()})
