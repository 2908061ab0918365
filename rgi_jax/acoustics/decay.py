"""Reverberation time, early decay time and clarity, following ISO 3382.

The Schroeder integral is truncated where the decay meets the noise, which is found by Lundeby's
iteration, and the truncated energy is replaced by an extrapolation of the decay.
"""

from collections.abc import Sequence
from statistics import fmean, harmonic_mean, median
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.acoustics.bands import RELATIVE_BANDWIDTH, compute_band_power, get_band_centres
from rgi_jax.acoustics.recording import Recording
from rgi_jax.geometry import SPEED_OF_SOUND

STEP = 0.001  # seconds between the samples of a decay curve
DIRECT_STEPS = 10  # the direct sound is excluded from the fit of the reverberant decay
BLOCK_STEPS = 10  # the energy is averaged over at least this many steps before that fit
MIN_BLOCKS, MAX_BLOCKS = 4, 200
NOISE_MARGIN_DB = 10.0  # ISO 3382: an evaluation range must end this far above the noise
FIT_MARGIN_DB = 5.0  # the fit of the decay ends this far above the noise
T30_RANGE_DB, T20_RANGE_DB, EDT_RANGE_DB = (5.0, 35.0), (5.0, 25.0), (0.0, 10.0)
LATE_RANGE_DB = 25.0  # above the noise: the part of the decay that is extrapolated
MIN_SLOPE_RANGE_DB = 5.0  # a smaller drop cannot be told from the fluctuation of the energy
MIN_BANDWIDTH_TIME_PRODUCT = 8.0  # below this, the filter's own ringing dominates the decay
MIN_DIRECT_CENTRE = 1000  # hertz: in a lower band, the direct sound is longer than one step
LUNDEBY_ITERATIONS = 6
PARAMETER_NAMES = (
    "reverberation_time", "early_decay_time", "clarity_50_db", "clarity_80_db", "decay_time",
)  # fmt: skip
NO_RECORDING = "no recording contains the direct sound at the estimated time"


class DecayFit(NamedTuple):
    """An exponential decay above stationary noise. Times are in steps after the direct sound."""

    slope_db: float  # of the whole decay, per step
    intercept_db: float  # of the same line: the energy per step at the direct sound
    end: int  # where the decay meets the noise, or the recording ends
    tail_energy: float  # of the extrapolated decay after `end`
    noise: float  # energy per step; 0 if the recording ends before the noise is reached


class BandDecay(NamedTuple):
    """One position's parameters in one band, as in `Acoustics`."""

    reverberation_time: float | None = None
    early_decay_time: float | None = None
    clarity_50_db: float | None = None
    clarity_80_db: float | None = None
    decay_time: float | None = None
    reverberant_level_db: float | None = None
    reason: str = ""


def measure_decay(recordings: Sequence[Recording], fs: float) -> dict[str, Any]:
    """Return the decay fields of `Acoustics`, each averaged over the positions that give it."""
    fields: dict[str, Any] = {
        name: {} for name in (*PARAMETER_NAMES, "reverberant_level_db", "reasons")
    }
    for centre in get_band_centres(fs):
        band = str(centre)
        decays = [_measure_band_decay(recording, centre) for recording in recordings]
        for name in PARAMETER_NAMES:
            values = [value for decay in decays if (value := getattr(decay, name)) is not None]
            # A short fit can give a slope near 0, so average the slopes rather than the times.
            average = harmonic_mean if name == "decay_time" else fmean
            fields[name][band] = round(float(average(values)), 3) if values else None
        levels = [d.reverberant_level_db for d in decays if d.reverberant_level_db is not None]
        if levels and centre >= MIN_DIRECT_CENTRE:
            fields["reverberant_level_db"][band] = round(float(median(levels)), 1)
        if fields["reverberation_time"][band] is not None:
            fields["decay_time"][band] = fields["reverberation_time"][band]
        if any(fields[name][band] is None for name in PARAMETER_NAMES):
            fields["reasons"][band] = next((d.reason for d in decays if d.reason), NO_RECORDING)
    return fields


def _measure_band_decay(recording: Recording, centre: int) -> BandDecay:
    power = compute_band_power(recording.spectra, recording.fft_duration, centre)
    times = (np.arange(len(power) + 1) - 0.5) * recording.fft_duration / len(power)
    edges = recording.onset / recording.fs + STEP * np.arange(int(recording.duration / STEP) + 1)
    # The zero-phase filter spreads the direct sound to earlier times, which join the first step.
    edges[0] -= 3 / centre + STEP
    energy = np.diff(np.interp(edges, times, np.append(0, power.cumsum())))
    return _compute_parameters(
        np.maximum(energy / (energy.sum() or 1), 1e-20), centre, recording.distance
    )


