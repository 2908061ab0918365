"""`infer_many` returns each room's result or error in input order."""

import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import rgi_jax as rgi
from rgi_jax._runtime.workers import QUEUED_PER_WORKER, map_in_threads
from rgi_jax.inference import batch

UNGUARDED_SCRIPT = """
import jax, numpy as np, rgi_jax as rgi
from rgi_jax._runtime import workers

print("started")
jax.config.update("jax_compilation_cache_dir", "cache")
workers.map_in_threads = None
array = rgi.LinearArray.uniform(4, 0.1)
rooms = [rgi.Measurement(np.ones((4, 999)), rate, array) for rate in range(100, 116)]
print(*rgi.infer_many(rooms, workers=2), sep="\\n")
"""


def test_batch_results_equal_single_results(example, capsys):
    measurement = example.measurement
    expected = rgi.infer(
        measurement.rirs, measurement.fs, measurement.array, nearer="floor", latency=0
    )
    rooms = [
        measurement,
        replace(measurement, rirs=0 * measurement.rirs),
        [measurement],
        replace(measurement, array=None),
    ]
    first, silent, listed, without_array = rgi.infer_many(
        iter(rooms), nearer="floor", latency=0, workers=2
    )
    assert first.walls == listed.walls == expected.walls
    assert isinstance(silent, rgi.InputError) and "elements" in str(without_array)
    assert "4/4" in capsys.readouterr().err


def test_options_apply_to_all_rooms_and_failures_keep_their_index(example, monkeypatch, capsys):
    calls = []

    def fuse(rirs, fs, array, **options):
        if fs != 48_000:
            raise ZeroDivisionError
        calls.append((array, options))
        return replace(example.truth, latencies=tuple(options["latency"]))

    monkeypatch.setattr(batch, "fuse", fuse)
    late = replace(example.measurement, array=None, start_time=0.25)
    array = rgi.LinearArray.uniform(13, 0.05)
    failed, result = rgi.infer_many(
        [replace(late, fs=44_100), late],
        array=array, latency=1.0, microphone_distance=(2, 3), progress=False,
    )  # fmt: skip
    assert "ZeroDivisionError" in str(failed) and result.latencies == (1.0,)
    assert calls == [(array, {"latency": [0.75], "microphone_distance": [(2, 3)]})]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "best"}, "method"),
        ({"workers": 0}, "workers"),
        ({"temperature": 900}, "temp"),
        ({"hight": 2}, "hight"),
    ],
)
def test_invalid_option_is_rejected_once(example, options, message):
    with pytest.raises(rgi.InputError, match=message):
        rgi.infer_many([example.measurement], **options)


def test_non_measurement_input_is_rejected(example):
    assert rgi.infer_many([], progress=False) == []
    for wrong in ([example.measurement.rirs], ["room.wav"], 3):
        with pytest.raises(rgi.InputError, match=r"rgi\.Measurement"):
            rgi.infer_many(wrong)


def test_threads_preserve_order_and_bound_read_ahead():
    second_done, items = threading.Event(), iter(range(100))

    def run_job(item):
        if item:
            second_done.set()
        assert second_done.wait(60)
        return item

    answers = map_in_threads(run_job, items, 2)
    assert next(answers) == 0
    skipped = next(items)
    assert skipped <= 2 * QUEUED_PER_WORKER + 1
    assert list(answers) == [item for item in range(1, 100) if item != skipped]


def test_processes_do_not_run_the_script_again(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    run = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    started, *errors = run.stdout.splitlines()
    assert started == "started"
    assert all(f"{rate} Hz" in line for rate, line in zip(range(100, 116), errors, strict=True))
