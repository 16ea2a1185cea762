"""Ordered, bounded parallel maps on threads."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from sldisent.io.workers import get_worker_cpu_count, wrap_worker_function


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, or that this worker was allotted."""
    if cpu_count := get_worker_cpu_count():
        return cpu_count
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_input_thread_count() -> int:
    """Return the input pipeline's thread count, capped because of contention for the GIL."""
    return max(1, min(8, get_cpu_count() // 2))


@contextmanager
def map_with_prefetch(
    function: Callable[[Any], Any], items: Sequence, threads: int, prefetch_count: int = 0
) -> Iterator[Iterator[Any]]:
    """Map `function` over `items` in order on `threads` threads, `prefetch_count` at a time."""
    if len(items) < 2:
        yield map(function, items)
        return
    buffer_size = max(prefetch_count, 2 * threads)
    with map_in_threads(function, items, min(threads, len(items)), buffer_size) as results:
        yield results


@contextmanager
def map_in_threads(
    function: Callable[[Any], Any], items: Iterable, thread_count: int, buffer_size: int
) -> Iterator[Iterator[Any]]:
    """Map `function` over `items` in order, at most `buffer_size` items ahead of the consumer.

    The `thread_count` threads share the caller's CPUs. Leaving the block cancels their calls.
    """
    executor = ThreadPoolExecutor(thread_count)
    cpus_per_worker = max(1, get_cpu_count() // thread_count)
    try:
        with wrap_worker_function(function, cpus_per_worker) as run_in_worker:
            yield map_with_buffer(executor, run_in_worker, items, buffer_size)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def map_with_buffer(
    executor: Executor, function: Callable[[Any], Any], items: Iterable, buffer_size: int
) -> Iterator[Any]:
    """This is `executor.map(..., buffersize=buffer_size)`, which needs Python 3.14."""
    submissions = (executor.submit(function, item) for item in items)
    futures = deque(itertools.islice(submissions, buffer_size))

    def iterate_results() -> Iterator[Any]:
        while futures:
            result = futures.popleft().result()
            futures.extend(itertools.islice(submissions, 1))
            yield result

    return iterate_results()
