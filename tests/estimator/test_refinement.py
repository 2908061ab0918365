"""The refiner converges from the scans' resolution, and labels the peaks."""

import jax
import numpy as np
import pytest

from rgi_jax.estimator.constraints import create_open_constraints
from rgi_jax.estimator.paths import SEQUENCES
from rgi_jax.estimator.refinement import refine_scene
from rgi_jax.estimator.solution import compute_solution, measure_violations
from rgi_jax.signal.observation import Observation
from tests.estimator.scenes import create_observation, make_box, make_l_shape

finish = jax.jit(compute_solution)


def refine_from(start, truth, constraints=None, is_refined=True):
    observations = create_observation(truth)
    constraints = constraints or create_open_constraints(1)
    arguments = observations, observations.peaks.strengths, constraints, np.asarray(is_refined)
    return jax.device_get(finish(start, *arguments))


def perturb_scene(scene):
    errors = np.random.default_rng(0).uniform(-0.015, 0.015, 17).astype("f4")
    return scene._replace(
        distances=scene.distances + errors[:14], sources=scene.sources + errors[14:]
    )


@pytest.mark.parametrize("truth", [make_box(0.3), make_l_shape()], ids=["rotated box", "l-shape"])
def test_a_perturbed_scene_converges_to_two_millimetres(truth):
    solution = refine_from(perturb_scene(truth), truth)
    is_active = np.asarray(truth.is_active)
    np.testing.assert_allclose(
        solution.fit.scene.distances[is_active], truth.distances[is_active], atol=2e-3
    )
    np.testing.assert_allclose(solution.sources, truth.sources, atol=2e-3)
    assert (solution.fit.slot_stds[:6, 2] < 0.01).all()


def test_first_order_peaks_are_labelled_with_their_walls():
    solution = refine_from(make_box(), make_box())
    assert SEQUENCES[solution.paths[0, 1:7]].tolist() == [[wall, -1, -1] for wall in range(6)]
    assert solution.paths[0, 0] == solution.paths[0, -1] == -1


def test_an_unrefined_scene_is_returned_unchanged():
    start = perturb_scene(make_box())
    solution = refine_from(start, make_box(), is_refined=False)
    np.testing.assert_array_equal(solution.fit.scene.distances, start.distances)


def test_violations_are_measured_for_each_constraint():
    constraints = create_open_constraints(1)._replace(nearer=np.float32(-1))
    constraints.ranges[2], constraints.ranges[6] = (5.0, 6.0), (2.0, 2.5)
    violations = measure_violations(make_box(), constraints, np.array([True]))
    np.testing.assert_allclose(violations, [0, 0, 0.3, 0, 0, 0, 0.2, 0, 0.9, 0], atol=1e-5)


def test_a_refined_distance_has_finite_derivatives_by_the_peaks():
    scene, constraints = make_box(), create_open_constraints(1)
    peaks, setup = create_observation(scene)

    def refine_front(delays):
        observations = Observation(peaks._replace(delays=delays), setup)
        fit = refine_scene(scene, observations, peaks.strengths, constraints, step_count=1)
        return fit.scene.distances[2]

    derivatives = np.asarray(jax.jit(jax.grad(refine_front))(peaks.delays))
    assert np.isfinite(derivatives).all() and derivatives[0, 3] > 0.01
