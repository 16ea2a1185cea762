"""Validation and digests of the video and keypoint files of a corpus."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from sldisent.corpus.options import CorpusOptions
from sldisent.corpus.reencodes import Descriptor, compute_descriptor, find_reencoded_pairs
from sldisent.data.clips import check_clip_duration
from sldisent.data.digests import compute_keypoint_digests, compute_stream_digests
from sldisent.data.entries import Entry, compute_signer_key
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.files import resolve_cell_path
from sldisent.io.processes import map_on_all_cpus
from sldisent.io.progress import create_progress_bar
from sldisent.io.video import VideoFile
from sldisent.keypoints.files import open_keypoints
from sldisent.keypoints.lookup import NoKeypointsError, create_keypoint_finder
from sldisent.keypoints.recording import open_keypoint_recording

logger = logging.getLogger(__name__)

_DEFAULT_FRAME_COUNT = 75
_MIN_PROCESS_CLIP_COUNT = 400  # For fewer, starting the processes takes longer than they save.
_MAX_FPS = 120  # Some headers state a clock rate.


@dataclass
class Inspection:
    """The entries of one recording with their digests, and the error messages by row."""

    path: Path
    entries: list[Entry] = field(default_factory=list)
    errors: dict[int, str] = field(default_factory=dict)
    frame_count: float = 0.0
    descriptor: Descriptor | None = None


def group_by_recording(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Group `entries` by `source_file`, so that each recording is read once."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.source_file].append(entry)
    return list(groups.values())


def should_use_processes(keypoint_cells: list[str]) -> bool:
    """Return whether worker processes suit the clips that have the files `keypoint_cells`.

    A .pkl file holds the keypoints of a whole corpus, and each process would load a copy.
    """
    has_pickle = any(cell.lower().endswith(".pkl") for cell in keypoint_cells)
    return len(keypoint_cells) >= _MIN_PROCESS_CLIP_COUNT and not has_pickle


def inspect_recordings(
    entries: list[Entry], source: Path, options: CorpusOptions, extractor: str
) -> list[Inspection]:
    """Check the files of `entries`. `extractor` is for the clips that have no keypoint file."""
    groups = group_by_recording(entries)
    paths = [resolve_cell_path(source, group[0].source_file) for group in groups]
    videos = [path for path, group in zip(paths, groups, strict=True) if group[0].video]
    finder = (
        create_keypoint_finder(Path(options.keypoints).absolute(), videos)
        if options.keypoints
        else None
    )

    def find_keypoints(video: Path) -> str:
        try:
            return str(finder(video)) if finder else ""
        except NoKeypointsError:
            if options.extractor:
                return ""
            raise

    def inspect_group(item: tuple[list[Entry], Path]) -> Inspection:
        group, path = item
        if not group[0].video:
            return _inspect_keypoint_recording(group, path, options.fps)
        return _inspect_recording(group, VideoFile(path), source, find_keypoints, extractor)

    items = list(zip(groups, paths, strict=True))
    use_processes = should_use_processes(
        [group[0].keypoints or str(options.keypoints) for group in groups]
    )
    inspections = []
    with (
        map_on_all_cpus(inspect_group, items, use_processes=use_processes) as results,
        create_progress_bar("check", len(entries), "clip") as bar,
    ):
        for inspection in results:
            inspections.append(inspection)
            bar.update(len(inspection.entries))
    return inspections


def merge_inspections(inspections: list[Inspection]) -> tuple[list[Entry], dict[int, str]]:
    """Return the entries of `inspections` in row order, and the error messages by row."""
    entries = [entry for inspection in inspections for entry in inspection.entries]
    if len(extractors := {entry.extractor for entry in entries} - {""}) > 1:
        logger.warning(
            "The keypoints come from several extractors: %s",
            format_truncated_list(sorted(extractors)),
        )
    return (
        sorted(entries, key=lambda entry: entry.row),
        {row: error for inspection in inspections for row, error in inspection.errors.items()},
    )


def _inspect_keypoint_recording(entries: list[Entry], path: Path, fps: float | None) -> Inspection:
    try:
        recording = open_keypoint_recording(path, fps)
    except UserError as error:
        return Inspection(path, entries, {entry.row: str(error) for entry in entries})
    file = recording.file
    digest = file.compute_digest()
    source_digests = compute_keypoint_digests(file.array)
    if video_digest := file.text_metadata.get("digest"):
        source_digests.append(video_digest)
    inspection = Inspection(path)
    for entry in entries:
        inspection.entries.append(
            replace(entry, extractor=file.extractor, digest=digest, source_digests=source_digests)
        )
        seconds = (entry.end or recording.estimated_duration) - (entry.start or 0)
        try:
            if entry.start or entry.end:
                recording.require_fps()
            check_clip_duration(recording, seconds)
        except UserError as error:
            inspection.errors[entry.row] = str(error)
        else:
            inspection.frame_count += max(seconds, 0) * recording.fps
    return inspection


def _inspect_recording(
    entries: list[Entry],
    video: VideoFile,
    source: Path,
    find_keypoints: Callable[[Path], str],
    extractor: str,
) -> Inspection:
    try:
        duration = video.estimated_duration
        digest = video.compute_digest()
        inspection = Inspection(video.path, descriptor=compute_descriptor(video))
    except UserError as error:
        return Inspection(video.path, entries, {entry.row: str(error) for entry in entries})
    stream_digests = compute_stream_digests(video.path)

    @functools.cache
    def inspect_keypoints(cell: str) -> tuple[str, str, list[str]]:
        if not cell:
            return extractor, "", []
        file = open_keypoints(resolve_cell_path(source, cell), video.path)
        return file.extractor, file.compute_digest(), compute_keypoint_digests(file.array)

    for entry in entries:
        seconds = (entry.end or duration) - (entry.start or 0)
        try:
            check_clip_duration(video, seconds)
            cell = entry.keypoints or find_keypoints(video.path)
            extractor_name, keypoint_digest, sample_digests = inspect_keypoints(cell)
        except UserError as error:
            inspection.entries.append(replace(entry, digest=digest))
            inspection.errors[entry.row] = str(error)
            continue
        inspection.frame_count += (
            seconds * min(video.header.fps, _MAX_FPS) if seconds > 0 else _DEFAULT_FRAME_COUNT
        )
        inspection.entries.append(
            replace(
                entry,
                keypoints=cell,
                extractor=extractor_name,
                digest=digest,
                source_digests=stream_digests + sample_digests,
                keypoint_digest=keypoint_digest,
            )
        )
    return inspection


def link_reencoded_videos(inspections: list[Inspection], is_split_by_clip: bool) -> None:
    """Add the original's digest to the `source_digests` of the entries of each re-encoded copy.

    Videos with the same signers and splits cannot be separated, unless `is_split_by_clip`, so they
    are not decoded.
    """
    readable = [inspection for inspection in inspections if inspection.descriptor is not None]
    assignments = [
        {(compute_signer_key(entry.signer), entry.split) for entry in inspection.entries}
        for inspection in readable
    ]
    for original_index, copy_index in find_reencoded_pairs(
        [inspection.path for inspection in readable],
        [inspection.descriptor for inspection in inspections if inspection.descriptor is not None],
        lambda first, second: is_split_by_clip or assignments[first] != assignments[second],
    ):
        digest = readable[original_index].entries[0].digest
        copy = readable[copy_index]
        copy.entries = [
            replace(entry, source_digests=[*entry.source_digests, digest]) for entry in copy.entries
        ]
