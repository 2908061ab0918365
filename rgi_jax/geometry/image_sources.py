"""The image-source method, for NumPy or JAX arrays.

`trace_paths` handles any room. `compute_plan_images` is a fast path for four vertical walls and a
horizontal ceiling. There a path factorises into a sequence of side-wall reflections, which
determines its visibility, and floor and ceiling reflections, which are always visible. Points in
the floor plan are complex numbers, x + iy.
"""

from functools import cache, partial, reduce
from operator import add, mul
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Inexact, Int

from rgi_jax.geometry.backend import Array, get_namespace
from rgi_jax.geometry.polygons import PolygonRoom
from rgi_jax.geometry.rooms import NEXT_SIDE, compute_plan_corners
from rgi_jax.geometry.walls import Coordinates, Wall, reflect_coordinates, split_coordinates

LARGE_DISTANCE = 1e3  # metres; replaces infinity, which would give NaN gradients
MIN_INCIDENCE_COSINE = 1e-6  # a ray closer to grazing incidence than this is not reflected


class SideSequences(NamedTuple):
    """All side-wall reflection sequences up to an order, shortest first. Row 0 is the direct path.

    Attributes:
        walls: The wall indices in order from the array, padded with -1.
        bounces: The number of reflections at each of the four side walls.
        prefixes: The row index of each prefix of the sequence, padded with the sequence's row.
    """

    walls: Int[np.ndarray, "sequences order"]
    bounces: Int[np.ndarray, "sequences 4"]
    prefixes: Int[np.ndarray, "sequences order"]


class PlanImages(NamedTuple):
    """A source's images in the floor plan, one per row of `sequences(order)`.

    Attributes:
        points: The image positions, in metres.
        left, right: The end points of the sequence's last wall in the unfolded plan, as seen from
            the array. A visible path passes between them. Row 0 has no wall, and holds the source.
    """

    points: Complex[Array, "*batch sequences"]
    left: Complex[Array, "*batch sequences"]
    right: Complex[Array, "*batch sequences"]


@cache
def enumerate_surface_sequences(surface_count: int, order: int) -> Int[np.ndarray, "paths order"]:
    """Enumerate the sequences of up to `order` surfaces without immediate repeats, padded with -1.

    They are sorted by length: row 0 is the direct path, and row 1 + i the reflection in surface i.
    """
    paths: list[tuple[int, ...]] = [()]
    for path in paths:
        if len(path) < order:
            paths.extend((*path, i) for i in range(surface_count) if path[-1:] != (i,))
    return np.array([path + (-1,) * (order - len(path)) for path in paths], np.int32)


def compute_image_sources(
    walls: Wall, source: Float[Array, "*#batch 3"], sequences: Int[Array, "paths order"]
) -> Float[Array, "*batch paths 3"]:
    """Compute the image of `source` for each reflection sequence, without a visibility test.

    Args:
        walls: The surfaces, along the last batch axis.
        source: The source position, in metres.
        sequences: Surface indices in order from the receiver, padded at the end with -1.

    Returns:
        The image positions, in metres.
    """
    xp = get_namespace(*walls, source, sequences)
    planes = _gather_planes(walls, sequences)
    return xp.stack(_apply_reflections(split_coordinates(source[..., None, :]), planes), axis=-1)


