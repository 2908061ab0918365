"""Faults outside the main loop: a truncated cache entry, and signals during start-up."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rgi_jax._runtime.interrupts import propagate_interrupts

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

TRUNCATE_AND_RECOMPILE = """
from rgi_jax.cli.workers import use_compilation_cache
use_compilation_cache()
import os, pathlib, jax, numpy as np

def double(values):
    return 2 * values

def compile_and_run(size):
    jax.clear_caches()
    assert jax.jit(double)(np.ones(size)).sum() == 2 * size

def list_entries():
    return set(pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"]).glob("jit_double-*"))

compile_and_run(2)
(intact,) = list_entries()
modified, is_zlib = intact.stat().st_mtime_ns, intact.read_bytes().startswith(b"x")
compile_and_run(3)
(truncated,) = list_entries() - {intact}
for size in (0, 100):
    os.truncate(truncated, size)
    compile_and_run(3)
    assert truncated.stat().st_size > 100
jax.config.update("jax_raise_persistent_cache_errors", True)
compile_and_run(3)
assert not is_zlib or intact.stat().st_mtime_ns == modified
"""
INTERRUPT_IMPORT = """
import runpy, signal, sys

def interrupt_import(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt_import)
runpy.run_module({program!r}, run_name="__main__")
"""
TERMINATE_AFTER_JOIN = """
import os, signal, socket
from rgi_jax.training.devices import join_hosts

with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    port = probe.getsockname()[1]
join_hosts(f"127.0.0.1:{port}", 1, 0)
os.kill(os.getpid(), signal.SIGTERM)
"""


def run_script(script, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_truncated_cache_entry_is_rewritten_without_a_warning(tmp_path):
    process = run_script(
        TRUNCATE_AND_RECOMPILE,
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr


@pytest.mark.parametrize(
    ("program", "module", "status"),
    [("rgi_jax", "tyro", 130), ("rgi_jax", "numpy", 130), ("train", "tyro", -signal.SIGINT)],
)
def test_ctrl_c_during_an_import_prints_nothing(program, module, status):
    process = run_script(INTERRUPT_IMPORT.format(program=program, module=module), "evaluate")
    assert (process.returncode, process.stderr) == (status, "")


@pytest.fixture
def default_sigint():
    """A background job inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_ctrl_c_that_an_extension_module_converts_is_still_an_interrupt(default_sigint):
    with pytest.raises(KeyboardInterrupt), propagate_interrupts():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt as error:
            raise ImportError("initialization failed") from error


def test_ctrl_c_in_a_garbage_collection_callback_is_not_lost(default_sigint):
    def raise_sigint_once(*_):
        gc.callbacks.remove(raise_sigint_once)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), propagate_interrupts():
        gc.callbacks.append(raise_sigint_once)
        gc.collect(0)
        for _ in range(1000):
            time.sleep(0.01)


def test_sigterm_after_joining_the_hosts_terminates_the_process():
    assert run_script(TERMINATE_AFTER_JOIN).returncode == -signal.SIGTERM
