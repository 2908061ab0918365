"""The forward model: a scene's reflection paths and their image sources."""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.geometry import Array, PolygonRoom, Wall
from rgi_jax.geometry.image_sources import (
    compute_image_heights,
    compute_image_sources,
    enumerate_side_sequences,
    enumerate_surface_sequences,
    trace_paths,
)
from rgi_jax.solver.scene import CEILING, FLOOR, Scenes, compute_norm, dot, get_row_slices

# Maximum reflection order; diffuse sound masks higher ones in furnished rooms.
ORDER = 3
# A room with horizontal floor and ceiling is cheap to trace, so its vertical order is higher.
# Otherwise a room twice as high could match echoes that the true room cannot.
MAX_VERTICAL_ORDER = 2 * (ORDER + 1)
UNDETECTED_OFFSET = 8.0  # metres


class Paths(NamedTuple):
    """The paths of `get_reflection_sequences`, for a batch of scenes with one source.

    Attributes:
        images: The image source positions, in metres.
        departure_cosines: The cosine between the path and the direct sound at the source.
        audible: Whether the path is visible and reflects only from detected surfaces.
    """

    images: Float[Array, "3 paths batch"]
    departure_cosines: Float[Array, "paths batch"]
    audible: Bool[Array, "paths batch"]


@cache
def _enumerate_box_paths(
    is_coarse: bool,
) -> tuple[Int[np.ndarray, "paths"], Int[np.ndarray, "paths"]]:
    """Return each path's side-wall sequence index and signed vertical order, for four walls."""
    walls = enumerate_side_sequences(ORDER).bounces.sum(axis=1, keepdims=True)
    horizontal_surfaces = np.abs(np.arange(-MAX_VERTICAL_ORDER, MAX_VERTICAL_ORDER + 1))
    plans, vertical_indices = np.nonzero(
        walls + horizontal_surfaces <= ORDER
        if is_coarse
        else 2 * walls + horizontal_surfaces <= MAX_VERTICAL_ORDER
    )
    reflected = (plans > 0) | (vertical_indices != MAX_VERTICAL_ORDER)
    return plans[reflected], vertical_indices[reflected] - MAX_VERTICAL_ORDER


@cache
def get_reflection_sequences(
    sides: int, use_polygon_model: bool, is_coarse: bool = False
) -> Int[np.ndarray, "paths order"]:
    """Return each path's surfaces from the array on, padded with -1.

    If `is_coarse`, only paths of up to `ORDER` reflections are included.
    """
    if use_polygon_model:
        return enumerate_surface_sequences(sides + 2, ORDER)[1:]
    rows = []
    for plan, vertical_index in zip(*_enumerate_box_paths(is_coarse), strict=True):
        walls = [wall for wall in enumerate_side_sequences(ORDER).walls[plan] if wall >= 0]
        horizontal_surfaces = [
            sides + (bounce + (vertical_index > 0)) % 2 for bounce in range(abs(vertical_index))
        ]
        rows.append((walls + horizontal_surfaces + [-1] * MAX_VERTICAL_ORDER)[:MAX_VERTICAL_ORDER])
    return np.array(rows)


def get_reflection_orders(sides: int, use_polygon_model: bool) -> Int[np.ndarray, "paths"]:
    """Return the number of reflections of each path of `get_reflection_sequences`."""
    return (get_reflection_sequences(sides, use_polygon_model) >= 0).sum(axis=1)


def trace_scenes(scenes: Scenes, use_polygon_model: bool, is_coarse: bool = False) -> Paths:
    """Trace all paths. Unless `use_polygon_model`, rooms have four sides and a level ceiling."""
    if use_polygon_model:
        return _trace_polygon(scenes)
    plans, vertical_indices = _enumerate_box_paths(is_coarse)
    x, y, linear_x, linear_y, visible = jax.lax.optimization_barrier(_trace_plan(scenes))
    source, vertical_orders = (
        scenes.source(),
        np.arange(-MAX_VERTICAL_ORDER, MAX_VERTICAL_ORDER + 1)[:, None],
    )
    z = compute_image_heights(
        scenes.distances[FLOOR], scenes.distances[CEILING], source[2], vertical_orders
    )
    below, above = scenes.is_detected[FLOOR] > 0, scenes.is_detected[CEILING] > 0
    horizontal_surfaces = (below | (vertical_orders == 0) | (vertical_orders == 1)) & (
        above | (vertical_orders == 0) | (vertical_orders == -1)
    )
    images = jnp.stack([x[plans], y[plans], z[vertical_indices + MAX_VERTICAL_ORDER]])
    linear_images = (
        linear_x[plans],
        linear_y[plans],
        (1 - 2 * (vertical_indices[:, None] % 2)) * source[2],
    )
    departure_cosines = dot(images, linear_images) / (compute_norm(images) * compute_norm(source))
    return Paths(
        images,
        departure_cosines,
        visible[plans] & horizontal_surfaces[vertical_indices + MAX_VERTICAL_ORDER],
    )


