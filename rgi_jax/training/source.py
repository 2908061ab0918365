"""The interface of a data source, and the functions that the sources share."""

from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.geometry import (
    CEILING,
    FLOOR,
    SPEED_OF_SOUND,
    VERTICAL_FLIP_PERMUTATION,
    LinearArray,
    Room,
)


@runtime_checkable
class Batches(Protocol):
    """Batches on the devices. Each depends only on the seed and its step, so resuming is exact."""

    def iterate_training(self, first_step: int) -> Iterator[Any]:
        """Yield batches indefinitely, starting with that of `first_step`."""

    def iterate_validation(self) -> Iterator[tuple[Any, Bool[np.ndarray, "batch"]]]:
        """Yield each validation batch, and a mask of the rows that are not padding."""


@runtime_checkable
class Source(Batches, Protocol):
    """Batches for a `RoomNetwork`."""

    def extract_examples(self, batch: Any) -> tuple[Any, Room]:
        """Return the features and the true rooms of `batch`. This runs inside the jitted step."""


def preprocess_responses(
    rirs: Float[np.ndarray, "channels samples"],
    fs: float,
    array: LinearArray,
    speed_of_sound: float = SPEED_OF_SOUND,
) -> tuple[Float[np.ndarray, "channels upsampled"], float]:
    """Return `rirs` preprocessed as in `infer`, and their rate. Dropped channels are zero."""
    from rgi_jax.signal.preprocessing.pipeline import (
        preprocess_recording,  # slow to import, and often unused
    )

    recording = preprocess_recording(rirs, fs, array, speed_of_sound=speed_of_sound)
    preprocessed = np.zeros((array.channels, recording.rirs.shape[1]), np.float32)
    preprocessed[np.abs(array.x - recording.array_x[:, None]).argmin(axis=1)] = recording.rirs
    return preprocessed, recording.fs


def flip_if_ceiling_nearer(room: Room) -> Room:
    """Flip one room vertically if its ceiling is nearer, which a line array cannot detect."""
    if room.distances[FLOOR] <= room.distances[CEILING]:
        return room
    return room._replace(
        distances=room.distances[VERTICAL_FLIP_PERMUTATION],
        microphone=room.microphone * np.array([1, 1, -1], "int8"),
        absorption=room.absorption[VERTICAL_FLIP_PERMUTATION],
    )


def iterate_shuffled_indices(
    count: int, batch_size: int, seed: int, first_step: int
) -> Iterator[Int[np.ndarray, "batch"]]:
    """Yield batches of indices below `count` from `first_step` on, reshuffled in each epoch."""
    epoch, skipped = divmod(first_step * batch_size, count)
    queue = np.zeros(0, int)
    while True:
        order = np.random.default_rng([seed, epoch]).permutation(count)
        queue = np.append(queue, order[skipped:])
        epoch, skipped = epoch + 1, 0
        while len(queue) >= batch_size:
            yield queue[:batch_size]
            queue = queue[batch_size:]


def iterate_padded_indices(
    count: int, batch_size: int
) -> Iterator[tuple[Int[np.ndarray, "batch"], Bool[np.ndarray, "batch"]]]:
    """Yield one epoch of indices in full batches, each with a mask that is false for padding."""
    for first in range(0, count, batch_size):
        rows = np.arange(first, first + batch_size)
        yield rows % count, rows < count
