"""Learning curves of one or several runs."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from rgi_jax.errors import InputError
from rgi_jax.io.writers.atomic import open_atomic_path
from rgi_jax.training.logs import METRICS_FILE, read_metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVE_FILE = "learning-curve.png"
VALIDATION_PANELS = {
    "Loss (faint: training; points: validation)": "validation/loss",
    "Validation $E_d$ (cm)": "validation/error_cm",
    r"Validation $E_\theta$ (degrees)": "validation/error_deg",
}


def plot_learning_curves(*workdirs: str | os.PathLike) -> "Figure":
    """Plot the loss and the validation errors against the step, with one colour for each run.

    Args:
        *workdirs: The work directories of the runs, finished or not.

    Returns:
        A figure with three panels. A marker shows each validation.

    Raises:
        InputError: If `workdirs` is empty, or one of them has no logged metrics.
    """
    from matplotlib.figure import Figure  # slow to import

    if not workdirs:
        raise InputError("workdirs is empty. Pass at least one work directory of train.py.")
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, len(VALIDATION_PANELS), sharex=True)
    for index, workdir in enumerate(workdirs):
        records = read_metrics(workdir)
        if not records:
            raise InputError(f"{Path(workdir, METRICS_FILE)} is missing or empty.")
        color = f"C{index}"
        panels[0].plot(*_get_series(records, "train/loss"), color=color, alpha=0.35)
        for axes, metric in zip(panels, VALIDATION_PANELS.values(), strict=True):
            axes.plot(*_get_series(records, metric), "o-", color=color, markersize=5)
    for axes, title in zip(panels, VALIDATION_PANELS, strict=True):
        axes.set(title=title, xlabel="Step")
        axes.grid(alpha=0.3)
    for axes in panels[1:]:
        axes.set_ylim(0, 1.1 * max(axes.dataLim.y1, 0) or 1)
    if len(workdirs) > 1:
        names = [Path(workdir).name for workdir in workdirs]
        labels = names if len(set(names)) == len(names) else [str(workdir) for workdir in workdirs]
        for text in panels[1].legend(panels[1].lines, labels).get_texts():
            text.set_parse_math(False)
    return figure


def save_learning_curve(workdir: Path) -> None:
    """Atomically replace `CURVE_FILE` in `workdir` with the run's current learning curve."""
    with open_atomic_path(workdir / CURVE_FILE) as path:
        plot_learning_curves(workdir).savefig(path, format="png")


def _get_series(records: list[dict[str, float]], metric: str) -> tuple[list[float], list[float]]:
    """Return the steps at which `metric` was logged, and its values."""
    selected = [record for record in records if metric in record]
    return [record["step"] for record in selected], [record[metric] for record in selected]
