"""Rooms of any shape, against pyroomacoustics and against the six-wall tracer."""

from dataclasses import replace

import jax
import numpy as np
import pyroomacoustics as pra
import pytest
import shapely
from scipy.spatial import KDTree

import rgi_jax as rgi
from rgi_jax import simulation as sim
from rgi_jax.geometry import is_valid
from rgi_jax.geometry.image_sources import (
    compute_image_sources,
    enumerate_surface_sequences,
    trace_paths,
)

KEY, ORDER = jax.random.key(0), 4
ARRAY = rgi.SpatialArray(np.array([[-0.3, 0, 0], [0.3, 0.05, 0], [0, -0.1, 0.1], [0, 0.1, -0.1]]))
PRIOR = rgi.RoomPrior(
    tilt_deg=8, microphone_z=(-0.3, 0.5), shapes=("l", "t", "cut-corner", "attic")
)
PRIOR = PRIOR.holding(ARRAY)
L_SHAPE = rgi.PolygonRoom(
    corners=np.array([[-3, -0.5], [3, -0.5], [3, 2.5], [1, 2.5], [1, 5], [-3, 5]]),
    floor=np.array(1.0),
    ceiling=np.array(1.6),
    slope=np.array([0.1, 0]),
    microphone=np.array([0.4, 2.1, 0.2]),
    absorption=np.full(8, 0.2),
)


@pytest.fixture(scope="module")
def rooms():
    return jax.device_get(rgi.sample_rooms(KEY, 40, PRIOR))


def trace_reference_images(room):
    """Return the visible images in pyroomacoustics per element, as rows of (x, y, z, gain)."""
    low = np.column_stack([room.corners, np.full(len(room.corners), -room.floor)])
    high = low + np.outer(room.compute_heights(room.corners), [0, 0, 1])
    faces = [[low[i - 1], low[i], high[i], high[i - 1]] for i in [*range(1, len(low)), 0]]
    walls = [
        pra.wall_factory(np.transpose(face), [absorption], [0.0])
        for face, absorption in zip([*faces, low[::-1], high], room.absorption, strict=True)
    ]
    model = pra.Room(walls, max_order=ORDER)
    model.add_source(room.microphone).add_microphone_array(ARRAY.elements.T).image_source_model()
    rows = np.column_stack([model.sources[0].images.T, model.sources[0].damping[0]])
    return [rows[is_visible] for is_visible in np.asarray(model.visibility[0], bool)]


def test_visible_images_and_their_gains_equal_pyroomacoustics(rooms):
    positions, gains, _ = jax.device_get(
        jax.jit(jax.vmap(lambda room: sim.trace(room, ARRAY.elements, ORDER)))(rooms)
    )
    paths = unmatched = 0
    for index in range(len(positions)):
        for channel_gains, expected in zip(
            gains[index], trace_reference_images(rooms.take(index).unpadded()), strict=True
        ):
            actual = np.hstack([positions[index], channel_gains])[channel_gains[:, 0] > 0]
            paths += len(actual)
            for queries, targets in [(actual, expected), (expected, actual)]:
                unmatched += (KDTree(targets).query(queries)[0] > 1e-3).sum()
    # The unmatched paths pass within a tenth of a millimetre of an edge.
    assert paths > 15_000
    assert unmatched <= 0.001 * paths


def test_a_box_equals_its_polygon_even_for_paths_through_corners():
    box = rgi.Room(
        np.array([1.0, 2, 3, 2, 1, 1]), np.zeros(4), np.array([0, 2.0, 0]), np.full(6, 0.3)
    )
    line = rgi.LinearArray.uniform(5, 0.1)
    from_box, from_polygon = (
        rgi.simulate(leaf, 8000, line, order=2) for leaf in (box, box.polygon)
    )
    np.testing.assert_allclose(from_polygon, from_box, atol=2e-4)


def test_a_reflex_corner_occludes_the_direct_path():
    occluded = L_SHAPE._replace(microphone=np.array([0.5, 4.5, 0]))
    receivers = np.array([[0, 0, 0], [2.5, 1, 0], [1.5, 0.51, 0], [1.5, 0.49, 0]])
    _, margins = trace_paths(occluded, receivers, enumerate_surface_sequences(8, 0))
    np.testing.assert_array_equal(margins[:, 0] > 0, [True, False, False, True])
    assert np.abs(margins[2:]).max() < 0.005


