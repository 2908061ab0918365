"""Gauss-Newton refinement of all continuous parameters, against the echoes and the prior."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from rgi_jax._runtime.compiled import jit_with_stored_trace, map_over_columns
from rgi_jax.geometry import Array
from rgi_jax.solver import prior
from rgi_jax.solver.evidence import Evidence
from rgi_jax.solver.facts import PriorConstraints
from rgi_jax.solver.forward import ORDER, get_reflection_orders, get_reflection_sequences
from rgi_jax.solver.likelihood import PathScores, score_paths
from rgi_jax.solver.posterior import (
    Posterior,
    Terms,
    compute_first_latency_paths,
    compute_terms,
    sum_terms,
)
from rgi_jax.solver.scene import Scenes, compute_norm, get_row_slices, mirror_points
from rgi_jax.solver.tuning import ACOUSTICS, HOMES
from rgi_jax.solver.view import View

BATCH_SIZE = 8
MAX_MATCHES = 56  # paths fitted per recording; a box has 62, and some coincide
# Timing error scales, as fractions of the map's tolerance.
ROUGHNESS = np.array([1.0, 0.45, 0.2, 0.08], "f4")
STEP_STD = 0.25  # metres or radians: damping that bounds each step
OUTLIER_FRACTION = 0.15  # the fraction of echoes whose timing an overlapping echo biases


class Fit(NamedTuple):
    """Refined scenes.

    Attributes:
        scores: The log posterior, including the likelihood of the echoes' exact arrival times.
        stds: Each parameter's standard deviation, in the local Gaussian approximation.
        log_likelihood_ratios, echoes, unshared_log_ratios: `PathScores` fields per recording.
    """

    scenes: Scenes
    scores: Float[np.ndarray, "batch"]
    stds: Scenes
    covariance: Float[np.ndarray, "batch values values"]
    log_likelihood_ratios: Float[np.ndarray, "observationspaths batch"]
    echoes: Int[np.ndarray, "observationspaths batch"]
    unshared_log_ratios: Float[np.ndarray, "observationspaths batch"]


class _Linearised(NamedTuple):
    """The normal equations [J r]' W [J r] of the room prior, the source prior and the echoes."""

    terms: Terms
    room: Float[Array, "free free batch"]
    source: Float[Array, "free free batch"]
    echo: Float[Array, "roughness free free batch"]
    timing_log_ratios: Float[Array, "roughness batch"]
    path_scores: PathScores


def refine_scenes(posterior: Posterior, scenes: Scenes, steps: int, is_scored: bool = True) -> Fit:
    """Alternate echo matching and fitting, at each scene's most probable `ROUGHNESS`."""
    scenes, constraints = scenes[:], posterior.device_constraints
    rows, columns = get_row_slices(scenes.sides), np.arange(len(scenes))
    shared, size = rows["is_detected"].start, len(scenes.values)
    walls = np.arange(size)[rows["distances"]]
    for step in range(steps + is_scored):
        normal, parts = np.zeros((len(ROUGHNESS), len(scenes), size + 1, size + 1)), []
        for index, propagation_distance in enumerate(
            compute_first_latency_paths(scenes, posterior.observations)
        ):
            observation = posterior.device_observations[index]
            linearise = partial(
                _linearise_posterior,
                observation=observation,
                constraints=constraints,
                use_polygon_model=posterior.use_polygon_model,
            )
            part = map_over_columns(
                linearise, BATCH_SIZE, scenes.select_source(index), propagation_distance
            )
            source = rows["sources"].start + 3 * index
            indices = np.r_[:shared, source : source + 3, size]
            summed = part.echo + part.source + (index == 0) * part.room
            normal[:, :, indices[:, None], indices] += np.nan_to_num(np.moveaxis(summed, -1, 1))
            parts.append(part)
        precision = normal[..., :-1, :-1] + np.eye(size) / STEP_STD**2
        precision[..., walls, walls] += scenes.is_detected.T / 0.03**2
        # Laplace approximation: smaller residuals trade off against a smaller posterior volume.
        volumes = -0.5 * np.linalg.slogdet(precision)[1]
        log_evidence = (
            np.nan_to_num(sum(part.timing_log_ratios for part in parts)) + volumes - volumes[0]
        )
        selected_indices = log_evidence.argmax(axis=0), columns
        covariance = np.linalg.inv(precision[selected_indices])
        if step < steps:
            scenes.values[:] -= (covariance @ normal[selected_indices][:, :-1, -1:])[..., 0].T.clip(
                -0.3, 0.3
            )
            scenes.slope[:] *= posterior.use_polygon_model
            _clamp_source_elevation(posterior, scenes)
    scores = sum_terms([part.terms for part in parts]) + np.logaddexp.reduce(log_evidence)
    # The prior counts one cell per source, but an uncertain source position covers many.
    source_covariance = covariance[:, rows["sources"], rows["sources"]] / HOMES.cell**2
    scores += 0.5 * np.linalg.slogdet(np.eye(source_covariance.shape[-1]) + source_covariance)[1]
    stds = np.sqrt(np.abs(np.diagonal(covariance, axis1=1, axis2=2))).T
    return Fit(
        scenes,
        np.nan_to_num(scores, nan=prior.IMPOSSIBLE),
        Scenes(stds, scenes.sides),
        covariance,
        np.array([part.path_scores.log_likelihood_ratios for part in parts]),
        np.array([part.path_scores.echoes for part in parts]),
        np.array([part.path_scores.unshared_log_ratios for part in parts]),
    )


