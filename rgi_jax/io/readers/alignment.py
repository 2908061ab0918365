"""Aligning responses with different start times on one time axis."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rgi_jax.io.limits import check_shape
from rgi_jax.measurement import Measurement

MIN_FRACTIONAL_DELAY = 1e-3  # samples: a smaller fraction is rounding in the stored start time
FFT_PADDING = 256  # samples that keep a delayed signal's ringing from wrapping around


def align_start_times(
    rows: Sequence[Float[np.ndarray, "_"]], start_times: Float[np.ndarray, "channels"], fs: float
) -> Measurement:
    """Delay each row, with sub-sample accuracy, by its start time minus the earliest one."""
    delays = (start_times - start_times.min()) * fs
    offsets = [round(delay) for delay in delays]
    sample_count = max(offset + len(row) for offset, row in zip(offsets, rows, strict=True))
    check_shape(len(rows), sample_count, fs)
    rirs = np.zeros((len(rows), sample_count), np.float32)
    for target, row, offset, delay in zip(rirs, rows, offsets, delays, strict=True):
        target[offset : offset + len(row)] = _apply_fractional_delay(row, delay - offset)
    return Measurement(rirs, fs, start_time=float(start_times.min()))


def _apply_fractional_delay(
    row: Float[np.ndarray, "samples"], delay: float
) -> Float[np.ndarray, "samples"]:
    if abs(delay) < MIN_FRACTIONAL_DELAY:
        return row
    from scipy import fft

    fft_size = fft.next_fast_len(len(row) + FFT_PADDING, real=True)
    spectrum = fft.rfft(row, fft_size) * np.exp(-2j * np.pi * delay * fft.rfftfreq(fft_size))
    return fft.irfft(spectrum, fft_size)[: len(row)]
