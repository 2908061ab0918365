"""Find the posterior's modes: search boxes, extend their shape, and refine the alternatives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
from jaxtyping import Bool

from rgi_jax.results.types import RELIABLE_DEGREES, RELIABLE_METRES
from rgi_jax.solver import moves, shapes
from rgi_jax.solver.facts import PriorConstraints
from rgi_jax.solver.forward import ORDER, get_reflection_orders, get_reflection_sequences
from rgi_jax.solver.modes import Mode, build_modes
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.prior import IMPOSSIBLE
from rgi_jax.solver.refinement import refine_scenes
from rgi_jax.solver.reflectors import split_echoes_by_order
from rgi_jax.solver.scene import CEILING, FLOOR, MAX_LEVEL_SLOPE, MAX_SIDES, Scenes
from rgi_jax.solver.search import (
    Population,
    apply_move,
    deduplicate_population,
    enumerate_symmetries,
    find_group_maxima,
    merge_populations,
    propose_refinement,
    search_from_proposal,
    search_scenes,
)
from rgi_jax.solver.tuning import ACOUSTICS

FINALIST_COUNT = 8  # scenes of the search that are refined
MAX_SCORE_DEFICIT = 30.0  # nats below the best score that refinement cannot recover
# Scan log odds needed to start the polygon model, and for a plane to be a candidate in it.
SHAPE_SEARCH_THRESHOLD, PLANE_THRESHOLD = 8.0, 3.0
LEVEL_MATCH_FRACTION = 0.85  # of a horizontal plane's paths; under a slope at most 0.75 match
# The true room explains these fractions of the strongest echoes: unfurnished, and furnished.
STRONG_ECHO_COUNT, EXPLAINED_FRACTIONS = 40, (0.93, 0.15)
SLOPE_MOVES = (shapes.propose_ceiling_slopes, shapes.perturb_ceiling_slope)
ALTERNATIVE_MOVES = (
    moves.scan_horizontal_surfaces,
    moves.scan_sides,
    moves.propose_walls_from_echoes,
    *[moves.shift_sources] * 3,
    moves.permute_echoes,
    moves.propose_nearer_surfaces,
    moves.split_walls,
    moves.scan_array,
    moves.scan_unexplained,
)
SHAPE_MOVES = (
    moves.shift_sources,
    moves.shift_one_source,
    propose_refinement,
    moves.scan_horizontal_surfaces,
    moves.scan_sides,
    moves.scan_unexplained,
    moves.propose_nearer_surfaces,
    shapes.shift_undetected_walls,
    moves.rotate_walls,
    propose_refinement,
)


def find_modes(
    posterior: Posterior,
    propose: Callable[[], Scenes] | None = None,
    scoring_constraints: PriorConstraints | None = None,
) -> list[Mode]:
    """Return the posterior's modes, deterministically.

    Args:
        propose: Returns a room with the first source. It is called only if the search underfits.
        scoring_constraints: The constraints to score modes under, if they differ from the search's.
    """
    rng, scoring_constraints = (
        np.random.default_rng(0),
        scoring_constraints or posterior.constraints,
    )
    modes = _refine_with_alternatives(
        posterior, search_scenes(posterior, rng), scoring_constraints, rng
    )
    # If the strongest echoes are unexplained, the search failed or the scale is wrong.
    retries: list[Callable[[], Population]] = [
        *([lambda: search_from_proposal(posterior, propose(), rng)] if propose else []),
        partial(search_scenes, posterior, rng),
        partial(search_scenes, replace(posterior, required=_has_scale_error), rng),
    ]
    for retry in retries:
        if modes and _is_underfit(posterior, max(modes, key=lambda mode: mode.score)):
            retried = retry()
            modes += _refine_with_alternatives(
                posterior,
                Population(retried.scenes, posterior(retried.scenes)),
                scoring_constraints,
                rng,
            )
    if posterior.constraints.rectangular or not modes:
        return modes
    best, score_offset = max(modes, key=lambda mode: mode.score), 0.0
    if _has_scale_error(best.scene)[0]:
        return modes  # additional walls cannot correct a scale error
    for attempt in count():
        low, high = split_echoes_by_order(posterior, best.scene)
        residual_posterior = posterior.exclude_echoes(list(map(np.union1d, low, high)))
        # The polygon model traces fewer paths. The echoes that it omits must neither lower a
        # shape's score nor raise it by matching a distant wall.
        polygon_posterior = replace(
            posterior.exclude_echoes(list(map(np.setdiff1d, high, low))), use_polygon_model=True
        )
        if attempt == 0:
            if not _should_search_slopes(residual_posterior, best):
                continue
            population = search_scenes(
                replace(polygon_posterior, required=_has_sloping_ceiling),
                rng,
                shapes.enumerate_ceiling_slopes(polygon_posterior, best.scene),
                SLOPE_MOVES,
            )
            population = population[np.hypot(*population.scenes.slope) > MAX_LEVEL_SLOPE]
            if (
                not len(population.scores)
                or population.scores[0] < polygon_posterior(best.scene)[0] - SHAPE_SEARCH_THRESHOLD
            ):
                continue
        elif (
            extended := _extend_shape(polygon_posterior, residual_posterior, best.scene, rng)
        ) is not None:
            population = extended
        else:
            break
        high_order_ratio = best.log_likelihood_ratios[
            :, get_reflection_orders(best.scene.sides, best.use_polygon_model) > ORDER
        ].sum()
        model_deficit = (
            posterior(best.scene)[0] - polygon_posterior(best.scene)[0] + high_order_ratio
        )
        next_offset = score_offset + max(float(model_deficit), 0)
        if abs(next_offset) > -IMPOSSIBLE / 2:
            break
        modes += _refine_with_alternatives(
            polygon_posterior, population, scoring_constraints, rng, next_offset
        )
        winner = max(modes, key=lambda mode: mode.score)
        if winner.score > best.score + 0.5:
            best, score_offset, posterior = winner, next_offset, polygon_posterior
        elif attempt:
            break
    return modes


def _is_underfit(posterior: Posterior, mode: Mode) -> bool:
    fractions = []
    for observation, log_likelihood_ratios, echoes in zip(
        posterior.observations, mode.log_likelihood_ratios, mode.echoes, strict=True
    ):
        peaks = observation.evidence.echoes
        strongest_indices = np.argsort(
            -peaks.strengths / (observation.evidence.assumed + peaks.distances)
        )[:STRONG_ECHO_COUNT]
        typical = np.interp(observation.evidence.diffuse_fraction, (0, 1), EXPLAINED_FRACTIONS)
        fractions.append(
            np.isin(strongest_indices, echoes[log_likelihood_ratios > 0]).mean() - typical
        )
    return bool(np.mean(fractions) < 0)


def _has_sloping_ceiling(scenes: Scenes) -> Bool[np.ndarray, "batch"]:
    return np.hypot(*scenes.slope) * scenes.is_detected[CEILING] > 2 * MAX_LEVEL_SLOPE


def _has_scale_error(scenes: Scenes) -> Bool[np.ndarray, "batch"]:
    return np.abs(scenes.scale_error[0]) > 0.03


def _should_search_slopes(residual_posterior: Posterior, mode: Mode) -> bool:
    """Return whether floor or ceiling has many unmatched paths and a slope is identifiable."""
    sequences, traced = (
        get_reflection_sequences(4, False),
        (mode.log_likelihood_ratios != 0) & (get_reflection_orders(4, False) <= ORDER),
    )
    levels = [
        mode.log_likelihood_ratios[traced & (sequences == flat % 6).any(axis=1)] > 0
        for flat in (FLOOR, CEILING)
    ]
    if all(is_matched.sum() > LEVEL_MATCH_FRACTION * is_matched.size for is_matched in levels):
        return False
    # A slope about a line's axis is equivalent to other source heights. Several positions resolve
    # that; one position needs unexplained echoes.
    if len(residual_posterior.observations) > 1:
        return True
    return (
        shapes.score_best_slope(residual_posterior, mode.scene)
        > SHAPE_SEARCH_THRESHOLD * residual_posterior.temperature
    )


def _refine_with_alternatives(
    posterior: Posterior,
    population: Population,
    scoring_constraints: PriorConstraints,
    rng: np.random.Generator,
    score_offset: float = 0.0,
) -> list[Mode]:
    """Refine the best scenes and, for each surface of the best, its best alternatives."""
    fit = refine_scenes(posterior, population.scenes[:FINALIST_COUNT], 3)
    fits, best, best_score = [fit], fit.scenes[fit.scores.argmax()], fit.scores.max()
    for _ in range(3):
        candidates = Scenes.concatenate(
            *(
                move(posterior, best, rng).scenes
                for move in ALTERNATIVE_MOVES + SLOPE_MOVES * posterior.use_polygon_model
            )
        )
        pool = merge_populations(Population(candidates, posterior(candidates)), population)
        selected_indices = np.unique([*_select_alternatives(best, pool), pool.scores.argmax()])
        # Only refinement can rank a room of half the height, or other furniture and directivity.
        folded = moves.propose_nearer_surfaces(posterior, best, rng)
        lower = folded.scenes[np.flatnonzero(np.asarray(folded.surfaces) >= best.sides)]
        variants = enumerate_symmetries(posterior, best), lower, moves.enumerate_furnishings(best)
        alternatives = Scenes.concatenate(pool.scenes[selected_indices], *variants)
        fit = refine_scenes(posterior, alternatives, 3)
        fits.append(fit)
        if fit.scores.max() < best_score + 1:
            break
        best, best_score = fit.scenes[fit.scores.argmax()], fit.scores.max()
    # A constraint must not appear violated only because a violating scene is better refined.
    scenes = Scenes.concatenate(*(fit.scenes for fit in fits))
    unconstrained = replace(
        posterior,
        constraints=posterior.constraints._replace(
            penalty=np.zeros(()), placement_prior_weight=np.zeros(())
        ),
    )
    scores = (
        np.concatenate([fit.scores for fit in fits]) + unconstrained(scenes) - posterior(scenes)
    )
    fits.append(
        refine_scenes(posterior, enumerate_symmetries(posterior, scenes[scores.argmax()]), 2)
    )
    # Refitting changes a score by a few nats, which must not break an exact symmetry.
    elites = Scenes.concatenate(
        scenes[np.argsort(-scores)[:6]], fits[-1].scenes[fits[-1].scores.argmax()]
    )
    fits.append(refine_scenes(posterior, moves.flip_vertically(elites), 0))
    modes = [
        mode
        for fit in fits
        for mode in build_modes(posterior, fit, scoring_constraints, score_offset)
    ]
    return modes + _build_near_wall_modes(posterior, modes, scoring_constraints)


def _build_near_wall_modes(
    posterior: Posterior, modes: list[Mode], scoring_constraints: PriorConstraints
) -> list[Mode]:
    """Return the near-symmetric mode of a line midway between two walls: adjacent to one.

    In that mode each echo has one more reflection, so some exceed the traced order. It therefore
    inherits the best mode's score, and is penalized only for the nearer wall's missing echoes.
    """
    observation = posterior.observations[0]
    if observation.direct.rank > 1 or not modes:
        return []
    best = max(modes, key=lambda mode: mode.score)
    facing = best.normals[:FLOOR] @ observation.evidence.facing
    back, front, scene = facing.argmax(), facing.argmin(), best.scene[:]
    gap = scene.distances[back, 0] - scene.distances[front, 0]
    if not (-0.04 < gap < 0.6 and facing[back] > 0.995 and best.is_detected[[back, front]].all()):
        return []
    # The wall stays outside the array, and second-order image sources are preserved.
    array_extent = (
        abs(best.normals[back] @ observation.evidence.axes[0]) * observation.direct.half_aperture[0]
    )
    scene.distances[back], scene.angles[back] = (
        max(gap, array_extent + 0.015),
        scene.angles[front] + np.pi,
    )
    sequences = get_reflection_sequences(scene.sides, posterior.use_polygon_model)
    is_back_only = (sequences == back).any(axis=1) & ~(sequences == front).any(axis=1)
    near_wall_modes = build_modes(
        posterior, refine_scenes(posterior, scene, 0), scoring_constraints, 0.0
    )
    # A television behind the array can occlude all of those paths together.
    log_occlusion = np.log(
        ACOUSTICS.occlusion_probability * observation.evidence.diffuse_fraction + 1e-30
    )
    alternatives = []
    for mode in near_wall_modes:
        missing = (
            mode.log_likelihood_ratios[:, is_back_only].clip(max=0).sum() / posterior.temperature
        )
        neutral_score = best.neutral_score + 1 + np.logaddexp(missing, log_occlusion)
        alternatives.append(
            replace(
                mode,
                score=neutral_score + mode.score - mode.neutral_score,
                neutral_score=neutral_score,
            )
        )
    return alternatives


def _select_alternatives(scene: Scenes, pool: Population) -> list[int]:
    """Return per surface the best scenes in which it is undetected, slightly off or far off."""
    normals, lower_bound, selected_indices = (
        pool.scenes.normals,
        pool.scores.max() - MAX_SCORE_DEFICIT,
        [],
    )
    for surface in range(scene.sides + 2):
        angle_errors = np.linalg.norm(normals - scene.normals[:, surface, None], axis=0)
        shifts = np.abs(pool.scenes.distances - scene.distances[surface])
        matches = (
            (angle_errors + 0.1 * np.minimum(shifts, 1)).argmin(axis=0),
            np.arange(len(pool.scores)),
        )
        separation = np.maximum(
            shifts[matches] / RELIABLE_METRES, angle_errors[matches] / np.radians(RELIABLE_DEGREES)
        )
        kinds = np.digitize(separation, [1, 4]) + 1
        kinds = np.where(scene.is_detected[surface], kinds, 3) * pool.scenes.is_detected[
            matches
        ].astype(int)
        best = find_group_maxima(kinds, pool.scores)
        same = 1 if scene.is_detected[surface] else 0
        selected_indices += [k for k in best if kinds[k] != same and pool.scores[k] > lower_bound]
    return selected_indices


def _extend_shape(
    polygon_posterior: Posterior,
    residual_posterior: Posterior,
    scene: Scenes,
    rng: np.random.Generator,
) -> Population | None:
    """Return `scene` with the best corner cut or step in the unexplained echoes, or None."""
    planes = shapes.find_step_faces(residual_posterior, scene) + shapes.find_corner_cuts(
        residual_posterior, scene
    )
    if max(plane.log_odds for plane in planes) < SHAPE_SEARCH_THRESHOLD:
        return None
    planes = sorted(
        (plane for plane in planes if plane.log_odds > PLANE_THRESHOLD),
        key=lambda plane: plane.distance,
    )
    variants = [shapes.insert_plane(residual_posterior, scene, plane) for plane in planes[:10]]
    shaped = [batch for batch in variants if batch is not None and batch.sides <= MAX_SIDES]
    families = [
        Scenes.concatenate(*(batch for batch in shaped if batch.sides == sides))
        for sides in {batch.sides for batch in shaped}
    ]
    scored = [Population(batch, polygon_posterior(batch)) for batch in families]
    population = max(scored, key=lambda family: family.scores.max(), default=None)
    if (
        population is None
        or population.scores.max() < polygon_posterior(scene)[0] - 1.5 * SHAPE_SEARCH_THRESHOLD
    ):
        return None
    for size in (3, 1):
        population = deduplicate_population(population, size)
        for move in SHAPE_MOVES:
            population = apply_move(polygon_posterior, population, move, rng)
    return population
