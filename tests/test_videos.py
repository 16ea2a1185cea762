"""Video decoding, on files written by PyAV."""

import os
import struct
import sys
import threading
from fractions import Fraction

import av
import numpy as np
import pytest

import sldisent
from sldisent.data.clips import Span, cut_clips, render_full_clip
from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.io.parallel import map_with_prefetch
from sldisent.io.video import VideoArray, VideoFile, find_videos, write_video
from sldisent.keypoints.files import read_keypoints

AUDIO_RATE = 48_000


def make_frames(frame_count=6, height=48, width=64):
    """Return frames whose top left quadrant has a brightness of 60 + 30 * index."""
    frames = np.zeros((frame_count, height, width, 3), np.uint8)
    brightness = 60 + 30 * np.arange(frame_count)
    frames[:, : height // 2, : width // 2] = brightness[:, None, None, None]
    return frames


def make_noise_frames():
    """Return 50 incompressible frames, so that a byte offset is proportional to time."""
    return np.random.default_rng(0).integers(256, size=(50, 48, 64, 3), dtype=np.uint8)


def encode_video(
    path,
    frames,
    codec="libx264",
    pixel_format="yuv420p",
    times=None,
    rotation=0,
    options=None,
    sample_aspect_ratio=None,
    audio_interval=None,
):
    """Write `frames` at `times` in milliseconds, with silence over `audio_interval` in seconds."""
    times = times or [40 * index for index in range(len(frames))]
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=25)
        context = stream.codec_context
        context.height, context.width = frames.shape[1:3]
        context.pix_fmt = pixel_format
        if path.suffix not in (".avi", ".mxf"):
            context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if sample_aspect_ratio:
            context.sample_aspect_ratio = sample_aspect_ratio
        if audio_interval:
            audio_codec = "mp2" if path.suffix == ".ts" else "pcm_s16le"
            audio = container.add_stream(audio_codec, rate=AUDIO_RATE, layout="mono")
            start, end = audio_interval
            samples = np.zeros((1, round((end - start) * AUDIO_RATE)), np.int16)
            silence = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            silence.sample_rate = AUDIO_RATE
            silence.pts = round(start * AUDIO_RATE)
            container.mux([*audio.encode(silence), *audio.encode()])
        for milliseconds, pixels in zip(times, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = milliseconds
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return VideoFile(path)


def assert_decodes_to(video, expected):
    actual = np.stack([frame for _, frame in video.iterate_frames()])
    assert actual.shape == expected.shape
    assert video.frame_shape == expected.shape[1:3]
    assert np.abs(actual.astype(int) - expected).mean(axis=(1, 2, 3)).max() < 4
    assert len(render_full_clip(video, None, View("full", 32)).frames) == len(expected)


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("portrait.mov", (6, 64, 36), {}),
        ("hevc.mp4", (6, 64, 64), {"codec": "libx265", "pixel_format": "yuv420p10le"}),
        ("ten bits.mkv", (6, 48, 64), {"pixel_format": "yuv420p10le"}),
        ("grey.mkv", (6, 48, 64), {"codec": "ffv1", "pixel_format": "gray"}),
        ("odd.avi", (6, 45, 67), {"codec": "mjpeg", "pixel_format": "yuvj444p"}),
        ("no count.webm", (6, 48, 64), {"codec": "libvpx-vp9", "options": {"live": "1"}}),
        ("4K.mp4", (2, 2160, 3840), {"codec": "mpeg4"}),
        ("one frame.mp4", (1, 48, 64), {}),
        ("raw.h264", (6, 48, 64), {}),
        ("animation.gif", (6, 48, 64), {"codec": "gif", "pixel_format": "gray"}),
        ("long audio.mkv", (6, 48, 64), {"audio_interval": (0, 3)}),
        ("long audio.mov", (6, 48, 64), {"audio_interval": (0, 3)}),
        ("almost square.mp4", (6, 48, 64), {"sample_aspect_ratio": Fraction(100, 99)}),
    ],
)
def test_video_file_decodes_format(tmp_path, name, shape, settings):
    frames = make_frames(*shape)
    video = encode_video(tmp_path / name, frames, **settings)
    assert_decodes_to(video, frames)
    assert video.fps == pytest.approx(25)
    assert video.pixel_aspect_ratio == VideoArray(frames, 25).pixel_aspect_ratio == 1
    assert find_videos([tmp_path]) == [video.path]


