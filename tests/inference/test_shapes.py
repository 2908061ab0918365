"""The room's shape is inferred from the echoes, and is robust to furniture and doorways."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.metrics import plan_overlap
from rgi_jax.simulation.furniture import HARD, OPEN
from tests.rooms import (
    ARRAY,
    CAGE,
    FS,
    SQUARE,
    assert_calibrated,
    assert_near_and_reliable,
    simulate_ideal,
    simulate_with_box,
)
from tests.shapes import VOLUMES, make_shaped_room

POSITIONS = np.array([[0.4, 1.7, -0.3], [-0.7, 3.0, 0.3], [1.5, 1.2, 0.1]])


def fuse_positions(room, simulate_responses=simulate_ideal, array=ARRAY, **constraints):
    rirs = [simulate_responses(room._replace(microphone=position), array) for position in POSITIONS]
    return rgi.fuse(rirs, FS, array, nearer="floor", **constraints)


@pytest.mark.parametrize("shape", ["box", "L", "cut", "attic"])
def test_room_shape_is_estimated(shape):
    room = make_shaped_room(shape)
    result = fuse_positions(room)
    assert_calibrated(result, room, min_reliable=len(room.absorption) - (shape == "L"))
    assert len(result.walls) == len(room.absorption) and result.is_sloping == (shape == "attic")
    assert plan_overlap(result.room, room) > 0.96
    assert result.volume == pytest.approx(VOLUMES[shape], rel=0.04)


def test_five_degree_slope_is_detected():
    room = make_shaped_room("attic")._replace(slope=np.array([0, np.tan(np.radians(5))]))
    assert_near_and_reliable(fuse_positions(room), room, 0.02, 0.5)


def test_3d_array_estimates_shape_from_one_position():
    room = make_shaped_room("cut")
    assert_near_and_reliable(rgi.infer(simulate_ideal(room, CAGE), FS, CAGE), room, 0.02, 0.5)


def test_rectangular_constraint_prevents_additional_walls():
    assert fuse_positions(make_shaped_room("cut"), shape="rectangular").is_plain


@pytest.mark.parametrize(
    ("centre", "size", "material"),
    [
        ((2.5, 2.9, 0.5), (1.6, 2.4, 4.0), HARD),
        ((-1.8, 0.5, 0.5), (1.6, 2.4, 4.0), HARD),
        ((2.3, 1.0, -0.1), (0.1, 1.0, 2.4), OPEN),
    ],
    ids=["wardrobe", "wardrobe beside the array", "doorway"],
)
def test_full_height_reflector_or_doorway_gives_calibrated_result(centre, size, material):
    def simulate_responses(room, array):
        return np.asarray(
            simulate_with_box(room, array.elements, *map(np.array, (centre, size, material)))
        )

    room = SQUARE._replace(microphone=POSITIONS[0])
    assert_calibrated(
        rgi.infer(simulate_responses(room, ARRAY), FS, ARRAY, nearer="floor"), room, min_reliable=0
    )
    result = fuse_positions(room, simulate_responses)
    assert_calibrated(result, room, min_reliable=4)
