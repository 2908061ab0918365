"""The estimate is invariant to the imperfections of real equipment."""

import numpy as np
import pytest
from scipy.signal import resample_poly

import rgi_jax as rgi
from rgi_jax.inference import resolve_speed
from tests.rooms import (
    ARRAY,
    FS,
    ROOM,
    assert_calibrated,
    assert_near,
    assert_near_and_reliable,
    get_reliable_mask,
    infer,
    simulate_ideal,
)


@pytest.mark.parametrize(
    ("seed", "delay"),
    [
        (0, -250),
        (1, 0),
        pytest.param(
            2,
            731,
            marks=pytest.mark.xfail(
                strict=True, reason="a trend in the skew turns walls 0.7 degrees"
            ),
        ),
        (3, FS),
    ],
)
def test_gain_polarity_skew_offset_and_latency_change_nothing(soundbar, seed, delay):
    rng = np.random.default_rng(seed)
    rirs = np.pad(soundbar, ((0, 0), (max(delay, 0), 0)))[:, max(-delay, 0) :]
    rirs = np.array([np.roll(channel, rng.integers(3)) for channel in rirs])
    rirs *= rng.choice([-1, 1], (13, 1)) * 10 ** rng.uniform(-0.3, 0.3, (13, 1))
    result = infer(10 ** rng.uniform(-6, 6) * (rirs + 0.1))
    assert_near_and_reliable(result, metres=0.02, degrees=0.5)
    assert result.latency == pytest.approx(delay / FS, abs=1e-4)


def test_latency_can_be_fixed(soundbar):
    result = infer(np.pad(soundbar, ((0, 0), (480, 0))), latency=0.01)
    assert_near_and_reliable(result)
    assert result.latency == 0.01


@pytest.mark.parametrize("method", ["hybrid", "crnn"])
@pytest.mark.parametrize(("channel", "level"), [(0, 0.0), (5, 0.02)])
def test_dead_channel_is_reported_and_excluded(soundbar, method, channel, level):
    rirs = soundbar.copy()
    rirs[channel] = level * np.random.default_rng(0).normal(size=rirs.shape[1])
    result = infer(rirs, method=method)
    assert any(f"Channel {channel} " in note for note in result.notes)
    np.testing.assert_allclose(result.microphone, ROOM.microphone, atol=0.025)
    assert_calibrated(result, min_reliable=6 if method == "hybrid" else 0)
    assert get_reliable_mask(result).all() == (method == "hybrid")


@pytest.mark.parametrize(
    "fs",
    [
        pytest.param(
            8_000,
            marks=pytest.mark.xfail(strict=True, reason="no wall is reliable at a 4 kHz bandwidth"),
        ),
        16_000,
        44_100,
        192_000,
    ],
)
def test_any_rate(soundbar, fs):
    result = infer(resample_poly(soundbar, fs, FS, axis=1), fs=fs)
    assert_calibrated(result, min_reliable=3 if fs == 8_000 else 6)


def test_element_positions_may_be_unsorted(clean):
    order = np.random.default_rng(0).permutation(13)
    assert_near_and_reliable(infer(clean[order], rgi.LinearArray(ARRAY.positions[order])))


def test_reversed_channels_mirror_the_room(clean):
    swap = [0, 3, 2, 1]
    mirrored = ROOM._replace(distances=ROOM.distances[[*swap, 4, 5]], tilts=-ROOM.tilts[swap])
    assert_near_and_reliable(infer(clean[::-1]), mirrored)


@pytest.mark.parametrize("option", [{"speed_of_sound": 350.5}, {"temperature": 30.3}])
def test_speed_of_sound_can_be_specified(option):
    result = infer(simulate_ideal(speed_of_sound=350.5), **option)
    assert_near_and_reliable(result)
    assert result.notes == ()


@pytest.mark.parametrize(("celsius", "speed"), [(0, 331.6), (20, 344.0), (30, 350.3)])
def test_speed_of_sound_assumes_50_percent_humidity(celsius, speed):
    """The speeds are by Cramer's formula (JASA 93, 1993), at sea level."""
    assert resolve_speed(None, celsius) == pytest.approx(speed, abs=0.25)


def test_speed_of_sound_is_estimated_with_spacing_uncertainty(clean):
    result = infer(simulate_ideal(speed_of_sound=349.0))
    assert result.speed_of_sound == pytest.approx(349.0, abs=0.3)
    assert_near(result)
    assert "28 degrees" in result.notes[0]
    assert get_reliable_mask(result)[ROOM.distances < 2].all()
    assert_calibrated(infer(clean, rgi.LinearArray.uniform(13, 0.059)), min_reliable=0)


def test_crosstalk_is_not_detected_as_direct_sound(clean):
    assert_near_and_reliable(infer(clean + 0.2 * clean.max() * (np.arange(4800) == 20)))


def test_sample_rate_may_be_a_matlab_scalar(clean, unchecked):
    assert_near_and_reliable(infer(clean, fs=np.array([[FS]], np.uint16)))


def test_integer_samples_are_accepted(soundbar):
    assert_near_and_reliable(infer((soundbar / np.abs(soundbar).max() * 32767).astype(np.int16)))


@pytest.mark.parametrize("samples", [330, 400, 700])
def test_truncated_response_is_calibrated(clean, samples):
    assert_calibrated(infer(clean[:, :samples]), min_reliable=0)
