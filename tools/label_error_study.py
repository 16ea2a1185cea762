"""Measure how well `report` detects wrong glosses, by replacing some glosses with random ones.

    python tools/label_error_study.py RUN
    python tools/label_error_study.py RUN --retrain skeleton --seeds 1

Without --retrain, RUN was trained on the original glosses, so it has not memorised the wrong ones.
With it, the named config is trained on the wrong glosses, as it would be on a user's corpus.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import sldisent
from sldisent.data.store import Store, write_store
from sldisent.evaluation.label_errors import assign_signer_groups, build_features, find_label_errors
from sldisent.inference.embeddings import Embeddings, embed_splits
from sldisent.inference.evaluate import open_evaluation_store


def compute_retrained_embeddings(config: str, store: Store, glosses: list[str]) -> Embeddings:
    """Train `config` on `store` with `glosses`, one for each clip in split order, and embed it."""
    entries = [entry for split in store.entries.values() for entry in split]
    clips = replace(store, entries={"all": entries}).clips("all")
    records = (
        (replace(entry, labels=entry.labels | {"gloss": [gloss]}), clips[index])
        for index, (entry, gloss) in enumerate(zip(entries, glosses, strict=True))
    )
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "data")
        data.mkdir()
        write_store(data, store.view, records, [], store.splits_given)
        sldisent.train(config, data, Path(directory, "run"))
        return embed_splits(sldisent.load(Path(directory, "run")), store, list(store.entries), None)


def main() -> None:
    """Print the precision and recall of the detection for each split, pooled over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--retrain", metavar="CONFIG")
    parser.add_argument("--seeds", type=int, default=10, help="the number of repetitions")
    parser.add_argument("--fraction", type=float, default=0.05, help="of glosses to replace")
    arguments = parser.parse_args()
    recognizer = sldisent.load(arguments.run)
    store = open_evaluation_store(recognizer.run, None)
    embeddings = embed_splits(recognizer, store, list(store.entries), None)
    splits = np.array([entry.split for split in store.entries.values() for entry in split])
    names, true_classes = np.unique(embeddings.glosses, return_inverse=True)
    groups = assign_signer_groups(embeddings.signers.tolist())
    results = defaultdict(list)
    for seed in range(arguments.seeds):
        rng = np.random.default_rng(seed)
        is_replaced = rng.random(len(splits)) < arguments.fraction
        random_classes = (true_classes + rng.integers(1, len(names), len(splits))) % len(names)
        classes = np.where(is_replaced, random_classes, true_classes)
        if arguments.retrain:
            embeddings = compute_retrained_embeddings(
                arguments.retrain, store, names[classes].tolist()
            )
        features = build_features([embeddings.spatial, embeddings.temporal])
        errors = find_label_errors(features, classes, groups)
        suggestions = {error.clip_index: error.suggested_class for error in errors}
        for split in store.entries:
            listed = [index for index in suggestions if splits[index] == split]
            replaced = np.flatnonzero(is_replaced & (splits == split))
            results[split, "precision of the first 10"].extend(is_replaced[listed[:10]])
            results[split, "precision"].extend(is_replaced[listed])
            results[split, "recall"].extend(np.isin(replaced, listed))
            results[split, "original gloss suggested"].extend(
                suggestions.get(index) == true_classes[index] for index in replaced
            )
    for (split, measure), values in results.items():
        print(f"{split:6} {measure:26} {np.mean(values):6.1%} of {len(values)}")


if __name__ == "__main__":
    main()
