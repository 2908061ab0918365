"""The steps that every method shares: preprocessing each position, and handling repeats."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError
from rgi_jax.estimator.constraints import UNBOUNDED
from rgi_jax.geometry import AnyArray, LinearArray
from rgi_jax.inference.user_constraints import UserConstraints
from rgi_jax.measurement import MIN_CHANNELS
from rgi_jax.result import Result
from rgi_jax.signal.preprocessing.layout import check_array
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording, preprocess_recording

MAX_LINE_SLOPE_DEG = 20  # a steeper line cannot tell the walls' directions


def preprocess_recordings(
    measurements: Sequence[Any],
    fs: float,
    array: AnyArray,
    latency: float | Sequence[float] | None,
    speed_of_sound: float,
    constraints: UserConstraints,
    min_channels: int = MIN_CHANNELS,
) -> list[PreprocessedRecording]:
    """Preprocess each position's responses, or raise an `InputError` that names the position."""
    count = len(measurements)
    if not is_concrete((measurements, fs, array, latency)):
        raise InputError(
            "rirs, fs, array and latency cannot be traced, since preprocessing runs on the host. "
            "Under jit or grad, use Network.predict_posterior, or rgi.gather_evidence with "
            "rgi.log_likelihood."
        )
    check_array(array)
    if np.array(latency).shape not in ((), (count,)):
        raise InputError(
            f"latency must be one value, or one for each of the {count} positions, not {latency}."
        )
    recordings = []
    for position, seconds in enumerate(np.broadcast_to(np.array(latency), count).tolist()):
        bounds = constraints.get_distance_range(position)
        distance = sum(bounds) / 2 if bounds[1] < UNBOUNDED[1] else None
        try:
            recordings.append(
                preprocess_recording(
                    measurements[position],
                    fs,
                    array,
                    latency=seconds,
                    distance=distance,
                    speed_of_sound=speed_of_sound,
                    min_channels=min_channels,
                )
            )
        except InputError as error:
            if count == 1:
                raise
            raise InputError(f"position {position + 1}: {error}") from None
    return recordings


def check_line_slope(recording: PreprocessedRecording) -> None:
    """Raise `InputError` if the elements form a line that is far from level."""
    slope_deg = np.degrees(np.arcsin(min(abs(recording.axes[0, 2]), 1)))
    if recording.rank == 1 and slope_deg > MAX_LINE_SLOPE_DEG:
        raise InputError(
            f"the elements form a line that is far from level ({slope_deg:.0f} degrees), so it "
            "cannot tell the walls' directions. Check that z is up in their positions, "
            "or give --up."
        )


def restore_repeats(
    result: Result, recordings: Sequence[PreprocessedRecording], originals: Sequence[int]
) -> Result:
    """Extend the result of the distinct recordings to all, given the one that each repeats."""
    rows = np.unique(originals, return_inverse=True)[1].tolist()
    arrivals = [item.latency + item.direct.arrival / item.speed_of_sound for item in recordings]
    return replace(
        result,
        microphones=tuple(result.microphones[row] for row in rows),
        latencies=tuple(
            recording.latency
            if recording.is_latency_fixed
            else result.latencies[row] + (arrival - arrivals[original])
            for recording, arrival, row, original in zip(
                recordings, arrivals, rows, originals, strict=True
            )
        ),
        echoes=tuple(
            replace(echo, microphone=position)
            for position, row in enumerate(rows)
            for echo in result.echoes
            if echo.microphone == row
        ),
    )


def describe_recordings(
    recordings: Sequence[PreprocessedRecording], originals: Sequence[int], array: AnyArray
) -> list[str]:
    """Return notes on the side of a line, on excluded channels, and on repeated recordings."""
    notes = []
    if recordings[0].rank == 1 and not isinstance(array, LinearArray):
        notes.append(
            "The elements form a line, so the microphone is taken to be on its left, looking from "
            "the first channel to the last. If it was on the right, the room is mirrored."
        )
    for index, (recording, original) in enumerate(zip(recordings, originals, strict=True)):
        where = f" at position {index + 1}" if len(recordings) > 1 else ""
        notes += [
            f"Channel {channel} (counting from 0) is dead or out of step{where}, and was left out."
            for channel in recording.excluded_channels
        ]
        if original != index:
            notes.append(
                f"Position {index + 1} repeats position {original + 1}, and adds no evidence."
            )
    return notes
