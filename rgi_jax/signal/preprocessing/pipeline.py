"""Preprocessing: normalisation of measured responses, with the direct sound as the reference."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float, Int
from numpy.typing import ArrayLike

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND
from rgi_jax.geometry.arrays import AnyArray
from rgi_jax.measurement import MIN_CHANNELS
from rgi_jax.signal.preprocessing.arrival_errors import (
    are_arrivals_simultaneous,
    check_peak_alignment,
    create_wavefront_error,
)
from rgi_jax.signal.preprocessing.channel_order import check_channel_order
from rgi_jax.signal.preprocessing.channel_outliers import (
    compute_timing_tolerance,
    find_inlier_channels,
)
from rgi_jax.signal.preprocessing.pulse import (
    DISTRIBUTED_ONSET_THRESHOLDS,
    ONSET_THRESHOLDS,
    Pulse,
    compute_rfft,
    estimate_pulse,
    find_first_peaks,
)
from rgi_jax.signal.preprocessing.skew import (
    POSITION_ERROR,
    Lags,
    estimate_channel_skew,
    estimate_reverberation_lags,
)
from rgi_jax.signal.preprocessing.source_distance import check_latency, estimate_source_distance
from rgi_jax.signal.preprocessing.validation import Segment, extract_segment, parse_sample_rate
from rgi_jax.signal.preprocessing.wavefront import Wavefront, fit_wavefront

MAX_FREQUENCY = 20_000.0  # Hz
MAX_APERTURE_WAVELENGTHS = 110  # a larger array is low-pass filtered, which bounds the work
SAMPLES_PER_CYCLE = 9  # at the highest frequency: sufficient for linear interpolation
MAX_SKEW_RATE = 44_100  # Hz; skew is counted in samples at no higher rate than this


class Equalization(NamedTuple):
    """The linear filter that preprocessing applied to each usable channel.

    Attributes:
        emissions: The path length, in metres from the first sample, that was shifted to sample 0.
        gains: Each channel's factor.
        frequencies, response: The filter that the channels share, by hertz.
    """

    emissions: Float[np.ndarray, "channels"]
    gains: Float[np.ndarray, "channels"]
    frequencies: Float[np.ndarray, "frequencies"]
    response: Complex[np.ndarray, "frequencies"]


@dataclass(frozen=True, eq=False)
class PreprocessedRecording:
    """Preprocessed responses: arrivals are short zero-phase pulses, and sample 0 is the emission.

    Attributes:
        rirs: The usable channels, sorted along a line. The direct sound peaks at 1 / its distance.
        fs: Their sample rate in hertz, upsampled for interpolation.
        channels: Their indices in the measurement.
        elements: Their positions in the room's frame, in metres.
        axes: The elements' principal axes: orthonormal, right-handed rows, the longest first.
        rank: The number of axes with an extent: 1 for a line, 2 for a plane, or 3.
        speed_of_sound: In metres a second.
        wavelength: The pulse's shortest wavelength, in metres.
        direct: The direct sound's wavefront; its `arrival` is the assumed source distance.
        latency: The seconds that were removed. Reflections refine it, unless it is `pinned`.
        is_latency_fixed: Whether the user specified the latency.
        excluded_channels: The channels that are inactive or do not fit the wavefront.
        arrivals: Each channel's direct sound, in metres of path from the emission.
        equalization: The filter from the measurement to `rirs`.
    """

    rirs: Float[np.ndarray, "channels samples"]
    fs: float
    channels: Int[np.ndarray, "channels"]
    elements: Float[np.ndarray, "channels 3"]
    axes: Float[np.ndarray, "3 3"]
    rank: int
    speed_of_sound: float
    wavelength: float
    direct: Wavefront
    latency: float
    is_latency_fixed: bool
    excluded_channels: tuple[int, ...]
    arrivals: Float[np.ndarray, "channels"]
    equalization: Equalization

    @property
    def array_x(self) -> Float[np.ndarray, "channels"]:
        """The elements' coordinates along the first principal axis, in metres."""
        return self.elements @ self.axes[0]

    @property
    def step(self) -> float:
        """The metres of path per sample."""
        return self.speed_of_sound / self.fs


