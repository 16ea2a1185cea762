"""Components and their explanations on synthetic signers, where the truth is known.

    python tools/synthetic_study.py WORKDIR [--seed 0] [--clips 8]

A small VKNet learns the components from most of their 64 combinations and is tested on the rest.
AOSA then explains test clips. Run it again to resume.
"""

import argparse
import itertools
import logging
from collections import defaultdict
from pathlib import Path

import numpy as np

import sldisent
from sldisent.corpus.synthetic.corpus import synthetic_corpus
from sldisent.corpus.synthetic.motion import HANDSHAPES, LOCATIONS, MOVEMENTS, Sign
from sldisent.modalities.window import GRID, Window
from sldisent.saliency.occlusion import Occluder
from sldisent.saliency.scores import Scores, compute_scores
from sldisent.saliency.tubes import PATCH_FRACTION, sample_random_map


def compute_hand_mask(window: Window, margin: float) -> np.ndarray:
    """Return each frame's bounding box of the raised hand, padded by `margin` AOSA patches."""
    hands = window.points[:, :42, :2].reshape(-1, 2, 21, 2) / GRID
    detected = np.where((hands > 0).all(axis=-1, keepdims=True), hands, np.nan)
    hand = detected[:, np.fmin.reduce(np.nan_to_num(detected[..., 1], nan=1), axis=(0, 2)).argmin()]
    low = np.fmin.reduce(hand, axis=1) - margin * PATCH_FRACTION
    high = np.fmax.reduce(hand, axis=1) + margin * PATCH_FRACTION
    pixels = (np.arange(window.frames.shape[1]) + 0.5) / window.frames.shape[1]
    inside = (low[..., None] <= pixels) & (pixels <= high[..., None])
    return inside[:, 1, :, None] & inside[:, 0, None, :]


def score_map(occluder: Occluder, window: Window, target: int, importance: np.ndarray) -> Scores:
    """Return the scores of `importance`, from the uncalibrated probabilities of `target`."""
    return compute_scores(
        lambda masks: occluder.compute_masked_probabilities(window, masks)[:, target], [importance]
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clips", type=int, default=8, help="to explain")
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    corpus, data, run = (
        arguments.workdir / name for name in ("corpus", "data", f"run{arguments.seed}")
    )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sldisent").setLevel(logging.INFO)

    if not data.exists():
        signs = list(itertools.starmap(Sign, itertools.product(LOCATIONS, MOVEMENTS, HANDSHAPES)))
        sldisent.prepare(
            synthetic_corpus(corpus, signers=8, takes=1, signs=signs), data, view="full", size=128
        )
    settings = {
        "seed": arguments.seed,
        "data.split_seed": arguments.seed,
        "model.streams": "keypoints",
        "loss.head_weights": "movement=5",
        "train.epochs": 30,
        "data.fps": 25,
        "data.frames": 32,
    }
    sldisent.train(
        "components:small",
        data,
        run,
        settings | {"train.validate_every": 500, "train.checkpoint_every": 500},
    )
    evaluation = sldisent.evaluate(run, split=arguments.split)
    print(
        f"{evaluation.scores['clips']} clips, {evaluation.scores['clips_of_seen_signs']} of seen "
        "signs"
    )
    for head, scores in evaluation.scores["heads"].items():
        print(
            f"{head} (chance 25%): micro-F1 {scores['micro_f1']:.1%}, majority "
            f"{scores['majority_micro_f1']:.1%}"
        )

    logging.getLogger("sldisent").setLevel(logging.WARNING)
    recognizer = sldisent.load(run)
    rng = np.random.default_rng(0)
    results = defaultdict(list)
    clips = [evaluation.clips[i] for i in rng.permutation(len(evaluation.clips))[: arguments.clips]]
    for head, labels in recognizer.run.vocabularies.items():
        occluder = Occluder(recognizer, head)
        for clip in clips:
            (window,) = recognizer.inputs(corpus / clip.video, corpus / clip.keypoints)
            target = labels.index(clip.labels[head][0])
            hands = [compute_hand_mask(window, margin) for margin in (0.5, 1)]
            maps = {
                name: occluder.compute_importance(window, target, fast=name == "fast").importance
                for name in ("exact", "fast")
            }
            for name, importance in (
                maps | {"random": sample_random_map(hands[0].shape, rng)}
            ).items():
                weight = np.maximum(importance, 0)
                results[name].append(
                    [
                        *(weight[hand].sum() / weight.sum() for hand in hands),
                        *score_map(occluder, window, target, importance),
                    ]
                )
    if results:
        print("\n| Map | Weight within half a patch | Within a patch | Deletion | Insertion |")
        print("| --- " * 5 + "|")
    for name, rows in results.items():
        cells = [f"{np.mean(column):.2f} ± {np.std(column):.2f}" for column in np.transpose(rows)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
