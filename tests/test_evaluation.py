"""The error table, from methods whose errors are known."""

import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import rgi_jax as rgi
from rgi_jax.evaluation import Example, error_rows, error_table, evaluate, simulated_examples
from tests.shapes import PLANS, RING, make_shaped_result


def test_a_simulated_room_depends_only_on_its_seed_and_index():
    short, long = (list(simulated_examples(count, seed=3)) for count in (2, 3))
    assert [item.truth for item in short] == [item.truth for item in long[:2]]
    assert long[0].truth != long[1].truth != next(simulated_examples(1, seed=4)).truth


def test_simulated_rooms_have_any_shape_array_and_number_of_positions():
    prior = rgi.RoomPrior(shapes=("l",))
    (example,) = simulated_examples(1, array=RING, prior=prior, positions=2, order=0)
    assert len(example.truth.outline) == 6 and len(set(example.truth.microphones)) == 2
    for measurement, position in zip(example.measurements, example.truth.microphones, strict=True):
        delays_samples = np.linalg.norm(RING.elements - position, axis=1) / 343 * measurement.fs
        np.testing.assert_allclose(measurement.rirs.argmax(axis=1), delays_samples, atol=1)


def test_table_shows_known_errors_and_rejections(example):
    def estimate_with_front_error(measurement):
        if measurement.fs != 48_000:
            raise rgi.InputError("too slow.")
        front = replace(example.truth.walls["front"], distance=4.32)
        return replace(example.truth, walls=example.truth.walls | {"front": front})

    slow = example._replace(name="slow", measurement=replace(example.measurement, fs=8_000))
    evaluations = evaluate(
        [example, slow], {"exact": lambda _: example.truth, "off": estimate_with_front_error}
    )
    assert evaluations["off"].refusals == {"slow": "too slow."}
    assert evaluations["off"].scores.mean_cm == pytest.approx(12 / np.sqrt(6))
    rows = [" ".join(row.split()) for row in error_table(evaluations).splitlines()]
    assert "front 0.00 +/- 0.00 12.00 +/- 0.00" in rows
    assert {"of those, wrong 0.0% 16.7%", "Rooms refused 0 1"} <= set(rows)
    with pytest.raises(rgi.InputError, match=r"rejected every room.*too slow"):
        evaluate([slow], {"off": estimate_with_front_error})


def test_any_function_that_returns_a_room_is_scored_in_any_shape(example):
    def estimate_box(*measurements):
        if len(measurements) > 1:
            raise rgi.InputError("one at a time.")
        return make_shaped_result("box").room

    examples = [
        Example(name, example.measurement, make_shaped_result(name)) for name in ("box", "L")
    ]
    examples.append(Example("fused", (example.measurement,) * 2, make_shaped_result("T")))
    evaluations = evaluate(examples, estimate_box) | evaluate(
        examples, {"L": lambda *_: make_shaped_result("L")}
    )
    assert evaluations["estimate_box"].scores.walls_right == 12 / 14
    assert evaluations["estimate_box"].scores.walls_reliable == 0
    assert "right-2 200.00 +/- 0.00" in " ".join(error_table(evaluations).split())

    rows = pd.DataFrame(error_rows(evaluations)).set_index(["method", "room"]).sort_index()
    l_shape = rows.loc["estimate_box", "L"].set_index("wall")
    assert l_shape.loc["right-2", ["found_wall", "error_cm", "right"]].tolist() == [
        "right",
        200,
        False,
    ]
    assert len(l_shape) == 8 and l_shape.plan_overlap.tolist() == pytest.approx([21 / 25] * 8)
    unmatched = rows.loc["L", "box"].query("wall.isna()")
    assert set(unmatched.found_wall) == {"front-2", "right-2"} and not unmatched.right.any()
    assert rows.loc["estimate_box", "fused"].refusal == "one at a time."


def test_walls_of_a_diagonal_room_match_with_labels_rotated_by_90_degrees(example):
    room = make_shaped_result("box").room._replace(tilts=np.radians([45.1] * 4))
    renamed = room._replace(
        distances=room.distances[[3, 0, 1, 2, 4, 5]], tilts=room.tilts - np.pi / 2
    )
    diagonal = example._replace(truth=rgi.Result.from_room(room))
    assert evaluate([diagonal], {"renamed": lambda _: renamed})["renamed"].scores.walls_right == 1


