"""`enroll`: a run for a new vocabulary, from reference clips and without training."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from sldisent.config.settings import build_config, flatten_config
from sldisent.data.entries import Entry
from sldisent.data.labels import build_vocabulary, encode_names, get_signers
from sldisent.errors import UserError
from sldisent.inference.classifier import InferenceOutputs
from sldisent.inference.matching_calibration import (
    compute_threshold_scale,
    fit_matching_calibration,
)
from sldisent.inference.recognizer import Recognizer, load
from sldisent.inference.sources import (
    ALL_SPLITS,
    infer_corpus,
    infer_entries,
    open_source_store,
    select_entries,
)
from sldisent.io.documents import check_output_directory
from sldisent.io.remote import accept_output_url
from sldisent.io.urls import get_absolute_location
from sldisent.models.matching import REFERENCE_COLLECTION
from sldisent.models.variables import Variables, filter_variables
from sldisent.runs.leakage import collect_segments
from sldisent.runs.lineage import build_parent_run
from sldisent.runs.metadata import ENROLLED_HEAD, Reference, Run
from sldisent.runs.weights import Weights, write_compact_run

logger = logging.getLogger(__name__)

_DEFAULT_TEMPERATURE = 1.1  # Fitted for the skeleton backbone, on signs outside its training.
# The best temperature falls with the cube root of the references per sign, measured up to this.
_MAX_CALIBRATED_REFERENCES = 3


@accept_output_url("out")
def enroll(
    run: str | PathLike,
    source: str | PathLike,
    out: str | PathLike,
    *,
    split: str | None = None,
    checkpoint: str = "best",
    **options: Any,
) -> Run:
    """Create a run that recognises the glosses of `source` by similarity to its clips.

    Args:
        run: A run directory, or "asl2000". Its heads other than gloss are kept. If it is an
            enrolled run, so are its references.
        source: A store, or anything that `prepare` reads.
        out: A new or empty directory.
        split: The clips to enroll, or "all". By default train for a store, and otherwise all.
        checkpoint: "best" or "latest".
        options: `skip_unreadable`, and the reading options of `CorpusOptions`.
    """
    check_output_directory(Path(out))
    recognizer = load(run, checkpoint)
    parent = recognizer.run
    store = open_source_store(recognizer, source, options)
    if store:
        results = infer_entries(recognizer, store, select_entries(store, split or "train"))
    else:
        results = infer_corpus(recognizer, source, split or ALL_SPLITS, **options)
    entries, new_references, features = _collect_references(results, parent.references, source)
    references = [*parent.references, *new_references]
    glosses = [reference.gloss for reference in references]
    vocabulary = build_vocabulary(glosses)

    history = build_parent_run(parent, {}, store)
    calibration = fit_matching_calibration(recognizer)
    matching_temperature = calibration.temperature or _DEFAULT_TEMPERATURE
    enrolled = replace(
        parent,
        path=Path(out),
        config=_build_enrolled_config(parent, history.settings | {"model.weights": fspath(run)}),
        vocabularies=parent.vocabularies | {ENROLLED_HEAD: vocabulary},
        majority=parent.majority | {ENROLLED_HEAD: Counter(glosses).most_common(1)[0][0]},
        signers={"train": sorted(set(get_signers(entries))), "val": []},
        signs=[],
        clips=sorted({entry.key for entry in entries}),
        segments={"train": collect_segments(entries), "val": []},
        parent_run=history,
        optional_body_parts=sorted(recognizer.get_optional_parts()),
        matching_temperature=matching_temperature,
        matching_threshold=calibration.threshold,
        references=references,
    )
    if store:
        data_path = get_absolute_location(store.path)
        enrolled = replace(enrolled, data_path=data_path, data_fingerprint=store.fingerprint)
    elif not parent.references:  # The training store has another vocabulary.
        enrolled = replace(enrolled, data_path="", data_fingerprint="")
    references_per_sign = len(references) / len(vocabulary)
    calibrated_count = min(references_per_sign, _MAX_CALIBRATED_REFERENCES)
    temperature = matching_temperature / calibrated_count ** (1 / 3)
    threshold_scale = compute_threshold_scale(len(vocabulary), references_per_sign)
    weights = Weights(
        _build_enrolled_variables(recognizer, enrolled, features),
        recognizer.step,
        {**recognizer.classifier.temperatures, ENROLLED_HEAD: temperature},
        calibration.threshold and calibration.threshold * threshold_scale,
    )
    return write_compact_run(enrolled, weights)


def _collect_references(
    results: Iterable[tuple[Entry, InferenceOutputs]],
    existing: Sequence[Reference],
    source: str | PathLike,
) -> tuple[list[Entry], list[Reference], Float[np.ndarray, "references size"]]:
    """Return the labelled entries, and a reference and its features for each new gloss of one."""
    seen_pairs = {(reference.key, reference.gloss) for reference in existing}
    entries = []
    references = []
    features = []
    unlabelled_count = 0
    for entry, outputs in results:
        if not entry.labels.get(ENROLLED_HEAD):
            unlabelled_count += 1
            continue
        entries.append(entry)
        for gloss in entry.labels[ENROLLED_HEAD]:
            if (entry.key, gloss) not in seen_pairs:
                seen_pairs.add((entry.key, gloss))
                references.append(
                    Reference(
                        gloss, entry.source_file, entry.start, entry.end, entry.signer, entry.key
                    )
                )
                features.append(outputs.temporal)
    if not entries:
        raise UserError(f"{source}: none of its {unlabelled_count} clips has a gloss to enroll")
    if unlabelled_count:
        logger.info("Leaving out %d clips that have no gloss", unlabelled_count)
    return entries, references, np.array(features, np.float32)


def _build_enrolled_config(parent: Run, settings: dict[str, Any]) -> ConfigDict:
    """Return the config of `parent` with `settings`, and a single-label head for the glosses."""
    config = build_config(flatten_config(parent.config) | settings)
    config.model.heads = tuple(dict.fromkeys([*config.model.heads, ENROLLED_HEAD]))
    config.model.multi_label = tuple(x for x in config.model.multi_label if x != ENROLLED_HEAD)
    config.data.leave_out = tuple(
        item for item in config.data.leave_out if item.partition("=")[0].strip() != ENROLLED_HEAD
    )
    return config


def _build_enrolled_variables(
    recognizer: Recognizer, enrolled: Run, features: Float[np.ndarray, "references size"]
) -> Variables:
    """Return the variables of `recognizer` with references in place of its gloss parameters."""
    variables = jax.device_get(recognizer.variables)
    name = f"head{enrolled.config.model.heads.index(ENROLLED_HEAD)}"
    space = enrolled.backbone.get_embedding_space(variables)
    embeddings = recognizer.normalise_embeddings(features)
    if recognizer.run.references:
        existing = variables[REFERENCE_COLLECTION][name]["embeddings"]
        embeddings = np.concatenate([existing, embeddings])
    glosses = [reference.gloss for reference in enrolled.references]
    references = {
        "mean": space.mean,
        "scale": space.scale,
        "embeddings": embeddings,
        "class_indices": encode_names(glosses, enrolled.vocabularies[ENROLLED_HEAD]),
    }
    # The head's batch statistics stay, since they define the embedding space.
    parameters = filter_variables(
        {"params": variables["params"]}, lambda group: group.partition("_")[0] != name
    )
    return variables | parameters | {REFERENCE_COLLECTION: {name: references}}
