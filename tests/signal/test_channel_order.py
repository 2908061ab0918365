"""A cyclic shift of the channels is rejected with the correct order, and a faulty one is not."""

import numpy as np
import pytest

from rgi_jax.errors import InputError
from rgi_jax.geometry.arrays import LinearArray
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from tests.signal.shoebox import CAGE, FS, LINE, RING, delay_channels, simulate_responses

OBLIQUE, BROADSIDE = [0.9, 2.2, 0.1], [0.0, 3.5, 0.0]


@pytest.mark.parametrize("microphone", [OBLIQUE, BROADSIDE], ids=["oblique", "broadside"])
@pytest.mark.parametrize(
    ("shift", "order"),
    [(1, "1 to 12, then 0 "), (2, "2 to 12, then 0 to 1 "), (-1, "12, then 0 to 11 "),
     (-2, "11 to 12, then 0 to 10 "), (5, "5 to 12, then 0 to 4 ")],
)  # fmt: skip
def test_shifted_line_is_rejected_with_the_correct_order(record_soundbar, microphone, shift, order):
    rirs = np.roll(record_soundbar(microphone), shift, axis=0)
    with pytest.raises(InputError, match=f"order is shifted by {abs(shift)}.* order {order}"):
        preprocess_recording(rirs, FS, LINE)


def test_shift_is_detected_with_an_inactive_channel(record_soundbar):
    rirs = np.roll(record_soundbar(OBLIQUE), 1, axis=0)
    rirs[6] = 0
    with pytest.raises(InputError, match="order 1 to 12, then 0 "):
        preprocess_recording(rirs, FS, LINE)


def test_shift_of_a_spatial_array_is_detected_unless_it_is_a_rotation():
    with pytest.raises(InputError, match="order 2 to 11, then 0 to 1 "):
        preprocess_recording(np.roll(simulate_responses(CAGE), 2, axis=0), FS, CAGE)
    assert (
        preprocess_recording(
            np.roll(simulate_responses(RING), 1, axis=0), FS, RING
        ).excluded_channels
        == ()
    )


@pytest.mark.parametrize("microphone", [OBLIQUE, BROADSIDE], ids=["oblique", "broadside"])
@pytest.mark.parametrize("delay", [-20, 8, 200])
def test_delayed_end_channel_is_excluded_not_reported_as_a_shift(
    record_soundbar, microphone, delay
):
    rirs = delay_channels(record_soundbar(microphone), delay * np.eye(13)[0])
    assert preprocess_recording(rirs, FS, LINE).excluded_channels == (0,)


@pytest.mark.parametrize("channel_count", [5, 6, 8, 13])
@pytest.mark.parametrize("asymmetry", [0.0, 0.03])
def test_symmetric_room_is_not_reported_as_a_shift(channel_count, asymmetry):
    """Its two end channels are as coherent as neighbours are."""
    array = LinearArray.uniform(channel_count, 0.06)
    origin = np.array([3.05 + asymmetry, 1.4, 1.3])
    rirs = simulate_responses(array, np.array([0, 2.1, 0.2]), origin=origin)
    assert preprocess_recording(rirs, FS, array).excluded_channels == ()
