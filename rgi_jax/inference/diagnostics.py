"""Faults of the set-up that the estimate reveals: errors, and notes beside the result."""

from collections.abc import Sequence

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.geometry import WALL_NAMES, AnyArray
from rgi_jax.geometry.scene import SLOT_DIRECTIONS
from rgi_jax.inference.estimation import Estimate
from rgi_jax.inference.speed_of_sound import MAX_SCALE_ERRORS, create_scale_error
from rgi_jax.inference.walls import Walls, rotate_to_result_frame
from rgi_jax.results.types import RoomEstimate
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

FAULT_PROBABILITY = 0.8  # above it a set-up is rejected; below it the walls' probabilities fall
CONTRADICTION_PROBABILITY = 0.9  # that an alternative needs, so a symmetric solution is none
MIN_REPORTED_SLOPE = np.radians(0.5)  # less is within the error of a level array's fit
MIN_REPORTED_TILT = np.radians(2)


def check_scale(
    estimate: Estimate,
    fs: float,
    array: AnyArray,
    recording: PreprocessedRecording,
    is_speed_given: bool,
) -> None:
    """Raise `InputError` if the echoes clearly measure another array size than the stated one."""
    fit, posterior, limit = (
        estimate.solution.fit,
        estimate.posterior,
        MAX_SCALE_ERRORS[is_speed_given],
    )
    probability = posterior.weights @ (np.abs(posterior.alternatives.scale_error) > limit)
    error = float(fit.scene.scale_error)
    if abs(error) - 2 * fit.scale_std > limit and probability > FAULT_PROBABILITY:
        raise create_scale_error(error, fs, array, recording)


def check_setup(estimate: Estimate, positions: Sequence[int]) -> None:
    """Raise `InputError` if the array moved, or its z axis is not up.

    `positions` holds the index among the user's recordings of each observation.
    """
    posterior = estimate.unconstrained or estimate.posterior
    if (
        posterior.misoriented_probability > FAULT_PROBABILITY
        and estimate.observations.setup.spreads[0, 1] > 0
    ):
        raise InputError(
            "the echoes contradict the elements' vertical axis: no level floor and ceiling fit "
            "them. Say which axis is up, as in --up y."
        )
    moved = [
        str(positions[i] + 1)
        for i in np.flatnonzero(posterior.moved_probabilities > FAULT_PROBABILITY).tolist()
        if i
    ]
    if moved:
        raise InputError(
            f"position {' and '.join(moved)}: the array was moved after position 1, or this is "
            "not the same room. Fuse only recordings with the array in one pose."
        )


def describe_contradiction(estimate: Estimate, scale: float) -> list[str]:
    """Return a note if the echoes are confident of a room that violates a constraint."""
    other = estimate.unconstrained
    if other is None:
        return []
    distances, source = scale * other.scene.distances, scale * other.scene.sources[0]
    sides = (np.arange(4) - round(estimate.azimuth / (np.pi / 2))) % 4
    walls = dict(zip(WALL_NAMES, [*sides, 4, 5], strict=True))
    estimates = {
        name: (distances[slot], other.probabilities[slot]) for name, slot in walls.items()
    } | {
        "height": (distances[4] + distances[5], other.probabilities[-1]),
        "microphone_height": (distances[4] + source[2], other.probabilities[4]),
        "microphone_distance": (np.linalg.norm(source), other.probabilities[:4].max()),
    }
    default = (
        np.nan,
        other.probabilities[4] if "nearer" in estimate.violated else other.probabilities[:4].max(),
    )
    names = [
        name
        for name in estimate.violated
        if estimates.get(name, default)[1] > CONTRADICTION_PROBABILITY
    ]
    if not names:
        return []
    options = " and ".join(f"--{name.replace('_', '-')}" for name in names)
    values = [
        f"the {name.replace('_', ' ')} at {estimates[name][0]:.2f} m"
        for name in names
        if name in estimates
    ]
    alternative = f": they put {' and '.join(values)}" if values else ""
    return [
        f"The echoes contradict {options}{alternative}. The result keeps what you gave; check it."
    ]


def describe_geometry(estimate: Estimate, result: RoomEstimate, walls: Walls) -> list[str]:
    """Return notes on a sloping array and on leaning walls."""
    notes, scene = [], estimate.solution.fit.scene
    _, pitch, roll = scene.rotation
    slopes = rotate_to_result_frame(np.array([pitch, roll, 0]), estimate.azimuth)[:2]
    if np.hypot(*slopes) > MIN_REPORTED_SLOPE and result.walls["floor"].reliable:
        axis = int(np.abs(slopes).argmax())
        notes.append(
            f"The array {'rises' if slopes[axis] > 0 else 'falls'} by "
            f"{np.degrees(abs(slopes[axis])):.1f} "
            f"degrees toward +{'xy'[axis]}. The room is given level."
        )
    for name, slot in walls.slots.items():
        tilt = abs(np.arcsin(np.clip(scene.normals[slot] @ scene.normals[4], -1, 1)))
        is_measured = (
            estimate.solution.fit.slot_stds[slot, 1] < tilt / 4 and result.walls["floor"].reliable
        )
        if SLOT_DIRECTIONS[slot] < 4 and tilt > MIN_REPORTED_TILT and is_measured:
            notes.append(
                f"The {name} wall leans by about {np.degrees(tilt):.0f} degrees. "
                "It is given upright."
            )
    return notes
