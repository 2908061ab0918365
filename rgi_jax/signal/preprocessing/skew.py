"""Estimation of channel skew: a delay of one channel that all its reflections share.

A position error or an early reflection shifts the direct sound by a different amount than the
reflections. Reverberation is nearly isotropic, so its lag between close elements is skew alone.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rgi_jax.signal.preprocessing.layout import Layout, compute_separations
from rgi_jax.signal.preprocessing.pulse import compute_rfft, interpolate_peaks

POSITION_ERROR = 0.8e-3  # metres; a smaller residual is more probably position error than skew
RELATIVE_POSITION_ERROR = 0.015  # of the spacing: widely spaced elements are measured less exactly
SKEW_PRIOR = 0.6  # the prior probability that a larger residual is skew
REVERBERATION_INTERVAL = (0.003, 0.085)  # seconds after the direct sound
MAX_COHERENT_FREQUENCY = 8000.0  # Hz; above it neighbouring elements are incoherent
BAND_WIDTH = 100.0  # Hz, over which coherence is averaged
MAX_PAIR_SEPARATION = 0.3  # metres; more distant elements have too little coherence
MIN_LAG_ERROR = 0.02  # of a pair's separation: the lag's error in 80 ms of a diffuse field


class Lags(NamedTuple):
    """The reverberation's delay between close elements.

    Attributes:
        pairs: The two channel indices of each pair.
        baselines: The first element's position minus the second's, along the principal axes.
        metres: The first channel's delay relative to the second, as metres of path.
    """

    pairs: Int[np.ndarray, "2 pairs"]
    baselines: Float[np.ndarray, "pairs rank"]
    metres: Float[np.ndarray, "pairs"]


def estimate_reverberation_lags(
    samples: Float[np.ndarray, "channels samples"],
    polarities: Float[np.ndarray, "channels"],
    onset: float,
    fs: float,
    layout: Layout,
    speed_of_sound: float,
) -> Lags | None:
    """Match the coherence of neighbouring elements to a diffuse field's, sin(kd) / kd.

    Args:
        samples: The responses.
        polarities: Each channel's sign.
        onset: The time of the last direct sound, in seconds.
        fs: The sample rate in hertz.
        layout: The channels' elements.
        speed_of_sound: In metres a second.

    Returns:
        The lags; None if there are too few close pairs or too little reverberation.
    """
    points = layout.points
    separations = compute_separations(layout.elements)
    neighbours = np.argsort(separations, axis=1)[:, 1 : 2 + layout.rank]
    pairs = np.stack(np.broadcast_arrays(np.arange(len(points))[:, None], neighbours))
    pairs = np.unique(np.sort(pairs.reshape(2, -1), axis=0), axis=1)
    pairs = pairs[:, (separations[*pairs] > 0) & (separations[*pairs] <= MAX_PAIR_SEPARATION)]
    start, stop = (round((onset + seconds) * fs) for seconds in REVERBERATION_INTERVAL)
    tail = samples[:, start:stop]
    if pairs.shape[1] < layout.rank + 3 or tail.shape[1] < 0.01 * fs or not tail.any():
        return None

    # Whitened in time and in frequency, so that no single reflection or resonance dominates.
    power = np.convolve((tail**2).mean(axis=0), np.hanning(round(0.004 * fs)), "same")
    size = 512 * (tail.shape[1] // 512 + 1)
    spectra = compute_rfft(polarities[:, None] * tail / np.sqrt(power + 1e-4 * power.max()), size)
    bin_count = max(1, round(BAND_WIDTH * size / fs))
    band_count = int(min(MAX_COHERENT_FREQUENCY, 0.45 * fs) * size / fs) // bin_count
    bands = spectra[:, : band_count * bin_count].reshape(len(spectra), band_count, bin_count)
    bands /= np.linalg.norm(bands, axis=2, keepdims=True) + 1e-30
    coherence = (bands[pairs[0]] * bands[pairs[1]].conj()).sum(axis=2)

    centre_bins = bin_count * np.arange(band_count) + (bin_count - 1) / 2
    wavenumbers = 2 * np.pi * centre_bins * fs / size / speed_of_sound
    pair_separations = separations[*pairs]
    lag_step = (pair_separations.max() + 0.03) / 50
    steering = np.exp(1j * wavenumbers[:, None] * lag_step * np.arange(-50, 51))
    diffuse_coherence = np.sinc(pair_separations[:, None] * wavenumbers / np.pi)
    scores = (coherence * diffuse_coherence @ steering).real
    lags, _ = interpolate_peaks(scores - scores.min(axis=1, keepdims=True))
    return Lags(pairs, points[pairs[0]] - points[pairs[1]], lags * lag_step)


def estimate_anisotropy(lags: Lags) -> float:
    """Return the norm of the reverberation's mean direction: 0 if isotropic, 1 for a plane wave."""
    weights = 1 / np.linalg.norm(lags.baselines, axis=1)
    mean = np.linalg.lstsq(lags.baselines * weights[:, None], lags.metres * weights, rcond=0.2)[0]
    return float(np.linalg.norm(mean))


def estimate_channel_skew(
    residuals: Float[np.ndarray, "channels"], scatter: float, layout: Layout, lags: Lags | None
) -> Float[np.ndarray, "channels"]:
    """Estimate the part of the direct sound's residuals that the reflections share.

    Args:
        residuals: The arrivals minus the fitted wavefront, in metres of path.
        scatter: Their root mean square.
        layout: The channels' elements.
        lags: The reverberation's lags, if they could be estimated.

    Returns:
        The posterior mean of each channel's skew, in metres of path.
    """
    # A linear trend across the array is an error of direction or scale, not skew.
    basis = np.column_stack([np.ones(len(residuals)), layout.points])
    residuals = residuals - basis @ np.linalg.lstsq(basis, residuals)[0]
    spacing = np.median(np.sort(compute_separations(layout.elements), axis=1)[:, 1])
    position_error = max(POSITION_ERROR, RELATIVE_POSITION_ERROR * spacing, layout.position_std)
    prior = max(SKEW_PRIOR * (1 - (position_error / scatter) ** 2), 0.05)
    log_odds = np.log(prior / (1 - prior))
    if lags is not None:
        coefficient, variance = _fit_residuals_to_lags(residuals, lags)
        log_odds += (np.clip(coefficient, -0.5, 1.5) - 0.5) / variance
    probability = 0.5 + 0.5 * np.tanh(log_odds / 2)
    return residuals * probability * max(0.0, 1 - (0.7 * POSITION_ERROR / scatter) ** 2)


def _fit_residuals_to_lags(
    residuals: Float[np.ndarray, "channels"], lags: Lags
) -> tuple[float, float]:
    """Regress `lags` on `residuals` and a mean direction; return the coefficient and variance."""
    weights = 1 / np.linalg.norm(lags.baselines, axis=1)
    differences = residuals[lags.pairs[0]] - residuals[lags.pairs[1]]
    design = np.column_stack([differences, lags.baselines]) * weights[:, None]
    pseudoinverse = np.linalg.solve(design.T @ design + 1e-9 * np.eye(design.shape[1]), design.T)
    coefficients = pseudoinverse @ (lags.metres * weights)
    errors = lags.metres * weights - design @ coefficients
    variance = errors @ errors / (len(errors) - len(coefficients)) + MIN_LAG_ERROR**2
    # Pairs share channels, so at most as many are independent as there are channels.
    variance *= max(1, len(errors) / len(residuals))
    return float(coefficients[0]), float(variance * max(pseudoinverse[0] @ pseudoinverse[0], 1))