def test_options_are_passed_to_the_methods_that_accept_them(example, monkeypatch):
    calls = {}

    def fuse(rirs, fs, array, method, **options):
        calls[method] = len(rirs), options
        return example.truth

    monkeypatch.setattr("rgi_jax.inference.batch.fuse", fuse)
    twice = example._replace(measurement=(example.measurement,) * 2)
    evaluate([twice], ["crnn", "model"], checkpoint="mine", height=2.6)
    assert calls == {"crnn": (2, {"checkpoint": "mine"}), "model": (2, {"height": 2.6})}
    with pytest.raises(rgi.InputError, match="checkpoint is not an option"):
        evaluate([example], lambda _: example.truth, checkpoint="mine")
    with pytest.raises(rgi.InputError, match="duplicate names"):
        evaluate([example], [lambda _: example.truth, lambda _: None])


def test_command_prints_csv_for_a_measured_room_and_its_array(run_rgi, example, monkeypatch):
    arrays = []

    def solve_room(self, measurement):
        arrays.append(measurement.array)
        return make_shaped_result("box")

    monkeypatch.setattr("rgi_jax.cli.solving.Solver.solve", solve_room)
    soundfile.write("=1+1.wav", example.measurement.rirs[:8].T, 48_000)
    truth_record = {"microphone": [0, 2, 0], "corners": PLANS["L"], "floor": 1, "ceiling": 1.6}
    Path("=1+1.json").write_text(json.dumps(truth_record | {"elements": RING.elements.tolist()}))
    status, out, _ = run_rgi("evaluate", "--folder", ".", "--csv")
    rows = pd.read_csv(io.StringIO(out))
    assert status == 0 and rows.right.sum() == 12 and len(rows) == 16
    assert set(rows.method) == {"hybrid", "model"}  # the network needs a line array
    assert set(rows.room) == {"'=1+1.wav"}  # text to a spreadsheet, not a formula
    np.testing.assert_allclose(arrays[0].elements, RING.elements, atol=1e-9)


def test_command_shows_one_column_per_checkpoint(run_rgi, example, monkeypatch):
    front_distances = {None: 4.2, Path("shipped"): 4.3, Path("paper"): 4.5}

    def solve_room(self, measurement):
        distance = front_distances[self.solving.checkpoint]
        front = replace(example.truth.walls["front"], distance=distance)
        return replace(example.truth, walls=example.truth.walls | {"front": front})

    monkeypatch.setattr("rgi_jax.cli.solving.Solver.solve", solve_room)
    monkeypatch.setattr("rgi_jax.cli.solving.Solver.check", lambda *_: None)
    monkeypatch.setattr("rgi_jax.evaluation.simulated_examples", lambda *_, **__: [example])
    options = "--rooms 1 --methods crnn model --checkpoint shipped --checkpoint paper"
    status, out, _ = run_rgi("evaluate", *options.split())
    header, *rows = (" ".join(row.split()) for row in out.splitlines())
    assert status == 0 and header == "crnn:shipped crnn:paper model"
    assert "front 10.00 +/- 0.00 30.00 +/- 0.00 0.00 +/- 0.00" in rows
    run = run_rgi("evaluate", "--rooms", 1, "--methods", "crnn", "--checkpoint", "paper", "--json")
    assert [record["method"] for record in run.records] == ["crnn"]
    assert run.records[0]["walls"]["front"]["mean_cm"] == pytest.approx(30)


def test_command_passes_constraints_to_the_methods_that_support_them(run_rgi, example, monkeypatch):
    heights = {}

    def solve_room(self, measurement):
        heights[self.method] = self.solving.height
        return example.truth

    monkeypatch.setattr("rgi_jax.cli.solving.Solver.solve", solve_room)
    assert run_rgi("evaluate", "--rooms", 1, "--height", 2, 4).status == 0
    assert heights == {"hybrid": (2, 4), "model": (2, 4), "crnn": None}
