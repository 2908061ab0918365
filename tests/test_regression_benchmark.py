"""The regression benchmark's scores, cache and paired comparison, with a mock estimator."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import rgi_jax as rgi
from benchmarks import _conditions, regression
from benchmarks._scores import METRICS, resample_metric, score_result

ROOM = rgi.Room(
    distances=np.array([0.5, 2.0, 4.0, 1.7, 1.0, 1.6]),
    tilts=np.zeros(4),
    microphone=np.array([0.6, 2.3, 0.0]),
    absorption=np.full(6, 0.3),
)


def create_result(front_error=0.0, probability=0.9):
    """Return the attributes that the benchmark reads, with the front wall moved in metres."""
    room = ROOM._replace(distances=ROOM.distances + front_error * np.eye(6)[2])
    walls = {
        name: SimpleNamespace(
            reliable=name != "back", probability=probability, distance_interval=(value - 0.1, None)
        )
        for name, value in zip(rgi.WALL_NAMES, room.distances, strict=True)
    }
    return SimpleNamespace(room=room, walls=walls, surfaces=rgi.WALL_NAMES)


@pytest.fixture
def options(tmp_path, monkeypatch):
    def simulate_case(name, seed, index):
        return _conditions.Case(ROOM, np.full((1, 13, 8), index, np.float32), 1.05)

    monkeypatch.setattr(_conditions, "simulate_case", simulate_case)
    return regression.Options(rooms=3, conditions=("home",), label="a", cache_directory=tmp_path)


def test_metrics_equal_their_definitions():
    score = score_result(create_result(front_error=0.6), ROOM, "", "hybrid")
    values = [resample_metric(metric, [score])[0] for metric in METRICS.values()]
    expected = [5 / 6, 5 / 6, 1 / 5, 60 / np.sqrt(6), (5 * 0.1**2 + 0.9**2) / 6, 5 / 6]
    np.testing.assert_allclose(values, expected, rtol=1e-6)


def test_confidence_interval_resamples_rooms_not_walls():
    score = score_result(create_result(), ROOM, "", "hybrid")
    rejected = regression.RoomScore("", "hybrid", true_wall_count=6, rejection="silent")
    samples = resample_metric(METRICS["Right"], [score, rejected] * 50)
    assert samples[0] == 0.5
    assert samples[1:].std() == pytest.approx(0.5 / np.sqrt(100), rel=0.1)


def test_run_resumes_and_compares_paired_rooms(options, monkeypatch, capsys, tmp_path):
    calls = []

    def fuse_mock(*_, bounds, **__):
        calls.append(bounds)
        return create_result(front_error=0.6 * (len(calls) > 4))

    monkeypatch.setattr(rgi, "fuse", fuse_mock)
    regression.run_benchmark(options)
    options.get_score_path("a", "home", 1).write_text('{"input_dig')
    regression.run_benchmark(options)
    assert calls == [rgi.WallBounds(floor=(1.05 - 0.12, 1.05 + 0.12))] * 4

    plot_path = tmp_path / "calibration.svg"
    regression.run_benchmark(replace(options, label="b", compare="a", calibration_plot=plot_path))
    assert "| home | 3 | -0.167 (-0.167 to -0.167) | +0.000" in capsys.readouterr().out
    assert "18 walls" in plot_path.read_text()
    with pytest.raises(rgi.InputError, match="recorded with --method hybrid"):
        regression.run_benchmark(replace(options, method="model"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conditions": ("garden",)}, "--conditions.*garden"),
        ({"rooms": 0}, "--rooms must be at least 1, not 0"),
        ({"label": "../a"}, r"--label '\.\./a'"),
        ({"compare": "absent"}, "--compare absent has no results"),
        ({"method": "magic"}, "method must be.*magic"),
    ],
)
def test_invalid_option_is_rejected_and_stores_no_result(options, changes, message):
    with pytest.raises(rgi.InputError, match=message):
        regression.run_benchmark(replace(options, **changes))
    assert not (options.cache_directory / "results").exists()
