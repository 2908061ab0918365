"""Every format gives the same samples, and ambiguous files require an option."""

import struct

import numpy as np
import pytest
import scipy.io
import soundfile

import rgi_jax as rgi
from tests.files import writers

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (6, 400)).astype(np.float32)
X = rgi.LinearArray.uniform(6, 0.1).x
RING = 0.1 * np.column_stack([np.cos(X * 10), np.sin(X * 10), X])
MICROPHONE = np.array([0.3, 2.0, 0.0])


@pytest.mark.parametrize("name", [*writers.WRITERS, *writers.SOFA_WRITERS])
def test_every_format_gives_same_measurement(name, example, tmp_path):
    path, options = writers.save_in_format(name, tmp_path, example)
    measurement, saved = rgi.read_measurement(path, **options), example.measurement
    assert (measurement.fs, measurement.start_time, measurement.rirs.dtype) == (
        48_000,
        0,
        np.float32,
    )
    np.testing.assert_allclose(measurement.array.x, saved.array.x, atol=1e-6)
    np.testing.assert_allclose(measurement.rirs[:, 40:4800], saved.rirs[:, 40:4800], atol=4e-5)


@pytest.mark.parametrize(
    ("suffix", "subtype"), [("wav", "PCM_U8"), ("flac", "PCM_S8"), ("flac", "PCM_24")]
)
def test_any_bit_depth_is_read(suffix, subtype, tmp_path):
    soundfile.write(path := tmp_path / f"a.{suffix}", NOISE.T, 44_100, subtype)
    np.testing.assert_allclose(rgi.read_measurement(path).rirs, NOISE, atol=2**-7)


