"""A streaming reader for OpenDocument spreadsheets (ODF 1.3, part 3, section 9)."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from sldisent.io.cell_errors import UNCALCULATED_FORMULA, is_error_value, normalise_error
from sldisent.io.spreadsheets.sheet import CellRange, Sheet, format_value

_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_LIBREOFFICE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_WHITESPACE_TAGS = {f"{_TEXT}s": " ", f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}
_ISO_DURATION = re.compile(r"P(?:(\d+)D)?T(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")


def read_ods(path: Path) -> Iterator[Sheet]:
    """Yield the visible sheets of the .ods workbook at `path`."""
    hidden_styles = set()
    sheet = Sheet("")
    merged_ranges: list[CellRange] = []
    rows = range(0)
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start":
                if element.tag == f"{_TABLE}table":
                    sheet = Sheet(element.get(f"{_TABLE}name", ""))
                    merged_ranges = []
                    rows = range(0)
            elif element.tag == f"{_STYLE}style":
                if any(child.get(f"{_TABLE}display") == "false" for child in element):
                    hidden_styles.add(element.attrib[f"{_STYLE}name"])
            elif element.tag == f"{_TABLE}table-row":
                rows = _get_range(element, "number-rows-repeated", rows.stop)
                merged_ranges += _read_row(element, rows, sheet)
                element.clear()
            elif element.tag == f"{_TABLE}table":
                sheet.merge_ranges(merged_ranges)
                if element.get(f"{_TABLE}style-name") not in hidden_styles:
                    yield sheet


def _get_range(element: Element, count_attribute: str, start: int) -> range:
    return range(start, start + int(element.get(_TABLE + count_attribute, 1)))


def _read_row(row: Element, rows: range, sheet: Sheet) -> list[CellRange]:
    """Write the cells of `row` to `rows` of `sheet`, and return its merged ranges."""
    merged_ranges = []
    columns = range(0)
    for cell in row:
        columns = _get_range(cell, "number-columns-repeated", columns.stop)
        sheet.fill_range(CellRange(rows, columns), _format_cell(cell))
        span = CellRange(
            _get_range(cell, "number-rows-spanned", rows.start),
            _get_range(cell, "number-columns-spanned", columns.start),
        )
        if len(span.rows) * len(span.columns) > 1:
            merged_ranges.append(span)
    return merged_ranges


def _format_cell(cell: Element) -> str:
    paragraphs = cell.findall(f"{_TEXT}p")
    text = "\n".join(map(_extract_text, paragraphs))
    if cell.get(f"{_LIBREOFFICE}value-type") == "error" or is_error_value(text):
        return normalise_error(text)
    if number := cell.get(f"{_OFFICE}value"):
        has_leading_zeros = re.fullmatch(r"0\d+", text)
        return format_value(float(number), "0" * len(text) if has_leading_zeros else "")
    if match := _ISO_DURATION.fullmatch(cell.get(f"{_OFFICE}time-value", "")):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        duration = datetime.timedelta(days, seconds, hours=hours, minutes=minutes)
        shows_minutes_last = re.fullmatch(rf"0*{hours:.0f}:{minutes:02.0f}", text)
        return format_value(duration, "h:mm" if shows_minutes_last else "h:mm:ss")
    if boolean := cell.get(f"{_OFFICE}boolean-value"):
        return boolean.upper()
    text = text or cell.get(f"{_OFFICE}string-value") or cell.get(f"{_OFFICE}date-value", "")
    has_result = text or paragraphs or f"{_OFFICE}string-value" in cell.attrib
    return UNCALCULATED_FORMULA if cell.get(f"{_TABLE}formula") and not has_result else text


def _extract_text(element: Element) -> str:
    if element.tag in _WHITESPACE_TAGS:
        return _WHITESPACE_TAGS[element.tag] * min(int(element.get(f"{_TEXT}c", 1)), 255)
    children = (_extract_text(child) + (child.tail or "") for child in element)
    return (element.text or "") + "".join(children)
