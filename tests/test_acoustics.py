"""Acoustic parameters, against pyroomacoustics and against signals with known decays."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import rgi_jax as rgi
from rgi_jax.acoustics import analyze_room, predict_responses
from rgi_jax.io.result_json import result_to_json
from tests.results import make_partial_result
from tests.reverberant import (
    FS,
    LATENCY,
    compute_early_envelopes,
    measure_reverberation_time,
    simulate_shoebox,
)
from tests.shapes import LINE, make_shaped_result, with_wall

BANDS = (250, 500, 1000, 2000, 4000)


@pytest.fixture(scope="module")
def specular():
    return add_acoustics(simulate_shoebox(0))


@pytest.fixture(scope="module")
def scattering():
    return add_acoustics(simulate_shoebox(1, max_order=3, scattering=0.3))


@pytest.fixture(params=["specular", "scattering"])
def simulation(request):
    return request.getfixturevalue(request.param)


def add_acoustics(simulation):
    return simulation._replace(result=analyze_room(simulation.result, [simulation.rirs], FS))


def make_exponential_decay(reverberation_time, duration, noise_db=-200):
    """Return a box, and decaying noise that starts with each channel's direct sound."""
    result, rng = make_shaped_result("box"), np.random.default_rng(0)
    distances = np.linalg.norm(LINE.elements - result.microphone, axis=1, keepdims=True)
    times = np.arange(round(duration * FS)) / FS - distances / 343
    envelope = (times >= 0) * 10 ** (-3 * times / reverberation_time)
    decay, noise = rng.standard_normal((2, *times.shape))
    return result, envelope * decay + 10 ** (noise_db / 20) * noise


def test_reverberation_time_agrees_with_pyroomacoustics(simulation):
    for band in BANDS:
        expected = measure_reverberation_time(simulation.rirs, FS, band)
        actual = simulation.result.acoustics.reverberation_time[str(band)]
        assert actual == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("noise_db", [-200, -50, -38])
def test_an_exponential_decay_gives_its_analytic_parameters(noise_db):
    result, rirs = make_exponential_decay(0.6, 1.5, noise_db)
    acoustics = analyze_room(result, [np.pad(rirs, ((0, 0), (0, FS)))], FS).acoustics
    for band in ("1000", "2000", "4000"):
        assert acoustics.reverberation_time[band] == pytest.approx(0.6, rel=0.05)
        assert acoustics.early_decay_time[band] == pytest.approx(0.6, rel=0.1)
        for clarity, limit in ((acoustics.clarity_50_db, 0.05), (acoustics.clarity_80_db, 0.08)):
            assert clarity[band] == pytest.approx(10 * np.log10(1e6 ** (limit / 0.6) - 1), abs=1)
        assert band not in acoustics.reasons


@pytest.mark.parametrize(
    ("duration", "noise_db", "reason"), [(0.15, -200, "too short"), (1.5, -20, "too noisy")]
)
def test_a_limited_recording_gives_a_reason_and_an_extrapolation(duration, noise_db, reason):
    result, rirs = make_exponential_decay(0.6, duration, noise_db)
    acoustics = analyze_room(result, [rirs], FS).acoustics
    assert set(acoustics.reverberation_time.values()) == {None}
    assert acoustics.reasons["2000"].startswith(reason)
    assert acoustics.decay_time["2000"] == pytest.approx(0.6, rel=0.15)


def test_latency_gain_and_polarity_change_no_parameter(specular):
    result, rirs, _ = specular
    modified = np.pad(rirs * [[3], [-1], [0.5], [-2]], ((0, 0), (800, 0)))
    actual = analyze_room(replace(result, latencies=(LATENCY + 800 / FS,)), [modified], FS)
    assert actual.acoustics.reverberation_time == result.acoustics.reverberation_time
    assert actual.acoustics.absorption == result.acoustics.absorption


def test_absorption_intervals_contain_the_true_coefficients(specular):
    result, _, absorption = specular
    pairs = [
        (absorption[name], estimate)
        for name, estimates in result.acoustics.absorption.items()
        for estimate in estimates.values()
    ]
    assert len(pairs) >= 6
    assert all(e.interval[0] <= expected <= e.interval[1] for expected, e in pairs)
    assert np.mean([abs(e.coefficient - expected) for expected, e in pairs]) < 0.12


def test_absorption_follows_a_frequency_dependent_wall():
    result, fs = make_shaped_result("box"), 48_000
    microphone = np.array(result.microphone)
    images = np.array([microphone, microphone * [1, 1, -1] + [0, 0, 3.2]])  # in the ceiling
    distances = np.linalg.norm(images[:, None] - LINE.elements, axis=-1)[..., None]
    frequencies = np.fft.rfftfreq(4096, 1 / fs)
    direct, echo = np.exp(-2j * np.pi * frequencies * distances / 343) / distances
    reflectivity = np.interp(frequencies, [3000, 5500], [0.9, 0.4])
    rirs = np.fft.irfft(direct + reflectivity * echo)
    absorption = analyze_room(result, [rirs], fs).acoustics.absorption
    assert absorption["ceiling"]["2000"].coefficient == pytest.approx(1 - 0.9**2, abs=0.04)
    assert absorption["ceiling"]["8000"].coefficient == pytest.approx(1 - 0.4**2, abs=0.04)
    assert absorption["front"] == {}


