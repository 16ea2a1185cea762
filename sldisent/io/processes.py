"""An ordered map on worker processes, for work that the GIL would serialise."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from sldisent.errors import UserError
from sldisent.io.parallel import get_cpu_count, map_with_buffer, map_with_prefetch
from sldisent.io.workers import set_worker_cpu_count

_MAX_PROCESS_COUNT = 32
_BUFFERED_ITEMS_PER_PROCESS = 16
_PARENT_POLL_SECONDS = 1
_SINGLE_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")

_worker_function: Callable[[Any], Any]  # Set in each worker process.


def map_on_all_cpus(
    function: Callable[[Any], Any], items: Sequence, *, use_processes: bool
) -> AbstractContextManager[Iterator[Any]]:
    """Map `function` over `items` in order, with one worker for each CPU.

    With `use_processes`, each worker may get a copy of `function`, which must be picklable by
    cloudpickle. Threads serve if there are fewer `items` than CPUs, since each gets several CPUs.
    """
    cpu_count = get_cpu_count()
    if use_processes and 1 < cpu_count <= len(items):
        return _map_in_processes(function, items, min(cpu_count, _MAX_PROCESS_COUNT))
    return map_with_prefetch(function, items, cpu_count)


@contextmanager
def _map_in_processes(
    function: Callable[[Any], Any], items: Sequence, process_count: int
) -> Iterator[Iterator[Any]]:
    import loky  # Unlike multiprocessing, it neither forks nor imports the caller's `__main__`.

    executor = loky.ProcessPoolExecutor(
        process_count,
        initializer=_initialise_worker,
        initargs=(function, os.getpid()),
        env=dict.fromkeys(_SINGLE_THREAD_VARIABLES, "1"),
    )
    try:
        # The workers start here and inherit the mask, so Ctrl-C interrupts only this process.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            buffer_size = _BUFFERED_ITEMS_PER_PROCESS * process_count
            results = map_with_buffer(executor, _call_worker_function, items, buffer_size)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        yield results
    except BrokenExecutor as error:
        raise UserError(
            "a worker process was terminated; it may have run out of memory, or a corrupt file "
            "may have crashed the decoder"
        ) from error
    finally:
        executor.shutdown(kill_workers=True)


def _initialise_worker(function: Callable[[Any], Any], parent_id: int) -> None:
    global _worker_function
    _worker_function = function
    set_worker_cpu_count(1)
    threading.Thread(target=_watch_parent_process, args=(parent_id,), daemon=True).start()


def _watch_parent_process(parent_id: int) -> None:
    """End this process if the process `parent_id` is killed."""
    while os.getppid() == parent_id:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _call_worker_function(item: Any) -> Any:
    return _worker_function(item)
