"""Selecting a variable, a measurement or channels, and the errors for an ambiguous selection."""

import re
from itertools import product

import numpy as np
import pytest
import scipy.io
import soundfile

import rgi_jax as rgi
from tests.files import writers

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (6, 400)).astype(np.float32)
STACK = np.stack([k * NOISE for k in range(5)])


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_measurement_selects_slice_of_3d_matrix(axes, tmp_path):
    np.savez(path := tmp_path / "a.npz", h=STACK.transpose(axes), fs=48_000)
    for invalid_index in (None, 5, -1):
        with pytest.raises(rgi.InputError, match=r"5 measurements of 6 channels.*--measurement"):
            rgi.read_measurement(path, measurement=invalid_index)
    np.testing.assert_array_equal(rgi.read_measurement(path, measurement=1).rirs, NOISE)


def test_position_count_identifies_channel_axis(tmp_path):
    np.save(path := tmp_path / "a.npy", STACK.transpose(1, 0, 2))
    measurement = rgi.read_measurement(path, fs=48_000, measurement=1, positions=np.arange(6) / 10)
    np.testing.assert_array_equal(measurement.rirs, NOISE)


def test_2d_cell_holds_several_measurements(tmp_path):
    cell = np.fromiter(STACK.reshape(-1, 400), object).reshape(5, 6)
    scipy.io.savemat(path := tmp_path / "a.mat", {"h": cell, "fs": 48_000})
    np.testing.assert_array_equal(rgi.read_measurement(path, measurement=1).rirs, NOISE)


@pytest.mark.parametrize(
    "choice", [{"measurement": 1}, {"variable": "m(2).ir"}, {"variable": "m.ir", "measurement": 1}]
)
def test_struct_array_entry_has_separate_rate(choice, tmp_path):
    takes = np.array([(-NOISE, 16_000), (NOISE, 48_000)], [("ir", object), ("fs", object)])
    scipy.io.savemat(path := tmp_path / "a.mat", {"m": takes})
    measurement = rgi.read_measurement(path, **choice)
    assert measurement.fs == 48_000
    np.testing.assert_array_equal(measurement.rirs, NOISE)


def test_hdf5_group_has_separate_rate(tmp_path):
    entries = {"a/h": -NOISE, "a/fs": 16_000, "b/h": NOISE, "b/fs": 48_000}
    writers.save_hdf5(path := tmp_path / "a.h5", entries)
    measurement = rgi.read_measurement(path, variable="/b/h")
    assert measurement.fs == 48_000
    np.testing.assert_array_equal(measurement.rirs, NOISE)


def test_gap_in_numbered_variables_is_rejected(tmp_path):
    np.savez(path := tmp_path / "a.npz", fs=48_000, **{f"ch{n}": NOISE[n] for n in (0, 1, 2, 4, 5)})
    with pytest.raises(rgi.InputError, match="jumps from ch2 to ch4"):
        rgi.read_measurement(path, spacing=0.1)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("float.wav", {"variable": "h"}),
        ("float.wav", {"measurement": 0}),
        ("last.npy", {"variable": "h"}),
        ("last.npy", {"measurement": 5}),
        ("wav folder", {"measurement": 1}),
        ("receivers.sofa", {"variable": "h"}),
        ("float.wav", {"skip_channels": [13]}),
    ],
)
def test_inapplicable_option_is_rejected(name, option, example, tmp_path):
    path, options = writers.save_in_format(name, tmp_path, example)
    with pytest.raises(rgi.InputError, match=f"--{next(iter(option)).replace('_', '-')}"):
        rgi.read_measurement(path, **options, **option)


@pytest.mark.parametrize(
    ("names", "others", "message", "choice"),
    [
        ("RIR{}", "sigrec{}", r"RIR\*\.wav \(6\), sigrec\*\.wav \(6\)", "RIR"),
        ("pos1_mic{}", "pos2_mic{}", r"pos1_mic\*\.wav \(6\), pos2_mic\*", "pos1_*"),
        ("ch{}", "sweep", r"ch\*\.wav \(6\), sweep\.wav \(1\)", "ch*.wav"),
    ],
)
def test_directory_with_several_series_requires_pattern(names, others, message, choice, tmp_path):
    for number, row in enumerate(NOISE):
        soundfile.write(tmp_path / f"{names.format(number)}.wav", row, 48_000, "FLOAT")
        soundfile.write(tmp_path / f"{others.format(number)}.wav", -row, 48_000)
    with pytest.raises(rgi.InputError, match=f"{message}.*--variable"):
        rgi.read_measurement(tmp_path)
    np.testing.assert_array_equal(rgi.read_measurement(tmp_path, variable=choice).rirs, NOISE)


