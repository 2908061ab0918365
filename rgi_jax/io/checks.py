"""Checks that apply to every input file, whatever its format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.io.limits import MAX_BYTES, check_byte_count


@contextmanager
def prefix_errors(file: object) -> Iterator[None]:
    """Prefix every `InputError` with `file`, and convert `OSError` to `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except OSError as error:
        raise InputError(f"{file}: the file cannot be read ({error.strerror or error}).") from error


def check_file(path: Path, limit: int = MAX_BYTES) -> None:
    """Require a non-empty regular file of at most `limit` bytes. Opening a pipe would block."""
    if not path.exists():
        raise InputError("there is no such file or directory.")
    if not path.is_file():
        raise InputError("the path is not a regular file.")
    if not (byte_count := path.stat().st_size):
        raise InputError("the file is empty.")
    check_byte_count(byte_count, limit)


def check_finite_samples(signals: np.ndarray, channel_numbers: np.ndarray | None = None) -> None:
    """Reject NaN and infinity. `channel_numbers` labels the rows if channels were skipped."""
    samples = signals.ravel("K")
    with np.errstate(all="ignore"):
        if np.isfinite(samples @ samples):  # the fastest test, but finite samples can overflow it
            return
    if not (is_finite := np.isfinite(signals).all(axis=1)).all():
        row = is_finite.argmin()
        channel = row if channel_numbers is None else channel_numbers[row]
        raise InputError(f"channel {channel} has non-finite samples (NaN, infinity or a gap).")
