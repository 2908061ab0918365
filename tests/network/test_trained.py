"""The shipped weights, and loading checkpoints."""

import gc
import json
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import floats

import rgi_jax as rgi
import train
from data_builders import reference
from rgi_jax.geometry import compute_clearance, compute_wall_lengths, tilts_to_normals
from rgi_jax.geometry.rooms import make_enclosing_room
from rgi_jax.metrics import scores, wall_errors
from rgi_jax.network import Network, load_network, store
from rgi_jax.training.config import list_differences


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(store.SHIPPED["shipped"], tmp_path / "weights")


def test_shipped_weights_beat_the_paper_on_an_independent_simulator(example):
    array, network = example.measurement.array, load_network()
    truth = jax.device_get(rgi.sample_rooms(jax.random.key(2027), 60))
    rooms = [rgi.Room(*fields) for fields in zip(*truth, strict=True)]
    responses = (reference.simulate_responses(room, 48_000, array, samples=2700) for room in rooms)
    estimate = [network.predict(rirs, 48_000, array) for rirs in responses]
    result = scores(rgi.Room(*map(np.stack, zip(*estimate, strict=True))), truth)
    assert result.mean_cm < 8 and result.mean_deg < 2 and result.median_cm < 1


def test_shipped_weights_come_from_the_model_cards_commands():
    pages = (Path(__file__).parents[2] / "docs" / name for name in ("model-card.md", "network.md"))
    card = "".join(page.read_text() for page in pages).replace("\\\n", "")
    commands = [line.split()[2:] for line in card.splitlines() if line.startswith("python train")]
    configs = [train.parse_options(command).config for command in commands]
    for directory in store.SHIPPED.values():
        record = store.read_description(directory)["config"]
        assert not all(list_differences(record, config.to_record()) for config in configs)
    assert sum(p.stat().st_size for f in store.SHIPPED.values() for p in f.rglob("*")) < 10e6


