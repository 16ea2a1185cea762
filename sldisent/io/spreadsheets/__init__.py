"""Read Excel and OpenDocument workbooks as text."""

import zipfile
from pathlib import Path

from sldisent.errors import UserError
from sldisent.io.spreadsheets.excel import read_xls, read_xlsx
from sldisent.io.spreadsheets.ods import read_ods
from sldisent.io.spreadsheets.sheet import Sheet

_READERS = {".xlsx": read_xlsx, ".xlsm": read_xlsx, ".xls": read_xls, ".ods": read_ods}
SPREADSHEET_SUFFIXES = tuple(_READERS)


def read_sheets(path: Path, max_bytes: int) -> list[Sheet]:
    """Return the visible sheets of `path`, whose uncompressed size is at most `max_bytes`."""
    suffix = path.suffix.lower()
    try:
        if suffix != ".xls":
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > max_bytes:
                    raise UserError(f"its uncompressed size is more than {max_bytes >> 20} MiB")
        return list(_READERS[suffix](path))
    except Exception as error:  # The parsers raise many exception types for a corrupt workbook.
        raise UserError(f"{path}: cannot be read as an {suffix} workbook: {error}") from None
