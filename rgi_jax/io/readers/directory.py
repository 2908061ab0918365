"""A directory with one mono file for each element, read as one measurement."""

from pathlib import Path

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.io.checks import check_finite_samples, prefix_errors
from rgi_jax.io.limits import check_shape
from rgi_jax.io.readers.alignment import align_start_times
from rgi_jax.io.readers.audio import AUDIO_SUFFIXES
from rgi_jax.io.readers.formats import FORMATS_BY_SUFFIX, PROBE_BYTES, read_file
from rgi_jax.io.readers.names import check_numbering, get_natural_key, mask_numbers
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.rew import check_timing_reference, is_rew_export
from rgi_jax.io.readers.series import check_single_series, filter_by_pattern, group_series
from rgi_jax.io.readers.text import decode_text
from rgi_jax.measurement import MAX_CHANNELS, MIN_CHANNELS, Measurement

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".dat", ".asc")
KNOWN_SUFFIXES = (*AUDIO_SUFFIXES, *FORMATS_BY_SUFFIX, *TEXT_SUFFIXES)
# Photographs and documents that accompany a measurement.
IGNORED_SUFFIXES = (".jpg", ".jpeg", ".png", ".heic", ".svg", ".pdf", ".md", ".json", ".xml")


def read_directory(directory: Path, options: ReadOptions) -> Measurement:
    """Read the mono files in `directory` in natural order, and align their start times."""
    options.reject_options("measurement", reason="--variable selects the files of a directory")
    paths, are_rew_exports = _find_channel_files(directory, options)
    if not options.variable:
        check_single_series(paths, options.element_count)
    if len(paths) > MAX_CHANNELS:
        raise InputError(
            f"the directory holds {len(paths)} files, but the limit is {MAX_CHANNELS} channels. "
            "Select the files of one measurement with --variable PATTERN."
        )
    if options.has_spacing:
        check_numbering([path.name for path in paths])
    channels: list[Measurement] = []
    for path in paths:
        channel = _read_channel(path, options.fs)
        if channels and channel.fs != channels[0].fs:
            raise InputError(
                f"{path.name} is at {channel.fs:g} Hz, but {paths[0].name} is at "
                f"{channels[0].fs:g} Hz. Export every channel at the same sample rate."
            )
        check_shape(len(paths), channel.rirs.shape[1], channel.fs)
        channels.append(channel)
    if are_rew_exports:
        check_timing_reference(channels)
    start_times = np.array([channel.start_time for channel in channels])
    return align_start_times([channel.rirs[0] for channel in channels], start_times, channels[0].fs)


def _find_channel_files(directory: Path, options: ReadOptions) -> tuple[list[Path], bool]:
    """Return the response files in natural order, and whether they are Room EQ Wizard exports."""
    paths = [path for path in directory.iterdir() if not (path.name[0] == "." or path.is_dir())]
    paths.sort(key=lambda path: get_natural_key(path.stem))
    if options.variable:
        paths = filter_by_pattern(paths, options.variable, options.element_count)
    audio = [path for path in paths if path.suffix.lower() in AUDIO_SUFFIXES]
    arrays = [path for path in paths if path.suffix.lower() in FORMATS_BY_SUFFIX]
    texts = [path for path in paths if path.suffix.lower() in TEXT_SUFFIXES]
    # A damaged export is recognised by its name, so that it is reported instead of ignored.
    export_names = {mask_numbers(path.name) for path in texts if _has_rew_header(path)}
    if exports := [path for path in texts if mask_numbers(path.name) in export_names]:
        if audio and len(audio) != len(exports):
            raise InputError(
                f"the directory holds {len(audio)} audio files and {len(exports)} text exports. "
                "Keep one format, with one file for each channel."
            )
        return exports, True  # unlike the WAV export, the text export stores the start time
    tables = [path for series in group_series(texts) if len(series) > 1 for path in series]
    # Reading a file of any other extension either succeeds or names its format.
    unknown = [p for p in paths if p.suffix.lower() not in (*KNOWN_SUFFIXES, *IGNORED_SUFFIXES)]
    same_suffix = (
        [p for p in unknown if p.suffix == s] for s in sorted({p.suffix for p in unknown})
    )
    groups = [g for g in (audio, arrays, tables, max(same_suffix, key=len, default=[])) if g]
    if not groups:
        raise InputError(
            "the directory holds no audio files, NumPy or MATLAB files, or numbered tables."
        )
    return next((group for group in groups if len(group) >= MIN_CHANNELS), groups[0]), False


def _has_rew_header(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_rew_export(decode_text(file.read(PROBE_BYTES)))


def _read_channel(path: Path, fs: float | None) -> Measurement:
    with prefix_errors(path.name):
        channel = read_file(path, ReadOptions(fs))
        check_finite_samples(channel.rirs)
    if len(channel.rirs) > 1:
        raise InputError(
            f"{path.name} has {len(channel.rirs)} channels, but a directory is read as mono files. "
            f"Pass multichannel files by name, as in {path.parent / '*'}{path.suffix}."
        )
    return channel
