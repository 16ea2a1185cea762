"""Assemble recordings from each signer's keypoint clips, and write their reference annotations.

    python tools/assemble_recordings.py MANIFEST --split test --rests removed --out DIR --run RUN

With --run, it also annotates the recordings and prints the scores. Each clip is moved to a common
position and scale, and clips are joined by interpolation. The result is not fluent signing.
"""

import argparse
import csv
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sldisent.annotation.signer_track import resample_keypoints
from sldisent.io.tables import read_table
from sldisent.keypoints.body import Body, find_detected_hands
from sldisent.keypoints.wholebody import ELBOWS, HANDS, WRISTS

FPS = 25
SHOULDER_WIDTH = 80  # In pixels.
NECK_POSITION = (160, 120)
RESTING_WRISTS = ((200, 260), (120, 260))  # For a wrist that the extractor has lost.
ARMS = [np.r_[WRISTS[side], HANDS[side]] for side in (0, 1)]


class SourceClip(NamedTuple):
    """A normalised clip at `FPS`. `depths` is the higher hand's, and `sign` excludes the rests."""

    keypoints: np.ndarray
    depths: np.ndarray
    sign: tuple[int, int]
    gloss: str


@dataclass(frozen=True)
class Style:
    """How clips are joined. Durations are ranges in frames, and lengths are in shoulder widths."""

    rest_probability: float = 1.0
    rest_frames: tuple[int, int] = (0, 25)
    transition_frames: tuple[int, int] = (4, 8)
    fidget_probability: float = 0.0
    is_eased: bool = True
    transition_noise: float = 0.005  # Like an extractor's jitter, so transitions are not smooth.
    confidence_mode: str = "linear"  # In a transition: "linear", "minimum" or "nearest".
    cut_depth: float | None = None  # Without rests, cut where a hand passes this depth.
    cut_at_detection: bool = False  # Without rests, cut where a hand is first and last detected.
    cut_fraction: float = 0.0  # Without rests, also cut this much of each end.


def load_clips(manifest: Path, split: str) -> dict[str, list[SourceClip]]:
    """Return the clips of `split` in `manifest` by signer, except those without shoulders."""
    clips = defaultdict(list)
    table = read_table(manifest, "keypoints")
    for row in (row.cells for row in table if row.cells.get("split", "") == split):
        with np.load(manifest.parent / row["keypoints"]) as archive:
            keypoints = archive["keypoints"].astype(np.float32)
            fps = float(archive.get("fps", FPS))
        if fps != FPS:
            keypoints = resample_keypoints(keypoints, np.arange(0, len(keypoints) - 1, fps / FPS))
        body = Body.from_keypoints(keypoints)
        if np.isnan(body.width):
            continue
        offsets = (keypoints[..., :2] - np.nanmedian(body.neck, axis=0)) / body.width
        keypoints[..., :2] = NECK_POSITION + SHOULDER_WIDTH * offsets
        keypoints[keypoints[..., 2] <= 0] = 0
        for wrist, position in zip(WRISTS, RESTING_WRISTS, strict=True):
            keypoints[keypoints[:, wrist, 2] <= 0, wrist, :2] = position
        first, last = body.find_signing_frames()
        depths = body.compute_hand_depths().min(axis=0)
        clips[row["signer"]].append(
            SourceClip(keypoints.astype(np.float16), depths, (first, last + 1), row["gloss"])
        )
    return clips


