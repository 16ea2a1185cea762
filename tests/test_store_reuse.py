"""`prepare` with `reuse`. The oracle is a store that is prepared without it."""

import json
import os
import shutil

import numpy as np
import pytest
from conftest import read_manifest, stand_in_video

import sldisent
from sldisent.corpus import recordings
from sldisent.errors import UserError
from sldisent.keypoints.files import read_keypoints

MANIFEST = """video,keypoints,start,end,signer,split,gloss
0.mp4,0.npy,,,A,train,a
1.mp4,1.npy,,,A,train,b
2.mp4,2.npy,0.2,0.5,B,test,a
2.mp4,2.npy,0.5,0.8,B,test,b
"""


@pytest.fixture
def corpus(manifest, tmp_path):
    """A manifest whose store is `tmp_path / "first"`."""
    for index, entry in enumerate(read_manifest(manifest)[:3]):
        shutil.copy(manifest.parent / entry.video, tmp_path / f"{index}.mp4")
        np.save(tmp_path / f"{index}.npy", read_keypoints(manifest.parent / entry.keypoints))
    path = tmp_path / "manifest.csv"
    path.write_text(MANIFEST)
    sldisent.prepare(path, tmp_path / "first", size=32)
    return path


def prepare_with_reuse(corpus, monkeypatch, **options):
    """Return the rows that are decoded, after comparing the store with its oracle."""
    directory = corpus.parent
    expected = sldisent.prepare(corpus, directory / "expected", **{"size": 32} | options)
    decoded_rows = []
    read_recording = recordings.read_recording

    def record_rows(entries, *arguments):
        decoded_rows.extend(entry.row for entry in entries)
        return read_recording(entries, *arguments)

    monkeypatch.setattr(recordings, "read_recording", record_rows)
    actual = sldisent.prepare(corpus, directory / "actual", reuse=directory / "first", **options)
    assert actual.entries == expected.entries
    assert actual.fingerprint == expected.fingerprint
    return sorted(decoded_rows)


def test_reuse_adds_label_column_without_decoding(corpus, monkeypatch):
    header, *lines = MANIFEST.replace("0.mp4", "renamed.mp4").splitlines()
    corpus.write_text("\n".join([f"{header},location", *(f"{line},head" for line in lines)]))
    corpus.with_name("0.mp4").rename(corpus.with_name("renamed.mp4"))
    with pytest.raises(UserError, match=r"already exists.*--reuse"):
        sldisent.prepare(corpus, corpus.with_name("first"))
    assert prepare_with_reuse(corpus, monkeypatch) == []


@pytest.mark.parametrize("is_released_format", [False, True])
def test_reuse_decodes_only_changed_keypoints_and_times(corpus, monkeypatch, is_released_format):
    if is_released_format:
        path = corpus.with_name("first") / "store.json"
        index = json.loads(path.read_text())
        for entry in (entry for entries in index["entries"].values() for entry in entries):
            del entry["keypoint_digest"], entry["source_digests"], entry["content_digests"]
        path.write_text(json.dumps(index))
    keypoints = np.load(corpus.with_name("1.npy"))
    keypoints[3, 0, 0] += 1
    np.save(corpus.with_name("1.npy"), keypoints)
    corpus.write_text(MANIFEST.replace("0.8", "0.7"))
    assert prepare_with_reuse(corpus, monkeypatch) == [3, 5]


def test_reuse_decodes_all_clips_for_other_view(corpus, monkeypatch):
    assert prepare_with_reuse(corpus, monkeypatch, size=34) == [2, 3, 4, 5]


def test_store_keeps_file_name_that_is_not_utf8(tmp_path):
    name = os.fsdecode(b"b\xfccher.mp4")
    stand_in_video(tmp_path / "corpus/book.mp4")
    (tmp_path / "corpus/book.mp4").rename(tmp_path / "corpus" / name)
    store = sldisent.prepare(tmp_path / "corpus", tmp_path / "data", signer_dependent=True, size=32)
    (entry,) = store.list_entries()
    assert (entry.video, entry.labels) == (name, {"gloss": [r"b\xfccher"]})
    assert len(store.clips("train")[0].frames) == 3
