"""Component heads, joined labels and splits by sign."""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from conftest import TINY, read_manifest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import sldisent
from sldisent.cli.main import main
from sldisent.corpus.lexicon import join_labels
from sldisent.corpus.synthetic.corpus import synthetic_corpus
from sldisent.corpus.synthetic.motion import LOCATIONS, MOVEMENTS, Sign
from sldisent.data.entries import Entry
from sldisent.data.splits import assign_splits, redraw_splits
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.io.tables import read_table
from sldisent.training.plan import encode_training_labels, plan_run

SIGNS = [Sign(*pair, "open") for pair in itertools.product(LOCATIONS, MOVEMENTS)]
SETTINGS = TINY | {
    "model.backbone": "shallow",
    "model.heads": "location,movement",
    "data.min_examples": 3,
    "train.steps": 2,
}


@pytest.fixture(scope="module")
def lexicon_store(tmp_path_factory):
    """One signer. The second table has a rare class, several labels in a cell, and gaps."""
    directory = tmp_path_factory.mktemp("lexicon")
    with synthetic_corpus(directory, signers=1, takes=2, signs=SIGNS).open() as file:
        rows = [",".join(row[:4]) for row in csv.reader(file)]
    (directory / "manifest.csv").write_text("\n".join(rows))
    lines = [
        f"{sign.gloss.upper()};{sign.location * (i != 5)};{sign.movement}|rare{i}"
        + "|twice" * (i % 2)
        for i, sign in enumerate(SIGNS[:-1])
    ]
    (directory / "lexicon.csv").write_text("\n".join(["Lemma;Place;Movement", *lines]))
    arguments = (
        f"prepare {directory} --out {directory}/data --size 48 --join {directory}/lexicon.csv"
    )
    assert main([*arguments.split(), "--join-on", "Lemma", "--labels", "location=Place"]) == 0
    return Store.open(directory / "data")


def group_signs_by_split(store):
    return {
        split: {entry.labels["gloss"][0] for entry in entries}
        for split, entries in store.entries.items()
    }


def test_single_signer_components_score_unseen_signs_and_miss_rare_classes(
    lexicon_store, tmp_path, capsys
):
    sldisent.train("components", lexicon_store.path, tmp_path, SETTINGS)
    evaluation = sldisent.evaluate(tmp_path)

    assert evaluation.scores["protocol"] == "signer-dependent"
    assert evaluation.scores["clips_of_seen_signs"] == 0
    assert evaluation.scores["resampling_unit"] == "sign"
    pairs = [
        (clip.labels["movement"], heads["movement"])
        for clip, heads in zip(evaluation.clips, evaluation.predictions, strict=True)
        if clip.labels["movement"]
    ]
    assert pairs[0][1].labels == sorted([*MOVEMENTS, "twice"])
    names = sorted({*pairs[0][1].labels, *(name for true, _ in pairs for name in true)})
    true = [[name in labels for name in names] for labels, _ in pairs]
    predicted = [
        [dict(prediction.top(None)).get(name, 0) > 0.5 for name in names] for _, prediction in pairs
    ]
    movement = evaluation.scores["heads"]["movement"]
    assert movement["micro_f1"] == pytest.approx(metrics.f1_score(true, predicted, average="micro"))
    assert movement["clips_of_unseen_classes"] == movement["clips"] == len(pairs)
    assert main(["evaluate", str(tmp_path), "--split", "train"]) == 0
    assert "micro precision" in capsys.readouterr().out


def test_head_weights_scale_losses(lexicon_store, tmp_path):
    sldisent.train(
        "components",
        lexicon_store.path,
        tmp_path,
        SETTINGS | {"loss.head_weights": "movement=0.25"},
    )
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert row["loss"] == pytest.approx(
        row["loss/head/location"] + 0.25 * row["loss/head/movement"]
    )


def test_leave_out_excludes_class(lexicon_store, tmp_path):
    settings = SETTINGS | {"model.heads": "location", "data.leave_out": "location=chest"}
    run, store = plan_run("components", settings, lexicon_store, tmp_path)
    assert run.vocabularies == {"location": ["chin", "forehead", "side"]}
    assert (encode_training_labels(run, store)["location"] >= 0).all()
    with pytest.raises(UserError, match="no clip has the location 'Chest'"):
        plan_run(
            "components", settings | {"data.leave_out": "location=Chest"}, lexicon_store, tmp_path
        )


