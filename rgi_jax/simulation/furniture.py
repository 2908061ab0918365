"""Random furniture that leaves the direct paths between the array and the microphones clear."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from rgi_jax.geometry import AnyRoom, Array, PolygonRoom, compute_safe_norm, require_static
from rgi_jax.simulation.effects import sample_objects
from rgi_jax.simulation.obstacles import Boxes, compute_box_clearances
from rgi_jax.simulation.rays import cast_rays, join_points
from rgi_jax.simulation.uniform_ranges import UNIT_RANGE, draw_uniform

Interior = Literal["empty", "living-room", "study"]

# Materials: the pressure reflection coefficients in the low, middle and high band, followed by the
# energy absorption coefficient.
HARD = (0.9, 0.85, 0.75, 0.08)
BOOKS = (0.6, 0.4, 0.15, 0.3)
SOFT = (0.55, 0.35, 0.15, 0.55)
PLEATED = (0.2, 0.08, 0.03, 0.55)
OPEN = (0.0, 0.0, 0.0, 0.9)
# Furniture along the walls: length, depth and height in metres, followed by the material.
SHELVES, CABINET = (1.3, 0.3, 1.9, *BOOKS), (1.4, 0.42, 0.8, *HARD)
TALL_CABINET, ARMCHAIR = (1.3, 0.6, 2.05, *HARD), (0.9, 0.85, 0.85, *SOFT)
DOORWAY, CURTAINS = (0.85, 0.05, 2.0, *OPEN), (2.0, 0.12, 2.3, *PLEATED)
SIZE_FACTORS = [(0.65, 1.35), (0.85, 1.15), (0.88, 1.12)]
ROTATION_JITTER = (-0.02, 0.02)  # radians, relative to the wall
EMBEDDING_DEPTH = 0.5  # metres that a box extends into the floor or a wall, to remove that edge
BENCH_GAP = 0.05  # metres from a bench's top to the lowest element
MAX_BENCH_HEIGHT = 0.8  # metres; a higher array is wall-mounted
OBJECT_COUNT, OBJECT_RADIUS = 32, 0.1


class Furniture(NamedTuple):
    """The contents of one room.

    Attributes:
        boxes: Reflectors and occluders of finite size.
        object_positions: The positions of small spherical scatterers, in metres.
        object_radii: Their radii in metres, signed by the polarity of their echoes.
    """

    boxes: Boxes
    object_positions: Float[Array, "objects 3"]
    object_radii: Float[Array, "objects"]

    def apply_mask(self, enabled: Bool[Array, ""]) -> "Furniture":
        """Return this furniture if `enabled`, otherwise an empty room's with the same shapes."""
        boxes = self.boxes._replace(present=self.boxes.present & enabled)
        return Furniture(boxes, self.object_positions, self.object_radii * enabled)


def arrange_furniture(
    key: PRNGKeyArray,
    room: AnyRoom,
    elements: Float[Array, "channels 3"],
    microphones: Float[Array, "positions 3"],
    interior: Interior = "living-room",
    pieces: int = 4,
) -> Furniture:
    """Sample the furniture of one room.

    Args:
        key: The random key.
        room: One room.
        elements: The array's element positions, in metres.
        microphones: The microphone positions, in metres.
        interior: The furniture set; see `Effects.interior`.
        pieces: The number of further boxes along the walls.

    Returns:
        The furniture. A box that would occlude a direct path has `present` set to False.
    """
    require_static("arrange_furniture", pieces=pieces)
    polygon = PolygonRoom(*map(jnp.asarray, room.polygon))
    wall_key, interior_key, object_key = jax.random.split(key, 3)
    fixtures = [] if interior == "empty" else [DOORWAY, CURTAINS]
    rows = _sample_wall_boxes(wall_key, polygon, fixtures, pieces)
    if interior == "living-room":
        rows = jnp.vstack([rows, _sample_living_room(interior_key, polygon, elements)])
    elif interior == "study":
        rows = jnp.vstack([rows, _sample_study(interior_key, polygon)])
    centres, half_extents = rows[:, :3], rows[:, 3:6]
    has_volume = jnp.all(half_extents > 0, 1)
    boxes = Boxes(centres, half_extents, rows[:, 6], rows[:, 7:10], rows[:, 10], has_volume)

    ends = jnp.stack(jnp.broadcast_arrays(elements[:, None], microphones)).reshape(2, -1, 3)
    present = jnp.all(compute_box_clearances(boxes, join_points(ends))[0] > 0, axis=(1, 2))
    object_count = 0 if interior == "empty" else OBJECT_COUNT
    positions, strengths = sample_objects(object_key, polygon, object_count)
    return Furniture(boxes._replace(present=present), positions, OBJECT_RADIUS * strengths)


