"""Accuracy and reliability of the estimated walls."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import compute_first_order_images
from rgi_jax.simulation import render, trace
from tests.rooms import (
    ARRAY,
    CLUTTERED,
    FS,
    ROOM,
    SQUARE,
    assert_calibrated,
    assert_near,
    assert_near_and_reliable,
    compute_wall_errors,
    get_correct_mask,
    get_reliable_mask,
    infer,
    modify_room,
    sample_test_rooms,
    simulate_ideal,
    simulate_realistic,
)


def simulate_tilted_array(room, degrees, latency=0.0):
    elements = np.outer(ARRAY.x, [np.cos(np.radians(degrees)), 0, np.sin(np.radians(degrees))])
    return np.asarray(render(trace(room, elements, 5), elements, FS, 4800, latency=latency))


@pytest.mark.parametrize(("method", "seed"), [("hybrid", 11), ("model", 10)])
def test_random_ideal_rooms_are_accurate_to_two_millimetres(method, seed):
    for room in sample_test_rooms(4, seed, rgi.RoomPrior()):
        assert_near_and_reliable(infer(simulate_ideal(room), method=method), room, 0.002, 0.1)


def test_furniture_is_not_reported_as_wall():
    for seed, room in enumerate(sample_test_rooms(6, seed=12)):
        assert_near_and_reliable(infer(simulate_realistic(room, seed, CLUTTERED)), room, 0.02, 0.5)


def test_weak_echoes_give_calibrated_results():
    reliable_count = 0
    for seed, room in enumerate(sample_test_rooms(6, seed=13)):
        reflected = (1 - room.absorption) * 10**-0.8 * (np.arange(6) != seed)
        room = room._replace(
            absorption=np.float32(1 - reflected), tilts=room.tilts + 0.1 * (seed - 2.5)
        )
        result = infer(simulate_realistic(room, seed, CLUTTERED))
        assert_calibrated(result, room, min_reliable=0)
        reliable_count += get_reliable_mask(result).sum()
    assert reliable_count >= 10


@pytest.mark.parametrize("wall", range(6))
def test_wall_without_echoes_is_unreliable(wall):
    room = modify_room(ROOM, absorbing_wall=rgi.WALL_NAMES[wall])
    result = infer(simulate_ideal(room), method="model")
    assert_calibrated(result, room, min_reliable=3)
    assert not get_reliable_mask(result)[wall]
    assert np.delete(get_reliable_mask(result)[:4], wall if wall < 4 else []).all()
    assert any("--fuse" in note for note in result.notes)


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_an_anechoic_recording_has_no_reliable_wall(noise):
    rirs = simulate_ideal(ROOM._replace(absorption=np.ones(6)))
    result = infer(rirs + noise * np.random.default_rng(0).normal(size=rirs.shape))
    assert_calibrated(result, min_reliable=0)
    assert not get_reliable_mask(result).any() and not result.certain
    np.testing.assert_allclose(result.microphone[:2], ROOM.microphone[:2], atol=0.02)


def test_walls_are_estimated_from_higher_order_echoes():
    room = ROOM._replace(
        distances=np.array([0.3, 2.87, 4.94, 1.67, 1.12, 2.6]),
        tilts=np.array([0.23, -0.26, 0.12, -0.22]),
        microphone=np.array([-0.64, 1.7, 0.0]),
    )
    result = infer(simulate_ideal(room))
    assert not {("right",), ("front",)} & {echo.walls for echo in result.echoes}
    assert_near_and_reliable(result, room)


@pytest.mark.parametrize("yaw_deg", [-38, 30])
def test_rotated_array_in_centre_of_large_room(yaw_deg):
    room = ROOM._replace(
        distances=np.array([4.4, 5.2, 7.9, 3.6, 1.2, 3.3]), tilts=np.radians([yaw_deg] * 4)
    )
    assert_near_and_reliable(infer(simulate_ideal(room)), room)


def test_back_and_front_are_not_confused_with_floor_and_ceiling():
    distances = np.array([0.49, 2.5, 3.88, 1.21, 1.07, 2.35])
    absorption = np.array([0.77, 0.78, 0.83, 0.3, 0.27, 0.32])
    room = rgi.Room(distances, np.zeros(4), np.array([0.39, 1.97, 0]), absorption)
    assert get_correct_mask(infer(simulate_ideal(room)), room).all()


@pytest.mark.parametrize("tilts", [SQUARE.tilts, ROOM.tilts])
def test_array_near_mid_height_gives_calibrated_ceiling(tilts):
    room = modify_room(ROOM, floor=1.12, ceiling=1.15)._replace(tilts=tilts)
    result = infer(simulate_ideal(room))
    assert_calibrated(result, room, min_reliable=2)
    ceiling = result.walls["ceiling"]
    assert min([ceiling.distance, *ceiling.rivals]) == pytest.approx(1.15, abs=0.02)


def test_second_order_echo_is_not_reported_as_ceiling():
    room = ROOM._replace(
        distances=np.array([1.4, 3.8, 10.6, 2.1, 0.93, 4.8]),
        microphone=np.array([1.4, 8.4, 0]),
        absorption=np.array([0.5, 0.4, 0.3, 0.4, 0.1, 0.5]),
    )
    assert_near(infer(simulate_ideal(room)), room)


@pytest.mark.parametrize(("slope_deg", "z", "latency"), [(1, 0, 0), (-4, 0, 0), (2, -0.4, 0.004)])
def test_tilted_array_gives_level_room_and_microphone_height(slope_deg, z, latency):
    room = modify_room(ROOM, [0.7, 2.2, z])
    result = infer(simulate_tilted_array(room, slope_deg, latency))
    assert_near_and_reliable(result, room)
    np.testing.assert_allclose(result.microphone, room.microphone, atol=0.01)
    expected_text = f"{'rises' if slope_deg > 0 else 'falls'} by {abs(slope_deg):.1f} degrees"
    assert any(expected_text in note for note in result.notes)


def test_positions_of_tilted_array_are_fused():
    positions = [[0.7, 2.2, 0.5], [-0.6, 1.4, -0.3]]
    result = rgi.fuse(
        [simulate_tilted_array(modify_room(ROOM, position), 3.4) for position in positions],
        FS,
        ARRAY,
        nearer="floor",
    )
    assert_near_and_reliable(result)
    np.testing.assert_allclose(result.microphones, positions, atol=0.01)


def test_microphone_height_is_estimated():
    room = modify_room(ROOM, [0.7, 2.2, 0.35])
    result = infer(simulate_ideal(room), bounds=rgi.WallBounds(floor=(0.8, 1.0)))
    assert_near_and_reliable(result, room)
    np.testing.assert_allclose(result.microphone, room.microphone, atol=0.005)
    assert "0.35 m above the array" in str(result)


def test_small_microphone_height_offset_is_resolved():
    room = SQUARE._replace(
        distances=np.array([0.78, 2.81, 4.58, 3.23, 0.95, 1.91]),
        microphone=np.array([-0.32, 2.32, -0.1]),
    )
    result = infer(simulate_ideal(room))
    assert_calibrated(result, room, min_reliable=2)
    assert abs(result.microphone[2]) == pytest.approx(0.1, abs=0.01)


def test_echoes_are_labelled_and_reflectivities_measured(clean):
    result = infer(clean)
    by_walls = {echo.walls: echo for echo in result.echoes}
    assert by_walls[()].distance == pytest.approx(np.linalg.norm(ROOM.microphone), abs=1e-3)
    for name, image in zip(rgi.WALL_NAMES, compute_first_order_images(ROOM), strict=True):
        echo = by_walls[name,]
        assert echo.distance == pytest.approx(np.linalg.norm(image), abs=2e-3)
        np.testing.assert_allclose(echo.direction, image / echo.distance, atol=0.01)
    assert ("floor", "ceiling") in by_walls or ("ceiling", "floor") in by_walls
    measured = [wall.reflectivity for wall in result.walls.values()]
    np.testing.assert_allclose(measured, np.sqrt(1 - ROOM.absorption), atol=0.08)


def test_standard_deviations_match_errors():
    ratios = []
    for seed, room in enumerate(sample_test_rooms(6, seed=14)):
        result = infer(simulate_realistic(room, seed))
        ratios.extend(
            compute_wall_errors(result, room)[0] / [w.distance_std for w in result.walls.values()]
        )
    assert 0.4 < np.sqrt(np.mean(np.square(ratios))) < 1.8


def test_fusion_resolves_single_position_ambiguity():
    positions = [[0.7, 2.2, -0.2], [-0.8, 1.3, 0.3], [1.2, 3.1, 0.1]]
    measurements = [simulate_ideal(modify_room(SQUARE, position)) for position in positions]
    measurements[1] = np.pad(measurements[1], ((0, 0), (500, 0)))
    assert get_reliable_mask(infer(measurements[0])).sum() == 2
    result = rgi.fuse(measurements, FS, ARRAY, nearer="floor")
    assert_near_and_reliable(result, SQUARE)
    np.testing.assert_allclose(result.microphones, positions, atol=0.01)
    np.testing.assert_allclose(result.latencies, [0, 500 / FS, 0], atol=2e-5)
    assert {echo.microphone for echo in result.echoes} == {0, 1, 2}


def test_different_rooms_are_not_fused(clean):
    with pytest.raises(rgi.InputError, match="same room"):
        rgi.fuse([clean, simulate_ideal(sample_test_rooms(1, seed=15)[0])], FS, ARRAY)


def test_inference_is_deterministic(soundbar):
    assert infer(soundbar) == infer(soundbar)
