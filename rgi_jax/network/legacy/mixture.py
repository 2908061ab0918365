"""The mixture distribution over each wall's plane, its loss, and its point estimates.

Each peak has eight roles as a first-order reflection: the floor, the ceiling, or a side wall with
its image in front of or behind the array, which a line array cannot distinguish.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rgi_jax.geometry import FLOOR, WALL_NAMES, Room

ROLE_WALLS = np.array([0, 1, 1, 2, 3, 3, 4, 5])
WALL_ROLES = np.equal.outer(np.arange(len(WALL_NAMES)), ROLE_WALLS)
SIDE_ROLE_SIGNS = np.array([-1, 1, -1, 1, 1, -1])  # of the image's y
IS_SIDE = (ROLE_WALLS < FLOOR).astype(np.float32)
ROLE_TILTS = np.minimum(ROLE_WALLS, FLOOR - 1)  # floor and ceiling have no tilt; theirs is masked

NEAR_METRES, NEAR_RADIANS = 0.05, 0.015  # tolerances within which a component is correct
# The likelihood gives no gradient to roles of low weight, so a cross-entropy towards the correct
# component is added with this weight.
CLASSIFICATION_WEIGHT = 0.5
MODE_TOLERANCE_METRES = 0.5  # about the effect of the sign of the microphone's height on the floor
MIN_SIMILARITY = 0.01  # below this, no component is treated as correct


class Mixture(NamedTuple):
    """For each wall, a mixture of heavy-tailed components: one for each peak and role.

    Attributes:
        logits: The components' weights, before a softmax over each wall's.
        distances, tilts: Their centres, in metres and radians.
        distance_scales, tilt_scales: Their scales.
        microphone: The position from the direct sound, at the array's height.
    """

    logits: Float[Array, "batch peaks roles"]
    distances: Float[Array, "batch peaks roles"]
    tilts: Float[Array, "batch peaks roles"]
    distance_scales: Float[Array, "batch peaks roles"]
    tilt_scales: Float[Array, "batch peaks roles"]
    microphone: Float[Array, "batch 3"]


def _select_wall_components(
    values: Float[Array, "batch peaks roles"], wall: int
) -> Float[Array, "batch votes"]:
    roles = np.flatnonzero(WALL_ROLES[wall])
    return values[..., roles[0] : roles[-1] + 1].reshape(len(values), -1)


def compute_mixture_loss(mixture: Mixture, truth: Room) -> Float[Array, "batch"]:
    """Return the mean over walls of the unnormalized negative log-likelihood plus cross-entropy."""
    distance_errors = mixture.distances - truth.distances[:, None, ROLE_WALLS]
    tilt_errors = (mixture.tilts - truth.tilts[:, None, ROLE_TILTS]) * IS_SIDE
    # Student's t with three degrees of freedom, in two dimensions for a side wall.
    squares = (distance_errors / mixture.distance_scales) ** 2 + (
        tilt_errors / mixture.tilt_scales
    ) ** 2
    densities = -(2 + IS_SIDE / 2) * jnp.log1p(squares)
    densities -= jnp.log(mixture.distance_scales) + IS_SIDE * jnp.log(mixture.tilt_scales)
    similarity = (
        1 + (distance_errors / NEAR_METRES) ** 2 + (tilt_errors / NEAR_RADIANS) ** 2
    ) ** -3
    similarity = jax.lax.stop_gradient(similarity)

    def sum_by_wall(values: Array) -> Array:
        return (values.sum(axis=1)[:, None] * WALL_ROLES).sum(axis=-1)

    def sum_logs_by_wall(logs: Array) -> Array:
        return jax.nn.logsumexp(
            jnp.where(WALL_ROLES, jax.nn.logsumexp(logs, 1)[:, None], -np.inf), -1
        )

    log_weights = mixture.logits - sum_logs_by_wall(mixture.logits)[:, None, ROLE_WALLS]
    cross_entropy = -sum_by_wall(similarity * log_weights) / (
        sum_by_wall(similarity) + MIN_SIMILARITY
    )
    return (CLASSIFICATION_WEIGHT * cross_entropy - sum_logs_by_wall(log_weights + densities)).mean(
        axis=-1
    )


def select_top_component(
    mixture: Mixture, values: Float[Array, "batch peaks roles"]
) -> Float[Array, "batch 6"]:
    """Return, for each wall, the element of `values` whose component has the largest weight."""

    def select_for_wall(wall: int) -> Array:
        best = _select_wall_components(mixture.logits, wall).argmax(axis=1, keepdims=True)
        return jnp.take_along_axis(_select_wall_components(values, wall), best, axis=1)

    return jnp.hstack([select_for_wall(wall) for wall in range(len(WALL_ROLES))])


def compute_median_walls(
    mixture: Mixture,
) -> tuple[Float[Array, "batch 6"], Float[Array, "batch 4"]]:
    """Return each wall's weighted median distance and tilt.

    One wrong wall dominates a room's RMS error, which is then nearly an absolute error, and the
    median minimises that. A low-weight outlier would bias the mean.
    """
    batch = len(mixture.logits)
    logits = jnp.where(WALL_ROLES[:, None], mixture.logits[:, None], -np.inf)
    weights = jax.nn.softmax(logits.reshape(batch, len(WALL_ROLES), -1))

    def compute_median(values: Array) -> Array:
        values = values.reshape(batch, -1)
        order = values.argsort(axis=1)
        cumulative_weights = jnp.take_along_axis(weights, order[:, None], axis=2).cumsum(axis=2)
        median_indices = jnp.take_along_axis(
            order, (cumulative_weights >= 0.5).argmax(axis=2), axis=1
        )
        return jnp.take_along_axis(values, median_indices, axis=1)

    return compute_median(mixture.distances), compute_median(mixture.tilts)[:, :FLOOR]


def select_walls(mixture: Mixture) -> tuple[Float[Array, "batch 6"], Float[Array, "batch 4"]]:
    """Return each wall's top component if it is near the median, and otherwise the median.

    Between close modes, such as a floor for each sign of the microphone's height, the median is
    often a low-weight component, and selecting a mode risks little error.
    """
    distances, tilts = compute_median_walls(mixture)
    top_distances = select_top_component(mixture, mixture.distances)
    is_near_median = jnp.abs(top_distances - distances) < MODE_TOLERANCE_METRES
    tilts = jnp.where(
        is_near_median[:, :FLOOR], select_top_component(mixture, mixture.tilts)[:, :FLOOR], tilts
    )
    return jnp.where(is_near_median, top_distances, distances), tilts
