"""Tiny runs of the real train.py, which share one compilation cache."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import train

ROOT = Path(__file__).parents[2]
DEFAULT_OPTIONS = (
    "--preset smoke --source fresh --steps 24 --batch-size 8 --warmup-steps 2 --validate-every 6 "
    "--log-every 1 --patience 9 --fresh.pool 32 --fresh.reuse 2 --fresh.validation-rooms 12 "
    "--fresh.order 2 --fresh.varied-arrays 0 --fresh.channels 5 --fresh.spacing 0.15 "
    "--network.channels 8 --network.gru-width 8 --network.dense-width 16 --network.peaks 16 "
    "--network.conv-dropout 0.1"
)


@pytest.fixture(scope="package")
def cache(tmp_path_factory):
    directory, previous = (
        str(tmp_path_factory.mktemp("cache")),
        jax.config.jax_compilation_cache_dir,
    )
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(previous or directory)
    yield previous or directory
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(previous)


@pytest.fixture(scope="package")
def run(cache):
    """Run train.py in this process, and return its exit status."""

    def run_training(workdir, *arguments, options=DEFAULT_OPTIONS):
        return train.main([*options.split(), "--workdir", str(workdir), *map(str, arguments)])

    return run_training


@pytest.fixture
def start(cache):
    """Start train.py in a subprocess, which is killed when the test ends."""
    processes = []

    def start_training(workdir, *arguments, options=DEFAULT_OPTIONS, devices=1, preamble=""):
        script = f"{preamble}\nimport runpy; runpy.run_path('train.py', run_name='__main__')"
        command = [sys.executable, "-c", script, *options.split(), "--workdir", workdir, *arguments]
        settings = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_COMPILATION_CACHE_DIR": cache}
        environment = os.environ | settings | {"JAX_PLATFORMS": "cpu"}
        processes.append(
            subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env=environment,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return processes[-1]

    yield start_training
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="package")
def uninterrupted(run, tmp_path_factory):
    """The work directory of a finished run on fresh rooms."""
    workdir = tmp_path_factory.mktemp("unbroken")
    assert run(workdir) == 0
    return workdir
