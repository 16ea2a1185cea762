"""Sources of training blocks: a cache in device memory, or a stream from the store.

Both yield the same batches, since sampling depends only on the step and augmentation runs in the
compiled step.
"""

import abc
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Int

from sldisent.data.labels import build_vocabulary, encode_names, get_signers
from sldisent.data.store import Store
from sldisent.io.progress import create_progress_bar
from sldisent.ops.hardware import count_tree_bytes, get_memory_size
from sldisent.runs.metadata import Run
from sldisent.training.batches import BatchSampler, Block, Records
from sldisent.training.devices import DeviceGroup
from sldisent.training.hosts import is_true_on_all_hosts
from sldisent.training.loader import load_in_parallel
from sldisent.training.plan import encode_training_labels

logger = logging.getLogger(__name__)

type Blocks = Iterator[tuple[range, Block]]  # Each with its steps.

_MAX_BLOCK_STEPS = 1024
_MAX_DISPATCH_SIZE = 32
# The input bytes of a dispatch. They bound its duration, and so the delay of Ctrl-C.
_DISPATCH_BYTES = {"cpu": 4 << 20}
_ACCELERATOR_DISPATCH_BYTES = 1 << 30
_CHUNK_BYTES = 32 << 20  # The cache is filled in chunks, so the host never holds a second copy.
_MAX_CHUNK_ROWS = 64


class ExampleSource(abc.ABC):
    """The training batches of `run`, from `read_example` of the train split of `store`.

    Attributes:
        dispatch_size: The number of steps to run in one dispatch.
    """

    dispatch_size = 1

    def __init__(
        self, run: Run, store: Store, read_example: Callable[[int], Any], group: DeviceGroup
    ) -> None:
        names = get_signers(store.split("train"))
        signers = encode_names(names, build_vocabulary(names))
        labels = encode_training_labels(run, store)
        self._sampler = BatchSampler(run.config, labels, signers)
        self._group = group

        def read_records(indices: Int[np.ndarray, "local_devices clips"]) -> Records:
            inputs = jax.tree.map(
                lambda *x: np.stack(x).reshape(*indices.shape, *x[0].shape),
                *map(read_example, indices.ravel().tolist()),
            )
            return Records(inputs, *jax.tree.map(lambda x: x[indices], (labels, signers)))

        self._read_records = read_records

    @abc.abstractmethod
    def open_blocks(self, boundaries: Sequence[int]) -> AbstractContextManager[Blocks]:
        """Yield the blocks from the first to the last of `boundaries`. None crosses a boundary."""

    def _create_block(self, steps: range, records: Records, indices: Any, noise: Any) -> Block:
        group = self._group
        return Block(
            records,
            group.replicate_tree(indices),
            group.shard_tree(group.split_batches(noise).swapaxes(0, 1)[group.local_indices]),
            *group.replicate_tree((np.int32(steps.start), np.int32(steps.stop))),
        )


class StreamingSource(ExampleSource):
    """Decodes each batch when it is needed, so memory does not depend on the corpus size."""

    @contextmanager
    def open_blocks(self, boundaries: Sequence[int]) -> Iterator[Blocks]:
        steps = range(boundaries[0], boundaries[-1])
        sampler = self._sampler
        read_records = self._read_records
        batch_size = sampler.draw_batches(range(1))[0].shape[1]
        positions = self._group.split_batches(np.arange(batch_size)[None])[0]
        local_positions = positions[self._group.local_indices]

        def read_step(step: int) -> tuple[Records, Any]:
            indices, noise = sampler.draw_batches(range(step, step + 1))
            return read_records(indices[0, local_positions]), noise

        def create_block(step: int, content: tuple[Records, Any]) -> tuple[range, Block]:
            block_steps = range(step, step + 1)
            records = self._group.shard_tree(content[0])
            return block_steps, self._create_block(block_steps, records, None, content[1])

        with load_in_parallel(read_step, steps, local_positions.size) as contents:
            yield map(create_block, steps, contents)


