"""Files that version 0.1.0 stored still load, resume and evaluate.

released.tar.xz has its output: the run of `OPTIONS`, stopped after two steps, and the data set of
`DATA_CONFIG`. The expected values also come from that version.
"""

import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import data_builders
import rgi_jax as rgi
from data_builders.rooms import generate_split_rooms
from rgi_jax.network import load_network
from rgi_jax.training.dataset import Split
from tests.training.runs import read_series

OPTIONS = (
    "--steps 4 --batch-size 8 --log-every 1 --fresh.pool 32 --fresh.validation-rooms 8 "
    "--fresh.order 1 --fresh.wide 0 --fresh.device 0 --fresh.furnished 0 --fresh.varied-arrays 0 "
    "--fresh.channels 5 --network.channels 2 --network.gru-width 2 --network.dense-width 2 "
    "--network.peaks 8"
)
DATA_CONFIG = replace(
    data_builders.CONFIGS["furnished"],
    name="tiny",
    rooms=(2, 1, 1),
    array=(-0.15, -0.05, 0.05, 0.15),
    samples=800,
    fs=16_000,
    cutoff_hz=7000.0,
    order=2,
)


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("released.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_released_checkpoint_gives_the_same_room(released, example):
    measurement = example.measurement
    estimate = load_network(released / "run").predict(measurement.rirs, 48_000, measurement.array)
    expected = [0.8465, 1.6998, 2.9458, 1.6998, 1.6338, 1.6203]
    np.testing.assert_allclose(estimate.distances, expected, atol=1e-3)


def test_released_run_resumes_with_the_same_command_and_losses(released, run):
    assert run(released / "run", options=OPTIONS) == 0
    np.testing.assert_allclose(read_series(released / "run")[2:], [0.2242, 0.2528], atol=2e-3)
    assert load_network(released / "run" / "weights").model.config.revision == 1
    assert run(released / "run", options=OPTIONS) == 0  # and again, from the new format


@pytest.mark.skipif(sys.platform == "win32", reason="array_record has no wheel for Windows")
def test_released_data_set_is_reused_and_read(released):
    directory = data_builders.prepare(DATA_CONFIG, released / "data")
    rirs, room = Split(directory, "test")[0]
    assert rirs.shape == (4, 800) and rirs.any()
    np.testing.assert_allclose(
        room.distances, generate_split_rooms(DATA_CONFIG, "test").distances[0], atol=1e-6
    )
    with pytest.raises(rgi.InputError, match="another effects"):
        data_builders.prepare(
            replace(DATA_CONFIG, effects=replace(DATA_CONFIG.effects, pieces=2)), released / "data"
        )
