"""`find_peaks` measures a room's first-order echoes, for a line and for a spatial array."""

import jax
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.geometry import compute_first_order_images
from rgi_jax.inference.estimation import extract_observation
from rgi_jax.signal.beamforming import LINE_GRID, prepare_beam_input
from rgi_jax.signal.preprocessing.pipeline import preprocess_recording
from tests.shapes import CAGE, LINE


@pytest.mark.parametrize("array", [LINE, CAGE], ids=["line", "cage"])
def test_first_order_echoes_are_found_to_millimetres(example, array):
    room = example.truth.room
    rirs = np.asarray(rgi.simulate(room, 48_000, array, duration=0.1))
    peaks, setup = extract_observation(preprocess_recording(rirs, 48_000, array), 0.0)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(peaks))
    for image in np.asarray(compute_first_order_images(room)):
        delay = np.linalg.norm(image) - np.linalg.norm(room.microphone)
        cosines = setup.axes @ image / np.linalg.norm(image) * (setup.spreads > 0)
        is_near = np.abs(peaks.delays - delay) < 0.004
        assert (is_near & peaks.is_detected & (np.abs(peaks.cosines - cosines) < 0.02).all(1)).any()


def test_lines_of_other_sizes_and_rates_share_their_shapes(example):
    measurement = example.measurement
    short = rgi.LinearArray(measurement.array.positions[2:11])
    inputs = [
        prepare_beam_input(
            preprocess_recording(measurement.rirs, measurement.fs, measurement.array)
        ),
        prepare_beam_input(
            preprocess_recording(measurement.rirs[2:11, :2000], measurement.fs, short)
        ),
    ]
    assert jax.tree.map(np.shape, inputs[0]) == jax.tree.map(np.shape, inputs[1])
    assert inputs[0].spectra.shape == (16, LINE_GRID.bin_count)
