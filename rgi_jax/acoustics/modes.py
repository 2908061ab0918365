"""The modes of a rectangular room, and their confirmation by the low-frequency response."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from rgi_jax.acoustics.recording import Recording
from rgi_jax.results.acoustics import RoomMode
from rgi_jax.results.types import (
    EXTENT_WALLS,
    RELIABLE_DEGREES,
    SIDE_NAMES,
    RoomEstimate,
    compute_rotation_deg,
)

MODE_COUNT = 20  # higher modes overlap, and cannot be treated one by one
MAX_FREQUENCY = 500.0  # hertz
MIN_DURATION = 0.3  # seconds: resolves about 3 Hz, the width of a mode in a living room
MAX_DURATION = 2.0  # seconds: later samples add mostly noise
FADE_IN_TIME = 0.1  # seconds: suppresses early sound, which fills the gaps between modes
FREQUENCY_STEP = 0.25  # hertz
PROMINENCE_DB, PROMINENCE_WIDTH = 3.0, 8.0  # a peak rises this much within this many hertz
MIN_DECAY_DB = 8.0  # from the first half of the response to the second; noise does not decay
MAX_RANGE_DB = 40.0  # below the strongest bin, beyond which a peak may be spectral leakage
RELATIVE_TOLERANCE, MIN_TOLERANCE = 0.03, 1.0  # furniture and wall impedance shift a mode; hertz


def compute_modes(result: RoomEstimate, recordings: Sequence[Recording]) -> tuple[RoomMode, ...]:
    """Return the lowest modes of `result`, or none unless it is a closed rectangular room."""
    if not _is_rectangular(result) or min(extents := list(result.extents.values())) <= 0:
        return ()
    indices = np.indices((MODE_COUNT + 1,) * 3).reshape(3, -1).T[1:]
    frequencies = result.speed_of_sound / 2 * np.linalg.norm(indices / extents, axis=1)
    lowest = np.argsort(frequencies, kind="stable")[:MODE_COUNT]
    indices, frequencies = indices[lowest], frequencies[lowest]
    is_known = [
        extent in result.certain or all(result.walls[name].is_known for name in names)
        for extent, names in EXTENT_WALLS.items()
    ]
    return tuple(
        RoomMode(round(frequency, 2), (i, j, k), confirmed, bool(np.all(is_known, where=mask)))
        for frequency, (i, j, k), confirmed, mask in zip(
            frequencies.tolist(),
            indices.tolist(),
            _match_measured_peaks(frequencies, recordings),
            indices > 0,
            strict=True,
        )
    )


def _is_rectangular(result: RoomEstimate) -> bool:
    if not result.is_plain or any(wall.is_open for wall in result.walls.values()):
        return False
    rotations = [compute_rotation_deg(result.walls[name].normal, name) for name in SIDE_NAMES]
    return bool(np.ptp(rotations) <= 2 * RELIABLE_DEGREES)


def _match_measured_peaks(
    frequencies: np.ndarray, recordings: Sequence[Recording]
) -> list[bool | None]:
    """Return whether a measured peak is nearest to each mode; None where only noise is measured."""
    spectra = [_compute_power_spectra(r) for r in recordings if r.duration >= MIN_DURATION]
    if not spectra:
        return [None] * len(frequencies)
    total_db, early_db, late_db = 10 * np.log10(np.mean(spectra, axis=0) + 1e-30)
    width = round(PROMINENCE_WIDTH / FREQUENCY_STEP)

    def get_neighbourhoods(levels_db: np.ndarray) -> np.ndarray:
        return sliding_window_view(np.pad(levels_db, width, "edge"), 2 * width + 1)

    decay_db = get_neighbourhoods(early_db - late_db).mean(axis=1)
    is_signal = (decay_db > MIN_DECAY_DB) & (total_db > total_db.max() - MAX_RANGE_DB)
    neighbours = get_neighbourhoods(total_db)
    base_db = np.maximum(neighbours[:, :width].min(axis=1), neighbours[:, width:].min(axis=1))
    is_maximum = total_db == neighbours[:, width - 4 : width + 5].max(axis=1)
    is_peak = is_maximum & is_signal & (total_db >= base_db + PROMINENCE_DB)
    errors = np.abs(FREQUENCY_STEP * np.flatnonzero(is_peak)[:, None] - frequencies)
    # A peak confirms only its nearest mode, and any mode that is degenerate with that one.
    is_nearest = errors <= errors.min(axis=1, keepdims=True) + FREQUENCY_STEP
    tolerances = np.maximum(RELATIVE_TOLERANCE * frequencies, MIN_TOLERANCE)
    is_confirmed = (is_nearest & (errors <= tolerances)).any(axis=0)
    bins = np.round(frequencies / FREQUENCY_STEP).astype(int)
    return [
        bool(confirmed) if confirmed or (index < len(is_signal) and is_signal[index]) else None
        for confirmed, index in zip(is_confirmed, bins, strict=True)
    ]


def _compute_power_spectra(recording: Recording) -> np.ndarray:
    """Return the low-frequency power of the late response, the first half and the second half."""
    bin_count = min(int(MAX_FREQUENCY * recording.fft_duration), recording.spectra.shape[1])
    roll_off = np.sin(np.pi / 2 * np.linspace(5, 0, bin_count).clip(0, 1)) ** 2
    # The analytic signal below MAX_FREQUENCY, at a reduced sample rate.
    signals = fft.ifft(recording.spectra[:, :bin_count] * roll_off)
    rate = bin_count / recording.fft_duration
    duration = min(recording.onset / recording.fs + recording.duration, MAX_DURATION)
    fractions = np.arange(int(duration * rate)) / (duration * rate)
    fade_in = (fractions * duration - recording.onset / recording.fs) / FADE_IN_TIME
    ringing = (np.sin(np.pi / 2 * fade_in.clip(0, 1)) * np.cos(np.pi / 2 * fractions)) ** 2
    first_half = np.cos(np.pi * np.minimum(fractions, 0.5)) ** 2
    second_half = np.sin(2 * np.pi * np.maximum(fractions, 0.5)) ** 2
    windowed = signals[:, None, : len(fractions)] * [ringing, first_half, second_half]
    length = fft.next_fast_len(int(rate / FREQUENCY_STEP))
    power = (np.abs(fft.fft(windowed, length)) ** 2).mean(axis=0)
    grid = np.arange(0, MAX_FREQUENCY, FREQUENCY_STEP)
    return np.array([np.interp(grid, np.arange(length) * rate / length, row) for row in power])
