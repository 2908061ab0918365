"""SOFA (AES69) files whose emitters, sources or receivers form an array."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import sofar
from jaxtyping import Float, Int

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray, LinearArray
from rgi_jax.io.limits import check_sample_count, check_shape
from rgi_jax.io.readers.alignment import align_start_times
from rgi_jax.io.readers.elements import build_spatial_array
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.measurement import MIN_CHANNELS, Measurement

AXES = "MRE"  # a response is indexed by measurement, receiver and emitter
MAX_RESPONSES = 1_000_000  # bounds the table of positions; large databases have tens of thousands
POSITION_TOLERANCE = 0.002  # metres: closer positions differ only by rounding
MAX_LINE_DEVIATION = 0.005  # metres from the fitted line: under one sample of path at 48 kHz
MAX_SLOPE_DEG = 5.0  # a steeper line becomes a `SpatialArray`, which preserves the slope
MIN_SIDE_OFFSET = 0.1  # metres from the line's vertical plane that determine left and right


def read_sofa(path: Path, options: ReadOptions) -> Measurement:
    """Read one measurement of a SOFA file, with the array that its positions describe."""
    with sofar.SofaStream(str(path.resolve())) as file:
        responses = getattr(file, "Data_IR", None)
        if responses is None:
            raise InputError("the file holds filters or spectra, not impulse responses (Data.IR).")
        sizes = dict(zip(responses.dimensions, responses.shape, strict=True))
        shape = tuple(sizes.get(axis, 1) for axis in AXES)
        if not 0 < math.prod(shape) <= MAX_RESPONSES:
            raise InputError(f"Data.IR has {math.prod(shape)} responses, not 1 to {MAX_RESPONSES}.")
        if shape[1] == 2 and re.search("HRIR|BRIR|Headphone", file.GLOBAL_SOFAConventions):
            raise InputError(
                "the file is binaural: the receivers are two ears, not a line array or ring."
            )
        check_sample_count(sizes["N"])
        if np.ma.getmaskarray(_read_response(responses, (0, 0, 0))).all():
            raise InputError("the responses are unfilled: Data.IR was declared but never written.")
        rates = np.unique(_read_finite(file.Data_SamplingRate))
        if len(rates) > 1:
            raise InputError(f"Data.SamplingRate varies from {rates[0]:g} to {rates[-1]:g} Hz.")
        fs = float(rates[0])

        receivers = np.broadcast_to(_read_positions(file, "Listener", "Receiver"), (*shape, 3))
        emitters = np.broadcast_to(_read_positions(file, "Source", "Emitter"), (*shape, 3))
        indices, array = _select_without_positions(receivers, emitters, options), None
        if indices is None:
            indices, array = _select_by_position(receivers, emitters, options)
        check_shape(len(indices), sizes["N"], fs)
        rows = [
            _read_finite(_read_response(responses, np.unravel_index(index, shape)), "Data.IR")
            for index in indices
        ]
        delays = _read_on_axes(file.Data_Delay) if hasattr(file, "Data_Delay") else np.zeros(1)
    start_times = np.broadcast_to(delays, shape).ravel()[indices] / fs
    return replace(align_start_times(rows, start_times, fs), array=array)


def _read_response(responses: Any, index: tuple[Any, ...]) -> np.ndarray:
    index_by_axis = dict(zip(AXES, index, strict=True))
    return responses[tuple(index_by_axis.get(axis, slice(None)) for axis in responses.dimensions)]


def _read_finite(variable: Any, name: str | None = None) -> np.ndarray:
    """Read a netCDF variable, and reject non-finite values and masked (unwritten) ones."""
    masked = variable[...]
    values = np.asarray(masked)
    if np.ma.is_masked(masked) or not np.isfinite(values).all():
        raise InputError(f"{name or variable.name} is partly unfilled or not finite.")
    return values


def _read_on_axes(variable: Any, trailing_axes: str = "") -> np.ndarray:
    """Read a variable with the axes M, R, E and `trailing_axes`. Absent axes have length 1."""
    sizes = dict(zip(variable.dimensions, variable.shape, strict=True))
    axes = AXES + trailing_axes
    order = np.argsort([axes.find(axis) for axis in variable.dimensions])
    return _read_finite(variable).transpose(order).reshape([sizes.get(axis, 1) for axis in axes])


def _read_vectors(
    file: Any, name: str, default: tuple[int, int, int]
) -> Float[np.ndarray, "m r e 3"]:
    """Read a position or direction in Cartesian coordinates, or `default` if it is unfilled."""
    variable = getattr(file, name, None)
    if variable is None or not np.isfinite(np.ma.filled(variable[...].astype(float), np.nan)).any():
        return np.array(default, float).reshape(1, 1, 1, 3)
    values = _read_on_axes(variable, "C").astype(float)
    # An Up vector uses the Type and Units attributes of its View vector.
    attributes = getattr(file, name.replace("Up", "View"), variable)
    system = getattr(attributes, "Type", "cartesian").strip().lower()
    units = getattr(attributes, "Units", "metre").lower()
    angle_units = r"degrees?\W+degrees?\W+" if system == "spherical" else ""
    has_valid_units = re.fullmatch(rf"{angle_units}(met(re|er)s?|m)(\W+met(re|er)s?)*\W*", units)
    is_direction = name.endswith(("View", "Up"))
    if system not in ("cartesian", "spherical") or not (has_valid_units or is_direction):
        raise InputError(
            f"{name} is {system!r} in {units!r}, but must be cartesian or spherical, "
            "in metres and degrees."
        )
    if system == "cartesian":
        return values
    azimuth, elevation = np.radians(values[..., 0]), np.radians(values[..., 1])
    horizontal = np.cos(elevation)
    directions = [horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), np.sin(elevation)]
    return values[..., 2:] * np.stack(directions, axis=-1)


def _read_positions(file: Any, parent: str, child: str) -> Float[np.ndarray, "m r e 3"]:
    """Transform receivers from the listener's frame, or emitters from the source's, to world."""
    origin = _read_vectors(file, f"{parent}Position", (0, 0, 0))
    local = _read_vectors(file, f"{child}Position", (0, 0, 0))
    if not local.any():
        return origin
    view = _read_vectors(file, f"{parent}View", (1, 0, 0))
    left = np.cross(_read_vectors(file, f"{parent}Up", (0, 0, 1)), view)
    if not (np.linalg.norm(left, axis=-1) > 1e-9).all():
        raise InputError(f"{parent}View and {parent}Up are parallel, and define no orientation.")
    view, left = (axis / np.linalg.norm(axis, axis=-1, keepdims=True) for axis in (view, left))
    up = np.cross(view, left)
    return origin + local[..., :1] * view + local[..., 1:2] * left + local[..., 2:] * up


def _label_positions(points: Float[np.ndarray, "responses 3"]) -> Int[np.ndarray, "responses"]:
    """Number the distinct positions in order of first occurrence."""
    cells = np.round((points - points[0]) / (2 * POSITION_TOLERANCE)).astype(int)
    _, first_indices, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse.ravel()]


def _select_without_positions(
    receivers: Float[np.ndarray, "m r e 3"],
    emitters: Float[np.ndarray, "m r e 3"],
    options: ReadOptions,
) -> Int[np.ndarray, "channels"] | None:
    """Return a measurement's flat indices if the positions are coincident placeholders."""
    shape = receivers.shape[:3]
    axis = 1 if shape[1] >= max(MIN_CHANNELS, shape[2]) else 2 if shape[2] >= MIN_CHANNELS else 0
    positions = np.moveaxis(np.concatenate([receivers, emitters], axis=-1), axis, 0)
    if shape[axis] < MIN_CHANNELS or np.ptp(positions, axis=0).max() > POSITION_TOLERANCE:
        return None
    return _select_along_axis(shape, axis, options)


