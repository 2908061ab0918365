"""`python -m data_builders NAME --data-dir DIR`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro

from data_builders import CONFIGS, prepare
from data_builders.configs import resolve_config
from rgi_jax.cli.streams import suppress_stderr_errors
from rgi_jax.cli.terminal import print_error
from rgi_jax.errors import InputError
from rgi_jax.io.readers.elements import read_elements
from rgi_jax.simulation.shapes import Shape


def build_dataset(
    name: str,
    /,
    data_dir: Path = Path("data"),
    base: str | None = None,
    elements: Path | None = None,
    up: Literal["x", "y", "z"] | None = None,
    microphone_positions: int | None = None,
    rooms: tuple[int, int, int] | None = None,
    room_shapes: tuple[Shape, ...] | None = None,
    seed: int | None = None,
) -> int:
    """Build a data set if it is missing, and print its directory.

    Args:
        name: The name of the data set: a built-in one, or with other options a new one.
        data_dir: The directory of the data sets.
        base: The built-in data set whose settings a new one starts from; by default home.
        elements: A file of element positions, for any array.
        up: The vertical axis of that file.
        microphone_positions: The number of positions that are recorded in each room.
        rooms: The sizes of the train, validation and test splits.
        room_shapes: The shapes to sample from.
        seed: The random seed.
    """
    try:
        options = {"microphone_positions": microphone_positions, "rooms": rooms, "seed": seed}
        changes: dict[str, Any] = {
            key: value for key, value in options.items() if value is not None
        }
        if elements:
            changes["elements"] = tuple(map(tuple, read_elements(elements, up).elements.tolist()))
        if not (base or changes or room_shapes):
            print(prepare(name, data_dir))
            return 0
        if name in CONFIGS:
            raise InputError(
                f"{name} is a built-in data set. Choose a new name, with --base {name}."
            )
        config = resolve_config(base or "home")
        prior = replace(config.prior, shapes=room_shapes or config.prior.shapes)
        print(prepare(replace(config, name=name, prior=prior, **changes), data_dir))
    except InputError as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    suppress_stderr_errors()
    sys.exit(
        tyro.cli(
            build_dataset,
            prog="python -m data_builders",
            description=f"Build one of: {', '.join(CONFIGS)}; or your own.",
        )
    )
