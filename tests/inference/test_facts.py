"""True constraints improve a result, which reports ambiguities and violated constraints."""

import numpy as np
import pytest

import rgi_jax as rgi
from tests.rooms import (
    ARRAY,
    CLUTTERED,
    FS,
    ROOM,
    SQUARE,
    assert_calibrated,
    assert_near,
    assert_near_and_reliable,
    flip_room,
    get_correct_mask,
    get_reliable_mask,
    infer,
    modify_room,
    sample_test_rooms,
    simulate_ideal,
    simulate_realistic,
)

Bounds = rgi.WallBounds


def get_lengths(room):
    """Return every length of a room or a result that a constraint can specify."""
    result = room if isinstance(room, rgi.Result) else rgi.Result.from_room(room)
    return {name: result.walls[name].distance for name in rgi.WALL_NAMES} | {
        "height": result.height,
        "microphone_height": result.microphone[2] + result.walls["floor"].distance,
        "microphone_distance": np.linalg.norm(result.microphone),
    }


def infer_with_constraints(rirs, constraints, **options):
    walls = Bounds(**{name: constraints[name] for name in constraints if name in rgi.WALL_NAMES})
    others = {name: constraints[name] for name in constraints if name not in rgi.WALL_NAMES}
    result = rgi.infer(rirs, FS, ARRAY, bounds=walls, **others, **options)
    for name, given in constraints.items():
        assert np.min(given) - 1e-6 <= get_lengths(result)[name] <= np.max(given) + 1e-6, name
    return result


@pytest.mark.parametrize("seed", range(6))
def test_true_constraints_keep_correct_walls_correct(seed):
    prior = rgi.RoomPrior(tilt_deg=0.3, yaw_deg=3, microphone_z=(-0.3, 0.6), absorption=(0.1, 0.7))
    room, rng = sample_test_rooms(6, 30, prior)[seed], np.random.default_rng(seed)
    rirs, true = simulate_realistic(room, seed, CLUTTERED), get_lengths(room)
    before = get_correct_mask(rgi.infer(rirs, FS, ARRAY), room)
    for count in (1, 3):
        names = rng.choice(list(true), count, replace=False).tolist()
        slack = rng.choice([0, 0.03, 0.15]) * rng.random((count, 2)) * [-1, 1]
        constraints = {
            name: tuple(true[name] + item) for name, item in zip(names, slack, strict=True)
        }
        result = infer_with_constraints(rirs, constraints)
        assert_calibrated(result, room, min_reliable=1)
        assert get_correct_mask(result, room)[before].all(), constraints
        assert not any("contradict" in note for note in result.notes), constraints


def test_unconstrained_floor_and_ceiling_are_ambiguous_but_height_is_certain(clean):
    result = rgi.infer(clean, FS, ARRAY)
    assert_near(result)
    assert get_reliable_mask(result).tolist() == [True] * 4 + [False] * 2
    assert result.walls["floor"].rivals == pytest.approx([1.95], abs=0.01)
    assert result.certain == ("height",)
    (note,) = result.notes
    assert "floor 0.90 or 1.95 m" in note and "--floor" in note


def test_unambiguous_room_has_no_alternatives_or_notes(clean):
    result = infer(clean)
    assert not any(wall.rivals for wall in result.walls.values())
    assert (result.notes, result.certain) == ((), ())


@pytest.mark.parametrize(
    "constraint",
    [
        {"nearer": "ceiling"},
        {"bounds": Bounds(floor=(1.8, 2.1))},
        {"bounds": Bounds(ceiling=0.9)},
        {"microphone_height": 1.95},
    ],
)
def test_one_constraint_selects_nearer_ceiling(clean, constraint):
    assert_near_and_reliable(rgi.infer(clean, FS, ARRAY, **constraint), flip_room(ROOM))


def test_square_room_is_ambiguous_until_back_is_bounded():
    rirs = simulate_ideal(SQUARE)
    result = infer(rirs)
    assert get_correct_mask(result, SQUARE).all()
    assert get_reliable_mask(result).tolist() == [False, True, False, True, True, True]
    assert result.certain == ("depth",) and "--back" in result.notes[0]
    assert_near_and_reliable(infer(rirs, bounds=Bounds(back=(0.3, 1.0))), SQUARE)
    assert_near_and_reliable(
        infer(rirs, bounds=Bounds(back=(1.5, 2.5))), modify_room(SQUARE, back=1.9, front=2.82)
    )


