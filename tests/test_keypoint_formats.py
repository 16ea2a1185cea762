"""MediaPipe arrays and tables, COCO-WholeBody .pose files, and keypoint directories."""

import itertools
import os

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pose_format import Pose
from pose_format.numpy import NumPyPoseBody
from pose_format.pose_header import PoseHeader, PoseHeaderDimensions
from pose_format.utils.alphapose import get_alphapose_components
from pose_format.utils.alphapose_133 import get_alphapose_133_components
from pose_format.utils.cocowholebody133_header import BODY_POINTS, cocowholebody_components

import sldisent
from sldisent.errors import UserError
from sldisent.io.video import write_video
from sldisent.keypoints.files import convert_keypoints, open_keypoints, read_keypoints

WIDTH = 96
HEIGHT = 64
FRAME_COUNT = 6
PART_ORDER = ("pose", "face", "left_hand", "right_hand")
# COCO index: (MediaPipe index, x, y) for the nose, eyes, shoulders, elbows and wrists.
BODY = {
    0: (0, 48, 14),
    1: (2, 51, 11),
    2: (5, 45, 11),
    5: (11, 60, 26),
    6: (12, 36, 26),
    7: (13, 66, 44),
    8: (14, 30, 44),
    9: (15, 58, 40),
    10: (16, 40, 30),
}
COMPARED = [*BODY, 71, 77, *range(91, 133)]  # 71 and 77 are the corners of the mouth.


def make_landmarks(seed=0, face_points=468):
    """Return normalised landmarks by part, and the COCO-WholeBody keypoints that they denote."""
    rng = np.random.default_rng(seed)
    expected = np.zeros((FRAME_COUNT, 133, 3))
    pose = rng.uniform(10, 60, (FRAME_COUNT, 33, 2))
    for coco_index, (index, *position) in BODY.items():
        pose[:, index] = position + rng.uniform(-1, 1, (FRAME_COUNT, 2))
        expected[:, coco_index, :2] = pose[:, index]
    face = pose[:, [0]] + rng.uniform(-6, 6, (FRAME_COUNT, face_points, 2))
    left, right = (pose[:, [i]] + rng.uniform(-4, 4, (FRAME_COUNT, 21, 2)) for i in (15, 16))
    expected[:, [71, 77, *range(91, 133)], :2] = np.hstack([face[:, [61, 291]], left, right])
    expected[:, COMPARED, 2] = 1
    parts = {}
    for name, points in zip(PART_ORDER, (pose, face, left, right), strict=True):
        depth = rng.normal(0, 0.3, points.shape[:2])
        visibility = np.full(points.shape[:2], 1.0 if name == "pose" else 0.0)
        parts[name] = np.dstack([points / (WIDTH, HEIGHT), depth, visibility])
    parts["left_hand"][::2] = np.nan
    expected[::2, 91:112] = 0
    return parts, expected


def make_long_columns(parts):
    rows = [
        (frame + 20, name, index, *values[:3])
        for frame in range(FRAME_COUNT)
        for name in sorted(parts)
        for index, values in enumerate(parts[name][frame].tolist())
    ]
    names = ("frame", "type", "landmark_index", "x", "y", "z")
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def make_flat_array(parts):
    blocks = [parts[name][..., : 4 if name == "pose" else 3] for name in PART_ORDER]
    return np.nan_to_num(np.hstack([block.reshape(FRAME_COUNT, -1) for block in blocks]))


def assert_keypoints_close(actual, expected, indices=COMPARED):
    np.testing.assert_allclose(actual[:, indices], expected[:, indices], atol=1e-3)


@pytest.fixture
def video(tmp_path):
    write_video(tmp_path / "clip.mp4", np.zeros((FRAME_COUNT, HEIGHT, WIDTH, 3), np.uint8), 25)
    return tmp_path / "clip.mp4"


