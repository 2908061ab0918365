"""End-to-end tests of `rgi infer`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import signal

import rgi_jax as rgi
from rgi_jax.cli.lists import split_lists
from rgi_jax.cli.solving import Solver
from rgi_jax.io.result_json import parse_result
from rgi_jax.io.suffixes import SUFFIXES
from rgi_jax.metrics import wall_errors
from tests.files import writers

SPACING = ("--spacing", 0.06)
FLOOR = ("--nearer", "floor")  # which a linear array cannot determine


def save_wav(name, rirs, fs=48_000):
    soundfile.write(name, np.transpose(rirs), fs, "FLOAT")
    return name


def assert_room(record, truth):
    errors = wall_errors(parse_result(record).room, truth.room)
    assert errors.distance.max() < 0.02 and errors.angle_deg.max() < 0.5, record.get("file")


@pytest.fixture
def wav(run_rgi, example):
    return save_wav("room.wav", example.measurement.rirs)


def test_json_has_the_documented_keys(run_rgi, wav, example):
    run = run_rgi("infer", wav, *SPACING, "--json")
    (record,) = run.records
    assert (run.status, run.err, record["file"], record["method"]) == (0, "", wav, "hybrid")
    assert record["microphone"] == pytest.approx(example.truth.microphone, abs=0.02)
    assert record["latency"] == pytest.approx(0, abs=5e-5)
    assert record["height"] == pytest.approx(2.67, abs=0.02)
    for name in rgi.WALL_NAMES:
        assert {"normal", "distance", "distance_std", "angle_std_deg"} <= set(record["walls"][name])
        assert isinstance(record["walls"][name]["reliable"], bool)
    assert (len(record["corners"]), type(record["reflectors"])) == (4, list)
    assert_room(record, example.truth)  # by default the nearer plane is the floor


def test_crnn_method_reports_no_uncertainty(run_rgi, wav):
    (record,) = run_rgi("infer", wav, *SPACING, "--json", "--method", "crnn").records
    claims = {
        (w["distance_std"], w["angle_std_deg"], w["reliable"]) for w in record["walls"].values()
    }
    assert claims == {(None, None, False)}
    assert run_rgi("infer", wav, *SPACING, "--method", "crnn").out.count("GUESS") == 6


def test_file_format_and_sample_rate_do_not_change_walls(run_rgi, example, tmp_path):
    file_names = ["16 bit.WAV", "rew folder", "last.npy", "structs.mat", "columns.csv"]
    names = [*file_names, "sources.sofa"]
    for name in names:
        writers.save_in_format(name, tmp_path, example)
    resampled = [
        save_wav(
            f"{fs}.wav", signal.resample_poly(example.measurement.rirs, fs, 48_000, axis=1), fs
        )
        for fs in (44_100, 96_000)
    ]
    calls = [
        [*file_names, *SPACING, "--fs", 48_000],
        ["sources.sofa"],
        [*resampled, "--positions", *example.measurement.array.x],
    ]
    records = [
        r
        for call in calls
        for r in run_rgi("infer", *call, *FLOOR, "--json", "--workers", 1).records
    ]
    assert [record["file"] for record in records] == names + resampled
    for record in records:
        assert_room(record, example.truth)


def test_invalid_files_are_reported_and_others_are_processed(run_rgi, wav, example):
    rirs, random = example.measurement.rirs, np.random.default_rng(0)
    times = np.arange(96_000) / 48_000
    melody = np.sin(2 * np.pi * 440 * 2 ** (times // 0.25 / 12) * times) * np.exp(
        -20 * (times % 0.25)
    )
    Path("empty.wav").touch()
    bad = {
        "missing.wav": "no such file",
        "empty.wav": "empty",
        save_wav("stereo.wav", rirs[:2]): "2 channels",
        save_wav("silent.wav", 0 * rirs): "silent",
        save_wav("noise.wav", random.normal(0, 0.1, rirs.shape)): "noise",
        save_wav("music.wav", signal.oaconvolve(melody[None], rirs, axes=1)): "music|noise",
        save_wav("same.wav", np.tile(rirs[0], (13, 1))): "identical",
        save_wav("shuffled.wav", random.permutation(rirs)): "shuffled|order",
    }
    run = run_rgi("infer", *bad, wav, *SPACING, *FLOOR, "--json")
    assert run.status == 1
    *rejections, good = run.records
    for (name, message), record, line in zip(
        bad.items(), rejections, run.err.splitlines(), strict=True
    ):
        assert set(record) == {"file", "error"} and record["file"] == name
        assert line.startswith(f"error: {name}: ")
        assert any(word in line.removeprefix(f"error: {name}") for word in message.split("|")), line
    assert_room(good, example.truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--spacing"),
        (["--spacing", 6], "centimetres"),
        (["--spacing", 0.01], "spacing"),
        (["--positions", 0, 0.1, 0.2, 0.3], "13 channels, but 4 positions"),
        ([*SPACING, "--checkpoint", "nowhere"], "nowhere"),
        ([*SPACING, "--front", 3, 5, "--method", "crnn"], "no wall bounds"),
        ([*SPACING, "--export", "room.doc"], "must end in"),
        ([*SPACING, "--plot", "nowhere/room.png"], "no folder"),
        ([*SPACING, "--plot", "a.png", "--export", "a.png"], "same name"),
    ],
)
def test_bad_options(options, message, run_rgi, wav, tmp_path):
    status, out, err = run_rgi("infer", wav, *options)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == [wav]


def test_an_anechoic_recording_has_no_reliable_wall(run_rgi, example):
    rirs = rgi.simulate(
        example.truth.room._replace(absorption=np.ones(6)), 48_000, example.measurement.array
    )
    (record,) = run_rgi("infer", save_wav("free.wav", rirs), *SPACING, "--json").records
    assert not any(wall["reliable"] for wall in record["walls"].values())


def test_latency_counts_from_the_file_s_time_zero(run_rgi, example, tmp_path):
    (directory := tmp_path / "rew").mkdir()
    for number, row in enumerate(np.pad(example.measurement.rirs, ((0, 0), (720, 0)))):
        (directory / f"{number}.txt").write_text(
            writers.format_rew_text(row, 48_000, -0.01), "utf-8"
        )
    for options in ([], ["--latency", 0.005]):
        (record,) = run_rgi("infer", "rew", *SPACING, *FLOOR, "--json", *options).records
        assert record["latency"] == pytest.approx(0.005, abs=5e-5)
        assert_room(record, example.truth)


def test_a_response_in_the_middle_of_a_long_file(run_rgi, example):
    save_wav("long.wav", np.pad(example.measurement.rirs, ((0, 0), (4 * 48_000, 3 * 48_000))))
    (record,) = run_rgi("infer", "long.wav", *SPACING, *FLOOR, "--json").records
    assert record["latency"] == pytest.approx(4, abs=5e-5)
    assert_room(record, example.truth)


def test_constraint_options_are_passed_to_solver(run_rgi, wav):
    def infer_with_options(*options):
        return parse_result(run_rgi("infer", wav, *SPACING, "--json", *options).records[0])

    assert infer_with_options("--nearer", "ceiling").walls["ceiling"].distance == pytest.approx(
        1.05, abs=0.02
    )
    assert infer_with_options("--temperature", 22).speed_of_sound == pytest.approx(345.2, abs=0.25)
    assert infer_with_options("--speed-of-sound", 344).speed_of_sound == 344
    assert (
        5 <= infer_with_options("--method", "model", "--front", 5, 6).walls["front"].distance <= 6.1
    )


@pytest.mark.parametrize(
    "constraints",
    [
        "--floor 1.62",
        "--floor 1.62 1.62",
        "--ceiling 1 1.1 --height 2.67",
        "--microphone-height 1.62 --microphone-distance 2.43",
        "--microphone-height 1.5 1.7 --microphone-distance 2.4 2.5 --height 2.5 2.8",
    ],
)
def test_constraint_is_a_value_or_a_range(constraints, run_rgi, wav):
    run = run_rgi("infer", wav, *SPACING, "--json", *constraints.split())
    assert run.status == 0, run.err
    result = parse_result(run.records[0])
    assert result.walls["floor"].distance == pytest.approx(1.62, abs=0.01)
    assert all(wall.reliable for wall in result.walls.values()) and not result.notes


def test_table_shows_alternatives_and_violated_constraints(run_rgi, wav):
    out = run_rgi("infer", wav, *SPACING).out
    assert "floor 1.05 or 1.62 m" in out and "although floor and ceiling are not" in out
    run = run_rgi("infer", wav, *SPACING, *FLOOR, "--shape", "rectangular")
    assert run.status == 0 and "contradict --shape" in run.out


def test_fusion_prints_one_result_and_reports_excluded_file(run_rgi, wav, example):
    elsewhere = example.truth.room._replace(microphone=np.array([-0.8, 3.1, 0.0]))
    rirs = signal.resample_poly(
        rgi.simulate(elsewhere, 48_000, example.measurement.array), 2, 1, axis=1
    )
    files = wav, save_wav("silent.wav", 0 * rirs), save_wav("other.wav", rirs, 96_000)
    run = run_rgi("infer", *files, *SPACING, *FLOOR, "--fuse", "--json")
    rejection, record = run.records
    assert (run.status, rejection["file"], record["files"]) == (1, "silent.wav", [wav, "other.wav"])
    assert record["microphones"][1] == pytest.approx(elsewhere.microphone, abs=0.02)
    assert_room(record, example.truth)


def test_excluded_file_is_removed_from_microphone_distances(run_rgi, wav, example, monkeypatch):
    rirs, solve, calls = example.measurement.rirs, Solver.solve, []

    def record_call(solver, *measurements):
        calls.append(solver.solving.microphone_distance)
        return solve(solver, *measurements)

    monkeypatch.setattr(Solver, "solve", record_call)
    files = "missing.wav", wav, save_wav("silent.wav", 0 * rirs), save_wav("again.wav", rirs)
    distance_option = "--microphone-distance", 1, 2.43, 3, 2.44
    run = run_rgi("infer", *files, *SPACING, "--fuse", "--json", *distance_option)
    assert run.records[-1]["files"] == [wav, "again.wav"]
    # Only the invalid file is solved separately.
    assert calls == [(2.43, 3, 2.44), (3,), (2.43, 2.44)]


def test_a_long_circular_deconvolution_keeps_both_ends(run_rgi, example):
    rirs = np.pad(example.measurement.rirs, ((0, 0), (0, 4 * 48_000)))
    direct = np.abs(rirs[6]).argmax()
    for name, shift in (("end.wav", direct + 200), ("both.wav", direct)):
        save_wav(name, np.roll(rirs, -shift, axis=1))
        (record,) = run_rgi("infer", name, *SPACING, *FLOOR, "--json").records
        assert record["latency"] == pytest.approx(-shift / 48_000, abs=5e-5)
        assert_room(record, example.truth)


def test_outputs_are_written_per_input(run_rgi, wav, example, tmp_path):
    Path("again").mkdir()
    save_wav("again/room.wav", example.measurement.rirs[::-1])
    exports = "--export", "out.json", "--export", "out.obj"
    run = run_rgi("infer", wav, "again/room.wav", *SPACING, *exports, "--json")
    assert run.status == 0 and len(list(tmp_path.glob("out-*.obj"))) == 2
    for number, record in enumerate(run.records, 1):
        assert rgi.load_result(f"out-{number}-room.json") == parse_result(record)


def test_an_output_never_replaces_an_input(run_rgi, wav):
    content = Path(wav).rename("room.json").read_bytes()
    run = run_rgi("infer", "room.json", *SPACING, "--export", "./room.json")
    assert run.status == 1 and "is an input" in run.err
    assert Path("room.json").read_bytes() == content


def test_file_name_is_escaped(run_rgi, example):
    name = save_wav("[red]$\\x^$ <b>&\x1b[2J 部屋.wav", example.measurement.rirs)
    run = run_rgi("infer", name, *SPACING, "--plot", "room.svg")
    assert run.status == 0 and "\x1b" not in run.out
    assert run.out.startswith("[red]$\\x^$ <b>&")
    assert "[red]$\\x^$ &lt;b&gt;&amp;" in Path("room.svg").read_text("utf-8")


def test_workers_keep_the_order_and_infer_loads_nothing_it_does_not_need(wav, example, tmp_path):
    script = (
        "import sys; from rgi_jax.cli import main; status = main(sys.argv[1:]);"
        "print(*sys.modules, file=sys.stderr); sys.exit(status)"
    )

    def run(*arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    files = [wav, "missing.wav", wav]
    pooled = run("infer", *files, *SPACING, *FLOOR, "--json", "--workers", 2)
    records = [json.loads(line) for line in pooled.stdout.splitlines()]
    assert (pooled.returncode, [record["file"] for record in records]) == (1, files)
    assert_room(records[2], example.truth)
    loaded = set(run("infer", wav, *SPACING).stderr.split())
    assert "soundfile" in loaded
    assert not loaded & {"tensorflow_datasets", "pyroomacoustics", "matplotlib", "trimesh", "h5py"}
    assert not set(run("--version").stderr.split()) & {"jax", "numpy"}


def test_an_export_replaces_an_earlier_one(run_rgi, wav):
    names = [f"out{suffix}" for suffix in SUFFIXES]
    exports = [word for name in names for word in ("--export", name)]
    Path("out.json").touch()  # as `mktemp` leaves it
    assert run_rgi("infer", wav, *SPACING, *exports, "--nearer", "ceiling").status == 0
    before = [Path(name).read_bytes() for name in names]
    assert run_rgi("infer", wav, *SPACING, *exports, *FLOOR).status == 0
    assert not set(before) & {Path(name).read_bytes() for name in names}


def test_an_export_never_replaces_a_truth(run_rgi):
    run_rgi("simulate", "room.wav")
    run_rgi("infer", "room.wav", *SPACING, "--export", "taped.json")
    distance_option = json.loads(Path("taped.json").read_text())
    distance_option["walls"]["front"]["distance"] = 2.9
    Path("taped.json").write_text(json.dumps(distance_option, indent=2))
    for path in map(Path, ["room.json", "taped.json"]):
        before = path.read_bytes()
        status, out, err = run_rgi("infer", "room.wav", *SPACING, "--export", path)
        assert (status, out, path.read_bytes()) == (1, "", before) and f"{path} exists" in err


@pytest.mark.parametrize(
    ("typed", "numbers"),
    [
        (["-0.1,0,1e-1"], "-0.1 0 1e-1"),
        (["0,", "0.1,", "0.2"], "0 0.1 0.2"),
        (["[0, 0.1, 0.2]"], "0 0.1 0.2"),
        (["0", "0,1", "0,25"], "0 0.1 0.25"),
        (["0;0,1;0,25"], "0 0.1 0.25"),
    ],
)
def test_position_list_formats(typed, numbers):
    expected = ["1,2.wav", "--positions", *numbers.split(), "--json"]
    assert split_lists(["1,2.wav", "--positions", *typed, "--json"]) == expected
    assert split_lists(["1,2.wav", f"--positions={typed[0]}", *typed[1:], "--json"]) == expected


def test_memory_error_affects_only_one_file(run_rgi, wav, monkeypatch):
    read = soundfile.SoundFile.read
    failures = [MemoryError()]

    def read_or_fail(*arguments, **options):
        if failures:
            raise failures.pop()
        return read(*arguments, **options)

    monkeypatch.setattr(soundfile.SoundFile, "read", read_or_fail)
    run = run_rgi("infer", wav, wav, *SPACING, "--json", "--workers", 1)
    assert run.status == 1 and run.err.count("\n") == 1 and "not enough memory" in run.err
    assert ["walls" in record for record in run.records] == [False, True]


def test_a_closed_pipe_does_not_drop_the_exports(run_rgi, wav, example, monkeypatch):
    other = save_wav("other.wav", example.measurement.rirs)
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        run = run_rgi("infer", wav, other, *SPACING, "--export", "out.json")
    assert run.status == 0
    assert rgi.load_result("out-room.json") == rgi.load_result("out-other.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--back 2 1", "the back bounds"),
        ("--floor 1 2 3", "the floor bounds"),
        ("--height 270", "height cannot be 270 m"),
        ("--height 2.5 --floor 1 --ceiling 2", "height (2.5,) conflicts with floor"),
        ("--microphone-height 1.2 0.8", "microphone_height must be"),
        ("--microphone-distance 1 2 3", "--microphone-distance has 3 values for 2 files"),
        ("--tilt-deg 90", "tilt_deg must be"),
        ("--back 1 2 --method crnn", "the crnn method and its checkpoints take no wall bounds"),
        ("--checkpoint . --method model", "the model method uses no network"),
        ("--temperature 70", "a temperature of 70"),
        ("--spacing -1", "the spacing must be"),
        ("--spacing 0.06 --positions 0 1 2 3", "give either"),
    ],
)
def test_a_bad_option_is_reported_once_before_any_file_is_read(options, message, run_rgi):
    status, out, err = run_rgi("infer", "a.wav", "b.wav", "--json", *options.split())
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert err.startswith(f"error: {message}")
