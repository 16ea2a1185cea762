import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pose_format import Pose
from pose_format.numpy import NumPyPoseBody
from pose_format.pose_header import PoseHeader, PoseHeaderDimensions
from pose_format.utils.openpose import OpenPose_Components

import sldisent
from sldisent.cli.main import main
from sldisent.errors import UserError
from sldisent.io.video import VideoArray, VideoFile, write_video
from sldisent.keypoints.environment import get_worker_command
from sldisent.keypoints.extractor import Extractor
from sldisent.keypoints.files import open_keypoints, read_keypoints
from sldisent.keypoints.lookup import create_keypoint_finder

COCO = [
    "Nose",
    *(side + part for part in ("Eye", "Ear", "Shoulder", "Elbow", "Wrist") for side in "LR"),
]
# Finds the red disc that these tests draw, and a bystander who comes first in every other frame.
RTMLIB = """
import numpy as np

class Wholebody:
    def __init__(self, mode, to_openpose):
        self.calls = 0

    def __call__(self, bgr):
        signer = np.tile([[27.0, 12], [33, 13], [30, 10]], (45, 1))[:133]
        bystander = signer + (100, 0)
        bystander[np.r_[9:11, 91:133], 1] += 20  # The wrists and hands are at rest.
        signer[9:11] = np.argwhere(bgr[..., 2] > 128).mean(axis=0)[::-1]
        self.calls += 1
        return np.stack([signer, bystander][:: (-1) ** self.calls]), np.full((2, 133), 1.5)
"""


@given(
    st.integers(0, 2**32 - 1), st.integers(1, 4), st.sampled_from(["npy", "npz", "json", "pose"])
)
def test_formats_map_points_by_name(tmp_path_factory, seed, frames, kind):
    directory = tmp_path_factory.mktemp("points")
    rng = np.random.default_rng(seed)
    parts = {
        part.name: rng.uniform(0.1, 500, (frames, len(part.points), 3)).astype(np.float32)
        for part in OpenPose_Components
    }
    body, face, left, right = parts.values()
    body = body[:, [OpenPose_Components[0].points.index(name) for name in COCO]]
    expected = np.hstack([body, np.zeros((frames, 12, 3)), face[:, :68], left, right])
    if kind == "json":
        for n in range(frames):
            person = {name: values[n].ravel().tolist() for name, values in parts.items()}
            (directory / f"a_{n:012}_keypoints.json").write_text(json.dumps({"people": [person]}))
    elif kind == "pose":
        values = np.hstack(list(parts.values()))[:, None]
        header = PoseHeader(0.2, PoseHeaderDimensions(500, 500), OpenPose_Components)
        with (directory / "a.pose").open("wb") as file:
            Pose(header, NumPyPoseBody(25, values[..., :2], values[..., 2])).write(file)
    elif kind == "npy":
        np.save(directory / "a.npy", np.asfortranarray(expected))
    else:
        np.savez(directory / "a.npz", keypoints=expected.astype(">f8"))
    video = directory / "a.mp4"
    upper = np.r_[0:11, 23:133]
    actual = read_keypoints(create_keypoint_finder(directory, [video])(video))
    np.testing.assert_array_equal(actual[:, upper], expected[:, upper])


@given(
    st.binary(max_size=80),
    st.sampled_from([".npy", ".npz", ".pose", "_000000000000_keypoints.json"]),
)
def test_random_bytes_raise_with_file_name(tmp_path_factory, noise, suffix):
    path = tmp_path_factory.mktemp("noise") / f"clip{suffix}"
    path.write_bytes(noise)
    with pytest.raises(UserError, match="clip"):
        read_keypoints(path)


def test_published_files_have_frontal_anatomy(shared):
    for name, frames in {
        "pose/mediapipe.pose": 170,
        "pose/openpose.pose": 93,
        "openpose": 3,
    }.items():
        points = read_keypoints(shared / "formats" / name)
        assert len(points) == frames
        assert (points[:, 5, 0] > points[:, 6, 0]).all()
        assert (points[:, 1, 0] > points[:, 2, 0]).all()
        assert (points[:, 1, 1] < points[:, 71:91, 1].mean(axis=1)).all()
        width = np.median(points[:, 5, 0] - points[:, 6, 0])
        is_detected = np.minimum(points[:, 10, 2], points[:, 112, 2]) > 0.2
        assert (
            np.median(np.abs(points[is_detected, 10, :2] - points[is_detected, 112, :2]))
            < 0.15 * width
        )