def _clamp_source_elevation(posterior: Posterior, scenes: Scenes) -> None:
    """Project sources back into the prior's support, which a step near endfire can leave."""
    for index, observation in enumerate(posterior.observations):
        if observation.direct.rank == 1:
            source, (_, across, up) = scenes.source(index), observation.evidence.axes
            lower_bound = np.abs(up @ source) * np.sqrt(HOMES.max_elevation_sine**-2 - 1) + 1e-3
            source += across[:, None] * np.maximum(lower_bound - across @ source, 0)


def find_explained_echoes(posterior: Posterior, scene: Scenes) -> list[Int[np.ndarray, "_"]]:
    """Return per recording the echoes that `scene` explains with up to `ORDER` reflections."""
    fit = refine_scenes(posterior, scene, 0)
    is_low_order = get_reflection_orders(scene.sides, posterior.use_polygon_model)[:, None] <= ORDER
    return [
        echoes[is_low_order & (log_likelihood_ratios > 0)]
        for echoes, log_likelihood_ratios in zip(fit.echoes, fit.log_likelihood_ratios, strict=True)
    ]


@partial(jit_with_stored_trace, static_argnames="use_polygon_model")
def _linearise_posterior(
    scenes: Scenes,
    first_latency_path: Float[Array, "batch"],
    observation: View,
    constraints: PriorConstraints,
    use_polygon_model: bool,
) -> _Linearised:
    evidence, rows = observation.evidence, get_row_slices(scenes.sides)
    path_scores = score_paths(scenes, evidence, use_polygon_model, is_coarse=False)
    sequences = get_reflection_sequences(scenes.sides, use_polygon_model)
    fitted = (path_scores.echoes > 0) & (
        get_reflection_orders(scenes.sides, use_polygon_model)[:, None] <= ORDER
    )
    log_likelihood_ratios, paths = jax.lax.top_k(
        jnp.where(fitted, path_scores.log_likelihood_ratios, 0).T, MAX_MATCHES
    )
    matched, classes = (jnp.take_along_axis(field, paths.T, 0) for field in path_scores[1:3])
    surfaces = jnp.asarray(sequences[:, :ORDER])[paths.T]

    def compute_all_residuals(values: Float[Array, "values batch"]) -> tuple:
        moved = Scenes(values, scenes.sides)
        return (
            prior.compute_room_residuals(moved, observation, constraints),
            prior.compute_source_residuals(moved, observation, constraints, first_latency_path),
            compute_echo_residuals(moved, evidence, surfaces, matched),
        )

    free = np.r_[: rows["is_detected"].start, rows["sources"].start : len(scenes.values)]
    tangents = np.eye(len(scenes.values), dtype="f4")[free, :, None] + jnp.zeros_like(scenes.values)
    (room, source_residuals, echo_residuals), linear = jax.linearize(
        compute_all_residuals, scenes.values
    )
    room_jacobian, source_jacobian, echo_jacobian = jax.vmap(linear)(tangents)

    def build_prior_equations(log_prior: Callable, prior_residuals: dict, jacobian: dict) -> Array:
        squares = jax.tree.map(jnp.square, prior_residuals)
        gradients = jax.grad(
            lambda values: log_prior(values, scenes, observation, constraints).sum()
        )(squares)
        flat = (
            jnp.concatenate(jax.tree.leaves(tree), axis=-2)
            for tree in (jacobian, prior_residuals, gradients)
        )
        return _build_normal_equations(
            next(flat), next(flat), jnp.maximum(-2 * next(flat), 0)[None]
        )[0]

    variances = _compute_variances(evidence, matched, classes)
    densities = -0.5 * (echo_residuals**2 / variances + jnp.log(variances)).sum(axis=1)
    ratios = jnp.exp(densities - densities[0])
    path_weights = evidence.compute_path_weights(evidence.echoes.distances[matched])
    match_probabilities = 1 - jnp.exp(-log_likelihood_ratios.T.clip(0) / path_weights)
    weights = match_probabilities * 7 / (5 + (echo_residuals**2 / variances).sum(axis=1))
    weights = (weights[:, None] / variances).reshape(len(ROUGHNESS), -1, len(scenes))
    return _Linearised(
        compute_terms(
            scenes, first_latency_path, observation, constraints, path_scores, use_polygon_model
        ),
        build_prior_equations(prior.compute_room_log_prior, room, room_jacobian),
        build_prior_equations(prior.compute_source_log_prior, source_residuals, source_jacobian),
        _build_normal_equations(
            echo_jacobian.reshape(len(free), *weights.shape[1:]),
            echo_residuals.reshape(weights.shape[1:]),
            weights,
        ),
        (path_weights * jnp.log1p(match_probabilities * (1 - OUTLIER_FRACTION) * (ratios - 1))).sum(
            axis=1
        ),
        path_scores,
    )