def trace_paths(
    room: PolygonRoom, receiver: Float[Array, "*#batch 3"], sequences: Int[Array, "paths order"]
) -> tuple[Float[Array, "*batch paths 3"], Float[Array, "*batch paths"]]:
    """Compute the images of `room.microphone` and test their visibility from `receiver`.

    A path is visible if it hits each of its surfaces from the front and within the surface's
    edges, and no other wall occludes it.

    Args:
        room: Its batch axes broadcast against those of `receiver`.
        receiver: A point inside the room, in metres.
        sequences: Surface indices in order from the receiver, padded at the end with -1.

    Returns:
        The image positions, and each path's visibility margin: approximately its distance in
        metres from the nearest edge, positive if it is visible. A path exactly through a
        right-angled corner belongs to two sequences, and has margin 0 in both.
    """
    xp = get_namespace(*room, receiver, sequences)
    walls, side_count, order = room.walls, room.corners.shape[-2], sequences.shape[1]
    planes = _gather_planes(walls, sequences)
    image = _apply_reflections(split_coordinates(room.microphone[..., None, :]), planes)
    point = split_coordinates(receiver[..., None, :])
    direction = [end - start for start, end in zip(point, image, strict=True)]
    remaining = xp.sqrt(_compute_dot(direction, direction) + 1e-18)
    direction = [component / remaining for component in direction]

    corners = [split_coordinates(room.corners[..., i, None, :]) for i in range(side_count)]
    normals = [split_coordinates(walls.normal[..., i, None, :]) for i in range(side_count + 2)]
    # A zero-length wall occludes nothing.
    offsets = xp.where(walls.normal.any(axis=-1), walls.distance, LARGE_DISTANCE)
    offsets = split_coordinates(offsets[..., None, :])
    clearances = [_compute_dot(point[:2], normals[i]) + offsets[i] for i in range(side_count)]
    margin = xp.full_like(remaining, LARGE_DISTANCE, shape=(*remaining.shape[:-1], len(sequences)))
    for segment in range(order + 1):
        surface = sequences[:, segment] if segment < order else np.array(-1)
        is_reflected, length = surface >= 0, remaining
        if segment < order:
            plane = planes[segment]
            cosine = -_compute_dot(direction, plane)
            plane_clearance = _compute_dot(point, plane) + plane[3]
            hit_distance = plane_clearance / _select_max(cosine, MIN_INCIDENCE_COSINE)
            hits = (cosine > MIN_INCIDENCE_COSINE) & (hit_distance > 0) & (hit_distance < remaining)
            margin = xp.where(is_reflected & ~hits, -LARGE_DISTANCE, margin)
            length = xp.where(hits, hit_distance, remaining)
        ray_offset = direction[0] * point[1] - direction[1] * point[0]
        corner_offsets = [direction[0] * y - direction[1] * x - ray_offset for x, y in corners]
        point = [start + length * step for start, step in zip(point, direction, strict=True)]
        # The last segment ends at the microphone, whose distance from a wall is not a margin.
        end_weight = xp.where(is_reflected, 1, LARGE_DISTANCE).astype(remaining.dtype)
        for side in range(side_count):
            start_clearance = clearances[side]
            clearances[side] = _compute_dot(point[:2], normals[side]) + offsets[side]
            miss = _select_max(corner_offsets[side], -corner_offsets[(side + 1) % side_count])
            no_crossing = _select_max(-start_clearance, end_weight * clearances[side])
            side_margin = xp.where(surface == side, -miss, _select_max(miss, no_crossing))
            margin = _select_min(margin, side_margin)
        if segment < order:
            for index in (side_count, side_count + 1):  # the floor and the ceiling
                height = _compute_dot(point, normals[index]) + offsets[index]
                applies = is_reflected & (surface != index)
                margin = _select_min(margin, xp.where(applies, height, LARGE_DISTANCE))
            direction = reflect_coordinates(direction, [*plane[:3], xp.zeros_like(plane[3])])
            remaining = remaining - length
    return xp.broadcast_to(xp.stack(image, axis=-1), (*margin.shape, 3)), margin


def _gather_planes(walls: Wall, sequences: Array) -> list[Coordinates]:
    """Return the normal and distance of each path's plane per reflection; zeros for padding."""
    xp = get_namespace(*walls, sequences)
    # A CPU vectorises a one-hot product, but not a gather. Accelerators round it by default.
    matmul = np.matmul if xp is np else partial(xp.matmul, precision="highest")
    coefficients = [*split_coordinates(walls.normal), walls.distance]
    surfaces = np.arange(walls.distance.shape[-1])
    one_hots = [(surfaces[:, None] == column).astype("float32") for column in sequences.T]
    return [[matmul(values, one_hot) for values in coefficients] for one_hot in one_hots]


def _apply_reflections(point: Coordinates, planes: list[Coordinates]) -> Coordinates:
    return reduce(reflect_coordinates, reversed(planes), point)


def _compute_dot(first: Coordinates, second: Coordinates) -> Array:
    """Return the dot product over the leading coordinates that both have, at most three."""
    return reduce(add, map(mul, first[:3], second))


def _select_max(first: Array, second: Array | float) -> Array:
    """Return the maximum in one CPU instruction; `maximum` takes several, to propagate NaN."""
    return get_namespace(first, second).where(first > second, first, second)


def _select_min(first: Array, second: Array | float) -> Array:
    return get_namespace(first, second).where(first < second, first, second)


@cache
def enumerate_side_sequences(order: int) -> SideSequences:
    """Enumerate the 2 * 3**order - 1 sequences of four side walls without immediate repeats."""
    walls = enumerate_surface_sequences(4, order) if order else np.full((1, 1), -1, np.int32)
    paths = [tuple(wall for wall in path if wall >= 0) for path in walls.tolist()]
    rows = {path: index for index, path in enumerate(paths)}
    steps = range(walls.shape[1])
    prefixes = np.array([[rows[path[: step + 1]] for step in steps] for path in paths], np.int32)
    return SideSequences(walls, (walls[..., None] == np.arange(4)).sum(axis=1), prefixes)


