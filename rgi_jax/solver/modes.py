"""The posterior as a list of modes, and the marginal probability of each wall."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import erf, expit, softmax

from rgi_jax.results.types import RELIABLE_DEGREES, RELIABLE_METRES
from rgi_jax.solver.completion import impute_undetected_surfaces
from rgi_jax.solver.facts import HARD_PENALTY, PriorConstraints
from rgi_jax.solver.forward import get_reflection_sequences
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.refinement import Fit
from rgi_jax.solver.scene import CEILING, FLOOR, MAX_LEVEL_SLOPE, MAX_SIDES, Scenes
from rgi_jax.solver.tuning import WARDROBES
from rgi_jax.solver.wardrobes import compute_finite_reflector_ratio

UNDETECTED_ANGLE_STD = np.radians(4.0)
RELIABLE_MASS = 0.985


@dataclass(frozen=True, eq=False)
class Mode:
    """One refined scene, with its undetected surfaces imputed.

    Attributes:
        score: The tempered log posterior mass, up to a constant.
        neutral_score: `score` without the placement prior; reliability is computed from it.
        scale: The factor from the scene's lengths to true metres.
        distance_stds, angle_stds: Per surface, including the uncertainty of `scale`.
        log_likelihood_ratios, echoes, unshared_log_ratios: `PathScores` fields per recording.
    """

    scene: Scenes
    use_polygon_model: bool
    score: float
    neutral_score: float
    scale: float
    scale_error_std: float
    distance_stds: Float[np.ndarray, "surfaces"]
    angle_stds: Float[np.ndarray, "surfaces"]
    span_stds: Float[np.ndarray, "surfaces surfaces"]
    log_likelihood_ratios: Float[np.ndarray, "observationspaths"]
    echoes: Int[np.ndarray, "observationspaths"]
    unshared_log_ratios: Float[np.ndarray, "observationspaths"]

    @cached_property
    def normals(self) -> Float[np.ndarray, "surfaces 3"]:
        return np.array(self.scene.normals[..., 0].T, float)

    @cached_property
    def distances(self) -> Float[np.ndarray, "surfaces"]:
        return self.scale * self.scene.distances[:, 0].astype(float)

    @cached_property
    def planes(self) -> Float[np.ndarray, "max_surfaces 6"]:
        """Each surface's normal, distance and two standard deviations, padded with zeros."""
        rows = np.column_stack([self.normals, self.distances, self.distance_stds, self.angle_stds])
        return np.pad(rows, ((0, MAX_SIDES + 2 - len(rows)), (0, 0)))

    @cached_property
    def is_detected(self) -> np.ndarray:
        return self.scene.is_detected[:, 0] > 0


class Marginal(NamedTuple):
    """The marginal posterior of one value.

    Attributes:
        probability: That the true value is within the reliability tolerance of the estimate.
        alternatives: Other values, if a few narrow modes hold nearly all remaining probability.
    """

    probability: float
    alternatives: tuple[float, ...]


