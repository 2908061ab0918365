"""The walls of a result: named, closed into a floor plan, and each with its uncertainty."""

from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Float

from rgi_jax.estimator.constraints import UNBOUNDED
from rgi_jax.estimator.grid import DISTANCE_GRID, GRID_EDGES
from rgi_jax.estimator.solution import Posterior
from rgi_jax.geometry import SQUARE_NORMALS, WALL_NAMES, Array
from rgi_jax.geometry.scene import CUT, NOTCH, SLOT_COUNT, SLOT_DIRECTIONS
from rgi_jax.inference.estimation import Estimate
from rgi_jax.inference.user_constraints import MEASUREMENT_TOLERANCE, UserConstraints
from rgi_jax.results.types import (
    EXTENT_WALLS,
    RELIABLE_DEGREES,
    RELIABLE_METRES,
    Interval,
    Status,
    WallEstimate,
    as_point,
    assign_side_names,
)

RELIABLE_PROBABILITY = 0.98  # the lowest at which under 1% of held-out reliable walls are wrong
COVERAGE = 0.95  # of an interval
CLEARANCE = 0.01  # metres from a wall to any element or microphone
MIN_WALL_LENGTH = 0.05  # metres
LEVEL_SLOPE = 0.015  # a ceiling that slopes less is level, but for a builder's error
# The least probability of one alternative distance, and of all of them together.
ALTERNATIVE_PROBABILITY, ALTERNATIVE_COVERAGE = 0.1, 0.85


class Walls(NamedTuple):
    """The named walls, the side walls' names anticlockwise, and each name's slot in the scene."""

    estimates: dict[str, WallEstimate]
    outline: tuple[str, ...]
    slots: dict[str, int]


def rotate_to_result_frame(
    vectors: Float[Array, "*batch 3"], azimuth: float
) -> Float[np.ndarray, "*batch 3"]:
    """Convert vectors from the estimator's frame, whose x axis is at `azimuth` radians."""
    cosine, sine = np.round([np.cos(azimuth), np.sin(azimuth)], 15)
    return np.asarray(vectors, float) @ np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])


def build_walls(
    estimate: Estimate,
    constraints: UserConstraints,
    scale: float,
    scale_std: float,
    points: Float[np.ndarray, "points 3"],
) -> Walls:
    """Return the walls of an estimate.

    Args:
        estimate: The room.
        constraints: No wall lies outside them.
        scale, scale_std: The factor that corrects lengths for the speed of sound, and its error.
        points: The elements and microphones, which the walls must enclose.
    """
    posterior, scene = estimate.posterior, estimate.solution.fit.scene
    fitted_normals = rotate_to_result_frame(estimate.solution.normals, estimate.azimuth)
    fitted_distances = scale * np.asarray(scene.distances, float)
    normals, distances = _close_room(fitted_normals, fitted_distances, constraints, points)
    sides = _list_side_slots(normals, distances, scene.corner_types, posterior.probabilities)
    outline = assign_side_names(normals[sides], distances[sides])
    slots = dict(zip((*outline, "floor", "ceiling"), (*sides, 4, 5), strict=True))

    # A probability refers to the plane that was assessed, and excludes any other plane.
    probabilities = posterior.probabilities[:SLOT_COUNT].astype(float)
    is_moved = np.abs(distances - scale * posterior.scene.distances) > RELIABLE_METRES
    is_moved |= (normals * fitted_normals).sum(axis=1) < np.cos(np.radians(RELIABLE_DEGREES / 2))
    probabilities = np.where(is_moved, np.minimum(probabilities, 1 - probabilities), probabilities)
    if (other := estimate.unconstrained) is not None:
        is_parallel = posterior.scene.normals[:6] @ other.scene.normals[:6].T > 0.7
        differs = np.abs(scene.distances[:6, None] - other.scene.distances[:6]) > RELIABLE_METRES
        probabilities[:6] = np.minimum(
            probabilities[:6], 1 - (is_parallel * differs) @ other.probabilities[:6]
        )

    estimates, stds = {}, estimate.solution.fit.slot_stds.astype(float)
    for name in dict.fromkeys((*WALL_NAMES, *outline)):
        slot = slots[name]
        distance, probability = float(distances[slot]), float(probabilities[slot].clip(0, 1))
        std = float(np.hypot(stds[slot, 2], scale_std * distance))
        bounds = (
            constraints.ranges[WALL_NAMES.index(name)]
            if name in WALL_NAMES
            else np.array(UNBOUNDED)
        )
        marginal = _compute_marginal(posterior, slot, distance / scale, probability)
        status = _get_status(posterior, slot, probability, constraints.is_given(name))
        estimates[name] = WallEstimate(
            normal=as_point(normals[slot]),
            distance=distance,
            distance_std=std,
            angle_std_deg=float(
                np.degrees(stds[slot, 0] if slot not in (4, 5) else np.hypot(*stds[slot, :2]))
            ),
            reliable=status == "reliable",
            rivals=()
            if status == "reliable"
            else _find_alternative_distances(posterior, slot, marginal, scale, bounds),
            probability=probability,
            distance_interval=_compute_interval(
                marginal, scale, distance, std, probability, bounds, slot < 6
            ),
            status=status,
        )
    return Walls(estimates, outline, slots)


