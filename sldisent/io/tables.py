"""Read and write tables: delimited text files and workbooks."""

import csv
import io
import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import webencodings
from rs_chardet import detect_rs_enc_name

from sldisent.errors import UserError, format_truncated_list
from sldisent.io.cell_errors import is_uncalculated_formula
from sldisent.io.documents import create_file_atomically
from sldisent.io.spreadsheets import SPREADSHEET_SUFFIXES, read_sheets

logger = logging.getLogger(__name__)

MAX_TABLE_BYTES = 256 << 20
_SEPARATORS = ",;\t|"
_MAX_HEADER_LINE = 100

type _NumberedLines = Iterator[tuple[int, list[str]]]  # The header comes first.


@dataclass(frozen=True)
class Row:
    """The cells of one row by column name, and its one-based `line` for error messages.

    A non-empty `error_message` marks a clip that its layout found to be unusable.
    `is_generated` marks a row that a layout built, as opposed to one read from a table.
    """

    line: int
    cells: dict[str, str]
    error_message: str = ""
    is_generated: bool = False


@dataclass(frozen=True)
class _HeaderMatcher:
    """Identifies a header row. See `read_table` for the fields."""

    key_columns: Sequence[str]
    expected_columns: Collection[str]

    def score_row(self, cells: Iterable[str]) -> int:
        """Return 0 for a non-header row, 2 for a header with an expected column, and else 1."""
        names = [name for name in map(normalise_column_name, cells) if name]
        if len(names) < 2 or not any(name in self.key_columns for name in names):
            return 0
        return 2 if any(name in self.expected_columns for name in names) else 1

    def build_error(self, path: Path) -> UserError:
        return UserError(
            f"{path}: found no header row with a {self.key_columns[0]!r} column and at least one "
            f"more in the first {_MAX_HEADER_LINE} rows"
        )


def normalise_column_name(text: str) -> str:
    """Return the header cell `text`, case-folded and stripped of surrounding whitespace."""
    # Turkish capitalises "video" with a dotted I, which casefold leaves as two characters.
    return text.strip().replace("\u0130", "i").casefold()


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"{path}: no such table")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path}: a table may be at most {MAX_TABLE_BYTES >> 20} MiB")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return the text of the file at `path`. If `encoding` is None, it is detected."""
    _check_file(path)
    content = path.read_bytes()
    if encoding:
        try:
            return content.decode(encoding).lstrip("\ufeff")
        except (UnicodeError, LookupError):
            raise UserError(f"{path}: is not text in {encoding}; save it as CSV in UTF-8") from None
    # As in a browser, an unassigned byte becomes U+FFFD. ASL-LEX has some in its comment columns.
    text, codec = webencodings.decode(content, detect_rs_enc_name(content))
    if not codec.name.startswith("utf") and not text.isascii():
        words = (word for word in re.split(r"[\s,;/]", text) if not word.isascii())
        logger.warning(
            "Reading %s as %s. If these are misspelt, pass --encoding: %s",
            path,
            codec.codec_info.name,
            format_truncated_list(dict.fromkeys(words)),
        )
    return text.lstrip("\ufeff")