def build_modes(
    posterior: Posterior, fit: Fit, scoring_constraints: PriorConstraints, score_offset: float
) -> list[Mode]:
    """Return the feasible scenes of `fit`, scored under `scoring_constraints`."""
    constraints, scenes, temperature = posterior.constraints, fit.scenes, posterior.temperature
    search_scores = posterior(scenes)
    constrained_scores = (
        search_scores
        if scoring_constraints is constraints
        else replace(posterior, constraints=scoring_constraints)(scenes)
    )
    neutral_score = replace(
        posterior, constraints=scoring_constraints._replace(placement_prior_weight=np.zeros(()))
    )(scenes)
    imputed, imputed_stds = impute_undetected_surfaces(posterior, scenes)
    imputed.slope[:] *= np.hypot(*imputed.slope) > MAX_LEVEL_SLOPE

    # The scale error is split between speed of sound and aperture by their prior variances.
    scale_error, aperture_std = (
        scenes.scale_error[0],
        posterior.observations[0].direct.relative_aperture_std,
    )
    scale_std = np.hypot(
        constraints.air_fraction * fit.stds.scale_error[0],
        np.sqrt(constraints.air_fraction) * aperture_std,
    )
    # An error beyond twice `aperture_std` may be a wrong spacing, not the speed of sound.
    excess = np.sqrt(np.maximum(scale_error**2 - (2 * aperture_std) ** 2, 0))
    scale_std = np.hypot(scale_std, (0.7 - 0.3 * constraints.air_fraction) * excess)
    # A scale error within `aperture_std` is left almost uncorrected.
    corrected = constraints.air_fraction * scale_error**3 / (scale_error**2 + aperture_std**2)
    is_detected = scenes.is_detected > 0
    distance_stds = np.hypot(
        np.where(is_detected, fit.stds.distances, imputed_stds), scale_std * imputed.distances
    )
    slope_std = np.hypot(*fit.stds.slope) * posterior.use_polygon_model
    angle_stds = np.vstack(
        [
            np.where(is_detected[:FLOOR], fit.stds.angles, UNDETECTED_ANGLE_STD),
            0 * slope_std,
            slope_std * is_detected[CEILING],
        ]
    )
    distance_rows = slice(scenes.sides, 2 * scenes.sides + 2)
    are_both_detected = is_detected.T[:, None] & is_detected.T[..., None]
    spans = distance_stds.T[:, None] ** 2 + distance_stds.T[..., None] ** 2
    spans = np.sqrt(
        np.abs(spans + 2 * fit.covariance[:, distance_rows, distance_rows] * are_both_detected)
    )
    return [
        Mode(
            imputed[k],
            posterior.use_polygon_model,
            (score_offset + fit.scores[k] + constrained_scores[k] - search_scores[k]) / temperature,
            (score_offset + fit.scores[k] + neutral_score[k] - search_scores[k]) / temperature,
            float(1 / (1 + corrected[k])),
            float(fit.stds.scale_error[0, k]),
            distance_stds[:, k],
            angle_stds[:, k],
            spans[k],
            fit.log_likelihood_ratios[..., k],
            fit.echoes[..., k],
            fit.unshared_log_ratios[..., k],
        )
        for k in np.flatnonzero(fit.scores > -HARD_PENALTY / 2)
    ]


def select_best_mode(modes: list[Mode]) -> Mode:
    """Return the mode with the most expected correct walls, among the highest-scoring ones."""
    modes = sorted(modes, key=lambda mode: -mode.score)
    candidates = [mode for mode in modes[:6] if mode.score > modes[0].score - 3]
    scores = np.array([mode.score for mode in modes])

    def compute_utility(mode: Mode) -> float:
        probabilities = [
            _marginalize_modes(*_compare_modes(mode, k, modes), scores).probability
            for k in range(len(mode.is_detected))
        ]
        return sum(probabilities) - 0.5 * len(probabilities) + 1e-3 * mode.score

    return max(candidates, key=compute_utility)


def compute_wall_marginal(
    posterior: Posterior, mode: Mode, surface: int, modes: list[Mode]
) -> Marginal:
    """Return the marginal that `surface` is at its estimate and is a wall, not furniture."""
    agreement, scores = (
        _compare_modes(mode, surface, modes),
        np.array([other.neutral_score for other in modes]),
    )
    marginal = _marginalize_modes(*agreement, scores)
    probability, facing = marginal.probability, int((mode.normals @ mode.normals[surface]).argmin())
    # If the opposite surface is furniture, reflections between the two are no evidence.
    if (furniture_probability := 1 - _compute_wall_probability(posterior, mode, facing)) > 0:
        pair_ratios = np.array(
            [_sum_pair_log_ratios(mode, (surface, facing), other) for other in modes]
        )
        probability += furniture_probability * (
            _marginalize_modes(*agreement, scores - pair_ratios / posterior.temperature).probability
            - probability
        )
    return marginal._replace(
        probability=probability * _compute_wall_probability(posterior, mode, surface)
    )


def _sum_pair_log_ratios(mode: Mode, surfaces: tuple[int, int], other: Mode) -> float:
    """Sum the log ratios of the paths of `other` that reflect from both matching surfaces."""
    sequences = get_reflection_sequences(other.scene.sides, other.use_polygon_model)
    path_masks = [
        (sequences == _match_surfaces(mode, surface, other.planes)).any(axis=1)
        for surface in surfaces
    ]
    return float(other.log_likelihood_ratios[:, path_masks[0] & path_masks[1]].sum())


