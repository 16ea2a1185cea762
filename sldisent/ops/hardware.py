"""Properties of the devices: their memory, and their fastest precision."""

import math
import re
from pathlib import Path
from typing import Any

import jax
import psutil

from sldisent.ops.kernels import has_fast_bfloat16

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_memory_size(device: Any = None) -> int:
    """Return the bytes of memory that this process may use on `device`, by default the host."""
    if device is not None and device.platform != "cpu":
        return device.memory_stats()["bytes_limit"]
    sizes = [psutil.virtual_memory().total]
    sizes += [
        int(text)
        for path in map(Path, _CGROUP_LIMITS)
        if path.exists() and (text := path.read_text().strip()).isdecimal()
    ]
    # Virtual CPU devices share the host's memory.
    return min(sizes) // (1 if device is None else jax.local_device_count())


def count_tree_bytes(tree: Any) -> int:
    """Return the total size of the arrays or `jax.ShapeDtypeStruct`s in `tree`."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def resolve_precision(precision: str, device: Any) -> str:
    """Return `precision`, or for "auto" the faster of "bfloat16" and "float32" on `device`."""
    if precision != "auto":
        return precision
    if device.platform == "cpu":
        return "bfloat16" if has_fast_bfloat16() else "float32"
    # NVIDIA GPUs below compute capability 8, such as Colab's T4, emulate bfloat16.
    is_emulated = re.match(r"[0-7]\.", getattr(device, "compute_capability", ""))
    return "float32" if is_emulated else "bfloat16"
