"""Radon maps and their gradients, against threaded Numba loops over precomputed delay tables."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numba
import numpy as np
import tyro

import rgi_jax as rgi
from benchmarks.harness import (
    disable_compilation_cache,
    measure_peak_megabytes,
    print_table,
    time_interleaved,
)
from rgi_jax.evaluation import PAPER_ARRAY
from rgi_jax.geometry import SPEED_OF_SOUND
from rgi_jax.signal.radon import ANGLES_DEG, RANGES
from rgi_jax.training.memory import reuse_freed_memory

FS = 48_000
BATCHES = (1, 50, 500)
CASES = {
    "13 even": (PAPER_ARRAY, FS, BATCHES),
    "13 uneven": (rgi.LinearArray(PAPER_ARRAY.x + 0.1 * PAPER_ARRAY.x**2), FS, BATCHES[:2]),
    "64 even": (rgi.LinearArray.uniform(64, 0.03), FS, BATCHES),
}


def build_delay_tables(
    array: rgi.LinearArray, fs: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a sample index and two interpolation weights per range, channel and angle."""
    ranges, angles = RANGES[:, None, None], np.deg2rad(ANGLES_DEG)
    paths = np.hypot(ranges * np.cos(angles) - array.x[:, None], ranges * np.sin(angles))
    fractions, indices = np.modf(paths * fs / SPEED_OF_SOUND)
    late = (paths * fractions).astype(np.float32)
    return indices.astype(np.uint32), paths.astype(np.float32) - late, late


@numba.njit(parallel=True, fastmath=True)
def compute_numba_maps(
    rirs: np.ndarray, index: np.ndarray, early: np.ndarray, late: np.ndarray
) -> np.ndarray:
    """Ranges are outermost, so that a row of the tables stays in cache for the whole batch."""
    positive = np.maximum(rirs, np.float32(0))
    ranges, channels, angles = index.shape
    maps = np.zeros((len(rirs), ranges, angles), np.float32)
    for n in numba.prange(ranges):
        for b in range(len(rirs)):
            for m in range(channels):
                for a in range(angles):
                    i = index[n, m, a]
                    maps[b, n, a] += (
                        early[n, m, a] * positive[b, m, i]
                        + late[n, m, a] * positive[b, m, i + np.uint32(1)]
                    )
    for b in numba.prange(len(rirs)):
        maps[b] *= 1 / maps[b].max()
    return maps


@numba.njit(parallel=True, fastmath=True)
def compute_numba_gradients(
    rirs: np.ndarray, weights: np.ndarray, index: np.ndarray, early: np.ndarray, late: np.ndarray
) -> np.ndarray:
    """Differentiate `compute_weighted_sum` for the responses, with one channel per thread."""
    ranges, channels, angles = index.shape
    gradients = np.zeros_like(rirs)
    for m in numba.prange(channels):
        for n in range(ranges):
            for b in range(len(rirs)):
                for a in range(angles):
                    i = index[n, m, a]
                    gradients[b, m, i] += early[n, m, a] * weights[b, n, a]
                    gradients[b, m, i + np.uint32(1)] += late[n, m, a] * weights[b, n, a]
    return gradients * (rirs > 0)


def compute_weighted_sum(rirs: jax.Array, x: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.vdot(weights, rgi.radon_transform(rirs, FS, rgi.LinearArray(x), normalize=False))


@partial(jax.jit, static_argnames="batch")
def fill_constant_maps(value: float, batch: int) -> jax.Array:
    """Allocate and fill the result: a lower bound on the time of any jitted implementation."""
    return jnp.full((batch, len(RANGES), len(ANGLES_DEG)), value, jnp.float32)


def simulate_batch(array: rgi.LinearArray, fs: int, batch: int) -> np.ndarray:
    prior = rgi.RoomPrior(side=(1.5, 3.5), back=(0.5, 1.0), array_length=float(np.ptp(array.x)))
    rooms = rgi.sample_rooms(jax.random.key(0), 10, prior)
    distinct = np.asarray(rgi.simulate(rooms, fs, array, duration=0.05))
    return np.resize(distinct, (batch, *distinct.shape[1:]))


def measure_maps() -> Iterator[dict[str, object]]:
    for name, (array, fs, batches) in CASES.items():
        tables = build_delay_tables(array, fs)
        transform = partial(rgi.radon_transform, fs=fs, array=array)
        for batch in batches:
            rirs = simulate_batch(array, fs, batch)
            run_jax = partial(transform, jax.device_put(rirs))
            jax_time, jit_time, numba_time, fill_time = time_interleaved(
                run_jax,
                partial(jax.jit(transform), *run_jax.args),
                partial(compute_numba_maps, rirs, *tables),
                partial(fill_constant_maps, 1.0, batch),
            )
            difference = np.abs(run_jax()[-1] - compute_numba_maps(rirs[-1:], *tables)[0]).max()
            yield {
                "Array": name,
                "Batch": batch,
                "Ours, ms per map": f"{1e3 * jax_time.best / batch:.2f}",
                "Numba, ms per map": f"{1e3 * numba_time.best / batch:.2f}",
                "Ratio": f"{numba_time.best / jax_time.best:.1f}x",
                "Under jit": f"{numba_time.best / jit_time.best:.1f}x",
                "A constant under jit": f"{numba_time.best / fill_time.best:.1f}x",
                "Largest difference": f"{difference:.0e}",
                "Compile, s": f"{jax_time.compile:.1f}",
                "Peak under jit, MB": f"{measure_peak_megabytes(transform, rirs):.0f}",
            }


def measure_gradients() -> Iterator[dict[str, object]]:
    tables, x = build_delay_tables(PAPER_ARRAY, FS), PAPER_ARRAY.x
    rirs_gradient = jax.jit(lambda rirs, weights: jax.grad(compute_weighted_sum)(rirs, x, weights))
    positions_gradient = jax.jit(jax.grad(compute_weighted_sum, 1))
    for batch in BATCHES[:2]:
        rirs = simulate_batch(PAPER_ARRAY, FS, batch)
        weights = np.random.default_rng(0).random((batch, len(RANGES), len(ANGLES_DEG)), np.float32)
        device_rirs, device_weights = jax.device_put((rirs, weights))
        run_jax, run_numba = (
            partial(rirs_gradient, device_rirs, device_weights),
            partial(compute_numba_gradients, rirs, weights, *tables),
        )
        jax_time, numba_time, positions_time = time_interleaved(
            run_jax, run_numba, partial(positions_gradient, device_rirs, x, device_weights)
        )
        expected = run_numba()
        yield {
            "Batch": batch,
            "For the responses, ms per map": f"{1e3 * jax_time.best / batch:.2f}",
            "Numba, ms per map": f"{1e3 * numba_time.best / batch:.2f}",
            "Ratio": f"{numba_time.best / jax_time.best:.1f}x",
            "Largest difference": f"{np.abs(run_jax() - expected).max() / expected.max():.0e}",
            "For the positions, ms per map": f"{1e3 * positions_time.best / batch:.2f}",
            "Compile, s": f"{jax_time.compile:.1f}",
        }


def run(reuse_memory: bool = False) -> None:
    """Print the tables.

    Args:
        reuse_memory: Keep freed memory in the process, so that page faults affect neither side.
    """
    if reuse_memory:
        reuse_freed_memory()
    disable_compilation_cache()
    print_table("Radon maps, 2099 x 181", measure_maps())
    print_table("Gradients of Radon maps under jit, 13 channels", measure_gradients())


def main() -> None:
    tyro.cli(run)


if __name__ == "__main__":
    main()
