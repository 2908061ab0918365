"""Planes that return echoes which no wall of a scene explains."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry.image_sources import enumerate_surface_sequences, trace_paths
from rgi_jax.solver import moves
from rgi_jax.solver.forward import ORDER, scenes_to_rooms
from rgi_jax.solver.likelihood import SCAN_DISTANCES
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.scene import (
    FLOOR,
    RIGHT_ANGLE,
    Scenes,
    compute_norm,
    dot,
    mirror_points,
    wrap_to_right_angle,
)
from rgi_jax.solver.tuning import HOMES

PROPOSAL_ECHO_COUNT = 40  # echoes, over all recordings, whose directions suggest a plane's
MAX_REFLECTORS = 12
OBLIQUE_PENALTY, BEHIND_WALL_PENALTY = (
    3.0,
    2.0,
)  # nats against a skewed plane, and against one behind a wall
MIN_LOG_ODDS = 4.0  # nats, and half a nat more for each recording
ECHO_TOLERANCE = (0.05, 0.012)  # metres of path, and metres across the array


class Plane(NamedTuple):
    """A plane's normal and distance as in `Wall`, its log odds, and a reflection point."""

    normal: Float[np.ndarray, "3"]
    distance: float
    log_odds: float
    point: Float[np.ndarray, "3"]


def split_echoes_by_order(
    posterior: Posterior, scene: Scenes
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return per recording the echoes explained by up to `ORDER` reflections, and by more."""
    sequences = enumerate_surface_sequences(scene.sides + 2, 5 if scene.sides == 4 else 4)[1:]
    sequences = sequences[np.append(scene.is_detected[:, 0] > 0, True)[sequences].all(axis=1)]
    low, high = [], []
    for index, observation in enumerate(posterior.observations):
        evidence, room = observation.evidence, scenes_to_rooms(scene.select_source(index)).take(0)
        images, margins = trace_paths(room, np.zeros(3, np.float32), sequences)
        images, is_high_order = images[margins > 0].T, sequences[margins > 0, ORDER] >= 0
        cosines = scene.compute_apparent_cosines(images / compute_norm(images), evidence.axes)[
            ..., None
        ]
        range_errors = (
            compute_norm(images)[:, None]
            - compute_norm(room.microphone)
            - evidence.echoes.distances
        )
        direction_errors = (
            cosines - evidence.echoes.directions.T[:, None]
        ) * evidence.element_stds[:, None, None]
        is_match = (
            np.hypot(
                range_errors / ECHO_TOLERANCE[0], compute_norm(direction_errors) / ECHO_TOLERANCE[1]
            )
            < 0.7
        )
        low.append(np.flatnonzero(is_match[~is_high_order].any(axis=0)))
        high.append(np.flatnonzero(is_match[is_high_order].any(axis=0)))
    return low, high


def find_reflectors(posterior: Posterior, scene: Scenes) -> list[Plane]:
    """Return vertical and horizontal planes in the unexplained echoes, by decreasing odds."""
    posterior = posterior.exclude_echoes(
        list(map(np.union1d, *split_echoes_by_order(posterior, scene)))
    )
    angles = [scene.yaw[0, 0] + RIGHT_ANGLE * np.arange(4)]
    for index, observation in enumerate(posterior.observations):
        count = max(PROPOSAL_ECHO_COUNT // len(posterior.observations) // 2, 2)
        selected_indices = moves.rank_first_order_echoes(
            observation, count, observation.evidence.unclaimed
        )
        angles.append(
            moves.compute_bisectors(observation, scene, index, selected_indices)[0].ravel()
        )
    plane_angles = np.concatenate(angles)
    normals = np.stack([np.cos(plane_angles), np.sin(plane_angles), 0 * plane_angles])
    normals = np.column_stack([[0, 0, 1], [0, 0, -1], normals]).astype(np.float32)
    candidates = scene.repeat_scenes(normals.shape[1])
    upright = np.abs(normals[2]) < 0.5
    candidates.is_detected[:FLOOR] = 0
    candidates.is_detected[FLOOR:] *= upright
    scans = posterior.scan(
        candidates, normals, moves.select_partner_surfaces(candidates, normals, -1)
    )

    alignments = dot(scene.normals, normals)
    walls = np.where((alignments > 0.9) & (scene.is_detected > 0), scene.distances, np.inf).min(
        axis=0
    )
    oblique = np.append(
        [False, False], np.abs(wrap_to_right_angle(plane_angles - scene.yaw[0])) > np.radians(1.5)
    )
    scans -= OBLIQUE_PENALTY * oblique[:, None] + BEHIND_WALL_PENALTY * len(
        posterior.observations
    ) ** 0.5 * (walls[:, None] < SCAN_DISTANCES)
    scans -= (
        3 * len(posterior.observations) * np.log1p((SCAN_DISTANCES / HOMES.distance_scale) ** 3)
    )
    scans[
        (np.abs(SCAN_DISTANCES - walls[:, None]) < 0.06) & (alignments.max(axis=0) > 0.998)[:, None]
    ] = 0
    indices = moves.find_highest_peaks(scans, 3)
    scores = np.take_along_axis(scans, indices, axis=1)

    sources = scene.sources.reshape(-1, 3).T
    reflectors: list[Plane] = []
    reflector_echoes = np.zeros((0, 4, sources.shape[1]))
    for column, rank in zip(
        *np.unravel_index(np.argsort(-scores, axis=None), scores.shape), strict=True
    ):
        if (
            scores[column, rank] < MIN_LOG_ODDS + len(posterior.observations) / 2
            or len(reflectors) == MAX_REFLECTORS
        ):
            break
        normal, distance = normals[:, column, None], float(SCAN_DISTANCES[indices[column, rank]])
        images = mirror_points(sources, normal, distance)
        evidence = posterior.observations[0].evidence
        across = evidence.element_stds[:, None] * (evidence.axes @ (images / compute_norm(images)))
        echoes = np.vstack([compute_norm(images) / ECHO_TOLERANCE[0], across / ECHO_TOLERANCE[1]])
        if not ((np.abs(reflector_echoes - echoes) < 1).all(axis=1).mean(axis=1) >= 0.5).any():
            image = images[:, compute_norm(images).argmin()]
            point = image * distance / max(-dot(normal[:, 0], image), distance)
            reflectors.append(Plane(normal[:, 0], distance, float(scores[column, rank]), point))
            reflector_echoes = np.concatenate([reflector_echoes, echoes[None]])
    return reflectors
