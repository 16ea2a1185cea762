"""Parse the time cells of a manifest."""

import math
import re
import unicodedata
from decimal import Decimal

from sldisent.errors import UserError

_CLOCK_TIME = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")


def parse_seconds(cell: str, column: str, units_per_second: int = 1) -> float | None:
    """Return the time in `cell` in seconds, or None if it is empty.

    Args:
        cell: A number, mm:ss.mmm or hh:mm:ss.mmm, with a decimal point or a decimal comma.
        column: The column name for error messages.
        units_per_second: 1000 if a number is in milliseconds.
    """
    if not cell:
        return None
    cell = unicodedata.normalize("NFKC", cell)  # East Asian input methods type full-width digits.
    if match := _CLOCK_TIME.fullmatch(cell):
        hours, minutes, seconds = (Decimal(part.replace(",", ".")) for part in match.groups("0"))
        return float(3600 * hours + 60 * minutes + seconds)
    separators = "," if units_per_second == 1 else ",."
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{separators}]\d{{3}}", cell):
        raise UserError(
            f"the separator in the {column}, {cell!r}, may mark decimals or thousands; write "
            "seconds with a decimal point, or milliseconds without a separator"
        )
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise UserError(
            f"the {column} is {cell!r}; expected a non-negative number such as 12.5, or a time "
            "such as 00:01:12.500"
        )
    return number / units_per_second
