"""Writers that save one measurement in every supported format, using third-party libraries."""

import h5py
import numpy as np
import pandas as pd
import scipy.io
import sofar
import soundfile
from scipy.spatial.transform import Rotation


def format_rew_text(samples, fs, start=0.0, peak=None):
    header = [
        "* Impulse Response data saved by REW V5.31",
        "* IR is normalised" if peak else "* IR is not normalised",
        "* IR is not the min phase version",
        "* Measurement: Wohnküche, côté fenêtre",
        f"{peak or np.abs(samples).max()} // Peak value before normalisation",
        f"{np.argmax(np.abs(samples))} // Peak index",
        f"{len(samples)} // Response length",
        f"{1 / fs:.16E} // Sample interval (seconds)",
        f"{start} // Start time (seconds)",
        "* Data start",
    ]
    return "\n".join([*header, *(f"{value:.8E}" for value in samples / (peak or 1)), ""])


def save_v73(path, **variables):
    """Write MATLAB 7.3: HDF5 behind a 512-byte header, transposed, with classes as attributes."""

    def store_value(group, name, value):
        if isinstance(value, dict):
            node, kind = group.create_group(name), "struct"
            for field, child in value.items():
                store_value(node, field, child)
        elif isinstance(value, list):
            refs = group.file.require_group("#refs#")
            cells = [[store_value(refs, str(len(refs)), cell).ref] for cell in value]
            node, kind = group.create_dataset(name, data=cells, dtype=h5py.ref_dtype), "cell"
        elif isinstance(value, str):
            node, kind = group.create_dataset(name, data=np.uint16([*map(ord, value)])), "char"
        else:
            data = np.atleast_2d(np.asarray(value, float)).T
            node, kind = group.create_dataset(name, data=data), "double"
        node.attrs["MATLAB_class"] = np.bytes_(kind)
        return node

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            store_value(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_sofa(path, convention="GeneralFIR", **entries):
    sofa = sofar.Sofa(convention)
    for name, value in entries.items():
        if hasattr(sofa, name):
            setattr(sofa, name, value)
        elif isinstance(value, str):
            sofa.add_attribute(name, value)
        else:
            sofa.add_variable(name, np.atleast_2d(value), "double", "IC")
    sofar.write_sofa(str(path), sofa, compression=0)


def to_x_axis_points(x):
    return np.outer(x, [1, 0, 0])


def to_spherical(points):
    x, y, z = np.transpose(points)
    angles = np.degrees([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))])
    return np.column_stack([angles[0] % 360, angles[1], np.linalg.norm(points, axis=-1)])


def save_sofa_receivers(path, rirs, fs, x, microphone, rotation_deg=(0, 0, 130), **changes):
    """Write a line in a rotated listener's frame, and a source in world coordinates."""
    rotation, origin = Rotation.from_euler("xyz", rotation_deg, degrees=True), np.array([3, 2, 1.0])
    entries = {
        "Data_IR": rirs[None],
        "Data_SamplingRate": fs,
        "Data_Delay": np.zeros((1, len(x))),
        "ListenerPosition": origin,
        "ListenerView": rotation.apply([0, 1, 0]),
        "ListenerView_Type": "cartesian",
        "ListenerView_Units": "metre",
        "ListenerUp": rotation.apply([0, 0, 1]),
        "ReceiverPosition": np.outer(x, [0, -1, 0]),
        "SourcePosition": to_spherical([origin + rotation.apply(microphone)]),
    }
    save_sofa(path, **entries | changes)


def save_sofa_sources(path, rirs, fs, x, microphone):
    """Write one measurement for each source, in random order and with a per-source delay."""
    rotation = Rotation.from_euler("z", -75, degrees=True)
    order = np.random.default_rng(0).permutation(len(x))
    delays = 3 * np.arange(len(x))
    trimmed = np.array([np.roll(row, -delay) for row, delay in zip(rirs, delays, strict=True)])
    save_sofa(
        path,
        Data_IR=trimmed[order, None],
        Data_SamplingRate=fs,
        Data_Delay=delays[order, None],
        ListenerPosition=rotation.apply(microphone),
        SourcePosition=to_spherical(rotation.apply(to_x_axis_points(x))[order] + 1e-9),
    )


