"""Selection of the signer among several people, for each clip of a recording."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pose_format import Pose
from pose_format.numpy import NumPyPoseBody
from pose_format.pose_header import PoseHeader, PoseHeaderDimensions
from pose_format.utils.cocowholebody133_header import cocowholebody_components

from sldisent.corpus.recordings import read_recording
from sldisent.data.entries import Entry
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.video import write_video
from sldisent.keypoints import extractor
from sldisent.keypoints.files import read_keypoints, write_keypoints
from sldisent.keypoints.person_tracking import select_signer, stack_detections

FPS = 25
LEFT_X = 40
RIGHT_X = 120
# The head, shoulders, elbows and resting wrists, in shoulder widths from the neck.
BODY = np.array(
    [
        [0, 0.1, -0.1, 0.2, -0.2, 0.5, -0.5, 0.6, -0.6, 0.5, -0.5],
        [-0.5, -0.6, -0.6, -0.5, -0.5, 0, 0, 0.8, 0.8, 1.5, 1.5],
    ]
).T


def make_person(x, is_signing, width=24, jitter=0.0, seed=0):
    """Return `FPS` frames of a person at `x`, whose right wrist circles if `is_signing`."""
    body = np.repeat(BODY[None], FPS, axis=0)
    if is_signing:
        angles = np.linspace(0, 2 * np.pi, FPS)
        body[:, 10] = (-0.2, 0.3) + 0.3 * np.column_stack([np.cos(angles), np.sin(angles)])
    body[:, 9:11] += np.random.default_rng(seed).normal(0, jitter, (FPS, 2, 2))
    keypoints = np.zeros((FPS, 133, 3), np.float32)
    keypoints[:, :11, :2] = width * body + (x, 24)
    keypoints[:, :11, 2] = 1
    return keypoints


def make_recording(turns):
    """Return one second for each of `turns`, which holds L, R or both for the active people."""
    return np.concatenate(
        [
            np.stack([make_person(LEFT_X, "L" in turn), make_person(RIGHT_X, "R" in turn)], axis=1)
            for turn in turns
        ]
    )


def read_clips(directory, detections, clips, source="npz"):
    """Return the nose's x or the error message for each (second, signer) of `clips`."""
    write_video(directory / "a.mp4", np.zeros((len(detections), 64, 160, 3), np.uint8), FPS)
    if source == "npz":
        write_keypoints(directory / "a.npz", detections)
    elif source == "pose":
        header = PoseHeader(0.2, PoseHeaderDimensions(160, 64), cocowholebody_components())
        with (directory / "a.pose").open("wb") as file:
            Pose(header, NumPyPoseBody(FPS, detections[..., :2], detections[..., 2])).write(file)

    class FakeExtractor(extractor.Extractor):
        def detect_people(self, video, segments):
            return (detections[segment.start : segment.stop] for segment in segments)

    cell = "" if source == "extractor" else f"a.{source}"
    entries = [
        Entry(row, "a.mp4", cell, signer, "train", second, second + 1, {})
        for row, (second, signer) in enumerate(clips)
    ]
    results = read_recording(
        entries, directory, View("full", 32), FakeExtractor("rtmlib"), directory / "cache"
    )
    return [
        str(clip) if isinstance(clip, UserError) else round(float(clip.keypoints[0, 0, 0]))
        for _, clip in sorted(results, key=lambda result: result[0].row)
    ]


@given(
    seed=st.integers(0, 2**32 - 1),
    width=st.floats(12, 72),
    jitter=st.floats(0, 0.15),
    first_frame=st.integers(0, 12),
)
def test_signer_is_selected_over_jittering_bystander(seed, width, jitter, first_frame):
    expected = make_person(LEFT_X, True)
    expected[:first_frame] = 0
    bystander = make_person(300, False, width, jitter, seed)
    rng = np.random.default_rng(seed)
    frames = [rng.permutation(people) for people in np.stack([expected, bystander], axis=1)]
    np.testing.assert_array_equal(select_signer(stack_detections(frames), "clip"), expected)


def test_held_sign_is_selected_over_resting_person():
    expected = np.repeat(make_person(RIGHT_X, True)[:1], FPS, axis=0)
    detections = np.stack([make_person(LEFT_X, False), expected], axis=1)
    np.testing.assert_array_equal(select_signer(detections, "clip"), expected)


def test_simultaneous_signers_raise(tmp_path):
    write_keypoints(tmp_path / "a.npz", make_recording(["LR"]))
    assert np.load(tmp_path / "a.npz")["keypoints"].shape == (FPS, 133, 3)
    with pytest.raises(UserError, match=r"a\.npz: the signer is ambiguous.*x=40.*Crop the video"):
        read_keypoints(tmp_path / "a.npz")


@pytest.mark.parametrize("source", ["npz", "pose", "extractor"])
def test_signer_is_selected_per_clip(tmp_path, source):
    clips = [(0, "P1"), (1, "P1"), (2, "P2"), (3, "P1"), (3, "P2")]
    actual = read_clips(tmp_path, make_recording(["L", "L", "R", "LR"]), clips, source)
    assert actual == [LEFT_X, LEFT_X, RIGHT_X, LEFT_X, RIGHT_X]


def test_ambiguous_clip_does_not_affect_other_clips(tmp_path):
    actual = read_clips(tmp_path, make_recording(["LR", "R"]), [(0, ""), (1, "")])
    assert "a.mp4: the signer is ambiguous" in actual[0]
    assert actual[1] == RIGHT_X


def test_signer_id_of_two_people_fails_minority_clip(tmp_path):
    actual = read_clips(tmp_path, make_recording("LLR"), [(0, "P1"), (1, "P1"), (2, "P1")])
    assert actual[:2] == [LEFT_X, LEFT_X]
    assert "signer 'P1' is another person" in actual[2]


def test_person_with_two_signer_ids_fails(tmp_path):
    actual = read_clips(tmp_path, make_recording("LL"), [(0, "P1"), (1, "P2")])
    assert "that person is signer 'P2'" in actual[0]
    assert "that person is signer 'P1'" in actual[1]


def test_undetected_signer_is_not_replaced_by_other_signer(tmp_path):
    detections = make_recording("LRR")
    detections[2 * FPS :, 1] = 0
    actual = read_clips(tmp_path, detections, [(0, "P1"), (1, "P2"), (2, "P2")])
    assert "that person is signer 'P1'" in actual[2]


def test_consecutive_single_signers_are_accepted(tmp_path):
    detections = make_recording("LL")[:, :1]
    assert read_clips(tmp_path, detections, [(0, "P1"), (1, "P2")], "extractor") == [LEFT_X] * 2
