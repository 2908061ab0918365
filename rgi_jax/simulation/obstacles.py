"""Occlusion and reflection by boxes of finite size.

Both use a knife-edge model, whose gain is a function of a ray's Fresnel parameter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.geometry import (
    SPEED_OF_SOUND,
    Array,
    PolygonRoom,
    Wall,
    compute_clearance,
    compute_safe_norm,
    reflect_points,
)
from rgi_jax.geometry.image_sources import (
    LARGE_DISTANCE,
    MIN_INCIDENCE_COSINE,
    compute_image_sources,
    enumerate_surface_sequences,
    trace_paths,
)
from rgi_jax.simulation.rays import PathSegments, join_points

WAVELENGTHS = SPEED_OF_SOUND / np.array([400, 1800, 8000], np.float32)  # mid-band, in metres
EDGE_SLOPE = 2.0  # of the logistic approximation to the knife edge's Fresnel integral
END_GAP_WEIGHT = 5.0  # a box beyond a segment's end occludes far less than one beside it


class Boxes(NamedTuple):
    """Boxes with vertical sides.

    Attributes:
        centres, half_extents: In metres.
        rotations: Of the boxes' x axes, in radians anticlockwise from above.
        reflection: The pressure reflection coefficient of an infinite face, per band.
        absorption: The energy absorption coefficient.
        present: False for a box that is only padding.
    """

    centres: Float[Array, "boxes 3"]
    half_extents: Float[Array, "boxes 3"]
    rotations: Float[Array, "boxes"]
    reflection: Float[Array, "boxes bands"]
    absorption: Float[Array, "boxes"]
    present: Bool[Array, "boxes"]

    def to_local_frame(self, vectors: Float[Array, "*#batch 3"]) -> list[Array]:
        """Return the components of `vectors`, shaped (boxes or 1, ..., 3), in each box's axes."""
        rotations = self.rotations.reshape(-1, *[1] * (vectors.ndim - 2))
        cos, sin = jnp.cos(rotations), jnp.sin(rotations)
        x, y, z = (vectors[..., axis] for axis in range(3))
        return [cos * x + sin * y, cos * y - sin * x, z + 0 * cos]


def compute_box_clearances(
    boxes: Boxes, segments: PathSegments
) -> tuple[Float[Array, "boxes segments paths"], ...]:
    """Return each segment's clearance from each box, and the path length to that box, in metres.

    The clearance is the largest gap along the six separating axes of a segment and a box.
    """
    half_lengths = segments.lengths / 2
    midpoints = segments.starts + half_lengths[..., None] * segments.directions
    offset = boxes.to_local_frame(midpoints - boxes.centres[:, None, None])
    direction = boxes.to_local_frame(segments.directions[None])
    half = [boxes.half_extents[:, axis, None, None] for axis in range(3)]
    gap = jnp.asarray(-LARGE_DISTANCE)
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        face_gap = jnp.abs(offset[i]) - half[i] - half_lengths * jnp.abs(direction[i])
        edge_gap = jnp.abs(offset[j] * direction[k] - offset[k] * direction[j])
        edge_gap -= half[j] * jnp.abs(direction[k]) + half[k] * jnp.abs(direction[j])
        sine_squared = direction[j] ** 2 + direction[k] ** 2
        edge_gap *= jax.lax.rsqrt(sine_squared + 1e-8)
        edge_gap = jnp.where(sine_squared > 1e-8, edge_gap, -LARGE_DISTANCE)
        gap = jnp.maximum(gap, jnp.maximum(END_GAP_WEIGHT * face_gap, edge_gap))
    projection = -sum(o * d for o, d in zip(offset, direction, strict=True))
    nearest = jnp.clip(projection, -half_lengths, half_lengths)
    path_distances = jnp.cumsum(segments.lengths, axis=0) - half_lengths + nearest
    is_active = boxes.present[:, None, None] & (half_lengths > 0)
    return jnp.where(is_active, gap, LARGE_DISTANCE), path_distances


def compute_occlusion_gains(
    boxes: Boxes, segments: PathSegments, ignored: Bool[Array, "*boxes paths"] | bool = False
) -> Float[Array, "paths bands"]:
    """Return the pressure gain of each path past `boxes`, except the `ignored` pairs.

    A box attenuates a path once, at the segment with the lowest Fresnel parameter.
    """
    gaps, path_distances = compute_box_clearances(boxes, segments)
    fresnel = compute_fresnel_parameter(gaps, path_distances, segments.lengths.sum(axis=0))
    return compute_edge_gain(jnp.where(ignored, LARGE_DISTANCE, fresnel.min(axis=1))).prod(axis=0)


