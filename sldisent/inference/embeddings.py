"""`embed` and `probe`: a run's clip embeddings, and how well they predict the signer."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from sldisent.data.entries import Entry
from sldisent.data.labels import get_signers
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.evaluation.probe import NameArray, probe_signers
from sldisent.inference.classifier import InferenceOutputs
from sldisent.inference.evaluate import open_evaluation_store
from sldisent.inference.recognizer import Recognizer, load
from sldisent.inference.sources import (
    ALL_SPLITS,
    infer_corpus,
    infer_entries,
    open_source_store,
    select_entries,
)
from sldisent.io.documents import check_new_file, create_file_atomically

LAYERS = ("spatial", "temporal")
MAX_EMBEDDED_CLIPS = 1000  # For the probe and the report's embedding maps.


@dataclass(frozen=True)
class Embeddings:
    """`spatial` is the mean over time before the temporal model; `temporal` is what heads read.

    `glosses` holds each clip's gloss, or without glosses all its labels. `normalised` is `temporal`
    as the unit vectors that an enrolled run compares. `starts` and `ends` are in seconds, and NaN
    where a clip extends to that end of its file.
    """

    spatial: Float[np.ndarray, "clips size"]
    temporal: Float[np.ndarray, "clips hidden"]
    videos: NameArray
    signers: NameArray
    glosses: NameArray
    normalised: Float[np.ndarray, "clips hidden"]
    starts: Float[np.ndarray, " clips"]
    ends: Float[np.ndarray, " clips"]

    def save(self, path: str | PathLike) -> None:
        """Write the arrays to a new .npz file at `path`."""
        check_new_file(Path(path))
        with (
            create_file_atomically(Path(path)) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez_compressed(file, **vars(self))


def embed(
    run: str | PathLike,
    data: str | PathLike | Sequence[str | PathLike] | None = None,
    *,
    split: str | None = None,
    checkpoint: str = "best",
    **options: Any,
) -> Embeddings:
    """Return the embeddings that `run` computes for each clip of `data`.

    Args:
        run: A run directory, or "asl2000".
        data: A store, anything that `prepare` reads, a video or a keypoint file, or a list of
            these. Labels are optional. By default, the store that `run` was trained on.
        split: The clips to embed, or "all". By default test for a store, and otherwise all.
        checkpoint: "best" or "latest".
        options: `skip_unreadable`, and the reading options of `CorpusOptions`.
    """
    recognizer = load(run, checkpoint)

    def infer_source(source: str | PathLike | None) -> Iterable[tuple[Entry, InferenceOutputs]]:
        if store := open_source_store(recognizer, source, options):
            return infer_entries(recognizer, store, select_entries(store, split or "test"))
        assert source is not None
        return infer_corpus(
            recognizer, source, split or ALL_SPLITS, require_labels=False, **options
        )

    sources = [data] if data is None or isinstance(data, str | PathLike) else data
    if not sources:
        raise UserError("`data` is empty, so there is nothing to embed")
    return _collect_embeddings(
        recognizer, itertools.chain.from_iterable(map(infer_source, sources))
    )


def probe(
    run: str | PathLike, data: str | PathLike | None = None, *, checkpoint: str = "best"
) -> dict[str, Any]:
    """Return, by layer of `run`, a linear probe's signer accuracy on the train and val clips."""
    recognizer = load(run, checkpoint)
    return probe_store(recognizer, open_evaluation_store(recognizer.run, data))


def probe_store(recognizer: Recognizer, store: Store) -> dict[str, Any]:
    """Apply `probe` to a loaded `recognizer`. Without a train split, all of `store` is used."""
    splits = ["train", "val"] if "train" in store.entries else list(store.entries)
    embeddings = embed_splits(recognizer, store, splits, MAX_EMBEDDED_CLIPS)
    return {
        layer: probe_signers(getattr(embeddings, layer), embeddings.signers, embeddings.glosses)
        for layer in LAYERS
    }


def embed_splits(
    recognizer: Recognizer, store: Store, splits: Sequence[str], max_clips: int | None
) -> Embeddings:
    """Return the embeddings of the clips of `splits`, or of a seeded sample of `max_clips`."""
    entries = [entry for split in splits for entry in store.entries.get(split, [])]
    entries = [
        entries[i] for i in np.sort(np.random.default_rng(0).permutation(len(entries))[:max_clips])
    ]
    return _collect_embeddings(recognizer, infer_entries(recognizer, store, entries))


def _collect_embeddings(
    recognizer: Recognizer, results: Iterable[tuple[Entry, InferenceOutputs]]
) -> Embeddings:
    entries, spatial, temporal = zip(
        *((entry, outputs.spatial, outputs.temporal) for entry, outputs in results), strict=True
    )
    glosses = [
        "|".join(entry.labels.get("gloss") or (x for xs in entry.labels.values() for x in xs))
        for entry in entries
    ]
    return Embeddings(
        spatial=np.array(spatial),
        temporal=np.array(temporal),
        videos=np.array([entry.source_file for entry in entries]),
        signers=np.array(get_signers(entries)),
        glosses=np.array(glosses),
        normalised=recognizer.normalise_embeddings(np.array(temporal)),
        starts=np.array([entry.start for entry in entries], float),
        ends=np.array([entry.end for entry in entries], float),
    )
