"""Arrays, and their responses in a pyroomacoustics shoebox, for the preprocessing tests."""

import numpy as np
import pyroomacoustics as pra

from rgi_jax.geometry.arrays import LinearArray, SpatialArray

FS = 48_000
SPEED = 343.0
SIZE = np.array([6.1, 7.3, 3.1])
ORIGIN = np.array([2.7, 2.4, 1.3])
SOURCE = np.array([0.9, 2.1, 0.4])
LATENCY = 40  # samples, which pyroomacoustics adds


def make_ring(count, radius, z=0.0):
    angles = 2 * np.pi * np.arange(count) / count
    return np.c_[radius * np.cos(angles), radius * np.sin(angles), np.full(count, z)]


def make_sphere(count, radius):
    z = np.linspace(-1, 1, count)
    angles = np.pi * (3 - np.sqrt(5)) * np.arange(count)
    return radius * np.c_[np.sqrt(1 - z**2) * np.cos(angles), np.sqrt(1 - z**2) * np.sin(angles), z]


LINE = LinearArray.uniform(13, 0.06)
RING = SpatialArray(make_ring(8, 0.1))
CAGE = SpatialArray(np.r_[make_ring(8, 0.2, -0.1), make_ring(4, 0.12, 0.1)])


def simulate_responses(
    array=LINE, source=SOURCE, fs=FS, position_errors=0.0, size=SIZE, origin=ORIGIN
):
    """Simulate 0.1 s. `source` is in the array's frame, and `position_errors` in metres."""
    room = pra.ShoeBox(size, fs=fs, materials=pra.Material(0.3), max_order=6)
    room.set_sound_speed(SPEED)
    room.add_source(origin + source)
    room.add_microphone_array((origin + np.asarray(array.elements) + position_errors).T)
    room.compute_rir()
    rirs = np.array([np.pad(rir, (0, fs))[: fs // 10] for (rir,) in room.rir])
    rirs.flags.writeable = False
    return rirs


def delay_channels(rirs, samples):
    """Delay each channel circularly by its entry of `samples`, which may be fractional."""
    cycles = np.fft.rfftfreq(rirs.shape[1]) * np.asarray(samples)[:, None]
    return np.fft.irfft(np.fft.rfft(rirs) * np.exp(-2j * np.pi * cycles), rirs.shape[1])


def get_source_position(recording):
    return recording.direct.arrival * recording.direct.direction


def compute_min_correlation(first, second):
    """Return the lowest correlation of any channel, over 15 m of path after the direct sound."""
    length = round(15 / first.step)
    a, b = (
        recording.rirs[:, round((recording.direct.arrival + 1) / recording.step) :][:, :length]
        for recording in (first, second)
    )
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()
