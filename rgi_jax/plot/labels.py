"""Point labels that avoid each other."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from matplotlib.text import Annotation, Text

from rgi_jax.plot.style import LABEL_SIZE, MUTED_COLOUR

DIRECTIONS = np.array([(0, 1), (1, 0), (-1, 0), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1)])
GAPS = (7, 17, 29, 43, 59)  # points between a marker's centre and its label, in order of preference
MARKER_RADIUS = 5  # points


class PointLabels(Artist):
    """Labels that move to the nearest position where they cover no other text or marker.

    Their sizes in data coordinates depend on the figure's layout, so they move at draw time.
    """

    zorder = -1  # before any label is drawn

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self._ax = ax
        self._labels: list[Annotation] = []
        self._obstacles: list[Any] = []
        self.set_in_layout(False)
        ax.add_artist(self)

    def add_label(self, text: str, point: Any, **style: Any) -> None:
        """Label `point`, in data coordinates. Earlier labels get the better positions."""
        defaults: dict[str, Any] = {"size": LABEL_SIZE, "zorder": 6, "parse_math": False}
        label = self._ax.annotate(
            text,
            tuple(point),
            (0, GAPS[0]),
            textcoords="offset points",
            ha="center",
            va="center",
            arrowprops={"arrowstyle": "-", "color": MUTED_COLOUR, "lw": 0.5, "shrinkB": 4},
            path_effects=[withStroke(linewidth=2.5, foreground="white")],
            in_layout=False,
            **defaults | style,
        )
        self._labels.append(label)
        self._obstacles.append(point)

    def add_obstacles(self, points: Any) -> None:
        """Keep the labels off the markers at `points`."""
        self._obstacles.extend(points)

    def draw(self, renderer: Any) -> None:
        if not self._labels:
            return
        scale, to_pixels = renderer.points_to_pixels(1), self._ax.transData.transform
        markers, radius = to_pixels(np.array(self._obstacles)), MARKER_RADIUS * scale
        fixed = [text for text in self._ax.texts if text.get_text() and text not in self._labels]
        boxes = [*np.hstack([markers - radius, markers + radius])]
        boxes += [text.get_window_extent(renderer).extents for text in fixed]
        bounds = np.array([self._ax.get_window_extent().extents])
        for label in self._labels:
            half_size = np.array(Text.get_window_extent(label, renderer).size) / 2 + scale
            offsets = np.concatenate([DIRECTIONS * (half_size + gap * scale) for gap in GAPS])
            centres = to_pixels(label.xy) + offsets
            candidates = np.hstack([centres - half_size, centres + half_size])
            costs = _compute_overlaps(candidates, np.array(boxes)).sum(axis=1)
            costs += 4 * half_size.prod() - _compute_overlaps(candidates, bounds)[:, 0]
            best = int(costs.round().argmin())
            label.xyann = tuple(offsets[best] / scale)
            assert label.arrow_patch is not None
            label.arrow_patch.set_alpha(float(best >= len(DIRECTIONS)))
            boxes.append(candidates[best])


def _compute_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection area of each pair of boxes, given as rows of (x0, y0, x1, y1)."""
    lower = np.maximum(first[:, None, :2], second[:, :2])
    upper = np.minimum(first[:, None, 2:], second[:, 2:])
    return np.maximum(upper - lower, 0).prod(axis=-1)
