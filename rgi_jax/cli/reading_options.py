"""The command-line options for reading a measurement."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import arg

import rgi_jax as rgi
from rgi_jax._runtime.workers import get_shared_lock
from rgi_jax.errors import InputError

Points = tuple[tuple[float, float, float], ...]
OPTIONAL_PATH: Any = Path | None
FILE_ARGUMENT = arg(metavar="FILE", constructor=OPTIONAL_PATH, help_behavior_hint="(default: None)")

HALF_WINDOW_SECONDS = 1.5  # on each side of the peak: 500 m of path, beyond any early reflection
WRAP_SECONDS = 0.5  # at each end of a file, where a circularly wrapped response may peak


@dataclass(frozen=True)
class ReadingOptions:
    """Information that a file may not store."""

    spacing: Annotated[float | None, arg(metavar="M")] = None
    """Metres between neighbouring elements of the array."""
    positions: Annotated[tuple[float, ...] | None, arg(metavar="X0 X1 ...")] = None
    """Each element's position along the line in metres, instead of --spacing."""
    fs: Annotated[float | None, arg(metavar="HZ")] = None
    """The sample rate, for a file that stores none or several."""
    variable: Annotated[str | None, arg(metavar="NAME")] = None
    """The matrix in a file, or the name pattern in a directory, that has the responses."""
    measurement: Annotated[int | None, arg(metavar="N")] = None
    """Which measurement of a SOFA file or a 3-D matrix to use, counting from 0."""
    elements: Annotated[Path | Points | None, FILE_ARGUMENT] = None
    """For any array: x, y and z in metres for each channel, as CSV, JSON, Acoular XML or ODAS."""
    skip_channels: Annotated[tuple[int, ...], arg(metavar="N ...")] = ()
    """Channels, counted from 0, that are not elements: a loopback, or an unused input."""
    up: Literal["x", "y", "z"] | None = None
    """The vertical axis of --elements; by default y for Acoular XML, and z otherwise."""

    def check(self) -> None:
        """Validate the array options once, before any measurement is read."""
        from rgi_jax.io.readers.array_spec import parse_array_options

        parse_array_options(self.spacing, self.positions, self.elements, self.up)

    def read(self, file: str, allow_pair: bool = False) -> "rgi.Measurement":
        """Read the part of `file` around the direct sound. The result always has an array."""
        from rgi_jax.measurement import MIN_CHANNELS

        with get_shared_lock():
            measurement = _crop_around_peak(rgi.read_measurement(file, **asdict(self)))
        if (channel_count := len(measurement.rirs)) < (2 if allow_pair else MIN_CHANNELS):
            raise InputError(
                f"{file}: the file has {channel_count} channel{'s' * (channel_count > 1)}, but at "
                f"least {MIN_CHANNELS} are needed to locate walls. "
                "Pass one channel for each loudspeaker, or a directory of mono files. A stereo "
                "pair needs --latency, and --fuse with four or more positions."
            )
        if measurement.array is None:
            raise InputError(
                f"{file}: the file does not store the element positions. "
                "Pass --spacing M, --positions X0 X1 ... or --elements FILE, in metres."
            )
        return measurement


def _crop_around_peak(measurement: "rgi.Measurement") -> "rgi.Measurement":
    """Crop a long file around its peak, so that memory use does not depend on its length."""
    import numpy as np

    half_window = round(HALF_WINDOW_SECONDS * measurement.fs)
    if measurement.rirs.shape[1] <= 2 * half_window:
        return measurement
    values = measurement.rirs.ravel("K")
    order: Literal["C", "F"] = "C" if measurement.rirs.flags.c_contiguous else "F"
    flat_index = max(values.argmax(), values.argmin(), key=lambda index: abs(values[index]))
    channel_count, sample_count = measurement.rirs.shape
    peak_index = int(flat_index % sample_count if order == "C" else flat_index // channel_count)
    # Circular deconvolution splits a response across both ends; preprocessing rejoins them.
    wrap_samples = round(WRAP_SECONDS * measurement.fs)
    if peak_index >= sample_count - wrap_samples:
        return measurement
    if peak_index < wrap_samples:
        return replace(
            measurement,
            rirs=np.hstack(
                [
                    measurement.rirs[:, : peak_index + half_window],
                    measurement.rirs[:, -wrap_samples:],
                ]
            ),
        )
    start = max(peak_index - half_window, 0)
    rirs = measurement.rirs[:, start : peak_index + half_window].copy("K")
    return replace(
        measurement, rirs=rirs, start_time=measurement.start_time + start / measurement.fs
    )
