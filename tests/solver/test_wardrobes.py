"""A plane is a wall if its reflection points are high or spread out, else a finite reflector."""

import numpy as np
import pytest

from rgi_jax.simulation.furniture import HARD
from rgi_jax.solver.forward import get_reflection_sequences
from rgi_jax.solver.refinement import refine_scenes
from rgi_jax.solver.wardrobes import compute_finite_reflector_ratio
from tests.rooms import ARRAY, FS, SQUARE, flip_room, modify_room, simulate_with_box
from tests.solver.scenes import build_posterior, gather_view, rooms_to_scenes

RIGHT, LEFT = 1, 3
SEQUENCES = get_reflection_sequences(4, False)


def compute_ratio(observation, room, wall, furnished=1):
    scene = rooms_to_scenes(room)
    scene.furnished[:] = furnished
    fit = refine_scenes(build_posterior(observation), scene, 0)
    return compute_finite_reflector_ratio(
        scene, wall, SEQUENCES, fit.unshared_log_ratios[..., 0], fit.echoes[..., 0], 1.0
    )


@pytest.fixture(scope="module")
def observation():
    """A wardrobe 1.6 m wide and 2.1 m high stands 0.6 m out from the right wall."""
    centre, size = np.array([2.0, 1.2, 0.15]), np.array([0.6, 1.6, 2.1])
    rirs = simulate_with_box(SQUARE, ARRAY.elements, centre, size, np.array(HARD))
    return gather_view(np.asarray(rirs), FS, ARRAY)


def test_finite_reflector_is_distinguished_from_wall(observation):
    assert compute_ratio(observation, modify_room(SQUARE, right=1.7), RIGHT) > 3
    assert compute_ratio(observation, SQUARE, LEFT) < -10


def test_ratio_is_invariant_to_vertical_flip(observation):
    room = modify_room(SQUARE, right=1.7)
    mirrored = compute_ratio(observation, flip_room(room), RIGHT, furnished=0)
    assert mirrored == pytest.approx(compute_ratio(observation, room, RIGHT, furnished=0), abs=0.1)


def test_flipped_furniture_lowers_ratio_by_at_most_log_2(observation):
    room = modify_room(SQUARE, right=1.7)
    deficit = compute_ratio(observation, room, RIGHT) - compute_ratio(
        observation, flip_room(room), RIGHT, furnished=-1
    )
    assert 0 < deficit < np.log(2) + 0.01


def test_single_echo_is_inconclusive():
    is_first_order = (SEQUENCES[:, 0] == RIGHT) & (SEQUENCES[:, 1] < 0)
    ratio = compute_finite_reflector_ratio(
        rooms_to_scenes(SQUARE),
        RIGHT,
        SEQUENCES,
        9.0 * is_first_order[None],
        1 * is_first_order[None],
        1.0,
    )
    assert -2 < ratio < 0
