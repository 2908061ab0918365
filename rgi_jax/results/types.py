"""An estimated room as immutable values, and the geometry derived from them."""

import math
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import (
    SPEED_OF_SOUND,
    SQUARE_NORMALS,
    WALL_NAMES,
    AnyArray,
    AnyRoom,
    Array,
    PolygonRoom,
    Room,
    Wall,
    compute_clearance,
    normals_to_tilts,
)
from rgi_jax.results.acoustics import Acoustics, Point

Interval = tuple[float, float | None]  # 95% bounds; the upper one is None if it is unbounded
Status = Literal["reliable", "given", "uncertain", "undetected"]
Estimate = TypeVar("Estimate")

RELIABLE_METRES, RELIABLE_DEGREES = 0.05, 2.0  # the error bounds of a reliable wall
TYPICAL_REFLECTIVITY = 0.8  # of a furnished room's wall; the default where none was measured
ANGLE_EPSILON = 1e-6  # radians: a smaller slope or rotation is rounding error
ALIGNMENT_TOLERANCE = math.radians(5)  # within which a reflector is horizontal or vertical
MAX_DISPLAYED_REFLECTORS = 3  # a furnished room has dozens, which would obscure its walls
PATCH_SIZE = 0.7  # metres: the drawn size of a reflector, whose true extent is unknown
SIDE_NAMES: tuple[str, ...] = WALL_NAMES[:4]
EXTENT_WALLS = {
    "width": ("left", "right"),
    "depth": ("back", "front"),
    "height": ("floor", "ceiling"),
}
INTERVAL_NAMES = (*EXTENT_WALLS, "area", "volume")


def as_point(values: Float[Array, "3"]) -> Point:
    """Convert an array of three coordinates to a tuple of floats."""
    x, y, z = (float(value) + 0.0 for value in values)  # adding zero converts -0.0 to 0.0
    return x, y, z


@dataclass(frozen=True)
class WallEstimate:
    """An estimated wall, `normal . p + distance = 0`.

    Attributes:
        normal: The unit normal, pointing into the room.
        distance: From the array's centre, in metres; negative if that lies behind an inner wall.
        distance_std: Its standard deviation in metres, given that the right echoes were matched;
            None if the method does not estimate it.
        angle_std_deg: The same for the normal's direction.
        reliable: Whether the wall is almost surely within 5 cm and 2 degrees.
        reflectivity: The specular pressure reflection coefficient, if it could be measured.
        rivals: The distances of alternative solutions, where there are only a few.
        probability: That the wall is within 5 cm and 2 degrees.
        distance_interval: The 95% interval of `distance`. The upper bound is None if the wall may
            be out of range or absent.
        status: "reliable" if and only if `reliable` is true. Otherwise "given" if the user
            specified the distance, "undetected" if `distance` only closes the floor plan, and by
            default "uncertain".
    """

    normal: Point
    distance: float
    distance_std: float | None = None
    angle_std_deg: float | None = None
    reliable: bool = False
    reflectivity: float | None = None
    rivals: tuple[float, ...] = ()
    probability: float | None = None
    distance_interval: Interval | None = None
    status: Status = "uncertain"

    def __post_init__(self) -> None:
        # `reliable` takes precedence, so that `replace(wall, reliable=...)` stays consistent.
        if self.reliable != (self.status == "reliable"):
            object.__setattr__(self, "status", "reliable" if self.reliable else "uncertain")

    @property
    def is_known(self) -> bool:
        """Whether the distance is reliable or was given."""
        return self.status in ("reliable", "given")

    @property
    def is_open(self) -> bool:
        """Whether the wall is undetected, so that `distance` must not be displayed."""
        return self.status == "undetected"


@dataclass(frozen=True)
class Reflector:
    """A detected plane that is not a wall, such as a table top or the front of a cabinet.

    Attributes:
        normal, distance: Its plane, as for a wall; the normal points to the side that reflects.
        log_odds: The strength of the evidence for it, in nats.
        point: The reflection point of its strongest echo.
        probability: That it exists.
    """

    normal: Point
    distance: float
    log_odds: float = 0.0
    point: Point | None = None
    probability: float | None = None

    @property
    def is_level(self) -> bool:
        return abs(self.normal[2]) > math.cos(ALIGNMENT_TOLERANCE)

    @property
    def is_upright(self) -> bool:
        return abs(self.normal[2]) < math.sin(ALIGNMENT_TOLERANCE)