def scenes_to_rooms(scenes: Scenes) -> PolygonRoom:
    """Return `scenes` as a batch of rooms, with the first source and zero absorption."""
    floor, ceiling = scenes.distances[FLOOR:]
    return PolygonRoom(
        scenes.corners.T,
        floor,
        ceiling,
        scenes.slope.T,
        scenes.source().T,
        0 * scenes.is_detected.T,
    )


def _offset_undetected_surfaces(scenes: Scenes) -> Scenes:
    """Move undetected surfaces outward, so that they occlude no path of a convex room."""
    rows = get_row_slices(scenes.sides)["distances"]
    return Scenes(
        jnp.asarray(scenes.values).at[rows].add(UNDETECTED_OFFSET * (1 - scenes.is_detected)),
        scenes.sides,
    )


def _trace_polygon(scenes: Scenes) -> Paths:
    if scenes.sides == 4:
        scenes = _offset_undetected_surfaces(scenes)
    room, sequences = scenes_to_rooms(scenes), enumerate_surface_sequences(scenes.sides + 2, ORDER)
    images, margins = jax.lax.optimization_barrier(trace_paths(room, jnp.zeros(3), sequences))
    through_origin = Wall(room.walls.normal, 0 * room.walls.distance)
    images, linear_images = (
        images[:, 1:].T,
        compute_image_sources(through_origin, room.microphone, sequences[1:]).T,
    )
    is_detected = jnp.pad(scenes.is_detected, ((0, 1), (0, 0)), constant_values=1)[
        sequences[1:]
    ].min(axis=1)
    # A scene whose direct sound is occluded has no audible path.
    audible = (margins[:, 1:].T > 0) & (margins[:, 0] > 0) & (is_detected > 0)
    return Paths(
        images,
        dot(images, linear_images) / (compute_norm(images) * compute_norm(scenes.source())),
        audible,
    )


def _trace_plan(scenes: Scenes) -> tuple[Array, ...]:
    """Return the 2-D image sources, the same without translation, and their visibility."""
    walls, is_detected = enumerate_side_sequences(ORDER).walls, scenes.is_detected[:FLOOR]
    # An undetected wall's position is unknown, so it occludes nothing. Row -1 is the identity.
    planes = (
        jnp.cos(scenes.angles),
        jnp.sin(scenes.angles),
        scenes.distances[:FLOOR] + 1e3 * (1 - is_detected),
    )
    nx, ny, d = jax.lax.optimization_barrier(
        [jnp.pad(component, ((0, 1), (0, 0))) for component in planes]
    )
    x, y = linear_x, linear_y = scenes.source()[:2]
    unfolded = []
    for wall in walls.T[::-1]:
        height = nx[wall] * x + ny[wall] * y + d[wall]
        x, y = x - 2 * height * nx[wall], y - 2 * height * ny[wall]
        along = 2 * (nx[wall] * linear_x + ny[wall] * linear_y)
        linear_x, linear_y = linear_x - along * nx[wall], linear_y - along * ny[wall]
        unfolded.append((x, y, height))
    at_x = at_y = jnp.zeros(())
    visible = jnp.ones((), bool)
    for wall, (to_x, to_y, behind) in zip(walls.T, unfolded[::-1], strict=True):
        before = nx[wall] * at_x + ny[wall] * at_y + d[wall]
        fraction = before / (before + behind + 1e-9)
        at_x, at_y = at_x + fraction * (to_x - at_x), at_y + fraction * (to_y - at_y)
        visible &= (behind >= 0) & (d[wall] < 500)
        for side in (np.where(wall < 0, -1, (wall + step) % 4) for step in (1, 3)):
            visible &= nx[side] * at_x + ny[side] * at_y + d[side] >= 0
    return x, y, linear_x, linear_y, visible
