"""Command-line options for the constraints and the inference method."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import arg

import rgi_jax as rgi
from rgi_jax.errors import InputError

Method = Literal["hybrid", "network", "crnn", "model"]
Range = Annotated[tuple[float, ...] | None, arg(metavar="M [MAX]")]


@dataclass(frozen=True)
class Solving:
    """What is known of the measurement and the room. Lengths are metres: a value or a range."""

    latency: Annotated[float | None, arg(metavar="S")] = None
    """Seconds from the file's time zero to the emission. Estimated if not given."""
    speed_of_sound: Annotated[float | None, arg(metavar="C")] = None
    """In metres a second; by default 343, corrected by the echoes."""
    temperature: Annotated[float | None, arg(metavar="CELSIUS")] = None
    """The air's temperature, which sets the speed of sound."""
    nearer: Annotated[Literal["floor", "ceiling"] | None, arg(metavar="{floor,ceiling}")] = None
    """Which of the two the array is nearer. A line or a ring cannot tell."""
    height: Range = None
    """The room's height."""
    microphone_height: Range = None
    """The microphone's height above the floor."""
    microphone_distance: Annotated[tuple[float, ...] | None, arg(metavar="D...")] = None
    """From the array's centre to the microphone: one distance, or one range, for each file."""
    shape: Literal["any", "rectangular"] = "any"
    """By default the echoes choose the room's shape."""
    checkpoint: Annotated[Path | None, arg(metavar="DIR")] = None
    """Network weights from train.py, or the packaged `cost-volume`, `paper` or `shipped`."""


@dataclass(frozen=True)
class Bounds:
    """How far each wall is from the array's centre, in metres: one value, or a range."""

    back: Range = None
    right: Range = None
    front: Range = None
    left: Range = None
    floor: Range = None
    ceiling: Range = None
    tilt_deg: Annotated[float | None, arg(metavar="DEGREES")] = None
    """How far a side wall may be turned from square."""

    def to_wall_bounds(self) -> "rgi.WallBounds | None":
        return None if self == Bounds() else rgi.WallBounds(**asdict(self))


@dataclass(frozen=True)
class Solver:
    """A method and its options, which can be pickled for a worker process."""

    method: Method
    solving: Solving
    bounds: Bounds

    def check(self, positions: int = 1) -> None:
        """Validate the options once, before any file is read."""
        from rgi_jax.inference import resolve_speed, validate_options

        options = self._build_options(positions)
        resolve_speed(options.pop("speed_of_sound"), options.pop("temperature"))
        validate_options(positions, **options)

    def select_files(self, indices: Sequence[int], file_count: int) -> "Solver":
        """Return a solver for the files at `indices`, out of `file_count`."""
        distances = self._split_distances(file_count)
        selected_distances = distances and tuple(
            value for index in indices for value in distances[index]
        )
        return replace(self, solving=replace(self.solving, microphone_distance=selected_distances))

    def solve(self, *measurements: "rgi.Measurement") -> "rgi.Result":
        """Infer one room from `measurements`. Latency is relative to each one's time zero."""
        from rgi_jax.inference.batch import infer_measurement

        options = self._build_options(len(measurements))
        return infer_measurement(*measurements, latency=self.solving.latency, **options)

    def _build_options(self, positions: int) -> dict[str, Any]:
        options = asdict(self.solving) | {"microphone_distance": self._split_distances(positions)}
        del options["latency"]
        return options | {"method": self.method, "bounds": self.bounds.to_wall_bounds()}

    def _split_distances(self, file_count: int) -> Any:
        distances = self.solving.microphone_distance
        if distances is None:
            return None
        if len(distances) not in (file_count, 2 * file_count):
            raise InputError(
                f"--microphone-distance has {len(distances)} values for {file_count} "
                f"file{'s' * (file_count > 1)}. Give one distance, or one range, for each."
            )
        values_per_file = len(distances) // file_count
        return [
            distances[values_per_file * index : values_per_file * (index + 1)]
            for index in range(file_count)
        ]