@dataclass(frozen=True)
class Echo:
    """One arrival at the array.

    Attributes:
        distance: Its path length to the array's centre in metres, without latency.
        angle_deg: Its angle from the +x axis, 0 to 180.
        strength: Its amplitude times its distance, relative to the direct sound's.
        walls: Its reflection sequence from the array: empty for the direct sound, and None if
            the room does not explain it.
        microphone: The index of the position at which it was recorded.
        direction: The unit vector from the array's centre to its image source, if the array or
            the room determines that.
    """

    distance: float
    angle_deg: float
    strength: float
    walls: tuple[str, ...] | None = None
    microphone: int = 0
    direction: Point | None = None


@dataclass(frozen=True)
class NextStep:
    """The further measurement that is expected to improve a result most.

    Attributes:
        text: The instruction, as a sentence.
        option: The command-line option that takes the measurement, such as "--floor".
        position: Where to put the microphone, if the step is another recording.
    """

    text: str
    option: str | None = None
    position: Point | None = None


@dataclass(frozen=True)
class RoomEstimate:
    """An estimated room.

    Attributes:
        method: The name of the method that estimated it.
        walls: The six of `WALL_NAMES`, which are the outermost, and any more, such as "right-2".
        microphones: One position for each measurement; several only if they were fused.
        latencies: For each measurement, the seconds from its first sample to the emission.
        array: Each channel's x coordinate.
        speed_of_sound: In metres per second.
        echoes: The detected arrivals, sorted by microphone and then by distance.
        notes: Diagnostic messages to display beside the result.
        elements: The elements' positions in space.
        outline: The side walls' names, anticlockwise around the floor plan.
        reflectors: Detected planes that are not walls, strongest first.
        certain: Which of "width", "depth" and "height" are known to 5 cm although their two
            walls are not.
        intervals: The 95% intervals of "width", "depth", "height", "area" and "volume".
        next_step: The recommended further measurement, if one is needed.
        acoustics: The acoustic parameters, if the responses were analysed.
    """

    method: str
    walls: dict[str, WallEstimate]
    microphones: tuple[Point, ...]
    latencies: tuple[float, ...]
    array: tuple[float, ...]
    speed_of_sound: float
    echoes: tuple[Echo, ...] = ()
    notes: tuple[str, ...] = ()
    elements: tuple[Point, ...] = ()
    outline: tuple[str, ...] = SIDE_NAMES
    reflectors: tuple[Reflector, ...] = ()
    certain: tuple[str, ...] = ()
    intervals: dict[str, Interval] = field(default_factory=dict)
    next_step: NextStep | None = None
    acoustics: Acoustics | None = None

    @classmethod
    def from_room(cls: type[Estimate], room: AnyRoom, array: AnyArray | None = None) -> Estimate:
        """Convert a known room to a result, to draw, save or compare it.

        Args:
            room: One room, without batch axes.
            array: The array in it, if known.

        Returns:
            A result whose method is "truth" and whose walls are all reliable.

        Raises:
            InputError: If `room` is a batch or has fewer than four side walls.
        """
        walls, outline = convert_room_walls(room)
        elements = () if array is None else tuple(map(as_point, np.asarray(array.elements)))
        return cls(  # type: ignore[call-arg]
            method="truth",
            walls=walls,
            microphones=(as_point(np.asarray(room.microphone)),),
            latencies=(0.0,),
            array=tuple(x for x, _, _ in elements),
            speed_of_sound=SPEED_OF_SOUND,
            elements=elements,
            outline=outline,
        )

    @property
    def microphone(self) -> Point:
        return self.microphones[0]

    @property
    def latency(self) -> float:
        return self.latencies[0]

    @property
    def element_positions(self) -> Float[np.ndarray, "channels 3"]:
        """`elements`, or the line of `array` if only that is known."""
        return np.array(self.elements or [(x, 0.0, 0.0) for x in self.array]).reshape(-1, 3)

    @property
    def strongest_reflectors(self) -> tuple[Reflector, ...]:
        """The reflectors that tables and drawings display."""
        return self.reflectors[:MAX_DISPLAYED_REFLECTORS]

    @property
    def is_room_found(self) -> bool:
        """Whether two opposite surfaces were detected, and some surface is probably right."""
        is_bounded = any(
            not any(self.walls[name].is_open for name in pair) for pair in EXTENT_WALLS.values()
        )
        return is_bounded and any(
            wall.is_known or wall.rivals or wall.probability is None or wall.probability >= 0.5
            for wall in self.walls.values()
        )

    @property
    def corners(self) -> tuple[tuple[float, float], ...]:
        """The floor plan, anticlockwise: `outline[i]` runs from corner i to corner i + 1."""
        normals, distances = self.planes(self.outline)
        pairs = np.stack([np.roll(normals[:, :2], 1, axis=0), normals[:, :2]], axis=1)
        offsets = np.stack([np.roll(distances, 1), distances], axis=1)
        points = np.linalg.solve(pairs, -offsets[..., None])[..., 0] + 0.0
        return tuple((x, y) for x, y in points.tolist())

    @property
    def slope(self) -> tuple[float, float]:
        """The gradient of the ceiling's height along x and along y."""
        x, y, z = self.walls["ceiling"].normal
        return -x / z + 0.0, -y / z + 0.0

    @property
    def is_sloping(self) -> bool:
        return math.hypot(*self.slope) > ANGLE_EPSILON

    @property
    def height(self) -> float:
        """From floor to ceiling, through the array's centre."""
        return self.walls["floor"].distance + float(self.compute_ceiling_z(np.zeros(2)))

    @property
    def extents(self) -> dict[str, float]:
        """Width, depth and height in metres.

        Width and depth are the mean distance from each outermost wall's centre to the plane of
        the opposite wall.
        """
        centres = {name: face.mean(axis=0) for name, face in self.faces.items()}
        extents = {}
        for extent in ("width", "depth"):
            pair = EXTENT_WALLS[extent]
            separations = compute_clearance(
                np.array([centres[n] for n in pair]), self.planes(pair[::-1])
            )
            extents[extent] = float(separations.mean())
        return extents | {"height": self.height}

    @property
    def area(self) -> float:
        """Of the floor, in square metres."""
        return float(self.room.polygon.area)

    @property
    def volume(self) -> float:
        """In cubic metres."""
        return float(self.room.polygon.volume)

    @property
    def is_plain(self) -> bool:
        """Whether it has four side walls around a convex plan and a level ceiling, as a `Room`."""
        back = self.outline.index("back")
        if (*self.outline[back:], *self.outline[:back]) != SIDE_NAMES or self.is_sloping:
            return False
        sides = self.planes(SIDE_NAMES).normal @ np.array([1, 1j, 0])
        return bool(((np.roll(sides, 1).conj() * sides).imag > 0).all())

    @property
    def surfaces(self) -> tuple[str, ...]:
        """The walls' names, in the order of `room.walls`."""
        return WALL_NAMES if self.is_plain else (*self.outline, "floor", "ceiling")

    @property
    def room(self) -> AnyRoom:
        """The room as `simulate` and the metrics take it, with the first microphone.

        It is a `Room` if `is_plain`, and otherwise a `PolygonRoom`.
        """
        measured = [self.walls[name].reflectivity for name in self.surfaces]
        reflectivity = np.array([TYPICAL_REFLECTIVITY if r is None else r for r in measured])
        microphone, absorption = np.array(self.microphone), 1 - reflectivity**2
        normals, distances = self.planes(self.surfaces)
        if self.is_plain:
            tilts = normals_to_tilts(normals[:4, 0] + 1j * normals[:4, 1])
            return Room(distances, tilts, microphone, absorption)
        floor, ceiling = map(np.array, distances[-2:])
        corners, slope = np.array(self.corners), np.array(self.slope)
        return PolygonRoom(corners, floor, ceiling, slope, microphone, absorption)

    @property
    def faces(self) -> dict[str, Float[np.ndarray, "_ 3"]]:
        """Each wall's vertices, anticlockwise as seen from outside, in the order of `surfaces`."""
        corners = np.array(self.corners)
        low = np.column_stack([corners, np.full(len(corners), -self.walls["floor"].distance)])
        high = np.column_stack([corners, self.compute_ceiling_z(corners)])
        sides = np.stack([low, np.roll(low, -1, axis=0), np.roll(high, -1, axis=0), high], axis=1)
        faces = dict(zip(self.outline, sides, strict=True)) | {"floor": low[::-1], "ceiling": high}
        return {name: faces[name] for name in self.surfaces}

    def planes(self, names: tuple[str, ...]) -> Wall:
        """Return the walls in `names` as one batch."""
        walls = [self.walls[name] for name in names]
        normals, distances = [w.normal for w in walls], [w.distance for w in walls]
        return Wall(np.array(normals, float), np.array(distances, float))

    def compute_ceiling_z(
        self, points: Float[np.ndarray, "*batch 2"]
    ) -> Float[np.ndarray, "*batch"]:
        """Return the ceiling's z coordinate above `points` of the floor plan."""
        ceiling = self.walls["ceiling"]
        return np.asarray(points @ np.array(self.slope) - ceiling.distance / ceiling.normal[2])

    def compute_patch(self, reflector: Reflector) -> Float[np.ndarray, "4 3"]:
        """Return the square that represents `reflector` in drawings. Its first edge is level."""
        normal = np.array(reflector.normal)
        centre = np.array(reflector.point or np.array(self.microphone) / 2, float)
        centre -= (centre @ normal + reflector.distance) * normal
        tangent = np.cross(normal, [0, 1, 0] if reflector.is_level else [0, 0, 1])
        tangent /= np.linalg.norm(tangent)
        square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * PATCH_SIZE / 2
        return centre + square @ [tangent, np.cross(normal, tangent)]


