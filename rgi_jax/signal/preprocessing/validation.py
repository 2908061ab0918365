"""Validation of an array's impulse responses, and extraction of their usable segment."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real
from numpy.typing import ArrayLike

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND
from rgi_jax.geometry.arrays import AnyArray, LinearArray
from rgi_jax.measurement import MAX_CHANNELS, MAX_SECONDS, MIN_CHANNELS, check_rate
from rgi_jax.signal.preprocessing.clipping import check_clipping
from rgi_jax.signal.preprocessing.layout import Layout, compute_layout, validate_elements
from rgi_jax.signal.preprocessing.wraparound import count_wrapped_samples

MIN_SECONDS = 0.005  # too short for any room's first reflections
LEAD_SECONDS = 0.12  # extracted before the peak sample, which may be a reflection
TAIL_SECONDS = 0.3  # extracted after it: about 100 m of path
CROSSTALK_SECONDS = 0.001
MIN_CREST_FACTOR = 9.0  # peak over median magnitude; Gaussian noise reaches about 7
PRE_ONSET_MARGIN = 2.5  # a factor on the noise before the onset, which few samples estimate
MIN_LARGE_APERTURE = 4.0  # metres; a larger array may be a small one specified in centimetres
LOW_BAND = (200.0, 500.0)  # Hz, in which only elements centimetres apart are coherent
MIN_RELATIVE_PEAK = 0.01  # of the median channel's peak; a channel below it is inactive


class Segment(NamedTuple):
    """The active channels around the direct sound, without DC offset; a line's are sorted.

    Attributes:
        samples: Normalised to a peak of 1.
        first_sample: The index in the measurement of `samples[:, 0]`.
        channels: The channels' indices in the measurement.
        layout: Their elements.
        noise: Each channel's noise floor, on the scale of `samples`.
        all_elements: The position of every channel of the measurement, active or not.
        scale: The peak that `samples` was divided by.
    """

    samples: Float[np.ndarray, "active samples"]
    first_sample: int
    channels: Int[np.ndarray, "active"]
    layout: Layout
    noise: Float[np.ndarray, "active"]
    all_elements: Float[np.ndarray, "channels 3"]
    scale: float

    def select_channels(self, mask: Bool[np.ndarray, "active"]) -> "Segment":
        """Return the segment of the channels for which `mask` is true."""
        return self._replace(
            samples=self.samples[mask],
            channels=self.channels[mask],
            layout=self.layout.select_channels(mask),
            noise=self.noise[mask],
        )


def extract_segment(
    rirs: ArrayLike, fs: float, array: AnyArray, min_channels: int = MIN_CHANNELS
) -> Segment:
    """Validate impulse responses and their array, and return their usable segment.

    Args:
        rirs: Shaped (channels, samples).
        fs: Their sample rate in hertz.
        array: One position for each channel.
        min_channels: The fewest active channels that are accepted.

    Returns:
        The active channels, from `LEAD_SECONDS` before their peak to `TAIL_SECONDS` after it.

    Raises:
        InputError: If `rirs` are not impulse responses of `array`.
    """
    try:
        samples = np.asarray(rirs)
    except ValueError:
        lengths = [np.size(channel) for channel in rirs]  # type: ignore[union-attr]
        raise InputError(
            f"the channels differ in length, from {min(lengths)} to {max(lengths)} samples. "
            "Pad them with zeros to one length."
        ) from None
    _check_shape(samples, fs, min_channels)
    elements = validate_elements(array, len(samples))
    maxima, minima = samples.max(axis=1).astype(float), samples.min(axis=1).astype(float)
    if not (is_finite := np.isfinite(maxima) & np.isfinite(minima)).all():
        raise InputError(f"channel {is_finite.argmin()} has non-finite samples (NaN or infinity).")
    if (maxima == minima).all():
        raise InputError(f"the responses are silent: all {len(samples)} channels are constant.")

    decimated = samples[:, :: max(1, samples.shape[1] // 2048)].astype(float)
    offsets = np.median(decimated, axis=1)
    peaks = np.maximum(maxima - offsets, offsets - minima)
    noise = _estimate_noise_floor(np.abs(decimated - offsets[:, None]), peaks)
    check_clipping(samples, np.flatnonzero(maxima > minima), offsets, peaks, fs)
    channels = np.flatnonzero(_find_active_channels(peaks, noise, min_channels))
    layout = compute_layout(elements[channels])
    if layout.rank == 1:
        axis = np.eye(3)[0] if isinstance(array, LinearArray) else layout.axes[0]
        order = np.argsort(elements[channels] @ axis)
        if (np.diff(order) != 1).any():
            channels = channels[order]
            layout = compute_layout(elements[channels])

    wrapped_count = count_wrapped_samples(samples, channels, peaks, fs)
    if wrapped_count:
        samples = np.roll(samples, wrapped_count, axis=1)
    is_positive = maxima - offsets >= offsets - minima
    peak_indices = np.array(
        [samples[i].argmax() if is_positive[i] else samples[i].argmin() for i in channels]
    )
    centre = int(np.median(peak_indices))
    start, stop = max(0, centre - round(LEAD_SECONDS * fs)), centre + round(TAIL_SECONDS * fs)
    scale = peaks[channels].max()
    segment = (samples[channels, start:stop] - offsets[channels, None]) / scale
    if start == wrapped_count == 0:
        _suppress_crosstalk(segment, fs)
    _check_channels_differ(segment)
    _check_decay(samples, channels, offsets, peaks, peak_indices, fs)
    if np.abs(peak_indices - centre).max() > LEAD_SECONDS * fs:
        raise create_onset_error(np.ptp(peak_indices) / fs, layout.aperture / SPEED_OF_SOUND)
    _check_length_unit(segment[:, centre - start + round(0.01 * fs) :], fs, layout.aperture)
    return Segment(
        segment,
        start - wrapped_count,
        channels,
        layout,
        noise[channels] / scale,
        elements,
        float(scale),
    )


def parse_sample_rate(fs: ArrayLike) -> float:
    """Return `fs` as a float, or raise `InputError` if it is not one real number."""
    rate = np.asarray(fs)
    if rate.size != 1 or rate.dtype.kind not in "fiu":
        raise InputError(f"the sample rate must be one number in hertz, not {fs!r}.")
    return float(rate.item())


def create_onset_error(onset_spread: float, transit_time: float) -> InputError:
    """Return the error for onsets that differ by more than the array's transit time, in seconds."""
    return InputError(
        f"the channels' onsets differ by up to {1000 * onset_spread:.2f} ms, but sound crosses the "
        f"array in {1000 * transit_time:.2f} ms. Their latency differs (measure them against one "
        "clock, as rgi sweep does), some are loopback channels (exclude them with "
        "--skip-channels), files of different measurements are mixed, something blocks the direct "
        "path, each was aligned to its own peak, or the positions are wrong."
    )