def test_reflection_points_and_steering_follow_the_law_of_reflection(specular):
    result = specular.result
    for name, wall in result.walls.items():
        (point,), (reflection,) = (
            result.acoustics.reflection_points[name], result.acoustics.reflections[name],
        )  # fmt: skip
        legs = np.array([np.zeros(3), result.microphone]) - point
        lengths = np.linalg.norm(legs, axis=1)
        bisector = (legs / lengths[:, None]).sum(axis=0)
        assert np.dot(point, wall.normal) == pytest.approx(-wall.distance, abs=1e-3)
        np.testing.assert_allclose(bisector / np.linalg.norm(bisector), wall.normal, atol=1e-3)
        excess = lengths.sum() - np.linalg.norm(result.microphone)
        assert reflection.delay == pytest.approx(excess / 343, abs=1e-6)
        azimuth, elevation = np.radians([reflection.azimuth_deg, reflection.elevation_deg])
        direction = np.cos(elevation) * np.array(
            [np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]
        )
        np.testing.assert_allclose(direction * lengths[0], point, atol=2e-3)
        distances = np.linalg.norm(direction * lengths.sum() - result.element_positions, axis=1)
        assert np.ptp(distances / 343 + reflection.steering_delays) < 1e-6


def test_an_occluded_or_undetected_wall_has_no_reflection_point():
    assert analyze_room(make_shaped_result("L"), [], FS).acoustics.reflection_points["right-2"] == (
        None,
    )
    acoustics = analyze_room(make_partial_result(), [], FS).acoustics
    assert acoustics.reflection_points["front"] == acoustics.reflections["front"] == (None,)
    assert acoustics.reflection_points["left"] != (None,) and acoustics.modes == ()


def test_energy_time_peaks_name_their_walls(specular):
    acoustics = specular.result.acoustics
    peaks = {peak.walls: peak for peak in acoustics.energy_time_curves[0].peaks}
    assert (peaks[()].delay, peaks[()].level_db) == (0, 0)
    first_order = [walls[0] for walls in peaks if walls and len(walls) == 1]
    assert len(first_order) >= 4
    for name in first_order:
        assert peaks[name,].delay == pytest.approx(acoustics.reflections[name][0].delay, abs=8e-4)


def test_only_modes_that_ring_are_confirmed():
    result = with_wall(
        make_shaped_result("box"), "right", distance=2.0
    )  # 4 m wide, 5 m deep and 2.6 m high
    _, rirs = make_exponential_decay(0.3, 1.0, -70)
    times = np.arange(FS) / FS
    for frequency in (34.3, 66.0):
        rirs += 0.1 * np.sin(2 * np.pi * frequency * times) * 10 ** (-3 * times / 0.8)
    modes = analyze_room(result, [rirs], FS).acoustics.modes
    assert [(mode.indices, mode.frequency, mode.confirmed) for mode in modes[:4]] == [
        ((0, 1, 0), 34.3, True),
        ((1, 0, 0), pytest.approx(42.875, abs=0.01), False),
        ((1, 1, 0), 54.91, False),
        ((0, 0, 1), 65.96, True),
    ]
    modes = analyze_room(
        with_wall(result, "left", reliable=False), [rirs[:, :2000]], FS
    ).acoustics.modes
    assert {mode.confirmed for mode in modes} == {None}
    assert [mode.reliable for mode in modes[:2]] == [True, False]
    assert analyze_room(make_shaped_result("attic"), [rirs], FS).acoustics.modes == ()


CORRUPTIONS = {
    "silent": lambda rirs: 0 * rirs,
    "constant": lambda rirs: 0 * rirs + 1,
    "noise": lambda rirs: np.random.default_rng(0).standard_normal(rirs.shape),
    "reversed": lambda rirs: rirs[:, ::-1],
    "nan": lambda rirs: rirs * np.nan,
    "infinite sample": lambda rirs: np.where(np.arange(rirs.shape[1]) == 900, np.inf, rirs),
    "huge": lambda rirs: 1e200 * rirs,
    "tiny": lambda rirs: (1e-30 * rirs).astype(np.float32),
    "integer": lambda rirs: (2e4 * rirs).astype(np.int16),
    "empty": lambda rirs: rirs[:, :0],
    "direct sound only": lambda rirs: rirs * (np.arange(rirs.shape[1]) < 180),
    "30 ms": lambda rirs: rirs[:, :480],
    "70 ms": lambda rirs: rirs[:, :1120],
    "missing channel": lambda rirs: rirs[1:],
    "one axis": lambda rirs: rirs[0],
}


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_an_unusable_recording_gives_valid_json_and_a_reason_per_null(name, specular):
    result = analyze_room(specular.result, [CORRUPTIONS[name](specular.rirs)], FS)
    assert "NaN" not in result_to_json(result)
    times = result.acoustics.reverberation_time
    assert all(result.acoustics.reasons[band] for band in times if times[band] is None)
    assert result.acoustics.reflection_points == specular.result.acoustics.reflection_points
    assert (times["1000"] is not None) == (name in ("tiny", "integer"))


