"""Process-wide settings, and the lazily imported public API."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import sldisent
from sldisent.ops import allocator
from sldisent.runs.runtime import configure_process


@pytest.fixture
def libc(monkeypatch):
    """A mock of glibc, in a process whose allocator is not yet configured."""
    mock = Mock(**{"malloc.return_value": None})
    monkeypatch.setattr(allocator, "_load_glibc", lambda: mock)
    # Bypass the cache, which the call in conftest.py has filled.
    uncached = allocator.use_huge_pages.__wrapped__
    monkeypatch.setattr(allocator, "use_huge_pages", uncached)
    monkeypatch.setattr("sldisent.runs.runtime.use_huge_pages", uncached)
    return mock


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_configure_process_limits_malloc_arenas(libc):
    configure_process()
    libc.mallopt.assert_any_call(allocator._M_ARENA_MAX, 1)


def test_release_freed_memory_does_not_configure_allocator(libc):
    allocator.release_freed_memory(immediately=True)
    libc.malloc_trim.assert_called_once_with(0)
    libc.mallopt.assert_not_called()


def test_load_does_not_configure_allocator(libc):
    sldisent.load(Path(__file__).parent / "formats/v1/run")
    libc.mallopt.assert_not_called()
    libc.malloc.assert_not_called()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_convolution_cached_on_one_cpu_runs_on_all_cpus(tmp_path):
    program = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, numpy as np
from sldisent.ops.convolution import convolve_with_lax
from sldisent.ops.kernels import compile_with_onednn
convolve = compile_with_onednn(jax.jit(lambda x, kernel: convolve_with_lax(x, kernel, (1, 1))))
print(convolve(np.ones((64, 8, 8, 32), "f4"), np.ones((3, 3, 32, 40), "f4")).max())
"""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for cpu_count in (1, os.cpu_count()):
        command = [sys.executable, "-c", program, str(cpu_count)]
        assert float(subprocess.check_output(command, env=environment)) == 3 * 3 * 32


def test_public_names_resolve():
    assert {"load", "train", "UserError"} <= set(sldisent.__all__)
    assert dir(sldisent) == sldisent.__all__
    for name in sldisent.__all__:
        assert callable(getattr(sldisent, name)), name


def test_importing_cli_does_not_import_jax():
    program = "import sys, sldisent.cli.main; print('jax' in sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[1], text=True
    )
    assert output.strip() == "False"
