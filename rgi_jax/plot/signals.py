"""Impulse responses, and their Radon map with labelled echoes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator, MultipleLocator

from rgi_jax.geometry import SPEED_OF_SOUND, Array
from rgi_jax.plot.labels import PointLabels
from rgi_jax.plot.style import (
    ACCENT_COLOUR,
    LABEL_SIZE,
    MUTED_COLOUR,
    TEXT_COLOUR,
    ensure_axes,
    get_wall_colour,
    label_axes,
)
from rgi_jax.results.types import Echo

DEFAULT_WINDOW = 0.04  # seconds after the direct sound: 14 m, which covers the first-order echoes
PAPER_RANGE_STEP = SPEED_OF_SOUND / 48_000
MAP_ROWS = 420  # about the map's height in pixels; max pooling to it keeps one-sample ridges
MAX_UNEXPLAINED_ECHOES = 30  # more markers would obscure the map


def responses(
    rirs: Float[Array, "channels samples"],
    fs: float,
    *,
    window: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one trace for each channel.

    Args:
        rirs: The impulse responses.
        fs: Their sample rate in hertz.
        window: The start and end in seconds; by default 40 ms from the direct sound.
        ax: The axes to draw in; by default those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax, (9, 4.5))
    rirs = np.asarray(rirs)
    envelope = np.abs(rirs).max(axis=0)
    if window is None:
        onset = np.argmax(envelope >= 0.3 * envelope.max()) / fs
        window = (onset - DEFAULT_WINDOW / 10, onset + DEFAULT_WINDOW)
    indices = np.arange(max(round(window[0] * fs), 0), min(round(window[1] * fs), len(envelope)))
    traces = 1.3 * rirs[:, indices] / (envelope.max() or 1) + np.arange(len(rirs))[:, None]
    ax.plot(1e3 * indices / fs, traces.T, color=TEXT_COLOUR, lw=0.6)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.margins(x=0, y=0.02)
    label_axes(ax, "time (ms)", "channel")
    return ax


def radon_map(
    values: Float[Array, "ranges angles"],
    *,
    ranges: Float[Array, "ranges"] | None = None,
    angles_deg: Float[Array, "angles"] | None = None,
    echoes: Sequence[Echo] = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw a Radon map, with the direct sound and the first-order echoes labelled.

    0 degrees is on the right, as in a floor plan.

    Args:
        values: The output of `radon_transform`.
        ranges: Its evenly spaced distances in metres; by default the paper's.
        angles_deg: Its evenly spaced angles. If they span over 180 degrees they are azimuths,
            and only echoes with a known `direction` are marked.
        echoes: The echoes to mark.
        ax: The axes to draw in; by default those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax, (6, 6))
    values = np.asarray(values)
    ranges = np.arange(len(values)) * PAPER_RANGE_STEP if ranges is None else np.asarray(ranges)
    default = [0, 359] if values.shape[1] == 360 else [0, 180]  # the grids of `radon_transform`
    angles = np.asarray(default if angles_deg is None else angles_deg, float)
    if is_azimuth := np.ptp(angles) > 180:
        echoes = [_convert_to_azimuth(echo, angles.min()) for echo in echoes if echo.direction]
    step = max(len(values) // MAP_ROWS, 1)
    pooled = np.maximum.reduceat(values, np.arange(0, len(values), step))
    image = ax.imshow(
        pooled / (pooled.max() or 1),
        extent=(angles[0], angles[-1], ranges[0], ranges[-1]),
        origin="lower",
        aspect="auto",
        cmap="Greys",
        norm=PowerNorm(0.7, 0, 1),
    )
    ax.figure.colorbar(image, ax=ax, shrink=0.6, aspect=30, pad=0.02)
    ax.xaxis.set_major_locator(MultipleLocator(90 if is_azimuth else 30))
    ax.set(xlim=(angles.max(), angles.min()), ylim=(ranges[0], ranges[-1]))
    _mark_echoes(ax, [echo for echo in echoes if ranges[0] <= echo.distance <= ranges[-1]])
    quantity = "azimuth" if is_azimuth else "angle"
    ax.set(xlabel=f"{quantity} from the +x axis (degrees)", ylabel="distance (m)")
    ax.set_title("Radon map", loc="left")
    return ax


def _convert_to_azimuth(echo: Echo, min_azimuth_deg: float) -> Echo:
    assert echo.direction is not None
    azimuth = np.degrees(np.arctan2(echo.direction[1], echo.direction[0]))
    return replace(echo, angle_deg=float((azimuth - min_azimuth_deg) % 360 + min_azimuth_deg))


def _mark_echoes(ax: Axes, echoes: list[Echo]) -> None:
    higher_order = [echo for echo in echoes if echo.walls and len(echo.walls) > 1]
    unexplained = sorted((e for e in echoes if e.walls is None), key=lambda e: -abs(e.strength))
    groups = [
        (higher_order, "higher order", "o", ACCENT_COLOUR),
        (unexplained[:MAX_UNEXPLAINED_ECHOES], "unexplained", "x", MUTED_COLOUR),
    ]
    for group, label, marker, colour in groups:
        if group:
            points = np.transpose([(echo.angle_deg, echo.distance) for echo in group])
            ax.plot(*points, marker, color=colour, mfc="none", ms=4.5, mew=0.8, label=label)
    if higher_order or unexplained:
        spacing = {"borderaxespad": 0, "handletextpad": 0, "columnspacing": 0.6, "ncols": 2}
        ax.legend(
            loc="lower right", bbox_to_anchor=(1, 1), fontsize=LABEL_SIZE, frameon=False, **spacing
        )
    labels = PointLabels(ax)
    for echo in echoes:
        if echo.walls is not None and len(echo.walls) < 2:
            name = echo.walls[0] if echo.walls else "direct"
            colour, point = get_wall_colour(name), (echo.angle_deg, echo.distance)
            ax.plot(*point, "o", color=colour, mfc="none", ms=10, mew=1.8)
            labels.add_label(name, point, color=colour, weight="bold", size=LABEL_SIZE + 1)
