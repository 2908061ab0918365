"""L and T shapes, cut corners and attics, derived from a box."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from rgi_jax.geometry import Array, PolygonRoom, Room, compute_safe_norm
from rgi_jax.simulation.uniform_ranges import Range, draw_uniform

Shape = Literal["box", "l", "t", "cut-corner", "attic"]

NOTCH_SIZE = (0.25, 0.5)  # as a fraction of the box's width, and of its depth
T_NOTCH_FACTOR = 0.65  # on the notch width, so that a T's two notches leave a usable stem
ATTIC_HEIGHT_DIFFERENCE = (0.6, 1.6)  # metres between an attic's low and high side
# Points 0 to 3 are the box's corners. 4 to 6 outline a notch in its front right corner, and 7 to 9
# one in its front left. Each shape has a right-handed and a left-handed outline.
BOX = (0, 1, 2, 3)
OUTLINES: dict[Shape, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "box": (BOX, BOX),
    "attic": (BOX, BOX),
    "l": ((0, 1, 4, 5, 6, 3), (0, 1, 2, 7, 8, 9)),
    "t": ((0, 1, 4, 5, 6, 7, 8, 9),) * 2,
    "cut-corner": ((0, 1, 4, 6, 3), (0, 1, 2, 7, 9)),
}


def sample_polygon_room(
    key: PRNGKeyArray,
    box: Room,
    shapes: tuple[Shape, ...],
    shape_index: Int[Array, ""],
    absorption: Range,
) -> PolygonRoom:
    """Convert `box` to `shapes[shape_index]`, padded to the largest corner count of `shapes`."""
    side_count = max(len(OUTLINES[shape][0]) for shape in shapes)
    samples = draw_uniform(
        key,
        notches=[[NOTCH_SIZE, NOTCH_SIZE]] * 2,
        handedness=(0, 2),
        uphill=(0, 4),
        height_difference=ATTIC_HEIGHT_DIFFERENCE,
        absorption=[absorption] * (side_count + 2),
    )
    width_factors = jnp.array([T_NOTCH_FACTOR if shape == "t" else 1.0 for shape in shapes])
    right, left = samples["notches"][:, 0] * width_factors[shape_index]
    right_depth, left_depth = samples["notches"][:, 1]
    u = jnp.array([0, 1, 1, 0, 1, 1 - right, 1 - right, left, left, 0])[:, None]
    v = 1 - jnp.array([1, 1, 0, 0, right_depth, right_depth, 0, 0, left_depth, left_depth])[:, None]
    first, second, third, fourth = box.corners
    points = (1 - v) * (first + u * (second - first)) + v * (fourth + u * (third - fourth))
    rows = [
        [np.pad(row, (0, side_count - len(row)), "edge") for row in OUTLINES[shape]]
        for shape in shapes
    ]
    corners = points[jnp.array(rows)[shape_index, samples["handedness"].astype(int)]]

    polygon = box.polygon
    uphill = polygon.edges[samples["uphill"].astype(int)]
    is_attic = jnp.array([shape == "attic" for shape in shapes])[shape_index]
    slope = is_attic * samples["height_difference"] * uphill / compute_safe_norm(uphill) ** 2
    ceiling_z = polygon.ceiling - (slope * box.corners.mean(axis=0)).sum()
    ceiling = ceiling_z / jnp.sqrt(1 + (slope**2).sum())
    return PolygonRoom(
        corners, polygon.floor, ceiling, slope, box.microphone, samples["absorption"]
    )
