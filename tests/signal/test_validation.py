"""Invalid responses are rejected with every plausible cause, and valid ones are accepted."""

import numpy as np
import pytest
from scipy import signal, special

from rgi_jax.errors import InputError
from rgi_jax.geometry.arrays import LinearArray, SpatialArray
from rgi_jax.signal.preprocessing.layout import validate_elements
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from tests.signal.shoebox import (
    CAGE,
    FS,
    LINE,
    RING,
    delay_channels,
    make_ring,
    make_sphere,
    simulate_responses,
)

SHORT = LinearArray.uniform(6, 0.04)


@pytest.fixture(scope="module")
def line_rirs():
    return simulate_responses()


def create_rng():
    return np.random.default_rng(0)


def assert_rejected(cause, *arguments, **options):
    with pytest.raises(InputError, match=cause) as error:
        preprocess_recording(*arguments, **options)
    assert "\n" not in str(error.value)


def convolve_with_music(rirs):
    """Convolve `rirs` with a sequence of decaying tones."""
    time = np.arange(FS // 4) / FS
    notes = [np.sin(2 * np.pi * hz * time) * np.exp(-14 * time) for hz in (330, 392, 440, 523) * 2]
    return signal.fftconvolve(rirs, np.concatenate(notes)[None], axes=1)


def add_random_latencies(rirs, max_samples):
    return delay_channels(
        np.pad(rirs, ((0, 0), (0, max_samples))), create_rng().integers(0, max_samples, len(rirs))
    )


def remove_direct_sound(rirs):
    return rirs * ((np.arange(13) > 4)[:, None] | (np.arange(4800) > 450))


def encode_pcm16(rirs, gain=1.0):
    return (gain * 32768 * rirs / np.abs(rirs).max()).round().clip(-32768, 32767).astype(np.int16)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (np.zeros_like, "silent"),
        (lambda rirs: np.where(np.arange(4800) == 900, np.nan, rirs), "non-finite"),
        (lambda rirs: create_rng().normal(size=rirs.shape), "noise"),
        (convolve_with_music, "not impulse responses"),
        (lambda rirs: np.tile(np.pad(rirs, ((0, 0), (0, FS // 2))), 4), "not impulse responses"),
        (lambda rirs: np.tile(rirs[0], (13, 1)), "identical"),
        (lambda rirs: create_rng().permutation(rirs), "shuffled.*positions are wrong.*direct path"),
        (lambda rirs: add_random_latencies(rirs, 900), "latency differs.*mixed"),
        (lambda rirs: add_random_latencies(rirs, 40_000), "latency differs.*mixed"),
        (lambda rirs: np.r_[rirs[:10], np.eye(3, 4800, 2)], "loopback.*--skip-channels"),
        (remove_direct_sound, "blocks the direct path"),
        (lambda rirs: rirs[:2], "2 channels"),
        (lambda rirs: rirs[:8], "8 channels but 13"),
        (lambda rirs: rirs * (np.arange(13) < 3)[:, None], "only 3"),
        (lambda rirs: rirs.T, r"\(channels, samples\)"),
        (lambda rirs: rirs[0], r"\(channels, samples\)"),
        (lambda rirs: [*rirs[1:], rirs[0, 1:]], "differ in length"),
        (lambda rirs: rirs[:, :100], "last"),
        (lambda rirs: np.zeros((13, 120 * FS + 1), np.int8), r"120\.00002\d* s"),
        (lambda rirs: rirs.clip(-0.15, 0.15), "clipped"),
        (lambda rirs: rirs.clip(-0.03, 0.03) * create_rng().uniform(0.5, 2, (13, 1)), "clipped"),
        (lambda rirs: encode_pcm16(rirs, 10), "clipped"),
        (lambda rirs: encode_pcm16(rirs, 1000), "clipped"),
    ],
)
def test_invalid_responses_are_rejected(line_rirs, corrupt, cause):
    assert_rejected(cause, corrupt(line_rirs), FS, LINE)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (LinearArray.uniform(13, 6), "centimetres"),
        (LinearArray.uniform(13, 0.006), "spacing.*blocks the direct path"),
        (LinearArray.uniform(13, 0.0), "same position"),
        (LinearArray.uniform(13, 0.001), "0.012 m across, but 0.04 m"),
        (LinearArray(LINE.elements), r"\(13, 3\).*SpatialArray"),
        (SpatialArray(LINE.positions), r"\(13,\).*LinearArray"),
        (SpatialArray(LINE.elements.T), "Transpose"),
        (SpatialArray(LINE.elements[:, :2]), "zeros for z"),
        (SpatialArray(LINE.elements[:9]), "13 channels but 9"),
        (SpatialArray(1000 * LINE.elements), "millimetres"),
        (SpatialArray(LINE.elements * np.nan), "finite"),
    ],
)
def test_invalid_positions_are_rejected(line_rirs, array, cause):
    assert_rejected(cause, line_rirs, FS, array)


def test_positions_without_an_array_type_are_rejected():
    with pytest.raises(InputError, match="positions are needed"):
        validate_elements(LINE.positions, 13)


def test_ring_in_centimetres_is_distinguished_from_a_large_ring():
    large = SpatialArray(make_ring(8, 2.3))
    large_rirs = simulate_responses(large, np.array([0.02, 0.01, 0.3]))
    assert preprocess_recording(large_rirs, FS, large).direct.arrival < 3.5
    small = SpatialArray(make_ring(8, 0.04))
    assert_rejected(
        "centimetres", simulate_responses(small), FS, SpatialArray(100 * small.positions)
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"latency": 5}, "in seconds"),
        ({"latency": 0.005}, "at odds"),
        ({"latency": float("nan")}, "latency"),
        ({"distance": 230.0}, "in metres"),
        ({"distance": float("nan")}, "distance"),
    ],
)
def test_invalid_latency_or_distance_is_rejected(line_rirs, options, cause):
    assert_rejected(cause, line_rirs, FS, LINE, **options)


