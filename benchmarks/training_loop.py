"""train.py's throughput against the bare step's, and its memory with more data. Linux only."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import jax

import data_builders
from benchmarks.harness import print_table, time_call
from rgi_jax.network import build_network
from rgi_jax.training import PRESETS, read_metrics
from rgi_jax.training.dataset import DatasetSource
from rgi_jax.training.fresh import FreshSource
from rgi_jax.training.memory import reuse_freed_memory
from rgi_jax.training.step import initialize_state, train_step

ROOT = Path(__file__).parents[1]
DATASETS = ("smoke", "small")  # 200 and 5,000 rooms
# Steps between validations, saves and pictures: eight times as many of those as in the preset.
PERIOD = 128
POOL, VALIDATION_ROOMS = 2048, 256  # so that each period simulates one pool
PRESET = PRESETS["compact"]


def measure_loop(directory: Path, dataset: str | None) -> tuple[float, float]:
    """Return rooms per second in the third period, after compilation, and the peak megabytes."""
    workdir = directory / f"run-{dataset}"
    options = (
        f"--steps {3 * PERIOD} --validate-every {PERIOD} --log-every {PERIOD} "
        f"--fresh.pool {POOL} --fresh.validation-rooms {VALIDATION_ROOMS}"
    ).split()
    if dataset:
        # A separate process, so that the build does not count towards the run's memory.
        build = [sys.executable, "-m", "data_builders", dataset, "--data-dir", str(directory)]
        subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
        options += ["--source", "dataset", "--dataset", dataset, "--data-dir", str(directory)]
    command = [sys.executable, "train.py", "--workdir", str(workdir), *options]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed")
    rates = [r["train/rooms_per_s"] for r in read_metrics(workdir) if "train/rooms_per_s" in r]
    return rates[-1], usage.ru_maxrss / 1e3


def measure_step_rate(dataset: Path | None) -> float:
    """Return rooms per second without I/O, but with simulation and feature extraction."""
    config = replace(PRESET, fresh=replace(PRESET.fresh, pool=POOL))
    model = build_network(config.network)
    source = DatasetSource(config, model, dataset) if dataset else FreshSource(config, model)
    batch = next(source.iterate_training(0))
    features, _ = jax.eval_shape(source.extract_examples, batch)
    step = jax.jit(
        partial(train_step, config, model, source.extract_examples, rate=config.learning_rate),
        donate_argnums=0,
    )
    state, _ = step(jax.jit(partial(initialize_state, config, model, features))(), batch)
    state, _ = jax.block_until_ready(step(state, batch))

    def run_period() -> object:
        latest = state
        for step_batch in (
            [batch] * PERIOD if dataset else islice(source.iterate_training(0), PERIOD)
        ):
            latest, _ = step(latest, step_batch)
        return latest

    return PERIOD * config.batch_size / time_call(run_period)


def measure_rows(directory: Path) -> Iterator[dict[str, object]]:
    # The runs come first: a child's peak memory is never less than its parent's.
    runs = {dataset: measure_loop(directory, dataset) for dataset in (None, *DATASETS)}
    fresh, stored = (
        measure_step_rate(None),
        measure_step_rate(data_builders.prepare(DATASETS[0], directory)),
    )
    for dataset, (rate, megabytes) in runs.items():
        step_rate = stored if dataset else fresh
        yield {
            "Source": f"{data_builders.CONFIGS[dataset].rooms[0]} stored" if dataset else "fresh",
            "train.py, rooms/s": f"{rate:.0f}",
            "Bare step, rooms/s": f"{step_rate:.0f}",
            "Ratio": f"{rate / step_rate:.0%}",
            "Peak, MB": f"{megabytes:.0f}",
        }


def main() -> None:
    reuse_freed_memory()  # as train.py does
    with TemporaryDirectory() as directory:
        print_table("The training loop, `compact`", measure_rows(Path(directory)))


if __name__ == "__main__":
    main()
