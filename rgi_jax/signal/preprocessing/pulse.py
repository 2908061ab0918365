"""The direct sound's waveform, its arrival time in each channel, and its equaliser."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int

FREQUENCY_COUNT = 160  # sufficient for a spectrum as smooth as the gate makes it
# Fractions of a channel's peak; coincident reflections can be several times the direct sound. The
# later two are tried if channels disagree, because of pre-ringing or a weak direct sound.
ONSET_THRESHOLDS = (0.15, 0.35, 0.06)
DISTRIBUTED_ONSET_THRESHOLDS = (*ONSET_THRESHOLDS, 0.5)  # nearer elements may leak into a channel
MAX_PRECURSOR_RATIO = 0.35  # to the next arrival; no single reflection exceeds the direct by more
# (cycles, minimum seconds) of each candidate gate. A gate is short at high frequencies to exclude
# early reflections, and longer at low ones to include a driver's resonances. The second suits a
# driver without resonances, whose low band an early reflection would colour.
GATES = ((4.0, 0.4e-3), (0.0, 0.4e-3), (1.7, 0.15e-3), (9.0, 1.3e-3))
GATE_WEIGHTS = np.array([1.005, 1.005, 1, 1])  # break ties in favour of the first two
MAX_GATE_SECONDS = 2.5e-3
SPARSITY_SECONDS = 0.035  # after the direct sound, over which the gates are compared
MAX_BOOST = 10 ** (32 / 20)  # of the equaliser, relative to the pulse's strongest band
MIN_BANDWIDTH = 7000.0  # Hz; limits the lag search to 0.5 ms in either direction
MAX_LAG_STEPS = 56  # of that search, at 16 steps per period of the bandwidth
LOW_CUT = 400.0  # Hz; below it room modes dominate and a short array resolves no direction


class Pulse(NamedTuple):
    """The direct sound.

    Attributes:
        arrivals: The time of its peak in each channel, in seconds.
        gains: Its signed amplitude in each channel.
        frequencies, equaliser: The filter that converts it to a short zero-phase pulse.
        max_frequency: The upper band edge of the equalised pulse, in hertz.
        timing_error: The arrival error, in seconds, that differences between the channels'
            waveforms may cause.
    """

    arrivals: Float[np.ndarray, "channels"]
    gains: Float[np.ndarray, "channels"]
    frequencies: Float[np.ndarray, "frequencies"]
    equaliser: Complex[np.ndarray, "frequencies"]
    max_frequency: float
    timing_error: float


def find_first_peaks(
    samples: Float[np.ndarray, "channels samples"],
    noise: Float[np.ndarray, "channels"],
    fs: float,
    threshold: float,
) -> Float[np.ndarray, "channels"]:
    """Return the time in seconds of each channel's first peak above `threshold` of its maximum."""
    magnitudes = np.abs(samples)
    maxima = magnitudes.max(axis=1)
    levels = np.clip(8 * noise, threshold * maxima, 0.5 * maxima)
    onsets = (magnitudes >= levels[:, None]).argmax(axis=1)
    window = onsets[:, None] + np.arange(max(3, round(1.5e-4 * fs)))
    window = np.minimum(window, samples.shape[1] - 1)
    first_indices = onsets + np.take_along_axis(magnitudes, window, axis=1).argmax(axis=1)
    max_indices = magnitudes.argmax(axis=1)
    if threshold < MAX_PRECURSOR_RATIO and _are_precursors(samples, first_indices, max_indices, fs):
        return find_first_peaks(samples, noise, fs, MAX_PRECURSOR_RATIO)
    return first_indices / fs