def create_transition(
    source: np.ndarray, target: np.ndarray, style: Style, rng: np.random.Generator
) -> np.ndarray:
    """Return the frames between the poses `source` and `target`."""
    poses = np.stack([source, target])
    for wrist, hand in zip(WRISTS, HANDS, strict=True):
        for pose, other in (poses, poses[::-1]):
            if pose[hand.start, 2] <= 0 < pose[wrist, 2]:  # A missing hand follows its wrist.
                pose[hand, :2] = other[hand, :2] - other[hand.start, :2] + pose[wrist, :2]
    poses[..., :2] = np.where(poses[..., :2] == 0, poses[::-1, :, :2], poses[..., :2])
    frame_count = rng.integers(*style.transition_frames, endpoint=True)
    weights = np.linspace(0, 1, frame_count + 2, dtype=np.float32)[1:-1, None, None]
    if style.is_eased:
        weights = weights**2 * (3 - 2 * weights)
    frames = poses[0] + weights * (poses[1] - poses[0])
    if style.confidence_mode == "minimum":
        frames[..., 2] = poses[..., 2].min(axis=0)
    elif style.confidence_mode == "nearest":
        frames[..., 2] = poses[weights.round().astype(int).ravel(), :, 2]
    return add_noise(frames, style.transition_noise, rng)


