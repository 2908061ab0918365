"""Recordings from the project's simulator, shared because it compiles once per shape."""

import jax
import numpy as np
import pytest

import rgi_jax as rgi
from tests.signal.shoebox import FS, LINE

ROOM = rgi.Room(
    distances=np.array([0.3, 2.4, 4.6, 1.9, 1.1, 1.5]),
    tilts=np.zeros(4),
    microphone=np.array([0.6, 2.5, -0.1]),
    absorption=np.full(6, 0.25),
)


@pytest.fixture(scope="session")
def record_soundbar():
    """Return a function from a microphone position to one soundbar's responses in `ROOM`."""
    effects = rgi.Effects(snr_db=(70.0, 70.0))

    def record_responses(microphone):
        room = ROOM._replace(microphone=np.array(microphone, float))
        rirs = rgi.simulate_recording(jax.random.key(0), room, FS, LINE, effects, order=3)
        return np.asarray(rirs, float)

    return record_responses
