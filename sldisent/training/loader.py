"""Parallel decoding of training examples, in grain's worker processes or in threads."""

import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import grain

from sldisent.io.parallel import get_cpu_count, get_input_thread_count, map_with_prefetch

_MIN_PROCESS_CLIPS = 2048  # Threads decode fewer clips in the time that a process takes to start.
_MAX_PROCESS_COUNT = 32
_SHARED_MEMORY = Path("/dev/shm")  # grain returns arrays through it. A container may have 64 MB.
_SHARED_BYTES_PER_PROCESS = 256 << 20


def choose_process_count(clip_count: int) -> int:
    """Return the number of worker processes for decoding `clip_count` clips, or 0 for threads."""
    if clip_count < _MIN_PROCESS_CLIPS or not _SHARED_MEMORY.is_dir():
        return 0
    memory_limit = shutil.disk_usage(_SHARED_MEMORY).free // _SHARED_BYTES_PER_PROCESS
    process_count = min(get_cpu_count() // 2, memory_limit, _MAX_PROCESS_COUNT)
    return process_count if process_count > 1 else 0


@contextmanager
def load_in_parallel(
    function: Callable[[Any], Any],
    items: Sequence,
    clips_per_item: int,
    *,
    uses_all_cores: bool = False,
) -> Iterator[Iterator[Any]]:
    """Yield the results of `function` for `items` in order, with a bounded number computed ahead.

    Args:
        function: It decodes `clips_per_item` clips, and cloudpickle must be able to serialise it.
        items: The arguments.
        clips_per_item: It determines whether worker processes are worth starting.
        uses_all_cores: Whether threads may use every core, as no train step runs meanwhile.
    """
    process_count = choose_process_count(len(items) * clips_per_item)
    if not process_count:
        thread_count = get_input_thread_count()
        if uses_all_cores:
            thread_count = max(thread_count, min(2, get_cpu_count()))
        with map_with_prefetch(function, items, thread_count) as results:
            yield results
        return
    dataset = (
        grain.MapDataset.source(items)
        .map(function)
        .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        .mp_prefetch(grain.MultiprocessingOptions(process_count, per_worker_buffer_size=1))
    )
    with _hide_main_module(), closing(iter(dataset)) as results:
        yield results


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep spawned processes from running the user's script, which may lack a `__main__` guard."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
