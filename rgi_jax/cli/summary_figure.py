"""The figure that `rgi infer --plot` and `rgi demo` save."""

from pathlib import Path

import numpy as np

from rgi_jax import plot
from rgi_jax.geometry import LinearArray, SpatialArray, reflect_points
from rgi_jax.measurement import Measurement
from rgi_jax.result import Result
from rgi_jax.signal.radon import radon_transform
from rgi_jax.signal.radon.transform import ANGLES_DEG

RANGE_COUNT = 2100  # fixed, so that the map compiles once for rooms of any size
AZIMUTHS_DEG, ELEVATIONS_DEG = np.arange(0.0, 361, 2), np.arange(-70.0, 71, 10)
LEAD_DISTANCE = 0.7  # metres displayed before the direct sound
RANGE_MARGIN = 1.2  # the map's maximum range over that of the latest first-order echo
BACKGROUND_QUANTILE = 0.2  # of each range's values
SATURATED_FRACTION = 2e-4  # of the map, which is drawn at full intensity
LENGTH_MULTIPLE = 4096  # samples: lengths are rounded up to this, so that fewer shapes compile


def save_summary_figure(
    path: Path, result: Result, measurement: Measurement, title: str, truth: Result | None = None
) -> None:
    """Save the Radon map of `measurement`, the first position, beside the plan and the section."""
    microphone = np.array(result.microphone)
    images = reflect_points(microphone, result.room.walls)
    max_range = RANGE_MARGIN * np.linalg.norm(images, axis=-1).max()
    ranges = np.linspace(max(np.linalg.norm(microphone) - LEAD_DISTANCE, 0), max_range, RANGE_COUNT)
    array = measurement.array or SpatialArray(result.element_positions)
    rirs = _align_to_emission(measurement, result, max_range + np.ptp(array.elements))
    # A line resolves only the angle from its axis. Other arrays show their strongest elevation.
    is_line = isinstance(array, LinearArray)
    angles, elevations = (ANGLES_DEG, np.zeros(1)) if is_line else (AZIMUTHS_DEG, ELEVATIONS_DEG)
    radon = np.asarray(radon_transform(
        rirs, measurement.fs, array, ranges=ranges, angles_deg=angles, elevation_deg=elevations,
        speed_of_sound=result.speed_of_sound,
    )).max(axis=-1)  # fmt: skip
    # Reverberation raises whole ranges, and the direct sound is far stronger than any echo.
    peaks = np.maximum(radon - np.quantile(radon, BACKGROUND_QUANTILE, 1, keepdims=True), 0)
    peaks = np.minimum(peaks, np.quantile(peaks, 1 - SATURATED_FRACTION))
    figure = plot.summary(result, peaks, ranges=ranges, angles_deg=angles, truth=truth, title=title)
    plot.save(figure, path)


def _align_to_emission(measurement: Measurement, result: Result, max_range: float) -> np.ndarray:
    """Return `max_range` metres of the responses, with no latency or DC and positive peaks."""
    fs = measurement.fs
    length = LENGTH_MULTIPLE * (int(max_range / result.speed_of_sound * fs) // LENGTH_MULTIPLE + 1)
    emission = round((result.latency - measurement.start_time) * fs)
    window = measurement.rirs[:, max(emission, 0) : emission + length]
    window = window - np.median(window, axis=1, keepdims=True)
    polarity = np.sign(window.max(axis=1) + window.min(axis=1))[:, None]
    rirs = np.zeros((len(window), length), np.float32)
    rirs[:, max(-emission, 0) :][:, : window.shape[1]] = polarity * window
    return rirs
