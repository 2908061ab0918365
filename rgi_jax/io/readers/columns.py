"""Responses in a CSV or text table, with a column or a row for each channel."""

import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.io.limits import check_shape
from rgi_jax.io.readers.names import check_numbering, get_natural_key, mask_numbers
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.sample_rate import NO_RATE_MESSAGE, RATE_NAME, infer_rate, is_axis
from rgi_jax.io.readers.table import Table, find_table, is_index_sequence
from rgi_jax.io.readers.text import read_text
from rgi_jax.io.readers.variables import MIN_SAMPLES
from rgi_jax.measurement import (
    MAX_CHANNELS,
    MAX_RATE,
    MAX_SECONDS,
    MIN_CHANNELS,
    MIN_RATE,
    Measurement,
)

MAX_AXIS_COLUMNS = 2  # a row index and a time column may accompany the channels
RATE_IN_TITLE = re.compile(
    rf"\b(?:{RATE_NAME.pattern})\b[^\w\n]*(?:hz[^\w\n]*)?(?P<value>\d+(?:[.,]\d+)?) *(?P<kilo>k)?"
)
SPECTRUM_HEADER = re.compile(
    r"\bfreq(uency)?\W*k?hz\W+(spl|mag|db|phase|real|ampl|level)|^\W*freq", re.I
)


def read_columns(path: Path, options: ReadOptions) -> Measurement:
    """Read a table of responses. Its longer axis is time."""
    if (table := find_table(read_text(path))) is None:
        raise InputError("the file is text, but not a table of numbers or a Room EQ Wizard export.")
    if SPECTRUM_HEADER.search(table.preamble.rstrip().rpartition("\n")[2]):
        raise InputError("the table is a frequency response. Export the impulse responses instead.")
    title_rate = _parse_title_rate(table.preamble)
    _check_table_size(table, title_rate or options.fs)
    values = table.load()
    if max(values.shape) < MIN_SAMPLES:
        raise InputError(
            f"a table of {len(values)} by {values.shape[1]} numbers is too small to hold "
            "responses. Pass element positions with --elements."
        )
    is_time_vertical = len(values) >= values.shape[1]
    if is_time_vertical and _has_numeric_header(values):
        values = values[1:]
    vectors = values.T if is_time_vertical else values[:, int(is_index_sequence(values[:, 0])) :]
    axis_indices = [index for index, vector in enumerate(vectors) if is_axis(vector)]
    time_axes = [
        (rate, vectors[i]) for i in axis_indices if (rate := infer_rate(vectors[i], options.fs))
    ]
    if not (fs := title_rate or (time_axes[0][0] if time_axes else options.fs)):
        raise InputError(NO_RATE_MESSAGE)
    indices = [index for index in range(len(vectors)) if index not in axis_indices]
    if is_time_vertical and len({mask_numbers(table.names[index]) for index in indices}) == 1:
        indices.sort(key=lambda index: get_natural_key(table.names[index]))
        if options.has_spacing:
            check_numbering([table.names[index] for index in indices])
    with np.errstate(over="ignore"):  # an overflow is rejected later as a non-finite sample
        rirs = np.stack([vectors[index] for index in indices] or [[]], dtype=np.float32)
    check_shape(len(rirs), rirs.shape[1], fs)
    _pad_short_channels(rirs)
    if not time_axes:
        return Measurement(rirs, fs)
    times = time_axes[0][1]
    return Measurement(rirs, fs, start_time=times[0] / np.ptp(times) * (len(times) - 1) / fs)


def _has_numeric_header(values: Float[np.ndarray, "rows columns"]) -> bool:
    """Detect a first row, such as element positions, that increases and exceeds the samples."""
    first, second = values[:2]
    is_increasing = len(first) >= MIN_CHANNELS and (np.diff(first) > 0).all()
    return bool(is_increasing and np.abs(first).max() > 10 * np.abs(second).max())


def _parse_title_rate(preamble: str) -> float | None:
    """Parse the sample rate from a title such as "Sample rate: 44.1 kHz" or "fs,48000"."""
    normalized = re.sub(r"(?<=[a-z])[ _](?=rate|freq|hz)", "", preamble.casefold())
    for match in RATE_IN_TITLE.finditer(normalized):
        rate = float(match["value"].replace(",", ".")) * (1000 if match["kilo"] else 1)
        if MIN_RATE <= rate <= MAX_RATE:
            return round(rate, 6)
    return None


def _check_table_size(table: Table, fs: float | None) -> None:
    """Apply the size limits that can be checked before the numbers are parsed."""
    column_count, rate = len(table.columns), fs or MAX_RATE
    max_columns = MAX_CHANNELS + MAX_AXIS_COLUMNS
    if column_count > max_columns or len(table.body) > column_count * MAX_SECONDS * rate:
        channel_count, sample_count = sorted((column_count, table.count_rows()))
        axis_count = MAX_AXIS_COLUMNS if channel_count <= max_columns else 0
        check_shape(max(1, channel_count - axis_count), sample_count, rate)


def _pad_short_channels(rirs: Float[np.ndarray, "channels samples"]) -> None:
    """Zero the trailing NaNs of each channel in place. Interior NaNs are rejected later."""
    for channel in np.flatnonzero(np.isnan(rirs[:, -1])):
        valid_indices = np.flatnonzero(~np.isnan(rirs[channel]))
        rirs[channel, valid_indices[-1] + 1 if len(valid_indices) else 0 :] = 0
