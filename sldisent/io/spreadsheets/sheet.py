"""A sparse worksheet, and the conversion of typed cell values to text."""

import bisect
import datetime
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sldisent.errors import UserError

MAX_CELL_COUNT = 20_000_000


class CellRange(NamedTuple):
    """Zero-based indices of a rectangle of cells."""

    rows: range
    columns: range


@dataclass
class Sheet:
    """The non-empty cells of a worksheet, by zero-based row index and column index."""

    title: str
    rows: dict[int, dict[int, str]] = field(default_factory=dict)
    height: int = 0
    width: int = 0

    def check_cell_count(self, cell_count: int) -> None:
        """Raise `UserError` if `cell_count` exceeds `MAX_CELL_COUNT`."""
        if cell_count > MAX_CELL_COUNT:
            raise UserError(f"the sheet {self.title!r} spans more than {MAX_CELL_COUNT:,} cells")

    def fill_range(self, cells: CellRange, text: str) -> None:
        """Set each of `cells` to `text`, unless `text` is empty."""
        if not text:
            return
        self.height = max(self.height, cells.rows.stop)
        self.width = max(self.width, cells.columns.stop)
        self.check_cell_count(self.height * self.width)
        for row_index in cells.rows:
            self.rows.setdefault(row_index, {}).update(dict.fromkeys(cells.columns, text))

    def set_cell(self, row_index: int, column_index: int, text: str) -> None:
        """Set one cell to `text`, unless `text` is empty."""
        cell = CellRange(range(row_index, row_index + 1), range(column_index, column_index + 1))
        self.fill_range(cell, text)

    def merge_ranges(self, merged_ranges: Iterable[CellRange]) -> None:
        """Copy each range's top-left value down its first column, and clear its other cells.

        Only non-empty rows are visited, so the cost does not depend on the height of a range.
        """
        row_indices = sorted(self.rows)
        for rows, columns in merged_ranges:
            text = self.rows.get(rows.start, {}).get(columns.start, "")
            start = bisect.bisect_left(row_indices, rows.start)
            stop = bisect.bisect_left(row_indices, rows.stop)
            for row_index in row_indices[start:stop]:
                row = self.rows[row_index]
                for column_index in [index for index in row if index in columns]:
                    del row[column_index]
                if text:
                    row[columns.start] = text

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the one-based number and the cells of each non-empty row."""
        for row_index, row in sorted(self.rows.items()):
            width = max(row, default=-1) + 1
            yield row_index + 1, [row.get(index, "") for index in range(width)]


def format_value(value: object, number_format: str) -> str:
    """Return `value` as text, at full precision.

    `number_format` is an Excel format code. It affects only leading zeros and times.
    """
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        # A spreadsheet stores 007 as the number 7 with the format 000.
        digit_count = len(number_format) if re.fullmatch("0+", number_format) else 0
        return str(int(value)).zfill(digit_count)
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta) and value >= datetime.timedelta(0):
        minutes, seconds = divmod(value.total_seconds(), 60)
        text = f"{int(minutes // 60)}:{int(minutes % 60):02}"
        # A spreadsheet stores the input 1:23 as 1 h 23 min, with a format that has no seconds.
        if not seconds and "s" not in number_format.lower():
            return text
        return f"{text}:{seconds:09.6f}".rstrip("0").rstrip(".")
    return str(value)
