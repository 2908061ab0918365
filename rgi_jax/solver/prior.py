"""The log prior over rooms and equipment placement, including the user's constraints.

Scenes differ in how many parameters the echoes determine, so each term is a mass, not a density:
the prior probability of a cell as wide as the likelihood's peak. That is a detected wall's cost.

The prior depends on a scene only through squared residuals. Its derivative with respect to each
square is therefore a weight, with which refinement treats it as one more least-squares term.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.geometry import Array
from rgi_jax.solver.facts import HEIGHT, MICROPHONE_HEIGHT, PriorConstraints
from rgi_jax.solver.scene import (
    CEILING,
    FLOOR,
    MAX_LEVEL_SLOPE,
    Scenes,
    compute_norm,
    dot,
    wrap_to_right_angle,
)
from rgi_jax.solver.tuning import HOMES, Mixture
from rgi_jax.solver.view import View

IMPOSSIBLE = -1e5
Residuals = dict[str, Float[Array, "_ batch"]]


def get_outermost_surfaces(
    scenes: Scenes,
) -> tuple[Float[Array, "6 batch"], Bool[Array, "6 batch"]]:
    """Return the outermost surfaces' distances and detection flags, ordered as `WALL_NAMES`."""
    eligible = (jnp.abs(scenes.skew_angles) < np.radians(25)) | (scenes.sides == 4)
    facing = eligible & (scenes.quadrants == np.arange(4)[:, None, None])
    facing_distances = jnp.where(facing, scenes.distances[:FLOOR], -1.0)
    outermost = facing_distances.max(axis=1)
    is_detected = (
        facing & (facing_distances == outermost[:, None]) & (scenes.is_detected[:FLOOR] > 0)
    ).any(axis=1)
    distances = jnp.concatenate([outermost, scenes.distances[FLOOR:]])
    return distances, jnp.concatenate([is_detected, scenes.is_detected[FLOOR:] > 0])


def compute_room_residuals(
    scenes: Scenes, observation: View, constraints: PriorConstraints
) -> Residuals:
    distances, is_detected = get_outermost_surfaces(scenes)
    spans = jnp.maximum(distances[np.array([0, 1, 4])] + distances[np.array([2, 3, 5])], 0.1)
    lower_bound, upper_bound = _compute_distance_intervals(scenes, constraints)
    is_side_detected = scenes.is_detected[:FLOOR]
    violations = [
        _compute_interval_gap(lower_bound, upper_bound, constraints.ranges[:6].T[..., None]),
        _compute_interval_gap(
            lower_bound[4:].sum(0, keepdims=True),
            upper_bound[4:].sum(0, keepdims=True),
            constraints.ranges[HEIGHT],
        ),
        jnp.maximum(
            jnp.where(
                constraints.nearer > 0,
                lower_bound[4] - upper_bound[5],
                lower_bound[5] - upper_bound[4],
            )
            * constraints.nearer**2,
            0,
        )[None],
        # Radians are weighted like metres, which gives a tolerance of half a degree.
        _compute_max_excess(
            is_side_detected * (jnp.abs(wrap_to_right_angle(scenes.angles)) - constraints.tilt)
        ),
        constraints.rectangular
        * _compute_max_excess(is_side_detected * jnp.abs(scenes.skew_angles)),
    ]
    (x, y), cosine, sine = scenes.slope, jnp.cos(scenes.yaw[0]), jnp.sin(scenes.yaw[0])
    level = x**2 + y**2 < MAX_LEVEL_SLOPE**2
    along = jnp.arctan2(observation.evidence.axes[0, 1], observation.evidence.axes[0, 0])
    return {
        "turns": scenes.skew_angles,
        "yaw": wrap_to_right_angle(scenes.yaw - along),
        "slope": jnp.stack([cosine * x + sine * y, cosine * y - sine * x]),
        "attitude": scenes.attitude,
        "stretch": scenes.scale_error,
        "extents": jnp.log(spans[:2] / HOMES.extent) * is_detected[:2] * is_detected[2:4],
        "height": jnp.log(spans[2:] / HOMES.height) * is_detected[4] * is_detected[5],
        "lower": jnp.log(spans[2:] / HOMES.min_height).clip(max=0)
        * is_detected[4]
        * is_detected[5]
        * level,
        "facts": jnp.concatenate(violations),
    }


