"""The TFDS builder."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tqdm import tqdm

from data_builders.configs import FORMAT_VERSION, SPLITS, DataConfig
from data_builders.generation import (
    RIR_DTYPE,
    Example,
    describe_fields,
    describe_simulator,
    generate_examples,
)

Shard = Callable[[], Iterator[tuple[int, Example]]]

SHARD_ROOMS = 1000  # TFDS holds one shard in memory
LOG_SECONDS = 15  # between updates of a progress bar that goes to a file


# Not a `GeneratorBasedBuilder`: past 1 GB its shuffler needs TensorFlow, even if turned off.
class RgiRooms(tfds.core.ShardBasedBuilder):
    """Impulse responses between an array and one microphone, with their rooms."""

    VERSION = tfds.core.Version("1.0.0")
    SUPPORTED_VERSIONS = [tfds.core.Version(f"{FORMAT_VERSION}.0.0")]  # noqa: RUF012

    def __init__(self, data_config: DataConfig, data_dir: Path) -> None:
        self.data_config = data_config
        config = tfds.core.BuilderConfig(name=data_config.name)
        super().__init__(
            config=config,
            data_dir=data_dir,
            file_format="array_record",
            version=f"{data_config.format_version}.0.0",
        )

    def _info(self) -> tfds.core.DatasetInfo:
        shapes = describe_fields(self.data_config)
        # As bytes, the responses decode several times faster than as lists of numbers.
        rirs = tfds.features.Tensor(
            shape=shapes.pop("rirs"), dtype=RIR_DTYPE, encoding=tfds.features.Encoding.BYTES
        )
        labels = {
            name: tfds.features.Tensor(shape=shape, dtype=np.float32)
            for name, shape in shapes.items()
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict({"rirs": rirs, **labels}),
            metadata=tfds.core.MetadataDict(
                self.data_config.to_metadata(), simulator=describe_simulator(self.data_config)
            ),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Shard]]:
        """Return iterators that share one stream per split, since TFDS writes shards in order."""
        shards: dict[str, list[Shard]] = {}
        for split, count in zip(SPLITS, self.data_config.rooms, strict=True):
            stream = self._with_progress(split, count)
            full_shards: list[Shard] = [partial(islice, stream, SHARD_ROOMS)] * (
                (count - 1) // SHARD_ROOMS
            )
            shards[split] = [*full_shards, partial(islice, stream, None)]
        return shards

    def _with_progress(self, split: str, count: int) -> Iterator[tuple[int, Example]]:
        yield from tqdm(
            enumerate(generate_examples(self.data_config, split)),
            desc=f"Simulating {self.data_config.name}, {split}",
            total=count,
            unit=" rooms",
            mininterval=1 if sys.stderr.isatty() else LOG_SECONDS,
        )
