"""Posteriors of simulated rooms, and helpers that compare scenes."""

import numpy as np

from rgi_jax.inference.search_method import _build_prior_constraints
from rgi_jax.inference.user_constraints import UserConstraints
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from rgi_jax.solver.facts import SOFT_PENALTY
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.refinement import refine_scenes
from rgi_jax.solver.scene import Scenes
from rgi_jax.solver.search import Population, apply_move
from rgi_jax.solver.view import build_view
from tests.rooms import ARRAY, FS, simulate_ideal


def gather_view(rirs, fs, array, **options):
    return build_view(preprocess_recording(rirs, fs, array, **options))


def simulate_observation(room, array=ARRAY):
    """Simulate with a latency, so that the arrival time does not reveal the source distance."""
    return gather_view(np.pad(simulate_ideal(room, array), ((0, 0), (300, 0))), FS, array)


def build_posterior(*observations, use_polygon_model=False, **constraints):
    return Posterior(
        observations,
        _build_prior_constraints(UserConstraints(**constraints), 0.0, SOFT_PENALTY),
        use_polygon_model,
    )


def rooms_to_scenes(*rooms):
    return Scenes.concatenate(*map(Scenes.from_room, rooms))


def compute_echo_likelihood(posterior, scenes):
    """Return the log likelihood of each scene's echoes, without the prior."""
    return refine_scenes(posterior, scenes, 0).log_likelihood_ratios.sum(axis=(0, 1))


def repeat_move(posterior, scene, move, times=1):
    population, rng = Population(scene, posterior(scene)), np.random.default_rng(0)
    for _ in range(times):
        population = apply_move(posterior, population, move, rng)
    return population.scenes


def compute_max_errors(scene, truth):
    """Return the maximum position error in metres, and the maximum normal error in degrees."""
    metres = np.abs(np.vstack([scene.distances - truth.distances, scene.sources - truth.sources]))
    return metres.max(), np.degrees(np.linalg.norm(scene.normals - truth.normals, axis=0).max())


def is_near(scene, truth, metres=0.03, degrees=0.7):
    return bool(
        scene.is_detected.all()
        and (np.array(compute_max_errors(scene, truth)) < (metres, degrees)).all()
    )
