"""Epoch order in pairs of clips with the same label and different signers."""

import numpy as np
from jaxtyping import Int

from sldisent.data.labels import UNKNOWN, Labels

type Indices = Int[np.ndarray, " clips"]


def compute_pair_classes(labels: dict[str, Labels]) -> Indices:
    """Return a class index for each clip, which is equal if the `labels` of all heads are."""
    return np.unique(np.column_stack(list(labels.values())), axis=0, return_inverse=True)[1]


def draw_paired_order(
    labels: Indices, signers: Indices, rng: np.random.Generator
) -> Int[np.ndarray, " positions"]:
    """Order all clips to maximise the valid pairs at positions (0, 1), (2, 3) and so on.

    A valid pair has equal `labels` and different `signers`. The remaining clips form invalid pairs,
    which the loss masks. One clip is repeated if the count is odd.
    """
    shuffled = rng.permutation(len(labels))
    known = (labels[shuffled] != UNKNOWN) & (signers[shuffled] != UNKNOWN)
    pairs: list[tuple[int, int]] = []
    unpaired = list(shuffled[~known])
    signer_ranks = rng.permutation(signers.max() + 2)
    clips = shuffled[known]
    clips = clips[np.lexsort((signer_ranks[signers[clips]], labels[clips]))]
    for group in np.split(clips, np.flatnonzero(np.diff(labels[clips])) + 1):
        if not len(group):
            continue
        # A signer's clips are adjacent, so clips `offset` apart belong to different signers.
        counts = np.bincount(signers[group])
        max_count = int(counts.max())
        if 2 * max_count >= len(group):
            group = group[np.argsort(signers[group] != counts.argmax(), kind="stable")]
        offset = max(max_count, (len(group) + 1) // 2)
        pairs += zip(group, group[offset:], strict=False)
        unpaired += list(group[len(group) - offset : offset])
    rng.shuffle(unpaired)
    if len(unpaired) % 2:
        unpaired.append(shuffled[0])
    pairs += zip(unpaired[::2], unpaired[1::2], strict=True)
    return rng.permuted(rng.permutation(np.array(pairs)), axis=1).ravel()
