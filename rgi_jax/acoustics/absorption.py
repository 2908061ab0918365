"""The levels of first-order reflections, and the absorption coefficients that they imply.

Each channel is correlated with its own direct sound, which cancels its gain, polarity and
frequency response. The correlations are then summed along each reflection's delays.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft

from rgi_jax.acoustics.bands import RELATIVE_BANDWIDTH, compute_band_gains, get_band_centres
from rgi_jax.acoustics.paths import Paths, compute_delays
from rgi_jax.acoustics.recording import Recording, slice_windows
from rgi_jax.results.acoustics import Absorption
from rgi_jax.results.types import RoomEstimate

MIN_CENTRE = 500  # hertz: a lower band's filter rings for longer than the gaps between echoes
LEVEL_BANDS = (1000, 2000, 4000)  # hertz: a reflection's level is their mean
WINDOW = 0.016  # seconds around each arrival, which also give the background level
PULSE_WIDTH = 0.0015  # seconds: the half width of the direct sound's window
MAX_LAG = 0.00015  # seconds: the delay error of a wall that is 2.5 cm off
MIN_RELATIVE_STD = 0.03  # of an amplitude, for the errors that are not modelled
MAX_REFLECTIVITY_STD = 0.2  # beyond this, the estimate is mostly interference
MAX_INTERVAL_WIDTH = 0.8  # a wider interval of a coefficient carries no information
# The loss that a small loudspeaker may have at 90 degrees off axis, at 1 kHz and per octave.
DIRECTIVITY_DB, DIRECTIVITY_DB_PER_OCTAVE = 3.0, 1.5
Z_95 = 1.96


class EchoLevel(NamedTuple):
    """One first-order reflection at one position. Arrays have one value for each of `centres`."""

    centres: tuple[int, ...]
    reflectivities: Float[np.ndarray, "bands"]
    stds: Float[np.ndarray, "bands"]
    off_axis: float  # 1 - cos of the larger angle to the direct path, at either end of the path
    level_db: float | None


def measure_echo_levels(
    result: RoomEstimate, paths: Paths, recording: Recording
) -> dict[str, EchoLevel]:
    """Return the level of each wall's first-order reflection that lies within `recording`."""
    delays = compute_delays(result, paths.images, recording.channels)
    is_recorded = delays.max(axis=1) + PULSE_WIDTH < recording.duration
    rows = [i for i, walls in enumerate(paths.walls) if len(walls) < 2 and is_recorded[i]]
    centres = tuple(centre for centre in get_band_centres(recording.fs) if centre >= MIN_CENTRE)
    if len(rows) < 2 or not centres:
        return {}
    envelopes, lags = _compute_beam_envelopes(recording, delays[rows], centres)
    envelopes = envelopes / np.maximum(envelopes[:, :1, :1], 1e-20)
    # One lag for all bands, so that noise cannot raise each band separately.
    near = np.flatnonzero(np.abs(lags) <= MAX_LAG)
    best = near[envelopes[:, :, near].sum(axis=0).argmax(axis=1)]
    amplitudes = envelopes[:, np.arange(len(rows)), best].T
    # The median of a Rayleigh distribution is 1.18 times the deviation of one component.
    background_stds = np.median(envelopes, axis=2).T / 1.18
    interference = _compute_interference(paths, delays, rows, centres)
    stds = np.sqrt(
        background_stds**2
        + interference**2 / 2
        + amplitudes**2 * (MIN_RELATIVE_STD**2 + interference[0] ** 2 / 2)
    )
    lengths = np.maximum(np.linalg.norm(paths.images[rows], axis=1), 1e-3)
    is_level_band = np.isin(centres, LEVEL_BANDS)
    levels = {}
    for index, row in list(enumerate(rows))[1:]:
        (name,) = paths.walls[row]
        power = float(np.mean(amplitudes[index, is_level_band] ** 2))
        is_resolved = power > Z_95**2 * np.mean(stds[index, is_level_band] ** 2)
        spreading = lengths[index] / lengths[0]
        levels[name] = EchoLevel(
            centres,
            spreading * amplitudes[index],
            spreading * stds[index],
            _compute_off_axis(result, name, paths.images[0], paths.images[row]),
            round(float(10 * np.log10(power)), 1) if is_resolved else None,
        )
    return levels


