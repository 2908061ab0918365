"""Population search: apply every move, select the best distinct scenes, and repeat."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rgi_jax.solver import moves
from rgi_jax.solver.moves import Move, Proposal
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.prior import IMPOSSIBLE
from rgi_jax.solver.refinement import refine_scenes
from rgi_jax.solver.scene import FLOOR, Scenes, compute_norm, dot


class SearchBudget(NamedTuple):
    """The population size of each round of moves, and related limits."""

    initial_size: int = 144  # a measured room has far more false peaks than a simulated one
    single_sizes: tuple[int, ...] = (48, 16, 8, 8)  # one recording
    # Each of several recordings, before the joint search.
    per_observation_sizes: tuple[int, ...] = (16, 8)
    joint_sizes: tuple[int, ...] = (12, 8, 8)
    proposal_sizes: tuple[int, ...] = (8, 8, 4)  # from a given room
    # Nats that a later round must add to the best score to continue.
    min_improvement: float = 3.0
    elite_count: int = 4  # recordings that propose rooms; the others only score them
    source_sample_count: int = 384  # candidate positions for each additional source


BUDGET = SearchBudget()
COMMON_SCALE_ERRORS = np.array([48 / 44.1, 48 / 44.1, 44.1 / 48, 44.1 / 48, 1.045, 0.955]) - 1


@dataclass(frozen=True)
class Population:
    scenes: Scenes
    scores: Float[np.ndarray, "batch"]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.scenes, self.scores))

    def __getitem__(self, index: Any) -> "Population":
        return Population(self.scenes[index], np.atleast_1d(self.scores[index]))


def propose_refinement(posterior: Posterior, scenes: Scenes, _: np.random.Generator) -> Proposal:
    """Propose the result of one Gauss-Newton step."""
    return Proposal(
        refine_scenes(posterior, scenes, 1, is_scored=False).scenes, np.arange(len(scenes))
    )


INITIAL_MOVES: tuple[Move, ...] = (moves.scan_horizontal_surfaces, moves.scan_sides)
ROUND_MOVES: tuple[Move, ...] = (
    moves.propose_walls_from_echoes,
    moves.shift_sources,
    moves.permute_echoes,
    moves.propose_nearer_surfaces,
    moves.split_walls,
    moves.scan_horizontal_surfaces,
    moves.scan_sides,
    moves.scan_unexplained,
    moves.rotate_walls,
    moves.shift_array,
    moves.scan_array,
    propose_refinement,
)


def search_scenes(
    posterior: Posterior,
    rng: np.random.Generator,
    starts: Scenes | None = None,
    extra_moves: tuple[Move, ...] = (),
) -> Population:
    """Return the distinct scenes at the end of all rounds, by decreasing score.

    Args:
        starts: Initial scenes with all sources, in addition to those derived from echoes.
        extra_moves: Moves to apply before `ROUND_MOVES`.
    """
    rooms, round_moves = [] if starts is None else [starts], extra_moves + ROUND_MOVES
    if len(posterior.observations) == 1:
        return run_rounds(
            posterior,
            initialize_population(posterior, rng, rooms),
            BUDGET.single_sizes,
            round_moves,
            rng,
        )
    ranking = np.argsort(
        [
            -np.sort(observation.evidence.echo_log_odds)[-12:].sum()
            for observation in posterior.observations
        ]
    )
    for index in ranking[: BUDGET.elite_count].tolist():
        single_posterior = posterior.select_observations(index)
        seeds = initialize_population(
            single_posterior, rng, [] if starts is None else [starts.select_source(index)]
        )
        estimates = run_rounds(
            single_posterior, seeds, BUDGET.per_observation_sizes, round_moves, rng
        ).scenes[:4]
        estimates = Scenes.concatenate(
            estimates, enumerate_symmetries(single_posterior, estimates[:1])
        )
        rooms.append(add_remaining_sources(posterior, estimates, index, rng))
    joined = Scenes.concatenate(*rooms)
    round_moves = (moves.shift_one_source, *round_moves)
    return run_rounds(
        posterior, Population(joined, posterior(joined)), BUDGET.joint_sizes, round_moves, rng
    )


def search_from_proposal(
    posterior: Posterior, room: Scenes, rng: np.random.Generator
) -> Population:
    """Run a short search from `room`, estimated from the first recording, over all acoustics."""
    single_posterior = posterior.select_observations(0)
    candidates = moves.enumerate_acoustic_settings(room)
    candidates = candidates[np.argsort(-single_posterior(candidates))[: BUDGET.proposal_sizes[0]]]
    candidates = add_remaining_sources(
        posterior, refine_scenes(single_posterior, candidates, 2, is_scored=False).scenes, 0, rng
    )
    round_moves = (moves.shift_one_source,) * (len(posterior.observations) > 1) + ROUND_MOVES
    return run_rounds(
        posterior,
        Population(candidates, posterior(candidates)),
        BUDGET.proposal_sizes,
        round_moves,
        rng,
    )


def run_rounds(
    posterior: Posterior,
    population: Population,
    sizes: tuple[int, ...],
    round_moves: tuple[Move, ...],
    rng: np.random.Generator,
) -> Population:
    archive = population
    for size in sizes:
        best_score, population = archive.scores.max(), deduplicate_population(population)[:size]
        for move in round_moves:
            population = apply_move(posterior, population, move, rng)
        archive = merge_populations(archive, population)
        if size < sizes[0] and archive.scores.max() < best_score + BUDGET.min_improvement:
            break
        # Replace duplicate scenes with the best scene's symmetric images and with crossovers.
        elites = deduplicate_population(population)
        offspring = Scenes.concatenate(
            enumerate_symmetries(posterior, elites.scenes[:1]),
            sample_crossovers(deduplicate_population(archive).scenes[:8], rng),
        )
        population = merge_populations(
            elites, deduplicate_population(Population(offspring, posterior(offspring)))[: size // 2]
        )
    return deduplicate_population(archive)


def apply_move(
    posterior: Posterior, population: Population, move: Move, rng: np.random.Generator
) -> Population:
    """Replace each scene by its best proposal if better, combining changes to different parts."""
    proposed, parents, parts = move(posterior, population.scenes, rng)
    if not len(proposed):
        return population
    scores = posterior(proposed)
    if parts is not None:
        best = find_group_maxima(parents * 64 + parts, scores)
        best = best[scores[best] > population.scores[parents[best]]]
        best = best[np.lexsort((-scores[best], parents[best]))]
        proposed, parents, scores = proposed[best], parents[best], scores[best]
        later = np.flatnonzero(parents[1:] == parents[:-1]) + 1
        if later.size:
            summed = proposed[:]
            changed = proposed.values != population.scenes.values[:, parents]
            for index in later:
                summed.values[:, index] = np.where(
                    changed[:, index], summed.values[:, index], summed.values[:, index - 1]
                )
            proposed = Scenes.concatenate(proposed, summed[later])
            parents, scores = (
                np.append(parents, parents[later]),
                np.append(scores, posterior(summed[later])),
            )
    both = merge_populations(population, Population(proposed, scores))
    return both[
        find_group_maxima(np.append(np.arange(len(population.scores)), parents), both.scores)
    ]


def initialize_population(
    posterior: Posterior, rng: np.random.Generator, starts: list[Scenes]
) -> Population:
    """Sample a source and a yaw for each initial scene of one recording, and scan the walls."""
    (observation,), count = posterior.observations, BUDGET.initial_size
    scenes = Scenes.create_undetected(count, 1)
    if posterior.required is not None and not posterior.use_polygon_model:
        scenes.scale_error[:] = rng.choice(COMMON_SCALE_ERRORS, count)
    scenes.source()[:] = _sample_sources(posterior, 0, scenes, rng)
    angles, _ = moves.compute_bisectors(
        observation, scenes, 0, moves.rank_first_order_echoes(observation, count // 3)
    )
    along = np.arctan2(observation.evidence.axes[0, 1], observation.evidence.axes[0, 0])
    columns = np.arange(count)
    scenes.yaw[:] = np.where(
        columns % 3 == 2, along, angles[columns % 3 % 2, columns // 3, columns]
    )
    scenes.angles[:] += scenes.yaw
    scenes.directive[:] = [columns % 3 == 2, columns % 3 < 2]
    scenes.furnished[:] = observation.evidence.diffuse_fraction > 0.3
    reference_strength = np.sort(
        observation.evidence.echoes.strengths[observation.evidence.echoes.distances < 8]
    )[-5]
    scenes.damping[:] = (
        np.clip(-2 * np.log10(reference_strength + 1e-3) - 0.8, 0, 2)
        * (1 + scenes.furnished[0, 0] * -0.5)
        * 2
    )
    scenes = Scenes.concatenate(scenes, *starts)
    population = Population(scenes, posterior(scenes))
    for move in INITIAL_MOVES:
        population = apply_move(posterior, population, move, rng)
    return population


def add_remaining_sources(
    posterior: Posterior, rooms: Scenes, reference_index: int, rng: np.random.Generator
) -> Scenes:
    """Add each other recording's best-fitting source to rooms estimated from one recording."""
    joint_scenes = Scenes.create_undetected(len(rooms), len(posterior.observations), rooms.sides)
    joint_scenes.values[: len(rooms.values) - 3] = rooms.values[:-3]
    for index, observation in enumerate(posterior.observations):
        single_source = rooms[:]
        if index != reference_index:
            candidates = rooms.repeat_scenes(BUDGET.source_sample_count)
            latency = posterior.observations[
                reference_index
            ].direct.propagation_distance - compute_norm(candidates.source())
            candidates.source()[:] = _sample_sources(
                posterior, index, candidates, rng, observation.direct.propagation_distance - latency
            )
            single_posterior = posterior.select_observations(index)
            scores = single_posterior(candidates)
            best = find_group_maxima(
                np.arange(len(candidates)) // BUDGET.source_sample_count, scores
            )
            single_source = apply_move(
                single_posterior,
                Population(candidates[best], scores[best]),
                moves.shift_one_source,
                rng,
            ).scenes
        joint_scenes.source(index)[:] = single_source.source()
    return joint_scenes


