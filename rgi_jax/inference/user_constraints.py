"""The user's constraints: validated, and converted to the pytree that the estimator reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Literal, TypeAlias, get_args

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.estimator.constraints import RANGE_NAMES, UNBOUNDED, Constraints
from rgi_jax.geometry import WALL_NAMES, Array
from rgi_jax.results.types import RELIABLE_METRES

Range: TypeAlias = float | Sequence[float] | np.ndarray  # one value, or lower and upper bound
Nearer: TypeAlias = Literal["floor", "ceiling"]
Shape: TypeAlias = Literal["any", "rectangular"]

MAX_LOWER_BOUND = 30.0  # metres; a larger one was given in centimetres
MEASUREMENT_TOLERANCE = 0.02  # metres by which measured lengths may disagree


def validate_range(name: str, value: Range | None) -> tuple[float, float] | None:
    """Return the lower and upper bound of the parameter `name`, or raise `InputError`."""
    if value is None:
        return None
    values = np.ravel(value)
    is_numeric = values.dtype.kind in "fiu" and 1 <= len(values) <= 2
    if not (is_numeric and 0 <= values[0] <= values[-1] and values[-1] > 0):
        raise InputError(
            f"{name} must be one distance in metres, or two with the smaller first, not {value!r}."
        )
    if values[0] > MAX_LOWER_BOUND:
        raise InputError(f"{name} cannot be {values[0]:g} m. Give metres, not centimetres.")
    return float(values[0]), float(min(values[-1], UNBOUNDED[1]))


@dataclass(frozen=True)
class WallBounds:
    """Each wall's distance from the array's centre in metres: one value, or a range.

    An omitted bound is open, except that the `model` method takes it from the paper's rooms.

    Attributes:
        tilt_deg: The largest angle of a side wall from the frame's axes.
    """

    back: Range | None = None
    right: Range | None = None
    front: Range | None = None
    left: Range | None = None
    floor: Range | None = None
    ceiling: Range | None = None
    tilt_deg: float | None = None

    def __post_init__(self) -> None:
        for name in WALL_NAMES:
            object.__setattr__(
                self, name, validate_range(f"the {name} bounds", getattr(self, name))
            )
        if self.tilt_deg is not None and not 0 <= self.tilt_deg <= 45:
            raise InputError(f"tilt_deg must be from 0 to 45 degrees, not {self.tilt_deg}.")


PAPER_BOUNDS = WallBounds(
    (0.2, 1.0), (1.0, 3.5), (2.5, 6.0), (1.0, 3.5), (0.5, 1.5), (1.1, 3.5), 15
)


@dataclass(frozen=True)
class UserConstraints:
    """The constraints among the arguments of `fuse`, in the frame of the result."""

    bounds: WallBounds = field(default_factory=WallBounds)
    nearer: Nearer | None = None
    height: Range | None = None
    microphone_height: Range | None = None
    microphone_distance: tuple[Range | None, ...] | None = None
    shape: Shape = "any"

    def __post_init__(self) -> None:
        for name, choices in (("nearer", (*get_args(Nearer), None)), ("shape", get_args(Shape))):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be {choices[0]} or {choices[1]}, not {value!r}.")
        floor, ceiling, height, microphone = self.ranges[4:]
        self.get_distance_range(0)
        total = floor + ceiling
        if (
            total[0] > height[1] + MEASUREMENT_TOLERANCE
            or total[1] < height[0] - MEASUREMENT_TOLERANCE
        ):
            raise InputError(
                f"height {self.height} conflicts with floor {self.bounds.floor} and ceiling "
                f"{self.bounds.ceiling}, whose distances must add up to it."
            )
        if microphone[0] >= min(height[1], total[1]):
            raise InputError(
                f"microphone_height {self.microphone_height} is at or above the ceiling."
            )
        ceiling = np.clip(ceiling, height[0] - floor[1], height[1] - floor[0])
        floor = np.clip(floor, height[0] - ceiling[1], height[1] - ceiling[0])
        near, far = (floor, ceiling) if self.nearer == "floor" else (ceiling, floor)
        if self.nearer and near[0] > far[1]:
            raise InputError(f"by the distances given, the array is not nearer the {self.nearer}.")

    @property
    def ranges(self) -> Float[np.ndarray, "8 2"]:
        """The bounds of each of `RANGE_NAMES`."""
        values = [
            getattr(self.bounds if name in WALL_NAMES else self, name) for name in RANGE_NAMES
        ]
        return np.array(
            [validate_range(*pair) or UNBOUNDED for pair in zip(RANGE_NAMES, values, strict=True)]
        )

    @property
    def specified_names(self) -> list[str]:
        """The names of the constraints that differ from their defaults."""
        bounds = [
            spec.name for spec in fields(WallBounds) if getattr(self.bounds, spec.name) is not None
        ]
        others = [spec.name for spec in fields(self)[1:] if getattr(self, spec.name) is not None]
        return bounds + [name for name in others if name != "shape" or self.shape != "any"]

    def get_distance_range(self, position: int) -> tuple[float, float]:
        """Return the bounds of one microphone position's distance from the array."""
        ranges = [
            validate_range("microphone_distance", bounds)
            for bounds in self.microphone_distance or ()
        ]
        return (ranges[position] if ranges else None) or UNBOUNDED

    def is_given(self, wall: str) -> bool:
        """Return whether the user gave this wall's distance to within a reliable wall's error."""
        bounds = getattr(self.bounds, wall, None)
        return bounds is not None and bool(np.ptp(bounds) <= 2 * RELIABLE_METRES)

    def select_positions(self, positions: Sequence[int]) -> "UserConstraints":
        """Return the constraints of some of the microphone's positions."""
        distances = self.microphone_distance
        return replace(
            self, microphone_distance=distances and tuple(distances[i] for i in positions)
        )

    def add_default_bounds(self, defaults: WallBounds) -> "UserConstraints":
        """Return a copy that takes `defaults` for the walls that no constraint involves."""
        if self.nearer == "ceiling":
            defaults = replace(defaults, floor=defaults.ceiling, ceiling=defaults.floor)
        if {"floor", "ceiling", "height", "microphone_height"} & set(self.specified_names):
            defaults = replace(defaults, floor=None, ceiling=None)
        specified = {name: value for name, value in vars(self.bounds).items() if value is not None}
        return replace(self, bounds=replace(defaults, **specified))

    def build_pytree(
        self, distance_ranges: Float[np.ndarray, "positions 2"], azimuth: float
    ) -> Constraints:
        """Return the constraints in a frame whose x axis is at `azimuth` radians."""
        quarter_turns = round(azimuth / (np.pi / 2))
        ranges = self.ranges
        ranges[:4] = np.roll(ranges[:4], -quarter_turns, axis=0)
        offset = abs(azimuth - quarter_turns * np.pi / 2)
        max_tilt = (
            np.pi if self.bounds.tilt_deg is None else np.radians(self.bounds.tilt_deg) + offset
        )
        nearer = {"floor": 1, "ceiling": -1, None: 0}[self.nearer]
        numbers = (
            np.asarray(value, np.float32) for value in (ranges, distance_ranges, nearer, max_tilt)
        )
        return Constraints(*numbers, np.asarray(self.shape == "rectangular"), np.asarray(False))  # type: ignore[call-arg]

    def clip_vertical_distances(self, floor: float, ceiling: float) -> tuple[float, float]:
        """Return the nearest floor and ceiling distances that satisfy the constraints."""
        lower, upper, height = self.ranges[4:7]
        floor, ceiling = np.clip(floor, *lower), np.clip(ceiling, *upper)
        total = np.clip(floor + ceiling, *height)
        floor = np.clip(np.clip((floor + total - ceiling) / 2, *total - upper[::-1]), *lower)
        if self.nearer and (floor > total / 2) == (self.nearer == "floor"):
            floor = np.clip(total / 2, *lower)
        return float(floor), float(np.clip(total - floor, *upper))

    def clip_microphone(
        self, point: Float[Array, "3"], floor: float, position: int
    ) -> Float[np.ndarray, "3"]:
        """Return the nearest microphone position that satisfies the constraints."""
        distance = np.clip(np.linalg.norm(point), *self.get_distance_range(position))
        point = point * distance / np.linalg.norm(point)
        z = np.clip(point[2], *self.ranges[-1] - floor)
        scale = np.sqrt(max(distance**2 - z**2, 0)) / max(np.hypot(*point[:2]), 1e-9)
        return np.append(point[:2] * scale, z)