@cache
def _build_sequence_tree(order: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for orders 1 to `order`, each sequence's last wall and its parent's index."""
    table = enumerate_side_sequences(order)
    orders = table.bounces.sum(axis=1)
    tree = []
    for depth in range(1, order + 1):
        walls = table.walls[orders == depth, depth - 1]
        tree.append((walls, np.arange(len(walls), dtype=np.int32) // (4 if depth == 1 else 3)))
    return tree


def compute_plan_images(
    normals: Complex[Array, "*batch 4"],
    distances: Float[Array, "*batch 4"],
    source: Complex[Array, "*batch"],
    order: int,
) -> PlanImages:
    """Unfold the floor plan across its side walls up to `order`, and map `source` to each copy."""
    xp = get_namespace(normals, distances, source)
    corners = compute_plan_corners(normals, distances)
    wall_rotation, wall_shift = -(normals**2), -2 * distances * normals
    source = source[..., None] + xp.zeros_like(wall_shift[..., :1])
    # A copy maps p to rotation * p + shift, with p conjugated after an odd number of reflections.
    rotation, shift = xp.ones_like(source), xp.zeros_like(source)
    ends = corners[..., NEXT_SIDE], corners
    points, left, right = [source], [source], [source]
    for walls, parents in _build_sequence_tree(order):
        rotation, shift = rotation[..., parents], shift[..., parents]
        left.append(rotation * ends[0][..., walls] + shift)
        right.append(rotation * ends[1][..., walls] + shift)
        shift = rotation * wall_shift[..., walls] + shift
        rotation = rotation * wall_rotation[..., walls]
        wall_rotation, wall_shift, source = wall_rotation.conj(), wall_shift.conj(), source.conj()
        ends = ends[1].conj(), ends[0].conj()
        points.append(rotation * source + shift)
    return PlanImages(*(xp.concatenate(part, axis=-1) for part in (points, left, right)))


def compute_visibility_margins(
    images: PlanImages, receiver: Inexact[Array, "*#batch"] | complex, order: int
) -> Float[Array, "*batch sequences"]:
    """Return each path's approximate distance in metres from its walls' ends; positive if visible.

    A path exactly through a right-angled corner belongs to two sequences, and has margin 0 in both.
    """
    xp = get_namespace(images.points, receiver)
    receiver = xp.asarray(receiver)[..., None]
    points, prefixes = images.points[..., None, 1:], enumerate_side_sequences(order).prefixes[1:].T
    ends = xp.concatenate([images.left[..., prefixes], images.right[..., prefixes]], axis=-2)
    # The cross product of the ray with the vector to each end is affine in the receiver's position,
    # so all receivers share its coefficients.
    scale = xp.abs(points) * np.repeat([[1], [-1]], len(prefixes), axis=0).astype("int8")
    intercepts, offsets = (points.conj() * ends).imag / scale, points - ends
    x_slopes, y_slopes = offsets.imag / scale, offsets.real / scale
    margin = xp.inf
    for end in range(2 * len(prefixes)):
        shift = receiver.real * x_slopes[..., end, :] - receiver.imag * y_slopes[..., end, :]
        margin = _select_min(intercepts[..., end, :] + shift, margin)
    direct = xp.full_like(shift, xp.inf, shape=(*shift.shape[:-1], 1))
    return xp.concatenate([direct, margin], axis=-1)


def count_vertical_reflections(
    vertical_orders: Int[np.ndarray, "paths"],
) -> Int[np.ndarray, "paths 2"]:
    """Return the number of floor and ceiling reflections for each signed vertical order."""
    count = np.abs(vertical_orders)
    floor, ceiling = (count + (vertical_orders < 0)) // 2, (count + (vertical_orders > 0)) // 2
    return np.stack([floor, ceiling], axis=-1)


def compute_image_heights(
    floor: Float[Array, "*#batch"],
    ceiling: Float[Array, "*#batch"],
    source_z: Float[Array, "*#batch"],
    vertical_orders: Int[np.ndarray, "*#batch"],
) -> Float[Array, "*batch"]:
    """Return the z of a source's images. Vertical order -1 is the floor's, and 1 the ceiling's."""
    xp = get_namespace(floor, ceiling, source_z)
    offsets = xp.where(vertical_orders % 2 == 0, source_z, ceiling - floor - source_z)
    return vertical_orders * (floor + ceiling) + offsets