@given(
    seed=st.integers(0, 2**32 - 1),
    order=st.sampled_from(
        [o for o in itertools.permutations(PART_ORDER) if "left_hand" in o[: o.index("right_hand")]]
    ),
    value_counts=st.sampled_from([(2, 2), (3, 3), (4, 3), (4, 4)]),
    face_points=st.sampled_from([0, 468, 478]),
    missing_value=st.sampled_from([0, np.nan]),
    is_flat=st.booleans(),
    is_in_pixels=st.booleans(),
)
def test_holistic_array_converts_in_any_layout(
    seed, order, value_counts, face_points, missing_value, is_flat, is_in_pixels
):
    parts, expected = make_landmarks(seed, face_points or 468)
    scale = (WIDTH, HEIGHT, 1, 1) if is_in_pixels else 1
    blocks = [
        (parts[name] * scale)[..., : value_counts[name != "pose"]].reshape(FRAME_COUNT, -1)
        for name in order
        if face_points or name != "face"
    ]
    array = np.nan_to_num(np.hstack(blocks), nan=missing_value)
    if not is_flat and value_counts != (4, 3):
        array = array.reshape(FRAME_COUNT, -1, value_counts[0])
    if not face_points:
        expected[:, 71:91] = 0

    assert_keypoints_close(convert_keypoints(array, "array", (HEIGHT, WIDTH)), expected)


def test_face_mesh_is_not_mistaken_for_missing_hands():
    parts, expected = make_landmarks()
    parts["left_hand"][:] = parts["right_hand"][:] = np.nan
    expected[:, 91:] = 0
    assert_keypoints_close(
        convert_keypoints(make_flat_array(parts), "array", (HEIGHT, WIDTH)), expected
    )


def test_pose_visibility_becomes_confidence():
    parts, _ = make_landmarks()
    parts["pose"][:, 15, 3] = 0.125
    actual = convert_keypoints(make_flat_array(parts), "array", (HEIGHT, WIDTH))
    assert actual[:, 9, 2].tolist() == [0.125] * FRAME_COUNT


def test_pose_point_outside_frame_without_visibility_is_missing():
    parts, _ = make_landmarks()
    parts["pose"][:, 23, 1] = 1.3
    array = np.hstack(list(parts.values()))[..., :3]
    assert not convert_keypoints(array, "array", (HEIGHT, WIDTH))[:, 11, 2].any()


def test_unconvertible_arrays_raise_with_cause():
    flat = make_flat_array(make_landmarks()[0])
    centred = np.hstack(list(make_landmarks()[0].values()))[..., :3] - 0.5
    for array, extent, message in (
        (flat, None, "frame size is unknown"),
        (centred, (HEIGHT, WIDTH), "image coordinates are required"),
        (np.random.default_rng(0).random((40, 543, 3)), (HEIGHT, WIDTH), "order of pose, face"),
        (flat[:, :126], (HEIGHT, WIDTH), r"not float64 \(6, 126\)"),
    ):
        with pytest.raises(UserError, match=f"^array: .*{message}"):
            convert_keypoints(array, "array", extent)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize(
    "template", ["long", "{axis}_{part}_{index}", "{part}_{index}_{axis}", "{part}_{axis}{index}"]
)
def test_landmark_table_is_read_from_directory(video, suffix, template):
    parts, expected = make_landmarks()
    columns = make_long_columns(parts)
    if template != "long":
        columns = {"frame": range(FRAME_COUNT)} | {
            template.format(axis=axis, part=part, index=index): points[:, index, value_index]
            for value_index, axis in enumerate("xyz")
            for part, points in parts.items()
            for index in range(points.shape[1])
        }
    write_table = pa.csv.write_csv if suffix == ".csv" else pa.parquet.write_table
    write_table(pa.table(columns), video.with_suffix(suffix))

    assert_keypoints_close(read_keypoints(video.parent, video), expected)
    assert open_keypoints(video.parent, video).extractor == "mediapipe"


@pytest.mark.parametrize("header", ["", ",".join(map(str, range(1662)))], ids=["none", "numbers"])
def test_csv_matrix_is_read_as_flat_array(video, header):
    parts, expected = make_landmarks()
    path = video.with_suffix(".csv")
    np.savetxt(path, make_flat_array(parts), delimiter=",", header=header, comments="")
    assert_keypoints_close(read_keypoints(path, video), expected)


def test_table_with_repeated_frames_raises(video):
    table = pa.table(make_long_columns(make_landmarks()[0]))
    pa.parquet.write_table(pa.concat_tables([table, table]), video.with_suffix(".parquet"))
    with pytest.raises(UserError, match=r"clip\.parquet: has several rows for one landmark"):
        read_keypoints(video.with_suffix(".parquet"), video)


