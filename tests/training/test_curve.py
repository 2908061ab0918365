"""Learning curves."""

import json

import pytest

from rgi_jax import InputError
from rgi_jax.training import plot_learning_curves


def write_run(workdir, errors_cm):
    records = [{"step": 1, "train/loss": 2.0}]
    for step, error_cm in enumerate(errors_cm, 1):
        values = {"loss": 1.0, "error_cm": error_cm, "error_deg": 3.0}
        records.append({"step": step} | {f"validation/{k}": v for k, v in values.items()})
    workdir.mkdir()
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return workdir


def test_runs_are_overlaid_with_every_validation_point_inside_the_axes(tmp_path):
    errors_cm = {"$\\a$": [80.0, 79.0], "_single": [81.0], "not-validated": []}
    figure = plot_learning_curves(*(write_run(tmp_path / k, v) for k, v in errors_cm.items()))
    axes = figure.axes[1]
    assert [list(line.get_ydata()) for line in axes.lines] == list(errors_cm.values())
    assert {line.get_marker() for line in axes.lines} == {"o"} and axes.get_ylim()[1] > 85
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(errors_cm)
    figure.savefig(tmp_path / "curves.svg")


def test_directory_without_metrics_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"metrics\.jsonl is missing"):
        plot_learning_curves(tmp_path)