def test_padding_changes_no_path_and_mirror_images_equals_trace_paths():
    rows = np.array([0, 1, 1, 2, 3, 4, 5, 5])
    padded = L_SHAPE._replace(corners=L_SHAPE.corners[rows], absorption=np.full(10, 0.2))
    visible_images = []
    for room in (L_SHAPE, padded):
        sequences = enumerate_surface_sequences(len(room.absorption), 3)
        images, margins = trace_paths(room, np.zeros(3), sequences)
        np.testing.assert_allclose(
            compute_image_sources(room.walls, room.microphone, sequences), images
        )
        visible_images.append(images[margins > 0])
    np.testing.assert_allclose(*visible_images)
    np.testing.assert_array_equal(padded.unpadded().corners, L_SHAPE.corners)


def test_gradients_match_finite_differences_for_a_padded_room_and_any_array():
    room = L_SHAPE._replace(
        corners=L_SHAPE.corners[[0, 1, 2, 3, 4, 5, 5]], absorption=np.full(9, 0.2)
    )
    weights = np.random.default_rng(0).normal(size=(4, 320))

    @jax.jit
    @jax.value_and_grad
    def compute_loss(inputs):
        array = rgi.SpatialArray(inputs[1])
        rirs = rgi.simulate(inputs[0], 8000, array, order=2, duration=0.04, cutoff_hz=1000)
        return (rirs * weights).sum()

    start = (room, ARRAY.positions + np.arange(12).reshape(4, 3) / 500)
    gradient = compute_loss(start)[1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    rng = np.random.default_rng(1)
    for _ in range(4):
        tangent = jax.tree.map(lambda leaf: 1e-4 * rng.normal(size=leaf.shape), start)
        tangent[0].corners[-1] = tangent[0].corners[-2]
        forward, backward = (
            compute_loss(jax.tree.map(lambda a, b, s=s: a + s * b, start, tangent))[0]
            for s in (1, -1)
        )
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, tangent)))
        assert slope == pytest.approx(float(forward - backward) / 2, rel=0.03, abs=2e-5)


def test_sampled_shapes_are_valid_and_have_a_line_of_sight(rooms):
    assert is_valid(rooms, ARRAY.elements).all()
    singles = [rooms.take(index).unpadded() for index in range(40)]
    kinds = {(len(room.corners), bool(room.slope.any())) for room in singles}
    assert kinds == {(4, True), (5, False), (6, False), (8, False)}
    microphones = np.asarray(sim.sample_microphones(KEY, rooms, 3, PRIOR))
    np.testing.assert_array_equal(microphones[:, 0], rooms.microphone)
    assert (
        np.median(
            np.linalg.norm(microphones - np.roll(microphones, 1, axis=1), axis=-1).min(axis=1)
        )
        > 0.5
    )
    for room, positions in zip(singles, microphones, strict=True):
        plan = shapely.Polygon(room.corners)
        assert room.area == pytest.approx(plan.area, rel=1e-5)
        height = room.compute_heights(np.array(plan.centroid.coords))[0]
        assert room.volume == pytest.approx(plan.area * height, rel=1e-5)
        assert all(plan.contains(shapely.LineString([(0, 0), point[:2]])) for point in positions)
        gaps = plan.exterior.distance(shapely.points(positions[:, :2]))
        np.testing.assert_allclose(
            room.compute_clearances(positions)[:, :-2].min(axis=1), gaps, atol=1e-5
        )
        assert gaps.min() > 0.499


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"corners": L_SHAPE.corners[::-1]}, "anticlockwise"),
        ({"corners": L_SHAPE.corners[[0, 1, 2, 3, 5, 4]]}, "corner 3 to corner 4 crosses"),
        ({"microphone": [2, 2.7, 0]}, "microphone is outside .* corner 2 to corner 3"),
        ({"slope": [2, 0]}, "ceiling meets the floor"),
        ({"floor": 0.05}, "array reaches outside .* floor"),
        ({"absorption": [0.2] * 6}, "shape"),
        ({"corners": [[0, 1], [1, 0]]}, "corners"),
    ],
)
def test_invalid_rooms_are_rejected(change, cause):
    with pytest.raises(rgi.InputError, match=cause):
        rgi.simulate(L_SHAPE._replace(**change), 8000, ARRAY)


def test_unknown_shapes_are_rejected(unchecked):
    with pytest.raises(rgi.InputError, match="shapes"):
        replace(PRIOR, shapes=("round",))