@pytest.mark.parametrize("turn_count", [1, 2, 3])
def test_rotation_metadata_is_applied(tmp_path, turn_count):
    frames = make_frames()
    rotated = np.rot90(frames, -turn_count, axes=(1, 2))
    assert_decodes_to(encode_video(tmp_path / "a.mp4", rotated, rotation=90 * turn_count), frames)


@pytest.mark.parametrize(("turn_count", "expected_ratio"), [(0, 2), (1, 0.5), (2, 2)])
def test_anamorphic_video_decodes_to_square_pixels(tmp_path, turn_count, expected_ratio):
    stored = np.rot90(make_frames(6, 96, 128), -turn_count, axes=(1, 2))
    video = encode_video(
        tmp_path / "a.mp4", stored, rotation=90 * turn_count, sample_aspect_ratio=Fraction(2)
    )
    assert video.pixel_aspect_ratio == expected_ratio
    assert_decodes_to(video, make_frames(6, 96, round(128 * expected_ratio)))


def test_frame_size_change_is_scaled_to_first_size(tmp_path):
    first = encode_video(tmp_path / "first.h264", make_frames()).path
    second = encode_video(tmp_path / "second.h264", make_frames(6, 96, 128)).path
    first.write_bytes(first.read_bytes() + second.read_bytes())
    assert_decodes_to(VideoFile(first), np.concatenate([make_frames(), make_frames()]))


@pytest.mark.parametrize("name", ["variable.mp4", "variable.mkv"])
def test_variable_frame_rate_is_sampled_by_timestamp(tmp_path, name):
    video = encode_video(tmp_path / name, make_frames(), times=[0, 40, 200, 210, 240, 280])
    assert video.get_timestamps() == pytest.approx([0, 0.04, 0.2, 0.21, 0.24, 0.28])
    clip = render_full_clip(video, None, View("full", 32))
    actual = [clip.frames.index(frame) for frame in clip.resample_frames(25).frames]
    assert actual == [0, 1, 1, 1, 1, 3, 4, 5]


@pytest.mark.parametrize("suffix", [".mov", ".mkv", ".ts"])
@pytest.mark.parametrize(
    ("video_start", "audio_start", "expected_start"), [(1, 0, 1), (0, 1, 0), (11, 10, 1)]
)
def test_timestamps_count_from_earliest_stream(
    tmp_path, suffix, video_start, audio_start, expected_start
):
    video = encode_video(
        tmp_path / f"offset{suffix}",
        make_frames(),
        times=[1000 * video_start + 40 * index for index in range(6)],
        audio_interval=(audio_start, audio_start + 2),
    )
    # The MP2 encoder starts the audio 10 ms early.
    assert video.get_timestamps() == pytest.approx(expected_start + 0.04 * np.arange(6), abs=0.011)
    span = Span(expected_start + 0.07, expected_start + 0.15, None)
    ((_, clip),) = cut_clips(video, [span], View("full", 32))
    actual = [clip.picture(index)[4, 4, 0] for index in range(len(clip.frames))]
    assert actual == pytest.approx([120, 150], abs=5)


def test_frames_hidden_by_edit_list_are_skipped(tmp_path):
    video = encode_video(tmp_path / "trimmed.mp4", make_frames(), times=list(range(-120, 120, 40)))
    assert_decodes_to(video, make_frames()[3:])
    assert video.get_timestamps() == pytest.approx([0, 0.04, 0.08])


