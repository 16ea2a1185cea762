"""The ELAN layout: each sign on the selected tiers is a clip of the linked video."""

import glob
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from sldisent.corpus.layouts.common import ERROR_KEY, Cells, get_relative_path
from sldisent.corpus.layouts.directories import check_signers, match_pattern
from sldisent.corpus.layouts.elan_clips import AnnotatedClip, Label, group_labels
from sldisent.corpus.layouts.elan_tiers import (
    TierRequest,
    check_unselected_tiers,
    resolve_tier_requests,
    select_tiers,
)
from sldisent.corpus.options import CorpusOptions
from sldisent.data.entries import compute_sign_key, compute_signer_key
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.elan import ElanDocument, MediaLink, Tier, read_elan
from sldisent.io.files import list_files, resolve_cell_path
from sldisent.io.tables import normalise_text
from sldisent.io.video import VIDEO_SUFFIXES

logger = logging.getLogger(__name__)

SIGNATURE = r".*\.eaf"


def read_clips(source: Path, options: CorpusOptions) -> list[Cells]:
    """Return a row for each sign in `source`, and an error row for each defect."""
    paths = list_files(source, [".eaf"]) if source.is_dir() else [source]
    documents = {}
    error_rows = []
    for path in paths:
        try:
            documents[path] = read_elan(path)
        except UserError as error:
            error_rows.append({"video": get_relative_path(path, source), ERROR_KEY: str(error)})
    if not documents:
        if error_rows:
            raise UserError(
                format_truncated_list((row[ERROR_KEY] for row in error_rows), separator="; ")
            )
        return []

    requests = resolve_tier_requests(source, list(documents.values()), options)
    check_unselected_tiers(documents, requests, options)
    rows = []
    selected_names: set[str] = set()
    for path, document in documents.items():
        selected = select_tiers(document, requests, options)
        selected_names.update(tier.name for tier, _ in selected if tier.annotations)
        if not selected:
            error_rows.append(_describe_missing_tiers(path, document, requests, source))
        elif any(tier.annotations for tier, _ in selected):
            rows += _read_document(path, document, selected, source, options)
        else:
            logger.warning("%s has no annotations on the selected tiers", path)
    if other_hand_names := sorted(selected_names - {request.name for request in requests}):
        logger.info(
            "Also reading the other hand's tiers: %s",
            format_truncated_list(map(repr, other_hand_names)),
        )
    if options.pattern:
        check_signers(source, options.pattern, [row["signer"] for row in rows])
    rows += error_rows
    used_requests = [request for request in requests if request.name in selected_names]
    columns = ["signer", *(request.head for request in used_requests or requests)]
    return [dict.fromkeys(columns, "") | row for row in rows]


def _describe_missing_tiers(
    path: Path, document: ElanDocument, requests: Sequence[TierRequest], source: Path
) -> Cells:
    """Return the error row of a file that has none of the requested tiers."""
    expected = format_truncated_list(
        dict.fromkeys(repr(request.name) for request in requests), separator=" or "
    )
    actual = format_truncated_list((repr(tier.name) for tier in document.tiers), 20) or "none"
    participants = {tier.participant for tier in document.tiers} - {""}
    return {
        "video": get_relative_path(path, source),
        "signer": participants.pop() if len(participants) == 1 else "",
        ERROR_KEY: f"{path}: has no tier {expected}; its tiers are {actual}",
    }


def _read_document(
    path: Path,
    document: ElanDocument,
    selected: Sequence[tuple[Tier, TierRequest]],
    source: Path,
    options: CorpusOptions,
) -> list[Cells]:
    fields = match_pattern(options.pattern, path, {}) if options.pattern else {}
    # Each group is keyed by (signer key, media link, error message of the tier).
    groups: dict[tuple[str, MediaLink | None, str], list[Label]] = defaultdict(list)
    participants_by_link: dict[MediaLink, str] = {}
    for tier, request in selected:
        if not tier.annotations:
            continue
        signer = fields.get("signer", tier.participant)
        link = None
        error_message = ""
        try:
            if not (signer or options.signer_dependent):
                raise UserError(
                    "its tier names no participant. Set one in ELAN, or read the signer from the "
                    'file name, as in --pattern "{signer}_*"'
                )
            link = _select_video(document, request.media_pattern, signer)
        except UserError as error:
            error_message = str(error)
        if link and tier.participant:
            first_participant = participants_by_link.setdefault(link, tier.participant)
            _check_shared_video(path, document, link, first_participant, tier.participant)
        labels = [Label(request.head, tier, annotation) for annotation in tier.annotations]
        groups[compute_signer_key(signer), link, error_message] += labels

    rows = []
    for (_, link, error_message), labels in groups.items():
        video = _locate_video(path, link) if link else path
        common_cells = {
            "video": get_relative_path(video, source),
            "signer": fields.get("signer", labels[0].tier.participant),
        }
        group_rows = _build_rows(path, labels, link.time_offset if link else 0, error_message)
        rows += [common_cells | row for row in group_rows]
    return sorted(rows, key=lambda row: [float(row.get(key, "inf")) for key in ("start", "end")])