def save_sofa_emitters(path, rirs, fs, x, microphone):
    save_sofa(
        path,
        "GeneralFIR-E",
        Data_IR=rirs.T[None, None],
        Data_SamplingRate=fs,
        Data_Delay=np.zeros((1, 1, len(x))),
        ListenerPosition=microphone,
        SourcePosition=[0, 0, 0],
        EmitterPosition=to_x_axis_points(x),
    )


def save_mono_directory(path, rirs, fs, suffix=".wav"):
    path.mkdir()
    for number, row in enumerate(rirs, 1):
        soundfile.write(path / f"Speaker {number}{suffix}", row, fs, "PCM_24")
    (path / "._Speaker 1.wav").write_bytes(b"what macOS leaves on a memory stick")
    (path / "notes.txt").write_text("Measured on Tuesday.")


def save_rew_directory(path, rirs, fs):
    """Write exports with different start times, as cropping around each peak produces."""
    path.mkdir()
    for number, row in enumerate(rirs):
        text = format_rew_text(
            row[5 * number :], fs, 5 * number / fs, peak=float(np.abs(row).max())
        )
        (path / f"L{number + 1}.txt").write_text(text, "utf-8")
    (path / "readme.txt").write_text("Measured on Tuesday.")


def make_audio_writer(subtype, container=None):
    return lambda path, rirs, fs: soundfile.write(path, rirs.T, fs, subtype, format=container)


def save_big_endian_npy(path, rirs, fs):
    np.save(path, np.asfortranarray(rirs.T, ">f8"))


def save_acoular(path, rirs, fs):
    with h5py.File(path, "w") as file:
        file.create_dataset("time_data", data=rirs.T).attrs["sample_freq"] = float(fs)


def save_hdf5(path, entries, **attributes):
    with h5py.File(path, "w") as file:
        file.update(entries)
        file.attrs.update(attributes)


def save_ita(path, data, fs, domain):
    fields = {"data": data, "samplingRate": fs, "domain": domain, "userData": np.ones((9, 200))}
    with path.open("wb") as file:
        scipy.io.savemat(file, {"ITA_TOOLBOX_AUDIO_OBJECT": fields})


def make_ragged(rirs):
    return [row[: len(row) - number] for number, row in enumerate(np.pad(rirs, ((0, 0), (0, 20))))]


def save_structs(path, rirs, fs):
    """Write `meas(k).ir` and `meas(k).t`, with a different start time for each channel."""
    times = np.arange(rirs.shape[1]) / fs
    entries = [(row[n:], times[n:], fs) for n, row in enumerate(rirs)]
    scipy.io.savemat(path, {"meas": np.array(entries, [(n, object) for n in ("ir", "t", "fs")])})


def build_table(rirs, fs, unit=1):
    """Return a column for each channel, indexed by time."""
    times = pd.Index(np.arange(rirs.shape[1]) / fs / unit, name="time")
    return pd.DataFrame(rirs.T, times).add_prefix("mic ")


def save_npy_directory(path, rirs, fs):
    path.mkdir()
    for number, row in enumerate(rirs):
        np.save(path / f"ch{number}.npy", row)
    (path / "elements.csv").write_text("x,y,z")


def save_csv_directory(path, rirs, fs):
    path.mkdir()
    for number, row in enumerate(rirs):
        build_table(row[None], fs).to_csv(path / f"ch{number}.csv")


