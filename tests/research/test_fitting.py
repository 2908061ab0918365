"""`fit_room` on single rooms. `python -m benchmarks research` measures its success rate."""

import jax
import numpy as np
import pytest

import rgi_jax as rgi
from rgi_jax.research import fit_room

FS = 8_000
ARRAY = rgi.LinearArray.uniform(7, 0.12)
OPTIONS = {"order": 2, "duration": 0.04}
ROOM = rgi.Room(
    distances=np.array([0.7, 2.1, 4.2, 1.6, 1.05, 1.62]),
    tilts=np.radians([4.0, -6.0, 3.0, 8.0]),
    microphone=np.array([0.62, 2.35, 0.0]),
    absorption=np.array([0.3, 0.2, 0.4, 0.3, 0.25, 0.5]),
)
SIGNS = np.array([-1, 1, -1, 1, -1, 1])
INITIAL = rgi.Room(
    ROOM.distances + 0.5 * SIGNS,
    np.zeros(4),
    ROOM.microphone + np.array([0.2, -0.2, 0]),
    0.5 + 0 * SIGNS,
)


@pytest.fixture(scope="module")
def rirs():
    return np.asarray(rgi.simulate(ROOM, FS, ARRAY, **OPTIONS))


@pytest.mark.parametrize("signs", [SIGNS, -SIGNS])
def test_a_fit_converges_from_half_a_metre_at_any_gain_and_polarity(rirs, signs):
    initial = INITIAL._replace(distances=ROOM.distances + 0.5 * signs)
    room, residual = fit_room(-0.01 * rirs, FS, ARRAY, initial, fixed=("microphone_z",), **OPTIONS)
    np.testing.assert_allclose(room.distances, ROOM.distances, atol=1e-3)
    np.testing.assert_allclose(room.tilts, ROOM.tilts, atol=np.radians(0.05))
    np.testing.assert_allclose(room.microphone, ROOM.microphone, atol=1e-3)
    np.testing.assert_allclose(room.absorption, ROOM.absorption, atol=0.005)
    assert residual < 0.005


def test_an_accurate_initial_room_decides_the_vertical_mirror_ambiguity(rirs):
    flipped = ROOM._replace(distances=ROOM.distances[[0, 1, 2, 3, 5, 4]])
    room, _ = fit_room(rirs, FS, ARRAY, flipped, fixed=("microphone_z",), **OPTIONS)
    np.testing.assert_allclose(room.distances, flipped.distances, atol=1e-3)


def test_fixed_fields_keep_their_values_and_the_residual_shows_the_mismatch(rirs):
    initial = ROOM._replace(distances=ROOM.distances + 0.05 * SIGNS, absorption=INITIAL.absorption)
    fixed = ("tilts", "microphone", "absorption")
    room, residual = fit_room(rirs, FS, ARRAY, initial, fixed=fixed, search_radius=0, **OPTIONS)
    for name in fixed:
        np.testing.assert_array_equal(getattr(room, name), getattr(initial, name))
    np.testing.assert_allclose(room.distances, ROOM.distances, atol=5e-3)
    assert residual > 0.05


def test_octave_band_absorption_is_fitted_per_band():
    truth = ROOM._replace(absorption=ROOM.absorption[:, None] * [0.5, 1.0, 1.5])
    options = OPTIONS | {"order": 1}
    rirs = rgi.simulate(truth, FS, ARRAY, **options)
    initial = truth._replace(
        distances=ROOM.distances + 0.04 * SIGNS, absorption=np.full((6, 3), 0.5)
    )
    room, _ = fit_room(rirs, FS, ARRAY, initial, fixed=("microphone",), search_radius=0, **options)
    np.testing.assert_allclose(room.distances, ROOM.distances, atol=1e-3)
    np.testing.assert_allclose(room.absorption, truth.absorption, atol=0.02)


def test_a_polygon_room_is_refined_with_a_spatial_array():
    array = rgi.SpatialArray(np.array([[-0.3, 0, 0], [0.3, 0, 0], [0, -0.2, 0.2], [0, 0.2, -0.2]]))
    truth = ROOM.polygon._replace(slope=np.array([0.1, 0.0]))
    options = OPTIONS | {"order": 1}
    rirs = rgi.simulate(truth, FS, array, **options)
    initial = truth._replace(corners=1.02 * truth.corners, slope=np.array([0.06, 0.02]))
    room, _ = fit_room(rirs, FS, array, initial, **options)
    np.testing.assert_allclose(room.corners, truth.corners, atol=5e-3)
    np.testing.assert_allclose(room.slope, truth.slope, atol=2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rirs": np.ones((3, 320))}, r"shape \(7, samples\), not \(3, 320\)"),
        ({"rirs": np.zeros((7, 320))}, "not all zero"),
        ({"rirs": np.full((7, 320), np.nan)}, "is nan"),
        ({"rirs": np.ones((7, 20))}, "ends at 0.0025 s"),
        ({"fixed": ("walls",)}, "fixed must list"),
        ({"fixed": rgi.Room._fields}, "but not all"),
        ({"search_radius": -1.0}, "search_radius .* not -1"),
        ({"max_frequency_hz": 4000.0}, "3200 Hz, not 4000"),
        ({"initial_room": ROOM._replace(microphone=np.ones((2, 3)))}, "one room"),
        ({"initial_room": ROOM._replace(microphone=np.array([0, 9.0, 0]))}, "outside the room"),
    ],
)
def test_invalid_input_is_rejected(changes, message):
    arguments = {"rirs": np.ones((7, 320)), "fs": FS, "array": ARRAY, "initial_room": ROOM}
    with pytest.raises(rgi.InputError, match=message):
        fit_room(**arguments | changes)


def test_tracing_is_rejected_with_the_traceable_alternative():
    with pytest.raises(rgi.InputError, match=r"static rirs.*simulate"):
        jax.eval_shape(lambda rirs: fit_room(rirs, FS, ARRAY, ROOM), np.ones((7, 320)))
