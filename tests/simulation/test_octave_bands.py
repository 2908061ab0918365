"""Octave-band absorption: shapes, spectra, gradients, and agreement with pyroomacoustics."""

import jax
import numpy as np
import pyroomacoustics as pra
import pytest
from scipy import signal
from scipy.spatial import KDTree

import rgi_jax as rgi
from rgi_jax import simulation as sim
from rgi_jax.geometry import OCTAVE_BANDS_HZ, compute_first_order_images
from rgi_jax.simulation.validation import validate_rooms

FS, ORDER, SAMPLE_COUNT = 16_000, 2, 1280
CENTRES_HZ = OCTAVE_BANDS_HZ[:7]
ARRAY = rgi.LinearArray.uniform(3, 0.2)
# Plasterboard, glass, curtains, brick, carpet and ceiling tiles.
ABSORPTION = np.array([
    [0.29, 0.10, 0.05, 0.04, 0.07, 0.09, 0.09],
    [0.35, 0.25, 0.18, 0.12, 0.07, 0.04, 0.04],
    [0.07, 0.31, 0.49, 0.75, 0.70, 0.60, 0.60],
    [0.03, 0.03, 0.03, 0.04, 0.05, 0.07, 0.07],
    [0.02, 0.06, 0.14, 0.37, 0.60, 0.65, 0.70],
    [0.50, 0.70, 0.60, 0.70, 0.70, 0.50, 0.40],
])  # fmt: skip
ROOM = rgi.Room(
    distances=np.array([0.6, 1.9, 3.4, 1.4, 0.95, 1.6]),
    tilts=np.radians([4.0, -6.0, 3.0, 8.0]),
    microphone=np.array([0.5, 1.9, 0.2]),
    absorption=ABSORPTION,
)


@jax.jit
def simulate_rirs(absorption):
    room = ROOM._replace(absorption=absorption)
    return rgi.simulate(room, FS, ARRAY, order=ORDER, duration=SAMPLE_COUNT / FS)


@pytest.fixture(scope="module")
def reference():
    """`ROOM` in pyroomacoustics, with its floor at z = 0 and its responses computed."""
    materials = [
        pra.Material({"coeffs": list(row), "center_freqs": list(CENTRES_HZ)}) for row in ABSORPTION
    ]
    model = pra.Room.from_corners(ROOM.corners.T, fs=FS, max_order=ORDER, materials=materials[:4])
    model.extrude(ROOM.height, materials={"floor": materials[4], "ceiling": materials[5]})
    model.set_sound_speed(343.0)
    offset = np.array([0, 0, ROOM.distances[4]])
    model.add_source(ROOM.microphone + offset).add_microphone_array((ARRAY.elements + offset).T)
    high_pass = pra.constants.get("rir_hpf_enable")
    pra.constants.set("rir_hpf_enable", False)
    try:
        model.compute_rir()
    finally:
        pra.constants.set("rir_hpf_enable", high_pass)
    return model


def test_gains_equal_pyroomacoustics_in_every_band(reference):
    positions, gains, _ = jax.device_get(jax.jit(lambda: sim.trace(ROOM, ARRAY.elements, ORDER))())
    source = reference.sources[0]
    rows = np.column_stack([source.images.T - [0, 0, ROOM.distances[4]], source.damping.T])
    for channel_gains, is_visible in zip(gains, reference.visibility[0], strict=True):
        actual = np.hstack([positions, channel_gains])[channel_gains[:, 0] > 0]
        distances, indices = KDTree(actual).query(rows[np.asarray(is_visible, bool)])
        assert sorted(indices) == list(range(len(actual)))
        assert distances.max() < 1e-4


def test_responses_match_pyroomacoustics(reference):
    delay = pra.constants.get("frac_delay_length") // 2
    padded = [np.pad(rir, (0, SAMPLE_COUNT))[delay:][:SAMPLE_COUNT] for (rir,) in reference.rir]
    pair = np.stack([simulate_rirs(ABSORPTION), padded])
    # The two simulators' interpolation filters differ near DC and the Nyquist frequency.
    passband = signal.butter(4, [90, 6500], "band", fs=FS, output="sos")
    actual, expected = signal.sosfiltfilt(passband, pair)
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    for centre_hz in CENTRES_HZ[:6]:
        edges_hz = centre_hz * np.sqrt([0.5, 2])
        band = signal.sosfilt(signal.butter(4, edges_hz, "band", fs=FS, output="sos"), pair)
        actual_db, expected_db = 10 * np.log10((band**2).sum(axis=-1))
        np.testing.assert_allclose(actual_db, expected_db, atol=0.15)


