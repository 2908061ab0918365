"""A traced argument either works, or raises an `InputError` that names it and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax import simulation as sim
from rgi_jax.geometry import check_room

KEY = jax.random.key(0)
ARRAY = rgi.LinearArray.uniform(3, 0.1)
ELEMENTS = ARRAY.elements
ROOM = rgi.Room(np.full(6, 2.0), np.zeros(4), np.array([0, 1.0, 0]), np.full(6, 0.2))
IMAGES = sim.Images(np.ones((1, 3)), np.ones((3, 1, 1)), np.zeros((1, 6), int))
RIRS = np.zeros((3, 100))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda n: rgi.simulate(ROOM, n, ARRAY), "static fs"),
        (lambda n: rgi.simulate(ROOM, 8000, ARRAY, order=n), "static order"),
        (lambda n: rgi.simulate(ROOM, 8000, ARRAY, duration=n), "static duration"),
        (lambda n: rgi.simulate(ROOM, 8000, ARRAY, cutoff_hz=n), "static cutoff_hz"),
        (lambda n: rgi.simulate_recording(KEY, ROOM, 8000, ARRAY, order=n), "static order"),
        (lambda n: rgi.sample_rooms(KEY, n), "static count"),
        (lambda n: rgi.sample_microphones(KEY, ROOM, n), "static count"),
        (lambda n: rgi.LinearArray.uniform(n, 0.1), "static channels"),
        (lambda n: rgi.RoomPrior(tilt_deg=n), "static tilt_deg"),
        (lambda n: rgi.Effects(snr_db=(n, 70)), "static snr_db.*add_noise"),
        (lambda n: rgi.RoomPrior().holding(rgi.LinearArray(n * ARRAY.x)), "static array"),
        (lambda n: rgi.radon_transform(RIRS, 8000, ARRAY, normalize=n > 0), "static normalize"),
        (lambda n: sim.simulate_example(jax.random.key(n), ARRAY, 8000), "key.*sample_rooms"),
        (lambda n: sim.trace(ROOM, ELEMENTS, n), "static order"),
        (lambda n: sim.render(IMAGES, ELEMENTS, 8000, n), "static samples"),
        (lambda n: sim.render_octave_bands(IMAGES, ELEMENTS, n, 100), "static fs"),
        (lambda n: sim.add_objects(KEY, IMAGES, ROOM, n, 0.1), "static count"),
        (lambda n: sim.add_diffuse_tail(KEY, IMAGES, ROOM, n, 0.1), "static count"),
        (lambda n: sim.colour_loudspeaker(RIRS, n, np.ones(2), np.ones((1, 3))), "static fs"),
        (lambda n: sim.arrange_furniture(KEY, ROOM, ELEMENTS, ELEMENTS, pieces=n), "static pieces"),
        (lambda n: check_room(ROOM._replace(tilts=n * ROOM.tilts)), "room.*is_valid"),
        (lambda n: ROOM.polygon._replace(floor=n).unpadded(), "static room"),
    ],
)
def test_a_traced_static_argument_is_rejected(unchecked, call, message):
    with pytest.raises(rgi.InputError, match=message):
        jax.eval_shape(call, 2)


def test_constant_jax_arrays_are_accepted_inside_jit():
    speed, room = jax.device_put((np.float32(340), ROOM))

    def compute_maps():
        check_room(room)
        rirs = rgi.simulate(room, 8000, ARRAY, order=0, speed_of_sound=speed)
        return rgi.radon_transform(rirs, 8000, ARRAY, ranges=np.ones(2), speed_of_sound=speed)

    assert jax.eval_shape(compute_maps).shape == (2, 181)


def test_take_accepts_a_traced_index():
    rooms = rgi.Room(*(np.stack([field, 2 * field]) for field in ROOM))
    room, polygon = jax.jit(lambda i: (rooms.take(i), rooms.polygon.take(i)))(jnp.asarray(1))
    np.testing.assert_allclose(room.distances, 4)
    assert polygon.floor == 4
