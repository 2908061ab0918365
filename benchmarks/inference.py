"""Time and memory of inference: start-up, each kind of input, and batches. Linux only."""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import soundfile

import rgi_jax as rgi
from benchmarks._examples import (
    ANY_AZIMUTH,
    CONDITIONS,
    FURNISHED_CONDITIONS,
    FurnishedCondition,
    generate_examples,
    make_ring,
    simulate_furnished_examples,
)
from benchmarks.harness import print_table, time_call, time_interleaved
from benchmarks.simulation import simulate_with_pyroomacoustics
from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax._runtime.workers import map_in_threads
from rgi_jax.evaluation import Example, infer_measurement
from rgi_jax.simulation import HOME

SEED = 77
ROOM_COUNT = 3  # of each kind of input
MEASUREMENT_COUNT, FILE_COUNT = 8, 32  # measurements, which are repeated to make many
# A child inherits its parent's peak memory, so a small intermediate process measures it.
MEMORY_MONITOR = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
RGI_INFER = ("-m", "rgi_jax", "infer", "--json", "--spacing", 0.06)
KINDS = {
    "home": (FurnishedCondition(HOME, positions=30), ROOM_COUNT),
    "l-shape": (FURNISHED_CONDITIONS["l-shape"], 2),
    "dense": (FurnishedCondition(HOME, rgi.LinearArray.uniform(256, 0.004)), 2),
    "ring": (FurnishedCondition(ANY_AZIMUTH, rgi.SpatialArray(make_ring(13, 0.15))), ROOM_COUNT),
}


class Run(NamedTuple):
    seconds: float
    megabytes: int


@cache
def get_examples(kind: str) -> list[Example]:
    if kind == "soundbar":
        return list(
            generate_examples(replace(CONDITIONS[kind], rooms=(1, 1, MEASUREMENT_COUNT), seed=SEED))
        )
    return list(simulate_furnished_examples(*KINDS[kind], SEED))


@cache
def time_reference_simulation() -> float:
    """Return the seconds that pyroomacoustics takes for one of the paper's rooms, on one core."""
    rooms = list(map(rgi.Room, *jax.device_get(rgi.sample_rooms(jax.random.key(SEED), 20))))
    array = CONDITIONS["paper"].linear_array
    return time_interleaved(lambda: [simulate_with_pyroomacoustics(array, room) for room in rooms])[
        0
    ].best / len(rooms)


