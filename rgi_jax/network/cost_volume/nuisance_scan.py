"""Scans of each source's distance and height, and of the yaw, the pitch and the scale error.

Every candidate is scored twice: with the walls fixed, and with the walls moved along so that their
first-order delays stay the same.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax.estimator.constraints import Constraints, compute_excess, compute_violations
from rgi_jax.estimator.paths import (
    compute_first_order_delays,
    predict_arrivals,
    solve_wall_distances,
)
from rgi_jax.geometry import Array
from rgi_jax.geometry.planes import compute_lengths, mirror_points
from rgi_jax.geometry.scene import (
    QUARTER_TURN,
    SLOT_DIRECTIONS,
    Scene,
    compute_tilts,
    convert_to_array_frame,
    convert_to_level_frame,
    rotate_vectors,
)
from rgi_jax.network.cost_volume.encoder import compute_implied_azimuths
from rgi_jax.network.cost_volume.layers import (
    BASIS_COUNT,
    Inputs,
    Tokens,
    apply_softsign,
    create_output,
    encode_fourier,
    encode_radial_basis,
    join_features,
    pool_evidence,
    summarize_distribution,
)
from rgi_jax.network.cost_volume.lookup import GATE_COUNT, PeakTable, read_embeddings
from rgi_jax.network.cost_volume.sampling import (
    EXCLUDED,
    Step,
    compute_choice_loss,
    compute_log_kernel,
    perturb_logits,
)
from rgi_jax.signal.observation import Observation, locate_points

DISTANCE, HEIGHT, YAW, PITCH, SCALE = range(5)
SIZES = np.array([72, 80, 72, 18, 14])  # the last candidate of each scan is the current value
# Of the distance's logarithm, then in metres, radians, radians and as a fraction.
HALF_RANGES = np.array([1.35, 2.0, np.radians(49), np.radians(18), 0.12], np.float32)
SCAN_INDICES = np.repeat(np.arange(5), SIZES)
IS_IN_SCAN = np.arange(5)[:, None] == SCAN_INDICES
IS_CURRENT = np.isin(np.arange(SIZES.sum()), SIZES.cumsum() - 1)
FRACTIONS = np.concatenate([np.append(np.linspace(-1, 1, size - 1), 0) for size in SIZES]).astype(
    "f4"
)
SKEWED_SINE = np.sin(np.radians(2))  # a wall further from square does not turn with the yaw
HIDDEN_WIDTH = 48


class _Candidates(NamedTuple):
    values: Float[Array, "candidates"]
    tolerances: Float[Array, "candidates"]
    features: Float[Array, "candidates features"]
    is_excluded: Array


def rotate_walls(scene: Scene, yaw: Array, pitch: Array) -> Float[Array, "14 3"]:
    """Return the normals of the scene with another yaw and pitch."""
    is_square = (jnp.abs(compute_tilts(scene)[:, 0]) < SKEWED_SINE) | (SLOT_DIRECTIONS > 3)
    level = convert_to_level_frame(scene.normals, scene.rotation)
    level = rotate_vectors(level, (yaw - scene.rotation[0]) * is_square, 2)
    return convert_to_array_frame(level, jnp.asarray(scene.rotation).at[1].set(pitch))


class NuisanceScan(nn.Module):
    """Scores all five scans from the same scene, and applies a sample of each."""

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        context: Tokens,
        scene: Scene,
        inputs: Inputs,
        step: Step,
        truth: Scene | None,
    ) -> tuple[Tokens, Scene, Float[Array, ""]]:
        observations, width = inputs.observations, tokens.room.shape[-1]
        is_valid, position_count = observations.setup.is_valid, len(scene.sources)
        embeddings = 1 + nn.Dense(GATE_COUNT * 4 + 2)(context.peaks)
        candidates = jax.vmap(_build_candidates, (None, 0, 0, 0, 0, 0, None))(
            scene,
            scene.sources,
            observations,
            inputs.tables,
            embeddings,
            inputs.constraints.distance_ranges,
            inputs.constraints,
        )
        queries = jnp.concatenate(
            [context.peaks[:, 0], jnp.tile(context.room[-1], (position_count, 1))], -1
        )
        queries = nn.Dense(
            5 * (3 * HIDDEN_WIDTH + BASIS_COUNT), kernel_init=nn.initializers.normal(0.02)
        )(queries)
        queries = queries.reshape(position_count, 5, -1)[:, SCAN_INDICES]
        first, second, readout, basis = jnp.split(queries, HIDDEN_WIDTH * np.arange(1, 4), axis=-1)
        parts = jnp.split(candidates.features, SIZES.cumsum()[:3], axis=1)
        hidden = nn.relu(
            jnp.concatenate([nn.Dense(HIDDEN_WIDTH)(part) for part in parts], axis=1) + first
        )
        is_shared = SCAN_INDICES >= YAW
        hidden += nn.relu(nn.Dense(HIDDEN_WIDTH)(hidden) + second)
        fractions = jnp.where(
            IS_CURRENT & (SCAN_INDICES != DISTANCE),
            candidates.values / HALF_RANGES[SCAN_INDICES],
            FRACTIONS,
        )
        logits = (hidden * readout).sum(axis=-1) + 2 * (
            basis * encode_radial_basis(fractions / 2 + 0.5)
        ).sum(axis=-1)
        logits = jnp.where(is_shared, pool_evidence(logits, is_valid), logits)
        logits = jnp.where(IS_IN_SCAN, (logits + EXCLUDED * candidates.is_excluded)[:, None], -1e4)

        log_kernel, loss = None, jnp.zeros(())
        if truth is not None:
            errors = (
                candidates.values
                - jax.vmap(_get_values, (None, 0))(truth, truth.sources)[:, SCAN_INDICES]
            )
            errors -= (SCAN_INDICES == YAW) * QUARTER_TURN * jnp.rint(errors / QUARTER_TURN)
            log_kernel = compute_log_kernel(errors, candidates.tolerances)[:, None]
            losses = compute_choice_loss(logits, log_kernel)
            loss = (losses.sum(axis=1) * is_valid).sum() / is_valid.sum()
        choices = perturb_logits(step, 0, logits, log_kernel).argmax(axis=-1)
        values = jnp.take_along_axis(candidates.values, choices, axis=1)

        summaries = summarize_distribution(logits, hidden).reshape(position_count, -1)
        peaks = jnp.asarray(tokens.peaks).at[:, 0].add(0.5 * nn.Dense(width)(summaries))
        room = tokens.room + create_output(width)(
            pool_evidence(summaries, is_valid) + summaries[step.anchor]
        )
        return Tokens(peaks, room), _apply_values(scene, observations, values, step.anchor), loss


def _get_values(scene: Scene, source: Array) -> Float[Array, "5"]:
    return jnp.stack([compute_lengths(source), source[2], *scene.rotation[:2], scene.scale_error])


def _apply_values(scene: Scene, observations: Observation, values: Array, anchor: Array) -> Scene:
    yaw, pitch, scale_error = values[anchor, YAW:]
    cosines = observations.setup.direct_cosines / (1 + scale_error)
    sources = jax.vmap(locate_points)(
        observations.setup, cosines, values[:, DISTANCE], values[:, HEIGHT]
    )
    normals = rotate_walls(scene, yaw, pitch)
    delays = compute_first_order_delays(scene.planes, scene.sources[anchor])
    distances = solve_wall_distances(normals.T, sources[anchor], delays)
    distances = jnp.where((np.arange(len(delays)) < 6) | (delays > 0), distances, scene.distances)
    rotation = jnp.stack([yaw, pitch, scene.rotation[2]])
    return Scene(normals, distances, scene.corner_types, rotation, scale_error, sources)


def _build_candidates(
    scene: Scene,
    source: Array,
    observation: Observation,
    table: PeakTable,
    embeddings: Array,
    distance_range: Array,
    constraints: Constraints,
) -> _Candidates:
    setup, current = observation.setup, _get_values(scene, source)
    # The distance's grid is finest where the wavefront puts the source.
    knee = jnp.clip(2 * setup.curvature_std * setup.distance, 0.04, 1.0)
    knee = jnp.clip((distance_range[1] - distance_range[0]) / setup.distance, 0.04, knee)
    warp = jnp.arcsinh(HALF_RANGES[DISTANCE] / knee)
    distances = jnp.exp(knee * jnp.sinh(warp * FRACTIONS)) * setup.distance
    distances = distances.at[0].set(jnp.clip(setup.zero_latency_distance, 0.2, 25))
    values = jnp.where(SCAN_INDICES == DISTANCE, distances, FRACTIONS * HALF_RANGES[SCAN_INDICES])
    values = jnp.where(IS_CURRENT, current[SCAN_INDICES], values)
    slopes = values * warp * jnp.hypot(knee, jnp.log(jnp.abs(values) / setup.distance + 1e-6))
    tolerances = (
        jnp.where(SCAN_INDICES == DISTANCE, slopes, HALF_RANGES[SCAN_INDICES])
        * 1.2
        / SIZES[SCAN_INDICES]
    )
    tolerances = jnp.maximum(tolerances, 0.012 * (SCAN_INDICES == DISTANCE))

    distance, height, yaw, pitch, scale_error = jnp.where(IS_IN_SCAN, values, current[:, None])
    sources = locate_points(
        setup, setup.direct_cosines[:, None] / (1 + scale_error), distance, height
    )
    normals = jax.vmap(rotate_walls, (None, 0, 0))(scene, yaw, pitch)[:, :6].T
    delays = compute_first_order_delays(scene.planes[:, :6], source)[:, None]
    moved = solve_wall_distances(normals, sources[:, None], delays)
    walls = jnp.stack([jnp.broadcast_to(scene.distances[:6, None], moved.shape), moved])
    planes = jnp.concatenate([jnp.stack([normals, normals], axis=1), walls[None]])
    first = mirror_points(sources[:, None, None], planes)[:, :, None]
    is_single = np.eye(6, dtype=bool)[..., None]
    images = jnp.where(is_single, first, mirror_points(first, planes[:, :, :, None]))
    set_indices = 2 * np.arange(2)[:, None, None, None] + is_single
    weights = embeddings[:, : 4 * GATE_COUNT].reshape(-1, GATE_COUNT, 4).swapaxes(0, 1)
    evidence = read_embeddings(
        table, weights, set_indices, *predict_arrivals(setup, images, distance, scale_error)
    )

    violations = compute_violations(
        constraints, walls.swapaxes(1, 2), jnp.abs(normals[2, 5]), sources[2]
    )
    distance_excess = compute_excess(distance, distance_range)
    curvature_error = (1 / distance - setup.curvature) / setup.curvature_std
    azimuths, yaws = (
        4 * compute_implied_azimuths(observation).ravel(),
        4 * values[SCAN_INDICES == YAW],
    )
    alignment = jnp.cos(azimuths)[:, None] * jnp.cos(yaws) + jnp.sin(azimuths)[:, None] * jnp.sin(
        yaws
    )
    votes = [
        jnp.tile(embeddings[:, index], 2) @ jnp.maximum(1 + (alignment - 1) * sharpness, 0) ** 4 / 8
        for index, sharpness in ((-2, 15), (-1, 3))
    ]
    wall_azimuths = jnp.arctan2(scene.normals[:4, 1], scene.normals[:4, 0])
    squareness = jnp.cos(4 * (yaw - wall_azimuths[:, None])) - 1
    scalars = [
        IS_CURRENT,
        apply_softsign(values - current[SCAN_INDICES], 0.2),
        apply_softsign(jnp.abs(values - current[SCAN_INDICES]), 0.04),
        jnp.log(tolerances / 0.02),
        apply_softsign(distance_excess, 0.05) ** 2,
        apply_softsign(curvature_error, 2.0),
        jnp.log1p(curvature_error**2) / 4,
        apply_softsign(distance - setup.zero_latency_distance, 0.015) ** 2,
        apply_softsign(jnp.abs(values), 0.01),
        jnp.log(distance / 2.5),
        *(walls[:, 4] + sources[2] - 1),
        moved[4] + moved[5] - 2.7,
        moved[4] - 1,
        apply_softsign(moved[0], 0.3),
        jnp.exp(squareness * 40).sum(axis=0),
        squareness.sum(axis=0),
        *(jnp.pad(vote, (SIZES[:YAW].sum(), SIZES[PITCH:].sum())) for vote in votes),
    ]
    vectors = [
        evidence.reshape(-1, len(values)).T,
        *jnp.abs(apply_softsign(violations, 0.06)),
        apply_softsign(violations[1], 0.3),
        encode_fourier(moved[4] + sources[2], 1.0, 2),
    ]
    is_excluded = (jnp.abs(distance_excess) > 0.02) | (jnp.abs(yaw) > constraints.max_tilt + 0.02)
    is_excluded &= constraints.is_binding
    return _Candidates(values, tolerances, join_features(scalars, vectors), is_excluded)
