"""Preprocessing locates the source for any array, and removes the equipment's effects."""

import numpy as np
import pytest
from scipy import signal

from rgi_jax.geometry.arrays import LinearArray, SpatialArray
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from tests.signal.shoebox import (
    CAGE,
    FS,
    LATENCY,
    LINE,
    RING,
    SOURCE,
    SPEED,
    compute_min_correlation,
    delay_channels,
    get_source_position,
    make_ring,
    make_sphere,
    simulate_responses,
)

DISTANCE = np.linalg.norm(SOURCE)
SPREAD = SpatialArray(np.random.default_rng(0).uniform(-1, 1, (9, 3)) * [2.2, 2.0, 1.0])
STEPPED = np.array(LINE.elements[::2]) + np.outer([1, 0, 0, 0, 0, 0, 1], [0, -0.04, 0.04])
PROBE = SpatialArray(np.r_[0.05 * np.eye(3), -0.05 * np.eye(3), np.zeros((1, 3))])


@pytest.fixture(scope="module")
def line_rirs():
    return simulate_responses()


@pytest.fixture(scope="module")
def reference(line_rirs):
    return preprocess_recording(line_rirs, FS, LINE, latency=LATENCY / FS)


def assert_direct_sound_is_normalised(recording):
    """Assert that each channel peaks at its source distance, with the inverse as amplitude."""
    paths = np.linalg.norm(recording.elements - get_source_position(recording), axis=1)
    indices = np.rint(paths / recording.step).astype(int)[:, None] + np.arange(-8, 9)
    pulses = np.take_along_axis(recording.rirs, indices, axis=1)
    assert np.abs(pulses.argmax(axis=1) - 8).max() <= 1
    assert np.median(pulses.max(axis=1) * paths) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("array", "source", "rank", "fs"),
    [
        (RING, SOURCE, 2, FS),
        (RING, [0, 0, 1.5], 2, FS),
        (RING, [1.5, -1, 0], 2, FS),
        (CAGE, SOURCE * [1, 1, -1], 3, FS),
        (SpatialArray(STEPPED), SOURCE, 2, FS),
        (SpatialArray(make_ring(8, 0.2)[:, [0, 2, 1]]), SOURCE, 2, FS),
        (SpatialArray(0.05 * np.r_[np.eye(3), np.zeros((1, 3))]), SOURCE, 3, FS),
        (SpatialArray(make_sphere(32, 0.042)), SOURCE, 3, 16_000),
        (SPREAD, [0.3, -0.4, 0.2], 3, FS),
        (SpatialArray(make_sphere(10, 1.1)), [0.01, 0.02, 0], 3, FS),
        (LinearArray(np.array([0, 0.2, 0.4, 0.6])), [0.9, 2.1, 0], 1, FS),
        (LinearArray.uniform(256, 0.01), [0.9, 2.1, 0], 1, 16_000),
    ],
    ids=[
        "ring", "above a ring", "beside a ring", "cage", "stepped line", "panel", "tetrahedron",
        "sphere", "among the elements", "at the centre", "4 channels", "256 channels",
    ],
)  # fmt: skip
def test_source_is_located_for_any_array(array, source, rank, fs):
    rirs = simulate_responses(array, np.array(source), fs)
    for latency in (None, LATENCY / fs):
        recording = preprocess_recording(rirs, fs, array, latency=latency)
        assert (recording.rank, recording.excluded_channels) == (rank, ())
        np.testing.assert_allclose(recording.elements, array.elements)
        assert_direct_sound_is_normalised(recording)
        error = recording.direct.curvature - 1 / np.linalg.norm(source)
        assert abs(error) < 3 * recording.direct.curvature_std
    # A planar array resolves the elevation of a source in its plane poorly.
    np.testing.assert_allclose(
        get_source_position(recording), source, atol=0.15 if rank == 2 else 0.02
    )


def test_line_frame_is_invariant_to_channel_order(line_rirs, reference):
    order = np.random.default_rng(0).permutation(13)
    array = LinearArray(LINE.positions[order] + 3)
    recording = preprocess_recording(line_rirs[order], FS, array, latency=LATENCY / FS)
    np.testing.assert_array_equal(recording.axes, np.eye(3))
    np.testing.assert_array_equal(order[recording.channels], np.arange(13))
    np.testing.assert_allclose(recording.array_x, LINE.x, atol=1e-12)
    np.testing.assert_allclose(
        get_source_position(recording), [0.9, np.hypot(2.1, 0.4), 0], atol=2e-3
    )
    assert recording.direct.cosine == pytest.approx(0.9 / DISTANCE, abs=1e-3)
    assert compute_min_correlation(recording, reference) > 0.999


