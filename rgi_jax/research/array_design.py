"""Optimising an array's element positions for the Cramér-Rao bound of the walls."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import optimize
from scipy.spatial.distance import pdist

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyRoom, LinearArray, SpatialArray, require_static
from rgi_jax.research.cramer_rao import CramerRaoBound, compute_cramer_rao_bound
from rgi_jax.simulation.validation import validate_rooms

ArrayType = TypeVar("ArrayType", LinearArray, SpatialArray)

LEVER_ARM = 1.0  # metres along a wall at which a tilt error is counted as a position error
LOSS_TOLERANCE = 1e-4  # the optimiser stops when the geometric mean changes by less than this
SPACING_TOLERANCE = 1e-5  # metres by which rounding may violate `min_spacing`


def compute_wall_error(bound: CramerRaoBound) -> Float[jax.Array, "*batch"]:
    """Reduce a bound to one position error per room.

    Args:
        bound: From `compute_cramer_rao_bound`.

    Returns:
        The root mean square over the surfaces, in metres, of the distance bound combined with the
        displacement that the tilt bound causes 1 m along the wall.
    """
    variance = (bound.distance_std**2).sum(-1) + ((LEVER_ARM * bound.tilt_std) ** 2).sum(-1)
    return jnp.sqrt(variance / bound.distance_std.shape[-1])


def optimize_array(
    rooms: AnyRoom,
    initial_array: ArrayType,
    *,
    min_spacing: float = 0.03,
    max_steps: int = 100,
    **bound_options: Any,
) -> ArrayType:
    """Move an array's elements to minimise the geometric mean of `compute_wall_error` over rooms.

    The elements stay inside the bounding box of `initial_array`, so a line stays a line with at
    most the same aperture. The optimiser is SLSQP. It runs on the host and cannot be traced.

    Args:
        rooms: A batch of training rooms, such as 32 or more from `sample_rooms`.
        initial_array: The starting layout.
        min_spacing: The minimum distance between two elements, in metres.
        max_steps: The maximum number of iterations.
        **bound_options: Passed to `compute_cramer_rao_bound`.

    Returns:
        The best layout that was evaluated, with the type of `initial_array`.

    Raises:
        InputError: If an argument is traced or out of range, a room is invalid, or two elements of
            `initial_array` are nearer than `min_spacing`.
    """
    require_static(
        "optimize_array",
        "It runs on the host. Differentiate compute_cramer_rao_bound instead.",
        rooms=rooms,
        initial_array=initial_array,
        options=(min_spacing, max_steps, bound_options),
    )
    elements = np.asarray(initial_array.elements, float)
    rooms = validate_rooms(rooms, initial_array)
    if len(elements) < 2 or 0 in rooms.batch_shape or max_steps < 1:
        raise InputError(
            f"optimize_array needs at least 2 elements, 1 room and max_steps of 1, not "
            f"{len(elements)}, batch shape {rooms.batch_shape} and {max_steps}."
        )
    if not 0 < min_spacing <= pdist(elements).min() + SPACING_TOLERANCE:
        raise InputError(
            f"min_spacing must be positive and at most initial_array's smallest spacing of "
            f"{pdist(elements).min():.4g} m, not {min_spacing}."
        )
    half_extents = np.ptp(elements, axis=0) / 2
    axes = np.flatnonzero(half_extents)
    embedding = np.eye(3)[axes]

    @jax.jit
    @jax.value_and_grad
    def compute_loss(coordinates: jax.Array, rooms: AnyRoom) -> jax.Array:
        points = (coordinates.reshape(len(elements), -1, 1) * embedding).sum(axis=1)
        bound = compute_cramer_rao_bound(rooms, SpatialArray(points), **bound_options)
        return jnp.log(compute_wall_error(bound)).mean()

    def compute_slack(coordinates: np.ndarray) -> np.ndarray:
        return pdist(coordinates.reshape(len(elements), -1)) - min_spacing

    # The loss jumps where a path becomes invisible, so the last iterate need not be the best.
    feasible: list[tuple[float, np.ndarray]] = []

    def evaluate_loss(coordinates: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_loss(coordinates, rooms)
        if np.isfinite(loss) and compute_slack(coordinates).min() >= -SPACING_TOLERANCE:
            feasible.append((float(loss), coordinates.copy()))
        return float(loss), np.asarray(gradient, float)

    limits = np.tile(half_extents[axes], len(elements))
    optimize.minimize(
        evaluate_loss,
        elements[:, axes].ravel(),
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(-limits, limits),
        constraints={"type": "ineq", "fun": compute_slack},
        options={"maxiter": max_steps, "ftol": LOSS_TOLERANCE},
    )
    if not feasible:
        raise InputError(f"the bound is not finite for initial_array, with {bound_options}.")
    points = min(feasible, key=lambda entry: entry[0])[1].reshape(len(elements), -1) @ embedding
    if isinstance(initial_array, LinearArray):
        return LinearArray(points[:, 0])
    return SpatialArray(points)
