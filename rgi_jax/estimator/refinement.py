"""Robust Gauss-Newton steps on every continuous parameter of a scene."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from rgi_jax.estimator.constraints import Constraints, compute_excess, compute_violations
from rgi_jax.estimator.paths import (
    ORDERS,
    SEQUENCES,
    compute_residuals,
    predict_arrivals,
    predict_paths,
)
from rgi_jax.estimator.tuning import TUNING
from rgi_jax.geometry import Array
from rgi_jax.geometry.planes import compute_images, compute_lengths
from rgi_jax.geometry.scene import (
    SLOT_COUNT,
    SLOT_DIRECTIONS,
    Scene,
    compute_tilts,
    compute_wall_bases,
)
from rgi_jax.signal.observation import Observation

MATCH_COUNT = 40  # paths that are fitted in each recording
# The parameters are two angles and a distance for each slot, the rotation and the scale error,
# and then three coordinates for each source.
ROOM_SIZE = 3 * SLOT_COUNT + 4
STEP_STDS = np.array(
    [TUNING.step_angle, TUNING.step_angle, TUNING.step_length] * SLOT_COUNT
    + [TUNING.step_angle] * 4,
    np.float32,
)


class Fit(NamedTuple):
    """A refined scene, with the standard deviations of Laplace's approximation.

    Attributes:
        slot_stds: Of each slot's two angles, in radians, and of its distance, in metres.
        scale_std: Of the scale error.
        roughness: The robust RMS residual of the matched delays, in metres.
    """

    scene: Scene
    slot_stds: Float[Array, "*batch 14 3"]
    scale_std: Float[Array, "*batch"]
    roughness: Float[Array, "*batch"]


class _Matches(NamedTuple):
    paths: Int[Array, "matches"]
    peaks: Int[Array, "matches"]
    weights: Float[Array, "matches"]


def refine_scene(
    scene: Scene,
    observations: Observation,
    peak_weights: Float[Array, "positions peaks"],
    constraints: Constraints,
    roughness: Float[Array, ""] | float = TUNING.roughness,
    step_count: int = 2,
) -> Fit:
    """Match paths to peaks once, and fit the scene by iteratively reweighted least squares.

    Args:
        scene: The starting point, within a few centimetres of the optimum.
        observations: One for each of the scene's sources.
        peak_weights: The probability that each peak is a specular echo.
        constraints: The user's bounds.
        roughness: The standard deviation of a path's length about the model, in metres.
        step_count: The number of Gauss-Newton steps.
    """
    position_count = len(scene.sources)
    # The matches are discrete, and the derivative of their minimum can be 0 / 0 after fusion.
    matches = jax.vmap(_match_peaks, (None, 0, 0, 0))(
        *jax.lax.stop_gradient((scene, scene.sources, observations, peak_weights))
    )
    step_stds = np.append(STEP_STDS, np.full(3 * position_count, TUNING.step_length, "f4"))

    def take_step(_: Array, fit: Fit) -> Fit:
        linearize = jax.vmap(_compute_position_block, (None, 0, 0, 0, 0, None, None))
        blocks, delay_sums = linearize(
            fit.scene,
            fit.scene.sources,
            observations,
            matches,
            constraints.distance_ranges,
            constraints,
            roughness,
        )
        blocks *= observations.setup.is_valid[:, None, None]
        # Each block orders its columns as the room, one source and the residual.
        room, source_columns, identity = (
            slice(ROOM_SIZE),
            slice(ROOM_SIZE, -1),
            jnp.eye(position_count),
        )
        shared = blocks.sum(axis=0) + _compute_prior_block(fit.scene, observations)
        coupling = blocks[:, source_columns, room].reshape(-1, ROOM_SIZE)
        diagonal = (
            blocks[:, source_columns, None, source_columns] * identity[:, None, :, None]
        ).reshape(len(coupling), -1)
        normal = jnp.block([[shared[room, room], coupling.T], [coupling, diagonal]])
        gradient = jnp.concatenate([shared[room, -1], blocks[:, source_columns, -1].ravel()])
        normal += np.diag(step_stds**-2)
        scales = jax.lax.rsqrt(jnp.diag(normal))
        # The ridge keeps the factorisation positive definite in single precision.
        balanced = normal * scales * scales[:, None] + 1e-6 * jnp.eye(len(scales))
        factor = jnp.linalg.cholesky(balanced)
        inverse = jax.scipy.linalg.solve_triangular(factor, jnp.diag(scales), lower=True)
        step = jnp.nan_to_num(-inverse.T @ (inverse @ gradient))
        step /= jnp.maximum(jnp.abs(jax.lax.stop_gradient(step) / step_stds).max() / 2, 1)
        stds = jnp.nan_to_num(jnp.linalg.norm(inverse, axis=0), nan=TUNING.step_length)
        sources = fit.scene.sources + step[ROOM_SIZE:].reshape(-1, 3)
        squares, weight = delay_sums.sum(axis=0)
        return Fit(
            _update_room(fit.scene, step[room])._replace(sources=sources),
            stds[: 3 * SLOT_COUNT].reshape(-1, 3),
            stds[ROOM_SIZE - 1],
            jnp.sqrt((squares + TUNING.roughness**2 / 100) / (weight + 1 / 100)),
        )

    with jax.default_matmul_precision("highest"):
        start = Fit(scene, jnp.zeros((SLOT_COUNT, 3)), jnp.zeros(()), jnp.zeros(()))
        return jax.lax.fori_loop(0, step_count, take_step, start)


def _match_peaks(scene: Scene, source: Array, observation: Observation, weights: Array) -> _Matches:
    paths = predict_paths(scene, source, observation.setup)
    along, lateral = compute_residuals(observation, paths.delays, paths.cosines)
    costs = along / TUNING.association_delay**2 + lateral / TUNING.association_cosine**2
    costs -= 2 * jnp.log(weights + 1e-6)[:, None]
    scores = jnp.exp(-costs.min(axis=0) / 2) * paths.is_visible * observation.setup.is_valid
    _, selected = jax.lax.top_k(scores / ORDERS, MATCH_COUNT)
    return _Matches(selected, costs[:, selected].argmin(axis=0), scores[selected])


def _update_room(scene: Scene, step: Float[Array, "46"]) -> Scene:
    slots = step[: 3 * SLOT_COUNT].reshape(-1, 3)
    tangents = compute_wall_bases(scene.rotation)[SLOT_DIRECTIONS, 1:]
    normals = scene.normals + (slots[:, :2, None] * tangents).sum(axis=1)
    return scene._replace(
        normals=normals / jnp.linalg.norm(normals, axis=1, keepdims=True),
        distances=scene.distances + slots[:, 2],
        rotation=scene.rotation + step[-4:-1],
        scale_error=scene.scale_error + step[-1],
    )


def _build_normal_equations(
    jacobian: Array, residuals: Array, weights: Array
) -> Float[Array, "50 50"]:
    """Return the normal equations `[J r]' W [J r]`."""
    columns = jnp.column_stack([jacobian, residuals])
    return columns.T @ (weights[:, None] * columns)


def _compute_prior_block(scene: Scene, observations: Observation) -> Float[Array, "50 50"]:
    # A line cannot sense a roll about itself, so its roll is fixed at zero.
    roll_std = jnp.where(observations.setup.spreads[0, 1] > 0, TUNING.attitude, 1e-4)

    def compute_deviations(step: Array) -> tuple[Array, Array]:
        moved = _update_room(scene, step[:ROOM_SIZE])
        _, pitch, roll = moved.rotation
        others = [pitch / TUNING.attitude, roll / roll_std, moved.scale_error / TUNING.scale_error]
        values = jnp.append(compute_tilts(moved).ravel() / TUNING.tilt, jnp.stack(others))
        return values, values

    jacobian, values = jax.jacfwd(compute_deviations, has_aux=True)(jnp.zeros(ROOM_SIZE + 3))
    # The floor defines what is level, so its tilt has no tail.
    is_floor = np.arange(len(values)) // 2 == 4
    return _build_normal_equations(
        jacobian, values, jnp.where(is_floor, 1, 1 / (1 + values**2 / 2))
    )


def _compute_position_block(
    scene: Scene,
    source: Array,
    observation: Observation,
    matches: _Matches,
    distance_range: Array,
    constraints: Constraints,
    roughness: Array | float,
) -> tuple[Float[Array, "50 50"], Float[Array, "2"]]:
    """Return one recording's normal equations, and the weighted sums for `Fit.roughness`."""
    peaks, setup = (
        jax.tree.map(lambda leaf: leaf[matches.peaks], observation.peaks),
        observation.setup,
    )
    growth = 1 + TUNING.order_growth * (jnp.asarray(ORDERS)[matches.paths] - 1)
    delay_stds = jnp.hypot(2 * peaks.timing_stds, roughness * growth)
    spreads, angular = setup.spreads[:, None], TUNING.angular_roughness * roughness
    precisions = spreads / jnp.hypot(peaks.timing_stds + 1e-6, angular * growth * spreads)
    direct_precisions = spreads / jnp.hypot(1.5 * setup.direct_timing_std, angular * spreads / 4)
    bound_std = jnp.where(constraints.is_binding, TUNING.binding_constraint, TUNING.constraint)
    sequences = jnp.asarray(SEQUENCES)[matches.paths]

    def compute_deviations(step: Array) -> tuple[tuple, tuple]:
        moved, position = _update_room(scene, step[:ROOM_SIZE]), source + step[ROOM_SIZE:]
        images = jnp.column_stack([position, compute_images(moved.planes, position, sequences)[0]])
        distance = compute_lengths(position)
        delays, cosines = predict_arrivals(setup, images, distance, moved.scale_error)
        late = (delays[1:] - peaks.delays) / delay_stds
        echoes = jnp.vstack([late, (cosines[:, 1:] - peaks.cosines.T) * precisions])
        direct = (cosines[:, 0] - setup.direct_cosines) * direct_precisions[:, 0]
        curvature = (1 / distance - setup.curvature) / setup.curvature_std
        latency = (distance - setup.zero_latency_distance) / TUNING.zero_latency
        ceiling = jnp.abs(moved.normals[5, 2])
        bounds = compute_violations(constraints, moved.distances[:6], ceiling, position[2])
        bounds = jnp.append(bounds, compute_excess(distance, distance_range)) / bound_std
        values = echoes.ravel(), direct, curvature[None], latency[None], bounds
        return values, values

    jacobians, values = jax.jacfwd(compute_deviations, has_aux=True)(jnp.zeros(ROOM_SIZE + 3))
    echoes, direct, curvature, latency, bounds = values
    echoes = echoes.reshape(4, -1)
    echo_weights = matches.weights / (1 + (echoes**2).sum(axis=0) / TUNING.degrees_of_freedom)
    weights = [
        jnp.tile(echo_weights, 4),
        jnp.ones_like(direct),
        1 / (1 + curvature**2),
        1 / (1 + latency**2) ** 2,  # a latency is either zero or unrelated to it
        jnp.where(constraints.is_binding, 1, 1 / (1 + bounds**2)),
    ]
    block = _build_normal_equations(*map(jnp.concatenate, (jacobians, values, weights)))
    squares = echo_weights @ (echoes[0] * delay_stds / growth) ** 2
    return block, jnp.stack([squares, echo_weights.sum()])
