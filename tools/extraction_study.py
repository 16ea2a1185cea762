"""Measure the cost and the accuracy of MediaPipe at lower frame rates and frame sizes.

    python tools/extraction_study.py wlasl100/manifest.csv 2:256 3:256 2:128 --run RUN
    python tools/extraction_study.py lsa64_sample 5:1280 5:640

A setting is FRAME_STEP:LONGER_SIDE. The source is a manifest, whose val clips are sampled, or a
directory of videos. Skipped frames are interpolated, as in `annotate`.
"""

import argparse
import gc
import os
from pathlib import Path

import numpy as np

import sldisent
from sldisent.annotation.signer_track import resample_keypoints
from sldisent.io.tables import read_table
from sldisent.io.video import VideoFile, find_videos
from sldisent.keypoints.body import find_detected_hands
from sldisent.keypoints.extractor import Extractor
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.person_tracking import select_signer


def sample_clips(source: Path, clip_count: int) -> list[tuple[VideoFile, str]]:
    """Return `clip_count` videos of `source` with their glosses, which a directory lacks."""
    if source.is_dir():
        clips = [(path, "") for path in find_videos([source])]
    else:
        rows = [row.cells for row in read_table(source, "video") if row.cells["split"] == "val"]
        clips = [(source.parent / row["video"], row["gloss"]) for row in rows]
    indices = np.random.default_rng(0).permutation(len(clips))[:clip_count]
    return [(VideoFile(clips[index][0]), clips[index][1]) for index in indices]


def extract_clip(extractor: Extractor, video: VideoFile, frame_step: int) -> Keypoints:
    """Return keypoints for all frames of `video`, extracted from every `frame_step`th."""
    frame_count = len(video.get_timestamps())
    (detections,) = extractor.detect_people(video, [range(0, frame_count, frame_step)])
    positions = np.minimum(np.arange(frame_count) / frame_step, len(detections) - 1)
    return resample_keypoints(select_signer(detections, str(video)), positions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("settings", nargs="+", metavar="FRAME_STEP:LONGER_SIDE")
    parser.add_argument("--clips", type=int, default=50)
    parser.add_argument("--run", help="a skeleton run for the glosses of the manifest")
    arguments = parser.parse_args()
    clips = sample_clips(arguments.source, arguments.clips)
    video_seconds = sum(len(video.get_timestamps()) / video.fps for video, _ in clips)
    recognizer = sldisent.load(arguments.run) if arguments.run else None
    for setting in arguments.settings:
        frame_step, side = map(int, setting.split(":"))
        start_seconds = sum(os.times()[:4])
        extractor = Extractor("mediapipe", max_frame_side=side)
        tracks = [extract_clip(extractor, video, frame_step) for video, _ in clips]
        del extractor  # The CPU time of its processes is counted once they have ended.
        gc.collect()
        cpu_seconds = sum(os.times()[:4]) - start_seconds
        hand_fraction = find_detected_hands(np.concatenate(tracks)).any(axis=0).mean()
        print(f"{setting}: {cpu_seconds / video_seconds:.2f} CPU seconds per second of video")
        print(f"  frames with a hand: {hand_fraction:.1%}", flush=True)
        if recognizer:
            correct_count = 0
            probabilities = []
            for (video, gloss), keypoints in zip(clips, tracks, strict=True):
                ranking = recognizer.predict(keypoints, fps=video.fps)["gloss"].top(None)
                correct_count += ranking[0][0] == gloss
                probabilities.append(dict(ranking)[gloss])
            print(f"  correct: {correct_count} of {len(clips)}")
            print(f"  mean probability of the true gloss: {np.mean(probabilities):.1%}", flush=True)


if __name__ == "__main__":
    main()
