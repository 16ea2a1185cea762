"""The assignment of a store's signers to the splits of one run."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from sldisent.data.entries import Entry, compute_signer_key
from sldisent.data.splits import resplit_signers
from sldisent.data.store import Store
from sldisent.errors import UserError


def select_run_signers(config: ConfigDict, store: Store) -> list[Entry]:
    """Return the entries of `store` in the splits that the signer settings of `config` give.

    With `data.train_signer_count`, `config.seed` draws the training signers, and the others join
    the val split. For one seed, a larger count includes the signers of a smaller one.
    """
    data = config.data

    def resplit_entries(entries: list[Entry], val_signers: Sequence[str]) -> list[Entry]:
        has_full_frames = not store.view.needs_keypoints
        return resplit_signers(
            entries, store.path, data.test_signers, val_signers, has_full_frames=has_full_frames
        )

    entries = store.list_entries()
    if data.test_signers or data.val_signers:
        entries = resplit_entries(entries, data.val_signers)
    if not data.train_signer_count:
        return entries
    train_keys, val_keys = (
        sorted({compute_signer_key(entry.signer) for entry in entries if entry.split == split})
        for split in ("train", "val")
    )
    if data.train_signer_count > len(train_keys):
        raise UserError(
            f"{store.path}: config.data.train_signer_count is {data.train_signer_count}, but the "
            f"train split has {len(train_keys)} signers"
        )
    order = np.random.default_rng(config.seed).permutation(len(train_keys))
    surplus_keys = [train_keys[index] for index in order[data.train_signer_count :]]
    return resplit_entries(entries, val_keys + surplus_keys)
