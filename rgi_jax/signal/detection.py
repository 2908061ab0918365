"""Off-grid echo detection by matching pursuit: select peaks, fit and subtract them, and repeat.

Subtracting strong echoes also removes their side lobes, which reveals weaker echoes.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Complex, Float, Int
from scipy.ndimage import maximum_filter1d

from rgi_jax._runtime.compiled import jit_with_stored_trace
from rgi_jax.geometry import SPEED_OF_SOUND, Array
from rgi_jax.signal.beams import (
    BINS,
    STEPS_PER_ROW,
    build_grid,
    compute_beams,
    split_bands,
)
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

ROUND_COUNT = 5
CLEAR = 15.0  # times the clutter's power; Gaussian clutter peaks that high once in 7 m of path
MAX_DETECTIONS = 208  # echoes that are subtracted; if there are more, the strongest
# Hz: of one wideband and two lowpass echo spectra.
CUTOFFS = np.array([30_000.0, 7_000.0, 2_400.0])
KNOTS = np.array(
    [0.0, 0.07, 0.16, 0.33, 0.6, 1.0]
)  # of the band: an echo's spectrum is this smooth
CLUTTER_WINDOWS = (0.06, 0.35)  # metres over which clutter is averaged
SHORT_WINDOW_WEIGHT = 0.25  # of the shorter average, which follows what is left of side lobes
OVERLAP = 1.2  # neighbouring bands share their clutter where they cross over
MIN_CLUTTER_POWER = 10 ** (-56 / 10)  # clutter below it is an artefact of equalisation
PLACEMENT_STD = 5e-4  # metres of timing error in each channel that no signal-to-noise ratio removes

Steering = tuple[Complex[np.ndarray, "channels echoes _"], ...]


class Echoes(NamedTuple):
    """Arrivals at the array, in its principal axes.

    Attributes:
        distances: Their paths to the origin, in metres.
        directions: Cosines with the axes; zero along those that the array does not span.
        strengths: Amplitude times distance, relative to the direct sound's.
        distance_stds: The standard deviation of each distance, in metres.
        lever_stds: That of each cosine, times the elements' own spread along its axis.
    """

    distances: Float[Array, "echoes"]
    directions: Float[Array, "echoes 3"]
    strengths: Float[Array, "echoes"]
    distance_stds: Float[Array, "echoes"]
    lever_stds: Float[Array, "echoes"]


class MatchedBeams(NamedTuple):
    """Beams after the matched filter of each of `CUTOFFS`.

    Attributes:
        signal_to_clutter_ratio: The beam's power divided by the clutter's.
        filters: The weights of the bands.
        gain: That ratio for an echo as strong as the direct sound; 0 past the recording's end.
        peaks, peak_indices: Each row's maximum ratio, and the index of its direction.
    """

    signal_to_clutter_ratio: Float[Array, "shapes directions rows"]
    filters: Float[Array, "shapes bands rows"]
    gain: Float[Array, "shapes rows"]
    peaks: Float[Array, "shapes rows"]
    peak_indices: Int[Array, "shapes rows"]


class _Tracks(NamedTuple):
    """Echoes being fitted. Each has its own spectrum, since walls and directivity reshape it."""

    distances: Float[np.ndarray, "echoes"]
    directions: Float[np.ndarray, "echoes 3"]
    spectra: Complex[np.ndarray, "echoes blocks"]
    shapes: Int[np.ndarray, "echoes"]


class Pursuit:
    """The state of the matching pursuit of one recording.

    Attributes:
        grid, elements: Of its beams; the elements are in the principal axes.
        matched: The beams of the residual.
    """

    def __init__(self, recording: PreprocessedRecording) -> None:
        grid = build_grid(recording)
        self.bands = self.original_bands = split_bands(recording, grid)
        # The signals' own step is the grid's to within a sample over their whole length.
        self.grid = grid._replace(
            range_step=np.asarray(STEPS_PER_ROW * self.bands.step, np.float32)
        )
        self.elements = recording.elements @ recording.axes.T * (np.arange(3) < recording.rank)
        self.distances = recording.direct.arrival + float(self.grid.range_step) * np.arange(
            int(grid.rows)
        )
        self.directions = grid.compute_directions().reshape(-1, 3) * (np.arange(3) < recording.rank)
        self.levers = np.linalg.pinv(self.elements - self.elements.mean(axis=0), rcond=0.02)
        self.wavenumbers = _average_blocks(self.bands.wavenumbers).astype(np.float32)
        self.pulse = _average_blocks(self.bands.pulse)
        knots = np.eye(len(KNOTS))
        band = self.wavenumbers / self.wavenumbers[-1]
        hats = np.array([np.interp(band, KNOTS, knot) for knot in knots], np.float32)
        basis = hats * self.pulse
        self.smoother = (np.linalg.pinv(basis) @ basis).astype(np.complex64)
        self.matched = self._filter_beams()
        self.tracks = self._initialize_tracks(np.zeros((2, 0), int))
        direct_cosines = (
            recording.axes @ recording.direct.direction * (np.arange(3) < recording.rank)
        )
        self.direct = self._initialize_tracks(np.zeros((2, 1), int))._replace(
            directions=direct_cosines[None]
        )

    def detect_echoes(self) -> Echoes:
        """Detect and subtract echoes, and return those that are not a stronger one's ringing."""
        for _ in range(ROUND_COUNT):
            new_tracks = self._initialize_tracks(
                self._find_peaks()[:, : MAX_DETECTIONS - len(self.tracks.distances)]
            )
            if len(new_tracks.distances) <= 0.04 * len(self.tracks.distances):
                break
            new_tracks = self._refine_tracks(self._refine_tracks(new_tracks))
            separation = self._compute_separations(new_tracks, self.tracks)
            new = np.flatnonzero((np.hypot(*separation) > 0.8).all(axis=1))
            new_tracks = _Tracks(*(field[new] for field in new_tracks))
            self.tracks = _Tracks(*map(np.concatenate, zip(self.tracks, new_tracks, strict=True)))
            self._subtract_echoes()
            self.tracks = self._refine_tracks(self.tracks)
            self._subtract_echoes()
            self.matched = self._filter_beams()
        echoes = self._build_echoes(self.tracks, self.tracks.spectra)
        sources = _Tracks(*map(np.concatenate, zip(self.direct, self.tracks, strict=True)))
        ringing_levels = compute_ringing_bound(
            *self._compute_separations(self.tracks, sources)
        ) * np.append(1, echoes.strengths)
        genuine = echoes.strengths > ringing_levels.max(axis=1)
        genuine &= echoes.distances > self.distances[0] + self.grid.range_step
        return Echoes(*(field[genuine] for field in echoes))

    @property
    def residual_fraction(self) -> float:
        """The residual's fraction of the recording's energy."""
        residual, total = (
            np.vdot(bands.spectra, bands.spectra).real
            for bands in (self.bands, self.original_bands)
        )
        return float(residual / (total + 1e-30))

    def measure_subthreshold_peaks(self, cells: Int[np.ndarray, "echoes"]) -> Echoes:
        """Fit echoes at `cells` of the flattened residual map, without subtracting them."""
        columns, rows = np.divmod(cells, self.grid.rows)
        shapes = np.asarray(self.matched.signal_to_clutter_ratio)[:, columns, rows].argmax(axis=0)
        spectra = np.zeros((len(cells), len(self.pulse)), np.complex64)
        tracks = _Tracks(self.distances[rows], self.directions[columns], spectra, shapes)
        tracks = self._refine_tracks(self._refine_tracks(tracks))
        return self._build_echoes(
            tracks, _align_channels(self._compute_steering(tracks), self.bands.spectra).mean(axis=0)
        )

    def _filter_beams(self) -> MatchedBeams:
        bands, unit = self.bands, self.bands.step
        centres = (bands.filters * bands.pulse) @ bands.wavenumbers * SPEED_OF_SOUND / (2 * np.pi)
        spectra = 1 / (1 + (centres / CUTOFFS[:, None]) ** 2)
        return _compute_matched_beams(
            bands.compute_signals(),
            self.elements / unit,
            self.directions,
            self.distances / unit,
            bands.start / unit,
            spectra / spectra[:, :1],
            self.distances < bands.end,
            range_step=round(float(self.grid.range_step), 3),
        )

    def _find_peaks(self) -> Int[np.ndarray, "2 peaks"]:
        """Return the shapes and rows of detections that cannot be side lobes, strongest first."""
        peaks, gain = np.asarray(self.matched.peaks), np.asarray(self.matched.gain)
        levels = np.sqrt(peaks / (gain + 1e-9)) * (gain > 0)
        # A side lobe has the amplitude of one or two channels, and lies within one aperture.
        fraction = np.clip(2.8 / len(self.elements), 0.38, 0.7)
        radius = round(np.ptp(self.elements, axis=0).max() / self.grid.range_step) + 8
        shapes, rows, best = peaks.argmax(axis=0), np.arange(peaks.shape[1]), peaks.max(axis=0)
        is_peak = (best >= _compute_running_max(best, 3)) & (best > CLEAR)
        is_peak &= (levels > fraction * _compute_running_max(levels, radius))[shapes, rows]
        rows = rows[is_peak][np.argsort(-(levels[shapes, rows] / self.distances)[is_peak])]
        return np.array([shapes[rows], rows])

    def _initialize_tracks(self, peaks: Int[np.ndarray, "2 peaks"]) -> _Tracks:
        shapes, rows = peaks
        directions = self.directions[np.asarray(self.matched.peak_indices)[shapes, rows]]
        spectra = np.zeros((len(rows), len(self.pulse)), np.complex64)
        return _Tracks(self.distances[rows], directions, spectra, shapes)

    def _compute_steering(self, tracks: _Tracks) -> Steering:
        """Return each echo's delay per channel, as phasors of the blocks and of the bins in one."""
        near = tracks.distances
        squared = near * (near - 2 * self.elements @ tracks.directions.T)
        paths = np.sqrt(np.abs(squared + (self.elements**2).sum(axis=1, keepdims=True)))
        paths = (paths - self.bands.start).astype(np.float32)[..., None]
        within = (self.bands.wavenumbers[:BINS] - self.wavenumbers[0]).astype(np.float32)
        return tuple(
            _compute_phasor(paths * wavenumbers) for wavenumbers in (self.wavenumbers, within)
        )

    def _compute_filters(
        self, tracks: _Tracks
    ) -> tuple[Float[np.ndarray, "echoes blocks"], Float[np.ndarray, "echoes"]]:
        """Return each echo's matched filter, normalized to the direct sound, and its gain."""
        rows = (
            ((tracks.distances - self.distances[0]) / self.grid.range_step)
            .astype(int)
            .clip(0, self.grid.rows - 1)
        )
        filters = np.asarray(self.matched.filters)[tracks.shapes, :, rows] @ _average_blocks(
            self.bands.filters
        )
        return filters / (filters @ self.pulse)[:, None], np.asarray(self.matched.gain)[
            tracks.shapes, rows
        ]

    def _subtract_echoes(self) -> None:
        """Fit all spectra jointly by conjugate gradients, which tolerates overlapping echoes."""
        steering, spectra = self._compute_steering(self.tracks), self.tracks.spectra
        residual = self.original_bands.spectra - _render_echoes(steering, spectra)
        step, before = np.zeros_like(spectra), np.inf
        for _ in range(3):
            gradient = _align_channels(steering, residual).mean(axis=0) @ self.smoother
            power = np.vdot(gradient, gradient).real + 1e-30
            step = gradient + np.float32(power / before) * step
            rendered, before = _render_echoes(steering, step), power
            length = np.float32(
                np.vdot(rendered, residual).real / (np.vdot(rendered, rendered).real + 1e-30)
            )
            spectra, residual = spectra + length * step, residual - length * rendered
        self.tracks, self.bands = (
            self.tracks._replace(spectra=spectra),
            self.original_bands._replace(spectra=residual),
        )

    def _refine_tracks(self, tracks: _Tracks) -> _Tracks:
        """Apply one Newton step to the distance and direction of every echo."""
        aligned = _align_channels(self._compute_steering(tracks), self.bands.spectra)
        (filters, _), k = self._compute_filters(tracks), self.wavenumbers
        spectra = tracks.spectra + aligned.mean(axis=0)
        # The distance is the envelope's peak, since an echo's phase is arbitrary.
        centre = filters @ (self.pulse * k)
        offsets = k - centre[:, None]
        peak, slope, curvature = (
            (filters * spectra * offsets**power).sum(axis=1) for power in range(3)
        )
        typical = (filters * self.pulse * offsets**2).sum(axis=1)
        range_update = -(slope / (peak + 1e-12)).imag / np.maximum(
            (curvature / (peak + 1e-12)).real, typical / 2
        )
        range_update = np.clip(range_update, -0.7 / np.sqrt(typical), 0.7 / np.sqrt(typical))

        smooth = spectra @ self.smoother
        template = filters * k * smooth.conj() / (self.pulse + 1e-3 * self.pulse.max())
        lead = np.einsum("meb,eb->me", aligned, template).imag / (
            (template * smooth).real @ k + 1e-20
        )
        direction_update = (self.levers @ np.clip(lead, -1.2 / centre, 1.2 / centre)).T
        spectra = tracks.spectra * _compute_phasor((range_update[:, None] * k).astype("f4"))
        distances = tracks.distances + range_update + direction_update @ self.elements.mean(axis=0)
        return _Tracks(
            distances, tracks.directions + direction_update, spectra @ self.smoother, tracks.shapes
        )

    def _compute_separations(
        self, first: _Tracks, second: _Tracks
    ) -> Float[np.ndarray, "2 first second"]:
        """Return range and lateral separations, in units of the shortest wavelength."""
        element_stds = np.sqrt(3) * self.elements.std(axis=0)
        lateral_offsets = (
            ((first.directions * element_stds)[:, None] - second.directions * element_stds) ** 2
        ).sum(axis=-1)
        range_offsets = np.abs(first.distances[:, None] - second.distances)
        return np.array([range_offsets, np.sqrt(lateral_offsets)]) / (2 * self.grid.range_step)

    def _build_echoes(
        self, tracks: _Tracks, spectra: Complex[np.ndarray, "echoes blocks"]
    ) -> Echoes:
        filters, gain = self._compute_filters(tracks)
        strengths = np.abs((filters * spectra).sum(axis=1))
        signal_to_clutter_ratio = np.clip(gain * strengths**2, 1, 400)
        noise = 1 / (
            filters @ (self.pulse * self.wavenumbers) * np.sqrt(2 * signal_to_clutter_ratio)
        )
        lever_stds = np.hypot(noise, PLACEMENT_STD / np.sqrt(len(self.elements)))
        return Echoes(tracks.distances, tracks.directions, strengths, 2 * noise, lever_stds)


