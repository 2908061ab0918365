"""Select, align and normalise the channels that the acoustic analysis uses."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int
from scipy import fft

from rgi_jax.results.types import RoomEstimate

LEAD_TIME = 0.03  # seconds before the direct sound: covers the lowest filter's pre-ringing
MIN_DURATION = 0.01  # seconds after the direct sound
MAX_DURATION = 8.0  # seconds: 45 dB of a decay with a reverberation time of 10 s
DIRECT_WINDOW = 0.002  # seconds on either side of the predicted arrival
MAX_CHANNELS = 8  # more add little, since neighbours are correlated
SAMPLE_BUDGET = 450_000  # in all channels of the decay analysis, which bounds its cost
MAX_GAIN_RATIO = 10.0  # a channel whose direct sound differs more from the median is faulty


class Recording(NamedTuple):
    """The usable channels of one position, each shifted so that its direct sound coincides.

    Attributes:
        signals: With the direct sound at `onset`, and scaled to unit direct energy.
        channels: Their indices in the input, nearest to the array's centre first.
        fs: The sample rate in hertz.
        onset: The index of the direct sound.
        distance: The RMS length of the direct paths, in metres.
        spectra: The real FFT of the first few `signals`.
        fft_duration: The length of that FFT in seconds.
    """

    signals: Float[np.ndarray, "channels samples"]
    channels: Int[np.ndarray, "channels"]
    fs: float
    onset: int
    distance: float
    spectra: Complex[np.ndarray, "_ bins"]
    fft_duration: float

    @property
    def duration(self) -> float:
        """The seconds that follow the direct sound."""
        return (self.signals.shape[1] - self.onset) / self.fs


def prepare_recording(
    result: RoomEstimate, position: int, rirs: np.ndarray, fs: float
) -> Recording | None:
    """Return the recording at index `position`, or None if `rirs` lack a usable direct sound."""
    elements = result.element_positions
    if rirs.ndim != 2 or not 0 < len(rirs) == len(elements) or rirs.dtype.kind not in "fiu":
        return None
    distances = np.linalg.norm(elements - result.microphones[position], axis=1)
    arrivals = np.round((result.latencies[position] + distances / result.speed_of_sound) * fs)
    is_inside = (arrivals > -DIRECT_WINDOW * fs) & (arrivals < rirs.shape[1] - MIN_DURATION * fs)
    if not is_inside.any():
        return None
    arrivals = np.where(is_inside, arrivals, 0).astype(int)
    half_width = round(DIRECT_WINDOW * fs)
    direct = slice_windows(rirs, arrivals - half_width, 2 * half_width + 1)
    gains = np.nan_to_num(direct.std(axis=1), posinf=0) * is_inside
    if not gains.any():
        return None
    ratios = gains / np.quantile(gains[gains > 0], 0.5, method="lower")
    channels = np.flatnonzero((ratios > 1 / MAX_GAIN_RATIO) & (ratios < MAX_GAIN_RATIO))
    # Evenly spaced channels keep the aperture, which separates coincident echoes.
    radii = np.linalg.norm(elements, axis=1)
    indices = np.linspace(0, len(channels) - 1, min(len(channels), MAX_CHANNELS)).round()
    channels = channels[indices.astype(int)]
    channels = channels[np.argsort(radii[channels], kind="stable")]

    onset = round(LEAD_TIME * fs)
    length = onset + min(rirs.shape[1] - arrivals[channels].max(), round(MAX_DURATION * fs))
    signals = np.zeros((len(channels), length), np.float32)
    for signal, channel in zip(signals, channels, strict=True):
        start = arrivals[channel] - onset
        signal[max(-start, 0) :] = rirs[channel, max(start, 0) : start + length] / gains[channel]
    is_finite = np.isfinite(np.einsum("cs,cs->c", signals, signals))
    if not is_finite.any():
        return None
    signals, channels = signals[is_finite], channels[is_finite]
    # Zero padding would be mistaken for a very low noise floor.
    signals = signals[:, : length - int(np.argmax(signals[0, ::-1] != 0))]
    if signals.shape[1] < onset + MIN_DURATION * fs:
        signals = np.pad(signals, ((0, 0), (0, onset + round(MIN_DURATION * fs))))
    fft_length = fft.next_fast_len(signals.shape[1] + onset, real=True)
    spectra = fft.rfft(signals[: max(SAMPLE_BUDGET // fft_length, 1)], fft_length)
    distance = float(np.sqrt(np.mean(distances[channels] ** 2)))
    return Recording(signals, channels, fs, onset, distance, spectra, fft_length / fs)


def slice_windows(
    signals: np.ndarray, starts: Int[np.ndarray, "*batch channels"], length: int
) -> Float[np.ndarray, "*batch channels length"]:
    """Return `length` samples of each channel from its entry in `starts`, padded with zeros."""
    indices = starts[..., None] + np.arange(length)
    rows = np.arange(len(signals))[:, None]
    is_inside = (indices >= 0) & (indices < signals.shape[1])
    return np.where(is_inside, signals[rows, indices.clip(0, signals.shape[1] - 1)], 0).astype(
        float
    )