@pytest.mark.parametrize("names", ["abcdef", ["1 low", "2 low", "3 mid", "4 mid", "5 low", "6"]])
def test_directory_files_may_have_unrelated_names(names, tmp_path):
    for name, row in zip(names, NOISE, strict=True):
        soundfile.write(tmp_path / f"{name}.wav", row, 48_000, "FLOAT")
    np.testing.assert_array_equal(rgi.read_measurement(tmp_path).rirs, NOISE)


def make_non_element_channel(kind, samples):
    return {
        "silent": np.zeros(samples),
        "noise": np.random.default_rng(0).normal(0, 0.01, samples),
        "loopback": 0.9 * np.sinc(0.8 * (np.arange(samples) - 20.3)),
    }[kind]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ([], ["loopback", "silent"], "channel 13: a loopback; channel 14: empty"),
        (["loopback"], [], "channel 0: a loopback"),
        (["noise"], ["silent"] * 18, "channels 0, 14, 15"),
    ],
)
def test_empty_or_loopback_end_channels_are_rejected(before, after, message, example, tmp_path):
    rirs, array = example.measurement.rirs, example.measurement.array
    first, last = (
        [make_non_element_channel(kind, rirs.shape[1]) for kind in end] for end in (before, after)
    )
    soundfile.write(
        path := tmp_path / "a.wav", np.transpose([*first, *rirs, *last]), 48_000, "FLOAT"
    )
    all_positions = 0.06 * np.arange(len(first) + 13 + len(last))
    skipped = np.delete(np.arange(len(all_positions)), np.arange(13) + len(first)).tolist()
    advice = f"--skip-channels {' '.join(map(str, skipped))} if"
    with pytest.raises(rgi.InputError, match=f"{message}.*{advice}"):
        rgi.read_measurement(path, spacing=0.06)
    for array_option in ({"spacing": 0.06}, {"positions": array.x}, {"positions": all_positions}):
        measurement = rgi.read_measurement(path, skip_channels=skipped, **array_option)
        np.testing.assert_allclose(measurement.rirs, rirs, atol=1e-7)
        np.testing.assert_allclose(measurement.array.x, array.x, atol=1e-9)
    assert rgi.read_measurement(path, positions=all_positions).array.channels == len(all_positions)


NAMES = ("left", "centre", "right", "top")


@pytest.mark.parametrize(
    ("format_name", "take_count", "pattern"),
    [
        (lambda mic, take: f"mic{mic}_take{take}", 2, "mic*_take1.wav"),
        (lambda mic, take: f"mic{mic}_take{take}", 11, "mic*_take1.wav"),
        (lambda mic, take: f"take{take}-ch{mic}", 4, "take1-ch*.wav"),
        (lambda mic, take: f"{mic}_run{take}", 5, "*_run1.wav"),
        (lambda mic, take: f"mic{mic}_x{6 * mic}_{take}", 5, "mic*_x*_1.wav"),
        (lambda mic, take: f"mic{mic}{'abcde'[take - 1]}", 5, "mic*a.wav"),
        (lambda mic, take: f"mic{mic}" + f" ({take})" * (take > 1), 3, "mic*.wav"),
        (lambda mic, take: f"{NAMES[mic]}_take{take}", 11, "*_take1.wav"),
        (lambda mic, take: f"{NAMES[mic]}_{take}", 2, "*_1.wav"),
    ],
)
def test_suggested_pattern_selects_one_take_of_every_microphone(
    format_name, take_count, pattern, tmp_path
):
    for mic, take in product(range(4), range(1, take_count + 1)):
        soundfile.write(
            tmp_path / f"{format_name(mic, take)}.wav", NOISE[mic] / take, 48_000, "FLOAT"
        )
    soundfile.write(tmp_path / "sweep.wav", NOISE[5], 48_000)
    with pytest.raises(rgi.InputError, match=re.escape(f'as in --variable "{pattern}"')):
        rgi.read_measurement(tmp_path, spacing=0.1)
    rirs = rgi.read_measurement(tmp_path, spacing=0.1, variable=pattern).rirs
    np.testing.assert_array_equal(np.sort(rirs, axis=0), np.sort(NOISE[:4], axis=0))


def test_takes_with_unique_timestamps_are_not_merged(tmp_path):
    for index in range(8):
        soundfile.write(tmp_path / f"mic{index % 4}_{120000 + 7 * index}.wav", NOISE[0], 48_000)
    with pytest.raises(rgi.InputError, match="several takes of a channel"):
        rgi.read_measurement(tmp_path)
