"""The file name extensions of the output formats."""

from collections.abc import Sequence
from pathlib import Path

from rgi_jax.errors import InputError

WAV_SUFFIXES = (".wav",)
MESH_SUFFIXES = (".obj", ".stl", ".gltf", ".glb")
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
SUFFIXES = (".json", ".html", ".dxf", *MESH_SUFFIXES, *PICTURE_SUFFIXES)  # for a result


def check_suffix(path: Path, allowed: Sequence[str] = SUFFIXES) -> str:
    """Return the lower-case extension of `path`, which must be one of `allowed`."""
    if path.suffix.lower() not in allowed:
        raise InputError(f"cannot write {path}: the file name must end in {' or '.join(allowed)}.")
    return path.suffix.lower()