def trace_box_reflections(
    boxes: Boxes, room: PolygonRoom, wall_reflection: Float[Array, "surfaces bands"]
) -> tuple[Float[Array, "echoes 3"], Float[Array, "echoes bands"], PathSegments]:
    """Trace the paths that reflect from one face of a box and at most one surface of the room.

    Args:
        boxes: The reflectors.
        room: One room. The array is treated as a point at the origin.
        wall_reflection: The pressure reflection coefficient of each surface of `room`.

    Returns:
        The paths' image positions, gains and segments.
    """
    # The surface index before and after the box, in order from the array; -1 is no surface.
    first_order = enumerate_surface_sequences(len(wall_reflection), 1)[:, 0]
    padding = np.full(len(first_order) - 1, -1)
    before = np.append(first_order, padding)
    after = np.concatenate([[-1], padding, first_order[1:]])
    origin = jnp.zeros(3)
    receivers = compute_image_sources(room.walls, origin, before[:, None])
    sources = compute_image_sources(room.walls, room.microphone, after[:, None])

    # Of two opposite faces, only the one that faces the receiver can reflect.
    local_receivers, local_sources = (
        jnp.stack(boxes.to_local_frame(points - boxes.centres[:, None]), -1)
        for points in (receivers, sources)
    )
    signs, half_extents = jnp.sign(local_receivers), boxes.half_extents[:, None]
    heights = signs * local_receivers - half_extents, signs * local_sources - half_extents
    is_facing = (heights[0] > 0) & (heights[1] > 0) & boxes.present[:, None, None]
    total_height = jnp.maximum(heights[0] + heights[1], MIN_INCIDENCE_COSINE)
    fraction = jnp.where(is_facing, heights[0] / total_height, 0.5)
    cos, sin = jnp.cos(boxes.rotations), jnp.sin(boxes.rotations)
    axes = jnp.array([[cos, sin, 0 * cos], [-sin, cos, 0 * cos], [0 * cos, 0 * cos, 1 + 0 * cos]])
    normals = signs[..., None] * jnp.moveaxis(axes, -1, 0)[:, None]
    centre_offsets = (normals * boxes.centres[:, None, None]).sum(axis=-1)
    images = reflect_points(sources[None, :, None], Wall(normals, -centre_offsets - half_extents))
    rays = images - receivers[:, None]
    points, lengths = receivers[:, None] + fraction[..., None] * rays, compute_safe_norm(rays)

    gains = is_facing[..., None] * boxes.reflection[:, None, None]
    for axis, offset in enumerate(boxes.to_local_frame(points - boxes.centres[:, None, None])):
        half = boxes.half_extents[:, axis, None, None]
        edges = (
            compute_fresnel_parameter(half + sign * offset, fraction * lengths, lengths)
            for sign in (1, -1)
        )
        aperture_gain = sum(map(compute_edge_gain, edges)) - 1
        gains *= jnp.where((np.arange(3) == axis)[:, None], 1, aperture_gain)
    wall_gains = jnp.vstack([wall_reflection, jnp.ones(wall_reflection.shape[1])])
    gains *= (wall_gains[before] * wall_gains[after])[:, None]

    def flatten_paths(values: Array) -> Array:
        """Reshape `values` to one row per box, path and face."""
        broadcast = jnp.broadcast_to(values, is_facing.shape + values.shape[3:])
        return broadcast.reshape(is_facing.size, *values.shape[3:])

    padded_walls = [jnp.concatenate([field, 0 * field[:1]]) for field in room.walls]
    first_wall, last_wall = (
        Wall(*(flatten_paths(field[None, indices, None]) for field in padded_walls))
        for indices in (before, after)
    )
    points = flatten_paths(points)
    visible = _is_visible(room, origin, points, flatten_paths(before[None, :, None]))
    visible &= _is_visible(room, room.microphone, points, flatten_paths(after[None, :, None]))
    start, end = (jnp.broadcast_to(point, points.shape) for point in (origin, room.microphone))
    first_hit = _find_reflection_points(start, points, first_wall)
    last_hit = _find_reflection_points(end, points, last_wall)
    segments = join_points(jnp.stack([start, first_hit, points, last_hit, end]))
    positions = reflect_points(flatten_paths(images), first_wall)
    return positions, flatten_paths(gains) * visible[:, None], segments


def _is_visible(room: PolygonRoom, source: Array, points: Array, surfaces: Array) -> Array:
    """Return whether `source` sees each point via its surface, or directly for surface -1."""
    room = jax.lax.stop_gradient(room._replace(microphone=source))
    margins = jax.vmap(lambda point, surface: trace_paths(room, point, surface[None, None])[1][0])
    return (margins(points, surfaces) > 0) & (room.compute_clearances(points) > 0).all(axis=1)


def _find_reflection_points(end: Array, points: Array, wall: Wall) -> Array:
    """Return where the path from each point to `end` hits `wall`; the point for a zero normal."""
    height, end_height = (
        jnp.abs(compute_clearance(points, wall)),
        jnp.abs(compute_clearance(end, wall)),
    )
    fraction = height / jnp.maximum(height + end_height, MIN_INCIDENCE_COSINE)
    return points + fraction[:, None] * (reflect_points(end, wall) - points)


def compute_fresnel_parameter(gap: Array, distance: Array, path_length: Array) -> Array:
    """Convert a clearance `gap` at `distance` along a path, for a wavelength of one metre."""
    denominator = jnp.maximum(distance * (path_length - distance), 1e-3)
    return gap * jnp.sqrt(2 * (path_length + 1e-3) / denominator)


def compute_edge_gain(fresnel: Array) -> Array:
    """Return the pressure gain behind a knife edge per band; 0.5 at the shadow boundary."""
    return jax.nn.sigmoid(EDGE_SLOPE * fresnel[..., None] / np.sqrt(WAVELENGTHS))
