"""The estimator's paths against the simulator's, and its frames."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.estimator.paths import SEQUENCES
from rgi_jax.geometry.image_sources import trace_paths
from rgi_jax.geometry.scene import (
    compute_tilts,
    convert_to_array_frame,
    convert_to_level_frame,
    rotate_wall_labels,
)
from rgi_jax.signal.observation import locate_points
from tests.estimator.scenes import SOURCE, make_box, make_l_shape, make_setup, predict

L_CORNERS = [[-1.9, -0.6], [3.1, -0.6], [3.1, 2.6], [1.3, 2.6], [1.3, 4.7], [-1.9, 4.7]]
L_SURFACES = {0: 0, 1: 1, 9: 2, 8: 3, 2: 4, 3: 5, 4: 6, 5: 7, -1: -1}  # by slot


def test_paths_of_an_l_shape_equal_those_of_the_polygon_tracer():
    values = L_CORNERS, 0.9, 1.8, [0.0, 0.0], SOURCE, np.zeros(8)
    room = rgi.PolygonRoom(*(np.array(value, float) for value in values))
    is_used = np.isin(SEQUENCES, list(L_SURFACES)).all(axis=1)
    sequences = np.vectorize(L_SURFACES.get)(SEQUENCES[is_used])
    images, margins = trace_paths(room, np.zeros(3), sequences)
    paths = predict(make_l_shape(), SOURCE, make_setup())
    is_clear = np.abs(margins) > 0.01
    assert not paths.is_visible[~is_used].any() and (margins > 0).sum() > 40
    np.testing.assert_array_equal(paths.is_visible[is_used][is_clear], margins[is_clear] > 0)
    delays = np.linalg.norm(images, axis=1) - np.linalg.norm(SOURCE)
    np.testing.assert_allclose(paths.delays[is_used], delays, atol=1e-4)


def test_relabelling_the_walls_keeps_the_room():
    scene = make_l_shape()
    relabelled = rotate_wall_labels(scene, np.array(1))
    assert relabelled.corner_types.tolist() == [0, 0, 1, 0]
    np.testing.assert_allclose(compute_tilts(relabelled), 0, atol=1e-6)
    before, after = (predict(variant, SOURCE, make_setup()) for variant in (scene, relabelled))
    delays = [np.sort(paths.delays[paths.is_visible]) for paths in (before, after)]
    np.testing.assert_allclose(*delays, atol=1e-4)


def test_pitch_raises_the_x_axis_and_the_frames_are_inverse():
    rotation = np.array([0.3, 0.2, -0.1], "f4")
    assert convert_to_level_frame(np.array([1.0, 0, 0]), rotation)[2] == pytest.approx(np.sin(0.2))
    normals = make_box(0.3).normals
    restored = convert_to_array_frame(convert_to_level_frame(normals, rotation), rotation)
    np.testing.assert_allclose(restored, normals, atol=1e-6)


@pytest.mark.parametrize("spreads", [(0.2, 0, 0), (0.1, 0.1, 0), (0.1, 0.08, 0.05)])
def test_the_source_is_located_from_its_cosines_distance_and_height(spreads):
    setup = make_setup(spreads)
    located = locate_points(setup, setup.direct_cosines, setup.distance, np.asarray(SOURCE[2]))
    np.testing.assert_allclose(located, SOURCE, atol=1e-3)
