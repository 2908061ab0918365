"""The data sources: data sets, online simulation, rendered rooms and measurements."""

import json
import shutil
import socket
import sys
from dataclasses import replace
from functools import partial
from itertools import islice

import jax
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis.strategies import integers

import data_builders
import rgi_jax as rgi
from rgi_jax.evaluation import true_result
from rgi_jax.metrics import scores, wall_errors
from rgi_jax.network import build_network, load_network
from rgi_jax.training import PRESETS, FreshConfig
from rgi_jax.training.dataset import DatasetSource, Split
from rgi_jax.training.fresh import simulate_group
from rgi_jax.training.rendered import RenderedSource
from rgi_jax.training.source import iterate_padded_indices, iterate_shuffled_indices
from tests.shapes import make_shaped_result
from tests.training.runs import read_series, wait_for_exit

PAPER = (
    "--preset paper --dataset tiny --steps 4 --batch-size 6 --validate-every 4 --log-every 1 "
    "--network.map-pool 32 9 --network.channels 4 --network.gru-width 8 --network.dense-width 8 "
    "--learning-rate 0.01 --mirror"
)


TINY = data_builders.DataConfig("tiny", (12, 4, 3))
REGISTER_TINY = f"import data_builders as b; b.CONFIGS['tiny'] = b.DataConfig('tiny', {TINY.rooms})"


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("array_record has no wheel for Windows")
    directory = tmp_path_factory.mktemp("data")
    data_builders.prepare(TINY, directory)
    return directory


@settings(derandomize=True, deadline=None, max_examples=50)
@given(integers(1, 20), integers(1, 9), integers(0, 12))
def test_rows_resume_in_order_and_each_is_used_once_an_epoch(count, size, first):
    batches = list(islice(iterate_shuffled_indices(count, size, 0, 0), 40))
    np.testing.assert_array_equal(
        next(iterate_shuffled_indices(count, size, 0, first)), batches[first]
    )
    assert sorted(np.concatenate(batches)[count : 2 * count]) == list(range(count))
    assert [
        r for rows, is_valid in iterate_padded_indices(count, size) for r in rows[is_valid]
    ] == list(range(count))


def test_a_split_gives_responses_with_their_rooms(data_dir):
    split = Split(data_dir, "test")
    assert len(list(split)) == len(split) == 3
    rirs, room = split[-1]
    delay_samples = np.linalg.norm(room.microphone - [split.array.x[0], 0, 0]) / 343 * split.fs
    assert abs((rirs[0] > 0.4 * rirs[0].max()).argmax() - delay_samples) < 2


def test_invalid_splits_and_directories_are_rejected(data_dir, tmp_path):
    with pytest.raises(rgi.InputError, match="no split 'tests'"):
        Split(data_dir, "tests")
    with pytest.raises(rgi.InputError, match="no finished data set"):
        Split(tmp_path, "test")
    (path,) = shutil.copytree(data_dir, tmp_path / "copy").rglob("metadata.json")
    for shard in path.parent.glob("*test*"):
        shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(rgi.InputError, match="damaged"):
        Split(path.parent, "test")[0]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(rgi.InputError, match="newer format"):
        Split(path.parent, "test")


def test_a_data_set_resumes_in_the_same_order(data_dir):
    config = replace(PRESETS["paper"], batch_size=3)
    source = DatasetSource(config, build_network(config.network), data_dir)
    fronts = [
        np.asarray(rooms.distances)[:, 2] for _, rooms in islice(source.iterate_training(0), 8)
    ]
    np.testing.assert_array_equal(
        np.asarray(next(source.iterate_training(5))[1].distances)[:, 2], fronts[5]
    )
    first, second = np.reshape(fronts, (2, 12))
    assert len(set(first)) == 12 and set(first) == set(second) and (first != second).any()


def test_two_hosts_over_loopback_give_one_devices_losses(
    data_dir, run, start, tmp_path, monkeypatch
):
    """The data set is not built yet, and the four devices do not divide the batch."""
    monkeypatch.setitem(data_builders.CONFIGS, "tiny", TINY)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = ("--data-dir", tmp_path / "data", "--coordinator", coordinator, "--hosts", 2)
    hosts = [
        start(
            tmp_path / "two", *shared, "--host", i, options=PAPER, devices=2, preamble=REGISTER_TINY
        )
        for i in (0, 1)
    ]
    assert run(tmp_path / "one", "--data-dir", data_dir, options=PAPER) == 0
    stderr = [wait_for_exit(host) for host in hosts]
    assert ["finished" in output for output in stderr] == [True, False]
    assert sum("Simulating" in output for output in stderr) == 1
    for name, count in (("train/loss", 4), ("validation/loss", 1)):
        one, two = (read_series(tmp_path / directory, name) for directory in ("one", "two"))
        assert len(one) == count
        np.testing.assert_allclose(two, one, rtol=1e-4)
    assert load_network(tmp_path / "two" / "weights").model.config.architecture == "paper"


