"""Stores, runs and sweeps at gs:// URLs. For a local path, these functions transfer nothing.

An object store has no append, lock or atomic directory rename, and etils, ArrayRecord and
TensorStore each have their own client. All other code therefore uses a local working copy.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from sldisent.io.urls import get_absolute_location, parse_url

if TYPE_CHECKING:
    from sldisent.io.working_copy import WorkingCopy

_writable_copies: list["WorkingCopy"] = []


def fetch_directory(location: str | PathLike) -> Path:
    """Return `location` if it is a local path, and otherwise its up-to-date working copy."""
    if not (url := parse_url(location)):
        return Path(location)
    from sldisent.io.working_copy import WorkingCopy

    working_copy = WorkingCopy(url)
    working_copy.download_changes()
    return working_copy.directory


@contextmanager
def open_output_directory(location: str | PathLike) -> Iterator[Path]:
    """Yield `fetch_directory(location)`, and upload its changes if the block succeeds.

    The path of a working copy, such as `Store.path`, is equivalent to its URL.
    """
    url = parse_url(location) or parse_url(get_absolute_location(Path(location)))
    if not url or _find_writable_copy(Path(location)):
        yield Path(location)
        return
    from sldisent.io.working_copy import WorkingCopy

    working_copy = WorkingCopy(url)
    with working_copy.lock_for_writing():
        _writable_copies.append(working_copy)
        try:
            yield working_copy.directory
            working_copy.upload_changes()
        finally:
            _writable_copies.remove(working_copy)


def upload_changes(path: Path) -> None:
    """Upload the changes in the `open_output_directory` that contains `path`, if there is one."""
    if working_copy := _find_writable_copy(path):
        working_copy.upload_changes()


def _find_writable_copy(path: Path) -> "WorkingCopy | None":
    return next((copy for copy in _writable_copies if path.is_relative_to(copy.directory)), None)


def accept_output_url[**P, R](parameter_name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that passes the argument `parameter_name` to `open_output_directory`."""

    def wrap_function(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            bound = inspect.signature(function).bind(*args, **kwargs)
            with open_output_directory(bound.arguments[parameter_name]) as directory:
                bound.arguments[parameter_name] = directory
                return function(*bound.args, **bound.kwargs)

        return call_function

    return wrap_function
