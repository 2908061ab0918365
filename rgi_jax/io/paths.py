"""Validation of user-specified paths."""

import os
import re
from pathlib import Path

from rgi_jax.errors import InputError


def resolve_local_path(path: str | os.PathLike) -> Path:
    """Expand `~`, and reject a URL, which `Path` would read as a directory such as `gs:/bucket`."""
    if url := re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", os.fspath(path)):
        raise InputError(
            f"{url[1]}://{url[2]} is a URL, but a local path is needed. Use a local directory, "
            "and copy it to or from the bucket."
        )
    return Path(path).expanduser()
