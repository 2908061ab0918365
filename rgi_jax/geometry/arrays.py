"""Arrays of loudspeakers or microphones."""

from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float

from rgi_jax.geometry.backend import Array, get_namespace, require_static


class LinearArray(NamedTuple):
    """A line array along x, given by each element's position on the line in metres."""

    positions: Float[Array, "channels"]

    @classmethod
    def uniform(cls, channels: int, spacing: float) -> "LinearArray":
        """Create a uniform line array.

        Args:
            channels: The number of elements.
            spacing: The distance between adjacent elements, in metres.

        Returns:
            An array centred on the origin.

        Raises:
            InputError: If `channels` is traced.
        """
        require_static("LinearArray.uniform", channels=channels)
        return cls((np.arange(channels) - (channels - 1) / 2) * spacing)

    @property
    def channels(self) -> int:
        return len(self.positions)

    @property
    def x(self) -> Float[Array, "channels"]:
        """The x coordinates in metres, relative to the midpoint of the two end elements."""
        positions = get_namespace(*jax.tree.leaves(self.positions)).asarray(self.positions)
        return positions - (positions.min() + positions.max()) / 2

    @property
    def elements(self) -> Float[Array, "channels 3"]:
        """The element positions in the room's frame, in metres."""
        x = self.x
        return get_namespace(x).stack([x, 0 * x, 0 * x], axis=-1)


class SpatialArray(NamedTuple):
    """An array of any geometry: one row of x, y and z in metres per channel, with z up."""

    positions: Float[Array, "channels 3"]

    @property
    def channels(self) -> int:
        return len(self.positions)

    @property
    def elements(self) -> Float[Array, "channels 3"]:
        """The element positions in metres, relative to the centre of their bounding box."""
        positions = get_namespace(*jax.tree.leaves(self.positions)).asarray(self.positions)
        return positions - (positions.min(axis=0) + positions.max(axis=0)) / 2


AnyArray: TypeAlias = LinearArray | SpatialArray
