"""Reliability is posterior probability, which alternative modes share."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.solver.forward import get_reflection_sequences
from rgi_jax.solver.modes import (
    RELIABLE_MASS,
    build_modes,
    compute_span_marginal,
    compute_wall_marginal,
    select_best_mode,
)
from rgi_jax.solver.refinement import refine_scenes
from rgi_jax.solver.solve import _build_near_wall_modes
from tests.rooms import ROOM, SQUARE, flip_room, modify_room
from tests.solver.scenes import build_posterior, rooms_to_scenes, simulate_observation

BACK, RIGHT, FRONT, FLOOR, CEILING = 0, 1, 2, 4, 5


@pytest.fixture
def marginal(tilted):
    return partial(compute_wall_marginal, build_posterior(tilted))


def refine_to_modes(observation, scenes, **constraints):
    posterior = build_posterior(observation, **constraints)
    tempered = posterior.constraints._replace(
        penalty=posterior.constraints.penalty * posterior.temperature
    )
    posterior = replace(posterior, constraints=tempered)
    return build_modes(posterior, refine_scenes(posterior, scenes, 3), posterior.constraints, 0.0)


def test_symmetric_modes_have_equal_probability(tilted, marginal):
    modes = refine_to_modes(tilted, rooms_to_scenes(ROOM, flip_room(ROOM)))
    assert marginal(modes[0], FLOOR, modes).probability == pytest.approx(0.5, abs=0.05)


def test_duplicate_modes_do_not_change_the_marginal(tilted, marginal):
    modes = refine_to_modes(tilted, rooms_to_scenes(ROOM, ROOM, ROOM, flip_room(ROOM)))
    floor = marginal(modes[0], FLOOR, modes)
    assert floor.probability == pytest.approx(marginal(modes[0], FLOOR, modes[2:]).probability)
    assert floor.alternatives == pytest.approx([1.95], abs=0.01)
    assert marginal(modes[0], RIGHT, modes).probability > RELIABLE_MASS
    assert (
        compute_span_marginal(build_posterior(tilted), modes[0], FLOOR, CEILING, modes).probability
        > RELIABLE_MASS
    )
    assert select_best_mode(modes).distances[FLOOR] == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    "fact",
    [
        {"nearer": "ceiling"},
        {"microphone_height": (1.7, 2.1)},
        {"bounds": rgi.WallBounds(floor=1.95)},
    ],
)
def test_constraint_selects_one_symmetric_mode(fact, tilted, marginal):
    modes = refine_to_modes(tilted, rooms_to_scenes(ROOM, flip_room(ROOM)), **fact)
    assert select_best_mode(modes) is modes[1]
    assert marginal(modes[1], FLOOR, modes).probability > RELIABLE_MASS
    assert marginal(modes[1], FLOOR, modes).alternatives == ()


def test_wall_contradicted_by_echoes_has_zero_probability(tilted, marginal):
    modes = refine_to_modes(
        tilted, rooms_to_scenes(modify_room(ROOM, right=2.9), ROOM, modify_room(ROOM, front=2))
    )
    assert len(modes) == 2 and select_best_mode(modes) is modes[1]
    assert marginal(modes[0], RIGHT, modes).probability < 1e-3


def test_undetected_wall_has_low_probability_without_alternatives(tilted, marginal):
    scene = rooms_to_scenes(ROOM)
    scene.is_detected[RIGHT] = 0
    (mode,) = refine_to_modes(tilted, scene)
    assert marginal(mode, RIGHT, [mode]).probability < 0.1


@pytest.mark.parametrize(("diffuse_fraction", "is_reliable"), [(0.0, True), (1.0, False)])
def test_back_wall_of_midway_line_is_unreliable_if_it_may_be_occluded(
    diffuse_fraction, is_reliable
):
    room = modify_room(SQUARE, back=3.4, front=3.0)
    observation = simulate_observation(room)
    observation = observation._replace(
        evidence=observation.evidence._replace(diffuse_fraction=np.asarray(diffuse_fraction, "f4"))
    )
    posterior, modes = (
        build_posterior(observation),
        refine_to_modes(observation, rooms_to_scenes(room)),
    )
    (alternative,) = _build_near_wall_modes(posterior, modes, posterior.constraints)
    assert alternative.distances[BACK] == pytest.approx(0.4, abs=0.01)
    mass = compute_wall_marginal(posterior, modes[0], BACK, [*modes, alternative]).probability
    assert (mass > RELIABLE_MASS) == is_reliable


def test_reflections_from_possible_furniture_do_not_confirm_opposite_wall(
    tilted, marginal, monkeypatch
):
    true, other = refine_to_modes(tilted, rooms_to_scenes(ROOM, modify_room(ROOM, front=4.6)))
    across = (get_reflection_sequences(4, False) == BACK).any(axis=1) & (
        get_reflection_sequences(4, False) == FRONT
    ).any(axis=1)
    lead = true.log_likelihood_ratios[:, across].sum() / build_posterior(tilted).temperature
    modes = [
        true,
        replace(
            other,
            neutral_score=true.neutral_score - lead,
            log_likelihood_ratios=0 * other.log_likelihood_ratios,
        ),
    ]
    assert marginal(true, FRONT, modes).probability > RELIABLE_MASS
    monkeypatch.setattr(
        "rgi_jax.solver.modes._compute_wall_probability", lambda *at: 1 - 0.2 * (at[2] == BACK)
    )
    assert marginal(true, FRONT, modes).probability == pytest.approx(0.8 + 0.2 / 2, abs=0.01)
