"""Font selection for labels in any script. Matplotlib shapes the text and orders its directions."""

import contextlib
import functools
import logging
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from matplotlib import font_manager, ft2font

logger = logging.getLogger(__name__)

_DEFAULT_FAMILY = "DejaVu Sans"  # Matplotlib includes it.
_LEFT_TO_RIGHT_MARK = "\u200e"
# Control characters, surrogates and the two noncharacters that XML forbids.
_INVALID_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


class FontSelection(NamedTuple):
    """Font `families` in fallback order, and the characters for which no font has a glyph."""

    families: list[str]
    missing_characters: frozenset[str] = frozenset()

    def escape_text(self, text: str) -> str:
        """Replace each missing or invalid character of `text` with its code point: `[U+98F2]`."""
        characters = (
            _format_code_point(character)
            if character in self.missing_characters or _INVALID_CHARACTERS.match(character)
            else character
            for character in text
        )
        return "".join(characters)

    def warn_if_incomplete(self, output_name: object) -> None:
        """Log which characters `output_name` shows as code points."""
        if self.missing_characters:
            logger.warning(
                "%s: no installed font has the characters %r, so they are drawn as code points. "
                "Install a font for their script, such as one of the Noto fonts",
                output_name,
                "".join(sorted(self.missing_characters))[:20],
            )


def select_fonts(texts: Iterable[str]) -> FontSelection:
    """Return the fewest installed fonts, chosen greedily, that cover the characters of `texts`."""
    words = {word for text in texts for word in _INVALID_CHARACTERS.sub(" ", text).split(" ")}
    missing = set("".join(words))
    default_path = font_manager.findfont(font_manager.FontProperties(family=[_DEFAULT_FAMILY]))
    missing -= _find_covered_characters(default_path, missing)
    if not missing:
        return FontSelection([_DEFAULT_FAMILY])

    # Letters join only within one font. If the default font lacks one letter of an Arabic-script
    # word, as in Urdu, another font must take precedence for the whole word.
    joining_characters = {
        character
        for word in words
        if missing.intersection(word)
        for character in word
        if unicodedata.bidirectional(character) == "AL"
    }
    required = missing | joining_characters
    coverage = {
        family: _find_covered_characters(path, required)
        for family, path in _list_font_families().items()
    }
    leading_families = []
    fallback_families = []
    while coverage:
        family = max(coverage, key=lambda name: len(coverage[name] & required))
        covered = coverage.pop(family) & required
        if not covered:
            break
        if covered & joining_characters:
            leading_families.append(family)
        else:
            fallback_families.append(family)
        required -= covered
    families = [*leading_families, _DEFAULT_FAMILY, *fallback_families]
    return FontSelection(families, frozenset(required))


def add_direction_marks(text: str) -> str:
    """Keep right-to-left `text` from reordering the numbers and brackets around it."""
    if any(unicodedata.bidirectional(character) in ("R", "AL") for character in text):
        return f"{_LEFT_TO_RIGHT_MARK}{text}{_LEFT_TO_RIGHT_MARK}"
    return text


def _format_code_point(character: str) -> str:
    return f"[U+{ord(character):04X}]"


def _find_covered_characters(path: font_manager.FontPath, characters: set[str]) -> set[str]:
    try:
        font = ft2font.FT2Font(path.path, face_index=path.face_index)
    except (OSError, RuntimeError):  # Matplotlib's cache can list a font that has been removed.
        return set()
    return {character for character in characters if font.get_char_index(ord(character))}


@functools.cache
def _list_font_families() -> dict[str, font_manager.FontPath]:
    """Return the regular face of each installed family, with sans-serif families first."""
    manager = font_manager.fontManager
    # Matplotlib's cache lacks the fonts that were installed after it was written.
    cached_paths = {entry.fname for entry in manager.ttflist}
    for path in sorted(set(font_manager.findSystemFonts()) - cached_paths):
        with contextlib.suppress(OSError, RuntimeError):  # A bitmap font or a damaged file.
            manager.addfont(path)
    entries = sorted(manager.ttflist, key=lambda entry: ("Sans" not in entry.name, entry.name))
    return {
        entry.name: font_manager.FontPath(entry.fname, entry.index)
        for entry in entries
        if (entry.style, entry.weight) == ("normal", 400)
        # These have a placeholder box for every character.
        and "lastresort" not in entry.name.replace(" ", "").lower()
    }
