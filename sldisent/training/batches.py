"""Training batches. Batch `n` depends only on the seed and `n`, so resuming needs no state."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt32
from ml_collections import ConfigDict

from sldisent.config.settings import needs_pairs
from sldisent.data.labels import Labels
from sldisent.modalities.base import Examples
from sldisent.training.pairs import Indices, compute_pair_classes, draw_paired_order


class Records(NamedTuple):
    """Training examples with their class indices. Every array has one row for each clip."""

    inputs: Examples
    labels: dict[str, Labels]
    signers: Int[np.ndarray, " clips"]


class Batch(NamedTuple):
    """`Records`, and `noise` to seed each clip's augmentation and dropout."""

    inputs: Examples
    labels: dict[str, Labels]
    signers: Int[np.ndarray, " batch"]
    noise: UInt32[np.ndarray, " batch"]


class Block(NamedTuple):
    """One device's data for the steps from `start_step` up to, but excluding, `stop_step`.

    If `indices` is None, `records` is the batch of a single step. Otherwise clip `i` of the
    training split is row `i // device_count` of the `records` of device `i % device_count`, and
    `indices` has the clips of all devices. Rows of `indices` and `noise` past `stop_step` are
    padding.
    """

    records: Records
    indices: Int[Array, "steps devices clips"] | None
    noise: UInt32[Array, "steps clips"]
    start_step: Int[Array, ""]
    stop_step: Int[Array, ""]


class BatchSampler:
    """Draws the clips of each step: epochs in a random order, optionally in pairs."""

    def __init__(self, config: ConfigDict, labels: dict[str, Labels], signers: Indices) -> None:
        self._seed = config.seed
        self._batch_size = config.train.batch_size
        self._signers = signers
        is_paired = config.train.paired or needs_pairs(config)
        self._pair_classes = compute_pair_classes(labels) if is_paired else None
        self._last_epoch = (-1, np.empty(0))
        self._epoch_length = self._draw_epoch(0).shape[1]

    def draw_batches(
        self, steps: range
    ) -> tuple[Int[np.ndarray, "steps batch"], UInt32[np.ndarray, "steps batch"]]:
        """Return the clip indices and the noise of the consecutive `steps`."""
        first_epoch, offset = divmod(steps.start * self._batch_size, self._epoch_length)
        stop = offset + len(steps) * self._batch_size
        epochs = range(first_epoch, first_epoch + math.ceil(stop / self._epoch_length))
        draws = np.hstack([self._draw_epoch(epoch) for epoch in epochs])
        indices, noise = draws[:, offset:stop].reshape(2, len(steps), -1)
        return indices.astype(np.int32), noise.astype(np.uint32)

    def _draw_epoch(self, epoch: int) -> Int[np.ndarray, "2 positions"]:
        cached_epoch, draws = self._last_epoch
        if cached_epoch == epoch:
            return draws
        rng = np.random.default_rng([self._seed, epoch])
        if self._pair_classes is None:
            order = rng.permutation(len(self._signers))
        else:
            order = draw_paired_order(self._pair_classes, self._signers, rng)
        draws = np.stack([order, rng.integers(2**32, size=len(order))])
        self._last_epoch = (epoch, draws)
        return draws


def select_batch(
    block: Block, step: Int[Array, ""], microbatch_count: int, axis_name: str | None
) -> Batch:
    """Return this device's part of the batch of `step`, with a leading axis of microbatches.

    `axis_name` is the axis of the devices over which the records of `block` are sharded.
    """
    offset = step - block.start_step
    records = block.records
    if block.indices is not None:
        indices = block.indices[offset]
        records = jax.tree.map(lambda x: _gather_rows(x, indices, axis_name), records)
    batch = Batch(*records, block.noise[offset])
    # The barrier makes the rest of the step compile alike for both kinds of block.
    return lax.optimization_barrier(
        jax.tree.map(lambda x: x.reshape(microbatch_count, -1, *x.shape[1:]), batch)
    )


def _gather_rows(
    shard: Shaped[Array, "rows ..."], indices: Int[Array, "devices clips"], axis_name: str | None
) -> Shaped[Array, "clips ..."]:
    """Return this device's row of `indices` from the table of which it holds `shard`."""
    device_count, clip_count = indices.shape
    candidates = shard.at[indices // device_count].get(mode="promise_in_bounds")
    if axis_name is None:
        return candidates[0]
    owners = indices[lax.axis_index(axis_name)] % device_count
    return lax.all_to_all(candidates, axis_name, 0, 0)[owners, np.arange(clip_count)]
