"""Six-wall rooms."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Complex, Float

from rgi_jax.geometry.backend import Array, get_namespace, index_field
from rgi_jax.geometry.polygons import PolygonRoom
from rgi_jax.geometry.walls import Wall, compute_bisector, compute_clearance, reflect_points

SPEED_OF_SOUND = 343.0  # m/s, in air at 20 degrees Celsius
OCTAVE_BANDS_HZ = (125, 250, 500, 1000, 2000, 4000, 8000, 16000)  # centre frequencies
WALL_NAMES = ("back", "right", "front", "left", "floor", "ceiling")
FLOOR, CEILING = 4, 5
VERTICAL_FLIP_PERMUTATION = np.array([0, 1, 2, 3, CEILING, FLOOR])
# The side walls' inward normals in a square room, as x + iy; the walls run anticlockwise.
SQUARE_NORMALS = np.array([1j, -1, -1j, 1])
NEXT_SIDE, PREVIOUS_SIDE = np.array([[1, 2, 3, 0], [3, 0, 1, 2]], np.int32)
MAX_TILT = np.pi / 4  # radians; a wall rotated further is labelled as its neighbour
MIN_CLEARANCE = 0.01  # metres from any wall to the array's centre and to the microphone
# Tried in order until the polygon is valid.
TILT_FACTORS = np.append(0.9 ** np.arange(31), 0).astype(np.float32)


class Room(NamedTuple):
    """A convex prism that contains the array and a microphone. Walls follow `WALL_NAMES`.

    Attributes:
        distances: From the array's centre to each wall, in metres.
        tilts: Each side wall's rotation from square, in radians, anticlockwise from above.
        microphone: The position of the single transducer, in metres.
        absorption: Each wall's energy absorption coefficient, from 0 to 1. For `simulate`
            it may have a further last axis, with up to eight octave bands from 125 Hz.
    """

    distances: Float[Array, "*batch 6"]
    tilts: Float[Array, "*batch 4"]
    microphone: Float[Array, "*batch 3"]
    absorption: Float[Array, "*batch 6"] | Float[Array, "*batch 6 bands"]

    @property
    def walls(self) -> Wall:
        """All six walls, along the last batch axis."""
        xp = get_namespace(self.tilts)
        sides = tilts_to_normals(self.tilts)
        zeros = xp.zeros_like(self.tilts)
        normals = xp.stack([sides.real, sides.imag, zeros], axis=-1)
        vertical = xp.zeros_like(normals[..., :2, :]) + xp.asarray([[0, 0, 1], [0, 0, -1]], "int8")
        return Wall(xp.concatenate([normals, vertical], axis=-2), self.distances)

    @property
    def corners(self) -> Float[Array, "*batch 4 2"]:
        """The floor plan, anticlockwise: side wall i runs from corner i to corner i + 1."""
        points = compute_plan_corners(tilts_to_normals(self.tilts), self.distances[..., :4])
        return get_namespace(points).stack([points.real, points.imag], axis=-1)

    @property
    def height(self) -> Float[Array, "*batch"]:
        return self.distances[..., FLOOR] + self.distances[..., CEILING]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.distances.shape[:-1]

    @property
    def polygon(self) -> PolygonRoom:
        """The equivalent `PolygonRoom`, with its surfaces in the same order."""
        floor, ceiling = self.distances[..., FLOOR], self.distances[..., CEILING]
        slope = 0 * self.distances[..., :2]
        return PolygonRoom(self.corners, floor, ceiling, slope, self.microphone, self.absorption)

    def take(self, index: Any) -> "Room":
        """Return the room or rooms at `index`, which is any NumPy index of the batch axes."""
        return Room(*(index_field(field, index) for field in self))


AnyRoom: TypeAlias = Room | PolygonRoom


def has_octave_bands(room: AnyRoom) -> bool:
    """Return whether `room.absorption` has a band axis. All fields must have the batch axes."""
    return room.absorption.ndim == len(room.batch_shape) + 2


def tilts_to_normals(tilts: Float[Array, "*batch 4"]) -> Complex[Array, "*batch 4"]:
    """Convert `tilts` in radians to the side walls' inward normals, as x + iy."""
    xp = get_namespace(tilts)
    return xp.exp(1j * tilts) * xp.asarray(SQUARE_NORMALS, "complex64")


def normals_to_tilts(normals: Complex[Array, "*batch 4"]) -> Float[Array, "*batch 4"]:
    """Invert `tilts_to_normals`. `normals` need not have unit length."""
    xp = get_namespace(normals)
    return xp.angle(normals * xp.asarray(SQUARE_NORMALS.conj(), "complex64"))


def compute_plan_corners(
    normals: Complex[Array, "*batch 4"], distances: Float[Array, "*batch 4"]
) -> Complex[Array, "*batch 4"]:
    """Return the intersection of each side wall with the previous one, as x + iy in metres."""
    previous_normals = normals[..., PREVIOUS_SIDE]
    numerators = distances[..., PREVIOUS_SIDE] * normals - distances * previous_normals
    return 1j * numerators / (previous_normals.conj() * normals).imag


def compute_first_order_images(room: Room) -> Float[Array, "*batch 6 3"]:
    """Return the first-order image of `room.microphone` in each wall, in metres."""
    return reflect_points(room.microphone[..., None, :], room.walls)


def images_to_room(
    microphone: Float[Array, "*batch 3"], images: Float[Array, "*batch 6 3"]
) -> Room:
    """Invert `compute_first_order_images`. The absorption of the returned room is 0."""
    normals, distances = compute_bisector(microphone[..., None, :], images)
    tilts = normals_to_tilts(normals[..., :4, 0] + 1j * normals[..., :4, 1])
    return Room(distances, tilts, microphone, get_namespace(distances).zeros_like(distances))


def compute_wall_lengths(
    normals: Complex[Array, "*batch 4"], distances: Float[Array, "*batch 4"]
) -> Float[Array, "*batch 4"]:
    """Return the side walls' lengths in metres. All are positive only for a convex plan."""
    corners = compute_plan_corners(normals, distances)
    return -(normals.conj() * (corners[..., NEXT_SIDE] - corners)).imag


def make_enclosing_room(room: Room) -> Room:
    """Reduce tilts and move walls outward until they enclose the array centre and microphone."""
    xp = get_namespace(*room)
    tilts = xp.clip(room.tilts, -0.99 * MAX_TILT, 0.99 * MAX_TILT)
    candidates = Room(*(field[..., None, :] for field in room))
    candidates = candidates._replace(tilts=TILT_FACTORS[:, None] * tilts[..., None, :])
    required_distances = candidates.distances - compute_clearance(
        candidates.microphone[..., None, :], candidates.walls
    )
    distances = xp.maximum(candidates.distances, xp.maximum(required_distances, 0) + MIN_CLEARANCE)
    lengths = compute_wall_lengths(tilts_to_normals(candidates.tilts), distances[..., :4])
    first_valid = (lengths > MIN_CLEARANCE).all(axis=-1).argmax(axis=-1)[..., None, None]
    return room._replace(
        distances=xp.take_along_axis(distances, first_valid, axis=-2)[..., 0, :],
        tilts=xp.take_along_axis(candidates.tilts, first_valid, axis=-2)[..., 0, :],
    )
