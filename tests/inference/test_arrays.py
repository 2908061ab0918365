"""Any array: lines in any direction, rings, panels, spheres, and elements all over a room."""

import numpy as np
import pytest

import rgi_jax as rgi
from tests.rooms import (
    ARRAY,
    CAGE,
    FS,
    RING,
    ROOM,
    SQUARE,
    assert_calibrated,
    assert_near_and_reliable,
    compute_wall_errors,
    flip_room,
    get_correct_mask,
    get_reliable_mask,
    infer,
    modify_room,
    simulate_ideal,
)
from tests.signal import shoebox

RAISED = modify_room(SQUARE, [0.7, 2.2, 0.3])


@pytest.mark.parametrize(
    "positions",
    [[0, 0.2, 0.4, 0.6], [3, 3.04, 3.15, 3.2, 3.41, 3.5, 3.72], 0.008 * np.arange(128)],
    ids=["four", "uneven", "many"],
)
def test_any_line(positions):
    array = rgi.LinearArray(np.array(positions))
    assert_near_and_reliable(infer(simulate_ideal(array=array), array))


@pytest.mark.parametrize("degrees", [0, 33, 90, 200])
def test_rotated_line_gives_rotated_room(clean, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    result = infer(clean, rgi.SpatialArray(ARRAY.elements @ rotation + [3, 4, 1]))
    assert_near_and_reliable(result, ROOM._replace(tilts=ROOM.tilts + np.radians(degrees)))
    np.testing.assert_allclose(result.microphone, ROOM.microphone @ rotation, atol=0.01)


def test_vertical_line_is_rejected(clean):
    with pytest.raises(rgi.InputError, match="far from level"):
        infer(clean, rgi.SpatialArray(ARRAY.elements[:, ::-1]))


def test_ring_resolves_back_and_front_but_not_floor_and_ceiling():
    room = modify_room(RAISED, [0.9, -0.9, 0.3], back=1.8, front=2.9)
    rirs = simulate_ideal(room, RING)
    result = rgi.infer(rirs, FS, RING)
    assert get_reliable_mask(result).tolist() == [True] * 4 + [False] * 2
    assert_calibrated(result, room, min_reliable=4)
    constrained = rgi.infer(rirs, FS, RING, bounds=rgi.WallBounds(floor=(1.85, 2.1)))
    assert_near_and_reliable(constrained, flip_room(room), 0.02, 0.5)


@pytest.mark.parametrize("room", [RAISED, flip_room(RAISED)], ids=["low", "high"])
def test_3d_array_needs_no_constraint(room):
    result = rgi.infer(simulate_ideal(room, CAGE), FS, CAGE)
    assert_near_and_reliable(result, room)
    np.testing.assert_allclose(result.microphone, room.microphone, atol=0.01)
    np.testing.assert_allclose(result.elements, CAGE.elements)


def test_small_array_estimates_latency_per_position():
    positions, delays = np.array([[0.7, 2.2, 0.3], [-1.0, 1.2, -0.4]]), np.array([-100, 700])
    rirs = [
        np.roll(simulate_ideal(modify_room(RAISED, s), RING), d, axis=1)
        for s, d in zip(positions, delays, strict=True)
    ]
    result = rgi.fuse(
        rirs, FS, RING, nearer="floor", microphone_distance=np.linalg.norm(positions, axis=1)
    )
    assert_near_and_reliable(result, RAISED, 0.02, 0.5)
    np.testing.assert_allclose(result.latencies, delays / FS, atol=5e-5)


def test_vertical_panel_resolves_floor_and_ceiling_but_not_back_and_front():
    panel, room = rgi.SpatialArray(RING.elements[:, [0, 2, 1]]), flip_room(RAISED)
    rirs = simulate_ideal(room, panel)
    result = rgi.infer(rirs, FS, panel)
    assert get_reliable_mask(result).tolist() == [False, True, False, True, True, True]
    assert_calibrated(result, room, min_reliable=4)
    assert_near_and_reliable(
        rgi.infer(rirs, FS, panel, bounds=rgi.WallBounds(back=(0.3, 1))), room, 0.02, 0.5
    )


def test_bent_array_is_as_accurate_as_straight_array():
    bent = rgi.SpatialArray(
        ARRAY.elements + np.outer(np.isin(range(13), [2, 10]), [0, -0.04, 0.04])
    )
    straight, result = (infer(simulate_ideal(RAISED, array), array) for array in (ARRAY, bent))
    assert_calibrated(result, RAISED, min_reliable=get_reliable_mask(straight).sum())
    assert (get_correct_mask(result, RAISED) >= get_correct_mask(straight, RAISED)).all()
    assert (get_reliable_mask(result) >= get_reliable_mask(straight)).all()


def test_a_small_open_sphere_at_16_khz_in_pyroomacoustics():
    sphere, fs = rgi.SpatialArray(shoebox.make_sphere(32, 0.042)), 16_000
    (x, y, z), (to_x, to_y, to_z) = shoebox.ORIGIN, shoebox.SIZE - shoebox.ORIGIN
    room = SQUARE._replace(distances=np.array([y, to_x, to_y, x, z, to_z]))
    result = rgi.infer(
        shoebox.simulate_responses(sphere, fs=fs), fs, sphere, latency=shoebox.LATENCY / fs
    )
    assert_calibrated(result, room, min_reliable=0)
    assert np.median(compute_wall_errors(result, room)[0]) < 0.01