def read_table(
    path: Path,
    key_column: str | Sequence[str],
    encoding: str | None = None,
    header: Sequence[str] = (),
    expected_columns: Collection[str] = (),
) -> list[Row]:
    """Return the non-empty rows below the header. Cells stay text, including `007` and `None`.

    Args:
        path: A delimited text file or a workbook.
        key_column: A column name, or several alternatives. The header is the first row with one.
        encoding: The encoding of a text file, or None to detect it.
        header: The column names of a text file that has no header row.
        expected_columns: A row that also has one of these is preferred as the header, so that a
            line such as "File: corpus.xlsx" above the table is skipped.
    """
    key_columns = [key_column] if isinstance(key_column, str) else key_column
    matcher = _HeaderMatcher(key_columns, expected_columns)
    is_workbook = path.suffix.lower() in SPREADSHEET_SUFFIXES
    if is_workbook:
        lines = _read_workbook_lines(path, matcher)
    else:
        lines = _read_text_lines(path, matcher, encoding, header)
    header_line, header_cells = next(lines)
    if any(map(is_uncalculated_formula, header_cells)):
        raise UserError(f"{path}, row {header_line}: a column name is an uncalculated formula")
    names = [normalise_column_name(cell) for cell in header_cells]
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"{path}, row {header_line}: the column {duplicates[0]!r} appears twice")
    while not names[-1]:
        names.pop()
    rows = []
    for line, cells in lines:
        cells = [cell.strip() for cell in cells] + [""] * (len(names) - len(cells))
        if any(cells[len(names) :]) and not is_workbook:
            raise UserError(
                f"{path}, row {line}: has more cells than the header; put quotes around a cell "
                "that contains the separator"
            )
        cells = cells[: len(names)]
        if any(cells) and [normalise_column_name(cell) for cell in cells] != names:
            rows.append(Row(line, dict(zip(names, cells, strict=True))))
    return rows


def _read_workbook_lines(path: Path, matcher: _HeaderMatcher) -> _NumberedLines:
    _check_file(path)
    candidates = []
    for sheet in read_sheets(path, MAX_TABLE_BYTES):
        top_rows = [cells for _, cells in itertools.islice(sheet.iterate_rows(), _MAX_HEADER_LINE)]
        scores = [matcher.score_row(cells) for cells in top_rows]
        if any(scores):
            header_index = scores.index(max(scores))
            # A sheet that has only an alternative key column, such as "file", may be unrelated.
            has_primary_key = matcher.key_columns[0] in map(
                normalise_column_name, top_rows[header_index]
            )
            candidates.append((has_primary_key or max(scores) == 2, sheet, header_index))
    if not candidates:
        raise matcher.build_error(path)
    candidates = [candidate for candidate in candidates if candidate[0]] or candidates
    if len(candidates) > 1:
        titles = format_truncated_list(repr(sheet.title) for _, sheet, _ in candidates)
        raise UserError(
            f"{path}: the sheets {titles} each have a {matcher.key_columns[0]!r} column; "
            "join them, or hide all but one"
        )
    _, sheet, header_index = candidates[0]
    return itertools.islice(sheet.iterate_rows(), header_index, None)


def _read_text_lines(
    path: Path, matcher: _HeaderMatcher, encoding: str | None, header: Sequence[str]
) -> _NumberedLines:
    text = read_text(path, encoding)
    if "\0" in text:
        raise UserError(
            f"{path}: contains NUL characters; save it as CSV in UTF-8, or pass --encoding, such "
            "as utf-16-le"
        )
    lines = list(io.StringIO(text, newline=None))
    scores: dict[tuple[int, str], int] = {}
    for (index, line), separator in itertools.product(
        enumerate(lines[:_MAX_HEADER_LINE]), _SEPARATORS
    ):
        cells = [cell.strip().strip('"') for cell in line.split(separator)]
        scores[index, separator] = len(cells) > 1 if header else matcher.score_row(cells)
    if not any(scores.values()):
        raise UserError(f"{path}: has no rows") if header else matcher.build_error(path)
    offset, separator = max(scores, key=scores.__getitem__)
    if header:
        yield 0, list(header)
    reader = csv.reader(lines[offset:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield offset + reader.line_num, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, row {offset + reader.line_num}: unbalanced quotes ({error})"
        ) from None


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` to `path` as UTF-8 with a byte-order mark, escaping formula-like cells."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r\n]", cell)
        return f"'{cell}" if is_formula else cell

    with (
        create_file_atomically(path) as temporary_path,
        temporary_path.open(
            "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
        ) as file,
    ):
        # Quoted, or a spreadsheet that splits at semicolons would start a cell inside a label.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(escape_formula, row) for row in rows)


def normalise_text(cell: str) -> str:
    """Return `cell` in Unicode NFC form, with whitespace collapsed to single spaces."""
    return " ".join(unicodedata.normalize("NFC", cell).split())
