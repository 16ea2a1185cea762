"""Thread-local state of a worker thread: its CPU count and its cancellation events."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

_thread_state = threading.local()


@contextmanager
def wrap_worker_function(
    function: Callable[[Any], Any], cpus_per_worker: int
) -> Iterator[Callable[[Any], Any]]:
    """Wrap `function` for worker threads. Leaving the block cancels the calls in progress.

    If the calling thread is itself a worker, its cancellation also cancels those calls.
    """
    cancel_event = threading.Event()
    cancel_events = (*_get_cancel_events(), cancel_event)

    def run_in_worker(item: Any) -> Any:
        _thread_state.cancel_events = cancel_events
        set_worker_cpu_count(cpus_per_worker)
        return function(item)

    try:
        yield run_in_worker
    finally:
        cancel_event.set()


def set_worker_cpu_count(cpu_count: int) -> None:
    """Allot `cpu_count` CPUs to this thread."""
    _thread_state.cpu_count = cpu_count


def get_worker_cpu_count() -> int:
    """Return the number of CPUs allotted to this thread; 0 if unlimited."""
    return getattr(_thread_state, "cpu_count", 0)


def raise_if_cancelled() -> None:
    """Raise CancelledError if this worker was cancelled. Long loops call it periodically."""
    if any(event.is_set() for event in _get_cancel_events()):
        raise CancelledError


def _get_cancel_events() -> tuple[threading.Event, ...]:
    return getattr(_thread_state, "cancel_events", ())