def _select_along_axis(
    shape: tuple[int, ...], axis: int, options: ReadOptions
) -> Int[np.ndarray, "channels"]:
    """Return the flat indices of the requested measurement, whose channels lie along `axis`."""
    indices = np.arange(math.prod(shape)).reshape(shape)
    rows = np.moveaxis(indices, axis, -1).reshape(-1, shape[axis])
    return rows[options.select_measurement(len(rows), f" of {shape[axis]} channels")]


def _select_by_position(
    receivers: Float[np.ndarray, "m r e 3"],
    emitters: Float[np.ndarray, "m r e 3"],
    options: ReadOptions,
) -> tuple[Int[np.ndarray, "channels"], AnyArray | None]:
    """Return the flat indices of responses that share one transducer, and the others' array."""
    shape = receivers.shape[:3]
    candidates = []
    for axis, elements, opposite in ((1, receivers, emitters), (2, emitters, receivers)):
        elements, opposite = elements.reshape(-1, 3), opposite.reshape(-1, 3)
        labels = _label_positions(opposite)
        points = elements[labels == 0]
        if shape[axis] >= MIN_CHANNELS:
            points = np.moveaxis(elements.reshape(*shape, 3), axis, 0)[:, 0, 0]
        count = _label_positions(points).max() + 1
        is_line = count >= MIN_CHANNELS and _is_horizontal_line(points)
        score = is_line, shape[axis] >= MIN_CHANNELS, count
        candidates.append((score, axis, elements, opposite, labels))
    _, axis, elements, opposite, labels = max(candidates, key=lambda candidate: candidate[0])
    if shape[axis] >= MIN_CHANNELS:  # a physical array, which may move between measurements
        indices = _select_along_axis(shape, axis, options)
    else:  # a synthetic array, from a transducer that moves between measurements
        _check_distinct(elements[labels == 0])
        indices = np.flatnonzero(labels == options.select_measurement(int(labels.max()) + 1))
    _check_distinct(points := elements[indices])
    if _is_horizontal_line(points):
        x = _project_onto_line(points, opposite[indices[0]])
        return indices[np.argsort(x)], LinearArray(LinearArray(np.sort(x)).x)
    try:
        return indices, build_spatial_array(points)
    except InputError:
        if options.array_spec is None:
            raise
        return indices, None  # the user's positions replace invalid stored ones


