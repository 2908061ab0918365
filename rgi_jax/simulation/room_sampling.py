"""Random rooms."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError
from rgi_jax.geometry import (
    CEILING,
    FLOOR,
    AnyArray,
    AnyRoom,
    Array,
    Room,
    compute_safe_norm,
    is_valid,
    require_static,
)
from rgi_jax.geometry.image_sources import enumerate_surface_sequences, trace_paths
from rgi_jax.simulation.batching import map_rooms
from rgi_jax.simulation.shapes import Shape, sample_polygon_room
from rgi_jax.simulation.uniform_ranges import UNIT_RANGE, Range, check_ranges, draw_uniform

VERTICAL_CLEARANCE = 0.05  # metres between the microphone and the floor or ceiling
DIRECT_PATH_CLEARANCE = 0.3  # metres between the direct path and any corner
MICROPHONE_SEPARATION = 0.5  # metres between the positions in one room, where the room allows it
MAX_DRAWS = 1000  # a prior that is rejected this many times in a row is treated as infeasible
CANDIDATE_COUNT = 32  # microphone positions per room, so that rejection does not favour large rooms
MAX_ROTATION_DEG = 45.0  # a wall rotated further would have the name of its neighbour


@dataclass(frozen=True)
class RoomPrior:
    """Uniform ranges for rooms, in metres. The defaults are the paper's, except the distances.

    Attributes:
        back, side, front, floor: Distances from the array's centre; `side` is left and right.
        height: From floor to ceiling. In an attic, at the centre of the floor plan.
        tilt_deg: The maximum independent rotation of each side wall.
        yaw_deg: The maximum rotation of the whole room about the array.
        absorption: Each surface's energy absorption coefficient.
        microphone_z: The microphone's height above the array.
        microphone_clearance: Its minimum distance from the side walls and the array's axis.
        array_length: The extent along x of the largest array that must fit.
        array_depth, array_height: Its extent along y and z. `holding` sets all three.
        array_clearance: The array's minimum distance from every surface.
        floor_nearer: Whether the floor is always nearer to the array than the ceiling is.
        microphone_height: The microphone's height above the floor. It overrides `microphone_z`.
        microphone_distance: Its distance from the array's centre; by default unrestricted.
        microphone_in_front: Whether the microphone has positive y, as a line array requires.
        shapes: Sampled with equal probability. With any except "box", rooms are `PolygonRoom`s.

    Raises:
        InputError: If a range is reversed, not finite, or outside its physical limits.
    """

    back: Range = (0.2, 1.0)
    side: Range = (1.0, 3.5)
    front: Range = (2.5, 6.0)
    floor: Range = (0.5, 1.5)
    height: Range = (2.2, 4.0)
    tilt_deg: float = 15.0
    yaw_deg: float = 0.0
    absorption: Range = (0.1, 0.9)
    microphone_z: Range = (0.0, 0.0)
    microphone_clearance: float = 0.5
    array_length: float = 0.72
    array_depth: float = 0.0
    array_height: float = 0.0
    array_clearance: float = 0.05
    floor_nearer: bool = True
    microphone_height: Range | None = None
    microphone_distance: Range | None = None
    microphone_in_front: bool = True
    shapes: tuple[Shape, ...] = ("box",)

    def __post_init__(self) -> None:
        if not (self.shapes and set(self.shapes) <= set(get_args(Shape))):
            choices = ", ".join(get_args(Shape))
            raise InputError(f"shapes must list some of {choices}, not {self.shapes!r}.")
        check_ranges(self)
        for name in ("back", "side", "front", "floor", "height"):
            if min(value := getattr(self, name)) <= 0:
                raise InputError(f"{name} must be positive, not {value}.")
        if not 0 <= self.absorption[0] <= self.absorption[1] <= 1:
            raise InputError(f"absorption must lie between 0 and 1, not in {self.absorption}.")
        array_fields = ("array_clearance", "array_length", "array_depth", "array_height")
        for name in ("microphone_clearance", *array_fields, "tilt_deg", "yaw_deg"):
            if (value := getattr(self, name)) < 0:
                raise InputError(f"{name} cannot be negative, but is {value}.")
        if self.tilt_deg + self.yaw_deg > MAX_ROTATION_DEG:
            raise InputError(
                f"tilt_deg + yaw_deg must be at most {MAX_ROTATION_DEG:g}, "
                f"not {self.tilt_deg} + {self.yaw_deg}."
            )

    def can_contain(self, array: AnyArray) -> bool:
        """Return whether the extent of `array` is within this prior's array size."""
        size = _measure_extent(array)
        return bool((size <= np.add(self._array_size, 1e-6)).all())

    def holding(self, array: AnyArray) -> "RoomPrior":
        """Adapt this prior to an array.

        Args:
            array: The array that every room must contain.

        Returns:
            A prior with the array's size, whose distances are increased if it would not fit.

        Raises:
            InputError: If `array` is traced.
        """
        length, depth, height = _measure_extent(array).tolist()

        def shift_range(bounds: Range, extent: float) -> Range:
            required = extent / 2 + self.array_clearance
            shift = required - bounds[0] if required > sum(bounds) / 2 else 0.0
            return bounds[0] + shift, bounds[1] + shift

        floor = shift_range(self.floor, height)
        extra_height = 2 * (floor[0] - self.floor[0])
        return replace(
            self,
            array_length=length,
            array_depth=depth,
            array_height=height,
            back=shift_range(self.back, depth),
            side=shift_range(self.side, length),
            front=shift_range(self.front, depth),
            floor=floor,
            height=(self.height[0] + extra_height, self.height[1] + extra_height),
        )

    @property
    def _array_size(self) -> tuple[float, float, float]:
        return self.array_length, self.array_depth, self.array_height


