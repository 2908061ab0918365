"""`rgi simulate`: write the responses of a specified or random room, and its ground truth."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from string import ascii_lowercase
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, arg

import rgi_jax as rgi
from rgi_jax.cli.simulation_options import SimulationOptions
from rgi_jax.cli.terminal import print_saved, with_progress
from rgi_jax.errors import InputError
from rgi_jax.io.suffixes import WAV_SUFFIXES, check_suffix

if TYPE_CHECKING:
    from rgi_jax.geometry import AnyArray, AnyRoom
    from rgi_jax.result import Result

WallDistances = tuple[float, float, float, float, float, float]

MAX_ORDER = 8  # the number of images, and so the memory, triples with each order
MAX_DURATION = 2.0  # seconds: far past the last image of that order
DEFAULT_DURATION = 0.1  # seconds
TYPICAL_ABSORPTION = 0.3


@dataclass(frozen=True)
class RoomOptions:
    """A room of your own, instead of a random one."""

    room: Annotated[Path | None, arg(metavar="ROOM.json")] = None
    """A saved result of any shape, with its walls, absorptions, microphone and measured decay."""
    distances: Annotated[
        WallDistances | None, arg(metavar="BACK RIGHT FRONT LEFT FLOOR CEILING")
    ] = None
    """From the array's centre to each wall, in metres."""
    tilts: Annotated[
        tuple[float, float, float, float] | None, arg(metavar="BACK RIGHT FRONT LEFT")
    ] = None
    """How far each side wall is turned from square, in degrees anticlockwise from above."""
    microphone: Annotated[tuple[float, float, float] | None, arg(metavar="X Y Z")] = None
    """In metres; by default off centre, two thirds of the way to the front wall."""
    absorption: Annotated[tuple[float, ...] | None, arg(metavar="A [A ...]")] = None
    """The absorption coefficient: one for all walls, or one each. By default 0.3."""

    def build_room(self, array: "AnyArray", saved_room: "AnyRoom | None") -> "AnyRoom | None":
        """Apply the options to `saved_room` or to a box. Return None if no option is set."""
        import numpy as np

        if saved_room is not None:
            room = saved_room
        elif self.distances:
            _, right, front, left, _, _ = self.distances
            microphone = np.array([0.6 * right - 0.4 * left, front * 2 / 3, 0])
            room = rgi.Room(np.zeros(6), np.zeros(4), microphone, np.full(6, TYPICAL_ABSORPTION))
        elif self != RoomOptions():
            raise InputError("--tilts, --microphone and --absorption need --distances or --room.")
        else:
            return None
        count = len(room.absorption)
        if self.absorption is not None and len(self.absorption) not in (1, count):
            raise InputError(
                f"--absorption takes one value, or one for each of the {count} walls, "
                f"not {len(self.absorption)}."
            )
        room = room._replace(
            microphone=np.array(self.microphone or room.microphone),
            absorption=np.resize(self.absorption or room.absorption, count),
        )
        if isinstance(room, rgi.Room):
            tilts = np.radians(self.tilts) if self.tilts else room.tilts
            room = room._replace(distances=np.array(self.distances or room.distances), tilts=tilts)
        elif self.distances or self.tilts:
            raise InputError(f"--distances and --tilts are for a box, and {self.room} is not one.")
        _check_room(room, array)
        return room


