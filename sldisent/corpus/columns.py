"""Map the column names of a manifest to the standard fields: video, signer, start and so on."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sldisent.errors import UserError, format_truncated_list
from sldisent.io.tables import Row, normalise_column_name

FIELDS = ("video", "keypoints", "signer", "split", "start", "end")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "": "",
}

_FILE_WORDS = ("file", "filename", "file name", "filepath", "file path", "path")
_VIDEO_NAMES = (
    *("video", "videos", "video name"),
    *(f"{noun} {word}" for noun in ("video", "clip", "media") for word in _FILE_WORDS),
)
_KEYPOINT_NAMES = (
    *("keypoints", "keypoint"),
    *(f"{noun} {word}" for noun in ("keypoints", "keypoint", "pose") for word in _FILE_WORDS),
)
_GENERIC_FILE_NAMES = (*_FILE_WORDS, "clip", "media", "recording")
# A manifest's header has at least one of these.
KEY_COLUMNS = tuple(
    dict.fromkeys(
        name.replace(" ", separator)
        for name in (*_VIDEO_NAMES, *_KEYPOINT_NAMES, *_GENERIC_FILE_NAMES)
        for separator in (" ", "_", "-", ".", "")
    )
)

_UNIT = r"(?:in)?(?P<unit>s|secs?|seconds?|ssmsec|(?:hh)?mmss(?:ms|mmm)?|ms|msecs?|milliseconds?)"
_MILLISECOND_UNIT = re.compile("ms|msecs?|milliseconds?")
# Names whose meaning is certain, without spaces and punctuation. Earlier patterns take precedence.
_ALIASES = {
    "keypoints": ["|".join(_KEYPOINT_NAMES).replace(" ", "")],
    "video": [
        "|".join(_VIDEO_NAMES).replace(" ", ""),
        "|".join(_GENERIC_FILE_NAMES).replace(" ", ""),
    ],
    "signer": ["(signer|participant|informant)(id|name|code|no|number)?", "(subject|speaker)id"],
    "split": ["(data|dataset)?(split|subset)(name)?"],
    "start": [rf"(?:time|t)?(?P<word>start|begin|onset)(?:time)?(?:{_UNIT})?"],
    "end": [
        rf"(?:time|t)?(?P<word>end|stop)(?:time)?(?:{_UNIT})?",
        rf"(?P<word>offset)(?:time)?(?:{_UNIT})?",
    ],
    "duration": [rf"(?P<word>duration|dur)(?:{_UNIT})?"],
}
# Words that suggest a field. If the field has no column, a column with such a word is an error.
_AMBIGUOUS_NAMES = {
    "keypoints": "key ?point",
    "signer": r"signer|participant|informant|(subj(ect)?|speaker|performer|actor|person|user)"
    r"( ?(id|name|no))?$",
    "split": "split|subset$",
    "start": r"start|begin|onset|(first|from) ?frame|^(from|in|t ?0|time ?(stamp|code)?)( m?s)?$"
    r"|(sign|clip|gloss|segment)(start|begin|onset)|frame(start|begin)|(time|tc) in$|^in ?point",
    "end": r"end(?![a-z])|end(time|frame)|stop|offset|finish|(last|to) ?frame|^(to|out)( m?s)?$"
    r"|(sign|clip|gloss|segment|frame)(end|offset)|(time|tc) out$|^out ?point",
}
_IDENTIFIER_NAME = re.compile(r"(^| )(id|idx|index|no|nr|number|row|take|unnamed)\b|id$|^$")
# A calendar date, or a Unix time in seconds or milliseconds.
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d{4}|1\d{9}(\d{3})?\b")
_TIME = re.compile(r"[#=]|(\W|PT|f|frame)*\d", re.IGNORECASE)  # Includes errors and formulas.
_KEYPOINT_FILE = re.compile(r".*\.(npy|npz|pose|parquet)", re.IGNORECASE)


@dataclass(frozen=True)
class ColumnMapping:
    """The column of each field that has one. "duration" is present only in place of "end"."""

    columns: dict[str, str]
    units_per_second: dict[str, int]

    def get_cell(self, row: Row, field: str) -> str:
        """Return the cell of `row` for `field`, or "" if `field` has no column."""
        return row.cells.get(self.columns[field], "") if field in self.columns else ""


def resolve_columns(
    rows: Sequence[Row], names: Sequence[str], label_columns: Collection[str]
) -> ColumnMapping:
    """Map each field to one of `names`, by its standard name or by an unambiguous alias.

    Raises:
        UserError: A column other than `label_columns` may hold a field that has no column.
    """
    columns = {field: field for field in FIELDS if field in names}
    unused = [name for name in names if name not in columns and name not in label_columns]
    values = {name: {row.cells.get(name, "") for row in rows} - {""} for name in unused}
    for field in _ALIASES:
        if field not in columns and (name := _find_alias(field, values, columns)):
            columns[field] = name
            del values[name]
    if "video" not in columns and "keypoints" not in columns:
        raise UserError(
            "has no 'video' or 'keypoints' column; its columns are "
            f"{format_truncated_list(names, 20)}"
        )
    mapping = ColumnMapping(columns, _resolve_time_units(columns))
    _check_unused_columns(values, columns)
    if "end" not in columns and "duration" not in columns:
        _check_unrecognised_times(rows, values, mapping)
    return mapping


def _split_words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip()


def _match_alias(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, _split_words(name).replace(" ", ""))


def _has_split_values(cells: set[str]) -> bool:
    return bool(cells) and all(normalise_column_name(cell) in SPLIT_NAMES for cell in cells)


def _find_alias(field: str, values: dict[str, set[str]], columns: dict[str, str]) -> str | None:
    """Return the key of `values` that holds `field`, given the `columns` resolved so far."""
    if field == "duration" and ("end" in columns or "start" not in columns):
        return None
    for pattern in _ALIASES[field]:
        matches = {name: match for name in values if (match := _match_alias(pattern, name))}
        words = {match.groupdict().get("word", name) for name, match in matches.items()}
        # "offset" is an end time only as the counterpart of "onset".
        if words == {"offset"} and "onset" not in columns.get("start", ""):
            continue
        # ELAN exports one time in several units, so columns with the same word are equivalent.
        if len(words) > 1:
            raise UserError(
                f"has the columns {format_truncated_list(map(repr, matches))} but none named "
                f"{field!r}; rename the correct one to {field!r}"
            )
        if matches:
            return next(iter(matches))
    for name, cells in values.items():
        if field == "split" and name in ("set", "partition") and _has_split_values(cells):
            return name
        is_candidate = name in KEY_COLUMNS or re.match("pose|landmark|skeleton", name)
        if field == "keypoints" and is_candidate and any(map(_KEYPOINT_FILE.fullmatch, cells)):
            return name
    return None


def _resolve_time_units(columns: dict[str, str]) -> dict[str, int]:
    """Return the units per second of each time field. A column without a unit is in seconds."""
    units = {
        field: match["unit"] or ""
        for field in ("start", "end", "duration")
        for pattern in _ALIASES[field]
        if (match := _match_alias(pattern, columns.get(field, "")))
    }
    in_milliseconds = [field for field, unit in units.items() if _MILLISECOND_UNIT.fullmatch(unit)]
    without_unit = [field for field, unit in units.items() if not unit]
    if in_milliseconds and without_unit:
        raise UserError(
            f"the column {columns[in_milliseconds[0]]!r} is in milliseconds, but "
            f"{columns[without_unit[0]]!r} names no unit; append (ms) or (s) to its name"
        )
    return {field: 1000 if field in in_milliseconds else 1 for field in units}


def _check_unused_columns(values: dict[str, set[str]], columns: dict[str, str]) -> None:
    """Raise `UserError` if ignoring a key of `values` could change the clips or the splits."""
    for field, pattern in _AMBIGUOUS_NAMES.items():
        if field in columns or (field == "end" and "duration" in columns):
            continue
        for name, cells in values.items():
            if not any(_is_plausible_value(field, cell) for cell in cells):
                continue
            words = _split_words(name)
            # One bound with a length or a frame count defines the other bound.
            implies_bound = (
                field in ("start", "end")
                and ("start" in columns or "end" in columns)
                and re.search(r"\b(dur|len|frames)", words)
            )
            if (
                re.search(rf"(?<![a-z])({pattern})", words)
                or implies_bound
                or (
                    field == "split"
                    and _has_split_values({c for c in cells if c.casefold() != "valid"})
                )
            ):
                unit = ", with values in seconds," if field in ("start", "end") else ""
                raise UserError(
                    f"has a column {name!r} but none named {field!r}. "
                    f"Rename it{unit} if that is what it holds, or else remove it"
                )


def _is_plausible_value(field: str, cell: str) -> bool:
    """Return whether `cell` could be a value of `field`, in any unit or notation."""
    is_time_field = field in ("start", "end")
    return not _DATE.match(cell) and (not is_time_field or bool(_TIME.match(cell)))


def _check_unrecognised_times(
    rows: Sequence[Row], values: dict[str, set[str]], mapping: ColumnMapping
) -> None:
    """Raise `UserError` if a numeric key of `values` differs between rows of one recording."""
    for name, cells in values.items():
        is_numeric = all(re.fullmatch(r"\d[\d:;.,]*", cell) for cell in cells)
        if not is_numeric or _IDENTIFIER_NAME.search(_split_words(name)):
            continue
        cells_by_file: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            file = mapping.get_cell(row, "video") or mapping.get_cell(row, "keypoints")
            cells_by_file[file].add(row.cells.get(name, ""))
            if file and len(cells_by_file[file]) > 1:
                missing = "'end' column" if "start" in mapping.columns else "'start' and 'end'"
                raise UserError(
                    f"lists {file} in several rows that differ in the column {name!r}, but has no "
                    f"{missing}. If {name!r} holds times, rename it; otherwise remove it"
                )