def _compute_wall_probability(posterior: Posterior, mode: Mode, surface: int) -> float:
    """Return the probability that a detected surface is not furniture; 1 if unfurnished."""
    scene, diffuse_fraction = (
        mode.scene,
        np.mean([observation.evidence.diffuse_fraction for observation in posterior.observations]),
    )
    if surface not in range(scene.sides) or not mode.is_detected[surface]:
        return 1.0
    # A user-specified distance limits the space for a wall behind the surface.
    space = (
        posterior.constraints.ranges[int(scene.quadrants[surface, 0]), 1] - mode.distances[surface]
    )
    odds = WARDROBES.odds * diffuse_fraction * np.interp(space, WARDROBES.depths, (0, 1))
    if not odds:
        return 1.0
    sequences, temperature = (
        get_reflection_sequences(scene.sides, mode.use_polygon_model),
        posterior.temperature,
    )
    ratio = compute_finite_reflector_ratio(
        scene, surface, sequences, mode.unshared_log_ratios, mode.echoes, temperature
    )
    return float(expit(-ratio - np.log(odds)))


def compute_span_marginal(
    posterior: Posterior, mode: Mode, first: int, second: int, modes: list[Mode]
) -> Marginal:
    """Return the marginal of the distance between the opposite surfaces `first` and `second`."""
    spans, probabilities = [], []
    for other in modes:
        a, b = (_match_surfaces(mode, surface, other.planes) for surface in (first, second))
        spans.append(other.distances[a] + other.distances[b])
        error = spans[-1] - mode.distances[first] - mode.distances[second]
        probabilities.append(
            _compute_tolerance_probability(error, other.span_stds[a, b], RELIABLE_METRES)
        )
    scores = np.array([other.neutral_score for other in modes])
    marginal = _marginalize_modes(
        np.array(probabilities), np.array(spans), np.ones(len(modes), bool), scores
    )
    walls = _compute_wall_probability(posterior, mode, first) * _compute_wall_probability(
        posterior, mode, second
    )
    return marginal._replace(probability=marginal.probability * walls)


def _match_surfaces(
    mode: Mode, surface: int, planes: Float[np.ndarray, "*modes max_surfaces 6"]
) -> np.ndarray:
    """Return the index of the surface nearest to `surface` in each mode's `planes`."""
    separation = 1 - planes[..., :3] @ mode.normals[surface]
    shifts = np.minimum(np.abs(planes[..., 3] - mode.distances[surface]), 1)
    return np.argmin(5 * separation + shifts, axis=-1)


def _compare_modes(
    mode: Mode, surface: int, modes: list[Mode]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return per mode: the probability of agreement on `surface`, its distance, and narrowness."""
    planes = np.array([other.planes for other in modes])
    matches = planes[np.arange(len(modes)), _match_surfaces(mode, surface, planes)]
    distances, stds, angle_stds = matches[:, 3:].T
    angle_errors = np.linalg.norm(matches[:, :3] - mode.normals[surface], axis=1)
    probabilities = _compute_tolerance_probability(
        distances - mode.distances[surface], stds, RELIABLE_METRES
    )
    probabilities *= _compute_tolerance_probability(
        angle_errors, angle_stds, np.radians(RELIABLE_DEGREES)
    )
    return probabilities, distances, stds < RELIABLE_METRES


def _marginalize_modes(
    probabilities: Float[np.ndarray, "modes"],
    values: Float[np.ndarray, "modes"],
    is_narrow: np.ndarray,
    scores: Float[np.ndarray, "modes"],
) -> Marginal:
    """Marginalize over modes, counting only the best of those that agree on the value."""
    same = np.abs(values[:, None] - values) < RELIABLE_METRES / 2
    same &= (np.abs(probabilities[:, None] - probabilities) < 0.5) & is_narrow[:, None] & is_narrow
    same |= ~is_narrow[:, None] & ~is_narrow
    order = np.argsort(-scores)
    elites = order[same[order][:, order].argmax(axis=0) == np.arange(len(order))]
    weights = softmax(scores[elites])
    significant_indices = [k for k, weight in zip(elites, weights, strict=True) if weight > 0.08]
    is_concentrated = (
        len(significant_indices) <= 4
        and is_narrow[significant_indices].all()
        and weights[: len(significant_indices)].sum() > 0.95
    )
    # A mode that differs only in angle contributes no alternative distance.
    is_distinct = np.abs(values - values[probabilities.argmax()]) > RELIABLE_METRES / 2
    alternatives = sorted(
        float(values[k])
        for k in significant_indices
        if is_concentrated and probabilities[k] < 0.5 and is_distinct[k]
    )
    return Marginal(float(weights @ probabilities[elites]), tuple(alternatives))


def _compute_tolerance_probability(
    errors: np.ndarray, stds: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return the probability that a Gaussian error is within `tolerance`."""
    width = np.sqrt(2) * (stds + 1e-9)
    return (erf((tolerance - errors) / width) + erf((tolerance + errors) / width)) / 2
