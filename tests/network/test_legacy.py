"""The legacy `peaks` architecture: peak extraction, geometric features and the mixture."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rgi_jax.geometry import compute_first_order_images
from rgi_jax.network import NetworkConfig, build_network, load_network
from rgi_jax.network.legacy import peak_geometry
from rgi_jax.network.legacy.beams import find_beam_peaks
from rgi_jax.network.legacy.mixture import (
    ROLE_WALLS,
    Mixture,
    compute_median_walls,
    compute_mixture_loss,
    select_walls,
)
from rgi_jax.network.legacy.peaks import pool_peaks
from rgi_jax.network.maps import resample
from rgi_jax.network.trained import measurement_features
from rgi_jax.training.step import mirror_room

STEP = 0.01
pool = jax.jit(pool_peaks, static_argnums=(1, 2))


def make_gaussian_map(*echoes):
    """Return a map with a Gaussian for each (distance, cosine, height)."""
    ranges, cosines = STEP * np.arange(600)[:, None], np.linspace(1, -1, 41)
    shapes = (
        height * np.exp(-(((ranges - distance) / 0.025) ** 2) - ((cosines - cosine) / 0.12) ** 2)
        for distance, cosine, height in echoes
    )
    return sum(shapes).astype(np.float32)


def compute_features(rirs, example, revision=2):
    measurement, model = example.measurement, build_network(NetworkConfig(revision=revision))
    actual = measurement_features(model, rirs, measurement.fs, measurement.array)
    return jax.device_get(actual)


@pytest.fixture(scope="module")
def peaks(example):
    return compute_features(example.measurement.rirs, example)


def find_nearest_peaks(peaks, points):
    distances = np.linalg.norm(points, axis=-1, keepdims=True)
    separations = np.hypot(peaks.distances - distances, peaks.cosines - points[:, :1] / distances)
    assert separations.min(axis=1).max() < 0.01
    return separations.argmin(axis=1)


def test_peaks_are_detected_between_cells_and_at_the_edge():
    echoes = np.array([(1.234, 0.31, 1.0), (2.508, -0.99, 0.5), (4.001, 0.013, 2.0)])
    actual = pool(make_gaussian_map(*echoes), STEP, 5)
    np.testing.assert_allclose(actual.distances[:3], echoes[:, 0], atol=3e-4)
    np.testing.assert_allclose(actual.cosines[:3], echoes[:, 1], atol=0.012)
    np.testing.assert_allclose(actual.strengths, [1, 0.5, 2, 0, 0], atol=0.08)


def test_direct_sound_comes_first_despite_crosstalk_and_noise():
    actual = pool(
        make_gaussian_map((0.05, 0, 9.0), (0.8, 0.5, 0.02), (2, 0, 1.0), (3, 0, 2.0)), STEP, 5
    )
    np.testing.assert_allclose(actual.distances[actual.strengths > 0], [2, 3], atol=1e-3)


def test_an_empty_map_has_no_peaks():
    actual = pool(0 * make_gaussian_map((1, 0, 1)), STEP, 5)
    assert not actual.strengths.any() and all(np.isfinite(field).all() for field in actual)


@pytest.mark.parametrize("fs", [8000, 32_000, 44_100, 192_000])
def test_resampling_keeps_arrival_times(fs):
    pulse = np.exp(-(((np.arange(fs // 20) / fs - 0.03125) / 5e-4) ** 2))
    eager, traced = (
        resample(pulse, fs, 32_000),
        jax.jit(resample, static_argnums=2)(pulse, fs, 32_000),
    )
    assert eager.argmax() == 1000
    np.testing.assert_allclose(traced / traced.max(), eager / eager.max(), atol=1e-3)


def test_beam_peaks_are_exact_for_any_phase_and_despite_a_crossing_echo():
    x, hertz = np.linspace(-0.36, 0.36, 13), np.fft.rfftfreq(2048, 1 / 32_000)
    echoes = np.array([(2.0, 0.3), (4.0, -0.52), (4.1, 0.61), (7.0, 0.97)])
    ranges, cosines = echoes.T[..., None]
    paths = np.sqrt(ranges**2 - 2 * ranges * cosines * x + x**2)[..., None]
    gains = np.array([1, -0.5, 0.7j, 0.3])[:, None, None]
    rirs = np.fft.irfft((gains / paths * np.exp(-2j * np.pi * hertz * paths / 343)).sum(axis=0))
    rirs[4] = 0  # a dead channel
    actual = jax.device_get(jax.jit(find_beam_peaks, static_argnums=3)(rirs, x, 16_000.0, 16))
    rows = np.hypot(actual.distances - ranges, actual.cosines - cosines).argmin(axis=1)
    assert rows[0] == 0
    np.testing.assert_allclose(actual.distances[rows], echoes[:, 0], atol=2e-4)
    np.testing.assert_allclose(actual.cosines[rows], echoes[:, 1], atol=5e-4)
    np.testing.assert_allclose(actual.strengths[rows], abs(gains.ravel()), atol=0.06)


def test_wall_ceiling_reflection_unfolds_to_the_first_order_reflection(example):
    peaks = compute_features(example.measurement.rirs, example, revision=1)
    images = compute_first_order_images(example.truth.room)
    raised = images[:4] + np.array([0, 0, images[5, 2]])
    unfolded = jax.jit(peak_geometry.unfold_peaks)(
        peaks, peaks.distances[0, find_nearest_peaks(peaks, images[5:])]
    )
    expected = np.linalg.norm(images[:4], axis=1)
    np.testing.assert_allclose(
        unfolded.distances[0, find_nearest_peaks(peaks, raised)], expected, atol=0.005
    )
    assert unfolded.strengths[0, 0] == 0


def test_echoes_off_floor_and_ceiling_give_the_microphones_height():
    floor, ceiling, z = 0.5, 2.1, 0.7
    images = np.array([-2 * floor - z, 2 * ceiling - z, 5.2 + z, -5.2 + z])
    apparent_distances, second_order_distances = jnp.sqrt(images**2 - z**2).reshape(2, 1, 2) / 2
    height_offset = peak_geometry.solve_height_offset(second_order_distances, apparent_distances)
    np.testing.assert_allclose(height_offset, [[z, -z]], atol=0.02)
    np.testing.assert_allclose(
        peak_geometry.compute_vertical_distances(apparent_distances, abs(height_offset))[0],
        [[0.5, 2.1]] * 2,
        atol=0.01,
    )


def test_first_order_peaks_give_their_walls_as_candidates(example, peaks):
    room = example.truth.room
    candidates = jax.device_get(jax.jit(peak_geometry.compute_wall_candidates)(peaks))
    rows, roles = find_nearest_peaks(peaks, compute_first_order_images(room)), [0, 1, 3, 4, 6, 7]
    np.testing.assert_allclose(candidates.distances[0, rows, roles], room.distances, atol=0.015)
    np.testing.assert_allclose(candidates.tilts[0, rows, roles][:4], room.tilts, atol=0.01)


def test_features_do_not_depend_on_fusion(peaks):
    """Rounding in a fused kernel must not give the direct sound a bisector."""
    unfused = jax.jit(peak_geometry.compute_peak_features)(
        peaks, jax.jit(peak_geometry.compute_wall_candidates)(peaks)
    )
    fused = jax.jit(
        lambda peaks: peak_geometry.compute_peak_features(
            peaks, peak_geometry.compute_wall_candidates(peaks)
        )
    )(peaks)
    np.testing.assert_allclose(unfused, fused, atol=1e-3)
    assert not jax.jit(peak_geometry.compute_wall_candidates)(peaks).tilts[0, 0, 1:2].any()


def test_second_order_features_resolve_the_front_back_ambiguity(example, peaks):
    room = example.truth.room
    actual = jax.jit(peak_geometry.compute_second_order_features)(
        peaks, room.distances[None, :4], room.tilts[None]
    )[0]
    images = compute_first_order_images(room)
    in_front, behind = np.reshape(actual[find_nearest_peaks(peaks, images[1:2])[0], :16], (2, 2, 4))
    assert in_front[:, 0].max() > 0.7 > 0.2 > behind[:, 0].max()  # right wall, then back wall
    explained = np.max(actual[:, 16:], axis=1)
    assert (explained > 0.7).sum() >= 4 and explained[find_nearest_peaks(peaks, images)].max() < 0.2


def test_mirrored_features_are_those_of_reversed_channels(example, peaks):
    reversed_peaks = compute_features(example.measurement.rirs[::-1], example)
    mirrored = load_network().model.mirrored(peaks)
    images = compute_first_order_images(mirror_room(example.truth.room))
    for mirrored_field, reversed_field in zip(mirrored, reversed_peaks, strict=True):
        rows = find_nearest_peaks(mirrored, images), find_nearest_peaks(reversed_peaks, images)
        np.testing.assert_allclose(
            mirrored_field[0, rows[0]], reversed_field[0, rows[1]], atol=1e-3
        )


def make_mixture(room, weights, offsets):
    """Return a mixture whose components have `weights`, and distance errors of `offsets` metres."""
    ones = np.ones((1, len(weights), len(ROLE_WALLS)))
    distances = room.distances[ROLE_WALLS] + ones * np.array(offsets)[:, None]
    tilts = ones * np.append(room.tilts, [0, 0])[ROLE_WALLS]
    logits = ones * np.log(weights)[:, None]
    return Mixture(logits, distances, tilts, 0.03 * ones, 0.01 * ones, room.microphone[None])


def test_median_ignores_low_weights_and_lies_between_equal_ones(example):
    room, median = example.truth.room, jax.jit(compute_median_walls)
    for weights, expected in ([0.7, 0.2, 0.1], 0), ([0.4, 0.35, 0.25], 1):
        distances, tilts = median(make_mixture(room, weights, [0, 3, 1]))
        np.testing.assert_allclose(distances[0], room.distances + expected, atol=1e-6)
        np.testing.assert_allclose(tilts[0], room.tilts, atol=1e-6)


def test_top_component_is_selected_only_near_the_median(example):
    room, select = example.truth.room, jax.jit(select_walls)
    for offsets, expected in ([0, 0.2, 0.4], 0), ([0, 2, 4], 2):
        distances, _ = select(make_mixture(room, [0.45, 0.15, 0.4], offsets))
        np.testing.assert_allclose(distances[0], room.distances + expected, atol=1e-6)


def test_loss_decreases_with_the_correct_weight_and_stays_finite(example):
    room = example.truth.room
    truth = jax.tree.map(lambda field: field[None], room)
    measure = jax.jit(jax.value_and_grad(lambda mixture: compute_mixture_loss(mixture, truth)[0]))
    losses, gradients = zip(
        *(measure(make_mixture(room, [right, 1 - right], [0, 2])) for right in (0.99, 0.5, 1e-60)),
        strict=True,
    )
    assert losses[0] < losses[1] < losses[2] < np.inf
    assert (gradients[2].logits[0, 0] < -0.01).all()  # a negligible weight still has a gradient
