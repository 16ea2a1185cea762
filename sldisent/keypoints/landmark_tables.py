"""MediaPipe Holistic landmarks in Parquet and CSV tables, in long or wide form."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from sldisent.errors import UserError, format_truncated_list
from sldisent.keypoints import holistic
from sldisent.keypoints.holistic import POINT_COUNTS, Landmarks

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv")
_MAX_FRAME_STRIDE = 30  # A larger mean step between frame numbers indicates timestamps.
_PART_PATTERNS = {
    "left_hand": "left_?hand|hand_?left|lh|l_?hand|hand_l",
    "right_hand": "right_?hand|hand_?right|rh|r_?hand|hand_r",
    "pose": "pose|body",
    "face": "face(?:_?mesh)?",
}
_VALUE_INDICES = {"x": 0, "y": 1, "z": 2, "visibility": 3, "vis": 3, "v": 3}
_FRAME_COLUMN = "frame(_?(index|idx|id|number|num|no))?"
_PART_COLUMN = "((landmark|body)_?)?(type|part)|component"
_POINT_COLUMN = "(landmark|point|keypoint)(_?(index|idx|id|name))?"
_METADATA_COLUMN = (
    f"{_FRAME_COLUMN}|unnamed_0|index|index_level_0|time.*|label|class|width|height|fps|"
)
_POSE_NAMES = {"nose": 0} | {
    f"{side}_{name}": index
    for name, indices in {
        "eye": (2, 5),
        "ear": (7, 8),
        "shoulder": (11, 12),
        "elbow": (13, 14),
        "wrist": (15, 16),
        "hip": (23, 24),
        "knee": (25, 26),
        "ankle": (27, 28),
    }.items()
    for side, index in zip(("left", "right"), indices, strict=True)
}
_HAND_NAMES = [
    "wrist",
    *(f"thumb_{joint}" for joint in ("cmc", "mcp", "ip", "tip")),
    *(
        f"{finger}_{joint}"
        for finger in ("index_finger", "middle_finger", "ring_finger", "pinky")
        for joint in ("mcp", "pip", "dip", "tip")
    ),
]


def read_landmark_table(path: Path) -> tuple[Landmarks, dict[str, float]]:
    """Return the landmarks in `path`, and its `width`, `height` and `fps` columns, if any."""
    import pyarrow as pa

    try:
        table = _read_table(path)
        if not table.num_rows:
            raise UserError("has no rows")
        table = table.rename_columns(list(map(_normalise_name, table.column_names)))
        metadata = {
            name: float(table[name][0].as_py())
            for name in ("width", "height", "fps")
            if name in table.column_names
        }
        is_long = {"x", "y"} <= set(table.column_names)
        return _parse_long_table(table) if is_long else _parse_wide_table(table), metadata
    except UserError:
        raise
    except (pa.ArrowException, ValueError, TypeError, KeyError) as error:
        raise UserError(f"cannot be read as a table of landmarks ({str(error)[:200]})") from None


def parse_part_name(name: str) -> str | None:
    """Return the Holistic part that `name` denotes, as "left_hand" for "LEFT_HAND_LANDMARKS"."""
    name = re.sub("_?(landmarks?|keypoints)$", "", _normalise_name(name))
    parts = (part for part, pattern in _PART_PATTERNS.items() if re.fullmatch(pattern, name))
    return next(parts, None)


def _normalise_name(name: str) -> str:
    return "_".join(re.findall("[a-z]+|[0-9]+", name.lower()))


def _read_table(path: Path) -> "pa.Table":
    from pyarrow import csv, parquet

    with path.open("rb") as file:
        if path.suffix.lower() == ".parquet":
            return parquet.ParquetFile(file).read(use_threads=False)
        header = file.readline(1 << 20)
        delimiter = max(",;\t", key=lambda character: header.count(character.encode()))
        has_decimal_comma = delimiter != "," and b"," in file.read(1 << 16)
        # The header of an unnamed matrix is absent, or consists of increasing column numbers.
        is_data_row = re.fullmatch(rb"(?i:[-+.,;\s\de]|nan)*", header) and not re.search(
            rb"0\W1\W2\W3\W", header[:12]
        )
        file.seek(0)
        return csv.read_csv(
            file,
            csv.ReadOptions(use_threads=False, autogenerate_column_names=bool(is_data_row)),
            csv.ParseOptions(delimiter=delimiter),
            csv.ConvertOptions(decimal_point="," if has_decimal_comma else "."),
        )


def _find_column(table: "pa.Table", pattern: str) -> str | None:
    return next((name for name in table.column_names if re.fullmatch(pattern, name)), None)


def _read_numbers(table: "pa.Table", name: str) -> np.ndarray:
    return table[name].cast("float64").to_numpy()


def _read_frame_indices(table: "pa.Table") -> Int[np.ndarray, " rows"]:
    """Return each row's frame, counted from the first. Without a column, rows are frames."""
    name = _find_column(table, _FRAME_COLUMN)
    if name is None:
        return np.arange(table.num_rows)
    numbers = _read_numbers(table, name)
    indices = numbers - numbers.min()
    if not (indices % 1 == 0).all() or indices.max() > _MAX_FRAME_STRIDE * len(np.unique(indices)):
        raise UserError(f"column {name!r} must hold consecutive frame numbers")
    return indices.astype(np.int64)


