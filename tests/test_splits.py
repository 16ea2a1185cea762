from dataclasses import replace

import pytest
from conftest import read_manifest
from hypothesis import given
from hypothesis import strategies as st

from sldisent.data.entries import compute_signer_key
from sldisent.data.splits import (
    assign_splits,
    classify_protocol,
    find_cross_split_copies,
    hold_out_signers,
    resplit_signers,
)
from sldisent.errors import UserError


def assign_manifest_splits(directory, *lines, signer_dependent=False):
    path = directory / "manifest.csv"
    path.write_text("\n".join(lines), encoding="utf-8")
    return assign_splits(read_manifest(path), path, signer_dependent=signer_dependent, seed=0)


@given(st.lists(st.integers(0, 11), min_size=3, max_size=40).filter(lambda s: len(set(s)) > 2))
def test_drawn_splits_have_disjoint_signers(tmp_path_factory, signers):
    rows = [f"{i}.mp4,s{signer},g{i % 3}" for i, signer in enumerate(signers)]
    entries = assign_manifest_splits(tmp_path_factory.mktemp("split"), "video,signer,gloss", *rows)
    assert len(entries) == len(signers)
    assert {entry.split for entry in entries} == {"train", "val", "test"}
    assert len({(entry.signer, entry.split) for entry in entries}) == len(set(signers))
    again = assign_manifest_splits(
        tmp_path_factory.mktemp("split"), "video,signer,gloss", *rows[::-1]
    )
    assert {(e.video, e.split) for e in again} == {(e.video, e.split) for e in entries}


def test_drawn_splits_retain_all_classes_in_train_if_possible(tmp_path):
    rows = [f"{i}.mp4,s{i},{'common' if i < 3 else f'rare{i}'}" for i in range(7)]
    entries = assign_manifest_splits(tmp_path, "video,signer,gloss", *rows)
    assert len({entry.labels["gloss"][0] for entry in entries if entry.split == "train"}) == 5


def test_missing_val_split_is_drawn_from_train_signers(tmp_path):
    entries = assign_manifest_splits(
        tmp_path, "video,signer,split,gloss", "1,a,train,x", "2,b,train,x", "3,c,test,x"
    )
    assert sorted(entry.split for entry in entries[:2]) == ["train", "val"]
    assert entries[2].split == "test"


@pytest.mark.parametrize("spelling", ["Işıl", "IŞIL", " işil ", "Işıl\u200b", "Is\u0327ıl"])
def test_signer_in_two_splits_is_rejected_by_name(tmp_path, spelling):
    lines = "video,signer,split,gloss", "1,Işıl,train,x", f"2,{spelling},test,x"
    with pytest.raises(UserError, match=r"'Işıl' is in train \(row 2\) and test \(row 3\)"):
        assign_manifest_splits(tmp_path, *lines)
    assert [
        entry.split for entry in assign_manifest_splits(tmp_path, *lines, signer_dependent=True)
    ] == [
        "train",
        "test",
    ]


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("P01", "\uff30\uff10\uff11"),
        ("P01", "P\u200d0\u00ad1\ufe0f"),
        ("\u0130pek", "i\u0307pek"),
        ("1", "1.0"),
        ("Ana Li", "ana\u00a0 li"),
    ],
)
def test_equivalent_spellings_are_merged(tmp_path, name, spelling):
    entries = assign_manifest_splits(
        tmp_path, "video,signer,gloss", f"1,{name},x", f"2,{spelling},x", "3,b,x"
    )
    assert [entry.signer for entry in entries] == [name, name, "b"]


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        *(("P01", spelling) for spelling in ("P-01", "p_1", "P 01", "\u042001", "P\u0661")),
        ("Jos\u00e9", "Jose"),
        ("\u0141ukasz", "Lukasz"),
        ("1-11", "1_11"),
    ],
)
def test_similar_spellings_are_rejected_with_both_rows(tmp_path, name, spelling):
    with pytest.raises(UserError, match=rf"'{name}' \(row 2\) and '{spelling}' \(row 4\)"):
        assign_manifest_splits(
            tmp_path, "video,signer,gloss", f"1,{name},x", "2,b,x", f"3,{spelling},x"
        )
    assert classify_protocol([name], [spelling]) == "signer-dependent"


