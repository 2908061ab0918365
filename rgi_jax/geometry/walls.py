"""Walls as planes: signed distances and reflections."""

from typing import NamedTuple, TypeAlias

from jaxtyping import Float

from rgi_jax.geometry.backend import Array, get_namespace

# One array per coordinate. A CPU vectorises this layout along the last axis of each array.
Coordinates: TypeAlias = list[Array]


class Wall(NamedTuple):
    """The plane `normal . p + distance = 0`, with its unit normal pointing into the room."""

    normal: Float[Array, "*batch 3"]
    distance: Float[Array, "*batch"]


def compute_clearance(points: Float[Array, "*#batch 3"], wall: Wall) -> Float[Array, "*batch"]:
    """Return the signed distance of `points` from `wall` in metres, negative behind it."""
    # Not a matrix product: accelerators round those to reduced precision.
    return (points * wall.normal).sum(axis=-1) + wall.distance


def reflect_points(points: Float[Array, "*#batch 3"], wall: Wall) -> Float[Array, "*batch 3"]:
    """Reflect `points`, in metres, across the plane of `wall`."""
    plane = [*split_coordinates(wall.normal), wall.distance]
    reflected = reflect_coordinates(split_coordinates(points), plane)
    return get_namespace(*reflected).stack(reflected, axis=-1)


def reflect_coordinates(point: Coordinates, plane: Coordinates) -> Coordinates:
    """Reflect `point` across `plane`, which is a normal's x, y and z followed by a distance."""
    (x, y, z), (normal_x, normal_y, normal_z, distance) = point, plane
    shift = 2 * (x * normal_x + y * normal_y + z * normal_z + distance)
    return [x - shift * normal_x, y - shift * normal_y, z - shift * normal_z]


def split_coordinates(points: Float[Array, "*batch dims"]) -> Coordinates:
    """Return one array per entry of the last axis of `points`."""
    return [points[..., axis] for axis in range(points.shape[-1])]


def compute_safe_norm(vectors: Float[Array, "*batch dims"]) -> Float[Array, "*batch"]:
    """Return the Euclidean norm of `vectors`, with a zero gradient instead of NaN at zero."""
    xp = get_namespace(vectors)
    squared = (vectors**2).sum(axis=-1)
    return xp.where(squared == 0, 0, xp.sqrt(xp.where(squared == 0, 1, squared)))


def compute_bisector(
    microphone: Float[Array, "*#batch 3"], image: Float[Array, "*#batch 3"]
) -> Wall:
    """Return the plane that reflects `microphone` to `image`."""
    xp = get_namespace(microphone, image)
    offset = microphone - image
    normal = offset / xp.maximum(compute_safe_norm(offset), 1e-9)[..., None]
    return Wall(normal, -(normal * (microphone + image)).sum(axis=-1) / 2)
