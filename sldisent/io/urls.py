"""The mapping between gs:// URLs and their working copies in the cache directory."""

import os
import re
from os import PathLike
from pathlib import Path

from sldisent.errors import UserError
from sldisent.io.files import get_cache_directory


def parse_url(location: str | PathLike) -> str | None:
    """Return `location` as a normalised gs:// URL, or None if it is a local path."""
    match = re.fullmatch("gs:(?:/+(.*))?", os.fspath(location), re.DOTALL)  # `Path` merges slashes.
    if not match:
        return None
    parts = Path(match[1] or "").parts
    if not parts or ".." in parts:
        raise UserError(f"{location}: expected gs://BUCKET/DIRECTORY, without '..'")
    return "gs://" + "/".join(parts)


def check_local_path(path: str | PathLike) -> None:
    """Raise `UserError` if `path` is a URL."""
    if url := parse_url(path):
        raise UserError(
            f"{url}: must be a local path; only stores, runs and sweeps can be at gs://"
        )


def get_working_copy_path(url: str) -> Path:
    """Return the local directory that mirrors `url`."""
    parts = url.removeprefix("gs://").split("/")
    # With the depth as a prefix, no working copy contains another.
    return _get_working_copy_root().joinpath(str(len(parts)), *parts)


def restore_urls(text: str) -> str:
    """Replace each path of a working copy in `text` with its URL."""
    return re.sub(rf"{re.escape(str(_get_working_copy_root()))}/\d+/", "gs://", text)


def get_absolute_location(path: Path) -> str:
    """Return the URL of `path` if it is in a working copy, and otherwise its absolute path."""
    return restore_urls(str(path.resolve()))


def _get_working_copy_root() -> Path:
    return get_cache_directory().resolve() / "gs"