# Writers that take (path, rirs, fs). A .npy file cannot store the rate.
WRITERS = {
    "float.wav": make_audio_writer("FLOAT"),
    "double.wav": make_audio_writer("DOUBLE"),
    "16 bit.WAV": make_audio_writer("PCM_16"),
    "24 bit.wav": make_audio_writer("PCM_24", "WAVEX"),
    "32 bit.wav": make_audio_writer("PCM_32", "RF64"),
    "24 bit.aiff": make_audio_writer("PCM_24"),
    "wav folder": save_mono_directory,
    "flac folder": lambda path, rirs, fs: save_mono_directory(path, rirs, fs, ".flac"),
    "rew folder": save_rew_directory,
    "last.npy": save_big_endian_npy,
    "first.npz": lambda path, rirs, fs: np.savez(path, h=rirs, fs=fs, mic=np.ones((13, 3))),
    "last.npz": lambda path, rirs, fs: np.savez_compressed(path, rirs.T, sample_rate=[fs]),
    "flat.mat": lambda path, rirs, fs: scipy.io.savemat(path, {"h": rirs.T, "Fs": fs, "N": 9600}),
    "struct.mat": lambda path, rirs, fs: scipy.io.savemat(
        path, {"out": {"name": "x", "data": {"ir": rirs}, "fs": fs}}, do_compression=True
    ),
    "cell.mat": lambda path, rirs, fs: scipy.io.savemat(
        path, {"h": np.fromiter(rirs, object), "fs": fs}
    ),
    "flat v73.mat": lambda path, rirs, fs: save_v73(path, h=rirs, fs=fs, note="long " * 40),
    "struct v73.mat": lambda path, rirs, fs: save_v73(path, out={"ir": rirs.T, "fs": fs}),
    "cell v73.mat": lambda path, rirs, fs: save_v73(path, h=make_ragged(rirs), fs=fs),
    "cell of structs v73.mat": lambda path, rirs, fs: save_v73(
        path, m=[{"ir": row, "fs": fs} for row in rirs]
    ),
    "ragged.mat": lambda path, rirs, fs: scipy.io.savemat(
        path, {"h": np.fromiter(make_ragged(rirs), object), "fs": fs}
    ),
    "structs.mat": save_structs,
    "numbered.npz": lambda path, rirs, fs: np.savez(path, *rirs, fs=fs),
    "timed.npz": lambda path, rirs, fs: np.savez(path, h=rirs, t=np.arange(rirs.shape[1]) / fs),
    "plain.h5": lambda path, rirs, fs: save_hdf5(path, {"rirs": rirs, "fs": fs}),
    "nested.hdf5": lambda path, rirs, fs: save_hdf5(path, {"a/b/time": rirs.T, "meta/fs": fs}),
    "groups.h5": lambda path, rirs, fs: save_hdf5(
        path, {f"mic{n}/ir": row for n, row in enumerate(rirs)}, SampleRate=str(fs)
    ),
    "acoular.h5": save_acoular,
    "hdf5 misnamed.wav": save_acoular,
    "wav misnamed.mat": make_audio_writer("FLOAT", "WAV"),
    "time.ita": lambda path, rirs, fs: save_ita(path, rirs.T, fs, "time"),
    "freq.ita": lambda path, rirs, fs: save_ita(path, np.fft.rfft(rirs).T, fs, "freq"),
    "columns.csv": lambda path, rirs, fs: build_table(rirs, fs).to_csv(path),
    "rows.txt": lambda path, rirs, fs: np.savetxt(path, rirs, "%.6g", header=f"fs = {fs} Hz"),
    "npy folder": save_npy_directory,
    "csv folder": save_csv_directory,
}
# Writers that also take the elements' x and the microphone.
SOFA_WRITERS = {
    "receivers.sofa": save_sofa_receivers,
    "rolled.sofa": lambda *arguments: save_sofa_receivers(*arguments, rotation_deg=(20, 0, 10)),
    "sources.sofa": save_sofa_sources,
    "emitters.sofa": save_sofa_emitters,
}


def save_in_format(name, directory, example):
    """Save the example, and return its path and the options that its format needs."""
    path, (_, measurement, truth) = directory / name, example
    if name in SOFA_WRITERS:
        x, microphone = measurement.array.x, np.array(truth.microphone)
        SOFA_WRITERS[name](path, measurement.rirs, measurement.fs, x, microphone)
        return path, {}
    WRITERS[name](path, measurement.rirs, measurement.fs)
    return path, {"spacing": 0.06} | ({"fs": measurement.fs} if "npy" in name else {})