def _are_precursors(
    samples: Float[np.ndarray, "channels samples"],
    first_indices: Int[np.ndarray, "channels"],
    max_indices: Int[np.ndarray, "channels"],
    fs: float,
) -> bool:
    """Return whether the first peaks are an artefact, such as distortion, before the direct sound.

    An occluded or off-axis direct sound keeps its low band, and single reflections precede
    coincident ones. An artefact is weak in the low band too, and silence follows it.
    """
    half_width = round(0.001 * fs)
    taps = np.arange(-half_width, half_width + 1)
    low_band_kernel = np.hanning(len(taps)) * np.exp(-2j * np.pi * 2 * LOW_CUT * taps / fs)
    precursor_count = 0
    for channel, first, largest in zip(samples, first_indices, max_indices, strict=True):
        interval = np.abs(channel[first + half_width : max(largest - half_width // 2, 0)])
        if len(interval) and interval.max() < abs(channel[first]) / 2:
            windows = channel.take(taps + np.c_[[first, largest]], mode="clip")
            first_level, largest_level = np.abs(windows @ low_band_kernel)
            ratios = first_level / (largest_level + 1e-30), abs(channel[first] / channel[largest])
            precursor_count += max(ratios) < MAX_PRECURSOR_RATIO
    return bool(precursor_count > len(samples) / 2)


def estimate_pulse(
    samples: Float[np.ndarray, "channels samples"],
    arrivals: Float[np.ndarray, "channels"],
    fs: float,
    max_frequency: float,
) -> Pulse:
    """Align the channels' direct sounds with their average, in time and in polarity.

    Args:
        samples: The responses.
        arrivals: An initial estimate of each channel's direct sound, in seconds.
        fs: The sample rate in hertz.
        max_frequency: The highest frequency to analyse, in hertz.

    Returns:
        The refined arrivals, and the equaliser of the average pulse.
    """
    frequencies, taps, transforms = _build_gated_transforms(float(fs), float(max_frequency))
    early_length = round(SPARSITY_SECONDS * fs)

    def compute_spectra(times: Float[np.ndarray, "channels"], transform: np.ndarray) -> np.ndarray:
        subsample_shift = _compute_delay_spectra(np.rint(times * fs) / fs - times, frequencies)
        # Viewed as real, the product takes half the multiplications.
        spectra = _extract_windows(samples, times * fs, taps) @ transform.view(float)
        return spectra.view(complex) * subsample_shift

    spectra = compute_spectra(arrivals, transforms[0])
    levels = np.linalg.norm(spectra, axis=1)
    template = spectra[np.argsort(levels)[3 * len(levels) // 4]]
    # A low-pass pulse is wide, and each channel's first peak may be a different lobe of it.
    power = np.abs(template) ** 2 + 1e-30
    bandwidth = np.clip(2 * power @ frequencies / power.sum(), MIN_BANDWIDTH, None)
    lag_step = 1 / (16 * min(bandwidth, max_frequency))
    lags = np.arange(-MAX_LAG_STEPS, MAX_LAG_STEPS + 1) * lag_step
    inverse_transform = _compute_delay_spectra(-lags, frequencies).T
    for _ in range(3):
        equaliser, _ = _compute_equaliser(template, frequencies)
        shifts, gains = interpolate_peaks((spectra * equaliser @ inverse_transform).real)
        template_shift, _ = interpolate_peaks((template @ inverse_transform).real[None])
        arrivals = arrivals + (shifts + template_shift) * lag_step
        spectra = compute_spectra(arrivals, transforms[0])
        template = np.sign(gains) @ spectra / np.abs(gains).sum()

    # A reflection inside the gate adds a spurious copy to every arrival, and ringing outside it
    # adds a tail. The gate with neither error gives the sparsest equalised response.
    templates = np.sign(gains) @ compute_spectra(arrivals, transforms)
    filters = [_compute_equaliser(template, frequencies) for template in templates]
    stride = max(1, len(samples) // 6)
    early = _extract_windows(samples[::stride], arrivals[::stride] * fs, np.arange(early_length))
    early_spectra = compute_rfft(early, 256 * (early_length // 256 + 2))
    sparsities = [
        _measure_sparsity(early_spectra, early_length, fs, frequencies, *candidate)
        for candidate in filters
    ]
    equaliser, band_edge = filters[int(np.argmax(GATE_WEIGHTS * sparsities))]
    timing_error = _estimate_timing_error(spectra * equaliser, frequencies)
    gains = (spectra @ equaliser).real
    return Pulse(arrivals, gains, frequencies, equaliser, band_edge, timing_error)


@lru_cache(maxsize=4)
def _build_gated_transforms(
    fs: float, max_frequency: float
) -> tuple[
    Float[np.ndarray, "frequencies"],
    Int[np.ndarray, "taps"],
    Complex[np.ndarray, "gates taps frequencies"],
]:
    """Return the frequencies, the sample offsets, and each gate's Fourier matrix, read-only."""
    frequencies = np.linspace(0, max_frequency, FREQUENCY_COUNT)
    taps = np.arange(-round(MAX_GATE_SECONDS * fs / 2), round(MAX_GATE_SECONDS * fs) + 1)
    gates = np.stack([_build_gate(taps / fs, frequencies, *gate) for gate in GATES])
    transforms = np.ascontiguousarray(gates * _compute_delay_spectra(taps / fs, frequencies))
    for array in (frequencies, taps, transforms):
        array.flags.writeable = False
    return frequencies, taps, transforms


def _extract_windows(
    samples: Float[np.ndarray, "channels samples"],
    centres: Float[np.ndarray, "channels"],
    offsets: Int[np.ndarray, "taps"],
) -> Float[np.ndarray, "channels taps"]:
    """Return the samples at `offsets` from each channel's rounded centre; 0 outside the signal."""
    last = samples.shape[1] - 1
    indices = np.rint(centres).astype(int).clip(0, last)[:, None] + offsets
    clipped = indices.clip(0, last)
    return samples[np.arange(len(samples))[:, None], clipped] * (indices == clipped)


def _estimate_timing_error(
    pulses: Complex[np.ndarray, "channels frequencies"],
    frequencies: Float[np.ndarray, "frequencies"],
) -> float:
    """Return the phase differences between aligned pulses as an equivalent delay in seconds."""
    pulses = pulses / (pulses.real.sum(axis=1, keepdims=True) + 1e-30)
    mean = pulses.mean(axis=0)
    quadrature = ((pulses * mean.conj()).imag ** 2 / (np.abs(mean) ** 2 + 1e-30)).sum(axis=1)
    return float(np.sqrt(quadrature.mean() / (np.abs(2 * np.pi * frequencies * mean) ** 2).sum()))


def _build_gate(
    times: Float[np.ndarray, "taps"],
    frequencies: Float[np.ndarray, "frequencies"],
    cycles: float,
    min_seconds: float,
) -> Float[np.ndarray, "taps frequencies"]:
    """Return a Tukey window about time 0 for each frequency, `cycles` periods long after it."""
    post_length = np.clip(cycles / np.maximum(frequencies, 1), min_seconds, MAX_GATE_SECONDS)
    lengths = np.where(times[:, None] < 0, np.maximum(post_length / 2, GATES[0][1]), post_length)
    return compute_cosine_taper(np.abs(times[:, None]) / lengths, 0.5, 1)


def _measure_sparsity(
    spectra: Complex[np.ndarray, "channels bins"],
    length: int,
    fs: float,
    frequencies: Float[np.ndarray, "frequencies"],
    equaliser: Complex[np.ndarray, "frequencies"],
    max_frequency: float,
) -> float:
    """Return RMS over mean magnitude of the equalised reflections, compensated for spreading."""
    bin_frequencies = np.fft.rfftfreq(2 * (spectra.shape[1] - 1), 1 / fs)
    response = np.interp(bin_frequencies, frequencies, equaliser, right=0)
    response *= 1 - compute_cosine_taper(bin_frequencies, 0, max_frequency / 5)
    start = round(1.5 * MAX_GATE_SECONDS * fs / 2)
    reflections = np.fft.irfft(spectra * response.astype(np.complex64))[:, start:length]
    reflections *= np.arange(start, length) + 0.005 * fs
    return float(np.sqrt((reflections**2).mean()) / (np.abs(reflections).mean() + 1e-30))


def compute_rfft(
    responses: Float[np.ndarray, "channels samples"], size: int
) -> Complex[np.ndarray, "channels frequencies"]:
    """Return the single-precision `rfft` of `responses`, zero-padded to `size` samples."""
    # NumPy's fast single-precision path needs a scaled transform and input of the full size.
    padded = np.zeros((len(responses), size), np.float32)
    padded[:, : responses.shape[1]] = responses
    return np.fft.rfft(padded, norm="forward") * size


def compute_pulse_spectrum(
    frequencies: Float[np.ndarray, "frequencies"], max_frequency: float, low_cut: float = LOW_CUT
) -> Float[np.ndarray, "frequencies"]:
    """Compute the equaliser's target: a flat band with raised-cosine edges, which does not ring.

    Args:
        frequencies: Where to evaluate it, in hertz.
        max_frequency: The frequency at which it has fallen to 0.
        low_cut: The frequency at which it has risen to 1.

    Returns:
        The magnitude at each frequency.
    """
    low_pass = compute_cosine_taper(frequencies, 0.45 * max_frequency, max_frequency)
    return low_pass * (1 - compute_cosine_taper(frequencies, 0, low_cut))


def compute_cosine_taper(
    values: np.ndarray, start: float | np.floating, end: float | np.floating
) -> np.ndarray:
    """Return a raised cosine of `values` that is 1 up to `start` and 0 from `end`."""
    return 0.5 + 0.5 * np.cos(np.pi * np.clip((values - start) / (end - start), 0, 1))


def interpolate_peaks(
    rows: Float[np.ndarray, "rows odd"],
) -> tuple[Float[np.ndarray, "rows"], Float[np.ndarray, "rows"]]:
    """Return each row's largest magnitude: its fractional offset from the middle, and its value."""
    index = np.abs(rows[:, 1:-1]).argmax(axis=1) + 1
    before, peak, after = np.take_along_axis(rows, index[:, None] + np.arange(-1, 2), axis=1).T
    curvature = before + after - 2 * peak
    shift = np.zeros_like(curvature)
    np.divide(before - after, 2 * curvature, out=shift, where=curvature * peak < 0)
    return index + np.clip(shift, -1, 1) - rows.shape[1] // 2, peak


def _compute_delay_spectra(
    seconds: Float[np.ndarray, "delays"], frequencies: Float[np.ndarray, "frequencies"]
) -> Complex[np.ndarray, "delays frequencies"]:
    """Return the spectrum of each delay, at `frequencies` that are uniform from 0."""
    # Powers of the first bin's phasor are several times as fast as complex exponentials.
    phasors = np.exp(-2j * np.pi * seconds * frequencies[1])
    return np.vander(phasors, len(frequencies), increasing=True)


def _compute_equaliser(
    spectrum: Complex[np.ndarray, "frequencies"], frequencies: Float[np.ndarray, "frequencies"]
) -> tuple[Complex[np.ndarray, "frequencies"], float]:
    """Return the regularised inverse of `spectrum` over its passband, and that band's edge."""
    magnitude = np.abs(spectrum)
    regulariser = magnitude.max() / MAX_BOOST
    band_edge = max(frequencies[magnitude > regulariser].max(), frequencies[-1] / 8)
    target = compute_pulse_spectrum(frequencies, band_edge)
    return target * spectrum.conj() / (magnitude**2 + regulariser**2), float(band_edge)
