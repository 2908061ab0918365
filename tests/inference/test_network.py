"""The `crnn` method, and the network's role in the `hybrid` method."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.inference import crnn_method
from rgi_jax.metrics import scores
from rgi_jax.network import Network, load_network
from rgi_jax.solver import moves, solve
from rgi_jax.solver.search import Population
from tests.rooms import (
    ARRAY,
    CAGE,
    RING,
    ROOM,
    assert_near_and_reliable,
    compute_wall_errors,
    get_reliable_mask,
    infer,
    modify_room,
    sample_test_rooms,
    simulate_ideal,
)
from tests.solver.scenes import rooms_to_scenes


def test_crnn_method_reports_no_reliable_wall(soundbar):
    result = infer(np.pad(soundbar, ((0, 0), (300, 0))), method="crnn")
    assert not get_reliable_mask(result).any()
    assert all(wall.distance_std is None for wall in result.walls.values())
    assert np.median(compute_wall_errors(result, ROOM)[0]) < 0.15


@pytest.mark.parametrize("rotation", [0, 2.0])
def test_network_proposal_recovers_underfit_search(soundbar, monkeypatch, rotation):
    def return_wrong_scene(posterior, rng, *_):
        scenes = rooms_to_scenes(modify_room(ROOM, right=3.1, front=2.9, ceiling=1.4))
        scenes.angles[:] += rotation
        scenes.yaw[:] += rotation
        scenes.source()[:] = posterior.observations[0].evidence.axes.T @ scenes.source()
        return Population(scenes, posterior(scenes))

    monkeypatch.setattr(solve, "search_scenes", return_wrong_scene)
    monkeypatch.setattr(solve, "ALTERNATIVE_MOVES", (moves.shift_sources,))
    array = rgi.SpatialArray(np.outer(ARRAY.x, [np.cos(rotation), np.sin(rotation), 0]))
    estimates = infer(soundbar, array).planes(rgi.WALL_NAMES)[1]
    np.testing.assert_allclose(np.sort(estimates), np.sort(ROOM.distances), atol=0.02)


def test_user_checkpoint_is_used(soundbar, monkeypatch):
    calls, paper = [], load_network("paper")
    monkeypatch.setattr(solve, "_is_underfit", lambda *_: not calls)
    monkeypatch.setattr(Network, "predict", lambda network, *_: calls.append(network) or ROOM)
    infer(soundbar, checkpoint="paper")
    assert calls == [paper]


def test_a_search_that_succeeds_loads_no_network(soundbar, monkeypatch):
    monkeypatch.setattr(crnn_method, "load_weights", None)
    assert_near_and_reliable(infer(soundbar), metres=0.02)


def test_paper_network_meets_published_accuracy():
    rooms = sample_test_rooms(8, 2027, rgi.RoomPrior())
    estimates = [
        infer(simulate_ideal(room), method="crnn", checkpoint="paper").room for room in rooms
    ]
    result = scores(
        *(rgi.Room(*map(np.stack, zip(*item, strict=True))) for item in (estimates, rooms))
    )
    assert result.mean_cm < 11 and result.mean_deg < 3


@pytest.mark.parametrize("options", [{"method": "crnn"}, {"checkpoint": "paper"}], ids=str)
@pytest.mark.parametrize("array", [RING, CAGE], ids=["ring", "cage"])
def test_network_rejects_non_linear_arrays(array, options):
    with pytest.raises(rgi.InputError, match="network reads a line"):
        infer(simulate_ideal(ROOM, array), array, **options)
