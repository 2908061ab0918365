"""A custom module, features and loss, from training to `evaluate`."""

from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.evaluation import evaluate
from rgi_jax.network import Crnn, NetworkConfig, PeakCrnn, RoomNetwork, load_network
from rgi_jax.network import room_coordinates as coordinates
from rgi_jax.network.base import can_mirror
from rgi_jax.network.trained import check_model
from rgi_jax.training import PRESETS, RoomSet, train
from tests.training.runs import read_series

CONFIG = replace(PRESETS["smoke"], source="rendered", steps=20, batch_size=4, log_every=5)


class Onsets(RoomNetwork):
    """Uses only the time of each channel's maximum, and has no batch statistics."""

    width: int
    rate = 44_100

    def features(self, rirs, fs, array, bandwidth=None):
        return abs(rirs).argmax(axis=-1) / fs * 343

    @nn.compact
    def __call__(self, onsets, train=False):
        return nn.Dense(12)(nn.tanh(nn.Dense(self.width)(onsets)))

    def loss(self, outputs, truth):
        return jnp.square(outputs - coordinates(truth)).mean(axis=-1)


@pytest.fixture(scope="module")
def rooms(example):
    rooms = rgi.sample_rooms(jax.random.key(0), 8)
    return RoomSet(rooms, rooms, example.measurement.array, order=0)


@pytest.fixture(scope="module")
def workdir(rooms, tmp_path_factory):
    directory = tmp_path_factory.mktemp("own")
    assert train(CONFIG, directory, rooms, model=Onsets(16)).is_finished(CONFIG)
    return directory


def test_custom_model_trains_on_its_loss_and_is_evaluated(workdir, example):
    losses = read_series(workdir)
    assert losses[0] > 5 and losses[-1] < 0.8 * losses[0]  # square metres, not the paper's metres
    network, measurement = load_network(workdir, model=Onsets(16)), example.measurement
    estimate = network.predict(measurement.rirs, measurement.fs, measurement.array)
    scored = evaluate([example], "crnn", checkpoint=network)["crnn"].found
    np.testing.assert_allclose(scored.distances[0, :4], estimate.distances[:4], atol=0.01)


def test_checkpoint_needs_the_same_module(workdir, rooms):
    for model in (None, Onsets(17)):
        with pytest.raises(rgi.InputError, match=r"Onsets.*16.*load_network"):
            load_network(workdir, model=model)
    with pytest.raises(rgi.InputError, match=r"model\.width was 16 and is now 17"):
        train(CONFIG, workdir, rooms, model=Onsets(17))
    with pytest.raises(rgi.InputError, match="another config"):
        train(CONFIG, workdir, rooms)


def test_custom_features_are_not_mirrored_by_default():
    assert not can_mirror(Onsets(1))
    assert all(map(can_mirror, (RoomNetwork(), Crnn(NetworkConfig()), PeakCrnn(NetworkConfig()))))


def test_invalid_model_or_room_set_is_rejected(rooms, tmp_path, unchecked):
    for model, cause in ((nn.Dense(12), "subclass"), (Onsets([16]), "tuples")):
        with pytest.raises(rgi.InputError, match=cause):
            check_model(model)
    for dataset in (None, rooms._replace(train=rooms.train.take(0))):
        with pytest.raises(rgi.InputError, match="RoomSet"):
            train(CONFIG, tmp_path, dataset)
