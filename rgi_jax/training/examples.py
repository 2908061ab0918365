"""Training examples for the cost-volume network: simulated rooms after the real preprocessing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, Array, SpatialArray
from rgi_jax.geometry.scene import Scene
from rgi_jax.signal.beamforming import BeamInput, prepare_beam_input
from rgi_jax.signal.observation import Observation, Setup, describe_setup
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from rgi_jax.simulation.mixture.arrays import Elements, sample_line, sample_spatial_array
from rgi_jax.simulation.mixture.conditions import Conditions, sample_conditions
from rgi_jax.simulation.mixture.layouts import Layout, sample_layout
from rgi_jax.simulation.mixture.recordings import SAMPLE_COUNT, SAMPLE_RATE

PEAKS_VERSION = 1  # part of a cache's name; raise it when preprocessing or the peaks change
TRUNCATED_FRACTION = 0.25  # of the rooms, whose recordings end early


class Example(NamedTuple):
    """One room, with a leading axis of positions in `observations`.

    Attributes:
        observations: A position that preprocessing rejected is not `is_valid`.
        scene: The truth, in true metres and a level frame.
        reflectors: As `simulate_layout` returns them, or negative if they are unknown.
        has_moved: Whether the array had moved by each recording.
    """

    observations: Observation
    scene: Scene
    reflectors: Float[Array, "*batch positions reflectors 4"]
    has_moved: Array


def stack_trees(trees: Sequence[Any]) -> Any:
    """Stack pytrees of NumPy values along a new leading axis, in single precision."""

    def stack_leaves(*leaves: Any) -> np.ndarray:
        values = np.array(leaves)
        return values.astype(jax.dtypes.canonicalize_dtype(values.dtype))

    return jax.tree.map(stack_leaves, *trees)


def sample_rooms(
    seed: Sequence[int], room_count: int, is_line: bool, elements: Elements | None = None
) -> tuple[list[Elements], Layout, Conditions]:
    """Return the arrays, layouts and conditions of a batch. Four rooms share a random array."""
    rng = np.random.default_rng(seed)
    arrays: list[Elements] = []
    while len(arrays) < room_count:
        sample = sample_line if is_line else sample_spatial_array
        arrays += [sample(rng) if elements is None else elements] * (1 if is_line else 4)
    layouts = [sample_layout(rng, array) for array in arrays[:room_count]]
    conditions = [sample_conditions(rng, layout) for layout in layouts]
    return arrays[:room_count], stack_trees(layouts), stack_trees(conditions)


def preprocess_rooms(
    seed: Sequence[int],
    arrays: Sequence[Elements],
    rirs: Float[np.ndarray, "rooms positions channels samples"],
) -> tuple[BeamInput, Setup]:
    """Preprocess every recording as `infer` does. A rejected one is replaced and marked invalid."""
    rng, results = np.random.default_rng(seed), []
    for elements, recordings in zip(arrays, rirs, strict=True):
        is_truncated = rng.random() < TRUNCATED_FRACTION
        length = int(SAMPLE_COUNT * (rng.uniform(0.45, 1) if is_truncated else 1))
        for samples in recordings:
            results.append(_preprocess_recording(samples[: len(elements), :length], elements))
    counts = [len(result[0].directions) for result in results if result]
    if not counts:
        raise InputError("preprocessing rejected every simulated recording of this array.")
    expected = max(set(counts), key=counts.count)
    results = [
        result if result and len(result[0].directions) == expected else None for result in results
    ]
    beam_input, setup = next(filter(None, results))
    substitute = beam_input, setup._replace(is_valid=np.asarray(False))
    return stack_trees([result or substitute for result in results])


def _preprocess_recording(
    samples: np.ndarray, elements: Elements
) -> tuple[BeamInput, Setup] | None:
    try:
        recording = preprocess_recording(samples, SAMPLE_RATE, SpatialArray(elements))
    except InputError:
        return None
    beam_input = prepare_beam_input(recording)
    return beam_input, describe_setup(recording, float(beam_input.wavelength))


def assemble_examples(
    layouts: Layout, conditions: Conditions, reflectors: np.ndarray, observations: Observation
) -> Example:
    """Join a batch's truth with its observations, whose leading axis is rooms times positions."""
    observations = jax.tree.map(
        lambda leaf: leaf.reshape(*reflectors.shape[:2], *leaf.shape[1:]), observations
    )
    scene = layouts.scene._replace(
        scale_error=SPEED_OF_SOUND / np.asarray(conditions.speed_of_sound) - 1
    )
    return Example(observations, scene, reflectors, np.abs(layouts.array_offsets).sum(axis=-1) > 0)