def _sample_wall_boxes(key: PRNGKeyArray, room: PolygonRoom, fixtures: list, pieces: int) -> Array:
    """Return `fixtures` and `pieces` random boxes, as rows in the layout of `_make_box_row`."""
    count, catalogue = len(fixtures) + pieces, np.array([SHELVES, CABINET, TALL_CABINET, ARMCHAIR])
    if count == 0:
        return jnp.zeros((0, 11))
    samples = draw_uniform(
        key,
        kind=[(0, len(catalogue))] * count,
        size=[SIZE_FACTORS] * count,
        position=[[UNIT_RANGE, UNIT_RANGE]] * count,
        jitter=[ROTATION_JITTER] * count,
    )
    selected = jnp.asarray(catalogue)[samples["kind"][:pieces].astype(int)]
    kinds = jnp.vstack([np.reshape(fixtures, (-1, catalogue.shape[1])), selected])
    length, depth, height = (kinds[:, :3] * samples["size"]).T

    wall_lengths = compute_safe_norm(room.edges)
    perimeter_offsets = samples["position"][:, :1] * wall_lengths.sum()
    wall = (perimeter_offsets > jnp.cumsum(wall_lengths)[:-1]).sum(axis=1)
    normal, wall_length = room.walls.normal[wall, :2], wall_lengths[wall]
    tangent = jnp.column_stack([normal[:, 1], -normal[:, 0]])
    length = jnp.minimum(length, wall_length)
    offset = length / 2 + samples["position"][:, 1] * (wall_length - length)
    xy = room.corners[wall] + offset[:, None] * tangent + depth[:, None] / 2 * normal
    rotations = jnp.arctan2(tangent[:, 1], tangent[:, 0]) + samples["jitter"]
    z = (height - EMBEDDING_DEPTH) / 2 - room.floor
    half_extents = [length / 2, depth / 2, (height + EMBEDDING_DEPTH) / 2]
    return jnp.column_stack([xy, z, *half_extents, rotations, kinds[:, 3:]])


def _sample_living_room(key: PRNGKeyArray, room: PolygonRoom, elements: Array) -> Array:
    """Return a television above the array, a bench below a low array, a sofa and a table."""
    samples = draw_uniform(
        key,
        screen_width=(0.9, 1.6),
        screen_y=(-0.12, 0.0),
        bench_width=(1.2, 2.0),
        bench_y=(0.0, 0.1),
        sofa_width=(1.6, 2.4),
        sofa_x=(-0.5, 0.5),
        sofa_y=(2.0, 3.6),
        table_z=(0.35, 0.5),
        rotations=[(-0.06, 0.06), (-0.15, 0.15)],
    )
    back, front = cast_rays(room, jnp.zeros((1, 3)), np.array([[0, -1.0, 0], [0, 1.0, 0]]))[0]
    floor_z, base_z = -room.floor, -room.floor - EMBEDDING_DEPTH
    screen_width, screen_y = samples["screen_width"], jnp.maximum(samples["screen_y"], 0.04 - back)
    screen_z, bench_z = elements[:, 2].max() + 0.08, elements[:, 2].min() - BENCH_GAP
    screen_ranges = (screen_y - 0.05, screen_y), (screen_z, screen_z + 0.56 * screen_width)
    bench_width = jnp.where(bench_z - floor_z < MAX_BENCH_HEIGHT, samples["bench_width"], 0)
    bench_ranges = (-back - EMBEDDING_DEPTH, samples["bench_y"]), (base_z, bench_z)
    x, y = samples["sofa_x"], jnp.minimum(samples["sofa_y"], front - 0.9)
    sofa_width, table_z = samples["sofa_width"], floor_z + samples["table_z"]
    seat_ranges = (y, y + 0.6), (base_z, floor_z + 0.44)
    backrest_ranges = (y + 0.6, y + 0.88), (base_z, floor_z + 0.88)
    table_ranges = (y - 1.0, y - 0.4), (table_z - 0.04, table_z)
    sofa_rotation, table_rotation = samples["rotations"]
    return jnp.array([
        _make_box_row(0, screen_width, *screen_ranges, HARD),
        _make_box_row(0, bench_width, *bench_ranges, HARD),
        _make_box_row(x, sofa_width, *seat_ranges, SOFT, sofa_rotation),
        _make_box_row(x, sofa_width, *backrest_ranges, SOFT, sofa_rotation),
        _make_box_row(x, 1.1, *table_ranges, HARD, table_rotation),
    ])  # fmt: skip


def _sample_study(key: PRNGKeyArray, room: PolygonRoom) -> Array:
    """Return a desk with a random position and rotation, and a chair."""
    samples = draw_uniform(key, xy=[(0.2, 0.8)] * 2, length=(1.2, 2.0), rotation=(0, 2 * np.pi))
    low, high = room.corners.min(axis=0), room.corners.max(axis=0)
    (x, y), rotation, floor_z = low + samples["xy"] * (high - low), samples["rotation"], -room.floor
    chair_x, chair_y = x - 0.8 * jnp.sin(rotation), y + 0.8 * jnp.cos(rotation)
    desk_ranges = (y - 0.4, y + 0.4), (floor_z + 0.7, floor_z + 0.74)
    chair_ranges = (chair_y - 0.1, chair_y + 0.1), (floor_z + 0.4, floor_z + 1)
    return jnp.array([
        _make_box_row(x, samples["length"], *desk_ranges, HARD, rotation),
        _make_box_row(chair_x, 0.5, *chair_ranges, SOFT, rotation),
    ])  # fmt: skip


def _make_box_row(
    x: Array | float,
    width: Array | float,
    y_range: tuple,
    z_range: tuple,
    material: tuple,
    rotation: Array | float = 0.0,
) -> list:
    """Return a box's 11 values: centre, half extents, rotation and material."""
    half_extents = width / 2, (y_range[1] - y_range[0]) / 2, (z_range[1] - z_range[0]) / 2
    return [x, sum(y_range) / 2, sum(z_range) / 2, *half_extents, rotation, *material]
