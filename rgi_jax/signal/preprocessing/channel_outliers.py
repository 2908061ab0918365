"""Selection of the channels whose direct sound fits one wavefront."""

import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.signal.preprocessing.layout import Layout, compute_separations
from rgi_jax.signal.preprocessing.wavefront import Wavefront, fit_wavefront

MIN_INLIER_FRACTION = 0.84  # two of 13 channels may be outliers; more indicate a wrong order
MIN_SOURCE_CLEARANCE = 0.03  # metres; a fit that ends nearer to an element is degenerate
MAX_POSITION_Z_SCORE = 4.0  # in units of `position_std`; a residual sums several elements' errors


def compute_timing_tolerance(layout: Layout, metres_per_sample: float) -> float:
    """Return the metres by which skew and position errors may move an inlier off the wavefront."""
    max_skew = 0.008 + 2.5 * metres_per_sample
    max_position_error = max(0.015 * layout.aperture, MAX_POSITION_Z_SCORE * layout.position_std)
    return max(min(max_skew, 0.25 * layout.aperture), max_position_error)


def find_inlier_channels(
    layout: Layout,
    arrivals: Float[np.ndarray, "channels"],
    tolerance: float,
    timing_error: float = 0.0,
) -> tuple[Bool[np.ndarray, "channels"], Wavefront | None]:
    """Fit a wavefront, and exclude the channels with the largest residuals until the rest fit.

    Args:
        layout: The channels' elements.
        arrivals: The direct sound's time in each channel, as metres of path.
        tolerance: The largest residual of an inlier, in metres.
        timing_error: As for `fit_wavefront`.

    Returns:
        Which channels are inliers, and their wavefront; None if there are too few of them.
    """
    elements = layout.elements
    # Almost any few arrivals fit some wavefront, so a small array may have no outliers.
    min_count = max(MIN_INLIER_FRACTION * len(arrivals), min(len(arrivals), layout.rank + 5))
    # From any direction, the path difference of two elements is at most their separation.
    max_differences = compute_separations(elements) + 2 * tolerance
    is_inlier = (np.abs(arrivals[:, None] - arrivals) > max_differences).mean(axis=1) < 0.5
    while is_inlier.sum() >= min_count:
        wavefront = fit_wavefront(
            layout.select_channels(is_inlier),
            arrivals[is_inlier],
            timing_error=timing_error,
            position_std=layout.position_std,
        )
        residuals = np.abs(arrivals - wavefront.predict_arrivals(elements))[is_inlier]
        # An end channel has high leverage, so its raw residual understates its error. The
        # quadratic approximation does not hold for a source among the elements.
        if not layout.is_distributed:
            basis = np.linalg.qr(build_quadratic_basis(layout.points[is_inlier]))[0]
            residuals /= np.sqrt(np.maximum(1 - (basis**2).sum(axis=1), 0.1))
        if residuals.max() <= tolerance:
            is_valid = wavefront.compute_distances(elements).min() > MIN_SOURCE_CLEARANCE
            return is_inlier, wavefront if is_valid else None
        largest = np.argsort(-residuals)[: 1 + len(residuals) // 32]
        is_inlier[np.flatnonzero(is_inlier)[largest[residuals[largest] > tolerance]]] = False
    return is_inlier, None


def build_quadratic_basis(
    points: Float[np.ndarray, "channels rank"],
) -> Float[np.ndarray, "channels terms"]:
    """Return the constant, linear and radial terms that approximate a spherical wavefront."""
    return np.column_stack([np.ones(len(points)), points, (points**2).sum(axis=1)])
