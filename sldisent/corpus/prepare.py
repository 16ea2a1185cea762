"""`prepare`: decode a corpus once, into a store."""

import contextlib
import functools
import logging
import pickle
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from sldisent.corpus.file_checks import (
    group_by_recording,
    inspect_recordings,
    merge_inspections,
    should_use_processes,
)
from sldisent.corpus.inspection import find_untrained_classes, read_entries, survey
from sldisent.corpus.options import CorpusOptions
from sldisent.corpus.recordings import ClipReader, ClipResult
from sldisent.corpus.reuse import ReusableClips
from sldisent.data.clips import Clip
from sldisent.data.digests import compute_content_digests
from sldisent.data.entries import Entry
from sldisent.data.splits import format_duplicate_error
from sldisent.data.store import INDEX, Store, write_store
from sldisent.data.views import View
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.documents import check_output_directory, create_directory_atomically
from sldisent.io.processes import map_on_all_cpus
from sldisent.io.progress import create_progress_bar
from sldisent.io.remote import accept_output_url
from sldisent.keypoints.extractor import Extractor
from sldisent.keypoints.recording import NO_FRAMES_MESSAGE

logger = logging.getLogger(__name__)

_SKIP_HINT = "Correct it, or pass --skip-unreadable to omit such clips"
_MIN_FREE_SPACE_FRACTION = 0.3


@accept_output_url("out")
def prepare(
    source: str | PathLike,
    out: str | PathLike,
    *,
    skip_unreadable: bool = False,
    reuse: str | PathLike | None = None,
    **options: Any,
) -> Store:
    """Turn a corpus into the store `out`, which appears only once it is complete.

    Args:
        source: A manifest, an ELAN file, or a corpus directory.
        out: A new or empty directory.
        skip_unreadable: Leave out clips that cannot be read, and copies of clips in another split.
            Scores then give the coverage.
        reuse: An earlier store. Clips whose files, times and view are unchanged are copied from
            it instead of decoded. Its view and size become the defaults.
        options: See `CorpusOptions`.
    """
    out = Path(out)
    if (out / INDEX).is_file():
        raise UserError(
            f"{out}: already exists and is not empty; remove it or choose another directory. To "
            f"copy its unchanged clips instead of decoding them again, add --reuse {out}"
        )
    check_output_directory(out)
    previous_store = Store.open(reuse) if reuse else None
    if previous_store and options.get("view") in (None, previous_store.view.name):
        options["view"] = previous_store.view.name
        if options.get("size") is None:
            options["size"] = previous_store.view.size
    corpus = survey(source, **options)
    for line in corpus.summary():
        logger.info("%s", line)
    _check_row_errors(corpus.source, corpus.faults, len(corpus.entries), skip_unreadable)

    skipped: list[dict[str, Any]] = []
    keypoint_cache = out.resolve().with_name(f".{out.resolve().name}.keypoints")
    reader = ClipReader(
        corpus.source,
        corpus.view,
        _create_extractor(corpus.entries, corpus.faults),
        keypoint_cache,
        options.get("fps"),
        ReusableClips(previous_store, corpus.source, corpus.view) if previous_store else None,
    )
    with create_directory_atomically(out) as temporary_directory:
        _check_space(out, shutil.disk_usage(temporary_directory).free, corpus.estimated_bytes)
        results = _decode_clips(corpus.entries, corpus.faults, reader, temporary_directory)
        clips = _filter_valid_clips(
            corpus.source, _mark_cross_split_copies(results), skipped, skip_unreadable
        )
        try:
            with contextlib.closing(results):
                write_store(temporary_directory, corpus.view, clips, skipped, corpus.splits_given)
        except (OSError, RuntimeError) as error:  # ArrayRecord reports a full disk as the second.
            raise UserError(f"{out}: cannot be written ({error})") from error
    shutil.rmtree(keypoint_cache, ignore_errors=True)
    store = Store.open(out)
    if reader.reusable_clips:
        logger.info("Copied %d clips from %s", len(reader.reusable_clips.copied_rows), reuse)
    for head, names in find_untrained_classes(store.list_entries()).items():
        logger.warning(
            "%d %s classes are absent from training, and will count as missed: %s",
            len(names),
            head,
            format_truncated_list(names, 20),
        )
    return store