def preprocess_recording(
    rirs: ArrayLike,
    fs: float,
    array: AnyArray,
    *,
    latency: float | None = None,
    distance: float | None = None,
    speed_of_sound: float = SPEED_OF_SOUND,
    guess: float | None = None,
    min_channels: int = MIN_CHANNELS,
) -> PreprocessedRecording:
    """Remove DC offset, latency, skew, polarity, gain and the loudspeaker's frequency response.

    Args:
        rirs: Shaped (channels, samples).
        fs: Their sample rate in hertz.
        array: One position for each channel.
        latency: Seconds from the first sample to the emission; by default estimated.
        distance: The measured metres from the origin to the source. It is ignored if the wavefront
            contradicts it or if `latency` is given.
        speed_of_sound: In metres a second.
        guess: An initial latency in seconds, which replaces the estimate but is not `pinned`.
        min_channels: The fewest that are accepted. Below `MIN_CHANNELS`, `latency` is required.

    Returns:
        The preprocessed responses, with the direct sound's wavefront.

    Raises:
        InputError: If `rirs` are not usable impulse responses of `array`, or if they contradict
            `latency`.
    """
    fs = parse_sample_rate(fs)
    segment = extract_segment(rirs, fs, array, min_channels)
    if latency is not None and len(segment.channels) < MIN_CHANNELS:
        pulse, free_fit = _fit_timed_direct_sound(segment, fs, speed_of_sound, latency)
    else:
        segment, pulse, free_fit = _fit_direct_sound(segment, fs, speed_of_sound)
    layout, start_time = segment.layout, segment.first_sample / fs
    arrivals = speed_of_sound * (pulse.arrivals + start_time)

    if guess is not None:
        emission = speed_of_sound * guess
    elif latency is not None:
        check_latency(free_fit, latency, speed_of_sound, layout.aperture)
        emission = speed_of_sound * latency
    else:
        emission = free_fit.arrival - estimate_source_distance(free_fit, distance, layout.aperture)
    fixed_fit = fit_wavefront(layout, arrivals, emission, position_std=layout.position_std)
    tolerance = compute_timing_tolerance(layout, speed_of_sound / min(fs, MAX_SKEW_RATE))
    if latency is not None and fixed_fit.scatter > max(tolerance / 2, 3 * free_fit.scatter):
        raise InputError(
            f"a latency of {latency:g} s puts the microphone {1 / fixed_fit.curvature:.2f} m away, "
            "which is at odds with the direct sound's curvature. Check the latency and the spacing."
        )
    skew = np.zeros(len(arrivals))
    # The residuals of a wrongly assumed distance, removed as skew, would distort every reflection.
    is_consistent = abs(fixed_fit.curvature - free_fit.curvature) < 2 * free_fit.curvature_std
    best_fit = fixed_fit if is_consistent else free_fit
    if best_fit.scatter > POSITION_ERROR:
        residuals = arrivals - best_fit.predict_arrivals(layout.elements)
        lags = _estimate_lags(segment, pulse, fs, speed_of_sound)
        skew = estimate_channel_skew(residuals, best_fit.scatter, layout, lags)

    upsampling = int(np.ceil(SAMPLES_PER_CYCLE * pulse.max_frequency / fs))
    start_times = (emission + skew) / speed_of_sound - start_time
    equalised = _equalise_responses(segment.samples, fs, upsampling, pulse, start_times)
    peak_samples = (arrivals - emission - skew) * fs * upsampling / speed_of_sound
    distances = fixed_fit.compute_distances(layout.elements)
    gains = _compute_channel_gains(equalised, peak_samples, pulse.gains, distances)
    equalised *= gains[:, None]
    gains /= segment.scale * upsampling
    return PreprocessedRecording(
        rirs=equalised,
        fs=fs * upsampling,
        channels=segment.channels,
        elements=layout.elements,
        axes=layout.axes,
        rank=layout.rank,
        speed_of_sound=speed_of_sound,
        wavelength=speed_of_sound / pulse.max_frequency,
        direct=free_fit._replace(
            arrival=1 / fixed_fit.curvature, direction=fixed_fit.direction, cosine=fixed_fit.cosine
        ),
        latency=emission / speed_of_sound if latency is None else latency,
        is_latency_fixed=latency is not None,
        excluded_channels=tuple(
            sorted(set(range(array.channels)) - set(segment.channels.tolist()))
        ),
        arrivals=arrivals - emission,
        equalization=Equalization(emission + skew, gains, pulse.frequencies, pulse.equaliser),
    )


