"""Octave-band filters, applied in the frequency domain."""

import numpy as np
from jaxtyping import Complex, Float
from scipy import fft

BAND_CENTRES = (125, 250, 500, 1000, 2000, 4000, 8000)  # hertz
RELATIVE_BANDWIDTH = 2**-0.5
FILTER_ORDER = 4  # of the Butterworth prototype
SUPPORT = 2.4  # ratio to the centre frequency beyond which the gain is under -35 dB


def get_band_centres(fs: float) -> tuple[int, ...]:
    """Return the centre frequencies of the bands whose upper edge is below `fs / 2`."""
    return tuple(centre for centre in BAND_CENTRES if centre * 2**0.5 < fs / 2)


def compute_band_gains(
    frequencies: Float[np.ndarray, "bins"], centre: float
) -> Float[np.ndarray, "bins"]:
    """Return the magnitude response of the Butterworth octave filter at `centre` hertz."""
    ratios = np.maximum(frequencies / centre, 1e-3)
    return (1 + ((ratios - 1 / ratios) / RELATIVE_BANDWIDTH) ** (2 * FILTER_ORDER)) ** -0.5


def compute_band_power(
    spectra: Complex[np.ndarray, "channels bins"], duration: float, centre: float
) -> Float[np.ndarray, "samples"]:
    """Return one band's squared envelope, summed over channels, in arbitrary units.

    Only the band's own bins are transformed, so the envelope has a reduced sample rate: its
    samples are evenly spaced over the `duration` in seconds that `spectra` were computed from.
    """
    bins = np.arange(int(centre / SUPPORT * duration), int(centre * SUPPORT * duration) + 1)
    bins = bins[bins < spectra.shape[1]]
    gains = compute_band_gains(bins / duration, centre).astype(np.float32)
    signals = fft.ifft(spectra[:, bins[0] : bins[-1] + 1] * gains, fft.next_fast_len(len(bins)))
    return (signals.real**2 + signals.imag**2).sum(axis=0, dtype=float)
