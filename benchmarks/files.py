"""Timings for reading each format, for exporting, and for long files."""

import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd
import scipy.io
import sofar
import soundfile

import rgi_jax as rgi
from benchmarks.harness import print_table, time_interleaved
from rgi_jax.cli.reading_options import ReadingOptions
from rgi_jax.cli.solving import Bounds, Solver, Solving
from rgi_jax.evaluation import Example, simulated_examples
from rgi_jax.io.suffixes import SUFFIXES
from tests.files import writers

FS, CHANNELS, SPACING = 48_000, 32, 0.03
NOISE_FLOOR = 1e-4


def extend_with_noise(example: Example, seconds: float) -> Example:
    """Return the first 100 ms of the responses, followed by noise up to `seconds`."""
    short = example.measurement.rirs[:, : FS // 10]
    rirs = np.random.default_rng(0).normal(0, NOISE_FLOOR, (round(seconds * FS), CHANNELS)).T
    rirs[:, : short.shape[1]] += 0.5 * short / np.abs(short).max()
    measurement = rgi.Measurement(rirs.astype(np.float32), FS, example.measurement.array)
    return example._replace(measurement=measurement)


def load_hdf5(path: Path, name: str) -> np.ndarray:
    with h5py.File(path) as file:
        return file[name][()]


# The standard loader for each format, without validation.
PEERS: dict[str, tuple[str, Callable[[Path], object]]] = {
    "float.wav": ("soundfile.read", soundfile.read),
    "24 bit.wav": ("soundfile.read", soundfile.read),
    "flac folder": ("soundfile.read", lambda p: [soundfile.read(f) for f in p.glob("*.flac")]),
    "rew folder": ("numpy.loadtxt", lambda p: [np.loadtxt(f, skiprows=10) for f in p.glob("L*")]),
    "last.npz": ("numpy.load", lambda path: dict(np.load(path))),
    "struct.mat": ("scipy.io.loadmat", scipy.io.loadmat),
    "receivers.sofa": ("sofar.read_sofa", lambda path: sofar.read_sofa(path, verbose=False)),
    "plain.h5": ("h5py", partial(load_hdf5, name="rirs")),
    "acoular.h5": ("h5py", partial(load_hdf5, name="time_data")),
    "time.ita": ("scipy.io.loadmat", partial(scipy.io.loadmat, appendmat=False)),
    "ragged.mat": ("scipy.io.loadmat", scipy.io.loadmat),
    "structs.mat": ("scipy.io.loadmat", scipy.io.loadmat),
    "npy folder": ("numpy.load", lambda p: np.stack([np.load(f) for f in p.glob("*.npy")])),
    "columns.csv": ("pandas.read_csv", pd.read_csv),
    "rows.txt": ("numpy.loadtxt", np.loadtxt),
}
# For one second of these formats the fixed overhead dominates, so they are also timed on ten.
FASTEST_FORMATS = ("plain.h5", "acoular.h5", "time.ita", "ragged.mat", "npy folder")


def benchmark_reading(
    example: Example, directory: Path, names: Iterable[str]
) -> Iterator[dict[str, object]]:
    directory.mkdir()
    for name in names:
        peer_name, peer = PEERS[name]
        path, _ = writers.save_in_format(name, directory, example)
        read = partial(rgi.read_measurement, path, fs=FS)
        rgi_timing, peer_timing = time_interleaved(read, partial(peer, path), budget=0.5)
        yield {
            "Form": name,
            "Ours, ms": f"{1e3 * rgi_timing.best:.1f}",
            "Peer": peer_name,
            "Peer, ms": f"{1e3 * peer_timing.best:.1f}",
            "Ratio": f"{peer_timing.best / rgi_timing.best:.1f}x",
        }


def benchmark_long_files(example: Example, directory: Path) -> Iterator[dict[str, object]]:
    def find_room(path: Path) -> None:
        Solver("hybrid", Solving(), Bounds()).solve(ReadingOptions(SPACING).read(str(path)))

    def run_command(path: Path) -> None:
        command = [sys.executable, "-m", "rgi_jax", "infer", str(path), f"--spacing={SPACING}"]
        subprocess.run(command, check=True, capture_output=True)

    for subtype in ("FLOAT", "PCM_24"):
        paths = {seconds: directory / f"{seconds}.wav" for seconds in (0.1, 10)}
        for seconds, path in paths.items():
            soundfile.write(
                path, extend_with_noise(example, seconds).measurement.rirs.T, FS, subtype
            )
        files = time_interleaved(*(partial(find_room, path) for path in paths.values()))
        runs = time_interleaved(*(partial(run_command, path) for path in paths.values()))
        for work, (short, long) in {"one more file": files, "whole command": runs}.items():
            yield {
                "WAV": subtype,
                "Work": work,
                "100 ms, s": f"{short.best:.2f}",
                "10 s, s": f"{long.best:.2f}",
                "Times as long": f"{long.best / short.best:.2f}",
            }


def benchmark_exports(result: rgi.Result, directory: Path) -> Iterator[dict[str, object]]:
    for suffix in SUFFIXES:
        (timing,) = time_interleaved(
            partial(rgi.export, result, directory / f"room{suffix}"), budget=0.2
        )
        yield {
            "Export": suffix,
            "First, with imports, ms": f"{1e3 * timing.first:.0f}",
            "Later, ms": f"{1e3 * timing.best:.1f}",
        }


def main() -> None:
    array = rgi.LinearArray.uniform(CHANNELS, SPACING)
    (example,) = simulated_examples(1, array=array, effects=rgi.Effects())
    with TemporaryDirectory() as name:
        directory = Path(name)
        for seconds, names in ((1, PEERS), (10, FASTEST_FORMATS)):
            rows = benchmark_reading(
                extend_with_noise(example, seconds), directory / str(seconds), names
            )
            print_table(f"Reading {seconds} s of 32 channels", rows)
        print_table("From a 32-channel file to its room", benchmark_long_files(example, directory))
        print_table(
            "Export", benchmark_exports(rgi.infer(example.measurement.rirs, FS, array), directory)
        )


if __name__ == "__main__":
    main()
