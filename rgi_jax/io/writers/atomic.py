"""Atomic file writes, and checks that an output path is writable and is not an input."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rgi_jax.errors import InputError
from rgi_jax.io.writers.checksums import write_checksum


def write_atomically(path: str | os.PathLike, content: bytes) -> None:
    """Write `content` to `path` through `open_atomic_path`."""
    with open_atomic_path(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def open_atomic_path(path: str | os.PathLike) -> Iterator[Path]:
    """Yield a temporary file that is renamed to `path` if the block succeeds.

    A checksum placeholder in the file's metadata is filled in before the rename.

    Raises:
        InputError: If `path` cannot be written. Any existing file is then unchanged.
    """
    target = Path(os.path.realpath(path))  # follow a symbolic link, as an ordinary write does
    check_outputs([Path(path)])
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        try:
            temporary_path.touch(exist_ok=False)
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield temporary_path
            write_checksum(temporary_path)
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` if one of `outputs` is not writable or is one of `inputs`, or a link."""
    input_ids = {_get_file_id(path) for path in inputs} - {None}
    for path in outputs:
        try:
            if _get_file_id(path) in input_ids:
                raise InputError(f"{path} is an input, and is never replaced. Choose another name.")
            if not path.parent.is_dir():
                raise InputError(f"cannot write {path}: there is no folder {path.parent}.")
            if path.exists() and not path.is_file():
                raise InputError(f"cannot write {path}: the path exists and is not a regular file.")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}.") from error


def find_unused_path(path: Path) -> Path:
    """Return `path`, or if that exists the first unused one of `name-2`, `name-3` and so on."""
    names = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
