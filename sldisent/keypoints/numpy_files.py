"""Arrays in .npy and .npz files. Large ones are memory-mapped, and none is unpickled."""

import errno
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sldisent.errors import UserError

MAX_KEYPOINT_BYTES = 8 << 30
MIN_MAPPED_BYTES = 8 << 20
FIRST_FRAME_NAME = "0.npy"


def check_file_size(byte_count: int) -> None:
    """Raise a UserError if `byte_count` exceeds `MAX_KEYPOINT_BYTES`."""
    if byte_count > MAX_KEYPOINT_BYTES:
        raise UserError(f"keypoints may take at most {MAX_KEYPOINT_BYTES >> 30} GiB")


def load_arrays(
    path: Path, select_names: Callable[[list[str]], list[str]] = list
) -> dict[str, np.ndarray]:
    """Load the arrays of an .npz file that `select_names` returns, or an .npy as "keypoints"."""
    with _wrap_numpy_errors():
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            # A map keeps its file open, and a recording may have a file for each of many clips.
            is_large = content.nbytes >= MIN_MAPPED_BYTES
            return {"keypoints": content if is_large else np.array(content)}
        with content:
            return {name: _load_member(content, name) for name in select_names(content.files)}


def is_frame_sequence(path: Path) -> bool:
    """Return whether `path` is the first of 0.npy, 1.npy and so on, each a vector of one frame."""
    try:
        return path.name == FIRST_FRAME_NAME and load_arrays(path)["keypoints"].ndim == 1
    except (UserError, OSError, KeyError):
        return False


def load_frame_sequence(directory: Path) -> np.ndarray:
    """Stack the vectors in 0.npy, 1.npy and so on in `directory`."""
    paths = (directory / f"{index}.npy" for index in itertools.count())
    with _wrap_numpy_errors():
        return np.stack([np.load(path) for path in itertools.takewhile(Path.is_file, paths)])


def _load_member(archive: np.lib.npyio.NpzFile, name: str) -> np.ndarray:
    assert archive.zip is not None
    byte_count = archive.zip.getinfo(f"{name}.npy").file_size
    check_file_size(byte_count)
    if byte_count < MIN_MAPPED_BYTES:
        return np.asarray(archive[name])
    with tempfile.NamedTemporaryFile() as copy, archive.zip.open(f"{name}.npy") as member:
        shutil.copyfileobj(member, copy)
        copy.flush()
        return np.load(copy.name, mmap_mode="r")


@contextmanager
def _wrap_numpy_errors() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A corrupt archive can raise anything.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise UserError("is not an .npy or .npz file of plain numbers") from None
