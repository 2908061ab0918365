"""A result as one self-contained HTML page."""

import base64
from typing import Any

import jinja2
from matplotlib.figure import Figure

from rgi_jax.plot.energy_time import draw_energy_time_curve
from rgi_jax.plot.figures import drawing
from rgi_jax.plot.rendering import StandaloneFigure, encode_figure
from rgi_jax.plot.style import REFLECTOR_COLOUR, get_wall_colour
from rgi_jax.results.acoustics import Acoustics
from rgi_jax.results.types import RoomEstimate
from rgi_jax.table import NO_ROOM, build_summary_rows, build_wall_rows, format_size

STATUS_PHRASES = {"given": "Given", "uncertain": "Uncertain", "undetected": "Not detected"}


def render_html_report(result: RoomEstimate, title: str, generator: str) -> str:
    """Render the report of `result`.

    Args:
        result: The estimate. The acoustics sections need its `acoustics`.
        title: Plain text, such as the names of the input files.
        generator: The content of the page's `generator` metadata.

    Returns:
        A page that loads no other resource.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rgi_jax.plot"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _format_number, "colour": get_wall_colour}
    acoustics = result.acoustics or Acoustics()
    return environment.get_template("report.html").render(
        title=title,
        generator=generator,
        result=result,
        acoustics=result.acoustics,
        verdict=_format_verdict(result),
        size=format_size(result),
        wall_rows=build_wall_rows(result),
        summary_rows=[row for row in build_summary_rows(result) if row[0] != "room"],
        plan_url=_encode_data_url(drawing(result)),
        curves=_render_curves(acoustics),
        absorption_bands=sorted({b for row in acoustics.absorption.values() for b in row}, key=int),
        scene=_build_scene(result),
    )


def _format_verdict(result: RoomEstimate) -> str:
    if not result.is_room_found:
        return NO_ROOM
    count = sum(wall.reliable for wall in result.walls.values())
    verb = "is" if count == 1 else "are"
    sentences = [f"{count} of {len(result.walls)} surfaces {verb} reliable to 5 cm and 2 degrees."]
    for status, phrase in STATUS_PHRASES.items():
        if names := [name for name, wall in result.walls.items() if wall.status == status]:
            sentences.append(f"{phrase}: {', '.join(names)}.")
    return " ".join(sentences)


def _format_number(value: float | None, decimals: int) -> str:
    return "\N{EN DASH}" if value is None else f"{value:z.{decimals}f}"


def _encode_data_url(figure: Figure) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(encode_figure(figure, '.svg')).decode()}"


def _render_curves(acoustics: Acoustics) -> list[dict[str, Any]]:
    curves = []
    for number, curve in enumerate(acoustics.energy_time_curves, 1):
        if curve is not None:
            figure = StandaloneFigure(figsize=(10, 3.2), layout="constrained")
            draw_energy_time_curve(curve, ax=figure.add_subplot())
            curves.append({"number": number, "curve": curve, "url": _encode_data_url(figure)})
    return curves


def _build_scene(result: RoomEstimate) -> dict[str, Any]:
    """Return the geometry that templates/view.js draws."""
    points = result.acoustics.reflection_points if result.acoustics else {}
    return {
        "faces": [
            {
                "name": name,
                "vertices": vertices.round(3).tolist(),
                "normal": [float(component) for component in result.walls[name].normal],
                "colour": get_wall_colour(name),
                "status": result.walls[name].status,
                "reflectionPoints": points.get(name, ()),
            }
            for name, vertices in result.faces.items()
        ],
        "reflectors": [
            result.compute_patch(reflector).round(3).tolist()
            for reflector in result.strongest_reflectors
        ],
        "reflectorColour": REFLECTOR_COLOUR,
        "elements": result.element_positions.round(3).tolist(),
        "microphones": [[float(x) for x in point] for point in result.microphones],
    }
