"""Rooms with a polygonal floor plan and a ceiling that may slope."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry.backend import Array, get_namespace, index_field, require_static
from rgi_jax.geometry.walls import Wall, compute_safe_norm


class PolygonRoom(NamedTuple):
    """Vertical walls on a simple polygon that contains the array and a microphone.

    Its surfaces are the side walls in order, then the floor, then the ceiling.

    Attributes:
        corners: The floor plan in metres, anticlockwise: side wall i runs from corner i to corner
            i + 1. A repeated corner makes a zero-length wall, which pads a batch of mixed shapes.
        floor, ceiling: Their distances from the array's centre, along their normals.
        slope: The gradient of the ceiling's height along x and y, in metres per metre.
        microphone: The position of the single transducer, in metres.
        absorption: Each surface's energy absorption coefficient, from 0 to 1. For `simulate`
            it may have a further last axis, with up to eight octave bands from 125 Hz.
    """

    corners: Float[Array, "*batch sides 2"]
    floor: Float[Array, "*batch"]
    ceiling: Float[Array, "*batch"]
    slope: Float[Array, "*batch 2"]
    microphone: Float[Array, "*batch 3"]
    absorption: Float[Array, "*batch surfaces"] | Float[Array, "*batch surfaces bands"]

    @property
    def walls(self) -> Wall:
        """All surfaces, along the last batch axis. A zero-length wall has a zero normal."""
        xp = get_namespace(*self)
        edges = self.edges
        tangents = edges / xp.maximum(compute_safe_norm(edges), 1e-9)[..., None]
        sides = xp.stack([-tangents[..., 1], tangents[..., 0], 0 * tangents[..., 0]], axis=-1)
        down = xp.concatenate([self.slope, -xp.ones_like(self.slope[..., :1])], axis=-1)
        up = xp.concatenate([0 * self.slope, -down[..., 2:]], axis=-1)
        floor_and_ceiling = xp.stack([up, down / compute_safe_norm(down)[..., None]], axis=-2)
        distances = [
            -(sides[..., :2] * self.corners).sum(axis=-1),
            xp.stack([xp.asarray(self.floor), xp.asarray(self.ceiling)], axis=-1),
        ]
        return Wall(
            xp.concatenate([sides, floor_and_ceiling], axis=-2), xp.concatenate(distances, axis=-1)
        )

    @property
    def edges(self) -> Float[Array, "*batch sides 2"]:
        """The vector from each corner to the next, in metres."""
        return get_namespace(self.corners).roll(self.corners, -1, axis=-2) - self.corners

    @property
    def area(self) -> Float[Array, "*batch"]:
        """The floor area in square metres; negative if the corners run clockwise."""
        return compute_cross_product(self.corners, self.edges).sum(axis=-1) / 2

    @property
    def volume(self) -> Float[Array, "*batch"]:
        """The volume in cubic metres, summed over the triangles from the origin to each wall."""
        centroids = (2 * self.corners + self.edges) / 3
        areas = compute_cross_product(self.corners, self.edges) / 2
        return (areas * self.compute_heights(centroids)).sum(axis=-1)

    @property
    def surface_areas(self) -> Float[Array, "*batch surfaces"]:
        xp = get_namespace(*self)
        sides = compute_safe_norm(self.edges) * self.compute_heights(self.corners + self.edges / 2)
        floor_and_ceiling = xp.stack([self.area, self.area * self._secant], axis=-1)
        return xp.concatenate([sides, floor_and_ceiling], axis=-1)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.corners.shape[:-2]

    @property
    def polygon(self) -> "PolygonRoom":
        """This room, so that `.polygon` works on both room types."""
        return self

    @property
    def _secant(self) -> Float[Array, "*batch"]:
        """The secant of the ceiling's slope angle."""
        return (1 + (self.slope**2).sum(axis=-1)) ** 0.5

    def compute_heights(
        self, points: Float[Array, "*#batch points 2"]
    ) -> Float[Array, "*batch points"]:
        """Return the floor-to-ceiling height in metres at the x and y of `points`."""
        at_origin = get_namespace(*self).asarray(self.floor + self.ceiling * self._secant)
        return at_origin[..., None] + (points * self.slope[..., None, :]).sum(axis=-1)

    def compute_clearances(
        self, points: Float[Array, "*#batch points 3"]
    ) -> Float[Array, "*batch points surfaces"]:
        """Return the distance from `points` to each surface, in metres.

        For a point outside the room, the distance to the floor, the ceiling or the nearest side
        wall is negative.
        """
        xp = get_namespace(points, *self)
        offsets = points[..., None, :2] - self.corners[..., None, :, :]
        edges = self.edges[..., None, :, :]
        squared_lengths = (edges**2).sum(axis=-1)
        fraction = xp.clip(
            (offsets * edges).sum(axis=-1) / xp.maximum(squared_lengths, 1e-18), 0, 1
        )
        sides = xp.where(
            squared_lengths > 0, compute_safe_norm(offsets - fraction[..., None] * edges), xp.inf
        )
        # A point is inside if a ray from it along x crosses an odd number of walls.
        above = offsets[..., 1] > 0
        crossed = (above != xp.roll(above, -1, axis=-1)) & (
            above == (compute_cross_product(edges, offsets) > 0)
        )
        outside = crossed.sum(axis=-1, keepdims=True) % 2 == 0
        sides = xp.where(outside & (sides == sides.min(axis=-1, keepdims=True)), -sides, sides)
        to_floor = points[..., 2] + xp.asarray(self.floor)[..., None]
        headroom = self.compute_heights(points[..., :2]) - to_floor
        to_ceiling = headroom / xp.asarray(self._secant)[..., None]
        return xp.concatenate([sides, xp.stack([to_floor, to_ceiling], axis=-1)], axis=-1)

    def take(self, index: Any) -> "PolygonRoom":
        """Return the room or rooms at `index`, which is any NumPy index of the batch axes."""
        return PolygonRoom(*(index_field(field, index) for field in self))

    def unpadded(self) -> "PolygonRoom":
        """Return one room without its zero-length walls. The result has a dynamic shape."""
        require_static("unpadded", "Use the padded room, which is equivalent.", room=self)
        has_length = np.asarray(self.edges).any(axis=-1)
        absorption = self.absorption[np.append(has_length, [True, True])]
        return self._replace(corners=self.corners[has_length], absorption=absorption)


def compute_cross_product(
    first: Float[Array, "*#batch 2"], second: Float[Array, "*#batch 2"]
) -> Float[Array, "*batch"]:
    """Return the 2-D cross product, positive where `second` points to the left of `first`."""
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
