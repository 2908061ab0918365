"""Simulation of a split's examples."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from itertools import islice
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from data_builders import reference
from data_builders.configs import SPLITS, DataConfig
from data_builders.rooms import CHUNK_SIZE, draw_chunk
from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax._runtime.workers import map_in_workers
from rgi_jax.geometry import AnyRoom, Room
from rgi_jax.simulation import sample_rooms, simulate_example, simulate_recording

Example = dict[str, np.ndarray]

CHUNKS_PER_WORKER = 10  # starting a process costs about as much as simulating these
RIR_DTYPE = np.float16  # rounding error is 66 dB below each sample; halves the I/O


def describe_simulator(config: DataConfig) -> dict[str, Any]:
    """Return the simulator's name, version and settings, and the version of JAX."""
    package = {"name": "rgi_jax", "version": version("rgi-jax")}
    return (reference.describe_settings() if _is_reference(config) else package) | {
        "jax": jax.__version__
    }


def describe_fields(config: DataConfig) -> dict[str, tuple[int, ...]]:
    """Return the shape of each field of an example."""
    rooms = jax.eval_shape(partial(sample_rooms, count=1, prior=config.prior), jax.random.key(0))
    shapes = {name: field.shape[1:] for name, field in rooms._asdict().items()}
    shapes["rirs"] = config.any_array.channels, config.samples
    if config.format_version > 1:
        shapes["rirs"] = config.microphone_positions, *shapes["rirs"]
        shapes["microphones"] = config.microphone_positions, 3
    return shapes


def generate_examples(config: DataConfig, split: str) -> Iterator[Example]:
    """Yield the examples of `split` in order. Ideal responses are simulated in worker processes."""
    count = config.rooms[SPLITS.index(split)]
    chunk_count = -(-count // CHUNK_SIZE)
    room_chunks = (draw_chunk(config, split, chunk) for chunk in range(chunk_count))
    if config.format_version > 1:
        yield from islice(_simulate_positions(config, room_chunks), count)
        return
    if config.effects:
        batches: Iterator[Example] = (
            _simulate_with_effects(config, *chunk_data) for chunk_data in room_chunks
        )
    else:
        batches = map_in_workers(
            partial(_simulate_ideal, config),
            # Unlike the effects, an ideal response does not depend on the rest of its chunk.
            (
                Room(*(field[: count - index * CHUNK_SIZE] for field in rooms))
                for index, (rooms, _) in enumerate(room_chunks)
            ),
            chunk_count,
            count_usable_cores(),
            items_per_process=CHUNKS_PER_WORKER,
            max_threads=1,  # pyroomacoustics' settings are global
        )
    for index, batch in enumerate(batches):
        for row in range(min(CHUNK_SIZE, count - index * CHUNK_SIZE)):
            yield {name: values[row] for name, values in batch.items()}


def _is_reference(config: DataConfig) -> bool:
    return not config.effects and config.format_version == 1


def _simulate_positions(
    config: DataConfig, chunks: Iterator[tuple[AnyRoom, PRNGKeyArray]]
) -> Iterator[Example]:
    for rooms, chunk_key in chunks:
        for index, key in enumerate(jax.random.split(chunk_key, CHUNK_SIZE)):
            simulated = simulate_example(
                key,
                config.any_array,
                config.fs,
                effects=config.effects,
                prior=config.prior,
                room=rooms.take(index),
                positions=config.microphone_positions,
                order=config.order,
                duration=config.samples / config.fs,
                cutoff_hz=config.cutoff_hz,
            )
            microphones = np.asarray(simulated.microphones, np.float32)
            yield _pack_batch(rooms.take(index), simulated.rirs) | {"microphones": microphones}


def _simulate_ideal(config: DataConfig, rooms: Room) -> Example:
    simulate_room = partial(
        reference.simulate_responses,
        fs=config.fs,
        array=config.linear_array,
        samples=config.samples,
        order=config.order,
        cutoff_hz=config.cutoff_hz,
    )
    return _pack_batch(rooms, [simulate_room(Room(*fields)) for fields in zip(*rooms, strict=True)])


def _simulate_with_effects(config: DataConfig, rooms: Room, key: PRNGKeyArray) -> Example:
    assert config.effects
    rirs = simulate_recording(
        key,
        rooms,
        config.fs,
        config.linear_array,
        config.effects,
        order=config.order,
        duration=config.samples / config.fs,
        cutoff_hz=config.cutoff_hz,
    )
    return _pack_batch(rooms, rirs)


def _pack_batch(rooms: AnyRoom, rirs: Any) -> Example:
    labels = {name: np.asarray(field, np.float32) for name, field in rooms._asdict().items()}
    return {"rirs": np.asarray(rirs, RIR_DTYPE), **labels}
