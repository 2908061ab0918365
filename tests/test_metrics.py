"""Errors and summary statistics, on cases with analytic values."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rgi_jax as rgi
from rgi_jax import metrics
from tests.shapes import make_shaped_result, make_shaped_room

TRUTH = rgi.Room(np.array([0.5, 2, 4, 2, 1, 1.5]), np.zeros(4), np.array([0, 2.0, 0]), np.zeros(6))


def perturb_truth(metres=(0,) * 6, degrees=(0,) * 4):
    return TRUTH._replace(distances=TRUTH.distances + metres, tilts=np.deg2rad(degrees))


def stack_rooms(*rooms):
    return jax.tree.map(lambda *fields: np.stack(fields), *rooms)


def test_room_errors_average_six_distances_and_four_angles():
    estimate = perturb_truth([0.3, 0, -0.3, 0, 0, 0], [4, 0, 0, 0])
    for errors in (
        metrics.room_errors(estimate, TRUTH),
        jax.jit(metrics.room_errors)(estimate, TRUTH),
    ):
        assert errors.distance == pytest.approx(0.3 / np.sqrt(3), rel=1e-5)
        assert errors.angle_deg == pytest.approx(2, rel=1e-4)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-400, 400), min_size=4, max_size=4))
def test_a_walls_angle_error_is_the_angle_between_the_normals(degrees):
    estimate = perturb_truth(degrees=degrees)
    cosines = (estimate.walls.normal * TRUTH.walls.normal).sum(axis=-1).clip(-1, 1)
    angles = metrics.wall_errors(estimate, TRUTH).angle_deg
    np.testing.assert_allclose(angles, np.rad2deg(np.arccos(cosines)), atol=1e-4)


def test_wall_fractions():
    estimate = stack_rooms(perturb_truth([0.04, 0.06, 0, 0, 0, 0], [0, 0, 1.9, 2.1]), TRUTH)
    reliable = np.array([[1, 1, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0]], bool)
    scores = metrics.scores(estimate, stack_rooms(TRUTH, TRUTH), reliable, np.full((2, 6), 0.01))
    assert scores.mean_cm == pytest.approx(np.sqrt(52 / 6) / 2)
    assert scores.walls_right == pytest.approx(10 / 12)
    assert scores.walls_reliable == pytest.approx(4 / 12)
    assert scores.reliable_but_wrong == pytest.approx(1 / 4)
    assert scores.reliable_within_2_std == pytest.approx(2 / 4)


def test_fraction_of_zero_walls_is_nan():
    scores = metrics.scores(stack_rooms(TRUTH), stack_rooms(TRUTH))
    assert (scores.walls_right, scores.walls_reliable) == (1, 0)
    assert np.isnan([scores.reliable_but_wrong, scores.reliable_within_2_std]).all()


def test_walls_are_matched_as_planes_where_shapes_differ():
    box, l_shape = make_shaped_result("box").room, make_shaped_room("L")
    for errors in (metrics.wall_errors(box, l_shape), jax.jit(metrics.wall_errors)(box, l_shape)):
        np.testing.assert_allclose(errors.distance, [0, 0, 2, 2, 0, 0, 0, 0], atol=1e-6)
    missed = metrics.scores(box, l_shape, np.ones(6, bool))
    assert (missed.walls_right, missed.reliable_but_wrong) == (6 / 8, 0)
    extra = metrics.scores(l_shape, box, np.ones(8, bool))
    assert (extra.walls_right, extra.reliable_but_wrong) == (1, 2 / 8)
    assert missed.plan_overlap == extra.plan_overlap == pytest.approx(21 / 25)


def test_horizontal_ceiling_is_wrong_in_an_attic():
    errors = metrics.wall_errors(make_shaped_result("box").room, make_shaped_room("attic"))
    assert errors.angle_deg[-1] == pytest.approx(np.degrees(np.arctan(0.3)))
    assert errors.right.tolist() == [True] * 5 + [False]


def test_padding_changes_no_score():
    cut, l_shape = make_shaped_room("cut"), make_shaped_room("L")
    padded = l_shape._replace(
        corners=l_shape.corners[[0, 1, 1, 2, 3, 4, 5, 5]], absorption=np.zeros(10)
    )
    np.testing.assert_allclose(metrics.scores(cut, padded), metrics.scores(cut, l_shape))
    np.testing.assert_allclose(metrics.scores(padded, cut), metrics.scores(l_shape, cut))


def test_plans_that_differ_by_rounding_overlap():
    corners = [(-2.2493217, -0.95915049), (1.8914349, -0.3194955), (2.3416781, 4.820746)]
    corners += [(-1.279503, 4.1398454)] * 5
    room = make_shaped_room("T")._replace(
        corners=np.array(corners, np.float32), slope=np.full(2, 0.1)
    )
    assert metrics.plan_overlap(rgi.Result.from_room(room).room, room) == pytest.approx(1)
