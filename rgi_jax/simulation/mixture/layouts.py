"""Random rooms with their array's pose and their sources, sampled on the host."""

from typing import NamedTuple

import numpy as np
import shapely
from jaxtyping import Bool, Float
from scipy.spatial.transform import Rotation

from rgi_jax.geometry import Array, Room
from rgi_jax.geometry.scene import CUT, NOTCH, SLOT_DIRECTIONS, WALL_BASES, Scene
from rgi_jax.simulation.mixture.arrays import MAX_CHANNELS, Elements, sample_log_uniform

POSITION_COUNT = 3
SOLID_SIZE = 12.0  # metres that a structure extends beyond the walls, so that it has no far edge
# The probabilities of an array against a wall, near one, or anywhere.
PLACEMENTS = ("wall", "near", "free")
LINE_PLACEMENTS, SPATIAL_PLACEMENTS = (0.41, 0.25, 0.34), (0.08, 0.1, 0.82)
PLANS = {"box": 0.72, "l": 0.12, "t": 0.055, "cut": 0.05, "partition": 0.04, "two": 0.015}


class Layout(NamedTuple):
    """The geometry of one room, in true metres and a level frame.

    Attributes:
        scene: Its planes and sources. `rotation` holds the array's true pitch and roll.
        room: The six outer walls without lean or slope, to arrange furniture in.
        elements: Their true positions, padded with copies of the first.
        array_offsets: How far the array has moved by each recording.
        structures: Two parts of the building and a table, as rows of centre, half extents and
            rotation. A row of zeros is absent.
        is_against_wall: Whether the array is mounted as a soundbar is.
        is_furnished: Whether the room has furniture.
    """

    scene: Scene
    room: Room
    elements: Float[Array, "*batch channels 3"]
    array_offsets: Float[Array, "*batch positions 3"]
    structures: Float[Array, "*batch 3 7"]
    is_against_wall: Bool[Array, "*batch"]
    is_furnished: Bool[Array, "*batch"]


def sample_layout(rng: np.random.Generator, elements: Elements) -> Layout:
    """Return a random room around an array whose longest level axis is x.

    A few percent of the set-ups are misdescribed: the array slopes, has another axis up, or moves
    between recordings.
    """
    is_line = not elements[:, 1:].any()
    placement = rng.choice(PLACEMENTS, p=LINE_PLACEMENTS if is_line else SPATIAL_PLACEMENTS)
    is_skewed = rng.random() < (0.7 if placement == "near" else 0.05)
    plan = "box" if is_skewed else rng.choice(list(PLANS), p=list(PLANS.values()))
    while True:
        if layout := _try_layout(rng, elements, str(placement), is_skewed, str(plan)):
            return layout
        if rng.random() < 0.02:  # this array may be too large for such rooms
            placement, plan = "free", "box"


def _sample_side_distances(rng: np.random.Generator, placement: str, plan: str) -> np.ndarray:
    if placement == "near" and plan == "box":
        distances = rng.uniform([0.15, 0.9, 2.3, 0.9], [1.1, 3.7, 6.3, 3.7])
        return distances * (
            rng.uniform([1, 1, 1, 1], [3.2, 1.9, 2.1, 1.9]) if rng.random() < 0.22 else 1
        )
    width, depth = (4.7 if plan in ("box", "cut") else 6.0) * np.exp(rng.normal(0, 0.26, 2))
    if (draw := rng.random()) < (0.13 if placement == "free" else 0.05):
        width, depth = np.array([width, depth]) * rng.uniform(1.4, 4.5)
    elif draw > 0.97 and plan == "box":
        width, depth = rng.permutation([rng.uniform(1.3, 2.4), rng.uniform(4, 14)])
    left = width * rng.uniform(0.1, 0.9)
    back = {
        "wall": sample_log_uniform(rng, 0.02, 0.6)
        if rng.random() < 0.3
        else rng.uniform(0.07, 0.5),
        "near": rng.uniform(0.2, 1.5),
        "free": depth * rng.uniform(0.03, 0.85),
    }[placement]
    return np.array([back, width - left, depth - back, left])


def _sample_vertical_distances(rng: np.random.Generator, placement: str, span: float) -> np.ndarray:
    height = (
        rng.uniform(2.25, 3.3)
        if rng.random() < (0.3 if placement == "near" else 0.85)
        else rng.uniform(2.1, 4.3)
    )
    if span > 9 and rng.random() < 0.75:
        height = rng.uniform(2.6, min(0.5 * span, 9))
    options = [
        rng.uniform(0.4, 1.6),
        height - rng.uniform(0.1, 1.2),
        height / 2 + rng.normal(0, 0.025),
        rng.uniform(0.08, 0.45),
    ]
    floor = rng.choice(options, p=[0.84, 0.095, 0.04, 0.025])
    return np.array([floor, height - floor])