def compute_echo_residuals(
    scenes: Scenes,
    evidence: Evidence,
    surfaces: Int[Array, "paths batch order"],
    echoes: Int[Array, "paths batch"],
) -> Float[Array, "4 paths batch"]:
    """Return path-to-echo residuals in metres: in range, and along the array's three axes."""
    planes = jnp.concatenate([scenes.normals, scenes.distances[None]])
    planes = jnp.pad(planes, ((0, 0), (0, 1), (0, 0)))
    images = scenes.source()[:, None]
    for bounce in reversed(range(surfaces.shape[-1])):
        reflecting_planes = planes[:, surfaces[..., bounce], np.arange(len(scenes))]
        images = mirror_points(images, reflecting_planes[:3], reflecting_planes[3])
    distances, peaks = compute_norm(images), evidence.echoes
    range_errors = distances - compute_norm(scenes.source()) - peaks.distances[echoes]
    direction_errors = (
        scenes.compute_apparent_cosines(images / distances, evidence.axes)
        - peaks.directions.T[:, echoes]
    )
    return jnp.concatenate(
        [range_errors[None], direction_errors * evidence.element_stds[:, None, None]]
    )


def _compute_variances(
    evidence: Evidence, echoes: Int[Array, "paths batch"], classes: Int[Array, "paths batch"]
) -> Float[Array, "roughness 4 paths batch"]:
    """Return the variances of `compute_echo_residuals` at each `ROUGHNESS`."""
    roughness = ROUGHNESS[:, None, None]
    tolerance = ACOUSTICS.tolerance + ACOUSTICS.tolerance_step * classes
    range_variance = evidence.echoes.distance_stds[echoes] ** 2 + (roughness * tolerance) ** 2
    # A cell of the map is about a tenth of the shortest wavelength in these units.
    direction_variance = (
        evidence.echoes.lever_stds[echoes] ** 2 + (roughness * 0.2 * evidence.grid.range_step) ** 2
    )
    return jnp.stack(
        [
            range_variance,
            *(jnp.where(std > 0, direction_variance, 1) for std in evidence.element_stds),
        ],
        axis=1,
    )


def _build_normal_equations(
    jacobian: Float[Array, "free rows batch"],
    residuals: Float[Array, "rows batch"],
    weights: Float[Array, "kinds rows batch"],
) -> Float[Array, "kinds columns columns batch"]:
    both = jnp.concatenate([jacobian, residuals[None]]).transpose(2, 0, 1)
    weighted = weights.transpose(2, 0, 1)[:, :, None] * both[:, None]
    return jnp.einsum("bkir,bjr->kijb", weighted, both, precision="highest")
