"""The `crnn` method: a network that regresses six walls from a line's responses."""

from typing import Any

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.geometry import VERTICAL_FLIP_PERMUTATION, WALL_NAMES, AnyArray, LinearArray, Room
from rgi_jax.geometry.rooms import make_enclosing_room
from rgi_jax.result import Result
from rgi_jax.results.types import WallEstimate, as_point
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording


def load_weights(checkpoint: Any) -> Any:
    """Return `load_network(checkpoint)`. The import is deferred, since Flax is slow to load."""
    from rgi_jax.network import load_network

    return load_network(checkpoint)


def predict_room(recording: PreprocessedRecording, checkpoint: Any) -> Room:
    """Return the network's room for one recording, in the frame of the line."""
    x = recording.array_x
    room = load_weights(checkpoint).predict(
        recording.rirs, recording.fs, LinearArray(x), recording.speed_of_sound
    )
    room = Room(*map(np.asarray, room))
    # If an end channel is excluded, the live ones have another centre.
    centre = np.array([(x.min() + x.max()) / 2, 0, 0])
    return room._replace(
        distances=room.distances - room.walls.normal @ centre, microphone=room.microphone + centre
    )


def run_crnn(
    recordings: list[PreprocessedRecording], array: AnyArray, checkpoint: Any, is_upside_down: bool
) -> Result:
    """Return the mean of the recordings' rooms, or raise `InputError` if `array` is not a line."""
    if not isinstance(array, LinearArray):
        raise InputError(
            "the network reads a line along x, as --spacing, --positions or LinearArray state it. "
            "For any other array, use the default method."
        )
    rooms = [predict_room(recording, checkpoint) for recording in recordings]
    room = Room(*(np.mean(field, axis=0) for field in zip(*rooms, strict=True)))
    for estimate in rooms:
        room = make_enclosing_room(room._replace(microphone=estimate.microphone))
    distances = room.distances[VERTICAL_FLIP_PERMUTATION] if is_upside_down else room.distances
    return Result(
        method="crnn",
        walls={
            name: WallEstimate(as_point(normal), float(distance))
            for name, normal, distance in zip(WALL_NAMES, room.walls.normal, distances, strict=True)
        },
        microphones=tuple(
            as_point(estimate.microphone * np.array([1, 1, 1 - 2 * is_upside_down]))
            for estimate in rooms
        ),
        latencies=tuple(recording.latency for recording in recordings),
        array=(),
        speed_of_sound=recordings[0].speed_of_sound,
        notes=("The network has no measure of its error, so every wall is a guess.",),
    )
