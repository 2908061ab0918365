"""Echo peaks by matching pursuit: select the clearest, fit and subtract them, and repeat.

Subtracting a loud echo removes its side lobes and uncovers fainter echoes. All shapes are fixed,
so `find_peaks` works under `jit` and `vmap`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Complex, Float, Int

from rgi_jax.geometry import Array
from rgi_jax.signal.beamforming import (
    BLOCK_SIZE,
    BeamInput,
    compute_band_frequencies,
    compute_beams,
    get_grid_size,
)

PEAK_COUNT = 96  # including the direct sound
ROUND_COUNT, PEAKS_PER_ROUND = 3, 40  # of subtraction
SUBTHRESHOLD_COUNT = 80  # peaks of the final residual, which are measured but not subtracted
DETECTION_THRESHOLD = 15.0  # times the clutter's power; Gaussian clutter reaches it once in 7 m
CUTOFFS = np.array([30_000.0, 7_000.0, 2_400.0], np.float32)  # Hz, of the three matched filters
SPECTRUM_KNOTS = np.array([0.0, 0.07, 0.16, 0.33, 0.6, 1.0], np.float32)  # fractions of the band
CLUTTER_WINDOWS = (0.06, 0.35)  # standard deviations in metres of the two clutter averages
SHORT_WINDOW_WEIGHT = 0.25  # the short average follows the residue of side lobes
BAND_OVERLAP = 1.2  # adjacent bands share their clutter at the crossovers
MIN_CLUTTER = 10 ** (-56 / 10)  # less is an artefact of equalisation
PLACEMENT_STD = 5e-4  # metres of timing error in each channel, at any signal-to-noise ratio
FEATURE_COUNT = 10


class Peaks(NamedTuple):
    """Arrivals at the array, the most salient first. Padding has strength 0.

    Attributes:
        delays: Path length beyond the direct sound's, in metres.
        cosines: With the array's principal axes; 0 along an axis that it does not span.
        strengths: Amplitude times path length, relative to the direct sound's.
        timing_stds: The standard deviation of the mean arrival over the channels, in metres.
        is_detected: Whether the peak exceeds `DETECTION_THRESHOLD` and is not ringing.
        features: Logarithms of band levels, signal-to-clutter ratios and coherence.
    """

    delays: Float[Array, "*batch peaks"]
    cosines: Float[Array, "*batch peaks 3"]
    strengths: Float[Array, "*batch peaks"]
    timing_stds: Float[Array, "*batch peaks"]
    is_detected: Bool[Array, "*batch peaks"]
    features: Float[Array, "*batch peaks features"]


class _Map(NamedTuple):
    """For each matched filter and row: the best beam and its signal-to-clutter ratio.

    `gains` is the ratio that an echo as strong as the direct sound would have, and `filters`
    holds the weights of the bands.
    """

    ratios: Float[Array, "shapes rows"]
    beam_indices: Int[Array, "shapes rows"]
    gains: Float[Array, "shapes rows"]
    filters: Float[Array, "shapes bands rows"]


class _Tracks(NamedTuple):
    """Echoes being fitted. Each has its own spectrum, since walls and directivity filter it."""

    ranges: Float[Array, "echoes"]
    cosines: Float[Array, "echoes 3"]
    spectra: Complex[Array, "echoes blocks"]
    shapes: Int[Array, "echoes"]
    is_valid: Bool[Array, "echoes"]


def find_peaks(beam_input: BeamInput) -> Peaks:
    """Detect and measure the echoes of one recording.

    Args:
        beam_input: From `prepare_beam_input`.

    Returns:
        `PEAK_COUNT` peaks. Peak 0 stands for the direct sound, and has no direction.
    """
    with jax.default_matmul_precision("highest"):
        return _Pursuit(jax.tree.map(jnp.asarray, beam_input)).run()


def compute_clutter_ratios(peaks: Peaks) -> Float[Array, "*batch peaks"]:
    """Return each peak's signal-to-clutter power ratio through its best matched filter."""
    return jnp.expm1(2 * peaks.features[..., :3].max(axis=-1) + 3)


