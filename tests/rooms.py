"""Rooms, recordings and checks that the tests of the solver and of inference share.

Each new number of channels, size of array, `Effects` or number of walls is compiled anew, so tests
keep to these where they can.
"""

import jax
import numpy as np

import rgi_jax as rgi
from rgi_jax import simulation
from rgi_jax.geometry import VERTICAL_FLIP_PERMUTATION, is_valid
from rgi_jax.simulation import HOME
from rgi_jax.simulation.obstacles import Boxes
from tests.shapes import CAGE, RING
from tests.shapes import LINE as ARRAY

__all__ = ["ARRAY", "CAGE", "RING"]

FS = 48_000
ROOM = rgi.Room(
    distances=np.array([0.62, 2.3, 4.1, 1.6, 0.9, 1.95]),
    tilts=np.radians([5.0, -7.0, 2.0, 9.0]),
    microphone=np.array([0.7, 2.2, 0.0]),
    absorption=np.array([0.3, 0.2, 0.45, 0.3, 0.25, 0.5]),
)
SQUARE = ROOM._replace(tilts=np.zeros(4))
SOUNDBAR, CLUTTERED = rgi.Effects(), rgi.Effects(furniture=(1, 1))


def modify_room(room, microphone=None, absorbing_wall=None, **distances):
    """Return `room` with other distances or microphone, or one fully absorbing wall."""
    walls = dict(zip(rgi.WALL_NAMES, room.distances, strict=True)) | distances
    return room._replace(
        distances=np.array(list(walls.values())),
        microphone=room.microphone if microphone is None else np.array(microphone, float),
        absorption=np.where([name == absorbing_wall for name in walls], 1.0, room.absorption),
    )


def flip_room(room):
    return room._replace(
        distances=room.distances[VERTICAL_FLIP_PERMUTATION], microphone=room.microphone * [1, 1, -1]
    )


def sample_test_rooms(count, seed, prior=rgi.RoomPrior(absorption=(0.05, 0.6))):  # noqa: B008
    rooms = jax.device_get(rgi.sample_rooms(jax.random.key(seed), 8, prior))
    return [rooms.take(index) for index in range(count)]


def simulate_ideal(room=ROOM, array=ARRAY, **options):
    return np.array(rgi.simulate(room, FS, array, duration=0.1, **options))


def simulate_realistic(room=ROOM, seed=0, effects=SOUNDBAR):
    return np.array(rgi.simulate_recording(jax.random.key(seed), room, FS, ARRAY, effects))


def simulate_furnished_rooms(count, seed):
    """Yield furnished living rooms, each with recordings from three positions."""
    for index, room in enumerate(sample_test_rooms(count, seed, HOME.prior)):
        positions_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        positions = rgi.sample_microphones(positions_key, room, 3, HOME.prior)
        rirs = rgi.simulate_recording(
            key, room, FS, ARRAY, HOME.effects, microphones=positions, order=3
        )
        yield room, np.array(rirs)


@jax.jit
def simulate_with_box(room, elements, centre, size, material):
    box = Boxes(
        centre[None],
        size[None] / 2,
        np.zeros(1),
        material[None, :3],
        material[3:],
        np.ones(1, bool),
    )
    furniture = simulation.Furniture(box, np.zeros((0, 3)), np.zeros(0))
    reflected = (1 - room.absorption[:, None]) * np.ones(3)
    acoustics = simulation.Acoustics(reflected, 0 * reflected, np.zeros(()))
    images = simulation.live_in(
        jax.random.key(0),
        simulation.trace(room, elements, 4),
        room.polygon,
        elements,
        furniture,
        acoustics,
        order=4,
        reach=0.0,
    )
    return simulation.render(images, elements, FS, 4800)


def infer(rirs, array=ARRAY, fs=FS, **options):
    """Call `rgi.infer` with `nearer="floor"`, which a linear array cannot determine."""
    return rgi.infer(rirs, fs, array, **{"nearer": "floor"} | options)


def compute_wall_errors(result, room):
    """Return each wall's error in metres and degrees, against the nearest true wall."""
    normals, distances = result.planes(tuple(result.walls))
    chords = np.linalg.norm(normals[:, None] - np.asarray(room.walls.normal), axis=-1)
    metres = np.abs(distances[:, None] - np.asarray(room.walls.distance))
    match = np.arange(len(metres)), (5 * chords + np.minimum(metres, 1)).argmin(axis=1)
    return metres[match], np.degrees(2 * np.arcsin(chords[match] / 2))


def get_reliable_mask(result):
    return np.array([wall.reliable for wall in result.walls.values()])


def get_correct_mask(result, room):
    metres, degrees = compute_wall_errors(result, room)
    return (metres <= 0.05) & (degrees <= 2)


def assert_near(result, room=ROOM, metres=0.01, degrees=0.3):
    assert len(result.walls) == len(room.absorption), str(result)
    distance_errors, angle_errors = compute_wall_errors(result, room)
    assert distance_errors.max() < metres and angle_errors.max() < degrees, (
        f"{result}\noff by {distance_errors}, {angle_errors}"
    )


def assert_near_and_reliable(result, room=ROOM, metres=0.01, degrees=0.3):
    assert_near(result, room, metres, degrees)
    assert get_reliable_mask(result).all(), str(result)


def assert_calibrated(result, room=ROOM, *, min_reliable):
    """Assert that at least `min_reliable` walls are reliable, all correct, in a valid room."""
    assert get_correct_mask(result, room)[get_reliable_mask(result)].all(), (
        f"{result}\ntrue: {room}"
    )
    assert get_reliable_mask(result).sum() >= min_reliable, str(result)
    assert is_valid(result.room), str(result)
