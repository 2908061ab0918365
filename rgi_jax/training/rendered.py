"""The `rendered` source: fixed rooms whose responses are simulated in each step, without TFDS."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from rgi_jax.errors import InputError
from rgi_jax.geometry import LinearArray, Room, check_room
from rgi_jax.network.base import RoomNetwork
from rgi_jax.network.maps import compute_max_bandwidth
from rgi_jax.simulation import simulate
from rgi_jax.simulation.rendering import PAPER_CUTOFF_HZ
from rgi_jax.training import devices
from rgi_jax.training.config import TrainConfig
from rgi_jax.training.source import iterate_padded_indices, iterate_shuffled_indices

GAIN_STD_DB = 0.4  # the channel gain error that preprocessing adds to ideal responses


class RoomSet(NamedTuple):
    """The rooms of the `rendered` source.

    Attributes:
        train: The training rooms, with one batch axis.
        validation: The validation rooms, with one batch axis.
        array: The element positions.
        order: The maximum reflection order.
    """

    train: Room
    validation: Room
    array: LinearArray
    order: int = 5


class RenderedSource:
    """Stores only the rooms. In training, each step applies a random gain to each channel."""

    def __init__(self, config: TrainConfig, model: RoomNetwork, rooms: RoomSet) -> None:
        for batch in (rooms.train, rooms.validation):
            if (
                not isinstance(batch, Room)
                or len(batch.batch_shape) != 1
                or not batch.batch_shape[0]
            ):
                raise InputError(
                    "RoomSet.train and RoomSet.validation must be non-empty Rooms with one batch "
                    f"axis, not a {type(batch).__name__} of shape "
                    f"{getattr(batch, 'batch_shape', None)}."
                )
            check_room(batch, rooms.array.elements)
        self._config, self._model, self._rooms = config, model, jax.device_get(rooms)

    def iterate_training(self, first_step: int) -> Iterator[Any]:
        rooms, size, seed = self._rooms.train, self._config.batch_size, self._config.seed
        index_batches = iterate_shuffled_indices(len(rooms.distances), size, seed, first_step)
        for step, rows in enumerate(index_batches, first_step):
            rng = np.random.default_rng([seed, step, size])
            yield self._make_batch(rooms, rows, rng.normal(0, GAIN_STD_DB, (size, self._channels)))

    def iterate_validation(self) -> Iterator[tuple[Any, Bool[np.ndarray, "batch"]]]:
        rooms, size = self._rooms.validation, self._config.batch_size
        for rows, is_valid in iterate_padded_indices(len(rooms.distances), size):
            yield self._make_batch(rooms, rows, np.zeros((size, self._channels))), is_valid

    def extract_examples(self, batch: Any) -> tuple[Any, Room]:
        model, array = self._model, self._rooms.array

        def compute_features(rooms: Room, gains_db: jax.Array) -> Any:
            rirs = simulate(
                rooms,
                model.rate,
                array,
                order=self._rooms.order,
                duration=model.duration,
                cutoff_hz=PAPER_CUTOFF_HZ,
            )
            rirs *= jnp.power(10, gains_db[..., None] / 20)
            return model.features(rirs, model.rate, array, compute_max_bandwidth(array.x))

        return devices.map_over_shards(compute_features)(*batch), batch[0]

    @property
    def _channels(self) -> int:
        return self._rooms.array.channels

    def _make_batch(self, rooms: Room, rows: np.ndarray, gains_db: np.ndarray) -> Any:
        batch = Room(*(field[rows] for field in rooms)), gains_db
        host_batch = jax.tree.map(
            lambda field: devices.select_host_rows(field).astype(np.float32), batch
        )
        return devices.copy_to_devices(host_batch, devices.get_batch_sharding())
