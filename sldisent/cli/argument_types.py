"""Types and parsers of argument values."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sldisent.errors import UserError
from sldisent.io.urls import parse_url

type AddArgument = Callable[..., Any]  # A command's `add_argument`.


def parse_positive_integer(text: str) -> int:
    """Parse `text` as an integer of 1 or more."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_location(text: str) -> Path | str:
    """Parse `text` as a local path, or as a gs:// URL, which stays a string."""
    try:
        return parse_url(text) or Path(text)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_names(text: str) -> list[str]:
    """Parse `text` as a comma-separated list."""
    return [name.strip() for name in text.split(",")]