def test_low_microphone_is_ambiguous_until_floor_is_bounded():
    room = modify_room(ROOM, [0.7, 2.2, -0.2])
    rirs = simulate_ideal(room)
    result = infer(rirs)
    assert get_reliable_mask(result).tolist() == [True] * 4 + [False] * 2
    assert result.height == pytest.approx(room.height, abs=0.005)
    assert "floor 0.70 or 0.90 m" in result.notes[0]
    assert_near_and_reliable(infer(rirs, bounds=Bounds(floor=(0.85, 0.95))), room)
    assert_near_and_reliable(infer(rirs, microphone_height=(0.65, 0.75)), room)


@pytest.mark.parametrize("name", ["floor", "height", "microphone_height", "microphone_distance"])
def test_constraint_within_tolerance_is_applied_without_note(clean, name):
    result = infer_with_constraints(clean, {name: get_lengths(ROOM)[name] + 0.01}, nearer="floor")
    assert_near_and_reliable(result, metres=0.02)
    assert result.notes == ()


def test_scalar_bound_equals_zero_width_range():
    assert Bounds(floor=0.45) == Bounds(floor=(0.45, 0.45)) == Bounds(floor=np.array([0.45]))


@pytest.mark.parametrize(
    ("name", "false", "expected_text"),
    [
        ("front", (5, 6), "front at 4.10 m"),
        ("height", 2.4, "height at 2.85 m"),
        ("microphone_height", (1.2, 1.5), "--microphone-height"),
        ("microphone_distance", 3.0, "--microphone-distance"),
    ],
)
def test_false_constraint_is_applied_reported_and_calibrated(clean, name, false, expected_text):
    result = infer_with_constraints(clean, {name: false, "left": 1.6}, nearer="floor")
    assert_calibrated(result, min_reliable=0)
    assert "contradict" in result.notes[0] and expected_text in result.notes[0]
    assert "--left" not in result.notes[0]


def test_false_rectangular_constraint_is_applied_and_reported(clean):
    result = infer(clean, shape="rectangular")
    assert np.ptp(result.room.tilts) < 1e-6
    assert_calibrated(result, min_reliable=0)
    assert "contradict --shape" in result.notes[0]


def test_true_rectangular_constraint_gives_reliable_walls():
    room = SQUARE._replace(tilts=np.full(4, 0.2))
    assert_near_and_reliable(infer(simulate_realistic(room), shape="rectangular"), room)


def test_undetected_wall_takes_its_measured_distance():
    result = infer_with_constraints(
        simulate_ideal(modify_room(ROOM, absorbing_wall="ceiling")), {"floor": 0.9, "height": 2.85}
    )
    assert_near(result)


def test_the_model_method_keeps_within_its_bounds():
    room = modify_room(ROOM, right=4.6)
    rirs = simulate_ideal(room)
    wall = infer(rirs, method="model").walls["right"]
    assert wall.distance <= 3.5 and not wall.reliable
    assert_near_and_reliable(infer(rirs, method="model", bounds=Bounds(right=(3, 6))), room)


def test_model_method_is_calibrated_with_false_bounds(clean):
    result = infer_with_constraints(clean, {"front": (5, 6)}, method="model")
    assert_calibrated(result, min_reliable=0)
    assert "contradict --front" in result.notes[0]


def test_default_bounds_do_not_disambiguate_square_room():
    room = modify_room(SQUARE, back=1.3, front=2.9)
    assert_calibrated(infer(simulate_ideal(room), method="model"), room, min_reliable=2)


def test_fused_result_lists_unreliable_walls_without_suggesting_fusion():
    room, positions = modify_room(ROOM, absorbing_wall="left"), [[0.7, 2.2, 0], [-0.6, 1.4, 0]]
    distances = [np.linalg.norm(positions[0]), (1.4, 1.6)]
    rirs = [simulate_ideal(modify_room(room, position)) for position in positions]
    (note,) = rgi.fuse(rirs, FS, ARRAY, nearer="floor", microphone_distance=distances).notes
    assert "left" in note and "--fuse" not in note
