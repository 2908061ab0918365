"""The Radon map against its definition."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.signal.radon import RANGE_STEP, transform

FS, C = 48_000, 343.0
EVEN = rgi.LinearArray.uniform(13, 0.06)
UNEVEN = rgi.LinearArray(np.array([1.0, 1.07, 1.2, 1.26, 1.5]))
SPATIAL = rgi.SpatialArray(np.random.default_rng(1).uniform(0.7, 1.1, (6, 3)))
GRID = {"ranges": np.linspace(0, 2.0, 37), "angles_deg": np.linspace(0, 180, 25)}


def compute_reference_map(rirs, fs, array, ranges, angles_deg, speed=C, elevation_deg=0.0):
    result = np.zeros((len(ranges), len(angles_deg)))
    elevation = np.deg2rad(elevation_deg)
    for column, angle in enumerate(np.deg2rad(angles_deg)):
        direction = (
            np.cos(elevation) * np.cos(angle),
            np.cos(elevation) * np.sin(angle),
            np.sin(elevation),
        )
        for element, rir in zip(array.elements, rirs, strict=True):
            paths = np.linalg.norm(np.outer(ranges, direction) - element, axis=1)
            positive = np.pad(np.maximum(rir, 0), (0, 1))
            result[:, column] += paths * np.interp(
                paths * fs / speed, range(len(positive)), positive
            )
    return result


def sample_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.fixture(params=["cpu", "accelerator"])
def implementation(request, monkeypatch):
    """Select the tiled CPU implementation, or the one that accelerators run."""
    monkeypatch.setattr(transform, "is_accelerator_backend", lambda: request.param == "accelerator")


@pytest.fixture
def force_threads(monkeypatch):
    """Use threads regardless of the size of the maps."""
    monkeypatch.setattr(transform, "MIN_THREADED_SIZE", 0)


def test_the_default_grid_is_the_papers():
    rirs = sample_noise(13, 2400)
    expected = compute_reference_map(rirs, FS, EVEN, np.arange(2099) * C / FS, np.arange(181))
    actual = rgi.radon_transform(rirs, fs=FS, array=EVEN)
    assert actual.shape == (2099, 181)
    assert actual.max() == pytest.approx(1)
    np.testing.assert_allclose(actual, expected / expected.max(), atol=1e-3)


@pytest.mark.parametrize(
    ("array", "fs", "batch", "samples", "angles"),
    [
        (UNEVEN, 44_100, (2, 3), 400, np.linspace(0, 180, 25)),
        (EVEN, 16_000, (71,), 60, np.linspace(5, 175, 18)),  # two groups, and responses end early
        (rgi.LinearArray.uniform(35, 0.02), 96_000, (3,), 900, np.array([20.0, 30.0, 100.0])),
    ],
)
@pytest.mark.usefixtures("implementation")
def test_any_array_rate_batch_and_grid(array, fs, batch, samples, angles):
    rirs, ranges = sample_noise(*batch, array.channels, samples), np.linspace(0, 2.0, 53)
    actual = rgi.radon_transform(
        rirs, fs, array, ranges=ranges, angles_deg=angles, speed_of_sound=330.0
    )
    for index in np.ndindex(*batch):
        expected = compute_reference_map(rirs[index], fs, array, ranges, angles, speed=330.0)
        np.testing.assert_allclose(actual[index], expected / expected.max(), atol=2e-4)


@pytest.mark.parametrize("fraction", [0.0, 0.1, 0.3, 0.75, 0.9])
def test_interpolation_is_linear(fraction):
    rirs = np.zeros((1, 300))
    rirs[0, 200:202] = 1.0, 0.2
    path = (200 + fraction) * RANGE_STEP
    grid = {"ranges": np.array([path]), "angles_deg": np.array([90.0])}
    actual = rgi.radon_transform(rirs, FS, rgi.LinearArray(np.zeros(1)), normalize=False, **grid)
    assert actual[0, 0] == pytest.approx(path * (1 - 0.8 * fraction), rel=1e-4)


@pytest.mark.parametrize(("row", "angle"), [(300, 40), (700, 93), (1500, 131)])
def test_one_echo_peaks_at_its_range_and_angle(row, angle):
    point = row * RANGE_STEP * np.exp(1j * np.deg2rad(angle))
    delays = np.abs(point - EVEN.x) / RANGE_STEP
    rirs = np.sinc(0.8 * (np.arange(2400) - delays[:, None])).astype(np.float32)
    actual = rgi.radon_transform(rirs, FS, EVEN)
    assert np.unravel_index(actual.argmax(), actual.shape) == (row, angle)


@pytest.mark.usefixtures("implementation")
def test_silence_and_negative_pulses_give_a_zero_map_and_nan_propagates():
    rirs = np.stack([np.zeros((5, 400)), -np.ones((5, 400)), np.full((5, 400), np.nan)])
    actual = np.asarray(rgi.radon_transform(rirs, FS, UNEVEN, **GRID))
    assert (actual[:2] == 0).all()
    assert np.isnan(actual[2]).all()


def test_traced_positions_and_rates_under_vmap():
    rirs, scales = sample_noise(2, 13, 400), np.array([1.0, 0.7])

    def compute_maps(rirs, scale):
        return rgi.radon_transform(rirs, FS * scale, rgi.LinearArray(EVEN.x * scale), **GRID)

    for actual, single_rirs, scale in zip(
        jax.jit(jax.vmap(compute_maps))(rirs, scales), rirs, scales, strict=True
    ):
        expected = compute_reference_map(
            single_rirs, FS * scale, rgi.LinearArray(EVEN.x * scale), **GRID
        )
        np.testing.assert_allclose(actual, expected / expected.max(), atol=2e-4)


@pytest.mark.usefixtures("implementation")
def test_gradients_match_finite_differences():
    """The grid's origin lies on the middle element, where a naive norm's gradient is NaN."""
    array = rgi.LinearArray.uniform(5, 0.1)
    rirs = np.sin(np.arange(400) / 9 + np.arange(5)[:, None]) + 0.5
    weights, tangents = sample_noise(37, 25), (np.cos(rirs), np.array([0, 0.3, -0.2, 0.1, 0]))

    def compute_loss(rirs, x):
        return (weights * rgi.radon_transform(rirs, FS, rgi.LinearArray(x), **GRID)).sum()

    def compute_reference_loss(rirs, x):
        unscaled = compute_reference_map(rirs, FS, rgi.LinearArray(x), **GRID)
        return (weights * unscaled / unscaled.max()).sum()

    rirs_gradient, x_gradient = jax.jit(jax.grad(compute_loss, (0, 1)))(rirs, array.x)
    step, (rirs_tangent, x_tangent) = 1e-7, tangents
    for gradient, tangent, (dr, dx) in [
        (rirs_gradient, rirs_tangent, (step, 0)),
        (x_gradient, x_tangent, (0, step)),
    ]:
        forward = compute_reference_loss(rirs + dr * rirs_tangent, array.x + dx * x_tangent)
        backward = compute_reference_loss(rirs - dr * rirs_tangent, array.x - dx * x_tangent)
        assert jnp.vdot(gradient, tangent) == pytest.approx(
            (forward - backward) / (2 * step), rel=1e-2
        )


def test_memory_grows_no_faster_than_the_maps():
    def measure_scratch_bytes(batch):
        rirs = jax.ShapeDtypeStruct((batch, 13, 2200), np.float32)
        compiled = jax.jit(lambda h: rgi.radon_transform(h, FS, EVEN)).lower(rirs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_scratch_bytes(500) < 0.2 * 500 * 2099 * 181 * 4


@pytest.mark.usefixtures("implementation")
def test_an_empty_batch_gives_no_maps():
    assert rgi.radon_transform(np.zeros((0, 5, 400)), FS, UNEVEN, **GRID).shape == (0, 37, 25)


@pytest.mark.parametrize(
    ("shape", "fs", "cause"),
    [((400, 13), FS, "13 elements"), ((400,), FS, "channels, samples"), ((13, 400), 0, "positive")],
)
def test_invalid_input_is_rejected(shape, fs, cause):
    with pytest.raises(rgi.InputError, match=cause):
        inspect.unwrap(rgi.radon_transform)(np.zeros(shape), fs, EVEN)  # bypass shape checks


@pytest.mark.parametrize(
    ("array", "batch", "normalize"),
    [(UNEVEN, (2, 35), True), (UNEVEN, (3,), False), (EVEN, (), True)],
)
@pytest.mark.usefixtures("force_threads")
def test_a_threaded_eager_call_equals_a_jitted_call(array, batch, normalize):
    rirs = sample_noise(*batch, array.channels, 400)
    rirs *= np.arange(np.prod(batch)).reshape(*batch, 1, 1) if batch else 1  # the first is all zero
    ranges = np.linspace(0, 2.5, 1501 if len(batch) < 2 else 211)

    def compute_maps(rirs):
        return rgi.radon_transform(rirs, FS, array, ranges=ranges, normalize=normalize)

    eager, jitted = compute_maps(rirs), jax.jit(compute_maps)(rirs)
    assert eager.min() >= 0
    np.testing.assert_allclose(eager, jitted, atol=2e-4 * jitted.max())
    np.testing.assert_allclose(
        jax.jit(lambda: compute_maps(rirs))(), jitted, atol=2e-4 * jitted.max()
    )


def test_gradients_over_several_tiles_equal_those_of_the_definition(monkeypatch):
    rirs, ranges = sample_noise(5, 5, 900), np.arange(801) * RANGE_STEP

    def compute_gradient():
        return jax.grad(lambda h: (rgi.radon_transform(h, FS, UNEVEN, ranges=ranges) ** 2).sum())(
            rirs
        )

    tiled = compute_gradient()
    monkeypatch.setattr(transform, "is_accelerator_backend", lambda: True)
    expected = compute_gradient()
    np.testing.assert_allclose(tiled, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.usefixtures("force_threads")
def test_threads_keep_the_callers_double_precision():
    rirs, ranges = sample_noise(13, 400).astype(float), np.linspace(0, 2.5, 1501)
    with jax.enable_x64(True):
        actual = np.asarray(rgi.radon_transform(rirs, FS, EVEN, ranges=ranges, normalize=False))
    np.testing.assert_allclose(
        actual, compute_reference_map(rirs, FS, EVEN, ranges, np.arange(181)), atol=1e-7
    )


@pytest.mark.usefixtures("implementation")
def test_a_spatial_array_is_steered_over_360_degrees_at_every_elevation():
    rirs, ranges, elevations = sample_noise(6, 400), GRID["ranges"], np.array([-40.0, 0.0, 25.0])
    actual = rgi.radon_transform(rirs, FS, SPATIAL, ranges=ranges, elevation_deg=elevations)
    expected = np.stack(
        [
            compute_reference_map(rirs, FS, SPATIAL, ranges, np.arange(360), C, elevation)
            for elevation in elevations
        ],
        axis=-1,
    )
    np.testing.assert_allclose(actual, expected / expected.max(), atol=2e-4)


def test_gradients_for_3d_positions():
    rirs = np.sin(np.arange(400) / 9 + np.arange(6)[:, None]) + 1.5
    weights, tangent, grid = (
        sample_noise(37, 25),
        sample_noise(6, 3).astype(float),
        GRID | {"elevation_deg": 20.0},
    )

    def compute_loss(xyz):
        array = rgi.SpatialArray(xyz)
        return (weights * rgi.radon_transform(rirs, FS, array, normalize=False, **grid)).sum()

    forward, backward = (
        (
            weights
            * compute_reference_map(
                rirs, FS, rgi.SpatialArray(SPATIAL.positions + step * tangent), **grid
            )
        ).sum()
        for step in (1e-7, -1e-7)
    )
    slope = jnp.vdot(jax.jit(jax.grad(compute_loss))(SPATIAL.positions), tangent)
    assert slope == pytest.approx((forward - backward) / 2e-7, rel=1e-2)


def test_the_accelerator_program_has_no_loop_or_branch(monkeypatch):
    monkeypatch.setattr(transform, "is_accelerator_backend", lambda: True)
    program = jax.jit(lambda rirs: rgi.radon_transform(rirs, FS, EVEN)).trace(
        sample_noise(50, 13, 2200)
    )
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.gather" in text
    assert "stablehlo.while" not in text
    assert "stablehlo.case" not in text
