"""The symmetries that an array leaves, and that the search proposes."""

import numpy as np
import pytest

from rgi_jax.solver.search import enumerate_symmetries
from tests.rooms import CAGE, RING, ROOM, SQUARE, flip_room, modify_room
from tests.solver.scenes import (
    build_posterior,
    compute_echo_likelihood,
    compute_max_errors,
    rooms_to_scenes,
    simulate_observation,
)

RAISED = modify_room(SQUARE, [0.7, 2.2, 0.3])


def test_line_symmetries_are_proposed_and_equally_likely():
    posterior, truth = build_posterior(simulate_observation(RAISED)), rooms_to_scenes(RAISED)
    lowered = modify_room(RAISED, [0.7, 2.2, -0.3], floor=0.9 + 0.3, ceiling=1.95 - 0.3)
    rooms = [RAISED, lowered, flip_room(RAISED), flip_room(lowered)]
    rooms += [modify_room(room, back=4.1 - 2.2, front=0.62 + 2.2) for room in rooms]
    np.testing.assert_allclose(
        compute_echo_likelihood(posterior, rooms_to_scenes(*rooms)),
        compute_echo_likelihood(posterior, truth)[0],
        rtol=0.01,
    )
    proposed = enumerate_symmetries(posterior, truth)
    for room in rooms[1:]:
        assert (
            min(
                compute_max_errors(proposed[k], rooms_to_scenes(room))[0]
                for k in range(len(proposed))
            )
            < 0.01
        )


def test_tilted_walls_break_the_symmetry_of_back_and_front(tilted):
    true, swapped = compute_echo_likelihood(
        build_posterior(tilted), rooms_to_scenes(ROOM, modify_room(ROOM, back=1.9, front=2.82))
    )
    assert swapped < 0.7 * true


def test_horizontal_ring_has_only_vertical_symmetries():
    lowered = modify_room(RAISED, [0.7, 2.2, -0.3], floor=1.2, ceiling=1.65)
    rooms = RAISED, flip_room(RAISED), modify_room(RAISED, back=1.9, front=2.82), lowered
    true, mirrored, swapped, sunk = compute_echo_likelihood(
        build_posterior(simulate_observation(RAISED, RING)), rooms_to_scenes(*rooms)
    )
    assert [mirrored, sunk] == pytest.approx([true, true], rel=0.01) and swapped < 0.7 * true


def test_3d_array_has_no_symmetry():
    posterior, truth = build_posterior(simulate_observation(RAISED, CAGE)), rooms_to_scenes(RAISED)
    others = compute_echo_likelihood(
        posterior, rooms_to_scenes(flip_room(RAISED), modify_room(RAISED, back=1.9, front=2.82))
    )
    assert (others < 0.7 * compute_echo_likelihood(posterior, truth)).all()