class _Pursuit:
    """The constants of one recording, shared by the steps of `find_peaks`."""

    def __init__(self, beam_input: BeamInput) -> None:
        self.input, self.size = beam_input, get_grid_size(len(beam_input.directions))
        self.range_step = beam_input.window / self.size.window_rows
        self.ranges = beam_input.arrival + self.range_step * jnp.arange(self.size.row_count)
        self.bin_wavenumbers = 2 * np.pi * jnp.arange(self.size.bin_count) / beam_input.window
        self.wavenumbers = _average_blocks(self.bin_wavenumbers)
        self.pulse = _average_blocks(beam_input.pulse)
        self.band_filters = _average_blocks(beam_input.filters)
        self.centre = beam_input.weights @ beam_input.elements
        self.spreads = jnp.sqrt(beam_input.weights @ (beam_input.elements - self.centre) ** 2)
        band = self.wavenumbers * beam_input.wavelength / (2 * np.pi * 1.15)
        hats = jax.vmap(jnp.interp, (None, None, 0))(band, SPECTRUM_KNOTS, jnp.eye(6))
        basis = hats * self.pulse / self.pulse.max()
        self.smoother = basis.T @ jnp.linalg.solve(basis @ basis.T + 1e-6 * jnp.eye(6), basis)

    def run(self) -> Peaks:
        def run_round(carry: tuple, index: Array) -> tuple[tuple, None]:
            tracks, residual, beam_map = carry
            beam_map = self.match_filters(residual)
            tracks, residual = jax.lax.cond(
                index < ROUND_COUNT,
                lambda: self.extend_tracks(tracks, residual, beam_map, index),
                lambda: (tracks, residual),
            )
            return (tracks, residual, beam_map), None

        shapes = jax.eval_shape(self.match_filters, self.input.spectra)
        beam_map = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
        rows = jnp.zeros(ROUND_COUNT * PEAKS_PER_ROUND, int)
        state = self.start_tracks(beam_map, rows, rows > 0), self.input.spectra, beam_map
        tracks, residual, beam_map = jax.lax.scan(run_round, state, jnp.arange(ROUND_COUNT + 1))[0]
        best = beam_map.ratios.max(axis=0)
        is_peak = best >= _filter_maximum(best, self.input.wavelength / self.range_step)
        scores, rows = jax.lax.top_k(
            is_peak * best * self.compute_delay_weights(self.ranges), SUBTHRESHOLD_COUNT
        )
        subthreshold_tracks = self.fit_new_tracks(
            self.start_tracks(beam_map, rows, scores > 0), residual, beam_map
        )
        joined = _Tracks(*map(jnp.concatenate, zip(tracks, subthreshold_tracks, strict=True)))
        return self.describe_tracks(joined, residual, beam_map)

    def compute_delay_weights(self, ranges: Array) -> Array:
        """Prefer early peaks, since late ones are mostly of high order."""
        return 1 / (1 + (ranges - self.input.arrival) / 20)

    def match_filters(self, residual: Array) -> _Map:
        real, imaginary = jax.lax.optimization_barrier(tuple(compute_beams(self.input, residual)))
        is_recorded = self.ranges < self.input.end
        # Amplitudes are averaged, not powers, so that one loud echo has little weight.
        levels = jnp.sqrt(real**2 + imaginary**2 + 1e-20).mean(axis=1)
        short, long = (
            _smooth_rows(levels, window / self.size.range_step, is_recorded) ** 2
            for window in CLUTTER_WINDOWS
        )
        clutter = BAND_OVERLAP * 4 / np.pi * (long + SHORT_WINDOW_WEIGHT * (short - long))
        spectra = 1 / (1 + (compute_band_frequencies(self.input) / CUTOFFS[:, None]) ** 2)
        spectra = (spectra / spectra[:, :1])[..., None]
        filters = spectra / (clutter + MIN_CLUTTER)
        filters, gains = jax.lax.optimization_barrier((filters, (filters * spectra).sum(axis=1)))
        power = sum(
            sum(filters[:, band, None] * part[band] for band in range(3)) ** 2
            for part in (real, imaginary)
        )
        # With the beam's index in the low bits, one maximum finds both; argmax is far slower.
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(power), jnp.int32)
        best = ((bits & ~1023) | jnp.arange(self.size.direction_count)[:, None]).max(axis=1)
        ratios = jax.lax.bitcast_convert_type(best, jnp.float32) * is_recorded / gains
        return _Map(ratios, best & 1023, gains, filters)

    def extend_tracks(
        self, tracks: _Tracks, residual: Array, beam_map: _Map, round_index: Array
    ) -> tuple[_Tracks, Array]:
        """Add the peaks above the threshold that cannot be side lobes, and refit all tracks."""
        best, shapes = beam_map.ratios.max(axis=0), beam_map.ratios.argmax(axis=0)
        levels = jnp.sqrt(beam_map.ratios / beam_map.gains)
        # A side lobe holds one or two channels' part of its echo, within one aperture of it.
        side_lobe = jnp.clip(2.8 * self.input.weights[0], 0.38, 0.7)
        aperture = 2 * jnp.abs(self.input.elements).max() / self.range_step + 8
        exceeds = levels > side_lobe * _filter_maximum(levels, aperture)
        is_peak = best >= _filter_maximum(best, 1.5 * self.input.wavelength / self.range_step)
        is_peak &= (best > DETECTION_THRESHOLD) & jnp.take_along_axis(exceeds, shapes[None], 0)[0]
        scores = is_peak * jnp.take_along_axis(levels, shapes[None], 0)[0] / self.ranges
        scores, rows = jax.lax.top_k(scores, PEAKS_PER_ROUND)
        new = self.fit_new_tracks(self.start_tracks(beam_map, rows, scores > 0), residual, beam_map)
        is_distinct = (jnp.hypot(*self.measure_separations(new, tracks)) > 0.8) | ~tracks.is_valid
        new = new._replace(is_valid=new.is_valid & is_distinct.all(axis=1))
        tracks = jax.tree.map(
            lambda old, part: jax.lax.dynamic_update_slice_in_dim(
                old, part, round_index * PEAKS_PER_ROUND, 0
            ),
            tracks,
            new,
        )

        def refit_tracks(carry: tuple, should_move: Array) -> tuple[tuple, None]:
            tracks, residual = self.subtract_tracks(carry[0])
            move = lambda: self.move_tracks(tracks, residual, beam_map)  # noqa: E731
            return (jax.lax.cond(should_move, move, lambda: tracks), residual), None

        return jax.lax.scan(refit_tracks, (tracks, residual), np.array([True, False]))[0]

    def start_tracks(self, beam_map: _Map, rows: Array, is_valid: Array) -> _Tracks:
        shapes = beam_map.ratios[:, rows].argmax(axis=0)
        cosines = self.input.directions[beam_map.beam_indices[shapes, rows]]
        spectra = jnp.zeros((len(rows), len(self.pulse)), jnp.complex64)
        return _Tracks(self.ranges[rows], cosines, spectra, shapes, is_valid)

    def fit_new_tracks(self, tracks: _Tracks, residual: Array, beam_map: _Map) -> _Tracks:
        return jax.lax.fori_loop(0, 2, lambda _, t: self.move_tracks(t, residual, beam_map), tracks)

    def compute_steering(self, tracks: _Tracks) -> tuple[Array, Array]:
        """Return each echo's delay in each channel, as the phases of blocks and of their bins."""
        elements = self.input.elements
        squared = tracks.ranges * (tracks.ranges - 2 * elements @ tracks.cosines.T)
        paths = jnp.sqrt(jnp.abs(squared + (elements**2).sum(axis=1, keepdims=True)) + 1e-12)
        paths = (paths - self.input.start)[..., None]
        within = self.bin_wavenumbers[:BLOCK_SIZE] - self.wavenumbers[0]
        return jax.lax.optimization_barrier(
            (_compute_phasor(paths * self.wavenumbers), _compute_phasor(paths * within))
        )

    def get_rows(self, tracks: _Tracks) -> Array:
        rows = (tracks.ranges - self.input.arrival) / self.range_step
        return jnp.clip(rows.astype(int), 0, self.size.row_count - 1)

    def get_filters(self, tracks: _Tracks, beam_map: _Map) -> Float[Array, "echoes blocks"]:
        """Return each echo's matched filter, through which the direct sound would be 1."""
        filters = beam_map.filters[tracks.shapes, :, self.get_rows(tracks)] @ self.band_filters
        return filters / (filters @ self.pulse)[:, None]

    def average_channels(self, aligned: Array) -> Array:
        return (aligned * self.input.weights[:, None, None]).sum(axis=0)

    def subtract_tracks(self, tracks: _Tracks) -> tuple[_Tracks, Array]:
        """Fit all spectra to the recording by conjugate gradients, which tolerate overlaps."""
        steering, is_live = self.compute_steering(tracks), self.input.weights[:, None] > 0

        def run_step(carry: tuple, _: None) -> tuple[tuple, None]:
            spectra, residual, step, previous_power = carry
            gradient = self.average_channels(_align_channels(steering, residual)) @ self.smoother
            gradient *= tracks.is_valid[:, None]
            power = jnp.vdot(gradient, gradient).real + 1e-30
            step = gradient + power / previous_power * step
            change = _render_tracks(steering, step) * is_live
            length = jnp.vdot(change, residual).real / (jnp.vdot(change, change).real + 1e-30)
            return (spectra + length * step, residual - length * change, step, power), None

        residual = self.input.spectra - _render_tracks(steering, tracks.spectra) * is_live
        state = tracks.spectra, residual, jnp.zeros_like(tracks.spectra), jnp.float32(1)
        spectra, residual, _, _ = jax.lax.scan(run_step, state, length=2)[0]
        return tracks._replace(spectra=spectra), residual

    def move_tracks(self, tracks: _Tracks, residual: Array, beam_map: _Map) -> _Tracks:
        """Take one Newton step in the range and direction of every echo."""
        aligned = _align_channels(self.compute_steering(tracks), residual)
        filters, k = self.get_filters(tracks, beam_map), self.wavenumbers
        spectra = tracks.spectra + self.average_channels(aligned)
        # The range is the envelope's peak, since an echo's phase is its own.
        centre = filters @ (self.pulse * k)
        offsets = k - centre[:, None]
        peak, slope, curvature = ((filters * spectra * offsets**n).sum(axis=1) for n in range(3))
        expected = (filters * self.pulse * offsets**2).sum(axis=1)
        inverse = peak.conj() / (jnp.abs(peak) ** 2 + 1e-20)
        shift = -(slope * inverse).imag / jnp.maximum((curvature * inverse).real, expected / 2)
        shift = jnp.clip(shift, -0.7 / jnp.sqrt(expected), 0.7 / jnp.sqrt(expected))

        smooth = spectra @ self.smoother
        template = filters * k * smooth.conj() / (self.pulse + 1e-3 * self.pulse.max())
        advances = (aligned * template).imag.sum(axis=-1) / ((template * smooth).real @ k + 1e-20)
        turn = (self.input.steering_solver @ jnp.clip(advances, -1.2 / centre, 1.2 / centre)).T
        return tracks._replace(
            ranges=tracks.ranges + (shift + turn @ self.centre) * tracks.is_valid,
            cosines=tracks.cosines + turn * tracks.is_valid[:, None],
            spectra=tracks.spectra * _compute_phasor(shift[:, None] * k) @ self.smoother,
        )

    def measure_separations(self, first: _Tracks, second: _Tracks) -> tuple[Array, Array]:
        """Return the separations in range and across the array, in shortest wavelengths."""
        across = (first.cosines[:, None] - second.cosines) * np.sqrt(3) * self.spreads
        along = jnp.abs(first.ranges[:, None] - second.ranges)
        lateral = jnp.sqrt((across**2).sum(axis=-1) + 1e-12)
        return along / self.input.wavelength, lateral / self.input.wavelength

    def describe_tracks(self, tracks: _Tracks, residual: Array, beam_map: _Map) -> Peaks:
        """Measure every track, and keep the most salient."""
        channels = tracks.spectra + _align_channels(self.compute_steering(tracks), residual)
        spectra, filters = self.average_channels(channels), self.get_filters(tracks, beam_map)
        strengths = jnp.abs((filters * spectra).sum(axis=1)) * tracks.is_valid
        coherence = strengths**2 / (
            self.input.weights @ jnp.abs((filters * channels).sum(axis=-1)) ** 2 + 1e-12
        )
        rows, bands = self.get_rows(tracks), spectra @ self.band_filters.T
        bands /= self.band_filters @ self.pulse
        matched = jnp.abs((beam_map.filters[:, :, rows] * bands.T).sum(axis=1)) ** 2
        ratios = matched / beam_map.gains[:, rows]
        ratio = ratios.max(axis=0)

        along, lateral = self.measure_separations(tracks, tracks)
        leakage = 0.35 / (1 + (along / 2.5) ** 1.5 + (lateral / 1.2) ** 2) * strengths
        ringing = (leakage * (1 - jnp.eye(len(rows)))).max(axis=1) / (strengths + 1e-6)
        delays = tracks.ranges - self.input.arrival
        is_valid = tracks.is_valid & (delays > self.input.wavelength / 2) & (strengths > 0)
        is_subtracted = np.arange(len(rows)) < ROUND_COUNT * PEAKS_PER_ROUND
        noise = 1 / (filters @ (self.pulse * self.wavenumbers) * jnp.sqrt(2 * ratio.clip(1, 400)))
        features = [
            *jnp.log(ratios + 1) / 2 - 1.5,
            *jnp.log(jnp.abs(bands.T) + 0.003) / 2 + 1,
            jnp.log(beam_map.gains[0, rows]) / 3 - 2,
            2 * coherence - 1,
            jnp.log(ringing + 0.01) / 2 + 1,
            is_subtracted,
        ]
        peaks = Peaks(
            delays,
            tracks.cosines,
            strengths,
            jnp.hypot(noise, PLACEMENT_STD * jnp.sqrt(self.input.weights[0])),
            is_subtracted & (ringing < 1) & (ratio > DETECTION_THRESHOLD),
            jnp.stack(features, axis=1),
        )
        # In a bare room more echoes are detected than fit, and the loud, early ones matter most.
        salience = jnp.minimum(ratio, 2 * DETECTION_THRESHOLD + 3e3 * strengths / tracks.ranges)
        salience *= is_valid * self.compute_delay_weights(tracks.ranges) / (1 + (2 * ringing) ** 4)
        scores, selected = jax.lax.top_k(jnp.nan_to_num(salience), PEAK_COUNT - 1)

        def select_peaks(values: Array) -> Array:
            is_used = (scores > 0).reshape(-1, *[1] * (values.ndim - 1))
            values = jnp.where(is_used, values[selected], jnp.zeros((), values.dtype))
            return jnp.concatenate([jnp.zeros_like(values[:1]), values])

        peaks = jax.tree.map(select_peaks, peaks)
        return peaks._replace(strengths=jnp.asarray(peaks.strengths).at[0].set(1))


