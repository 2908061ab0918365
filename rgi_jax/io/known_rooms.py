"""Build and validate the rooms that users measure and type in."""

from typing import Any

import msgspec
import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import PolygonRoom, check_room
from rgi_jax.io.json_values import convert_value, raise_invalid_value
from rgi_jax.results.types import (
    RELIABLE_METRES,
    SIDE_NAMES,
    TYPICAL_REFLECTIVITY,
    RoomEstimate,
    WallEstimate,
    compute_rotation_deg,
)

MAX_DISTANCE = 50.0  # metres: beyond the range of detection, so a larger value has another unit
MAX_ROTATION_DEG = 60.0  # a wall's name changes at 45, but one near the diagonal may have either
MAX_SLOPE_DEG = 70.0  # steeper than any roof
MAX_TILT_DEG = 0.5  # real walls are vertical to about 0.3
MAX_CORNERS = 64
COLLINEAR_TOLERANCE = 1e-3  # metres: a corner this near the line of its neighbours is dropped


class _FloorPlan(msgspec.Struct):
    corners: list[tuple[float, float]]
    floor: float
    ceiling: float | list[float]


def build_polygon_room(content: dict[str, Any]) -> PolygonRoom:
    """Build a room from the keys `corners`, `floor` and `ceiling` of parsed JSON.

    The corners may run in either direction. `ceiling` is one height above the array's centre, or
    one for each corner.
    """
    import shapely

    plan: _FloorPlan = convert_value(content, _FloorPlan)
    if not len(SIDE_NAMES) <= len(plan.corners) <= MAX_CORNERS:
        expected = f"expected {len(SIDE_NAMES)} to {MAX_CORNERS} corners"
        raise_invalid_value("corners", content["corners"], expected)
    points = np.array(plan.corners)
    if np.abs(points).max() > MAX_DISTANCE:
        expected = f"expected metres from the array's centre, up to {MAX_DISTANCE:g}"
        raise_invalid_value("corners", content["corners"], expected)
    if not (polygon := shapely.Polygon(points)).is_valid:
        raise InputError("the walls between the 'corners' cross. List the corners in order.")
    polygon = shapely.orient_polygons(polygon.simplify(COLLINEAR_TOLERANCE))
    corners = np.array(polygon.exterior.coords)[:-1]
    if len(corners) < len(SIDE_NAMES):
        expected = f"expected at least {len(SIDE_NAMES)} walls"
        raise_invalid_value("corners", content["corners"], expected)
    slope, ceiling = _fit_ceiling(plan.ceiling, points)
    absorption = np.full(len(corners) + 2, 1 - TYPICAL_REFLECTIVITY**2)
    return PolygonRoom(corners, np.array(plan.floor), ceiling, slope, np.zeros(3), absorption)


def _fit_ceiling(
    heights: float | list[float], corners: Float[np.ndarray, "corners 2"]
) -> tuple[Float[np.ndarray, "2"], Float[np.ndarray, ""]]:
    """Return the ceiling's slope, and its distance along its normal."""
    if not isinstance(heights, list):
        return np.zeros(2), np.array(heights)
    if len(heights) != len(corners):
        raise_invalid_value("ceiling", heights, f"expected {len(corners)} numbers")
    if np.abs(heights).max() > MAX_DISTANCE:
        expected = f"expected metres above the array's centre, up to {MAX_DISTANCE:g}"
        raise_invalid_value("ceiling", heights, expected)
    design = np.column_stack([corners, np.ones(len(corners))])
    plane = np.linalg.lstsq(design, heights)[0].round(9)
    if (residual := np.abs(design @ plane - heights).max()) > RELIABLE_METRES:
        raise InputError(f"the 'ceiling' heights deviate from a plane by {residual:.2f} m.")
    return plane[:2], np.array(plane[2] / np.hypot(1, np.linalg.norm(plane[:2])))


def check_normals(walls: dict[str, WallEstimate], outline: tuple[str, ...]) -> None:
    """Raise `InputError` unless `walls` are vertical side walls, a level floor and a ceiling."""
    elevations = {
        name: np.degrees(np.arcsin(np.clip(w.normal[2], -1, 1))) for name, w in walls.items()
    }
    if elevations["floor"] < 90 - MAX_TILT_DEG:
        raise InputError(
            f"the floor's normal is {_format_normal(walls['floor'])}, but must be [0, 0, 1]."
        )
    if elevations["ceiling"] > MAX_SLOPE_DEG - 90:
        raise InputError(
            f"the ceiling's normal is {_format_normal(walls['ceiling'])}, but must be within "
            f"{MAX_SLOPE_DEG:g} degrees of [0, 0, -1]."
        )
    for previous, name in zip(outline[-1:] + outline[:-1], outline, strict=True):
        if (tilt := abs(elevations[name])) > MAX_TILT_DEG:
            raise InputError(
                f"the {name} wall leans by {tilt:.1f} degrees, but side walls must be vertical: "
                "the z component of the normal must be 0."
            )
        (x, y, _), (u, v, _) = walls[previous].normal, walls[name].normal
        if abs(x * v - y * u) < 1e-9:
            raise InputError(f"the adjacent {previous} and {name} walls are parallel.")


def check_truth(truth: RoomEstimate) -> None:
    """Raise `InputError` if `truth` uses another frame or unit, or its walls enclose no room."""
    for name, wall in truth.walls.items():
        # Only in a convex plan is the array in front of every side wall.
        may_be_inner = name in truth.outline and len(truth.outline) > len(SIDE_NAMES)
        if not -MAX_DISTANCE * may_be_inner < wall.distance <= MAX_DISTANCE:
            raise InputError(
                f"the {name} wall is at {wall.distance:g}, but a distance is in metres from the "
                f"array's centre, above 0 and up to {MAX_DISTANCE:g}."
            )
    for name in truth.outline:
        rotation = abs(compute_rotation_deg(truth.walls[name].normal, name))
        if rotation > MAX_ROTATION_DEG:
            raise InputError(
                f"the {name} wall's normal is turned {rotation:.0f} degrees from square. Normals "
                "point into the room: the back wall's along +y, and the left wall's along +x."
            )
    normals = truth.planes(truth.outline).normal @ np.array([1, 1j, 0])
    corners = np.array(truth.corners)
    edges = (np.roll(corners, -1, axis=0) - corners) @ np.array([1, 1j])
    if (is_reversed := (edges.conj() * normals).imag <= 0).any():
        raise InputError(
            f"the {truth.outline[is_reversed.argmax()]} wall has no length between its neighbours, "
            "so the walls do not close a room."
        )
    room = truth.room
    check_room(room._replace(absorption=0 * room.absorption), side_names=truth.surfaces[:-2])


def _format_normal(wall: WallEstimate) -> str:
    return "[{:.3g}, {:.3g}, {:.3g}]".format(*wall.normal)