def enumerate_symmetries(posterior: Posterior, scenes: Scenes) -> Scenes:
    """Return the scenes that a rank-deficient array cannot, or can barely, tell from `scenes`."""
    orders = np.array(
        [
            [*ends, *horizontal_surfaces]
            for ends in ([0, 1], [1, 0])
            for horizontal_surfaces in ([2, 3], [3, 2])
        ]
        * 2
    )
    signs = np.repeat([1, -1], 4)
    candidates = scenes.repeat_scenes(len(signs) - 1)
    return moves.apply_echo_permutation(
        posterior, candidates, np.tile(orders[1:].T, len(scenes)), np.tile(signs[1:], len(scenes))
    )


def sample_crossovers(scenes: Scenes, rng: np.random.Generator, count: int = 64) -> Scenes:
    """Return `count` scenes that each combine the surfaces of two random parents."""
    children, donors = (scenes[rng.integers(len(scenes), size=count)] for _ in range(2))
    nearest = np.cos(children.angles[:, None] - donors.angles).argmax(axis=1)
    surfaces = np.vstack(
        [nearest, np.tile(np.arange(scenes.sides, scenes.sides + 2)[:, None], count)]
    )
    is_from_donor, indices = rng.random(surfaces.shape) < 0.35, (surfaces, np.arange(count))
    children.distances[:] = np.where(is_from_donor, donors.distances[indices], children.distances)
    children.is_detected[:] = np.where(
        is_from_donor, donors.is_detected[indices], children.is_detected
    )
    rotated = children.angles - children.skew_angles + donors.skew_angles[nearest, indices[1]]
    children.angles[:] = np.where(np.asarray(is_from_donor)[:FLOOR], rotated, children.angles)
    return children


