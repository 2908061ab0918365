"""The command-line options for simulating measurements."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import arg

import rgi_jax as rgi
from rgi_jax.errors import InputError

if TYPE_CHECKING:
    from rgi_jax.evaluation import Example

PAPER_SPACING = 0.06  # metres
MAX_ROOMS = 100_000  # to simulate in one call: more than the paper's whole data set

Setting = Literal["paper", "home", "bench", "wall", "study"]
Shape = Literal["box", "l", "t", "cut-corner", "attic"]


@dataclass(frozen=True)
class SimulationOptions:
    """How simulated rooms are sampled and rendered."""

    seed: Annotated[int, arg(metavar="N")] = 0
    """The same seed gives the same rooms."""
    setting: Setting | None = None
    """The paper's bare rooms, or furnished ones: a soundbar at home, on a bench or on the wall,
    or microphones anywhere in a study."""
    room_shapes: tuple[Shape, ...] = ("box",)
    """The shapes to sample from."""
    realistic: bool = False
    """The paper's rooms with coloured, directive, slightly misplaced loudspeakers, and noise."""
    furnished: bool = False
    """As --realistic, with light clutter and a weak diffuse tail."""
    channels: Annotated[int, arg(metavar="N")] = 13
    """The number of loudspeakers."""
    spacing: Annotated[float | None, arg(metavar="M")] = None
    """Metres between neighbouring loudspeakers; 0.06 in a simulation, if not given."""
    positions: Annotated[tuple[float, ...] | None, arg(metavar="X0 X1 ...")] = None
    """Each loudspeaker's position in metres, instead of --channels and --spacing."""
    elements: Annotated[Path | None, arg(metavar="FILE")] = None
    """For any array: x, y and z in metres for each channel, as CSV, JSON, Acoular XML or ODAS."""
    fs: Annotated[int, arg(metavar="HZ")] = 48_000
    """The sample rate."""
    up: Literal["x", "y", "z"] | None = None
    """The vertical axis of --elements; by default y for Acoular XML, and z otherwise."""

    def array(self) -> "rgi.LinearArray | rgi.SpatialArray":
        """Build and validate the array that the options describe."""
        import numpy as np

        from rgi_jax.io.readers.array_spec import parse_array_options
        from rgi_jax.measurement import MAX_CHANNELS, MIN_CHANNELS
        from rgi_jax.signal.preprocessing.layout import APERTURE_RANGE

        if self.elements or self.up:
            array_spec, *_ = parse_array_options(
                self.spacing, self.positions, self.elements, self.up
            )
            assert isinstance(array_spec, rgi.SpatialArray)
            return array_spec
        channels = len(self.positions) if self.positions else self.channels
        if not MIN_CHANNELS <= channels <= MAX_CHANNELS:
            raise InputError(
                f"an array has {MIN_CHANNELS} to {MAX_CHANNELS} elements, not {channels}."
            )
        spacing = PAPER_SPACING if self.spacing is None else self.spacing
        array = rgi.LinearArray(np.array(self.positions or spacing * np.arange(channels)))
        if not (np.isfinite(array.positions).all() and (np.diff(array.positions) > 0).all()):
            raise InputError(
                "--spacing must be positive, and --positions must increase, "
                f"but the elements are at {array.positions.tolist()}."
            )
        if (length := np.ptp(array.x)) > APERTURE_RANGE[1]:
            raise InputError(f"the array would be {length:g} m long. Give metres, not centimetres.")
        return array

    def examples(self, count: int, **options: Any) -> "Iterator[Example]":
        """Simulate `count` rooms. `options` are passed to `simulated_examples`."""
        from rgi_jax.evaluation import simulated_examples
        from rgi_jax.measurement import check_rate

        check_rate(self.fs)
        if not 1 <= count <= MAX_ROOMS:
            raise InputError(f"--rooms must be from 1 to {MAX_ROOMS}, not {count}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to 2^32 - 1, not {self.seed}.")
        array = self.array()
        prior, effects = self._get_prior_and_effects()
        prior = replace(prior.holding(array), shapes=self.room_shapes)
        if self.setting == "study" and isinstance(array, rgi.SpatialArray):
            prior = replace(prior, microphone_in_front=False)
        options |= {"array": array, "prior": prior, "effects": effects}
        return simulated_examples(count, seed=self.seed, fs=self.fs, **options)

    def _get_prior_and_effects(self) -> "tuple[rgi.RoomPrior, rgi.Effects | None]":
        from rgi_jax.simulation import HOME, HOME_BENCH, HOME_WALL, STUDY

        has_transducer_effects = self.realistic or self.furnished
        if self.setting is None or self.setting == "paper":
            effects = rgi.Effects(furniture=(1.0, 1.0) if self.furnished else (0.0, 0.0))
            return rgi.RoomPrior(), effects if has_transducer_effects else None
        if has_transducer_effects:
            raise InputError(
                f"--setting {self.setting} has its own devices and furniture. "
                "Omit --realistic and --furnished."
            )
        return {"home": HOME, "bench": HOME_BENCH, "wall": HOME_WALL, "study": STUDY}[self.setting]
