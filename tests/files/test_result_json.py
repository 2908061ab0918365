"""Results and known rooms as JSON."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.io.readers.labelled import load_truth
from rgi_jax.io.result_json import parse_result, result_to_json
from tests.results import make_partial_result
from tests.shapes import (
    AREAS,
    BOX,
    CAGE,
    PLANS,
    VOLUMES,
    add_ambiguities,
    make_shaped_result,
    make_shaped_room,
)

RELEASED = Path(__file__).parent / "released"
MEASURED_ROOM = {
    "microphone": [0.4, 1.7, -0.3],
    "corners": PLANS["L"],
    "floor": 1.0,
    "ceiling": 1.6,
}


@pytest.fixture
def load_record(tmp_path):
    def load(record):
        (path := tmp_path / "room.json").write_text(json.dumps(record))
        return load_truth(path)

    return load


def assert_contains(actual, expected):
    """Assert that `actual` equals `expected`, apart from additional keys at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize("shape", PLANS)
def test_any_result_round_trips_through_one_line_of_json(shape):
    echoes = (rgi.Echo(2.1, 80.0, 1.0, (), 0, (0.0, 0.6, 0.8)), rgi.Echo(3.3, 20.0, -0.1))
    result = replace(
        add_ambiguities(make_shaped_result(shape, CAGE)), echoes=echoes, notes=('a\n"\u2028é',)
    )
    (line,) = result_to_json(result, file="a.wav").splitlines()
    record = json.loads(line)
    assert parse_result(record) == result
    assert (record["version"], record["height"]) == (3, pytest.approx(2.6))
    np.testing.assert_allclose(record["corners"], PLANS[shape], atol=1e-12)


@pytest.mark.parametrize("version", [1, 2])
def test_released_versions_load_every_stored_value(version):
    path = RELEASED / f"result-{version}.json"
    stored, result = json.loads(path.read_text()), rgi.load_result(path)
    assert stored.pop("version") == version
    assert_contains(json.loads(result_to_json(result)), stored)
    assert result.elements and result.intervals == {}
    assert result.next_step is None and result.acoustics is None
    for wall in result.walls.values():
        assert wall.status == ("reliable" if wall.reliable else "uncertain")
        assert wall.probability is None and wall.distance_interval is None


def test_version_3_keys_round_trip():
    result = make_partial_result()
    record = json.loads(result_to_json(result))
    assert parse_result(record) == result
    assert [wall["status"] for wall in record["walls"].values()] == [
        "given", "uncertain", "undetected", "reliable", "reliable", "reliable",
    ]  # fmt: skip
    assert record["walls"]["front"]["distance_interval"] == [3.6, None]
    assert record["walls"]["right"]["probability"] == 0.62
    assert record["intervals"]["depth"] == [4.1, None]
    assert record["next_step"]["position"] == [2.0, 3.0, 0.2]


def test_status_follows_reliable():
    wall = rgi.WallEstimate((0.0, 1.0, 0.0), 1.0, reliable=True)
    assert wall.status == "reliable"
    assert replace(wall, reliable=False).status == "uncertain"
    assert replace(wall, reliable=False, status="given").status == "given"


@pytest.mark.parametrize("shape", PLANS)
def test_a_room_is_plain_only_with_six_walls_and_a_level_ceiling(shape):
    result = make_shaped_result(shape)
    outline = result.outline[2:] + result.outline[:2]
    for variant in (result, replace(result, outline=outline)):
        assert type(variant.room) is (rgi.Room if shape == "box" else rgi.PolygonRoom)
        assert (variant.area, variant.volume) == pytest.approx((AREAS[shape], VOLUMES[shape]))
        for name, *plane, absorption in zip(
            variant.surfaces, *variant.room.walls, variant.room.absorption, strict=True
        ):
            wall = result.walls[name]
            np.testing.assert_allclose(np.append(*plane), [*wall.normal, wall.distance], atol=1e-9)
            assert absorption == pytest.approx(1 - wall.reflectivity**2)


def test_padding_and_walls_in_one_plane_are_no_further_walls():
    corners = np.array([BOX[0], BOX[0], (1, -0.5), *BOX[1:]])
    room = make_shaped_room("L")._replace(corners=corners)
    assert rgi.Result.from_room(room).corners == make_shaped_result("box").corners
    with pytest.raises(rgi.InputError, match="at least four side walls"):
        rgi.Result.from_room(room._replace(corners=corners[[0, 1, 2, 3, 4, 4]]))


def test_the_outermost_walls_get_the_plain_names():
    assert make_shaped_result("L").outline == (
        "back",
        "right",
        "front-2",
        "right-2",
        "front",
        "left",
    )
    assert make_shaped_result("cut").walls["right"].distance == 3
    assert make_shaped_result("T").walls["back-2"].distance == -2


