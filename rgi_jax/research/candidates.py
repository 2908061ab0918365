"""Matched-filter scans for the microphone, and for each wall's first-order reflection."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft

from rgi_jax.geometry import FLOOR, Array, Room, compute_first_order_images

SCAN_BANDWIDTH_HZ = 3000.0  # the standard deviation of the Gaussian low-pass: 2 cm pulses
PATH_STEP = 0.004  # metres between the samples of the interpolated responses
POSITION_STEP = 0.015  # metres between microphone candidates
HEIGHT_STEP = 0.1  # metres; an array's vertical aperture is usually its smallest
DISTANCE_STEP = 0.005  # metres between wall candidates
TILT_STEP, TILT_RADIUS = np.radians([0.5, 12.0])
MIN_SEPARATION = 0.03  # metres of root-mean-square path difference between two candidates
OFFSET_PENALTY = 0.02  # relative score loss at the search radius, which breaks mirror ambiguities


class WallCandidates(NamedTuple):
    """Hypotheses for one surface, strongest first."""

    distances: Float[np.ndarray, "candidates"]
    tilts: Float[np.ndarray, "candidates"]  # zero for the floor and the ceiling
    reflection: Float[np.ndarray, "candidates"]  # pressure coefficients


class MatchedFilter:
    """A near-field delay-and-sum beamformer that estimates the gain of an image source."""

    def __init__(
        self,
        rirs: Float[np.ndarray, "channels samples"],
        fs: float,
        elements: Float[np.ndarray, "channels 3"],
        speed_of_sound: float,
    ) -> None:
        size = fft.next_fast_len(2 * rirs.shape[-1])
        upsampling = int(np.ceil(speed_of_sound / fs / PATH_STEP))
        bandwidth = min(SCAN_BANDWIDTH_HZ, fs / 4)
        lowpass = np.exp(-((fft.rfftfreq(size, 1 / fs) / bandwidth) ** 2) / 2)
        lowpass *= upsampling / fft.irfft(lowpass, size)[0]  # a unit impulse gets a unit peak
        responses = fft.irfft(fft.rfft(rirs, size) * lowpass, upsampling * size)
        self._responses = responses[:, : upsampling * rirs.shape[-1]]
        self._path_axis = np.arange(self._responses.shape[1]) * speed_of_sound / fs / upsampling
        self._elements = elements

    def compute_path_lengths(
        self, points: Float[Array, "*batch 3"]
    ) -> Float[np.ndarray, "channels *batch"]:
        """Return the distance from each element to each point, in metres."""
        return np.array([np.linalg.norm(points - element, axis=-1) for element in self._elements])

    def estimate_gains(self, points: Float[Array, "*batch 3"]) -> Float[np.ndarray, "*batch"]:
        """Return the mean over the channels of amplitude times path length."""
        pairs = zip(self.compute_path_lengths(points), self._responses, strict=True)
        gains = [r * np.interp(r, self._path_axis, response, right=0) for r, response in pairs]
        return np.asarray(np.mean(gains, axis=0))

    def locate_microphone(
        self, initial: Float[Array, "3"], radius: float, scan_height: bool
    ) -> Float[np.ndarray, "3"]:
        """Return the source of the strongest arrival within `radius` of `initial` on each axis."""
        horizontal = _build_offsets(radius, POSITION_STEP)
        # A line array's direct sound has no information about the elevation.
        is_line = np.linalg.matrix_rank(self._elements - self._elements[0], tol=1e-3) < 2
        vertical = _build_offsets(radius if scan_height and not is_line else 0, HEIGHT_STEP)
        offsets = np.stack(np.meshgrid(horizontal, horizontal, vertical), axis=-1).reshape(-1, 3)
        points = np.asarray(initial) + offsets
        amplitudes = np.abs(self.estimate_gains(points)) / self.compute_path_lengths(points).mean(0)
        penalties = OFFSET_PENALTY * (offsets**2).sum(axis=1) / radius**2
        return points[np.argmax(amplitudes * (1 - penalties))]

    def find_wall_candidates(
        self, room: Room, surface: int, radius: float, scan_tilt: bool, count: int
    ) -> WallCandidates:
        """Return the `count` strongest distinct echoes that `surface` of `room` could cause.

        The responses must be scaled so that the direct sound has gain 1.
        """
        distances = room.distances[surface] + _build_offsets(radius, DISTANCE_STEP)
        tilts: np.ndarray = np.zeros(1)
        if surface < FLOOR:
            tilts = float(room.tilts[surface]) + _build_offsets(TILT_RADIUS * scan_tilt, TILT_STEP)
        distances, tilts = (axis.ravel() for axis in np.meshgrid(distances[distances > 0], tilts))
        rooms = room._replace(
            distances=np.tile(distances[:, None], 6), tilts=np.tile(tilts[:, None], 4)
        )
        images = compute_first_order_images(rooms)[:, surface]
        path_lengths = self.compute_path_lengths(images)
        direct_lengths = self.compute_path_lengths(room.microphone)[:, None]
        reflection = self.estimate_gains(images)
        normals = rooms.walls.normal[:, surface]
        inside = np.vstack([self._elements, room.microphone])
        is_available = (inside @ normals.T + distances > 0).all(axis=0)
        is_available &= (path_lengths - direct_lengths).mean(axis=0) > MIN_SEPARATION
        indices: list[int] = []
        while len(indices) < count and is_available.any():
            indices.append(int(np.argmax(np.where(is_available, reflection, -np.inf))))
            differences = path_lengths - path_lengths[:, indices[-1], None]
            is_available &= (differences**2).mean(axis=0) > MIN_SEPARATION**2
        return WallCandidates(distances[indices], tilts[indices], reflection[indices])


def _build_offsets(radius: float, step: float) -> Float[np.ndarray, "offsets"]:
    count = round(radius / step)
    return step * np.arange(-count, count + 1.0)
