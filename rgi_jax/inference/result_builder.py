"""Write an estimate as the `Result` that users get."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rgi_jax.geometry import AnyArray
from rgi_jax.inference.diagnostics import describe_contradiction, describe_geometry
from rgi_jax.inference.echo_labels import (
    estimate_reflectivities,
    find_reflectors,
    get_observation,
    label_peaks,
    list_echoes,
)
from rgi_jax.inference.estimation import Estimate
from rgi_jax.inference.next_step import choose_next_step
from rgi_jax.inference.speed_of_sound import compute_air_fraction, describe_scale
from rgi_jax.inference.user_constraints import UserConstraints
from rgi_jax.inference.walls import build_walls, find_certain_extents, rotate_to_result_frame
from rgi_jax.result import Result
from rgi_jax.results.types import EXTENT_WALLS, RELIABLE_METRES, Interval, as_point
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

ARRAY_LENGTH_STD = 0.001  # metres


def build_result(
    estimate: Estimate,
    method: str,
    recordings: Sequence[PreprocessedRecording],
    constraints: UserConstraints,
    array: AnyArray,
    is_speed_given: bool,
    size_std: float | None = None,
) -> Result:
    """Name the walls and echoes of an estimate, with their uncertainties and the next step.

    Args:
        estimate: The room.
        method: Its name.
        recordings: That the room was estimated from.
        constraints: No wall or microphone lies outside them.
        array: As the user gave it.
        is_speed_given: Whether the speed of sound must be kept.
        size_std: The relative error of the array's stated size, if it is not one rigid device.
    """
    fit, speed, elements = (
        estimate.solution.fit,
        recordings[0].speed_of_sound,
        np.asarray(array.elements),
    )
    fraction = compute_air_fraction(
        size_std or ARRAY_LENGTH_STD / np.ptp(elements, axis=0).max(), is_speed_given
    )
    scale, scale_std = (
        float(1 / (1 + fraction * fit.scene.scale_error)),
        float(fraction * fit.scale_std),
    )
    sources = rotate_to_result_frame(estimate.solution.sources[: len(recordings)], estimate.azimuth)
    floor, _ = constraints.clip_vertical_distances(*(scale * fit.scene.distances[4:6]))
    microphones = [
        constraints.clip_microphone(scale * source, floor, index)
        for index, source in enumerate(sources)
    ]
    walls = build_walls(estimate, constraints, scale, scale_std, np.vstack([elements, microphones]))

    names, echoes, latencies = {slot: name for name, slot in walls.slots.items()}, [], []
    for index, recording in enumerate(recordings):
        distance, labels = (
            float(np.linalg.norm(microphones[index])),
            label_peaks(estimate, index, names),
        )
        echoes += list_echoes(
            get_observation(estimate, index), estimate.azimuth, distance, labels, index, scale
        )
        correction = (recording.direct.arrival - np.linalg.norm(sources[index])) / speed
        latencies.append(float(recording.latency + correction * (not recording.is_latency_fixed)))
    result = Result(
        method=method,
        walls=walls.estimates,
        microphones=tuple(map(as_point, microphones)),
        latencies=tuple(latencies),
        array=tuple(elements[:, 0].astype(float).tolist()),
        speed_of_sound=speed * scale,
        echoes=tuple(echoes),
        elements=tuple(map(as_point, elements)),
        outline=walls.outline,
        certain=find_certain_extents(estimate, walls),
    )
    has_azimuth = bool(get_observation(estimate, 0).setup.has_azimuth)
    facing = rotate_to_result_frame(np.array([0, 1.0, 0]) * (not has_azimuth), estimate.azimuth)
    reflectivities = estimate_reflectivities(result, facing)
    notes = [
        *describe_contradiction(estimate, scale),
        *describe_scale(float(fit.scene.scale_error), float(fit.scale_std), speed, is_speed_given),
        *describe_geometry(estimate, result, walls),
    ]
    return replace(
        result,
        walls={
            name: replace(wall, reflectivity=reflectivities.get(name))
            for name, wall in result.walls.items()
        },
        notes=tuple(notes),
        reflectors=find_reflectors(estimate, result, scale),
        intervals=_compute_intervals(result),
        next_step=choose_next_step(result, has_azimuth),
    )


def _compute_intervals(result: Result) -> dict[str, Interval]:
    """Return intervals of the extents, area and volume. Adding the walls' bounds errs wide."""
    ratios = {}
    for name, pair in EXTENT_WALLS.items():
        walls = [result.walls[wall_name] for wall_name in pair]
        bounds = np.array([wall.distance_interval for wall in walls], float)
        changes = np.nan_to_num(bounds, nan=np.inf).sum(axis=0) - sum(
            wall.distance for wall in walls
        )
        changes = (
            changes.clip(-RELIABLE_METRES, RELIABLE_METRES) if name in result.certain else changes
        )
        ratios[name] = (1 + changes / result.extents[name]).clip(0)
    # An uncertain corner may be absent, which would fill the plan's bounding rectangle.
    has_uncertain_corner = any(not wall.reliable for wall in list(result.walls.values())[6:])
    filled = (
        result.extents["width"] * result.extents["depth"] / result.area
        if has_uncertain_corner
        else 1
    )
    ratios["area"] = ratios["width"] * ratios["depth"] * [min(1 / filled, 1), max(filled, 1)]
    ratios["volume"] = ratios["area"] * ratios["height"]
    values = result.extents | {"area": result.area, "volume": result.volume}
    return {
        name: (
            float(lower * values[name]),
            float(upper * values[name]) if np.isfinite(upper) else None,
        )
        for name, (lower, upper) in ratios.items()
    }
