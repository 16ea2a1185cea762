"""Vocabularies and label encoding.

The labels of a softmax head are class indices, and those of a multi-label head are multi-hot rows.
A clip without a label has UNKNOWN in every position.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from sldisent.config.settings import parse_head_items
from sldisent.data.entries import Entry, compute_sign_key
from sldisent.data.store import Store
from sldisent.errors import UserError

UNKNOWN = -1  # Masked in loss and score.
type Labels = Int[np.ndarray, " clips *classes"]


def get_label_names(store: Store, split: str, head: str, config: ConfigDict) -> list[list[str]]:
    """Return the `head` labels of each clip of `split`, without `config.data.leave_out`."""
    entries = store.split(split)
    if head not in entries[0].labels:
        raise UserError(
            f"{store.path}: has no {head!r} labels for the model's head (config.model.heads); "
            f"it has {', '.join(entries[0].labels)}"
        )
    labels = _filter_labels(entries, head, config)
    for entry, clip_labels in zip(entries, labels, strict=True):
        if len(clip_labels) > 1 and head not in config.model.multi_label:
            raise UserError(
                f"{store.path}: row {entry.row} of its manifest has several {head!r} labels, and a "
                "softmax head takes one; see config.model.multi_label"
            )
    return labels


def find_multi_label_heads(store: Store, config: ConfigDict) -> tuple[str, ...]:
    """Return the heads for which a clip of `store` has several labels.

    All splits count, so that every clip can be scored and every fold gets the same kind of head.
    """
    entries = store.list_entries()
    return tuple(
        head
        for head in config.model.heads
        if any(len(labels) > 1 for labels in _filter_labels(entries, head, config))
    )


def _filter_labels(entries: Sequence[Entry], head: str, config: ConfigDict) -> list[list[str]]:
    excluded = {label for name, label in parse_head_items(config, "data.leave_out") if name == head}
    return [
        [label for label in entry.labels.get(head, []) if label not in excluded]
        for entry in entries
    ]


def find_frequent_labels(names: Sequence[Sequence[str]], min_count: int) -> list[str]:
    """Return the labels in `names` with at least `min_count` clips, by count, then code point."""
    counts = Counter(sorted(name for clip in names for name in clip))
    return [name for name, count in counts.most_common() if count >= min_count]


def build_vocabulary(names: Sequence[str]) -> list[str]:
    """Return the distinct non-empty `names`, sorted by code point."""
    return sorted(set(names) - {""})


def get_signers(entries: Sequence[Entry]) -> list[str]:
    """Return the signer of each of `entries`, or "" if it is unknown."""
    return [entry.signer for entry in entries]


def get_sign_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the `compute_sign_key` of the gloss of each of `entries`, or "" if it is unknown."""
    return [compute_sign_key("|".join(entry.labels.get("gloss", []))) for entry in entries]


def encode_names(names: Sequence[str], vocabulary: Sequence[str]) -> Int[np.ndarray, " clips"]:
    """Return the indices of `names`. Those outside `vocabulary` follow it, and "" is UNKNOWN."""
    unseen = sorted(set(names) - set(vocabulary) - {""})
    class_indices = {name: number for number, name in enumerate([*vocabulary, *unseen])} | {
        "": UNKNOWN
    }
    return np.array([class_indices[name] for name in names], np.int32)


def encode_labels(
    names: Sequence[Sequence[str]], vocabulary: Sequence[str], multi_label: bool
) -> Labels:
    """Encode each clip's `names` for scoring, including classes outside `vocabulary`."""
    if not multi_label:
        return encode_names(["".join(clip) for clip in names], vocabulary)
    class_indices = encode_names([name for clip in names for name in clip], vocabulary)
    rows = np.zeros((len(names), max(len(vocabulary), class_indices.max(initial=0) + 1)), np.int8)
    rows[np.repeat(np.arange(len(names)), [len(clip) for clip in names]), class_indices] = 1
    return _mask_empty_rows(rows)


def restrict_to_vocabulary(labels: Labels, class_count: int) -> Labels:
    """Mask the `labels` whose class index is `class_count` or higher, which have no output."""
    if labels.ndim == 1:
        return np.where(labels < class_count, labels, np.int32(UNKNOWN))
    return _mask_empty_rows(labels[:, :class_count])


def is_known(labels: Labels) -> np.ndarray:
    """Return whether each clip in `labels` has a label."""
    return labels.reshape(len(labels), -1)[:, 0] != UNKNOWN


def _mask_empty_rows(rows: Labels) -> Labels:
    return np.where((rows > 0).any(axis=1, keepdims=True), rows, np.int8(UNKNOWN))
