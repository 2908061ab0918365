"""Invalid files give a one-line error, and oversized ones give it before samples are loaded."""

import os
import pickle
import re
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import soundfile

import rgi_jax as rgi
from rgi_jax.io import limits
from rgi_jax.io.readers import matlab
from tests.files import writers

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (6, 400)).astype(np.float32)
FILES = [
    name
    for name in [*writers.WRITERS, *writers.SOFA_WRITERS]
    if not re.search("folder|csv|txt", name)
]


def get_error_message(path, **options):
    with pytest.raises(rgi.InputError) as raised:
        rgi.read_measurement(path, **options)
    message = str(raised.value)
    assert message.startswith(f"{path}: ") and "\n" not in message
    return message.removeprefix(f"{path}: ")


@pytest.mark.parametrize(
    "suffix", [".wav", ".flac", ".raw", ".npy", ".npz", ".mat", ".sofa", ".txt"]
)
def test_missing_empty_and_html_files_are_rejected(suffix, tmp_path, capfd):
    path = tmp_path / f"a{suffix}"
    assert "no such file" in get_error_message(path)
    path.touch()
    assert "empty" in get_error_message(path)
    path.write_text("<html>Please sign in to download this file.</html>\n" * 20)
    assert "not a" in get_error_message(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", FILES)
def test_truncated_file_is_rejected(name, example, tmp_path):
    path, options = writers.save_in_format(name, tmp_path, example)
    os.truncate(path, path.stat().st_size * 2 // 3)
    assert "truncated" in get_error_message(path, **options)


@pytest.mark.parametrize(
    ("name", "subtype", "copies"), [("a.flac", "PCM_16", 1), ("a.wav", "FLOAT", 20)]
)
def test_truncated_flac_and_wide_wav_are_rejected(name, subtype, copies, tmp_path):
    soundfile.write(path := tmp_path / name, np.tile(NOISE, (copies, 30)).T, 48_000, subtype)
    os.truncate(path, path.stat().st_size * 2 // 3)
    assert "truncated" in get_error_message(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[: len(text) // 2].rpartition("\n")[0], "header states 400"),
        (lambda text: text + "oops\n", "'oops' is not a number"),
        (lambda text: text.partition("Data start")[0] + "Data start\n\n", "holds 0 samples"),
        (lambda text: text.replace("is not the min", "is the min"), "minimum-phase"),
        (lambda text: text.replace("Start time", "Other"), "'Start time'"),
        (
            lambda text: f"* Excitation: 1 sweep with no timing reference\n{text}",
            "timing reference",
        ),
        (lambda text: "", "empty"),
    ],
)
def test_damaged_export_in_directory_is_reported(edit, message, tmp_path):
    for number, row in enumerate(NOISE):
        text = writers.format_rew_text(row, 48_000)
        (tmp_path / f"L{number}.txt").write_text(edit(text) if number == 5 else text, "utf-8")
    assert get_error_message(tmp_path).startswith("L5.txt: ") and message in get_error_message(
        tmp_path
    )


def test_inconsistent_directory_is_rejected(tmp_path):
    assert "no audio files" in get_error_message(tmp_path)
    soundfile.write(tmp_path / "1.wav", NOISE[0], 48_000)
    soundfile.write(tmp_path / "2.wav", NOISE[1], 44_100)
    assert "2.wav is at 44100 Hz" in get_error_message(tmp_path)
    soundfile.write(tmp_path / "2.wav", NOISE.T, 48_000)
    assert "2.wav has 6 channels" in get_error_message(tmp_path)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_are_never_loaded(tmp_path):
    content = np.array([TouchOnUnpickle(marker_path := tmp_path / "mark")], object)
    np.save(tmp_path / "a.npy", content)
    np.savez(tmp_path / "a.npz", rirs=content, fs=48_000)
    for name in ("b.npy", "b.pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(content))
    for name in ("a.npy", "a.npz", "b.npy", "b.pkl"):
        assert "pickled" in get_error_message(tmp_path / name, fs=48_000)
    np.savez(tmp_path / "c.npz", rirs=NOISE, fs=48_000, notes=content)
    assert rgi.read_measurement(tmp_path / "c.npz").rirs.shape == NOISE.shape
    assert not marker_path.exists()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_samples_are_rejected(value, tmp_path):
    rirs = NOISE.copy()
    rirs[4, 300] = value
    soundfile.write(path := tmp_path / "a.wav", rirs.T, 48_000, "FLOAT")
    assert "channel 4 has non-finite" in get_error_message(path)


def test_spectra_4d_arrays_and_lossy_audio_are_rejected(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"H": np.fft.rfft(NOISE), "fs": 48_000})
    assert "complex" in get_error_message(path)
    np.save(path := tmp_path / "a.npy", np.tile(NOISE, (2, 5, 1, 1)))
    assert "4 axes" in get_error_message(path, fs=48_000)
    soundfile.write(path := tmp_path / "a.ogg", NOISE.T, 48_000)
    assert "lossy" in get_error_message(path)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"# Created by Octave 9.2.0\n# name: h\n# type: matrix\n 1 2\n", "Octave.*-v7"),
        (b"Octave-1-L\0", "Octave.*-v7"),
        (b"\xac\xed\x00\x05t", "Room EQ Wizard project"),
        (b"\x1f\x8b\x08", "Unpack it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (
            b"* Freq(Hz) SPL(dB) Phase(degrees)\n20.0 71.5 3.0\n20.4 71.6 2.0\n",
            "frequency response",
        ),
        (b"x,y,z\n0,0,0\n0.1,0,0\n0,0.1,0\n0,0,0.1\n", "--elements"),
    ],
)
def test_unsupported_format_is_named(start, message, tmp_path):
    (path := tmp_path / "a.mat").write_bytes(start)
    assert re.search(message, get_error_message(path))


