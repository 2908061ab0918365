"""`rgi sweep measure`, against a mock of `sounddevice` with loudspeakers in a free field."""

import os
import re
import sys
import threading
from contextlib import contextmanager
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import soundfile

from rgi_jax.sweep import audio_devices

FS, BLOCK_SIZE, LATENCY = 8000, 250, 700
# Propagation delays in samples, indexed by input and output.
DELAYS = np.array([[30, 37, 41, 60, 52, 20], *([delay, 9, 0, 0, 0, 0] for delay in (44, 50, 47))])
MEASURE = "sweep", "measure", "--fs", FS, "--seconds", 0.5, "--gap", 0.2, "--out", "rirs.wav"
DEVICES = [
    {"index": index, "name": name, "api": api}
    | {"max_input_channels": input_count, "max_output_channels": output_count}
    for index, (name, api, input_count, output_count) in enumerate(
        [
            ("Interface", "ALSA", 4, 6),
            ("HDMI", "ALSA", 0, 5),
            ("UMIK", "MME", 2, 0),
            ("UMIK", "Windows WASAPI", 2, 0),
        ]
    )
]


class MockSoundDevice:
    """Muted for 3 s. Like PortAudio on ALSA, it copies an odd last channel to the next output."""

    class PortAudioError(Exception):
        pass

    def __init__(self):
        self.opened, self.callbacks, self.settings = [], {}, {}
        self.gains, self.disconnect_frame, self.overflow_frames = np.ones(6), 16 * FS, ()

    def query_devices(self, device=None, kind=None):
        labels = [f"{info['name']}, {info['api']}" for info in DEVICES]
        if kind is None:
            return "\n".join(f"{index} {label}" for index, label in enumerate(labels))
        if not isinstance(device, str):
            return DEVICES[device or 0]
        matches = [
            i for i, label in enumerate(labels) if re.search(device.replace(" ", ".*"), label)
        ]
        if len(matches) == 1:
            return DEVICES[matches[0]]
        if matches:
            lines = "\n".join(f"[{index}] {labels[index]}" for index in matches)
            raise ValueError(f"Multiple {kind} devices found for {device!r}:\n{lines}")
        raise ValueError(f"No {kind} device matching {device!r}")

    @contextmanager
    def _open_stream(self, kind, *, device, channels, callback, samplerate, **settings):
        if samplerate != FS:
            raise self.PortAudioError("Error opening Stream: Invalid sample rate", -9997)
        self.opened.append((kind, device, channels))
        self.callbacks[kind], self.settings = callback, settings
        stop = threading.Event()
        thread = threading.Thread(target=self._run_stream if kind != "input" else None, args=[stop])
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    Stream = partialmethod(_open_stream, "duplex")
    InputStream = partialmethod(_open_stream, "input")
    OutputStream = partialmethod(_open_stream, "output")

    def _run_stream(self, stop):
        input_count, output_count = np.hstack([channels for *_, channels in self.opened])
        copy_count = min(
            output_count + output_count % 2, DEVICES[self.opened[-1][1]]["max_output_channels"]
        )
        sources = np.minimum(np.arange(copy_count), output_count - 1)
        pressure = np.random.default_rng(0).normal(0, 1e-4, (17 * FS, input_count))
        block, output = (np.ones((BLOCK_SIZE, n), np.float32) for n in (input_count, output_count))
        lost_count = 0
        for frame in range(0, self.disconnect_frame, BLOCK_SIZE):
            if stop.is_set():
                return
            status = "input overflow" if frame in self.overflow_frames else ""
            lost_count += 8 * bool(status)
            block[:] = pressure[frame + lost_count :][:BLOCK_SIZE]
            if "duplex" in self.callbacks:
                self.callbacks["duplex"](block, output, BLOCK_SIZE, None, status)
            else:
                self.callbacks["input"](block, BLOCK_SIZE, None, status)
                self.callbacks["output"](output, BLOCK_SIZE, None, "")
            for (microphone, speaker), delay in np.ndenumerate(DELAYS[:input_count, :copy_count]):
                samples = self.gains[speaker] * (frame >= 3 * FS) * output[:, sources[speaker]]
                pressure[frame + LATENCY + delay :][:BLOCK_SIZE, microphone] += samples