def _fit_direction(points: Float[np.ndarray, "channels 3"]) -> Float[np.ndarray, "3"]:
    centred = points - points.mean(axis=0)
    return np.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]


def _is_horizontal_line(points: Float[np.ndarray, "channels 3"]) -> bool:
    direction = _fit_direction(points)
    deviation = np.linalg.norm(np.cross(points - points.mean(axis=0), direction), axis=-1).max()
    slope_deg = np.degrees(np.arcsin(min(abs(direction[2]), 1)))
    is_horizontal = slope_deg <= MAX_SLOPE_DEG or np.ptp(points[:, 2]) <= MAX_LINE_DEVIATION
    return bool(deviation <= MAX_LINE_DEVIATION and is_horizontal)


def _check_distinct(points: Float[np.ndarray, "channels 3"]) -> None:
    count = int(_label_positions(points).max()) + 1
    if count < MIN_CHANNELS:
        raise InputError(
            f"the file holds no array: the elements have {count} distinct "
            f"position{'s' * (count > 1)}, but at least {MIN_CHANNELS} are needed."
        )
    if count < len(points):
        raise InputError(
            f"the measurement has {len(points)} responses for {count} distinct positions. "
            "Keep one response for each."
        )


def _project_onto_line(
    elements: Float[np.ndarray, "channels 3"], opposite: Float[np.ndarray, "3"]
) -> Float[np.ndarray, "channels"]:
    """Return the elements' x, which increases to the right when facing `opposite` with z up."""
    direction = _fit_direction(elements)
    side = np.cross(direction, opposite - elements[0])[2]
    if abs(side) < MIN_SIDE_OFFSET:
        side = (elements[-1] - elements[0]) @ direction  # fall back to the stored order
    return elements @ direction * np.sign(side)
