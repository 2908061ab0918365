"""Per-channel checks of a recording: whether it holds the excitation, and whether it overloads."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import signal

from rgi_jax.errors import InputError
from rgi_jax.sweep.deconvolution import compute_inverse_filter
from rgi_jax.sweep.excitation import Excitation, Signal
from rgi_jax.sweep.synchronization import format_channels

MIN_CREST_FACTOR = 10.0  # of a deconvolved channel that holds the excitation; noise has about 5
MIN_OVERLOADED_SAMPLES = 8  # fewer do not affect a sweep of many thousand samples
MIN_QUANTIZATION_LEVELS = 250  # with fewer, a quiet channel's samples also accumulate at its peak
MAX_TONE_ENERGY = 1.25  # Teager energy over squared peak: at most 1 for a tone, up to 2 at a wrap
MIN_LOOPBACK_CORRELATION = 0.9  # with the excitation; reflections keep a microphone far below


def compute_crest_factors(
    tracks: Float[np.ndarray, "microphones samples"], excitation: Excitation
) -> Float[np.ndarray, "microphones"]:
    """Return peak over RMS of each deconvolved track: high only if it holds the excitation."""
    waveform = excitation.bursts[excitation.repeat_indices[0]].waveform
    inverse_filter, _ = compute_inverse_filter(waveform, excitation.fs)
    crest_factors = np.ones(len(tracks))
    for index, track in enumerate(tracks):
        if np.ptp(track) > 0:
            deconvolved = signal.oaconvolve(track / np.ptp(track), inverse_filter).astype(float)
            rms = np.sqrt(deconvolved @ deconvolved / len(track))
            crest_factors[index] = np.abs(deconvolved).max() / rms
    return crest_factors


def check_overload(
    tracks: Float[np.ndarray, "microphones samples"],
    resampled_tracks: Float[np.ndarray, "microphones resampled"],
    excitation: Excitation,
    channel_numbers: Int[np.ndarray, "microphones"] | None,
) -> None:
    """Reject clipping and integer wraparound. `channel_numbers` is None for a mono recording."""
    waveform = excitation.bursts[0].waveform
    for count_samples, fault in (
        (_count_clipped_samples, "clipped"),
        (_count_wrapped_samples, "overloaded, with integer wraparound"),
    ):
        counts = np.array([count_samples(track) for track in tracks])
        # A binary sequence or uniform noise has the same signature, and so has its loopback.
        is_ambiguous = count_samples(waveform) >= MIN_OVERLOADED_SAMPLES
        indices = [
            index
            for index in np.flatnonzero(counts >= MIN_OVERLOADED_SAMPLES)
            if len(np.unique(tracks[index])) >= MIN_QUANTIZATION_LEVELS
            and not (is_ambiguous and _is_loopback(resampled_tracks[index], waveform))
        ]
        if not indices:
            continue
        subject, alternative = "the recording is", ""
        if channel_numbers is not None:
            verb = "are" if len(indices) > 1 else "is"
            subject = f"{format_channels(channel_numbers[indices])} {verb}"
            if len(indices) < len(tracks):
                alternative = (
                    f" To omit a faulty input, pass {_format_skip(channel_numbers, indices)}."
                )
        raise InputError(
            f"{subject} {fault} ({counts[indices].sum()} samples). Lower the playback level or the "
            f"input gain, and record again.{alternative}"
        )


def check_inactive_channels(
    is_active: Bool[np.ndarray, "microphones"],
    channel_numbers: Int[np.ndarray, "microphones"],
    allow_silent: bool,
) -> tuple[str, ...]:
    """Return a note that names channels without the excitation, or raise if they are most."""
    if is_active.all():
        return ()
    indices = np.flatnonzero(~is_active).tolist()
    description = (
        f"{format_channels(channel_numbers[indices])} {'have' if len(indices) > 1 else 'has'} no "
        "signal (silence or only noise), counting from 0. Check the inputs, or omit unused ones "
        f"with {_format_skip(channel_numbers, indices)}."
    )
    if 2 * len(indices) > len(is_active) and not allow_silent:
        raise InputError(description)
    return (description[0].upper() + description[1:],)


def _format_skip(channel_numbers: Int[np.ndarray, "microphones"], indices: list) -> str:
    """Format the option that skips `indices`, and the lower channels that were skipped before."""
    skipped = {*range(channel_numbers[-1])} - {*channel_numbers} | {*channel_numbers[indices]}
    return f"--skip-channels {' '.join(map(str, sorted(skipped)))}"


def _count_clipped_samples(track: Signal) -> int:
    """Count the samples that accumulate at an extreme, whatever gain was applied afterwards."""
    span, count = np.ptp(track), 0
    for side in (track, -track):
        if (peak := side.max()) <= 0.1 * span:
            continue  # an extreme near zero is digital silence next to a DC offset
        at_peak_count = np.count_nonzero(side > peak - 0.0005 * span)
        near_peak_count = np.count_nonzero(side > peak - 0.025 * span)
        # Even a pure tone, whose density is highest at its crests, has a ratio of only 1/7.
        if at_peak_count > near_peak_count / 3:
            count = max(count, int(at_peak_count))
    return count


def _count_wrapped_samples(track: Signal) -> int:
    """Count the jumps between the two extremes that no tone below Nyquist can produce."""
    half_span = np.ptp(track) / 2
    centred = track - (track.max() - half_span)
    teager_energy = centred[1:-1] ** 2 - centred[:-2] * centred[2:]
    return int(np.count_nonzero(teager_energy > MAX_TONE_ENERGY * half_span**2))


def _is_loopback(track: Signal, waveform: Signal) -> bool:
    """Return whether `track` holds a scaled copy of `waveform`."""
    correlation = signal.correlate(track, waveform, method="fft")
    end = int(np.abs(correlation).argmax()) + 1
    segment = track[max(end - len(waveform), 0) : end]
    norm = np.linalg.norm(segment) * np.linalg.norm(waveform)
    return bool(abs(correlation[end - 1]) > MIN_LOOPBACK_CORRELATION * norm)
