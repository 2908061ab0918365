"""The simulator against pyroomacoustics, and against closed-form shoebox solutions."""

from itertools import product

import jax
import numpy as np
import pytest
from scipy.spatial import KDTree

import rgi_jax as rgi
from data_builders import reference
from rgi_jax.geometry import tilts_to_normals
from rgi_jax.geometry.image_sources import compute_plan_images, compute_visibility_margins
from rgi_jax.simulation import element_positions, trace

FS, ORDER, ROOM_COUNT = 48_000, 5, 60
ARRAY = rgi.LinearArray.uniform(13, 0.06)
# Paths from the middle element run exactly through its corners.
SHOEBOX = rgi.Room(
    np.array([1.0, 2, 3, 2, 1, 1.5]), np.zeros(4), np.array([0, 2.0, 0]), np.full(6, 0.36)
)
REFERENCE_TOLERANCE = 2e-5  # metres; pyroomacoustics counts a path that misses a wall by about this

trace_all = jax.jit(jax.vmap(lambda room: trace(room, element_positions(ARRAY), ORDER)))


def split_rooms(rooms):
    return [rgi.Room(*fields) for fields in zip(*jax.device_get(rooms), strict=True)]


@pytest.fixture(scope="module")
def rooms():
    """The paper's rooms, with the microphone off the array's plane in every other one."""
    samples = jax.device_get(rgi.sample_rooms(jax.random.key(1), ROOM_COUNT))
    return samples._replace(
        microphone=samples.microphone + np.outer([0, 0.4] * (ROOM_COUNT // 2), [0, 0, 1])
    )


@pytest.fixture(scope="module")
def reference_images(rooms):
    """For each room and channel, rows of (x, y, z, gain) that pyroomacoustics finds visible."""
    images = []
    for room in split_rooms(rooms):
        model = reference.build_traced_room(room, FS, ARRAY, ORDER)
        source = model.sources[0]
        rows = np.column_stack([source.images.T - [0, 0, room.distances[4]], source.damping[0]])
        images.append([rows[is_visible] for is_visible in np.asarray(model.visibility[0], bool)])
    return images


@pytest.fixture(scope="module")
def is_unambiguous(rooms, reference_images):
    """The mask of channels with no path through an edge, which pyroomacoustics may miscount."""
    exact = rgi.Room(*(field.astype(float)[:, None] for field in rooms))
    microphone = exact.microphone[..., 0] + 1j * exact.microphone[..., 1]
    plan = compute_plan_images(
        tilts_to_normals(exact.tilts), exact.distances[..., :4], microphone, ORDER
    )
    margins = compute_visibility_margins(plan, ARRAY.x, ORDER)
    mask = np.abs(margins).min(axis=-1) > REFERENCE_TOLERANCE
    mask &= [[not KDTree(rows).query_pairs(1e-4) for rows in room] for room in reference_images]
    assert mask.mean() > 0.997
    return mask


def test_visible_images_and_their_gains_equal_pyroomacoustics(
    rooms, reference_images, is_unambiguous
):
    positions, gains, _ = jax.device_get(trace_all(rooms))
    for room, channel in np.argwhere(is_unambiguous):
        actual = np.hstack([positions[room], gains[room, channel]])[gains[room, channel, :, 0] > 0]
        gaps, indices = KDTree(actual).query(reference_images[room][channel])
        assert sorted(indices) == list(range(len(actual)))
        assert gaps.max() < 1e-3


def test_responses_are_within_a_percent_of_pyroomacoustics(rooms, is_unambiguous):
    actual = np.asarray(rgi.simulate(rooms, FS, ARRAY, cutoff_hz=20_000))
    options = {"samples": actual.shape[-1], "cutoff_hz": 20_000, "high_pass": False}
    expected = np.array(
        [reference.simulate_responses(room, FS, ARRAY, **options) for room in split_rooms(rooms)]
    )
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors[is_unambiguous].max() < 0.01


def test_a_shoebox_has_every_lattice_image_once(rooms):
    """Scaled and rotated shoeboxes in the batch shape of `rooms`, to share its compiled program."""
    rng = np.random.default_rng(0)
    scales, rotations = (
        rng.uniform(0.7, 2.5, (ROOM_COUNT, 1)),
        rng.uniform(-0.5, 0.5, ROOM_COUNT) * (np.arange(ROOM_COUNT) % 2),
    )
    microphones = (
        scales * 2 * np.column_stack([-np.sin(rotations), np.cos(rotations), 0 * rotations])
    )
    boxes = rgi.Room(
        scales * SHOEBOX.distances, np.outer(rotations, np.ones(4)), microphones, rooms.absorption
    )
    lattice = [cell for cell in product(range(-5, 6), repeat=3) if np.abs(cell).sum() <= ORDER]
    images = jax.device_get(trace_all(boxes))
    assert ((images.gains > 0).sum(axis=(2, 3)) == len(lattice)).all()
    middle = images.positions[0][images.gains[0, 6, :, 0] > 0] / scales[0]
    expected = [
        (4 * i, 4 * j + (0 if j % 2 else 2), 2.5 * k + 0.5 * (k % 2)) for i, j, k in lattice
    ]
    assert KDTree(middle).query(expected)[0].max() < 1e-4


def test_the_direct_sound_is_a_band_limited_pulse_of_one_over_r():
    fs, speed = 16_000, 330.0
    rirs = rgi.simulate(SHOEBOX, fs, ARRAY, order=0, duration=0.03, speed_of_sound=speed)
    paths, hertz = np.hypot(ARRAY.x, 2.0)[:, None], np.fft.rfftfreq(480, 1 / fs)
    expected = np.exp(-2j * np.pi * hertz * paths / speed) / paths
    in_band = hertz < 0.45 * fs
    np.testing.assert_allclose(np.fft.rfft(rirs)[:, in_band], expected[:, in_band], atol=2e-3)


def test_no_echo_is_truncated_silently():
    hall = SHOEBOX._replace(distances=SHOEBOX.distances * [1, 1, 4, 1, 1, 1])
    rirs = rgi.simulate(hall, FS, ARRAY, order=1)
    last = round(22 / 343 * FS)
    assert np.abs(rirs[6, last - 1 : last + 2]).max() > 0.5 * 0.8 / 22
    batch = jax.tree.map(lambda *fields: np.stack(fields), SHOEBOX, hall)
    traced = jax.jit(lambda rooms: rgi.simulate(rooms, FS, ARRAY, order=1))(batch)
    assert np.isfinite(traced[0]).all()
    assert np.isnan(traced[1]).all()


def test_leading_axes_threads_jit_and_vmap_agree(rooms):
    grid = rgi.Room(*(field[:18].reshape(3, 6, -1) for field in rooms))
    options = {"order": 1, "duration": 0.02}
    batched = rgi.simulate(grid, FS, ARRAY, **options)
    assert batched.shape == (3, 6, 13, 960)
    jitted = jax.jit(lambda: rgi.simulate(grid, FS, ARRAY, **options))()
    np.testing.assert_allclose(jitted, batched, atol=2e-4)

    def simulate_room(room, x):
        return rgi.simulate(room, FS, rgi.LinearArray(x), **options)

    mapped = jax.jit(jax.vmap(simulate_room))(
        rgi.Room(*(f[:18] for f in rooms)), np.tile(ARRAY.x, (18, 1))
    )
    np.testing.assert_allclose(mapped, batched.reshape(18, 13, 960), atol=2e-4)


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"microphone": [0, 3.5, 0]}, {}, "microphone is outside"),
        ({"microphone": [0, 2]}, {}, "shape"),
        ({"distances": [1, 0.2, 3, 2, 1, 1]}, {}, "array reaches outside"),
        ({"tilts": [0, 1.0, 0, -1.0]}, {}, "convex"),
        ({"tilts": [0, np.nan, 0, 0]}, {}, "not finite"),
        ({"absorption": [1.5] * 6}, {}, "absorption"),
        ({}, {"order": 30}, "order"),
        ({}, {"duration": 1e6}, "duration"),
        ({}, {"speed_of_sound": 0}, "speed_of_sound"),
    ],
)
def test_invalid_input_is_rejected(change, options, cause):
    with pytest.raises(rgi.InputError, match=cause):
        rgi.simulate(SHOEBOX._replace(**change), FS, ARRAY, **options)
