"""The step as a pure function."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import compute_first_order_images
from rgi_jax.network import build_network, load_network
from rgi_jax.network.trained import measurement_features
from rgi_jax.training import PRESETS, devices
from rgi_jax.training.fresh import simulate_group
from rgi_jax.training.step import compute_learning_rate, initialize_state, mirror_room, train_step


@pytest.mark.parametrize(("preset", "bfloat16"), [("paper", False), ("compact", True)])
def test_step_lowers_for_tpu_and_cuda(preset, bfloat16):
    """The step includes feature extraction, and for `compact` the simulator."""
    config = PRESETS[preset]
    model = build_network(replace(config.network, bfloat16=bfloat16))
    if preset == "compact":
        batch = jax.random.key(0)
        extract_examples = partial(simulate_group, config.fresh, model)
    else:
        batch = (
            np.zeros((50, 13, 2200), np.float32),
            jax.eval_shape(lambda: rgi.sample_rooms(jax.random.key(0), 50)),
        )
        maps = devices.map_over_shards(partial(model.features, fs=48_000, array=config.fresh.array))

        def extract_examples(batch):
            return maps(batch[0]), batch[1]

    features, _ = jax.eval_shape(extract_examples, batch)
    leaves, tree = jax.tree.flatten(
        (jax.eval_shape(partial(initialize_state, config, model, features)), batch)
    )

    def run_step(*leaves):
        return jax.tree.leaves(
            train_step(config, model, extract_examples, *tree.unflatten(leaves), 1e-3)
        )

    exported = jax.export.export(jax.jit(run_step), platforms=("tpu", "cuda"))(*leaves)
    assert exported.platforms == ("tpu", "cuda")
    assert ("bf16" in exported.mlir_module()) == bfloat16
    assert {str(output.dtype) for output in exported.out_avals} == {"float32", "int32"}


def test_bfloat16_keeps_the_geometry_precise(example):
    network, measurement = load_network(), example.measurement
    peaks = measurement_features(network.model, measurement.rirs, 48_000, measurement.array)
    model = build_network(replace(network.model.config, bfloat16=True))
    estimate = jax.jit(lambda peaks: model.rooms(model.apply(network.variables, peaks)))(peaks)
    exact = network.predict(measurement.rirs, 48_000, measurement.array)
    np.testing.assert_allclose(estimate.distances[0], exact.distances, atol=1e-3)  # bfloat16: 16 mm


def test_mirroring_a_room_mirrors_its_images(example):
    room = example.truth.room
    expected = compute_first_order_images(room)[[0, 3, 2, 1, 4, 5]] * [-1, 1, 1]
    np.testing.assert_allclose(compute_first_order_images(mirror_room(room)), expected, atol=1e-6)


def test_schedules():
    config = replace(PRESETS["compact"], steps=1100, warmup_steps=100, learning_rate=1.0)
    rates = [compute_learning_rate(config, step) for step in (0, 100, 600, 1100)]
    np.testing.assert_allclose(rates, [0.01, 1, 0.5, 0], atol=1e-3)
    np.testing.assert_allclose(
        [compute_learning_rate(PRESETS["paper"], step) for step in (0, 10**5)], 5e-4
    )
