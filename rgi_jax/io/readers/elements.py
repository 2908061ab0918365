"""Element positions from CSV, text, JSON, Acoular's XML or an ODAS configuration."""

import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import SpatialArray
from rgi_jax.io.checks import check_file, prefix_errors
from rgi_jax.io.readers.channels import ChannelMap
from rgi_jax.io.readers.odas import is_odas_config, parse_odas_config
from rgi_jax.io.readers.table import find_table, is_index_sequence
from rgi_jax.io.readers.text import read_text
from rgi_jax.measurement import MAX_CHANNELS, MIN_CHANNELS

MAX_BYTES = 1_000_000  # 256 elements take about 20 kB
EXTENT_RANGE = (0.04, 15.0)  # metres along the longest axis: from a small probe to a large room
MIN_SEPARATION = 1e-4  # metres between two elements
# The pattern of each unit's name, and its length in metres.
UNITS = {
    "m|met(re|er)s?": 1.0,
    "cm|centimet(re|er)s?": 0.01,
    "mm|millimet(re|er)s?": 0.001,
    "in|inch(es)?": 0.0254,
    "ft|feet": 0.3048,
}
ANGLE_NAME = re.compile(r"azim|elev|theta|phi\b|colat|angle|\b(az|el|deg|rad)\b|°")
# The second alternative finds JSON below a stray line, so that the error names JSON.
JSON_START = re.compile(r'\A\s*(\{|\[\s*[-\[{\d])|^(\{\s*"|\[\s*[\[{])', re.M)
FORMAT_ADVICE = "Give one row of x, y and z in metres for each channel."
# For each vertical axis, the quarter rotation that takes it to z.
ROTATIONS_TO_Z_UP = {
    "x": np.array([[0, 0, -1], [0, 1, 0], [1, 0, 0]]),  # (x, y, z) becomes (-z, y, x)
    "y": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]]),  # (x, y, z) becomes (x, -z, y)
    "z": np.eye(3, dtype=int),
}


class ElementsFile(NamedTuple):
    """The content of an elements file.

    Attributes:
        array: The positions, with z up.
        channel_map: The recorded channel of each element, if the file stores it.
        notes: Assumptions that the user should verify.
    """

    array: SpatialArray
    channel_map: ChannelMap | None = None
    notes: tuple[str, ...] = ()


def read_elements(
    path: str | os.PathLike, up: Literal["x", "y", "z"] | None = None
) -> SpatialArray:
    """Read the position of each channel from CSV, text, JSON, Acoular XML or an ODAS file.

    Args:
        path: The file. Its unit is metres unless it names another.
        up: The file's vertical axis; by default y for Acoular's XML, and z otherwise.

    Returns:
        The positions in metres, shaped (channels, 3) and rotated so that z is up. With y up,
        (x, y, z) becomes (x, -z, y); with x up, it becomes (-z, y, x).

    Raises:
        InputError: If the file holds no valid positions. The message names the file.
    """
    return read_elements_file(path, up).array


def read_elements_file(path: str | os.PathLike, up: str | None = None) -> ElementsFile:
    """Read positions as `read_elements` does, with the file's channel map and notes."""
    with prefix_errors(path):
        check_file(Path(path))
        if (byte_count := Path(path).stat().st_size) > MAX_BYTES:
            raise InputError(
                f"the file has {byte_count:,} bytes, but the limit for positions is 1 MB. "
                + FORMAT_ADVICE
            )
        text = read_text(Path(path))
        if text.lstrip().startswith("<"):
            note = (
                f"{Path(path).name} was read with y as the vertical axis, as Acoular defines it. "
                "If the array's x-y plane was horizontal, pass --up z."
            )
            array = build_spatial_array(_parse_xml(text), up or "y")
            return ElementsFile(array, notes=() if up else (note,))
        if JSON_START.search(text):
            return ElementsFile(build_spatial_array(_parse_json(text), up))
        if is_odas_config(text):
            positions, channel_map = parse_odas_config(text)
            return ElementsFile(build_spatial_array(positions, up), channel_map)
        return ElementsFile(build_spatial_array(_parse_table(text), up))


def build_spatial_array(positions: Any, up: str | None = None) -> SpatialArray:
    """Validate `positions`, of shape (channels, 3) or (3, channels), and rotate axis `up` to z."""
    if up is not None and up not in ROTATIONS_TO_Z_UP:
        raise InputError(f"--up must be x, y or z, not {up!r}.")
    try:
        points = np.array(positions, float)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"the positions are not rows of three numbers. {FORMAT_ADVICE}") from None
    if points.ndim != 2 or 3 not in points.shape:
        raise InputError(f"the positions have the shape {points.shape}. {FORMAT_ADVICE}")
    points = points if points.shape[1] == 3 else points.T
    if not MIN_CHANNELS <= len(points) <= MAX_CHANNELS:
        raise InputError(
            f"there are {len(points)} positions, but an array has {MIN_CHANNELS} to {MAX_CHANNELS}."
        )
    if not (is_finite := np.isfinite(points).all(axis=1)).all():
        raise InputError(f"the position of channel {is_finite.argmin()} is missing or not finite.")
    is_coincident = np.triu(np.abs(points[:, None] - points).max(axis=-1) < MIN_SEPARATION, 1)
    if is_coincident.any():
        first, second = np.argwhere(is_coincident)[0]
        raise InputError(f"channels {first} and {second} have the same position. {FORMAT_ADVICE}")
    extent, (min_extent, max_extent) = np.ptp(points, axis=0).max(), EXTENT_RANGE
    if not min_extent <= extent <= max_extent:
        other_units = ", not centimetres or millimetres" if extent > max_extent else ""
        raise InputError(
            f"the positions make the array {extent:g} m across, outside {min_extent:g} to "
            f"{max_extent:g} m. Give them in metres{other_units}."
        )
    return SpatialArray(points @ ROTATIONS_TO_Z_UP[up or "z"].T)


