"""Measurements with ground truth, simulated or read from a data set."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from rgi_jax.geometry import AnyArray, AnyRoom, LinearArray
from rgi_jax.measurement import Measurement
from rgi_jax.result import Result, as_point
from rgi_jax.simulation import Effects, RoomPrior, simulate_example

PAPER_ARRAY = LinearArray.uniform(13, 0.06)

true_result = Result.from_room


class Example(NamedTuple):
    """A named measurement with its array, or a tuple of them to be fused, and the ground truth."""

    name: str
    measurement: Any
    truth: Result

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """One measurement for each microphone position."""
        single = isinstance(self.measurement, Measurement)
        return (self.measurement,) if single else tuple(self.measurement)


def simulated_examples(
    count: int,
    *,
    seed: int = 0,
    array: AnyArray = PAPER_ARRAY,
    fs: float = 48_000,
    effects: Effects | None = None,
    prior: RoomPrior | None = None,
    room: AnyRoom | None = None,
    positions: int = 1,
    **options: Any,
) -> Iterator[Example]:
    """Simulate examples, each of which depends only on `seed` and its index.

    Args:
        count: The number of examples.
        seed: The random seed.
        array: The element positions.
        fs: The sample rate, in hertz.
        effects: The device and room effects, or None for ideal responses.
        prior: The distribution of the rooms.
        room: A fixed room to use instead of `prior`.
        positions: The number of microphone positions. If above 1, `measurement` is a tuple.
        **options: Passed to `simulate`.

    Yields:
        The examples, named "room 0", "room 1" and so on.
    """
    options |= {"effects": effects, "prior": prior, "room": room, "positions": positions}
    for index in range(count):
        key = jax.random.fold_in(jax.random.key(seed), index)
        sampled_room, microphones, latencies, rirs = simulate_example(key, array, fs, **options)
        measurements = tuple(Measurement(position_rirs, fs, array) for position_rirs in rirs)
        truth = replace(
            Result.from_room(sampled_room, array),
            microphones=tuple(map(as_point, microphones)),
            latencies=tuple(latencies.tolist()),
        )
        yield Example(f"room {index}", measurements if positions > 1 else measurements[0], truth)


def split_examples(split: Any) -> Iterator[Example]:
    """Read examples from a data set.

    Args:
        split: A `training.dataset.Split`.

    Yields:
        One example for each record, in order, with all of its positions.
    """
    for index in range(len(split)):
        rirs, room, microphones = split.read_positions(index)
        measurements = tuple(Measurement(item, split.fs, split.array) for item in rirs)
        truth = Result.from_room(room, split.array)
        truth = replace(
            truth,
            microphones=tuple(map(as_point, microphones)),
            latencies=truth.latencies * len(rirs),
        )
        yield Example(f"room {index}", measurements if len(rirs) > 1 else measurements[0], truth)