@partial(jit_with_stored_trace, static_argnames="range_step")
def _compute_matched_beams(
    signals: Complex[Array, "channels samples bands"],
    elements: Float[Array, "channels 3"],
    directions: Float[Array, "directions 3"],
    distances: Float[Array, "rows"],
    start: Any,
    spectra: Float[Array, "shapes bands"],
    recorded: Bool[Array, "rows"],
    range_step: float,
) -> MatchedBeams:
    beams = compute_beams(signals, elements, directions, distances, start)
    real, imaginary = jax.lax.optimization_barrier((beams.real, beams.imag))
    # Averaging amplitudes instead of powers limits the influence of one strong echo.
    levels = jnp.sqrt(real**2 + imaginary**2).mean(axis=1)
    near, far = (
        smooth_rows(levels, max(window / range_step, 2.0), recorded) ** 2
        for window in CLUTTER_WINDOWS
    )
    filters = spectra[..., None] / (
        OVERLAP * 4 / np.pi * (far + SHORT_WINDOW_WEIGHT * (near - far)) + MIN_CLUTTER_POWER
    )
    filters, gain = jax.lax.optimization_barrier(
        (filters, (filters * spectra[..., None]).sum(axis=1))
    )
    summed = (
        sum(filters[:, band, None] * part[band] for band in range(len(part)))
        for part in (real, imaginary)
    )
    signal_to_clutter_ratio = jax.lax.optimization_barrier(
        sum(part**2 for part in summed) * (recorded / gain)[:, None]
    )
    peaks = signal_to_clutter_ratio.max(axis=1)
    indices = jnp.where(
        signal_to_clutter_ratio == peaks[:, None], np.arange(len(directions))[:, None], 0
    ).max(axis=1)
    return MatchedBeams(signal_to_clutter_ratio, filters, gain * recorded, peaks, indices)