PAPER_PRIOR = RoomPrior()


def _measure_extent(array: AnyArray) -> Float[np.ndarray, "3"]:
    require_static("RoomPrior", "Set array_length, array_depth and array_height.", array=array)
    return np.ptp(jax.device_get(array).elements, axis=0)


def sample_rooms(key: PRNGKeyArray, count: int, prior: RoomPrior = PAPER_PRIOR) -> Any:
    """Sample rooms that contain the array and a microphone with a line of sight to it.

    Args:
        key: The random key.
        count: The number of rooms. Static under `jit`.
        prior: The distribution of the rooms.

    Returns:
        A `Room` with one batch axis, or a padded `PolygonRoom` if `prior.shapes` has any shape
        other than "box".

    Raises:
        InputError: If `count` is negative, or no room satisfies `prior`. Under `jit` the latter
            gives rooms of NaN instead.
    """
    require_static("sample_rooms", count=count)
    if count < 0:
        raise InputError(f"count cannot be negative, but is {count}.")
    rooms = _sample_rooms(key, count, prior)
    if is_concrete(rooms) and np.isnan(rooms.microphone).any():
        raise InputError(
            f"no room fits this prior: side {prior.side}, back {prior.back} and front "
            f"{prior.front} must leave space for array_length {prior.array_length:g} and "
            f"microphone_clearance {prior.microphone_clearance:g}, and height {prior.height} must "
            f"exceed twice floor {prior.floor}."
        )
    return rooms


def sample_microphones(
    key: PRNGKeyArray, rooms: AnyRoom, count: int, prior: RoomPrior = PAPER_PRIOR
) -> Float[Array, "*batch positions 3"]:
    """Sample several microphone positions per room, 0.5 m from each other where the room allows.

    Args:
        key: The random key.
        rooms: One room, or a batch.
        count: The number of positions per room. Static under `jit`.
        prior: The constraints on the microphone's position.

    Returns:
        The positions in metres. Position 0 is `rooms.microphone`.

    Raises:
        InputError: If `count` is less than 1.
    """
    require_static("sample_microphones", count=count)
    if count < 1:
        raise InputError(f"count must be at least one position, not {count}.")
    keys = jax.random.split(key, rooms.batch_shape)
    return map_rooms(_sample_positions, rooms, keys, static=(count, prior), cpu_width=256)


def _sample_positions(room: AnyRoom, key: PRNGKeyArray, count: int, prior: RoomPrior) -> Array:
    samples = draw_uniform(key, **_get_candidate_ranges(prior, 8 * CANDIDATE_COUNT))
    candidates, is_allowed = _build_candidates(room, samples, prior)
    candidates = jnp.where(is_allowed[:, None], candidates, room.microphone)

    def select_next(state: tuple, _: None) -> tuple[tuple, Array]:
        previous, separations = state
        separations = jnp.minimum(separations, compute_safe_norm(candidates - previous))
        return (candidates[separations.argmax()], separations), previous

    initial = room.microphone, jnp.full(len(candidates), MICROPHONE_SEPARATION)
    return jax.lax.scan(select_next, initial, length=count)[1]


