"""The effect of fine-tuning on 200 measurements, in similar rooms and in default rooms."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import rgi_jax as rgi
from benchmarks.harness import print_table
from rgi_jax.evaluation import evaluate, infer_measurement, simulated_examples
from rgi_jax.io.writers.wav import write_wav
from rgi_jax.training import PRESETS, MeasuredConfig, train
from rgi_jax.training.memory import reuse_freed_memory

ROOMS = 200
TUNING_SEED, TEST_SEED = 11, 12
DISTRIBUTION_SHIFTS: dict[str, dict[str, Any]] = {
    "Array 2.5 to 4 m from the back wall": {
        "prior": rgi.RoomPrior(back=(2.5, 4.0), front=(2.0, 4.0)),
        "effects": rgi.Effects(),
    },
}


def format_errors(checkpoint: Path | None, **conditions: Any) -> str:
    solve = partial(infer_measurement, method="crnn", checkpoint=checkpoint)
    examples = simulated_examples(ROOMS, seed=TEST_SEED, **conditions)
    scores = evaluate(examples, {"crnn": solve})["crnn"].scores
    return f"{scores.mean_cm:.1f} cm, {scores.mean_deg:.2f} deg"


def run_fine_tuning(directory: Path, **conditions: Any) -> Path:
    for name, measurement, truth in simulated_examples(ROOMS, seed=TUNING_SEED, **conditions):
        write_wav(directory / f"{name}.wav", measurement.rirs, measurement.fs)
        rgi.export(truth, directory / f"{name}.json")
    train(replace(PRESETS["finetune"], measured=MeasuredConfig(str(directory))), directory / "run")
    return directory / "run"


def measure_rows() -> Iterator[dict[str, object]]:
    ordinary = format_errors(None)
    for name, conditions in DISTRIBUTION_SHIFTS.items():
        with TemporaryDirectory() as directory:
            tuned = run_fine_tuning(Path(directory), **conditions)
            yield {
                "Shifted set": name,
                "Shipped": format_errors(None, **conditions),
                "Fine-tuned": format_errors(tuned, **conditions),
                "Ideal rooms, shipped": ordinary,
                "Ideal rooms, fine-tuned": format_errors(tuned),
            }


def main() -> None:
    reuse_freed_memory()
    print_table("Fine-tuning: mean E_d and E_theta", list(measure_rows()))


if __name__ == "__main__":
    main()
