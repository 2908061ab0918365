"""Furnished rooms: their statistics against measured rooms, and furniture of finite size."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal, stats

import rgi_jax as rgi
from rgi_jax import simulation as sim
from rgi_jax.geometry import compute_first_order_images, reflect_points
from rgi_jax.simulation import obstacles, rays

FS, ROOM_COUNT, POSITION_COUNT = 16_000, 12, 2
KEY = jax.random.key(0)
ARRAY = rgi.LinearArray.uniform(5, 0.18)
ROOM = rgi.Room(
    np.array([0.5, 2, 5, 2, 1, 1.5]), np.zeros(4), np.array([0, 2.0, 0]), np.full(6, 0.2)
)


@pytest.fixture(scope="module", params=["HOME", "STUDY"])
def recordings(request):
    """Rooms, two 1.5-4.5 kHz recordings at one position in each, and the samples' path lengths."""
    prior, effects = getattr(sim, request.param)
    rooms = jax.device_get(rgi.sample_rooms(KEY, ROOM_COUNT, prior))
    microphones = np.stack([rooms.microphone] * POSITION_COUNT, axis=1)
    rirs = rgi.simulate_recording(
        KEY, rooms, FS, ARRAY, effects, microphones=microphones, latency=0.0, order=3
    )
    assert rirs.shape == (ROOM_COUNT, POSITION_COUNT, 5, 1600)
    band = signal.butter(4, [1500, 4500], "band", fs=FS, output="sos")
    return rooms, signal.sosfiltfilt(band, rirs), np.arange(1600) / FS * 343


def test_energy_and_kurtosis_are_those_of_measured_rooms(recordings):
    """A living room, an office and a meeting room have -12 to -23 dB a metre at 6 to 10 m of path,
    -15 to -23 dB at 14 to 22 m, and an excess kurtosis of -0.3 to 0.5."""
    rooms, rirs, paths = recordings
    distances = np.linalg.norm(rooms.microphone, axis=1)[:, None]
    direct_energy = ((rirs[:, 0, 2] * distances) ** 2 * (np.abs(paths - distances) < 0.2)).sum(
        axis=1
    )
    early, late = (rirs[:, 0][..., (paths > a) & (paths < b)] for a, b in [(6, 10), (14, 22)])
    early_db, late_db = (
        10 * np.log10((part**2).sum(axis=-1).mean(axis=-1) / metres / direct_energy)
        for part, metres in [(early, 4), (late, 8)]
    )
    assert -23 < np.median(early_db) < -12
    assert -23 < np.median(late_db) < -15
    assert 0 < np.median(early_db - late_db) < 4.5
    assert -0.3 < np.median(stats.kurtosis(early, axis=-1)) < 0.5


def test_positions_share_their_echoes_but_not_their_diffuse_sound(recordings):
    rooms, rirs, paths = recordings
    lags = paths - np.linalg.norm(rooms.microphone, axis=1)[:, None, None]

    def compute_correlation(window):
        first, second = (window * rirs[:, position] for position in range(2))
        return np.median((first * second).sum((1, 2)) / (first**2).sum((1, 2)))

    assert compute_correlation((lags > 0.3) & (lags < 1.2)) > 0.6
    assert abs(compute_correlation(lags > 20)) < 0.1


def test_the_diffuse_sound_follows_the_volume_and_the_absorption():
    effects = rgi.Effects(wall_treble_db=(0, 0), diffuse=(1, 1), ideal=0.0)
    flat = replace(effects, rear_loss_db=(0, 0), resonance_db=(0, 0), gain_db=(0, 0))
    rirs = rgi.simulate_recording(KEY, ROOM, FS, ARRAY, flat, order=0, duration=0.2)
    band = signal.butter(4, [700, 2500], "band", fs=FS, output="sos")
    energy, paths = signal.sosfiltfilt(band, rirs) ** 2, np.arange(3200) / FS * 343
    volume, surface = 4 * 5.5 * 2.5, 2 * (4 * 5.5 + 9.5 * 2.5)
    eyring = 4 * np.pi / volume * 0.8 ** (paths * surface / (4 * volume)) * 343 / FS
    for start in (10, 40):  # the second window has the reduced pulse density
        window = (paths > start) & (paths < start + 25)
        level = energy[:, window].mean(axis=0) / (4 * energy[2, np.abs(paths - 2) < 0.4].sum())
        assert abs(10 * np.log10((level / eyring[window]).mean())) < 1.2


def make_box(centre, half_extents):
    fields = [centre], [half_extents], [0.0], [[1.0] * 3], [0.0], [True]
    return obstacles.Boxes(*map(jnp.array, fields))


def test_occlusion_increases_with_box_size_and_frequency():
    segments = rays.join_points(np.array([[[0, 0, 0.0]], [[0, 4.0, 0]]]))
    compute_gains = jax.jit(lambda boxes: obstacles.compute_occlusion_gains(boxes, segments)[0])
    assert compute_gains(make_box([0, 2, 0.0], [1.5, 0.2, 1.5])).max() < 0.02
    assert compute_gains(make_box([2, 2, 0.0], [0.3, 0.2, 1.0])).min() > 0.98
    np.testing.assert_allclose(
        compute_gains(make_box([1, 2, 0.0], [1.0, 0.2, 2.0])), 0.5, atol=0.01
    )
    low, middle, high = compute_gains(make_box([0, 2, 0.0], [0.2, 0.2, 0.2]))
    assert low > middle > high


