"""Pickles of plain containers, numbers, text and numeric arrays. Nothing in them is executed.

The file's values are not passed to NumPy's unpickling, since an object array built from raw bytes
would be an array of pointers. Arrays are rebuilt from their bytes here instead.
"""

import collections
import gzip
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from sldisent.errors import UserError


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code
        self.order: Any = "="

    def __setstate__(self, state: tuple) -> None:
        self.order = state[1]

    def to_numpy(self) -> np.dtype:
        dtype = np.dtype(str(self.code))
        if dtype.kind not in "biufU":
            raise pickle.UnpicklingError(f"it holds an array of {dtype}")
        return dtype.newbyteorder(self.order)


class PickledArray:
    """A placeholder for a pickled array, which `np.asarray` converts."""

    def __init__(self, *_: object) -> None:
        self._array = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, is_fortran, data = state
        self._array = _create_array(data, dtype, shape, "F" if is_fortran else "C")._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)


def _create_array(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> PickledArray:
    array = PickledArray()
    array._array = np.frombuffer(data, _Dtype.to_numpy(dtype)).reshape(shape, order=order)
    return array


class PlainUnpickler(pickle._Unpickler):
    """Rejects every global except containers and arrays, for which it has substitutes.

    The public `pickle.Unpickler` sizes its memo by the largest index in the file, so one corrupt
    index allocates up to 64 GB, and it has no hook to prevent that. The private Python class has
    a dict as its memo. It would allocate a bytearray of any stated length, so those are read as
    bytes.
    """

    dispatch = pickle._Unpickler.dispatch | {
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def find_class(self, module: str, name: str) -> Any:
        # Fresh functions, not the classes, whose attributes a file could otherwise set.
        substitutes: dict[str, Any] = {
            "collections.OrderedDict": lambda *items: collections.OrderedDict(*items),
            "_codecs.encode": lambda text, _: text.encode("latin-1"),
            "numpy.dtype": lambda *arguments: _Dtype(*arguments),
            "numpy.ndarray": None,
            "numpy.core.multiarray._reconstruct": lambda *_: PickledArray(),
            "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(
                data, _Dtype.to_numpy(dtype)
            ).item(),
            "numpy.core.numeric._frombuffer": lambda *arguments: _create_array(*arguments),
        }
        key = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if key not in substitutes:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return substitutes[key]


def read_pickle(path: Path) -> Any:
    """Load the pickle at `path`, which may be gzipped."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            return PlainUnpickler(stream).load()
        except Exception as error:  # A corrupt pickle can raise anything.
            raise UserError(
                f"{path}: is not a pickle of plain containers and arrays ({error})"
            ) from None
