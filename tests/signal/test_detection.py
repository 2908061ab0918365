"""Echoes are detected off the grid, and their side lobes are not detected as echoes."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import compute_first_order_images
from rgi_jax.signal.beams import build_grid
from rgi_jax.signal.detection import Pursuit
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from rgi_jax.simulation import trace
from tests.rooms import ARRAY, CAGE, FS, RING, ROOM, modify_room, simulate_ideal

TWO_DEGREES = np.radians(2)
RAISED = modify_room(ROOM, [0.7, 2.2, 0.35])
parametrize_arrays = pytest.mark.parametrize(
    "array", [ARRAY, RING, CAGE], ids=["line", "ring", "cage"]
)


def test_detected_echoes_lie_off_the_grid(clean):
    echoes = rgi.detect_echoes(clean, FS, ARRAY)
    detections = np.array([(echo.distance, echo.angle_deg, echo.strength) for echo in echoes])
    assert (np.diff(detections[:, 0]) >= 0).all() and echoes[0].walls == ()
    for image, absorption in zip(compute_first_order_images(ROOM), ROOM.absorption, strict=True):
        distance = np.linalg.norm(image)
        expected = distance, np.degrees(np.arccos(image[0] / distance)), np.sqrt(1 - absorption)
        assert (np.abs(detections - expected) < [0.001, 0.2, 0.1]).all(axis=1).any(), expected


@parametrize_arrays
def test_first_order_echoes_have_correct_distance_and_direction(array):
    recording = preprocess_recording(simulate_ideal(RAISED, array), FS, array, latency=0.0)
    echoes, spanned = Pursuit(recording).detect_echoes(), np.arange(3) < recording.rank
    for image in compute_first_order_images(RAISED):
        distance = np.linalg.norm(image)
        direction_errors = np.linalg.norm(
            echoes.directions - recording.axes @ image / distance * spanned, axis=1
        )
        assert (
            (np.abs(echoes.distances - distance) < 0.004) & (direction_errors < TWO_DEGREES)
        ).any(), image


def test_3d_array_reports_3d_directions():
    echoes = rgi.detect_echoes(simulate_ideal(RAISED, CAGE), FS, CAGE, latency=0.0)
    points = np.array([echo.distance * np.array(echo.direction) for echo in echoes])
    for image in [RAISED.microphone, *compute_first_order_images(RAISED)]:
        assert np.linalg.norm(points - image, axis=1).min() < TWO_DEGREES * np.linalg.norm(image)


@parametrize_arrays
def test_strong_echo_leaves_no_side_lobes(array):
    room = RAISED._replace(absorption=np.array([1, 0.05, 1, 1, 1, 1]))
    rirs = simulate_ideal(room, array)
    rirs += 1e-4 * np.random.default_rng(0).normal(size=rirs.shape).astype("f4")
    pursuit = Pursuit(preprocess_recording(rirs, FS, array, latency=0.0))
    echoes = pursuit.detect_echoes()
    (distance,) = echoes.distances[echoes.strengths > 0.03]
    assert distance == pytest.approx(np.linalg.norm(compute_first_order_images(room)[1]), abs=1e-3)
    assert pursuit.residual_fraction < 0.05


def test_strong_detections_match_true_image_sources(clean):
    images = trace(ROOM, ARRAY.elements, 5)
    real = np.asarray(images.positions)[np.asarray(images.gains).any(axis=(0, 2))]
    distances = np.linalg.norm(real, axis=1)
    true_coordinates = np.column_stack([distances, real[:, 0] / distances])
    strong_echoes = [echo for echo in rgi.detect_echoes(clean, FS, ARRAY) if echo.strength > 0.2]
    detections = np.array(
        [(echo.distance, np.cos(np.radians(echo.angle_deg))) for echo in strong_echoes]
    )
    matched = (
        (np.abs(detections[:, None] - true_coordinates) < [0.02, 0.05]).all(axis=2).any(axis=1)
    )
    assert len(strong_echoes) > 60 and matched.mean() > 0.95


@parametrize_arrays
def test_grid_indices_invert_grid_directions(array):
    grid = build_grid(preprocess_recording(simulate_ideal(RAISED, array), FS, array))
    inner = slice(2, -2)  # the poles have no azimuth
    polars, azimuths = grid.compute_indices(*np.moveaxis(grid.compute_directions()[inner], -1, 0))
    expected = np.indices((grid.polars, grid.azimuths))[:, inner]
    np.testing.assert_allclose([polars, azimuths], expected, atol=0.02)
