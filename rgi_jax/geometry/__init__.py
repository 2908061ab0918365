"""Arrays, walls and rooms, in the frame of docs/frame.md.

Every function returns NumPy arrays for NumPy inputs and JAX arrays for JAX inputs, so the same code
can be traced and differentiated, or run eagerly in double precision.
"""

from rgi_jax.geometry.arrays import AnyArray, LinearArray, SpatialArray
from rgi_jax.geometry.backend import Array, get_namespace, require_static
from rgi_jax.geometry.polygons import PolygonRoom
from rgi_jax.geometry.rooms import (
    CEILING,
    FLOOR,
    NEXT_SIDE,
    OCTAVE_BANDS_HZ,
    PREVIOUS_SIDE,
    SPEED_OF_SOUND,
    SQUARE_NORMALS,
    VERTICAL_FLIP_PERMUTATION,
    WALL_NAMES,
    AnyRoom,
    Room,
    compute_first_order_images,
    compute_plan_corners,
    compute_wall_lengths,
    has_octave_bands,
    images_to_room,
    normals_to_tilts,
    tilts_to_normals,
)
from rgi_jax.geometry.validation import check_room, is_valid
from rgi_jax.geometry.walls import (
    Wall,
    compute_bisector,
    compute_clearance,
    compute_safe_norm,
    reflect_points,
)

__all__ = [
    "CEILING",
    "FLOOR",
    "NEXT_SIDE",
    "OCTAVE_BANDS_HZ",
    "PREVIOUS_SIDE",
    "SPEED_OF_SOUND",
    "SQUARE_NORMALS",
    "VERTICAL_FLIP_PERMUTATION",
    "WALL_NAMES",
    "AnyArray",
    "AnyRoom",
    "Array",
    "LinearArray",
    "PolygonRoom",
    "Room",
    "SpatialArray",
    "Wall",
    "check_room",
    "compute_bisector",
    "compute_clearance",
    "compute_first_order_images",
    "compute_plan_corners",
    "compute_safe_norm",
    "compute_wall_lengths",
    "get_namespace",
    "has_octave_bands",
    "images_to_room",
    "is_valid",
    "normals_to_tilts",
    "reflect_points",
    "require_static",
    "tilts_to_normals",
]
