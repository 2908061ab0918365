"""The data set configs."""

import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, AnyArray, LinearArray, SpatialArray
from rgi_jax.signal.preprocessing.layout import validate_elements
from rgi_jax.simulation import HOME, STUDY, Effects, RoomPrior
from rgi_jax.simulation.rendering import PAPER_CUTOFF_HZ

# Increment it when the fields or the mapping from index to room change. A line in six-wall rooms
# with one position keeps version 1.
FORMAT_VERSION = 2
MAX_POSITIONS = 32
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class DataConfig:
    """The specification of a data set. The defaults are the paper's.

    Attributes:
        name: The name of its directory.
        rooms: The sizes of the train, validation and test splits.
        prior: The distribution of the rooms.
        array: The loudspeaker positions along x, in metres.
        fs: The sample rate, in hertz.
        samples: The length of each response; the default covers the Radon map's 15 m.
        order: The maximum reflection order.
        cutoff_hz: The cutoff of the low-pass filter.
        effects: The effects for `simulate_recording`, or None for ideal responses from
            pyroomacoustics, or from `simulate` in version 2.
        seed: The random seed. Data sets with the same seed and prior begin with the same rooms.
        elements: Any array's x, y and z for each element, in metres, instead of `array`.
        microphone_positions: The number of positions that are recorded in each room.
    """

    name: str
    rooms: tuple[int, int, int] = (50_000, 5_000, 5_000)
    prior: RoomPrior = RoomPrior()  # noqa: RUF009  # it is frozen
    array: tuple[float, ...] = tuple(LinearArray.uniform(13, 0.06).x.tolist())
    fs: int = 48_000
    samples: int = 2200
    order: int = 5
    cutoff_hz: float = PAPER_CUTOFF_HZ
    effects: Effects | None = None
    seed: int = 0
    elements: tuple[tuple[float, ...], ...] = ()
    microphone_positions: int = 1

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w-]*", self.name, re.ASCII):
            raise InputError(
                f"a data set's name takes letters, digits, - and _, not {self.name!r}."
            )
        if len(self.rooms) != len(SPLITS) or min(self.rooms) < 1:
            raise InputError(f"rooms must be three positive counts, not {self.rooms}.")
        if not 1 <= self.microphone_positions <= MAX_POSITIONS:
            raise InputError(
                f"microphone_positions must be from 1 to {MAX_POSITIONS}, "
                f"not {self.microphone_positions}."
            )
        if np.ndim(self.array) != 1:
            raise InputError("array lists positions along x. Give x, y and z as elements instead.")
        if self.elements:
            points = validate_elements(self.any_array, len(self.elements))
            object.__setattr__(self, "elements", tuple(map(tuple, np.asarray(points).tolist())))
            if not self.prior.can_contain(self.any_array):
                object.__setattr__(self, "prior", self.prior.holding(self.any_array))
        elif np.ptp(self.array) > self.prior.array_length + 1e-6:
            raise InputError(
                f"prior.array_length must be at least the array's {np.ptp(self.array):g} m, "
                f"not {self.prior.array_length}."
            )
        if not 0 < self.cutoff_hz < self.fs / 2:
            raise InputError(f"cutoff_hz must be between 0 and half of fs, not {self.cutoff_hz}.")

    def list_changed_settings(self, stored: dict[str, Any]) -> list[str]:
        """Return the keys that differ from `stored`, whose missing fields count as defaults."""
        stored = {"elements": [], "microphone_positions": 1, **stored}
        if "prior" in stored:
            stored = stored | {"prior": _to_record(RoomPrior()) | stored["prior"]}
        if stored.get("effects"):
            stored = stored | {"effects": _to_record(Effects()) | stored["effects"]}
        return [key for key, value in self.to_metadata().items() if stored.get(key) != value]

    @property
    def linear_array(self) -> LinearArray:
        return LinearArray(np.array(self.array))

    @property
    def any_array(self) -> AnyArray:
        return SpatialArray(np.array(self.elements)) if self.elements else self.linear_array

    @property
    def format_version(self) -> int:
        """The oldest version that can store this data set."""
        is_plain = self.microphone_positions == 1 and self.prior.shapes == ("box",)
        return 1 if is_plain and not self.elements else FORMAT_VERSION

    def to_metadata(self) -> dict[str, Any]:
        """Return the config as the data set's metadata stores it."""
        return {
            "format_version": self.format_version,
            "speed_of_sound": SPEED_OF_SOUND,
        } | _to_record(self)


def _to_record(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(config)))


_PAPER = DataConfig("paper")
_SMALL = replace(_PAPER, name="small", rooms=(5_000, 500, 500))

CONFIGS = {
    config.name: config
    for config in (
        _PAPER,
        _SMALL,
        replace(_PAPER, name="smoke", rooms=(200, 50, 50)),
        replace(_SMALL, name="soundbar", effects=Effects()),
        replace(_SMALL, name="furnished", effects=Effects(furniture=(1.0, 1.0))),
        replace(
            _SMALL,
            name="home",
            prior=replace(HOME.prior, floor_nearer=True),  # the default assumption of `infer`
            effects=HOME.effects,
            samples=3600,  # the maximum latency plus the default network's 19 m
        ),
        replace(_SMALL, name="study", prior=STUDY.prior, effects=STUDY.effects, samples=4800),
    )
}


def resolve_config(config: str | DataConfig) -> DataConfig:
    """Return the entry of `CONFIGS` that `config` names, or `config` if it is a `DataConfig`."""
    if isinstance(config, DataConfig):
        return config
    if config not in CONFIGS:
        raise InputError(f"there is no data set {config!r}: choose from {', '.join(CONFIGS)}.")
    return CONFIGS[config]
