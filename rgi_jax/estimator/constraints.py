"""What the user knows about the room, as a pytree of fixed shape."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.geometry import WALL_NAMES, Array

RANGE_NAMES = (*WALL_NAMES, "height", "microphone_height")
UNBOUNDED = (0.0, 1e3)  # metres


class Constraints(NamedTuple):
    """Bounds on a scene.

    Attributes:
        ranges: The lower and upper bound of each of `RANGE_NAMES`, in metres.
        distance_ranges: The same for each source's distance from the array.
        nearer: 1 if the array is nearer the floor, -1 if the ceiling, and 0 if that is unknown.
        max_tilt: The largest angle of a side wall from the frame's axes, in radians.
        is_rectangular: Whether the plan is a rectangle under a level ceiling.
        is_binding: Whether they are enforced. Otherwise the echoes can overrule them.
    """

    ranges: Float[Array, "*batch 8 2"]
    distance_ranges: Float[Array, "*batch positions 2"]
    nearer: Float[Array, "*batch"]
    max_tilt: Float[Array, "*batch"]
    is_rectangular: Bool[Array, "*batch"]
    is_binding: Bool[Array, "*batch"]


def create_open_constraints(position_count: int) -> Constraints:
    """Return constraints that every scene satisfies."""
    ranges, distances = (np.tile(np.array(UNBOUNDED, "f4"), (n, 1)) for n in (8, position_count))
    false = np.asarray(False)
    return Constraints(
        ranges, distances, np.zeros((), "f4"), np.full((), np.pi, "f4"), false, false
    )


def compute_excess(values: Array, bounds: Float[Array, "*#batch 2"]) -> Array:
    """Return how far `values` lie above their upper bound or, negative, below their lower one."""
    lower = jnp.where(bounds[..., 0] > 0, bounds[..., 0], -jnp.inf)
    return values - jnp.clip(values, lower, bounds[..., 1])


def compute_violations(
    constraints: Constraints,
    distances: Float[Array, "*batch 6"],
    ceiling_cosine: Float[Array, "*#batch"],
    source_height: Float[Array, "*#batch"],
) -> Float[Array, "*batch 9"]:
    """Return the signed metres by which a room violates each range, and then `nearer`.

    Args:
        constraints: The bounds.
        distances: Of the six walls.
        ceiling_cosine: The cosine of the ceiling's slope.
        source_height: The source's z.
    """
    floor, ceiling = distances[..., 4], distances[..., 5] / ceiling_cosine
    heights = jnp.stack(jnp.broadcast_arrays(floor + ceiling, floor + source_height), axis=-1)
    excess = compute_excess(jnp.concatenate([distances, heights], axis=-1), constraints.ranges)
    nearer = jnp.maximum(constraints.nearer * (floor - ceiling), 0)
    return jnp.concatenate([excess, nearer[..., None]], axis=-1)
