"""A run's training and validation examples: clips, or a frozen backbone's features of them."""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from sldisent.data.store import Store
from sldisent.inference.classifier import Classifier, Probabilities
from sldisent.io.documents import append_record
from sldisent.io.storage_errors import wrap_write_errors
from sldisent.models.network import Embedding
from sldisent.models.variables import Variables, merge_variables
from sldisent.ops.hardware import count_tree_bytes, get_memory_size
from sldisent.runs.checkpoints import Checkpoints
from sldisent.runs.metadata import Run
from sldisent.training.transfer import load_backbone_variables

_EMBEDDING_BATCH_SIZE = 256
_CHECKSUM_SIZE = 4
_VALIDATION_CACHE_SHARE = 0.25  # Of `train.cache_fraction`, in the host's memory.


class ExampleReader(NamedTuple):
    """Functions that read a training clip by its index, and classify the val clips.

    `read_example` can be pickled, so that worker processes can call it.
    """

    read_example: Callable[[int], Any]
    classify_val: Callable[[Variables], list[Probabilities]]


def create_clip_reader(run: Run, store: Store) -> ExampleReader:
    """Return a reader of the clips in `store`. Val clips are decoded once if they fit in memory."""
    modality = run.modality
    classifier = Classifier(run)
    load_val_examples = functools.cache(lambda: list(modality.iterate_examples(store, "val")))

    def classify_val(variables: Variables) -> list[Probabilities]:
        variables = classifier.replicate_variables(variables)
        clip_count = len(store.split("val"))
        budget = _VALIDATION_CACHE_SHARE * run.config.train.cache_fraction * get_memory_size()
        if clip_count * count_tree_bytes(modality.get_example_spec()) > budget:
            return classifier.classify_split(variables, store, "val")
        batch_size = min(classifier.batch_size, clip_count)
        precision = classifier.select_precision(clip_count)
        return list(
            classifier.classify_clips(variables, load_val_examples(), batch_size, precision)
        )

    return ExampleReader(store.map_clips("train", modality.preprocess_training_clip), classify_val)


def create_feature_reader(
    run: Run, store: Store, checkpoints: Checkpoints, head_variables: Variables
) -> ExampleReader:
    """Return a reader of unaugmented features, and copy the backbone into `checkpoints`."""
    if not checkpoints.has_fixed():
        checkpoints.save_fixed(load_backbone_variables(run.config.model.weights))
    classifier = Classifier(run)
    get_all_variables = functools.cache(
        lambda: classifier.replicate_variables(
            merge_variables(checkpoints.load_fixed_variables(), head_variables)
        )
    )
    features = {
        split: _load_features(run, store, split, classifier, get_all_variables)
        for split in ("train", "val")
        if split in store.entries
    }

    def classify_val(variables: Variables) -> list[Probabilities]:
        clips = ([Embedding(row)] for row in features["val"])
        return list(
            classifier.classify_clips(
                classifier.replicate_variables(variables), clips, _EMBEDDING_BATCH_SIZE
            )
        )

    return ExampleReader(lambda index: Embedding(features["train"][index]), classify_val)


def _load_features(
    run: Run, store: Store, split: str, classifier: Classifier, variables: Callable[[], Variables]
) -> Float[np.ndarray, "clips size"]:
    """Return the features of `split`, cached in a file with a CRC-32 per row in a second file.

    Computation restarts at the first row that is missing or does not match its checksum.
    """
    features_path = run.path / f"features-{split}.float32"
    checksums_path = features_path.with_suffix(".crc32")
    embedding_size = run.backbone.embedding_size
    row_size = 4 * embedding_size
    with (
        wrap_write_errors(features_path),
        features_path.open("a+b", buffering=0) as features_file,
        checksums_path.open("a+b", buffering=0) as checksums_file,
    ):
        features_file.seek(0)
        checksums_file.seek(0)
        clip_count = len(store.split(split))
        row_count = 0
        while row_count < clip_count:
            row = features_file.read(row_size)
            if checksums_file.read(_CHECKSUM_SIZE) != _compute_checksum(row):
                break
            row_count += 1
        if row_count < clip_count:
            row_count -= row_count % classifier.batch_size  # The same batches are bit-exact.
            split_outputs = classifier.read_split(variables(), store, split, row_count, show=True)
            features_file.truncate(row_size * row_count)
            checksums_file.truncate(_CHECKSUM_SIZE * row_count)
            for outputs in split_outputs:
                row = outputs.temporal.astype("<f4").tobytes()
                append_record(features_file, row)
                append_record(checksums_file, _compute_checksum(row))
    features = np.fromfile(features_path, "<f4", count=clip_count * embedding_size)
    return features.reshape(clip_count, embedding_size)


def _compute_checksum(row: bytes) -> bytes:
    # With the default initial value, an empty `row` would match a checksum file of null bytes.
    return zlib.crc32(row, 1).to_bytes(_CHECKSUM_SIZE, "little")
