"""Compilation, device selection and batching for small functions called from the host."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any

import jax
import numpy as np

from rgi_jax._runtime.programs import call_stored

# These programs are too small to gain from a second core. Their barriers must outlast fusion, or a
# look-up joins the arithmetic around it, which then is not vectorised and takes three times as
# long. Unlike `batches.py` this keeps the default vector width: LLVM aborts on some at 512.
CPU_OPTIONS = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander",
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_backend_optimization_level": 1,  # compiles sooner, and runs as fast
}


def jit_with_stored_trace(
    function: Callable[..., Any], static_argnames: str | tuple[str, ...] = ()
) -> Any:
    """`jax.jit` for a top-level function, which on a CPU is traced only once for JAX's cache.

    Named tuples in its result must be named by its return annotation.
    """
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames

    @wraps(function)
    def call_with_stored_trace(*args: Any, **kwargs: Any) -> Any:
        arrays = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
        static = {name: arrays.pop(name) for name in names if name in arrays}
        return call_stored(function, arrays, static)

    for_cpu = jax.jit(call_with_stored_trace, static_argnames=names, compiler_options=CPU_OPTIONS)
    for_others = jax.jit(function, static_argnames=names)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        device = jax.default_device.value or jax.default_backend()
        on_a_cpu = getattr(device, "platform", device) == "cpu"
        return (for_cpu if on_a_cpu else for_others)(*args, **kwargs)

    return call


@contextmanager
def use_cpu_float32() -> Iterator[None]:
    """Compute on the CPU in single precision, whatever JAX's defaults are.

    Small batches gain nothing from an accelerator, and a GPU's scatter-add is not deterministic.
    """
    device = jax.default_device.value
    with suppress(RuntimeError):  # JAX_PLATFORMS can leave the CPU out
        device = jax.local_devices(backend="cpu")[0]
    with jax.default_device(device), jax.enable_x64(False):
        yield


def map_over_columns(function: Callable, size: int, *columns: Any, axis: int = -1) -> Any:
    """Apply a function to the columns of NumPy arrays, `size` at a time; join results on `axis`."""
    count = jax.tree.leaves(columns)[0].shape[-1]
    pieces = []
    for start in range(0, count, size):
        indices = np.minimum(np.arange(start, start + size), count - 1)
        pieces.append(function(*jax.tree.map(partial(np.take, indices=indices, axis=-1), columns)))
    keep = (slice(count),) if axis == 0 else (..., slice(count))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis=axis)[keep], *pieces)
