"""Errors of estimated rooms. NumPy inputs give NumPy outputs, and JAX inputs JAX outputs.

Two `Room`s are compared wall by wall. If either is a `PolygonRoom`, each true wall is compared with
the nearest estimated plane.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.geometry import AnyRoom, Array, Room, compute_safe_norm, get_namespace
from rgi_jax.results.types import RELIABLE_DEGREES, RELIABLE_METRES

METRES_PER_DEGREE = 0.1  # the matching cost of angle; prefers a parallel wall up to 9 m away
PLAN_GRID = 1e-8  # metres; without snapping, nearly equal plans can be reported disjoint


class WallErrors(NamedTuple):
    """Each true wall's errors: the side walls, the floor, then the ceiling.

    The errors of a zero-length padding wall are 0.

    Attributes:
        distance: In metres.
        angle_deg: Between the normals.
    """

    distance: Float[Array, "*batch walls"]
    angle_deg: Float[Array, "*batch walls"]

    @property
    def right(self) -> Bool[Array, "*batch walls"]:
        """Whether each wall is within the distance and angle tolerances of a reliable wall."""
        return (self.distance <= RELIABLE_METRES) & (self.angle_deg <= RELIABLE_DEGREES)


class RoomErrors(NamedTuple):
    """The paper's errors for a room.

    Attributes:
        distance: E_d, the root mean square over all walls, in metres.
        angle_deg: E_theta, the root mean square over the side walls.
    """

    distance: Float[Array, "*batch"]
    angle_deg: Float[Array, "*batch"]


class Scores(NamedTuple):
    """Summary statistics of a batch of rooms. A fraction of zero walls is NaN.

    Attributes:
        mean_cm: The mean E_d.
        median_cm: The median E_d.
        mean_deg: The mean E_theta.
        walls_right: The fraction of true walls estimated within 5 cm and 2 degrees.
        walls_reliable: The fraction of estimated walls marked reliable.
        reliable_but_wrong: The fraction of reliable walls outside those tolerances.
        reliable_within_2_std: The fraction of reliable walls within two reported standard
            deviations.
        plan_overlap: The mean intersection over union of the floor plans.
    """

    mean_cm: float
    median_cm: float
    mean_deg: float
    walls_right: float
    walls_reliable: float
    reliable_but_wrong: float
    reliable_within_2_std: float
    plan_overlap: float


def get_wall_mask(room: AnyRoom) -> Bool[Array, "*batch walls"]:
    """Return a mask of the walls of `room` that are not padding."""
    return (room.walls.normal != 0).any(axis=-1)


def matching_walls(found: AnyRoom, truth: AnyRoom) -> Int[Array, "*batch walls"]:
    """Match each true wall with an estimated wall.

    Args:
        found: The estimated rooms.
        truth: The true rooms, with a batch shape that broadcasts with that of `found`.

    Returns:
        For each true wall, an index into the walls of `found`.
    """
    xp = get_namespace(*found, *truth)
    pairs = _compute_pairwise_errors(found, truth)
    true_count, estimated_count = pairs.distance.shape[-2:]
    if isinstance(found, Room) and isinstance(truth, Room):
        return xp.broadcast_to(xp.arange(true_count), pairs.distance.shape[:-1])
    # Counted from the end, the ceiling is -1, the floor -2 and every side wall -3.
    true_kind, estimated_kind = (
        np.maximum(np.arange(-n, 0), -3) for n in (true_count, estimated_count)
    )
    allowed = (true_kind[:, None] == estimated_kind) & get_wall_mask(found)[..., None, :]
    # The penalty of 1 ranks a wall within tolerance before any other.
    cost = pairs.distance + METRES_PER_DEGREE * pairs.angle_deg + xp.where(pairs.right, 0, 1)
    return xp.where(allowed, cost, xp.inf).argmin(axis=-1)


def wall_errors(found: AnyRoom, truth: AnyRoom) -> WallErrors:
    """Compute the errors of each true wall.

    Args:
        found: The estimated rooms.
        truth: The true rooms.

    Returns:
        The distance errors in metres and the angle errors in degrees.
    """
    xp = get_namespace(*found, *truth)
    match, present = matching_walls(found, truth)[..., None], get_wall_mask(truth)
    pairs = _compute_pairwise_errors(found, truth)
    return WallErrors(
        *(present * xp.take_along_axis(values, match, -1)[..., 0] for values in pairs)
    )


def room_errors(found: AnyRoom, truth: AnyRoom) -> RoomErrors:
    """Compute the paper's errors of each room.

    Args:
        found: The estimated rooms.
        truth: The true rooms.

    Returns:
        E_d in metres and E_theta in degrees.
    """
    distance, angle_deg = wall_errors(found, truth)
    count = get_wall_mask(truth).sum(axis=-1).astype(distance.dtype)
    errors = (
        compute_safe_norm(distance) / count**0.5,
        compute_safe_norm(angle_deg[..., :-2]) / (count - 2) ** 0.5,
    )
    return RoomErrors(*map(get_namespace(distance).asarray, errors))


def plan_overlap(found: AnyRoom, truth: AnyRoom) -> Float[np.ndarray, "*batch"]:
    """Compute the floor plans' intersection over union, on the host: it cannot be traced.

    Args:
        found: The estimated rooms.
        truth: The true rooms.

    Returns:
        A value from 0 to 1 for each room.
    """
    import shapely

    plans = (shapely.polygons(np.asarray(room.corners, float)) for room in (found, truth))
    first, second = (
        shapely.make_valid(plan, method="structure", keep_collapsed=False) for plan in plans
    )
    intersection_area = shapely.area(shapely.intersection(first, second, grid_size=PLAN_GRID))
    return np.asarray(
        intersection_area / shapely.area(shapely.union(first, second, grid_size=PLAN_GRID))
    )


def scores(
    found: AnyRoom,
    truth: AnyRoom,
    reliable: Bool[Array, "*batch walls"] | None = None,
    distance_std: Float[Array, "*batch walls"] | None = None,
) -> Scores:
    """Summarise the errors of a batch of rooms.

    Args:
        found: The estimated rooms.
        truth: The true rooms.
        reliable: Whether each estimated wall is marked reliable; by default none is.
        distance_std: The reported standard deviation of each estimated distance, in metres.

    Returns:
        The summary statistics.
    """
    rooms, estimate_errors = room_errors(found, truth), wall_errors(truth, found)
    is_reliable = np.broadcast_to(
        False if reliable is None else reliable, estimate_errors.distance.shape
    )

    def compute_fraction(condition: Array, mask: Array) -> float:
        selected = np.asarray(condition)[np.broadcast_to(np.asarray(mask, bool), condition.shape)]
        return float(selected.mean()) if selected.size else np.nan

    return Scores(
        mean_cm=100 * float(np.mean(rooms.distance)),
        median_cm=100 * float(np.median(rooms.distance)),
        mean_deg=float(np.mean(rooms.angle_deg)),
        walls_right=compute_fraction(wall_errors(found, truth).right, get_wall_mask(truth)),
        walls_reliable=compute_fraction(is_reliable, get_wall_mask(found)),
        reliable_but_wrong=compute_fraction(~estimate_errors.right, is_reliable),
        reliable_within_2_std=(
            np.nan
            if distance_std is None
            else compute_fraction(estimate_errors.distance <= 2 * distance_std, is_reliable)
        ),
        plan_overlap=float(plan_overlap(found, truth).mean()),
    )


def _compute_pairwise_errors(estimate: AnyRoom, truth: AnyRoom) -> WallErrors:
    """Return the errors of every pair of walls, with shape (*batch, true, estimated)."""
    xp = get_namespace(*estimate, *truth)
    (normals, distances), (true_normals, true_distances) = estimate.walls, truth.walls
    first, second = true_normals[..., :, None, :], normals[..., None, :, :]
    # Unlike the arc cosine, this keeps its precision and a finite gradient at small angles.
    angle = 2 * xp.arctan2(
        compute_safe_norm(first - second), compute_safe_norm(first + second) + 1e-12
    )
    distance_error = xp.abs(true_distances[..., :, None] - distances[..., None, :])
    return WallErrors(*xp.broadcast_arrays(distance_error, xp.rad2deg(angle)))
