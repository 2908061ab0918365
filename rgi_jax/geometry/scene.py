"""A room of up to 14 planes with its sources, in the frame of the array.

Slots 0 to 5 are the walls of `WALL_NAMES`. Corner `c` lies between side walls `c` and `c + 1`. A
notch there has one face parallel to each of the two, in slots `6 + 2c` and `7 + 2c`. A cut corner
has one oblique face, in slot `6 + 2c`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.geometry.backend import Array

SLOT_COUNT = 14
PLAIN, NOTCH, CUT = range(3)  # types of corner
QUARTER_TURN = np.pi / 2
# The wall that each slot is nominally parallel to.
SLOT_DIRECTIONS = np.array([0, 1, 2, 3, 4, 5, 0, 1, 1, 2, 2, 3, 3, 0])
OPPOSITE_WALLS = np.array([2, 3, 0, 1, 5, 4])
EXTENT_WALLS = np.array([[3, 1], [0, 2], [4, 5]])  # of the width, the depth and the height
# For each wall of a square room: its inward normal, and two tangents.
WALL_BASES = np.array(
    [
        [[0, 1, 0], [-1, 0, 0], [0, 0, 1]],
        [[-1, 0, 0], [0, -1, 0], [0, 0, 1]],
        [[0, -1, 0], [1, 0, 0], [0, 0, 1]],
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[0, 0, 1], [1, 0, 0], [0, 1, 0]],
        [[0, 0, -1], [1, 0, 0], [0, 1, 0]],
    ],
    np.float32,
)


class Scene(NamedTuple):
    """One hypothesis, or the truth. Lengths are metres at the assumed speed of sound.

    Attributes:
        normals, distances: Each slot's plane, `normal . p + distance = 0`.
        corner_types: `PLAIN`, `NOTCH` or `CUT`.
        rotation: The room's yaw, and the array's pitch and roll, in radians.
        scale_error: The array's apparent size over its stated size, minus 1.
        sources: The single transducer's position in each recording.
    """

    normals: Float[Array, "*batch 14 3"]
    distances: Float[Array, "*batch 14"]
    corner_types: Int[Array, "*batch 4"]
    rotation: Float[Array, "*batch 3"]
    scale_error: Float[Array, "*batch"]
    sources: Float[Array, "*batch positions 3"]

    @property
    def planes(self) -> Float[Array, "4 14"]:
        """One scene's planes as `geometry.planes` takes them."""
        return jnp.vstack([self.normals.T, self.distances])

    @property
    def is_active(self) -> Bool[Array, "*batch 14"]:
        """Whether each slot is a wall of the room."""
        types = self.corner_types
        faces = jnp.stack([types != PLAIN, types == NOTCH], axis=-1).reshape(*types.shape[:-1], 8)
        return jnp.concatenate([jnp.ones_like(faces[..., :6]), faces], axis=-1)


def rotate_vectors(vectors: Float[Array, "*#batch 3"], angle: Array, axis: int) -> Array:
    """Rotate `vectors` by `angle` radians anticlockwise about a coordinate axis."""
    first, second = vectors[..., (axis + 1) % 3], vectors[..., (axis + 2) % 3]
    cosine, sine = jnp.cos(angle), jnp.sin(angle)
    parts = [vectors[..., axis], cosine * first - sine * second, sine * first + cosine * second]
    return jnp.stack(jnp.broadcast_arrays(*(parts[(i - axis) % 3] for i in range(3))), axis=-1)


def convert_to_level_frame(vectors: Array, rotation: Float[Array, "3"]) -> Array:
    """Express vectors of the array's frame in the frame whose z is up. Pitch raises +x."""
    return rotate_vectors(rotate_vectors(vectors, rotation[2], 0), -rotation[1], 1)


def convert_to_array_frame(vectors: Array, rotation: Float[Array, "3"]) -> Array:
    """Invert `convert_to_level_frame`."""
    return rotate_vectors(rotate_vectors(vectors, rotation[1], 1), -rotation[2], 0)


def compute_wall_bases(rotation: Float[Array, "3"]) -> Float[Array, "6 3 3"]:
    """Return `WALL_BASES` of a room with this rotation, in the array's frame."""
    return convert_to_array_frame(rotate_vectors(WALL_BASES, rotation[0], 2), rotation)


def compute_tilts(scene: Scene) -> Float[Array, "14 2"]:
    """Return the sines of each slot's two angles from square."""
    tangents = compute_wall_bases(scene.rotation)[SLOT_DIRECTIONS, 1:]
    return (tangents * scene.normals[:, None]).sum(axis=-1)


def compute_upright_normals(scene: Scene) -> Float[Array, "14 3"]:
    """Return the normals as they are reported: upright walls and a level floor, with z up."""
    normals = convert_to_level_frame(scene.normals, scene.rotation)
    is_side = (SLOT_DIRECTIONS < 4)[:, None]
    normals = jnp.where(is_side, normals * np.array([1, 1, 0], "f4"), normals)
    normals = normals.at[4].set(WALL_BASES[4, 0])
    return normals / jnp.linalg.norm(normals, axis=1, keepdims=True)


def rotate_wall_labels(scene: Scene, quarter_turns: Int[Array, ""]) -> Scene:
    """Return the same room with a yaw that is less by `quarter_turns`, and slots to match."""
    sides, faces = (np.arange(4) - quarter_turns) % 4, (np.arange(8) - 2 * quarter_turns) % 8
    slots = jnp.concatenate([sides, np.array([4, 5]), 6 + faces])
    return scene._replace(
        normals=jnp.asarray(scene.normals)[slots],
        distances=jnp.asarray(scene.distances)[slots],
        corner_types=jnp.asarray(scene.corner_types)[sides],
        rotation=scene.rotation - quarter_turns * np.array([QUARTER_TURN, 0, 0], "f4"),
    )


def count_quarter_turns(angle: Float[Array, "*batch"]) -> Int[Array, "*batch"]:
    """Return the whole number of quarter turns that is nearest to `angle` radians."""
    return jnp.rint(angle / QUARTER_TURN).astype(int)
