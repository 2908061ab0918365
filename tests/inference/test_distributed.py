"""Surround loudspeakers and a stereo pair as the array."""

import numpy as np
import pytest
import soundfile

import rgi_jax as rgi
from tests.rooms import (
    FS,
    assert_calibrated,
    assert_near,
    assert_near_and_reliable,
    get_reliable_mask,
    modify_room,
    simulate_ideal,
)

SURROUND = np.array(
    [[-1.1, -1.2, 0], [0, -1.3, -0.25], [1.1, -1.2, 0], [1.4, 1.3, 0.25], [-1.4, 1.3, 0.25]]
)
ROOM = rgi.Room(
    distances=np.array([1.9, 2.4, 3.1, 2.05, 1.05, 1.6]),
    tilts=np.full(4, np.radians(12)),
    microphone=np.zeros(3),
    absorption=np.array([0.3, 0.2, 0.45, 0.3, 0.25, 0.5]),
)
POSITIONS = np.array([[0.3, 0.5, 0.1], [-0.6, 0.2, -0.15], [0.5, 0.9, 0.3], [-0.2, 1.4, 0.0]])


def record_positions(room=ROOM, elements=SURROUND, positions=POSITIONS[:3]):
    array = rgi.SpatialArray(elements)
    return [simulate_ideal(modify_room(room, position), array) for position in positions]


@pytest.fixture(scope="module")
def recordings():
    return record_positions()


def test_surround_loudspeakers_locate_the_walls_and_the_microphones(recordings):
    delayed = [np.pad(rirs, ((0, 0), (200 * index, 0))) for index, rirs in enumerate(recordings)]
    result = rgi.fuse(delayed, FS, rgi.SpatialArray(SURROUND))
    assert_near_and_reliable(result, ROOM, 0.01, 0.3)
    np.testing.assert_allclose(result.microphones, POSITIONS[:3], atol=0.02)
    np.testing.assert_allclose(result.latencies, 200 * np.arange(3) / FS, atol=1e-4)
    assert {(name,) for name in rgi.WALL_NAMES} <= {echo.walls for echo in result.echoes}


def test_listed_positions_may_be_three_centimetres_off(recordings):
    errors = np.random.default_rng(0).normal(size=SURROUND.shape)
    listed = SURROUND + 0.03 * errors / np.linalg.norm(errors, axis=1, keepdims=True)
    assert_near_and_reliable(rgi.fuse(recordings, FS, rgi.SpatialArray(listed)), ROOM, 0.04, 1.5)


def test_elements_may_be_mounted_on_a_wall_and_the_ceiling():
    room = modify_room(ROOM._replace(tilts=np.zeros(4)), back=1.32, floor=1.7, ceiling=0.72)
    elements = SURROUND * [1, 1, 2.8]
    result = rgi.fuse(record_positions(room, elements), FS, rgi.SpatialArray(elements))
    assert_near_and_reliable(result, room, 0.03, 0.5)


def test_skewed_walls_are_reported_skewed():
    room = ROOM._replace(tilts=np.radians([0, 0, 7, -4]))
    result = rgi.fuse(record_positions(room), FS, rgi.SpatialArray(SURROUND))
    assert_near(result, room, 0.04, 1.5)


@pytest.mark.parametrize(("front", "status"), [(None, "undetected"), (3.1, "given")])
def test_a_wall_without_echoes_is_undetected_or_given(front, status):
    room, bounds = modify_room(ROOM, absorbing_wall="front"), rgi.WallBounds(front=front)
    result = rgi.fuse(record_positions(room), FS, rgi.SpatialArray(SURROUND), bounds=bounds)
    assert_calibrated(result, room, min_reliable=5)
    assert result.walls["front"].status == status


def test_an_anechoic_recording_has_no_reliable_wall():
    recordings = record_positions(ROOM._replace(absorption=np.ones(6)))
    noise = 1e-4 * np.random.default_rng(0).normal(size=np.shape(recordings))
    result = rgi.fuse(recordings + noise, FS, rgi.SpatialArray(SURROUND))
    assert not get_reliable_mask(result).any() and not result.certain


def test_a_wrong_sample_rate_is_rejected(recordings):
    with pytest.raises(rgi.InputError, match="sample rate"):
        rgi.fuse(recordings, 44_100, rgi.SpatialArray(SURROUND))


def test_level_elements_need_a_constraint_to_tell_floor_from_ceiling():
    array = rgi.SpatialArray(SURROUND * [1, 1, 0])
    recordings = record_positions(elements=array.positions)
    assert get_reliable_mask(rgi.fuse(recordings, FS, array)).tolist() == [True] * 4 + [False] * 2
    assert_near_and_reliable(
        rgi.fuse(recordings, FS, array, bounds=rgi.WallBounds(floor=1.05)), ROOM, 0.02, 0.5
    )


def test_a_stereo_pair_needs_four_positions_and_their_latency(run_rgi):
    room = modify_room(ROOM._replace(tilts=np.zeros(4)), back=0.6, front=4.4)
    positions = POSITIONS + np.array([0, 1.2, 0])
    for index, rirs in enumerate(
        record_positions(room, np.array([[-1.0, 0, 0], [1, 0, 0]]), positions)
    ):
        soundfile.write(f"{index}.wav", rirs.T, FS, "FLOAT")
    files, options = (
        [f"{index}.wav" for index in range(4)],
        ["--fuse", "--spacing", 2, "--floor", 1.05],
    )
    assert run_rgi("infer", *files, *options, "--latency", 0, "--export", "room.json").status == 0
    result = rgi.load_result("room.json")
    assert_near(result, room, 0.03, 1)
    np.testing.assert_allclose(result.microphones, positions, atol=0.05)
    assert "--latency" in run_rgi("infer", *files, *options).err
    assert "four or more positions" in run_rgi("infer", *files[:3], *options, "--latency", 0).err
    assert "Check the latency" in run_rgi("infer", *files, *options, "--latency", 0.005).err
