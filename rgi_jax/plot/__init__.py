"""Plots of responses, Radon maps, rooms and errors.

A single plot draws into the given axes, or into a new pyplot figure, and returns the axes.
`drawing`, `summary` and `comparison` return complete figures, and need no display.
"""

from rgi_jax.io.writers.export import save_figure as save
from rgi_jax.plot.errors import error_distribution
from rgi_jax.plot.figures import comparison, drawing, summary
from rgi_jax.plot.perspective import room_3d
from rgi_jax.plot.rooms import floor_plan, section
from rgi_jax.plot.signals import radon_map, responses

__all__ = [
    "comparison",
    "drawing",
    "error_distribution",
    "floor_plan",
    "radon_map",
    "responses",
    "room_3d",
    "save",
    "section",
    "summary",
]
