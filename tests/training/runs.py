"""Helpers that inspect work directories and wait for subprocesses."""

import time

import jax
import numpy as np

from rgi_jax.network import store
from rgi_jax.training import read_metrics

TIMEOUT_SECONDS = 900


def read_series(workdir, name="train/loss"):
    return np.array([record[name] for record in read_metrics(workdir) if name in record])


def list_steps(workdir):
    return store.list_saved_steps(workdir / store.STEPS_DIRECTORY)


def assert_same_final_state(workdir, other):
    """Assert equal loss histories, and equal final weights, optimiser states and progress."""
    for name in ("train/loss", "validation/loss"):
        np.testing.assert_array_equal(read_series(workdir, name), read_series(other, name))
    assert list_steps(workdir) == list_steps(other)
    checkpoints = [
        directory / store.STEPS_DIRECTORY / str(list_steps(directory)[-1])
        for directory in (workdir, other)
    ]
    assert store.read_description(checkpoints[0]) == store.read_description(checkpoints[1])
    for item in ("variables", "optimizer"):
        jax.tree.map(
            np.testing.assert_array_equal,
            *(store.read_tree(checkpoint, item) for checkpoint in checkpoints),
        )


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_for_exit(process, status=0):
    """Assert that `process` exits with `status`, and return its standard error."""
    _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == status, stderr
    return stderr
