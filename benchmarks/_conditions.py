"""The simulated conditions of the regression benchmark, and their on-disk cache."""

import hashlib
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

import rgi_jax as rgi
from rgi_jax.simulation import HOME, STUDY, simulate_example

SAMPLE_RATE = 48_000
DURATION = 0.1  # seconds
FLOOR_TOLERANCE = 0.12  # metres: the half-width of the floor constraint in furnished rooms
MAX_FLOOR_OFFSET = 0.1  # metres between that interval's midpoint and the true distance
MAX_MID_HEIGHT_OFFSET = 0.04  # metres by which the ceiling is farther than the floor


class Condition(NamedTuple):
    """A distribution of rooms and the equipment that records them.

    Attributes:
        prior: The distribution of room geometries.
        effects: Transducers, furniture and noise; None for ideal responses.
        array: The elements' positions.
        position_count: The number of microphone positions that are fused.
        is_furnished: Whether inference gets an interval for the floor, or only `nearer="floor"`.
        is_mid_height: Whether the ceiling is moved to about the floor's distance.
    """

    prior: rgi.RoomPrior
    effects: rgi.Effects | None = None
    array: rgi.LinearArray | rgi.SpatialArray = rgi.LinearArray.uniform(13, 0.06)
    position_count: int = 1
    is_furnished: bool = False
    is_mid_height: bool = False


class Case(NamedTuple):
    """One simulated room: its ground truth, its responses and the stated floor distance."""

    room: rgi.Room | rgi.PolygonRoom
    rirs: Float[np.ndarray, "positions channels samples"]
    stated_floor: float

    @property
    def digest(self) -> str:
        """A hash of `rirs`, which shows whether two results have the same input."""
        return hashlib.sha256(self.rirs.tobytes()).hexdigest()[:16]


def make_ring(count: int, radius: float, z: float = 0.0) -> Float[np.ndarray, "count 3"]:
    """Return `count` equally spaced positions on a horizontal circle, in metres."""
    angles = 2 * np.pi * np.arange(count) / count
    return np.column_stack([radius * np.cos(angles), radius * np.sin(angles), np.full(count, z)])


# The effects attenuate the high band, so these walls absorb less than the paper's.
_SOUNDBAR = Condition(rgi.RoomPrior(absorption=(0.05, 0.7)), rgi.Effects())
_FURNITURE = rgi.Effects(furniture=(1.0, 1.0))
_HOME = Condition(HOME.prior, HOME.effects, is_furnished=True)
_HOME_FUSED = _HOME._replace(position_count=3)
_STUDY = Condition(STUDY.prior, STUDY.effects, rgi.LinearArray.uniform(16, 0.04), 3, True)
_ANY_BEARING = _STUDY._replace(prior=replace(STUDY.prior, microphone_in_front=False))
_TWO_RINGS = np.vstack([make_ring(6, 0.18, -0.1), -make_ring(6, 0.1, -0.1)[:, [1, 0, 2]]])
_LARGE_HOME = replace(HOME.prior, side=(1.8, 3.8), front=(4.0, 7.0))
_FIVE_LOUDSPEAKERS = np.array(
    [[-1.2, -1.3, 0], [0, -1.4, -0.3], [1.2, -1.3, 0], [1.3, 1.4, 0.3], [-1.3, 1.4, 0.3]]
)
_SURROUND = _HOME_FUSED._replace(
    prior=replace(
        HOME.prior,
        back=(1.6, 2.2),
        side=(1.7, 3.2),
        front=(1.8, 4.0),
        floor=(0.8, 1.3),
        microphone_distance=(0.3, 1.2),
        microphone_clearance=0.3,
    ),
    array=rgi.SpatialArray(_FIVE_LOUDSPEAKERS),
)