def find_certain_extents(estimate: Estimate, walls: Walls) -> tuple[str, ...]:
    """Return the extents that are reliable although one of their walls is not."""
    if estimate.unconstrained is not None:
        return ()
    rows = {
        name: SLOT_COUNT + (1, 0, 1, 0, 2, 2)[SLOT_DIRECTIONS[walls.slots[pair[0]]]]
        for name, pair in EXTENT_WALLS.items()
    }
    return tuple(
        name
        for name, pair in EXTENT_WALLS.items()
        if estimate.posterior.probabilities[rows[name]] >= RELIABLE_PROBABILITY
        and not all(walls.estimates[wall].reliable for wall in pair)
    )


def _close_room(
    normals: np.ndarray, distances: np.ndarray, constraints: UserConstraints, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest planes that satisfy the constraints and enclose `points`."""
    normals, distances = normals.copy(), distances.copy()
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    if constraints.shape == "rectangular" or np.hypot(*normals[5, :2]) < LEVEL_SLOPE:
        normals[5] = 0, 0, -1
    directions = normals[:4, 0] + 1j * normals[:4, 1]
    mean_turn = np.angle((directions / SQUARE_NORMALS).sum())
    order = (np.arange(4) - round(mean_turn / (np.pi / 2))) % 4  # the slot of each named wall
    turns = np.angle(directions[order] / SQUARE_NORMALS)
    limit = (
        np.pi if constraints.bounds.tilt_deg is None else np.radians(constraints.bounds.tilt_deg)
    )
    distances[order] = distances[order].clip(*constraints.ranges[:4].T)
    distances[4:6] = distances[4:6].clip(*constraints.ranges[4:6].T)
    upright = -normals[5, 2]
    distances[4], ceiling = constraints.clip_vertical_distances(
        distances[4], distances[5] / upright
    )
    distances[5] = np.clip(ceiling * upright, *constraints.ranges[5])
    # Walls that were estimated one by one can cross, so they are turned toward square until not.
    for fraction in (0,) if constraints.shape == "rectangular" else (1, 0.75, 0.5, 0.25, 0):
        angles = (turns.mean() + fraction * (turns - turns.mean())).clip(-limit, limit)
        directions = np.exp(1j * angles) * SQUARE_NORMALS
        normals[order, :2] = np.column_stack([directions.real, directions.imag])
        enclosing = np.maximum(distances[:6], CLEARANCE - (points @ normals[:6].T).min(axis=0))
        if _is_simple_plan(normals[:4], enclosing[:4]):
            break
    distances[:6] = enclosing
    corners = _intersect_walls(normals[:4], distances[:4])
    while (
        corners @ normals[5, :2] + distances[5] - distances[4] * normals[5, 2]
    ).min() < CLEARANCE:
        normals[5, :2] /= 2
        normals[5] /= np.linalg.norm(normals[5])
    return normals, distances


def _intersect_walls(normals: np.ndarray, distances: np.ndarray) -> Float[np.ndarray, "sides 2"]:
    pairs = np.stack([np.roll(normals[:, :2], 1, axis=0), normals[:, :2]], axis=1)
    return (
        np.linalg.pinv(pairs) @ -np.stack([np.roll(distances, 1), distances], axis=1)[..., None]
    )[..., 0]


def _is_simple_plan(normals: np.ndarray, distances: np.ndarray) -> bool:
    corners = _intersect_walls(normals, distances)
    edges = np.roll(corners, -1, axis=0) - corners
    lengths = edges[:, 0] * normals[:, 1] - edges[:, 1] * normals[:, 0]
    plan = shapely.Polygon(corners)
    return bool(
        lengths.min() > MIN_WALL_LENGTH and plan.is_valid and plan.contains(shapely.Point(0, 0))
    )


def _list_side_slots(
    normals: np.ndarray, distances: np.ndarray, corner_types: Array, probabilities: Array
) -> list[int]:
    """Return the side walls anticlockwise. Of corners that overlap, the more probable is kept."""
    slots = [0, 1, 2, 3]
    for corner in np.argsort(-probabilities[6:SLOT_COUNT].reshape(4, 2).max(axis=1)).tolist():
        faces = {CUT: [6 + 2 * corner], NOTCH: [7 + 2 * corner, 6 + 2 * corner]}.get(
            int(corner_types[corner]), []
        )
        index = slots.index(corner) + 1
        extended = [*slots[:index], *faces, *slots[index:]]
        if faces and _is_simple_plan(normals[extended], distances[extended]):
            slots = extended
    return slots


def _get_status(posterior: Posterior, slot: int, probability: float, is_given: bool) -> Status:
    is_detected = slot >= 6 or posterior.detection_probabilities[slot] > 0.5
    if probability >= RELIABLE_PROBABILITY and (is_detected or not is_given):
        return "reliable"
    if is_given:
        return "given"
    return "uncertain" if is_detected or probability > 0.5 else "undetected"


def _compute_marginal(
    posterior: Posterior, slot: int, distance: float, probability: float
) -> Float[np.ndarray, "cells"]:
    """Return the distribution of a wall's distance, with `probability` moved to its estimate."""
    marginal = posterior.marginals[SLOT_DIRECTIONS[slot]].astype(float) + 1e-12
    is_near = np.abs(DISTANCE_GRID - distance) < RELIABLE_METRES
    # The distance can be right although the angle is not, so the larger mass is kept.
    estimate_mass = max(probability, marginal[is_near].sum() * (slot < 6) / 2)
    marginal = np.where(is_near, 0, marginal)
    marginal *= (1 - estimate_mass) / marginal.sum()
    marginal[np.abs(DISTANCE_GRID - distance).argmin()] += estimate_mass
    return marginal


def _compute_interval(
    marginal: np.ndarray,
    scale: float,
    distance: float,
    std: float,
    probability: float,
    bounds: np.ndarray,
    is_outer: bool,
) -> Interval:
    """Return the shortest interval that holds the estimate and `COVERAGE` of `marginal`."""
    half_width = min(2 * std, RELIABLE_METRES) if probability >= COVERAGE else RELIABLE_METRES
    lower, upper = distance - half_width, distance + half_width
    if probability < COVERAGE:
        cumulative = np.append(0, marginal.cumsum())
        starts = np.flatnonzero(
            (scale * GRID_EDGES <= max(distance, 0)) & (cumulative <= 1 - COVERAGE)
        )
        ends = np.searchsorted(cumulative, cumulative[starts] + COVERAGE).clip(max=len(marginal))
        best = (
            np.maximum(scale * GRID_EDGES[ends], distance) - scale * GRID_EDGES[starts]
        ).argmin()
        lower = min(lower, scale * GRID_EDGES[starts[best]])
        upper = (
            max(upper, scale * GRID_EDGES[ends[best]])
            if ends[best] < len(marginal) and is_outer
            else np.inf
        )
    if is_outer:
        lower = max(lower, min(bounds[0] - MEASUREMENT_TOLERANCE, distance), 0)
        upper = min(upper, max(bounds[1] + MEASUREMENT_TOLERANCE, distance))
    return float(lower), float(upper) if upper < UNBOUNDED[1] else None


def _find_alternative_distances(
    posterior: Posterior, slot: int, marginal: np.ndarray, scale: float, bounds: np.ndarray
) -> tuple[float, ...]:
    """Return the other modes of `marginal`, if a few narrow ones hold nearly all of it."""
    is_near = np.abs(DISTANCE_GRID[:, None] - DISTANCE_GRID) < 1.5 * RELIABLE_METRES
    remaining, modes = marginal * (slot < 6), []
    while (masses := is_near @ remaining).max() > ALTERNATIVE_PROBABILITY:
        window = remaining * is_near[masses.argmax()]
        modes.append(window @ DISTANCE_GRID / window.sum())
        remaining = remaining - window
    if remaining.sum() > 1 - ALTERNATIVE_COVERAGE:
        return ()
    # A refined hypothesis locates a mode better than the grid does.
    refined = posterior.alternatives.distances[np.argsort(-posterior.weights), slot]
    rivals = [
        next((value for value in refined if abs(value - mode) < RELIABLE_METRES), mode)
        for mode in modes
    ]
    is_other = lambda value: abs(value - posterior.scene.distances[slot]) > RELIABLE_METRES  # noqa: E731
    return tuple(
        float(scale * value)
        for value in rivals
        if is_other(value) and bounds[0] <= scale * value <= bounds[1]
    )
