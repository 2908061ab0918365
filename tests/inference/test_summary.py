"""A step in a wall that is shallow enough to be furniture is omitted from the room's shape."""

from types import SimpleNamespace

import numpy as np
import pytest

from rgi_jax.inference.search_summary import _find_furniture_sides
from rgi_jax.solver.forward import get_reflection_sequences
from tests.shapes import make_shaped_room
from tests.solver.scenes import rooms_to_scenes

FRONT, JOINT, BEHIND = 2, 3, 4  # in the L, whose far wall is 4.5 m away


def make_stepped_mode(depth, gain_behind):
    room = make_shaped_room("L")
    room.corners[[FRONT, JOINT], 1] = 4.5 - depth
    scene, sequences = rooms_to_scenes(room), get_reflection_sequences(6, True)
    first_order_surfaces = sequences[:, 0] * (sequences[:, 1] < 0)
    log_likelihood_ratios = 10.0 * (first_order_surfaces == FRONT) + gain_behind * (
        first_order_surfaces == BEHIND
    )
    normals, distances = scene.normals[..., 0].T, scene.distances[:, 0]
    return SimpleNamespace(
        scene=scene,
        use_polygon_model=True,
        normals=normals,
        distances=distances,
        log_likelihood_ratios=log_likelihood_ratios[None],
    )


@pytest.mark.parametrize(
    ("depth", "gain_behind", "expected_sides", "alternatives"),
    [(2.0, 1, [], {}), (0.6, 8, [JOINT, FRONT], {}), (0.6, 1, [JOINT, BEHIND], {FRONT: 4.5})],
    ids=["deep", "a cupboard", "a faint recess"],
)
def test_a_shallow_step_leaves_one_face(depth, gain_behind, expected_sides, alternatives):
    omitted_sides, recesses = _find_furniture_sides(make_stepped_mode(depth, gain_behind))
    np.testing.assert_array_equal(omitted_sides, expected_sides)
    assert recesses == pytest.approx(alternatives)
