"""The accuracy of `fit_room`, and an optimised line array against the uniform one."""

from collections.abc import Iterator
from itertools import product

import jax
import numpy as np
import tyro

import rgi_jax as rgi
from benchmarks.harness import print_table
from rgi_jax.geometry import is_valid
from rgi_jax.research import compute_cramer_rao_bound, compute_wall_error, fit_room, optimize_array

FS, DURATION = 16_000, 0.06
ARRAY = rgi.LinearArray.uniform(13, 0.06)
DISTANCE_OFFSET = 0.5  # metres, for every surface
CONVERGED_DISTANCE, CONVERGED_TILT = 0.01, np.radians(0.5)
# Name: the initial tilt error in degrees, the microphone's in metres, and the noise's level.
FIT_CASES = {
    "Walls 50 cm off": (0.0, 0.0, 0.0),
    "Also tilts 5 degrees and microphone 10 cm off, with noise": (5.0, 0.1, 3e-4),
}
TRAINING_ROOM_COUNT, HELD_OUT_ROOM_COUNT = 32, 200


def perturb_room(
    rng: np.random.Generator, room: rgi.Room, tilt_deg: float, microphone_offset: float
) -> rgi.Room:
    """Return a valid room with every surface moved by `DISTANCE_OFFSET`, in a random direction."""
    direction = rng.normal(size=3)
    initial = room._replace(
        tilts=room.tilts + np.radians(tilt_deg) * rng.choice([-1, 1], 4),
        microphone=room.microphone + microphone_offset * direction / np.linalg.norm(direction),
        absorption=np.full(6, 0.5),
    )
    signs = rng.permutation(list(product([-1, 1], repeat=6)))
    candidates = (initial._replace(distances=room.distances + DISTANCE_OFFSET * s) for s in signs)
    return next(candidate for candidate in candidates if is_valid(candidate, ARRAY.elements))


def measure_fits(room_count: int, seed: int) -> Iterator[dict[str, object]]:
    rooms = jax.device_get(rgi.sample_rooms(jax.random.key(seed), room_count))
    responses = np.asarray(rgi.simulate(rooms, FS, ARRAY, duration=DURATION))
    for name, (tilt_deg, microphone_offset, noise_std) in FIT_CASES.items():
        rng, errors = np.random.default_rng(seed), []
        for index, rirs in enumerate(responses):
            truth = rooms.take(index)
            initial = perturb_room(rng, truth, tilt_deg, microphone_offset)
            fit = fit_room(rirs + rng.normal(0, noise_std, rirs.shape), FS, ARRAY, initial)
            maxima = (np.abs(a - b).max() for a, b in zip(fit.room, truth, strict=True))
            errors.append([*maxima, fit.residual])
        distance, tilt, _, absorption, residual = np.transpose(errors)
        converged = (distance < CONVERGED_DISTANCE) & (tilt < CONVERGED_TILT)
        yield {
            "Start": name,
            "Within 1 cm and 0.5 degrees": f"{converged.sum()} of {room_count}",
            "Median worst distance, mm": f"{1e3 * np.median(distance):.2f}",
            "Median worst absorption": f"{np.median(absorption):.4f}",
            "Largest residual if converged": f"{residual[converged].max(initial=0):.3f}",
            "Residuals of the others": np.sort(residual[~converged]).round(3).tolist(),
        }


def measure_layouts(seed: int) -> Iterator[dict[str, object]]:
    room_count = TRAINING_ROOM_COUNT + HELD_OUT_ROOM_COUNT
    rooms = jax.device_get(rgi.sample_rooms(jax.random.key(seed + 1), room_count))
    held_out = rooms.take(slice(TRAINING_ROOM_COUNT, None))
    for order in (1, 2):
        optimized = optimize_array(rooms.take(slice(TRAINING_ROOM_COUNT)), ARRAY, order=order)
        uniform_errors, optimized_errors = (
            np.asarray(compute_wall_error(compute_cramer_rao_bound(held_out, array, order=order)))
            for array in (ARRAY, optimized)
        )
        ratios = optimized_errors / uniform_errors
        yield {
            "Order": order,
            "Uniform, median mm": f"{1e3 * np.median(uniform_errors):.2f}",
            "Optimised, median mm": f"{1e3 * np.median(optimized_errors):.2f}",
            "Geometric mean ratio": f"{np.exp(np.log(ratios).mean()):.3f}",
            "Rooms improved": f"{(ratios < 1).sum()} of {HELD_OUT_ROOM_COUNT}",
            "Positions, cm": np.sort(100 * optimized.x).round().astype(int).tolist(),
        }


def run(rooms: int = 40, seed: int = 0) -> None:
    """Print the tables.

    Args:
        rooms: The number of rooms to fit, for each start.
        seed: Selects the rooms and the initial errors.
    """
    print_table("fit_room in the paper's rooms, to order 5", measure_fits(rooms, seed))
    print_table("The wall error bound in held-out rooms, 13 elements", measure_layouts(seed))


def main() -> None:
    tyro.cli(run)


if __name__ == "__main__":
    main()