@pytest.mark.parametrize(
    ("array", "source"),
    [
        (LINE, [0.9, 2.1, 0.4]),
        (LINE, [0, 1.5, 0.2]),
        (SHORT, [1.5, 2, 0.2]),
        (RING, [0.9, 2.1, 0.4]),
        (CAGE, [0.9, 2.1, 0.4]),
    ],
    ids=["line", "broadside", "short", "ring", "cage"],
)
@pytest.mark.parametrize("whole_samples", [True, False])
def test_peak_aligned_channels_are_rejected(array, source, whole_samples):
    rirs = simulate_responses(array, np.array(source))
    delays = np.linalg.norm(array.elements - source, axis=1) / 343 * FS
    rirs = delay_channels(rirs, 60 - (delays.round() if whole_samples else delays))
    assert_rejected("aligned to its own peak, or that sound", rirs, FS, array)


@pytest.mark.parametrize("array", [SHORT, LINE])
@pytest.mark.parametrize("distance", [4.0, 12.0])
@pytest.mark.parametrize("fs", [16_000, FS])
def test_distant_broadside_source_is_not_rejected_as_peak_aligned(array, distance, fs):
    position_errors = create_rng().normal(0, 5e-4, (array.channels, 3))
    size = np.array([6.1, distance + 4, 3.1])
    rirs = simulate_responses(array, np.array([0, distance, 0.1]), fs, position_errors, size)
    assert abs(preprocess_recording(rirs, fs, array).direct.cosine) < 0.02


@pytest.mark.parametrize(
    ("encode", "fs"),
    [
        (encode_pcm16, FS),
        (lambda rirs: encode_pcm16(rirs / np.abs(rirs).max(axis=1, keepdims=True)), FS),
        (lambda rirs: encode_pcm16(signal.resample_poly(rirs, 8, 1, axis=1), 0.003), 8 * FS),
        (lambda rirs: (encode_pcm16(rirs) // 256 + 128).astype(np.uint8), FS),
        (lambda rirs: np.where(rirs > 0.1, rirs, 0), FS),
    ],
    ids=[
        "full scale",
        "each at full scale",
        "low level and oversampled",
        "8 bits",
        "never negative",
    ],
)
def test_unclipped_encodings_are_accepted(line_rirs, encode, fs):
    assert preprocess_recording(encode(line_rirs), fs, LINE).excluded_channels == ()


def test_peak_midway_between_samples_is_not_rejected_as_clipped():
    source = np.array([0, 0, np.sqrt((200.5 * 343 / FS) ** 2 - 0.1**2)])
    assert preprocess_recording(simulate_responses(RING, source), FS, RING).excluded_channels == ()


@pytest.mark.parametrize(
    "array",
    [LinearArray.uniform(5, 0.01), SpatialArray(make_ring(4, 0.02).astype(np.float32))],
    ids=["line", "ring"],
)
def test_array_of_the_documented_minimum_size_is_accepted(array):
    recording = preprocess_recording(simulate_responses(array), FS, array)
    assert recording.excluded_channels == ()
    assert abs(recording.direct.direction[0] - 0.39) < 0.03


def test_missing_direct_path_is_named_as_a_cause():
    rng = np.random.default_rng(0)
    times, cosines = rng.uniform(400, 4700, 2000), rng.uniform(-1, 1, 2000)
    amplitudes = rng.normal(size=2000) * np.exp(-times / 1500)
    indices = np.rint(times + np.outer(LINE.x, cosines) / 343 * FS).astype(int)
    diffuse_field = np.array([np.bincount(row, amplitudes, 4800) for row in indices])
    assert_rejected("blocks the direct path", diffuse_field, FS, LINE)


def simulate_rigid_sphere(elements, direction, sample_count=1024):
    """Return the pressure of a plane wave on a rigid sphere, from the scattering series."""
    radius, orders = np.linalg.norm(elements[0]), np.arange(25)[:, None]
    frequencies = np.fft.rfftfreq(sample_count, 1 / FS)[1:]
    x = 2 * np.pi * frequencies / 343 * radius
    hankel_slopes = special.spherical_jn(orders, x, True) - 1j * special.spherical_yn(
        orders, x, True
    )
    modes = (2 * orders + 1) * 1j ** (orders - 1) / (x**2 * hankel_slopes)
    spectra = special.eval_legendre(orders.T, (elements @ direction / radius)[:, None]) @ modes
    spectra *= np.exp(-2j * np.pi * frequencies * 0.007 - (frequencies / 16_000) ** 8)
    return np.fft.irfft(np.pad(spectra, ((0, 0), (1, 0))))


def test_rigid_sphere_is_named_as_a_cause():
    elements, messages = make_sphere(8, 0.04), []
    for direction in make_sphere(12, 1.0):
        try:
            preprocess_recording(
                simulate_rigid_sphere(elements, direction), FS, SpatialArray(elements)
            )
        except InputError as error:
            messages.append(str(error))
    assert any("spacing" in message for message in messages)
    assert all("rigid sphere" in message for message in messages)