@pytest.mark.parametrize(
    ("member", "message"),
    [("[Content_Types].xml", "as CSV"), ("model/data.pkl", "pickled"), ("1.wav", "Unpack")],
)
def test_zip_file_is_identified_by_members(member, message, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.writestr(member, "content")
    assert message in get_error_message(path)


def test_exports_that_all_peak_at_time_zero_are_rejected(tmp_path):
    for number, row in enumerate(NOISE):
        text = writers.format_rew_text(row, 48_000, start=-np.abs(row).argmax() / 48_000)
        (tmp_path / f"L{number}.txt").write_text(text, "utf-8")
    assert "no timing reference" in get_error_message(tmp_path)


def test_positions_must_match_the_channels(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", NOISE.T, 48_000)
    assert "6 channels, but 4 positions" in get_error_message(path, positions=[0, 0.1, 0.2, 0.3])
    assert "positive" in get_error_message(path, spacing=float("nan"))


def write_sparse_wav(path, channels, fs, frames):
    soundfile.write(path, np.zeros((1, channels)), fs, "PCM_16")
    content, size = bytearray(path.read_bytes()[:44]), 2 * channels * frames
    content[4:8], content[40:44] = (size + 36).to_bytes(4, "little"), size.to_bytes(4, "little")
    path.write_bytes(content)
    os.truncate(path, 44 + size)


def write_huge_npz(path):
    header = {"descr": "<f8", "fortran_order": False, "shape": (200, 2_000_000)}
    with zipfile.ZipFile(path, "w") as archive, archive.open("h.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)


def write_huge_text(path):
    path.write_text("0,1,2,3\n" * 4000)
    os.truncate(path, 101_000_000)


def write_huge_v73(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("out/h", (200, 2_000_000), float, chunks=True)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("wide.wav", lambda path: write_sparse_wav(path, 300, 48_000, 48_000), "300 channels"),
        ("long.wav", lambda path: write_sparse_wav(path, 8, 48_000, 9_600_000), "lasts 200 s"),
        (
            "just.wav",
            lambda path: write_sparse_wav(path, 8, 48_000, 5_760_001),
            "lasts 120.00002 s",
        ),
        ("both.wav", lambda path: write_sparse_wav(path, 128, 48_000, 960_000), "samples in total"),
        ("huge.wav", lambda path: write_sparse_wav(path, 128, 48_000, 4_800_000), "1,229 MB"),
        ("huge.npz", write_huge_npz, "samples in total"),
        ("huge.mat", write_huge_v73, "samples in total"),
        ("huge.csv", write_huge_text, "101 MB"),
    ],
)
def test_limits_are_checked_before_loading(name, write, message, tmp_path):
    write(path := tmp_path / name)
    assert message in get_error_message(path, fs=48_000)  # this also imports what the format needs
    tracemalloc.start()
    get_error_message(path, fs=48_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    path.unlink()
    assert peak < 1_000_000


def test_size_limit_applies_to_uncompressed_struct(tmp_path, monkeypatch):
    content = {"out": {"h": np.zeros((8, 50_000)), "fs": 48_000}}
    scipy.io.savemat(path := tmp_path / "a.mat", content, do_compression=True)
    monkeypatch.setattr(
        matlab, "check_byte_count", lambda size: limits.check_byte_count(size, 1_000_000)
    )
    assert path.stat().st_size < 100_000
    assert "holds 3 MB" in get_error_message(path)


@pytest.mark.parametrize(
    ("suffix", "header", "dtype", "message"),
    [
        (".pir", b"PIR\0".ljust(80, b"\0"), "<f4", "ARTA.*export it as WAV"),
        (".pcm", b"", "<f4", "headerless.*sox"),
        (".raw", b"\xfe\xff", "<i2", "headerless.*sox"),  # the sample -2 is a UTF-16 BOM
        (".raw", b"\x80\x02", "<i2", "headerless.*sox"),  # the sample 640 starts a pickle
        (".dbl", bytes(20_000), "<f8", "headerless.*sox"),
        (".bin", b"", "<i4", "headerless.*sox"),
        (".dat", b"", "<f4", "headerless.*sox"),
        (".wav", b"", "<i2", "headerless.*sox"),
        (".mdat", b"\xac\xed\x00\x05", "<f4", "Room EQ Wizard project"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_named_for_file_and_directory(
    suffix, header, dtype, message, tmp_path
):
    for number, row in enumerate(NOISE):
        samples = (1000 * row).astype(dtype)
        (tmp_path / f"mic{number}{suffix}").write_bytes(header + samples.tobytes())
    (tmp_path / "notes.txt").write_text("Measured on Tuesday.")
    if suffix != ".wav":
        soundfile.write(tmp_path / "sweep.wav", NOISE[0], 48_000)
    assert re.search(message, get_error_message(tmp_path / f"mic0{suffix}", fs=48_000))
    assert re.search(f"mic0{suffix}: .*{message}", get_error_message(tmp_path, fs=48_000))
