"""An energy-time curve with its peaks labelled by their surfaces."""

import numpy as np
from matplotlib.axes import Axes

from rgi_jax.plot.labels import PointLabels
from rgi_jax.plot.style import (
    ACCENT_COLOUR,
    MUTED_COLOUR,
    REFLECTOR_COLOUR,
    ensure_axes,
    get_wall_colour,
    label_axes,
)
from rgi_jax.results.acoustics import EnergyTimeCurve

MIN_LEVEL_DB = -45.0
HEADROOM_DB = 14.0  # above the strongest peak, for the labels


def draw_energy_time_curve(curve: EnergyTimeCurve, *, ax: Axes | None = None) -> Axes:
    """Draw `curve`, and label each peak with its surfaces or with "?".

    Args:
        curve: One of `result.acoustics.energy_time_curves`.
        ax: The axes to draw in; by default those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax, (10, 3.4))
    times_ms = 1e3 * (curve.start + curve.step * np.arange(len(curve.levels_db)))
    ax.plot(times_ms, curve.levels_db, color=MUTED_COLOUR, lw=0.7)
    labels = PointLabels(ax)
    labels.add_obstacles(np.column_stack([times_ms, curve.levels_db])[::2])
    for peak in sorted(curve.peaks, key=lambda peak: len(peak.walls or ()) != 1):
        if peak.walls is None:
            text, colour = "?", MUTED_COLOUR
        elif len(peak.walls) > 1:
            text, colour = " + ".join(peak.walls), ACCENT_COLOUR
        else:
            text = peak.walls[0] if peak.walls else "direct"
            colour = REFLECTOR_COLOUR if text.startswith("R") else get_wall_colour(text)
        point = (1e3 * peak.delay, peak.level_db)
        ax.plot(*point, "o", color=colour, ms=4)
        weight = "bold" if peak.walls is not None and len(peak.walls) < 2 else "normal"
        labels.add_label(text, point, color=colour, weight=weight)
    ax.set_ylim(MIN_LEVEL_DB, max(curve.levels_db, default=0) + HEADROOM_DB)
    ax.margins(x=0)
    ax.grid(axis="y", alpha=0.25)
    label_axes(ax, "time after the direct sound (ms)", "level (dB)")
    return ax
