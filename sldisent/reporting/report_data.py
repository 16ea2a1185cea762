"""The measurements that the report shows for one run."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from sldisent.evaluation.probe import compute_pair_similarity
from sldisent.inference.embeddings import (
    LAYERS,
    MAX_EMBEDDED_CLIPS,
    Embeddings,
    embed_splits,
    probe_store,
)
from sldisent.inference.evaluate import evaluate_split, open_evaluation_store
from sldisent.inference.recognizer import load
from sldisent.reporting.error_data import HeadErrors, analyse_errors
from sldisent.runs.history import METRICS_FILENAME, read_history
from sldisent.runs.metadata import Run


@dataclass(frozen=True)
class ReportData:
    """`projections` has each layer's t-SNE of `embeddings`; `history` the rows of metrics.jsonl."""

    name: str
    run: Run
    scores: dict[str, Any]
    history: list[dict[str, Any]]
    errors: dict[str, HeadErrors]
    probe: dict[str, Any]
    embeddings: Embeddings
    projections: dict[str, Float[np.ndarray, "clips 2"]]
    pair_similarity: dict[str, dict[str, float]]


def collect_report_data(
    name: str,
    run_directory: Path,
    data: str | PathLike | None,
    split: str | None,
    show_frames: bool,
    run_count: int = 1,
) -> ReportData:
    """Evaluate a run on `split`, by default the first of test, val and train that exists.

    `run_count` is the number of runs on the page.
    """
    recognizer = load(run_directory)
    store = open_evaluation_store(recognizer.run, data)
    split = split or next(key for key in ("test", "val", "train") if key in store.entries)
    evaluation = evaluate_split(recognizer, store, split)
    # The test split is read only if it is the scored one.
    splits = [key for key in ("train", "val") if key in store.entries and key != split] + [split]
    all_embeddings = embed_splits(recognizer, store, splits, None)
    errors = analyse_errors(
        recognizer.run,
        store,
        splits,
        evaluation,
        all_embeddings,
        show_frames=show_frames,
        run_count=run_count,
    )
    indices = np.arange(len(all_embeddings.signers))
    if len(evaluation.scores["signers"]) >= 2:  # With fewer, the other splits supply signers.
        indices = indices[-len(evaluation.clips) :]
    indices = np.sort(np.random.default_rng(0).permutation(indices)[:MAX_EMBEDDED_CLIPS])
    embeddings = Embeddings(*(array[indices] for array in vars(all_embeddings).values()))
    return ReportData(
        name=name,
        run=recognizer.run,
        scores=evaluation.scores,
        history=read_history(recognizer.run.path / METRICS_FILENAME),
        errors=errors,
        probe=probe_store(recognizer, store),
        embeddings=embeddings,
        projections={layer: _project_embeddings(getattr(embeddings, layer)) for layer in LAYERS},
        pair_similarity=compute_pair_similarity(
            embeddings.temporal, embeddings.signers, embeddings.glosses
        ),
    )


def _project_embeddings(
    embeddings: Float[np.ndarray, "clips size"],
) -> Float[np.ndarray, "clips 2"]:
    from sklearn.manifold import TSNE

    if len(np.unique(embeddings, axis=0)) < 4:
        return embeddings[:, :2]
    perplexity = min(30, (len(embeddings) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(embeddings)
