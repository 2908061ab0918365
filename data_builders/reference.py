"""Ideal responses from pyroomacoustics: the paper's data, and the reference for `simulate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyroomacoustics as pra
from jaxtyping import Float
from scipy import signal

from rgi_jax.geometry import FLOOR, SPEED_OF_SOUND, LinearArray, Room

LOWPASS_TAPS = 129


def describe_settings() -> dict[str, Any]:
    """Return the pyroomacoustics version and the settings that affect the responses."""
    return {
        "name": "pyroomacoustics",
        "version": pra.__version__,
        "fractional_delay_taps": pra.constants.get("frac_delay_length"),
        "high_pass_hz": pra.constants.get("rir_hpf_fc"),
        "lowpass_taps": LOWPASS_TAPS,
    }


def build_traced_room(room: Room, fs: int, array: LinearArray, order: int) -> pra.Room:
    """Return a pyroomacoustics room with its image sources computed and its floor at z = 0.

    By reciprocity the microphone is the source, so one set of images serves every loudspeaker.
    """
    room = Room(*(np.asarray(field, float) for field in room))
    materials = [pra.Material(absorption) for absorption in room.absorption]
    model = pra.Room.from_corners(room.corners.T, fs=fs, max_order=order, materials=materials[:4])
    model.extrude(room.height, materials={"floor": materials[4], "ceiling": materials[5]})
    model.set_sound_speed(SPEED_OF_SOUND)
    floor_offset = np.array([0, 0, room.distances[FLOOR]])
    model.add_source(room.microphone + floor_offset)
    model.add_microphone_array((np.outer(array.x, [1, 0, 0]) + floor_offset).T)
    model.image_source_model()
    return model


def simulate_responses(
    room: Room,
    fs: int,
    array: LinearArray,
    *,
    samples: int,
    order: int = 5,
    cutoff_hz: float | None = None,
    high_pass: bool = True,
) -> Float[np.ndarray, "channels samples"]:
    """Simulate one room, with the filter delays removed so that sample 0 is the emission."""
    # One thread, as callers run a process on each core.
    with _set_constants(rir_hpf_enable=high_pass, num_threads=1):
        model = build_traced_room(room, fs, array, order)
        model.compute_rir()
    delay = pra.constants.get("frac_delay_length") // 2
    rirs = np.zeros((array.channels, delay + samples + LOWPASS_TAPS // 2))
    for row, (rir,) in zip(rirs, model.rir, strict=True):
        row[: len(rir)] = rir[: len(row)]
    if cutoff_hz is not None:
        lowpass = signal.firwin(LOWPASS_TAPS, cutoff_hz, fs=fs)
        rirs = signal.fftconvolve(rirs, lowpass[None], mode="same", axes=1)
    return rirs[:, delay : delay + samples]


@contextmanager
def _set_constants(**values: Any) -> Iterator[None]:
    """Temporarily override pyroomacoustics' global settings."""
    previous = {name: pra.constants.get(name) for name in values}
    try:
        for name, value in values.items():
            pra.constants.set(name, value)
        yield
    finally:
        for name, value in previous.items():
            pra.constants.set(name, value)
