"""Each move recovers a scene from the corruption that it is designed for."""

import numpy as np
import pytest

from rgi_jax.geometry import compute_first_order_images, images_to_room
from rgi_jax.solver import moves, search
from rgi_jax.solver.scene import Scenes, compute_norm, mirror_points
from rgi_jax.solver.search import Population
from tests.rooms import ROOM, SQUARE, flip_room, modify_room
from tests.solver.scenes import (
    build_posterior,
    compute_max_errors,
    is_near,
    repeat_move,
    rooms_to_scenes,
    simulate_observation,
)


def assert_recovers(move, posterior, corrupted, truth, times=1):
    assert not is_near(corrupted, truth)
    recovered = repeat_move(posterior, corrupted, move, times)
    assert is_near(recovered, truth), compute_max_errors(recovered, truth)


def displace_source(observation, scene, metres, height=0.0):
    """Return `scene` as it would appear with a wrong latency."""
    moved = scene[:]
    moves.set_source_position(
        observation, moved, 0, compute_norm(scene.source()) + metres, np.array([height])
    )
    return moves.preserve_first_order_echoes(observation, scene, moved, 0)


def compute_first_order_delays(scene):
    images = mirror_points(scene.source()[:, None], scene.normals, scene.distances)
    return compute_norm(images) - compute_norm(scene.source())


@pytest.mark.parametrize("wrong", [{"floor": 1.3}, {"ceiling": 1.2}])
def test_scan_horizontal_surfaces(wrong, tilted):
    corrupted = rooms_to_scenes(modify_room(ROOM, **wrong))
    assert_recovers(
        moves.scan_horizontal_surfaces, build_posterior(tilted), corrupted, rooms_to_scenes(ROOM)
    )


@pytest.mark.parametrize("wrong", [{"back": 0.3}, {"front": 5.2}, {"right": 3.1, "left": 1.1}])
def test_scan_sides(wrong, square):
    corrupted = rooms_to_scenes(modify_room(SQUARE, **wrong))
    assert_recovers(
        moves.scan_sides, build_posterior(square), corrupted, rooms_to_scenes(SQUARE), len(wrong)
    )


def test_scan_marks_absorbing_wall_as_undetected():
    posterior = build_posterior(simulate_observation(modify_room(SQUARE, absorbing_wall="left")))
    recovered = repeat_move(posterior, rooms_to_scenes(SQUARE), moves.scan_sides)
    assert recovered.is_detected[:, 0].tolist() == [1, 1, 1, 0, 1, 1]


@pytest.mark.parametrize("wall", range(4))
def test_propose_walls_from_echoes(wall, tilted):
    corrupted = rooms_to_scenes(ROOM)
    corrupted.is_detected[wall], corrupted.distances[wall] = 0, 5
    corrupted.angles[wall] += 0.1
    assert_recovers(
        moves.propose_walls_from_echoes, build_posterior(tilted), corrupted, rooms_to_scenes(ROOM)
    )


def test_rotate_walls(tilted):
    images = compute_first_order_images(ROOM)
    images[1, :2] = images[1, :2] @ [[np.cos(0.04), np.sin(0.04)], [-np.sin(0.04), np.cos(0.04)]]
    corrupted = rooms_to_scenes(images_to_room(ROOM.microphone, images))
    assert_recovers(
        moves.rotate_walls, build_posterior(tilted), corrupted, rooms_to_scenes(ROOM), 5
    )


def test_source_displacement_preserves_first_order_delays(tilted):
    truth = rooms_to_scenes(ROOM)
    moved = displace_source(tilted, truth, 0.3, height=0.2)
    assert compute_norm(moved.source()) == pytest.approx(
        compute_norm(truth.source()) + 0.3, abs=1e-3
    )
    np.testing.assert_allclose(
        compute_first_order_delays(moved), compute_first_order_delays(truth), atol=1e-3
    )


@pytest.mark.parametrize(("metres", "height"), [(0.15, 0.0), (0.0, 0.3)])
def test_shift_sources(metres, height, tilted):
    truth = rooms_to_scenes(ROOM)
    corrupted = displace_source(tilted, truth, metres, height)
    assert_recovers(moves.shift_sources, build_posterior(tilted), corrupted, truth, 5)