def get_base_name(name: str) -> str:
    """Return the member of `WALL_NAMES` that `name` is derived from: "right" for "right-2"."""
    return name.partition("-")[0]


def compute_rotation_deg(normal: Point, name: str) -> float:
    """Return the angle of `normal` from that of a square wall called `name`, anticlockwise."""
    square = SQUARE_NORMALS[SIDE_NAMES.index(get_base_name(name))]
    return float(np.angle(complex(*normal[:2]) / square, deg=True))


def has_defined_length(names: tuple[str, ...], walls: dict[str, WallEstimate]) -> list[bool]:
    """Return, for each edge of the closed polygon `names`, whether both its ends were detected."""
    return [
        not any(walls[names[(index + step) % len(names)]].is_open for step in (-1, 0, 1))
        for index in range(len(names))
    ]


def assign_side_names(
    normals: Float[Array, "sides 3"], distances: Float[Array, "sides"]
) -> tuple[str, ...]:
    """Name four or more side walls after the nearest axis directions.

    The names in `SIDE_NAMES` go to the outermost walls. The others are numbered inward from 2.
    """
    from scipy.optimize import linear_sum_assignment

    cosines = (np.asarray(normals)[:, :2] @ [SQUARE_NORMALS.real, SQUARE_NORMALS.imag]).T
    # A metre counts as 8 degrees: distance decides among parallel walls, but not for a cut corner.
    _, outermost = linear_sum_assignment(cosines + 0.01 * np.asarray(distances), maximize=True)
    names = dict(zip(outermost.tolist(), SIDE_NAMES, strict=True))
    for side in np.argsort(-np.asarray(distances), kind="stable").tolist():
        if side not in names:
            base_name = SIDE_NAMES[cosines[:, side].argmax()]
            count = sum(get_base_name(name) == base_name for name in names.values())
            names[side] = f"{base_name}-{count + 1}"
    return tuple(names[side] for side in range(len(distances)))


