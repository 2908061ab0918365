"""Selecting the channels of a file that are array elements."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rgi_jax.errors import InputError
from rgi_jax.measurement import MIN_CHANNELS

MIN_CREST_FACTOR = 9.0  # peak over median level; Gaussian noise has about 7
MAX_CROSSTALK = 0.01  # peak of an unconnected input, as a fraction of the median peak
PULSE_HALF_WIDTH = 0.001  # seconds: contains the impulse response of a sound card
MAX_LOOPBACK_ECHO_RATIO = 0.1  # a loopback's echo fraction, relative to the median
MIN_LOOPBACK_OFFSET = 0.0003  # seconds from the nearest element's peak: 10 cm of propagation
NOISE_SAMPLE_COUNT = 256  # for estimating the quartiles


class ChannelStatistics(NamedTuple):
    """A channel's peak, and the fraction of its energy outside `PULSE_HALF_WIDTH` of the peak."""

    peak: float
    is_impulsive: bool
    peak_time: float
    echo_fraction: float


class ChannelMap(NamedTuple):
    """The ascending input channel of each element, and the device's input count if it is known."""

    indices: tuple[int, ...]
    input_count: int | None = None

    def is_applicable(self, channel_count: int) -> bool:
        """Return whether a file of `channel_count` channels holds all the device's inputs."""
        return channel_count > self.indices[-1] and self.input_count in (None, channel_count)


def select_channels(channel_count: int, skip_channels: Sequence[int]) -> Int[np.ndarray, "_"]:
    """Return the channel indices that remain without `skip_channels`."""
    for channel in skip_channels:
        if channel not in range(channel_count):
            raise InputError(
                f"--skip-channels includes {channel}, but the channels are 0 to "
                f"{channel_count - 1}."
            )
    if len(set(skip_channels)) == channel_count:
        raise InputError(f"--skip-channels excludes all {channel_count} channels.")
    return np.delete(np.arange(channel_count), np.array(skip_channels, int))


def check_end_channels(
    rirs: Float[np.ndarray, "channels samples"],
    fs: float,
    channel_numbers: Int[np.ndarray, "channels"],
) -> None:
    """Reject empty or loopback end channels, which would shift the origin of a uniform line."""
    if len(rirs) <= MIN_CHANNELS:
        return
    probes = [_compute_statistics(rirs[index], fs) for index in (0, len(rirs) // 2, -1)]
    peaks, is_impulsive, _, echo_fractions = np.transpose(probes)
    if (
        is_impulsive.all()
        and peaks.min() > MAX_CROSSTALK * peaks.max()
        and echo_fractions.min() >= MAX_LOOPBACK_ECHO_RATIO * echo_fractions.max()
    ):
        return
    labels = _classify_channels([_compute_statistics(row, fs) for row in rirs])
    if labels.count("") < MIN_CHANNELS:
        return  # the file holds no responses, which preprocessing reports more specifically
    leading_count = len(list(takewhile(bool, labels)))
    trailing_count = len(list(takewhile(bool, reversed(labels))))
    if not (ends := [*range(leading_count), *range(len(rirs) - trailing_count, len(rirs))]):
        return
    descriptions = []
    for label in dict.fromkeys(labels[end] for end in ends):
        numbers = [str(channel_numbers[end]) for end in ends if labels[end] == label]
        descriptions.append(f"channel{'s' * (len(numbers) > 1)} {', '.join(numbers)}: {label}")
    skipped = {*range(channel_numbers[-1])} - {*channel_numbers} | {*channel_numbers[ends]}
    raise InputError(
        f"an end channel holds no room response ({'; '.join(descriptions)}), so the array's "
        f"centre is ambiguous. Pass --skip-channels {' '.join(map(str, sorted(skipped)))} if they "
        "are not elements, or --positions for every channel if they are faulty elements."
    )


def _compute_statistics(row: Float[np.ndarray, "samples"], fs: float) -> ChannelStatistics:
    row = np.array(row, np.float32)
    subsample = np.sort(row[:: max(1, len(row) // NOISE_SAMPLE_COUNT)])
    lower_quartile, median, upper_quartile = subsample[len(subsample) * np.arange(1, 4) // 4]
    row -= median
    peak_index = int(max(row.argmax(), row.argmin(), key=lambda index: abs(row[index])))
    if not (peak := float(abs(row[peak_index]))):
        return ChannelStatistics(0.0, False, 0.0, 0.0)
    row /= peak
    half_width = round(PULSE_HALF_WIDTH * fs)
    pulse = row[max(0, peak_index - half_width) : peak_index + half_width]
    echo_fraction = 1 - float(pulse @ pulse / (row @ row))
    is_impulsive = bool(peak > MIN_CREST_FACTOR * (upper_quartile - lower_quartile) / 2)
    return ChannelStatistics(peak, is_impulsive, peak_index / fs, echo_fraction)


def _classify_channels(statistics: list[ChannelStatistics]) -> list[str]:
    """Label each channel "a loopback" or "empty", or "" if it is a room response."""
    peaks, is_impulsive, peak_times, echo_fractions = np.transpose(statistics)
    if not is_impulsive.any():
        return ["empty"] * len(statistics)
    is_active = (is_impulsive > 0) & (peaks > MAX_CROSSTALK * np.median(peaks[is_impulsive > 0]))
    max_echo_fraction = MAX_LOOPBACK_ECHO_RATIO * np.median(echo_fractions[is_active])
    is_anechoic = is_active & (echo_fractions < max_echo_fraction)
    offsets = np.abs(peak_times[:, None] - peak_times[is_active & ~is_anechoic])
    is_loopback = is_anechoic & (offsets.min(axis=1, initial=np.inf) > MIN_LOOPBACK_OFFSET)
    return np.select([is_loopback, ~is_active], ["a loopback", "empty"], "").tolist()
