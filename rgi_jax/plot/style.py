"""The colours, line styles and axes that all plots share."""

from typing import Any

from matplotlib.axes import Axes

from rgi_jax.geometry import WALL_NAMES
from rgi_jax.results.types import WallEstimate, get_base_name

# Okabe and Ito's palette, which stays distinct under colour blindness.
PALETTE = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
WALL_COLOURS = dict(zip(WALL_NAMES, PALETTE, strict=True))
TEXT_COLOUR, MUTED_COLOUR, TRUTH_COLOUR = "#222222", "#777777", "#999999"
FLOOR_COLOUR, REFLECTOR_COLOUR, ACCENT_COLOUR = "#F5F3EE", "#7B5233", "#7A5BC7"
LABEL_SIZE = 8.5  # points

WALL_STYLES: dict[str, dict[str, Any]] = {
    "reliable": {"lw": 2.5, "ls": "-"},
    "given": {"lw": 1.2, "ls": "-"},
    "uncertain": {"lw": 2, "ls": (0, (3, 2))},
}


def get_wall_colour(name: str) -> str:
    """Return the colour of the wall `name`; any other name gets the text colour."""
    return WALL_COLOURS.get(get_base_name(name), TEXT_COLOUR)


def format_status_suffix(wall: WallEstimate) -> str:
    """Return the text that follows the label of a wall that is not reliable."""
    return "" if wall.reliable else f" ({wall.status})"


def ensure_axes(ax: Axes | None, size: tuple[float, float], **options: Any) -> Any:
    """Return `ax`, or if that is None the axes of a new pyplot figure of `size` inches."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained").add_subplot(**options)


def label_axes(ax: Axes, xlabel: str, ylabel: str) -> None:
    """Label both axes, and hide the top and right spines."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
