"""Estimating the drift between the playback and recording clocks from a repeated channel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from scipy import fft, optimize

from rgi_jax.errors import InputError
from rgi_jax.sweep.deconvolution import deconvolve_burst
from rgi_jax.sweep.excitation import EARLY_SECONDS, PRE_ROLL_SECONDS, Excitation, Signal

MAX_DRIFT = 1e-3  # quartz clocks differ by a tenth of this; more indicates a faulty recording
MAX_TIMING_RESIDUAL = 4e-5  # seconds from linear drift at the midpoint: 4 lost samples at 48 kHz
MIN_CORRELATION = 0.8  # between the responses of one channel in a time-invariant room


class Alignment(NamedTuple):
    """The interval between two bursts in recorded samples, and their responses' correlation."""

    interval: float
    correlation: float


def estimate_clock_ratio(
    recording: Signal,
    excitation: Excitation,
    arrivals: Int[np.ndarray, "bursts"],
    burst_indices: Sequence[int],
) -> float:
    """Return the recorded samples per played sample, from two or more bursts of one channel."""
    first_index, *later_indices = burst_indices
    first = excitation.bursts[first_index]
    recorded_intervals, correlations = np.transpose(
        [align_bursts(recording, excitation, arrivals, first_index, i) for i in later_indices]
    )
    if correlations.min() < MIN_CORRELATION:
        raise InputError(
            f"the repeated responses of channel {first.channel} differ (correlation "
            f"{correlations.min():.2f}): something moved, the noise level is too high, playback "
            "was muted for most of a sweep, or another excitation was played. Record again."
        )
    played_intervals = np.array([excitation.bursts[i].start - first.start for i in later_indices])
    ratio = float(recorded_intervals[-1] / played_intervals[-1])
    residual = np.abs(recorded_intervals - ratio * played_intervals).max()
    if residual > MAX_TIMING_RESIDUAL * excitation.fs:
        raise InputError(
            f"the timing deviates from linear drift by {residual:.0f} samples: the player or the "
            "recorder dropped samples. Close other programs, or increase the audio buffer size, "
            "and record again."
        )
    if abs(ratio - 1) > MAX_DRIFT:
        raise InputError(
            f"the playback and recording clocks differ by {1e6 * (ratio - 1):.0f} ppm, but the "
            f"limit is {1e6 * MAX_DRIFT:.0f} ppm. Check that each runs at its file's sample rate."
        )
    return ratio


def align_bursts(
    recording: Signal,
    excitation: Excitation,
    arrivals: Int[np.ndarray, "bursts"],
    earlier: int,
    later: int,
) -> Alignment:
    """Cross-correlate the early responses to two bursts, with sub-sample resolution."""
    fs = excitation.fs
    sample_count = round((PRE_ROLL_SECONDS + EARLY_SECONDS) * fs)
    starts = arrivals - PRE_ROLL_SECONDS * fs
    responses = [
        deconvolve_burst(
            recording[None], excitation.bursts[i].waveform, fs, starts[i], sample_count
        )
        for i in (earlier, later)
    ]
    pair = np.concatenate(responses).astype(float)
    fft_size = fft.next_fast_len(2 * sample_count, real=True)
    spectra = fft.rfft(pair, fft_size)
    cross_spectrum = spectra[1] * spectra[0].conj() / np.prod(np.linalg.norm(pair, axis=1))
    integer_lag = int(np.argmax(fft.fftshift(fft.irfft(cross_spectrum, fft_size)))) - fft_size // 2

    def compute_negative_correlation(lag: float) -> float:
        phase_shift = np.exp(2j * np.pi * lag * fft.rfftfreq(fft_size))
        return -2 * np.sum(cross_spectrum * phase_shift).real / fft_size

    optimum = optimize.minimize_scalar(
        compute_negative_correlation, bounds=(integer_lag - 1, integer_lag + 1)
    )
    return Alignment(float(arrivals[later] - arrivals[earlier] + optimum.x), float(-optimum.fun))
