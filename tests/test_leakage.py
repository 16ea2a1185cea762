"""Copies of clips across splits, and signers who were seen under another id."""

import csv
import json
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sldisent
from sldisent.data.entries import Entry, Segment
from sldisent.data.splits import redraw_splits, resplit_signers
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.inference.evaluate import determine_protocol
from sldisent.io.video import VideoFile, write_video
from sldisent.keypoints.files import read_keypoints
from sldisent.runs.leakage import find_overlapping_entries, find_overlapping_signers
from sldisent.runs.metadata import Run
from sldisent.training.plan import plan_run

SPLITS = {"P1": "train", "P2": "train", "P3": "val", "P4": "test", "P5": "test"}


@pytest.fixture(scope="module")
def rows(manifest):
    """Two clips for each signer of `SPLITS`, with absolute paths."""
    with manifest.open() as file:
        source_rows = list(csv.DictReader(file))
    return [
        {
            "video": manifest.parent / row["video"],
            "keypoints": manifest.parent / row["keypoints"],
            "signer": signer,
            "split": split,
            "gloss": row["gloss"],
        }
        for index, (signer, split) in enumerate(SPLITS.items())
        for row in source_rows[3 * index : 3 * index + 2]
    ]


@pytest.fixture(scope="module")
def parent_run(rows, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    run, _ = plan_run("skeleton", {}, prepare_rows(rows, directory), directory / "run")
    run.path.mkdir()
    run.write()
    return Run.open(run.path)


def write_manifest(rows, directory):
    path = directory / "manifest.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path


def prepare_rows(rows, directory, **options):
    return sldisent.prepare(write_manifest(rows, directory), directory / "data", size=32, **options)


def copy_clip(row, method, directory):
    """Return `row` with a copy of its clip that only `method` relates to the original."""
    frames = np.stack([frame for _, frame in VideoFile(row["video"]).iterate_frames()])
    keypoints = read_keypoints(row["keypoints"])
    copy = row | {"video": directory / "copy.mkv", "keypoints": directory / "copy.npy"}
    if method in ("remux", "reencode"):
        keypoints[..., :2] += 0.25
    if method == "remux":
        with av.open(row["video"]) as source, av.open(copy["video"], "w") as target:
            stream = target.add_stream_from_template(source.streams.video[0])
            for packet in filter(lambda packet: packet.size, source.demux(video=0)):
                packet.stream = stream
                target.mux(packet)
    elif method == "reencode":
        write_video(copy["video"], frames, 25)
    elif method == "keypoints":
        write_video(copy["video"], 255 - frames, 25)
    elif method == "trim":
        keypoints = keypoints[2:-2]
        write_video(copy["video"], frames[2:-2], 25)
    np.save(copy["keypoints"], keypoints)
    return copy


def rename_signers(rows):
    """Rename every signer, and exchange the splits of P1 and P4."""
    splits = SPLITS | {"P1": "test", "P4": "train"}
    return [row | {"signer": f"S{row['signer']}", "split": splits[row["signer"]]} for row in rows]


@pytest.mark.parametrize("method", ["remux", "reencode", "keypoints", "trim"])
def test_copy_in_two_manifest_splits_is_rejected(rows, tmp_path, method):
    copy = copy_clip(rows[0], method, tmp_path) | {"signer": "P4", "split": "test"}
    manifest = write_manifest([*rows, copy], tmp_path)
    assert list(sldisent.survey(manifest).faults) == ([] if method == "trim" else [12])
    with pytest.raises(UserError, match=r"row 12: the same footage is in both train .*row 2"):
        sldisent.prepare(manifest, tmp_path / "data", size=32)


@pytest.mark.parametrize("signer_dependent", [False, True])
def test_drawn_splits_group_copy_with_original(rows, tmp_path, signer_dependent):
    copy = copy_clip(rows[0], "remux", tmp_path) | {"signer": "P4"}
    manifest = write_manifest([row | {"split": ""} for row in [*rows, copy]], tmp_path)
    for seed in range(4):
        corpus = sldisent.survey(manifest, seed=seed, signer_dependent=signer_dependent)
        assert not corpus.faults
        assert corpus.entries[0].split == corpus.entries[-1].split


def test_fully_reencoded_test_split_is_scored_as_signer_dependent(rows, tmp_path):
    copy = copy_clip(rows[0], "reencode", tmp_path) | {"signer": "P4", "split": "test"}
    store = prepare_rows([*rows[:2], copy], tmp_path)
    run, store = plan_run("skeleton", {}, store, tmp_path / "run")
    assert len(store.split("test")) == 1
    assert determine_protocol([run], store, "test") == "signer-dependent"


def test_redrawn_splits_keep_copy_with_original(rows, tmp_path):
    copy = copy_clip(rows[0], "trim", tmp_path) | {"signer": "P2"}
    store = prepare_rows([*rows, copy], tmp_path)
    for seed in range(20):
        entries = redraw_splits(store.list_entries(), by_sign=False, seed=seed)
        assert entries[0].split == entries[-1].split
    with pytest.raises(UserError, match="the same footage is in both"):
        resplit_signers(store.list_entries(), store.path, ["P2"], ["P3"])


def test_keypoint_file_of_long_recording_is_shared_by_splits(rows, tmp_path):
    keypoints = np.concatenate([read_keypoints(row["keypoints"]) for row in rows[:3]])[:60]
    frames = np.stack(
        [frame for row in rows[:3] for _, frame in VideoFile(row["video"]).iterate_frames()]
    )
    np.save(tmp_path / "long.npy", keypoints)
    write_video(tmp_path / "long.mp4", frames[:60], 25)
    files = {"video": "long.mp4", "keypoints": "long.npy"}
    store = prepare_rows(
        [
            row | files | {"start": 0.8 * index, "end": 0.8 * (index + 1)}
            for index, row in enumerate(rows[2:8:2])
        ],
        tmp_path,
    )
    assert [entry.footage for entry in store.list_entries()] == [[], [], []]


@pytest.mark.parametrize("run_format", ["current", "released", "released without store"])
def test_pseudonymised_training_signer_is_seen(rows, parent_run, tmp_path, run_format):
    run = parent_run if run_format == "current" else replace(parent_run, segments={})
    if run_format == "released without store":
        run = replace(run, data_path=str(tmp_path / "absent"))
    renamed = rename_signers(rows)
    assert determine_protocol([run], prepare_rows(renamed, tmp_path), "test") == "signer-dependent"


def test_pseudonymised_test_signers_stay_independent(rows, parent_run, tmp_path):
    store = prepare_rows([row | {"signer": f"S{row['signer']}"} for row in rows], tmp_path)
    for split in ("val", "test"):
        assert determine_protocol([parent_run], store, split) == "signer-independent"


@pytest.mark.parametrize(("method", "row_index"), [("remux", 0), ("trim", 0), ("keypoints", 4)])
def test_copy_in_unscored_split_makes_signer_seen(rows, parent_run, tmp_path, method, row_index):
    copy = copy_clip(rows[row_index], method, tmp_path) | {"signer": "new", "split": "val"}
    store = prepare_rows([copy, rows[6] | {"signer": "new"}], tmp_path, signer_dependent=True)
    unrelated_run = Run(tmp_path, parent_run.config, {})
    assert determine_protocol([unrelated_run], store, "test") == "signer-independent"
    assert determine_protocol([unrelated_run, parent_run], store, "test") == "signer-dependent"


def test_released_store_is_matched_by_records(rows, parent_run, tmp_path):
    copy = copy_clip(rows[0], "trim", tmp_path) | {"signer": "new", "split": "test"}
    index_path = prepare_rows([copy], tmp_path).path / "store.json"
    index = json.loads(index_path.read_text())
    for key in ("source_digests", "content_digests"):
        del index["entries"]["test"][0][key]
    index_path.write_text(json.dumps(index))
    store = Store.open(index_path.parent)
    for run in (parent_run, replace(parent_run, segments={})):
        assert determine_protocol([run], store, "test") == "signer-dependent"


def test_child_run_inherits_seen_signers_and_clips(rows, parent_run, tmp_path):
    renamed = rename_signers(rows)
    renamed[0] = copy_clip(renamed[0], "remux", tmp_path)
    renamed[1] = renamed.pop() | {"signer": "SP1"}  # A clip that the parent run has not seen.
    weights = shutil.copytree(parent_run.path, tmp_path / "weights")
    store = prepare_rows(renamed, tmp_path)

    child, store = plan_run("skeleton", {"model.weights": str(weights)}, store, tmp_path / "child")

    assert [entry.row for entry in store.split("test") if entry.signer == "SP1"] == [3]
    assert child.parent_run.signers == {"train": ["P1", "P2", "SP1", "SP2"], "val": ["P3", "SP3"]}
    assert determine_protocol([child], store, "test") == "signer-dependent"


def test_child_run_retains_fully_seen_test_split_as_dependent(rows, parent_run, tmp_path):
    store = prepare_rows(rename_signers(rows[:8]), tmp_path)
    overrides = {"model.weights": str(parent_run.path)}
    child, store = plan_run("skeleton", overrides, store, tmp_path / "child")
    assert determine_protocol([child], store, "test") == "signer-dependent"


def test_other_part_of_recording_is_seen_only_with_single_signer():
    first = Entry(2, "a.mp4", "", "A", "test", 5.0, 6.0, {}, digest="d")
    second = replace(first, row=3, signer="B", start=0.5, end=2.0)
    segments = [Segment("d", 0, 1)]
    assert find_overlapping_signers([first], segments) == {"A"}
    assert find_overlapping_signers([first, second], segments) == {"B"}


INTERVALS = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 9), st.integers(1, 4)))


@given(INTERVALS, INTERVALS)
def test_overlap_matches_set_intersection(clips, seen):
    entries = [
        Entry(row, name, "", "", "", start, start + length, {})
        for row, (name, start, length) in enumerate(clips)
    ]
    segments = [Segment(name, start, start + length) for name, start, length in seen]
    seconds = {(name, start + offset) for name, start, length in seen for offset in range(length)}
    expected = [
        entry
        for entry in entries
        if any((entry.video, second) in seconds for second in range(entry.start, entry.end))
    ]
    assert find_overlapping_entries(entries, segments) == expected
