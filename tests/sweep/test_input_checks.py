"""Each input channel of a recording is checked separately, and named if it is at fault."""

import numpy as np
import pytest
import soundfile
from scipy import signal

import rgi_jax as rgi
from rgi_jax.sweep import Excitation, Sweep, decode

FS = 16_000
SWEEP = Sweep(1, FS, seconds=0.5, gap=0.2, lead_in=0.2)
DELAYS = np.array([30, 37, 41, 60, 44, 52])  # of the direct sound at each microphone, in samples
MLS = np.tile(0.5 * signal.max_len_seq(13)[0] - 0.25, 3)
UNIFORM_NOISE = np.random.default_rng(1).uniform(-0.5, 0.5, FS)
PADDING = FS // 4


def simulate_microphones(excitation, peak=0.4):
    """Convolve `excitation` with a direct path and a diffuse tail, and add noise at -80 dBFS."""
    rng = np.random.default_rng(0)
    rirs = 0.1 * rng.normal(size=(len(DELAYS), 800)) * np.exp(-np.arange(800) / 200)
    rirs[:, :80] = 0
    rirs[np.arange(len(DELAYS)), DELAYS] = 1
    tracks = np.pad(signal.oaconvolve(excitation[None], rirs, axes=1), ((0, 0), (PADDING, PADDING)))
    return peak * tracks / np.abs(tracks).max() + rng.normal(0, 1e-4, tracks.shape)


def make_loopback(excitation, sample_count):
    return np.pad(excitation, (PADDING, sample_count - PADDING - len(excitation)))


def make_unused_inputs(kind, shape):
    noise = np.random.default_rng(2).normal(size=shape)
    return {
        "zeros": 0 * noise,
        "constant": 0 * noise + 0.01,
        "dither": np.round(0.5 * noise).clip(-1, 1) / 2**15,
        "noise": 0.05 * noise,
        "hum": 1e-4 * noise + 0.3 * np.sin(2 * np.pi * 50 / FS * np.arange(shape[1])),
    }[kind]


def assert_direct_paths(rirs):
    assert np.ptp(rirs.argmax(axis=1) - DELAYS) == 0


@pytest.fixture(scope="module")
def tracks():
    tracks = simulate_microphones(SWEEP.signals()[0])
    tracks.flags.writeable = False
    return tracks


@pytest.mark.parametrize("kind", ["zeros", "constant", "dither", "noise", "hum"])
def test_majority_of_unused_inputs_is_rejected_by_number(kind, tracks):
    recording = np.vstack([tracks, make_unused_inputs(kind, (7, tracks.shape[1]))])
    with pytest.raises(rgi.InputError, match=r"channels 6 to 12 have no signal.* 6 7 8 9 10 11 12"):
        decode(recording, FS, SWEEP)
    assert_direct_paths(decode(recording, FS, SWEEP, allow_silent=True).rirs[:6])
    decoded = decode(recording, FS, SWEEP, skip_channels=range(6, 13))
    assert_direct_paths(decoded.rirs)
    assert not decoded.notes


@pytest.mark.parametrize("kind", ["zeros", "noise"])
def test_single_unused_input_is_noted_by_its_number_in_the_recording(kind, tracks):
    unused = make_unused_inputs(kind, (2, tracks.shape[1]))
    decoded = decode(np.vstack([unused, tracks]), FS, SWEEP, skip_channels=[0])
    assert_direct_paths(decoded.rirs[1:])
    (note,) = decoded.notes
    assert note.startswith("Channel 1 has no signal") and note.endswith("--skip-channels 0 1.")


@pytest.mark.parametrize("fault", ["noise", "low ceiling", "one polarity"])
def test_clipped_channel_is_named(fault, tracks):
    recording = tracks.copy()
    recording[3] = {
        "noise": np.random.default_rng(0).normal(0, 0.5, tracks.shape[1]).clip(-1, 1),
        "low ceiling": tracks[3].clip(-0.1, 0.1),
        "one polarity": tracks[3].clip(-0.1, None),
    }[fault]
    with pytest.raises(rgi.InputError, match=r"^channel 3 is clipped.*--skip-channels 3\."):
        decode(recording, FS, SWEEP)
    assert len(decode(recording, FS, SWEEP, skip_channels=[3]).rirs) == 5


@pytest.mark.parametrize("peak", [1.5, 3, 30])
@pytest.mark.parametrize("kind", ["sweep", "mls"])
def test_integer_wraparound_is_overload(kind, peak):
    samples = SWEEP.signals()[0] if kind == "sweep" else MLS
    recording = simulate_microphones(samples)
    recording[2] = 0.7 * ((peak * recording[2] / np.abs(recording[2]).max() + 1) % 2 - 1)
    with pytest.raises(rgi.InputError, match="channel 2 is overloaded, with integer wraparound"):
        decode(recording, FS, Excitation.from_signals(samples, FS))


@pytest.mark.parametrize("noise_level", [0, 1e-5])
@pytest.mark.parametrize("kind", ["sweep", "mls", "uniform noise"])
def test_loopback_is_not_overload(kind, noise_level):
    samples = {"sweep": SWEEP.signals()[0], "mls": MLS, "uniform noise": UNIFORM_NOISE}[kind]
    microphones = simulate_microphones(samples)
    loopback = -0.99 * make_loopback(samples, microphones.shape[1]) / np.abs(samples).max()
    loopback += np.random.default_rng(0).normal(0, noise_level, len(loopback))
    decoded = decode(np.vstack([microphones, loopback]), FS, Excitation.from_signals(samples, FS))
    assert_direct_paths(decoded.rirs[:-1])
    assert not decoded.notes


def test_clipped_microphone_is_not_excused_by_binary_excitation():
    recording = simulate_microphones(MLS).clip(-0.1, 0.1)
    with pytest.raises(rgi.InputError, match="channels 0 to 5 are clipped"):
        decode(recording, FS, Excitation.from_signals(MLS, FS))


@pytest.mark.parametrize("inverse_gain", [0.1, 1, 30])
@pytest.mark.parametrize("order", [1, -1])
def test_played_track_is_distinguished_from_inverse_filter(order, inverse_gain):
    times = np.arange(FS) / FS
    sweep = 0.1 * signal.chirp(times, 50, 1, 7500, "logarithmic", phi=-90)
    inverse_filter = inverse_gain * sweep[::-1] * 150**-times
    excitation = Excitation.from_signals(np.stack([sweep, inverse_filter][::order]), FS)
    assert_direct_paths(decode(simulate_microphones(sweep), FS, excitation).rirs)


def test_decode_command_skips_channels(tracks, run_rgi):
    SWEEP.save("sweep.wav")
    soundfile.write("recording.wav", np.pad(tracks, ((1, 6), (0, 0))).T, FS, "PCM_24")
    command = "sweep", "decode", "sweep.wav", "recording.wav", "--out", "rirs.wav"
    assert "recording.wav: channels 0, 7 to 12 have no signal" in run_rgi(*command).err
    assert "silent on channel 7" in run_rgi(*command, "--channel", 7).err
    assert "includes 13" in run_rgi(*command, "--skip-channels", 13).err
    assert run_rgi(*command, "--skip-channels", "0,7,8,9,10,11,12").status == 0
    assert_direct_paths(soundfile.read("rirs.wav")[0].T)