@partial(jax.jit, static_argnames=("count", "prior"))
def _sample_rooms(key: PRNGKeyArray, count: int, prior: RoomPrior) -> AnyRoom:
    def sample_room(key: PRNGKeyArray) -> AnyRoom:
        # Sampled outside the rejection loop, so that often-rejected shapes keep their probability.
        shape_index = jax.random.choice(jax.random.fold_in(key, MAX_DRAWS), len(prior.shapes))
        propose = partial(_propose_room, shape_index=shape_index, prior=prior)
        _, room, is_accepted = jax.lax.while_loop(
            lambda state: ~state[2] & (state[0] < MAX_DRAWS),
            lambda state: (state[0] + 1, *propose(jax.random.fold_in(key, state[0]))),
            (0, *jax.tree.map(jnp.zeros_like, jax.eval_shape(propose, key))),
        )
        return jax.tree.map(lambda field: jnp.where(is_accepted, field, jnp.nan), room)

    return jax.vmap(sample_room)(jax.random.split(key, count))


def _propose_room(
    key: PRNGKeyArray, shape_index: Int[Array, ""], prior: RoomPrior
) -> tuple[AnyRoom, Bool[jax.Array, ""]]:
    """Return one sample from the ranges of `prior`, and whether it meets the constraints."""
    tilt, yaw = np.deg2rad([prior.tilt_deg, prior.yaw_deg])
    samples = draw_uniform(
        key,
        lengths=[prior.back, prior.side, prior.front, prior.side, prior.floor, prior.height],
        tilts=[(-tilt, tilt)] * 4,
        yaw=(-yaw, yaw),
        absorption=[prior.absorption] * 6,
        **_get_candidate_ranges(prior, CANDIDATE_COUNT),
    )
    distances = samples["lengths"].at[CEILING].add(-samples["lengths"][FLOOR])
    box = Room(distances, samples["tilts"] + samples["yaw"], jnp.zeros(3), samples["absorption"])
    room: AnyRoom = box
    if set(prior.shapes) != {"box"}:
        shape_key = jax.random.fold_in(key, 0)
        room = sample_polygon_room(shape_key, box, prior.shapes, shape_index, prior.absorption)
    candidates, is_allowed = _build_candidates(room, samples, prior)
    array_corners = np.array(list(product((-0.5, 0.5), repeat=3))) * prior._array_size
    is_accepted = jnp.any(is_allowed) & is_valid(box)
    is_accepted &= is_valid(room, array_corners, prior.array_clearance)
    if prior.floor_nearer:
        is_accepted &= room.polygon.ceiling > room.polygon.floor
    return room._replace(microphone=candidates[is_allowed.argmax()]), is_accepted


def _get_candidate_ranges(prior: RoomPrior, count: int) -> dict[str, list]:
    height = prior.microphone_height or prior.microphone_z
    return {"xy": [[UNIT_RANGE, UNIT_RANGE]] * count, "z": [height] * count}


def _build_candidates(
    room: AnyRoom, samples: dict[str, jax.Array], prior: RoomPrior
) -> tuple[Float[Array, "candidates 3"], Bool[Array, "candidates"]]:
    """Convert `samples` to microphone positions, and return which of them `prior` allows."""
    polygon = room.polygon
    low, high = polygon.corners.min(axis=0), polygon.corners.max(axis=0)
    z = samples["z"] - polygon.floor if prior.microphone_height else samples["z"]
    candidates = jnp.column_stack([low + (high - low) * samples["xy"], z])
    required = [prior.microphone_clearance] * len(polygon.corners) + [VERTICAL_CLEARANCE] * 2
    is_allowed = (polygon.compute_clearances(candidates) >= np.array(required)).all(axis=1)
    distances = compute_safe_norm(candidates)
    if prior.microphone_in_front:
        is_allowed &= candidates[:, 1] >= prior.microphone_clearance
    else:
        is_allowed &= distances >= prior.microphone_clearance + max(prior._array_size) / 2
    if prior.microphone_distance:
        min_distance, max_distance = prior.microphone_distance
        is_allowed &= (distances >= min_distance) & (distances <= max_distance)
    if not isinstance(room, Room):
        direct = enumerate_surface_sequences(len(room.absorption), 0)
        _, margins = trace_paths(room._replace(microphone=jnp.zeros(3)), candidates, direct)
        is_allowed &= margins[:, 0] > DIRECT_PATH_CLEARANCE
    return candidates, is_allowed
