"""Run-time checks of annotations, one measurement that many tests share, and the `rgi` command."""

import json
import os
import pkgutil
import tempfile
from importlib.metadata import version
from typing import NamedTuple

import jaxtyping
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax._runtime.memory import reuse_freed_memory

os.environ["MPLBACKEND"] = "agg"  # no window may open

# Most programs here run for less time than XLA would spend on optimising them; the solver's set
# their own level. Subprocesses inherit this. Later JAX has only the slower code generator.
QUICK_TO_COMPILE = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    QUICK_TO_COMPILE += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_TO_COMPILE)
reuse_freed_memory()

# The search calls small functions thousands of times, and `typing.Self` cannot be checked.
UNCHECKED = {"solver", "inference", "signal", "signal.beams", "signal.detection"}
MODULES = {module.name for module in pkgutil.iter_modules(rgi.__path__)} | {
    f"signal.{module.name}" for module in pkgutil.iter_modules([f"{rgi.__path__[0]}/signal"])
}
jaxtyping.install_import_hook(
    ["data_builders", *(f"rgi_jax.{name}" for name in MODULES - UNCHECKED)],
    "beartype.beartype(conf=beartype.BeartypeConf(is_pep484_tower=True))",
)


def pytest_configure(config):
    """Subprocesses reuse what this one compiles, and the user's own cache stays as it is."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")


def pytest_collection_modifyitems(items):
    """The slow files first, so that no worker is left alone with one at the end."""
    slow_directories = ("cost_volume", "inference", "training")
    items.sort(key=lambda item: item.path.parent.name not in slow_directories)


@pytest.fixture
def unchecked():
    """For input of a wrong type or shape, which must reach the product's own checks."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture(scope="session")
def example():
    """A tilted room heard by the paper's array, with its truth. Its samples are read-only."""
    from rgi_jax.evaluation import Example, simulated_examples

    room = rgi.Room(
        distances=np.array([0.55, 2.1, 4.2, 1.7, 1.05, 1.62]),
        tilts=np.radians([4.0, -6.0, 3.0, 8.0]),
        microphone=np.array([0.62, 2.35, 0.0]),
        absorption=np.array([0.3, 0.2, 0.4, 0.3, 0.25, 0.5]),
    )
    (name, measurement, truth), *_ = simulated_examples(1, room=room)
    rirs = 0.5 * measurement.rirs / np.abs(measurement.rirs).max()
    rirs.flags.writeable = False
    return Example(name, rgi.Measurement(rirs, 48_000, measurement.array), truth)


@pytest.fixture(scope="session")
def clean():
    """Ideal responses in the shared room, read-only."""
    from tests.rooms import simulate_ideal

    rirs = simulate_ideal()
    rirs.flags.writeable = False
    return rirs


@pytest.fixture(scope="session")
def soundbar():
    """The same through coloured, directive drivers, with noise."""
    from tests.rooms import simulate_realistic

    rirs = simulate_realistic()
    rirs.flags.writeable = False
    return rirs


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run_rgi(capfd, tmp_path, monkeypatch):
    """Run `rgi` in this process, in an empty folder."""
    from rgi_jax.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Run(status, *capfd.readouterr())

    return run
