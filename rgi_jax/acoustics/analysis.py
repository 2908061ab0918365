"""Compute all acoustic parameters of a result."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from rgi_jax.acoustics.absorption import EchoLevel, estimate_absorption, measure_echo_levels
from rgi_jax.acoustics.decay import measure_decay
from rgi_jax.acoustics.energy_time import compute_energy_time_curve
from rgi_jax.acoustics.modes import compute_modes
from rgi_jax.acoustics.paths import compute_reflection_point, describe_reflection, find_paths
from rgi_jax.acoustics.recording import Recording, prepare_recording
from rgi_jax.measurement import MAX_RATE, MIN_RATE
from rgi_jax.result import Result
from rgi_jax.results.acoustics import Acoustics


def analyze_room(result: Result, rirs: Sequence[ArrayLike] | np.ndarray, fs: float) -> Result:
    """Compute the decay, absorption, modes and first-order reflections of a room.

    A recording that is too short, noisy, silent or of the wrong shape raises no error. The values
    that depend on it are None, and `acoustics.reasons` gives the cause.

    Args:
        result: The room, with its array, microphone positions and latencies.
        rirs: For each position, the whole responses, shaped (channels, samples). The emission is
            `result.latencies[i]` seconds after sample 0 of `rirs[i]`. If `rirs` is empty, only
            the parameters that follow from the geometry are computed.
        fs: The sample rate in hertz.

    Returns:
        `result` with its `acoustics` filled.
    """
    positions = range(len(result.microphones))
    # Non-finite samples are detected by their effect, and their channels are then dropped.
    with np.errstate(invalid="ignore", over="ignore"):
        recordings: dict[int, Recording] = {
            index: recording
            for index, responses in zip(positions, rirs, strict=False)
            if MIN_RATE <= fs <= MAX_RATE
            and (recording := prepare_recording(result, index, np.asarray(responses), float(fs)))
        }
    room = result.room.polygon
    paths = [find_paths(result, room, index) for index in positions]
    levels: dict[str, dict[int, EchoLevel]] = {name: {} for name in result.walls}
    for index, recording in recordings.items():
        for name, level in measure_echo_levels(result, paths[index], recording).items():
            levels[name][index] = level

    def get_level_db(name: str, index: int) -> float | None:
        return levels[name][index].level_db if index in levels[name] else None

    acoustics = Acoustics(
        **measure_decay(list(recordings.values()), fs),
        absorption={
            name: estimate_absorption(list(levels[name].values())) if wall.reliable else {}
            for name, wall in result.walls.items()
        },
        modes=compute_modes(result, list(recordings.values())),
        reflection_points={
            name: tuple(compute_reflection_point(result, paths[i], name) for i in positions)
            for name in result.walls
        },
        reflections={
            name: tuple(
                describe_reflection(result, paths[i], name, get_level_db(name, i))
                for i in positions
            )
            for name in result.walls
        },
        energy_time_curves=tuple(
            compute_energy_time_curve(result, i, paths[i], recordings[i])
            if i in recordings
            else None
            for i in positions
        ),
    )
    return replace(result, acoustics=acoustics)
