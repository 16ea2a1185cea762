"""Detection of wrong labels from the nearest neighbours of a clip among other signers' clips."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

MIN_MARGIN = 0.1  # In units of cosine similarity.
# A larger corpus is compared with a sample of each class, so that the time is linear in its size.
_MAX_REFERENCE_COUNT = 10_000
_MIN_REFERENCES_PER_CLASS = 20
_BLOCK_SIZE = 256


class LabelError(NamedTuple):
    """Clip `clip_index` is more similar to `suggested_class` than to its own class, by `margin`."""

    clip_index: int
    suggested_class: int
    margin: float


def build_features(
    layers: Sequence[Float[np.ndarray, "clips _size"]],
) -> Float[np.ndarray, "clips features"]:
    """Return vectors whose dot product is the mean over `layers` of the centred cosine similarity.

    The last layer can memorise a wrong training label, so callers also pass an earlier one.
    """
    from sklearn.preprocessing import normalize

    unit_vectors = [normalize(layer - layer.mean(axis=0)) for layer in layers]
    return np.hstack(unit_vectors, dtype=np.float32) / len(layers) ** 0.5


def assign_signer_groups(signers: Sequence[str]) -> Int[np.ndarray, " clips"]:
    """Return an integer for each of `signers`. Clips of one group are no evidence for each other.

    A clip of an unknown signer ("") is a group by itself, as is every clip of a one-signer corpus.
    """
    names, groups = np.unique(signers, return_inverse=True)
    unique_groups = len(names) + np.arange(len(signers))
    if len(names) < 2:
        return unique_groups
    return np.where(np.asarray(signers) == "", unique_groups, groups)


def find_label_errors(
    features: Float[np.ndarray, "clips features"],
    classes: Int[np.ndarray, " clips"],
    groups: Int[np.ndarray, " clips"],
) -> list[LabelError]:
    """Return the clips whose margin exceeds `MIN_MARGIN`, in descending order of margin.

    The similarity of a clip to a class is the mean dot product of its `features` with the two
    nearest clips of that class in other `groups`. Its margin is the highest similarity to another
    class, minus the similarity to its own. A clip is skipped if its entry in `classes` is negative,
    or if no other group has its class.
    """
    labelled_indices = np.flatnonzero(classes >= 0)
    if not len(labelled_indices):
        return []
    references = _sample_references(classes)
    class_ids, class_starts, class_sizes = np.unique(
        classes[references], return_index=True, return_counts=True
    )
    reference_features = features[references].T
    errors = []
    for start in range(0, len(labelled_indices), _BLOCK_SIZE):
        indices = labelled_indices[start : start + _BLOCK_SIZE]
        products = features[indices] @ reference_features
        products[groups[indices, None] == groups[references]] = -np.inf
        nearest = np.maximum.reduceat(products, class_starts, axis=1)
        products[products == np.repeat(nearest, class_sizes, axis=1)] = -np.inf
        second_nearest = np.maximum.reduceat(products, class_starts, axis=1)
        similarities = np.where(np.isinf(second_nearest), nearest, (nearest + second_nearest) / 2)
        for index, row in zip(indices.tolist(), similarities, strict=True):
            label_similarity = float(row[np.searchsorted(class_ids, classes[index])])
            margin = float(row.max()) - label_similarity
            if np.isfinite(label_similarity) and margin > MIN_MARGIN:
                errors.append(LabelError(index, int(class_ids[row.argmax()]), margin))
    return sorted(errors, key=lambda error: -error.margin)


def _sample_references(classes: Int[np.ndarray, " clips"]) -> Int[np.ndarray, " references"]:
    """Return clip indices in ascending order of `classes`, with a limited number for each class."""
    class_ids = np.unique(classes[classes >= 0])
    limit = len(classes)
    if limit > _MAX_REFERENCE_COUNT:
        limit = max(_MIN_REFERENCES_PER_CLASS, _MAX_REFERENCE_COUNT // len(class_ids))
    rng = np.random.default_rng(0)
    return np.concatenate(
        [rng.permutation(np.flatnonzero(classes == class_id))[:limit] for class_id in class_ids]
    )
