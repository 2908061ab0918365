"""Locating the bursts of an excitation in a recording, and detecting missing ones."""

from collections.abc import Iterable
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy import ndimage, signal

from rgi_jax.errors import InputError
from rgi_jax.sweep.clock_drift import MAX_DRIFT, MIN_CORRELATION, align_bursts
from rgi_jax.sweep.deconvolution import compute_inverse_filter
from rgi_jax.sweep.excitation import MIN_GAP_SECONDS, Excitation, Signal

BLOCK_SECONDS = 0.005  # the resolution of the search
MAX_ARRIVAL_SPREAD = 0.03  # seconds between the loudspeakers' strongest arrivals: 10 m of path
# The reference peak is the third highest, which one or two transients cannot set.
MIN_REFERENCE_TO_NOISE = 8.0  # reference peak over the median peak of a block
MIN_PEAK_TO_NOISE = 4.0  # a detected burst's peak over the median peak of a block
MIN_PEAK_TO_REFERENCE = 0.03  # a detected burst's peak over the reference peak
MIN_RELATIVE_SCORE = 0.6  # of the best offset's score: with bursts missing, the true one is lower
NO_SWEEPS_MESSAGE = (
    "the recording holds no clear sweeps of this excitation. Check that this is the file that was "
    "played, and raise the playback level or reduce the noise."
)


class Detections(NamedTuple):
    """For each burst, the sample index of its strongest arrival and whether it was detected."""

    arrivals: Int[np.ndarray, "bursts"]
    is_detected: Bool[np.ndarray, "bursts"]


class _Envelope(NamedTuple):
    """The peak of each block of the deconvolved recording, its sample index, and their median."""

    peaks: Signal
    peak_indices: Int[np.ndarray, "blocks"]
    noise_level: float


def locate_bursts(recording: Signal, excitation: Excitation) -> Detections:
    """Find the time offset that detects most bursts and best correlates a channel's repeats."""
    bursts, fs = excitation.bursts, excitation.fs
    block_size = round(BLOCK_SECONDS * fs)
    burst_blocks = np.array([round((b.start - bursts[0].start) / block_size) for b in bursts])
    radius = round(MAX_ARRIVAL_SPREAD / BLOCK_SECONDS + MAX_DRIFT * burst_blocks[-1])
    # Any burst may lie outside the recording.
    padding = burst_blocks[-1] + radius + max(len(burst.waveform) for burst in bursts) // block_size
    starts = block_size * np.arange(-padding, len(recording) // block_size + padding)
    waveforms = {id(burst.waveform): burst.waveform for burst in bursts}
    envelope_by_id = {
        key: _compute_envelope(recording, waveform, fs, starts)
        for key, waveform in waveforms.items()
    }
    envelopes = [envelope_by_id[id(burst.waveform)] for burst in bursts]
    scores = np.zeros(len(starts) - burst_blocks[-1])
    for envelope, block in zip(envelopes, burst_blocks, strict=True):
        local_maxima = ndimage.maximum_filter1d(envelope.peaks, 2 * radius + 1)
        # The square root keeps one strong channel or transient from dominating the sum.
        scores += np.sqrt(local_maxima[block:][: len(scores)])

    def detect_at_offset(offset: int) -> Detections:
        rows = []
        for envelope, block in zip(envelopes, offset + burst_blocks, strict=True):
            first = max(block - radius, 0)
            best = first + np.argmax(envelope.peaks[first : block + radius + 1])
            rows.append((envelope.peak_indices[best], envelope.peaks[best], envelope.noise_level))
        arrivals, peaks, noise = map(np.array, zip(*rows, strict=True))
        reference = np.sort(peaks)[-3:][0]
        threshold = np.maximum(MIN_PEAK_TO_NOISE * noise, MIN_PEAK_TO_REFERENCE * reference)
        return Detections(
            arrivals, (peaks > threshold) & (reference > MIN_REFERENCE_TO_NOISE * noise)
        )

    def score_repeats(detections: Detections) -> float:
        indices = [index for index in excitation.repeat_indices if detections.is_detected[index]]
        alignments = (
            align_bursts(recording, excitation, detections.arrivals, *pair)
            for pair in pairwise(indices)
        )
        return sum(alignment.correlation - MIN_CORRELATION for alignment in alignments)

    offsets, _ = signal.find_peaks(
        scores,
        height=MIN_RELATIVE_SCORE * np.max(scores),
        distance=MIN_GAP_SECONDS / BLOCK_SECONDS / 2,
    )
    candidates = [detect_at_offset(i) for i in sorted(offsets.tolist(), key=lambda i: -scores[i])]
    if not candidates or not (detected_count := candidates[0].is_detected.sum()):
        raise InputError(NO_SWEEPS_MESSAGE)
    candidates = [c for c in candidates if c.is_detected.sum() == detected_count]
    if len(excitation.repeat_indices) > 1 or detected_count == len(bursts):
        return max(candidates, key=score_repeats)
    contained = [c for c in candidates if 0 <= c.arrivals[0] <= c.arrivals[-1] < len(recording)]
    if len(contained) > 1:
        channels = np.array([burst.channel for burst in bursts])
        alternatives = sorted(format_channels(channels[~c.is_detected]) for c in contained[:3])
        raise InputError(
            f"{' or '.join(alternatives)} did not play, and no channel plays twice to resolve the "
            "ambiguity. Check the cables and the player."
        )
    return (contained or candidates)[0]


def format_channels(channels: Iterable[int | np.integer]) -> str:
    """Format channel numbers as "channel 3" or "channels 2, 6 to 12"."""
    numbers = sorted(set(channels))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    parts = (f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"channel{'s' * (len(numbers) > 1)} {', '.join(parts)}"


def _compute_envelope(
    recording: Signal, waveform: Signal, fs: int, starts: Int[np.ndarray, "blocks"]
) -> _Envelope:
    inverse_filter, delay = compute_inverse_filter(waveform, fs)
    deconvolved = signal.oaconvolve(recording, inverse_filter)
    block_size = starts[1] - starts[0]
    # The blocks in which `waveform` can start and still overlap the recording.
    overlaps = (-len(waveform) <= starts) & (starts < len(recording))
    magnitudes = np.abs(deconvolved[delay + starts[overlaps][0] :][: overlaps.sum() * block_size])
    blocks = magnitudes.reshape(-1, block_size)
    peaks, peak_indices = np.zeros(len(starts), np.float32), starts.copy()
    peaks[overlaps] = blocks.max(axis=1)
    peak_indices[overlaps] += blocks.argmax(axis=1)
    return _Envelope(peaks, peak_indices, float(np.median(peaks[overlaps])))
