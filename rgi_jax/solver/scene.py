"""A batch of hypotheses about a room and its measurements.

Each is a column of one matrix, so that the batch is the last axis of everything computed from it,
which is the one that a CPU vectorises.
"""

from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import AnyRoom, Array, get_namespace

RIGHT_ANGLE = np.pi / 2
MAX_SIDES = 12
MAX_LEVEL_SLOPE = 0.015  # a smaller ceiling slope is within construction tolerance
FLOOR, CEILING = -2, -1  # surface indices, for any number of sides


@cache
def get_row_slices(sides: int) -> dict[str, slice]:
    """Return each field's rows. Those before `is_detected`, and `sources`, are continuous."""
    sizes = {
        "angles": sides,
        "distances": sides + 2,
        "slope": 2,
        "yaw": 1,
        "attitude": 2,
        "scale_error": 1,
        "is_detected": sides + 2,
        "directive": 2,
        "furnished": 1,
        "damping": 1,
    }
    ends = np.cumsum(list(sizes.values())).tolist()
    rows = {name: slice(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}
    return rows | {"sources": slice(ends[-1], None)}


def _make_row_property(name: str) -> Any:
    return property(lambda scene: scene.values[get_row_slices(scene.sides)[name]])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scenes:
    """Vertical walls in anticlockwise order, a floor, a ceiling, and nuisance parameters.

    The attributes are views of `values`, so a move modifies a copy. Lengths are metres at the
    assumed speed of sound, and angles are radians.

    Attributes:
        angles: Of the side walls' inward normals, from +x.
        distances: From the origin to each surface.
        slope: The ceiling's height gradient along x and y.
        yaw: The room's orientation; unskewed walls differ from it by multiples of a right angle.
        attitude: The array's tilt, as the height gradient of its x and y axes.
        scale_error: The array's apparent size divided by its nominal size, minus 1.
        is_detected: 1 for a surface that returns echoes, and 0 for an absorbing or occluded one.
        directive: 1 if the array is directed forward, and 1 if the source is directed at the array.
        furnished: 1 if furniture is on the floor, 0 if there is none, -1 if vertically flipped.
        damping: The excess loss per reflection: 0 for a home, up to about 3.
        sources: The x, y and z of the single transducer in each recording. Its distance and the
            direct sound's arrival give that recording's latency.
    """

    values: Float[Array, "values batch"]
    sides: int = field(default=4, metadata={"static": True})

    angles = _make_row_property("angles")
    distances = _make_row_property("distances")
    slope = _make_row_property("slope")
    yaw = _make_row_property("yaw")
    attitude = _make_row_property("attitude")
    scale_error = _make_row_property("scale_error")
    is_detected = _make_row_property("is_detected")
    directive = _make_row_property("directive")
    furnished = _make_row_property("furnished")
    damping = _make_row_property("damping")
    sources = _make_row_property("sources")

    @classmethod
    def create_undetected(cls, count: int, observation_count: int, sides: int = 4) -> Self:
        """Return `count` square rooms in which no surface is detected."""
        scenes = cls(
            np.zeros((get_row_slices(sides)["sources"].start + 3 * observation_count, count), "f4"),
            sides,
        )
        scenes.angles[:] = RIGHT_ANGLE * np.arange(1, sides + 1)[:, None]
        scenes.distances[:] = 2.0
        return scenes

    @classmethod
    def from_room(cls, room: AnyRoom) -> Self:
        """Convert rooms with any leading axes, with all surfaces detected and a nominal array."""
        xp, (normals, distances) = get_namespace(*room), room.walls
        angles, zero = xp.arctan2(normals[..., :FLOOR, 1], normals[..., :FLOOR, 0]), 0 * distances
        parts = [angles, distances, room.polygon.slope, angles[..., :1], zero[..., :3], zero + 1]
        values = xp.concatenate([*parts, zero[..., :4], room.microphone], axis=-1)
        return cls(values.reshape(-1, values.shape[-1]).T.astype("float32"), angles.shape[-1])

    @classmethod
    def concatenate(cls, *batches: Self) -> Self:
        return cls(np.concatenate([batch.values for batch in batches], axis=1), batches[0].sides)

    def __len__(self) -> int:
        return self.values.shape[1]

    def __getitem__(self, index: Any) -> Self:
        """Return a copy of the scenes at `index`."""
        selected_indices = np.atleast_1d(np.arange(len(self))[index])
        return type(self)(self.values.take(selected_indices, axis=1), self.sides)

    def repeat_scenes(self, count: int) -> Self:
        return type(self)(np.repeat(self.values, count, axis=1), self.sides)

    def source(self, index: int = 0) -> Float[Array, "3 batch"]:
        return self.sources[3 * index : 3 * index + 3]

    def select_source(self, index: int) -> Self:
        """Return the same rooms with only source `index`."""
        room = self.values[: get_row_slices(self.sides)["sources"].start]
        return type(self)(get_namespace(room).concatenate([room, self.source(index)]), self.sides)

    @property
    def normals(self) -> Float[Array, "3 surfaces batch"]:
        xp = get_namespace(self.values)
        zero, length = 0 * self.yaw, xp.sqrt(1 + self.slope[:1] ** 2 + self.slope[1:] ** 2)
        x = [xp.cos(self.angles), zero, self.slope[:1] / length]
        y = [xp.sin(self.angles), zero, self.slope[1:] / length]
        z = [0 * self.angles, zero + 1, -1 / length]
        return xp.stack([xp.concatenate(parts) for parts in (x, y, z)])

    @property
    def skew_angles(self) -> Float[Array, "sides batch"]:
        """Each side wall's angle from the nearest axis of the room, in radians."""
        return wrap_to_right_angle(self.angles - self.yaw)

    @property
    def quadrants(self) -> Float[Array, "sides batch"]:
        """Which of back, right, front and left each side wall faces most like, from 0 to 3."""
        rotated = (self.angles - wrap_to_right_angle(self.yaw)) / RIGHT_ANGLE
        return (get_namespace(rotated).round(rotated) - 1) % 4

    @property
    def corners(self) -> Float[Array, "2 sides batch"]:
        """Where each side wall meets the one before it."""
        xp = get_namespace(self.values)
        x, y, d = xp.cos(self.angles), xp.sin(self.angles), self.distances[:FLOOR]
        xb, yb, db = (xp.roll(component, 1, axis=0) for component in (x, y, d))
        sine = xb * y - yb * x
        return xp.stack([d * yb - db * y, db * x - d * xb]) / xp.where(sine == 0, 1e-9, sine)

    @property
    def lengths(self) -> Float[Array, "sides batch"]:
        """The side walls' lengths; negative if a wall's corners are in reverse order."""
        xp = get_namespace(self.values)
        edges = xp.roll(self.corners, -1, axis=1) - self.corners
        return edges[0] * xp.sin(self.angles) - edges[1] * xp.cos(self.angles)

    def compute_apparent_cosines(
        self, directions: Float[Array, "3 *points batch"], axes: Float[Array, "3 3"]
    ) -> Float[Array, "3 *points batch"]:
        """Return the principal-axis cosines that the array measures for true `directions`."""
        x, y, z = directions
        tilt_x, tilt_y = self.attitude
        tilted = [
            x * (1 - tilt_x**2 / 2) + tilt_x * z,
            y * (1 - tilt_y**2 / 2) + tilt_y * z,
            z * (1 - (tilt_x**2 + tilt_y**2) / 2) - tilt_x * x - tilt_y * y,
        ]
        cosines = [dot(axis, tilted) * (1 + self.scale_error[0]) for axis in axes]
        return get_namespace(*cosines).stack(cosines)


def wrap_to_right_angle(angles: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    """Subtract the nearest multiple of a right angle from `angles`."""
    return angles - RIGHT_ANGLE * get_namespace(angles).round(angles / RIGHT_ANGLE)


def dot(first: Any, second: Any) -> Any:
    """Return the dot product over a leading axis of size 3, unrolled so that XLA fuses it."""
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


def compute_norm(vectors: Any) -> Any:
    squared = dot(vectors, vectors)
    return get_namespace(squared).sqrt(squared + 1e-12)


def mirror_points(points: Any, normals: Any, distances: Any) -> Any:
    """Reflect `points` across planes. Coordinates are on the leading axis."""
    return points - 2 * (dot(points, normals) + distances) * normals
