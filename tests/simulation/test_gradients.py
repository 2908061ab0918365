"""Gradients through the simulator."""

import subprocess
import sys

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rgi_jax as rgi
from rgi_jax.simulation import Images, rendering

FS = 8_000
X = rgi.LinearArray.uniform(5, 0.15).x
ROOM = rgi.Room(
    distances=np.array([0.6, 1.9, 3.4, 1.4, 0.95, 1.6]),
    tilts=np.radians([4.0, -6.0, 3.0, 8.0]),
    microphone=np.array([0.5, 1.9, 0.2]),
    absorption=np.array([0.3, 0.2, 0.4, 0.3, 0.25, 0.5]),
)


@jax.jit
def simulate_rirs(room, x):
    return rgi.simulate(room, FS, rgi.LinearArray(x), order=2, duration=0.05, cutoff_hz=1500)


@jax.jit
def compute_vjp(room, x, weights):
    """Return the gradient of the weighted responses. All tests share this compiled program."""
    return jax.vjp(simulate_rirs, room, x)[1](weights)


WEIGHTS = np.random.default_rng(0).normal(size=(5, 400)).astype(np.float32)


def test_gradients_match_finite_differences_for_every_parameter():
    point, unravel = jax.flatten_util.ravel_pytree((ROOM, X))
    gradient, _ = jax.flatten_util.ravel_pytree(compute_vjp(ROOM, X, WEIGHTS))
    step = 5e-4

    def compute_loss(values):
        return np.vdot(np.asarray(simulate_rirs(*unravel(values)), float), WEIGHTS)

    differences = [
        (compute_loss(point + offset) - compute_loss(point - offset)) / (2 * step)
        for offset in step * np.eye(24)
    ]
    np.testing.assert_allclose(gradient, differences, rtol=0.01, atol=0.02)


@pytest.mark.parametrize(
    "room",
    [
        ROOM._replace(tilts=np.zeros(4)),
        # The side walls' echoes coincide, as do the floor's and the ceiling's.
        rgi.Room(
            np.array([1.0, 2, 3, 2, 1, 1]), np.zeros(4), np.array([0, 2.0, 0]), ROOM.absorption
        ),
        ROOM._replace(absorption=np.array([0, 1.0, 0, 1, 0, 1])),
        ROOM._replace(microphone=np.zeros(3)),
    ],
    ids=["shoebox", "coincident echoes", "absorption 0 and 1", "microphone on an element"],
)
def test_gradients_are_finite(room):
    room_gradient, x_gradient = compute_vjp(room, X, WEIGHTS)
    for gradient in (*room_gradient, x_gradient):
        assert np.isfinite(gradient).all()
        assert np.abs(gradient).max() > 0


def test_render_sparse_equals_render_below_and_above_the_expected_count():
    rng = np.random.default_rng(0)
    positions, elements = rng.uniform(-9, 9, (40, 3)), np.outer(X, [1, 0, 0])
    positions[:2] = [[0.1, 0.2, 0], [0, 400 * 343 / FS, 0]]  # at either end of the responses
    options = {"speed_of_sound": 343.0, "cutoff_hz": 3000.0}

    def differentiate_renderer(render, *expected_count):
        def compute_weighted_sum(positions, gains):
            images = Images(positions, gains, np.zeros((40, 6), int))
            rirs = render(images, elements, FS, 400, *expected_count, **options)
            return (rirs * WEIGHTS).sum(), rirs

        return jax.jit(jax.vmap(jax.grad(compute_weighted_sum, has_aux=True), (None, 0)))

    sparse, full = (
        differentiate_renderer(rendering.render_sparse, 20),
        differentiate_renderer(rendering.render),
    )
    for counts in ([20, 7], [7, 21]):
        gains = np.ones((2, 5, 40, 1)) * (np.arange(40) < np.c_[counts])[:, None, :, None]
        for actual, reference in zip(sparse(positions, gains), full(positions, gains), strict=True):
            assert np.linalg.norm(actual - reference) < 2e-3 * np.linalg.norm(reference)
            np.testing.assert_allclose(actual, reference, atol=2e-3 * np.abs(reference).max())


DOUBLE_PRECISION = """
import jax, numpy as np, rgi_jax as rgi

jax.config.update("jax_enable_x64", True)
array = rgi.LinearArray.uniform(4, 0.1)

def compute_loss(shift):
    room = rgi.Room(1.3 + np.arange(6) / 5 + shift, np.arange(4) / 50 - shift, [0, 1, 0], [0.3] * 6)
    rirs = rgi.simulate(room, 8000, array, order=1, duration=0.03)
    grid = {"ranges": np.linspace(1, 6, 40), "angles_deg": [40, 85, 120]}
    return rgi.radon_transform(rirs, 8000, array, **grid).sum()

differentiate = jax.jit(jax.value_and_grad(compute_loss))
print(differentiate(0.0)[1], (differentiate(1e-8)[0] - differentiate(-1e-8)[0]) / 2e-8)
"""


def test_the_radon_maps_gradient_for_the_walls_is_exact_in_double_precision():
    """Runs in a subprocess, because `jax_enable_x64` is global."""
    output = subprocess.check_output([sys.executable, "-c", DOUBLE_PRECISION])
    gradient, difference = map(float, output.split())
    assert abs(gradient) > 1
    assert gradient == pytest.approx(difference, rel=1e-5)


def test_gradient_descent_recovers_moved_walls_and_absorptions():
    target = simulate_rirs(ROOM, X)
    room = ROOM._replace(
        distances=ROOM.distances + np.array([1, -1, 1, 1, -1, 1]) * 0.015,
        tilts=ROOM.tilts + np.radians([0.3, -0.3, 0.3, -0.3]),
        absorption=np.full(6, 0.35),
    )
    rates = rgi.Room(distances=1.0, tilts=0.5, microphone=0.0, absorption=10.0)
    optimiser = optax.adam(optax.cosine_decay_schedule(2e-3, 300))

    @jax.jit
    def apply_step(room, state, gradient):
        updates, state = optimiser.update(gradient, state)
        return jax.tree.map(lambda x, rate, update: x + rate * update, room, rates, updates), state

    room = jax.tree.map(jnp.asarray, room)
    state = optimiser.init(room)
    for _ in range(300):
        room, state = apply_step(
            room, state, compute_vjp(room, X, simulate_rirs(room, X) - target)[0]
        )
    np.testing.assert_allclose(room.distances, ROOM.distances, atol=5e-4)
    np.testing.assert_allclose(room.tilts, ROOM.tilts, atol=np.radians(0.03))
    np.testing.assert_allclose(room.absorption, ROOM.absorption, atol=0.01)
