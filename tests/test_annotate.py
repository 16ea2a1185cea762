"""Segmentation, labelling, outputs and scores of recordings assembled from synthetic clips."""

import csv
import dataclasses
import functools
from xml.etree import ElementTree

import numpy as np
import pympi
import pytest
from assemble_recordings import Style, assemble_recording, load_clips, write_recordings
from hypothesis import given
from hypothesis import strategies as st

import sldisent
from sldisent.annotation import extraction, signer_track
from sldisent.annotation.annotate import annotate
from sldisent.annotation.elan_files import ElanWriter
from sldisent.annotation.labelling import AnnotatedSegment
from sldisent.annotation.outputs import save_segments_csv
from sldisent.annotation.scoring import count_errors, evaluate_recordings, summarise_counts
from sldisent.corpus.layouts import read_corpus
from sldisent.corpus.options import CorpusOptions
from sldisent.data.entries import Entry
from sldisent.errors import UserError
from sldisent.evaluation.segmentation import compute_edit_distance, match_segments
from sldisent.inference.prediction import Prediction
from sldisent.io.video import VideoFile, write_video
from sldisent.keypoints.extractor import Extractor
from sldisent.keypoints.wholebody import HANDS, SHOULDERS
from sldisent.segmentation import segmenter

RESTS = Style(rest_frames=(15, 25))


@pytest.fixture(scope="module")
def clips(manifest):
    return load_clips(manifest, "")


@pytest.fixture(scope="module")
def assembled(clips):
    return assemble_recording(clips["synthetic01"] * 2, RESTS, np.random.default_rng(0))


@pytest.fixture(scope="module")
def recognizer(skeleton_run):
    return sldisent.load(skeleton_run)


@pytest.fixture
def recording(assembled, tmp_path):
    np.savez(tmp_path / "session.npz", keypoints=assembled[0], fps=25)
    return tmp_path / "session.npz"


@pytest.fixture(scope="module")
def video(manifest, tmp_path_factory):
    """Three clips with one second of rest around each, and their keypoints in an .npy file."""
    frames = []
    keypoints = []
    for path in sorted(manifest.parent.glob("videos/synthetic01_*")):
        pixels = np.array([frame for _, frame in VideoFile(path).iterate_frames()])
        indices = np.arange(-12, len(pixels) + 12).clip(0, len(pixels) - 1)
        frames.append(pixels[indices])
        with np.load(manifest.parent / f"keypoints/{path.stem}.npz") as archive:
            keypoints.append(archive["keypoints"][indices])
    path = tmp_path_factory.mktemp("recording") / "session.mp4"
    write_video(path, np.concatenate(frames), 25)
    np.save(path.with_suffix(".npy"), np.concatenate(keypoints))
    return path


def find_signs(keypoints, fps=25):
    times = np.arange(len(keypoints)) / fps
    return np.reshape(segmenter.find_signs(lambda frames: keypoints[frames], times), (-1, 2))


def create_segments(path):
    gloss = Prediction(["book", "tea"], np.array([0.25, 0.75]))
    statuses = ["accepted", "unknown", "no_sign"]
    return [
        AnnotatedSegment(
            path, i, i + 0.5, status, {"gloss": dataclasses.replace(gloss, status=status)}
        )
        for i, status in enumerate(statuses)
    ]


def write_user_file(path, video, intervals, time_offset=None):
    document = pympi.Eaf()
    document.add_linked_file(str(video), f"./{video.name}", "video/mp4", time_offset)
    document.add_tier("Gloss", part="P1")
    document.add_linguistic_type("note", "Symbolic_Association", timealignable=False)
    document.add_tier("notes", "note", parent="Gloss")
    for start, end in intervals:
        document.add_annotation("Gloss", start, end, "mine")
    document.add_ref_annotation("notes", "Gloss", intervals[0][0] + 1, "checked")
    document.to_file(str(path))
    return path


@pytest.mark.parametrize(
    ("style", "frame_step"),
    [(RESTS, 1), (RESTS, 2), (dataclasses.replace(RESTS, fidget_probability=1), 1)],
)
def test_find_signs_matches_assembled_signs(clips, style, frame_step):
    keypoints, expected = assemble_recording(
        clips["synthetic04"] * 2, style, np.random.default_rng(0)
    )
    actual = find_signs(keypoints[::frame_step], 25 / frame_step)
    assert len(actual) == len(expected)
    np.testing.assert_allclose(actual, expected / 25, atol=0.25)