def add_noise(frames: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian noise of `deviation` shoulder widths to the coordinates of `frames`."""
    if deviation:
        noise = rng.standard_normal(frames[..., :2].shape, np.float32)
        frames[..., :2] += np.where(frames[..., 2:] > 0, SHOULDER_WIDTH * deviation * noise, 0)
    return frames


def create_rest(
    pose: np.ndarray, clip: SourceClip, style: Style, rng: np.random.Generator
) -> np.ndarray:
    """Hold `pose`. Fidgeting is a low or a very short movement, with a hand from `clip`."""
    is_fidgeting = rng.random() < style.fidget_probability
    frame_count = rng.integers(*style.rest_frames, endpoint=True)
    if not is_fidgeting:
        return add_noise(np.repeat(pose[None], frame_count, axis=0), style.transition_noise, rng)
    fidget_length = rng.integers(6, 50)
    frames = np.repeat(pose[None], frame_count + fidget_length + 12, axis=0)
    fidget = frames[6 + frame_count // 2 :][:fidget_length]
    envelope = np.sin(np.linspace(0, np.pi, fidget_length))[:, None] ** rng.uniform(0.5, 2)
    for side in rng.permutation(2)[: rng.integers(1, 3)]:
        wrist = pose[WRISTS[side], :2]
        path = ndimage.gaussian_filter1d(rng.normal(size=(fidget_length, 2)), 2, axis=0)
        offsets = SHOULDER_WIDTH * (rng.uniform(0, 0.4) * path - (0, rng.uniform(0, 0.8)))
        min_depth = rng.uniform(0.5 if fidget_length < 10 else 1.0, 1.4)
        max_lift = max(8, wrist[1] - NECK_POSITION[1] - min_depth * SHOULDER_WIDTH)
        offsets[:, 1] = np.maximum(offsets[:, 1], -max_lift)
        if rng.random() < 0.5:
            hand = clip.keypoints[sum(clip.sign) // 2, HANDS[side]].astype(np.float32)
            hand[:, :2] += wrist - hand[0, :2]
            fidget[:, HANDS[side]] = hand
            fidget[:, WRISTS[side], 2] = 1
        fidget[:, ARMS[side], :2] += (envelope * offsets)[:, None]
        fidget[:, ELBOWS[side], :2] += 0.3 * envelope * offsets
    return add_noise(frames, style.transition_noise, rng)


def find_cut_frames(clip: SourceClip, style: Style) -> tuple[int, int]:
    """Return the start and stop index of the frames that remain of `clip` without its rests."""
    start, stop = clip.sign
    indices = np.zeros(0, int)
    if style.cut_at_detection:
        indices = np.flatnonzero(find_detected_hands(clip.keypoints).any(axis=0))
    elif style.cut_depth is not None:
        indices = np.flatnonzero(clip.depths < max(style.cut_depth, clip.depths.min() + 0.3))
    if len(indices) >= 8:
        start = indices[0]
        stop = indices[-1] + 1
    margin = int(style.cut_fraction * (stop - start))
    return start + margin, stop - margin


def assemble_recording(
    clips: list[SourceClip], style: Style, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the joined keypoints of `clips`, and the start and stop frame of each sign."""
    has_rest = rng.random(len(clips) + 1) < style.rest_probability
    parts = []
    signs = []
    for index, clip in enumerate(clips):
        start, stop = find_cut_frames(clip, style)
        sign_start = min(clip.sign[0], stop - 1) if has_rest[index] else start
        sign_stop = max(clip.sign[1], sign_start + 1) if has_rest[index + 1] else stop
        start = 0 if has_rest[index] else start
        stop = max(sign_stop, len(clip.keypoints) if has_rest[index + 1] else stop)
        frames = clip.keypoints[start:stop].astype(np.float32)
        if parts:
            if has_rest[index]:
                parts.append(create_rest(parts[-1][-1], clip, style, rng))
            source = next(part[-1] for part in reversed(parts) if len(part))
            parts.append(create_transition(source, frames[0], style, rng))
        offset = sum(map(len, parts)) - start
        signs.append((offset + sign_start, offset + sign_stop))
        parts.append(frames)
    keypoints = np.concatenate(parts)
    keypoints[keypoints[..., 2] <= 0] = 0
    return keypoints, np.array(signs)


def write_recordings(
    clips: dict[str, list[SourceClip]], style: Style, directory: Path, frame_step: int, seed: int
) -> Path:
    """Write each signer's recording, with every `frame_step`th frame. Return their manifest."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    rows = [("keypoints", "signer", "start", "end", "gloss")]
    for signer, signer_clips in clips.items():
        shuffled = [signer_clips[index] for index in rng.permutation(len(signer_clips))]
        keypoints, signs = assemble_recording(shuffled, style, rng)
        path = directory / f"{signer}.npz"
        np.savez(path, keypoints=keypoints[::frame_step], fps=FPS / frame_step)
        for clip, (start, end) in zip(shuffled, signs / FPS, strict=True):
            rows.append((path.name, signer, start, end, clip.gloss))
    with (directory / "manifest.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "manifest.csv"


def measure_scores(run: Path, clips: dict[str, list[SourceClip]], reference: Path) -> dict:
    """Return the scores of `run` on the recordings of `reference`, and on the separate `clips`.

    A rejected label counts as an error in both.
    """
    import sldisent
    from sldisent.annotation.scoring import evaluate_recordings
    from sldisent.segmentation.segmenter import count_signs

    recognizer = sldisent.load(run)
    is_correct = []
    sign_counts = []
    for clip in (clip for signer_clips in clips.values() for clip in signer_clips):
        keypoints = clip.keypoints.astype(np.float32)
        sign_counts.append(count_signs(keypoints, np.arange(len(keypoints)) / FPS))
        try:
            prediction = recognizer.predict(None, keypoints, fps=FPS)["gloss"]
            is_correct.append(prediction.get_accepted_labels() == [clip.gloss])
        except sldisent.UserError:
            is_correct.append(False)
    scores = evaluate_recordings(recognizer, reference)
    del scores["signers"]
    return scores | {
        "separate_clip_accuracy": np.mean(is_correct),
        "clips_counted_as_one_sign": np.mean(np.equal(sign_counts, 1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--split", default="val")
    parser.add_argument("--rests", choices=("kept", "removed"), default="kept")
    parser.add_argument("--fidget", action="store_true", help="fidget in half of the rests")
    parser.add_argument("--cut-fraction", type=float, default=0, help="of each end of a sign")
    parser.add_argument("--frame-step", type=int, default=1, help="keep every Nth frame")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--run", type=Path)
    arguments = parser.parse_args()
    style = Style(
        rest_probability=float(arguments.rests == "kept"),
        fidget_probability=0.5 if arguments.fidget else 0,
        cut_fraction=arguments.cut_fraction,
    )
    clips = load_clips(arguments.manifest, arguments.split)
    reference = write_recordings(clips, style, arguments.out, arguments.frame_step, arguments.seed)
    if arguments.run:
        print(json.dumps(measure_scores(arguments.run, clips, reference), indent=1))


if __name__ == "__main__":
    main()
