"""Process-wide settings: the allocator and the compilation cache."""

import functools
import os
import platform

import jax

from sldisent.io.files import get_cache_directory
from sldisent.ops.allocator import use_huge_pages

_MAX_CACHE_BYTES = 2 << 30


def configure_process() -> None:
    """Configure malloc for huge pages, and enable the compilation cache.

    The malloc settings apply to the whole process and cannot be undone, so only the command line
    and the functions that train call this. Call it before JAX starts its threads.
    """
    use_huge_pages()
    enable_compilation_cache()


@functools.cache
def enable_compilation_cache() -> None:
    """Cache compiled programs on disk, unless `jax_compilation_cache_dir` is already set."""
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    # A program is compiled for one processor, and a home directory may be shared by hosts.
    cache_directory = get_cache_directory() / "compiled" / platform.node()
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(cache_directory, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
