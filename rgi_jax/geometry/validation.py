"""Validation of a room's geometry and absorption."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.errors import InputError
from rgi_jax.geometry.backend import Array, get_namespace, require_static
from rgi_jax.geometry.polygons import PolygonRoom, compute_cross_product
from rgi_jax.geometry.rooms import (
    WALL_NAMES,
    AnyRoom,
    Room,
    compute_wall_lengths,
    has_octave_bands,
    tilts_to_normals,
)

CENTRE = np.zeros((1, 3), np.float32)
COLLINEAR_TOLERANCE = 1e-4  # square metres: the float32 rounding error of a zero cross product


class _Condition(NamedTuple):
    """One requirement on a room. The arrays have the surfaces, or size 1, on their last axis."""

    message: str  # a template with the fields {surface} and {value}
    is_met: Any
    values: Any = np.nan


def is_valid(
    room: AnyRoom, elements: Float[Array, "*#batch channels 3"] = CENTRE, gap: float = 0.0
) -> Bool[Array, "*batch"] | np.bool_:
    """Test whether rooms are closed and simple, and contain the array and the microphone.

    Unlike `check_room`, this function can be traced.

    Args:
        room: One room, or a batch.
        elements: The array's element positions, in metres.
        gap: The minimum distance of the elements and the microphone from any surface, in metres.

    Returns:
        One boolean per room.
    """
    valid: Any = True
    with np.errstate(all="ignore"):
        for condition in _evaluate_conditions(room, elements, gap):
            valid = condition.is_met.all(axis=-1) & valid
    return valid


def check_room(
    room: AnyRoom,
    elements: Float[Array, "*#batch channels 3"] = CENTRE,
    side_names: tuple[str, ...] = (),
) -> None:
    """Reject a room, or a batch of rooms, unless `is_valid` is true for all of them.

    Args:
        room: One room, or a batch.
        elements: The array's element positions, in metres.
        side_names: The side walls' names for the error message.

    Raises:
        InputError: If a room is invalid or traced. The message names the surface and the value.
    """
    require_static("check_room", "Use is_valid, which can be traced.", room=room, elements=elements)
    room, elements = jax.device_get((room, elements))
    side_count = 4 if isinstance(room, Room) else room.corners.shape[-2]
    names = [f"wall from corner {i} to corner {(i + 1) % side_count}" for i in range(side_count)]
    if side_names or isinstance(room, Room):
        names = [f"{name} wall" for name in side_names or WALL_NAMES[:4]]
    names += WALL_NAMES[4:]
    with np.errstate(all="ignore"):
        for message, is_met, values in _evaluate_conditions(room, elements, 0.0):
            if not is_met.all():
                index = tuple(np.argwhere(~is_met)[0])
                value = np.broadcast_to(values, is_met.shape)[index]
                raise InputError(message.format(surface=names[index[-1]], value=f"{value:.3g}"))


def _evaluate_conditions(room: AnyRoom, elements: Array, gap: float) -> Iterator[_Condition]:
    xp = get_namespace(elements, *room)
    for name, field in zip(room._fields, room, strict=True):
        values = xp.asarray(field).reshape(*room.batch_shape, -1)
        is_finite = xp.isfinite(values).all(axis=-1, keepdims=True)
        message = f"the room's {name} has a value that is not finite: {{value}}."
        yield _Condition(message, is_finite, values.sum(axis=-1, keepdims=True))
    yield _Condition(
        "the array's positions have a value that is not finite: {value}.",
        xp.isfinite(elements).all(axis=(-2, -1))[..., None],
        elements.sum(axis=(-2, -1))[..., None],
    )
    absorption = room.absorption if has_octave_bands(room) else room.absorption[..., None]
    lowest, highest = absorption.min(axis=-1), absorption.max(axis=-1)
    message = "absorption must lie between 0 and 1, but is {value} for the {surface}."
    yield _Condition(message, lowest >= 0, lowest)
    yield _Condition(message, highest <= 1, highest)
    polygon = room.polygon
    if isinstance(room, Room):
        lengths = compute_wall_lengths(tilts_to_normals(room.tilts), room.distances[..., :4])
        message = "the side walls do not close a convex plan: the {surface} has length {value} m."
        yield _Condition(message, lengths > 0, lengths)
    else:
        yield _Condition("the {surface} crosses another wall.", ~_has_intersection(polygon))
        area = polygon.area[..., None]
        message = "the corners must run anticlockwise, but their signed area is {value} m^2."
        yield _Condition(message, area > 0, area)
    heights = polygon.compute_heights(polygon.corners)
    message = "the ceiling meets the floor at the {surface}, where the height is {value} m."
    yield _Condition(message, heights > 0, heights)
    clearances = polygon.compute_clearances(elements).min(axis=-2)
    message = "the array reaches outside the room, behind the {surface} by {value} m."
    yield _Condition(message, clearances > gap, abs(clearances))
    clearances = polygon.compute_clearances(room.microphone[..., None, :])[..., 0, :]
    message = "the microphone is outside the room, behind the {surface} by {value} m."
    yield _Condition(message, clearances > gap, abs(clearances))


def _has_intersection(room: PolygonRoom) -> Bool[Array, "*batch sides"]:
    """Return whether each side wall intersects another."""
    xp = get_namespace(*room)
    offsets = room.corners[..., None, :, :] - room.corners[..., None, :]
    orientations = compute_cross_product(room.edges[..., None, :], offsets)
    signs = xp.sign(orientations) * (xp.abs(orientations) > COLLINEAR_TOLERANCE)
    # Two segments intersect if each one's line separates the other's end points.
    separates = signs * xp.roll(signs, -1, axis=-1) < 0
    return (separates & separates.swapaxes(-1, -2)).any(axis=-1)
