"""Decoding excitations that pass through a simulated room and a recorder with clock drift."""

import numpy as np
import pytest
import soundfile
from scipy import interpolate, signal

import rgi_jax as rgi
from rgi_jax.sweep import Excitation, Sweep, decode

SWEEP = Sweep(13, seconds=0.5, gap=0.2, lead_in=0.0)
FS = SWEEP.fs
SHORT_OPTIONS = "--seconds", 0.5, "--gap", 0.2


@pytest.fixture(scope="module")
def microphone_signal(example):
    """The sound at the microphone, from slightly distorting loudspeakers."""
    played = SWEEP.signals()
    played = played + 0.1 * played**2
    sound = signal.oaconvolve(played, example.measurement.rirs, axes=1).sum(axis=0)
    return np.pad(0.3 * sound / np.abs(sound).max(), (round(0.731 * FS), FS // 2))


def simulate_recorder(sound, ppm=0.0, noise=3e-4):
    if ppm:
        fine = signal.resample_poly(sound, 4, 1, window=("kaiser", 9))
        times = 4 * np.arange(len(sound) - 100) / (1 + 1e-6 * ppm)
        sound = interpolate.make_interp_spline(np.arange(len(fine)), fine, k=1)(times)
    return sound + noise * np.random.default_rng(0).normal(size=len(sound))


def compute_timing_errors(rirs, example):
    """Return each channel's lag behind the true response in samples, minus the mean lag."""
    size = 2 * rirs.shape[1]
    cross = np.fft.rfft(rirs, size) * np.fft.rfft(example.measurement.rirs, size).conj()
    lags = np.fft.irfft(cross, 32 * size).argmax(axis=1) / 32
    return lags - lags.mean()


@pytest.mark.parametrize("ppm", [0, 50, -400])
def test_drift_is_measured_and_corrected(ppm, microphone_signal, example):
    decoded = decode(simulate_recorder(microphone_signal, ppm), FS, SWEEP)
    assert decoded.drift_ppm == pytest.approx(ppm, abs=0.1)
    assert np.abs(compute_timing_errors(decoded.rirs, example)).max() < 0.05
    assert decoded.snr_db.min() > 40


def test_make_and_decode_commands_recover_responses(microphone_signal, example, run_rgi):
    make_run = run_rgi(
        "sweep", "make", "sweep.wav", "--channels", 13, "--lead-in", 0, *SHORT_OPTIONS
    )
    assert make_run.status == 0
    np.testing.assert_allclose(soundfile.read("sweep.wav")[0].T, SWEEP.signals(), atol=2**-14)
    resampled = signal.resample_poly(simulate_recorder(microphone_signal, ppm=50), 147, 160)
    soundfile.write("take.wav", np.column_stack([resampled, resampled]), 44_100, "PCM_16")
    decoded = run_rgi("sweep", "decode", "sweep.wav", "take.wav", "--out", "rirs.wav")
    assert decoded.status == 0 and "+50.0 ppm" in decoded.out
    assert run_rgi("sweep", "decode", "sweep.wav", "take.wav", "--out", "rirs.wav").status == 0
    assert (
        run_rgi("sweep", "make", "sweep.wav", "--channels", 4, *SHORT_OPTIONS).status == 0
    )  # replaces its earlier output
    rirs = rgi.read_measurement("rirs.wav").rirs
    assert np.abs(compute_timing_errors(rirs, example)).max() < 0.05
    assert compute_in_band_error(rirs, example) < 0.05


def perturb_last_repeat(sound):
    other_room = np.random.default_rng(1).normal(size=200) / 14
    return np.append(
        sound[: -SWEEP.period - FS // 2],
        signal.fftconvolve(sound[-SWEEP.period - FS // 2 :], other_room),
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda sound: np.clip(sound, -0.22, 0.22), "clipped"),
        (lambda sound: sound[: len(sound) // 2], "cut off"),
        (lambda sound: sound[: -round(0.85 * FS)], "cut off"),
        (lambda sound: np.append(simulate_recorder(np.zeros(3 * FS)), sound[: -2 * FS]), "cut off"),
        (lambda sound: sound[round(1.8 * FS) :], "cut off"),
        (lambda sound: np.append(sound[2 * FS :], simulate_recorder(np.zeros(3 * FS))), "cut off"),
        (lambda sound: 0 * sound, "silent"),
        (lambda sound: simulate_recorder(0 * sound), "no clear sweeps"),
        (lambda sound: np.delete(sound, 3 * FS + np.arange(32)), "dropped samples"),
        (lambda sound: np.delete(sound, round(10.65 * FS) + np.arange(32)), "dropped samples"),
        (perturb_last_repeat, "something moved"),
    ],
)
def test_corrupted_recording_is_rejected(corrupt, message, microphone_signal):
    with pytest.raises(rgi.InputError, match=message):
        decode(corrupt(simulate_recorder(microphone_signal)), FS, SWEEP)


def test_microphone_array_is_decoded_from_mono_sweep(example):
    sweep = Sweep(1, seconds=0.5, gap=0.2)
    tracks = signal.oaconvolve(sweep.signals(), example.measurement.rirs, axes=1)
    decoded = decode([simulate_recorder(track, ppm=50, noise=1e-4) for track in tracks], FS, sweep)
    assert np.abs(compute_timing_errors(decoded.rirs, example)).max() < 0.05


def test_sweep_loopback_is_not_clipping():
    decoded = decode(np.round(SWEEP.signals().sum(axis=0) * 2**13) / 2**15, FS, SWEEP)
    assert np.ptp(decoded.rirs.argmax(axis=1)) == 0


def test_decode_requires_channel_and_preserves_inputs(run_rgi, tmp_path):
    Sweep(4, 8_000, 0.5, 0.2).save("sweep.wav")
    soundfile.write("take.wav", np.random.default_rng(0).uniform(-1, 1, (800, 2)), 8_000)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, message in [
        (["sweep.wav", "take.wav", "--out", "take.wav"], "is an input"),
        (["sweep.wav", "take.wav", "--out", "out.wav"], "--channel"),
        (["take.wav", "sweep.wav", "--out", "out.wav"], "played first"),
    ]:
        status, _, err = run_rgi("sweep", "decode", *arguments)
        assert status == 1 and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def convolve_with_room(played, example):
    sound = signal.oaconvolve(played, example.measurement.rirs, axes=1).sum(axis=0)
    return np.pad(0.3 * sound / np.abs(sound).max(), FS // 2)


@pytest.mark.parametrize(
    ("lead_in", "muted_seconds", "note_count"), [(5.0, 3.0, 0), (0.0, 0.5, 0), (0.0, 0.95, 1)]
)
def test_late_playback_start_is_tolerated(lead_in, muted_seconds, note_count, example):
    sweep = Sweep(13, seconds=0.5, gap=0.2, lead_in=lead_in)
    played = sweep.signals()
    played[:, : round(muted_seconds * FS)] = 0
    decoded = decode(simulate_recorder(convolve_with_room(played, example), ppm=50), FS, sweep)
    assert np.abs(compute_timing_errors(decoded.rirs, example)).max() < 0.05
    assert len(decoded.notes) == note_count


@pytest.mark.parametrize(
    ("muted_slice", "message"),
    [
        (np.s_[6:], "channels 6 to 12 did not play,"),
        (np.s_[2:], "channels 2 to 12 did not play,"),
        (np.s_[[3, 9, 10]], "channels 3, 9, 10 did not play,"),
        (np.s_[0], "channel 0 did not play, and channel 0 is needed"),
        (np.s_[:, : round(2.2 * FS)], "channels 0 to 2 did not play every time"),
        (np.s_[:, -round(1.5 * FS) :], "channels 0, 12 did not play every time"),
    ],
)
def test_channels_that_did_not_play_are_named(muted_slice, message, example):
    played = SWEEP.signals()
    played[muted_slice] = 0
    with pytest.raises(rgi.InputError, match=message):
        decode(simulate_recorder(np.pad(convolve_with_room(played, example), 3 * FS)), FS, SWEEP)


def test_allow_silent_gives_zero_response(example):
    played = SWEEP.signals()
    played[3] = 0
    rirs = decode(
        simulate_recorder(convolve_with_room(played, example)), FS, SWEEP, allow_silent=True
    ).rirs
    assert np.flatnonzero(~rirs.any(axis=1)).tolist() == [3]


def make_third_party_signals():
    times, rng = np.arange(FS // 2) / FS, np.random.default_rng(2)
    sweep = signal.chirp(times, 20, 0.5, 22_000, "logarithmic", phi=-90)
    marker = np.pad(signal.chirp(times[:4800], 5000, 0.1, 20_000), (0, FS // 4))
    return {
        "exponential": sweep,
        "linear, falling": signal.chirp(times, 23_000, 0.5, 0),
        "noise": rng.normal(size=FS) / 4,
        "periodic sequence": np.tile(2.0 * signal.max_len_seq(14)[0] - 1, 3),
        "repeated": np.tile(np.pad(sweep, (0, FS // 4)), 2),
        "stereo, with markers": [
            np.r_[marker, sweep, 0 * marker],
            np.r_[0 * marker, 0 * sweep, marker],
        ],
    }


def compute_in_band_error(rirs, example):
    """Return the relative error from 0.5 to 15 kHz, after fitting one delay and gain."""
    size, fine = 2 * rirs.shape[1], 64
    band = np.abs(np.fft.rfftfreq(size, 1 / FS) - 7750) < 7250
    estimate, true = (
        band * np.fft.rfft(signals, size) for signals in (rirs, example.measurement.rirs)
    )
    correlation = (
        np.fft.irfft((estimate * true.conj()).sum(axis=0), fine * size).max() * fine * size / 2
    )
    return np.sqrt(max(0, 1 - (correlation / np.linalg.norm(estimate) / np.linalg.norm(true)) ** 2))


@pytest.mark.parametrize("kind", make_third_party_signals())
def test_third_party_excitation_is_decoded(kind, example):
    played = np.atleast_2d(make_third_party_signals()[kind])
    tracks = np.pad(
        signal.oaconvolve(played[:1], example.measurement.rirs, axes=1), ((0, 0), (999, 0))
    )
    excitation = Excitation.from_signals(played, FS)
    decoded = decode(tracks, FS, excitation)
    limit = 0.06 if kind == "periodic sequence" else 0.02  # its spectrum is a comb, with gaps
    assert compute_in_band_error(decoded.rirs[:, : FS // 4], example) < limit


def test_overlapping_sweeps_are_decoded_without_tail(example):
    sweep = make_third_party_signals()["exponential"]
    played = np.array([np.pad(sweep, (n * FS // 4, (12 - n) * FS // 4)) for n in range(13)])
    sound = convolve_with_room(played, example)[FS // 2 - 300 :][: played.shape[1]]
    decoded = decode(simulate_recorder(sound), FS, Excitation.from_signals(played, FS))
    assert np.abs(compute_timing_errors(decoded.rirs, example)).max() < 0.05
    assert np.isnan(decoded.drift_ppm) and "one device" in decoded.notes[0]


def test_sweep_file_without_comment_gives_drift(example, run_rgi):
    played = Sweep(13, seconds=0.5, gap=0.2, lead_in=1.0).signals()
    soundfile.write("edited.wav", played.T, FS, "PCM_16")
    soundfile.write(
        "take.flac", simulate_recorder(convolve_with_room(played, example), ppm=-80), FS
    )
    decoded = run_rgi("sweep", "decode", "edited.wav", "take.flac", "--out", "rirs.wav")
    assert "-80.0 ppm" in decoded.out
    assert np.abs(compute_timing_errors(soundfile.read("rirs.wav")[0].T, example)).max() < 0.05


@pytest.mark.parametrize("delay", [100, 30_000])
def test_single_response_preserves_recording_time_axis(delay):
    sweep = make_third_party_signals()["exponential"]
    recording = simulate_recorder(np.pad(0.3 * sweep, (delay, FS // 2)), noise=3e-3)
    assert (
        decode(recording, FS, Excitation.from_signals(sweep, FS)).rirs.argmax() == delay + 0.04 * FS
    )


@pytest.mark.parametrize(
    ("played", "message"),
    [(np.zeros(FS), "silent"), (np.random.default_rng(0).normal(size=(4, FS)), "in sequence")],
)
def test_invalid_excitation_is_rejected(played, message):
    with pytest.raises(rgi.InputError, match=message):
        Excitation.from_signals(played, FS)


def test_silent_end_channel_is_ambiguous_without_repeats():
    sweep = make_third_party_signals()["exponential"]
    played = np.array([np.pad(sweep, (n * FS, (3 - n) * FS)) for n in range(4)])
    recording = simulate_recorder(np.pad(0.3 * played[1:].sum(axis=0), 2 * FS), noise=3e-3)
    with pytest.raises(rgi.InputError, match="channel 0 or channel 3 did not play"):
        decode(recording, FS, Excitation.from_signals(played, FS), allow_silent=True)


def test_mismatched_sweep_is_rejected():
    played, given = (signal.chirp(np.arange(n) / FS, 20, n / FS, 20e3, "log") for n in (FS, 36_000))
    with pytest.raises(rgi.InputError, match="no clear sweeps"):
        decode(
            simulate_recorder(np.pad(0.3 * played, FS), noise=3e-3),
            FS,
            Excitation.from_signals(given, FS),
        )