@dataclass(frozen=True)
class Simulate:
    """Write a room's responses as a WAV file, and its truth as JSON beside it."""

    out: Annotated[Positional[Path], arg(metavar="OUT.wav")]
    """The file to write. The truth goes to OUT.json."""
    rooms: Annotated[int, arg(metavar="N")] = 1
    """How many to write; several are numbered, as OUT-0.wav and so on."""
    microphone_positions: Annotated[int, arg(metavar="N")] = 1
    """From how many each room is recorded; several are lettered, as OUT-a.wav and so on."""
    duration: Annotated[float | None, arg(metavar="S")] = None
    """The length of the responses: by default 0.1, or the decay time that --room holds."""
    order: Annotated[int, arg(metavar="N")] = 5
    """The maximum number of reflections on one path."""
    latency: Annotated[float, arg(metavar="S")] = 0.0
    """Further silence to put before the emission, rounded to whole samples."""
    recording: SimulationOptions = field(default_factory=SimulationOptions)
    described: RoomOptions = field(default_factory=RoomOptions)

    def run(self) -> int:
        import numpy as np

        from rgi_jax.acoustics import auralization
        from rgi_jax.io.readers.labelled import load_truth
        from rgi_jax.io.writers.wav import write_wav

        saved = load_truth(self.described.room) if self.described.room else None
        saved_room = saved.room if saved else None
        duration, max_duration = DEFAULT_DURATION, MAX_DURATION
        if saved and (has_tail := self._needs_tail(saved)):
            saved_room = auralization.build_specular_room(saved)
            duration = auralization.compute_default_duration(saved)
            max_duration = auralization.MAX_DURATION
        duration = duration if self.duration is None else self.duration
        self._check_options(duration, max_duration)
        room = self.described.build_room(self.recording.array(), saved_room)
        if room is not None and self.recording.room_shapes != SimulationOptions.room_shapes:
            raise InputError(
                "--room-shapes is for random rooms. Omit it, or --room and --distances."
            )
        examples = self.recording.examples(
            self.rooms,
            room=room,
            positions=self.microphone_positions,
            order=self.order,
            duration=min(duration, MAX_DURATION),
        )
        examples = with_progress(examples, self.rooms, "Simulating rooms")
        indices = range(self.microphone_positions)
        items = ((example, index) for example in examples for index in indices)
        for number, (path, (example, index)) in enumerate(
            zip(self._list_paths(), items, strict=True)
        ):
            rirs, fs, truth = example.measurements[index].rirs, self.recording.fs, example.truth
            if not rirs.any():
                raise InputError(f"no sound reaches the microphone within --duration {duration:g}.")
            position, padding = truth.microphones[index], round(self.latency * fs)
            if saved and has_tail:
                model = replace(saved, elements=truth.elements, speed_of_sound=truth.speed_of_sound)
                seed = self.recording.seed + number
                rirs = auralization.add_tail(
                    np.asarray(rirs), model, np.array(position), fs, duration, self.order, seed
                )
            signals = np.pad(0.5 * rirs / np.abs(rirs).max(), ((0, 0), (padding, 0)))
            write_wav(path, signals, fs, "simulation")
            latency = truth.latencies[index] + padding / fs
            truth = replace(
                truth, method="simulated", microphones=(position,), latencies=(latency,)
            )
            rgi.export(truth, path.with_suffix(".json"))
            print_saved(f"{path} and {path.with_suffix('.json')}")
        return 0

    def _needs_tail(self, saved: "Result") -> bool:
        """Return whether `saved` has a measured decay that the options leave valid."""
        room, recording = self.described, self.recording
        is_modified = room.distances or room.tilts or room.absorption
        has_effects = recording.realistic or recording.furnished
        is_ideal = not has_effects and recording.setting in (None, "paper")
        return saved.has_decay and is_ideal and not is_modified

    def _check_options(self, duration: float, max_duration: float) -> None:
        for option, value, lower_bound, upper_bound in (
            ("--order", self.order, 0, MAX_ORDER),
            ("--duration", duration, 0.001, max_duration),
            ("--latency", self.latency, 0, MAX_DURATION),
            ("--microphone-positions", self.microphone_positions, 1, len(ascii_lowercase)),
        ):
            if not lower_bound <= value <= upper_bound:
                raise InputError(
                    f"{option} must be from {lower_bound:g} to {upper_bound:g}, not {value:g}."
                )

    def _list_paths(self) -> list[Path]:
        from rgi_jax.io.writers.provenance import check_replaceable

        check_suffix(self.out, WAV_SUFFIXES)
        digits, positions = len(str(self.rooms - 1)), self.microphone_positions
        numbers = [f"-{n:0{digits}}" for n in range(self.rooms)] if self.rooms > 1 else [""]
        letters = (
            [f"-{letter}" for letter in ascii_lowercase[:positions]] if positions > 1 else [""]
        )
        paths = [self.out.with_stem(self.out.stem + n + c) for n in numbers for c in letters]
        truths = [path.with_suffix(".json") for path in paths]
        inputs = filter(None, [self.described.room, self.recording.elements])
        check_replaceable(paths + truths, "simulation", inputs)
        return paths


def _check_room(room: "AnyRoom", array: "AnyArray") -> None:
    """Check that `room` follows the frame's conventions, and that it can be simulated."""
    import numpy as np

    from rgi_jax.geometry import check_room
    from rgi_jax.simulation.room_sampling import MAX_ROTATION_DEG

    if isinstance(room, rgi.Room) and (np.abs(np.degrees(room.tilts)) >= MAX_ROTATION_DEG).any():
        raise InputError(
            f"--tilts must be under {MAX_ROTATION_DEG:g} degrees, beyond which a wall takes its "
            f"neighbour's name, but one is {np.abs(np.degrees(room.tilts)).max():g}."
        )
    check_room(room, array.elements)
    if isinstance(array, rgi.LinearArray) and room.microphone[1] <= 0:
        raise InputError(
            "the microphone must be in front of the array, at positive y, "
            f"not at y = {room.microphone[1]:g}."
        )
