"""The exception type for invalid user input, and a helper for its messages."""

from collections.abc import Iterable


class UserError(ValueError):
    """Invalid input. The CLI prints the message, which names the file, row and cause."""


def format_truncated_list(
    items: Iterable[object], max_items: int = 5, separator: str = ", "
) -> str:
    """Join the first `max_items` of `items` with `separator`, and append the omitted count."""
    strings = [str(item) for item in items]
    omitted_count = len(strings) - max_items
    if omitted_count > 0:
        strings = [*strings[:max_items], f"and {omitted_count} more"]
    return separator.join(strings)
