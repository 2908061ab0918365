"""Distinguish a command's unmodified earlier output, which it may replace, from any other file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from rgi_jax.errors import InputError
from rgi_jax.io.json_values import read_json
from rgi_jax.io.result_json import is_unchanged
from rgi_jax.io.writers.atomic import check_outputs
from rgi_jax.io.writers.checksums import format_signature, has_valid_checksum

OutputKind = Literal["export", "simulation", "sweep", "decoding", "measurement"]


def format_generator_name(kind: OutputKind) -> str:
    """Return an output's generator name. `open_atomic_path` fills in its checksum."""
    return format_signature(kind)


def check_replaceable(
    outputs: Sequence[Path], kind: OutputKind, inputs: Iterable[Path] = ()
) -> None:
    """Check that writing `outputs` loses no data.

    Args:
        outputs: The paths that a command is about to write.
        kind: The kind of output that the command writes.
        inputs: The paths that the command reads.

    Raises:
        InputError: If an output is not writable, is an input, or is a non-empty file other than
            an unmodified output of the same `kind`.
    """
    check_outputs(outputs, inputs)
    for path in outputs:
        if path.exists() and path.stat().st_size and not _is_unmodified_output(path, kind):
            raise InputError(
                f"{path} exists, and only an earlier {kind} whose checksum shows no edit is "
                "replaced. Choose another name, or remove the file."
            )


def _is_unmodified_output(path: Path, kind: OutputKind) -> bool:
    if path.suffix.lower() != ".json":
        return has_valid_checksum(path, kind)
    try:
        record = read_json(path)
        if not (isinstance(record, dict) and is_unchanged(record, path.read_bytes())):
            return False
    except ValueError:  # includes InputError, and NaN in the record
        return False
    method = record.get("method")
    return method != "truth" and kind == ("simulation" if method == "simulated" else "export")