def _parse_table(text: str) -> Float[np.ndarray, "rows columns"]:
    if (table := find_table(text)) is None:
        raise InputError(
            "the file is not a table of numbers, JSON, Acoular's XML or an ODAS configuration. "
            + FORMAT_ADVICE
        )
    values = table.load()
    if len(values) == 3 and values.shape[1] > 3 and not any(map(_parse_axis, table.names)):
        return values
    return _select_coordinates(table.names, values)


def _select_coordinates(
    names: list[str], values: Float[np.ndarray, "rows columns"]
) -> Float[np.ndarray, "rows coordinates"]:
    """Return, in metres, the columns named x, y and z, or else all except a row index."""
    for name, column in zip(names, values.T, strict=True):
        if re.match(r"ch(an(nel)?)?(?![a-z])", name):
            values = values[np.argsort(column, kind="stable")]
    axes = [_parse_axis(name) for name in names]
    if all(axes.count(axis) == 1 for axis in "xyz"):
        indices = [axes.index(axis) for axis in "xyz"]
    elif angles := list(filter(ANGLE_NAME.search, names)):
        raise InputError(f"the columns {', '.join(angles)} are angles. {FORMAT_ADVICE}")
    elif any(axes):
        axis = next(axis for axis in "xyz" if axes.count(axis) != 1)
        raise InputError(
            f"there are {axes.count(axis) or 'no'} columns named {axis}. {FORMAT_ADVICE}"
        )
    else:
        indices = list(range(len(names) > 3 and is_index_sequence(values[:, 0]), len(names)))
    return values[:, indices] * [_parse_unit(names[index]) for index in indices]


def _parse_axis(name: str) -> str:
    """Return the axis in a name such as "X (mm)", "pos_x" or "xpos", or "" if there is none."""
    words = re.findall(r"[a-z]+", re.sub(r"pos(ition)?|coord", " ", name.casefold()))
    axes = set(words) & set("xyz")
    return axes.pop() if len(axes) == 1 else ""


def _parse_unit(name: str) -> float:
    """Return the length in metres of the last unit in a name such as "x in mm"; by default 1."""
    words = reversed(re.findall(r"[a-z]+", name.casefold()))
    return next((UNITS[unit] for word in words for unit in UNITS if re.fullmatch(unit, word)), 1.0)


def _parse_xml(text: str) -> Float[np.ndarray, "rows 3"]:
    if "<!ENTITY" in text:
        raise InputError("the file declares XML entities, which are never expanded.")
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"the file is not well-formed XML ({error}).") from None
    if not (records := [element.attrib for element in root.iter("pos")]):
        raise InputError(
            'the XML has no <pos x="..." y="..." z="..."/> entries, as Acoular writes.'
        )
    return _parse_records(records)


def _parse_json(text: str) -> Any:
    """Parse rows, records or named columns, at the top level or inside objects."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not valid JSON ({error}).") from None
    scale = 1.0
    while isinstance(content, dict):
        scale *= _parse_unit(str(content.get("unit", content.get("units", ""))))
        if any(map(_parse_axis, content)):
            break
        keys = [key for key, value in content.items() if isinstance(value, list | dict)]
        keys = [key for key in keys if key.casefold() in ("elements", "positions")] or keys
        if len(keys) != 1:
            raise InputError(
                f'the JSON object must hold one list of positions, or name it "elements", but '
                f"holds {len(keys)} lists or objects."
            )
        scale, content = scale * _parse_unit(keys[0]), content[keys[0]]
    try:
        if isinstance(content, dict):
            keys = list(filter(_parse_axis, content))
            rows = zip(*(content[key] for key in keys), strict=True)
            content = [dict(zip(keys, row, strict=True)) for row in rows]
        if not (content and all(isinstance(entry, dict) for entry in content)):
            return np.array(content, float) * scale
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"the positions are not rows of three numbers. {FORMAT_ADVICE}") from None
    return _parse_records(content) * scale


def _parse_records(records: list[dict[str, Any]]) -> Float[np.ndarray, "rows 3"]:
    keys = list(filter(_parse_axis, records[0]))
    try:
        values = [[float(str(record[key]).replace(",", ".")) for key in keys] for record in records]
    except (KeyError, ValueError):
        keys = []
    if not keys:
        raise InputError("each entry must have numbers named x, y and z.")
    return _select_coordinates([key.casefold() for key in keys], np.array(values))
