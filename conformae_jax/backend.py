"""The kind of device that programs are compiled for, and the compiler's options for it."""

import enum
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# The autotuner chooses kernels by timing them, so two processes could round differently. Without it
# and Triton's products, which depend on it, compilation is also several times faster.
_GPU_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
# The older emitters halve the time to compile, and JAX 0.11 removed them.
_REDUCED_CPU_COMPILER_OPTIONS = {
    "xla_cpu_parallel_codegen_split_count": 2,
    **({"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}),
}

with jax.core.eval_context():
    _TOP_LEVEL_TRACE_STATE = get_opaque_trace_state()


class Optimization(enum.IntEnum):
    """How much a CPU program is optimised. Each value is LLVM's level.

    Against `FULL`, `REDUCED` compiles up to twice as fast and runs up to 1.4 times slower. For
    `NONE` both factors are five.
    """

    NONE = 0
    REDUCED = 1
    FULL = 3


def is_accelerator() -> bool:
    """Returns whether the default device is a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def is_gpu() -> bool:
    """Returns whether the default device is a GPU."""
    return jax.default_backend() == "gpu"


def jit_reproducibly(
    *, optimization: Optimization = Optimization.FULL, **jit_options: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Returns `jax.jit` with options under which a GPU gives the same bits in every process.

    JAX accepts compiler options only at the top level, so inside a caller's own `jax.jit`, the
    caller's options apply.

    Args:
      optimization: Lower for a function that does less work than its compilation.
      jit_options: For `jax.jit`.
    """
    return functools.partial(_ReproducibleFunction, optimization=optimization, **jit_options)


class _ReproducibleFunction:
    """A jitted function or method, with other compiler options for top-level calls."""

    def __init__(
        self, function: Callable[..., Any], optimization: Optimization, **jit_options: Any
    ) -> None:
        functools.update_wrapper(self, function)
        jit = functools.partial(jax.jit, function, **jit_options)
        self._plain = jit()
        self._by_backend = {"gpu": jit(compiler_options=_GPU_COMPILER_OPTIONS)}
        if optimization != Optimization.FULL:
            level = {"xla_backend_optimization_level": optimization.value}
            self._by_backend["cpu"] = jit(compiler_options=_REDUCED_CPU_COMPILER_OPTIONS | level)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._select_function()(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._select_function().trace(*args, **kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def _select_function(self) -> Any:
        if get_opaque_trace_state() != _TOP_LEVEL_TRACE_STATE:
            return self._plain
        return self._by_backend.get(jax.default_backend(), self._plain)