def test_distinct_ids_have_distinct_keys():
    names = ["1-11", "11-1", "111", "1.1", "1.10", "1", "-1", "10", "P1", "?", "-", ""]
    names += ["\u674e", "\u9ece", "\u304b", "\u304c", "\u0930\u093e\u092e", "\u0930\u092e"]
    assert len(set(map(compute_signer_key, names))) == len(names)


def test_zero_padded_id_in_two_splits_is_rejected_with_both_spellings(tmp_path):
    with pytest.raises(UserError, match=r"'007' is in train \(row 2\) and test \(row 3\) as '7'"):
        assign_manifest_splits(tmp_path, "video,signer,split,gloss", "1,007,train,x", "2,7,test,x")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["video,gloss", "1,x", "2,y"], "row 2: has no signer"),
        (["video,signer,gloss", "1,a,x", "2,b,x", "3,,y"], "row 4: has no signer"),
        (["video,signer,gloss", "1,a,x", "2,a,y"], "has one signer"),
        (["video,signer,split,gloss", "1,a,train,x", "2,b,,y"], "row 3: the split is empty"),
    ],
)
def test_unverifiable_splits_are_rejected(tmp_path, lines, message):
    with pytest.raises(UserError, match=message):
        assign_manifest_splits(tmp_path, *lines)


def test_cross_split_overlap_reports_held_out_row(tmp_path):
    entries = assign_manifest_splits(
        tmp_path, "video,signer,split,gloss", "1,a,test,x", "./1,b,train,y"
    )
    assert list(find_cross_split_copies(entries)) == [2]
    rows = ["1,train,0,9,x", "1,train,1,2,x", "1,test,3,4,y", "1,test,9,10,y"]
    errors = find_cross_split_copies(
        assign_manifest_splits(tmp_path, "video,split,start,end,gloss", *rows)
    )
    assert errors == {4: "the same footage is in both train (1, row 2) and test (1)"}


def test_resplit_rejects_copy_across_splits(tmp_path):
    rows = ["1,a,train,x", "2,b,train,x", "3,c,val,x", "4,d,test,x"]
    original, copy, *others = assign_manifest_splits(tmp_path, "video,signer,split,gloss", *rows)
    entries = [original, replace(copy, footage=[original.row]), *others]
    with pytest.raises(UserError, match=r"same footage is in both train \(1, row 2\) and test"):
        resplit_signers(entries, tmp_path, ["b"], ["c"])


def test_resplit_rejects_signers_who_take_turns_in_full_frames(tmp_path):
    rows = ["a.mp4,A,0,1,x", "a.mp4,B,1,2,x", "b.mp4,C,0,1,x", "b.mp4,D,1,2,x", "b.mp4,C,2,3,x"]
    entries = assign_manifest_splits(tmp_path, "video,signer,start,end,gloss", *rows)
    actual = resplit_signers(entries, tmp_path, ["A"], ["B"], has_full_frames=True)
    assert [entry.split for entry in actual] == ["test", "val", "train", "train", "train"]
    with pytest.raises(UserError, match=r"'C' \(test\) and 'D' \(train\) share the video b"):
        resplit_signers(entries, tmp_path, ["C"], ["B"], has_full_frames=True)


def test_val_signers_option_preserves_test_signers(tmp_path):
    rows = [f"{n},s{n},{'test' if n == 5 else 'train'},x" for n in range(9)]
    entries = assign_manifest_splits(tmp_path, "video,signer,split,gloss", *rows)
    for seed in range(3):
        actual = hold_out_signers(entries, tmp_path, (), ["s2"], seed)
        assert {e.signer: e.split for e in actual if e.split != "train"} == {
            "s2": "val",
            "s5": "test",
        }


def test_signer_dependent_splits_single_signer_by_clip(tmp_path):
    entries = assign_manifest_splits(
        tmp_path,
        "video,start,end,gloss",
        *(f"long.mp4,{i},{i + 1},x" for i in range(20)),
        signer_dependent=True,
    )
    assert [sum(entry.split == name for entry in entries) for name in ("train", "val", "test")] == [
        14,
        3,
        3,
    ]


def test_protocol_is_independent_only_with_known_disjoint_signers():
    assert classify_protocol(["a", "b"], ["c"]) == "signer-independent"
    assert classify_protocol(["a", ""], ["A", "c"]) == "signer-dependent"
    assert classify_protocol(["a", ""], ["c"]) == classify_protocol([""], [""]) == "signers-unknown"