def test_per_frame_vectors_are_stacked(video):
    parts, expected = make_landmarks()
    (video.parent / "keypoints/clip").mkdir(parents=True)
    for index, vector in enumerate(make_flat_array(parts)):
        np.save(video.parent / f"keypoints/clip/{index}.npy", vector)
    for name in ("keypoints", "keypoints/clip"):
        assert_keypoints_close(read_keypoints(video.parent / name, video), expected)


def test_npz_with_stated_size_is_read_without_video(tmp_path):
    parts, expected = make_landmarks()
    for arrays in ({"landmarks": make_flat_array(parts)}, parts):
        np.savez(tmp_path / "clip.npz", **arrays, fps=30, width=WIDTH, height=HEIGHT)
        actual = open_keypoints(tmp_path / "clip.npz")
        assert_keypoints_close(actual.array, expected)
        assert (actual.fps, actual.extent) == (30, (HEIGHT, WIDTH))


def test_npz_with_single_array_accepts_any_name(tmp_path):
    expected = make_landmarks()[1]
    np.savez(tmp_path / "one.npz", expected)
    np.savez(tmp_path / "two.npz", first=expected, second=expected)
    assert_keypoints_close(read_keypoints(tmp_path / "one.npz"), expected)
    assert open_keypoints(tmp_path / "one.npz").fps is None
    with pytest.raises(UserError, match=r"two\.npz: has no array named 'keypoints'"):
        read_keypoints(tmp_path / "two.npz")


@pytest.mark.parametrize(
    "get_components",
    [cocowholebody_components, get_alphapose_133_components, get_alphapose_components],
)
@pytest.mark.parametrize(("size", "scale"), [((96, 64), 1), ((192, 128), 2), ((1000, 1000), 1)])
def test_coco_wholebody_pose_file_matches_array(video, get_components, size, scale):
    expected = np.random.default_rng(0).uniform(1, 60, (FRAME_COUNT, 133, 3))
    components = get_components()
    body = [BODY_POINTS.index(n) if n in BODY_POINTS else 0 for n in components[0].points]
    values = expected[:, None, [*body, *range(23, 133)]]
    header = PoseHeader(0.2, PoseHeaderDimensions(*size), components)
    with video.with_suffix(".pose").open("wb") as file:
        Pose(header, NumPyPoseBody(12.5, scale * values[..., :2], values[..., 2])).write(file)

    actual = open_keypoints(video.with_suffix(".pose"), video)

    assert_keypoints_close(actual.array, expected, slice(None))
    assert actual.fps == 12.5


def test_prepare_converts_parquet_named_in_manifest(video, tmp_path):
    parts, expected = make_landmarks()
    pa.parquet.write_table(pa.table(make_long_columns(parts)), tmp_path / "landmarks.parquet")
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("video,keypoints,gloss,split\nclip.mp4,landmarks.parquet,book,train\n")
    store = sldisent.prepare(manifest, tmp_path / "store", size=48)
    assert_keypoints_close(store.clips("train")[0].keypoints, expected)
    assert store.extractor == "mediapipe"


@pytest.mark.parametrize("pattern", ["{0}.npy", "{0}/{0}_000000000000_keypoints.json"])
def test_directory_is_scanned_once_for_all_videos(tmp_path, monkeypatch, pattern):
    paths = [tmp_path / pattern.format(f"v{index}") for index in range(20)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, np.zeros((1, 133, 3)))
        else:
            path.write_text('{"people": []}')
    scanned = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scanned.append(path) or scandir(path))

    actual = [open_keypoints(tmp_path, tmp_path / f"v{index}.mp4").path for index in range(20)]

    assert actual == paths
    assert len(scanned) == len(set(scanned))


def test_array_file_takes_precedence_over_table_of_same_stem(video):
    expected = make_landmarks()[1]
    np.save(video.with_suffix(".npy"), expected)
    video.with_suffix(".csv").write_text("start,end,gloss\n0,1,book\n")
    assert_keypoints_close(read_keypoints(video.parent, video), expected)
