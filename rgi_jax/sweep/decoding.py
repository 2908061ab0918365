"""Decoding the recording of an excitation into one impulse response for each element."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import signal

from rgi_jax.errors import InputError
from rgi_jax.io.checks import check_finite_samples
from rgi_jax.io.readers.channels import select_channels
from rgi_jax.measurement import check_rate
from rgi_jax.sweep.clock_drift import estimate_clock_ratio
from rgi_jax.sweep.deconvolution import deconvolve_burst
from rgi_jax.sweep.excitation import PRE_ROLL_SECONDS, Excitation
from rgi_jax.sweep.generation import Sweep
from rgi_jax.sweep.input_checks import (
    MIN_CREST_FACTOR,
    check_inactive_channels,
    check_overload,
    compute_crest_factors,
)
from rgi_jax.sweep.synchronization import (
    NO_SWEEPS_MESSAGE,
    Detections,
    format_channels,
    locate_bursts,
)

MIN_SNR_DB = 20.0  # deconvolving by the wrong sweep leaves a chirp, whose peak is less prominent
TRUNCATION_ADVICE = "Start recording before the sweeps play, and stop a second after."


class Decoded(NamedTuple):
    """Impulse responses that share one unknown latency.

    Attributes:
        rirs: One row for each element of the array. A loudspeaker that did not play has zeros.
        fs: Their sample rate, which is the excitation's.
        drift_ppm: How much faster the recording clock ran than the playback clock; it is corrected.
            NaN if no channel played twice, so that it could not be measured.
        snr_db: For each row, its peak over the noise before it.
        notes: Channels with no signal, and checks that the excitation did not allow.
    """

    rirs: Float[np.ndarray, "channels samples"]
    fs: float
    drift_ppm: float
    snr_db: Float[np.ndarray, "channels"]
    notes: tuple[str, ...] = ()


def decode(
    recording: ArrayLike,
    fs: float,
    sweep: Sweep | Excitation,
    *,
    allow_silent: bool = False,
    skip_channels: Sequence[int] = (),
) -> Decoded:
    """Deconvolve the recording of an excitation into impulse responses.

    Args:
        recording: Shaped (samples,), or (microphones, samples) for a single loudspeaker. It may
            start at any time before the excitation.
        fs: Its sample rate in hertz, which may differ from the excitation's.
        sweep: The excitation that was played.
        allow_silent: Accept loudspeakers that did not play, or a majority of silent inputs.
        skip_channels: The rows of `recording` to omit, such as unused inputs or a loopback.

    Returns:
        One response for each loudspeaker, or for each microphone that is not skipped.

    Raises:
        InputError: If a channel is overloaded, the recording is truncated or lacks sweeps or
            samples, or the room changed during it. The message names the channel.
    """
    excitation = sweep.excitation if isinstance(sweep, Sweep) else sweep
    all_tracks = np.atleast_2d(np.asarray(recording, np.float32))
    channel_numbers = select_channels(len(all_tracks), skip_channels)
    raw_tracks = all_tracks[channel_numbers] if len(skip_channels) else all_tracks
    _check_recording(raw_tracks, fs, excitation, channel_numbers)
    tracks = raw_tracks - raw_tracks.mean(axis=1, keepdims=True)
    tracks = signal.resample_poly(tracks, excitation.fs, round(fs), axis=1)
    tracks[np.ptp(raw_tracks, axis=1) == 0] = 0  # removes the rounding residue of a constant

    excitation, crest_factors = _select_excitation(tracks, excitation)
    check_overload(raw_tracks, tracks, excitation, channel_numbers if len(all_tracks) > 1 else None)
    if not (is_active := crest_factors >= MIN_CREST_FACTOR).any():
        raise InputError(NO_SWEEPS_MESSAGE)
    notes = check_inactive_channels(is_active, channel_numbers, allow_silent)
    # The median active track is neither a loopback nor dominated by noise.
    ranking = np.flatnonzero(is_active)[np.argsort(crest_factors[is_active])]
    reference = tracks[ranking[(len(ranking) - 1) // 2]]

    detections = locate_bursts(reference, excitation)
    is_usable = _find_usable_bursts(detections, excitation, len(reference), allow_silent)
    repeats = [index for index in excitation.repeat_indices if is_usable[index]]
    clock_ratio = 1.0
    if len(repeats) > 1:
        clock_ratio = estimate_clock_ratio(reference, excitation, detections.arrivals, repeats)
    # A single response to a third-party excitation may be one of several files on one time axis.
    keeps_time_axis = len(tracks) == excitation.channels == 1 and isinstance(sweep, Excitation)
    rirs = _deconvolve_bursts(
        tracks, excitation, detections.arrivals, is_usable, clock_ratio, keeps_time_axis
    )

    noise_start = rirs.shape[1] - excitation.response_samples
    noise = rirs[:, noise_start:][:, : round(PRE_ROLL_SECONDS / 4 * excitation.fs)].std(axis=1)
    snr_db = 20 * np.log10((np.abs(rirs).max(axis=1) + 1e-30) / (noise + 1e-30))
    if np.median(snr_db[rirs.any(axis=1) & is_active]) < MIN_SNR_DB:
        raise InputError(NO_SWEEPS_MESSAGE)
    drift_ppm = 1e6 * (clock_ratio - 1) if len(repeats) > 1 else np.nan
    notes += _describe_timing_limits(excitation, len(repeats))
    return Decoded(rirs, float(excitation.fs), drift_ppm, snr_db, notes)


def _check_recording(
    tracks: np.ndarray, fs: float, excitation: Excitation, channel_numbers: Int[np.ndarray, "_"]
) -> None:
    if tracks.ndim > 2 or (len(tracks) > 1 and excitation.channels > 1):
        raise InputError(f"the recording must be one channel, not of shape {tracks.shape}.")
    check_rate(fs)
    first, last = excitation.bursts[0], excitation.bursts[-1]
    seconds = (last.start + len(last.waveform) - first.start) / excitation.fs
    if tracks.shape[1] < seconds / 2 * fs:
        raise InputError(
            f"the recording is cut off: it lasts {tracks.shape[1] / fs:.1f} s, but the sweeps take "
            f"{seconds:.1f} s. {TRUNCATION_ADVICE}"
        )
    check_finite_samples(tracks, channel_numbers)
    if not np.ptp(tracks, axis=1).any():
        raise InputError(
            f"the recording is silent on {format_channels(channel_numbers)}. "
            "Check that the microphone is the recorder's input."
        )


def _select_excitation(
    tracks: Float[np.ndarray, "microphones samples"], excitation: Excitation
) -> tuple[Excitation, Float[np.ndarray, "microphones"]]:
    """Return the alternative that deconvolves `tracks` most sharply, and their crest factors."""
    candidates = (excitation, *excitation.alternatives)
    crest_factors = [compute_crest_factors(tracks, candidate) for candidate in candidates]
    best = int(np.argmax(np.log(crest_factors).sum(axis=1)))
    return candidates[best], crest_factors[best]


def _find_usable_bursts(
    detections: Detections, excitation: Excitation, sample_count: int, allow_silent: bool
) -> Bool[np.ndarray, "bursts"]:
    """Mark the fully recorded bursts. The first is optional if its channel plays twice more."""
    (arrivals, is_detected), bursts = detections, excitation.bursts
    channels = np.array([burst.channel for burst in bursts])
    ends = arrivals + [len(burst.waveform) for burst in bursts] + excitation.margin
    is_early, is_late = arrivals < min(excitation.margin, 0), ends > sample_count
    is_usable = is_detected & ~is_early & ~is_late
    is_required = np.ones(len(bursts), bool)
    is_required[0] = np.count_nonzero(channels == channels[0]) < 3
    for side, is_outside in (("start", is_early), ("end", is_late)):
        if (is_outside & is_required).any():
            raise InputError(
                f"the recording is cut off at its {side}, or is of another excitation. "
                + TRUNCATION_ADVICE
            )
    silent_channels = set(channels) - set(channels[is_usable])
    timing_channel = channels[excitation.repeat_indices[0]]
    is_intermittent = ~is_usable & ~np.isin(channels, list(silent_channels))
    if (is_intermittent & is_required).any() or (is_intermittent[0] and not is_usable[1]):
        raise InputError(
            f"{format_channels(channels[~is_usable])} did not play every time: playback started "
            "late or stopped early. Play the whole file, with a longer --lead-in for a slow player."
        )
    if timing_channel in silent_channels and len(excitation.repeat_indices) > 1:
        raise InputError(
            f"{format_channels(silent_channels)} did not play, and channel {timing_channel} is "
            "needed to measure clock drift. Check the cables and the player's channel count."
        )
    if silent_channels and not allow_silent:
        raise InputError(
            f"{format_channels(silent_channels)} did not play, counting from 0. Check the cables, "
            f"and that the player is set to {excitation.channels} separate channels. To decode "
            "the other channels, pass --allow-silent."
        )
    return is_usable


def _deconvolve_bursts(
    tracks: Float[np.ndarray, "microphones samples"],
    excitation: Excitation,
    arrivals: Int[np.ndarray, "bursts"],
    is_usable: Bool[np.ndarray, "bursts"],
    clock_ratio: float,
    keeps_time_axis: bool,
) -> Float[np.ndarray, "channels response_samples"]:
    """Deconvolve one burst of each loudspeaker. The latency is cropped unless `keeps_time_axis`."""
    bursts, fs = excitation.bursts, excitation.fs
    channels = np.array([burst.channel for burst in bursts])
    groups = (np.flatnonzero(is_usable & (channels == c)) for c in range(excitation.channels))
    # A channel's middle burst is the least likely to be truncated by a late start of playback.
    selected = [indices[len(indices) // 2] for indices in groups if len(indices)]
    starts = clock_ratio * np.array([burst.start for burst in bursts])
    latency = np.quantile((arrivals - starts)[selected], 0.5, method="lower")
    sample_count = excitation.response_samples + (max(round(latency), 0) if keeps_time_axis else 0)
    starts += (0 if keeps_time_axis else latency) - PRE_ROLL_SECONDS * fs
    rirs = np.zeros((excitation.channels, len(tracks), sample_count), np.float32)
    for index in selected:
        channel, _, waveform = bursts[index]
        rirs[channel] = deconvolve_burst(
            tracks, waveform, fs, starts[index], sample_count, clock_ratio
        )
    return rirs.reshape(-1, sample_count)


def _describe_timing_limits(excitation: Excitation, repeat_count: int) -> tuple[str, ...]:
    if excitation.channels == 1 or repeat_count > 2:
        return ()
    if repeat_count == 2:
        return ("No channel was recorded three times, so lost samples cannot be told from drift.",)
    return (
        "No channel plays twice, so drift cannot be measured: the responses are valid only if one "
        "device both played and recorded.",
    )