def _compute_parameters(
    energy: Float[np.ndarray, "steps"], centre: int, distance: float
) -> BandDecay:
    duration_text = f"the recording ends {len(energy) * STEP:.2f} s after the direct sound"
    fit = _fit_decay(energy)
    if fit is None:
        return BandDecay(reason=f"no decay is measurable above the noise; {duration_text}")
    remaining = np.append((energy[: fit.end] - fit.noise)[::-1].cumsum()[::-1], 0)
    remaining = np.maximum(remaining + fit.tail_energy, 1e-20)
    curve_db = 10 * np.log10(remaining / remaining[0])
    dynamic_range = -curve_db[-1]
    min_time = MIN_BANDWIDTH_TIME_PRODUCT / (RELATIVE_BANDWIDTH * centre)

    def evaluate_range(start_db: float, end_db: float) -> float | None:
        steps = np.flatnonzero((curve_db <= -start_db) & (curve_db >= -end_db))
        if dynamic_range < end_db + NOISE_MARGIN_DB or len(steps) < 3:
            return None
        slope_db = _fit_line(steps, curve_db[steps])[0]
        return time if slope_db < 0 and (time := -60 * STEP / slope_db) >= min_time else None

    def compute_clarity(early_steps: int) -> float | None:
        if early_steps > fit.end or curve_db[early_steps] - curve_db[-1] < NOISE_MARGIN_DB:
            return None
        late = remaining[early_steps]
        return float(10 * np.log10(max(remaining[0] - late, 1e-20) / late))

    reverberation_time = evaluate_range(*T30_RANGE_DB) or evaluate_range(*T20_RANGE_DB)
    required = T20_RANGE_DB[1] + NOISE_MARGIN_DB
    early_decay_time = evaluate_range(*EDT_RANGE_DB)
    if reverberation_time and early_decay_time:
        reason = "the decay ends too soon after 50 or 80 ms to measure the clarity"
    elif dynamic_range >= required:
        reason = "the direct sound dominates, or the decay is too fast for the band filter"
    elif fit.noise:
        reason = f"too noisy: the decay reaches the noise before it falls by {required:.0f} dB"
    else:
        reason = f"too short: {duration_text}, short of a decay by {required:.0f} dB"
    return BandDecay(
        reverberation_time,
        early_decay_time,
        compute_clarity(round(0.05 / STEP)),
        compute_clarity(round(0.08 / STEP)),
        -60 * STEP / fit.slope_db,
        fit.intercept_db
        - fit.slope_db * distance / (SPEED_OF_SOUND * STEP)
        - 10 * np.log10(STEP * energy[0] * max(distance, 0.01) ** 2),
        reason,
    )


def _fit_decay(energy: Float[np.ndarray, "steps"]) -> DecayFit | None:
    """Estimate the decay and the noise alternately. Return None if `energy` does not decay."""
    block_size = max(BLOCK_STEPS, len(energy) // MAX_BLOCKS)
    count = (len(energy) - DIRECT_STEPS) // block_size
    if count < MIN_BLOCKS:
        return None
    blocks = energy[DIRECT_STEPS:][: count * block_size].reshape(count, -1).mean(axis=1)
    steps = DIRECT_STEPS + block_size * (np.arange(count) + 0.5)
    levels = 10 * np.log10(blocks)
    # Start from an upper bound of the noise, since the end of a recording may be faded out.
    noise_start, last_start = count // 2, count - max(count // 10, 1)
    for _ in range(LUNDEBY_ITERATIONS):
        noise = blocks[noise_start:].mean()
        noise_db = 10 * np.log10(noise)
        # The change point, which a burst of noise later in the recording does not move.
        stop = int(np.argmax(np.cumsum(levels - noise_db - FIT_MARGIN_DB))) + 1
        stop = max(stop, MIN_BLOCKS)
        late_indices = np.flatnonzero(levels[:stop] < noise_db + LATE_RANGE_DB)
        start = min([*late_indices[:1], max(stop - 2 * MIN_BLOCKS, 0)])
        slope_db, intercept_db = _fit_line(steps[start:stop], levels[start:stop])
        crossing = (noise_db - intercept_db) / slope_db if slope_db < 0 else np.inf
        floor_start = crossing + NOISE_MARGIN_DB / max(-slope_db, 1e-9)
        previous_start = noise_start
        noise_start = min(int(np.searchsorted(steps, floor_start)), last_start)
        if noise_start == previous_start:
            break
    if floor_start < len(energy):
        levels = 10 * np.log10(np.maximum(blocks - noise, noise / 2))
    else:
        # The recording ends before the decay reaches the noise.
        noise, stop, crossing = 0.0, count, len(energy)
    slope_db, intercept_db = _fit_line(steps[start:stop], levels[start:stop])
    mean_slope_db, mean_intercept_db = _fit_line(steps[:stop], levels[:stop])
    if slope_db >= 0 or mean_slope_db * steps[stop - 1] > -MIN_SLOPE_RANGE_DB:
        return None
    end = int(max(crossing, DIRECT_STEPS))
    tail_energy = 10 ** ((intercept_db + slope_db * end) / 10) * 10 / (-slope_db * np.log(10))
    return DecayFit(mean_slope_db, mean_intercept_db, end, tail_energy, float(noise))


def _fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the least-squares slope and intercept; faster than `np.polyfit` on short input."""
    centred = x - x.mean()
    slope = float(centred @ y / (centred @ centred))
    return slope, float(y.mean() - slope * x.mean())