def merge_populations(*populations: Population) -> Population:
    scenes, scores = zip(*populations, strict=True)
    return Population(Scenes.concatenate(*scenes), np.concatenate(scores))


def deduplicate_population(population: Population, max_count: int | None = None) -> Population:
    """Sort by decreasing score, and drop infeasible scenes and near duplicates."""
    order = np.argsort(-population.scores)
    possible = max((population.scores > IMPOSSIBLE / 2).sum(), 1)
    scenes, scores = population[order[: min(possible, 16 * (max_count or possible))]]
    normals, is_detected = scenes.normals, np.asarray(scenes.is_detected) > 0
    # Walls are compared as planes, since their order depends on the yaw that a chain began with.
    planes = np.concatenate([normals / 0.03, scenes.distances[None] / 0.03]) * is_detected
    weights = np.concatenate([normals, np.ones_like(normals[:1])]) * is_detected
    signatures = np.vstack(
        [
            (planes[:, None] * weights[:3]).sum(axis=2).reshape(12, -1),
            scenes.sources / 0.05,
            9 * is_detected.sum(axis=0),
        ]
    )
    is_duplicate = np.abs(signatures[:, :, None] - signatures[:, None]).max(axis=0) < 1
    first = np.argmax(is_duplicate, axis=0) == np.arange(len(scores))
    return Population(scenes, scores)[np.flatnonzero(first)[:max_count]]


