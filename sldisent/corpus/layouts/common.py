"""Utilities for the layout readers."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sldisent.errors import UserError
from sldisent.io.cell_errors import is_error_value, is_uncalculated_formula
from sldisent.io.files import get_base_directory, list_files
from sldisent.io.tables import read_text
from sldisent.io.video import VIDEO_SUFFIXES

type Cells = dict[str, str]  # One row of a manifest.
# The key under which a layout reports why a clip is unusable. It becomes `Row.error_message`.
ERROR_KEY = "<error>"


def find_matching_files(source: Path, pattern: str) -> list[Path]:
    """Return the files named like `pattern`: `source`, or files at most two levels below it."""
    paths = sorted([*source.glob("*"), *source.glob("*/*")]) if source.is_dir() else [source]
    matches = [path for path in paths if re.fullmatch(pattern, path.name, re.IGNORECASE)]
    visible = [path for path in matches if not path.name.startswith(".")]
    top_level_names = {path.name for path in visible if path.parent == source}
    return [path for path in visible if path.parent == source or path.name not in top_level_names]


def get_relative_path(path: Path, source: Path) -> str:
    """Return `path` as a POSIX path relative to the root directory of `source`."""
    return Path(os.path.relpath(path, get_base_directory(source))).as_posix()


def index_videos_by_name(source: Path) -> dict[str, str]:
    """Map "stem" and "parent/stem" to the path of the shallowest such video under `source`."""
    videos = sorted(
        list_files(get_base_directory(source), VIDEO_SUFFIXES), key=lambda p: -len(p.parts)
    )
    return {
        name: get_relative_path(video, source)
        for video in videos
        for name in (video.stem, f"{video.parent.name}/{video.stem}")
    }


def disambiguate_class_names(names: Mapping[str, str]) -> dict[str, str]:
    """Return `names`, keyed by class number, with the number appended to each duplicate name."""
    counts = Counter(names.values())
    # An invalid name stays unchanged, so that manifest validation rejects it.
    return {
        key: name
        if counts[name] == 1 or is_error_value(name) or is_uncalculated_formula(name)
        else f"{name} {key}"
        for key, name in names.items()
    }


def read_json(path: Path) -> Any:
    """Parse the UTF-8 JSON file at `path`. Call this within `wrap_format_errors`."""
    return json.loads(read_text(path, "utf-8"))


@contextmanager
def wrap_format_errors(path: Path, corpus: str) -> Iterator[None]:
    """Convert an exception from a missing or malformed field to a `UserError` naming `path`."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path}: is not as {corpus} publishes it: {cause}") from None