def _fit_direct_sound(
    segment: Segment, fs: float, speed_of_sound: float
) -> tuple[Segment, Pulse, Wavefront]:
    """Return the channels that fit one wavefront, with their pulse and that wavefront."""
    layout, metres_per_sample = segment.layout, speed_of_sound / fs
    tolerance = compute_timing_tolerance(layout, speed_of_sound / min(fs, MAX_SKEW_RATE))
    pulse, is_inlier, wavefront = _detect_direct_sound(segment, fs, speed_of_sound, tolerance)
    arrivals = speed_of_sound * pulse.arrivals
    check_channel_order(segment, fs, speed_of_sound, arrivals, is_inlier, tolerance)
    if wavefront is None:
        raise create_wavefront_error(layout, arrivals, tolerance, metres_per_sample, speed_of_sound)
    if not is_inlier.all():
        # An outlier, such as a loopback channel, would bias the average pulse.
        segment = segment.select_channels(is_inlier)
        pulse = estimate_pulse(
            segment.samples, pulse.arrivals[is_inlier], fs, pulse.frequencies[-1]
        )
        layout, arrivals = segment.layout, speed_of_sound * pulse.arrivals
        timing_error = speed_of_sound * pulse.timing_error
        wavefront = fit_wavefront(layout, arrivals, None, timing_error, layout.position_std)
    if are_arrivals_simultaneous(layout, arrivals, metres_per_sample):
        lags = _estimate_lags(segment, pulse, fs, speed_of_sound)
        check_peak_alignment(layout, arrivals, wavefront, metres_per_sample, lags)
    arrival = wavefront.arrival + metres_per_sample * segment.first_sample
    return segment, pulse, wavefront._replace(arrival=arrival)


def _fit_timed_direct_sound(
    segment: Segment, fs: float, speed_of_sound: float, latency: float
) -> tuple[Pulse, Wavefront]:
    """Return the pulse and the wavefront of too few channels to check one another."""
    peaks = find_first_peaks(segment.samples, segment.noise, fs, ONSET_THRESHOLDS[0])
    pulse = estimate_pulse(segment.samples, peaks, fs, min(MAX_FREQUENCY, 0.48 * fs))
    arrivals = speed_of_sound * (pulse.arrivals + segment.first_sample / fs)
    distances = arrivals - speed_of_sound * latency
    if distances.sum() < segment.layout.aperture or np.ptp(distances) > segment.layout.aperture:
        raise InputError(
            f"at a latency of {latency:g} s the direct paths are {distances.round(2).tolist()} m "
            f"long, which elements {segment.layout.aperture:.2f} m apart cannot give. Check the "
            "latency and the positions."
        )
    return pulse, fit_wavefront(segment.layout, arrivals, speed_of_sound * latency)


