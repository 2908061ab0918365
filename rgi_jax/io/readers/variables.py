"""Finding the responses, the sample rate and the array among the named arrays of a file."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray, LinearArray
from rgi_jax.io.checks import prefix_errors
from rgi_jax.io.limits import check_sample_count, check_shape
from rgi_jax.io.readers.alignment import align_start_times
from rgi_jax.io.readers.elements import build_spatial_array
from rgi_jax.io.readers.names import (
    build_wildcard,
    check_numbering,
    format_list,
    get_natural_key,
    infer_grid_shape,
    mask_numbers,
)
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.sample_rate import (
    COMMON_RATES,
    NO_RATE_MESSAGE,
    RATE_NAME,
    check_finite_times,
    infer_rate,
    is_axis,
)
from rgi_jax.measurement import MAX_RATE, MIN_CHANNELS, MIN_RATE, Measurement

MIN_SAMPLES = 100  # about 4 m of path at the lowest rate; a shorter vector is not a response
TIME_NAME = re.compile(r"t(t|s|vec|axis)?|time(s|vec|vector|axis)?")
POSITIONS_NAME = re.compile(r"pos|xyz|coord|element|geom|loc")
TRANSDUCER_NAME = re.compile(r"mic|array|receiver|speaker|sensor|^r$")
POSITIONS_KEYS = ("positions", "elements")  # the names that an array option must agree with


class Variable(NamedTuple):
    """A lazily loaded numeric array in a file.

    Attributes:
        name: The path through structs and groups, separated by dots.
        stored_shape: The shape in the file. `shape` omits its axes of length 1.
        load: Reads the values.
        is_spectrum: Whether the values are complex spectra.
        members: The numbered vectors that were stacked to form this variable, if any.
    """

    name: str
    stored_shape: tuple[int, ...]
    load: Callable[[], np.ndarray]
    is_spectrum: bool = False
    members: tuple["Variable", ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.stored_shape if size != 1)

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def key(self) -> str:
        """The last component of `name`, in lower case and without punctuation."""
        return re.sub(r"[\W_]", "", self.name.rpartition(".")[2]).casefold()

    def __str__(self) -> str:
        return f"{self.name} ({' x '.join(map(str, self.shape)) or 'a scalar'})"


def extract_measurement(variables: list[Variable], options: ReadOptions) -> Measurement:
    """Load the named or only plausible response matrix, with its sample rate and positions."""
    merged = list(_merge_series(variables))
    name = options.variable
    candidates = _find_by_name(merged, variables, name) if name else _find_candidates(merged)
    matrix, options = _select_matrix(candidates, options)
    if "{" in matrix.parent:  # an entry of a struct array needs its own rate, not the merged rates
        merged = variables
    axes = _order_axes(matrix, options)
    count, channel_count, sample_count = ((1, 1, 1, *matrix.shape)[-3:][axis] for axis in axes)
    index = options.select_measurement(count, f" of {channel_count} channels, in {matrix}")
    if options.has_spacing:
        check_numbering([member.name for member in matrix.members])
    check_sample_count(math.prod(matrix.shape))

    def load_rows(variable: Variable) -> np.ndarray:
        return variable.load().reshape((1, 1, 1, *variable.shape)[-3:]).transpose(axes)[index]

    time_axes = [
        v for v in merged if v.parent == matrix.parent and v is not matrix and _is_time_axis(v)
    ]
    fs = _find_rate(merged, matrix, options.fs)
    fs = fs or _infer_rate_from_time(time_axes, sample_count, options.fs)
    check_shape(channel_count, sample_count, fs)
    if np.iscomplexobj(values := load_rows(matrix)):
        raise InputError(f"{matrix} is complex. Save impulse responses, not spectra.")
    with np.errstate(over="ignore"):  # an overflow is rejected later as a non-finite sample
        measurement = Measurement(values.astype(np.float32, copy=count > 1), fs)
    for time_axis in time_axes:
        if time_axis.members and time_axis.shape == matrix.shape:  # one time axis for each channel
            times = load_rows(time_axis)[:, :2].astype(float)
            for row in times:
                check_finite_times(row)
            if np.ptp(starts := times[:, 0]):
                start_times = (starts - starts.min()) / np.median(times[:, 1] - starts) / fs
                measurement = align_start_times(list(measurement.rirs), start_times, fs)
    return replace(measurement, array=_find_array(merged, matrix, channel_count, options))


def _merge_series(variables: list[Variable]) -> Iterator[Variable]:
    """Stack numbered vectors into one matrix: cells h{k}, struct fields m{k}.ir, or ch1, ch2."""
    series = defaultdict(list)
    for variable in variables:
        series[mask_numbers(variable.name), len(variable.shape)].append(variable)
    for (masked_name, rank), members in series.items():
        if rank > 1 or len(members) < (2 if "{" in masked_name else MIN_CHANNELS):
            yield from members
            continue
        members.sort(key=lambda member: get_natural_key(member.name))
        names = [member.name for member in members]
        shape = (*infer_grid_shape(names), max(math.prod(member.shape) for member in members))
        name = re.sub(r"\{[\d,]*\*[\d,*]*\}", "", build_wildcard(names))
        yield Variable(name, shape, partial(_stack_vectors, members, shape), members=tuple(members))


def _stack_vectors(members: list[Variable], shape: tuple[int, ...]) -> np.ndarray:
    """Load `members`, and zero-pad them to the longest."""
    vectors = [member.load().ravel() for member in members]
    stacked = np.empty((len(vectors), shape[-1]), np.result_type(*{v.dtype for v in vectors}))
    for row, vector in zip(stacked, vectors, strict=True):
        row[: len(vector)], row[len(vector) :] = vector, 0
    return stacked.reshape(shape)


def _find_by_name(merged: list[Variable], stored: list[Variable], name: str) -> list[Variable]:
    """Match `name` as a full path, then as a last component, then as a series name."""
    path = name.replace("/", ".").strip(".").replace("(", "{").replace(")", "}")
    path = re.sub(r"\{[:k]?\}", "", path)
    predicates: list[Callable[[str], bool]] = [
        lambda candidate: candidate in (name, path),
        lambda candidate: candidate.endswith(f".{path}"),
        lambda candidate: re.sub(r"_?\*|\{[\d,]+\}", "", candidate) == path,
    ]
    for predicate, variables in product(predicates, (merged, stored)):
        if matches := [variable for variable in variables if predicate(variable.name)]:
            return matches
    raise InputError(f"--variable {name!r} matches none of the real arrays: {format_list(merged)}.")


def _find_candidates(variables: list[Variable]) -> list[Variable]:
    def is_wide(variable: Variable) -> bool:
        return sorted((0, 0, *variable.shape))[-2] >= MIN_CHANNELS

    if not (long := [v for v in variables if max(v.shape, default=0) >= MIN_SAMPLES]):
        raise InputError(
            f"the file holds no responses: no real array has {MIN_SAMPLES} samples or more. "
            f"The real arrays are: {format_list(variables)}."
        )
    candidates = list(filter(is_wide, variables)) if any(map(is_wide, long)) else long
    if len(candidates) > 1:
        candidates = [v for v in candidates if not _is_time_axis(v)] or candidates
    return candidates


def _select_matrix(
    candidates: list[Variable], options: ReadOptions
) -> tuple[Variable, ReadOptions]:
    """Return the response matrix, and the options that remain to be applied to it."""
    if len(candidates) == 1:
        return candidates[0], options
    is_one_cell = len({re.sub(r"\{[\d,]+\}", "{}", v.name) for v in candidates}) == 1
    if is_one_cell and options.measurement is not None:
        index = options.select_measurement(len(candidates))
        return candidates[index], options._replace(measurement=None)
    raise InputError(
        f"the file holds several matrices: {format_list(candidates)}. Select the responses with "
        f"--variable NAME{', or --measurement N from 0' * is_one_cell}."
    )


def _is_time_axis(variable: Variable) -> bool:
    """Test the values as well as the name, because some programs name the responses "time"."""
    has_time_name = bool(TIME_NAME.fullmatch(variable.key) and variable.shape)
    return has_time_name and is_axis(_load_first_vector(variable))


def _load_first_vector(variable: Variable) -> np.ndarray:
    """Load the first vector along the longest axis of `variable`."""
    variable = variable.members[0] if variable.members else variable
    check_sample_count(math.prod(variable.shape))
    values = np.atleast_1d(np.squeeze(variable.load()))
    return np.moveaxis(values, np.argmax(values.shape), -1)[(0,) * (values.ndim - 1)]


def _order_axes(matrix: Variable, options: ReadOptions) -> tuple[int, int, int]:
    """Return the measurement, channel and time axes of `matrix`, extended to three axes."""
    if len(matrix.shape) > 3:
        raise InputError(
            f"{matrix} has {len(matrix.shape)} axes. Save a matrix of channels by samples, "
            "or a stack of such matrices."
        )
    shape = (1, 1, 1, *matrix.shape)[-3:]
    time_axis = max(range(3), key=lambda axis: (shape[axis], axis))

    def score_channel_axis(axis: int) -> tuple[bool, int, bool, int]:
        size, is_adjacent = shape[axis], abs(axis - time_axis) == 1
        return size == options.element_count, min(size, MIN_CHANNELS), is_adjacent, size

    measurement_axis, channel_axis = sorted({0, 1, 2} - {time_axis}, key=score_channel_axis)
    return measurement_axis, channel_axis, time_axis


def _iter_scopes(variables: list[Variable], matrix: Variable) -> Iterator[list[Variable]]:
    """Yield the attributes of `matrix`, its siblings, each outer scope, and then all variables."""
    parts = matrix.name.split(".")
    for depth in range(len(parts), -1, -1):
        yield [variable for variable in variables if variable.parent == ".".join(parts[:depth])]
    yield variables


def _find_rate(
    variables: list[Variable], matrix: Variable, user_rate: float | None
) -> float | None:
    def load_scalars(scope: list[Variable]) -> dict[str, float]:
        members = [member for variable in scope for member in variable.members or [variable]]
        return {member.name: float(member.load().item()) for member in members if not member.shape}

    scopes = _iter_scopes([v for v in variables if RATE_NAME.fullmatch(v.key)], matrix)
    if scalars := next(filter(None, map(load_scalars, scopes)), None):
        rates = {name: value for name, value in scalars.items() if MIN_RATE <= value <= MAX_RATE}
    elif user_rate is not None:
        return user_rate
    else:  # under any other name only a standard rate qualifies: 9600 is probably a length
        allowed = set(COMMON_RATES) - {size for variable in variables for size in variable.shape}
        rates = {name: value for name, value in load_scalars(variables).items() if value in allowed}
    if len(set(rates.values())) == 1:
        return next(iter(rates.values()))
    if user_rate is not None or not rates:
        return user_rate
    listed = format_list(f"{name} = {value:g}" for name, value in rates.items())
    raise InputError(f"the file holds several sample rates: {listed}. Select one with --fs.")


def _infer_rate_from_time(
    time_axes: list[Variable], sample_count: int, user_rate: float | None
) -> float:
    for time_axis in time_axes:
        is_matching = max(time_axis.shape) == sample_count
        if is_matching and (rate := infer_rate(_load_first_vector(time_axis), user_rate)):
            return rate
    raise InputError(NO_RATE_MESSAGE)


def _find_array(
    variables: list[Variable], matrix: Variable, channel_count: int, options: ReadOptions
) -> AnyArray | None:
    if len(variables) == 1:
        return None
    siblings = [variable for variable in variables if variable.parent == matrix.parent]
    for variable in siblings:
        if variable.key == "positions" and variable.shape == (channel_count,):
            return LinearArray(variable.load().astype(float).ravel())
        if variable.key == "spacing" and not variable.shape:
            return LinearArray.uniform(channel_count, float(variable.load().item()))
    explicit = [
        v for v in siblings if v.key in POSITIONS_KEYS and len(v.shape) == 2 and 3 in v.shape
    ]
    matching = [v for v in variables if v.shape in ((channel_count, 3), (3, channel_count))]
    if options.array_spec is not None:
        with suppress(InputError):  # the user's positions replace invalid stored ones
            return _load_positions([v for v in explicit if v in matching], channel_count)
        return None
    for name in (POSITIONS_NAME, TRANSDUCER_NAME):
        for scope in _iter_scopes([v for v in matching if name.search(v.name.casefold())], matrix):
            if scope:
                return _load_positions([v for v in scope if v in explicit] or scope, channel_count)
    return _load_positions(explicit, channel_count)


def _load_positions(candidates: list[Variable], channel_count: int) -> AnyArray | None:
    """Return the array in `candidates`, or None if they are placeholders or disagree."""
    arrays = []
    for variable in candidates:
        check_sample_count(math.prod(variable.shape))
        values = np.squeeze(variable.load())
        if np.ptp(np.nan_to_num(values), axis=0 if variable.shape[1] == 3 else 1).any():
            with prefix_errors(variable.name):
                arrays.append(array := build_spatial_array(values))
                if array.channels != channel_count:
                    raise InputError(
                        f"there are {array.channels} positions for {channel_count} channels."
                    )
    are_equal = arrays and all(np.allclose(array.elements, arrays[0].elements) for array in arrays)
    return arrays[0] if are_equal else None
