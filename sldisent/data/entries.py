"""The record of one clip, and the keys that identify clips, signers and signs."""

import functools
import os
import re
import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

from sldisent.io.tables import normalise_column_name, normalise_text

SPLITS = ("train", "val", "test")
COMPONENTS = ("location", "movement", "handshape")

# Default-ignorable code points outside the category Cf: variation selectors and fillers.
_INVISIBLE_MARKS = re.compile("[\u034f\u115f\u1160\u180b-\u180d\ufe00-\ufe0f]")
# Lower-case Cyrillic and Greek letters whose capitals look Latin, and Latin letters with a stroke.
_LATIN_HOMOGLYPHS = str.maketrans(
    "\u0430\u0432\u0435\u043a\u043c\u043d\u043e\u0440\u0441\u0442\u0443\u0445\u0456\u0458\u0455"
    "\u03b1\u03b2\u03b5\u03b6\u03b7\u03b9\u03ba\u03bc\u03bd\u03bf\u03c1\u03c4\u03c5\u03c7"
    "\u00f8\u0142\u0111",
    "abekmhopctyxijs" + "abezhikmnoptyx" + "old",
)


class Segment(NamedTuple):
    """An interval, in seconds, of the content that has `digest`. An `end` of None is unbounded."""

    digest: str
    start: float
    end: float | None


@dataclass(frozen=True)
class Entry:
    """One clip. `video` and `keypoints` are relative to the manifest; "" and None mean unknown.

    `footage` lists the rows of earlier clips that overlap this one or are copies of it.
    `digest` is a hash of the video file, or of the keypoints if there is no video. `extractor` made
    the keypoints, if that is known; it is set even where `prepare` ran it, and there is no file.
    `source_digests` identify the whole recording independently of its container, and
    `content_digests` the clip's own frames. `keypoint_digest` is a hash of the keypoint file
    that accompanies a video.
    """

    row: int
    video: str
    keypoints: str
    signer: str
    split: str
    start: float | None
    end: float | None
    labels: dict[str, list[str]]
    footage: list[int] = field(default_factory=list)
    digest: str = ""
    extractor: str = ""
    source_digests: list[str] = field(default_factory=list)
    content_digests: list[str] = field(default_factory=list)
    keypoint_digest: str = ""

    @property
    def source_file(self) -> str:
        """The file that the clip is cut from: `video`, or `keypoints` if it has no video."""
        return self.video or self.keypoints

    @property
    def key(self) -> str:
        """Names the clip in any store, whatever its row, its file's name and its labels."""
        return f"{self.digest or self.source_file}@{self.start or 0}"

    @property
    def has_keypoints(self) -> bool:
        """Whether the clip has keypoints, from a file or from an extractor."""
        return bool(self.keypoints or self.extractor)

    def list_segments(self) -> list[Segment]:
        """Return the clip under each of its digests. Clips share frames if any two overlap."""
        recordings = [self.digest or os.path.normpath(self.source_file), *self.source_digests]
        return [
            *(Segment(digest, self.start or 0, self.end) for digest in recordings),
            *(Segment(digest, 0, None) for digest in self.content_digests),
        ]


def normalise_signer_name(name: str) -> str:
    """Return a key that is equal only for ids that certainly name one signer.

    It ignores letter case, invisible characters, compatibility forms such as full-width letters,
    repeated spaces, and the ".0" that a spreadsheet appends to an integer.
    """
    visible = "".join(char for char in name if unicodedata.category(char) != "Cf")
    visible = _INVISIBLE_MARKS.sub("", unicodedata.normalize("NFKC", visible))
    folded = (
        normalise_column_name(normalise_text(visible))
        .replace("\u0131", "i")
        .replace("i\u0307", "i")
    )
    return re.sub(r"^(-?\d+)\.0+$", r"\1", folded)


def strip_zero_padding(name: str) -> str:
    """Return `normalise_signer_name(name)` without leading zeros, so that "007" equals "7"."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", normalise_signer_name(name))


@functools.lru_cache(maxsize=4096)
def compute_signer_key(name: str) -> str:
    """Return a key that is equal for ids that may name one signer, and must share a split.

    It also ignores zero padding, separators, accents and look-alike letters. A separator between
    digits is significant, so "1-11", "11-1" and "111" have different keys.
    """
    decomposed = unicodedata.normalize("NFD", normalise_signer_name(name))
    # This block has the accents of European scripts. Marks of other scripts change the letter.
    letters = re.sub("[\u0300-\u036f]", "", decomposed).translate(_LATIN_HOMOGLYPHS)
    spaced = "".join(
        " " if unicodedata.category(char)[0] in "PZ" else str(unicodedata.decimal(char, char))
        for char in letters
    )
    compact = re.sub(r"(?<!\d) | (?!\d)", "", " ".join(spaced.split()))
    sign = "-" if re.match(r"-\d", letters) else ""
    return sign + strip_zero_padding(compact) or letters


def compute_sign_key(gloss: str) -> str:
    """What two spellings of one sign share, such as "THANK_YOU" and "thank you"."""
    return normalise_column_name(normalise_text(gloss.replace("_", " ")))
