"""WAV, FLAC and the other lossless formats of libsndfile."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import soundfile

from rgi_jax.errors import InputError
from rgi_jax.io.limits import check_shape
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.measurement import MAX_SECONDS, Measurement

AUDIO_SUFFIXES = (".wav", ".wave", ".flac", ".aif", ".aiff", ".aifc", ".caf", ".w64", ".rf64")
LOSSLESS_SUBTYPES = ("PCM", "FLOAT", "DOUBLE", "ALAC")
# libsndfile reads a truncated file without an error, and reports the short chunk only in its log.
SHORT_CHUNK = re.compile(
    r"^\s*(?:data|RIFF|FORM|riff|Riff size) *: (\d+) \(should be (\d+)\)", re.M
)
# A program that writes to a pipe cannot seek back to the size field, and leaves 2 or 4 GiB in it.
MIN_PLACEHOLDER_SIZE = 0x7F00_0000
SIZE_TOLERANCE = 64  # bytes: some programs include the header in a chunk's size
UNRECOGNISED_FORMAT = 1  # libsndfile's error code
NO_HEADER_MESSAGE = (
    "the file has no header of a supported format. Convert headerless (raw) PCM to WAV with its "
    "sample rate and encoding, as in: sox -t f32 -r 48000 -c 1 input.pcm output.wav. "
    "Export any other format as WAV."
)


@contextmanager
def open_audio(path: Path) -> Iterator[soundfile.SoundFile]:
    """Open an audio file for reading, and convert libsndfile's errors to `InputError`."""
    try:
        # A descriptor keeps soundfile from inferring the format from the extension.
        with path.open("rb") as stream, soundfile.SoundFile(os.dup(stream.fileno())) as file:
            yield file
    except soundfile.LibsndfileError as error:
        if error.code == UNRECOGNISED_FORMAT:
            raise InputError(NO_HEADER_MESSAGE) from None
        cause = error.error_string.rstrip(".")
        raise InputError(f"the audio file is truncated or damaged ({cause}).") from None


def read_audio(path: Path, max_seconds: float = MAX_SECONDS) -> Measurement:
    """Read a lossless audio file of at most `max_seconds` as float32."""
    with open_audio(path) as file:
        _check_header(file, max_seconds)
        samples = file.read(dtype="float32", always_2d=True)
        if len(samples) < file.frames:
            raise InputError(
                f"the file is truncated: {len(samples)} of {file.frames} samples remain."
            )
        return Measurement(samples.T, float(file.samplerate))


def read_responses(path: Path, options: ReadOptions) -> Measurement:
    """Call `read_audio` with the signature that all format readers share."""
    return read_audio(path)


def _check_header(file: soundfile.SoundFile, max_seconds: float) -> None:
    if not file.subtype.startswith(LOSSLESS_SUBTYPES):
        raise InputError(
            f"the encoding {file.subtype_info} is lossy and smears echoes. Record to WAV or FLAC."
        )
    for declared_size, actual_size in SHORT_CHUNK.findall(file.extra_info):
        if int(actual_size) + SIZE_TOLERANCE < int(declared_size) < MIN_PLACEHOLDER_SIZE:
            raise InputError(
                f"the file is truncated: {actual_size} of {declared_size} bytes remain. "
                "Copy it again."
            )
    check_shape(file.channels, file.frames, file.samplerate, max_seconds)
