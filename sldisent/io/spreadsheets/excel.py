"""Readers for .xlsx and .xls workbooks. Libraries load lazily, since most tables are text."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

from sldisent.io.cell_errors import UNCALCULATED_FORMULA, normalise_error
from sldisent.io.spreadsheets.sheet import CellRange, Sheet, format_value

# Identifies a workbook written by xlwt, which stores "" as the result of every formula.
_XLWT_AUTHOR_RECORD = b"None".ljust(112)


def read_xlsx(path: Path) -> Iterator[Sheet]:
    """Yield the visible sheets of the .xlsx or .xlsm workbook at `path`."""
    from openpyxl.reader.excel import ExcelReader

    # Only the read-only mode does not allocate an object for each cell of a merged range.
    reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
    # openpyxl warns about styles and extensions that it does not support.
    with contextlib.closing(reader.archive), warnings.catch_warnings(action="ignore"):
        reader.read()
        workbook_xml = reader.archive.read(reader.parser.workbook_part_name)
        needs_calculation = bool(re.search(rb'fullCalcOnLoad="(1|true)"', workbook_xml))
        members = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
        for worksheet in reader.wb.worksheets:
            if worksheet.sheet_state == "visible":
                sheet = _read_values(worksheet)
                with reader.archive.open(members[sheet.title]) as file:
                    _apply_formulas_and_merges(sheet, file, needs_calculation)
                yield sheet


def _read_values(worksheet: Any) -> Sheet:
    sheet = Sheet(worksheet.title)
    worksheet.reset_dimensions()  # The declared dimensions can be wrong or include empty cells.
    cell_count = 0
    for row_index, row in enumerate(worksheet.iter_rows()):
        cell_count += len(row)
        sheet.check_cell_count(cell_count)
        for column_index, cell in enumerate(row):
            if cell.value is not None:
                text = format_value(cell.value, cell.number_format)
                if cell.data_type == "e":
                    text = normalise_error(text)
                sheet.set_cell(row_index, column_index, text)
    return sheet


def _apply_formulas_and_merges(sheet: Sheet, file: IO[bytes], needs_calculation: bool) -> None:
    """Apply what openpyxl's read-only mode omits: uncalculated formulas and merged ranges."""
    merged_ranges = []
    for _, element in ElementTree.iterparse(file):
        tag = element.tag.rpartition("}")[2]
        if tag == "c" and len(element) and element[0].tag.endswith("}f"):
            value = element.findtext("{*}v")
            is_empty_string = value == "" and element.get("t") == "str"
            # XlsxWriter stores 0 as each formula's result, and requests a calculation on load.
            is_placeholder = needs_calculation and value == "0"
            if is_placeholder or not (value or is_empty_string):
                sheet.fill_range(_parse_range(element.attrib["r"]), UNCALCULATED_FORMULA)
        elif tag == "mergeCell":
            merged_ranges.append(_parse_range(element.attrib["ref"]))
        elif tag == "row":
            element.clear()
    sheet.merge_ranges(merged_ranges)


def _parse_range(reference: str) -> CellRange:
    from openpyxl.utils import range_boundaries

    # A reference such as A:A or 1:1 has no bounds on one axis.
    min_column, min_row, max_column, max_row = range_boundaries(reference)
    rows = range((min_row or 1) - 1, max_row or 1 << 20)
    return CellRange(rows, range((min_column or 1) - 1, max_column or 1 << 14))


def read_xls(path: Path) -> Iterator[Sheet]:
    """Yield the visible sheets of the Excel 97-2003 workbook at `path`."""
    import xlrd

    content = path.read_bytes()
    book = xlrd.open_workbook(
        file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )
    empty_string_text = UNCALCULATED_FORMULA if _XLWT_AUTHOR_RECORD in content else ""
    for worksheet in book.sheets():
        if worksheet.visibility == 0:
            sheet = Sheet(worksheet.name)
            for row_index, row in enumerate(worksheet.get_rows()):
                for column_index, cell in enumerate(row):
                    text = _format_xls_cell(cell, book)
                    if cell.ctype == xlrd.XL_CELL_TEXT and not text:
                        text = empty_string_text
                    sheet.set_cell(row_index, column_index, text)
            sheet.merge_ranges(
                CellRange(range(*bounds[:2]), range(*bounds[2:]))
                for bounds in worksheet.merged_cells
            )
            yield sheet


def _format_xls_cell(cell: Any, book: Any) -> str:
    import xlrd
    from openpyxl.utils.datetime import from_excel

    if cell.ctype == xlrd.XL_CELL_ERROR:
        return normalise_error(xlrd.error_text_from_code.get(cell.value, ""))
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return format_value(bool(cell.value), "")
    if cell.ctype not in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
        return cell.value
    number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
    value = cell.value
    if cell.ctype == xlrd.XL_CELL_DATE:
        is_time = value < 1
        value = from_excel(value) if is_time else xlrd.xldate_as_datetime(value, book.datemode)
    return format_value(value, number_format)
