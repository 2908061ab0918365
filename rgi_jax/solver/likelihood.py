"""The log likelihood of scenes in one recording: a lookup in the odds map for every path."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit

from rgi_jax.geometry import Array
from rgi_jax.solver.evidence import CLASS_COUNT, MAX_ECHOES, Evidence
from rgi_jax.solver.forward import ORDER, get_reflection_sequences, trace_scenes
from rgi_jax.solver.scene import Scenes, compute_norm, dot, mirror_points
from rgi_jax.solver.tuning import ACOUSTICS

# Candidate plane distances: in steps of 1 cm at living-room range, and larger steps beyond.
SCAN_DISTANCES = np.cumsum(np.maximum(0.01, 0.01 * np.exp((np.arange(768) - 380) / 170))).astype(
    "f4"
)


class PathScores(NamedTuple):
    """The score and the matched echo of each path.

    Attributes:
        log_likelihood_ratios: Zero if the path is inaudible or its echo is assigned to another.
        echoes: The index of the matched echo, or 0.
        classes: The path class, which sets the expected level and timing tolerance.
        unshared_log_ratios: The log likelihood ratio before each echo is assigned to one path.
    """

    log_likelihood_ratios: Float[Array, "paths batch"]
    echoes: Int[Array, "paths batch"]
    classes: Int[Array, "paths batch"]
    unshared_log_ratios: Float[Array, "paths batch"]


def score_paths(
    scenes: Scenes, evidence: Evidence, use_polygon_model: bool, is_coarse: bool
) -> PathScores:
    """Score each path of scenes with one source.

    If `is_coarse`, fewer paths are traced and the map is read without interpolation.
    """
    sequences = get_reflection_sequences(scenes.sides, use_polygon_model, is_coarse)
    paths = trace_scenes(scenes, use_polygon_model, is_coarse)
    front = dot(evidence.facing, paths.images) / compute_norm(paths.images)
    rearward = (
        scenes.directive[0] * (1 - front) + scenes.directive[1] * (1 - paths.departure_cosines)
    ) / 2
    classes, blocked = _classify_paths(sequences, scenes, rearward)
    log_likelihood_ratios, echoes = _lookup_log_ratios(
        scenes, evidence, paths.images, classes, blocked, not is_coarse
    )
    log_likelihood_ratios = jnp.where(paths.audible, log_likelihood_ratios, 0)
    if use_polygon_model:
        log_likelihood_ratios = _mask_claimed_echoes(log_likelihood_ratios, echoes, evidence)

    # Each echo is assigned to its highest-scoring path; ties go to the lower path index.
    claims = (
        jax.lax.stop_gradient(log_likelihood_ratios) - 1e-5 * np.arange(len(sequences))[:, None]
    )
    claims, echoes = jax.lax.optimization_barrier((claims, echoes))
    indices = echoes, np.arange(len(scenes))
    best = (
        jnp.zeros((MAX_ECHOES, len(scenes)), claims.dtype)
        .at[indices]
        .max(claims, mode="promise_in_bounds")
    )
    is_outscored = (echoes > 0) & (claims < best.at[indices].get(mode="promise_in_bounds"))
    assigned_ratios = jax.lax.optimization_barrier(
        jnp.where(is_outscored & (log_likelihood_ratios > 0), 0, log_likelihood_ratios)
    )
    return PathScores(assigned_ratios, echoes, classes, log_likelihood_ratios)


def scan_planes(
    scenes: Scenes,
    evidence: Evidence,
    normals: Float[Array, "3 batch"],
    partners: Float[Array, "5 partners batch"],
    blocked: Float[Array, "1 1"],
) -> Float[Array, "batch distances"]:
    """Return approximate log odds of an additional plane at each of `SCAN_DISTANCES`.

    The sum covers the first-order echo and second-order echoes with one partner surface, without a
    visibility test. A partner is a normal, a distance and a weight. The first partner is opposite
    the plane, so both orders of reflection are included for it.
    """
    source, planes = scenes.source()[:, None], (partners[:3], partners[3])
    normals = normals[:, None]
    # Each image source is linear in the plane's distance.
    starts = mirror_points(
        jnp.concatenate([source, mirror_points(source, *planes)], axis=1), normals, 0
    )
    steps = jnp.broadcast_to(-2 * normals, starts.shape)
    facing = partners[:3, :1], partners[3, :1]
    starts = jnp.concatenate([starts, mirror_points(starts[:, :1], *facing)], axis=1)
    steps = jnp.concatenate([steps, mirror_points(steps[:, :1], facing[0], 0)], axis=1)
    weights = jnp.concatenate([jnp.ones_like(partners[4, :1]), partners[4], partners[4, :1]])
    starts, steps, weights = jax.lax.optimization_barrier((starts, steps, weights))

    def scan_scene(
        scene: Float[Array, "values"], start: Array, step: Array, weight: Array
    ) -> Array:
        orders = np.minimum(np.arange(len(weight)), 1)[:, None] + 1
        images = start[..., None] + step[..., None] * SCAN_DISTANCES
        single_scene = Scenes(scene[:, None], scenes.sides)
        log_likelihood_ratios, echoes = _lookup_log_ratios(
            single_scene, evidence, images, orders - 1, blocked, False
        )
        log_likelihood_ratios = _mask_claimed_echoes(log_likelihood_ratios, echoes, evidence)
        total = sum(weight[path] * log_likelihood_ratios[path] for path in range(len(weight)))
        return jnp.where(dot(step[:, 0], single_scene.source()) < 2 * SCAN_DISTANCES, total, 0)

    return jax.vmap(scan_scene, -1)(scenes.values, starts, steps, weights)


def _mask_claimed_echoes(
    log_likelihood_ratios: Float[Array, "*paths"], echoes: Int[Array, "*paths"], evidence: Evidence
) -> Float[Array, "*paths"]:
    unclaimed = jnp.asarray(evidence.unclaimed).at[echoes].get(mode="promise_in_bounds")
    log_likelihood_ratios, unclaimed = jax.lax.optimization_barrier(
        (log_likelihood_ratios, unclaimed)
    )
    return jnp.where(
        log_likelihood_ratios > 0, log_likelihood_ratios * unclaimed, log_likelihood_ratios
    )


def _classify_paths(
    sequences: Int[np.ndarray, "paths order"], scenes: Scenes, rearward: Float[Array, "paths batch"]
) -> tuple[Int[Array, "paths batch"], Float[Array, "paths batch"]]:
    """Return each path's class and the probability that it is not detected."""
    floors, ceilings = ((sequences == scenes.sides + k).sum(axis=1, keepdims=True) for k in (0, 1))
    orders = (sequences >= 0).sum(axis=1, keepdims=True)
    sides = orders - floors - ceilings

    def select_by_furnishing(unfurnished: np.ndarray, furnished: Callable) -> Array:
        kinds = [furnished(floors, ceilings), furnished(ceilings, floors), unfurnished]
        upright, inverted, empty = (np.asarray(variant, "f4") for variant in kinds)
        return jnp.where(
            scenes.furnished > 0, upright, jnp.where(scenes.furnished < 0, inverted, empty)
        )

    side, low, high = ACOUSTICS.losses
    losses = select_by_furnishing(
        ACOUSTICS.unfurnished_loss * orders, lambda f, c: side * sides + low * f + high * c
    )
    blocked = select_by_furnishing(
        expit(-ACOUSTICS.unblocked + 0 * orders),
        lambda f, c: expit(ACOUSTICS.blocking * sides * (c == 0) - ACOUSTICS.unblocked),
    )
    blocked = jnp.where(
        orders > ORDER + 1, jnp.maximum(blocked, ACOUSTICS.dropout_probability), blocked
    )
    behind = ACOUSTICS.rear_loss * rearward * (1 + rearward) / 2
    classes = losses * (1 + scenes.damping) + behind - 0.55
    # The detection probability falls for paths weaker than the last class.
    detection_probability = (1 - blocked) / (
        1 + (ACOUSTICS.dropout_growth * jnp.maximum(classes - CLASS_COUNT + 1, 0)) ** 2
    )
    return jnp.clip(classes, 0, CLASS_COUNT - 1).astype(int), 1 - detection_probability


