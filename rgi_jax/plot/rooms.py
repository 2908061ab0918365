"""The floor plan and the section of an estimated room."""

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.transforms import offset_copy

from rgi_jax.geometry import WALL_NAMES, AnyRoom
from rgi_jax.plot.labels import PointLabels
from rgi_jax.plot.style import (
    ACCENT_COLOUR,
    FLOOR_COLOUR,
    LABEL_SIZE,
    MUTED_COLOUR,
    REFLECTOR_COLOUR,
    TEXT_COLOUR,
    TRUTH_COLOUR,
    WALL_STYLES,
    ensure_axes,
    format_status_suffix,
    get_wall_colour,
    label_axes,
)
from rgi_jax.results.types import RoomEstimate, WallEstimate, has_defined_length
from rgi_jax.table import format_distance, format_interval

Truth: TypeAlias = AnyRoom | RoomEstimate
Outline: TypeAlias = Float[np.ndarray, "sides 2"]

PLAN_AXES = [0, 1]
MARGIN = 0.17  # of the room's larger extent, reserved for the labels
UNBOUNDED_BAND = 0.12  # of that extent: how far beyond its wall an unbounded interval is drawn
MAX_BAND = 0.6  # of that extent: a wider interval would shrink the room too much
CHARACTERS_PER_EXTENT = 52  # about how many characters of a label span that extent
DIMENSION_OFFSET = 11  # points from a wall to its dimension line
BAND_ALPHA = 0.15
ALTERNATIVE_STYLE: dict[str, Any] = {"lw": 1.5, "ls": (0, (1, 2))}
NEXT_POSITION_STYLE: dict[str, Any] = {"marker": "*", "ms": 13, "ls": "", "color": ACCENT_COLOUR}


def floor_plan(result: RoomEstimate, *, truth: Truth | None = None, ax: Axes | None = None) -> Axes:
    """Draw the room from above, with each wall's length and its distance from the array.

    An uncertain wall is dashed, with its interval shaded and its alternatives dotted. An
    undetected wall is left open. A star marks the recommended next microphone position.

    Args:
        result: The estimate.
        truth: A known room to draw in grey.
        ax: The axes to draw in; by default those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax, (6, 6))
    _draw_outline(ax, result, np.array(result.corners), result.outline, PLAN_AXES)
    _draw_contents(ax, result, PLAN_AXES)
    if truth is not None:
        truth = as_estimate(truth)
        _draw_truth(ax, truth, np.array(truth.corners), PLAN_AXES)
    label_axes(ax, "x (m)", "y (m)")
    ax.set_title("Floor plan" + " (no room was found)" * (not result.is_room_found), loc="left")
    return ax


def section(result: RoomEstimate, *, truth: Truth | None = None, ax: Axes | None = None) -> Axes:
    """Draw the vertical section through the array's centre, in the style of `floor_plan`.

    The section runs along y, or along x if the ceiling slopes mainly that way.

    Args:
        result: The estimate.
        truth: A known room to draw in grey.
        ax: The axes to draw in; by default those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax, (6, 4))
    axis = 0 if result.is_sloping and abs(result.slope[0]) > abs(result.slope[1]) else 1
    _draw_outline(ax, result, *_compute_section(result, axis), [axis, 2])
    _draw_contents(ax, result, [axis, 2])
    if truth is not None:
        truth = as_estimate(truth)
        _draw_truth(ax, truth, _compute_section(truth, axis)[0], [axis, 2])
    label_axes(ax, f"{'xy'[axis]} (m)", "z (m)")
    ax.set_title(f"Section at {'yx'[axis]} = 0", loc="left")
    return ax


def build_legend_handles(result: RoomEstimate, has_truth: bool) -> list[Line2D]:
    """Return legend entries for what the plan and the section of `result` contain."""
    statuses = {wall.status for wall in result.walls.values()}
    uncertain = [wall for wall in result.walls.values() if wall.status == "uncertain"]
    has_intervals = any(wall.distance_interval for wall in uncertain)
    entries: list[tuple[bool, str, dict[str, Any]]] = [
        *((status in statuses, status, style) for status, style in WALL_STYLES.items()),
        (any(wall.rivals for wall in uncertain), "alternative", ALTERNATIVE_STYLE),
        (has_intervals, "95% interval", {"lw": 8, "alpha": BAND_ALPHA, "solid_capstyle": "butt"}),
        (bool(result.reflectors), "reflector", {"lw": 3, "color": REFLECTOR_COLOUR}),
        (True, "array", {"marker": "s", "ls": "", "markersize": 4}),
        (True, "microphone", {"marker": "o", "ls": "", "markerfacecolor": "white"}),
        (bool(result.next_step and result.next_step.position), "next", NEXT_POSITION_STYLE),
        (has_truth, "truth", {"lw": 1, "marker": "+", "color": TRUTH_COLOUR, "mec": TEXT_COLOUR}),
    ]
    default: dict[str, Any] = {"color": TEXT_COLOUR}
    return [Line2D([], [], label=name, **default | style) for show, name, style in entries if show]


