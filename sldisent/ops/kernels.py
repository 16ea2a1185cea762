"""Selection of the library that runs XLA's convolutions on the CPU.

jaxlib includes oneDNN, which is much faster than the default with few channels and in bfloat16.
Support depends on the jaxlib release and the processor, so a trial compilation detects it.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sldisent.io.parallel import get_cpu_count
from sldisent.ops.allocator import release_freed_memory

_ONEDNN_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_onednn_custom_call": True,
    # YNNPACK takes precedence, so its fusion types must exclude convolutions.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    ),
    "xla_cpu_prefer_vector_width": 512,
    # oneDNN's scratch memory is sized for the CPU count at compilation, and XLA aborts if a cached
    # program runs on more CPUs. This option, 32 by default, puts the count into the cache key.
    "xla_cpu_parallel_codegen_split_count": 32 + get_cpu_count(),
}


@functools.cache
def has_onednn() -> bool:
    """Return whether JAX runs on the CPU and can compile convolutions to oneDNN calls."""
    # Across hosts, `pmap` cannot be compiled ahead of its call, and so takes no options.
    if jax.default_backend() != "cpu" or jax.process_count() > 1:
        return False
    x = jax.ShapeDtypeStruct((8, 8, 8, 8), jnp.float32)
    lowered = jax.jit(lambda x: lax.conv(x, x, (1, 1), "SAME")).lower(x)
    try:
        return "__onednn$convolution" in (lowered.compile(_ONEDNN_OPTIONS).as_text() or "")
    except jax.errors.JaxRuntimeError:  # This jaxlib does not support the options.
        return False


def has_fast_bfloat16() -> bool:
    """Return whether oneDNN has native bfloat16 instructions. Emulation is slower than float32."""
    cpuinfo = Path("/proc/cpuinfo")
    return has_onednn() and cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text()


def compile_with_onednn(function: Any) -> Callable:
    """Wrap `function`, from `jax.jit` or `jax.pmap`, to compile with oneDNN if that is
    available.

    The wrapper takes positional arguments, and caches a program for each signature.
    """
    programs: dict[Any, Callable] = {}

    def call_compiled(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        key = structure, *map(jax.typeof, leaves)
        if key not in programs:
            programs[key] = function.lower(*arguments).compile(_ONEDNN_OPTIONS)
            release_freed_memory(immediately=True)  # Compilation can free gigabytes.
        return programs[key](*arguments)

    return call_compiled if has_onednn() else function


def call_unoptimised(function: Callable, *arguments: Any) -> Any:
    """Return `function(*arguments)`, compiled without LLVM's optimisations, for a single call.

    Optimising the random initialisers of a network takes ten times as long as running them.
    """
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    return jax.jit(function, compiler_options=options)(*arguments)


def set_matmul_precision(dtype: Any) -> AbstractContextManager:
    """Return a context in which float32 products are exact if `dtype` is float32.

    By default, GPUs round their operands to TF32 and TPUs to bfloat16.
    """
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")
