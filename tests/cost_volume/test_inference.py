"""Results from the packaged cost-volume network. Its accuracy is in the regression benchmark."""

from dataclasses import replace

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import is_valid
from rgi_jax.inference import diagnostics, pipeline
from rgi_jax.inference.next_step import choose_next_step
from rgi_jax.inference.walls import RELIABLE_PROBABILITY
from rgi_jax.metrics import wall_errors
from rgi_jax.network import load_network


def infer(example, **options):
    measurement = example.measurement
    options = {"checkpoint": "cost-volume", "nearer": "floor"} | options
    return rgi.infer(measurement.rirs, measurement.fs, measurement.array, **options)


@pytest.fixture(scope="module")
def result(example):
    return infer(example)


def test_refined_walls_of_a_bare_room_are_right_to_a_centimetre(example, result):
    errors = wall_errors(result.room, example.truth.room)
    assert errors.right.all() and errors.distance.max() < 0.01, str(result)
    np.testing.assert_allclose(result.microphone, example.truth.microphone, atol=0.02)
    assert {(name,) for name in rgi.WALL_NAMES} <= {echo.walls for echo in result.echoes}
    assert not result.reflectors


def test_the_network_alone_needs_no_checkpoint_and_is_not_refined(example, result):
    unrefined = infer(example, method="network", checkpoint=None)
    assert unrefined.method == "network" and unrefined.walls != result.walls
    assert np.median(wall_errors(unrefined.room, example.truth.room).distance) < 0.05


def test_status_and_intervals_follow_from_the_probabilities(example, result):
    for name, wall in result.walls.items():
        lower, upper = wall.distance_interval
        assert wall.reliable == (wall.probability >= RELIABLE_PROBABILITY)
        assert lower <= example.truth.walls[name].distance <= (upper or np.inf)
    lower, upper = result.intervals["volume"]
    assert lower <= example.truth.volume <= (upper or np.inf)


def test_a_result_is_reproducible_and_survives_a_file(example, result, tmp_path):
    assert infer(example) == result
    rgi.export(result, tmp_path / "room.json")
    assert rgi.load_result(tmp_path / "room.json").walls == result.walls


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": rgi.WallBounds(front=(5, 6))},
        {"height": 3.4},
        {"shape": "rectangular"},
        {"bounds": rgi.WallBounds(tilt_deg=1)},
    ],
    ids=["front", "height", "shape", "tilt"],
)
def test_a_false_constraint_is_kept_and_makes_no_wrong_wall_reliable(example, options):
    result = infer(example, **options)
    bounds = options.get("bounds", rgi.WallBounds())
    assert is_valid(result.room)
    assert not bounds.front or 5 <= result.walls["front"].distance <= 6
    assert result.height == pytest.approx(options.get("height", result.height))
    assert "shape" not in options or np.ptp(result.room.tilts) < 1e-6
    assert np.abs(np.degrees(result.room.tilts)).max() <= (bounds.tilt_deg or 45) + 1e-6
    is_reliable = np.array([result.walls[name].reliable for name in rgi.WALL_NAMES])
    assert not (is_reliable & ~wall_errors(result.room, example.truth.room).right).any()


def test_an_anechoic_recording_has_no_reliable_wall(example):
    measurement = example.measurement
    room = example.truth.room._replace(absorption=np.ones(6))
    rirs = np.asarray(rgi.simulate(room, measurement.fs, measurement.array, duration=0.1))
    rirs = rirs + 1e-4 * np.random.default_rng(0).normal(size=rirs.shape)
    result = infer(example._replace(measurement=replace(measurement, rirs=rirs)))
    assert not any(wall.reliable for wall in result.walls.values()) and not result.certain
    assert is_valid(result.room) and result.next_step is not None


def test_a_repeated_recording_adds_no_evidence(example, result):
    measurement = example.measurement
    later = np.pad(0.5 * measurement.rirs, ((0, 0), (480, 0)))
    options = {"checkpoint": "cost-volume", "nearer": "floor"}
    fused = rgi.fuse([measurement.rirs, later], measurement.fs, measurement.array, **options)
    assert fused.walls == result.walls and fused.microphones == result.microphones * 2
    assert np.diff(fused.latencies) == pytest.approx(0.01, abs=1e-5)
    assert "Position 2 repeats position 1" in fused.notes[-1]


def test_a_probable_fault_of_the_setup_is_rejected_by_name(example, monkeypatch):
    estimates = []
    monkeypatch.setattr(pipeline, "check_setup", lambda estimate, _: estimates.append(estimate))
    infer(example)
    (estimate,) = estimates
    diagnostics.check_setup(estimate, [0])
    moved = estimate.posterior._replace(moved_probabilities=np.array([0, 0.1, 0.95]))
    with pytest.raises(rgi.InputError, match="position 4: the array was moved"):
        diagnostics.check_setup(estimate._replace(posterior=moved), [0, 1, 3])


def test_the_next_step_is_a_length_if_that_settles_two_walls_and_else_a_position(example):
    truth = example.truth

    def mark_uncertain(*names):
        walls = {
            name: replace(truth.walls[name], reliable=False, probability=0.5) for name in names
        }
        return replace(truth, walls=truth.walls | walls)

    assert choose_next_step(truth, False) is None
    symmetric = replace(mark_uncertain("floor", "ceiling"), certain=("height",))
    assert choose_next_step(symmetric, False).option == "--floor"
    step = choose_next_step(mark_uncertain("left", "front", "right"), False)
    position = np.array(step.position)
    assert step.option == "--fuse" and position[1] > 0
    assert is_valid(truth.room._replace(microphone=position))
    assert np.linalg.norm(position - truth.microphone) > 0.7


def test_the_frame_follows_a_line_in_any_direction(example, result):
    measurement = example.measurement
    rotated = rgi.SpatialArray(np.outer(measurement.array.x, [0, 1, 0]))
    turned = infer(example._replace(measurement=replace(measurement, array=rotated)))
    for before, after in zip(rgi.WALL_NAMES[:4], np.roll(rgi.WALL_NAMES[:4], -1), strict=True):
        assert turned.walls[after].distance == pytest.approx(
            result.walls[before].distance, abs=0.01
        )


def test_predict_names_the_function_to_use(example):
    measurement = example.measurement
    with pytest.raises(rgi.InputError, match="predict_posterior"):
        load_network("cost-volume").predict(measurement.rirs, measurement.fs, measurement.array)
