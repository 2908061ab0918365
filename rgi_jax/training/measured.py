"""The `measured` source: a directory of measurements with ground truth, for fine-tuning."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import WALL_NAMES, AnyArray, LinearArray, Room, SpatialArray
from rgi_jax.io.checks import prefix_errors
from rgi_jax.io.readers.labelled import find_labelled_files
from rgi_jax.io.readers.measurement import read_measurement
from rgi_jax.network.base import RoomNetwork
from rgi_jax.network.trained import measurement_features
from rgi_jax.result import Result
from rgi_jax.training import devices
from rgi_jax.training.config import MeasuredConfig, TrainConfig
from rgi_jax.training.logs import print_status
from rgi_jax.training.source import (
    flip_if_ceiling_nearer,
    iterate_padded_indices,
    iterate_shuffled_indices,
    preprocess_responses,
)


class MeasuredSource:
    """Reads and preprocesses each measurement once, and stores only its features."""

    def __init__(self, config: TrainConfig, model: RoomNetwork) -> None:
        truths, is_validation = split_measurements(config)
        for path, truth in truths.items():
            if not truth.is_plain or truth.element_positions[:, 1:].any():
                raise InputError(
                    f"{path}: a CRNN supports only a line array, six walls and a horizontal "
                    "ceiling. For another array or shape, add --initial cost-volume."
                )
        examples = [_load_example(*labelled, config.measured, model) for labelled in truths.items()]
        self._config = config
        self._examples = jax.tree.map(lambda *fields: np.stack(fields), *examples)
        self._train, self._validation = (
            np.flatnonzero(~is_validation),
            np.flatnonzero(is_validation),
        )

    def iterate_training(self, first_step: int) -> Iterator[Any]:
        size, seed = self._config.batch_size, self._config.seed
        for rows in iterate_shuffled_indices(len(self._train), size, seed, first_step):
            yield self._make_batch(self._train[rows])

    def iterate_validation(self) -> Iterator[tuple[Any, Bool[np.ndarray, "batch"]]]:
        for rows, is_valid in iterate_padded_indices(
            len(self._validation), self._config.batch_size
        ):
            yield self._make_batch(self._validation[rows]), is_valid

    def extract_examples(self, batch: Any) -> tuple[Any, Room]:
        return batch

    def _make_batch(self, rows: np.ndarray) -> Any:
        host_batch = jax.tree.map(
            lambda field: field[devices.select_host_rows(rows)], self._examples
        )
        return devices.copy_to_devices(host_batch, devices.get_batch_sharding())


def split_measurements(
    config: TrainConfig,
) -> tuple[dict[Path, Result], Bool[np.ndarray, "measurements"]]:
    """Return each measurement's ground truth by path, and which are held out for validation."""
    if not config.measured.folder:
        raise InputError("--measured.folder is required: the directory of the measurements.")
    truths = find_labelled_files(Path(config.measured.folder))
    is_validation = _select_validation_rooms(
        list(truths.values()), config.measured.validation_share, config.seed
    )
    print_status(
        f"reading {len(truths)} measurements, {is_validation.sum()} of them for validation"
    )
    return truths, is_validation


def read_labelled_measurement(
    path: Path, truth: Result, config: MeasuredConfig
) -> tuple[Float[np.ndarray, "channels samples"], float, AnyArray]:
    """Return a file's responses, their sample rate, and its array or else its ground truth's."""
    measurement = read_measurement(path, spacing=config.spacing)
    array, elements = measurement.array, truth.element_positions
    if array is None and len(elements):
        array = SpatialArray(elements) if elements[:, 1:].any() else LinearArray(elements[:, 0])
    if array is None:
        raise InputError(
            f"{path}: neither the file nor its ground truth has element positions. "
            "Set --measured.spacing."
        )
    return np.asarray(measurement.rirs), measurement.fs, array


def _select_validation_rooms(
    truths: list[Result], fraction: float, seed: int
) -> Bool[np.ndarray, "measurements"]:
    """Hold out whole rooms if there are several, since positions in one room are correlated."""
    if len(truths) < 2:
        raise InputError(
            f"--measured.folder must have at least 2 measurements, not {len(truths)}: "
            "one is for validation."
        )
    distances = np.array([[truth.walls[name].distance for name in WALL_NAMES] for truth in truths])
    groups = np.unique(distances, axis=0, return_inverse=True)[1].ravel()
    if not groups.any():
        groups = np.arange(len(truths))
    order = np.random.default_rng(seed).permutation(groups.max() + 1)
    return np.isin(groups, order[: np.clip(round(fraction * len(order)), 1, len(order) - 1)])


def _load_example(path: Path, truth: Result, config: MeasuredConfig, model: RoomNetwork) -> Any:
    rirs, fs, array = read_labelled_measurement(path, truth, config)
    with prefix_errors(path):
        if not isinstance(array, LinearArray):
            raise InputError("the elements are not collinear, but a CRNN needs a line array.")
        rirs, fs = preprocess_responses(rirs, fs, array, truth.speed_of_sound)
        features = measurement_features(model, rirs, fs, array, truth.speed_of_sound)
    room = flip_if_ceiling_nearer(Room(*(np.array(field, np.float32) for field in truth.room)))
    return jax.tree.map(lambda field: np.asarray(field)[0], features), room
