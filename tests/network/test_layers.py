"""The GRU, the paper's loss and the paper's CRNN."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import floats

import rgi_jax as rgi
from rgi_jax.network import (
    NetworkConfig,
    build_network,
    coordinate_loss,
    room_coordinates,
    room_from_coordinates,
)
from rgi_jax.network.blocks import apply_first_block, convolve_for_cpu_training, max_pool
from rgi_jax.network.gru import BidirectionalGru
from rgi_jax.training import PRESETS

coordinates = arrays(float, 12, elements=floats(-10, 10))


def apply_flax_gru(params, inputs, reverse):
    """Apply `nn.GRUCell` with the weights of a `Gru` layer."""
    kernels, biases, recurrent = (
        np.split(values, 3, axis=-1)
        for values in (
            params["input"]["kernel"],
            params["input"]["bias"],
            params["recurrence"]["kernel"],
        )
    )
    cell = {}
    for gate, kernel, bias, recurrent_kernel in zip("rzn", kernels, biases, recurrent, strict=True):
        cell |= {
            f"i{gate}": {"kernel": kernel, "bias": bias},
            f"h{gate}": {"kernel": recurrent_kernel},
        }
    cell["hn"]["bias"] = params["recurrence"]["candidate_bias"]
    layer = nn.RNN(nn.GRUCell(len(biases[0])), time_major=True, reverse=reverse, keep_order=True)
    return layer.apply({"params": {"cell": cell}}, inputs)


def test_gru_equals_flax_cells_in_both_layers_and_directions():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(7, 3, 5)).astype(np.float32)
    gru = BidirectionalGru(4)
    shapes = jax.eval_shape(gru.init, jax.random.key(0), inputs)["params"]
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)

    @jax.jit
    def compute_expected(hidden):
        for layer in range(2):
            forward = apply_flax_gru(params[f"forward_{layer}"], hidden, False)
            hidden = jnp.dstack(
                [forward, apply_flax_gru(params[f"backward_{layer}"], hidden, True)]
            )
        return hidden

    actual = jax.jit(gru.apply)({"params": params}, inputs)
    np.testing.assert_allclose(actual, compute_expected(inputs), atol=1e-5)


def test_coordinates_describe_the_room(example):
    room = example.truth.room
    values = room_coordinates(room)
    np.testing.assert_allclose(values[[0, 1, 10, 11]], [0.62, 2.35, -2 * 1.05, 2 * 1.62])
    for actual, true_field in zip(room_from_coordinates(values)[:3], room[:3], strict=True):
        np.testing.assert_allclose(actual, true_field, atol=1e-6)


def test_loss_averages_five_distances_and_two_heights():
    error = np.array([3, 4, 0, 0, 0, -1, 0, 0, 5, 12, -2, 0.5])
    assert coordinate_loss(error, np.zeros(12)) == pytest.approx((5 + 1 + 13 + 2 + 0.5) / 7)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(coordinates, coordinates, coordinates)
def test_loss_is_a_metric(a, b, c):
    assert coordinate_loss(a, a) == 0
    assert coordinate_loss(a, b) == coordinate_loss(b, a)
    assert coordinate_loss(a, c) <= coordinate_loss(a, b) + coordinate_loss(b, c) + 1e-9


def test_loss_has_a_finite_gradient_at_the_truth():
    assert np.isfinite(jax.jit(jax.grad(coordinate_loss))(jnp.ones(12), jnp.ones(12))).all()


def test_pooling_equals_flax():
    maps = np.random.default_rng(0).normal(size=(2, 9, 7, 3)).astype(np.float32)
    np.testing.assert_array_equal(max_pool(maps, (4, 2)), nn.max_pool(maps, (4, 2), (4, 2)))
    with pytest.raises(rgi.InputError, match=r"window \(10, 1\) exceeds"):
        max_pool(maps, (10, 1))


class Blocks(nn.Module):
    """Two convolution blocks, from Flax's layers alone or from the optimized functions."""

    is_optimized: bool

    @nn.compact
    def __call__(self, maps, train):
        conv, norm = nn.Conv(3, (3, 3), use_bias=False), nn.BatchNorm(not train, momentum=0.9)
        if self.is_optimized:
            hidden = apply_first_block(maps, conv, norm, (4, 2), np.float32)
        else:
            hidden = nn.max_pool(nn.relu(norm(conv(maps[..., None]))), (4, 2), (4, 2))
        method = convolve_for_cpu_training if self.is_optimized else None
        return nn.Conv(2, (3, 3), conv_general_dilated=method)(hidden)


@pytest.mark.parametrize("train", [True, False])
def test_optimized_blocks_equal_flax_in_values_statistics_and_gradients(train):
    rng = np.random.default_rng(0)
    maps = rng.uniform(size=(2, 12, 8)).astype(np.float32)
    shapes = jax.eval_shape(lambda: Blocks(False).init(jax.random.key(0), maps, False))
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(np.float32), shapes)
    variables["batch_stats"] = jax.tree.map(abs, variables["batch_stats"])

    def compute_gradients(model):
        def compute_objective(variables, maps):
            outputs, statistics = model.apply(variables, maps, train, mutable="batch_stats")
            return jnp.sin(outputs).sum(), (outputs, statistics)

        return jax.jit(jax.grad(compute_objective, (0, 1), has_aux=True))(variables, maps)

    close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
    jax.tree.map(close, compute_gradients(Blocks(True)), compute_gradients(Blocks(False)))


def test_paper_preset_is_the_papers():
    config = PRESETS["paper"]
    assert (config.batch_size, config.learning_rate, config.weight_decay) == (50, 5e-4, 1e-2)
    assert config.patience and config.network.conv_dropout and config.source == "dataset"
    model, array = build_network(config.network), rgi.LinearArray.uniform(13, 0.06)
    maps = jax.eval_shape(lambda rirs: model.features(rirs, 48e3, array), jnp.zeros((2, 13, 2200)))
    outputs, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), maps)
    assert (maps.shape, outputs.shape) == ((2, 2099, 181), (2, 12))
    assert len(variables["params"]["BidirectionalGru_0"]) == 4


def test_dropout_acts_only_in_training():
    model = build_network(NetworkConfig("paper", (2,), 2, 2, conv_dropout=0.5))
    rng = np.random.default_rng(0)
    maps = rng.uniform(size=(2, 8, 6)).astype(np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), maps)
    variables = jax.tree.map(lambda leaf: rng.uniform(size=leaf.shape).astype(np.float32), shapes)

    def apply_with_two_keys(train):
        def apply_model(key):
            return model.apply(variables, maps, train, rngs={"dropout": key}, mutable=True)[0]

        return jax.jit(jax.vmap(apply_model))(jax.random.split(jax.random.key(0)))

    assert not np.allclose(*apply_with_two_keys(True))
    np.testing.assert_array_equal(*apply_with_two_keys(False))


@pytest.mark.parametrize(
    "fields", [{"channels": ()}, {"peaks": 0}, {"dropout": 1.0}, {"treble_hz": 0.0}]
)
def test_invalid_network_config_is_rejected(fields, unchecked):
    with pytest.raises(rgi.InputError):
        NetworkConfig(**fields)