def _lookup_log_ratios(
    scenes: Scenes,
    evidence: Evidence,
    images: Float[Array, "3 paths batch"],
    classes: Int[Array, "paths #batch"],
    blocked: Float[Array, "#paths #batch"],
    smooth: bool,
) -> tuple[Float[Array, "paths batch"], Int[Array, "paths batch"]]:
    """Return the log likelihood ratios of paths from `images`, and their echo indices."""
    grid, distances = evidence.grid, compute_norm(images)
    row = (distances - compute_norm(scenes.source())) / grid.range_step
    coordinates = (
        *grid.compute_indices(*scenes.compute_apparent_cosines(images / distances, evidence.axes)),
        row,
    )

    def compute_cell_index(polar: Array, azimuth: Array, row: Array) -> Array:
        polar, azimuth, row = (coordinate.astype(int) for coordinate in (polar, azimuth, row))
        azimuth = jnp.where(azimuth < grid.azimuths, azimuth, 0)
        column = jnp.clip(polar, 0, grid.polars - 1) * grid.azimuths + azimuth
        return column * grid.rows + jnp.clip(row, 0, grid.rows - 1)

    def lookup_odds(cells: Array) -> Array:
        flat = classes * evidence.odds.shape[1] + cells
        return jnp.ravel(evidence.odds).at[flat].get(mode="promise_in_bounds")

    nearest = jax.lax.optimization_barrier(
        compute_cell_index(*(coordinate + 0.5 for coordinate in coordinates))
    )
    if smooth:
        lower = [jnp.floor(coordinate) for coordinate in coordinates]
        logs = jnp.zeros(())
        for corner in np.ndindex(2, 2, 2):
            near = [low + step for low, step in zip(lower, corner, strict=True)]
            parts = [coordinate - low for coordinate, low in zip(coordinates, lower, strict=True)]
            fractions = [
                part if step else 1 - part for part, step in zip(parts, corner, strict=True)
            ]
            logs += (
                fractions[0]
                * fractions[1]
                * fractions[2]
                * jnp.log(lookup_odds(compute_cell_index(*near)) + 0.1)
            )
        odds = jnp.exp(logs) - 0.1
    else:
        odds = jax.lax.optimization_barrier(lookup_odds(nearest))
    weights = jnp.where(
        row < grid.rows - 1, evidence.compute_path_weights(row * grid.range_step), 0
    )
    log_likelihood_ratios = weights * jnp.log(blocked + (1 - blocked) * odds)
    echoes = jnp.asarray(evidence.echo_indices).at[nearest].get(mode="promise_in_bounds")
    return log_likelihood_ratios, jax.lax.optimization_barrier(echoes)