def test_equal_bands_give_the_broadband_responses():
    broadband = ABSORPTION[:, 2]
    actual = simulate_rirs(np.tile(broadband[:, None], 7))
    # The B-spline renderer's aliases are 65 dB below the peak.
    np.testing.assert_allclose(actual, simulate_rirs(broadband), atol=1e-3 * actual.max())


def test_a_reflection_has_the_tabulated_magnitude_at_the_band_centres():
    only_front = np.ones((6, 7))
    only_front[2] = ABSORPTION[2]
    echo = (simulate_rirs(only_front) - simulate_rirs(np.ones((6, 7))))[1]
    path_length = np.linalg.norm(compute_first_order_images(ROOM)[2])
    magnitudes = np.abs(np.fft.rfft(echo))[np.array(CENTRES_HZ[:6]) * SAMPLE_COUNT // FS]
    np.testing.assert_allclose(magnitudes * path_length, np.sqrt(1 - ABSORPTION[2, :6]), atol=0.01)


def test_gradients_match_finite_differences_in_every_band():
    weights = np.random.default_rng(0).normal(size=(3, SAMPLE_COUNT))

    def compute_loss(absorption):
        return (simulate_rirs(absorption) * weights).sum()

    gradient = np.asarray(jax.jit(jax.grad(compute_loss))(ABSORPTION))
    differences = [
        (compute_loss(ABSORPTION + offset) - compute_loss(ABSORPTION - offset)) / 0.02
        for offset in 0.01 * np.eye(42).reshape(42, 6, 7)
    ]
    assert np.abs(gradient).max(axis=0).min() > 1e-3
    np.testing.assert_allclose(gradient.ravel(), differences, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(
    ("batch_shape", "absorption_shape", "expected"),
    [
        ((), (6, 7), (6, 7)),
        ((), (6, 6), (6, 6)),  # one room with six bands
        ((), (5, 6), (5, 6)),  # five broadband rooms
        ((6,), (6, 6), (6, 6)),  # six broadband rooms
        ((6,), (6, 6, 6), (6, 6, 6)),
        ((4,), (6, 6), (4, 6, 6)),
        ((2, 6), (2, 6, 6), (2, 6, 6)),
    ],
)
def test_the_band_axis_is_distinguished_from_batch_axes(batch_shape, absorption_shape, expected):
    distances = np.broadcast_to(ROOM.distances, (*batch_shape, 6))
    room = ROOM._replace(distances=distances, absorption=np.full(absorption_shape, 0.2))
    rooms = validate_rooms(room, ARRAY)
    assert rooms.absorption.shape == expected
    assert rooms.batch_shape == ((5,) if absorption_shape == (5, 6) else batch_shape)


def test_a_polygon_room_keeps_its_bands():
    assert validate_rooms(ROOM.polygon, ARRAY).unpadded().absorption.shape == (6, 7)


@pytest.mark.parametrize(
    ("absorption", "cause"),
    [
        (np.full((6, 9), 0.2), r"1 to 8 octave bands, not shape \(6, 9\)"),
        (np.full((5, 7), 0.2), r"\(\.\.\., 6, bands\), not \(5, 7\)"),
        (np.where(ABSORPTION == 0.75, 1.5, ABSORPTION), "is 1.5 for the front wall"),
    ],
)
def test_invalid_bands_are_rejected(absorption, cause):
    with pytest.raises(rgi.InputError, match=cause):
        rgi.simulate(ROOM._replace(absorption=absorption), FS, ARRAY)


def test_three_band_functions_reject_octave_bands():
    with pytest.raises(rgi.InputError, match="Use simulate"):
        rgi.simulate_recording(jax.random.key(0), ROOM, FS, ARRAY)
    images = sim.Images(np.ones((1, 3)), np.ones((3, 1, 7)), np.zeros((1, 6), int))
    with pytest.raises(rgi.InputError, match="Use render_octave_bands"):
        sim.render(images, ARRAY.elements, FS, 100)