def compute_room_log_prior(
    squares: Residuals, scenes: Scenes, observation: View, constraints: PriorConstraints
) -> Float[Array, "batch"]:
    """Return the room's log prior, given the squares of `compute_room_residuals`."""
    (distances, is_outer_detected), is_detected = get_outermost_surfaces(scenes), scenes.is_detected
    sides, cell = is_detected[:FLOOR], HOMES.cell_angle
    kinds = np.minimum(np.arange(scenes.sides + 2) - scenes.sides + 1, 2).clip(0)
    total = (
        is_detected * np.log(np.array(HOMES.detection_odds) * HOMES.cell / HOMES.spans)[kinds, None]
    ).sum(0)
    # A user-specified range increases the prior mass of a wall within it.
    widths = jnp.diff(constraints.ranges[:6]) + 2 * HOMES.cell
    total += (
        is_outer_detected
        * jnp.log(jnp.maximum(np.repeat(HOMES.spans, [4, 1, 1])[:, None] / widths, 1))
    ).sum(0)
    total -= (
        sides * jnp.log1p((scenes.distances[:FLOOR] / HOMES.distance_scale) ** 3).clip(0)
    ).sum(axis=0)
    total -= HOMES.grazing * (is_detected[FLOOR:] * (scenes.distances[FLOOR:] < 0.1)).sum(axis=0)
    total -= HOMES.extra_side_penalty * (scenes.sides - 4)

    # An undetected wall has no angle cost, but is regularized toward zero skew.
    skew_angles = squares["turns"]
    square = (
        sides * _compute_log_mass(skew_angles, HOMES.square, cell)
        - (1 - sides) * skew_angles / cell**2
    ).sum(axis=0)
    square += sides.max(axis=0) * _compute_log_mass(squares["yaw"][0], HOMES.yaw, cell)
    skewed = (sides * _compute_log_mass(skew_angles, ((1.0, HOMES.skewed[1]),), cell)).sum(axis=0)
    skewed += np.log(HOMES.skewed[0]) + _compute_log_mass(
        squares["yaw"][0], HOMES.yaw, HOMES.skewed[1] / 2
    )
    total += jnp.logaddexp(square, skewed)

    total += is_detected[CEILING] * _compute_log_mass(squares["slope"], HOMES.slope, cell).sum(
        axis=0
    )
    total += _compute_log_mass(squares["attitude"], HOMES.attitude, cell).sum(axis=0)
    total += _compute_log_mass(squares["stretch"][0], HOMES.scale_error, cell)
    total += _compute_relative_log_density(squares["extents"], HOMES.extents).sum(axis=0)
    total += _compute_relative_log_density(
        squares["height"][0], HOMES.heights
    ) + _compute_relative_log_density(squares["lower"][0], HOMES.height_deficit)
    total += _compute_constraint_term(squares["facts"], constraints) - scenes.damping[0]
    floor_nearer = (
        jnp.tanh((distances[5] - distances[4]) / 0.2) * is_outer_detected[4] * is_outer_detected[5]
    )
    behind = sides * (dot(scenes.normals[:, :FLOOR], observation.evidence.facing) > 0.7)
    is_parallel = (observation.direct.rank == 1) & (squares["yaw"] < np.radians(4) ** 2)
    back_wall_term = (
        behind * is_parallel * jnp.where(scenes.distances[:FLOOR] < 0.6, 1.5, -1.5)
    ).sum(axis=0)
    far_back = (
        behind * is_parallel * jnp.minimum(jnp.log1p(scenes.distances[:FLOOR] ** 2), 1.5)
    ).sum(axis=0)
    upside_down = scenes.furnished[0] < 0
    total += (
        constraints.placement_prior_weight * (0.7 * floor_nearer - 5 * upside_down - 2 * far_back)
        + back_wall_term
    )
    return jnp.where(_is_closed_room(scenes, observation), total, IMPOSSIBLE)


