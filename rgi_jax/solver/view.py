"""One observation: a recording's evidence, its direct sound and its constraints."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import Array
from rgi_jax.signal.detection import PLACEMENT_STD
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording
from rgi_jax.solver.evidence import Evidence, build_evidence
from rgi_jax.solver.facts import UNBOUNDED
from rgi_jax.solver.scene import Scenes
from rgi_jax.solver.tuning import HOMES

# Above this aspect ratio, only the angle from the long axis is informative.
MIN_ELONGATION = 3.0


class DirectSound(NamedTuple):
    """The direct sound's estimate of the source.

    Attributes:
        cosines: The source's direction in the array's principal axes.
        precisions: The reciprocals of their standard deviations; zero along an unspanned axis.
        curvature, curvature_std: The wavefront's curvature, the reciprocal of the distance.
        propagation_distance: The distance at zero latency, or at the user-specified latency.
        is_latency_fixed: 1 if the user specified the latency.
        measured_distance: The user-specified lower and upper bound of the distance.
        half_aperture: The elements' extent from the origin along each principal axis.
        rank: The number of axes that the elements span.
    """

    cosines: Float[Array, "3"]
    precisions: Float[Array, "3"]
    curvature: Float[Array, ""]
    curvature_std: Float[Array, ""]
    propagation_distance: Float[Array, ""]
    is_latency_fixed: Float[Array, ""]
    measured_distance: Float[Array, "2"]
    half_aperture: Float[Array, "3"]
    rank: Float[Array, ""]

    @property
    def relative_aperture_std(self) -> float:
        """The standard deviation of the array's nominal length, relative to that length."""
        return HOMES.aperture_std / float(2 * self.half_aperture[0])


class View(NamedTuple):
    evidence: Evidence
    direct: DirectSound


def build_view(
    recording: PreprocessedRecording, measured_distance: tuple[float, float] = UNBOUNDED
) -> View:
    """Build the observation of `recording`, given bounds on the source's distance in metres."""
    evidence, wavefront = build_evidence(recording), recording.direct
    timing = np.hypot(wavefront.scatter, PLACEMENT_STD) / np.sqrt(len(recording.elements))
    latency_path = (
        0.0 if recording.is_latency_fixed else recording.latency * recording.speed_of_sound
    )
    values = (
        recording.axes @ wavefront.direction * (np.arange(3) < recording.rank),
        evidence.element_stds / (1.5 * timing),
        wavefront.curvature,
        wavefront.curvature_std,
        wavefront.arrival + latency_path,
        recording.is_latency_fixed,
        measured_distance,
        np.abs(recording.elements @ recording.axes.T).max(axis=0),
        recording.rank,
    )
    return View(evidence, DirectSound(*(np.asarray(value, np.float32) for value in values)))


def locate_points(
    observation: View,
    scenes: Scenes,
    cosines: Float[Array, "3 *#points"],
    distances: Float[Array, "*#points"],
    heights: Float[Array, "*#points"],
    sides: Float[Array, "*#points"] | float,
) -> Float[np.ndarray, "3 *points"]:
    """Return the points at `distances` and `heights` whose apparent direction fits `cosines`.

    `sides`, 1 or -1, resolves a mirror ambiguity. The last axis indexes `scenes`.
    """
    axes, element_stds = observation.evidence.axes, observation.evidence.element_stds
    cosines = cosines / (1 + scenes.scale_error[0])
    radius = np.sqrt(np.maximum(distances**2 - heights**2, 1e-4))
    level = np.hypot(*axes[0, :2])
    if element_stds[0] > MIN_ELONGATION * element_stds[1] and level > 0.5:
        x, y = axes[0, :2] / level
        height_offset = axes[0, 2] + x * scenes.attitude[0] + y * scenes.attitude[1]
        along = np.clip(
            (distances * cosines[0] - height_offset * heights) / np.sqrt(1 - height_offset**2),
            -radius,
            radius,
        )
        across = sides * np.sqrt(radius**2 - along**2)
        x, y = along * x - across * y, along * y + across * x
    else:
        unspanned_cosine = (
            sides * np.sqrt(np.maximum(1 - (cosines**2).sum(axis=0), 0)) * (element_stds[2] == 0)
        )
        x, y = (
            cosines[0] * axes[0, k]
            + cosines[1] * axes[1, k]
            + (cosines[2] + unspanned_cosine) * axes[2, k]
            for k in (0, 1)
        )
        x, y = np.array([x, y]) * radius / np.maximum(np.hypot(x, y), 1e-6)
    return np.stack(np.broadcast_arrays(x, y, heights))


def compute_sides(
    observation: View, points: Float[Array, "3 *points"]
) -> Float[np.ndarray, "*points"]:
    """Return the `sides` for which `locate_points` returns `points`."""
    axes, element_stds = observation.evidence.axes, observation.evidence.element_stds
    elongated = element_stds[0] > MIN_ELONGATION * element_stds[1] and np.hypot(*axes[0, :2]) > 0.5
    normal = np.array([-axes[0, 1], axes[0, 0], 0]) if elongated else axes[2]
    return np.where(np.tensordot(normal, points, 1) < 0, -1, 1).astype(np.float32)