@pytest.mark.parametrize("stated_seconds", [0.1, 5, 700, 100_000])
def test_wrong_stated_duration_is_ignored(tmp_path, stated_seconds):
    path = encode_video(tmp_path / "a.mkv", make_frames()).path
    prefix, duration_id, rest = path.read_bytes().partition(b"\x44\x89\x88")
    path.write_bytes(prefix + duration_id + struct.pack(">d", 1000 * stated_seconds) + rest[8:])
    video = VideoFile(path)
    assert video.header.duration == pytest.approx(stated_seconds, abs=0.04)
    assert video.estimated_duration <= 5
    assert_decodes_to(video, make_frames())


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "mpeg4"),
        ("a.mkv", "mpeg4"),
        ("a.avi", "mpeg4"),
        ("a.flv", "flv"),
        ("a.wmv", "wmv2"),
        ("a.mxf", "mpeg2video"),
    ],
)
def test_truncation_is_rejected_and_appended_data_is_accepted(tmp_path, name, codec):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = encode_video(tmp_path / name, make_noise_frames(), codec, options=options).path
    content = path.read_bytes()
    path.write_bytes(content + bytes(range(256)) * 20)
    assert len(VideoFile(path).get_timestamps()) == 50
    truncated = content[: len(content) * 8 // 10]
    for corrupt_content in (truncated, truncated.ljust(len(content), b"\0")):
        path.write_bytes(corrupt_content)
        with pytest.raises(UserError, match="is cut off after"):
            VideoFile(path).get_timestamps()


def test_limits_are_checked_before_decoding(tmp_path):
    with pytest.raises(UserError, match="at most 8192 pixels"):
        encode_video(tmp_path / "wide.mkv", make_frames(1, 16, 8200), codec="ffv1").open_capture()
    day_times = [index * 600_000 for index in range(150)]
    with pytest.raises(UserError, match="at most 24 hours"):
        encode_video(tmp_path / "day.mkv", make_frames(150), times=day_times).open_capture()
    encode_video(tmp_path / "long.mp4", make_frames(), times=list(range(0, 600_001, 120_000)))
    (tmp_path / "manifest.csv").write_text("video,gloss,split\nlong.mp4,a,test")
    assert "may last at most 600 s" in sldisent.survey(tmp_path).faults[2]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_non_utf8_file_name_round_trips(tmp_path):
    path = tmp_path / os.fsdecode(b"g\xfcne\xfe.mp4")
    write_video(path, make_frames(), 25)
    assert_decodes_to(VideoFile(path), make_frames())


def test_find_videos_omits_gif_previews(tmp_path):
    for name in ("a.gif", "a.mp4", "b.gif"):
        (tmp_path / name).touch()
    assert [path.name for path in find_videos([tmp_path])] == ["a.mp4", "b.gif"]


@pytest.mark.parametrize("run_fixture", ["run", "vknet_run"])
def test_prediction_is_invariant_to_frame_rate(request, manifest, run_fixture):
    recognizer = sldisent.load(request.getfixturevalue(run_fixture))
    video = sorted(manifest.parent.glob("videos/*"))[0]
    frames = np.stack([frame for _, frame in VideoFile(video).iterate_frames()])
    keypoints = read_keypoints(manifest.parent / f"keypoints/{video.stem}.npz")
    expected = recognizer.predict(frames, keypoints)["gloss"].probabilities
    output_indices = np.arange(round(len(frames) * 60 / 25))
    for rounding_offset in (0, 0.5):  # Converters differ in how they round timestamps.
        indices = ((output_indices + rounding_offset) * 25 / 60).astype(int)
        actual = recognizer.predict(frames[indices], keypoints[indices], fps=60)["gloss"]
        np.testing.assert_allclose(actual.probabilities, expected, atol=1e-6)


def test_cancellation_stops_decoding(manifest):
    video = VideoFile(next(manifest.parent.glob("videos/*")))
    decoded_frames = []
    started, cancelled, finished = (threading.Event() for _ in range(3))

    def run_task(should_decode):
        if not should_decode:
            return started.wait(30)
        try:
            for frame in video.iterate_frames():
                decoded_frames.append(frame)
                started.set()
                cancelled.wait(30)
        finally:
            finished.set()

    with map_with_prefetch(run_task, [False, True], 2) as results:
        next(results)
    cancelled.set()
    assert finished.wait(30)
    assert len(decoded_frames) == 1
