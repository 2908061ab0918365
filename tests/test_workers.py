"""Worker processes, and the choice between threads and processes."""

import math
import os
import signal
import subprocess
import sys

import pytest

from rgi_jax import InputError
from rgi_jax._runtime import workers
from rgi_jax.cli.workers import map_in_order

# It has no main guard. The workers inherit its pipes, so these close only when all have exited.
SCRIPT = """
import os, signal, sys, time
from rgi_jax._runtime.workers import map_in_processes

def generate_delays():
    yield 0
    if sys.argv[1] == "interrupt":  # while the workers start
        time.sleep(0.03)
        os.killpg(0, signal.SIGINT)
    yield 600

signal.signal(signal.SIGINT, signal.default_int_handler)
print("started", flush=True)
try:
    for _ in map_in_processes(time.sleep, generate_delays(), 2):
        os.kill(os.getpid(), signal.SIGKILL)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize(
    ("item_count", "max_workers", "options", "expected"),
    [
        (15, 8, {}, ("threads", 2)),
        (24, 8, {}, ("processes", 3)),
        (99, 1, {}, ("threads", 1)),
        (3, 8, {"items_per_process": 1}, ("processes", 3)),
        (99, 8, {"items_per_process": math.inf, "max_threads": 1}, ("threads", 1)),
    ],
)
def test_worker_policy(monkeypatch, item_count, max_workers, options, expected):
    monkeypatch.setattr(workers, "map_in_threads", lambda _, __, n: iter(["threads", n]))
    monkeypatch.setattr(workers, "map_in_processes", lambda _, __, n: iter(["processes", n]))
    assert tuple(workers.map_in_workers(str, [], item_count, max_workers, **options)) == expected


def test_processes_keep_the_order_and_get_the_environment():
    names = ["RGI_TEST", "JAX_PLATFORMS"] * 20
    outputs = workers.map_in_processes(os.getenv, names, 2, {"RGI_TEST": "value"})
    assert list(outputs) == ["value", "cpu"] * 20


def test_killed_worker_gives_an_input_error():
    with pytest.raises(InputError, match="--workers 1"):
        list(map_in_order(os._exit, [1, 1], 2, 2))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("fault", ["interrupt", "kill"])
def test_workers_exit_with_their_parent(tmp_path, fault):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, fault]
    process = subprocess.run(
        command, capture_output=True, text=True, timeout=120, start_new_session=True
    )
    assert process.returncode == {"interrupt": 130, "kill": -signal.SIGKILL}[fault]
    assert process.stdout == "started\n" and "Traceback" not in process.stderr
