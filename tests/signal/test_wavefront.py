"""The principal axes of an array, and the fit of a spherical wave to arrival times."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from rgi_jax.signal.preprocessing.channel_outliers import find_inlier_channels
from rgi_jax.signal.preprocessing.layout import compute_layout
from rgi_jax.signal.preprocessing.wavefront import fit_wavefront
from tests.signal.shoebox import CAGE, LINE, RING, SOURCE


def compute_arrivals(elements, source):
    return 7.0 + np.linalg.norm(elements - source, axis=1)


@pytest.mark.parametrize(
    ("extents", "rank"),
    [((1, 0, 0), 1), ((1, 1e-3, 1e-3), 1), ((1, 0.02, 0), 2), ((1, 0.5, 0.02), 3)],
)
def test_axes_are_right_handed_and_longest_first(extents, rank):
    rng = np.random.default_rng(0)
    for rotation in Rotation.random(10, rng=rng):
        layout = compute_layout(rotation.apply(rng.uniform(size=(12, 3)) * extents))
        assert layout.rank == rank
        np.testing.assert_allclose(layout.axes @ layout.axes.T, np.eye(3), atol=1e-12)
        assert np.linalg.det(layout.axes) == pytest.approx(1)
        assert (np.diff(np.ptp(layout.points, axis=0)) <= 0).all()
        if rank == 1:
            assert layout.axes[1, 2] == pytest.approx(0, abs=1e-12)
            assert layout.axes[2, 2] > 0


def test_vertical_line_has_well_defined_axes():
    axes = compute_layout(np.outer(np.arange(5), [0, 0, 0.1])).axes
    np.testing.assert_allclose(axes, [[0, 0, 1], [0, 1, 0], [-1, 0, 0]], atol=1e-12)


@pytest.mark.parametrize(
    "shape", [(1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 0.02, 0), (1, 0.02, 0.02), (1, 1, 0.02)]
)
def test_fit_residual_is_no_larger_than_that_of_the_true_source(shape):
    rng = np.random.default_rng(1)
    for _ in range(20):
        count, size = rng.choice([4, 5, 7, 12, 40]), rng.choice([0.3, 1.0, 6.0])
        elements = Rotation.random(rng=rng).apply(rng.uniform(-0.5, 0.5, (count, 3)) * shape * size)
        source = rng.normal(size=3) * rng.choice([0.3, 1, 3])
        errors = rng.normal(0, 3e-4, count)
        arrivals = compute_arrivals(elements, source) + errors
        layout = compute_layout(elements)
        off_axis_offsets = (elements - elements.mean(axis=0)) @ layout.axes[layout.rank :].T
        tolerance = np.linalg.norm(errors) + 2 * np.linalg.norm(off_axis_offsets) + 1e-3
        for emission in (None, 7.0):
            fitted = fit_wavefront(layout, arrivals, emission).predict_arrivals(elements)
            assert np.linalg.norm(fitted - arrivals) < tolerance


@pytest.mark.parametrize(
    "elements",
    [LINE.elements, LINE.elements[::3], RING.elements, CAGE.elements, CAGE.elements[::2]],
    ids=["line", "five", "ring", "cage", "six"],
)
def test_curvature_std_is_calibrated(elements):
    rng = np.random.default_rng(2)
    layout, z_scores = compute_layout(elements), []
    for _ in range(60):
        arrivals = compute_arrivals(elements, SOURCE) + rng.normal(0, 5e-4, len(elements))
        wavefront = fit_wavefront(layout, arrivals)
        z_scores.append(
            (wavefront.curvature - 1 / np.linalg.norm(SOURCE)) / wavefront.curvature_std
        )
    assert 0.6 < np.sqrt(np.mean(np.square(z_scores))) < 1.2


@pytest.mark.parametrize("error", [-3.0, 0.06, 0.5])
@pytest.mark.parametrize("outliers", [[0], [6], [3, 12]])
def test_outlier_channels_are_detected_at_any_index(outliers, error):
    arrivals = compute_arrivals(LINE.elements, SOURCE)
    arrivals[outliers] += error
    is_inlier, wavefront = find_inlier_channels(compute_layout(LINE.elements), arrivals, 0.027)
    assert np.flatnonzero(~is_inlier).tolist() == outliers
    assert 1 / wavefront.curvature == pytest.approx(np.linalg.norm(SOURCE), abs=1e-3)
