"""`Network.predict_posterior`, and the distribution that it returns."""

import jax
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import is_valid
from rgi_jax.network import load_network
from tests.rooms import ARRAY, FS, ROOM, flip_room, modify_room

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def posterior(clean):
    """Of a bare room, and of white noise."""
    noise = np.random.default_rng(0).normal(size=clean.shape).astype(clean.dtype)
    return load_network("cost-volume").predict_posterior(
        np.stack([clean, noise])[:, None], FS, ARRAY
    )


def test_samples_of_a_bare_room_are_near_it_and_those_of_noise_are_broad(posterior):
    rooms = jax.device_get(posterior.sample(KEY, 400))
    assert rooms.distances.shape == (400, 2, 6) and is_valid(rooms).all()
    assert np.median(np.abs(rooms.distances[:, 0, :4] - ROOM.distances[:4]), axis=0).max() < 0.03
    assert np.median(np.abs(rooms.tilts[:, 0] - ROOM.tilts)) < np.radians(1)
    assert rooms.distances[:, 1].std(axis=0).min() > 1


def test_the_density_prefers_the_truth_and_its_gradient_points_there(posterior):
    wrong = modify_room(ROOM, right=2.32)
    true_value, wrong_value = (np.asarray(posterior.log_prob(room)) for room in (ROOM, wrong))
    assert true_value[0] > true_value[1] + 20
    assert true_value[0] > wrong_value[0] + 0.5 and abs(true_value[1] - wrong_value[1]) < 0.1
    assert posterior.log_prob(flip_room(ROOM))[0] > true_value[1]
    gradient = jax.grad(lambda room: posterior.log_prob(room)[0])(wrong)
    assert gradient.distances[1] < 0 and all(np.isfinite(field).all() for field in gradient)


def test_the_density_is_normalised(posterior):
    distances = np.tile(ROOM.distances, (13_400, 1, 1))
    distances[:, 0, 1] = 0.001 * np.arange(1, 13_401)
    noise = jax.tree.map(lambda leaf: leaf[1], posterior)
    densities = np.exp(
        noise.log_prob(ROOM._replace(distances=distances))[:, 0] - noise.log_prob(ROOM)
    )
    drawn = np.asarray(noise.sample(KEY, 20_000).distances[:, 1])
    expected = densities[4000:6000].sum() / densities.sum()
    assert np.mean((drawn > 4) & (drawn < 6)) == pytest.approx(expected, abs=0.02)


def test_it_traces_under_vmap_and_grad(clean):
    network = load_network("cost-volume")

    def score_responses(rirs):
        return network.predict_posterior(rirs, FS, ARRAY).log_prob(ROOM)

    rirs = np.stack([clean, clean])[:, None]
    assert jax.eval_shape(jax.vmap(jax.grad(score_responses)), rirs).shape == rirs.shape


def test_unusable_arguments_are_named(clean, unchecked):
    with pytest.raises(rgi.InputError, match="positions, channels, samples"):
        load_network("cost-volume").predict_posterior(clean, FS, ARRAY)
    with pytest.raises(rgi.InputError, match="12 channels"):
        load_network("cost-volume").predict_posterior(clean[None, :12], FS, ARRAY)
