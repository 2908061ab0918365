"""Impute the distances of undetected surfaces from the prior and the rest of the scene."""

from typing import Any

import numpy as np
from jaxtyping import Float

from rgi_jax.solver.facts import HEIGHT, MICROPHONE_HEIGHT
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.scene import CEILING, FLOOR, Scenes, dot
from rgi_jax.solver.tuning import HOMES

CLEARANCE = 0.6  # typical distance from the microphone to a wall, in metres
WALL_MOUNT_GAP = 0.25  # metres from a linear array to the wall that it is parallel to
# Width in metres of an unconstrained, undetected surface's distance range.
DEFAULT_RANGE_WIDTH = 3.5


def impute_undetected_surfaces(
    posterior: Posterior, scenes: Scenes
) -> tuple[Scenes, Float[np.ndarray, "surfaces batch"]]:
    """Return `scenes` with undetected surfaces imputed, and each imputed distance's std."""
    scenes, ranges = scenes[:], posterior.constraints.ranges
    sources = np.stack(
        [scenes.source(observation) for observation in range(len(posterior.observations))], axis=1
    )
    spans = np.full_like(scenes.distances, DEFAULT_RANGE_WIDTH)
    if scenes.sides == 4:
        spans[:FLOOR] = _impute_side_walls(posterior, scenes, sources)

    is_undetected, (floor, ceiling) = scenes.is_detected[FLOOR:] == 0, scenes.distances[FLOOR:]
    above = np.where(is_undetected[1], ranges[5, :, None], ceiling)
    lowest, highest = sources[2].min(axis=0), sources[2].max(axis=0)
    nearer = posterior.constraints.nearer
    limits = _intersect_ranges(
        ranges[4],
        ranges[HEIGHT, :, None] - above[::-1],
        (0.05 - np.minimum(lowest, 0), np.inf),
        ranges[MICROPHONE_HEIGHT, :, None] - np.array([lowest, highest]),
        (above[0] if nearer < 0 else 0, above[1] if nearer > 0 else np.inf),
    )
    typical = np.where(
        is_undetected[1], HOMES.ear_height - sources[2].mean(axis=0), HOMES.height - ceiling
    )
    floor[:] = np.where(is_undetected[0], _clip_with_margin(limits, typical), floor)
    spans[FLOOR] = limits[1] - limits[0]
    limits = _intersect_ranges(
        ranges[5],
        ranges[HEIGHT, :, None] - floor,
        (np.maximum(highest, 0) + 0.05, np.inf),
        (floor if nearer > 0 else 0, floor if nearer < 0 else np.inf),
    )
    ceiling[:] = np.where(
        is_undetected[1], _clip_with_margin(limits, HOMES.height - floor), ceiling
    )
    spans[CEILING] = np.minimum(
        np.ptp(ranges[5]), np.ptp(ranges[HEIGHT]) + is_undetected[0] * spans[FLOOR]
    )
    scenes.slope[:] *= ~is_undetected[1]
    if scenes.sides == 4:
        _shrink_imputed_walls(scenes, sources)
    return scenes, np.minimum(spans, DEFAULT_RANGE_WIDTH) / np.sqrt(12)


def _impute_side_walls(
    posterior: Posterior, scenes: Scenes, sources: Float[np.ndarray, "3  observations batch"]
) -> Float[np.ndarray, "4 batch"]:
    """Impute undetected side walls in place, and return the widths of their allowed ranges."""
    observation, is_undetected = posterior.observations[0], scenes.is_detected[:FLOOR] == 0
    scenes.angles[:] -= scenes.skew_angles * is_undetected
    normals, distances = scenes.normals[:, :FLOOR], scenes.distances[:FLOOR]
    array_extent = np.linalg.norm(
        observation.direct.half_aperture[:, None, None]
        * np.tensordot(observation.evidence.axes, normals, 1),
        axis=0,
    )
    source_extent = -dot(normals[:, :, None], sources[:, None]).min(axis=1)
    opposite = np.roll(np.where(is_undetected, HOMES.extent / 2, distances), 2, axis=0)
    typical = np.maximum(
        HOMES.extent - opposite, np.maximum(source_extent, array_extent) + CLEARANCE
    )
    is_behind_array = (observation.direct.rank == 1) & (
        dot(normals, observation.evidence.facing) > np.cos(np.radians(4))
    )
    typical = np.where(is_behind_array, array_extent + WALL_MOUNT_GAP, typical)
    typical = np.where(
        np.roll(is_behind_array & is_undetected, 2, axis=0),
        np.maximum(typical, HOMES.extent),
        typical,
    )
    allowed_ranges = posterior.constraints.ranges.T[:, scenes.quadrants.astype(int)]
    limits = _intersect_ranges(
        allowed_ranges, (np.maximum(source_extent, array_extent) + 0.02, np.inf)
    )
    distances[:] = np.where(is_undetected, _clip_with_margin(limits, typical), distances)
    return limits[1] - limits[0]


def _shrink_imputed_walls(
    scenes: Scenes, sources: Float[np.ndarray, "3  observations batch"]
) -> None:
    """Move imputed walls inward until converging detected surfaces no longer meet before them."""
    normals, distances = scenes.normals, scenes.distances[:FLOOR]
    lower_bound = np.maximum(-dot(normals[:, :FLOOR, None], sources[:, None]).min(axis=1), 0) + 0.05
    for _ in range(8):
        headroom = (
            dot(normals[:, CEILING], (*scenes.corners, -scenes.distances[FLOOR]))
            + scenes.distances[CEILING]
        )
        is_degenerate = (
            (scenes.lengths < 0.3)
            | (np.maximum(headroom, np.roll(headroom, -1, axis=0)) < 0.8)
            | (np.minimum(headroom, np.roll(headroom, -1, axis=0)) < 0.1)
        )
        is_degenerate &= scenes.is_detected[:FLOOR] == 0
        if not is_degenerate.any():
            break
        distances[:] = np.where(
            is_degenerate, lower_bound + 0.6 * (distances - lower_bound), distances
        )


def _intersect_ranges(*ranges: Any) -> tuple[np.ndarray, np.ndarray]:
    """Intersect (lower, upper) ranges. If two are disjoint, the earlier takes precedence."""
    lower_bound, upper_bound = ranges[0]
    for low, high in ranges[1:]:
        lower_bound, upper_bound = (
            np.clip(low, lower_bound, upper_bound),
            np.clip(high, lower_bound, upper_bound),
        )
    return lower_bound, upper_bound


def _clip_with_margin(limits: tuple[np.ndarray, np.ndarray], typical: np.ndarray) -> np.ndarray:
    """Clip `typical` to `limits` with a margin; a narrow range gives its midpoint."""
    margin = np.minimum((limits[1] - limits[0]) / 2, 0.15)
    return np.clip(typical, limits[0] + margin, limits[1] - margin)