@pytest.mark.parametrize("degrees", [0, 70, 180, 250])
def test_horizontal_line_is_equivariant_to_rotation(line_rirs, reference, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    axes = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    recording = preprocess_recording(
        line_rirs, FS, SpatialArray(LINE.elements @ axes + 5), latency=LATENCY / FS
    )
    np.testing.assert_allclose(recording.axes, axes, atol=1e-9)
    np.testing.assert_allclose(
        get_source_position(recording), get_source_position(reference) @ axes, atol=1e-4
    )
    assert compute_min_correlation(recording, reference) > 0.999


@pytest.mark.parametrize("seed", range(4))
def test_gain_polarity_skew_offset_and_latency_are_removed(line_rirs, reference, seed):
    rng = np.random.default_rng(seed)
    delay = int(rng.integers(FS))
    rirs = delay_channels(np.pad(line_rirs, ((0, 0), (delay, 0))), np.arange(13) % 2 - 0.5)
    rirs *= rng.choice([-1, 1], (13, 1)) * 10 ** rng.uniform(-0.3, 0.3, (13, 1))
    rirs = 10 ** rng.uniform(-6, 6) * (rirs + 0.1)
    assert (
        compute_min_correlation(
            preprocess_recording(rirs, FS, LINE, latency=(LATENCY + delay) / FS), reference
        )
        > 0.95
    )


def test_position_errors_are_not_removed_as_skew():
    array = LinearArray.uniform(16, 0.04)
    position_errors = np.outer(np.random.default_rng(0).normal(0, 0.003, 16), [1, 0, 0])
    source = np.array([1.8, 1.2, 0.0])
    rirs = simulate_responses(array, source, position_errors=position_errors)
    with_true_positions = preprocess_recording(
        rirs, FS, SpatialArray(array.elements + position_errors), latency=LATENCY / FS
    )
    with_nominal_positions = preprocess_recording(rirs, FS, array, latency=LATENCY / FS)
    assert with_nominal_positions.direct.scatter > 0.0015
    np.testing.assert_allclose(
        with_nominal_positions.rirs[:, :5000], with_true_positions.rirs[:, :5000], atol=0.03
    )


def test_wrong_initial_latency_does_not_distort_reflections(line_rirs, reference):
    recording = preprocess_recording(
        line_rirs, FS, LINE, guess=LATENCY / FS - 1200 * reference.step / SPEED
    )
    assert recording.direct.arrival > DISTANCE + 2
    a, b = recording.rirs[:, 1200:9000], reference.rirs[:, :7800]
    assert ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min() > 0.99


@pytest.mark.parametrize("fs", [16_000, FS])
@pytest.mark.parametrize("wall_distance", [0.015, 0.04])
def test_curvature_std_covers_the_bias_from_a_close_wall(wall_distance, fs):
    direct = preprocess_recording(
        simulate_responses(fs=fs, origin=np.array([2.7, wall_distance, 1.3])), fs, LINE
    ).direct
    assert abs(direct.curvature - 1 / DISTANCE) < min(0.03, 3 * direct.curvature_std)
    assert direct.cosine == pytest.approx(0.9 / DISTANCE, abs=0.005)


@pytest.mark.parametrize("band", [(100, 3000), (2000, 6000)])
def test_narrowband_pulse_causes_no_cycle_slip(band):
    taps = signal.firwin(201, band, pass_zero=False, fs=FS)
    recording = preprocess_recording(
        signal.fftconvolve(simulate_responses(CAGE), taps[None], axes=1), FS, CAGE
    )
    assert recording.excluded_channels == ()
    assert recording.direct.scatter < 0.002


def test_endfire_source_is_accepted_with_a_scale_error():
    array = LinearArray(np.array([0, 0.04, 0.09, 0.155, 0.255]))
    rirs = simulate_responses(array, np.array([1.5, 0.1, 0]), position_errors=0.05 * array.elements)
    assert preprocess_recording(rirs, FS, array).direct.cosine > 0.99


@pytest.mark.parametrize(
    "replacement",
    [np.zeros(4800), np.random.default_rng(0).normal(0, 0.02, 4800), 30 * np.eye(1, 4800, 3)[0]],
    ids=["silent", "noise", "loopback"],
)
@pytest.mark.parametrize("channel", [0, 5])
def test_invalid_channel_is_excluded_without_moving_the_origin(
    line_rirs, reference, channel, replacement
):
    rirs = line_rirs.copy()
    rirs[channel] = replacement
    recording = preprocess_recording(rirs, FS, LINE, latency=LATENCY / FS)
    assert recording.excluded_channels == (channel,)
    np.testing.assert_array_equal(recording.elements, np.delete(LINE.elements, channel, axis=0))
    np.testing.assert_allclose(
        get_source_position(recording), get_source_position(reference), atol=0.003
    )


def test_small_array_uses_measured_distance_zero_latency_or_the_prior():
    rirs = simulate_responses(
        PROBE, position_errors=np.random.default_rng(0).normal(0, 0.0015, (7, 3))
    )
    delayed_rirs = np.pad(rirs, ((0, 0), (FS // 2, 0)))
    assert 1.5 < preprocess_recording(delayed_rirs, FS, PROBE).direct.arrival < 3.5
    assert preprocess_recording(rirs[:, LATENCY:], FS, PROBE).latency == 0
    with_distance = preprocess_recording(delayed_rirs, FS, PROBE, distance=1.7)
    assert with_distance.direct.arrival == pytest.approx(1.7, abs=0.005)
    assert not with_distance.is_latency_fixed


def test_measured_distance_that_contradicts_the_wavefront_is_ignored(line_rirs):
    assert preprocess_recording(line_rirs, FS, LINE, distance=5.0).direct.arrival == pytest.approx(
        DISTANCE, abs=0.05
    )


@pytest.mark.parametrize("padding", [0, FS])
@pytest.mark.parametrize("before_end", [-10, 5, 100, 1500])
def test_circular_response_is_unwrapped(line_rirs, reference, before_end, padding):
    shift = round(DISTANCE / SPEED * FS) + LATENCY + before_end
    rirs = np.roll(np.pad(line_rirs, ((0, 0), (0, padding))), -shift, axis=1)
    latency = (LATENCY - shift) / FS
    assert preprocess_recording(rirs, FS, LINE).latency == pytest.approx(latency, abs=1e-4)
    assert (
        compute_min_correlation(preprocess_recording(rirs, FS, LINE, latency=latency), reference)
        > 0.99
    )


def test_delayed_and_truncated_response_is_not_unwrapped(line_rirs):
    rirs = np.pad(line_rirs[:, :1200], ((0, 0), (9000, 0)))
    rirs = rirs + np.random.default_rng(0).normal(0, 1e-3, rirs.shape)
    assert preprocess_recording(rirs, FS, LINE).latency == pytest.approx(
        (9000 + LATENCY) / FS, abs=3e-4
    )


def test_crosstalk_is_not_detected_as_the_direct_sound(line_rirs):
    rirs = line_rirs + 0.2 * line_rirs.max() * (np.arange(4800) == 20)
    assert preprocess_recording(rirs, FS, LINE).direct.arrival == pytest.approx(DISTANCE, abs=0.05)


def test_reverberation_that_fills_the_file_is_not_classified_as_noise(line_rirs):
    tail = np.random.default_rng(0).normal(0, 0.1, line_rirs.shape) * (np.arange(4800) > 600)
    assert preprocess_recording(line_rirs + tail, FS, LINE).excluded_channels == ()


@pytest.mark.parametrize("distortion", ["precursor", "weak direct sound"])
def test_false_onsets_are_retried_with_another_threshold(line_rirs, reference, distortion):
    rirs = line_rirs.copy()
    if distortion == "precursor":
        rirs[3:7, 250] += 0.22 * line_rirs[3:7].max(axis=1)
    else:
        rirs[3:7, 2000] += 9 * line_rirs[3:7].max(axis=1)
    recording = preprocess_recording(rirs, FS, LINE, latency=LATENCY / FS)
    assert recording.excluded_channels == ()
    np.testing.assert_allclose(
        get_source_position(recording), get_source_position(reference), atol=0.003
    )


def test_precursor_is_distinguished_from_an_occluded_direct_sound():
    times = np.arange(4800) - np.linalg.norm(LINE.elements - SOURCE, axis=1)[:, None] / SPEED * FS
    with_precursor = preprocess_recording(0.25 * np.sinc(times) + np.sinc(times - 200), FS, LINE)
    assert with_precursor.latency == pytest.approx(200 / FS, abs=1e-4)
    occluded = preprocess_recording(0.25 * np.sinc(times / 4) + np.sinc(times - 200), FS, LINE)
    assert occluded.latency == pytest.approx(0, abs=1e-4)
