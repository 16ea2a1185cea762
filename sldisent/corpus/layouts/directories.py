"""The `folders` layout: directories named by gloss, or any tree whose paths match a pattern."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from sldisent.corpus.columns import SPLIT_NAMES
from sldisent.corpus.layouts.common import Cells, get_relative_path
from sldisent.corpus.manifest import LABEL_COLUMNS, parse_request
from sldisent.corpus.options import CorpusOptions
from sldisent.errors import UserError
from sldisent.io.files import get_base_directory, list_files
from sldisent.io.tables import normalise_text
from sldisent.io.video import VIDEO_SUFFIXES, find_videos
from sldisent.keypoints.files import open_keypoints
from sldisent.keypoints.lookup import is_keypoint_file, iterate_keypoint_files

logger = logging.getLogger(__name__)

_FIELD = re.compile(r"\{(\w*)\}")
_TEXT_SUFFIXES = (".csv", ".tsv")  # Of both manifests and landmark tables.


class _ClipFile(NamedTuple):
    """A file for the manifest column `column`.

    `name` is its relative path; for a sequence of per-frame files, that of an equivalent file.
    """

    column: str
    path: Path
    name: Path


def read_clips(source: Path, options: CorpusOptions) -> list[Cells]:
    """Return a row for each clip file under `source`, with the fields of `options.pattern`.

    A file's parent directory is its gloss, unless the pattern contains "/". Without a pattern,
    the gloss of a file that is in no such directory is its stem.
    """
    clips = _find_clips(source, options)
    base_directory = get_base_directory(source)
    pattern = options.pattern or ""
    if "{signer}" not in pattern and not options.signer_dependent:
        raise UserError(
            f"{source}: has no manifest.csv, so name your table, or say where the signer is in a "
            f'name like {clips[0].name}, as in --pattern "{{gloss}}_{{signer}}_{{take}}"'
        )
    columns = {"signer", "split", *LABEL_COLUMNS, *(parse_request(r)[1] for r in options.labels)}
    top_directories = [clip.name.parts[0].lower() for clip in clips]
    has_split_directories = set(top_directories) <= set(SPLIT_NAMES) and "{split}" not in pattern
    all_fields = []
    for clip in clips:
        parts = clip.name.parent.parts
        gloss_parts = parts[1:] if has_split_directories else parts
        known = {"gloss": gloss_parts[-1]} if gloss_parts and "/" not in pattern else {}
        if pattern:
            fields = match_pattern(pattern, base_directory / clip.name, known)
        else:
            fields = known or {"gloss": clip.name.stem}
        fields |= {"split": parts[0]} if has_split_directories else {}
        all_fields.append({key: _escape_bytes(fields[key]) for key in fields if key in columns})
    field_counts = [len(fields) for fields in all_fields]
    if min(field_counts) < max(field_counts):
        name = clips[field_counts.index(min(field_counts))].name
        raise UserError(f"{base_directory / name}: is in no gloss's folder")
    check_signers(source, pattern, [fields.get("signer", "") for fields in all_fields])
    return [
        {clip.column: get_relative_path(clip.path, source)} | fields
        for clip, fields in zip(clips, all_fields, strict=True)
    ]


def is_clip_file(path: Path) -> bool:
    """Return whether `path` is named like a video or a keypoint file, and not like a manifest."""
    suffix = path.suffix.lower()
    return suffix in VIDEO_SUFFIXES or (is_keypoint_file(path) and suffix not in _TEXT_SUFFIXES)


def _escape_bytes(text: str) -> str:
    """Replace the bytes of a file name that are not UTF-8 with printable escapes."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _find_clips(source: Path, options: CorpusOptions) -> list[_ClipFile]:
    """Return the videos under `source`, and its keypoint files unless they accompany the videos."""
    if not source.is_dir():
        column = "keypoints" if is_keypoint_file(source) else "video"
        return [_ClipFile(column, source, Path(source.name))]
    videos = find_videos([source]) if list_files(source, VIDEO_SUFFIXES) else []
    clips = [_ClipFile("video", video, video.relative_to(source)) for video in videos]
    files = [] if videos and options.keypoints else list(iterate_keypoint_files(source))
    if {normalise_text(video.stem) for video in videos} & {key[-1] for key, _ in files}:
        return clips
    hint = ""
    for key, path in files:
        try:
            if videos or path.suffix.lower() in _TEXT_SUFFIXES:  # It may hold other data.
                open_keypoints(path)
        except UserError as error:
            logger.info("Not read as a clip: %s", error)
            hint = hint or f". {error}"
        else:
            clips.append(_ClipFile("keypoints", path, Path("/".join(key) + path.suffix)))
    if not clips:
        raise UserError(
            f"{source}: no videos in this folder (looked for {' '.join(VIDEO_SUFFIXES)}), and no "
            f"keypoint files{hint}"
        )
    return clips


def check_signers(source: Path, pattern: str, signers: list[str]) -> None:
    """Raise `UserError` if two `signers` differ only after a separator of `pattern`.

    A pattern that lacks a field reads anna_1 and anna_2 as two signers, which allows a leak.
    """
    separators = set(re.sub(r"[^\W_]", "", _FIELD.sub("", pattern))) - {"/", "*"}
    for separator in separators or "_":
        signers_by_prefix: dict[str, str] = {}
        for signer in signers:
            if (
                other := signers_by_prefix.setdefault(signer.partition(separator)[0], signer)
            ) != signer:
                raise UserError(
                    f"{source}: by the pattern {pattern}, {other!r} and {signer!r} are two "
                    f"signers. Add a field such as {{take}}, or spell out the part that they share"
                )


def match_pattern(pattern: str, path: Path, known: Cells) -> Cells:
    """Match `pattern` against the end of `path`, without its suffix, and return the `{fields}`.

    `known` holds fields with fixed values. An ambiguous match raises `UserError`.
    """
    pattern = pattern.removesuffix(path.suffix)
    name = normalise_text("/".join(path.with_suffix("").parts[-1 - pattern.count("/") :]))
    literals = _FIELD.split(pattern)[::2]
    fields = _FIELD.findall(pattern)

    def match_fields(wildcard: str) -> Cells:
        groups = [re.escape(normalise_text(known[f])) if f in known else wildcard for f in fields]
        expression = "".join(
            re.escape(literal).replace(r"\*", wildcard.replace("+", "*")) + f"({group})"
            for literal, group in zip(literals, [*groups, ""], strict=True)
        )
        if not (match := re.fullmatch(expression, name, re.IGNORECASE)):
            detail = f", in which the gloss is its folder, {known['gloss']}" if known else ""
            raise UserError(f"{path}: is not named like the pattern {pattern}{detail}")
        return dict(zip(fields, match.groups(), strict=False)) | known

    shortest = match_fields("[^/]+?")
    longest = match_fields("[^/]+")
    for field in ("signer", "split", *LABEL_COLUMNS):
        if shortest.get(field) != longest.get(field):
            raise UserError(
                f"{path}: by the pattern {pattern}, its {field} may be {shortest[field]!r} or "
                f"{longest[field]!r}; rename it, or use a manifest"
            )
    return shortest
