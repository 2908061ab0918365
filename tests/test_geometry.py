"""Walls, images and rooms, in NumPy and under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import rgi_jax as rgi
from rgi_jax import geometry
from rgi_jax.geometry import image_sources as images

FEW_EXAMPLES = settings(max_examples=30, deadline=None, derandomize=True)


@st.composite
def rooms(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    tilts = draw(st.sampled_from([0.0, 0.2])) * rng.uniform(-1, 1, 4)
    return rgi.Room(rng.uniform(1.5, 3, 6), tilts, rng.uniform(-0.7, 0.7, 3), np.zeros(6))


def test_an_array_is_centred_between_its_ends():
    np.testing.assert_allclose(rgi.LinearArray([1.0, 1.1, 1.6]).x, [-0.3, -0.2, 0.3])
    np.testing.assert_allclose(rgi.LinearArray.uniform(3, 0.1).x, [-0.1, 0, 0.1])


def test_take_polygon_and_is_valid_work_on_a_batch():
    rng = np.random.default_rng(0)
    batch = rgi.Room(
        *(
            rng.uniform(*bounds, (3, n))
            for *bounds, n in [(2, 3, 6), (0, 0.2, 4), (0, 1, 3), (0, 1, 6)]
        )
    )
    room = batch.take(1)
    np.testing.assert_array_equal(room.distances, batch.distances[1])
    for actual, expected in zip(batch.polygon.take(1).walls, room.walls, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)
    outside = batch._replace(microphone=batch.microphone + np.outer([0, 1, 0], [9, 0, 0]))
    np.testing.assert_array_equal(geometry.is_valid(outside), [True, False, True])
    np.testing.assert_array_equal(jax.jit(geometry.is_valid)(outside.polygon), [True, False, True])


def test_wall_normals_point_inward_in_the_order_of_wall_names():
    room = rgi.Room(np.arange(1.0, 7), np.zeros(4), np.zeros(3), np.zeros(6))
    inward = [[0, 1, 0], [-1, 0, 0], [0, -1, 0], [1, 0, 0], [0, 0, 1], [0, 0, -1]]
    np.testing.assert_allclose(room.walls.normal, inward)
    np.testing.assert_allclose(room.corners, [[-4, -1], [2, -1], [2, 3], [-4, 3]])


@FEW_EXAMPLES
@given(rooms())
def test_room_from_images_inverts_image_microphones(room):
    recovered = geometry.images_to_room(room.microphone, geometry.compute_first_order_images(room))
    np.testing.assert_allclose(recovered.distances, room.distances)
    np.testing.assert_allclose(recovered.tilts, room.tilts, atol=1e-12)


@FEW_EXAMPLES
@given(rooms())
def test_plan_images_equal_successive_reflections(room):
    normals, source = geometry.tilts_to_normals(room.tilts), np.array(complex(*room.microphone[:2]))
    plan = images.compute_plan_images(normals, room.distances[:4], source, 3)
    for walls, point in zip(images.enumerate_side_sequences(3).walls, plan.points, strict=True):
        image = room.microphone
        for wall in walls[walls >= 0][::-1]:
            image = geometry.reflect_points(image, rgi.Wall(*(field[wall] for field in room.walls)))
        assert abs(point - complex(*image[:2])) < 1e-9


def test_every_lattice_image_of_a_square_room_is_visible_once():
    normals, source = geometry.tilts_to_normals(np.zeros(4)), np.array(0.31 + 0.17j)
    plan = images.compute_plan_images(normals, np.ones(4), source, 4)
    points = plan.points[images.compute_visibility_margins(plan, 0j, 4) > 0]
    assert len(points) == len(np.unique(points.round(6))) == 41


def test_gradients_are_finite_where_an_image_coincides_with_the_microphone():
    def compute_distance(image):
        return geometry.compute_bisector(jnp.ones(3), image).distance

    assert np.isfinite(jax.jit(jax.grad(compute_distance))(jnp.ones(3))).all()