def _align_channels(
    steering: tuple[Array, Array], spectra: Complex[Array, "channels bins"]
) -> Complex[Array, "channels echoes blocks"]:
    """Shift each channel so that each echo is at time zero."""
    blocks, within = steering
    grouped = spectra.reshape(len(spectra), -1, BLOCK_SIZE) / BLOCK_SIZE
    return jnp.einsum("cew,cbw->ceb", within, grouped) * blocks


def _render_tracks(
    steering: tuple[Array, Array], spectra: Complex[Array, "echoes blocks"]
) -> Complex[Array, "channels bins"]:
    blocks, within = steering
    rendered = jnp.einsum("ceb,cew->cbw", blocks * spectra.conj(), within)
    return rendered.conj().reshape(len(blocks), -1)


def _average_blocks(values: Float[Array, "*batch bins"]) -> Float[Array, "*batch blocks"]:
    return values.reshape(*values.shape[:-1], -1, BLOCK_SIZE).mean(axis=-1)


def _compute_phasor(phases: Float[Array, "*batch"]) -> Complex[Array, "*batch"]:
    """Return `exp(1j * phases)` from a polynomial, since a CPU's `sin` is not vectorised."""
    x = (phases / (2 * np.pi) - jnp.rint(phases / (2 * np.pi))) * (np.pi / 2)
    square = x * x
    sine = x * (1 - square / 6 * (1 - square / 20 * (1 - square / 42)))
    cosine = 1 - square / 2 * (1 - square / 12 * (1 - square / 30 * (1 - square / 56)))
    for _ in range(2):
        sine, cosine = 2 * sine * cosine, cosine * cosine - sine * sine
    return jax.lax.complex(cosine, sine)


