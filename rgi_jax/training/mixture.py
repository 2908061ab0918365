"""The `mixture` source: simulated rooms as peaks, in shards that are cached on disk.

Rendering and peak finding run on the device, and preprocessing on the CPUs.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Int

from rgi_jax._runtime.batches import is_accelerator_backend
from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax._runtime.rows import map_rows
from rgi_jax._runtime.workers import map_in_processes, prefetch_items
from rgi_jax.errors import InputError
from rgi_jax.geometry import Array
from rgi_jax.io.readers.elements import read_elements
from rgi_jax.signal.beamforming import BeamInput
from rgi_jax.signal.observation import Observation, Setup
from rgi_jax.signal.peaks import Peaks, find_peaks
from rgi_jax.simulation.mixture.arrays import MAX_CHANNELS, Elements, align_elements
from rgi_jax.simulation.mixture.conditions import Conditions
from rgi_jax.simulation.mixture.layouts import Layout
from rgi_jax.simulation.mixture.recordings import simulate_layout
from rgi_jax.training.config import TrainConfig
from rgi_jax.training.examples import (
    PEAKS_VERSION,
    Example,
    assemble_examples,
    preprocess_rooms,
    sample_rooms,
)
from rgi_jax.training.pool import PoolSource, iterate_cached_shards

MIXTURE_VERSION = 2  # part of the cache's name; raise it when the mixture changes
LINE_PERIOD = (True, False, True, True, False)  # whether consecutive shards have line arrays
PREFETCHED_SHARDS = 512  # enough to keep simulating while the training step compiles
RESERVED_CORES = 3  # for the threads that train, render and find peaks


def open_mixture_source(config: TrainConfig, data_directory: Path) -> PoolSource:
    """Open the cache in `data_directory`, and simulate or load the validation rooms.

    Raises:
        InputError: If `config.mixture.elements` cannot be read or has too many elements.
    """
    mixture, size = config.mixture, config.mixture.shard_size
    elements = _read_array(mixture.elements) if mixture.elements else None
    key = MIXTURE_VERSION, PEAKS_VERSION, config.seed, size, np.asarray(elements).tolist()
    iterate_shards = partial(
        iterate_cached_shards,
        data_directory / f"mixture-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}",
        compute_shards=partial(simulate_shards, config.seed, size=size, elements=elements),
    )
    first, count = math.ceil(mixture.validation_rooms / size), math.ceil(mixture.rooms / size)
    training_shards = partial(iterate_shards, range(first, first + count))
    return PoolSource(config, iterate_shards(range(first)), training_shards, count, size)


def simulate_shards(
    seed: int, indices: list[int], size: int, elements: Elements | None = None
) -> Iterator[Example]:
    """Return the shards `indices` of the stream `seed`, without the rejected rooms.

    Args:
        seed: Of the stream.
        indices: The shards to simulate.
        size: The number of rooms that are simulated for a shard.
        elements: One array for all rooms, instead of random ones.
    """
    truths: dict[int, tuple] = {}

    def render_shard(index: int) -> tuple:
        arrays, layouts, conditions = sample_rooms(
            (seed, index), size, LINE_PERIOD[index % len(LINE_PERIOD)], elements
        )
        device_seed = np.random.default_rng([seed, index, 1]).integers(2**31, dtype=np.int32)
        rirs, reflectors = jax.device_get(_simulate_layouts(device_seed, layouts, conditions))
        truths[index] = layouts, conditions, reflectors
        return (seed, index, 2), arrays, rirs

    def assemble_shard(index: int, preprocessed: tuple[BeamInput, Setup]) -> Example:
        beam_inputs, setups = preprocessed
        peaks = jax.device_get(_find_shard_peaks(beam_inputs))
        layouts, conditions, reflectors = truths.pop(index)
        shard = assemble_examples(layouts, conditions, reflectors, Observation(peaks, setups))
        is_usable = shard.observations.setup.is_valid[:, 0]
        for leaf in jax.tree.leaves(shard):
            is_usable = is_usable & np.isfinite(leaf).reshape(size, -1).all(axis=1)
        return jax.tree.map(partial(np.compress, is_usable, axis=0), shard)

    rendered = map(render_shard, indices)
    process_count = min(count_usable_cores() - RESERVED_CORES, len(indices))
    # On a CPU the cores are busy with the other stages, so more workers would gain nothing.
    if not is_accelerator_backend() or process_count < 1:
        return map(assemble_shard, indices, map(_preprocess_shard, rendered))
    preprocessed = map_in_processes(
        _preprocess_shard, prefetch_items(rendered, len(indices), 2), process_count
    )
    return prefetch_items(
        map(assemble_shard, indices, preprocessed), len(indices), PREFETCHED_SHARDS
    )


def _preprocess_shard(arguments: tuple) -> tuple[BeamInput, Setup]:
    return preprocess_rooms(*arguments)


@jax.jit
def _simulate_layouts(
    seed: Int[Array, ""], layouts: Layout, conditions: Conditions
) -> tuple[Array, Array]:
    keys = jax.random.split(jax.random.key(seed), len(layouts.elements))
    with jax.default_matmul_precision("highest"):
        return map_rows(simulate_layout, keys, layouts, conditions)


@jax.jit
def _find_shard_peaks(beam_inputs: BeamInput) -> Peaks:
    return map_rows(find_peaks, beam_inputs)


def _read_array(path: str) -> Elements:
    elements = np.asarray(read_elements(path).elements)
    if len(elements) > MAX_CHANNELS:
        raise InputError(
            f"{path} lists {len(elements)} elements, but the mixture "
            f"simulates at most {MAX_CHANNELS}."
        )
    return align_elements(elements)
