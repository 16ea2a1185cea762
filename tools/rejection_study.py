"""Measure how well a skeleton run for WLASL100's glosses rejects still clips and unknown signs.

python tools/rejection_study.py RUN [--data ../shared/data] [--split test]

The still and handless clips are synthetic: they are derived from the keypoints of real clips.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from sldisent.inference.recognizer import Recognizer, load
from sldisent.io.tables import read_table
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.recording import KeypointRecording, open_keypoint_recording
from sldisent.keypoints.wholebody import HANDS
from sldisent.training.validation import resolve_rejection_threshold

MAX_CLIP_COUNT = 500
SYNTHETIC_CLIP_COUNT = 100
STILL_FRAME_COUNT = 50
MAX_JITTER_PIXELS = 3  # A standard deviation. Shoulders are about 80 pixels apart.
FPS = 25


class Outcomes(NamedTuple):
    """For each clip: its rejection score, its status, and its most probable gloss."""

    scores: np.ndarray
    statuses: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray


def read_rows(corpus: Path, split: str) -> list[dict[str, str]]:
    """Return the rows of `split` in the manifest of `corpus`, shuffled and with absolute paths."""
    table = read_table(corpus / "manifest.csv", "keypoints")
    rows = [row.cells for row in table if row.cells["split"] == split]
    order = np.random.default_rng(0).permutation(len(rows))
    return [rows[i] | {"keypoints": str(corpus / rows[i]["keypoints"])} for i in order]


def classify_recordings(recognizer: Recognizer, sources: Iterable[str | Keypoints]) -> Outcomes:
    """Apply `recognizer` to `sources`, which are keypoint files or arrays."""
    recordings: list[KeypointRecording] = [open_keypoint_recording(x, FPS) for x in sources]
    clips = [recognizer.preprocess_clip(x, recognizer.load_keypoints(x, None)) for x in recordings]
    rows = []
    for heads in recognizer.classify_clips(clips, recognizer.classifier.batch_size):
        gloss = heads["gloss"]
        rows.append((gloss.compute_score(), gloss.status, *gloss.top(1)[0]))
    return Outcomes(*map(np.array, zip(*rows, strict=True)))


def create_still_clip(frame: np.ndarray, rng: np.random.Generator) -> Keypoints:
    """Return the keypoints `frame`, repeated with white noise."""
    clip = np.repeat(frame[None], STILL_FRAME_COUNT, axis=0).astype(np.float32)
    clip[..., :2] += rng.normal(0, rng.uniform(0, MAX_JITTER_PIXELS), clip[..., :2].shape)
    return clip


def print_no_sign_rates(recognizer: Recognizer, rows: list[dict[str, str]]) -> None:
    """Print the share of "no_sign" among synthetic clips that are derived from `rows`."""
    rng = np.random.default_rng(0)
    clips = [np.load(row["keypoints"])["keypoints"] for row in rows[:SYNTHETIC_CLIP_COUNT]]
    handless_clips = [clip.copy() for clip in clips]
    for clip in handless_clips:
        clip[:, np.r_[HANDS]] = 0
    for title, sources in {
        "still, first frame": [create_still_clip(clip[0], rng) for clip in clips],
        "still, hands raised": [create_still_clip(clip[len(clip) // 2], rng) for clip in clips],
        "without hands": handless_clips,
    }.items():
        statuses = classify_recordings(recognizer, sources).statuses
        print(f"{title}: {np.mean(statuses == 'no_sign'):.1%} of {len(statuses)} are no_sign")


def main() -> None:
    """Print the figures for the run that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    options = parser.parse_args()
    recognizer = load(options.run)
    recognizer.rejection_threshold = resolve_rejection_threshold(recognizer)
    print(f"threshold: {recognizer.rejection_threshold}")
    vocabulary = set(recognizer.run.vocabularies["gloss"])
    corpora = {x: read_rows(options.data / x, options.split) for x in ("wlasl100", "wlasl2000")}
    paths = [row["keypoints"] for row in corpora["wlasl2000"] if row["gloss"] not in vocabulary]
    if not paths:
        parser.error(f"{options.run}: has every gloss of wlasl2000, so none is unknown")
    unknown = classify_recordings(recognizer, paths[:MAX_CLIP_COUNT])
    print(
        f"unknown: {np.mean(unknown.statuses != 'accepted'):.1%} of {len(unknown.scores)} rejected"
    )
    for name, rows in corpora.items():
        known_rows = [row for row in rows if row["gloss"] in vocabulary][:MAX_CLIP_COUNT]
        known = classify_recordings(recognizer, [row["keypoints"] for row in known_rows])
        is_accepted = known.statuses == "accepted"
        is_correct = known.labels == [row["gloss"] for row in known_rows]
        pair_count = len(known.scores) * len(unknown.scores)
        auroc = stats.mannwhitneyu(known.scores, unknown.scores).statistic / pair_count
        rejected_fraction = np.mean(unknown.scores < np.quantile(known.scores, 0.15))
        print(
            f"known, {len(known_rows)} clips of {name}:",
            f"accepted: {is_accepted.mean():.1%}",
            f"no_sign: {np.mean(known.statuses == 'no_sign'):.1%}",
            f"AUROC: {auroc:.3f}",
            f"unknown clips rejected at 85% acceptance: {rejected_fraction:.1%}",
            f"accuracy: {is_correct.mean():.1%}",
            f"accuracy of the accepted clips: {is_correct[is_accepted].mean():.1%}",
            f"mean confidence: {known.probabilities.mean():.1%}",
            sep="\n  ",
        )
    print_no_sign_rates(recognizer, corpora["wlasl100"])


if __name__ == "__main__":
    main()