def compute_direct_residuals(scenes: Scenes, observation: View) -> Residuals:
    """Return the source's residuals from the direct wavefront, in standard deviations."""
    direct, distance = observation.direct, compute_norm(scenes.source())
    cosines = scenes.compute_apparent_cosines(scenes.source() / distance, observation.evidence.axes)
    curvature_error = (1 + scenes.scale_error) ** 2 / distance - direct.curvature
    return {
        "direction": (cosines - direct.cosines[:, None]) * direct.precisions[:, None],
        "curvature": curvature_error / jnp.hypot(direct.curvature_std, 0.01 / distance**2),
    }


def compute_direct_log_likelihood(squares: Residuals) -> Float[Array, "batch"]:
    """Use Student's t with five degrees of freedom, since early echoes can bias the wavefront."""
    return -3 * jnp.log1p(jnp.vstack([squares["direction"], squares["curvature"]]) / 5).sum(axis=0)


def compute_source_residuals(
    scenes: Scenes,
    observation: View,
    constraints: PriorConstraints,
    first_latency_path: Float[Array, "batch"],
) -> Residuals:
    """Return the residuals of scenes with one source; `first_latency_path` is in metres."""
    direct, source = observation.direct, scenes.source()
    distance = compute_norm(source)
    lower_bound, upper_bound = _compute_distance_intervals(scenes, constraints)
    violations = [
        _compute_interval_gap(
            lower_bound[4] + source[2],
            upper_bound[4] + source[2],
            constraints.ranges[MICROPHONE_HEIGHT],
        ),
        # The distance to a loudspeaker's acoustic centre is measured less accurately than a wall's.
        _compute_interval_gap(distance, distance, direct.measured_distance) / 6,
    ]
    return compute_direct_residuals(scenes, observation) | {
        "distance": jnp.log(distance / 2.5)[None],
        "latency": direct.propagation_distance
        - distance
        - jnp.stack([0 * distance, first_latency_path]),
        "level": source[2:],
        "ear": (source[2:] + (lower_bound[4] + upper_bound[4]) / 2 - HOMES.ear_height)
        * (upper_bound[4] - lower_bound[4] < 1),
        "facts": jnp.stack(violations),
    }


def compute_source_log_prior(
    squares: Residuals, scenes: Scenes, observation: View, constraints: PriorConstraints
) -> Float[Array, "batch"]:
    """Return the source's log prior, given the squares of `compute_source_residuals`."""
    direct, source, axes = observation.direct, scenes.source(), observation.evidence.axes
    total = compute_direct_log_likelihood(squares) - squares["distance"][0]
    zero_latency_cost, shared_latency_cost = squares["latency"] / (2 * 0.015**2)
    free = jnp.log1p(
        HOMES.known_latency_odds * (jnp.exp(-zero_latency_cost) + jnp.exp(-shared_latency_cost))
    )
    total += jnp.where(direct.is_latency_fixed > 0, -zero_latency_cost, free)
    total += _compute_log_mass(squares["level"][0], HOMES.level, 0.02)
    total += _compute_constraint_term(squares["facts"], constraints)
    total -= (
        HOMES.unfurnished * observation.evidence.diffuse_fraction**3 * (scenes.furnished[0] == 0)
    )

    clearances = jnp.where(
        scenes.is_detected > 0, dot(scenes.normals, source) + scenes.distances, 9.0
    )
    # The microphone is at ear height in a home, and rarely below the array in an empty room.
    ear, above = (
        _compute_relative_log_density(squares["ear"][0], HOMES.ear_heights),
        jnp.tanh(source[2] / 0.1) - 2 * (source[2] < -0.25),
    )
    unstated = (constraints.ranges[4, 1] - constraints.ranges[4, 0] > 1) * (
        1 - observation.evidence.diffuse_fraction
    )
    typical = ear + unstated * (above - ear) - 1.5 * (clearances < 0.3).sum(axis=0)
    total += constraints.placement_prior_weight * typical
    across, up = dot(axes[1], source), dot(axes[2], source)
    in_front = (across > 0) & (up**2 < HOMES.max_elevation_sine**2 * (across**2 + up**2))
    _, upper_bound = _compute_distance_intervals(scenes, constraints)
    inside = (source[2] > -upper_bound[4]) & (source[2] < upper_bound[5] + 0.5)
    convex = (clearances > 0.03) | (np.arange(scenes.sides + 2)[:, None] < scenes.sides) * (
        scenes.sides > 5
    )
    possible = convex.all(axis=0) & inside & (in_front | (direct.rank > 1))
    return jnp.where(possible, total, IMPOSSIBLE)