def _smooth_rows(
    values: Float[Array, "series rows"], std: float, weights: Bool[Array, "rows"]
) -> Float[Array, "series rows"]:
    """Return the Gaussian local mean along rows, over those that have weight."""
    size = len(weights) + 256
    kernel = np.exp(-2 * (np.pi * std * np.fft.rfftfreq(size)) ** 2).astype("f4")
    spectra = jnp.fft.rfft(jnp.vstack([values * weights, weights]), size)
    blurred = jnp.fft.irfft(spectra * kernel, size)[:, : len(weights)]
    return blurred[:-1] / jnp.maximum(blurred[-1], 1e-3)


def _filter_maximum(values: Float[Array, "*batch rows"], half_width: Array) -> Array:
    """Return the maximum of non-negative `values` within a traced number of rows, up to 255."""

    def extend_window(level: Array, carry: tuple) -> tuple:
        values, covered = carry
        shift = jnp.clip(jnp.rint(half_width).astype(int) - covered, 0, 2**level)
        padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(128, 128)])
        for offset in (128 - shift, 128 + shift):
            shifted = jax.lax.dynamic_slice_in_dim(padded, offset, values.shape[-1], -1)
            values = jnp.maximum(values, shifted)
        return values, covered + shift

    return jax.lax.fori_loop(0, 8, extend_window, (values, jnp.int32(0)))[0]
