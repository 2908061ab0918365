"""Responses to order 5, against pyroomacoustics in one process per core."""

import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.pool import Pool

import jax

import rgi_jax as rgi
from benchmarks.harness import (
    disable_compilation_cache,
    measure_peak_megabytes,
    print_table,
    time_interleaved,
)
from data_builders import reference
from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax.simulation import HOME

FS = 48_000
BATCHES, OTHER_BATCH = (1, 50, 500), 50
ARRAYS = (rgi.LinearArray.uniform(13, 0.06), rgi.LinearArray.uniform(64, 0.03))


def simulate_with_pyroomacoustics(array: rgi.LinearArray, room: rgi.Room) -> None:
    """Run pyroomacoustics at its fastest: with no filters, and without returning the responses."""
    reference.simulate_responses(room, FS, array, samples=1, high_pass=False)


def measure_against_pyroomacoustics(pool: Pool) -> Iterator[dict[str, object]]:
    for array in ARRAYS:
        prior = rgi.RoomPrior().holding(array)
        samples = jax.device_get(rgi.sample_rooms(jax.random.key(0), max(BATCHES), prior))
        simulate = partial(rgi.simulate, fs=FS, array=array)
        for batch in BATCHES:
            rooms = samples.take(slice(batch))
            singles = [rooms.take(index) for index in range(batch)]
            simulate_reference = partial(simulate_with_pyroomacoustics, array)
            run_reference = (
                partial(simulate_reference, singles[0])
                if batch == 1
                else partial(pool.map, simulate_reference, singles)
            )
            jax_calls = (partial(function, rooms) for function in (simulate, jax.jit(simulate)))
            jax_time, jit_time, reference_time = time_interleaved(*jax_calls, run_reference)
            yield {
                "Channels": array.channels,
                "Batch": batch,
                "Ours, ms per room": f"{1e3 * jax_time.best / batch:.2f}",
                "pyroomacoustics, ms per room": f"{1e3 * reference_time.best / batch:.2f}",
                "Ratio": f"{reference_time.best / jax_time.best:.1f}x",
                "Under jit": f"{reference_time.best / jit_time.best:.1f}x",
                "Compile, s": f"{jax_time.compile:.1f}",
                "Peak under jit, MB": f"{measure_peak_megabytes(simulate, rooms):.0f}",
            }


def measure_gradients_and_shapes() -> Iterator[dict[str, object]]:
    """Time gradients, L-shapes and furnished rooms under `jit`; they have no reference."""
    key, (array, _) = jax.random.key(0), ARRAYS
    ideal = partial(rgi.simulate, fs=FS, array=array, duration=0.1)
    furnished = partial(rgi.simulate_recording, key, fs=FS, array=array, effects=HOME.effects)
    cases = {
        "Six walls": (HOME.prior, ideal),
        "L-shape": (replace(HOME.prior, shapes=("l",)), ideal),
        "Furnished": (HOME.prior, furnished),
    }
    for name, (prior, simulate) in cases.items():
        rooms = rgi.sample_rooms(key, OTHER_BATCH, prior)
        functions = simulate, jax.grad(partial(compute_energy, simulate))
        forward, backward = time_interleaved(
            *(partial(jax.jit(function), rooms) for function in functions)
        )
        yield {
            "Rooms": name,
            "Responses, ms per room": f"{1e3 * forward.best / OTHER_BATCH:.2f}",
            "With the gradient, ms per room": f"{1e3 * backward.best / OTHER_BATCH:.2f}",
            "Compile, s": f"{forward.compile:.1f}, {backward.compile:.1f}",
        }


def compute_energy(simulate: Callable[[rgi.Room], jax.Array], rooms: rgi.Room) -> jax.Array:
    return (simulate(rooms) ** 2).sum()


def main() -> None:
    disable_compilation_cache()
    with multiprocessing.get_context("spawn").Pool(count_usable_cores()) as pool:
        print_table("Simulation to order 5", measure_against_pyroomacoustics(pool))
    print_table(
        f"Batches of {OTHER_BATCH} under jit, 13 channels, 0.1 s", measure_gradients_and_shapes()
    )


if __name__ == "__main__":
    main()
