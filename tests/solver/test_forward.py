"""The solver's tracing agrees with the simulator's image-source method."""

import jax
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry.image_sources import (
    compute_image_sources,
    enumerate_surface_sequences,
    trace_paths,
)
from rgi_jax.solver.forward import (
    MAX_VERTICAL_ORDER,
    ORDER,
    get_reflection_orders,
    get_reflection_sequences,
    trace_scenes,
)
from tests.rooms import ROOM, sample_test_rooms
from tests.shapes import make_shaped_room
from tests.solver.scenes import rooms_to_scenes

ROOMS = sample_test_rooms(8, 3, rgi.RoomPrior(microphone_z=(-0.3, 0.6), yaw_deg=25))
MAX_COMPARED_ORDER = 6  # higher orders have millions of sequences
trace_compiled = jax.jit(trace_scenes, static_argnums=1)


def assert_same_paths(paths, index, room, use_polygon_model, undetected_surface=-2):
    sides = len(room.absorption) - 2
    sequences = enumerate_surface_sequences(
        sides + 2, ORDER if use_polygon_model else MAX_COMPARED_ORDER
    )[1:]
    walls, horizontal_surfaces = (
        ((sequences >= 0) & (sequences < sides)).sum(axis=1),
        (sequences >= sides).sum(axis=1),
    )
    sequences = sequences[
        (walls <= ORDER) & (2 * walls + horizontal_surfaces <= MAX_VERTICAL_ORDER)
    ]
    images, margins = trace_paths(room.polygon, np.zeros(3), sequences)
    margins[(sequences == undetected_surface).any(axis=1)] = -1
    compared = np.asarray(paths.audible)[:, index] & (
        get_reflection_orders(sides, use_polygon_model) <= MAX_COMPARED_ORDER
    )
    solver_images = np.asarray(paths.images)[..., index].T[compared]
    same = np.linalg.norm(solver_images[:, None] - images, axis=-1) < 1e-3
    # Rounding decides a path that grazes an edge.
    assert same[:, margins > 1e-3].any(axis=0).all()
    assert undetected_surface >= 0 or same[:, margins > -1e-3].any(axis=1).all()
    assert len(solver_images) >= 30


@pytest.mark.parametrize("use_polygon_model", [False, True])
def test_audible_paths_equal_visible_paths(use_polygon_model):
    paths = trace_compiled(rooms_to_scenes(*ROOMS), use_polygon_model)
    for index, room in enumerate(ROOMS):
        assert_same_paths(paths, index, room, use_polygon_model)


def test_coarse_tracing_keeps_only_low_orders():
    is_low_order = get_reflection_orders(4, False) <= ORDER
    np.testing.assert_array_equal(
        get_reflection_sequences(4, False, is_coarse=True),
        get_reflection_sequences(4, False)[is_low_order],
    )
    is_coarse = jax.jit(trace_scenes, static_argnums=(1, 2))(rooms_to_scenes(*ROOMS), False, True)
    full = trace_compiled(rooms_to_scenes(*ROOMS), False)
    np.testing.assert_allclose(is_coarse.images, full.images[:, is_low_order], atol=1e-4)


def test_reflex_corner_occludes_paths():
    room = make_shaped_room("L")
    assert_same_paths(trace_compiled(rooms_to_scenes(room), True), 0, room, True)


@pytest.mark.parametrize("use_polygon_model", [False, True])
def test_reflection_sequences_match_image_sources(use_polygon_model):
    images = np.asarray(trace_compiled(rooms_to_scenes(*ROOMS), use_polygon_model).images)
    for index, room in enumerate(ROOMS):
        expected = compute_image_sources(
            room.walls, room.microphone, get_reflection_sequences(4, use_polygon_model)
        )
        np.testing.assert_allclose(images[..., index].T, expected, atol=1e-3)


@pytest.mark.parametrize("use_polygon_model", [False, True])
def test_undetected_surface_has_no_audible_paths(use_polygon_model):
    scenes = rooms_to_scenes(*[ROOM] * 8)
    scenes.is_detected[np.arange(6), np.arange(6)] = 0
    paths = trace_compiled(scenes, use_polygon_model)
    for surface in range(6):
        uses_surface = (get_reflection_sequences(4, use_polygon_model) == surface).any(axis=1)
        assert not np.asarray(paths.audible)[uses_surface, surface].any()
        assert_same_paths(paths, surface, ROOM, use_polygon_model, undetected_surface=surface)


def test_both_tracers_agree_on_departure_cosines():
    is_coarse, use_polygon_model = (
        jax.device_get(trace_compiled(rooms_to_scenes(*ROOMS), item)) for item in (False, True)
    )
    separation = np.linalg.norm(
        is_coarse.images[:, :, None] - use_polygon_model.images[:, None], axis=0
    )
    counterparts = np.take_along_axis(
        use_polygon_model.departure_cosines, separation.argmin(axis=1), axis=0
    )
    shared = get_reflection_orders(4, False) <= ORDER
    np.testing.assert_allclose(is_coarse.departure_cosines[shared], counterparts[shared], atol=1e-3)
    # The first echo of the wall behind the microphone leaves away from the array.
    assert (
        is_coarse.departure_cosines[
            (get_reflection_sequences(4, False)[:, :2] == [2, -1]).all(axis=1)
        ]
        < 0
    ).all()