def _sample_sources(
    posterior: Posterior,
    index: int,
    scenes: Scenes,
    rng: np.random.Generator,
    shared: Float[np.ndarray, "batch"] | None = None,
) -> Float[np.ndarray, "3 batch"]:
    """Sample sources that fit the direct sound, the constraints and the placement prior."""
    observation, count = posterior.observations[index], len(scenes)
    direct, ranges = observation.direct, posterior.constraints.ranges
    middle = np.clip(observation.evidence.assumed, *direct.measured_distance)
    along, up = moves.compute_source_uncertainty(observation, middle)
    middle = middle * (1 + scenes.scale_error[0] * (along < 0.3)) ** 2
    distances = middle + 0.6 * along * rng.normal(size=count)
    if shared is not None:
        distances = np.where(rng.random(count) < 0.3, shared, distances)
    has_zero_latency = (np.abs(direct.propagation_distance - middle) < 3 * along) & (
        rng.random(count) < 0.5
    )
    distances = np.where(has_zero_latency, direct.propagation_distance, distances)
    measured = middle * dot(direct.cosines, observation.evidence.axes[:, 2])
    heights = measured + 0.6 * up * rng.normal(size=count)
    floors = np.where(scenes.is_detected[FLOOR] > 0, scenes.distances[FLOOR], ranges[4].mean())
    if up >= 0.5:
        ear_heights = rng.normal(1.1, 0.3, count).clip(*ranges[7])
        heights = np.where((floors < 10) & (rng.random(count) < 0.8), ear_heights - floors, heights)
        heights *= rng.random(count) > 0.25
    heights = heights.clip(-0.7 * distances, 0.7 * distances)
    sides = 1.0 if direct.rank == 1 else rng.choice([-1.0, 1.0], count)
    return moves.locate_points(
        observation, scenes, direct.cosines[:, None], distances.clip(0.05), heights, sides
    )


def find_group_maxima(
    groups: Int[np.ndarray, "n"], scores: Float[np.ndarray, "n"]
) -> Int[np.ndarray, "groups"]:
    """Return the index of each group's highest score, ordered by group."""
    order = np.lexsort((-scores, groups))
    return order[np.diff(groups[order], prepend=-1) != 0]
