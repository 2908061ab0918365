"""Encode a floor plan as DXF, for CAD programs."""

import io
from typing import Any

import numpy as np

from rgi_jax.io.writers.provenance import format_generator_name
from rgi_jax.result import Result
from rgi_jax.results.types import has_defined_length
from rgi_jax.table import format_interval

# Each layer's AutoCAD colour index and line type.
LAYERS = {
    "FLOOR": (9, "Continuous"),
    "WALLS": (7, "Continuous"),
    "WALLS-GUESSED": (1, "DASHED"),
    "REFLECTORS": (34, "Continuous"),
    "ARRAY": (5, "Continuous"),
    "MICROPHONES": (3, "Continuous"),
    "LABELS": (8, "Continuous"),
    "DIMENSIONS": (8, "Continuous"),
}
TEXT_HEIGHT = 0.1  # metres: 2 mm on paper at 1:50
ELEMENT_RADIUS, MICROPHONE_RADIUS = 0.01, 0.05
DIMENSION_STYLE = {
    "dimtxt": TEXT_HEIGHT, "dimtsz": 0.04, "dimgap": 0.03, "dimexo": 0.05, "dimexe": 0.05,
    "dimtad": 1, "dimlfac": 1, "dimdec": 2, "dimzin": 0, "dimdsep": ord("."),
}  # fmt: skip


def encode_dxf(result: Result) -> bytes:
    """Return the content of a DXF file with the plan in metres, and a layer for each category."""
    import ezdxf

    document = ezdxf.new("R2010", units=ezdxf.units.M)
    document.header.custom_vars.append("generator", format_generator_name("export"))
    document.linetypes.add("DASHED", [0.25, 0.15, -0.1])
    document.dimstyles.add("PLAN", dxfattribs=DIMENSION_STYLE)
    for layer, (colour, line_type) in LAYERS.items():
        document.layers.add(layer, color=colour, linetype=line_type)
    plan = document.modelspace()
    plan.add_lwpolyline(result.corners, close=True, dxfattribs={"layer": "FLOOR"})
    _add_walls(plan, result)
    for number, reflector in enumerate(result.strongest_reflectors, 1):
        if not reflector.is_level:
            patch = result.compute_patch(reflector)[:, :2]
            start, end = (patch[0] + patch[3]) / 2, (patch[1] + patch[2]) / 2
            plan.add_line(start, end, {"layer": "REFLECTORS"})
            _add_label(plan, start, end, f"R{number}")
    for element in result.element_positions:
        plan.add_circle(element[:2], ELEMENT_RADIUS, {"layer": "ARRAY"})
    for microphone in result.microphones:
        plan.add_circle(microphone[:2], MICROPHONE_RADIUS, {"layer": "MICROPHONES"})
    corners = np.array(result.corners)
    centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
    document.set_modelspace_vport(1.4 * np.ptp(corners, axis=0).max(), centre)
    document.write(content := io.StringIO())
    return document.encode(content.getvalue())


def _add_walls(plan: Any, result: Result) -> None:
    corners = np.array(result.corners)
    has_length = has_defined_length(result.outline, result.walls)
    edges = zip(result.outline, corners, np.roll(corners, -1, axis=0), has_length, strict=True)
    for name, start, end, show_length in edges:
        wall = result.walls[name]
        status: str = wall.status
        if wall.status == "uncertain" and wall.distance_interval:
            status += f", {format_interval(wall.distance_interval)}"
        _add_label(plan, start, end, name if wall.reliable else f"{name} ({status})")
        if not wall.is_open:
            plan.add_line(start, end, {"layer": "WALLS" if wall.is_known else "WALLS-GUESSED"})
        if show_length:
            step = 1 if _is_text_upright(end - start) else -1
            plan.add_aligned_dim(
                *[start, end][::step],
                -3 * step * TEXT_HEIGHT,
                dimstyle="PLAN",
                dxfattribs={"layer": "DIMENSIONS"},
            ).render()


def _add_label(plan: Any, start: np.ndarray, end: np.ndarray, label: str) -> None:
    """Write `label` along the left side of the line from `start` to `end`."""
    from ezdxf.enums import TextEntityAlignment

    tangent = (end - start) / np.linalg.norm(end - start)
    angle = np.degrees(np.arctan2(tangent[1], tangent[0])) + 180 * (not _is_text_upright(tangent))
    text = plan.add_text(label, height=TEXT_HEIGHT, rotation=angle, dxfattribs={"layer": "LABELS"})
    position = (start + end) / 2 + 1.3 * TEXT_HEIGHT * tangent[::-1] * [-1, 1]
    text.set_placement(position, align=TextEntityAlignment.MIDDLE_CENTER)


def _is_text_upright(direction: np.ndarray) -> bool:
    """Return whether text along `direction` reads from below or from the right."""
    return bool(-70 < np.degrees(np.arctan2(direction[1], direction[0])) <= 110)