def test_wav_with_placeholder_size_is_read(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", NOISE.T, 48_000, "PCM_24")
    content = bytearray(path.read_bytes())
    for at in (4, content.index(b"data") + 4):
        content[at : at + 4] = b"\xff" * 4
    path.write_bytes(content)
    assert rgi.read_measurement(path).rirs.shape == NOISE.shape


def test_start_times_are_aligned_with_subsample_accuracy(tmp_path):
    fs, starts = 48_000, -0.002 + np.array([0, 3.25, 7.5, 1.9]) / 48_000

    def make_pulse(start):
        return np.exp(-(((start + np.arange(400) / fs - 0.001) * fs / 4) ** 2))

    for number, start in enumerate(starts):
        (tmp_path / f"{number}.txt").write_text(
            writers.format_rew_text(make_pulse(start), fs, start), "utf-8"
        )
    measurement = rgi.read_measurement(tmp_path)
    assert measurement.start_time == -0.002
    np.testing.assert_allclose(
        measurement.rirs[:, :400], np.tile(make_pulse(-0.002), (4, 1)), atol=1e-5
    )


ENCODERS = {
    "as exported": lambda text: text.encode(),
    "decimal commas": lambda text: text.replace(".", ",").encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode("mac_roman"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "notepad unicode": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n \n").encode(),
    "hard spaces": lambda text: text.replace("\n", "\xa0\n").encode(),
    "swedish minus": lambda text: text.replace("-", "\N{MINUS SIGN}").encode(),
    "older version": lambda text: text.replace("* Data start", "").replace("* ", "").encode(),
    "a link in a note": lambda text: f"* Note: https://example.org/1.5\n{text}".encode(),
    "all at once": lambda text: (
        text.replace(".", ",").replace("\n", "\r\n\r\n").encode("utf-8-sig")
    ),
}


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_rew_export_is_read_in_any_encoding(encode, tmp_path):
    text = writers.format_rew_text(NOISE[0], 44_100, start=-0.125, peak=0.5)
    (path := tmp_path / "left.txt").write_bytes(encode(text))
    measurement = rgi.read_measurement(path)
    assert (measurement.fs, measurement.start_time) == (44_100, -0.125)
    np.testing.assert_allclose(measurement.rirs, NOISE[:1], rtol=1e-6)


def test_variable_selects_one_of_several_matrices(tmp_path):
    takes = {"a": {"h": NOISE, "fs": 16_000}, "b": {"h": -NOISE, "fs": 48_000}}
    scipy.io.savemat(path := tmp_path / "takes.mat", takes)
    with pytest.raises(rgi.InputError, match=r"a\.h \(6 x 400\), b\.h \(6 x 400\).*--variable"):
        rgi.read_measurement(path)
    measurement = rgi.read_measurement(path, variable="b.h")
    assert measurement.fs == 48_000
    np.testing.assert_array_equal(measurement.rirs, -NOISE)


@pytest.mark.filterwarnings("error")
def test_matlab_objects_are_ignored(tmp_path):
    def pack_element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    def pack_matlab_object(name):
        """Class 17 has no dimensions, but three names and then a reference."""
        names = b"".join(pack_element(1, text) for text in (name, b"MCOS", b"string"))
        reference = [(6, struct.pack("<II", 13, 0)), (5, struct.pack("<ii", 6, 1)), (1, b"")]
        inner = b"".join(pack_element(*part) for part in [*reference, (6, bytes(24))])
        return pack_element(
            14, pack_element(6, struct.pack("<II", 17, 0)) + names + pack_element(14, inner)
        )

    scipy.io.savemat(path := tmp_path / "a.mat", {"h": NOISE, "fs": 48_000})
    path.write_bytes(path.read_bytes() + pack_matlab_object(b"room") + pack_matlab_object(b"date"))
    np.testing.assert_array_equal(rgi.read_measurement(path).rirs, NOISE)


def test_fs_selects_one_of_several_rates(tmp_path):
    np.savez(path := tmp_path / "a.npz", h=NOISE, fs=48_000, sample_rate=16_000)
    with pytest.raises(rgi.InputError, match=r"fs = 48000, sample_rate = 16000.*--fs"):
        rgi.read_measurement(path)
    assert rgi.read_measurement(path, fs=16_000).fs == 16_000


def test_length_is_not_read_as_rate(tmp_path):
    np.savez(path := tmp_path / "a.npz", h=np.tile(NOISE, 40), n=16_000, taps=9_600)
    with pytest.raises(rgi.InputError, match="does not state its sample rate"):
        rgi.read_measurement(path)


def test_options_must_match_stored_values(tmp_path):
    np.savez(path := tmp_path / "a.npz", h=NOISE, fs=48_000, positions=X + 5)
    np.testing.assert_allclose(rgi.read_measurement(path).array.x, X, atol=1e-9)
    np.testing.assert_allclose(rgi.read_measurement(path, spacing=0.1).array.x, X)
    with pytest.raises(rgi.InputError, match="conflict with those stored"):
        rgi.read_measurement(path, spacing=0.06)
    with pytest.raises(rgi.InputError, match=r"--fs 44100 conflicts.*48000"):
        rgi.read_measurement(path, fs=44_100)


def test_missing_mono_file_requires_positions(tmp_path):
    writers.save_mono_directory(directory := tmp_path / "room", NOISE, 48_000)
    (directory / "Speaker 3.wav").unlink()
    with pytest.raises(rgi.InputError, match=r"jumps from Speaker 2\.wav to Speaker 4\.wav"):
        rgi.read_measurement(directory, spacing=0.1)
    assert len(rgi.read_measurement(directory, positions=np.delete(X, 2)).rirs) == 5


def test_sofa_line_is_sorted_left_to_right(tmp_path):
    writers.save_sofa_receivers(
        path := tmp_path / "a.sofa", NOISE[::-1], 48_000, X[::-1], MICROPHONE
    )
    np.testing.assert_array_equal(rgi.read_measurement(path).rirs, NOISE)


def test_common_sofa_delay_is_start_time(tmp_path):
    delays = np.full((1, 6), 96.0)
    writers.save_sofa_receivers(
        path := tmp_path / "a.sofa", NOISE, 48_000, X, MICROPHONE, Data_Delay=delays
    )
    assert rgi.read_measurement(path).start_time == 0.002


def test_sofa_with_several_measurements_requires_index(tmp_path):
    writers.save_sofa(
        path := tmp_path / "a.sofa",
        Data_IR=np.stack([NOISE, -NOISE]),
        Data_Delay=np.zeros((1, 6)),
        ReceiverPosition=writers.to_x_axis_points(X),
        SourcePosition=[[90, 0, 2], [60, 0, 3]],
    )
    for invalid_index in (None, 2, -1):
        with pytest.raises(rgi.InputError, match=r"2 measurements.*--measurement"):
            rgi.read_measurement(path, measurement=invalid_index)
    np.testing.assert_array_equal(rgi.read_measurement(path, measurement=1).rirs, -NOISE)


def test_sofa_ring_preserves_order_and_world_axes(tmp_path):
    writers.save_sofa(
        path := tmp_path / "a.sofa",
        Data_IR=np.stack([k * NOISE for k in range(1, 9)]),
        Data_Delay=np.zeros((1, 6)),
        ListenerPosition=[1, 2, 1],
        ReceiverPosition=RING,
        SourcePosition=[[45 * k, 0, 4] for k in range(8)],
    )
    measurement = rgi.read_measurement(path, measurement=1)
    np.testing.assert_array_equal(measurement.rirs, 2 * NOISE)
    np.testing.assert_allclose(measurement.array.positions, np.add(RING, [1, 2, 1]), atol=1e-9)


@pytest.mark.parametrize("slope", [6, -30, 90])
def test_steep_sofa_line_preserves_slope(slope, tmp_path):
    path = tmp_path / "a.sofa"
    writers.save_sofa_receivers(path, NOISE, 48_000, X, MICROPHONE, rotation_deg=(0, slope, 40))
    heights = rgi.read_measurement(path).array.elements[:, 2]
    np.testing.assert_allclose(heights, -X * np.sin(np.radians(slope)), atol=1e-9)


def test_spacing_overrides_sofa_placeholder_positions(tmp_path):
    writers.save_sofa(
        path := tmp_path / "a.sofa",
        Data_IR=np.stack([k * NOISE for k in range(5)]),
        Data_Delay=np.zeros((1, 6)),
        ReceiverPosition=np.zeros((6, 3)),
        SourcePosition=[[90, 0, 1 + k] for k in range(5)],
    )
    assert rgi.read_measurement(path, measurement=1).array is None
    measurement = rgi.read_measurement(path, measurement=1, spacing=0.1)
    np.testing.assert_array_equal(measurement.rirs, NOISE)
    np.testing.assert_allclose(measurement.array.x, X)


def test_spacing_overrides_index_positions(tmp_path):
    np.savez(path := tmp_path / "a.npz", h=NOISE, fs=48_000, positions=np.arange(6))
    np.testing.assert_allclose(rgi.read_measurement(path, spacing=0.1).array.x, X)


@pytest.mark.parametrize(
    "stored",
    [{"positions": RING}, {"mic_pos": RING.T, "source_pos": RING[0]}, {"setup": {"xyz": RING}}],
)
def test_stored_positions_need_no_option(stored, tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"h": NOISE, "fs": 48_000} | stored)
    np.testing.assert_array_equal(rgi.read_measurement(path).array.positions, RING)


def test_option_overrides_invalid_stored_positions(tmp_path):
    path = tmp_path / "a.npz"
    for points, message in ((1000 * RING, "millimetres"), (RING[:5], "5 positions for 6")):
        np.savez(path, h=NOISE, fs=48_000, positions=points)
        with pytest.raises(rgi.InputError, match=f"positions: .*{message}"):
            rgi.read_measurement(path)
        assert rgi.read_measurement(path, elements=RING).array.channels == 6
    np.savez(path, h=NOISE, fs=48_000, positions=RING)
    with pytest.raises(rgi.InputError, match="conflict with those stored"):
        rgi.read_measurement(path, spacing=0.1)
    np.savez(path, h=NOISE, fs=48_000, positions=np.outer(X, [0.6, 0.8, 0]))
    assert isinstance(rgi.read_measurement(path, spacing=0.1).array, rgi.LinearArray)


@pytest.mark.parametrize(("x", "slope"), [(X, 4.5), (X / 20, 7)])
def test_nearly_horizontal_sofa_line_is_linear_array(x, slope, tmp_path):
    path = tmp_path / "a.sofa"
    writers.save_sofa_receivers(path, NOISE, 48_000, x, MICROPHONE, rotation_deg=(0, slope, 40))
    np.testing.assert_allclose(rgi.read_measurement(path).array.x, x, atol=1e-9)


@pytest.mark.parametrize("receivers", [writers.to_x_axis_points(X), RING], ids=["line", "ring"])
@pytest.mark.parametrize("step", [(1.5, 0.4, 0), (0.6, 0, 0), (0, 0, 0)])
def test_measurement_selects_one_pose_of_moved_sofa_array(receivers, step, tmp_path):
    origins = np.outer(np.arange(4), step)
    writers.save_sofa(
        path := tmp_path / "a.sofa",
        Data_IR=np.stack([k * NOISE for k in range(4)]),
        Data_Delay=np.zeros((1, 6)),
        ListenerPosition=origins,
        ReceiverPosition=receivers,
        SourcePosition=[90, 0, 4],
    )
    with pytest.raises(rgi.InputError, match=r"4 measurements of 6 channels.*--measurement"):
        rgi.read_measurement(path)
    measurement = rgi.read_measurement(path, measurement=2)
    np.testing.assert_array_equal(measurement.rirs, 2 * NOISE)
    expected = rgi.SpatialArray(receivers).elements
    np.testing.assert_allclose(measurement.array.elements, expected, atol=1e-9)


def test_measurement_selects_one_pose_of_moved_sofa_emitters(tmp_path):
    writers.save_sofa(
        path := tmp_path / "a.sofa",
        "GeneralFIR-E",
        Data_IR=np.stack([-NOISE.T, NOISE.T])[:, None],
        Data_Delay=np.zeros((1, 1, 6)),
        ListenerPosition=MICROPHONE,
        SourcePosition=[[0, 0, 1], [0, 0, 0]],
        EmitterPosition=writers.to_x_axis_points(X),
    )
    np.testing.assert_array_equal(rgi.read_measurement(path, measurement=1).rirs, NOISE)


@pytest.mark.parametrize("value", [np.nan, np.inf, complex(np.nan, np.inf)])
def test_non_finite_dc_bin_in_ita_spectrum_is_zero(value, tmp_path):
    spectra = np.fft.rfft(NOISE).T
    spectra[0, 1:] = value
    writers.save_ita(path := tmp_path / "a.ita", spectra, 48_000, "freq")
    expected = np.vstack([NOISE[0], NOISE[1:] - NOISE[1:].mean(axis=1, keepdims=True)])
    np.testing.assert_allclose(rgi.read_measurement(path).rirs, expected, atol=1e-6)
    spectra[7, 3] = value
    writers.save_ita(path, spectra, 48_000, "freq")
    with pytest.raises(rgi.InputError, match="channel 3 has non-finite"):
        rgi.read_measurement(path)


def test_directory_files_are_read_by_content_whatever_their_extension(tmp_path):
    for number, row in enumerate(NOISE):
        soundfile.write(tmp_path / f"mic{number}.bwf", row, 48_000, "FLOAT", format="WAV")
        (tmp_path / f"photo{number}.jpg").write_bytes(b"\xff\xd8\xff")
    np.testing.assert_array_equal(rgi.read_measurement(tmp_path).rirs, NOISE)
