"""Serialize a result as versioned JSON, and load it. docs/frame.md lists the keys."""

import hashlib
import json
import math
import os
import re
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, WALL_NAMES
from rgi_jax.io.checks import prefix_errors
from rgi_jax.io.json_values import convert_value, raise_invalid_value, raise_missing_key, read_json
from rgi_jax.io.known_rooms import build_polygon_room, check_normals, check_truth
from rgi_jax.result import Result
from rgi_jax.results.acoustics import Acoustics
from rgi_jax.results.types import (
    EXTENT_WALLS,
    INTERVAL_NAMES,
    SIDE_NAMES,
    Echo,
    Interval,
    NextStep,
    Point,
    Reflector,
    WallEstimate,
    convert_room_walls,
)

Plane = TypeVar("Plane", WallEstimate, Reflector)

FORMAT_VERSION = 3
INNER_WALL = re.compile(rf"({'|'.join(SIDE_NAMES)})-[0-9]{{1,3}}")
BAND = re.compile("[1-9][0-9]{0,4}")
UNIT_TOLERANCE = 0.02  # a diagonal typed as (0.7, 0.7, 0) is 1% short
CHECKSUM_DIGITS = 32


class _Record(msgspec.Struct):
    """The top-level keys of every version, with the defaults of a known room."""

    method: str = "truth"
    walls: dict[str, Any] | None = None
    outline: tuple[str, ...] | None = None
    corners: list[Any] | None = None
    microphone: Point | None = None
    microphones: tuple[Point, ...] = ()
    latency: float = 0.0
    latencies: tuple[float, ...] | None = None
    array: tuple[float, ...] | None = None
    elements: tuple[Point, ...] | None = None
    speed_of_sound: Annotated[float, msgspec.Meta(gt=0)] = SPEED_OF_SOUND
    echoes: tuple[Echo, ...] = ()
    notes: tuple[str, ...] = ()
    reflectors: tuple[Reflector, ...] = ()
    certain: tuple[str, ...] = ()
    intervals: dict[str, Interval] = {}
    next_step: NextStep | None = None
    acoustics: Acoustics | None = None


def result_to_json(result: Result, **extra: object) -> str:
    """Serialize `result` as one line of JSON that starts with the `extra` keys."""
    record: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "method": result.method,
        "microphone": result.microphone,
        "latency": result.latency,
        "height": result.height,
        "corners": result.corners,
    } | asdict(result)
    for plane in (*record["walls"].values(), *record["reflectors"]):
        # Readers fall back on `reliable` where the key is absent.
        if plane["probability"] is None:
            del plane["probability"]
    return _dump_json(extra | record | {"checksum": _compute_checksum(record)})


def encode_json(result: Result) -> bytes:
    """Return the content of a .json file for `result`."""
    return f"{result_to_json(result)}\n".encode()


def is_unchanged(record: dict[str, Any], content: bytes) -> bool:
    """Return whether `content`, which parses to `record`, is exactly as `encode_json` wrote it."""
    payload = {key: value for key, value in record.items() if key != "checksum"}
    return content == f"{_dump_json(payload | {'checksum': _compute_checksum(payload)})}\n".encode()


def load_result(path: str | os.PathLike) -> Result:
    """Read a result that `export` or `rgi infer --json` wrote, or a room with known walls.

    Args:
        path: A JSON file of any released version. A known room needs only `microphone`, and
            either each wall's `normal` and `distance` or `corners`, `floor` and `ceiling`.

    Returns:
        The result. Keys that the file lacks have their defaults.

    Raises:
        InputError: If the file cannot be read, or a key is missing or invalid.
    """
    with prefix_errors(path):
        return parse_result(read_json(Path(path)))


def parse_result(content: Any) -> Result:
    """Validate the parsed JSON `content` and convert it to a result, as `load_result` does."""
    if not isinstance(content, dict):
        raise_invalid_value("", content, "expected an object")
    content = {key: value for key, value in content.items() if value is not None}
    if (version := convert_value(content.get("version", 1), float, "version")) > FORMAT_VERSION:
        raise InputError(
            f"the file has format version {version:g}, newer than version {FORMAT_VERSION} "
            "that this rgi_jax reads. Upgrade rgi_jax."
        )
    record: _Record = convert_value(content, _Record)
    if record.walls is not None:
        walls = _convert_walls(record.walls)
        outline = _get_outline(record, walls)
    elif record.corners is not None:
        walls, outline = convert_room_walls(build_polygon_room(content))
    else:
        raise_missing_key("walls")
    check_normals(walls, outline)
    microphones = record.microphones or (record.microphone or raise_missing_key("microphone"),)
    _check_references(record, walls, len(microphones))
    elements = record.elements
    if elements is None:
        elements = tuple((x, 0.0, 0.0) for x in record.array or ())
    result = Result(
        method=record.method,
        walls=walls,
        microphones=microphones,
        latencies=record.latencies or (record.latency,) * len(microphones),
        array=tuple(x for x, _, _ in elements) if record.array is None else record.array,
        speed_of_sound=record.speed_of_sound,
        echoes=record.echoes,
        notes=record.notes,
        elements=elements,
        outline=outline,
        reflectors=tuple(
            _normalize_plane(reflector, f"reflectors[{index}]")
            for index, reflector in enumerate(record.reflectors)
        ),
        certain=record.certain,
        intervals=record.intervals,
        next_step=record.next_step,
        acoustics=record.acoustics,
    )
    if record.walls is None:
        check_truth(result)
    return result