def convert_room_walls(room: AnyRoom) -> tuple[dict[str, WallEstimate], tuple[str, ...]]:
    """Return the `walls` and `outline` of a result that describes `room` exactly."""
    room = type(room)(*(np.asarray(values, float) for values in room))
    if room.batch_shape:
        raise InputError(
            f"room is a batch of shape {room.batch_shape}, but one room is needed. "
            "Select one with rooms.take(index)."
        )
    indices = np.flatnonzero(room.walls.normal.any(axis=-1))  # a zero normal is padding
    sides = room.walls.normal[indices[:-2]]
    # Coplanar neighbours are one wall.
    is_distinct = np.linalg.norm(sides - np.roll(sides, 1, axis=0), axis=1) > ANGLE_EPSILON
    if is_distinct.sum() < len(SIDE_NAMES):
        raise InputError(
            f"a result has at least four side walls, but room has {is_distinct.sum()}."
        )
    indices = indices[np.append(is_distinct, [True, True])]
    normals, distances, absorption = (values[indices] for values in (*room.walls, room.absorption))
    outline = (
        SIDE_NAMES if isinstance(room, Room) else assign_side_names(normals[:-2], distances[:-2])
    )
    planes = zip(normals, distances.tolist(), np.sqrt(1 - absorption).tolist(), strict=True)
    walls = [WallEstimate(as_point(n), d, reliable=True, reflectivity=r) for n, d, r in planes]
    by_name = dict(zip((*outline, "floor", "ceiling"), walls, strict=True))
    return {name: by_name[name] for name in (*WALL_NAMES, *outline)}, outline
