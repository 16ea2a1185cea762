"""The release's split files, and the class names that its checkpoints do not store."""

import json
import logging
import re
from collections import Counter
from pathlib import Path
from typing import Any

from sldisent.errors import UserError, format_truncated_list
from sldisent.io.pickles import read_pickle
from sldisent.io.tables import read_table, read_text

logger = logging.getLogger(__name__)

_MSASL_START = ["hello", "nice", "teacher"]
_WLASL_START = ["book", "drink", "computer"]


def read_split(path: Path, class_count: int) -> list[dict[str, Any]]:
    """Load the clips of the split pickle `path`, filtered by a sibling `<class_count>.json`."""
    items = read_pickle(path)
    fields = {"name", "label", "seq_len", "video_file"}
    if not isinstance(items, list) or not all(
        isinstance(item, dict) and fields <= set(item) for item in items
    ):
        raise UserError(f"{path}: is not a list of clips with {', '.join(sorted(fields))}")
    items = [item for item in items if "augmentation" not in str(item["video_file"])]
    if not (subset := path.with_name(f"{class_count}.json")).is_file():
        return items
    names = set(_read_json(subset))
    return [item for item in items if str(item["name"]) in names]


def read_vocabulary(path: Path, class_count: int) -> list[str]:
    """Load `class_count` names from `path`, sorted by code point except for MS-ASL."""
    names = _read_names(path, class_count)
    if names[:3] in (_MSASL_START, _WLASL_START):  # Their subsets are the lists' first entries.
        names = names[:class_count]
    if len(names) != class_count:
        raise UserError(
            f"{path}: has {len(names)} names, but the checkpoint has {class_count} classes"
        )
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"{path}: has these names more than once: {format_truncated_list(repeated)}"
        )
    ordered = names if names[:3] == _MSASL_START else sorted(names)
    logger.info("The classes, in the release's order, are %s", format_truncated_list(ordered, 3))
    return ordered


def _read_names(path: Path, class_count: int) -> list[str]:
    if path.suffix.lower() == ".pkl":
        items = read_split(path, class_count)
        if any(
            re.search("ms.?asl", f"{path.resolve().parent.name} {item['video_file']}", re.I)
            for item in items
        ):
            raise UserError(f"{path}: does not give MS-ASL's class order; pass MSASL_classes.json")
        return sorted({str(item["label"]) for item in items})
    if path.suffix.lower() in (".csv", ".tsv"):
        return list(
            dict.fromkeys(filter(None, (row.cells["gloss"] for row in read_table(path, "gloss"))))
        )
    if path.suffix.lower() == ".json":
        content = _read_json(path)
        names: list[Any] = [
            item.get("gloss") if isinstance(item, dict) else item for item in content
        ]
        if isinstance(content, dict) or not all(isinstance(name, str) for name in names):
            raise UserError(f"{path}: is not a list of names, or of objects with a gloss")
        return names
    lines = [line.strip() for line in read_text(path).splitlines()]
    return [re.sub(r"^\d+\t", "", line) for line in lines if line]


def _read_json(path: Path) -> list | dict:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: is not JSON ({error})") from None
    if not isinstance(content, list | dict):
        raise UserError(f"{path}: holds neither a list nor an object")
    return content
