"""Path resolution for the user's files, and the package's cache directory."""

import os
import re
import unicodedata
from collections.abc import Container
from pathlib import Path, PureWindowsPath

import platformdirs


def list_files(directory: Path, suffixes: Container[str] | None = None) -> list[Path]:
    """List the non-hidden files under `directory`, sorted. Symlinks are followed once."""
    files = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if suffixes is None or file.suffix.lower() in suffixes)


def get_cache_directory() -> Path:
    """Return the cache directory, which may be deleted whenever no command is running.

    It can hold personal data: an interrupted extraction leaves its keypoints there to resume from.
    """
    return Path(os.environ.get("SLDISENT_CACHE") or platformdirs.user_cache_path("sldisent"))


def get_base_directory(source: Path) -> Path:
    """Return the base directory of relative paths in `source`, a manifest or a directory."""
    return source if source.is_dir() else source.parent


def resolve_cell_path(source: Path, cell: str) -> Path:
    """Resolve the path in `cell` against `source`, in either Unicode normalisation form.

    For a path with a Windows drive, the longest suffix that exists is used.
    """
    parts = PureWindowsPath(cell).parts
    root = get_base_directory(source)
    path_suffixes = ["/".join(parts[start:]) for start in range(1, len(parts))]
    names = [cell, *(path_suffixes if re.match("[A-Za-z]:/", cell) else [])]
    paths = (
        root / variant
        for name in names
        for variant in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    )
    return next((path for path in paths if os.path.exists(path)), root / cell)  # noqa: PTH110