@pytest.mark.parametrize(
    ("positions", "fs", "speed"),
    [
        (np.arange(13) * 0.04, 16_000, 343),
        (np.arange(13) * 0.15, 192_000, 331),
        ([0, 0.05, 0.13, 0.3, 0.36, 0.5, 0.62], 44_100, 350),
    ],
)
def test_other_arrays_rates_and_speeds(example, positions, fs, speed):
    room, array = example.truth.room, rgi.LinearArray(np.array(positions))
    # A higher speed of sound is equivalent to a lower sample rate.
    rirs = reference.simulate_responses(room, round(fs * 343 / speed), array, samples=fs // 10)
    estimate = load_network().predict(1e-9 * rirs, fs, array, speed)
    assert wall_errors(estimate, room).right.all()
    np.testing.assert_allclose(estimate.microphone, room.microphone, atol=0.02)


def test_other_lengths_do_not_compile_again(example):
    rirs, array, network = example.measurement.rirs, example.measurement.array, load_network()
    first = network.predict(rirs, 48_000, array)
    with jax.no_tracing():
        short = network.predict(rirs[:, :3000], 48_000, array)
        long = network.predict(np.pad(rirs, ((0, 0), (0, 99_999))), 48_000, array)
    np.testing.assert_allclose([short.distances, long.distances], [first.distances] * 2, atol=1e-3)


def test_noise_gives_a_room_and_silence_is_rejected(example):
    array, network = example.measurement.array, load_network()
    noise = np.random.default_rng(0).normal(size=(13, 500))
    assert (network.predict(noise, 48_000, array).distances > 0).all()
    for bad in (0 * noise, np.nan * noise):
        with pytest.raises(rgi.InputError, match="silence"):
            network.predict(bad, 48_000, array)


@settings(derandomize=True, deadline=None)
@given(*(arrays(float, size, elements=floats(-9, 9)) for size in (6, 4, 2)))
def test_any_walls_are_closed_around_the_array_and_microphone(distances, tilts, microphone_xy):
    room = make_enclosing_room(
        rgi.Room(distances, tilts / 5, np.append(microphone_xy, 0), np.zeros(6))
    )
    assert (room.distances > 0).all() and (compute_clearance(room.microphone, room.walls) > 0).all()
    assert (compute_wall_lengths(tilts_to_normals(room.tilts), room.distances[:4]) > 0).all()
    assert (np.abs(room.tilts) < np.pi / 4).all()


def test_valid_room_is_unchanged(example):
    np.testing.assert_equal(
        tuple(make_enclosing_room(example.truth.room)), tuple(example.truth.room)
    )


def test_predict_takes_batch_axes_and_traced_arguments(example):
    network, (rirs, array) = load_network(), (example.measurement.rirs, example.measurement.array)
    batch = np.stack([rirs, rirs[::-1], 0 * rirs])[:, None, :, :3000]
    eager = network.predict(batch[:2], 48_000, array)
    assert isinstance(eager.distances, np.ndarray) and eager.batch_shape == (2, 1)
    np.testing.assert_allclose(eager.distances[1, 0, [3, 1]], [2.1, 1.7], atol=0.02)
    mapped = jax.jit(jax.vmap(Network.predict, (None, 0, None, None, None)))
    traced = mapped(network, batch, 48_000, array, 343.0)
    np.testing.assert_allclose(traced.distances[:2], eager.distances, atol=1e-3)
    assert np.isnan(traced.distances[2]).all()  # silence


def test_features_take_the_sample_rate(example):
    model, (rirs, array) = (
        load_network().model,
        (example.measurement.rirs, example.measurement.array),
    )
    peaks = jax.jit(lambda rirs: model.features(rirs, 48_000, array))(rirs[None])
    assert peaks.distances[0, 0] == pytest.approx(np.hypot(0.62, 2.35), abs=0.002)


def test_gradient_of_estimated_by_true_distance_is_near_one(example):
    """Differentiate each wall's distance through `simulate` and `predict`."""
    network, array = load_network(), example.measurement.array
    rooms = rgi.sample_rooms(jax.random.key(2027), 16)

    def estimate_distances(distances):
        rirs = rgi.simulate(
            rooms._replace(distances=distances), 48_000, array, order=3, duration=0.06
        )
        return network.predict(rirs, 48_000, array).distances

    @jax.jit
    def compute_gradients(cotangent):
        distances, pull_back = jax.vjp(estimate_distances, rooms.distances)
        return distances, pull_back(cotangent)[0]

    cotangents = [np.eye(6, dtype=np.float32)[np.full(16, wall)] for wall in range(6)]
    distances, gradients = zip(*map(compute_gradients, cotangents), strict=True)
    assert np.isfinite(gradients).all() and np.median(abs(distances[0] - rooms.distances)) < 0.002
    assert np.mean(abs(np.einsum("wrw->rw", gradients) - 1) < 0.5) > 0.85


@pytest.mark.parametrize("shape", [(12, 500), (0, 13, 500)])
def test_responses_of_the_wrong_shape_are_rejected(example, shape):
    with pytest.raises(rgi.InputError, match="do not fit an array of 13"):
        load_network().predict(np.ones(shape), 48_000, example.measurement.array)


def test_a_checkpoint_needs_only_its_path(checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    network = load_network("weights")
    assert network is load_network(checkpoint) is load_network(network)
    assert network.model == load_network().model
    jax.tree.map(np.testing.assert_array_equal, network.variables, load_network().variables)


def test_newer_checkpoint_is_rejected(checkpoint):
    description = store.read_description(checkpoint) | {"version": store.FORMAT_VERSION + 1}
    (checkpoint / store.DESCRIPTION).write_text(json.dumps(description))
    with pytest.raises(rgi.InputError, match=r"newer.*Upgrade"):
        load_network(checkpoint)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("pattern", ["description/metadata", "variables/ocdbt*/d/*"])
def test_truncated_checkpoint_gives_a_one_line_error(checkpoint, pattern):
    for path in checkpoint.glob(pattern):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(rgi.InputError, match=r"^[^\n]*damaged[^\n]*$"):
        load_network(checkpoint)
    time.sleep(0.2)  # TensorStore's other reads fail later, and report to a closed event loop
    gc.collect()


def test_weights_that_do_not_match_their_config_are_rejected(checkpoint, example):
    description = store.read_description(checkpoint)
    description["config"]["network"]["gru_width"] += 1
    (checkpoint / store.DESCRIPTION).write_text(json.dumps(description))
    with pytest.raises(rgi.InputError, match="do not fit"):
        load_network(checkpoint).predict(example.measurement.rirs, 48e3, example.measurement.array)


def test_other_paths_are_rejected(tmp_path):
    (tmp_path / "weights.pkl").touch()
    (tmp_path / "2024").mkdir()
    with pytest.raises(rgi.InputError, match="gs://bucket/run is a URL"):
        load_network("gs://bucket/run")
    for path in (tmp_path / "missing", tmp_path / "weights.pkl", tmp_path):
        with pytest.raises(rgi.InputError, match="checkpoint"):
            load_network(path)
