"""`evaluate`: score a run on a split of a store."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from sldisent.data.entries import Entry
from sldisent.data.labels import Labels, encode_labels, get_label_names, get_sign_keys, get_signers
from sldisent.data.splits import classify_protocol
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.evaluation.metrics import score_head
from sldisent.evaluation.multilabel import score_multilabel_head
from sldisent.inference.classifier import Probabilities
from sldisent.inference.prediction import Prediction
from sldisent.inference.recognizer import Recognizer, fuse_probabilities, load
from sldisent.io.remote import fetch_directory
from sldisent.runs.history import warn_about_stalled_heads
from sldisent.runs.leakage import find_seen_signers
from sldisent.runs.metadata import Run


@dataclass(frozen=True)
class Evaluation:
    """`scores` is what `evaluate --json` prints. `predictions[i]` is for `clips[i]`."""

    scores: dict[str, Any]
    clips: list[Entry]
    predictions: list[dict[str, Prediction]]


def evaluate(
    run: str | PathLike,
    data: str | PathLike | None = None,
    *,
    split: str = "test",
    checkpoint: str = "best",
    batch_size: int | None = None,
    windows: int = 1,
    fuse: Sequence[str | PathLike] = (),
) -> Evaluation:
    """Score every clip of a split once. `data` is by default the store that the run trained on."""
    if batch_size is not None and batch_size < 1:
        raise UserError(f"the batch size must be 1 or more, not {batch_size}")
    recognizer = load(run, checkpoint, windows=windows, fuse=fuse)
    return evaluate_split(
        recognizer, open_evaluation_store(recognizer.run, data), split, batch_size
    )


def open_evaluation_store(run: Run, data: str | PathLike | None) -> Store:
    """Open the store `data`, or by default the training store, with the splits of `run`."""
    store = _open_training_store(run) if data is None else Store.open(data)
    _check_view(run, store)
    return store.reassign_splits(run.splits)


def _check_view(run: Run, store: Store) -> None:
    if (view := run.view) and store.view != view and run.modality.requires_frames:
        raise UserError(
            f"{store.path}: has the {store.view.name} view at {store.view.size} px, unlike the "
            f"data of {run.path}; prepare it with --view {view.name} --size {view.size}"
        )
    run.modality.check_store(store)


def evaluate_split(
    recognizer: Recognizer, store: Store, split: str, batch_size: int | None = None
) -> Evaluation:
    """Score a loaded `recognizer` on `split`. Signers and signs of fused runs count as seen."""
    runs = [part.run for part in recognizer.parts]
    for other in runs[1:]:
        _check_view(other, store)
    labels = encode_split_labels(runs[0], store, split)
    results = [
        part.classifier.classify_split(part.variables, store, split, batch_size, show=True)
        for part in recognizer.parts
    ]
    probabilities = list(fuse_probabilities(results))
    scores = score_split(runs[0], store, split, labels, probabilities, fused_runs=runs[1:])
    scores["step"] = recognizer.step
    scores["stalled_heads"] = warn_about_stalled_heads(runs[0])
    return Evaluation(
        scores, store.split(split), list(map(recognizer.label_probabilities, probabilities))
    )


def encode_split_labels(run: Run, store: Store, split: str) -> dict[str, Labels]:
    """Return each head's labels for `split`, encoded with the vocabularies of `run`.

    Heads whose column is not in `store` are omitted, unless it has none of them.
    """
    columns = store.split(split)[0].labels
    heads = [head for head in run.vocabularies if head in columns] or list(run.vocabularies)
    return {
        head: encode_labels(
            get_label_names(store, split, head, run.config),
            run.vocabularies[head],
            head in run.config.model.multi_label,
        )
        for head in heads
    }


def determine_protocol(runs: Sequence[Run], store: Store, split: str) -> str:
    """Return the protocol under which `runs` are scored on `split`.

    Validation signers select the checkpoint, so they count as seen for every split except val.
    """
    seen_signers: set[str] = set()
    for run in runs:
        signers = find_seen_signers(run, store)
        seen_signers |= signers["train"]
        if split != "val":
            seen_signers |= signers["val"]
    return classify_protocol(seen_signers, get_signers(store.split(split)))


def score_split(
    run: Run,
    store: Store,
    split: str,
    labels: Mapping[str, Labels],
    probabilities: Sequence[Probabilities],
    fused_runs: Sequence[Run] = (),
) -> dict[str, Any]:
    """Score `probabilities` against `labels`, with the protocol of `run` and `fused_runs`."""
    signers = get_signers(store.split(split))
    by_signer: dict[str, Any] = {
        name: {"clips": count, "heads": {}}
        for name, count in sorted(Counter(signers).items())
        if name
    }
    runs = [run, *fused_runs]
    signs = get_sign_keys(store.split(split))
    seen_signs = {sign for member in runs for sign in member.get_seen_signs()}
    is_split_by_sign = bool(seen_signs) and any(signs) and seen_signs.isdisjoint(signs)
    is_split_by_sign = is_split_by_sign and not run.references  # Enrolled signs are not new.
    heads = {}
    for head in labels:
        vocabulary = run.vocabularies[head]
        matrix = np.stack([clip[head] for clip in probabilities])
        score = score_multilabel_head if head in run.config.model.multi_label else score_head
        majority = vocabulary.index(run.majority[head]) if head in run.majority else None
        heads[head], signer_scores = score(
            matrix,
            labels[head],
            signers,
            majority,
            resampling_units=signs if is_split_by_sign else None,
        )
        for name, scores in signer_scores.items():
            by_signer[name]["heads"][head] = scores
    skipped = sum(row["split"] in (split, "") for row in store.skipped)
    return {
        "split": split,
        "protocol": determine_protocol(runs, store, split),
        "resampling_unit": "sign" if is_split_by_sign else "signer",
        "clips": len(signers),
        "skipped": skipped,
        "coverage": len(signers) / (len(signers) + skipped),
        "clips_of_seen_signs": sum(sign in seen_signs for sign in signs),
        "heads": heads,
        "signers": by_signer,
    }


def _open_training_store(run: Run) -> Store:
    if not run.data_path:
        raise UserError(
            f"{run.path}: has no data of its own to score on; prepare a corpus, and name that "
            "store with --data"
        )
    path = fetch_directory(run.data_path)
    store = Store.open(path) if path.is_dir() else None
    if store is None or store.fingerprint != run.data_fingerprint:
        raise UserError(
            f"{path}: no longer holds the data that this run was trained on; name a "
            "store with --data"
        )
    return store