@pytest.fixture(scope="module")
def two_positions(tilted):
    position = [-0.6, 1.5, 0.0]
    truth = Scenes(np.vstack([rooms_to_scenes(ROOM).values, np.float32(position)[:, None]]))
    return build_posterior(tilted, simulate_observation(modify_room(ROOM, position))), truth


def test_shift_one_source(two_positions):
    posterior, truth = two_positions
    corrupted = truth[:]
    corrupted.source(1)[:] *= 1.05
    assert_recovers(moves.shift_one_source, posterior, corrupted, truth, 8)


def test_additional_source_is_located_in_known_room(two_positions):
    posterior, truth = two_positions
    joint_scene = search.add_remaining_sources(
        posterior, rooms_to_scenes(ROOM), 0, np.random.default_rng(0)
    )
    assert is_near(joint_scene, truth)


@pytest.mark.parametrize("name", ["yaw", "attitude", "scale_error"])
def test_shift_array(name, square):
    truth = rooms_to_scenes(SQUARE)
    corrupted = truth[:]
    getattr(corrupted, name)[0] += 0.04
    corrupted.angles[:] += 0.04 * (name == "yaw")
    equivalent_distance = compute_norm(truth.source()) * (1 + corrupted.scale_error[0]) ** 2
    moves.set_source_position(square, corrupted, 0, equivalent_distance, np.zeros(1))
    corrupted = moves.preserve_first_order_echoes(square, truth, corrupted, 0)
    recovered = repeat_move(build_posterior(square), corrupted, moves.shift_array, 6)
    assert np.abs(getattr(recovered, name) - getattr(truth, name)).max() < 0.01


def test_permute_echoes(square):
    posterior, truth = build_posterior(square, nearer="floor"), rooms_to_scenes(SQUARE)
    corrupted = moves.apply_echo_permutation(
        posterior, truth, np.array([[2], [1], [0], [3]]), np.array([1])
    )
    np.testing.assert_allclose(
        compute_first_order_delays(corrupted)[[4, 0]],
        compute_first_order_delays(truth)[[0, 4]],
        atol=1e-3,
    )
    assert_recovers(moves.permute_echoes, posterior, corrupted, truth)


def test_propose_refinement(tilted):
    truth = rooms_to_scenes(ROOM)
    corrupted = rooms_to_scenes(modify_room(ROOM, right=2.312, floor=0.89))
    assert is_near(
        repeat_move(build_posterior(tilted), corrupted, search.propose_refinement, 2), truth, 0.005
    )


def test_flipped_scene_equals_flipped_room():
    raised = modify_room(ROOM, [0.7, 2.2, 0.3])
    rotated = moves.flip_vertically(rooms_to_scenes(raised))
    np.testing.assert_allclose(rotated.values, rooms_to_scenes(flip_room(raised)).values, atol=1e-6)


def test_crossover_combines_correct_surfaces():
    parents = rooms_to_scenes(modify_room(ROOM, right=3), modify_room(ROOM, ceiling=1.3))
    children = search.sample_crossovers(parents, np.random.default_rng(0))
    assert any(is_near(children[k], rooms_to_scenes(ROOM)) for k in range(len(children)))


def test_deduplication_keeps_highest_scores():
    scenes = rooms_to_scenes(
        modify_room(ROOM, right=2.302), ROOM, modify_room(ROOM, right=2.6), SQUARE
    )
    selected_indices = search.deduplicate_population(Population(scenes, np.array([1, 2, 3, -1e5])))
    assert selected_indices.scores.tolist() == [3, 2]


def test_search_keeps_initial_scene_without_moves(tilted, monkeypatch):
    monkeypatch.setattr(search, "ROUND_MOVES", ())
    posterior, truth = build_posterior(tilted, nearer="floor"), rooms_to_scenes(ROOM)
    unseeded, seeded = (
        search.search_scenes(posterior, np.random.default_rng(0), item) for item in (None, truth)
    )
    assert is_near(seeded.scenes[0], truth) and seeded.scores[0] > unseeded.scores[0] + 20