def estimate_absorption(levels: Sequence[EchoLevel]) -> dict[str, Absorption]:
    """Combine one wall's `levels` at several positions, in the bands that they determine."""
    # An echo that is not resolved may be blocked rather than absorbed.
    levels = [level for level in levels if level.level_db is not None]
    if not levels:
        return {}
    reflectivities = np.array([level.reflectivities for level in levels])
    weights = np.maximum([level.stds for level in levels], 1e-6) ** -2.0
    stds = weights.sum(axis=0) ** -0.5
    weights *= stds**2
    means = (weights * reflectivities).sum(axis=0)
    # The scatter between positions includes occlusion and the angle of incidence.
    scatter = (weights * (reflectivities - means) ** 2).sum(axis=0) / max(len(levels) - 1, 1)
    stds = np.maximum(stds, np.sqrt(scatter))
    # A directive loudspeaker usually faces along the direct path, and so attenuates the echo.
    loss_db = DIRECTIVITY_DB + DIRECTIVITY_DB_PER_OCTAVE * np.log2(
        np.divide(levels[0].centres, 1e3)
    )
    max_gains = 10 ** (loss_db * (np.array([level.off_axis for level in levels]) @ weights) / 20)
    estimates = {}
    for centre, mean, std, max_gain in zip(levels[0].centres, means, stds, max_gains, strict=True):
        # An echo that is surely stronger than a perfect reflection has no coefficient.
        if std <= MAX_REFLECTIVITY_STD and mean - Z_95 * std < 1:
            estimate = _compute_posterior(mean, std, max_gain)
            if estimate.interval[1] - estimate.interval[0] <= MAX_INTERVAL_WIDTH:
                estimates[str(centre)] = estimate
    return estimates


def _compute_posterior(reflectivity: float, std: float, max_gain: float) -> Absorption:
    """Return the coefficient's median and interval under a uniform prior.

    The lower bound allows for a true reflectivity of up to `max_gain` times the measured one.
    """
    coefficients = np.linspace(0, 1, 401)
    scores = ((np.sqrt(1 - coefficients) - reflectivity) / std) ** 2
    cumulative = np.cumsum(np.exp((scores.min() - scores) / 2))
    quantiles = np.searchsorted(cumulative, cumulative[-1] * np.array([0.025, 0.5, 0.975]))
    lower, median, upper = coefficients[quantiles].tolist()
    lower = max(1 - (1 - lower) * float(max_gain) ** 2, 0.0)
    return Absorption(round(median, 2), (round(lower, 2), round(upper, 2)))


def _compute_beam_envelopes(
    recording: Recording, delays: Float[np.ndarray, "rows channels"], centres: tuple[int, ...]
) -> tuple[Float[np.ndarray, "bands rows lags"], Float[np.ndarray, "lags"]]:
    """Return the band envelopes of the beam along each row of `delays`, and their lags."""
    fs = recording.fs
    length = fft.next_fast_len(round(WINDOW * fs), real=True)
    shifts = np.round(delays * fs).astype(int)
    windows = slice_windows(recording.signals, recording.onset + shifts - length // 2, length)
    times = (np.arange(length) - length // 2) / fs
    frequencies = fft.rfftfreq(length, 1 / fs)
    frequencies = frequencies[frequencies < 2 * centres[-1]]
    pulses = fft.rfft(windows[0] * _make_taper(times, PULSE_WIDTH))[:, : len(frequencies)]
    spectra = fft.rfft(windows * _make_taper(times, WINDOW / 2))[..., : len(frequencies)]
    phases = (2 * np.pi * (delays - shifts / fs)[..., None] * frequencies).astype(np.float32)
    beams = (spectra * pulses.conj() * (np.cos(phases) + 1j * np.sin(phases))).sum(axis=1)
    gains = np.array([compute_band_gains(frequencies, centre) for centre in centres])
    lag_count = fft.next_fast_len(2 * len(frequencies))
    envelopes = np.abs(fft.ifft((beams * gains[:, None]).astype(np.complex64), lag_count))
    return envelopes.astype(float), fft.fftfreq(lag_count, fs / length)


def _make_taper(times: np.ndarray, half_width: float) -> np.ndarray:
    """Return a Tukey window that is flat over the inner half of `half_width`."""
    return np.sin(np.pi * np.clip(1 - np.abs(times) / half_width, 0, 0.5)) ** 2


def _compute_interference(
    paths: Paths, delays: np.ndarray, rows: list[int], centres: tuple[int, ...]
) -> Float[np.ndarray, "rows bands"]:
    """Return the amplitude that other paths leak into each beam, relative to the direct sound."""
    cycles = (delays[rows, None] - delays)[:, :, None] * np.array(centres)[:, None]
    # Approximates the filter's envelope, including its side lobes.
    overlaps = 1 / (1 + (2 * RELATIVE_BANDWIDTH * cycles) ** 2)
    leakage = np.abs((overlaps * np.exp(2j * np.pi * cycles)).mean(axis=-1))
    leakage[np.arange(len(rows)), rows] = 0
    return np.linalg.norm(leakage * paths.amplitudes[:, None] / paths.amplitudes[0], axis=1)


def _compute_off_axis(
    result: RoomEstimate, name: str, position: np.ndarray, image: np.ndarray
) -> float:
    normal = np.array(result.walls[name].normal)
    direct, departure = (point / max(np.linalg.norm(point), 1e-9) for point in (position, image))
    arrival = departure - 2 * (departure @ normal) * normal
    return float(1 - min(direct @ departure, direct @ arrival))