CONDITIONS = {
    "paper": Condition(rgi.RoomPrior()),
    "shoebox": Condition(rgi.RoomPrior(tilt_deg=0)),
    "mid-height": Condition(rgi.RoomPrior(floor=(1.1, 1.5)), is_mid_height=True),
    "soundbar": _SOUNDBAR,
    "furnished": _SOUNDBAR._replace(effects=_FURNITURE, is_furnished=True),
    "office": Condition(
        replace(_SOUNDBAR.prior, yaw_deg=20),
        replace(_FURNITURE, wall_loss_db=(10, 10), dead_walls=1),
        is_furnished=True,
    ),
    "home": _HOME,
    "3-d": _ANY_BEARING._replace(array=rgi.SpatialArray(_TWO_RINGS), position_count=1),
    "home-fused": _HOME_FUSED,
    "study": _STUDY,
    "ring": _ANY_BEARING._replace(array=rgi.SpatialArray(make_ring(8, 0.1))),
    "bare-shapes": _SOUNDBAR._replace(
        prior=replace(_LARGE_HOME, shapes=("l", "t", "cut-corner"), floor_nearer=True),
        position_count=3,
    ),
    "l-shape": _HOME_FUSED._replace(prior=replace(_LARGE_HOME, shapes=("l",))),
    "attic": _HOME_FUSED._replace(prior=replace(HOME.prior, shapes=("attic",), height=(2.7, 3.5))),
    "surround": _SURROUND,
    "stereo": Condition(
        replace(HOME.prior, back=(0.3, 1.0), side=(1.5, 3.3), microphone_distance=(1.5, 3.5)),
        replace(HOME.effects, latency=(0.0, 0.0)),
        rgi.LinearArray.uniform(2, 2.0),
        position_count=4,
        is_furnished=True,
    ),
}


def simulate_case(name: str, seed: int, index: int) -> Case:
    """Simulate room `index` of the condition `name`. It depends only on the three arguments."""
    condition = CONDITIONS[name]
    rng = np.random.default_rng([seed, zlib.crc32(name.encode()), index])
    key = jax.random.key(rng.integers(2**31))
    room = None
    if condition.is_mid_height:
        room = jax.device_get(rgi.sample_rooms(key, 1, condition.prior)).take(0)
        ceiling = room.distances[4] + rng.uniform(0, MAX_MID_HEIGHT_OFFSET)
        room = room._replace(distances=np.append(room.distances[:5], np.float32(ceiling)))
    room, _, _, rirs = simulate_example(
        key,
        condition.array,
        SAMPLE_RATE,
        effects=condition.effects,
        prior=condition.prior,
        room=room,
        positions=condition.position_count,
        duration=DURATION,
    )
    stated_floor = room.walls.distance[-2] + rng.uniform(-MAX_FLOOR_OFFSET, MAX_FLOOR_OFFSET)
    return Case(room, np.asarray(rirs, np.float32), float(stated_floor))


def load_case(cache_directory: Path, name: str, seed: int, index: int) -> Case:
    """Read a case from `cache_directory`, after simulating and storing it if it is absent."""
    path = cache_directory / "responses" / f"seed-{seed}" / name / f"{index}.npz"
    if not path.exists():
        room, rirs, stated_floor = simulate_case(name, seed, index)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".tmp.npz")
        np.savez(temporary_path, rirs=rirs, stated_floor=stated_floor, **room._asdict())
        temporary_path.replace(path)
    with np.load(path) as arrays:
        room_type = rgi.PolygonRoom if "corners" in arrays else rgi.Room
        room = room_type(*(arrays[field] for field in room_type._fields))
        return Case(room, arrays["rirs"], float(arrays["stated_floor"]))


def get_constraints(condition: Condition, case: Case, method: str) -> dict[str, Any]:
    """Return the options of `rgi.fuse` that tell floor from ceiling, and a pair's latency."""
    if condition.is_furnished and method != "crnn":  # crnn accepts no bounds
        interval = case.stated_floor - FLOOR_TOLERANCE, case.stated_floor + FLOOR_TOLERANCE
        timing = {"latency": 0.0} if condition.array.channels == 2 else {}
        return {"bounds": rgi.WallBounds(floor=interval), **timing}
    floor, ceiling = case.room.walls.distance[-2:]
    return {"nearer": "floor" if floor <= ceiling else "ceiling"}
