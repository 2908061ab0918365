"""The sweep file: its header, and its versions."""

import lzma
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile

import rgi_jax as rgi
from rgi_jax.sweep import Sweep, decode, load_excitation

PCM, EXTENSIBLE = 1, 0xFFFE


@pytest.mark.parametrize("channels", [1, 4, 6, 8, 13])
def test_sweep_file_has_no_speaker_mask(channels, tmp_path):
    sweep, path = Sweep(channels, 8000, 0.5, 0.2, lead_in=0.3), tmp_path / "sweep.wav"
    sweep.save(path)
    chunk, tag, mask = struct.unpack_from("<4s4xH18xI", path.read_bytes(), 12)
    assert (chunk, tag) == (b"fmt ", PCM if channels == 1 else EXTENSIBLE)
    assert channels == 1 or mask == 0
    assert Sweep.load(path) == sweep
    np.testing.assert_allclose(
        soundfile.read(path, always_2d=True)[0].T, sweep.signals(), atol=2**-14
    )


def test_version_1_file_is_decoded(tmp_path):
    path = tmp_path / "sweep.wav"
    path.write_bytes(lzma.decompress(Path(__file__).with_name("version-1.wav.xz").read_bytes()))
    played, sweep = soundfile.read(path)[0].T, load_excitation(path)
    assert sweep == Sweep(4, 8000, 0.5, 0.2, lead_in=0.0)
    np.testing.assert_allclose(sweep.signals(), played, atol=2**-14)
    delays = np.array([30, 37, 41, 60])
    recording = sum(
        np.pad(row, (delay, 99 - delay)) for row, delay in zip(played, delays, strict=True)
    )
    assert np.ptp(decode(recording, 8000, sweep).rirs.argmax(axis=1) - delays) == 0


@pytest.mark.parametrize(
    ("comment", "message"),
    [
        ('{"version": 3, "sweep": {}}', "newer"),
        ('{"version": 2, "sweep": {"channels": "four"}}', "damaged"),
    ],
)
def test_invalid_settings_are_rejected(comment, message, tmp_path):
    with soundfile.SoundFile(tmp_path / "sweep.wav", "w", 8000, 1) as file:
        file.comment = comment
        file.write(np.zeros(10))
    with pytest.raises(rgi.InputError, match=message):
        load_excitation(tmp_path / "sweep.wav")


@pytest.mark.parametrize(("channels", "padded_count"), [(1, 2), (4, 4), (5, 6)])
def test_pad_channels_gives_even_count_with_silent_last_output(channels, padded_count, run_rgi):
    sweep = Sweep(channels, 8000, 0.5, 0.2, lead_in=0.3)
    command = f"sweep make a.wav --channels {channels} --fs 8000 --seconds 0.5 --gap 0.2".split()
    assert ("--pad-channels" in run_rgi(*command).out) == (padded_count > channels)
    assert "--pad-channels" not in run_rgi(*command, "--lead-in", 0.3, "--pad-channels").out
    expected = np.pad(sweep.signals(), ((0, padded_count - channels), (0, 0)))
    np.testing.assert_allclose(soundfile.read("a.wav")[0].T, expected, atol=2**-14)
    assert load_excitation("a.wav") == sweep
