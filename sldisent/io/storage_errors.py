"""Errors for a file that sldisent cannot write, or wrote earlier and cannot read back."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sldisent.errors import UserError

_OUT_OF_SPACE_CAUSES = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk is full (quota exceeded)",
    errno.EFBIG: "the file exceeds the maximum file size",
}


class StorageError(UserError):
    """A full disk or a damaged file. No other clip, trial or config avoids it, so never skip it."""


class OutOfSpaceError(StorageError):
    """Writing `path` failed for lack of space."""

    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: cannot be written: {self.cause}. Free some space and try again"


@contextmanager
def wrap_write_errors(path: Path | str) -> Iterator[None]:
    """Raise `OutOfSpaceError` for `path` if the block fails for lack of space."""
    try:
        yield
    except StorageError:
        raise
    except Exception as error:
        # TensorStore, ArrayRecord and FFmpeg have other exception types, but include strerror.
        for code, cause in _OUT_OF_SPACE_CAUSES.items():
            if os.strerror(code) in str(error):
                raise OutOfSpaceError(path, cause) from error
        raise