class DeviceCache(ExampleSource):
    """Decodes each clip once, into the memory of one of the devices.

    The host then sends only the clip indices and the noise, once for many steps.
    """

    def __init__(
        self,
        run: Run,
        store: Store,
        read_example: Callable[[int], Any],
        group: DeviceGroup,
        example_bytes: int,
    ) -> None:
        super().__init__(run, store, read_example, group)
        batch_bytes = example_bytes * run.config.train.batch_size // len(group.devices)
        limit = _DISPATCH_BYTES.get(group.devices[0].platform, _ACCELERATOR_DISPATCH_BYTES)
        self.dispatch_size = min(max(1, limit // batch_bytes), _MAX_DISPATCH_SIZE)
        self._records = self._load_records(len(store.split("train")), example_bytes)

    @contextmanager
    def open_blocks(self, boundaries: Sequence[int]) -> Iterator[Blocks]:
        def create_block(steps: range) -> tuple[range, Block]:
            padding = ((0, _MAX_BLOCK_STEPS - len(steps)), (0, 0))
            indices, noise = (np.pad(x, padding) for x in self._sampler.draw_batches(steps))
            indices = self._group.split_batches(indices)
            return steps, self._create_block(steps, self._records, indices, noise)

        yield (
            create_block(range(step, min(step + _MAX_BLOCK_STEPS, stop)))
            for start, stop in itertools.pairwise(boundaries)
            for step in range(start, stop, _MAX_BLOCK_STEPS)
        )

    def _load_records(self, clip_count: int, example_bytes: int) -> Records:
        group = self._group
        device_count = len(group.devices)
        row_count = math.ceil(clip_count / device_count)
        max_rows = min(_MAX_CHUNK_ROWS, _CHUNK_BYTES // (example_bytes * len(group.local_indices)))
        chunk_count = math.ceil(row_count / max(1, max_rows))
        chunk_size = math.ceil(row_count / chunk_count)
        indices = np.arange(chunk_count * chunk_size * device_count) % clip_count
        chunks = indices.reshape(chunk_count, chunk_size, device_count).swapaxes(1, 2)
        chunks = chunks[:, group.local_indices]
        write_chunk = group.compile_function(_write_rows, donate_first=True)
        records = None
        with (
            load_in_parallel(
                self._read_records, chunks, chunks[0].size, uses_all_cores=True
            ) as contents,
            create_progress_bar("decode", chunks.size, "clip") as bar,
        ):
            for index, content in enumerate(contents):
                records = records or jax.tree.map(
                    lambda x: group.create_zeros(
                        (chunk_count * chunk_size, *x.shape[2:]),
                        jax.dtypes.canonicalize_dtype(x.dtype),
                    ),
                    content,
                )
                start = group.replicate_tree(np.int32(index * chunk_size))
                records = jax.block_until_ready(
                    write_chunk(records, group.shard_tree(content), start)
                )
                bar.update(chunks[0].size)
        assert records is not None
        return records


def _write_rows(table: Records, rows: Records, start: Any) -> Records:
    return jax.tree.map(lambda x, y: lax.dynamic_update_slice_in_dim(x, y, start, 0), table, rows)


def create_source(
    run: Run, store: Store, read_example: Callable[[int], Any], group: DeviceGroup
) -> ExampleSource:
    """Return a `DeviceCache` if the train split of `store` fits and is read more than once.

    The budget is `train.cache_fraction` of the memory of each device of `group`.
    """
    clip_count = len(store.split("train"))
    example_bytes = count_tree_bytes(read_example(0))
    required_bytes = clip_count * example_bytes
    device_bytes = get_memory_size(group.devices[group.local_indices[0]])
    budget = run.config.train.cache_fraction * device_bytes * len(group.devices)
    is_reused = run.steps * run.config.train.batch_size > clip_count
    if is_true_on_all_hosts(required_bytes <= budget) and is_reused:
        return DeviceCache(run, store, read_example, group, example_bytes)
    if is_reused:
        logger.info(
            "Streaming the clips, since their %.1f GB exceed config.train.cache_fraction",
            required_bytes / 1e9,
        )
    return StreamingSource(run, store, read_example, group)