def as_estimate(truth: Truth) -> RoomEstimate:
    """Convert a room to an estimate; return an estimate unchanged."""
    return truth if isinstance(truth, RoomEstimate) else RoomEstimate.from_room(truth)


def close_polygon(points: np.ndarray) -> np.ndarray:
    """Append the first of `points` to them."""
    return np.concatenate([points, points[:1]])


def _compute_section(room: RoomEstimate, axis: int) -> tuple[Outline, tuple[str, ...]]:
    """Return the section's corners, anticlockwise from the floor's lower end, and its walls."""
    signs = close_polygon(np.array(room.corners))[:, 1 - axis] > 0
    crossings = {
        name: -room.walls[name].distance / room.walls[name].normal[axis]
        for name, is_crossed in zip(room.outline, signs[:-1] != signs[1:], strict=True)
        if is_crossed
    }
    # The axis can leave a plan and enter it again, so use the crossings nearest to the array.
    first = max((name for name in crossings if crossings[name] < 0), key=crossings.__getitem__)
    last = min((name for name in crossings if crossings[name] >= 0), key=crossings.__getitem__)
    ends = np.array([crossings[name] for name in (first, last, last, first)])
    heights = room.compute_ceiling_z(np.outer(ends, np.eye(2)[axis]))
    heights[:2] = -room.walls["floor"].distance
    return np.column_stack([ends, heights]), ("floor", last, "ceiling", first)


def _draw_outline(
    ax: Axes, result: RoomEstimate, corners: Outline, names: tuple[str, ...], axes: list[int]
) -> None:
    ax.fill(*corners.T, color=FLOOR_COLOUR, lw=0, zorder=0)
    edges = np.stack([corners, np.roll(corners, -1, axis=0)], axis=1)
    extent = float(np.ptp(corners, axis=0).max())
    has_length = has_defined_length(names, result.walls)
    for name, edge, show_length in zip(names, edges, has_length, strict=True):
        wall = result.walls[name]
        if not wall.is_open:
            ax.plot(*edge.T, color=get_wall_colour(name), gid=name, **WALL_STYLES[wall.status])
        if wall.status == "uncertain":
            _draw_uncertainty(ax, name, wall, edge, axes, extent)
        if (edge[0] != edge[1]).any():
            _label_wall(ax, name, wall, edge, extent, show_length)
    margin = MARGIN * extent
    ax.update_datalim([corners.min(axis=0) - margin, corners.max(axis=0) + margin])
    ax.margins(0.01)
    ax.set_aspect("equal", adjustable="datalim")


def _draw_uncertainty(
    ax: Axes, name: str, wall: WallEstimate, edge: np.ndarray, axes: list[int], extent: float
) -> None:
    """Draw the alternatives and the interval of the `wall` that is drawn along `edge`."""
    normal, colour = np.array(wall.normal)[axes], get_wall_colour(name)

    def shift_edge(distance: float) -> np.ndarray:
        return edge + (wall.distance - distance) * normal / (normal @ normal)

    for distance in wall.rivals:
        ax.plot(*shift_edge(distance).T, color=colour, gid=f"{name} rival", **ALTERNATIVE_STYLE)
    if wall.distance_interval:
        lower, upper = wall.distance_interval
        if upper is None:
            upper = max(lower, wall.distance) + UNBOUNDED_BAND * extent
        upper = min(upper, max(lower, wall.distance) + MAX_BAND * extent)
        band = np.concatenate([shift_edge(lower), shift_edge(upper)[::-1]])
        ax.fill(*band.T, color=colour, alpha=BAND_ALPHA, lw=0, zorder=1, gid=f"{name} interval")


