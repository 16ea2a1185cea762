"""Corpus layouts: the supported directory structures, each read as manifest rows."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sldisent.corpus.layouts import directories, elan, published, web
from sldisent.corpus.layouts.common import ERROR_KEY, Cells, find_matching_files
from sldisent.corpus.manifest import read_manifest_rows
from sldisent.corpus.options import CorpusOptions
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.tables import Row


class Layout(NamedTuple):
    """A corpus layout.

    Attributes:
        signature: A regular expression for a file name that is unique to this layout.
        read: Reads a file or a directory. Its paths are relative to that base directory.
        options: The layout-specific fields of `CorpusOptions` that it accepts.
    """

    signature: str
    read: Callable[[Path, CorpusOptions], list[Cells]]
    options: tuple[str, ...] = ()


LAYOUTS = {
    "autsl": Layout(published.AUTSL, published.read_autsl),
    "bosphorus": Layout(published.BOSPHORUS, published.read_bosphorus),
    "lsa64": Layout(published.LSA64, published.read_lsa64),
    "aslcitizen": Layout(published.ASL_CITIZEN, published.read_asl_citizen),
    "wlasl": Layout(web.WLASL, web.read_wlasl, ("classes",)),
    "msasl": Layout(web.MSASL, web.read_msasl, ("classes",)),
    "elan": Layout(elan.SIGNATURE, elan.read_clips, ("tiers", "media", "pattern")),
    "folders": Layout("", directories.read_clips, ("pattern",)),
}
_MANIFEST_PATTERN = r"manifest\.(csv|tsv|txt|xlsx|xlsm|xls|ods)"


def read_corpus(source: Path, options: CorpusOptions) -> tuple[str, Path, list[Row]]:
    """Return the layout name of `source`, the base for relative paths, and the manifest rows."""
    name = options.layout or _detect_layout(source, options)
    if name != "manifest" and name not in LAYOUTS:
        raise UserError(f"the layout must be manifest or one of {', '.join(LAYOUTS)}, not {name!r}")
    for option in {option for layout in LAYOUTS.values() for option in layout.options}:
        if getattr(options, option) and not (name in LAYOUTS and option in LAYOUTS[name].options):
            raise UserError(f"{source}: has the {name} layout, which takes no {option}")
    if name == "manifest":
        tables = _find_manifests(source) if source.is_dir() else [source]
        if len(tables) != 1:
            raise UserError(f"{source}: has {len(tables)} files named manifest; name the table")
        return name, tables[0], read_manifest_rows(tables[0], options.encoding, options.labels)
    if not source.exists():
        raise UserError(f"{source}: no such file or folder")
    rows = []
    for line, cells in enumerate(LAYOUTS[name].read(source, options), 1):
        error_message = cells.pop(ERROR_KEY, "")
        rows.append(Row(line, cells, error_message, is_generated=True))
    if not rows:
        raise UserError(f"{source}: has no clips in the {name} layout")
    return name, source, rows


def _find_manifests(directory: Path) -> list[Path]:
    return [
        path
        for path in find_matching_files(directory, _MANIFEST_PATTERN)
        if path.parent == directory
    ]


def _detect_layout(source: Path, options: CorpusOptions) -> str:
    if not source.is_dir() and directories.is_clip_file(source):
        return "folders"
    if source.is_dir() and _find_manifests(source):
        return "manifest"
    matches = [
        name for name, layout in LAYOUTS.items() if find_matching_files(source, layout.signature)
    ]
    if not source.is_dir():
        # A user's own table may be named like a published one.
        is_manifest = source.suffix.lower() not in (".json", ".eaf") and matches != ["bosphorus"]
        return matches[0] if matches and not is_manifest else "manifest"
    if options.pattern and ("elan" not in matches or "{gloss}" in options.pattern):
        return "folders"
    if options.pattern and not options.tiers:  # The pattern may be for the videos beside them.
        matches.append("folders")
    if len(matches) > 1:
        raise UserError(
            f"{source}: looks like {format_truncated_list(matches, separator=' and ')}; pass "
            "--layout"
        )
    return matches[0] if matches else "folders"
