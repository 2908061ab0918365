"""The reader of data sets that `data_builders.prepare` builds, for training and evaluation."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray, AnyRoom, LinearArray, PolygonRoom, Room, SpatialArray
from rgi_jax.io.paths import resolve_local_path
from rgi_jax.network.base import RoomNetwork
from rgi_jax.network.maps import compute_max_bandwidth, resample
from rgi_jax.training import devices
from rgi_jax.training.config import TrainConfig
from rgi_jax.training.source import (
    flip_if_ceiling_nearer,
    iterate_padded_indices,
    preprocess_responses,
)

FORMAT_VERSION = 2  # the newest supported version
PREFETCHED_BATCHES = 4
READER_THREADS = 2  # decoding holds the GIL, so more threads do not help


class Split:
    """A lazily read sequence of `(rirs, room)`: one split of a data set.

    Attributes:
        fs: The sample rate, in hertz.
        array: The element positions.
        position_count: The microphone positions in each room. Indexing gives the first.
        directory, metadata: Of the data set.
        ideal: Whether the responses have no device effects.
    """

    def __init__(self, folder: str | os.PathLike, split: str) -> None:
        """Open a split.

        Args:
            folder: The data set's directory, or an ancestor that contains no other data set.
            split: "train", "validation" or "test".

        Raises:
            InputError: If `folder` does not have exactly one readable data set with `split`.
        """
        directory = _find_dataset(resolve_local_path(folder))
        try:
            metadata = json.loads((directory / "metadata.json").read_bytes())
            is_newer = metadata["format_version"] > FORMAT_VERSION
            if not is_newer:
                self.fs, self.metadata = metadata["fs"], metadata
                self.position_count = metadata.get("microphone_positions", 1)
                self.array: AnyArray = (
                    SpatialArray(np.array(metadata["elements"]))
                    if metadata.get("elements")
                    else LinearArray(np.array(metadata["array"]))
                )
                self.ideal = metadata["effects"] is None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{directory} is not a data set of rooms ({error!r}).") from error
        if is_newer:
            raise InputError(f"{directory} has a newer format than this rgi_jax reads. Upgrade it.")
        import tensorflow_datasets as tfds

        builder = tfds.builder_from_directory(directory)
        if split not in builder.info.splits:
            raise InputError(f"there is no split {split!r}, only {', '.join(builder.info.splits)}.")
        self.directory, self._records = directory, builder.as_data_source(split)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> tuple[Float[np.ndarray, "channels samples"], Any]:
        rirs, room, _ = self.read_positions(index)
        return rirs[0], room

    def read_positions(
        self, index: int
    ) -> tuple[
        Float[np.ndarray, "positions channels samples"], AnyRoom, Float[np.ndarray, "positions 3"]
    ]:
        """Return a room's responses at every position, the room, and those positions."""
        index = range(len(self))[index]
        try:
            record = self._records[index]
        except (RuntimeError, OSError, ValueError) as error:
            raise InputError(f"{self.directory} is damaged: remove it to rebuild it.") from error
        rirs = record["rirs"].astype(np.float32)
        if "corners" in record:
            room: AnyRoom = PolygonRoom(
                *(np.asarray(record[name]) for name in PolygonRoom._fields)
            ).unpadded()
        else:
            room = Room(*(record[name] for name in Room._fields))
        microphones = record.get("microphones", record["microphone"][None])
        return rirs.reshape(-1, *rirs.shape[-2:]), room, microphones

    def __iter__(self) -> Iterator[tuple[Float[np.ndarray, "channels samples"], Any]]:
        return map(self.__getitem__, range(len(self)))


def _find_dataset(path: Path) -> Path:
    patterns = ("*/" * depth + "dataset_info.json" for depth in range(4))
    directories = [info.parent for pattern in patterns for info in sorted(path.glob(pattern))]
    directories = [
        directory for directory in directories if not directory.name.startswith("incomplete.")
    ]
    if not directories:
        raise InputError(f"{path} holds no finished data set.")
    if len(directories) > 1:
        raise InputError(
            f"{path} holds several data sets; name one: {', '.join(map(str, directories))}."
        )
    return directories[0]


class DatasetSource:
    """Each host prefetches its rows of each batch. The jitted step computes the features."""

    def __init__(
        self, config: TrainConfig, model: RoomNetwork, directory: str | os.PathLike
    ) -> None:
        self._config, self._model = config, model
        self._train, self._validation = Split(directory, "train"), Split(directory, "validation")
        shapes = self._train.metadata["prior"].get("shapes", ["box"])
        if not isinstance(self._train.array, LinearArray) or shapes != ["box"]:
            raise InputError(
                f"{directory} has rooms or an array that a CRNN cannot represent: it needs six "
                "walls and a line. Use --preset cost-volume."
            )
        self._array = self._train.array

    def iterate_training(self, first_step: int) -> Iterator[Any]:
        import grain

        order = grain.MapDataset.range(len(self._train)).shuffle(self._config.seed).repeat()
        batches = order.batch(self._config.batch_size)[first_step:]
        return self._read_batches(self._train, batches.map(devices.select_host_rows))

    def iterate_validation(self) -> Iterator[tuple[Any, Bool[np.ndarray, "batch"]]]:
        import grain

        rows, is_valid = zip(
            *iterate_padded_indices(len(self._validation), self._config.batch_size), strict=True
        )
        host_indices = grain.MapDataset.source([devices.select_host_rows(batch) for batch in rows])
        return zip(self._read_batches(self._validation, host_indices), is_valid, strict=True)

    def extract_examples(self, batch: Any) -> tuple[Any, Room]:
        rirs, rooms = batch
        model, split = self._model, self._train
        fs = split.fs if split.ideal else model.rate

        def compute_features(rirs: jax.Array) -> Any:
            rirs = jnp.asarray(resample(rirs, fs, model.rate))
            return model.features(
                rirs, model.rate, self._array, compute_max_bandwidth(self._array.x)
            )

        return devices.map_over_shards(compute_features)(rirs), rooms

    def _read_batches(self, split: Split, index_batches: Any) -> Iterator[Any]:
        import grain

        def load_batch(rows: np.ndarray) -> Any:
            examples = [self._load_example(split, int(row)) for row in rows]
            return jax.tree.map(lambda *fields: np.stack(fields), *examples)

        read_options = grain.ReadOptions(
            num_threads=READER_THREADS, prefetch_buffer_size=PREFETCHED_BATCHES
        )
        with closing(iter(index_batches.map(load_batch).to_iter_dataset(read_options))) as batches:
            for batch in batches:
                yield devices.copy_to_devices(batch, devices.get_batch_sharding())

    def _load_example(self, split: Split, row: int) -> tuple[np.ndarray, Room]:
        """Preprocess non-ideal responses as `infer` does; keep them raw if that is rejected."""
        rirs, room = split[row]
        room = flip_if_ceiling_nearer(room)
        if split.ideal:
            return rirs, room
        fs = split.fs
        with suppress(InputError):
            rirs, fs = preprocess_responses(rirs, fs, self._array)
        return np.asarray(resample(rirs, fs, self._model.rate), np.float32), room