def _check_shape(samples: np.ndarray, fs: float, min_channels: int) -> None:
    if samples.ndim != 2 or samples.dtype.kind not in "fiu":
        raise InputError(
            "responses must be real numbers shaped (channels, samples), "
            f"not {samples.dtype} shaped {samples.shape}."
        )
    channel_count, sample_count = samples.shape
    if channel_count < min_channels:
        raise InputError(
            f"there {'is 1 channel' if channel_count == 1 else f'are {channel_count} channels'}, "
            f"but at least {MIN_CHANNELS} are needed to locate walls. "
            "Pass one for each loudspeaker. A stereo pair 1 m or more apart also works, if four "
            "or more positions are fused and their latency is given."
        )
    if channel_count > MAX_CHANNELS:
        raise InputError(
            f"there are {channel_count} channels, above the limit of {MAX_CHANNELS}. "
            "Responses are shaped (channels, samples)."
        )
    check_rate(fs)
    if not MIN_SECONDS <= (duration := sample_count / fs) <= MAX_SECONDS:
        raise InputError(
            f"the responses last {duration:.9g} s, outside {MIN_SECONDS} to {MAX_SECONDS:g} s."
        )


def _estimate_noise_floor(
    magnitudes: Float[np.ndarray, "channels samples"], peaks: Float[np.ndarray, "channels"]
) -> Float[np.ndarray, "channels"]:
    """Return the median magnitude or, if reverberation fills the file, that before the onset."""
    is_pre_onset = np.maximum.accumulate(magnitudes, axis=1) < 0.3 * peaks[:, None]
    counts = is_pre_onset.sum(axis=1)
    sorted_magnitudes = np.sort(np.where(is_pre_onset, magnitudes, np.inf), axis=1)
    pre_onset = PRE_ONSET_MARGIN * sorted_magnitudes[np.arange(len(magnitudes)), counts // 2]
    return np.minimum(np.median(magnitudes, axis=1), np.where(counts >= 16, pre_onset, np.inf))


def _find_active_channels(
    peaks: Float[np.ndarray, "channels"], noise: Float[np.ndarray, "channels"], min_channels: int
) -> Bool[np.ndarray, "channels"]:
    is_impulsive = peaks > MIN_CREST_FACTOR * noise
    if is_impulsive.sum() < (peaks > 0).sum() / 2:
        raise InputError(
            f"only {is_impulsive.sum()} of the {len(peaks)} channels have a peak above their noise "
            "floor: this is noise or a steady sound, not impulse responses, or it is badly "
            "clipped. To convert a recorded sweep to responses, use rgi sweep."
        )
    is_active = is_impulsive & (peaks > MIN_RELATIVE_PEAK * np.median(peaks[is_impulsive]))
    if is_active.sum() < min_channels:
        raise InputError(
            f"only {is_active.sum()} of the {len(is_active)} channels contain a signal, "
            f"but at least {min_channels} are needed to locate walls."
        )
    return is_active


def _suppress_crosstalk(samples: Float[np.ndarray, "channels samples"], fs: float) -> None:
    """Zero, in place, a weak impulse that is simultaneous in all channels and has no delay."""
    head = samples[:, : round(CROSSTALK_SECONDS * fs)]
    magnitudes = np.abs(head)
    if np.ptp(magnitudes.argmax(axis=1)) == 0 and 0.05 < magnitudes.max() < 0.5:
        head[:] = 0


def _check_channels_differ(samples: Float[np.ndarray, "channels samples"]) -> None:
    # Only neighbours are compared: a symmetric room makes the array's two halves identical.
    normalised = samples / np.maximum(np.linalg.norm(samples, axis=1, keepdims=True), 1e-30)
    is_duplicate = np.abs((normalised[1:] * normalised[:-1]).sum(axis=1)) > 0.9999
    if is_duplicate.mean() > 0.4:
        raise InputError(
            f"{is_duplicate.sum()} of the {len(is_duplicate)} pairs of neighbouring channels are "
            "identical. Each loudspeaker needs a separate response."
        )


def _check_length_unit(
    reverberation: Float[np.ndarray, "channels samples"], fs: float, aperture: float
) -> None:
    """Reject a small ring in centimetres, which only low-band coherence tells from a large one."""
    if aperture < MIN_LARGE_APERTURE or reverberation.shape[1] < 0.03 * fs:
        return
    frequencies = np.fft.rfftfreq(reverberation.shape[1], 1 / fs)
    is_low_band = (frequencies > LOW_BAND[0]) & (frequencies < LOW_BAND[1])
    spectra = np.fft.rfft(reverberation)[:, is_low_band]
    spectra /= np.linalg.norm(spectra, axis=1, keepdims=True) + 1e-30
    if np.quantile(np.abs((spectra @ spectra.conj().T).real), 0.25) > 0.6:
        raise InputError(
            f"the positions make the array {aperture:.3g} m across, but its channels are as "
            "coherent as those of a small array. Give metres, not centimetres."
        )


def _check_decay(
    samples: Real[np.ndarray, "channels samples"],
    channels: Int[np.ndarray, "active"],
    offsets: Float[np.ndarray, "channels"],
    peaks: Float[np.ndarray, "channels"],
    peak_indices: Int[np.ndarray, "active"],
    fs: float,
) -> None:
    """Reject music and speech, which exceed half their peak level repeatedly or for long."""
    sustained_channels = []
    for index in np.linspace(0, len(channels) - 1, 3).astype(int):
        channel = channels[index]
        indices = np.flatnonzero(np.abs(samples[channel] - offsets[channel]) > 0.5 * peaks[channel])
        if np.abs(indices - peak_indices[index]).max() > 0.2 * fs or len(indices) > 0.01 * fs:
            sustained_channels.append(str(channel))
    if len(sustained_channels) >= 2:
        raise InputError(
            f"the level of channels {', '.join(sustained_channels)} does not decay: this is music, "
            "speech or a raw recording, not impulse responses. To convert a recorded sweep to "
            "responses, use rgi sweep."
        )
