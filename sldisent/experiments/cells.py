"""One run of a sweep, which is trained, scored and probed at most once."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import jax

from sldisent.data.labels import get_label_names, get_sign_keys
from sldisent.data.store import Store
from sldisent.experiments.design import Overrides
from sldisent.experiments.run_names import resolve_run_directory
from sldisent.inference.embeddings import probe_store
from sldisent.inference.evaluate import evaluate_split, open_evaluation_store
from sldisent.inference.recognizer import Recognizer, load
from sldisent.io.documents import add_checksum, read_document, validate_content, write_document
from sldisent.training.loop import train

FORMAT_VERSION = 1
_SCORES_FILENAME = "scores.json"


class _HeadSchema(TypedDict):
    clips: int
    top1: NotRequired[float]
    micro_f1: NotRequired[float]


class _ScoresSchema(TypedDict):
    protocol: str
    clips: int
    skipped: int
    heads: dict[str, _HeadSchema]


class _SplitSchema(TypedDict):
    scores: _ScoresSchema
    # Per head and clip: [row, signer, points, maximum points, true labels, predicted ones].
    points: dict[str, list[tuple[int, str, int, int, list[str], list[str]]]]
    signs: NotRequired[list[tuple[int, str]]]  # Per clip: [row, sign key].


class _ProbeLayerSchema(TypedDict):
    accuracy: float
    chance: float


class _ProbeSchema(TypedDict):
    spatial: _ProbeLayerSchema | None
    temporal: _ProbeLayerSchema | None


class _ResultsSchema(TypedDict, total=False):
    """The fields of scores.json that the table requires."""

    val: _SplitSchema | None
    test: _SplitSchema | None
    probe: _ProbeSchema


def run_cell(
    config: str,
    overrides: Overrides,
    data: Path,
    runs_directory: Path,
    splits: Sequence[str],
    probe: bool,
) -> dict[str, Any]:
    """Return the `run` name in `runs_directory`, its `probe`, and the results of `splits`."""
    run_directory, overrides = resolve_run_directory(config, overrides, runs_directory)
    path = run_directory / _SCORES_FILENAME
    results = {}
    if path.exists():
        content = read_document(path, "a run of a sweep", FORMAT_VERSION)
        results = validate_content(content, _ResultsSchema, path)
    requested_keys = [*splits, "probe"] if probe else splits
    if missing_keys := [key for key in requested_keys if key not in results]:
        train(config, data, run_directory, overrides)
        recognizer = load(run_directory)
        store = open_evaluation_store(recognizer.run, data)
        for key in missing_keys:
            if key == "probe":
                results[key] = probe_store(recognizer, store)
            else:
                results[key] = _score_split(recognizer, store, key)
        write_document(path, add_checksum(results), FORMAT_VERSION)
        jax.clear_caches()  # Otherwise the compiled programs of every run stay in memory.
    requested_results = {key: results[key] for key in requested_keys}
    return {"run": run_directory.name, "probe": None, **requested_results}


def _score_split(recognizer: Recognizer, store: Store, split: str) -> dict[str, Any] | None:
    """Return the `_SplitSchema` fields of `split`, or None if `store` lacks it."""
    if split not in store.entries:
        return None
    evaluation = evaluate_split(recognizer, store, split)
    points: dict[str, list[Any]] = {head: [] for head in recognizer.run.vocabularies}
    for head, rows in points.items():
        labels = get_label_names(store, split, head, recognizer.run.config)
        for clip, expected, heads in zip(
            evaluation.clips, labels, evaluation.predictions, strict=True
        ):
            if expected:
                predicted = heads[head].answer()
                point_count = 2 * len({*expected} & {*predicted})
                max_point_count = len(expected) + len(predicted)
                rows.append(
                    [clip.row, clip.signer, point_count, max_point_count, expected, predicted]
                )
    signs = list(
        zip([clip.row for clip in evaluation.clips], get_sign_keys(evaluation.clips), strict=True)
    )
    return {"scores": evaluation.scores, "points": points, "signs": signs}
