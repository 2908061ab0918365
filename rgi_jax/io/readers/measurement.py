"""The entry point for reading a measurement, used by the library and the command line."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.io.checks import check_finite_samples, prefix_errors
from rgi_jax.io.readers.array_spec import (
    Elements,
    apply_channel_map,
    parse_array_options,
    resolve_array,
)
from rgi_jax.io.readers.channels import check_end_channels, select_channels
from rgi_jax.io.readers.directory import read_directory
from rgi_jax.io.readers.formats import read_file
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.measurement import Measurement


def read_measurement(
    path: str | os.PathLike,
    *,
    spacing: float | None = None,
    positions: Sequence[float] | np.ndarray | None = None,
    elements: Elements | None = None,
    up: Literal["x", "y", "z"] | None = None,
    fs: float | None = None,
    variable: str | None = None,
    measurement: int | None = None,
    skip_channels: Sequence[int] = (),
) -> Measurement:
    """Read impulse responses from audio, SOFA, NumPy, MATLAB, HDF5, ITA-Toolbox or text files.

    Args:
        path: A file, whose format is detected from its content, or a directory with one file for
            each channel.
        spacing: The distance between adjacent elements of a line, in metres.
        positions: Instead of `spacing`, each element's position along the line, in metres.
        elements: Instead of either, a row of x, y and z for each element, or a file of them.
        up: The vertical axis of `elements`, as in `read_elements`.
        fs: The sample rate in hertz, for a file that stores none or several.
        variable: The matrix in a file, or the name pattern in a directory, that has the responses.
        measurement: The index of a measurement in a SOFA file or a 3-D matrix.
        skip_channels: The indices of channels that are not elements.

    Returns:
        The responses as float32 of shape (channels, samples), with their sample rate and start
        time. Its `array` is None if neither the file nor an option gives the positions.

    Raises:
        InputError: If the file is invalid or conflicts with an option. The message names the file.
    """
    with prefix_errors(path):
        array_options = parse_array_options(spacing, positions, elements, up)
        options = ReadOptions(fs, variable, measurement, array_options.array_spec)
        stored = (read_directory if Path(path).is_dir() else read_file)(Path(path), options)
        if fs is not None and fs != stored.fs:
            raise InputError(
                f"--fs {fs:.10g} conflicts with the stored sample rate, {stored.fs:.10g} Hz. "
                "Omit --fs."
            )
        selected = select_channels(len(stored.rirs), skip_channels)
        array_spec, selected = apply_channel_map(array_options, len(stored.rirs), selected)
        rirs = stored.rirs if len(selected) == len(stored.rirs) else stored.rirs[selected]
        check_finite_samples(rirs, selected)
        if options.has_spacing and stored.array is None:
            check_end_channels(rirs, stored.fs, selected)
        array = resolve_array(stored, array_spec, selected)
        return replace(stored, rirs=rirs, array=array, notes=array_options.notes)
