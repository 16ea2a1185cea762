"""Progress bars, on standard error."""

import logging
import sys

from tqdm import tqdm


def create_progress_bar(
    name: str, total: int, unit: str, *, done: int = 0, show: bool = True
) -> tqdm:
    """Return a bar from `done` to `total`, shown if `show` and the logger is at level INFO."""
    return tqdm(
        desc=name,
        total=total,
        initial=done,
        unit=unit,
        disable=not (show and logging.getLogger("sldisent").isEnabledFor(logging.INFO)),
        mininterval=0.2 if sys.stderr.isatty() else 30,  # Limits the size of a log file.
        maxinterval=60,
    )