def _try_layout(
    rng: np.random.Generator, listed: Elements, placement: str, is_skewed: bool, plan: str
) -> Layout | None:
    is_line, level_variances = not listed[:, 1:].any(), listed[:, :2].var(axis=0)
    sides = _sample_side_distances(rng, placement, plan)
    verticals = _sample_vertical_distances(rng, placement, max(sides[:2] + sides[2:]))
    yaw = {
        "wall": rng.normal(0, rng.choice([0.2, 1.2, 4], p=[0.45, 0.45, 0.1])),
        "near": rng.uniform(-25, 25) * (rng.random() < 0.35),
        "free": rng.uniform(-45, 45) if rng.random() < 0.8 else rng.normal(0, 1),
    }[placement]
    builder_error = rng.choice([0.02, 0.17, 0.35], p=[0.25, 0.6, 0.15])
    skews = rng.normal(0, builder_error, 4)
    if is_skewed:
        skews += rng.uniform(-1, 1, 4) * min(rng.uniform(2, 35), 16)
    room = Room(np.append(sides, verticals), np.radians(yaw + skews), np.zeros(3), np.zeros(6))
    outline = shapely.Polygon(room.polygon.corners)
    if not (outline.is_valid and outline.exterior.is_ccw):
        return None

    normals = np.asarray(room.walls.normal)[SLOT_DIRECTIONS]
    distances = np.asarray(room.distances)[SLOT_DIRECTIONS]
    corner_types, structures = _add_structures(rng, plan, placement, room, normals, distances)
    for row in structures[structures[:, 3] > 0]:
        box = shapely.affinity.rotate(shapely.box(*-row[3:5], *row[3:5]), row[6], use_radians=True)
        outline -= shapely.affinity.translate(box, *row[:2])
    _apply_wall_tilts(
        rng, normals, distances, room, builder_error, can_slope=plan == "box" or rng.random() < 0.2
    )

    pitch, roll = np.radians(rng.normal(0, rng.choice([0.05, 0.3, 1.5], p=[0.5, 0.3, 0.2]), 2))
    if is_line:
        pitch, roll = np.radians(rng.uniform(-17, 17)) if rng.random() < 0.07 else pitch, 0.0
    elif rng.random() < 0.04:
        roll = rng.choice([-1, 1]) * np.pi / 2
    elements = Rotation.from_euler("xy", [roll, -pitch]).apply(listed)
    offsets = np.zeros((POSITION_COUNT, 3))
    if rng.random() < 0.06:
        direction = rng.normal(size=3) * [1, 1, 0.2]
        offsets[rng.integers(1, POSITION_COUNT) :] = direction / np.linalg.norm(direction)
        offsets *= sample_log_uniform(rng, 0.06, 0.5)
    points = (elements + offsets[:, None]).reshape(-1, 3)
    if (points @ normals[:6].T + distances[:6]).min() < 0.01 or not outline.contains(
        shapely.MultiPoint(points[:, :2]).convex_hull
    ):
        return None

    has_table = placement != "wall" and 0.6 < verticals[0] < 1.3 and rng.random() < 0.16
    is_front_only = level_variances[1] < 0.12 * level_variances[0] or placement == "wall"
    sources = _sample_sources(
        rng, outline, normals, distances, placement, bool(is_front_only), bool(has_table)
    )
    if sources is None or np.linalg.norm(sources[:, None] - elements, axis=-1).min() < 0.3:
        return None
    if has_table:
        top = min(elements[:, 2].min(), sources[:, 2].min()) - rng.uniform(0.04, 0.35)
        half_length = np.linalg.norm(sources[0, :2]) / 2 + rng.uniform(0.1, 0.8)
        heading = np.arctan2(sources[0, 1], sources[0, 0]) + rng.normal(0, 0.15)
        structures[2] = [
            *sources[0, :2] / 2,
            top - 0.04,
            half_length,
            rng.uniform(0.4, 1),
            0.04,
            heading,
        ]
    rotation = np.array([np.radians(yaw + skews.mean()), pitch, roll])
    return Layout(
        Scene(normals, distances, corner_types, rotation, np.zeros(()), sources),
        room,
        np.vstack([elements, np.tile(elements[0], (MAX_CHANNELS - len(elements), 1))]),
        offsets,
        structures,
        np.asarray(placement == "wall" or (placement == "near" and rng.random() < 0.2)),
        np.asarray(
            rng.random() < (0.2 if placement == "near" else 0.78 if plan == "box" else 0.62)
        ),
    )


