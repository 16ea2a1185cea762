"""Huge pages for XLA's scratch memory on the CPU.

XLA allocates gigabytes of scratch memory on every call of a step. glibc serves each such block
with a new `mmap`, whose 4 KiB page faults take up to a third of the step time.
"""

import ctypes
import functools
import importlib.util
import mmap
import os
import platform
import threading

# `mallopt` parameters, from glibc's malloc.h.
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_DEFAULT_MMAP_MAX = 65536
_RELEASE_DELAY_SECONDS = 0.1
_FENCE_BYTES = 64 << 20  # Larger than any free block, so it is allocated above the reserve.


@functools.cache
def _load_glibc() -> ctypes.CDLL | None:
    """Return glibc, or None if the C library is another one or JAX has an accelerator plugin."""
    # `jax.devices()` would start JAX's threads, which `use_huge_pages` must precede.
    has_accelerator = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if has_accelerator or platform.libc_ver()[0] != "glibc":
        return None
    return ctypes.CDLL(None)


@functools.cache
def use_huge_pages() -> None:
    """Configure malloc to serve the whole process from address space marked for huge pages.

    Call this before JAX starts its threads, because a thread keeps an arena that it already has.
    Does nothing without glibc, with an accelerator, or if the address space is limited.
    """
    libc = _load_glibc()
    if libc is None:
        return
    import resource

    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return
    libc.malloc.restype = ctypes.c_void_p
    reserve_bytes = os.sysconf("SC_PHYS_PAGES") * 3 // 4 * mmap.PAGESIZE
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    if reserve := libc.malloc(ctypes.c_size_t(reserve_bytes)):
        libc.malloc(ctypes.c_size_t(_FENCE_BYTES))  # Keeps the freed reserve in the heap.
        start = ctypes.c_void_p(reserve - reserve % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(reserve_bytes), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(reserve))
    libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)


def release_freed_memory(*, immediately: bool = False) -> None:
    """Return freed blocks to the system, because glibc often cannot reuse aligned ones.

    Changes no malloc setting. Unless `immediately` is true, a timer thread does so after a
    delay.
    """
    libc = _load_glibc()
    if libc is None:
        return
    if immediately:
        libc.malloc_trim(0)
        return
    # XLA frees its scratch memory only just after the results are ready.
    timer = threading.Timer(_RELEASE_DELAY_SECONDS, libc.malloc_trim, [0])
    timer.daemon = True
    timer.start()
