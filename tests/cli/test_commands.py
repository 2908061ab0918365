"""`rgi demo`, `rgi simulate` and `rgi evaluate`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

import rgi_jax as rgi

DISTANCE_OPTIONS = ("--distances", 0.5, 2, 4, 1.5, 1, 1.6)


def test_demo_estimates_room_and_does_not_overwrite_plot(run_rgi):
    Path("rgi-demo.png").write_text("mine")
    status, out, err = run_rgi("demo", "--setting", "paper", "--fuse", 1)
    assert status == 0 and "true (m)" in out and "rgi-demo-2.png" in err
    assert float(out.split("off by ")[1].split()[0]) < 1
    assert Path("rgi-demo.png").read_text() == "mine"
    assert Path("rgi-demo-2.png").read_bytes().startswith(b"\x89PNG")


def test_specified_room_is_written_with_ground_truth(run_rgi):
    options = "--tilts", 0, 5, 0, -3, "--microphone", 0.4, 2.5, 0.3, "--latency", 0.01
    assert (
        run_rgi("simulate", "a.wav", *DISTANCE_OPTIONS, *options, "--absorption", 0.4).status == 0
    )
    truth, measurement = rgi.load_result("a.json"), rgi.read_measurement("a.wav")
    np.testing.assert_allclose(truth.room.distances, DISTANCE_OPTIONS[1:])
    np.testing.assert_allclose(np.degrees(truth.room.tilts), [0, 5, 0, -3], atol=1e-6)
    np.testing.assert_allclose(truth.room.absorption, 0.4)
    paths = np.linalg.norm(np.outer(truth.array, [1, 0, 0]) - [0.4, 2.5, 0.3], axis=1)
    np.testing.assert_allclose(
        measurement.rirs.argmax(axis=1), 48_000 * (0.01 + paths / 343), atol=1
    )

    assert run_rgi("simulate", "b.wav", "--room", "a.json", "--latency", 0.01).status == 0
    np.testing.assert_allclose(rgi.read_measurement("b.wav").rirs, measurement.rirs, atol=1e-4)


def test_any_shape_is_written_from_any_array_and_several_positions(run_rgi):
    xyz = np.array([[0, 0, 1], [0.3, 0, 1], [0.3, 0.2, 1.1], [0, 0.2, 1.2]])
    np.savetxt("array.csv", xyz, delimiter=",")
    options = "--elements", "array.csv", "--order", 1, "--duration", 0.03
    sampling_options = "--room-shapes", "l", "--microphone-positions", 2
    assert run_rgi("simulate", "l.wav", *sampling_options, *options).status == 0
    first, second = (rgi.load_result(f"l-{letter}.json") for letter in "ab")
    assert len(first.corners) == 6 and first.walls == second.walls
    assert first.microphone != second.microphone
    rirs = rgi.read_measurement("l-b.wav").rirs
    paths = np.linalg.norm(xyz - [0.15, 0.1, 1.1] - second.microphone, axis=1)
    np.testing.assert_allclose(rirs.argmax(axis=1), 48_000 * paths / 343, atol=1)

    assert run_rgi("simulate", "again.wav", "--room", "l-b.json", *options).status == 0
    np.testing.assert_allclose(rgi.read_measurement("again.wav").rirs, rirs, atol=2e-3)
    assert "for a box" in run_rgi("simulate", "c.wav", "--room", "l-b.json", *DISTANCE_OPTIONS).err


def test_random_rooms_follow_the_seed(run_rgi):
    for name, seed in [("a", 1), ("b", 2), ("b", 1), ("c", 2)]:
        assert run_rgi("simulate", f"{name}.wav", "--seed", seed).status == 0
    a, b, c = (rgi.load_result(f"{name}.json") for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            [*DISTANCE_OPTIONS, "--microphone", 3, 1, 0],
            "microphone is outside the room, behind the right",
        ),
        ([*DISTANCE_OPTIONS, "--spacing", 0.3], "array reaches outside the room, behind the left"),
        ([*DISTANCE_OPTIONS, "--absorption", 0.1, 0.2], "one for each of the 6"),
        ([*DISTANCE_OPTIONS, "--absorption", 30], "between 0 and 1"),
        ([*DISTANCE_OPTIONS, "--absorption", 30, "--realistic"], "between 0 and 1"),
        (["--microphone", 0, 1, 0], "--distances"),
        (["--order", 30], "--order"),
        (["--setting", "home", "--furnished"], "its own devices"),
        (["--microphone-positions", 0], "from 1 to 26"),
        ([*DISTANCE_OPTIONS, "--room-shapes", "l"], "for random rooms"),
        (["--elements", "ring.csv", "--spacing", 0.1], "only one"),
        (["--spacing", 6], "metres, not centimetres"),
        (["--channels", 100_000], "4 to 256"),
    ],
)
def test_simulate_rejects_invalid_options_and_writes_nothing(options, message, run_rgi, tmp_path):
    status, _, err = run_rgi("simulate", "room.wav", *options)
    assert status == 1 and message in err
    assert not any(tmp_path.iterdir())


def test_evaluate_prints_one_column_per_method(run_rgi):
    status, out, _ = run_rgi("evaluate", "--rooms", 3, "--plot", "errors.png")
    header, *rows = out.splitlines()
    assert status == 0 and header.split() == ["hybrid", "model", "crnn"]
    assert {*rgi.WALL_NAMES} <= {row.split()[0] for row in rows}
    assert Path("errors.png").exists()


def test_evaluate_validates_bounds_before_reading_rooms(run_rgi):
    status, _, err = run_rgi("evaluate", "--folder", "nowhere", "--back", 2, 1)
    assert status == 1 and err.startswith("error: the back bounds")


@pytest.mark.skipif(sys.platform == "win32", reason="array_record has no wheel for Windows")
def test_evaluate_scores_a_data_split(run_rgi):
    from data_builders.configs import DataConfig
    from data_builders.preparation import prepare

    prepare(DataConfig("tiny", rooms=(1, 1, 3)), "data")
    run = run_rgi("evaluate", "--data-dir", "data", "--methods", "crnn", "hybrid", "--json")
    assert [(record["method"], record["rooms"]) for record in run.records] == [
        ("crnn", 3),
        ("hybrid", 3),
    ]
    assert run.records[1]["median_cm"] < 1
    assert "no split 'other'" in run_rgi("evaluate", "--data-dir", "data", "--split", "other").err


def test_evaluate_scores_directory_against_ground_truth_files(run_rgi):
    run_rgi("simulate", "room.wav", "--rooms", 3, *DISTANCE_OPTIONS, "--tilts", 3, -5, 7, 2)
    Path("room-2.wav").write_bytes(b"")
    moved = json.loads(Path("room-1.json").read_text())
    moved["walls"]["front"]["distance"] += 0.2
    Path("room-1.json").unlink()
    Path("truth.json").write_text(json.dumps({"rooms": {"room-1.wav": moved}}))
    run = run_rgi("evaluate", "--folder", ".", "--method", "hybrid", "--json")
    (record,) = run.records
    assert (run.status, record["rooms"]) == (1, 2) and "room-2.wav: the file is empty" in run.err
    assert record["walls"]["front"]["mean_cm"] == pytest.approx(10, abs=0.3)
    assert record["walls_right"] == pytest.approx(11 / 12)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("simulate mine.wav", "mine.wav"),
        ("simulate mine.wav", "mine.json"),
        ("sweep make mine.wav --channels 4", "mine.wav"),
        ("sweep decode sweep.wav take.wav --out mine.wav", "mine.wav"),
        ("demo --plot mine.png", "mine.png"),
        ("evaluate --plot mine.pdf", "mine.pdf"),
        ("infer a.wav --plot mine.svg", "mine.svg"),
        ("infer a.wav --export mine.json", "mine.json"),
        ("infer a.wav b.wav --export mine.obj", "mine-b.obj"),
    ],
)
def test_outputs_never_overwrite_user_files(command, name, run_rgi):
    Path(name).write_text("mine")
    status, _, err = run_rgi(*command.split())
    assert (status, Path(name).read_text()) == (1, "mine") and f"{name} exists" in err
    assert list(Path().iterdir()) == [Path(name)]


def test_recording_at_a_simulated_path_is_not_overwritten(run_rgi, example):
    run_rgi("simulate", "room.wav")
    soundfile.write("room.wav", example.measurement.rirs.T, 48_000)
    before = Path("room.wav").read_bytes()
    assert "room.wav exists" in run_rgi("simulate", "room.wav").err
    assert Path("room.wav").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normal": [0, 1, 0]}, "front wall's normal is turned 180 degrees"),
        ({"distance": -4}, "front wall is at -4"),
        ({"distance": 400}, "front wall is at 400"),
    ],
)
def test_ground_truth_in_wrong_frame_or_unit_is_rejected(change, message, run_rgi):
    run_rgi("simulate", "a.wav", *DISTANCE_OPTIONS)
    truth = json.loads(Path("a.json").read_text())
    truth["walls"]["front"] |= change
    Path("a.json").write_text(json.dumps(truth))
    runs = [run_rgi("evaluate", "--folder", "."), run_rgi("simulate", "b.wav", "--room", "a.json")]
    Path("a.json").unlink()
    Path("truth.json").write_text(json.dumps({"rooms": {"a.wav": truth}}))
    for run in [*runs, run_rgi("evaluate", "--folder", ".")]:
        assert run.status == 1 and message in run.err
