"""The least-squares fit of a spherical wavefront to the direct sound's arrival times."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.signal.preprocessing.layout import Layout

MIN_SCATTER = 1e-4  # metres: the best timing accuracy of an arrival
PRIOR_SCATTER = 5e-4  # metres; dominates where few channels leave no residual to measure
CORRELATED_ERROR_FRACTION = 0.12  # of the timing error, that mimics curvature; from simulation
SOURCE_DISTANCE_RANGE = (0.1, 25.0)  # metres from the array's centre, in any room
FIT_DISTANCE_RANGE = (1e-3, 200.0)  # metres; beyond it a wave is plane
INITIAL_DISTANCES = np.geomspace(0.02, 100, 64)  # metres from the nearest element
MAX_COST_RATIO = 300  # to the best initial source; a branch above it is not refined
MIN_SOURCE_STD = 1.0  # metres; the source's prior along an axis is at least this wide
DAMPINGS = np.append(1e-9, np.geomspace(1e-5, 1, 6))


class Wavefront(NamedTuple):
    """A spherical wave, described at the origin.

    Attributes:
        arrival: Its arrival time from the first sample, as metres of path.
        direction: The unit vector towards its source. The unobservable component lies along the
            second principal axis of a line, and along the third of a plane.
        cosine: Of the angle between `direction` and the first principal axis.
        curvature: The inverse distance to its source, which is independent of latency.
        curvature_std: The standard deviation of `curvature`.
        scatter: The RMS residual of the channels' arrivals, in metres.
        degrees_of_freedom: Of the residuals: the channel count minus the parameter count.
    """

    arrival: float
    direction: Float[np.ndarray, "3"]
    cosine: float
    curvature: float
    curvature_std: float
    scatter: float
    degrees_of_freedom: int

    def compute_distances(
        self, elements: Float[np.ndarray, "channels 3"]
    ) -> Float[np.ndarray, "channels"]:
        """Return the distance from the source to each of `elements`, in metres."""
        return np.linalg.norm(elements - self.direction / self.curvature, axis=1)

    def predict_arrivals(
        self, elements: Float[np.ndarray, "channels 3"]
    ) -> Float[np.ndarray, "channels"]:
        """Return the arrival time at each of `elements`, as metres of path."""
        return self.arrival - 1 / self.curvature + self.compute_distances(elements)


def fit_wavefront(
    layout: Layout,
    arrivals: Float[np.ndarray, "channels"],
    emission: float | None = None,
    timing_error: float = 0.0,
    position_std: float = 0.0,
) -> Wavefront:
    """Fit a spherical wave to arrival times by least squares.

    Args:
        layout: The channels' elements.
        arrivals: Each channel's arrival time, as metres of path.
        emission: The emission time as metres of path, if it is known; by default it is fitted.
        timing_error: `Pulse.timing_error` in metres. It varies smoothly along the array, so it
            does not appear in the residuals and more channels do not reduce it.
        position_std: `Layout.position_std`. Of the local minima whose costs differ by no more than
            this explains, the one nearest to the array is chosen.

    Returns:
        The fitted wave, with its uncertainty.
    """
    points = layout.elements @ layout.axes.T
    centre = points.mean(axis=0)
    points = (points - centre) * (np.arange(3) < layout.rank)
    fit_offset = emission is None
    emissions = arrivals.min() - INITIAL_DISTANCES if emission is None else np.array([emission])
    candidates = _compute_initial_sources(points, layout.rank, arrivals - emissions[:, None])
    times = arrivals - emissions[0]
    # A nearly flat array has a second local minimum near the source's mirror image.
    prior_weights = (position_std / np.maximum(np.ptp(points, axis=0), MIN_SOURCE_STD)) ** 2

    def compute_costs(sources: Float[np.ndarray, "sources 3"]) -> Float[np.ndarray, "sources"]:
        residuals = _compute_residuals(points, times, sources, fit_offset)
        return (residuals**2).sum(axis=1) + sources**2 @ prior_weights

    costs = compute_costs(candidates.reshape(-1, 3)).reshape(len(candidates), -1)
    branches = np.argsort(costs.min(axis=1))[: 2 * layout.rank - 1]
    branches = branches[costs[branches].min(axis=1) <= MAX_COST_RATIO * costs.min()]
    starts = candidates[branches, costs[branches].argmin(axis=1)]
    sources = np.array([_refine_source(points, times, start, fit_offset) for start in starts])
    source = sources[compute_costs(sources).argmin()]
    source[layout.rank :] = np.abs(source[layout.rank :])

    residuals = _compute_residuals(points, times, source[None], fit_offset)[0]
    degrees_of_freedom = len(points) - min(layout.rank + 1, 3) - fit_offset
    scatter = max(np.sqrt(residuals @ residuals / max(degrees_of_freedom, 1)), MIN_SCATTER)
    # The scatter of few channels may underestimate the noise, so the prior counts as one more.
    count = degrees_of_freedom + 1
    prior_scatter = max(PRIOR_SCATTER, position_std)
    noise_variance = (degrees_of_freedom * scatter**2 + prior_scatter**2) / count
    noise_std = max(
        np.sqrt(noise_variance) * (1 + 1 / count),
        CORRELATED_ERROR_FRACTION * timing_error * np.sqrt(len(points)),
    )
    jacobian, basis, _ = _compute_jacobian(points, source, fit_offset)
    covariance = np.linalg.inv(jacobian.T @ jacobian / noise_std**2 + np.eye(3))

    distance = max(float(np.linalg.norm(source + centre)), FIT_DISTANCE_RANGE[0])
    direction = _normalise_vectors(source + centre)
    radial = basis @ direction
    if emission is None:
        emission = float(np.mean(arrivals - np.linalg.norm(points - source, axis=1)))
    return Wavefront(
        arrival=float(emission + distance),
        direction=direction @ layout.axes,
        cosine=float(direction[0]),
        curvature=float(1 / distance),
        curvature_std=float(np.sqrt(radial @ covariance @ radial) / distance**2),
        scatter=float(scatter),
        degrees_of_freedom=degrees_of_freedom,
    )


def _compute_initial_sources(
    points: Float[np.ndarray, "channels 3"],
    rank: int,
    distances: Float[np.ndarray, "candidates channels"],
) -> Float[np.ndarray, "branches candidates 3"]:
    """Trilaterate sources at `distances` from centred `points` by linear least squares."""
    squares = (points**2).sum(axis=1) - distances**2
    linear = squares @ np.linalg.pinv(2 * points).T
    radii = np.sqrt(np.maximum(-squares.mean(axis=1), FIT_DISTANCE_RANGE[0] ** 2))[:, None]
    # A poorly resolved coordinate follows more accurately from the radius, up to its sign.
    sources = [linear] if rank == 3 else []
    for axis in range(1, min(rank, 2) + 1):
        resolved = linear * (np.arange(3) < axis)
        remainder = np.maximum(radii**2 - (resolved**2).sum(axis=1)[:, None], (0.03 * radii) ** 2)
        offset = np.sqrt(remainder) * (np.eye(3)[axis] + 0.03 * np.eye(3)[2] * (axis < rank))
        sources += [resolved + offset, resolved - offset]
    return _normalise_vectors(np.array(sources)) * radii


def _refine_source(
    points: Float[np.ndarray, "channels 3"],
    times: Float[np.ndarray, "channels"],
    source: Float[np.ndarray, "3"],
    fit_offset: bool,
) -> Float[np.ndarray, "3"]:
    """Run Levenberg-Marquardt in direction and curvature, in which a distant wave is linear."""
    residuals = _compute_residuals(points, times, source[None], fit_offset)[0]
    dampings = DAMPINGS[:, None, None] * (points**2).sum() * np.eye(3)
    for _ in range(30):
        jacobian, basis, pivot_distance = _compute_jacobian(points, source, fit_offset)
        steps = np.linalg.solve(jacobian.T @ jacobian + dampings, jacobian.T @ residuals)
        radial = _normalise_vectors(basis[0])
        curvatures = 1 / pivot_distance - steps[:, :1] * (basis[0] @ radial) / pivot_distance**2
        distances = 1 / np.maximum(curvatures, 1 / FIT_DISTANCE_RANGE[1])
        directions = _normalise_vectors(pivot_distance * radial + steps[:, 1:] @ basis[1:])
        candidates = source - pivot_distance * radial + distances * directions
        candidate_residuals = _compute_residuals(points, times, candidates, fit_offset)
        costs = (candidate_residuals**2).sum(axis=1)
        best = costs.argmin()
        improvement = residuals @ residuals - costs[best]
        if improvement > 0:
            source, residuals = candidates[best], candidate_residuals[best]
        if improvement < 1e-3 * costs[best] / len(points) + 1e-12:
            break
    return source


def _compute_jacobian(
    points: Float[np.ndarray, "channels 3"], source: Float[np.ndarray, "3"], fit_offset: bool
) -> tuple[Float[np.ndarray, "channels 3"], Float[np.ndarray, "3 3"], float]:
    """Return the path lengths' Jacobian, its basis of source displacements, and the pivot distance.

    One displacement is radial and two are rotations. The pivot is on the array's far side, so a
    source at the centre is not singular. Each displacement is scaled to its plausible range.
    """
    radius = np.abs(points).max()
    radial = _normalise_vectors(source)
    pivot_distance = float(source @ radial + radius)
    azimuthal = _normalise_vectors(np.array([-radial[1], radial[0], 0]))
    x, y, z = radial
    polar = [-z * azimuthal[1], z * azimuthal[0], x * azimuthal[1] - y * azimuthal[0]]
    basis = pivot_distance * np.array([radial * pivot_distance / radius, azimuthal, polar])
    jacobian = _normalise_vectors(source - points) @ basis.T
    return jacobian - fit_offset * jacobian.mean(axis=0), basis, pivot_distance


def _compute_residuals(
    points: Float[np.ndarray, "channels 3"],
    times: Float[np.ndarray, "channels"],
    sources: Float[np.ndarray, "sources 3"],
    fit_offset: bool,
) -> Float[np.ndarray, "sources channels"]:
    residuals = times - np.sqrt(((points - sources[:, None]) ** 2).sum(axis=-1))
    return residuals - fit_offset * residuals.mean(axis=1, keepdims=True)


def _normalise_vectors(vectors: Float[np.ndarray, "*batch 3"]) -> Float[np.ndarray, "*batch 3"]:
    """Scale `vectors` to unit length; a zero vector becomes the first axis."""
    vectors = vectors + np.array([1e-30, 0, 0])
    return vectors / np.sqrt((vectors**2).sum(axis=-1, keepdims=True))
