"""The individual effects, and their sampling in `simulate_recording`."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import rgi_jax as rgi
from rgi_jax import simulation as sim
from rgi_jax.geometry import compute_first_order_images

FS = 48_000
KEY = jax.random.key(0)
ARRAY = rgi.LinearArray.uniform(5, 0.1)
ELEMENTS = np.outer(ARRAY.x, [1, 0, 0])
ROOM = rgi.Room(
    np.array([0.5, 2, 4, 2, 1, 1.5]), np.zeros(4), np.array([0, 2.0, 0]), np.full(6, 0.36)
)
# The direct sound, and one image in each wall.
IMAGES = sim.Images(
    np.vstack([ROOM.microphone, compute_first_order_images(ROOM)]),
    np.ones((5, 7, 1)),
    np.eye(7, 6, -1, dtype=int),
)


def to_db(values):
    return 20 * np.log10(np.abs(values))


def test_wall_losses_apply_only_to_paths_that_reflect_there():
    loss = np.arange(18.0).reshape(6, 3)
    gains = sim.colour_walls(IMAGES, loss).gains[0]
    np.testing.assert_allclose(to_db(gains), -np.vstack([np.zeros(3), loss]), atol=1e-4)


def test_directivity_leaves_the_axis_and_the_low_band_unchanged():
    gains = to_db(sim.apply_directivity(IMAGES, ELEMENTS, 20.0).gains[2])
    lateral_loss = 10 * (1 - 2 / np.hypot(2, 4))
    np.testing.assert_allclose(gains[:3, 2], [0, -20, -lateral_loss], atol=1e-4)
    np.testing.assert_allclose(gains[:, 0], 0, atol=1e-4)


def test_bands_render_as_causal_shelves_after_the_latency():
    gains = np.array([[1, 1, 1], [1, 0.5, 0.1]])[:, None]
    direct = sim.Images(IMAGES.positions[:1], gains, IMAGES.bounces[:1])
    render = jax.jit(lambda images: sim.render(images, np.zeros((2, 3)), FS, 960, latency=0.004))
    flat, lowpass = np.asarray(render(direct))
    arrival = (2 / 343 + 0.004) * FS
    assert flat.argmax() == round(arrival)
    assert np.abs(lowpass[: int(arrival) - 8]).max() < 0.03 * lowpass.max()
    levels = to_db(np.fft.rfft(lowpass) / np.fft.rfft(flat))[:400]
    assert levels[0] == pytest.approx(0, abs=0.05)
    assert (np.diff(levels) < 0).all()
    assert -20 < levels[-1] < -15


def test_random_occlusion_excludes_the_direct_path():
    np.testing.assert_allclose(
        to_db(sim.shadow(KEY, IMAGES, 1.0, 18.0).gains[0, :, 2]), [0] + [-18] * 6, atol=1e-4
    )
    assert (sim.shadow(KEY, IMAGES, 0.0, 18.0).gains == 1).all()


def test_a_panel_shortens_the_path_by_twice_its_depth_unless_the_array_is_behind_it():
    images = sim.add_panels(IMAGES, ROOM, np.array([0.6, 0.3, 0.4, 0.3, 0.7]), np.full(5, 0.5))
    np.testing.assert_allclose(images.positions[-3], [0, 6 - 0.8, 0], atol=1e-6)
    np.testing.assert_allclose(images.positions[-1], [0, 2, -0.6], atol=1e-6)
    np.testing.assert_array_equal(images.gains[0, 7:, 0], [0, 0.5, 0.5, 0.5, 0.5])


def test_objects_and_the_tail_are_weak_follow_the_direct_sound_and_decay():
    @jax.jit
    def add_clutter(key):
        return sim.add_diffuse_tail(
            key, sim.add_objects(key, IMAGES, ROOM, 100, 0.1), ROOM, 2000, 0.1
        )

    images = jax.device_get(add_clutter(KEY))
    paths, gains = np.linalg.norm(images.positions[7:], axis=1), images.gains[0, 7:, 0]
    assert paths.min() >= 2
    assert 0.05 < np.abs(gains).max() < 0.4
    paths, gains = paths[100:], gains[100:]
    assert gains[paths < 10].std() > 2 * gains[paths > 20].std() > 0
    assert np.abs((images.positions[107:] / paths[:, None]).mean(axis=0)).max() < 0.05


def test_a_loudspeaker_is_a_butterworth_band_with_resonances():
    impulse, band = signal.unit_impulse((1, 2400), (0, 0)), np.array([200.0, 12_000.0])
    apply_driver = jax.jit(
        lambda level: sim.colour_loudspeaker(impulse, FS, band, jnp.array([[3000, 2, level]]))
    )
    sections = [
        signal.butter(2, f, k, fs=FS, output="sos")
        for f, k in zip(band, ("high", "low"), strict=True)
    ]
    np.testing.assert_allclose(
        apply_driver(0.0), signal.sosfilt(np.vstack(sections), impulse), atol=1e-4
    )
    boost_db = to_db(
        np.fft.rfft(apply_driver(6.0)[0])[1:-1] / np.fft.rfft(apply_driver(0.0)[0])[1:-1]
    )
    assert (boost_db[:800].argmax() + 1, boost_db[:800].max()) == (
        3000 / 20,
        pytest.approx(6, abs=0.01),
    )


def test_gain_placement_and_noise_have_the_requested_magnitude():
    ones = np.ones((2, 5000))
    scaled = sim.apply_gains(ones, np.array([0.0, 20.0]), np.array([1.0, -1.0]))
    np.testing.assert_allclose(scaled[:, 0], [1, -10], rtol=1e-5)
    assert sim.misplace(KEY, np.zeros((3000, 3)), 0.002).std() == pytest.approx(0.002, rel=0.05)
    assert sim.add_noise(KEY, 3 * ones, 40.0).std() == pytest.approx(0.03, rel=0.05)


def test_recordings_sample_effects_per_room_and_mix_in_ideal_ones():
    effects = replace(rgi.Effects(), latency=(0.002, 0.004), furniture=(1, 1), ideal=0.3)
    options = {"order": 1, "duration": 0.025, "cutoff_hz": 20_000.0}
    rooms = jax.tree.map(lambda field: np.tile(field, (40, 1)), ROOM)
    rirs = np.asarray(sim.simulate_recording(KEY, rooms, FS, ARRAY, effects, **options))
    np.testing.assert_array_equal(
        rirs, sim.simulate_recording(KEY, rooms, FS, ARRAY, effects, **options)
    )
    ideal = np.abs(rirs - rgi.simulate(ROOM, FS, ARRAY, **options)).max(axis=(1, 2)) < 1e-3
    assert 4 <= ideal.sum() <= 22

    with_effects = rirs[~ideal, 2]
    peaks = np.abs(with_effects[:, :500]).argmax(axis=1)
    latencies = peaks / FS - 2 / 343
    assert 0.0019 < latencies.min() < latencies.max() - 0.001 < 0.0031
    assert set(np.sign(with_effects[np.arange(len(with_effects)), peaks])) == {-1, 1}
    snr = to_db(np.abs(rirs[~ideal]).max(axis=(1, 2)) / with_effects[:, :250].std(axis=1))
    assert 48 < snr.min() < snr.max() < 72


@pytest.mark.parametrize("fields", [{"snr_db": (70, 50)}, {"ideal": 2}, {"low_edge_hz": (0, 100)}])
def test_invalid_effects_are_rejected(fields):
    with pytest.raises(rgi.InputError, match=next(iter(fields))):
        rgi.Effects(**fields)
