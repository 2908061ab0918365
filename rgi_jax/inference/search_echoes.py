"""Convert the solver's echoes to `Echo` values, and estimate the walls' reflectivities."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import Array, Wall
from rgi_jax.geometry.image_sources import compute_image_sources
from rgi_jax.results.types import Echo, as_point
from rgi_jax.solver.forward import get_reflection_sequences
from rgi_jax.solver.modes import Mode
from rgi_jax.solver.view import View

Label = tuple[tuple[str, ...], Float[Array, "3"]]  # an echo's walls, and its direction


def list_view_echoes(
    observation: View,
    distance: float,
    labels: Mapping[int, Label],
    microphone: int = 0,
    scale: float = 1.0,
) -> list[Echo]:
    """Return one recording's direct sound, from `distance` metres, and its detected echoes."""
    evidence, rank = observation.evidence, observation.direct.rank
    delays = np.append(0, evidence.echoes.distances[1:])
    strengths = np.append(1, evidence.echoes.strengths[1:])
    cosines = np.vstack([observation.direct.cosines, evidence.echoes.directions[1:]]) * scale
    echoes = []
    for index in sorted({*range(evidence.detection_count + 1), *labels}, key=lambda k: delays[k]):
        walls, direction = labels.get(index, (None if index else (), None))
        measured = cosines[index] @ evidence.axes
        if rank == 3:
            direction = measured / np.linalg.norm(measured)
        along = cosines[index, 0] if rank == 1 else measured[0]
        echoes.append(
            Echo(
                float(distance + delays[index] * scale),
                float(np.degrees(np.arccos(np.clip(along, -1, 1)))),
                float(strengths[index]),
                walls,
                microphone,
                None if direction is None else as_point(direction),
            )
        )
    return echoes


def label_echoes(mode: Mode, position: int, names: tuple[str, ...]) -> dict[int, Label]:
    """Return the walls and direction of the direct sound and of each explained echo, by index."""
    paths, directions = _find_matched_paths(mode, position)
    sequences, source = (
        get_reflection_sequences(mode.scene.sides, mode.use_polygon_model),
        mode.scene.source(position)[:, 0],
    )
    labels: dict[int, Label] = {0: ((), source / np.linalg.norm(source))}
    for path, direction in zip(paths, directions, strict=True):
        walls = tuple(names[surface] for surface in sequences[path] if surface >= 0)
        labels[int(mode.echoes[position, path])] = walls, direction
    return labels


def estimate_reflectivities(mode: Mode, observations: tuple[View, ...]) -> list[float | None]:
    """Regress the matched echoes' log strengths on their reflection counts and direction."""
    sequences, surfaces = (
        get_reflection_sequences(mode.scene.sides, mode.use_polygon_model),
        len(mode.is_detected),
    )
    rows = [np.append(0.3 * np.eye(surfaces + 1), 0.3 * np.log([[0.7]] * surfaces + [[1]]), axis=1)]
    reflection_counts = np.zeros(surfaces)
    for position, observation in enumerate(observations):
        paths, directions = _find_matched_paths(mode, position)
        bounces = (sequences[paths, :, None] == np.arange(surfaces)).sum(axis=1)
        facing = observation.evidence.facing
        direct = mode.scene.source(position)[:, 0]
        rearward = (direct @ facing / np.linalg.norm(direct) - directions @ facing) / 2
        levels = np.log(observation.evidence.echoes.strengths[mode.echoes[position, paths]] + 1e-6)
        row = np.column_stack([bounces, rearward * mode.scene.directive[0, 0], levels])
        # A path via floor and ceiling may coincide with its reverse, which doubles its amplitude.
        is_unique = bounces[:, -2:].min(axis=1, keepdims=True) == 0
        rows.append(3 * is_unique * row / bounces.sum(axis=1, keepdims=True) ** 1.25)
        reflection_counts += bounces.sum(axis=0)
    system = np.concatenate(rows)
    logs = np.linalg.lstsq(system[:, :-1], system[:, -1])[0]
    return [
        min(float(np.exp(log)), 1.0) if count else None
        for log, count in zip(logs, reflection_counts, strict=False)
    ]


def _find_matched_paths(
    mode: Mode, position: int
) -> tuple[np.ndarray, Float[np.ndarray, "paths 3"]]:
    """Return the indices and arrival directions of the paths that match an echo."""
    paths = np.flatnonzero(
        (mode.log_likelihood_ratios[position] > 0.5) & (mode.echoes[position] > 0)
    )
    walls = Wall(mode.normals, mode.scene.distances[:, 0])
    sequences = get_reflection_sequences(mode.scene.sides, mode.use_polygon_model)[paths]
    images = compute_image_sources(walls, mode.scene.source(position)[:, 0], sequences)
    return paths, images / np.linalg.norm(images, axis=1, keepdims=True)