@pytest.fixture
def discs(tmp_path, monkeypatch):
    """Two videos of a moving disc, and a stand-in for rtmlib, whose weights are a download."""
    (tmp_path / "rtmlib.py").write_text(RTMLIB)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for row, name in enumerate(("a/1.mp4", "b/1.mp4"), 2):
        frames = np.zeros((20, 64, 160, 3), np.uint8)
        for n in range(20):
            frames[n, 10 * row : 10 * row + 8, 2 * n : 2 * n + 8, 0] = 255
        (tmp_path / "videos" / name).parent.mkdir(parents=True)
        write_video(tmp_path / "videos" / name, frames, 25)
    return tmp_path / "videos"


def test_keypoints_command_resumes_without_overwriting(discs, tmp_path, capsys):
    out = tmp_path / "points"
    arguments = ["keypoints", str(discs), "--out", str(out), "--extractor", "rtmlib"]
    (discs / "broken.mp4").write_text("no video")
    assert main(arguments) == 1
    assert "broken.mp4: cannot be read" in capsys.readouterr().err
    wrist = read_keypoints(out / "b/1.npz")[:, 9]
    np.testing.assert_allclose(wrist, [(2 * n + 3.5, 33.5, 1.5) for n in range(20)], atol=1)

    (discs / "broken.mp4").unlink()
    (out / "b/1.npz").unlink()
    mtime_ns = (out / "a/1.npz").stat().st_mtime_ns
    assert main(arguments) == 0
    shutil.copy(discs / "b/1.mp4", discs / "a/1.mp4")
    assert main(arguments) == 1
    assert "was not made from" in capsys.readouterr().err
    assert (out / "a/1.npz").stat().st_mtime_ns == mtime_ns


def test_prepare_and_predict_share_extractor(discs, tmp_path, caplog):
    (discs / "manifest.csv").write_text(
        "video,start,end,gloss,split\na/1.mp4,0.4,0.6,x,train\na/1.mp4,0.2,0.48,y,train\n"
        "b/1.mp4,,,x,test"
    )
    store = sldisent.prepare(discs, tmp_path / "data", extractor="rtmlib", size=48)
    starts = sorted(round((clip.keypoints[0, 9, 0] - 3.5) / 2) for clip in store.clips("train"))
    assert (starts, store.view.name, store.extractor) == ([5, 10], "cues", "rtmlib")
    assert not list(tmp_path.glob(".*"))

    sldisent.train("skeleton", store.path, tmp_path / "run", {"train.steps": 1, "model.width": 0.1})
    recognizer = sldisent.load(tmp_path / "run")
    np.testing.assert_allclose(
        recognizer.predict(discs / "b/1.mp4")["gloss"].probabilities,
        sldisent.evaluate(tmp_path / "run").predictions[0]["gloss"].probabilities,
        atol=1e-5,
    )
    assert "extractor" not in caplog.text
    np.savez(tmp_path / "1.npz", keypoints=store.clips("test")[0].keypoints, extractor="OpenPose 1")
    recognizer.predict(discs / "b/1.mp4", tmp_path / "1.npz")
    assert "come from openpose" in caplog.text


@pytest.mark.usefixtures("discs")
def test_extractor_splits_long_video_across_processes_in_order(monkeypatch):
    monkeypatch.setattr("sldisent.keypoints.extractor._CHUNK_FRAMES", 6)
    monkeypatch.setattr("sldisent.keypoints.extractor.get_cpu_count", lambda: 2)
    frames = np.zeros((20, 64, 1920, 3), np.uint8)
    for index in range(20):
        frames[index, 16:24, 8 * index : 8 * index + 8, 0] = 255
    extractor = Extractor("rtmlib")
    segments = [range(1, 15), range(16, 20, 2)]

    results = list(extractor.detect_people(VideoArray(frames, 25), segments))

    assert extractor._idle_workers.qsize() == 2
    for segment, detections in zip(segments, results, strict=True):
        actual = detections[:, :, 9, 0].min(axis=1)  # The bystander is further right.
        np.testing.assert_allclose(actual, 8 * np.array(segment) + 3.5, atol=2)