def _dump_json(record: dict[str, Any]) -> str:
    return json.dumps(record, allow_nan=False, default=lambda numpy_value: numpy_value.tolist())


def _compute_checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(_dump_json(record).encode()).hexdigest()[:CHECKSUM_DIGITS]


def _convert_walls(entries: dict[str, Any]) -> dict[str, WallEstimate]:
    for name in WALL_NAMES:
        if name not in entries:
            raise_missing_key(f"walls.{name}")
    walls = {}
    for name, entry in entries.items():
        if name not in WALL_NAMES and not INNER_WALL.fullmatch(name):
            raise InputError(
                f"'walls' has a wall named {name!r:.40}, but further walls have names "
                "such as 'right-2'."
            )
        key = f"walls.{name}"
        if isinstance(entry, dict):
            entry = {field: value for field, value in entry.items() if value is not None}
        wall = walls[name] = _normalize_plane(convert_value(entry, WallEstimate, key), key)
        if wall.probability is not None and not 0 <= wall.probability <= 1:
            raise_invalid_value(f"{key}.probability", wall.probability, "expected 0 to 1")
    return walls


def _get_outline(record: _Record, walls: dict[str, WallEstimate]) -> tuple[str, ...]:
    sides = [name for name in walls if name not in ("floor", "ceiling")]
    if record.outline is None and len(sides) > len(SIDE_NAMES):
        raise_missing_key("outline")
    outline = SIDE_NAMES if record.outline is None else record.outline
    if sorted(outline) != sorted(sides):
        expected = f"expected each of {', '.join(sides)} once, anticlockwise"
        raise_invalid_value("outline", list(outline), expected)
    if record.corners is not None and len(record.corners) != len(outline):
        raise InputError(
            f"the file has {len(record.corners)} 'corners' but {len(outline)} side walls. "
            "Omit 'walls' to describe the room by its corners."
        )
    return outline


def _check_references(record: _Record, walls: dict[str, WallEstimate], position_count: int) -> None:
    """Check the names and counts that must agree with other keys."""
    for key, names, allowed in (
        ("certain", record.certain, EXTENT_WALLS),
        ("intervals", record.intervals, INTERVAL_NAMES),
    ):
        if not set(names) <= set(allowed):
            raise_invalid_value(key, list(names), f"expected names from {', '.join(allowed)}")
    per_position: dict[str, Any] = {"latencies": record.latencies}
    if acoustics := record.acoustics:
        per_position["acoustics.energy_time_curves"] = acoustics.energy_time_curves or None
        tables: tuple[dict, ...] = (
            acoustics.decay_time,
            acoustics.reverberant_level_db,
            *acoustics.absorption.values(),
        )
        for band in chain(*tables):
            if not BAND.fullmatch(band):
                raise_invalid_value("acoustics", band, "expected a band's frequency in hertz")
        if any(time is not None and time <= 0 for time in acoustics.decay_time.values()):
            raise_invalid_value("acoustics.decay_time", acoustics.decay_time, "expected over 0")
        for key in ("reflection_points", "reflections"):
            for name, values in getattr(acoustics, key).items():
                if name not in walls:
                    raise_invalid_value(f"acoustics.{key}", name, "expected the name of a wall")
                per_position[f"acoustics.{key}.{name}"] = values
    for key, values in per_position.items():
        if values is not None and len(values) != position_count:
            expected = f"expected one entry for each of the {position_count} microphones"
            raise_invalid_value(key, list(values), expected)


def _normalize_plane(plane: Plane, key: str) -> Plane:
    length = math.hypot(*plane.normal)
    if abs(length - 1) > UNIT_TOLERANCE:
        raise_invalid_value(f"{key}.normal", list(plane.normal), "expected length 1")
    if abs(length - 1) < 1e-6:  # a saved normal must load bit for bit
        return plane
    x, y, z = (component / length for component in plane.normal)
    return replace(plane, normal=(x, y, z))
