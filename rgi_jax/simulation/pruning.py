"""Beam tracing, to find the reflection sequences that can be visible in a polygonal room.

Ten surfaces give 74,000 sequences of five reflections, of which a few hundred are visible. The
sequences are extended one reflection at a time from the microphone. Each has a beam: the pyramid
from its image through all of its surfaces. Only a surface that intersects the beam can come next.
This is the method of Funkhouser et al. without clipping or occlusion, so no visible path is lost.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.geometry import PolygonRoom, Wall, compute_clearance, compute_safe_norm, reflect_points

BEAM_TOLERANCE = 1e-3  # metres by which a beam is widened, far above the float32 rounding error
BEAM_CAPACITY_FACTOR = 0.7  # beams / (surfaces * order**4); random 4- to 12-wall plans need 0.42


def compute_beam_capacity(surface_count: int, order: int) -> int:
    """Return the size of the buffer for beams with exactly `order` reflections."""
    sequence_count = surface_count * (surface_count - 1) ** (order - 1)
    if order <= 1:
        return sequence_count
    return min(sequence_count, math.ceil(BEAM_CAPACITY_FACTOR * surface_count * order**4))


def find_candidate_sequences(
    room: PolygonRoom, order: int
) -> tuple[Int[jax.Array, "paths order"], Bool[jax.Array, "paths"], Bool[jax.Array, ""]]:
    """Return sequences for `trace_paths`, the mask of valid rows, and whether all beams fit."""
    walls, outlines = room.walls, _compute_outlines(room)
    surface_count = len(outlines)
    images, faces = room.microphone[None], jnp.zeros((1, 0, 3))
    paths, is_valid = jnp.full((1, order), -1), jnp.ones(1, bool)
    rows_by_order, is_complete = [(paths, is_valid)], jnp.asarray(True)
    extends_in_front = (
        compute_clearance(outlines[:, :, None], walls).max(axis=1).T > BEAM_TOLERANCE / 10
    )
    for depth in range(1, order + 1):
        is_successor = is_valid[:, None] & (compute_clearance(images[:, None], walls) > 0)
        if depth > 1:
            offsets = outlines - images[:, None, None, None]
            clearances = (faces[:, :, None, None] * offsets).sum(axis=-1).max(axis=-1)
            intersects_beam = (clearances > -BEAM_TOLERANCE).all(axis=1)
            is_successor &= extends_in_front[paths[:, 0]] & intersects_beam
        size = min(is_successor.size, compute_beam_capacity(surface_count, depth))
        is_complete &= is_successor.sum() <= size
        parents, surface = jnp.nonzero(is_successor, size=size)
        is_valid = jnp.arange(size) < is_successor.sum()
        wall = Wall(walls.normal[surface], walls.distance[surface])
        images = reflect_points(images[parents], wall)
        reflected = reflect_points(faces[parents], Wall(wall.normal[:, None], jnp.zeros((size, 1))))
        new_faces = _compute_pyramid_normals(outlines[surface] - images[:, None])
        faces = jnp.concatenate([reflected, new_faces], axis=1)
        paths = jnp.column_stack([surface, paths[parents, :-1]])
        rows_by_order.append((paths, is_valid))
    paths, is_valid = (jnp.concatenate(parts) for parts in zip(*rows_by_order, strict=True))
    return paths, is_valid, is_complete


def _compute_outlines(room: PolygonRoom) -> Float[jax.Array, "surfaces 4 3"]:
    """Return a quadrilateral that bounds each surface, anticlockwise as seen from behind it."""
    starts, ends = room.corners, room.corners + room.edges
    extremes = jnp.stack([starts.min(axis=0), starts.max(axis=0)])
    box = extremes[np.array([[0, 0], [0, 1], [1, 1], [1, 0]]), np.arange(2)]
    plans = jnp.vstack(
        [jnp.stack([starts, ends, ends, starts], axis=1), box[None], box[None, ::-1]]
    )
    is_top = np.array([[0, 0, 1, 1]] * len(starts) + [[0] * 4, [1] * 4])
    return jnp.dstack([plans, is_top * room.compute_heights(plans) - room.floor])


def _compute_pyramid_normals(edges: Float[jax.Array, "beams 4 3"]) -> Float[jax.Array, "beams 4 3"]:
    """Return the inward unit normals of the faces between a pyramid's `edges`."""
    normals = jnp.cross(jnp.roll(edges, -1, axis=1), edges)
    return normals / jnp.maximum(compute_safe_norm(normals), 1e-9)[..., None]
