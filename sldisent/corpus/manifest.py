"""Parse a manifest: a table with one row for each clip."""

import contextlib
import dataclasses
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sldisent.corpus.columns import KEY_COLUMNS, SPLIT_NAMES, ColumnMapping, resolve_columns
from sldisent.corpus.times import parse_seconds
from sldisent.data.entries import COMPONENTS, Entry, normalise_signer_name
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.cell_errors import is_error_value, is_uncalculated_formula
from sldisent.io.tables import Row, normalise_column_name, normalise_text, read_table

logger = logging.getLogger(__name__)

LABEL_COLUMNS = ("gloss", *COMPONENTS)


def read_manifest_rows(
    path: Path, encoding: str | None = None, label_requests: Sequence[str] = ()
) -> list[Row]:
    """Return the rows of the manifest at `path`. See `parse_request` for `label_requests`."""
    label_columns = [*LABEL_COLUMNS, *(parse_request(request)[1] for request in label_requests)]
    return read_table(path, KEY_COLUMNS, encoding, expected_columns=label_columns)


def parse_entries(
    rows: list[Row], path: Path, label_columns: Sequence[str], *, require_labels: bool = True
) -> list[Entry]:
    """Validate `rows` of the manifest at `path`, and return one entry for each.

    The entries have the standard heads and those in `label_columns`, if their columns exist.
    `Entry.video` is "" for a row that has keypoints and no video.
    """
    if not rows:
        raise UserError(f"{path}: has a header but no clips")
    names = list({name: None for row in rows for name in row.cells if name})
    heads = map_heads_to_columns(names, label_columns)
    if require_labels and not heads:
        raise UserError(
            f"{path}: has no label column. Name one of {', '.join(LABEL_COLUMNS)}, "
            f"or choose from its columns ({', '.join(names)}) with --labels"
        )
    try:
        mapping = resolve_columns(rows, names, heads.values())
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    for field, name in mapping.columns.items():
        if name != field:
            logger.info("Reading the column %r as the %s", name, field)
    used_columns = {*mapping.columns.values(), *heads.values()}
    if unused_columns := [name for name in names if name not in used_columns]:
        logger.info("Columns that are not used: %s", format_truncated_list(unused_columns, 10))

    entries = []
    signer_spellings: dict[str, str] = {}
    for row in rows:
        try:
            entry = _parse_entry(row, mapping, heads)
        except UserError as error:
            if not row.error_message:
                raise UserError(f"{path}, row {row.line}: {error}") from None
            entry = _parse_partial_entry(row, mapping, heads)
        signer = signer_spellings.setdefault(normalise_signer_name(entry.signer), entry.signer)
        entries.append(dataclasses.replace(entry, signer=signer))
    if not rows[0].is_generated:
        _check_empty_bounds(entries, path)
    return entries


def parse_request(request: str) -> tuple[str, str]:
    """Return the head and the column of a --labels `request`: COLUMN or HEAD=COLUMN."""
    head, _, column = request.partition("=")
    return normalise_column_name(head), normalise_column_name(column or head)


def map_heads_to_columns(columns: Sequence[str], requests: Sequence[str]) -> dict[str, str]:
    """Map each standard head and each head in `requests` to its column, if it is in `columns`."""
    requested = {head: column for head, column in map(parse_request, requests) if column in columns}
    sources = {name: name for name in LABEL_COLUMNS} | requested
    return {head: column for column in columns for head in sources if sources[head] == column}


def parse_label_cell(cell: str) -> list[str]:
    """Return the distinct labels in `cell`, which separates them with `|`, in sorted order."""
    return sorted({normalise_text(label) for label in cell.split("|")} - {""})


def check_calculated(cell: str, column: str) -> None:
    """Raise `UserError` if `cell` of `column` is a formula without a cached result."""
    if is_uncalculated_formula(cell):
        raise UserError(
            f"the {column} is a formula without a saved result; open the file in Excel or "
            "LibreOffice, recalculate it and save it, or replace the formula with its value"
        )


def _check_cell(cell: str, column: str) -> None:
    check_calculated(cell, column)
    if any(map(is_error_value, cell.split("|"))):
        raise UserError(f"the {column} is {cell}, a spreadsheet's error value; correct the cell")
    if "\n" in cell and re.search("[,;\t]", cell):
        raise UserError(f"the {column} spans several rows; check for a stray quote above")


def _parse_entry(row: Row, mapping: ColumnMapping, heads: dict[str, str]) -> Entry:
    if not mapping.get_cell(row, "video") and not mapping.get_cell(row, "keypoints"):
        file_field = "video" if "video" in mapping.columns else "keypoints"
        raise UserError(f"the {mapping.columns[file_field]} cell is empty")
    for column in (*mapping.columns.values(), *heads.values()):
        _check_cell(row.cells.get(column, ""), column)
    split = mapping.get_cell(row, "split")
    if normalise_column_name(split) not in SPLIT_NAMES:
        raise UserError(f"the split is {split!r}, not train, val or test")
    start, end = _parse_interval(row, mapping)
    return Entry(
        row=row.line,
        video=mapping.get_cell(row, "video").replace("\\", "/"),
        keypoints=mapping.get_cell(row, "keypoints").replace("\\", "/"),
        signer=normalise_text(mapping.get_cell(row, "signer")),
        split=SPLIT_NAMES[normalise_column_name(split)],
        start=start,
        end=end,
        labels={head: parse_label_cell(row.cells.get(name, "")) for head, name in heads.items()},
    )


def _parse_partial_entry(row: Row, mapping: ColumnMapping, heads: dict[str, str]) -> Entry:
    """Return an entry with only the valid cells of `row`, which has an `error_message`."""
    valid_cells = {"video": "-"}
    for column, cell in row.cells.items():
        with contextlib.suppress(UserError):
            _parse_entry(Row(row.line, valid_cells | {column: cell}), mapping, heads)
            valid_cells[column] = cell
    entry = _parse_entry(Row(row.line, valid_cells), mapping, heads)
    return dataclasses.replace(entry, video=row.cells.get("video", ""))


def _parse_interval(row: Row, mapping: ColumnMapping) -> tuple[float | None, float | None]:
    """Return the start and the end of `row` in seconds. None means the bound of the recording."""
    times = {
        field: parse_seconds(mapping.get_cell(row, field), mapping.columns[field], units_per_second)
        for field, units_per_second in mapping.units_per_second.items()
    }
    start = times.get("start")
    end = times.get("end")
    if (duration := times.get("duration")) is not None:
        end = round((start or 0) + duration, 9)
    if end is not None and end <= (start or 0):
        raise UserError(f"the end, {end:g} s, is not after the start, {start or 0:g} s")
    return start, end


def _check_empty_bounds(entries: list[Entry], path: Path) -> None:
    """Raise `UserError` if an empty start or end extends a clip over a clip of another sign."""
    entries_by_file: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        entries_by_file[entry.source_file].append(entry)
    for file, clips in entries_by_file.items():
        first = min(clips, key=lambda clip: clip.end or math.inf)
        last = max(clips, key=lambda clip: clip.start or 0)
        for clip in clips:
            covers_first = clip.start is None and (first.end or math.inf) < (clip.end or math.inf)
            covers_last = clip.end is None and (last.start or 0) > (clip.start or 0)
            for bound, other, covers in (
                ("start", first, covers_first),
                ("end", last, covers_last),
            ):
                if covers and other.labels != clip.labels:
                    raise UserError(
                        f"{path}, row {clip.row}: has no {bound} time, so its clip would include "
                        f"that of row {other.row} in {file}; enter the {bound} time"
                    )
