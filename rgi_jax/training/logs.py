"""A run's logs: progress lines, JSON Lines and TensorBoard events."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import jax

from rgi_jax.io.writers.atomic import write_atomically
from rgi_jax.training.config import TrainConfig

METRICS_FILE, EVENTS_DIRECTORY = "metrics.jsonl", "tensorboard"


def print_status(line: str) -> None:
    """Print `line` to standard error on host 0, ignoring a closed stream."""
    if jax.process_index() == 0 and sys.stderr:
        with suppress(OSError, ValueError):
            print(line, file=sys.stderr, flush=True)


def read_metrics(workdir: str | os.PathLike) -> list[dict[str, Any]]:
    """Read a run's logged metrics.

    Args:
        workdir: The run's work directory.

    Returns:
        The records in order, each with a `step` and `train/...` or `validation/...` values. The
        list is empty if nothing was logged.
    """
    path = Path(workdir) / METRICS_FILE
    # After the last line break is nothing, or a line that was truncated by a kill.
    return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []


class Logs:
    """The log files, written by host 0. Records after the resumed step are discarded."""

    def __init__(self, workdir: Path, config: TrainConfig, step: int) -> None:
        self._workdir, self._config = workdir, config
        self._last_log = self._start = (step, time.perf_counter())
        self._events, self._wait_seconds = None, 0.0
        if jax.process_index() == 0:
            from rgi_jax.training.events import EventLog  # tensorboardX is slow to import

            records = (record for record in read_metrics(workdir) if record["step"] <= step)
            write_atomically(workdir / METRICS_FILE, b"".join(map(_encode_record, records)))
            self._events = EventLog(workdir / EVENTS_DIRECTORY, step)

    def start_clock(self, step: int) -> None:
        """Restart timing at `step`, so that the throughput excludes compilation."""
        self._last_log = self._start = (step, time.perf_counter())
        self._wait_seconds = 0.0

    def time_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield `batches`, and count the time that the loop waits for each."""
        while True:
            start = time.perf_counter()
            batch = next(batches)
            self._wait_seconds += time.perf_counter() - start
            yield batch

    def log_training(self, step: int, loss: float, learning_rate: float) -> None:
        now = (step, time.perf_counter())
        recent_rate, overall_rate = (
            max(now[0] - then[0], 1) / (now[1] - then[1]) for then in (self._last_log, self._start)
        )
        wait_fraction = self._wait_seconds / (now[1] - self._last_log[1])
        self._last_log, self._wait_seconds = now, 0.0
        size, steps = self._config.batch_size, self._config.steps
        self._write_record(
            step,
            "train",
            loss=loss,
            learning_rate=learning_rate,
            rooms_per_s=recent_rate * size,
            data_wait=wait_fraction,
        )
        remaining = timedelta(seconds=round((steps - step) / overall_rate))
        throughput = f"{overall_rate * size:.0f} rooms/s"
        print_status(f"step {step}/{steps}  loss {loss:.3f}  {throughput}  {remaining} left")

    def log_validation(self, step: int, means: dict[str, float], is_best: bool) -> None:
        self._write_record(step, "validation", **means)
        errors = f"E_d {means['error_cm']:.1f} cm  E_theta {means['error_deg']:.2f} degrees"
        print_status(f"  validation loss {means['loss']:.3f}  {errors}{'  (best)' * is_best}")

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _write_record(self, step: int, group: str, **values: float) -> None:
        if self._events:
            named = {f"{group}/{name}": value for name, value in values.items()}
            with (self._workdir / METRICS_FILE).open("ab") as file:
                file.write(_encode_record({"step": step, **named}))
            self._events.write(step, named)


def _encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
