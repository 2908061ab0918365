"""Planes that a box leaves unexplained, and the moves that make walls of them."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import Wall, reflect_points
from rgi_jax.simulation import add_echoes, render, trace
from rgi_jax.solver import shapes
from rgi_jax.solver.reflectors import Plane, find_reflectors
from tests.rooms import ARRAY, FS, SQUARE
from tests.shapes import make_shaped_room
from tests.solver.scenes import (
    build_posterior,
    compute_max_errors,
    gather_view,
    is_near,
    repeat_move,
    rooms_to_scenes,
    simulate_observation,
)

BOX = rgi.Room(
    np.array([0.5, 3, 4.5, 2, 1, 1.6]), np.zeros(4), make_shaped_room("L").microphone, np.zeros(6)
)


def test_cabinet_front_is_the_strongest_reflector():
    face = Wall(np.array([1.0, 0, 0]), np.array(1.15))
    # Its own echo, and those by way of the floor and the ceiling.
    images = reflect_points(np.array([[0.7, 2.2, 0], [0.7, 2.2, -1.8], [0.7, 2.2, 3.9]]), face)
    sound = add_echoes(trace(SQUARE, ARRAY.elements, 3), images, np.full(3, 0.6))
    observation = gather_view(render(sound, ARRAY.elements, FS, 4800), FS, ARRAY)
    strongest, *_ = find_reflectors(build_posterior(observation), rooms_to_scenes(SQUARE))
    np.testing.assert_allclose(strongest.normal, face.normal, atol=0.02)
    assert strongest.distance == pytest.approx(1.15, abs=0.02)
    assert strongest.point[0] == pytest.approx(-1.15, abs=0.03)


def test_anechoic_recording_has_no_reflectors(anechoic):
    assert find_reflectors(build_posterior(anechoic), rooms_to_scenes(SQUARE)) == []


def test_propose_ceiling_slopes():
    room = make_shaped_room("attic")
    truth, corrupted = rooms_to_scenes(room), rooms_to_scenes(BOX)
    recovered = repeat_move(
        build_posterior(simulate_observation(room), use_polygon_model=True),
        corrupted,
        shapes.propose_ceiling_slopes,
    )
    assert is_near(recovered, truth), compute_max_errors(recovered, truth)


@pytest.mark.parametrize(("shape", "wall"), [("cut", 2), ("L", 2)])
def test_inserted_plane_recovers_room_shape(shape, wall):
    room = make_shaped_room(shape)
    posterior, (normals, distances) = (
        build_posterior(simulate_observation(room), use_polygon_model=True),
        room.walls,
    )
    plane = Plane(normals[wall], float(distances[wall]), 20.0, np.zeros(3))
    variants = shapes.insert_plane(posterior, rooms_to_scenes(BOX), plane)
    best = variants[posterior(variants).argmax()]
    separation = np.linalg.norm(best.corners[..., 0].T[:, None] - room.corners, axis=-1)
    # An L's other inner wall faces away from the array, so only its shadow places it.
    assert best.sides == len(room.corners) and separation.min(axis=0).max() < (
        0.02 if shape == "cut" else 0.35
    )


def test_shift_undetected_walls():
    room = make_shaped_room("L")
    truth = rooms_to_scenes(room)
    truth.is_detected[3] = 0
    corrupted = truth[:]
    corrupted.distances[3] -= 1.2
    recovered = repeat_move(
        build_posterior(simulate_observation(room), use_polygon_model=True),
        corrupted,
        shapes.shift_undetected_walls,
        4,
    )
    assert compute_max_errors(recovered, truth)[0] < 0.4