def test_a_faulty_channel_is_ignored(specular):
    rirs = specular.rirs * [[1], [np.nan], [0], [1]]
    expected = specular.result.acoustics.reverberation_time["1000"]
    actual = analyze_room(specular.result, [rirs], FS).acoustics.reverberation_time["1000"]
    assert actual == pytest.approx(expected, rel=0.1)


def test_acoustics_round_trip_through_json(specular, tmp_path):
    rgi.export(specular.result, path := tmp_path / "room.json")
    assert rgi.load_result(path) == specular.result


def test_the_exported_room_has_the_measured_decay(simulation):
    result, rirs, _ = simulation
    model = result.to_pyroomacoustics(FS, max_order=2)
    model.compute_rir()
    for band in BANDS:
        expected = measure_reverberation_time(rirs, FS, band)
        actual = measure_reverberation_time(model.rir[0], FS, band)
        assert actual == pytest.approx(expected, rel=0.25)
        sabine_time = model.rt60_theory(per_band=True)[BANDS.index(band) + 1]
        assert sabine_time == pytest.approx(expected, rel=0.25)


def test_the_exported_room_separates_scattering_from_absorption(scattering):
    result, _, absorption = scattering
    for wall in result.to_pyroomacoustics(FS).walls:
        specular_fraction = (1 - wall.absorption) * (1 - wall.scatter)
        np.testing.assert_allclose(
            specular_fraction, result.walls[wall.name].reflectivity ** 2, 1e-5
        )
        assert wall.absorption[3] == pytest.approx(absorption[wall.name], abs=0.08)


def test_a_simulation_of_limited_order_keeps_the_absorption_of_its_echoes(example):
    result = analyze_room(example.truth, [example.measurement.rirs], 48_000)
    assert result.acoustics.decay_time["2000"] < 0.15 and not result.has_decay
    absorption = [wall.absorption[0] for wall in result.to_pyroomacoustics().walls]
    np.testing.assert_allclose(absorption, example.truth.room.absorption, rtol=1e-5)


def test_a_prediction_is_closer_than_the_measured_position(scattering):
    result, rirs, _ = scattering
    position = np.add(result.microphone, [-0.5, -0.4, 0.1])
    held_out = simulate_shoebox(1, max_order=3, scattering=0.3, microphone=position)
    expected = compute_early_envelopes(held_out.rirs)
    predicted = predict_responses(result, position, FS, order=3)
    correlations = [
        np.corrcoef(compute_early_envelopes(candidate).ravel(), expected.ravel())[0, 1]
        for candidate in (predicted, rirs)
    ]
    assert correlations[0] > correlations[1] + 0.1
    for band in BANDS[2:]:
        expected_time = measure_reverberation_time(rirs, FS, band)
        assert measure_reverberation_time(predicted, FS, band) == pytest.approx(expected_time, 0.1)
    late_energies = [
        (x[:, FS // 10 :] ** 2).sum() / (x**2).sum() for x in (predicted, held_out.rirs)
    ]
    assert abs(10 * np.log10(late_energies[0] / late_energies[1])) < 2


def test_a_prediction_needs_a_decay_and_a_position_inside_the_room(specular):
    with pytest.raises(rgi.InputError, match="decay_time"):
        predict_responses(make_shaped_result("box"), [0, 1, 0])
    with pytest.raises(rgi.InputError, match="outside the room"):
        predict_responses(specular.result, [0, 30, 0])


def test_simulate_continues_a_saved_room_with_its_decay(scattering, run_rgi):
    rgi.export(scattering.result, "room.json")
    options = "--room", "room.json", "--fs", FS, "--channels", 4, "--order", 3
    assert run_rgi("simulate", "new.wav", *options, "--microphone", 0, 2, 0).status == 0
    rirs = rgi.read_measurement("new.wav").rirs
    expected = scattering.result.acoustics.reverberation_time["1000"]
    assert measure_reverberation_time(rirs, FS, 1000) == pytest.approx(expected, rel=0.1)
    assert signal.find_peaks(rirs[1], 0.25)[0][0] == round(2 / 343 * FS)
