"""The batch scheduler: one call on an accelerator, and cache-sized chunks on a CPU.

XLA runs loop iterations sequentially, and parallelizing a small iteration often costs more than it
gains. So outside `jit`, `vmap` and `grad`, each core runs one single-threaded program on its own
chunks. NumPy allocates the output, because it requests huge pages, which are faster to map.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax._runtime.tracers import is_concrete

ALIGNMENT = 64  # bytes; `jax.device_put` does not copy an array with this alignment
SINGLE_THREAD_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,  # bits, where the CPU supports it
}


def is_accelerator_backend() -> bool:
    """Return whether JAX's default backend is a GPU or a TPU."""
    return jax.default_backend() != "cpu"


def map_in_chunks(
    function: Callable[..., Any],
    rows: Any,
    shared: tuple[Any, ...] = (),
    static: tuple[Hashable, ...] = (),
    *,
    cpu_chunk_size: int,
    axis: int = 0,
    finish: Callable[[Any], Any] = lambda outputs: outputs,
) -> Any:
    """Compile and call `function(rows, *shared, *static)`, on a CPU in chunks of rows.

    The chunks run on one thread per core, or in a compiled loop if the call is being traced.

    Args:
        function: Processes each row independently, like a `vmap`. It is compiled once for each
            `static`, so pass a function that is defined once.
        rows: A pytree of arrays with a common leading axis.
        shared: Arrays that every chunk receives whole.
        static: Hashable compile-time arguments.
        cpu_chunk_size: The maximum number of rows in a chunk.
        axis: The row axis of each output.
        finish: Applied to the assembled outputs. From threads these are writable NumPy arrays.

    Returns:
        The value of `finish`.
    """
    row_count = len(jax.tree.leaves(rows)[0])
    if is_accelerator_backend() or row_count <= cpu_chunk_size:
        return finish(_call_compiled(function, static, rows, shared))
    # Nearly equal chunks minimize the overlap of the last one.
    chunk_size = math.ceil(row_count / math.ceil(row_count / cpu_chunk_size))
    arguments = function, static, row_count, chunk_size, axis, rows, shared
    # Inside `jit` even a call on constants is traced, which the probe detects.
    if jax.device_count() == 1 and is_concrete(rows, shared, _make_probe()):
        return jax.device_put(finish(_run_in_threads(*arguments)))
    return finish(_run_in_loop(*arguments))


def _call_function(function: Callable[..., Any], static: tuple, rows: Any, shared: tuple) -> Any:
    return function(rows, *shared, *static)


_call_compiled = jax.jit(_call_function, static_argnums=(0, 1))
_call_single_threaded = jax.jit(
    _call_function, static_argnums=(0, 1), compiler_options=SINGLE_THREAD_OPTIONS
)


@jax.jit
def _make_probe() -> jax.Array:
    return jnp.zeros(0)


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_usable_cores(), thread_name_prefix="rgi_jax")


def _allocate_outputs(allocate: Callable[..., Any], shapes: Any, row_count: int, axis: int) -> Any:
    """Allocate arrays like a chunk's outputs, but with `row_count` rows along `axis`."""
    return jax.tree.map(
        lambda leaf: allocate((*leaf.shape[:axis], row_count, *leaf.shape[axis + 1 :]), leaf.dtype),
        shapes,
    )


def _allocate_aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT :][:byte_count].view(dtype).reshape(shape)


def _to_host(leaf: Any) -> Any:
    """Convert to NumPy, which slices faster; random keys have no NumPy dtype and stay as is."""
    return leaf if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else jax.device_get(leaf)


def _run_in_threads(
    function: Callable[..., Any],
    static: tuple,
    row_count: int,
    chunk_size: int,
    axis: int,
    rows: Any,
    shared: tuple,
) -> Any:
    rows, shared = jax.tree.map(_to_host, rows), jax.device_put(shared)
    use_x64 = jax.enable_x64.value

    def slice_chunk(start: int) -> Any:
        return jax.tree.map(lambda leaf: leaf[start : start + chunk_size], rows)

    shapes = _call_single_threaded.eval_shape(function, static, slice_chunk(0), shared)
    outputs = _allocate_outputs(_allocate_aligned, shapes, row_count, axis)

    def run_chunk(first_row: int) -> None:
        # The last chunk overlaps its predecessor, so that all share one compiled program.
        start = min(first_row, row_count - chunk_size)
        with jax.enable_x64(use_x64):  # the setting is thread-local
            chunk_outputs = _call_single_threaded(function, static, slice_chunk(start), shared)
        for output, values in zip(*map(jax.tree.leaves, (outputs, chunk_outputs)), strict=True):
            new_rows = np.asarray(values).swapaxes(0, axis)[first_row - start :]
            output.swapaxes(0, axis)[first_row : start + chunk_size] = new_rows

    list(_get_thread_pool().map(run_chunk, range(0, row_count, chunk_size)))
    return outputs


@partial(jax.jit, static_argnums=range(5))
def _run_in_loop(
    function: Callable[..., Any],
    static: tuple,
    row_count: int,
    chunk_size: int,
    axis: int,
    rows: Any,
    shared: tuple,
) -> Any:
    def compute_chunk(start: int | jax.Array) -> Any:
        chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, chunk_size), rows)
        return _call_function(function, static, chunk, shared)

    def run_chunk(index: jax.Array, outputs: Any) -> Any:
        start = jnp.minimum(index * chunk_size, row_count - chunk_size)
        write_chunk = partial(_write_chunk, axis, start, index * chunk_size - start)
        return jax.tree.map(write_chunk, outputs, compute_chunk(start))

    zeros = _allocate_outputs(jnp.zeros, jax.eval_shape(compute_chunk, 0), row_count, axis)
    return jax.lax.fori_loop(0, math.ceil(row_count / chunk_size), run_chunk, zeros)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _write_chunk(
    axis: int, start: jax.Array, overlap: jax.Array, output: jax.Array, chunk: jax.Array
) -> jax.Array:
    """Write `chunk` over rows that are zero, except that the first `overlap` already equal it."""
    return jax.lax.dynamic_update_slice_in_dim(output, chunk, start, axis)


@_write_chunk.defjvp
def _write_chunk_jvp(axis: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Add the tangent: the transpose of an overwrite would copy the whole output for each chunk."""
    (start, overlap, output, chunk), (*_, output_dot, chunk_dot) = primals, tangents
    if jnp.issubdtype(output.dtype, jnp.inexact):
        is_new_row = jax.lax.broadcasted_iota(start.dtype, chunk.shape, axis) >= overlap
        window = jax.lax.ScatterDimensionNumbers(tuple(range(chunk.ndim)), (), (axis,))
        output_dot = jax.lax.scatter_add(
            output_dot, start[None], jnp.where(is_new_row, chunk_dot, 0), window
        )
    return _write_chunk(axis, *primals), output_dot