def run_python(*arguments: object, cache: Path) -> Run:
    """Run Python in a new process; return its time and its largest process's peak memory."""
    watched = ["env", f"JAX_COMPILATION_CACHE_DIR={cache}", sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", MEMORY_MONITOR, *watched])
    return Run(time.perf_counter() - start, int(printed.split()[-1]) // 1000)


def save_measurements(directory: Path, measurements: Sequence[rgi.Measurement]) -> list[Path]:
    files = [directory / f"{index}.wav" for index in range(len(measurements))]
    for file, measurement in zip(files, measurements, strict=True):
        soundfile.write(file, measurement.rirs.T, int(measurement.fs), "FLOAT")
    return files


def benchmark_startup(directory: Path) -> Iterator[dict[str, object]]:
    """Yield cold and warm start-up costs. Each kind of room has a separate, empty cache."""
    for kind in ("soundbar", "l-shape"):
        files = save_measurements(directory, get_examples(kind)[0].measurements)
        run = partial(run_python, cache=directory / kind)
        infer = partial(run, *RGI_INFER, *files, *["--fuse"] * (len(files) > 1))
        cold = infer()
        pairs = [(run("-c", "import jax, flax.linen"), infer()) for _ in range(2)]
        imports, warm = map(min, zip(*pairs, strict=True))
        yield {
            "Room": kind,
            "Positions": len(files),
            "No cache, s": f"{cold.seconds:.1f}",
            "Warm cache, s": f"{warm.seconds:.2f}",
            "Times the imports": f"{warm.seconds / imports.seconds:.1f}",
            "No cache, MB": cold.megabytes,
            "Warm cache, MB": warm.megabytes,
        }


def decimate_channels(measurement: rgi.Measurement, channels: int) -> rgi.Measurement:
    step = len(measurement.rirs) // channels
    array = rgi.LinearArray(measurement.array.x[::step])
    return rgi.Measurement(measurement.rirs[::step], measurement.fs, array)


def build_constraints(truth: rgi.Result) -> dict[str, Any]:
    return {
        "height": truth.height,
        "microphone_distance": [float(np.linalg.norm(truth.microphones[0]))],
        "bounds": rgi.WallBounds(floor=truth.walls["floor"].distance),
    }


def iter_inputs() -> Iterator[tuple[str, list[partial]]]:
    """Yield named inference calls. Rows that differ only in options share their rooms."""
    call, homes = partial(partial, infer_measurement), get_examples("home")
    yield "line of 13", [call(example.measurements[0]) for example in homes]
    yield (
        "with three lengths taped",
        [call(e.measurements[0], **build_constraints(e.truth)) for e in homes],
    )
    yield (
        "told rectangular",
        [call(example.measurements[0], shape="rectangular") for example in homes],
    )
    yield "ring of 13", [call(example.measurement) for example in get_examples("ring")]
    for channels in (32, 64, 128, 256):
        lines = [
            decimate_channels(example.measurement, channels) for example in get_examples("dense")
        ]
        yield f"line of {channels}", [call(example) for example in lines]
    yield (
        "L-shape, 3 positions",
        [call(*example.measurements) for example in get_examples("l-shape")],
    )
    for count in (3, 30):
        yield f"{count} positions", [call(*homes[0].measurements[:count])]


def benchmark_compiled_calls() -> Iterator[dict[str, object]]:
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda *event, **_: compiled.append(event))

    def time_without_compilation(call: partial) -> tuple[float, float]:
        while True:
            compiled.clear()
            start, wall_seconds = time.process_time(), time_call(call)
            if not compiled:
                return wall_seconds, time.process_time() - start

    for name, calls in iter_inputs():
        wall_seconds, cpu_seconds = np.mean(
            list(map_in_threads(time_without_compilation, calls, 1)), axis=0
        )
        yield {
            "Input": name,
            "A room, s": f"{wall_seconds:.2f}",
            "Of CPU, s": f"{cpu_seconds:.2f}",
            "Times one simulation": f"{wall_seconds / time_reference_simulation():.0f}",
            "Peak so far, MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000,
        }


def benchmark_batches(directory: Path, cache: Path) -> Iterator[dict[str, object]]:
    """Yield the time per room, including worker start-up but not the command's start-up."""

    def format_row(
        way: str, kind: str, seconds: float, megabytes: object = "-"
    ) -> dict[str, object]:
        return {
            "Way": way,
            "Rooms": kind,
            "A room, s": f"{seconds:.3f}",
            "Times one simulation": f"{seconds / time_reference_simulation():.0f}",
            "Largest process, MB": megabytes,
        }

    many = partial(rgi.infer_many, progress=False)
    for kind in ("home", "soundbar"):
        measurements = [one for example in get_examples(kind) for one in example.measurements[:3]][
            :MEASUREMENT_COUNT
        ]
        many(measurements)  # fills the cache
        files, infer = (
            save_measurements(directory, measurements),
            partial(run_python, *RGI_INFER, cache=cache),
        )
        one, every = infer(files[0]), infer(*files * (FILE_COUNT // MEASUREMENT_COUNT))
        marginal_seconds = (every.seconds - one.seconds) / (FILE_COUNT - 1)
        yield format_row(
            f"`rgi infer`, {FILE_COUNT} files", kind, marginal_seconds, every.megabytes
        )
    for way, rooms, workers in (
        ("one core", measurements, 1),
        ("threads", measurements, count_usable_cores()),
        ("processes", measurements * (FILE_COUNT // MEASUREMENT_COUNT), count_usable_cores()),
    ):
        elapsed_seconds = time_call(partial(many, rooms, workers=workers))
        yield format_row(
            f"`rgi.infer_many`, {len(rooms)} rooms, {way}", kind, elapsed_seconds / len(rooms)
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        shared = directory / "l-shape"  # its programs serve the later tables too
        jax.config.update("jax_compilation_cache_dir", str(shared))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        print_table("`rgi infer` on one room", benchmark_startup(directory))
        print_table("One room in Python, once compiled", benchmark_compiled_calls())
        print_table("Many rooms", benchmark_batches(directory, shared))


if __name__ == "__main__":
    main()
