"""The initial estimate of the source's distance, from the wavefront and the user's values."""

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.signal.preprocessing.wavefront import SOURCE_DISTANCE_RANGE, Wavefront

PULSE_DELAY = 0.01  # metres of path by which a real loudspeaker's peak may follow the emission
PRIOR_MEDIAN = 2.5  # metres: of the log-normal prior on the distance
PRIOR_LOG_STD = 0.6  # that prior's standard deviation, in natural logarithms
LATENCY_PRIOR_WIDTH = 10.0  # metres of path over which a non-zero latency is uniform
MEASUREMENT_ERROR = 0.05  # metres: the uncertainty of a loudspeaker's acoustic centre


def check_latency(
    wavefront: Wavefront, latency: float, speed_of_sound: float, aperture: float
) -> None:
    """Raise `InputError` if `latency`, in seconds, implies an impossible source distance."""
    distance = wavefront.arrival - speed_of_sound * latency
    if not SOURCE_DISTANCE_RANGE[0] - aperture / 2 <= distance <= SOURCE_DISTANCE_RANGE[1]:
        raise InputError(
            f"the direct sound arrives at {wavefront.arrival / speed_of_sound:.5f} s, so a latency "
            f"of {latency:g} s puts the microphone {distance:.2f} m away. Latency is in seconds."
        )


def estimate_source_distance(
    wavefront: Wavefront, measured_distance: float | None, aperture: float
) -> float:
    """Estimate the distance from the array's centre to the source.

    Args:
        wavefront: The direct sound, fitted with an unknown emission time.
        measured_distance: The user's value in metres, if there is one.
        aperture: The array's length in metres.

    Returns:
        In metres, the first of these that the wavefront's curvature allows: `measured_distance`,
        the distance at zero latency, and the posterior median.

    Raises:
        InputError: If `measured_distance` is out of range.
    """
    max_distance, radius = SOURCE_DISTANCE_RANGE[1], aperture / 2
    # Errors are Gaussian in 1 / (distance + radius), both far from the array and inside it.
    inverse_distance = 1 / (1 / wavefront.curvature + radius)
    distance_std = np.hypot(wavefront.curvature_std / wavefront.curvature**2, PULSE_DELAY)
    inverse_std = distance_std * inverse_distance**2
    if measured_distance is not None:
        if not 0 < measured_distance <= max_distance:
            raise InputError(
                f"the microphone's distance is {measured_distance:g} m, outside 0 to "
                f"{max_distance:g} m. Give it in metres."
            )
        measured_inverse = 1 / (measured_distance + radius)
        tolerance = 4 * inverse_std + 2 * MEASUREMENT_ERROR * measured_inverse**2
        if abs(measured_inverse - inverse_distance) <= tolerance:
            return measured_distance

    def compute_density(distances: Float[np.ndarray, "count"]) -> Float[np.ndarray, "count"]:
        """Return the unnormalised posterior density per metre."""
        ranges = np.hypot(distances, radius)
        prior = np.exp(-((np.log(ranges / PRIOR_MEDIAN) / PRIOR_LOG_STD) ** 2) / 2) / ranges
        # Student's t, because `inverse_std` is itself estimated from the residuals.
        t_scores = (1 / (distances + radius) - inverse_distance) / inverse_std
        degrees_of_freedom = wavefront.degrees_of_freedom + 2
        return prior * (1 + t_scores**2 / degrees_of_freedom) ** (-(degrees_of_freedom + 1) / 2)

    inverse_grid = np.maximum(inverse_distance + inverse_std * np.linspace(-8, 8, 161), 1e-3)
    distances = np.append(1 / inverse_grid - radius, np.geomspace(0.01, max_distance, 300))
    distances = np.unique(distances.clip(0, max_distance))
    masses = compute_density(distances) * np.gradient(distances)
    min_density = masses.sum() / LATENCY_PRIOR_WIDTH
    if wavefront.arrival > 0 and compute_density(np.array([wavefront.arrival]))[0] > min_density:
        return wavefront.arrival
    return float(np.interp(masses.sum() / 2, np.cumsum(masses) - masses / 2, distances))
