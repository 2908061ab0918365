"""An array that is spread over a room tolerates errors in its stated positions."""

import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.signal.preprocessing.layout import compute_layout
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from rgi_jax.signal.preprocessing.wavefront import fit_wavefront
from tests.signal.shoebox import FS, delay_channels

SURROUND = np.array(
    [[-1.2, -1.4, 0], [0, -1.5, -0.3], [1.2, -1.4, 0], [1.5, 1.5, 0.3], [-1.5, 1.5, 0.3]]
)
ELEMENTS = np.vstack([SURROUND, np.random.default_rng(0).uniform(-1, 1, (7, 3)) * [1.4, 1.4, 0.3]])
ROOM = rgi.Room(
    distances=np.array([2.0, 2.4, 3.1, 2.1, 1.1, 1.5]),
    tilts=np.zeros(4),
    microphone=np.array([0.3, 0.5, 0.1]),
    absorption=np.full(6, 0.3),
)


@pytest.fixture(scope="module")
def rirs():
    return np.asarray(rgi.simulate(ROOM, FS, rgi.SpatialArray(ELEMENTS), order=1, duration=0.05))


@pytest.mark.parametrize("count", [5, 7, 12])
def test_position_errors_of_35_mm_exclude_no_channel(rirs, count):
    rng = np.random.default_rng(count)
    directions = ELEMENTS[:count] - ROOM.microphone
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    for _ in range(5):
        # Along the direct path, an error has its largest effect.
        errors = rng.choice([-0.035, 0.035], (count, 1)) * directions
        recording = preprocess_recording(
            rirs[:count], FS, rgi.SpatialArray(ELEMENTS[:count] + errors)
        )
        assert recording.excluded_channels == ()
        assert abs(recording.latency) * recording.speed_of_sound < 0.15


def test_channel_with_a_larger_error_is_excluded(rirs):
    delayed = delay_channels(rirs, 60 * np.eye(12)[8])
    assert preprocess_recording(delayed, FS, rgi.SpatialArray(ELEMENTS)).excluded_channels == (8,)


def test_early_impulse_in_one_channel_is_not_its_direct_sound(rirs):
    corrupted = rirs[:5].copy()
    corrupted[0, 60] = 0.45 * corrupted[0].max()
    recording = preprocess_recording(corrupted, FS, rgi.SpatialArray(SURROUND))
    source = recording.direct.arrival * recording.direct.direction
    np.testing.assert_allclose(source, ROOM.microphone, atol=0.02)


def test_five_elements_choose_the_minimum_inside_the_room():
    """With one residual degree of freedom, a source metres below the floor fits about as well."""
    rng, layout = np.random.default_rng(0), compute_layout(SURROUND)
    for source in rng.uniform([-0.8, -0.2, -0.2], [0.8, 1.0, 0.3], (30, 3)):
        arrivals = 2.0 + np.linalg.norm(SURROUND - source, axis=1) + rng.normal(0, 0.002, 5)
        wavefront = fit_wavefront(layout, arrivals, position_std=layout.position_std)
        assert np.linalg.norm(wavefront.direction / wavefront.curvature - source) < 0.5
