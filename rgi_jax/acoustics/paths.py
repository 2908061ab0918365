"""The specular paths of an estimated room, with their reflection points and steering delays."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import PolygonRoom, compute_clearance
from rgi_jax.geometry.image_sources import enumerate_surface_sequences, trace_paths
from rgi_jax.results.acoustics import Reflection
from rgi_jax.results.types import Point, RoomEstimate, as_point

MAX_ORDER = 2  # higher orders are weak and dense enough to be treated as background
EDGE_TOLERANCE = 1e-6  # metres: a path through a square corner has a margin of zero


class Paths(NamedTuple):
    """The paths between the array's centre and one position. The first is the direct sound.

    Attributes:
        walls: Each path's reflection sequence, from the array.
        images: The position's image source for each path.
        amplitudes: The product of the reflectivities on each path, divided by its length.
    """

    walls: list[tuple[str, ...]]
    images: Float[np.ndarray, "paths 3"]
    amplitudes: Float[np.ndarray, "paths"]


def find_paths(result: RoomEstimate, room: PolygonRoom, position: int) -> Paths:
    """Return the visible paths to microphone `position` that meet only detected walls of `room`."""
    names = result.surfaces
    sequences = enumerate_surface_sequences(len(names), MAX_ORDER)
    room = room._replace(microphone=np.array(result.microphones[position], float))
    images, margins = trace_paths(room, np.zeros(3), sequences)
    # The padding index -1 selects the appended element.
    is_open = np.append([result.walls[name].is_open for name in names], False)
    is_visible = (margins > -EDGE_TOLERANCE) & ~is_open[sequences].any(axis=1)
    is_visible[0] = True
    sequences, images = sequences[is_visible], np.asarray(images)[is_visible]
    gains = np.append(np.sqrt(np.clip(1 - room.absorption, 0, 1)), 1)[sequences].prod(axis=1)
    return Paths(
        [tuple(names[index] for index in row if index >= 0) for row in sequences.tolist()],
        images,
        gains / np.maximum(np.linalg.norm(images, axis=1), 1e-3),
    )


def compute_reflection_point(result: RoomEstimate, paths: Paths, name: str) -> Point | None:
    """Return where the first-order path meets the wall `name`, or None if there is no such path."""
    if (name,) not in paths.walls:
        return None
    image = paths.images[paths.walls.index((name,))]
    plane = result.planes((name,))
    fraction = plane.distance[0] / (plane.distance[0] - compute_clearance(image, plane)[0])
    return as_point((fraction * image).round(4))


def describe_reflection(
    result: RoomEstimate, paths: Paths, name: str, level_db: float | None
) -> Reflection | None:
    """Return the delay and steering of the first-order path via the wall `name`, if it exists."""
    if (name,) not in paths.walls:
        return None
    x, y, z = image = paths.images[paths.walls.index((name,))]
    delay = (np.linalg.norm(image) - np.linalg.norm(paths.images[0])) / result.speed_of_sound
    distances = np.linalg.norm(result.element_positions - image, axis=1)
    steering_delays = (distances.max(initial=0) - distances) / result.speed_of_sound
    return Reflection(
        delay=round(float(delay), 7),
        level_db=level_db,
        azimuth_deg=round(float(np.degrees(np.arctan2(y, x))), 2),
        elevation_deg=round(float(np.degrees(np.arctan2(z, np.hypot(x, y)))), 2),
        steering_delays=tuple(steering_delays.round(7).tolist()),
    )


def compute_delays(
    result: RoomEstimate, images: Float[np.ndarray, "paths 3"], channels: np.ndarray
) -> Float[np.ndarray, "paths channels"]:
    """Return each image's delay at each of `channels`, in seconds after that of the first image."""
    distances = np.linalg.norm(images[:, None] - result.element_positions[channels], axis=-1)
    return (distances - distances[0]) / result.speed_of_sound