def _check_unique(keys: Int[np.ndarray, " rows"]) -> None:
    if len(np.unique(keys)) < len(keys):
        raise UserError(
            "has several rows for one landmark of one frame; save one table for each video and "
            "person"
        )


def _parse_point_index(part: str, name: str) -> int:
    """Return the index of the point `name` in `part`, or -1 for a name that is not used."""
    if name.isdigit():
        if int(name) >= POINT_COUNTS[part]:
            raise UserError(
                f"has {part} landmark {name}; expected indices from 0 to {POINT_COUNTS[part] - 1}"
            )
        return int(name)
    if part in holistic.HAND_PARTS:
        return _HAND_NAMES.index(name) if name in _HAND_NAMES else -1
    return _POSE_NAMES.get(name, -1) if part == "pose" else -1


def _allocate_part(frames: Int[np.ndarray, " rows"], point_count: int) -> np.ndarray:
    return np.full((frames.max() + 1, point_count, 4), np.nan, np.float32)


def _encode_column(table: "pa.Table", name: str) -> tuple[list[str], Int[np.ndarray, " rows"]]:
    """Return the distinct cells of column `name`, and each row's index into them."""
    encoded = table[name].cast("string").fill_null("").combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _parse_long_table(table: "pa.Table") -> Landmarks:
    """Parse a table with one row for each landmark of each frame."""
    part_column = _find_column(table, _PART_COLUMN)
    point_column = _find_column(table, _POINT_COLUMN) or _find_column(table, "index|idx|id")
    if not (part_column and point_column and _find_column(table, _FRAME_COLUMN)):
        raise UserError(
            f"has the columns {format_truncated_list(table.column_names, 10)}; a table with "
            "columns x and y also needs frame, type (pose, face, left_hand or right_hand) and "
            "landmark_index"
        )
    frames = _read_frame_indices(table)
    part_names, part_codes = _encode_column(table, part_column)
    point_names, point_codes = _encode_column(table, point_column)
    parts = {}
    for part_code, part_name in enumerate(part_names):
        if (part := parse_part_name(part_name)) is None:
            if "hand" in part_name.lower():
                raise UserError(f"has the type {part_name!r}; expected left_hand or right_hand")
            continue
        rows = np.flatnonzero(part_codes == part_code)
        codes, inverse = np.unique(point_codes[rows], return_inverse=True)
        names = (_normalise_name(point_names[code]) for code in codes)
        points = np.array([_parse_point_index(part, name) for name in names])[inverse]
        rows = rows[points >= 0]
        points = points[points >= 0]
        _check_unique(frames[rows] * POINT_COUNTS[part] + points)
        parts[part] = _allocate_part(frames, POINT_COUNTS[part])
        for name, value_index in _VALUE_INDICES.items():
            if name in table.column_names:
                parts[part][frames[rows], points, value_index] = _read_numbers(table, name)[rows]
    return parts


def _parse_wide_column(name: str) -> tuple[str, int, int] | None:
    """Return the (part, point index, value index) of a name such as x_pose_0 or nose_x."""
    words = [word for word in name.split("_") if word not in ("landmark", "landmarks", "lm")]
    value_names = [word for word in words if word in _VALUE_INDICES]
    if len(value_names) != 1 or "world" in words:
        return None
    words.remove(value_names[0])
    splits = [(parse_part_name("_".join(words[:end])), words[end:]) for end in (2, 1)]
    if words[:1] in (["left"], ["right"]) and "_".join(words[1:]) in _HAND_NAMES[1:]:
        splits.append((f"{words[0]}_hand", words[1:]))
    if "_".join(words) in _POSE_NAMES:
        splits.append(("pose", words))
    for part, point_words in splits:
        if part and (point := _parse_point_index(part, "_".join(point_words))) >= 0:
            return part, point, _VALUE_INDICES[value_names[0]]
    return None


def _parse_wide_table(table: "pa.Table") -> Landmarks:
    """Parse a table with one row for each frame."""
    frames = _read_frame_indices(table)
    _check_unique(frames)
    parts: dict[str, np.ndarray] = {}
    for name in table.column_names:
        if location := _parse_wide_column(name):
            part, point, value_index = location
            if part not in parts:
                parts[part] = _allocate_part(frames, POINT_COUNTS[part])
            parts[part][frames, point, value_index] = _read_numbers(table, name)
    if "pose" in parts and parts.keys() & holistic.HAND_PARTS:
        return parts
    names = [name for name in table.column_names if not re.fullmatch(_METADATA_COLUMN, name)]
    if not holistic.is_holistic_shape((len(frames), len(names))):
        raise UserError(
            f"has the columns {format_truncated_list(table.column_names)}; expected MediaPipe "
            "Holistic's pose and hands, in columns named like pose_0_x and left_hand_0_x, or in "
            "the columns frame, type, landmark_index, x and y"
        )
    matrix = np.full((frames.max() + 1, len(names)), np.nan, np.float32)
    for index, name in enumerate(names):
        matrix[frames, index] = _read_numbers(table, name)
    return holistic.split_parts(matrix)