def iterate_corpus_clips(
    source: str | PathLike,
    view: View | None,
    *,
    require_labels: bool = True,
    skip_unreadable: bool = False,
    **options: Any,
) -> Iterator[tuple[Entry, Clip]]:
    """Yield each entry of a corpus with its clip, grouped by recording, and write no store.

    Signers are optional, and splits are neither drawn nor checked. Entries have their digests.

    Args:
        source: Anything that `prepare` reads, or one video or keypoint file.
        view: The view to render, which needs a video for every clip. None yields clips that have
            only keypoints. With None or the cues view, missing keypoints are extracted.
        require_labels: Raise `UserError` if the corpus has no label column.
        skip_unreadable: Log and omit the clips that cannot be read.
        options: See `CorpusOptions`. Those for the view and the splits have no effect.
    """
    settings = replace(CorpusOptions(**options), signer_dependent=True)
    _, path, entries, errors = read_entries(Path(source), settings, require_labels=require_labels)
    if view:
        errors = {
            entry.row: f"{entry.keypoints}: {NO_FRAMES_MESSAGE}"
            for entry in entries
            if not entry.video
        } | errors
    needs_keypoints = view is None or view.needs_keypoints
    extractor = settings.extractor or ("mediapipe" if needs_keypoints else "")
    invalid_entries = [entry for entry in entries if entry.row in errors]
    entries, file_errors = merge_inspections(
        inspect_recordings([e for e in entries if e.row not in errors], path, settings, extractor)
    )
    entries += invalid_entries
    errors |= file_errors
    _check_row_errors(path, errors, len(entries), skip_unreadable)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        reader = ClipReader(path, view, _create_extractor(entries, errors), directory, settings.fps)
        results = _decode_clips(entries, errors, reader, directory)
        with contextlib.closing(results):  # This cancels the workers that write in `directory`.
            for entry, clip in _filter_valid_clips(path, results, [], skip_unreadable):
                yield replace(entry, content_digests=compute_content_digests(clip)), clip


def _create_extractor(entries: list[Entry], errors: dict[int, str]) -> Extractor | None:
    names = (e.extractor for e in entries if not e.keypoints and e.row not in errors)
    name = next(names, "")
    return Extractor(name) if name else None


def _check_space(out: Path, free_bytes: int, estimated_bytes: int) -> None:
    if free_bytes < _MIN_FREE_SPACE_FRACTION * estimated_bytes:
        raise UserError(
            f"{out}: needs about {estimated_bytes / 1e6:,.1f} MB, and the disk has "
            f"{free_bytes / 1e6:,.1f} free"
        )


def _check_row_errors(
    source: Path, errors: dict[int, str], row_count: int, skip_unreadable: bool
) -> None:
    if errors and (not skip_unreadable or len(errors) == row_count):
        causes = (f"row {row}: {cause}" for row, cause in sorted(errors.items()))
        hint = "None of its clips can be read" if skip_unreadable else _SKIP_HINT
        raise UserError(f"{source}, {format_truncated_list(causes, separator='; ')}. {hint}")


def _decode_clips(
    entries: list[Entry], errors: dict[int, str], reader: ClipReader, spool_directory: Path
) -> Generator[ClipResult, None, None]:
    """Yield each of `entries` with its clip or error, reading one recording per worker."""
    groups = group_by_recording(entry for entry in entries if entry.row not in errors)

    # An extractor has processes of its own, and `reusable_clips` records what it copied.
    is_stateless = not (reader.extractor or reader.reusable_clips)
    use_processes = is_stateless and should_use_processes([entry.keypoints for entry in entries])
    yield from ((entry, UserError(errors[entry.row])) for entry in entries if entry.row in errors)
    with (
        # A cancelled thread may create a file during the cleanup.
        tempfile.TemporaryDirectory(dir=spool_directory, ignore_cleanup_errors=True) as directory,
        map_on_all_cpus(
            functools.partial(reader.spool_clips, directory=Path(directory)),
            groups,
            use_processes=use_processes,
        ) as paths,
        create_progress_bar("prepare", sum(map(len, groups)), "clip") as bar,
    ):
        for group, path in zip(groups, paths, strict=True):
            with path.open("rb") as file:
                path.unlink()
                for _ in group:
                    yield pickle.load(file)
                    bar.update()


def _mark_cross_split_copies(results: Iterable[ClipResult]) -> Iterator[ClipResult]:
    """Add content digests to `results`, and replace each cross-split copy with an error."""
    originals: dict[str, Entry] = {}
    for entry, result in results:
        if isinstance(result, UserError):
            yield entry, result
            continue
        digests = compute_content_digests(result)
        matches = [originals[digest] for digest in digests if digest in originals]
        if conflicts := [match for match in matches if match.split != entry.split]:
            yield entry, UserError(format_duplicate_error(conflicts[0], entry))
            continue
        for digest in digests:
            originals.setdefault(digest, entry)
        rows = sorted({*entry.footage, *(match.row for match in matches)})
        yield replace(entry, footage=rows, content_digests=digests), result


def _filter_valid_clips(
    source: Path,
    results: Iterable[ClipResult],
    skipped: list[dict[str, Any]],
    skip_unreadable: bool,
) -> Iterator[tuple[Entry, Clip]]:
    """Yield the `results` that are not errors, and append the others to `skipped`."""
    has_clips = False
    for entry, result in results:
        if isinstance(result, Clip):
            has_clips = True
            yield entry, result
            continue
        if not skip_unreadable:
            raise UserError(f"{source}, row {entry.row}: {result}. {_SKIP_HINT}")
        logger.warning("Skipped row %d: %s", entry.row, result)
        row_metadata = {
            "row": entry.row,
            "video": entry.source_file,
            "split": entry.split,
            "signer": entry.signer,
        }
        skipped.append(row_metadata | {"reason": str(result)})
    if not has_clips:
        raise UserError(f"{source}: none of its {len(skipped)} clips can be read")
