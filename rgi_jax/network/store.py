"""The checkpoint format: Orbax items, and a JSON description with the format version."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from rgi_jax.errors import InputError
from rgi_jax.io.paths import resolve_local_path

FORMAT_VERSION = 3  # earlier ones lack some of the config's fields, and version 1 `model`
SHIPPED = {path.name: path for path in sorted(Path(__file__).with_name("weights").glob("*/"))}
STEPS_DIRECTORY = "checkpoints"  # in a work directory; has one checkpoint per retained step
DESCRIPTION = Path("description", "metadata")  # where Orbax keeps the JSON item


def build_save_arguments(description: dict[str, Any], **trees: Any) -> ocp.args.Composite:
    """Return Orbax's save arguments. Arrays are stored as NumPy, so they restore on any device."""
    items = {name: ocp.args.StandardSave(jax.tree.map(np.asarray, t)) for name, t in trees.items()}
    versioned = {"version": FORMAT_VERSION, **description}
    return ocp.args.Composite(description=ocp.args.JsonSave(versioned), **items)


def list_saved_steps(directory: Path) -> list[int]:
    """Return the sorted steps in `directory`. Orbax uses a step's name only once it is complete."""
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isdecimal())


def find_checkpoint(name: str | os.PathLike) -> Path:
    """Resolve `name`: a checkpoint, a work directory (its best step) or a key of `SHIPPED`.

    Raises:
        InputError: If `name` is none of these.
    """
    path = resolve_local_path(name)
    if (path / DESCRIPTION).is_file():
        return path
    for directory in (path / STEPS_DIRECTORY, path):
        if steps := list_saved_steps(directory):
            latest = read_description(directory / str(steps[-1]))
            return directory / str(latest["progress"]["best_step"] or steps[-1])
    if os.fspath(name) in SHIPPED:
        return SHIPPED[os.fspath(name)]
    raise InputError(
        f"{path} is neither a checkpoint nor a work directory of train.py that has one. "
        f"The packaged weights are: {', '.join(SHIPPED)}."
    )


def read_description(checkpoint: Path) -> dict[str, Any]:
    """Return the format version, the config and the progress that `checkpoint` stores.

    Raises:
        InputError: If the description is unreadable or its version exceeds `FORMAT_VERSION`.
    """
    try:
        description = json.loads((checkpoint / DESCRIPTION).read_bytes())
        version = int(description["version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise make_damaged_error(checkpoint, error) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"the checkpoint {checkpoint} has format version {version}, newer than version "
            f"{FORMAT_VERSION} that this rgi_jax reads. Upgrade rgi_jax."
        )
    return description


def read_tree(checkpoint: Path, item: str, template: Any = None) -> Any:
    """Return the NumPy arrays of `item`, as nested dictionaries or structured like `template`.

    Raises:
        InputError: If the arrays are unreadable.
    """
    try:
        with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
            return checkpointer.restore(
                checkpoint.resolve() / item, ocp.args.StandardRestore(template)
            )
    except Exception as error:  # Orbax raises TensorStore's failures as plain `Exception`
        raise make_damaged_error(checkpoint, error) from error


def make_damaged_error(checkpoint: Path, error: Exception) -> InputError:
    """Return the error that reports `checkpoint` as unreadable because of `error`."""
    return InputError(f"the checkpoint {checkpoint} is damaged: {summarize_error(error)}")


def summarize_error(error: BaseException) -> str:
    """Return the type and the first line of `error`, in at most 200 characters."""
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
