"""An estimated room in three dimensions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from rgi_jax.plot.rooms import Truth, as_estimate, close_polygon
from rgi_jax.plot.style import (
    LABEL_SIZE,
    REFLECTOR_COLOUR,
    TEXT_COLOUR,
    TRUTH_COLOUR,
    WALL_STYLES,
    ensure_axes,
    format_status_suffix,
    get_wall_colour,
)
from rgi_jax.results.types import RoomEstimate

INSET = 0.05  # metres by which each outline lies inside its face, so that none hides another


def room_3d(result: RoomEstimate, *, truth: Truth | None = None, ax: Any = None) -> Axes:
    """Draw the room in perspective, without its undetected walls.

    Args:
        result: The estimate.
        truth: A known room to draw in grey.
        ax: Axes with `projection="3d"`; by default those of a new pyplot figure.

    Returns:
        The axes.
    """
    from mpl_toolkits.mplot3d.art3d import Poly3DCollection

    ax = ensure_axes(ax, (6.5, 5.5), projection="3d")
    for name, face in result.faces.items():
        wall, colour = result.walls[name], get_wall_colour(name)
        if not wall.is_open:
            ax.add_collection3d(Poly3DCollection([face], facecolor=(colour, 0.1 * wall.reliable)))
            outline = close_polygon(_compute_inset(face, np.array(wall.normal)))
            label = name + format_status_suffix(wall)
            ax.plot(*outline.T, color=colour, ls=WALL_STYLES[wall.status]["ls"], label=label)
    for number, reflector in enumerate(result.strongest_reflectors, 1):
        patch = result.compute_patch(reflector)
        label, fill = "reflector" if number == 1 else "", (REFLECTOR_COLOUR, 0.45)
        ax.add_collection3d(Poly3DCollection([patch], facecolor=fill, label=label))
        centre = patch.mean(axis=0)
        ax.text(*centre, f"R{number}", size=LABEL_SIZE, ha="center", va="center", zorder=9)
    if truth is not None:
        for index, face in enumerate(as_estimate(truth).faces.values()):
            label = "" if index else "truth"
            ax.plot(*close_polygon(face).T, color=TRUTH_COLOUR, lw=0.6, label=label)
    floor_z = -result.walls["floor"].distance
    stand_style = {"color": TEXT_COLOUR, "lw": 0.6}
    ax.plot(*result.element_positions.T, "s", color=TEXT_COLOUR, markersize=2)
    ax.plot([0, 0], [0, 0], [0, floor_z], **stand_style)
    for x, y, z in result.microphones:
        ax.plot([x, x], [y, y], [z, floor_z], "o-", mfc="white", markevery=[0], **stand_style)
    vertices = np.concatenate(list(result.faces.values()))
    x_range, y_range, z_range = zip(vertices.min(axis=0), vertices.max(axis=0), strict=True)
    ax.set(xlim=x_range, ylim=y_range, zlim=z_range, xlabel="x (m)", ylabel="y (m)", zlabel="z (m)")
    ax.set_box_aspect(np.ptp(vertices, axis=0), zoom=0.88)
    ax.view_init(elev=28, azim=-66)
    ax.locator_params(nbins=5)
    ax.grid(False)
    for axis in (ax.xaxis, ax.yaxis, ax.zaxis):
        axis.pane.set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper center", ncols=4, frameon=False, fontsize=LABEL_SIZE)
    return ax


def _compute_inset(face: np.ndarray, normal: np.ndarray) -> np.ndarray:
    inward = np.cross(np.roll(face, -1, axis=0) - face, normal)
    inward /= np.maximum(np.linalg.norm(inward, axis=1, keepdims=True), 1e-9)
    return face + INSET * (inward + np.roll(inward, 1, axis=0))
