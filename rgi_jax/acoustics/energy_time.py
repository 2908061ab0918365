"""The energy-time curve of one channel, with its peaks attributed to surfaces."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from rgi_jax.acoustics.paths import Paths, compute_delays
from rgi_jax.acoustics.recording import DIRECT_WINDOW, Recording
from rgi_jax.geometry import Wall, reflect_points
from rgi_jax.results.acoustics import EnergyTimeCurve, Peak
from rgi_jax.results.types import RoomEstimate

STEP = 0.000125  # seconds
MIN_DURATION, MAX_DURATION = 0.04, 0.2  # seconds; between them, it covers every first-order path
PASSBAND = (400.0, 10_000.0)  # hertz: excludes rumble, and bounds the effect of delay errors
FLOOR_DB = -60.0
MIN_PEAK_DB = -30.0
MIN_CONTRAST_DB = 6.0  # of a peak over the median of its surroundings
UNEXPLAINED_CONTRAST_DB = 10.0  # the same without a matching path, which diffuse sound rarely has
PEAK_RADIUS, BACKGROUND_RADIUS = 3, 32  # steps
MATCH_TOLERANCE = 0.0002  # seconds
MAX_PEAKS = 14


def compute_energy_time_curve(
    result: RoomEstimate, position: int, paths: Paths, recording: Recording
) -> EnergyTimeCurve:
    """Return the curve of the first channel of `recording`, at the microphone `position`."""
    labels, delays = _list_candidates(result, position, paths, recording)
    latest = max(delay for walls, delay in zip(labels, delays, strict=True) if len(walls) < 2)
    duration = min(np.clip(1.15 * latest, MIN_DURATION, MAX_DURATION), recording.duration)
    times = np.arange(-round(DIRECT_WINDOW / STEP), int(duration / STEP)) * STEP
    levels_db = _compute_levels(recording, times)

    def get_neighbourhoods(radius: int) -> np.ndarray:
        return sliding_window_view(np.pad(levels_db, radius, "reflect"), 2 * radius + 1)

    is_maximum = levels_db == get_neighbourhoods(PEAK_RADIUS).max(axis=1)
    is_maximum[1:] &= np.diff(levels_db) > 0  # only the first step of a plateau
    steps = np.flatnonzero(is_maximum & (levels_db > MIN_PEAK_DB) & (times > -MATCH_TOLERANCE))
    contrasts = levels_db[steps] - np.median(get_neighbourhoods(BACKGROUND_RADIUS)[steps], axis=1)
    peaks = []
    for step, contrast in zip(steps, contrasts, strict=True):
        errors = np.abs(delays - times[step])
        # The lowest order wins, since it is usually the strongest.
        matches = sorted(
            np.flatnonzero(errors <= MATCH_TOLERANCE), key=lambda i: (len(labels[i]), errors[i])
        )
        if contrast >= (MIN_CONTRAST_DB if matches else UNEXPLAINED_CONTRAST_DB):
            walls = labels[matches[0]] if matches else None
            peaks.append(Peak(round(float(times[step]), 6), float(levels_db[step]), walls))
    peaks.sort(key=lambda peak: (peak.walls is None or len(peak.walls) > 1, -peak.level_db))
    return EnergyTimeCurve(
        channel=int(recording.channels[0]),
        start=float(times[0]),
        step=STEP,
        levels_db=tuple(levels_db.tolist()),
        peaks=tuple(sorted(peaks[:MAX_PEAKS], key=lambda peak: peak.delay)),
    )


def _list_candidates(
    result: RoomEstimate, position: int, paths: Paths, recording: Recording
) -> tuple[list[tuple[str, ...]], np.ndarray]:
    """Return the reflection sequences that may label a peak, and their delays in seconds."""
    # Higher orders are dense enough to match by chance, so the array must have detected them.
    detected = {
        tuple(sorted(e.walls)) for e in result.echoes if e.walls and e.microphone == position
    }
    images = {
        walls: image
        for walls, image in zip(paths.walls, paths.images, strict=True)
        if len(walls) < 2 or not detected or tuple(sorted(walls)) in detected
    }
    for number, reflector in enumerate(result.strongest_reflectors, 1):
        plane = Wall(np.array(reflector.normal, float), np.array(reflector.distance, float))
        images[f"R{number}",] = reflect_points(paths.images[0], plane)
    delays = compute_delays(result, np.array(list(images.values())), recording.channels[:1])
    return list(images), delays[:, 0]


def _compute_levels(recording: Recording, times: np.ndarray) -> np.ndarray:
    """Return the envelope's maximum within each step of `times`, in dB re the direct sound."""
    signal = recording.signals[0, : 2 * recording.onset + int(times[-1] * recording.fs)]
    length = fft.next_fast_len(len(signal))
    frequencies = np.maximum(fft.rfftfreq(length, 1 / recording.fs), 1.0)
    upper_edge = min(PASSBAND[1], 0.35 * recording.fs)
    gains = np.exp(-((frequencies / upper_edge) ** 2)) / (1 + (PASSBAND[0] / frequencies) ** 2)
    # Oversampling gives every step a few samples, also at the lowest sample rate.
    factor = int(np.ceil(4 / (STEP * recording.fs)))
    envelope = np.abs(fft.ifft(fft.rfft(signal, length) * gains, factor * length))
    edges = factor * (
        recording.onset + (np.append(times, times[-1] + STEP) - STEP / 2) * recording.fs
    )
    maxima = np.maximum.reduceat(envelope, edges.round().astype(int))[:-1]
    direct = max(maxima[np.abs(times) <= 2 * MATCH_TOLERANCE].max(), 1e-20)
    return (20 * np.log10(np.maximum(maxima / direct, 10 ** (FLOOR_DB / 20)))).round(1) + 0.0
