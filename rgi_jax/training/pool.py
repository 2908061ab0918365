"""Batches for the cost-volume network, from a pool of examples that is filled shard by shard."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from rgi_jax.errors import InputError
from rgi_jax.geometry.scene import Scene
from rgi_jax.io.writers.atomic import write_atomically
from rgi_jax.signal.observation import Observation, Setup
from rgi_jax.signal.peaks import Peaks
from rgi_jax.simulation.mixture.layouts import POSITION_COUNT
from rgi_jax.training import devices
from rgi_jax.training.config import TrainConfig
from rgi_jax.training.examples import Example
from rgi_jax.training.source import iterate_padded_indices

GROWTH_FRACTION = 0.7  # of the steps, during which new rooms are added
GROWTH_EXPONENT = 0.75  # below 1, so that the first rooms are not repeated too often
RECENCY = 0.6  # the exponent that favours new rooms, which earlier steps could not use


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Examples, a seed for each, and the number of positions that the network is given."""

    examples: Example
    seeds: Any  # JAX rebuilds a pytree with placeholders, which a shape check would reject
    position_count: int = field(metadata={"static": True})


class PoolSource:
    """Batches from a pool of rooms that grows with the step, so that training starts at once."""

    def __init__(
        self,
        config: TrainConfig,
        validation_shards: Iterable[Example],
        iterate_shards: Callable[[], Iterator[Example]],
        shard_count: int,
        max_shard_size: int,
    ) -> None:
        """Read `validation_shards` now, and the training rooms from `iterate_shards` when needed.

        Raises:
            InputError: If there is no validation room.
        """
        self._config, self._iterate_shards = config, iterate_shards
        self._shard_count, self._capacity = shard_count, shard_count * max_shard_size
        self._validation = join_examples(validation_shards)
        if not len(self._validation.has_moved):
            raise InputError("preprocessing rejected every validation room.")

    def iterate_training(self, first_step: int) -> Iterator[Batch]:
        """Yield batches indefinitely. Each depends only on the seed and its step."""
        config, shard_count, shards = self._config, self._shard_count, self._iterate_shards()
        pool = jax.tree.map(
            lambda leaf: np.zeros((self._capacity, *leaf.shape[1:]), leaf.dtype), self._validation
        )
        can_fuse = self._validation.observations.setup.is_valid[:, 1:].any()
        fused_every = config.mixture.fused_every * can_fuse
        loaded = count = 0
        for step in range(first_step, 2**62):
            fraction = ((step + 1) / (GROWTH_FRACTION * config.steps)) ** GROWTH_EXPONENT
            while loaded < shard_count and (not count or loaded < shard_count * fraction):
                shard = next(shards)
                for target, leaf in zip(*map(jax.tree.leaves, (pool, shard)), strict=True):
                    target[count : count + len(leaf)] = leaf
                loaded, count = loaded + 1, count + len(shard.has_moved)
            if not count:
                raise InputError("preprocessing rejected every training room.")
            is_fused = fused_every > 0 and (step + 1) % fused_every == 0
            size = ceil(config.batch_size / 2) if is_fused else config.batch_size
            rng = np.random.default_rng([config.seed, step])
            rows = (count * rng.random(size) ** (RECENCY if loaded < shard_count else 1)).astype(
                int
            )
            seeds = rng.integers(2**31, size=size)
            yield _create_batch(pool, rows, seeds, POSITION_COUNT if is_fused else 1)

    def iterate_validation(self) -> Iterator[tuple[Batch, Bool[np.ndarray, "batch"]]]:
        """Yield each validation batch, with one position a room, and a mask of its real rows."""
        size = len(devices.pad_batch(np.arange(self._config.batch_size)))
        for rows, is_valid in iterate_padded_indices(len(self._validation.has_moved), size):
            yield _create_batch(self._validation, rows, rows, 1), is_valid


def join_examples(shards: Iterable[Example]) -> Example:
    """Concatenate shards along their axis of rooms."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *shards)


def iterate_cached_shards(
    directory: Path, indices: range, compute_shards: Callable[[list[int]], Iterator[Example]]
) -> Iterator[Example]:
    """Yield shards in order from `directory`, and write those that `compute_shards` must supply."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = {index: directory / f"{index}.npz" for index in indices}
    missing = {index for index, path in paths.items() if not path.exists()}
    computed = compute_shards(sorted(missing))
    for index, path in paths.items():
        if index in missing:
            shard, content = next(computed), io.BytesIO()
            np.savez(content, *jax.tree.leaves(shard))
            write_atomically(path, content.getvalue())
            yield shard
        else:
            yield _load_shard(path)


def _get_example_structure() -> Any:
    def create_placeholder(kind: Any, **values: Any) -> Any:
        return kind(**dict.fromkeys(kind._fields, 0) | values)

    observations = Observation(create_placeholder(Peaks), create_placeholder(Setup))
    return jax.tree.structure(
        create_placeholder(Example, observations=observations, scene=create_placeholder(Scene))
    )


def _load_shard(path: Path) -> Example:
    try:
        with np.load(io.BytesIO(path.read_bytes()), allow_pickle=False) as stored:
            return jax.tree.unflatten(_get_example_structure(), list(stored.values()))
    except Exception as error:  # NumPy and zipfile raise several types for a damaged file
        raise InputError(
            f"the cached shard {path} is damaged ({error}). Delete it to compute it again."
        ) from error


def _create_batch(pool: Example, rows: np.ndarray, seeds: np.ndarray, position_count: int) -> Batch:
    rows, seeds = devices.select_host_rows(rows), devices.select_host_rows(seeds).astype(np.int32)
    batch = Batch(jax.tree.map(lambda leaf: leaf[rows], pool), seeds, position_count)
    return devices.copy_to_devices(batch, devices.get_batch_sharding())
