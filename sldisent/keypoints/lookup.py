"""Lookup of a video's keypoint file in a directory."""

import functools
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from sldisent.errors import UserError
from sldisent.io.files import list_files
from sldisent.io.tables import normalise_text
from sldisent.keypoints.landmark_tables import TABLE_SUFFIXES
from sldisent.keypoints.numpy_files import FIRST_FRAME_NAME, is_frame_sequence
from sldisent.keypoints.pose_files import OPENPOSE_FRAME

type _Key = tuple[str, ...]  # The parent directories and the stem of a video.

_ARRAY_SUFFIXES = (".npy", ".npz", ".pose")
# Failed lookups scan a directory again, but spend at most 1 / this of the elapsed time on it.
_RESCAN_INTERVAL_FACTOR = 20
_INDEX_LOCK = threading.Lock()


class NoKeypointsError(UserError):
    """A directory has no keypoint file for a video."""


class _DirectoryIndex:
    """The keypoint files under `directory`, by the key of their video."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.scan_directory()

    def scan_directory(self) -> None:
        start_time = time.monotonic()
        files = list(iterate_keypoint_files(self.directory))
        # A table beside an array file of the same stem is likely to hold annotations.
        array_stems = {key[-1] for key, path in files if path.suffix.lower() not in TABLE_SUFFIXES}
        self.by_key: dict[_Key, list[Path]] = defaultdict(list)
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        self.first_frames: dict[str, Path] = {}  # Of per-frame files in `directory` itself.
        for key, path in files:
            if path.suffix.lower() in TABLE_SUFFIXES and key[-1] in array_stems:
                continue
            self.by_key[key].append(path)
            self.by_stem[key[-1]].append(path)
            is_frame = path.suffix == ".json" or is_frame_sequence(path)
            if is_frame and path.parent == self.directory:
                self.first_frames[key[-1]] = path
        end_time = time.monotonic()
        self.next_scan_time = end_time + _RESCAN_INTERVAL_FACTOR * (end_time - start_time)

    def create_finder(self, videos: Sequence[Path]) -> Callable[[Path], Path]:
        keys = set(map(_get_video_key, videos))
        stem_counts = Counter(key[-1] for key in keys)

        def list_candidates(key: _Key) -> list[Path]:
            for start in range(len(key)):
                if key[start:] in self.by_key:
                    return self.by_key[key[start:]]
            return self.by_stem.get(key[-1], []) if stem_counts[key[-1]] <= 1 else []

        video_counts = Counter(path for key in keys for path in list_candidates(key))

        def find_file(video: Path) -> Path:
            key = _get_video_key(video)
            files = list_candidates(key)
            if key[-1] not in self.by_stem:
                raise NoKeypointsError(f"{self.directory}: has no keypoint file named {video.stem}")
            if len(files) != 1 or video_counts[files[0]] > 1:
                raise UserError(
                    f"{video}: several files have its name, so its keypoints must be the only "
                    f"{video.stem} in a subdirectory named like its own, {key[-2]}"
                )
            return files[0]

        return find_file

    def find_file(self, video: Path | None) -> Path:
        if len(self.first_frames) == 1:
            return next(iter(self.first_frames.values()))
        if video is None:
            raise UserError(f"{self.directory}: no such keypoint file")
        return self.first_frames.get(normalise_text(video.stem)) or self.create_finder([video])(
            video
        )


def is_keypoint_file(path: str | os.PathLike) -> bool:
    """Return whether `path` is named like a file with one recording's keypoints."""
    path = Path(path)
    has_suffix = path.suffix.lower() in (*_ARRAY_SUFFIXES, *TABLE_SUFFIXES)
    return has_suffix or bool(OPENPOSE_FRAME.fullmatch(path.name))


def create_keypoint_finder(source: Path, videos: Sequence[Path]) -> Callable[[Path], Path]:
    """Return a function from each of `videos` to its keypoint file.

    `source` is a single video's file, a .pkl of many, or a directory whose files have their stems.
    Where videos share a stem, the files must be in subdirectories named like theirs.
    """
    if source.is_dir():
        return _DirectoryIndex(source).create_finder(videos)
    if len(set(map(_get_video_key, videos))) > 1 and source.suffix.lower() != ".pkl":
        raise UserError(
            f"{source}: is not a folder, which the keypoints of several videos must be in"
        )
    return lambda _: source


def find_keypoint_file(directory: Path, video: Path | None) -> Path:
    """Return the first frame of the only per-frame sequence in `directory`, or `video`'s file.

    The index is cached, because every row of a manifest may name the same directory.
    """
    with _INDEX_LOCK:
        index = _get_cached_index(directory, directory.resolve(), directory.stat().st_mtime_ns)
        # A change in a subdirectory does not alter the modification time of `directory`.
        can_rescan = time.monotonic() >= index.next_scan_time
        try:
            if (path := index.find_file(video)).is_file():
                return path
        except UserError:
            if not can_rescan:
                raise
        if can_rescan:
            index.scan_directory()
        return index.find_file(video)


@functools.lru_cache(maxsize=4096)
def _get_cached_index(directory: Path, real_path: Path, mtime_ns: int) -> _DirectoryIndex:
    return _DirectoryIndex(directory)


def _get_video_key(video: Path) -> _Key:
    return tuple(
        map(normalise_text, Path(os.path.normpath(video.absolute())).with_suffix("").parts)
    )


def iterate_keypoint_files(directory: Path) -> Iterator[tuple[_Key, Path]]:
    """Yield each keypoint file under `directory` with its key; of per-frame files, the first."""
    paths = list_files(directory)
    sequence_directories = {path.parent for path in paths if is_frame_sequence(path)}
    for path in paths:
        frame = OPENPOSE_FRAME.fullmatch(path.name)
        if frame and not int(frame["number"]):
            stem = frame["video"] or path.parent.name
        elif path.parent in sequence_directories:
            if path.name != FIRST_FRAME_NAME:
                continue
            stem = path.parent.name
        elif path.suffix.lower() in (*_ARRAY_SUFFIXES, *TABLE_SUFFIXES):
            stem = path.stem
        else:
            continue
        parents = path.parent.relative_to(directory).parts
        if parents[-1:] == (stem,) and (frame or path.parent in sequence_directories):
            parents = parents[:-1]
        yield tuple(map(normalise_text, (*parents, stem))), path
