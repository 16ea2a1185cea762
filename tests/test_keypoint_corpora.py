"""Corpora whose clips have keypoints and no video."""

import csv
import shutil

import numpy as np
import pytest
from conftest import build_modality
from hypothesis import given
from hypothesis import strategies as st

import sldisent
from sldisent.config.loading import load_config
from sldisent.corpus.prepare import iterate_corpus_clips
from sldisent.data.clips import Span, cut_clips
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.video import VideoFile
from sldisent.keypoints.files import read_keypoints
from sldisent.keypoints.recording import open_keypoint_recording
from sldisent.runs.leakage import collect_segments, find_overlapping_entries


@pytest.fixture(scope="module")
def rows(manifest):
    """The rows of the first three signers, with absolute paths."""
    with manifest.open() as file:
        return [
            {name: manifest.parent / row[name] for name in ("video", "keypoints")}
            | {name: row[name] for name in ("signer", "gloss")}
            for row in list(csv.DictReader(file))[:9]
        ]


@pytest.fixture(scope="module")
def keypoints(rows):
    return read_keypoints(rows[0]["keypoints"])


def write_manifest(directory, rows):
    path = directory / "manifest.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def create_modality(name, view=None):
    return build_modality(load_config(name), view)


def test_mixed_manifest_gives_same_examples_and_identity_as_videos(rows, store, tmp_path):
    mixed_rows = [rows[0], *(row | {"video": ""} for row in rows[1:])]
    mixed = sldisent.prepare(write_manifest(tmp_path, mixed_rows), tmp_path / "data", size=48)
    modality = create_modality("skeleton")
    modality.check_store(mixed)

    for entry, row in zip(mixed.list_entries(), rows, strict=True):
        split, index = mixed.records[entry.row]
        clip = mixed.clips(split)[index]
        assert clip.has_frames == (row is rows[0])
        (actual,) = modality.preprocess_clip(clip)
        (expected,) = modality.preprocess_video(
            VideoFile(row["video"]), read_keypoints(row["keypoints"])
        )
        np.testing.assert_array_equal(actual.points, expected.points)
        matches = find_overlapping_entries(store.list_entries(), collect_segments([entry]))
        assert [match.row for match in matches] == [entry.row]
    with pytest.raises(UserError, match=r"needs video frames, and rows 3, 4.*only keypoints"):
        create_modality("shallow", mixed.view).check_store(mixed)


def test_recording_replaces_video_only_for_skeleton_modality(rows, keypoints):
    video = VideoFile(rows[0]["video"])
    recording = open_keypoint_recording(keypoints, video.fps)
    modality = create_modality("skeleton")
    (expected,) = modality.preprocess_video(video, keypoints)
    (actual,) = modality.preprocess_video(recording, recording.keypoints)
    np.testing.assert_array_equal(actual.points, expected.points)
    with pytest.raises(UserError, match="keypoint array: has keypoints but no video frames"):
        create_modality("shallow", View("cues", 48)).preprocess_video(recording, keypoints)


@pytest.mark.parametrize("first_frame", [0, 2])
def test_prepare_rejects_copy_in_other_split(rows, keypoints, tmp_path, first_frame):
    np.save(tmp_path / "copy.npy", keypoints[first_frame:])
    copy = {"video": "", "keypoints": "copy.npy", "signer": "other", "split": "test"}
    path = write_manifest(tmp_path, [rows[0] | {"split": "train"}, rows[0] | copy])
    with pytest.raises(UserError, match=r"same footage is in both train .* test \(copy.npy\)"):
        sldisent.prepare(path, tmp_path / "data", size=48)


def test_times_use_rate_of_file_then_option(keypoints, tmp_path):
    np.save(tmp_path / "no_fps.npy", keypoints)
    np.savez(tmp_path / "fps.npz", keypoints=keypoints, fps=10)
    times = {"start": 0.2, "end": 0.6, "gloss": "book"}
    path = write_manifest(tmp_path, [times | {"keypoints": n} for n in ("no_fps.npy", "fps.npz")])
    with pytest.raises(UserError, match=r"row 2: .*no_fps.npy: states no frame rate.*--fps"):
        next(iterate_corpus_clips(path, None))
    (_, option_clip), (_, file_clip) = iterate_corpus_clips(path, None, fps=20)
    np.testing.assert_array_equal(option_clip.keypoints, keypoints[4:12])
    np.testing.assert_array_equal(file_clip.keypoints, keypoints[2:6])
    np.testing.assert_allclose(file_clip.times, [0, 0.1, 0.2, 0.3])