def test_find_signs_splits_signs_without_rests(wlasl):
    clips = max(load_clips(wlasl / "manifest.csv", "val").values(), key=len)
    style = Style(rest_probability=0)
    keypoints, expected = assemble_recording(clips, style, np.random.default_rng(0))
    actual = find_signs(keypoints)
    match_count = (match_segments(expected / 25, actual) >= 0).sum()
    assert 2 * match_count / (len(actual) + len(expected)) > 0.85


def test_find_signs_is_invariant_to_chunk_size_and_scale(assembled, monkeypatch):
    expected = find_signs(assembled[0])
    monkeypatch.setattr(segmenter, "_CHUNK_STEPS", 37)
    np.testing.assert_allclose(find_signs(assembled[0] * (3, 3, 1)), expected)


def test_count_signs_distinguishes_rest_clip_and_recording(clips, assembled):
    clip = clips["synthetic01"][0].keypoints
    inputs = [clip[:1], clip[[0] * 50], clip, assembled[0]]
    actual = [segmenter.count_signs(x, np.arange(len(x)) / 25) for x in inputs]
    assert actual == [0, 0, 1, 6]


def test_signer_track_ignores_bystander_and_rejects_dialogue(assembled):
    keypoints = assembled[0]
    other = keypoints + np.float32((400, 0, 0))
    detections = np.stack([other[[0] * len(other)], keypoints], axis=1)
    track = signer_track.SignerTrack.from_detections(detections)
    np.testing.assert_array_equal(track.read_keypoints(range(150, 250)), keypoints[150:250])
    with pytest.raises(UserError, match="ambiguous"):
        signer_track.SignerTrack.from_detections(np.stack([other, keypoints], axis=1))


def test_annotate_marks_handless_segments_as_no_sign(recognizer, assembled, recording):
    keypoints, signs = assembled
    keypoints = keypoints.copy()
    keypoints[signs[3, 1] + 10 :, np.r_[HANDS]] = 0
    np.savez(recording, keypoints=keypoints, fps=25)
    actual = list(annotate(recognizer, recording))
    assert [segment.status for segment in actual] == 4 * ["accepted"] + 2 * ["no_sign"]
    np.testing.assert_allclose([(x.start, x.end) for x in actual], signs / 25, atol=0.25)


def test_annotate_reports_failed_recordings_and_continues(recognizer, assembled, recording):
    keypoints = assembled[0].copy()
    np.save(recording.with_name("no_rate.npy"), keypoints)
    keypoints[:, SHOULDERS] = 0
    np.savez(recording.with_name("hands.npz"), keypoints=keypoints, fps=25)
    paths = [recording.with_name(name) for name in ("no_rate.npy", "hands.npz", recording.name)]
    errors = []
    actual = list(annotate(recognizer, paths, on_error=lambda _, error: errors.append(str(error))))
    assert len(actual) == 6
    assert "no_rate.npy: states no frame rate" in errors[0]
    assert "hands.npz: no frame has keypoints for both shoulders" in errors[1]


@pytest.mark.parametrize(
    "run_name", ["skeleton_run", "run", pytest.param("vknet_run", marks=pytest.mark.slow)]
)
def test_annotate_marked_segments_match_predict(run_name, request, video, tmp_path):
    recognizer = sldisent.load(request.getfixturevalue(run_name))
    marked = write_user_file(tmp_path / "own.eaf", video, [(200, 1400)], time_offset=200)
    frames = np.array([frame for _, frame in VideoFile(video).iterate_frames(range(10, 40))])
    expected = recognizer.predict(frames, np.load(video.with_suffix(".npy"))[10:40])

    (actual,) = annotate(recognizer, video, video.parent, segments=marked, tier="Gloss")

    assert (actual.start, actual.end) == (0.4, 1.6)
    np.testing.assert_allclose(
        actual.heads["gloss"].probabilities, expected["gloss"].probabilities, atol=1e-4
    )


def test_annotate_merges_into_copy_with_tiers_intact(recognizer, video, tmp_path):
    original = write_user_file(tmp_path / "own.eaf", video, [(200, 1400), (2500, 3500)], 200)
    content = original.read_bytes()
    segments = list(annotate(recognizer, video, video.parent, elan=tmp_path / "a", merge=original))

    assert original.read_bytes() == content
    expected = pympi.Eaf(str(original))
    actual = pympi.Eaf(str(tmp_path / "a/session.eaf"))
    assert all(actual.tiers[name][:3] == tier[:3] for name, tier in expected.tiers.items())
    assert expected.timeslots.items() <= actual.timeslots.items()
    assert [link["RELATIVE_MEDIA_URL"] for link in actual.media_descriptors] == ["../session.mp4"]
    assert len(segments) == 3
    assert actual.get_parameters_for_tier("gloss (sldisent)")["PARTICIPANT"] == "P1"
    assert actual.get_annotation_data_for_tier("gloss (sldisent)") == [
        (round(1000 * x.start) - 200, round(1000 * x.end) - 200, *x.heads["gloss"].answer())
        for x in segments
    ]
    root = ElementTree.parse(tmp_path / "a/session.eaf").getroot()
    ids = [element.get("ANNOTATION_ID") for element in root.iterfind("TIER/ANNOTATION/*")]
    assert len(ids) == len(set(ids))