def _detect_direct_sound(
    segment: Segment, fs: float, speed_of_sound: float, tolerance: float
) -> tuple[Pulse, Bool[np.ndarray, "channels"], Wavefront | None]:
    """Try several onset thresholds; return the pulse with the most inliers, their mask and fit.

    A distributed array's wide `tolerance` admits false onsets, so it tries every threshold and
    prefers the lowest scatter.
    """
    layout, is_distributed = segment.layout, segment.layout.is_distributed
    max_frequency = min(
        MAX_FREQUENCY, 0.48 * fs, MAX_APERTURE_WAVELENGTHS * speed_of_sound / layout.aperture
    )
    candidates: list[tuple[Pulse, Bool[np.ndarray, "channels"], Wavefront | None]] = []
    previous_peaks: list[Float[np.ndarray, "channels"]] = []
    for threshold in DISTRIBUTED_ONSET_THRESHOLDS if is_distributed else ONSET_THRESHOLDS:
        peaks = find_first_peaks(segment.samples, segment.noise, fs, threshold)
        if any(np.array_equal(peaks, previous) for previous in previous_peaks):
            continue
        previous_peaks.append(peaks)
        pulse = estimate_pulse(segment.samples, peaks, fs, max_frequency)
        if candidates and not is_distributed:
            shift = speed_of_sound * np.median(np.abs(pulse.arrivals - candidates[0][0].arrivals))
            if shift > tolerance:
                continue  # this threshold selects a reflection or pre-ringing in most channels
        is_inlier, fit = find_inlier_channels(
            layout, speed_of_sound * pulse.arrivals, tolerance, speed_of_sound * pulse.timing_error
        )
        is_inlier &= fit is not None
        candidates.append((pulse, is_inlier, fit))
        if is_inlier.all() and not is_distributed:
            break
    if is_distributed:
        candidates.sort(key=lambda candidate: candidate[2].scatter if candidate[2] else np.inf)
    return max(candidates, key=lambda candidate: candidate[1].sum())


def _estimate_lags(segment: Segment, pulse: Pulse, fs: float, speed_of_sound: float) -> Lags | None:
    polarities, onset = np.sign(pulse.gains), float(pulse.arrivals.max())
    return estimate_reverberation_lags(
        segment.samples, polarities, onset, fs, segment.layout, speed_of_sound
    )


def _equalise_responses(
    samples: Float[np.ndarray, "channels samples"],
    fs: float,
    upsampling: int,
    pulse: Pulse,
    start_times: Float[np.ndarray, "channels"],
) -> Float[np.ndarray, "channels upsampled"]:
    """Equalise, shift each channel's `start_times` in seconds to sample 0, and upsample."""
    length = samples.shape[1] - int(start_times.min() * fs)
    size = 512 * (max(length, samples.shape[1]) // 512 + 2)
    frequencies = np.fft.rfftfreq(size, 1 / fs)
    frequencies = frequencies[frequencies <= pulse.max_frequency]
    # NumPy vectorises the inverse transform over channels only if its input has the full size.
    padded = np.zeros((len(samples), size * upsampling // 2 + 1), np.complex64)
    spectra = padded[:, : len(frequencies)]
    spectra[:] = compute_rfft(samples, size)[:, : len(frequencies)]
    spectra *= np.interp(frequencies, pulse.frequencies, pulse.equaliser).astype(np.complex64)
    phase = (2 * np.pi * start_times[:, None] * frequencies).astype(np.float32)
    spectra *= np.cos(phase) + 1j * np.sin(phase)
    return np.fft.irfft(padded)[:, : length * upsampling]


def _compute_channel_gains(
    rirs: Float[np.ndarray, "channels samples"],
    peak_samples: Float[np.ndarray, "channels"],
    direct_gains: Float[np.ndarray, "channels"],
    distances: Float[np.ndarray, "channels"],
) -> Float[np.ndarray, "channels"]:
    """Return gains that match the reverberation levels, which directivity affects little."""
    peak_indices = np.minimum(np.rint(peak_samples).astype(int), rirs.shape[1] - 1)
    direct_levels = np.abs(rirs[np.arange(len(rirs)), peak_indices]) * distances
    reverberation = rirs[:, peak_indices.max() + 100 :: 3]
    levels = np.sqrt((reverberation**2).sum(axis=1) + (0.02 * direct_levels) ** 2)
    return np.sign(direct_gains) / levels / np.median(direct_levels / levels)
