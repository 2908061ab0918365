"""The image sources of one room, and their visibility from each element of the array."""

import operator
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.geometry import (
    CEILING,
    FLOOR,
    NEXT_SIDE,
    AnyArray,
    AnyRoom,
    Array,
    PolygonRoom,
    Room,
    tilts_to_normals,
)
from rgi_jax.geometry.image_sources import (
    PlanImages,
    compute_image_heights,
    compute_image_sources,
    compute_plan_images,
    compute_visibility_margins,
    count_vertical_reflections,
    enumerate_side_sequences,
    trace_paths,
)
from rgi_jax.simulation.pruning import find_candidate_sequences
from rgi_jax.simulation.validation import validate_order

# The gradient of sqrt(1 - absorption) is infinite at absorption 1.
MIN_REFLECTED_ENERGY = 1e-20
RIGHT_ANGLE_TOLERANCE = 1e-4  # radians; beyond it, float32 distinguishes a corner's two paths
TIE_BREAK_ROTATION = 1e-5  # radians; thirty times the float32 rounding error of a direction
# Metres, in a generic direction, so that a path through an edge passes on exactly one side of it.
TIE_BREAK_OFFSET = np.array([7e-5, 3e-5, 5e-5], np.float32)


class Images(NamedTuple):
    """The microphone's image sources, with their gains before the 1/r spreading loss.

    Attributes:
        positions: In metres. Image 0 is the microphone itself.
        gains: Per element and frequency band; zero where the image is not visible.
        bounces: The number of reflections at each surface; all zero for other echoes.
    """

    positions: Float[Array, "images 3"]
    gains: Float[Array, "channels images bands"]
    bounces: Int[Array, "images surfaces"]


def element_positions(array: AnyArray) -> Float[Array, "channels 3"]:
    """Convert an array to the element positions that `trace` and `render` take.

    Args:
        array: A `LinearArray` or a `SpatialArray`.

    Returns:
        The positions in the room's frame, in metres.
    """
    return jnp.asarray(array.elements)


@cache
def _enumerate_box_paths(order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each path's row of `sequences`, vertical order and reflection counts."""
    side_counts = enumerate_side_sequences(order).bounces
    vertical_orders = np.array(sorted(range(-order, order + 1), key=abs))
    indices, rows = np.nonzero(np.abs(vertical_orders)[:, None] + side_counts.sum(axis=1) <= order)
    vertical_orders = vertical_orders[indices]
    bounces = np.hstack([side_counts[rows], count_vertical_reflections(vertical_orders)])
    # JAX caches the narrowing of an int64 array, which breaks a later switch to double precision.
    return rows.astype(np.int32), vertical_orders.astype(np.int32), bounces.astype(np.int32)


def trace(room: AnyRoom, elements: Float[Array, "channels 3"], order: int) -> Images:
    """Compute the image sources of one room.

    Args:
        room: One room.
        elements: The array's element positions, in metres.
        order: The maximum number of reflections in a path. Static under `jit`.

    Returns:
        One image per candidate path, with zero gain where it is not visible. The gains have one
        band, or the octave bands of `room.absorption`, which `render_octave_bands` takes. If a
        `PolygonRoom` overflows the static path buffer, every gain is NaN.

    Raises:
        InputError: If `order` is traced or out of range.
    """
    validate_order(order)
    room = type(room)(*map(jnp.asarray, room))
    if isinstance(room, Room):
        positions, visible, bounces = _trace_box(room, elements, order)
    else:
        positions, visible, bounces = _trace_polygon(room, elements, order)
    absorption = room.absorption.reshape(len(room.absorption), -1)
    log_reflectivity = jnp.log(jnp.maximum(1 - absorption, MIN_REFLECTED_ENERGY)) / 2
    gains = jnp.exp(sum(map(operator.mul, bounces.T[..., None], log_reflectivity)))
    return Images(positions, visible[..., None] * gains, bounces)


def _trace_polygon(
    room: PolygonRoom, elements: Float[Array, "channels 3"], order: int
) -> tuple[Array, Array, Array]:
    constant_room, receivers = jax.lax.stop_gradient((room, elements + TIE_BREAK_OFFSET))
    paths, is_valid, is_complete = find_candidate_sequences(constant_room, order)
    visible = is_valid & (trace_paths(constant_room, receivers, paths)[1] > 0)
    bounces = (paths[..., None] == np.arange(len(room.absorption))).sum(axis=1)
    positions = compute_image_sources(room.walls, room.microphone, paths)
    return positions, jnp.where(is_complete, visible, jnp.nan), bounces


def _trace_box(
    room: Room, elements: Float[Array, "channels 3"], order: int
) -> tuple[Array, Array, Array]:
    rows, vertical_orders, bounces = _enumerate_box_paths(order)
    distances, tilts, (x, y, z), _ = room
    plan = compute_plan_images(tilts_to_normals(tilts), distances[:4], x + 1j * y, order)
    visible = _compute_plan_visibility(*jax.lax.stop_gradient((plan, tilts, elements)), order)
    heights = compute_image_heights(distances[FLOOR], distances[CEILING], z, vertical_orders)
    points = plan.points[rows]
    # Each vertical order uses a prefix of the rows, and concatenating slices beats a gather.
    counts = np.diff([*np.flatnonzero(rows == 0), len(rows)])
    visible = jnp.concatenate([visible[:, :count] for count in counts], axis=1)
    return jnp.stack([points.real, points.imag, heights], axis=1), visible, bounces


def _compute_plan_visibility(
    plan: PlanImages, tilts: Float[Array, "4"], elements: Float[Array, "channels 3"], order: int
) -> Bool[Array, "channels sequences"]:
    """Return which side-wall sequences are visible from each element.

    At a right-angled corner two sequences share one image, and a ray through the corner must count
    once. A small rotation of the rays breaks that tie for any direction. Other rooms are exact.
    """
    has_right_angle = (jnp.abs(tilts - tilts[NEXT_SIDE]) < RIGHT_ANGLE_TOLERANCE).any()
    rotated = plan._replace(points=plan.points * (1 + 1j * TIE_BREAK_ROTATION * has_right_angle))
    receivers = elements[:, 0] + 1j * elements[:, 1]
    return compute_visibility_margins(rotated, receivers, order) > 0
