import json
import os
import pickle
import shutil
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import tensorflow_datasets as tfds
from conftest import snapshot

import sldisent
from sldisent.data.clips import Span, cut_clips, render_full_clip
from sldisent.data.store import Store
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.files import resolve_cell_path
from sldisent.io.tables import Row, read_table
from sldisent.io.video import VideoFile, write_video
from sldisent.keypoints.files import open_keypoints, read_keypoints
from sldisent.keypoints.lookup import create_keypoint_finder


@pytest.fixture
def corpus(manifest, tmp_path):
    return shutil.copytree(manifest.parent, tmp_path / "corpus")


def test_store_round_trips_clips_through_tfds_without_tensorflow(manifest, store):
    builder = tfds.builder_from_directory(store.path)
    assert sum(split.num_examples for split in builder.info.splits.values()) == 30
    for split, entries in store.entries.items():
        for entry, record, clip in zip(
            entries, builder.as_data_source(split), store.clips(split), strict=True
        ):
            assert record["video"].decode() == entry.video
            assert json.loads(record["labels"]) == entry.labels
            keypoints = read_keypoints(manifest.parent / entry.keypoints)
            expected = render_full_clip(
                VideoFile(manifest.parent / entry.video), keypoints, store.view
            )
            assert clip.frames == expected.frames
            np.testing.assert_array_equal(clip.keypoints, keypoints)
    assert "tensorflow" not in sys.modules


def test_prepare_is_deterministic_and_never_overwrites(corpus, store, tmp_path):
    temporary_directory = tmp_path / ".again.partial"
    temporary_directory.mkdir()
    (temporary_directory / "sldisent-train.array_record-00007").write_text(
        "left by a killed attempt"
    )
    again = sldisent.prepare(corpus, tmp_path / "again", size=48)
    assert again.fingerprint == store.fingerprint
    assert {path.name for path in again.path.iterdir()} == {
        path.name for path in store.path.iterdir()
    }

    before = snapshot(again.path)
    with pytest.raises(UserError, match="already exists"):
        sldisent.prepare(corpus, again.path)
    assert snapshot(again.path) == before


@pytest.mark.parametrize(
    ("damage_file", "message"),
    [
        (lambda path: path.unlink(), "no such video file"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "cannot be read as a video"),
    ],
)
def test_unreadable_clip_fails_prepare_unless_skipped(
    corpus, store, run, tmp_path, damage_file, message
):
    corrupt_entry = store.split("test")[0]
    damage_file(corpus / corrupt_entry.video)
    with pytest.raises(UserError, match=f"row {corrupt_entry.row}: .*{message}"):
        sldisent.prepare(corpus, tmp_path / "out", size=48)
    assert [path.name for path in tmp_path.iterdir()] == ["corpus"]

    partial = sldisent.prepare(corpus, tmp_path / "out", size=48, skip_unreadable=True)
    assert [row["row"] for row in partial.skipped] == [corrupt_entry.row]
    scores = sldisent.evaluate(run, partial.path).scores
    assert (scores["clips"], scores["skipped"]) == (len(store.split("test")) - 1, 1)


def test_row_with_error_message_is_skipped_unopened(manifest, store, tmp_path, monkeypatch):
    rows = read_table(manifest, "video")
    test_signer = store.split("test")[0].signer
    rows += [
        Row(100, {"video": "absent.mp4", "signer": test_signer}, "a.eaf: unaligned time slot"),
        Row(101, {}, "b.eaf: has no such tier"),
    ]
    monkeypatch.setattr(
        "sldisent.corpus.inspection.read_corpus", lambda *_: ("elan", manifest, rows)
    )
    with pytest.raises(UserError, match=r"row 100: a\.eaf: unaligned time slot; row 101: b\.eaf"):
        sldisent.prepare(manifest, tmp_path / "out", size=48)

    actual = sldisent.prepare(manifest, tmp_path / "out", size=48, skip_unreadable=True)

    assert actual.fingerprint == store.fingerprint
    assert [(row["row"], row["split"]) for row in actual.skipped] == [(100, "test"), (101, "")]


