"""Peaks as users get them: echoes with their walls, reflectivities, and reflectors."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import Float

from rgi_jax.estimator.paths import SEQUENCES
from rgi_jax.geometry import Array
from rgi_jax.inference.estimation import Estimate
from rgi_jax.inference.walls import rotate_to_result_frame
from rgi_jax.results.types import RELIABLE_METRES, Echo, Reflector, RoomEstimate, as_point
from rgi_jax.signal.observation import Observation

Label = tuple[tuple[str, ...], Float[np.ndarray, "3"]]  # an echo's walls, and its direction

REFLECTOR_PROBABILITY = 0.8  # below it, a peak is not reported as a piece of furniture
PRIOR_REFLECTIVITY, PRIOR_WEIGHT = 0.7, 0.1  # against a first-order echo's weight of 1


def get_observation(estimate: Estimate, position: int) -> Observation:
    """Return the observation of one position."""
    return jax.tree.map(lambda leaf: leaf[position], estimate.observations)


def list_echoes(
    observation: Observation,
    azimuth: float,
    distance: float,
    labels: Mapping[int, Label],
    microphone: int = 0,
    scale: float = 1.0,
) -> list[Echo]:
    """Return the direct sound from `distance` metres, and the detected or labelled echoes."""
    peaks, setup = observation
    cosines = np.vstack([setup.direct_cosines, peaks.cosines[1:]]) * scale
    measured = rotate_to_result_frame(cosines @ setup.axes, azimuth)
    rank, echoes = np.count_nonzero(setup.spreads), []
    for index in sorted(
        {0, *np.flatnonzero(peaks.is_detected).tolist(), *labels}, key=peaks.delays.item
    ):
        walls, direction = labels.get(index, (None if index else (), None))
        if rank == 3:
            direction = measured[index] / np.linalg.norm(measured[index])
        along = cosines[index, 0] if rank == 1 else measured[index, 0]
        angle = float(np.degrees(np.arccos(np.clip(along, -1, 1))))
        point = None if direction is None else as_point(direction)
        echoes.append(
            Echo(
                float(distance + peaks.delays[index] * scale),
                angle,
                float(peaks.strengths[index]),
                walls,
                microphone,
                point,
            )
        )
    return echoes


def label_peaks(estimate: Estimate, position: int, names: Mapping[int, str]) -> dict[int, Label]:
    """Return the walls and the direction of the direct sound and of each explained peak."""
    solution = estimate.solution
    images = np.vstack([solution.sources[position], solution.images[position, 1:]])
    directions = rotate_to_result_frame(
        images / np.linalg.norm(images, axis=1, keepdims=True), estimate.azimuth
    )
    labels: dict[int, Label] = {0: ((), directions[0])}
    is_specular = estimate.posterior.peak_probabilities[position, :, 0] > 0.5
    for index in np.flatnonzero((solution.paths[position] >= 0) & is_specular).tolist():
        slots = [slot for slot in SEQUENCES[solution.paths[position, index]].tolist() if slot >= 0]
        if all(slot in names for slot in slots):
            labels[index] = tuple(names[slot] for slot in slots), directions[index]
    return labels


def estimate_reflectivities(
    result: RoomEstimate, facing: Float[np.ndarray, "3"]
) -> dict[str, float]:
    """Regress the echoes' log strengths on their reflections, and their angle from `facing`."""
    names = list(result.walls)
    rows = [
        PRIOR_WEIGHT
        * np.column_stack([np.eye(len(names) + 1), np.log([PRIOR_REFLECTIVITY] * len(names) + [1])])
    ]
    for echo in result.echoes:
        # A path by floor and ceiling can coincide with its reverse, which doubles its strength.
        if echo.walls and echo.direction and not {"floor", "ceiling"} <= set(echo.walls):
            source = np.array(result.microphones[echo.microphone])
            rearward = (source / np.linalg.norm(source) - echo.direction) @ facing / 2
            row = [*map(echo.walls.count, names), rearward, np.log(echo.strength + 1e-6)]
            rows.append(np.array([row]) / len(echo.walls) ** 1.25)
    system = np.vstack(rows)
    logarithms = np.linalg.lstsq(system[:, :-1], system[:, -1])[0]
    used = {name for echo in result.echoes for name in echo.walls or ()}
    return {
        name: min(float(np.exp(value)), 1.0)
        for name, value in zip(names, logarithms, strict=False)
        if name in used
    }


def find_reflectors(
    estimate: Estimate, result: RoomEstimate, scale: float
) -> tuple[Reflector, ...]:
    """Return the planes inside the room whose echoes the network attributes to furniture."""
    probabilities = (
        estimate.posterior.peak_probabilities[..., 1:]
        * estimate.observations.setup.is_valid[:, None, None]
    )
    probabilities[:, 0] = 0
    reflectors: list[Reflector] = []
    for position, peak, kind in sorted(
        np.argwhere(probabilities > REFLECTOR_PROBABILITY).tolist(),
        key=lambda index: -probabilities[*index],
    ):
        source = rotate_to_result_frame(
            scale * estimate.solution.sources[position], estimate.azimuth
        )
        images = _locate_images(
            get_observation(estimate, position),
            peak,
            estimate.solution.sources[position],
            is_level=kind == 0,
        )
        probability = float(min(probabilities[position, peak, kind], 1 - 1e-6))
        for image in rotate_to_result_frame(scale * images, estimate.azimuth):
            normal = (source - image) / np.linalg.norm(source - image)
            distance = float(-normal @ (source + image) / 2)
            point = image * distance / max(-normal @ image, 1e-9)
            is_inside = (
                distance > 0
                and (
                    np.asarray(result.room.polygon.compute_clearances(point[None]))
                    > RELIABLE_METRES
                ).all()
            )
            if is_inside:
                if not any(
                    normal @ reflector.normal > 0.99
                    and abs(distance - reflector.distance) < RELIABLE_METRES
                    for reflector in reflectors
                ):
                    log_odds = float(np.log(probability / (1 - probability)))
                    reflectors.append(
                        Reflector(
                            as_point(normal), distance, log_odds, as_point(point), probability
                        )
                    )
                break
    return tuple(reflectors)


def _locate_images(
    observation: Observation, peak: int, source: Array, is_level: bool
) -> Float[np.ndarray, "candidates 3"]:
    """Return where a peak can come from if its plane is level, or upright; the likelier first."""
    length = np.linalg.norm(source) + observation.peaks.delays[peak]
    if is_level:
        return np.array([[*source[:2], -np.sqrt(length**2 - source[:2] @ source[:2])]])
    x, y, _ = length * observation.peaks.cosines[peak] @ observation.setup.axes
    radius = np.sqrt(length**2 - source[2] ** 2)
    if observation.setup.has_azimuth:
        return np.array([[*np.array([x, y]) * radius / np.hypot(x, y), source[2]]])
    y = np.sqrt(max(radius**2 - x**2, 0))
    return np.array([[x, y, source[2]], [x, -y, source[2]]])