def _add_structures(
    rng: np.random.Generator,
    plan: str,
    placement: str,
    room: Room,
    normals: np.ndarray,
    distances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Write the corners' faces into `normals` and `distances`; return their types and boxes."""
    corner_types, structures = np.zeros(4, np.int32), np.zeros((3, 7))
    is_in_front = placement != "free" and rng.random() < 0.88
    first = int(rng.integers(1, 2 if plan == "t" else 3) if is_in_front else rng.integers(4))
    corners = {"box": [], "t": [first, (first + 1) % 4], "two": [first, (first + 2) % 4]}
    spans = room.distances[:4] + np.roll(room.distances[:4], 2)
    for row, corner in enumerate(corners.get(plan, [first])):
        walls = [corner, (corner + 1) % 4]
        sizes = rng.uniform(0.15, 0.58, 2) * spans[walls]
        if plan in ("t", "two"):
            sizes[row] *= 0.65
        if plan == "cut":
            sizes = rng.uniform(0.7, 2.3) * rng.uniform([1, 1], [1.7, 1.7]) / 1.35
        elif plan == "partition":
            sizes[1] = rng.uniform(0.3, 0.75) * spans[walls[1]]
        sizes, slots = np.maximum(sizes, 0.65), [6 + 2 * corner, 7 + 2 * corner]
        vertex = np.asarray(room.polygon.corners)[walls[1]]
        edge, normal = vertex + sizes @ normals[walls, :2], normals[corner, :2]
        if plan == "cut":
            normal = (1 / sizes) @ normals[walls, :2]
            normal = normal / np.linalg.norm(normal)
        tangent = np.array([-normal[1], normal[0]])
        if plan == "cut":
            edge = vertex + sizes[0] * normals[corner, :2] + SOLID_SIZE / 2 * tangent
        half = (
            np.array([rng.uniform(0.1, 0.25) if plan == "partition" else SOLID_SIZE, SOLID_SIZE])
            / 2
        )
        centre = edge - half @ [normal, tangent]
        structures[row] = [*centre, 0, *half, SOLID_SIZE, np.arctan2(normal[1], normal[0])]
        if plan != "partition":
            corner_types[corner] = CUT if plan == "cut" else NOTCH
            normals[slots, :2] = normal, normal if plan == "cut" else tangent
            distances[slots] = -normals[slots, :2] @ edge
    return corner_types, structures


def _apply_wall_tilts(
    rng: np.random.Generator,
    normals: np.ndarray,
    distances: np.ndarray,
    room: Room,
    builder_error: float,
    can_slope: bool,
) -> None:
    """Lean the side walls and slope the ceiling, in place."""
    leans = rng.normal(0, builder_error / 2, 4)
    if rng.random() < 0.05:
        leans[rng.integers(4)] = rng.choice([-1, 1]) * rng.uniform(2.5, 10)
    normals[:4, 2] = np.tan(np.radians(leans))
    slope = np.radians(rng.normal(0, builder_error / 2, 2))
    if can_slope and rng.random() < 0.125:
        heading = normals[rng.integers(4), :2] if rng.random() < 0.9 else rng.normal(0, 0.7, 2)
        drop = -(np.asarray(room.polygon.corners) @ heading).min()
        distances[5] += rng.uniform(0, 0.5)
        steepest = min((distances[4] + distances[5] - 1.3) / max(drop, 0.1), 0.6)
        slope += heading * min(sample_log_uniform(rng, 0.07, 0.6), steepest)
    normals[5] = WALL_BASES[5, 0] + np.append(slope, 0)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)


def _sample_sources(
    rng: np.random.Generator,
    outline: shapely.Geometry,
    normals: np.ndarray,
    distances: np.ndarray,
    placement: str,
    is_front_only: bool,
    has_table: bool,
) -> np.ndarray | None:
    """Return positions with a clear line of sight to the array, or None if too few are found."""
    count, bounds = 48, np.reshape(outline.bounds, (2, 2))
    bearings = rng.normal(np.pi / 2, 0.5 if placement == "wall" else 1.5, count)
    ranges = 2.3 * np.exp(rng.normal(0, 0.42, count))
    plan = ranges[:, None] * np.column_stack([np.cos(bearings), np.sin(bearings)])
    if not has_table and rng.random() < (0.9 if placement == "near" else 0.15):
        plan = rng.uniform(bounds[0], bounds[1], (count, 2))
    heights = rng.uniform(0.6, 1.6, count) if rng.random() < 0.8 else rng.uniform(0.3, 2.3, count)
    z = heights - distances[4]
    if has_table:
        z = rng.uniform(-0.1, 0.3, count)
    elif rng.random() < (0.65 if placement == "near" else 0.12):
        z *= 0
    elif rng.random() < 0.15:
        z = np.full(count, z[0])
    candidates = np.column_stack([plan, z])
    ranges = np.linalg.norm(candidates, axis=1)
    is_valid = (candidates @ normals[:6].T + distances[:6]).min(axis=1) > 0.25
    is_valid &= (ranges > 0.5) & (ranges < 13) & (np.abs(z) < 0.8 * ranges)
    is_valid &= (plan[:, 1] > 0.15 * ranges) | (not is_front_only)
    candidates = candidates[is_valid][:12]
    rays = shapely.linestrings(candidates[:, None, :2] * np.array([[0.5], [1]]))
    near_rays = shapely.linestrings(candidates[:, None, :2] * np.array([[0], [1]]))
    is_clear = shapely.contains(outline, near_rays) & (
        shapely.distance(outline.boundary, rays) > 0.12
    )
    return candidates[is_clear][:POSITION_COUNT] if is_clear.sum() >= POSITION_COUNT else None