def test_extractor_failure_raises_with_cause(discs, tmp_path):
    (tmp_path / "rtmlib.py").write_text("raise OSError('no weights')")
    with pytest.raises(UserError, match="rtmlib failed: OSError: no weights"):
        sldisent.extract_keypoints(discs, tmp_path / "points", extractor="rtmlib")


def test_worker_does_not_inherit_notebook_backend(discs, tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "module://kernel_only.backend")
    (tmp_path / "rtmlib.py").write_text("import os\nraise OSError(os.environ['MPLBACKEND'])")
    with pytest.raises(UserError, match=r"OSError: agg"):
        sldisent.extract_keypoints(discs, tmp_path / "points", extractor="rtmlib")


@pytest.fixture
def fake_uv(tmp_path, monkeypatch):
    """A uv executable that appends its arguments and environment to uv.log."""
    path = tmp_path / "uv"
    path.write_text(
        f'#!/bin/sh\necho "$@" >> {path}.log\nenv >> {path}.log\n'
        'if [ "$2" = venv ]; then for last; do :; done; mkdir -p "$last"; fi\n'
    )
    path.chmod(0o755)
    monkeypatch.setattr("uv.find_uv_bin", lambda: str(path))
    monkeypatch.setenv("SLDISENT_CACHE", str(tmp_path / "cache"))
    return path


def test_mediapipe_environment_excludes_caller_settings(fake_uv, monkeypatch):
    names = ("PYTHONPATH", "PYTHONHOME", "UV_CONSTRAINT", "UV_PRERELEASE", "UV_SYSTEM_PYTHON")
    for name in names:
        monkeypatch.setenv(name, "caller-setting")
    monkeypatch.setenv("UV_DEFAULT_INDEX", "mirror")

    environment = get_worker_command("mediapipe").environment

    uv_log = fake_uv.with_suffix(".log").read_text()
    assert not environment.keys() & set(names)
    assert "caller-setting" not in uv_log
    assert "UV_DEFAULT_INDEX=mirror" in uv_log


def test_linux_arm64_installs_release_with_wheel(fake_uv, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    get_worker_command("mediapipe")
    assert "mediapipe==0.10.18" in fake_uv.with_suffix(".log").read_text()


def test_missing_wheel_error_names_platform_and_alternatives(fake_uv):
    fake_uv.write_text("#!/bin/sh\necho has no wheels with a matching platform tag >&2\nexit 1\n")
    with pytest.raises(UserError, match=r"no wheel for this platform.*--extractor rtmlib"):
        get_worker_command("mediapipe")


def test_mediapipe_matches_reference_and_ignores_bystander(wlasl):
    frames, still = (
        np.stack([frame for _, frame in VideoFile(wlasl / f"videos/{name}.mp4").iterate_frames()])
        for name in ("69241", "63229")
    )
    reference = open_keypoints(wlasl / "keypoints/69241.npz")
    assert reference.extractor == "mediapipe"
    extractor = Extractor("mediapipe")
    pair = np.concatenate([np.broadcast_to(still[0], frames.shape), frames], axis=2)
    pair[:3, :, 256:] = 0  # The signer enters after the first frame.
    for pixels, shift in ((frames, 0), (pair, 256)):
        actual = extractor.extract_all_frames(VideoArray(pixels, 25))
        is_confident = reference.array[..., 2] > 0.9
        is_detected = actual[..., 2] > 0.5
        assert is_detected[4:][is_confident[4:]].mean() > 0.9
        errors = np.abs(actual[..., :2] - (shift, 0) - reference.array[..., :2])[
            is_confident & is_detected
        ]
        assert np.quantile(errors, 0.9) < 3
