"""The prior's preferences, the cost of constraints, and imputation of undetected surfaces."""

from dataclasses import replace

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import is_valid
from rgi_jax.solver.completion import impute_undetected_surfaces
from rgi_jax.solver.facts import HARD_PENALTY, SOFT_PENALTY
from rgi_jax.solver.forward import scenes_to_rooms
from rgi_jax.solver.prior import IMPOSSIBLE
from tests.rooms import ROOM, SQUARE, flip_room, modify_room
from tests.solver.scenes import build_posterior, compute_echo_likelihood, rooms_to_scenes


def compute_log_prior(observation, *rooms, placement_prior_weight=1.0):
    posterior, scenes = build_posterior(observation), rooms_to_scenes(*rooms)
    posterior = replace(
        posterior,
        constraints=posterior.constraints._replace(placement_prior_weight=placement_prior_weight),
    )
    return posterior(scenes) - compute_echo_likelihood(posterior, scenes)


def test_prior_prefers_rectangular_rooms_of_typical_size(anechoic):
    rotated = SQUARE._replace(tilts=np.full(4, 0.2))
    atypical = modify_room(SQUARE, ceiling=6), modify_room(SQUARE, front=12)
    square, rotated, skewed, *atypical = compute_log_prior(
        anechoic, SQUARE, rotated, ROOM, *atypical
    )
    assert square > rotated > skewed and max(atypical) < square - 2


def test_only_placement_prior_prefers_nearer_floor(anechoic):
    typical, unusual = compute_log_prior(anechoic, SQUARE, flip_room(SQUARE))
    assert typical > unusual + 0.5
    assert (
        np.ptp(compute_log_prior(anechoic, SQUARE, flip_room(SQUARE), placement_prior_weight=0.0))
        < 0.01
    )


@pytest.mark.parametrize(
    "room",
    [
        modify_room(SQUARE, front=2.0),
        modify_room(SQUARE, left=0.3),
        modify_room(SQUARE, [0.7, 2.2, -1.0]),
        modify_room(SQUARE, [0.7, -0.4, 0]),
    ],
    ids=["microphone outside", "array outside", "under the floor", "behind the line"],
)
def test_impossible_scenes(room, tilted):
    assert build_posterior(tilted)(rooms_to_scenes(room)) < IMPOSSIBLE / 2


@pytest.mark.parametrize(
    ("true", "false"),
    [
        ({"nearer": "floor"}, {"nearer": "ceiling"}),
        ({"height": 2.85}, {"height": (2.3, 2.6)}),
        ({"microphone_height": (0.8, 1.0)}, {"microphone_height": 1.3}),
        ({"bounds": rgi.WallBounds(left=1.6)}, {"bounds": rgi.WallBounds(left=(2, 3))}),
        ({"bounds": rgi.WallBounds(floor=(0, 1))}, {"bounds": rgi.WallBounds(floor=0.7)}),
        ({"bounds": rgi.WallBounds(tilt_deg=10)}, {"bounds": rgi.WallBounds(tilt_deg=3)}),
        ({"shape": "any"}, {"shape": "rectangular"}),
    ],
)
def test_only_violated_constraints_are_penalized(true, false, tilted):
    scene, violated = rooms_to_scenes(ROOM), build_posterior(tilted, **false)
    unconstrained_score = build_posterior(tilted)(scene)
    assert build_posterior(tilted, **true)(scene) > unconstrained_score - 0.01
    assert (
        unconstrained_score - 1.01 * SOFT_PENALTY
        < violated(scene)
        < unconstrained_score - SOFT_PENALTY / 2
    )
    assert (
        replace(violated, constraints=violated.constraints._replace(penalty=HARD_PENALTY))(scene)
        < unconstrained_score - 50
    )


def impute_surfaces(observation, surface_names, room=SQUARE, **constraints):
    """Mark the named surfaces as undetected; return the imputed distances and their stds."""
    scene, is_removed = rooms_to_scenes(room), np.isin(rgi.WALL_NAMES, surface_names)
    scene.is_detected[is_removed], scene.distances[is_removed] = 0, 0.01
    imputed, stds = impute_undetected_surfaces(build_posterior(observation, **constraints), scene)
    np.testing.assert_array_equal(imputed.distances[~is_removed], scene.distances[~is_removed])
    assert is_valid(scenes_to_rooms(imputed)).all()
    return imputed.distances[:, 0], stds[:, 0]


@pytest.mark.parametrize("room", [SQUARE, ROOM], ids=["square", "tilted"])
def test_imputation_gives_typical_room_for_any_undetected_surfaces(room, tilted):
    for mask in list(np.ndindex((2,) * 6))[1:]:
        is_undetected = np.array(mask, bool)
        distances, stds = impute_surfaces(tilted, np.array(rgi.WALL_NAMES)[is_undetected], room)
        assert 2.3 < distances[4:].sum() < 3.2 and distances.max() < 7
        assert (stds[is_undetected] > 0.3).all()


def test_imputation_satisfies_constraints(square):
    assert impute_surfaces(square, "ceiling", height=3.4)[0][5] == pytest.approx(2.5, abs=1e-3)
    assert impute_surfaces(square, "floor", microphone_height=0.6)[0][4] == pytest.approx(
        0.6, abs=1e-3
    )
    floor, ceiling = impute_surfaces(square, ["floor", "ceiling"], nearer="ceiling")[0][4:]
    assert ceiling <= floor
    distances, stds = impute_surfaces(square, "front", bounds=rgi.WallBounds(front=(6.0, 6.2)))
    assert distances[2] == pytest.approx(6.1, abs=0.01) and stds[2] < 0.1