def test_killed_prepare_leaves_no_store_and_can_rerun(command, manifest, store, tmp_path):
    process = command("prepare", manifest, "--out", tmp_path / "out", "--size", 1024)
    while not list(tmp_path.glob(".out.partial/*array_record*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.communicate()
    for name in ("out", ".out.partial"):
        with pytest.raises(UserError, match="is not prepared data"):
            Store.open(tmp_path / name)
    assert sldisent.prepare(manifest, tmp_path / "out", size=48).fingerprint == store.fingerprint


def test_full_disk_reports_error_and_leaves_no_store(manifest, tmp_path):
    limited = (
        "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (99999,) * 2); import sldisent.__main__"
    )
    arguments = [sys.executable, "-c", limited, "prepare", manifest, "--out", tmp_path / "out"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 1
    assert "out: cannot be written" in result.stderr
    assert "Traceback" not in result.stderr
    assert not any(tmp_path.iterdir())


def test_summary_and_untrained_classes_are_reported(corpus, tmp_path, caplog):
    table = corpus / "manifest.csv"
    lines = table.read_text().splitlines()
    lines[1] = lines[1].replace(f",{lines[1].split(',')[3]},", ",rare,")
    table.write_text("\n".join(lines))
    (corpus / lines[-1].split(",")[0]).unlink()
    held_out = {"test_signers": ["SYNTHETIC01"], "val_signers": ["synthetic02"]}
    summary = sldisent.survey(table, **held_out).summary()
    assert summary[1].startswith("  train: 24 clips, 8 signers (synthetic03, ")
    assert summary[1].endswith("; 1 unusable")

    store = sldisent.prepare(table, tmp_path / "out", skip_unreadable=True, **held_out)
    assert caplog.messages[-1].endswith("will count as missed: rare")
    size = sum(path.stat().st_size for path in store.path.iterdir())
    assert 0.5 < sldisent.survey(table).estimated_bytes / size < 2


def test_clip_memory_is_independent_of_recording_length(tmp_path):
    frames = 15_000
    write_video(tmp_path / "long.mp4", np.zeros((frames, 16, 16, 3), np.uint8), 25)
    keypoints = np.full((frames, 133, 3), 8, np.float32)
    keypoints[:, 0, 2] = np.arange(frames)
    np.savez_compressed(tmp_path / "long.npz", keypoints=keypoints)
    tracemalloc.start()
    span = Span(500, 501, open_keypoints(tmp_path / "long.npz").array)
    ((_, clip),) = cut_clips(VideoFile(tmp_path / "long.mp4"), [span], View("full", 32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert clip.keypoints[:, 0, 2].tolist() == list(range(12500, 12525))
    assert peak < keypoints.nbytes / 10


def test_signers_with_identical_clip_are_drawn_into_one_split(corpus, store):
    seen, unseen = store.split("train")[0], store.split("test")[0]
    shutil.copy(corpus / seen.video, corpus / unseen.video)
    shutil.copy(corpus / seen.keypoints, corpus / unseen.keypoints)
    splits = {entry.signer: entry.split for entry in sldisent.survey(corpus).entries}
    assert splits[seen.signer] == splits[unseen.signer]


def test_truncated_video_and_text_file_are_rejected(tmp_path):
    cut = tmp_path / "cut.mkv"
    write_video(
        cut, np.random.default_rng(0).integers(256, size=(50, 64, 64, 3), dtype=np.uint8), 25
    )
    assert len(VideoFile(cut).get_timestamps()) == 50
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    with pytest.raises(UserError, match=r"cut off after \S+ s of 2\.00 s"):
        VideoFile(cut).get_timestamps()
    (tmp_path / "notes.txt").write_text("Recorded on Monday.\n" * 300)
    with pytest.raises(UserError, match="cannot be read as a video"):
        VideoFile(tmp_path / "notes.txt").get_timestamps()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not allow such names")
def test_empty_file_with_non_utf8_name_is_rejected(tmp_path):
    path = tmp_path / os.fsdecode(b"g\xfcne\xfe.mp4")
    path.touch()
    with pytest.raises(UserError, match="cannot be read as a video"):
        VideoFile(path).get_timestamps()


def test_composed_and_decomposed_names_match(tmp_path):
    file = tmp_path / "gu\u0308n.npy"
    file.touch()
    assert resolve_cell_path(tmp_path / "manifest.csv", "g\xfcn.npy").samefile(file)
    assert create_keypoint_finder(tmp_path, [])(tmp_path / "g\xfcn.mp4").samefile(file)


def test_newer_or_corrupt_store_is_rejected(store, tmp_path):
    copy = shutil.copytree(store.path, tmp_path / "copy")
    shard = copy / "sldisent-test.array_record-00000"
    shard.write_bytes(shard.read_bytes()[:1000])
    with pytest.raises(UserError, match="is damaged"):
        Store.open(copy).clips("test")[0]
    (copy / "store.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        Store.open(copy)


def test_keypoint_files_are_checked_and_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "object.npy", np.array([Trap()]))
    np.save(tmp_path / "shape.npy", np.zeros((5, 17, 3)))
    np.savez(tmp_path / "key.npz", points=np.zeros((5, 133, 3)), other=np.zeros(1))
    for name, message in {
        "pickle.npy": "plain numbers",
        "object.npy": "plain numbers",
        "shape.npy": "133",
        "key.npz": "named",
    }.items():
        with pytest.raises(UserError, match=message):
            read_keypoints(tmp_path / name)
    assert not (tmp_path / "sprung").exists()

    np.save(tmp_path / "nan.npy", np.tile([np.nan, 5, 1], (2, 133, 1)))
    assert not read_keypoints(tmp_path / "nan.npy").any()


def test_videos_with_same_stem_do_not_share_keypoints(tmp_path):
    (tmp_path / "book").mkdir()
    (tmp_path / "book/1.npy").touch()
    videos = [tmp_path / "videos/book/1.mp4", tmp_path / "videos/drink/1.mp4"]
    find = create_keypoint_finder(tmp_path, videos)
    assert find(videos[0]) == tmp_path / "book/1.npy"
    with pytest.raises(UserError, match="several files have its name"):
        find(videos[1])
