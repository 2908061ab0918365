"""Furnished rooms with diffuse sound: accuracy, calibration and stability."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.evaluation import simulated_examples
from rgi_jax.simulation import HOME
from tests.rooms import (
    ARRAY,
    FS,
    assert_calibrated,
    compute_wall_errors,
    get_correct_mask,
    get_reliable_mask,
    simulate_furnished_rooms,
)


def fuse_with_floor_bounds(room, rirs, array=ARRAY):
    """Fuse `rirs`, with the floor's distance constrained to a range of 12 cm."""
    bounds = rgi.WallBounds(floor=room.distances[4] + np.array([-0.05, 0.07]))
    return rgi.fuse(rirs, FS, array, bounds=bounds)


@pytest.fixture(scope="module")
def homes():
    return [
        (room, rirs, fuse_with_floor_bounds(room, rirs))
        for room, rirs in simulate_furnished_rooms(5, seed=40)
    ]


def test_majority_of_walls_are_correct_and_shape_stays_a_box(homes):
    assert all(result.is_plain for _, _, result in homes)
    assert np.mean([get_correct_mask(result, room) for room, _, result in homes]) >= 0.7


def test_fused_results_are_calibrated(homes):
    assert np.mean([get_reliable_mask(result) for _, _, result in homes]) >= 0.4
    for room, _, result in homes:
        assert_calibrated(result, room, min_reliable=0)


def test_unconstrained_single_position_is_calibrated(homes):
    for room, rirs, _ in homes:
        assert_calibrated(rgi.infer(rirs[0], FS, ARRAY), room, min_reliable=0)


DISTURBANCES = {
    "one element 2 mm off": lambda rirs: (rirs, rgi.LinearArray(ARRAY.x + 0.002 * np.eye(13)[3])),
    "30 ms cut": lambda rirs: (rirs[..., : -30 * FS // 1000], ARRAY),
    "one channel dropped": lambda rirs: (
        np.delete(rirs, 4, 1),
        rgi.LinearArray(np.delete(ARRAY.x, 4)),
    ),
}


@pytest.mark.parametrize("disturbance", DISTURBANCES)
def test_small_perturbation_moves_no_reliable_wall(homes, disturbance):
    for room, rirs, before in homes[:2]:
        after = fuse_with_floor_bounds(room, *DISTURBANCES[disturbance](rirs))
        assert get_reliable_mask(before).any()
        assert compute_wall_errors(before, after.room)[0][get_reliable_mask(before)].max() < 0.05
        assert_calibrated(after, room, min_reliable=1)


def test_occluded_wall_is_calibrated_and_measured_wall_is_reliable():
    (example,) = simulated_examples(1, prior=HOME.prior, effects=HOME.effects, positions=3)
    room, rirs = example.truth.room, [item.rirs for item in example.measurements]
    result = fuse_with_floor_bounds(room, rirs)
    assert_calibrated(result, room, min_reliable=0)
    # A wardrobe occludes the front wall. If it is reported as the wall, the result must say so.
    if room.distances[2] - result.walls["front"].distance > 0.5:
        assert "depth" not in result.certain and not result.walls["back"].reliable
        assert any("furniture" in note and "front" in note for note in result.notes)
    back, _, _, _, floor, _ = room.distances.tolist()
    constrained = rgi.fuse(rirs, FS, ARRAY, bounds=rgi.WallBounds(back=back, floor=floor))
    assert constrained.walls["back"].reliable
