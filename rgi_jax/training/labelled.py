"""Examples for the cost-volume network from recordings with ground truth: data sets and files."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, AnyArray, PolygonRoom
from rgi_jax.geometry.scene import CUT, NOTCH, QUARTER_TURN, SLOT_DIRECTIONS, Scene
from rgi_jax.io.checks import prefix_errors
from rgi_jax.signal.observation import choose_azimuth, extract_observation
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from rgi_jax.simulation.mixture.layouts import POSITION_COUNT
from rgi_jax.simulation.mixture.recordings import REFLECTOR_COUNT
from rgi_jax.training.config import TrainConfig
from rgi_jax.training.dataset import Split
from rgi_jax.training.examples import PEAKS_VERSION, Example, stack_trees
from rgi_jax.training.measured import read_labelled_measurement, split_measurements
from rgi_jax.training.pool import PoolSource, iterate_cached_shards

UNLABELLED = -1.0  # the kind of a reflector, where the furniture is unknown


class LabelledRoom(NamedTuple):
    """The recordings of one room at each position, and the truth about them."""

    rirs: Float[np.ndarray, "positions channels samples"]
    fs: float
    array: AnyArray
    room: PolygonRoom
    microphones: Float[np.ndarray, "positions 3"]
    speed_of_sound: float = SPEED_OF_SOUND


def open_dataset_source(config: TrainConfig, directory: Path) -> PoolSource:
    """Return batches of a data set. Its peaks are cached beside it."""
    size = config.mixture.shard_size

    def iterate_shards(split: Split, name: str, room_count: int) -> Iterator[Example]:
        def compute_shards(indices: list[int]) -> Iterator[Example]:
            for index in indices:
                rows = range(len(split))[index * size : (index + 1) * size]
                yield _stack_usable_rooms([_read_room(split, row) for row in rows])

        key = repr((PEAKS_VERSION, size, split.metadata)).encode()
        cache = split.directory.parent / f"peaks-{hashlib.sha256(key).hexdigest()[:12]}" / name
        return iterate_cached_shards(cache, range(math.ceil(room_count / size)), compute_shards)

    training, validation = Split(directory, "train"), Split(directory, "validation")
    validation_count = min(len(validation), config.mixture.validation_rooms)
    return PoolSource(
        config,
        iterate_shards(validation, "validation", validation_count),
        partial(iterate_shards, training, "train", len(training)),
        math.ceil(len(training) / size),
        size * math.ceil(training.position_count / POSITION_COUNT),
    )


def open_measured_source(config: TrainConfig) -> PoolSource:
    """Return batches of the measurements in `config.measured.folder`."""
    truths, is_validation = split_measurements(config)
    examples = []
    for path, truth in truths.items():
        rirs, fs, array = read_labelled_measurement(path, truth, config.measured)
        microphones = np.array(truth.microphones[:1])
        labelled = LabelledRoom(
            rirs[None], fs, array, truth.room.polygon, microphones, truth.speed_of_sound
        )
        with prefix_errors(path):
            examples += create_examples(labelled)
    stacked = stack_trees(examples)
    training, validation = (
        jax.tree.map(partial(np.compress, mask, axis=0), stacked)
        for mask in (~is_validation, is_validation)
    )
    return PoolSource(config, [validation], lambda: iter([training]), 1, len(examples))


def create_examples(labelled: LabelledRoom) -> list[Example]:
    """Return one example for each `POSITION_COUNT` positions, the last with padding.

    Raises:
        InputError: If a recording is unusable, or the network cannot represent the floor plan.
    """
    rirs, fs, array, room, microphones, speed = labelled
    recordings = [preprocess_recording(item, fs, array, speed_of_sound=speed) for item in rirs]
    azimuth = choose_azimuth(recordings[0])
    observations = stack_trees([extract_observation(item, azimuth) for item in recordings])
    scene = convert_to_scene(room, microphones, azimuth, bool(observations.setup.has_azimuth[0]))
    examples = []
    for first in range(0, len(recordings), POSITION_COUNT):
        rows = first + np.arange(POSITION_COUNT)
        select_rows = partial(np.take, indices=rows, axis=0, mode="clip")
        peaks, setup = jax.tree.map(select_rows, observations)
        examples.append(
            Example(
                observations._make((peaks, setup._replace(is_valid=rows < len(recordings)))),
                scene._replace(sources=select_rows(scene.sources)),
                np.full((POSITION_COUNT, REFLECTOR_COUNT, 4), UNLABELLED),
                np.zeros(POSITION_COUNT, bool),
            )
        )
    return examples


def convert_to_scene(
    room: PolygonRoom,
    microphones: Float[np.ndarray, "positions 3"],
    azimuth: float,
    has_azimuth: bool,
) -> Scene:
    """Assign the walls of a room to the slots of a scene whose x axis is at `azimuth` radians.

    Without `has_azimuth`, a room whose first microphone is behind the array is mirrored.

    Raises:
        InputError: If the plan is not a quadrilateral with notched or cut corners.
    """
    room, (cosine, sine) = room.unpadded(), (np.cos(azimuth), np.sin(azimuth))
    transform = np.array([[cosine, -sine, 0], [sine, cosine, 0], [0, 0, 1]])
    order = np.arange(len(room.corners))
    if not has_azimuth and (microphones[0] @ transform)[1] < 0:
        transform, order = transform * [1, -1, 1], order[::-1]
    normals, distances = np.asarray(room.walls.normal) @ transform, np.asarray(room.walls.distance)
    angles = np.arctan2(-normals[order, 0], normals[order, 1])  # 0 for the back wall
    lengths = np.linalg.norm(room.edges, axis=1)[order]
    yaw = np.angle(lengths @ np.exp(4j * angles)) / 4
    # In each direction, the outer wall is the one that is nearest to square and furthest away.
    alignments = np.cos(angles - yaw - QUARTER_TURN * np.arange(4)[:, None])
    outer = (alignments + 0.01 * distances[order]).argmax(axis=1)
    gaps = (np.roll(outer, -1) - outer) % len(order)
    if gaps.sum() != len(order) or not set(gaps) <= {1, 2, 3}:
        raise InputError(
            f"the network cannot represent this floor plan of {len(order)} walls: it needs four "
            "outer walls, with at most a notch or a cut at each corner."
        )
    slots = np.append(order[outer], len(order) + np.arange(2))[SLOT_DIRECTIONS]
    for corner, gap in enumerate(gaps):
        faces = order[(outer[corner] + np.arange(1, gap)) % len(order)]
        slots[6 + 2 * corner :][: len(faces)] = faces[::-1]
    corner_types = np.select([gaps == 2, gaps == 3], [CUT, NOTCH])
    yaw += np.angle(np.exp(4j * (angles[outer] - yaw)).sum()) / 4  # without the cut corners
    rotation, sources = np.array([yaw, 0, 0]), microphones @ transform
    return Scene(normals[slots], distances[slots], corner_types, rotation, np.zeros(()), sources)


def _read_room(split: Split, row: int) -> LabelledRoom:
    rirs, room, microphones = split.read_positions(row)
    return LabelledRoom(rirs, split.fs, split.array, room.polygon, microphones)


def _stack_usable_rooms(rooms: Sequence[LabelledRoom]) -> Example:
    """Stack the examples of those rooms that `infer` would accept."""
    examples, errors = [], []
    for room in rooms:
        try:
            examples += create_examples(room)
        except InputError as error:
            errors.append(error)
    if not examples:
        raise InputError(f"{len(rooms)} rooms in a row of the data set are unusable: {errors[0]}")
    return stack_trees(examples)