def _label_wall(
    ax: Axes, name: str, wall: WallEstimate, edge: np.ndarray, extent: float, show_length: bool
) -> None:
    """Write the wall's name and distance outside `edge`, beyond a dimension line."""
    start, end = edge
    length = np.linalg.norm(end - start)
    outward = np.array([end[1] - start[1], start[0] - end[0]]) / length

    def shift_outward(points: float) -> Any:
        x, y = points * outward
        return offset_copy(ax.transData, ax.get_figure(root=True), x, y, "points")

    # Text reads from below or from the right, also if a wall is slightly rotated.
    angle = (np.degrees(np.arctan2(*(end - start)[::-1])) + 70) % 180 - 70
    style: dict[str, Any] = {"rotation": angle, "ha": "center", "va": "center", "size": LABEL_SIZE}
    background: dict[str, Any] = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    x, y = (start + end) / 2
    if show_length:
        transform = shift_outward(DIMENSION_OFFSET)
        arrow = {"arrowstyle": "<|-|>", "color": MUTED_COLOUR, "lw": 0.6, "mutation_scale": 7}
        arrow |= {"shrinkA": 0, "shrinkB": 0}
        ax.annotate("", tuple(start), tuple(end), transform, transform, arrow, False)
        ax.text(x, y, f"{length:.2f} m", transform=transform, bbox=background, zorder=5, **style)
    label = _format_wall_label(name, wall, CHARACTERS_PER_EXTENT * length / extent)
    offset = 11 + 13 * show_length + 5 * label.count("\n")
    if name not in WALL_NAMES:  # outside, it would overlap its neighbour's label in their notch
        offset = -11 - 5 * label.count("\n")
    if wall.rivals:
        style["bbox"] = background
    style |= {"color": get_wall_colour(name), "weight": "bold", "zorder": 3.5}
    ax.text(x, y, label, transform=shift_outward(offset), **style)


def _format_wall_label(name: str, wall: WallEstimate, max_characters: float) -> str:
    if wall.is_open:
        parts = [f"{name}:", "open (undetected)"]
    elif wall.status == "uncertain" and wall.distance_interval and not wall.rivals:
        parts = [
            f"{name} at {wall.distance:z.2f} m",
            f"({format_interval(wall.distance_interval)})",
        ]
    else:
        distance, status = f"at {format_distance(wall, 2)} m", format_status_suffix(wall)
        label = f"{name} {distance}{status}"
        return label if len(label) <= max_characters else f"{name}{status}\n{distance}"
    return (" " if len(" ".join(parts)) <= max_characters else "\n").join(parts)


def _draw_contents(ax: Axes, result: RoomEstimate, axes: list[int]) -> None:
    """Draw the array, the microphones and the strongest reflectors, projected on two `axes`."""
    labels = PointLabels(ax)
    elements = result.element_positions if len(result.element_positions) else np.zeros((1, 3))
    elements = elements[:, axes]
    ax.plot(*elements.T, "s", color=TEXT_COLOUR, ms=2.5 if np.ptp(elements) else 5, zorder=4)
    labels.add_obstacles(elements)
    points = np.array(result.microphones)[:, axes]
    ax.plot(*points.T, "o", color=TEXT_COLOUR, markerfacecolor="white", ms=8, zorder=4)
    for number, point in enumerate(points, 1):
        text = "({:z.2f}, {:z.2f})".format(*point) if len(points) == 1 else str(number)
        labels.add_label(text, point)
    if result.next_step and result.next_step.position:
        point = np.array(result.next_step.position)[axes]
        ax.plot(*point, gid="next position", zorder=4, **NEXT_POSITION_STYLE)
        labels.add_label("next position", point, color=ACCENT_COLOUR)
    for number, reflector in enumerate(result.strongest_reflectors, 1):
        patch = result.compute_patch(reflector)[:, axes]
        is_edge_on = np.linalg.norm(np.array(reflector.normal)[axes]) > np.cos(np.radians(10))
        if is_edge_on or axes == PLAN_AXES:  # other reflectors would only clutter a section
            style: dict[str, Any] = {"fc": (REFLECTOR_COLOUR, 0.15), "ec": REFLECTOR_COLOUR}
            # Unlike `fill`, this does not extend the limits to a reflector far outside the room.
            ax.add_artist(Polygon(patch, lw=3 * is_edge_on, zorder=3, joinstyle="round", **style))
            labels.add_label(f"R{number}", patch.mean(axis=0), color=REFLECTOR_COLOUR)


def _draw_truth(ax: Axes, truth: RoomEstimate, corners: Outline, axes: list[int]) -> None:
    ax.plot(*close_polygon(corners).T, color=TRUTH_COLOUR, lw=1, zorder=1.5, gid="truth")
    ax.plot(*np.array(truth.microphones)[:, axes].T, "+", color=TEXT_COLOUR, ms=6, zorder=5)
