"""Users' own data for the cost-volume network: data sets of any array and shape, and files."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import data_builders
import rgi_jax as rgi
from data_builders.__main__ import build_dataset
from rgi_jax.evaluation import split_examples
from rgi_jax.geometry.scene import CUT, NOTCH, compute_tilts
from rgi_jax.network.cost_volume.loss import label_peaks
from rgi_jax.training import PRESETS, MeasuredConfig, MixtureConfig, labelled, train
from rgi_jax.training.dataset import Split
from tests.rooms import RING

CONFIG = replace(PRESETS["cost-volume"], mixture=MixtureConfig(shard_size=2), batch_size=2)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    np.savetxt(directory / "ring.csv", RING.elements, delimiter=",")
    options = {"elements": directory / "ring.csv", "microphone_positions": 2, "rooms": (3, 1, 2)}
    assert build_dataset("ring", directory, "smoke", room_shapes=("l",), **options) == 0
    return directory


@jax.jit
def count_explained_peaks(examples):
    scene, observations, reflectors = jax.tree.map(
        lambda leaf: leaf[0], (examples.scene, examples.observations, examples.reflectors)
    )
    first = jax.tree.map(lambda leaf: leaf[0], (scene.sources, observations, reflectors))
    return label_peaks(scene, *first)[0][:, 0].sum()


def test_a_data_set_is_found_by_name_and_read_with_every_position(data_directory):
    split = Split(data_builders.prepare("ring", data_directory), "test")
    first, _ = split_examples(split)
    assert len(first.measurements) == len(first.truth.microphones) == 2
    assert len(first.truth.walls) == 8
    np.testing.assert_allclose(split.array.elements, RING.elements, atol=1e-6)
    for measurement, microphone in zip(first.measurements, first.truth.microphones, strict=True):
        onset = np.argmax(np.abs(measurement.rirs[0]) > 0.6 * np.abs(measurement.rirs[0]).max())
        expected = np.linalg.norm(microphone - RING.elements[0]) * split.fs / 343
        assert onset == pytest.approx(expected, abs=2)


def test_a_data_set_gives_cached_batches_whose_truth_explains_their_peaks(
    data_directory, monkeypatch
):
    directory = data_builders.prepare("ring", data_directory)
    batches = labelled.open_dataset_source(CONFIG, directory).iterate_training(0)
    single, fused = next(batches), next(batches)
    assert (single.position_count, fused.position_count) == (1, 3)
    assert fused.examples.observations.setup.is_valid.tolist() == [[True, True, False]]
    assert count_explained_peaks(single.examples) >= 10
    monkeypatch.setattr(labelled, "create_examples", None)
    cached = next(labelled.open_dataset_source(CONFIG, directory).iterate_training(0))
    jax.tree.map(np.testing.assert_array_equal, cached, single)


def test_measurements_of_a_ring_give_batches(data_directory, tmp_path):
    for example in split_examples(Split(data_directory, "test")):
        measurement = example.measurements[0]
        np.savez(tmp_path / f"{example.name}.npz", rirs=measurement.rirs, fs=measurement.fs)
        rgi.export(example.truth, tmp_path / f"{example.name}.json")
    config = replace(CONFIG, measured=MeasuredConfig(str(tmp_path)))
    batches = labelled.open_measured_source(config).iterate_training(0)
    assert count_explained_peaks(next(batches).examples) >= 10
    assert next(batches).position_count == 1


def test_conflicts_are_named(data_directory, tmp_path, capsys):
    assert build_dataset("ring", data_directory, "smoke", rooms=(1, 1, 1)) == 1
    assert "Use a new name" in capsys.readouterr().err
    assert build_dataset("home", data_directory, seed=1) == 1
    assert "built-in" in capsys.readouterr().err
    with pytest.raises(rgi.InputError, match="--preset cost-volume"):
        train(PRESETS["smoke"], tmp_path, data_builders.prepare("ring", data_directory))


@pytest.mark.parametrize(
    ("shape", "corner_types"),
    [("box", []), ("attic", []), ("l", [NOTCH]), ("t", [NOTCH, NOTCH]), ("cut-corner", [CUT])],
)
def test_a_scene_has_the_walls_of_its_room_at_any_azimuth(shape, corner_types):
    prior = rgi.RoomPrior(shapes=("box", "l", "t", "cut-corner", "attic"), tilt_deg=1)
    rooms = jax.device_get(rgi.sample_rooms(jax.random.key(0), 40, prior))
    rooms = [rooms.take(index).unpadded() for index in range(40)]
    side_count = 4 + sum(2 if kind == NOTCH else 1 for kind in corner_types)
    rooms = [room for room in rooms if len(room.corners) == side_count]
    rooms = [room for room in rooms if room.slope.any() == (shape == "attic")]
    assert rooms
    for index, room in enumerate(rooms):
        scene = labelled.convert_to_scene(room, room.microphone[None], 0.9 * index, index % 2 == 0)
        assert [kind for kind in scene.corner_types if kind] == corner_types
        is_active = np.asarray(scene.is_active)
        assert sorted(scene.distances[is_active]) == pytest.approx(sorted(room.walls.distance))
        is_square = is_active & ~np.isin(
            np.arange(14), 6 + 2 * np.flatnonzero(scene.corner_types == CUT)
        )
        assert np.abs(compute_tilts(scene)[is_square & (np.arange(14) != 5)]).max() < 0.05
