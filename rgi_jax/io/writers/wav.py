"""Writing multichannel WAV files with no surround channel assignment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.io.suffixes import WAV_SUFFIXES, check_suffix
from rgi_jax.io.writers.atomic import open_atomic_path
from rgi_jax.io.writers.provenance import OutputKind, format_generator_name

SPEAKER_MASK_OFFSET = (
    40  # of the four bytes of dwChannelMask, in a file whose first chunk is `fmt `
)


@contextmanager
def create_wav(
    path: str | os.PathLike, channels: int, fs: float, subtype: str, kind: OutputKind
) -> Iterator[soundfile.SoundFile]:
    """Open a WAV file for writing. It is renamed to `path` when the context exits.

    Above two channels it is WAVE_FORMAT_EXTENSIBLE with no speaker mask, which asks a player to
    send each channel to the output of the same number, and none to a subwoofer.
    """
    check_suffix(Path(path), WAV_SUFFIXES)
    container = "WAVEX" if channels > 2 else "WAV"
    try:
        with open_atomic_path(path) as temporary_path:
            with soundfile.SoundFile(
                temporary_path, "w", round(fs), channels, subtype, format=container
            ) as file:
                file.software = format_generator_name(kind)
                yield file
            if container == "WAVEX":
                _clear_speaker_mask(temporary_path)
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot write {path}: {error.error_string} Is the disk full?") from error


def write_wav(
    path: str | os.PathLike,
    signals: Float[np.ndarray, "channels samples"],
    fs: float,
    kind: OutputKind = "export",
) -> None:
    """Write `signals` atomically as 32-bit floating point, with one channel for each row."""
    with create_wav(path, len(signals), fs, "FLOAT", kind) as file:
        file.write(np.transpose(signals))


def _clear_speaker_mask(path: Path) -> None:
    """Zero the mask: libsndfile always labels 4, 6 and 8 channels as quadraphonic, 5.1 and 7.1."""
    with path.open("rb+") as file:
        file.seek(SPEAKER_MASK_OFFSET)
        file.write(bytes(4))
