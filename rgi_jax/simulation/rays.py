"""Ray casting, and the straight segments of reflection paths from the array's centre."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from rgi_jax.geometry import Array, PolygonRoom, Wall, compute_safe_norm, reflect_points
from rgi_jax.geometry.image_sources import LARGE_DISTANCE, MIN_INCIDENCE_COSINE
from rgi_jax.geometry.polygons import compute_cross_product

EDGE_OVERLAP = 1e-3  # metres by which surfaces are extended, so that no ray leaks between two


class PathSegments(NamedTuple):
    """The straight segments of paths, in order from the array, padded with zero-length segments.

    Attributes:
        starts: In metres.
        directions: Unit vectors; the last is the direction of travel at the microphone.
        lengths: In metres.
    """

    starts: Float[Array, "segments paths 3"]
    directions: Float[Array, "segments paths 3"]
    lengths: Float[Array, "segments paths"]


def cast_rays(
    room: PolygonRoom, starts: Float[Array, "#rays 3"], directions: Float[Array, "rays 3"]
) -> tuple[Float[Array, "rays"], Float[Array, "rays 3"]]:
    """Return the distance in metres to each ray's first intersection, and the normal there."""
    normals, distances = map(jnp.asarray, room.walls)
    cosines = -(directions[:, None] * normals).sum(axis=-1)
    heights = (starts[:, None] * normals).sum(axis=-1) + distances
    offsets = compute_cross_product(directions[:, None, :2], room.corners - starts[:, None, :2])
    within = (offsets < EDGE_OVERLAP) & (jnp.roll(offsets, -1, axis=1) > -EDGE_OVERLAP)
    within = jnp.pad(within, ((0, 0), (0, 2)), constant_values=True)
    hits = within & (cosines > MIN_INCIDENCE_COSINE) & (heights > -EDGE_OVERLAP)
    lengths = jnp.maximum(heights, 0) / jnp.maximum(cosines, MIN_INCIDENCE_COSINE)
    lengths = jnp.where(hits, lengths, LARGE_DISTANCE)
    return lengths.min(axis=1), normals[lengths.argmin(axis=1)]


def trace_segments(room: PolygonRoom, images: Float[Array, "paths 3"], order: int) -> PathSegments:
    """Return the segments of the paths to `images`, which have at most `order` reflections."""

    def trace_segment(ray: tuple, _: None) -> tuple[tuple, PathSegments]:
        start, direction, remaining = ray
        length, normal = cast_rays(room, start, direction)
        reflected = reflect_points(direction, Wall(normal, jnp.zeros_like(length)))
        next_direction = jnp.where((length < remaining)[:, None], reflected, direction)
        length = jnp.minimum(length, remaining)
        next_ray = start + length[:, None] * direction, next_direction, remaining - length
        return next_ray, PathSegments(start, direction, length)

    first_ray = jnp.zeros_like(images), normalize_vectors(images), compute_safe_norm(images)
    return jax.lax.scan(trace_segment, first_ray, length=order + 1)[1]


def join_points(points: Float[Array, "points paths 3"]) -> PathSegments:
    """Return the segments between consecutive `points`."""
    steps = jnp.diff(points, axis=0)
    return PathSegments(
        jnp.asarray(points[:-1]), normalize_vectors(steps), compute_safe_norm(steps)
    )


def normalize_vectors(vectors: Float[Array, "*batch 3"]) -> Float[Array, "*batch 3"]:
    """Scale `vectors` to unit length. A zero vector stays zero."""
    return vectors / jnp.maximum(compute_safe_norm(vectors), 1e-6)[..., None]
