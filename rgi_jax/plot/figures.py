"""Complete figures of rooms, Radon maps and errors."""

from collections.abc import Mapping
from pathlib import PureWindowsPath

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from rgi_jax.geometry import Array
from rgi_jax.plot.errors import error_distribution
from rgi_jax.plot.rendering import StandaloneFigure
from rgi_jax.plot.rooms import Truth, build_legend_handles, floor_plan, section
from rgi_jax.plot.signals import radon_map
from rgi_jax.results.types import RoomEstimate

MAX_TITLE_LENGTH = 110  # characters that fit the narrowest figure


def drawing(result: RoomEstimate, *, truth: Truth | None = None, title: str = "") -> Figure:
    """Draw the floor plan beside the section, with dimensions and a legend.

    Args:
        result: The estimate.
        truth: A known room to draw in grey.
        title: Plain text above the figure.

    Returns:
        A figure that pyplot does not manage.
    """
    figure = StandaloneFigure(figsize=(11.5, 6.2), layout="constrained")
    plan_axes, section_axes = figure.subplots(1, 2, width_ratios=[1.2, 1])
    floor_plan(result, truth=truth, ax=plan_axes)
    section(result, truth=truth, ax=section_axes)
    _add_title_and_legend(figure, result, truth, title)
    return figure


def summary(
    result: RoomEstimate,
    radon: Float[Array, "ranges angles"],
    *,
    ranges: Float[np.ndarray, "ranges"] | None = None,
    angles_deg: Float[np.ndarray, "angles"] | None = None,
    truth: Truth | None = None,
    title: str = "",
) -> Figure:
    """Draw the first position's Radon map with its echoes, beside the plan and the section.

    Args:
        result: The estimate.
        radon: The Radon map of the first microphone position.
        ranges, angles_deg: The map's grid, as for `radon_map`.
        truth: A known room to draw in grey.
        title: Plain text above the figure.

    Returns:
        A figure that pyplot does not manage.
    """
    figure = StandaloneFigure(figsize=(16, 6.2), layout="constrained")
    map_axes, plan_axes, section_axes = figure.subplots(1, 3, width_ratios=[1, 1.2, 1])
    echoes = [echo for echo in result.echoes if echo.microphone == 0]
    radon_map(radon, ranges=ranges, angles_deg=angles_deg, echoes=echoes, ax=map_axes)
    if len(result.microphones) > 1:
        map_axes.set_title(f"Radon map\nof position 1 of {len(result.microphones)}", loc="left")
    floor_plan(result, truth=truth, ax=plan_axes)
    section(result, truth=truth, ax=section_axes)
    _add_title_and_legend(figure, result, truth, title)
    return figure


def comparison(errors: Mapping[str, tuple[Float[Array, "rooms"], Float[Array, "rooms"]]]) -> Figure:
    """Draw the distributions of the rooms' distance and angle errors.

    Args:
        errors: For each method's name, the metres and degrees from `metrics.room_errors`.

    Returns:
        A figure that pyplot does not manage.
    """
    figure = StandaloneFigure(figsize=(10.5, 4.6), layout="constrained")
    distance_axes, angle_axes = figure.subplots(1, 2)
    centimetres = {name: 100 * metres for name, (metres, _) in errors.items()}
    error_distribution(centimetres, label="room's distance error (cm)", ax=distance_axes)
    degrees = {name: angles for name, (_, angles) in errors.items()}
    error_distribution(degrees, label="room's angle error (degrees)", ax=angle_axes)
    return figure


def _format_title(title: str) -> str:
    """Fit a title of comma-separated paths: drop their directories, and then the last names."""
    if len(title) <= MAX_TITLE_LENGTH:
        return title
    paths = [PureWindowsPath(part).parts for part in title.split(", ")]  # splits at / and at \\
    # Keep as many trailing components as tell the files apart.
    depth = next((n for n in range(1, 4) if len({parts[-n:] for parts in paths}) == len(paths)), 1)
    names = ["/".join(parts[-depth:]) for parts in paths]
    for count in range(len(names), 0, -1):
        omitted = f" and {len(names) - count} more" * (count < len(names))
        if len(text := ", ".join(names[:count]) + omitted) <= MAX_TITLE_LENGTH:
            return text
    return f"...{text[-MAX_TITLE_LENGTH:]}"


def _add_title_and_legend(
    figure: Figure, result: RoomEstimate, truth: Truth | None, title: str
) -> None:
    if title:
        # A file name is not a formula.
        figure.suptitle(_format_title(title), parse_math=False, usetex=False)
    handles = build_legend_handles(result, truth is not None)
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(handles), frameon=False,
        columnspacing=1.0, handletextpad=0.4, fontsize=9,
    )  # fmt: skip
