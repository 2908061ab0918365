"""Timing, memory and tables, shared by the benchmarks."""

import platform
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from rgi_jax._runtime.cores import count_usable_cores

MIN_ROUNDS = 3
# Seconds. Numba's and XLA's threads spin after a call, which slows the other side's first one.
MIN_ROUND_SECONDS = 0.05


class Timing(NamedTuple):
    """Wall-clock seconds of a function's first call, and of its best later one."""

    first: float
    best: float

    @property
    def compile(self) -> float:
        return max(0.0, self.first - self.best)


def time_call(function: Callable[[], Any]) -> float:
    """Return the wall-clock seconds of one call, including the wait for its results."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _measure_best_call(function: Callable[[], Any]) -> float:
    calls = [time_call(function)]
    while sum(calls) < MIN_ROUND_SECONDS:
        calls.append(time_call(function))
    return min(calls)


def time_interleaved(*functions: Callable[[], Any], budget: float = 2.0) -> list[Timing]:
    """Time `functions` interleaved for about `budget` seconds, so that load affects all equally."""
    first_calls = [time_call(function) for function in functions]
    rounds: list[list[float]] = []
    end = time.perf_counter() + budget
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < end:
        rounds.append([_measure_best_call(function) for function in functions])
    return [Timing(first, min(later)) for first, *later in zip(first_calls, *rounds, strict=True)]


def measure_peak_megabytes(function: Callable[..., Any], *arguments: Any) -> float:
    """Return the peak allocation of the jitted `function`, with outputs but without arguments."""
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    assert memory is not None
    return (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e6


def disable_compilation_cache() -> None:
    """Disable the compilation cache, so that compile times are measured."""
    jax.config.update("jax_enable_compilation_cache", False)


def print_table(title: str, rows: Iterable[Mapping[str, object]]) -> None:
    """Print a Markdown table incrementally. The keys of the first row are the headings."""
    print(f"\n### {title}\n", flush=True)
    for index, row in enumerate(rows):
        if index == 0:
            print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)


def describe_machine() -> str:
    """Return the core count, the platform and the versions of Python and JAX."""
    return (
        f"{count_usable_cores()} {platform.machine()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, JAX {jax.__version__}"
    )
