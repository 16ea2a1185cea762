"""Join labels from a lexicon: a table with one or more rows for each gloss, such as ASL-LEX."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sldisent.corpus.manifest import check_calculated, map_heads_to_columns, parse_label_cell
from sldisent.data.entries import Entry, compute_sign_key
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.cell_errors import is_error_value
from sldisent.io.tables import Row

logger = logging.getLogger(__name__)


def join_labels(
    entries: list[Entry], rows: list[Row], path: Path, key_column: str, requests: Sequence[str]
) -> list[Entry]:
    """Fill the missing labels of `entries` from the `rows` whose `key_column` is their gloss.

    A label stays unknown if those rows disagree, or hold only spreadsheet error values.
    """
    columns = [name for name in rows[0].cells if name and name != key_column] if rows else []
    sources = map_heads_to_columns(columns, requests)
    sources.pop("gloss", None)
    if not sources or "gloss" not in entries[0].labels:
        raise UserError(
            f"{path}: joining needs a gloss column in the manifest, and a label column here. Name "
            "one as in --labels location=COLUMN; its columns are "
            f"{format_truncated_list(columns, 20)}"
        )
    glosses = ["|".join(entry.labels["gloss"]) for entry in entries]
    for head, column in sources.items():
        index = _build_label_index(rows, path, key_column, column)
        joined_entries = []
        unlabelled_glosses = set()
        for entry, gloss in zip(entries, glosses, strict=True):
            labels = entry.labels.get(head) or list(index.get(compute_sign_key(gloss), ()))
            joined_entries.append(replace(entry, labels=entry.labels | {head: labels}))
            if not labels:
                unlabelled_glosses.add(gloss)
        entries = joined_entries
        if unlabelled_glosses:
            logger.info(
                "%s has no %s, or several that disagree, for %d glosses: %s",
                path,
                column,
                len(unlabelled_glosses),
                format_truncated_list(sorted(unlabelled_glosses)),
            )
    if not any(entry.labels[head] for entry in entries for head in sources):
        raise UserError(
            f"{path}: its {key_column!r} column has none of the manifest's glosses, or their rows "
            "have no labels"
        )
    if unused := [name for name in columns if name not in sources.values()]:
        logger.info(
            "Columns of %s that are not used (see --labels): %s",
            path,
            format_truncated_list(unused, 10),
        )
    return entries


def _build_label_index(
    rows: list[Row], path: Path, key_column: str, column: str
) -> dict[str, tuple[str, ...]]:
    """Map the `compute_sign_key` of each gloss to its labels in `column`, if its rows agree."""
    candidates: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    error_cells = []
    for row in rows:
        try:
            for name in (key_column, column):
                check_calculated(row.cells[name], name)
        except UserError as error:
            raise UserError(f"{path}, row {row.line}: {error}") from None
        key = compute_sign_key(row.cells[key_column])
        labels = parse_label_cell(row.cells[column])
        if any(map(is_error_value, labels)):
            error_cells.append(f"row {row.line} ({row.cells[column]})")
        elif key and labels:
            candidates[key].add(tuple(labels))
    if error_cells:
        logger.warning(
            "%s: spreadsheet error values in the column %r are read as unknown labels: %s",
            path,
            column,
            format_truncated_list(error_cells),
        )
    return {key: values.pop() for key, values in candidates.items() if len(values) == 1}
