"""One recording as the estimator reads it: its peaks, its direct sound and its array."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax._runtime.compiled import jit_with_stored_trace
from rgi_jax.geometry import Array
from rgi_jax.geometry.planes import Points, dot
from rgi_jax.signal.beamforming import BeamInput, prepare_beam_input
from rgi_jax.signal.peaks import PLACEMENT_STD, Peaks, find_peaks
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

COSINE_TOLERANCE = 0.01  # for a slightly wrong room, whatever the aperture
LEVER_TOLERANCE = 0.0012  # metres of path difference across the array, at a wavelength of 26 mm
MIN_AZIMUTH_RATIO = 0.1  # of the y to the x variance of the elements, to measure an azimuth
ELONGATION = 0.3  # of the level variances, below which the frame turns to the array's long axis
MAX_ELEVATION_SINE = 0.95


class Setup(NamedTuple):
    """The array and the direct sound of one recording. Lengths are metres.

    Attributes:
        axes: The array's principal axes as rows, in a frame whose x is its longest level axis.
        spreads: The elements' standard deviation along each; 0 if they do not span it.
        channel_count: Of live channels.
        wavelength: The shortest that was analysed.
        direct_cosines: The direct sound's direction along `axes`.
        direct_timing_std: The standard deviation of its mean arrival over the channels.
        distance: The source's distance that preprocessing assumed.
        curvature, curvature_std: One over that distance, from the wavefront alone.
        zero_latency_distance: The source's distance if the latency is zero, or as given.
        max_delay: The recorded path length after the direct sound.
        is_valid: False for a position that only pads the shape.
    """

    axes: Float[Array, "*batch 3 3"]
    spreads: Float[Array, "*batch 3"]
    channel_count: Float[Array, "*batch"]
    wavelength: Float[Array, "*batch"]
    direct_cosines: Float[Array, "*batch 3"]
    direct_timing_std: Float[Array, "*batch"]
    distance: Float[Array, "*batch"]
    curvature: Float[Array, "*batch"]
    curvature_std: Float[Array, "*batch"]
    zero_latency_distance: Float[Array, "*batch"]
    max_delay: Float[Array, "*batch"]
    is_valid: Bool[Array, "*batch"]

    @property
    def cosine_weights(self) -> Float[Array, "*batch 3"]:
        """One over the tolerance of each direction cosine; 0 along an axis that is not spanned."""
        lever = LEVER_TOLERANCE * jnp.sqrt(self.wavelength / 0.026)[..., None]
        return self.spreads / jnp.hypot(COSINE_TOLERANCE * self.spreads, lever)

    @property
    def has_azimuth(self) -> Bool[Array, "*batch"]:
        """Whether the array tells front from back, as a line and an upright plane do not."""
        variances = ((self.axes * self.spreads[..., None]) ** 2).sum(axis=-2)
        return variances[..., 1] > MIN_AZIMUTH_RATIO * variances[..., 0]


class Observation(NamedTuple):
    """A recording's peaks and set-up. A leading axis of both counts positions."""

    peaks: Peaks
    setup: Setup


def choose_azimuth(recording: PreprocessedRecording) -> float:
    """Return the direction of the estimator's x axis: along the array, with the source at +y."""
    if recording.rank == 1:
        return float(np.arctan2(recording.axes[0, 1], recording.axes[0, 0]))
    variances, axes = np.linalg.eigh(np.cov(recording.elements[:, :2].T))
    azimuth = np.arctan2(axes[1, 1], axes[0, 1])
    if variances[0] > ELONGATION * variances[1]:
        azimuth = np.round(azimuth / (np.pi / 2)) * np.pi / 2
    x, y, _ = recording.direct.direction
    return float(azimuth + np.pi * (y * np.cos(azimuth) < x * np.sin(azimuth)))


def describe_setup(
    recording: PreprocessedRecording, wavelength: float, azimuth: float = 0.0
) -> Setup:
    """Summarise a preprocessed recording, in a frame whose x axis is at `azimuth` radians."""
    wave, is_spanned = recording.direct, np.arange(3) < recording.rank
    cosine, sine = np.cos(azimuth), np.sin(azimuth)
    removed = 0.0 if recording.is_latency_fixed else recording.latency * recording.speed_of_sound
    values = (
        recording.axes @ np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]]),
        (recording.elements @ recording.axes.T).std(axis=0) * is_spanned,
        len(recording.elements),
        wavelength,
        recording.axes @ wave.direction * is_spanned,
        np.hypot(wave.scatter, PLACEMENT_STD) / np.sqrt(len(recording.elements)),
        wave.arrival,
        wave.curvature,
        wave.curvature_std,
        wave.arrival + removed,
        recording.rirs.shape[1] * recording.step - wave.arrival,
    )
    return Setup._make([*(np.asarray(value, np.float32) for value in values), np.asarray(True)])


def extract_observation(recording: PreprocessedRecording, azimuth: float) -> Observation:
    """Return the peaks and the set-up of one recording, as NumPy arrays."""
    beam_input = prepare_beam_input(recording)
    peaks = jax.device_get(_find_peaks(beam_input))
    return Observation(peaks, describe_setup(recording, float(beam_input.wavelength), azimuth))


@jit_with_stored_trace
def _find_peaks(beam_input: BeamInput) -> Peaks:
    return find_peaks(beam_input)


def project_on_axes(setup: Setup, vectors: Points) -> Array:
    """Return the components of `vectors` along the array's principal axes."""
    return jnp.stack([dot(axis, vectors) for axis in setup.axes])


def locate_points(
    setup: Setup, cosines: Array, ranges: Array, heights: Array | float, side: Array | float = 1.0
) -> Array:
    """Return the points at these ranges and heights whose directions best fit `cosines`.

    `side` is the sign of y, for an array that cannot measure it.
    """
    heights = jnp.clip(heights, -MAX_ELEVATION_SINE * ranges, MAX_ELEVATION_SINE * ranges)
    weighted = setup.axes[:, :2] * (setup.spreads**2 / setup.spreads.max() ** 2)[:, None]
    (xx, xy), (_, yy) = (weighted[:, :, None] * setup.axes[:, None, :2]).sum(0) + 1e-5 * jnp.eye(2)
    level = jnp.stack([ranges * cosines[i] - heights * setup.axes[i, 2] for i in range(3)])
    along_x, along_y = dot(weighted[:, 0], level), dot(weighted[:, 1], level)
    determinant = xx * yy - xy**2
    x, y = (yy * along_x - xy * along_y) / determinant, (xx * along_y - xy * along_x) / determinant
    radius = jnp.sqrt(ranges**2 - heights**2 + 1e-10)
    scale = radius / jnp.sqrt(x**2 + y**2 + 1e-10)
    x = jnp.where(setup.has_azimuth, x * scale, jnp.clip(x, -0.999 * radius, 0.999 * radius))
    y = jnp.where(setup.has_azimuth, y * scale, side * jnp.sqrt(jnp.abs(radius**2 - x**2) + 1e-10))
    return jnp.stack(jnp.broadcast_arrays(x, y, heights))