def test_elan_round_trip_keeps_only_accepted_labels(video, tmp_path):
    writer = ElanWriter(["gloss"], 2, None)
    for segment in create_segments(video):
        writer.add_segment(segment)
    path = writer.write_file(tmp_path, video, "P1")

    _, _, rows = read_corpus(path, CorpusOptions())

    actual = [[row.cells[key] for key in ("signer", "gloss", "start", "end")] for row in rows]
    assert actual == [["P1", "tea", "0.0", "0.5"]]
    assert pympi.Eaf(str(path)).get_annotation_data_for_tier("gloss alternatives") == [
        (start, start + 500, "tea (0.75); book (0.25)") for start in (0, 1000)
    ]


def test_csv_has_no_label_for_rejected_segments(tmp_path):
    save_segments_csv(create_segments(tmp_path), tmp_path / "signs.csv")
    with (tmp_path / "signs.csv").open(encoding="utf-8-sig") as file:
        actual = [(row["status"], row["label"]) for row in csv.DictReader(file)]
    assert actual == [("accepted", "tea"), ("unknown", ""), ("no_sign", "")]


def test_extraction_resumes_after_interruption(video, monkeypatch, tmp_path):
    monkeypatch.setenv("SLDISENT_CACHE", str(tmp_path))
    for module in (extraction, signer_track):
        monkeypatch.setattr(module, "CHUNK_SAMPLES", 20)
    expected = np.load(video.with_suffix(".npy"))
    extracted_frames = []

    def detect_people(self, video, segments):
        for frames in segments:
            if len(extracted_frames) == 40 and frames != segments[0]:
                raise KeyboardInterrupt
            extracted_frames.extend(frames)
            yield expected[frames][:, None]

    monkeypatch.setattr(Extractor, "detect_people", detect_people)
    arguments = (VideoFile(video), Extractor("mediapipe"))
    with pytest.raises(KeyboardInterrupt), extraction.extract_signer_track(*arguments):
        pass
    with extraction.extract_signer_track(*arguments) as track:
        actual = track.read_keypoints(range(len(expected)))

    assert extracted_frames == list(range(0, len(expected), 2))
    np.testing.assert_allclose(actual[::2], expected[::2])
    assert not list(tmp_path.rglob("*.npy"))


def test_evaluate_recordings_reports_seen_signers(recognizer, clips, tmp_path):
    signer = recognizer.run.signers["train"][0]
    selected = {signer: clips[signer], "new": clips["synthetic01"]}
    actual = evaluate_recordings(recognizer, write_recordings(selected, RESTS, tmp_path, 1, 0))
    assert actual["segment_f1"] == 1
    assert actual["signers"] == {"seen": [signer], "unseen": ["new"]}
    assert actual["signer_independent"] is False


def test_scores_count_rejected_segments_as_errors(tmp_path):
    reference = [Entry(i, "a", "", "", "", i, i + 0.5, {"gloss": ["TEA"]}) for i in range(4)]
    actual = summarise_counts(count_errors(reference, create_segments(tmp_path)))
    assert actual["segment_f1"] == pytest.approx(2 * 2 / (4 + 2))
    assert actual["label_accuracy"] == 1 / 4
    assert actual["gloss_error_rate"] == 3 / 4


def test_match_segments_is_injective_at_iou_threshold():
    reference = np.array([(0, 2), (3, 4), (5, 6.0)])
    actual = match_segments(reference, np.array([(0, 1), (1, 2), (3, 5.01)]))
    assert (actual >= 0).tolist() == [True, False, False]
    assert match_segments(reference, np.zeros((0, 2))).tolist() == [-1] * 3


@given(st.text("abc", max_size=7), st.text("abc", max_size=7))
def test_edit_distance_matches_recursive_definition(reference, predicted):
    @functools.cache
    def compute_expected(a, b):
        if not a or not b:
            return len(a + b)
        substitution = compute_expected(a[1:], b[1:]) + (a[0] != b[0])
        return min(substitution, 1 + compute_expected(a[1:], b), 1 + compute_expected(a, b[1:]))

    actual = compute_edit_distance(list(reference), list(predicted))
    assert actual == compute_expected(reference, predicted)