@pytest.mark.parametrize(("rule", "by_sign"), [("auto", True), ("sign", True), ("clip", False)])
def test_run_persists_drawn_splits(rule, by_sign, lexicon_store, tmp_path):
    run, store = plan_run(
        "components", SETTINGS | {"data.split": rule, "data.split_seed": 5}, lexicon_store, tmp_path
    )
    signs = group_signs_by_split(store)
    assert signs != group_signs_by_split(lexicon_store)
    assert signs["train"].isdisjoint(signs["val"] | signs["test"]) == by_sign
    run.write()
    assert lexicon_store.reassign_splits(run.open(tmp_path).splits).split("test") == store.split(
        "test"
    )
    moved = store.split("test")[0]
    record_location = lexicon_store.records[moved.row]
    assert (
        store.clips("test")[0].frames
        == lexicon_store.clips(record_location[0])[record_location[1]].frames
    )


@given(
    clips=st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=40),
    seed=st.integers(0, 99),
)
def test_split_by_sign_groups_signs_and_overlapping_clips(clips, seed):
    entries = [
        Entry(
            row,
            f"{row}.mp4",
            "",
            "a",
            "train",
            None,
            None,
            {"gloss": [f"g{gloss}"]},
            [row - 1] * (copy and row > 0),
        )
        for row, (gloss, copy) in enumerate(clips)
    ]
    drawn = redraw_splits(entries, by_sign=True, seed=seed)
    assert len({(entry.labels["gloss"][0], entry.split) for entry in drawn}) == len(
        {gloss for gloss, _ in clips}
    )
    assert all(drawn[row].split == entry.split for entry in drawn for row in entry.footage)


def test_drawn_splits_are_invariant_to_rows_and_file_names(lexicon_store, tmp_path):
    run, store = plan_run("components", SETTINGS, lexicon_store, tmp_path / "run")
    run.path.mkdir()
    run.write()
    corpus = shutil.copytree(
        lexicon_store.path.parent, tmp_path / "corpus", ignore=shutil.ignore_patterns("data")
    )
    (corpus / "videos").rename(corpus / "v")
    (corpus / "manifest.csv").write_text(
        "A title\n" + (corpus / "manifest.csv").read_text().replace("videos/", "v/")
    )
    again = sldisent.prepare(
        corpus,
        tmp_path / "data",
        size=48,
        join=corpus / "lexicon.csv",
        join_on="lemma",
        labels=["location=place"],
    )
    assert group_signs_by_split(
        plan_run("components", SETTINGS, again, run.path)[1]
    ) == group_signs_by_split(store)


def test_manifest_split_by_sign_gets_disjoint_val_signs(tmp_path):
    rows = [
        f"{sign}{signer}.mp4,{signer},{'test' if sign == 'z' else 'train'},"
        f"{sign.upper() if signer == 'p' else sign},chin"
        for sign, signer in itertools.product("abcdefgz", "pqr")
    ]
    path = tmp_path / "manifest.csv"
    path.write_text("\n".join(["video,signer,split,gloss,location", *rows]))
    entries = assign_splits(read_manifest(path), path, signer_dependent=False, seed=0)
    assert len({(entry.video[0], entry.split) for entry in entries}) == 8
    assert sum(entry.split == "val" for entry in entries) == 3


def join_table(entries, path, key, request):
    return join_labels(entries, read_table(path, key), path, key, [request])


def test_join_fills_missing_labels_only_from_consistent_rows(tmp_path):
    (tmp_path / "manifest.csv").write_text(
        "video,gloss,location\n1,thank you,\n2,bank,\n3,bank,own\n4,new,"
    )
    (tmp_path / "more.csv").write_text(
        "gloss,place\nTHANK_YOU,chin\nthank_you,chin\nbank,hand\nbank,chest"
    )
    entries = read_manifest(tmp_path / "manifest.csv", ["location=place"])
    entries = join_table(entries, tmp_path / "more.csv", "gloss", "location=place")
    assert [entry.labels["location"] for entry in entries] == [["chin"], [], ["own"], []]


def test_asl_lex_join_matches_derived_table(wlasl, shared):
    entries = read_manifest(wlasl / "manifest.csv")
    derived = join_table(entries, wlasl / "phonology.csv", "gloss", "location=major_location")
    asl_lex = shared / "formats/asllex/signdata.csv"
    direct = join_table(entries, asl_lex, "lemmaid", "location=MajorLocation.2.0")
    agree = [
        expected.labels["location"] == actual.labels["location"] != []
        for expected, actual in zip(derived, direct, strict=True)
    ]
    assert np.mean(agree) > 0.8
