"""User constraints in the form that the prior reads."""

from typing import NamedTuple

from jaxtyping import Float

from rgi_jax.geometry import WALL_NAMES, Array

RANGE_NAMES = (*WALL_NAMES, "height", "microphone_height")
HEIGHT, MICROPHONE_HEIGHT = 6, 7
UNBOUNDED = (0.0, 1e3)  # metres: the range of an unconstrained value
# Tempered nats by which a scene must be preferred to violate a constraint.
SOFT_PENALTY = 9.0
HARD_PENALTY = 1e4
# Nats: the cost of an error of three measured-distance standard deviations.
VIOLATION_THRESHOLD = 4.5


class PriorConstraints(NamedTuple):
    """Constraints on the room. Those on one recording are in its `View`.

    Attributes:
        ranges: The lower and upper bound of each of `RANGE_NAMES`, in metres.
        nearer: 1 if the array is nearer the floor, -1 if the ceiling, and 0 if unknown.
        tilt: The maximum rotation of a side wall from the frame's axes, in radians.
        rectangular: 1 if the plan is a rectangle and the ceiling is horizontal.
        penalty: The cost in nats of violating a constraint: `SOFT_PENALTY` or `HARD_PENALTY`.
        placement_prior_weight: The weight of the prior on typical equipment placement. It selects
            among equally likely rooms, but must not affect reliability.
        air_fraction: The fraction of the scale error that is attributed to the speed of sound, and
            corrected.
    """

    ranges: Float[Array, "8 2"]
    nearer: Float[Array, ""]
    tilt: Float[Array, ""]
    rectangular: Float[Array, ""]
    penalty: Float[Array, ""]
    placement_prior_weight: Float[Array, ""]
    air_fraction: Float[Array, ""]