def compute_ringing_bound(
    range_offsets: Float[np.ndarray, "*batch"], lateral_offsets: Float[np.ndarray, "*batch"]
) -> Float[np.ndarray, "*batch"]:
    """Return an upper bound on an echo's relative ringing, at offsets in wavelengths."""
    return 0.35 / (1 + (range_offsets / 2.5) ** 1.5 + (lateral_offsets / 1.2) ** 2)


def make_gaussian_kernel(std: float) -> Float[np.ndarray, "taps"]:
    radius = max(round(2.2 * std), 1)
    return np.exp(-((np.arange(-radius, radius + 1) / std) ** 2) / 2)


def smooth_rows(
    values: Float[Array, "series rows"], std: float, weights: Array | float = 1.0
) -> Float[Array, "series rows"]:
    """Return the weighted local mean of `values` along rows."""
    weights = jnp.ones_like(values[:1]) * weights
    blur = jax.vmap(
        partial(jnp.convolve, v=make_gaussian_kernel(std), mode="same", precision="highest")
    )
    return blur(values * weights) / (blur(weights) + 1e-6)


def _align_channels(
    steering: Steering, spectra: Complex[np.ndarray, "channels bins"]
) -> Complex[np.ndarray, "channels echoes blocks"]:
    """Return each channel's spectrum, shifted so that each echo is at time zero."""
    blocks, within = steering
    return (
        within @ spectra.reshape(len(spectra), -1, BINS).swapaxes(1, 2) * blocks / np.float32(BINS)
    )


def _render_echoes(
    steering: Steering, spectra: Complex[np.ndarray, "echoes blocks"]
) -> Complex[np.ndarray, "channels bins"]:
    blocks, within = steering
    return ((blocks * spectra.conj()).swapaxes(1, 2) @ within).conj().reshape(len(blocks), -1)


def _average_blocks(values: Float[np.ndarray, "*batch bins"]) -> Float[np.ndarray, "*batch blocks"]:
    return values.reshape(*values.shape[:-1], -1, BINS).mean(axis=-1)


def _compute_phasor(phases: Float[np.ndarray, "*batch"]) -> Complex[np.ndarray, "*batch"]:
    """Return `exp(1j * phases)`, several times faster than a complex `exp`."""
    return np.stack([np.cos(phases), np.sin(phases)], axis=-1).view(np.complex64)[..., 0]


def _compute_running_max(
    values: Float[np.ndarray, "*batch n"], radius: int
) -> Float[np.ndarray, "*batch n"]:
    return maximum_filter1d(values, 2 * radius + 1)