def _build_rows(
    path: Path, labels: Sequence[Label], time_offset: float, error_message: str
) -> list[Cells]:
    """Return the label and time cells for one signer's `labels` in one video.

    Args:
        path: The ELAN file.
        labels: The annotations of the selected tiers.
        time_offset: The video's time in milliseconds at annotation time 0.
        error_message: A cause that makes every clip unusable, or "".
    """
    glosses = [label.annotation for label in labels if label.head == "gloss"]
    gloss_intervals = {(gloss.start, gloss.end) for gloss in glosses}
    valid_labels = []
    error_rows = []
    for label in labels:
        annotation = label.annotation
        cause = annotation.error_message
        # A subdivision of a sign lists several labels of that sign, which needs no times.
        is_part_of_sign = label.head != "gloss" and (
            not glosses or (annotation.start, annotation.end) in gloss_intervals
        )
        if annotation.is_subdivision and not is_part_of_sign:
            cause = (
                "is part of a Symbolic_Subdivision, and has no times of its own. Align it on a "
                "Time_Subdivision or Included_In tier"
            )
        if cause:
            message = f"{_describe_label(path, label)} {cause}"
            error_rows.append({label.head: normalise_text(annotation.text), ERROR_KEY: message})
        else:
            valid_labels.append(label)

    rows = []
    for clip in group_labels(valid_labels):
        row = _join_labels(clip)
        cause = error_message
        if not cause and clip.end + time_offset <= 0:
            cause = f"it ends before the video starts (TIME_ORIGIN={time_offset:g})"
        if cause:
            row[ERROR_KEY] = f"{_describe_label(path, clip.labels[0])} cannot be used: {cause}"
        else:
            row["start"] = str(max(0, clip.start + time_offset) / 1000)
            row["end"] = str((clip.end + time_offset) / 1000)
        rows.append(row)
    return rows + error_rows


def _describe_label(path: Path, label: Label) -> str:
    return f"{path}: {label.annotation.text!r} on the tier {label.tier.name!r}"


def _join_labels(clip: AnnotatedClip) -> Cells:
    """Return a cell for each head, with one spelling of each distinct label."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)
    for label in clip.labels:
        text = normalise_text(label.annotation.text)
        spellings[label.head].setdefault(
            compute_sign_key(text) if label.head == "gloss" else text, text
        )
    return {head: "|".join(texts.values()) for head, texts in spellings.items()}


def _list_videos(document: ElanDocument) -> list[MediaLink]:
    return [
        link
        for link in document.media
        if Path(link.name).suffix.lower() in VIDEO_SUFFIXES or link.mime_type.startswith("video/")
    ]


def _select_video(document: ElanDocument, media_pattern: str, signer: str) -> MediaLink:
    """Return the only video that matches `media_pattern`, or the only one named after `signer`."""
    pattern = media_pattern.replace("{signer}", glob.escape(signer))
    videos = [
        link
        for link in _list_videos(document)
        if any(
            Path(path).name == pattern or fnmatchcase(Path(path).name, pattern)
            for path in link.candidate_paths
        )
    ]
    if len(videos) > 1 and signer:
        # A video that is named after several participants shows them all.
        people = {signer, *(tier.participant for tier in document.tiers)} - {""}
        videos = [
            link for link in videos if _find_names(link, people) == {compute_signer_key(signer)}
        ]
    if len(videos) != 1:
        names = format_truncated_list(link.name for link in document.media) or "nothing"
        raise UserError(
            f"the file links to {names}; one video is needed, which --media can select "
            f"(got {pattern!r})"
        )
    if math.isnan(videos[0].time_offset):
        raise UserError(f"the TIME_ORIGIN of {videos[0].name} is not a number")
    return videos[0]


def _find_names(link: MediaLink, names: set[str]) -> set[str]:
    """Return the signer keys of the `names` that are whole words in the file name of `link`."""
    stem = Path(link.name).stem
    return {
        compute_signer_key(name)
        for name in names
        if re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", stem, re.IGNORECASE)
    }


def _check_shared_video(
    path: Path, document: ElanDocument, link: MediaLink, first: str, second: str
) -> None:
    """Raise UserError if two participants of a multi-camera recording share the video `link`."""
    if compute_signer_key(first) != compute_signer_key(second) and len(_list_videos(document)) > 1:
        raise UserError(
            f"{path}: has several videos, and {first!r} and {second!r} would both be cut from "
            f'{link.name}. Give each a video, as in --media "*{{signer}}*" or --tier A --media X '
            "--tier B --media Y"
        )


def _locate_video(path: Path, link: MediaLink) -> Path:
    """Return the first existing path of `link`. As ELAN does, also look next to the file `path`."""
    names = [*link.candidate_paths, *(Path(name).name for name in link.candidate_paths)]
    candidates = [resolve_cell_path(path, name) for name in names]
    return next(filter(os.path.isfile, candidates), candidates[0])
