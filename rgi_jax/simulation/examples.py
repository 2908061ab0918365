"""One simulated room with its responses and its ground truth."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from rgi_jax.geometry import AnyArray, AnyRoom, PolygonRoom, require_static
from rgi_jax.simulation.recording import Effects, simulate_recording
from rgi_jax.simulation.rendering import PAPER_CUTOFF_HZ
from rgi_jax.simulation.room_sampling import (
    PAPER_PRIOR,
    RoomPrior,
    sample_microphones,
    sample_rooms,
)
from rgi_jax.simulation.simulator import simulate
from rgi_jax.simulation.uniform_ranges import draw_uniform
from rgi_jax.simulation.validation import validate_rooms


class Simulated(NamedTuple):
    """A room without padding, and the microphone, latency and responses of each position."""

    room: AnyRoom
    microphones: Float[np.ndarray, "positions 3"]
    latencies: Float[np.ndarray, "positions"]
    rirs: Float[np.ndarray, "positions channels samples"]


def simulate_example(
    key: PRNGKeyArray,
    array: AnyArray,
    fs: float,
    *,
    effects: Effects | None = None,
    prior: RoomPrior | None = None,
    room: AnyRoom | None = None,
    positions: int = 1,
    **options: Any,
) -> Simulated:
    """Simulate one room, and return its responses with the ground truth as NumPy arrays.

    Args:
        key: The random key.
        array: The array.
        fs: The sample rate, in hertz.
        effects: Passed to `simulate_recording`. By default the responses are ideal.
        prior: The distribution of the room; by default the paper's. It is enlarged if `array`
            does not fit.
        room: A room to use instead of sampling one.
        positions: The number of microphone positions.
        **options: Passed to `simulate` or `simulate_recording`.

    Returns:
        The room, and each position's microphone, latency and responses.

    Raises:
        InputError: If the room or an option is invalid or traced, or no room satisfies `prior`.
    """
    remedy = "Use sample_rooms with simulate or simulate_recording, which can be traced."
    require_static("simulate_example", remedy, key=key, array=array, room=room, options=options)
    room_key, effects_key = jax.random.split(key)
    microphone_key, latency_key = jax.random.split(jax.random.fold_in(room_key, 1))
    if prior is None or not prior.can_contain(array):
        prior = (prior or PAPER_PRIOR).holding(array)
    if room is None:
        room = jax.device_get(sample_rooms(room_key, 1, prior)).take(0)
    room = validate_rooms(room, array)
    microphones = np.asarray(room.microphone)[None]
    if positions != 1:
        microphones = np.vstack(
            [microphones, sample_microphones(microphone_key, room, positions, prior)[1:]]
        )

    if effects is None:
        latencies, options = np.zeros(positions), {"cutoff_hz": PAPER_CUTOFF_HZ} | options
        rirs = simulate(room._replace(microphone=microphones), fs, array, **options)
    else:
        samples = draw_uniform(latency_key, latency=[effects.latency] * positions)
        latencies = np.asarray(samples["latency"])
        rirs = simulate_recording(
            effects_key,
            room,
            fs,
            array,
            effects,
            microphones=microphones,
            latency=latencies,
            **options,
        )
    room = room.unpadded() if isinstance(room, PolygonRoom) else room
    return Simulated(room, microphones, latencies, np.asarray(rirs))
