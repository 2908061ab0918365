"""Regularised deconvolution of a recording by the waveform that was played."""

import numpy as np
from jaxtyping import Complex, Float
from scipy import fft, ndimage, signal

from rgi_jax.sweep.excitation import Signal

MIN_FREQUENCY = 50.0  # Hz: small drivers radiate nothing lower, and timing does not need it
SMOOTHING_BANDWIDTH = 50.0  # Hz: wider than the notches in the spectrum of a noise excitation
OUT_OF_BAND_REGULARIZATION = 1e-2  # of the in-band power; keeps out-of-band noise unamplified
NOTCH_REGULARIZATION = 1e-3  # of the smoothed power; the same for notches within the band


def compute_inverse_spectrum(
    waveform: Signal, fs: int, fft_size: int, clock_ratio: float = 1.0
) -> Complex[np.ndarray, "bins"]:
    """Return the inverse of `waveform` as recorded at `clock_ratio` times the playback rate."""
    frequencies = fft.rfftfreq(fft_size, 1 / fs)
    if clock_ratio == 1:
        spectrum = fft.rfft(waveform.astype(float), fft_size)
    else:
        max_frequency = clock_ratio * frequencies[-1]
        spectrum = signal.zoom_fft(waveform, max_frequency, len(frequencies), fs=fs, endpoint=True)
    power = np.abs(spectrum) ** 2
    smoothed = ndimage.uniform_filter1d(power, max(1, round(SMOOTHING_BANDWIDTH * fft_size / fs)))
    smoothed = smoothed.clip(np.finfo(np.float32).eps * smoothed.max())
    is_audible = frequencies >= MIN_FREQUENCY
    # An exponential sweep has a pink spectrum; a linear sweep or a noise sequence has a white one.
    pink = (smoothed * frequencies)[is_audible].max() / np.maximum(frequencies, MIN_FREQUENCY)
    in_band_power = np.minimum(pink, smoothed[is_audible].max())
    passband = smoothed / (smoothed + OUT_OF_BAND_REGULARIZATION * in_band_power)
    return passband * spectrum.conj() / (power + NOTCH_REGULARIZATION * smoothed)


def compute_inverse_filter(waveform: Signal, fs: int) -> tuple[Signal, int]:
    """Return a causal FIR inverse of `waveform`, and its delay in samples."""
    fft_size = fft.next_fast_len(2 * len(waveform) + fs // 2, real=True)
    delay = (fft_size + len(waveform)) // 2  # centres the inverse between its pre- and post-ringing
    taps = fft.irfft(compute_inverse_spectrum(waveform, fs, fft_size), fft_size)
    return np.roll(taps, delay).astype(np.float32), delay


def deconvolve_burst(
    tracks: Float[np.ndarray, "microphones samples"],
    waveform: Signal,
    fs: int,
    start: float,
    sample_count: int,
    clock_ratio: float = 1.0,
) -> Float[np.ndarray, "microphones response_samples"]:
    """Return `sample_count` samples of the responses to a burst, from fractional index `start`."""
    offset = max(int(start), 0)
    segments = tracks[:, offset : offset + len(waveform) + sample_count]
    fft_size = fft.next_fast_len(2 * (len(waveform) + sample_count), real=True)
    advance = np.exp(2j * np.pi * (start - offset) * fft.rfftfreq(fft_size))
    inverse = compute_inverse_spectrum(waveform, fs, fft_size, clock_ratio) * advance
    rows = (fft.irfft(fft.rfft(segment, fft_size) * inverse, fft_size) for segment in segments)
    return np.array([row[:sample_count].astype(np.float32) for row in rows])
