"""The distribution of errors over many rooms."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from rgi_jax.geometry import Array
from rgi_jax.plot.style import LABEL_SIZE, PALETTE, ensure_axes, label_axes

DASHES = ("-", "--", ":", "-.")  # methods that agree must not hide each other
MIN_ERROR = 1e-3  # centimetres or degrees: a logarithmic axis cannot display zero


def error_distribution(
    errors: Mapping[str, Float[Array, "*rooms"]],
    *,
    label: str = "error (cm)",
    ax: Axes | None = None,
) -> Axes:
    """Draw the cumulative distribution of each set of errors.

    The axis is logarithmic, because outliers are a thousand times larger than the median.

    Args:
        errors: The errors for each legend label.
        label: The label of the horizontal axis.
        ax: The axes to draw in; by default those of a new pyplot figure.

    Returns:
        The axes.
    """
    ax = ensure_axes(ax, (6, 4))
    for (name, values), colour, dashes in zip(errors.items(), cycle(PALETTE), cycle(DASHES)):
        values = np.ravel(values)
        legend = f"{name}: median {np.median(values):.3g}, mean {values.mean():.3g}"
        ax.ecdf(np.maximum(values, MIN_ERROR), color=colour, lw=2, ls=dashes, label=legend)
    ax.set_xscale("log")
    low, high = np.log10(ax.dataLim.intervalx)
    ax.set_xlim(10 ** np.floor(low - 0.01), 10 ** np.ceil(high + 0.01))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_ylim(0, 1.02)
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(alpha=0.3)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=LABEL_SIZE + 0.5)
    label_axes(ax, label, "cumulative fraction")
    return ax
