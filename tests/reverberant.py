"""Reverberant rooms from pyroomacoustics, which is independent of the code under test."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyroomacoustics as pra
from scipy import ndimage, signal

import rgi_jax as rgi

FS = 16_000
ARRAY = rgi.LinearArray.uniform(4, 0.2)
PRA_WALLS = {
    "back": "south", "right": "east", "front": "north", "left": "west",
    "floor": "floor", "ceiling": "ceiling",
}  # fmt: skip
LATENCY = (pra.constants.get("frac_delay_length") // 2) / FS


class Simulation(NamedTuple):
    result: rgi.Result
    rirs: np.ndarray
    absorption: dict[str, float]


def simulate_shoebox(seed, max_order=30, scattering=0.0, microphone=None):
    """Return a random box with its responses. `scattering` enables ray tracing."""
    rng = np.random.default_rng(seed)
    size = rng.uniform([4, 5, 2.6], [6, 7, 3.2])
    centre = rng.uniform([1.4, 0.8, 0.9], [2.0, 1.2, 1.2])
    position = centre + rng.uniform([0.3, 1.5, 0.2], [1.2, 2.6, 0.5])
    position = position if microphone is None else centre + microphone
    absorption = dict(zip(PRA_WALLS, rng.uniform(0.2, 0.4, 6).tolist(), strict=True))
    materials = {PRA_WALLS[name]: pra.Material(a, scattering) for name, a in absorption.items()}
    pra.random.seed(seed)
    model = pra.ShoeBox(
        size, FS, max_order=max_order, materials=materials, ray_tracing=scattering > 0
    )
    model.add_source(position)
    model.add_microphone_array((centre + ARRAY.elements).T)
    model.compute_rir()
    length = min(len(rir) for (rir,) in model.rir)
    far = size - centre
    room = rgi.Room(
        distances=np.array([centre[1], far[0], far[1], centre[0], centre[2], far[2]]),
        tilts=np.zeros(4),
        microphone=position - centre,
        absorption=1 - (1 - np.array([*absorption.values()])) * (1 - scattering),
    )
    result = replace(rgi.Result.from_room(room, ARRAY), method="hybrid", latencies=(LATENCY,))
    return Simulation(result, np.array([rir[:length] for (rir,) in model.rir]), absorption)


def filter_band(rirs, fs, centre):
    edges = [centre / 2**0.5, centre * 2**0.5]
    return signal.sosfilt(signal.butter(4, edges, "bandpass", fs=fs, output="sos"), rirs)


def measure_reverberation_time(rirs, fs, centre):
    """Return the mean T30 of the channels of `rirs`, as pyroomacoustics measures it."""
    times = [pra.experimental.measure_rt60(filter_band(rir, fs, centre), fs, 30) for rir in rirs]
    return np.mean(times)


def compute_early_envelopes(rirs):
    """Return the 1 to 4 kHz envelopes from 1 to 30 ms after each direct sound, relative to it."""
    filtered = signal.sosfiltfilt(
        signal.butter(2, [1e3, 4e3], "bandpass", fs=FS, output="sos"), rirs
    )
    power = ndimage.gaussian_filter1d(np.abs(signal.hilbert(filtered)) ** 2, 0.00025 * FS)
    onsets = np.argmax(np.abs(rirs) > 0.5 * np.abs(rirs).max(axis=1, keepdims=True), axis=1)
    indices = onsets[:, None] + np.arange(round(0.03 * FS))
    envelopes = np.sqrt(np.take_along_axis(power, indices, axis=1))
    return envelopes[:, round(0.001 * FS) :] / envelopes[:, :1]
