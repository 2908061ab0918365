"""Copies and second takes are recognised by content, and nearby positions are not."""

import numpy as np
import pytest
from scipy.signal import resample_poly

from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from rgi_jax.signal.preprocessing.repeats import find_repeated_recordings
from tests.signal.shoebox import FS, LINE, delay_channels

POSITION = np.array([0.6, 2.5, -0.1])


def create_take(rirs, seed, snr_db=55):
    """Preprocess `rirs` with a random latency, gain and noise."""
    rng = np.random.default_rng(seed)
    rirs = delay_channels(np.pad(rirs, ((0, 0), (0, 1000))), np.full(13, rng.uniform(0, 1000)))
    noise = rng.normal(0, np.abs(rirs).max() * 10 ** (-snr_db / 20), rirs.shape)
    return preprocess_recording(rng.uniform(-3, 3) * (rirs + noise), FS, LINE)


@pytest.fixture(scope="module")
def rirs(record_soundbar):
    return record_soundbar(POSITION)


def test_recording_maps_to_its_first_occurrence(rirs, record_soundbar):
    other = record_soundbar([-0.5, 3.0, 0.2])
    first = create_take(rirs, 0)
    takes = [create_take(other, 1), create_take(rirs, 2), create_take(other, 3, snr_db=40)]
    assert find_repeated_recordings([first, first, *takes]) == [0, 0, 2, 0, 2]
    assert find_repeated_recordings([first]) == [0]
    assert find_repeated_recordings([]) == []


def test_repeat_is_recognised_despite_a_changed_format(rirs):
    variants = [
        preprocess_recording(rirs * (np.arange(13) != 4)[:, None], FS, LINE),
        preprocess_recording(rirs[:, 300:], FS, LINE),
        preprocess_recording(resample_poly(rirs, 1, 3, axis=1), FS / 3, LINE),
    ]
    assert find_repeated_recordings([create_take(rirs, 0), *variants]) == [0, 0, 0, 0]


@pytest.mark.parametrize("snr_db", [40, 70])
def test_positions_separated_by_20_cm_are_distinct(record_soundbar, snr_db):
    """The last is the first's mirror image in the array's level: only floor and ceiling differ."""
    positions = [POSITION, *(POSITION + 0.2 * np.eye(3))]
    takes = [create_take(record_soundbar(p), seed, snr_db) for seed, p in enumerate(positions)]
    assert find_repeated_recordings(takes) == [0, 1, 2, 3]