def test_reflection_increases_with_face_size_and_frequency():
    echoes = jax.jit(
        lambda boxes: obstacles.trace_box_reflections(boxes, ROOM.polygon, np.full((6, 3), 0.5))
    )
    image = np.array([0, 6.0, 0])
    floor_image = reflect_points(image, rgi.Wall(np.array([0, 0, 1.0]), np.array(1.0)))

    def get_gains(boxes, position):
        positions, band_gains, segments = jax.device_get(echoes(boxes))
        is_visible = band_gains[:, 2] > 1e-3
        lengths = np.linalg.norm(positions[is_visible], axis=1)
        np.testing.assert_allclose(segments.lengths.sum(axis=0)[is_visible], lengths, atol=1e-4)
        return band_gains[np.linalg.norm(positions - position, axis=1) < 1e-4].sum(axis=0)

    large_box = make_box([0, 4.3, 0.0], [2.0, 0.3, 2.5])
    np.testing.assert_allclose(get_gains(large_box, image), 1, atol=0.02)
    np.testing.assert_allclose(get_gains(large_box, floor_image), 0.5, atol=0.02)
    low, _, high = get_gains(make_box([0, 4.3, 0.0], [0.2, 0.3, 0.2]), image)
    assert low < 0.15 < 0.5 < high < 0.9
    assert get_gains(make_box([1.5, 4.3, 0.0], [0.3, 0.3, 1.0]), image)[2] < 0.01


def test_a_single_loudspeaker_faces_the_array_and_is_delayed_and_attenuated_behind():
    images = sim.Images(
        np.vstack([ROOM.microphone, compute_first_order_images(ROOM)]),
        np.ones((5, 7, 3)),
        np.eye(7, 6, -1, dtype=int),
    )
    empty = sim.Furniture(make_box([0, 0, 9.0], [0.1, 0.1, 0.1]), np.zeros((0, 3)), np.zeros(0))
    acoustics = sim.Acoustics(np.ones((6, 3)), np.zeros((6, 3)), np.array(0.0))
    apply_directivity = partial(
        sim.live_in, order=1, reach=0.0, directivity=(np.array(20.0), np.array(0.05))
    )
    record = jax.vmap(
        lambda key: apply_directivity(key, images, ROOM.polygon, ARRAY.elements, empty, acoustics)
    )
    positions, gains, _ = (
        np.median(field, 0) for field in jax.jit(record)(jax.random.split(KEY, 9))
    )
    direct, back, _, front, *_ = 20 * np.log10(gains[2, :7, 2])
    assert min(direct, back) > -1 and front < -19
    np.testing.assert_allclose(positions[[0, 1, 3], 1], [2, -3, 8.05], atol=0.005)


def test_rays_end_at_the_microphone():
    @jax.jit
    def find_end_points(room):
        images = sim.trace(room, np.zeros((1, 3)), 3)
        segments = rays.trace_segments(room.polygon, images.positions, 3)
        return segments.starts[-1] + segments.lengths[-1, :, None] * segments.directions[
            -1
        ], images.gains

    room = ROOM._replace(tilts=np.array([0.1, -0.05, 0.02, 0]), microphone=np.array([0.4, 2, 0.3]))
    points, gains = find_end_points(room)
    assert np.abs(points - room.microphone)[gains[0, :, 0] > 0].max() < 1e-3


def test_a_low_array_has_a_bench_and_nothing_occludes_the_direct_sound():
    microphones = np.array([[0.5, 2.5, -0.1], [-1, 3.5, 0.2]])
    segments = rays.join_points(np.stack([0 * microphones, microphones]))

    @jax.jit
    @jax.vmap
    def sample_boxes(key, floor):
        room = ROOM._replace(distances=jnp.asarray(ROOM.distances).at[4].set(floor))
        boxes = sim.arrange_furniture(key, room, ARRAY.elements, microphones).boxes
        below_array = obstacles.compute_box_clearances(
            boxes, rays.join_points(np.array([[[0, -0.1, -0.1]], [[0, -0.1, -0.2]]]))
        )
        return (
            boxes.present,
            obstacles.compute_box_clearances(boxes, segments)[0],
            below_array[0][-4, 0, 0] < 0,
        )

    floors = np.array([0.5, 1.2] * 10)
    present, gaps, benches = sample_boxes(jax.random.split(KEY, 20), floors)
    assert gaps.min() > 0
    assert 0.6 < present.mean() < 1
    np.testing.assert_array_equal(benches, floors == 0.5)


@pytest.mark.parametrize(
    "fields",
    [{"interior": "kitchen"}, {"pieces": 99}, {"scattering": (0, 1)}, {"diffuse": (-1, 1)}],
)
def test_invalid_settings_are_rejected(unchecked, fields):
    with pytest.raises(rgi.InputError, match=next(iter(fields))):
        rgi.Effects(**fields)
