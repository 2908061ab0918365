"""An invalid scale, option or constraint is rejected with a message that names the cause."""

import numpy as np
import pytest

import rgi_jax as rgi
from tests.rooms import ARRAY, FS, assert_calibrated, infer

NAN = float("nan")


@pytest.mark.parametrize("spacing", [0.03, 0.05, 0.055, 0.065, 0.08, 0.12])
def test_wrong_spacing_is_rejected_or_calibrated(soundbar, spacing):
    try:
        assert_calibrated(infer(soundbar, rgi.LinearArray.uniform(13, spacing)), min_reliable=0)
    except rgi.InputError as error:
        assert "spacing" in str(error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "method must be"),
        ({"nearer": "wall"}, "nearer must be"),
        ({"shape": "round"}, "shape must be"),
        ({"latency": 5}, "in seconds"),
        ({"latency": 0.005}, "at odds"),
        ({"latency": NAN}, "latency"),
        ({"latency": [0, 0]}, "one for each"),
        ({"speed_of_sound": 1125}, "not that of air"),
        ({"temperature": 293}, "Celsius"),
        ({"temperature": NAN}, "Celsius"),
        ({"temperature": 20, "speed_of_sound": 343}, "not both"),
        ({"checkpoint": "no-such-directory"}, "no-such-directory"),
        ({"bounds": {"back": (0, 1)}}, "WallBounds"),
        ({"height": 270}, "not centimetres"),
        ({"height": (3, 2)}, "smaller first"),
        ({"height": (2, 3, 4)}, "one distance"),
        ({"height": "tall"}, "one distance"),
        ({"height": NAN}, "one distance"),
        ({"microphone_height": -1}, "microphone_height"),
        ({"microphone_distance": 0}, "microphone_distance"),
        ({"microphone_distance": 230}, "not centimetres"),
        ({"height": 2.5, "microphone_height": 2.6}, "above the ceiling"),
        ({"height": 2.5, "bounds": rgi.WallBounds(floor=1, ceiling=2)}, "conflicts with floor"),
        ({"height": 2.5, "bounds": rgi.WallBounds(floor=2)}, "not nearer the floor"),
        ({"height": 2.5, "method": "crnn"}, "take no wall bounds or other constraints"),
    ],
)
def test_invalid_options(clean, options, message, unchecked):
    with pytest.raises(rgi.InputError, match=message) as rejection:
        infer(clean, **options)
    assert "\n" not in str(rejection.value)


@pytest.mark.parametrize("given", [(2, 1), -1, 0, NAN, (), (1, 2, 3), "1", 450])
def test_bounds_must_be_distances_or_ranges(given, unchecked):
    with pytest.raises(rgi.InputError, match="the back bounds"):
        rgi.WallBounds(back=given)


def test_infeasible_bounds_are_rejected_or_reported(clean):
    """The microphone is 2.3 m away, which is outside so small a room."""
    tiny = rgi.WallBounds(back=0.3, right=0.6, front=0.7, left=0.6, floor=0.5, ceiling=0.6)
    try:
        result = infer(clean, bounds=tiny, latency=0.0)
    except rgi.InputError as error:
        assert "no room" in str(error)
    else:
        assert_calibrated(result, min_reliable=0)
        assert "contradict" in result.notes[0]


def test_fusion_requires_one_distance_per_position(clean):
    with pytest.raises(rgi.InputError, match="2 positions but 1 microphone distance"):
        rgi.fuse([clean, clean], FS, ARRAY, microphone_distance=[2.3])


def test_invalid_position_is_named(clean):
    with pytest.raises(rgi.InputError, match=r"position 2.*silent"):
        rgi.fuse([clean, 0 * clean], FS, ARRAY)


@pytest.mark.parametrize("count", [0, 33])
def test_too_few_or_too_many_positions(clean, count):
    with pytest.raises(rgi.InputError, match="1 to 32 positions"):
        rgi.fuse([clean] * count, FS, ARRAY)


@pytest.mark.parametrize(
    "array",
    [
        rgi.LinearArray(ARRAY.elements),
        rgi.SpatialArray(ARRAY.x),
        rgi.SpatialArray(np.eye(4, 3)),
        ARRAY.x,
    ],
    ids=["points as a line", "a line as points", "too few", "bare"],
)
def test_positions_of_the_wrong_shape(clean, array, unchecked):
    with pytest.raises(rgi.InputError, match=r"positions|SpatialArray"):
        infer(clean, array)
