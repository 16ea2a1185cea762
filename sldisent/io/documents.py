"""Versioned JSON documents, atomic file and directory creation, and directory locks."""

import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec

from sldisent.errors import UserError
from sldisent.io.storage_errors import OutOfSpaceError, StorageError, wrap_write_errors
from sldisent.io.urls import check_local_path

LOCK_FILENAME = ".lock"
_CHECKSUM_KEY = "checksum"


def format_json(value: Any, **options: Any) -> str:
    """Serialise `value` with `json.dumps` `options`, writing null for NaN and infinity."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), **options)


def write_document(path: Path, content: dict[str, Any], version: int) -> None:
    """Write `content` and its format `version` to `path` atomically."""
    text = format_json({"format_version": version, **content}, indent=1, ensure_ascii=False)
    with create_file_atomically(path) as temporary_path:
        # An undecodable file name has surrogates, whose backslash escapes are valid JSON.
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_document(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Return the content of `path`, whose format version must be at most `version`.

    `kind` describes the parent directory in error messages.
    """
    if not path.is_file():
        cause = f"it has no {path.name}" if path.parent.is_dir() else "no such directory"
        raise UserError(f"{path.parent}: is not {kind}: {cause}")
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        actual_version = int(content.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise StorageError(
            f"{path}: is damaged: expected a JSON object with an integer format_version"
        ) from None
    if actual_version > version:
        raise UserError(
            f"{path}: has format version {actual_version}, and this release reads up to "
            f"{version}; upgrade sldisent"
        )
    return content


def validate_document[Schema](content: dict[str, Any], schema: type[Schema], path: Path) -> Schema:
    """Convert `content`, which was read from `path`, to `schema`, or raise a `StorageError`."""
    try:
        return msgspec.convert(content, schema)
    except msgspec.ValidationError as error:
        raise StorageError(f"{path}: is damaged ({error})") from None


def add_checksum(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` with a checksum, which `validate_content` verifies."""
    return content | {_CHECKSUM_KEY: _compute_checksum(content)}


def validate_content(content: dict[str, Any], schema: Any, path: Path) -> dict[str, Any]:
    """Return `content`, read from `path`, without its checksum. It must match the type `schema`.

    The checksum is optional, since files from earlier releases have none.
    """
    fields = {key: value for key, value in content.items() if key != _CHECKSUM_KEY}
    validate_document(fields, schema, path)
    if _CHECKSUM_KEY in content and content[_CHECKSUM_KEY] != _compute_checksum(fields):
        raise StorageError(f"{path}: is damaged: its content does not match its checksum")
    return fields


def _compute_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(format_json(content, sort_keys=True).encode())


def get_temporary_path(path: Path) -> Path:
    """Return the temporary path that is written first and then renamed to `path`."""
    return path.with_name(f".{path.name}.partial")


def has_unrelated_files(directory: Path, document_name: str) -> bool:
    """Return whether `directory` has files besides its lock and a partial `document_name`."""
    allowed_paths = {directory / LOCK_FILENAME, get_temporary_path(directory / document_name)}
    return directory.exists() and (
        directory.is_file() or not allowed_paths.issuperset(directory.iterdir())
    )


def check_output_directory(directory: Path) -> None:
    """Raise `UserError` unless `directory` can be created atomically without data loss."""
    check_local_path(directory)
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UserError(
            f"{directory}: already exists and is not empty; remove it or choose another directory"
        )
    if directory.is_mount() or directory.resolve() == Path.cwd():
        raise UserError(
            f"{directory}: cannot be replaced by a new directory; specify a subdirectory of it"
        )


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `directory` if the block succeeds."""
    temporary_directory = get_temporary_path(directory.resolve())
    with wrap_write_errors(directory), lock_directory(temporary_directory):
        for stale_path in temporary_directory.iterdir():  # Left by a killed process.
            if stale_path.is_dir():
                shutil.rmtree(stale_path)
            elif stale_path.name != LOCK_FILENAME:
                stale_path.unlink()
        try:
            yield temporary_directory
            sync_tree(temporary_directory)
        except BaseException as error:
            shutil.rmtree(temporary_directory)
            if isinstance(error, OutOfSpaceError):  # It names a temporary path.
                error.path = directory
            raise
        temporary_directory.replace(directory.resolve())


def check_new_file(path: Path) -> None:
    """Raise `UserError` if `path` exists; otherwise create its parent directory."""
    check_local_path(path)
    if os.path.lexists(path):
        raise UserError(f"{path}: already exists; choose a new name")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def create_file_atomically(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path ending in `suffix`, and rename it to `path` if the block succeeds."""
    temporary_path = Path(f"{get_temporary_path(path)}{suffix}")
    try:
        with wrap_write_errors(path):
            yield temporary_path
            sync_tree(temporary_path)
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def sync_tree(root: Path) -> None:
    """Flush the file `root`, or all files under the directory `root`, to disk.

    A network file system may not report a full disk until then.
    """
    for path in filter(Path.is_file, [root, *root.rglob("*")]):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def append_record(file: FileIO, record: bytes) -> None:
    """Append all of `record` to the unbuffered `file`, or none of it if the write fails."""
    initial_size = file.seek(0, os.SEEK_END)
    with wrap_write_errors(file.name):
        try:
            while record:
                record = record[file.write(record) :]
        except OSError:
            with suppress(OSError):  # The write error is the one to report.
                file.truncate(initial_size)
            raise


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it, which ends with the process."""
    import filelock  # It imports asyncio, which would slow down `sldisent --help`.

    check_local_path(directory)
    try:
        with wrap_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(directory / LOCK_FILENAME).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"{directory}: another sldisent process is writing here") from None
    with lock:
        yield