def test_rendered_rooms_are_the_data_sets_and_give_its_maps(data_dir):
    config = replace(PRESETS["paper"], batch_size=4)
    model = build_network(replace(config.network, map_pool=(8, 3)))
    sources = (
        DatasetSource(config, model, data_dir),
        RenderedSource(config, model, data_builders.build_room_set(TINY)),
    )
    stored, rendered = (
        jax.jit(s.extract_examples)(next(s.iterate_validation())[0]) for s in sources
    )
    np.testing.assert_array_equal(stored[1].distances, rendered[1].distances)
    np.testing.assert_allclose(stored[0], rendered[0], atol=0.01)
    resumed, uninterrupted = (
        next(sources[1].iterate_training(2)),
        next(islice(sources[1].iterate_training(0), 2, None)),
    )
    jax.tree.map(np.testing.assert_array_equal, resumed, uninterrupted)


def test_simulated_groups_match_their_labels_for_the_whole_mixture():
    network = load_network()
    config = FreshConfig(order=3, varied_arrays=0.7, group=16)
    group = jax.jit(partial(simulate_group, config, network.model))
    groups = [group(jax.random.key(seed)) for seed in range(16)]
    peaks, rooms = jax.tree.map(lambda *fields: np.concatenate(fields), *groups)
    direct = np.linalg.norm(rooms.microphone, axis=1)
    lived_in = np.ptp(rooms.tilts, axis=1) < np.radians(0.61)
    range_errors = np.abs(peaks.distances[:, 0] - direct)
    assert 0.2 < lived_in.mean() < 0.8 and 0.01 < np.median(range_errors[lived_in]) < 0.1
    assert np.mean(range_errors[~lived_in] < 0.03) > 0.97
    assert 0.15 < np.mean(rooms.microphone[~lived_in, 2] != 0) < 0.35  # from the wide prior
    estimates = jax.jit(lambda p: network.model.rooms(network.model.apply(network.variables, p)))(
        peaks
    )
    is_correct = wall_errors(jax.device_get(estimates), rooms).right
    assert is_correct[~lived_in].mean() > 0.7 and is_correct[lived_in].mean() > 0.15


def test_fine_tuning_helps_on_shifted_rooms(run, tmp_path, example):
    """The array is farther from the back wall than in the shipped weights' training data."""
    array, prior = example.measurement.array, rgi.RoomPrior(back=(3.0, 4.0), front=(2.0, 2.8))
    rooms = jax.device_get(rgi.sample_rooms(jax.random.key(1), 70, prior))
    responses = np.asarray(rgi.simulate(rooms, 32_000, array, order=3, duration=0.06))
    (tmp_path / "rooms").mkdir()
    for index, rirs in enumerate(responses[:40]):
        soundfile.write(tmp_path / "rooms" / f"{index}.wav", rirs.T, 32_000, "FLOAT")
        truth = true_result(rgi.Room(*(field[index] for field in rooms)), array)
        rgi.export(truth, tmp_path / "rooms" / f"{index}.json")
    options = "--preset finetune --steps 50 --batch-size 16"
    assert run(tmp_path / "run", "--measured.folder", tmp_path / "rooms", options=options) == 0

    def compute_mean_error(checkpoint):
        estimates = [
            load_network(checkpoint).predict(rirs, 32_000, array) for rirs in responses[40:]
        ]
        unseen = rgi.Room(*(field[40:] for field in rooms))
        return scores(rgi.Room(*map(np.stack, zip(*estimates, strict=True))), unseen).mean_cm

    assert compute_mean_error(tmp_path / "run") < 0.7 * compute_mean_error(None)


def test_fine_tuning_rejects_a_room_of_another_shape(run, tmp_path, capfd):
    (directory := tmp_path / "rooms").mkdir()
    for name in "ab":
        (directory / f"{name}.wav").touch()
        rgi.export(make_shaped_result("L"), directory / f"{name}.json")
    assert run(tmp_path / "run", "--measured.folder", directory, options="--preset finetune") == 1
    assert "a.wav: a CRNN supports only a line array, six walls" in capfd.readouterr().err
