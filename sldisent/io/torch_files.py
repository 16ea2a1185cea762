"""The tensors in a file from `torch.save`. Nothing in the file is executed."""

import math
import pickle
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from sldisent.errors import UserError
from sldisent.io.pickles import PlainUnpickler

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES: dict[str, Any] = {
    "BFloat16Storage": jnp.bfloat16,
    "BoolStorage": np.bool_,
    "ByteStorage": np.uint8,
    "CharStorage": np.int8,
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "IntStorage": np.int32,
    "LongStorage": np.int64,
    "ShortStorage": np.int16,
}
# What a training checkpoint may hold beside its tensors, such as a scheduler's milestones.
_IGNORED_GLOBALS = {
    *(f"builtins.{name}" for name in ("bytearray", "bytes", "complex", "set")),
    "collections.Counter",
    "torch.Size",
    "torch.device",
}


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    """Load the state dict in `path` as float32, from a bare dict or a training checkpoint."""
    with path.open("rb") as file:
        try:
            return (
                _read_zipped(path) if file.peek(2)[:2] == b"PK" else _read_legacy_format(file, path)
            )
        except UserError:
            raise
        except Exception as error:  # A corrupt file can raise anything.
            match = re.search(r"(?:GLOBAL|it names) (\S+)", str(error))
            cause = f"it names {match[1]}" if match else type(error).__name__
            raise UserError(
                f"{path}: is not a PyTorch file of plain tensors and containers ({cause})"
            ) from None


def _extract_state(content: Any, tensor_type: type, path: Path) -> dict[str, Any]:
    state = content.get("model_state", content) if isinstance(content, dict) else None
    if not isinstance(state, dict):
        raise UserError(f"{path}: holds no dictionary of tensors")
    return {str(key): value for key, value in state.items() if isinstance(value, tensor_type)}


def _read_zipped(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise UserError(
            f"{path}: reading a PyTorch file needs `pip install 'torch>=2.10'`"
        ) from None
    if torch.__version__ < "2.10":  # Its class compares versions, not text.
        raise UserError(
            f"{path}: PyTorch {torch.__version__} can run code from a crafted file even with "
            "weights_only; `pip install 'torch>=2.10'`"
        )
    # Mapping the file spares reading the optimiser's state, two thirds of it.
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    state = _extract_state(content, torch.Tensor, path)
    return {key: tensor.detach().float().numpy() for key, tensor in state.items()}


class _Tensor(NamedTuple):
    """A view of a storage. Its offset and strides count elements."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_numpy(self, values: np.ndarray) -> np.ndarray:
        if 0 in self.shape:
            return np.zeros(self.shape, np.float32)
        if (
            math.prod(self.shape) > len(values)
            or min((self.offset, *self.shape, *self.strides)) < 0
        ):
            raise pickle.UnpicklingError("a tensor lies outside its storage")
        # Indexing checks the bounds, which a strided view would not.
        axes = np.indices(self.shape, sparse=True)
        steps = (axis * stride for axis, stride in zip(axes, self.strides, strict=True))
        return np.asarray(values[sum(steps, self.offset)], np.float32)


class _TensorUnpickler(PlainUnpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.storages: dict[str, tuple[np.dtype, int]] = {}  # Each with its length.

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in _DTYPES:
                return name
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *view: _Tensor(*view[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case _ if f"{module.replace('__builtin__', 'builtins')}.{name}" in _IGNORED_GLOBALS:
                return lambda *_: None
        return super().find_class(module, name)

    def persistent_load(self, pid: Any) -> str:
        match pid:
            case "storage", kind, storage, _, length, None:
                self.storages[storage] = np.dtype(_DTYPES[kind]), length
                return storage
        raise pickle.UnpicklingError("it refers to something other than a whole storage")


def _read_legacy_format(file: BinaryIO, path: Path) -> dict[str, np.ndarray]:
    """The format before PyTorch 1.6, which PyTorch 2.16 reads only by executing it.

    It has three pickles of a header, one of the content, one of the storages' names, and then
    each storage: its length, and its elements.
    """
    magic, _, _ = (PlainUnpickler(file).load() for _ in range(3))
    if magic != _LEGACY_MAGIC:
        raise pickle.UnpicklingError("it has another header")
    unpickler = _TensorUnpickler(file)
    state = _extract_state(unpickler.load(), _Tensor, path)
    storages = {}
    for storage in PlainUnpickler(file).load():
        dtype, length = unpickler.storages[storage]
        if file.read(8) != struct.pack("<Q", length):
            raise pickle.UnpicklingError("a storage has another length than its tensors state")
        storages[storage] = np.frombuffer(file.read(length * dtype.itemsize), dtype, length)
    if file.read(1):
        raise pickle.UnpicklingError("it goes on after its last storage")
    return {key: tensor.to_numpy(storages[tensor.storage]) for key, tensor in state.items()}