@pytest.fixture
def sounddevice(monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", mock := MockSoundDevice())
    return mock


def assert_single_pulses(path, delays):
    rirs = soundfile.read(path)[0].T
    assert np.ptp(rirs.argmax(axis=1) - delays) == 0
    assert ((rirs > 0.5 * rirs.max()).sum(axis=1) == 1).all()


@pytest.mark.parametrize(
    ("options", "opened", "delays"),
    [
        ("--channels 4", [("duplex", 0, (1, 4))], DELAYS[0, :4]),
        ("--channels 5", [("duplex", 0, (1, 6))], DELAYS[0, :5]),
        ("--channels 5 --output-device HDMI", [("input", 0, 1), ("output", 1, 5)], DELAYS[0, :5]),
        ("--channels 1 --inputs 3 2 1 0", [("duplex", 0, (4, 2))], DELAYS[::-1, 0]),
    ],
)
def test_every_response_has_one_loudspeaker_and_its_delay(
    options, opened, delays, sounddevice, run_rgi
):
    assert run_rgi(*MEASURE, *options.split()).status == 0
    assert sounddevice.opened == opened
    assert_single_pulses("rirs.wav", delays)
    assert list(Path().iterdir()) == [Path("rirs.wav")]


@pytest.mark.parametrize(
    ("options", "name"), [([], "rirs-recording-2.wav"), (["--recording", "take.wav"], "take.wav")]
)
def test_rejected_recording_is_saved_and_can_be_decoded(options, name, sounddevice, run_rgi):
    sounddevice.gains[2] = 0
    Path("rirs-recording.wav").write_text("an earlier recording")
    status, _, err = run_rgi(*MEASURE, "--channels", 4, *options)
    assert status == 1 and "channel 2 did not play" in err and f"saved as {name}" in err
    assert not Path("rirs.wav").exists()
    assert Path("rirs-recording.wav").read_text() == "an earlier recording"
    assert run_rgi(*re.search("`rgi (sweep make .*?)`", err)[1].split()).status == 0
    assert (
        run_rgi("sweep", "decode", "sweep.wav", name, "--allow-silent", *MEASURE[-2:]).status == 0
    )
    assert np.ptp((soundfile.read("rirs.wav")[0].argmax(axis=0) - DELAYS[0, :4])[[0, 1, 3]]) == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_recording_is_saved_if_decoding_is_aborted(error, sounddevice, run_rgi, monkeypatch):
    def raise_error(*arguments, **options):
        raise error

    monkeypatch.setattr("rgi_jax.sweep.decode", raise_error)
    status, _, err = run_rgi(*MEASURE, "--channels", 4)
    assert status != 0 and "saved rirs-recording.wav" in err
    assert soundfile.info("rirs-recording.wav").duration > 9


@pytest.mark.parametrize("options", [[], ["--output-device", 1]])
def test_overflows_that_resemble_drift_are_reported(options, sounddevice, run_rgi):
    sounddevice.overflow_frames = (round(6.5 * FS), 8 * FS)  # one in each half of the excitation
    status, _, err = run_rgi(*MEASURE, "--channels", 4, *options)
    assert (
        status == 1 and "lost samples in 2 of its buffers, first at 6.5 s (input overflow)" in err
    )
    assert list(Path().iterdir()) == [Path("rirs-recording.wav")]
    sounddevice.__init__()
    advice = re.search(r"(--buffer-size) (\d+)", err).groups()
    assert run_rgi(*MEASURE, "--channels", 4, *options, *advice).status == 0
    assert (sounddevice.settings["blocksize"], sounddevice.settings["latency"]) == (4000, 1.0)


def test_overflow_during_lead_in_is_harmless(sounddevice, run_rgi):
    sounddevice.overflow_frames = (0, 4 * FS)
    assert run_rgi(*MEASURE, "--channels", 4).status == 0
    assert_single_pulses("rirs.wav", DELAYS[0, :4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--channels", 13], "Interface has 6 output channels, but 13"),
        (["--channels", 4, "--input-device", "Phone"], "No input device matching 'Phone'"),
        (["--channels", 4, "--inputs", 0, 1], "one microphone"),
        (["--channels", 4, "--inputs", -1], "count from 0"),
        (["--channels", 4, "--fs", 9000], "Invalid sample rate"),
        (["--channels", 4, "--buffer-size", 0], "from 16 to 4000 frames, not 0"),
        (["--channels", 4, "--recording", "rirs.wav"], "different files"),
        (["--channels", 4, "--recording", "earlier.wav"], "replaces nothing"),
        ([], "--channels"),
    ],
)
def test_invalid_options_are_rejected_before_playback(options, message, sounddevice, run_rgi):
    Path("earlier.wav").write_text("mine")
    status, _, err = run_rgi(*MEASURE, *options)
    assert status == 1 and message in err
    assert not sounddevice.opened and Path("earlier.wav").read_text() == "mine"


def test_name_in_several_host_apis_gets_a_working_suggestion(sounddevice, run_rgi):
    err = run_rgi(*MEASURE, "--channels", 4, "--input-device", "UMIK").err
    assert "[2] UMIK, MME; [3] UMIK, Windows WASAPI" in err
    suggestion = re.search('as in "(.*)"', err)[1]
    assert run_rgi(*MEASURE, "--channels", 4, "--input-device", suggestion).status == 0
    assert sounddevice.opened[0] == ("input", 2, 1)


@pytest.mark.parametrize("seconds", [0, 6])
def test_disconnected_device_times_out_and_partial_recording_is_saved(
    seconds, sounddevice, run_rgi, monkeypatch
):
    monkeypatch.setattr(audio_devices, "STALL_TIMEOUT", 0.5)
    sounddevice.disconnect_frame = seconds * FS
    assert "has stopped" in run_rgi(*MEASURE, "--channels", 4).err
    assert [soundfile.info(path).duration for path in Path().iterdir()] == [seconds] * (seconds > 0)


def test_asio_option_sets_variable_that_sounddevice_reads(sounddevice, run_rgi, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    run_rgi("sweep", "measure", "--list-devices")
    assert "SD_ENABLE_ASIO" not in os.environ
    run_rgi("sweep", "measure", "--list-devices", "--asio")
    assert "SD_ENABLE_ASIO" in os.environ


def test_devices_are_listed_or_the_extra_is_named(sounddevice, run_rgi, monkeypatch):
    assert run_rgi("sweep", "measure", "--list-devices").out.startswith("0 Interface, ALSA\n1 HDMI")
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    assert "[measure]" in run_rgi("sweep", "measure", "--list-devices").err