@given(
    start=st.integers(0, 50), length=st.integers(1, 10), fps=st.sampled_from([12.5, 29.97, 50.0])
)
def test_cut_clips_selects_frames_by_time(start, length, fps):
    array = np.zeros((60, 133, 3), np.float32)
    array[:, 0] = 100 + np.arange(60)[:, None]
    span = Span(start / fps, (start + length) / fps, array)
    ((_, clip),) = cut_clips(open_keypoint_recording(array, fps), [span], None)
    np.testing.assert_array_equal(clip.keypoints, array[start : start + length])


def test_long_file_stays_memory_mapped(tmp_path):
    np.save(tmp_path / "long.npy", np.full((6000, 133, 3), 9, np.float32))
    assert isinstance(open_keypoint_recording(tmp_path / "long.npy", 25).keypoints, np.memmap)


def test_recording_rejects_normalised_coordinates_and_invalid_rate(keypoints):
    with pytest.raises(UserError, match="between 0 and 1"):
        open_keypoint_recording(keypoints / [1000, 1000, 1], 25)
    with pytest.raises(UserError, match="fps must be a positive number, not 0"):
        open_keypoint_recording(keypoints, 0)


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["book.npy", "thank you.npy"], {}, [("book", ""), ("thank you", "")]),
        (["book/1.npy", "cat.npy"], {}, [("book", ""), ("cat", "")]),
        (["book_A.npy"], {"pattern": "{gloss}_{signer}"}, [("book", "A")]),
        (["A/book/1.npy"], {"pattern": "{signer}/{gloss}/{take}"}, [("book", "A")]),
    ],
)
def test_directory_names_give_gloss_and_signer(keypoints, tmp_path, names, options, expected):
    (tmp_path / "notes.csv").write_text("a,b\n1,2\n")
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / name, keypoints)
    entries = [entry for entry, _ in iterate_corpus_clips(tmp_path, None, **options)]
    assert [(*entry.labels["gloss"], entry.signer) for entry in entries] == expected
    assert [entry.source_file for entry in entries] == names


def test_directory_includes_keypoint_files_unless_paired_with_videos(rows, keypoints, tmp_path):
    def list_files(source):
        corpus = sldisent.survey(source, signer_dependent=True)
        return [(entry.video, entry.keypoints, *entry.labels["gloss"]) for entry in corpus.entries]

    shutil.copy(rows[1]["video"], tmp_path / "book.mp4")
    np.save(tmp_path / "cat.npy", keypoints)
    np.save(tmp_path / "features.npy", np.ones(3))
    assert list_files(tmp_path) == [("book.mp4", "", "book"), ("", "cat.npy", "cat")]
    assert list_files(tmp_path / "cat.npy") == [("", "cat.npy", "cat")]
    np.save(tmp_path / "book.npy", keypoints)
    assert list_files(tmp_path) == [("book.mp4", "", "book")]


def test_iterate_corpus_clips_matches_store_without_labels_or_signers(rows, store, tmp_path):
    path = write_manifest(tmp_path, [{name: rows[0][name] for name in ("video", "keypoints")}])
    split, index = store.records[2]
    expected = store.clips(split)[index]
    with pytest.raises(UserError, match="has no label column"):
        next(iterate_corpus_clips(path, None))
    for view, frames in ((store.view, expected.frames), (None, [b""] * len(expected.times))):
        ((_, actual),) = iterate_corpus_clips(path, view, require_labels=False)
        assert actual.frames == frames
        np.testing.assert_array_equal(actual.keypoints, expected.keypoints)
        np.testing.assert_array_equal(actual.times, expected.times)


def test_iterate_corpus_clips_reports_or_skips_invalid_files(keypoints, tmp_path):
    np.save(tmp_path / "book.npy", keypoints)
    np.save(tmp_path / "empty.npy", np.zeros_like(keypoints))
    with pytest.raises(UserError, match=r"row 2: empty\.npy"):
        list(iterate_corpus_clips(tmp_path, None))
    with pytest.raises(UserError, match=r"book\.npy: has keypoints but no video frames"):
        list(iterate_corpus_clips(tmp_path, View("full", 32)))
    clips = iterate_corpus_clips(tmp_path, None, skip_unreadable=True)
    assert [entry.keypoints for entry, _ in clips] == ["book.npy"]
