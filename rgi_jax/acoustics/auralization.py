"""Impulse responses at any position: image sources, plus a tail with the measured decay."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import fft

from rgi_jax.acoustics.bands import compute_band_gains, get_band_centres
from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyRoom, SpatialArray, check_room
from rgi_jax.result import Result
from rgi_jax.results.materials import DECAY_CONSTANT, REFERENCE_FREQUENCY, interpolate_decay_times

MAX_DURATION = 10.0  # seconds
PATH_VARIANCE = 0.35  # of a room's free path lengths, relative to their squared mean


def predict_responses(
    result: Result,
    position: ArrayLike,
    fs: float = 48_000,
    *,
    duration: float | None = None,
    order: int = 5,
    seed: int = 0,
) -> Float[np.ndarray, "channels samples"]:
    """Predict the responses between the array and a position that was not measured.

    Sample 0 is the emission. The transducers are ideal, so the direct sound has amplitude 1/r.

    Args:
        result: A room with `acoustics` and the positions of its array.
        position: x, y and z of the microphone, in metres.
        fs: The sample rate in hertz.
        duration: Seconds to simulate; by default the longest decay time, plus 0.1 s.
        order: The maximum number of specular reflections on a path.
        seed: Selects the noise of the reverberant tail.

    Returns:
        One response for each element.

    Raises:
        InputError: If `result` has no measured decay or no array, if `position` is outside the
            room, or if `duration` is not between 0 and 10 s.
    """
    from rgi_jax.simulation import simulate  # slow to import, and `analyze_room` does not need it

    if not result.has_decay or not len(result.element_positions):
        raise InputError(
            "result needs elements and a measured acoustics.decay_time to predict responses. "
            "Estimate it from responses that hold at least 0.1 s of unwindowed decay."
        )
    position = np.asarray(position, float)
    if position.shape != (3,):
        raise InputError(f"position must be x, y and z, but has shape {position.shape}.")
    if duration is None:
        duration = compute_default_duration(result)
    if not 0 < duration <= MAX_DURATION:
        raise InputError(f"duration must be between 0 and {MAX_DURATION:g} s, not {duration:g}.")
    room = build_specular_room(result)._replace(microphone=position)
    array = SpatialArray(result.element_positions)
    check_room(room, array.elements)
    early = simulate(room, fs, array, order=order, speed_of_sound=result.speed_of_sound)
    return add_tail(np.asarray(early), result, position, fs, duration, order, seed)


def compute_default_duration(result: Result) -> float:
    """Return the seconds in which every band of `result` decays by at least 60 dB."""
    assert result.acoustics is not None
    return min(max(filter(None, result.acoustics.decay_time.values())) + 0.1, MAX_DURATION)


def build_specular_room(result: Result) -> AnyRoom:
    """Return `result.room`, with all energy that is not reflected specularly as absorption."""
    absorption, scattering = result.compute_materials(np.array([REFERENCE_FREQUENCY]))
    return result.room._replace(absorption=1 - ((1 - absorption) * (1 - scattering))[:, 0])


def add_tail(
    early: Float[np.ndarray, "channels _"],
    result: Result,
    position: Float[np.ndarray, "3"],
    fs: float,
    duration: float,
    order: int,
    seed: int,
) -> Float[np.ndarray, "channels samples"]:
    """Extend `early`, the images of `build_specular_room` up to `order`, to `duration` seconds.

    The added noise has the measured reverberant power in each band, less the expected specular
    part. Below the bands in which that power is measured, it tends to the 4 pi c / V per second
    of an omnidirectional source, relative to the direct energy at 1 m.
    """
    assert result.acoustics is not None
    room, speed = build_specular_room(result).polygon, result.speed_of_sound
    volume, areas = float(room.volume), np.asarray(room.surface_areas)
    sample_count = max(round(duration * fs), 1)
    times = np.arange(sample_count) / fs
    mean_orders = times * speed * areas.sum() / (4 * volume)
    # The logistic function approximates the normal distribution of a path's order.
    scores = (order + 0.5 - mean_orders) / np.sqrt(PATH_VARIANCE * mean_orders + 1e-9)
    specular = np.average(1 - np.asarray(room.absorption), weights=areas) ** mean_orders
    specular *= (1 + np.tanh(0.85 * scores)) / 2

    centres = get_band_centres(fs)
    length = fft.next_fast_len(sample_count, real=True)
    frequencies = fft.rfftfreq(length, 1 / fs).clip(centres[0], centres[-1])
    gains = np.array([compute_band_gains(frequencies, centre) for centre in centres])
    noise = np.random.default_rng(seed).standard_normal((len(result.element_positions), length))
    spectra = fft.rfft(noise.astype(np.float32))
    decay_times = interpolate_decay_times(result.acoustics.decay_time, np.array(centres, float))
    omnidirectional_db = 10 * np.log10(4 * np.pi * speed / volume)
    levels_db = {float(centres[0]): omnidirectional_db} | {
        float(band): level
        for band, level in result.acoustics.reverberant_level_db.items()
        if level is not None
    }
    frequencies, values = np.transpose(sorted(levels_db.items()))
    initial_powers = 10 ** (np.interp(np.log(centres), np.log(frequencies), values) / 10)
    specular *= 10 ** (omnidirectional_db / 10)
    tail = np.zeros((len(noise), sample_count), np.float32)
    # The bands of one noise add coherently, so their gains must sum to 1.
    bands = zip(gains / gains.sum(axis=0), initial_powers, decay_times, strict=True)
    for band_gains, initial_power, decay_time in bands:
        power = initial_power * np.exp(-DECAY_CONSTANT * times / decay_time)
        envelope = np.sqrt(np.maximum(power - specular, 0) / fs)
        tail += (
            envelope * fft.irfft(spectra * band_gains.astype(np.float32), length)[:, :sample_count]
        )
    arrivals = np.linalg.norm(result.element_positions - position, axis=1) / speed
    tail *= times > arrivals[:, None]
    tail[:, : early.shape[1]] += early[:, :sample_count]
    return tail
