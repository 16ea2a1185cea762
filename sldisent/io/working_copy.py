"""Synchronisation of a directory in a bucket with its local working copy, through etils.

A kill at any point of an upload leaves the bucket consistent. A file is replaced by renaming a
temporary object. A directory is created or deleted while it contains `INCOMPLETE_MARKER`, and
readers treat such a directory as absent. Hidden files, such as locks, are never transferred.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import fsspec.config
from etils import epath
from etils.epath.stat_utils import StatResult

from sldisent.errors import UserError
from sldisent.io.documents import create_file_atomically, get_temporary_path
from sldisent.io.files import list_files
from sldisent.io.storage_errors import StorageError, wrap_write_errors
from sldisent.io.urls import get_working_copy_path

logger = logging.getLogger(__name__)

INCOMPLETE_MARKER = ".sldisent-incomplete"
# Any other directory is rejected before it is downloaded, since it may be a whole bucket.
_DOCUMENT_NAMES = ("store.json", "run.json", "sweep.json")
_ROOT = Path()
_THREAD_COUNT = 16
_BUFFER_BYTES = 8 << 20
_MIN_LOGGED_BYTES = 50 << 20
_MAX_DOWNLOAD_ATTEMPTS = 5

# By default, gcsfs caches listings forever, which would hide the writes of other hosts.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


class _Version(NamedTuple):
    """A synchronised local file has the `mtime` of its object."""

    byte_count: int
    mtime: float


class WorkingCopy:
    """The local `directory` that mirrors `url`. Paths in the methods are relative to both."""

    def __init__(self, url: str) -> None:
        self.directory = get_working_copy_path(url)
        self._url = epath.Path(url)
        self._remote_files: dict[Path, _Version] = {}  # As of the last transfer.
        self._incomplete_directories: list[Path] = []
        self._download_lock = filelock.FileLock(self._get_lock_path("download"))
        self._write_lock = filelock.FileLock(self._get_lock_path("write"), blocking=False)

    def download_changes(self) -> None:
        """Download the changes, unless a local writer is keeping `directory` up to date."""
        with self._download_lock, suppress(filelock.Timeout), self._write_lock:
            self._mirror_bucket()

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Download the changes, and exclude the other writers on this machine."""
        try:
            with self._download_lock:
                try:
                    self._write_lock.acquire()
                except filelock.Timeout:
                    raise UserError(
                        f"{self._url}: another sldisent process is writing here"
                    ) from None
                self._mirror_bucket()
            yield
        finally:
            self._write_lock.release()

    def upload_changes(self) -> None:
        """Replace changed files, then create new directories, and then delete removed ones.

        A checkpoint is thus never ahead of its metrics, and precedes the deletion of older ones.
        """
        local_files = self._list_local_files()
        changed_files = _find_changed_files(local_files, self._remote_files)
        new_directories = _find_absent_directories(local_files, self._remote_files)
        removed_directories = _find_absent_directories(self._remote_files, local_files)
        new_files = [path for path in changed_files if new_directories.intersection(path.parents)]
        replaced_files = sorted(set(changed_files) - set(new_files))
        self._log_transfer("Uploading", [local_files[path] for path in changed_files])
        with self._wrap_errors("cannot be written"):
            self._check_unchanged(replaced_files)
            while self._incomplete_directories:
                self._delete_incomplete_directory(self._incomplete_directories.pop())
            self._check_unchanged(new_files)
            _map_in_threads(self._replace_file, replaced_files)
            for directory in sorted(new_directories):
                self._write_marker(directory, new_files)
                files = [path for path in new_files if directory in path.parents]
                _map_in_threads(lambda path: self._upload_file(path, path), files)
                self._get_object(directory / INCOMPLETE_MARKER).unlink()
            for directory in removed_directories:
                self._write_marker(directory, self._remote_files)
                self._delete_incomplete_directory(directory)
            stats = _map_in_threads(lambda path: self._get_object(path).stat(), changed_files)
        for path, stat in zip(changed_files, stats, strict=True):
            self._record_version(path, _Version(stat.length, stat.mtime))
        self._remote_files = {path: self._remote_files[path] for path in local_files}

    def _check_unchanged(self, paths: list[Path]) -> None:
        """Detect a writer on another machine, which no lock excludes."""
        for path, stat in zip(paths, _map_in_threads(self._stat_path, paths), strict=True):
            if (stat and _Version(stat.length, stat.mtime)) != self._remote_files.get(path):
                raise StorageError(
                    f"{self._get_object(path)}: was changed by another process. Make sure that "
                    "only one command writes here, and run it again"
                )

    def _replace_file(self, path: Path) -> None:
        # Closing an object after a failed write would commit a truncated one.
        self._upload_file(path, get_temporary_path(path))
        self._get_object(get_temporary_path(path)).replace(self._get_object(path))

    def _upload_file(self, path: Path, target_path: Path) -> None:
        target = self._get_object(target_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with (self.directory / path).open("rb") as source_file, target.open("wb") as target_file:
            shutil.copyfileobj(source_file, target_file, _BUFFER_BYTES)

    def _write_marker(self, directory: Path, files: Iterable[Path]) -> None:
        """The marker lists the children of `directory` that are or contain some of `files`."""
        names = {
            path.relative_to(directory).parts[0] for path in files if directory in path.parents
        }
        self._get_object(directory).mkdir(parents=True, exist_ok=True)
        self._get_object(directory / INCOMPLETE_MARKER).write_text("\n".join(sorted(names)))

    def _read_marker(self, directory: Path) -> list[str]:
        return self._get_object(directory / INCOMPLETE_MARKER).read_text().splitlines()

    def _delete_incomplete_directory(self, directory: Path) -> None:
        """Delete the children that the marker lists, and then the marker."""
        if not self._get_object(directory / INCOMPLETE_MARKER).exists():
            return
        names = self._list_names(directory).intersection(self._read_marker(directory))
        _map_in_threads(_delete_object, [self._get_object(directory / name) for name in names])
        if directory == _ROOT:  # It may be the bucket itself.
            self._get_object(directory / INCOMPLETE_MARKER).unlink()
        else:
            self._get_object(directory).rmtree()

    def _mirror_bucket(self) -> None:
        """Repeat until no file changes, since a writer on another machine may be active."""
        with self._wrap_errors("cannot be read"):
            for _ in range(_MAX_DOWNLOAD_ATTEMPTS):
                with suppress(FileNotFoundError):
                    self._scan_bucket()
                    local_files = self._list_local_files()
                    self._delete_stale_paths()
                    if local_files == self._remote_files:
                        return
                    paths = _find_changed_files(self._remote_files, local_files)
                    self._log_transfer("Downloading", [self._remote_files[path] for path in paths])
                    _map_in_threads(self._download_file, paths)
        raise StorageError(f"{self._url}: changed during each download; try again")

    def _download_file(self, path: Path) -> None:
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        with (
            create_file_atomically(self.directory / path) as temporary_path,
            self._get_object(path).open("rb") as source_file,
            temporary_path.open("wb") as target_file,
        ):
            shutil.copyfileobj(source_file, target_file, _BUFFER_BYTES)
        self._record_version(path, self._remote_files[path])

    def _delete_stale_paths(self) -> None:
        expected_paths = {*self._remote_files, *_collect_parents(self._remote_files)}
        for path in sorted([self.directory, *self.directory.rglob("*")], reverse=True):
            if path.relative_to(self.directory) in expected_paths:
                continue
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink(missing_ok=True)

    def _scan_bucket(self) -> None:
        """Set `_remote_files` and `_incomplete_directories`, listing one level at a time."""
        self._remote_files = {}
        self._incomplete_directories = []
        directories = [_ROOT] if self._url.exists() else []
        if directories:
            self._check_root()
        while directories:
            paths = []
            listings = _map_in_threads(self._list_names, directories)
            for directory, names in zip(directories, listings, strict=True):
                if INCOMPLETE_MARKER in names:
                    self._incomplete_directories.append(directory)
                else:
                    paths += [directory / name for name in names if not name.startswith(".")]
            directories = []
            for path, stat in zip(paths, _map_in_threads(self._stat_path, paths), strict=True):
                if stat and stat.is_directory:
                    directories.append(path)
                elif stat:
                    self._remote_files[path] = _Version(stat.length, stat.mtime)

    def _check_root(self) -> None:
        if not self._url.is_dir():
            raise UserError(f"{self._url}: is not a directory")
        names = self._list_names(_ROOT)
        if INCOMPLETE_MARKER in names:
            names.difference_update(self._read_marker(_ROOT))
        if names.isdisjoint(_DOCUMENT_NAMES) and any(
            self._stat_path(Path(name)) for name in names if not name.startswith(".")
        ):
            raise UserError(
                f"{self._url}: is neither empty nor a store, run or sweep: it has none of "
                f"{', '.join(_DOCUMENT_NAMES)}"
            )

    def _list_names(self, directory: Path) -> set[str]:
        return {child.name for child in self._get_object(directory).iterdir()}

    def _stat_path(self, path: Path) -> StatResult | None:
        try:
            return self._get_object(path).stat()
        except FileNotFoundError:  # gcsfs lists a directory's placeholder object as its child.
            return None

    def _list_local_files(self) -> dict[Path, _Version]:
        stats = {path: path.stat() for path in list_files(self.directory)}
        return {
            path.relative_to(self.directory): _Version(stat.st_size, stat.st_mtime)
            for path, stat in stats.items()
        }

    def _record_version(self, path: Path, version: _Version) -> None:
        os.utime(self.directory / path, (version.mtime, version.mtime))
        self._remote_files[path] = version

    def _get_object(self, path: Path) -> epath.Path:
        return self._url.joinpath(*path.parts)

    def _get_lock_path(self, purpose: str) -> Path:
        return self.directory.with_name(f".{self.directory.name}.{purpose}.lock")

    def _log_transfer(self, verb: str, versions: list[_Version]) -> None:
        byte_count = sum(version.byte_count for version in versions)
        if byte_count >= _MIN_LOGGED_BYTES:
            logger.info("%s %.0f MB of %s", verb, byte_count / 1e6, self._url)

    @contextmanager
    def _wrap_errors(self, description: str) -> Iterator[None]:
        try:
            with wrap_write_errors(self.directory):
                yield
        except UserError:
            raise
        except Exception as error:  # gcsfs, google-auth and TensorFlow raise their own types.
            cause = f"{type(error).__name__}: {str(error)[:300]}"
            raise StorageError(f"{self._url}: {description} ({cause})") from error


def _delete_object(path: epath.Path) -> None:
    if path.is_dir():
        path.rmtree()
    else:
        path.unlink()


def _find_changed_files(files: dict[Path, _Version], others: dict[Path, _Version]) -> list[Path]:
    return [path for path, version in files.items() if others.get(path) != version]


def _find_absent_directories(files: Iterable[Path], others: Iterable[Path]) -> set[Path]:
    """Return the outermost directories that contain some of `files` and none of `others`."""
    directories = _collect_parents(files) - _collect_parents(others)
    return {directory for directory in directories if directories.isdisjoint(directory.parents)}


def _collect_parents(paths: Iterable[Path]) -> set[Path]:
    return {parent for path in paths for parent in path.parents}


def _map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        return list(executor.map(function, items))
