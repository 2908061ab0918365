"""A data set's rooms, each determined by the seed, the split and its index."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from data_builders.configs import SPLITS, DataConfig, resolve_config
from rgi_jax.errors import InputError
from rgi_jax.geometry import Room
from rgi_jax.simulation import sample_rooms

if TYPE_CHECKING:
    from rgi_jax.training import RoomSet

CHUNK_SIZE = 50  # rooms per random key; fixed, so that rooms do not depend on a split's size


def draw_chunk(config: DataConfig, split: str, chunk: int) -> tuple[Any, PRNGKeyArray]:
    """Return `CHUNK_SIZE` rooms, and the random key for their effects."""
    split_key = jax.random.fold_in(jax.random.key(config.seed), SPLITS.index(split))
    room_key, effects_key = jax.random.split(jax.random.fold_in(split_key, chunk))
    return jax.device_get(sample_rooms(room_key, CHUNK_SIZE, config.prior)), effects_key


def generate_split_rooms(config: DataConfig, split: str) -> Room:
    """Return the rooms of `split` in order, without responses."""
    count = config.rooms[SPLITS.index(split)]
    chunks = [draw_chunk(config, split, chunk)[0] for chunk in range(-(-count // CHUNK_SIZE))]
    return Room(*(np.concatenate(field)[:count] for field in zip(*chunks, strict=True)))


def build_room_set(config: str | DataConfig) -> "RoomSet":
    """Sample an ideal data set's rooms for the `rendered` source, without building it.

    Args:
        config: A key of `CONFIGS`, or a `DataConfig`.

    Returns:
        The training and validation rooms.

    Raises:
        InputError: If `config` is unknown or has effects.
    """
    from rgi_jax.training import RoomSet  # imports Flax, which the workers do not need

    config = resolve_config(config)
    if config.effects or config.format_version > 1:
        raise InputError(f"{config.name} is not ideal with one line, so it needs --source dataset.")
    train, validation = (generate_split_rooms(config, split) for split in SPLITS[:2])
    return RoomSet(train, validation, config.linear_array, config.order)
