"""A result as a table: plain text for a terminal, and HTML for a notebook."""

import base64
import html
from collections.abc import Sequence

import numpy as np

from rgi_jax.metrics import matching_walls
from rgi_jax.results.types import (
    EXTENT_WALLS,
    SIDE_NAMES,
    Interval,
    Point,
    Reflector,
    RoomEstimate,
    WallEstimate,
    compute_rotation_deg,
    has_defined_length,
)

Rows = Sequence[Sequence[str]]
UNKNOWN = "-"
STATUS_LABELS = {"uncertain": "GUESS"}  # scripts match this documented word
NO_ROOM = "No room was found: the responses do not show surfaces that enclose the array."


def format_table(rows: Rows) -> str:
    """Align the first column of `rows` to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def format_report(result: RoomEstimate, truth: RoomEstimate | None = None) -> str:
    """Format the walls, size, microphones, reflectors, notes and next step of `result`.

    Args:
        result: The estimate.
        truth: A known room to display beside it.

    Returns:
        Lines of text, without a final newline.
    """
    paragraphs = [
        "" if result.is_room_found else NO_ROOM,
        format_table(build_wall_rows(result, truth)),
        "\n".join(f"{name:<12} {value}" for name, value in build_summary_rows(result, truth)),
        "\n".join(f"Note: {note}" for note in result.notes),
        f"Next step: {result.next_step.text}" if result.next_step else "",
    ]
    return "\n\n".join(filter(None, paragraphs))


def format_notebook_html(result: RoomEstimate, plan_svg: bytes) -> str:
    """Format the content of `format_report` and the image `plan_svg` as an HTML fragment."""

    def format_row(cells: Sequence[str], tag: str = "td") -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    header, *wall_rows = build_wall_rows(result)
    summary = [f"<b>{html.escape(k)}</b>: {html.escape(v)}" for k, v in build_summary_rows(result)]
    source = f"data:image/svg+xml;base64,{base64.b64encode(plan_svg).decode()}"
    parts = [
        "" if result.is_room_found else f"<p><b>{NO_ROOM}</b></p>",
        f"<table>{format_row(header, 'th')}{''.join(map(format_row, wall_rows))}</table>",
        f"<p>{'<br>'.join(summary)}</p>",
        f'<img alt="The floor plan and section" style="max-width: 100%" src="{source}">',
        f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in result.notes)}</ul>",
    ]
    if result.next_step:
        parts.append(f"<p><b>Next step</b>: {html.escape(result.next_step.text)}</p>")
    return "".join(parts)


def format_distance(wall: WallEstimate, decimals: int) -> str:
    """Format the distance of `wall` in metres, followed by its alternatives."""
    if wall.is_open:
        return "open"
    if wall.rivals and wall.status != "given":
        return " or ".join(f"{distance:z.2f}" for distance in (wall.distance, *wall.rivals))
    return f"{wall.distance:z.{decimals}f}"


def format_interval(interval: Interval, decimals: int = 2) -> str:
    """Format `interval` as "1.00 to 2.00", or as "1.00 or more" if it has no upper bound."""
    lower, upper = interval
    return f"{lower:z.{decimals}f} " + ("or more" if upper is None else f"to {upper:z.{decimals}f}")


def build_wall_rows(result: RoomEstimate, truth: RoomEstimate | None = None) -> Rows:
    """Return a header and one row for each wall. Columns without any value are omitted."""
    names = result.surfaces
    walls = [result.walls[name] for name in names]
    true_walls = []
    if truth:
        matches = matching_walls(truth.room, result.room)
        true_walls = [truth.walls[truth.surfaces[match]] for match in matches]
    # A standard deviation assumes that the right echoes were matched, so only a reliable wall's
    # describes its error.
    distance_stds = [wall.distance_std if wall.reliable else None for wall in walls]
    angle_stds = [wall.angle_std_deg if wall.reliable else None for wall in walls[:-2]]
    columns = {
        "wall": list(names),
        "distance (m)": [format_distance(wall, 3 if wall.reliable else 2) for wall in walls],
        "true (m)": [format_distance(wall, 3) for wall in true_walls],
        "+/- (cm)": [_format_number(std, 100) for std in distance_stds],
        "95% interval (m)": [_format_wall_interval(wall) for wall in walls],
        "turned (deg)": _format_rotations(names, walls),
        "true (deg)": _format_rotations(names, true_walls) if truth else [],
        "+/- (deg)": [*map(_format_number, angle_stds), "", ""],
        "length (m)": [] if result.is_plain else _format_lengths(result),
        "reflectivity": [_format_number(None if w.is_open else w.reflectivity) for w in walls],
        "probability": [_format_probability(wall) for wall in walls],
        "status": [STATUS_LABELS.get(wall.status, wall.status) for wall in walls],
    }
    visible = [[title, *cells] for title, cells in columns.items() if set(cells) - {UNKNOWN, ""}]
    return list(zip(*visible, strict=True))


def build_summary_rows(
    result: RoomEstimate, truth: RoomEstimate | None = None
) -> list[tuple[str, str]]:
    """Return a label and a value for the size, slope, microphones, reflectors and method."""
    rows = [("room", format_size(result))] if result.is_room_found else []
    if truth:
        rows.append(("  true", format_size(truth, show_uncertainty=False)))
    for extent in result.certain:
        if names := [name for name in EXTENT_WALLS[extent] if not result.walls[name].is_known]:
            verb = "is" if len(names) == 1 else "are"
            rows.append((extent, f"certain to 5 cm, although {' and '.join(names)} {verb} not"))
    has_slope = result.is_sloping and not result.walls["ceiling"].is_open
    if has_slope:
        rows.append(("slope", _format_slope(result)))
    if truth and truth.is_sloping:
        rows.append(("  true" if has_slope else "true slope", _format_slope(truth)))
    for index, microphone in enumerate(result.microphones):
        label = "microphone" if len(result.microphones) == 1 else f"microphone {index + 1}"
        latency_ms = 1e3 * result.latencies[index]
        rows.append((label, f"{format_position(microphone)}; latency {latency_ms:z.2f} ms"))
        if truth and index < len(truth.microphones):
            rows.append(("  true", format_position(truth.microphones[index])))
    for number, reflector in enumerate(result.strongest_reflectors, 1):
        rows.append((f"reflector {number}", _format_reflector(reflector)))
    if omitted_count := len(result.reflectors) - len(result.strongest_reflectors):
        rows.append(("reflectors", f"{omitted_count} more in the JSON"))
    return [*rows, ("method", f"{result.method}, with sound at {result.speed_of_sound:.1f} m/s")]


def format_size(result: RoomEstimate, show_uncertainty: bool = True) -> str:
    """Format the extents, area and volume, each with its interval if it is uncertain."""
    values = result.extents | {"area": result.area, "volume": result.volume}
    dependencies = EXTENT_WALLS | {"area": result.outline, "volume": result.surfaces}

    def format_quantity(name: str, unit: str, decimals: int) -> str:
        walls = [result.walls[wall_name] for wall_name in dependencies[name]]
        text, interval = f"{values[name]:.{decimals}f} {unit}", result.intervals.get(name)
        if not show_uncertainty or name in result.certain or all(w.is_known for w in walls):
            return text
        if any(wall.is_open for wall in walls):
            return f"at least {interval[0]:.{decimals}f} {unit}" if interval else f"{name} unknown"
        return f"{text} ({format_interval(interval, decimals) if interval else 'guess'})"

    extents = [
        format_quantity("width", "m wide", 2),
        format_quantity("depth", "m deep" + " overall" * (len(result.outline) > 4), 2),
        format_quantity("height", "m high" + " at the array" * result.is_sloping, 2),
    ]
    area, volume = format_quantity("area", "m2", 1), format_quantity("volume", "m3", 1)
    return f"{', '.join(extents)}; {area}, {volume}"


def format_position(point: Point) -> str:
    """Format `point` as its x and y and its height relative to the array."""
    return "x {:z.2f} m, y {:z.2f} m, ".format(*point) + _format_height(point[2])


def _format_wall_interval(wall: WallEstimate) -> str:
    if wall.status != "uncertain" or wall.distance_interval is None:
        return UNKNOWN
    return format_interval(wall.distance_interval)


def _format_probability(wall: WallEstimate) -> str:
    if wall.probability is None or wall.is_open:
        return UNKNOWN
    return ">0.99" if wall.probability >= 0.995 else _format_number(wall.probability)


def _format_rotations(names: Sequence[str], walls: Sequence[WallEstimate]) -> list[str]:
    return [
        UNKNOWN if wall.is_open else f"{compute_rotation_deg(wall.normal, name):+z.1f}"
        for name, wall in zip(names[:-2], walls[:-2], strict=True)
    ] + ["", ""]


def _format_lengths(result: RoomEstimate) -> list[str]:
    corners = np.array(result.corners)
    lengths = np.linalg.norm(np.roll(corners, -1, axis=0) - corners, axis=1)
    pairs = zip(lengths, has_defined_length(result.outline, result.walls), strict=True)
    return [f"{length:.2f}" if is_defined else UNKNOWN for length, is_defined in pairs] + ["", ""]


def _format_number(value: float | None, scale: float = 1) -> str:
    if value is None:
        return UNKNOWN
    return f"{scale * value:.2f}" if scale * value >= 0.005 else "<0.01"


def _format_slope(result: RoomEstimate) -> str:
    x, y = result.slope
    heights = result.walls["floor"].distance + result.compute_ceiling_z(np.array(result.corners))
    return (
        f"the ceiling rises by {np.degrees(np.arctan(np.hypot(x, y))):.1f} degrees toward "
        f"{_format_side((-x, -y, 0.0))}, from {heights.min():z.2f} to {heights.max():.2f} m high"
    )


def _format_side(normal: Point) -> str:
    """Name the side of a wall with this `normal`, as in "the right (turned +12 degrees)"."""
    name = min(SIDE_NAMES, key=lambda side: abs(compute_rotation_deg(normal, side)))
    rotation = round(compute_rotation_deg(normal, name))
    return f"the {name}" + f" (turned {rotation:+d} degrees)" * (rotation != 0)


def _format_reflector(reflector: Reflector) -> str:
    normal, distance, point = reflector.normal, reflector.distance, reflector.point
    if reflector.is_level:
        facing = "up" if normal[2] > 0 else "down"
        text = f"level, facing {facing}, {_format_height(-distance / normal[2])}"
    else:
        x, y, z = normal if distance >= 0 else (-component for component in normal)
        orientation = "upright" if reflector.is_upright else "leaning"
        text = f"{orientation}, {abs(distance):.2f} m toward {_format_side((x, y, z))}"
    if point:
        text += "; reflects at x {:z.2f} m, y {:z.2f} m".format(*point)
    if reflector.probability is not None:
        text += f"; probability {reflector.probability:.2f}"
    return text


def _format_height(z: float) -> str:
    if round(z, 2) == 0:
        return "level with the array"
    return f"{abs(z):.2f} m {'above' if z > 0 else 'below'} the array"