@pytest.mark.parametrize(
    "corners",
    [PLANS["L"], PLANS["L"][::-1], [*PLANS["L"], PLANS["L"][0]], [*PLANS["L"], (-2, 1)]],
    ids=["anticlockwise", "clockwise", "closed", "with a point along a wall"],
)
def test_a_measured_room_may_list_its_corners_in_any_way(corners, load_record):
    truth = load_record(MEASURED_ROOM | {"corners": corners})
    for name, wall in make_shaped_result("L").walls.items():
        assert (truth.walls[name].normal, truth.walls[name].distance) == (
            wall.normal,
            wall.distance,
        )
    assert len(truth.walls) == 8 and truth.area == pytest.approx(21)


def test_a_measured_ceiling_may_have_a_height_per_corner(load_record):
    attic = load_record(MEASURED_ROOM | {"corners": BOX[::-1], "ceiling": [2.2, 0.7, 0.7, 2.2]})
    assert (*attic.slope, attic.volume) == pytest.approx((-0.3, 0, VOLUMES["attic"]))
    assert isinstance(
        load_record(MEASURED_ROOM | {"corners": BOX, "ceiling": [1.6] * 4}).room, rgi.Room
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corners": [BOX[i] for i in (0, 2, 1, 3)]}, "'corners' cross"),
        ({"corners": [(100 * x, 100 * y) for x, y in BOX]}, "expected metres"),
        ({"corners": [(x + 9, y) for x, y in PLANS["L"]]}, "array"),
        ({"corners": BOX[:3]}, "4 to 64 corners"),
        ({"corners": [*BOX[:3], (1, 2, 3)]}, r"'corners\[3\]' is \[1, 2, 3\]"),
        ({"ceiling": [1.6, 1.6]}, "'ceiling' is .* 6 numbers"),
        ({"ceiling": [1.6, 1.6, 1.6, 2.4, 1.6, 1.6]}, "deviate from a plane"),
        ({"microphone": [2.5, 2.8, 0]}, "microphone is outside the room, behind the front-2 wall"),
        ({"floor": -1}, "floor wall is at -1"),
        ({"floor": None}, "no 'floor'"),
    ],
)
def test_an_impossible_measured_room_is_rejected(change, message, load_record):
    with pytest.raises(rgi.InputError, match=message):
        load_record(MEASURED_ROOM | change)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 4, "version 4, newer"),
        ("version", "2", "'version' is '2'"),
        ("walls", {}, "no 'walls.back'"),
        ("walls", [], "'walls' is .* expected object"),
        ("microphones", [[0, float("nan"), 0]], r"'microphones\[0\]\[1\]' is nan.* finite"),
        ("microphones", [[0, "2,5", 0]], "is '2,5': expected float"),
        ("latencies", [0, 0], "'latencies'"),
        ("echoes", [{"distance": 1}], r"no 'echoes\[0\].angle_deg'"),
        ("outline", None, "no 'outline'"),
        ("outline", ["back", "right", "front", "left"], "'outline' is"),
        ("outline", ["back", "front", "right", "front-2", "right-2", "left"], "are parallel"),
        ("corners", BOX, "4 'corners' but 6 side walls"),
        ("intervals", {"girth": [1, 2]}, "'intervals' is .*girth"),
        ("intervals", {"width": [1]}, "'intervals' is .* length 2"),
        ("next_step", {"option": "--floor"}, "no 'next_step.text'"),
        ("acoustics", {"reflection_points": {"back": []}}, "each of the 1 microphones"),
        ("walls.front.status", "sure", "'walls.front.status' is 'sure'"),
        ("walls.front.probability", 80, "'walls.front.probability' is 80"),
        ("walls.door", {}, "named 'door'"),
        ("walls.front.distance", 10**400, "'walls.front.distance' is .* out of range"),
        ("walls.front.distance", True, "'walls.front.distance' is True"),
        ("walls.front.normal", [0, 0, 0], "'walls.front.normal' is .* expected length 1"),
        ("walls.front.normal", [0, -0.98, 0.2], "front wall leans by 11.5 degrees"),
        ("walls.floor.normal", [0, 0.1, 1], "floor's normal"),
        ("walls.ceiling.normal", [0, 0, 1], "ceiling's normal"),
        ("walls.ceiling.normal", [-0.8, 0, -0.6], "ceiling"),
        ("walls.right-2.normal", [1, 0, 0], "right-2 wall's normal is turned 180"),
        ("walls.front-2.distance", 6, "right-2 wall has no length"),
    ],
)
def test_an_error_names_the_key_or_the_wall(key, value, message, load_record):
    record = parent = json.loads(result_to_json(make_shaped_result("L")))
    *path, last = key.split(".")
    for step in path:
        parent = parent[step]
    parent[last] = value
    with pytest.raises(rgi.InputError, match=message):
        load_record(record)


def test_a_list_is_not_a_room(load_record):
    with pytest.raises(rgi.InputError, match="not a room"):
        load_record([MEASURED_ROOM])
