"""Refinement reduces errors from centimetres to millimetres, and estimates its uncertainty."""

import numpy as np
import pytest

from rgi_jax.solver.refinement import find_explained_echoes, refine_scenes
from tests.rooms import ROOM, SQUARE
from tests.solver.scenes import build_posterior, compute_max_errors, is_near, rooms_to_scenes


def test_nearby_scenes_converge_to_true_room(tilted):
    posterior, truth, rng = build_posterior(tilted), rooms_to_scenes(ROOM), np.random.default_rng(0)
    starts = truth.repeat_scenes(6)
    for values, spread in (
        (starts.distances, 0.008),
        (starts.angles, 0.003),
        (starts.sources, 0.008),
    ):
        values += rng.uniform(-spread, spread, values.shape)
    before = starts.values.copy()
    fit = refine_scenes(posterior, starts, 4)
    for index in range(6):
        assert is_near(fit.scenes[index], truth, 0.003, 0.05), compute_max_errors(
            fit.scenes[index], truth
        )
    assert (fit.scores > refine_scenes(posterior, starts, 0).scores).all()
    np.testing.assert_array_equal(starts.values, before)


def test_refinement_is_independent_of_the_batch(tilted):
    posterior = build_posterior(tilted)
    single = refine_scenes(posterior, rooms_to_scenes(ROOM), 2)
    batched = refine_scenes(posterior, rooms_to_scenes(*[SQUARE] * 9, ROOM), 2)
    np.testing.assert_allclose(batched.scenes.values[:, -1:], single.scenes.values, atol=1e-4)
    assert batched.scores[-1] == pytest.approx(single.scores[0], abs=0.05)


def test_only_detected_walls_have_small_std(tilted):
    scene = rooms_to_scenes(ROOM)
    scene.is_detected[1] = 0
    stds = refine_scenes(build_posterior(tilted), scene, 2).stds.distances[:, 0]
    assert stds[1] > 0.1 and np.delete(stds, 1).max() < 0.02


def test_anechoic_fit_is_finite_and_matches_no_echo(anechoic):
    posterior = build_posterior(anechoic)
    fit = refine_scenes(posterior, rooms_to_scenes(ROOM), 3)
    assert np.isfinite(fit.scenes.values).all() and np.isfinite(fit.covariance).all()
    assert not find_explained_echoes(posterior, rooms_to_scenes(ROOM))[0].any()


def test_echo_is_assigned_to_one_path(square):
    (echoes,) = find_explained_echoes(build_posterior(square), rooms_to_scenes(SQUARE))
    echoes = echoes[echoes > 0]
    assert len(echoes) == len(set(echoes)) > 25
