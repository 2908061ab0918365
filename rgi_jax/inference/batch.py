"""Many rooms in one call."""

import inspect
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax._runtime.programs import get_cache_directory
from rgi_jax._runtime.workers import ITEMS_PER_PROCESS, map_in_workers
from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray
from rgi_jax.inference.pipeline import fuse, validate_options
from rgi_jax.inference.speed_of_sound import resolve_speed
from rgi_jax.io.readers.array_spec import is_same_array
from rgi_jax.measurement import Measurement
from rgi_jax.result import Result

Positions: TypeAlias = Measurement | Sequence[Measurement]

DEFAULTS = inspect.getfullargspec(inspect.unwrap(fuse)).kwonlydefaults or {}
MAX_PROCESSES = 16  # by default; each takes up to 1 GB
ROOMS_TO_COMPILE = 50  # one thread solves about this many while a process with no cache starts


def infer_many(
    measurements: Iterable[Positions],
    *,
    array: AnyArray | None = None,
    workers: int | None = None,
    progress: bool = True,
    **options: Any,
) -> list[Result | InputError]:
    """Find the room in each measurement, on several cores. A script needs no main guard.

    Args:
        measurements: One `Measurement` for each room, or a list of its positions to be fused.
        array: The elements' positions, in place of those that the measurements state.
        workers: The most cores to use; by default all, up to 16. A short job runs in two threads,
            and a long one in processes, which start in seconds if JAX has a compilation cache.
        progress: Whether to show a bar on standard error.
        options: Those of `infer`, for every room; or of `fuse`, for rooms with several positions.

    Returns:
        For each room in order its `Result`, or the `InputError` that says why it has none.

    Raises:
        InputError: If an option is wrong whatever the responses are, before any work is done.
    """
    from tqdm import tqdm

    if workers is not None and workers < 1:
        raise InputError("workers must be at least 1.")
    rooms = [_validate_positions(room) for room in _convert_to_list(measurements)]
    for count in {len(room) for room in rooms}:
        _check_options(count, options)
    job = partial(_infer_or_reject, array=array, **options)
    # A network runs on the caller's device, and its class may be one that only the caller has.
    is_portable = (
        options.get("method") not in ("crnn", "network") and options.get("checkpoint") is None
    )
    rooms_per_process = ITEMS_PER_PROCESS if get_cache_directory() else ROOMS_TO_COMPILE
    results = map_in_workers(
        job,
        rooms,
        len(rooms),
        workers or min(count_usable_cores(), MAX_PROCESSES),
        items_per_process=rooms_per_process if is_portable else math.inf,
    )
    try:
        return list(tqdm(results, "Finding rooms", len(rooms), unit="room", disable=not progress))
    except BrokenExecutor as error:
        raise InputError("a worker was killed, perhaps for memory. Ask for fewer.") from error


def infer_measurement(*measurements: Measurement, **options: Any) -> Result:
    """`infer` on a measurement that knows its array, or `fuse` on several.

    Latencies, given and found, count from each measurement's time zero.
    """
    first, starts = measurements[0], np.array([position.start_time for position in measurements])
    if not isinstance(first.array, AnyArray):
        raise InputError(
            "the measurement does not say where the array's elements are, as "
            "rgi.LinearArray.uniform(13, 0.06) or rgi.SpatialArray(xyz) does."
        )
    if any(
        position.fs != first.fs or not is_same_array(position.array, first.array)
        for position in measurements
    ):
        raise InputError("positions to be fused must share their sample rate and their array.")
    latency = options.get("latency")
    if latency is not None and np.shape(latency) in ((), starts.shape):
        options["latency"] = (latency - starts).tolist()
    result = fuse([position.rirs for position in measurements], first.fs, first.array, **options)
    notes = (
        *dict.fromkeys(note for position in measurements for note in position.notes),
        *result.notes,
    )
    return replace(
        result, latencies=tuple((result.latencies + starts).round(12).tolist()), notes=notes
    )


def _convert_to_list(measurements: Any) -> list[Any]:
    return list(measurements) if isinstance(measurements, Iterable) else [measurements]


def _validate_positions(room: Any) -> list[Measurement]:
    positions = _convert_to_list(room)
    if not all(isinstance(position, Measurement) for position in positions):
        raise InputError(
            "each room must be an rgi.Measurement(rirs, fs, array) or a list of them, as "
            "rgi.read_measurement gives for a file."
        )
    return positions


def _check_options(count: int, options: dict[str, Any]) -> None:
    if unmerged := options.keys() - DEFAULTS.keys():
        raise InputError(f"there is no option {', '.join(sorted(unmerged))}: see rgi.fuse.")
    merged = DEFAULTS | _convert_to_fuse_options(count, options)
    resolve_speed(merged.pop("speed_of_sound"), merged.pop("temperature"))
    del merged["latency"]
    validate_options(count, **merged)


def _convert_to_fuse_options(count: int, options: dict[str, Any]) -> dict[str, Any]:
    distance = options.get("microphone_distance")
    return (
        options if count != 1 or distance is None else options | {"microphone_distance": [distance]}
    )


def _infer_or_reject(
    positions: list[Measurement], array: AnyArray | None, **options: Any
) -> Result | InputError:
    if array is not None:
        positions = [replace(position, array=array) for position in positions]
    try:
        return infer_measurement(*positions, **_convert_to_fuse_options(len(positions), options))
    except InputError as error:
        return InputError(str(error))  # without its traceback, which holds the room's arrays
    except Exception as error:  # a failure in one room must not discard the other rooms' results
        return InputError(f"the solver failed ({error!r}).")
