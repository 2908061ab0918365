"""Each pair of an element and a position as an observation of its own: echoes by delay alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import fft
from scipy.ndimage import gaussian_filter1d

from rgi_jax.estimator.tuning import DISTRIBUTED_TUNING as TUNING
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

MAX_DELAY, DELAY_CELL = 20.0, 0.005  # metres of path after the direct sound
CELL_COUNT = round(MAX_DELAY / DELAY_CELL)
DELAYS = (np.arange(CELL_COUNT) + 0.5) * DELAY_CELL
PEAK_COUNT = 200
MIN_DELAY = 0.08  # metres; an earlier echo merges with the direct sound
BANDS = ((1500.0, 30_000.0), (300.0, 2500.0))  # Hz; behind a loudspeaker only the second is left


class Evidence(NamedTuple):
    """The peaks of every channel of every position. Lengths are metres.

    Attributes:
        positions, elements: Each channel's index among the sources and among the elements.
        arrivals: The path length of its direct sound, up to an offset for each position.
        delays, strengths: Of its peaks, as in `Peaks`. Peak 0 stands for no peak.
        ratios: For each cell of delay, the likelihood ratio of an echo against clutter.
        offset_weight: One over the standard deviation of that offset; 0 if latency is unknown.
    """

    positions: Int[np.ndarray, "channels"]
    elements: Int[np.ndarray, "channels"]
    arrivals: Float[np.ndarray, "channels"]
    delays: Float[np.ndarray, "channels peaks"]
    strengths: Float[np.ndarray, "channels peaks"]
    ratios: Float[np.ndarray, "channels cells"]
    offset_weight: float


class OddsTable(NamedTuple):
    """For each channel and cell of delay: the likeliest peak, and a path's likelihood ratio."""

    peaks: Int[np.ndarray, "channels cells"]
    ratios: Float[np.ndarray, "channels cells"]
    delay_std: float

    def look_up(
        self, delays: Float[np.ndarray, "*batch channels paths"]
    ) -> tuple[
        Int[np.ndarray, "*batch channels paths"], Float[np.ndarray, "*batch channels paths"]
    ]:
        """Return the peak and the likelihood ratio at each of `delays`."""
        cells = (delays * (1 / DELAY_CELL)).clip(0, CELL_COUNT - 1).astype(np.intp)
        cells += CELL_COUNT * np.arange(len(self.peaks))[:, None]
        return self.peaks.take(cells), self.ratios.take(cells)


def gather_channel_evidence(recordings: Sequence[PreprocessedRecording]) -> Evidence:
    """Return the peaks and likelihood ratios of each channel's envelope."""
    rows = []
    for position, recording in enumerate(recordings):
        paths, envelopes = _compute_envelopes(recording)
        skews = recording.equalization.emissions - recording.latency * recording.speed_of_sound
        directs = recording.arrivals - skews
        levels = envelopes[0, np.arange(len(directs)), np.searchsorted(paths, directs)]
        envelopes /= np.median(levels)
        for index, direct in enumerate(directs):
            bands = np.array(
                [np.interp(DELAYS, paths - direct, band) for band in envelopes[:, index]]
            )
            is_observed = (DELAYS > MIN_DELAY) & (paths[-1] - direct > DELAYS)
            ratios = _compute_ratios(bands, is_observed)
            is_peak = (ratios > np.roll(ratios, 1)) & (ratios > np.roll(ratios, -1)) & is_observed
            cells = np.argsort(-ratios * is_peak)[:PEAK_COUNT]
            is_used = np.append(False, is_peak[cells[:-1]])
            delays, strengths = (np.roll(row[cells], 1) * is_used for row in (DELAYS, bands[0]))
            arrival = recording.arrivals[index]
            rows.append((position, recording.channels[index], arrival, delays, strengths, ratios))
    columns = map(np.array, zip(*rows, strict=True))
    return Evidence._make([*columns, recordings[0].is_latency_fixed / TUNING.given_latency])


def _compute_envelopes(
    recording: PreprocessedRecording,
) -> tuple[Float[np.ndarray, "samples"], Float[np.ndarray, "bands channels samples"]]:
    """Return the path lengths, and each band's envelopes multiplied by them."""
    paths = recording.step * np.arange(recording.rirs.shape[1])
    size = fft.next_fast_len(len(paths) + 512)
    frequencies, spectra = fft.rfftfreq(size, 1 / recording.fs), fft.rfft(recording.rirs, size)
    low, high = np.transpose(BANDS)[..., None, None]
    filters = frequencies / np.hypot(frequencies, low) / (1 + (frequencies / high) ** 2)
    return paths, np.abs(fft.ifft(spectra * filters, size))[..., : len(paths)] * paths


def _compute_ratios(
    envelopes: Float[np.ndarray, "bands cells"], is_observed: np.ndarray
) -> Float[np.ndarray, "cells"]:
    """Return a power of the envelopes over their local mean, so that clutter averages 1."""

    def divide_by_local_mean(values: np.ndarray) -> np.ndarray:
        rows = np.vstack([values * is_observed, is_observed])
        sums = gaussian_filter1d(rows[:, ::4], TUNING.clutter_window / (4 * DELAY_CELL))
        return values / (np.repeat(sums[:-1] / (sums[-1] + 1e-12), 4, axis=1) + 1e-12)

    levels = divide_by_local_mean(envelopes)
    odds = levels**3 / (1 + (levels / TUNING.knee_level) ** 2)
    ratios = np.array(TUNING.band_weights) @ divide_by_local_mean(odds)
    return np.where(is_observed, ratios, 1).astype(np.float32)


def build_odds_table(evidence: Evidence, delay_std: float) -> OddsTable:
    """Smooth the likelihood ratios over a path's error `delay_std`, and find each cell's peak."""
    ratios = gaussian_filter1d(evidence.ratios, delay_std / DELAY_CELL)
    # Late matches count less, since a wall too far away can match the true room's higher orders.
    ratios **= 1 / (1 + (DELAYS / TUNING.delay_scale) ** 2)
    peaks, best = np.zeros(ratios.shape, np.intp), np.zeros(ratios.shape)
    rows, half_width = np.arange(len(peaks))[:, None], round(3 * delay_std / DELAY_CELL)
    offsets = np.arange(-half_width, half_width + 1)
    bump = np.exp(-((offsets * DELAY_CELL / delay_std) ** 2) / 2)
    for index in range(1, PEAK_COUNT):
        centres = (evidence.delays[:, index, None] / DELAY_CELL).astype(int)
        cells = (centres + offsets).clip(0, CELL_COUNT - 1)
        values = bump * evidence.ratios[rows, centres] * (centres > 0)
        peaks[rows, cells] = np.where(values > best[rows, cells], index, peaks[rows, cells])
        best[rows, cells] = np.maximum(values, best[rows, cells])
    # A delay outside the table is clipped to its ends, which must match nothing.
    peaks[:, [0, -1]], ratios[:, [0, -1]] = 0, 1
    return OddsTable(peaks, ratios, delay_std)