def _compute_distance_intervals(
    scenes: Scenes, constraints: PriorConstraints
) -> tuple[Float[Array, "6 batch"], Float[Array, "6 batch"]]:
    """Return each outermost surface's distance if detected, otherwise its allowed range."""
    distances, is_detected = get_outermost_surfaces(scenes)
    distances /= 1 + constraints.air_fraction * scenes.scale_error
    lower_bound, upper_bound = (
        jnp.where(is_detected, distances, limit[:, None]) for limit in constraints.ranges[:6].T
    )
    return lower_bound, upper_bound


def _compute_interval_gap(lower_bound: Array, upper_bound: Array, allowed: Array) -> Array:
    return jnp.maximum(jnp.maximum(lower_bound - allowed[1], allowed[0] - upper_bound), 0)


def _compute_max_excess(excess: Float[Array, "sides batch"]) -> Float[Array, "1 batch"]:
    return jnp.maximum(excess.max(axis=0, keepdims=True), 0)


def _compute_constraint_term(
    squares: Float[Array, "facts batch"], constraints: PriorConstraints
) -> Float[Array, "batch"]:
    return jnp.logaddexp(-squares / (2 * HOMES.measured_distance_std**2), -constraints.penalty).sum(
        axis=0
    )


def _compute_log_mass(squares: Array, mixture: Mixture, cell: float) -> Array:
    """Return the log probability of a Gaussian cell under a zero-mean Gaussian mixture."""
    widths = np.hypot([std for _, std in mixture], cell)
    parts = [
        float(np.log(weight * cell / width)) - squares * float(0.5 / width**2)
        for (weight, _), width in zip(mixture, widths, strict=True)
    ]
    return parts[0] if len(parts) == 1 else jnp.logaddexp(*parts)


def _compute_relative_log_density(squares: Array, mixture: Mixture) -> Array:
    """Return the log density of `mixture`, relative to its maximum."""
    peak = np.log(sum(weight * 1e-3 / std for weight, std in mixture))
    return _compute_log_mass(squares, mixture, 1e-3) - float(peak)


def _is_closed_room(scenes: Scenes, observation: View) -> Bool[Array, "batch"]:
    """Return whether the detected surfaces can bound one room that contains the array."""
    axes, is_detected = observation.evidence.axes, scenes.is_detected > 0
    extents = [observation.direct.half_aperture[k] * dot(axes[k], scenes.normals) for k in range(3)]
    has_clearance = ~is_detected | (scenes.distances > compute_norm(extents) + 0.005)
    if scenes.sides > 4:
        crossing = jnp.abs(jnp.sin(scenes.angles - jnp.roll(scenes.angles, 1, axis=0))) > 0.15
        return has_clearance[FLOOR:].all(axis=0) & (crossing & (scenes.lengths > 0.2)).all(axis=0)
    sides = is_detected[:FLOOR]
    between = sides & jnp.roll(sides, 1, axis=0) & jnp.roll(sides, -1, axis=0)
    is_ordered = jnp.sin(scenes.angles - jnp.roll(scenes.angles, 1, axis=0)) > 0.6
    x, y = scenes.corners
    headroom = (
        dot(scenes.normals[:, CEILING], (x, y, -scenes.distances[FLOOR]))
        + scenes.distances[CEILING]
    )
    is_ordered &= (headroom > 0.1) | ~(
        sides & jnp.roll(sides, 1, axis=0) & is_detected[FLOOR:].all(axis=0)
    )
    return has_clearance.all(axis=0) & (is_ordered & (~between | (scenes.lengths > 0.2))).all(
        axis=0
    )
