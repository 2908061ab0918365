"""Sampled rooms against their prior."""

import jax
import numpy as np
import pytest
from scipy import stats

import rgi_jax as rgi
from rgi_jax.geometry import compute_clearance, compute_wall_lengths, tilts_to_normals

KEY = jax.random.key(0)
WIDE_PRIOR = rgi.RoomPrior(
    side=(0.8, 2.0), tilt_deg=20, yaw_deg=25, microphone_z=(-1.0, 2.0), array_length=1.4
)


@pytest.mark.parametrize("prior", [rgi.RoomPrior(), WIDE_PRIOR])
def test_rooms_are_valid_and_within_their_ranges(prior):
    rooms = jax.device_get(rgi.sample_rooms(KEY, 200, prior))
    back, right, front, left, floor, ceiling = rooms.distances.T
    max_rotation = np.deg2rad(prior.tilt_deg + prior.yaw_deg)
    for values, (low, high) in [
        (back, prior.back),
        (np.append(left, right), prior.side),
        (front, prior.front),
        (floor, prior.floor),
        (rooms.height, prior.height),
        (rooms.absorption, prior.absorption),
        (rooms.microphone[:, 2], prior.microphone_z),
        (rooms.tilts, (-max_rotation, max_rotation)),
    ]:
        assert low - 1e-6 <= values.min() <= values.max() <= high + 1e-6
        assert np.ptp(values) >= 0.75 * (high - low)
    assert (floor < ceiling).all()
    assert (compute_wall_lengths(tilts_to_normals(rooms.tilts), rooms.distances[:, :4]) > 0).all()
    gaps = compute_clearance(rooms.microphone[:, None], rooms.walls)
    assert min(gaps[:, :4].min(), rooms.microphone[:, 1].min()) >= 0.5 - 1e-5
    assert gaps.min() > 0
    for end in (-0.5, 0.5):
        assert (
            compute_clearance(np.array([end * prior.array_length, 0, 0]), rooms.walls).min() > 0.049
        )


def test_samples_are_determined_by_the_key_and_uniform():
    rooms = rgi.sample_rooms(KEY, 200)
    np.testing.assert_array_equal(rooms.microphone, rgi.sample_rooms(KEY, 200).microphone)
    assert not np.isin(rooms.tilts, rgi.sample_rooms(jax.random.key(1), 200).tilts).all(1).any()
    assert stats.kstest(rooms.distances[:, 2], "uniform", (2.5, 3.5)).pvalue > 0.01
    assert abs(rooms.microphone[:, 0].mean()) < 0.3


def test_an_infeasible_prior_is_rejected():
    with pytest.raises(rgi.InputError, match="no room fits"):
        rgi.sample_rooms(KEY, 1, rgi.RoomPrior(array_length=20))


@pytest.mark.parametrize(
    "fields",
    [
        {"front": (6, 2)},
        {"back": (0, 1)},
        {"side": (1, np.inf)},
        {"absorption": (0, 2)},
        {"tilt_deg": 30, "yaw_deg": 20},
    ],
)
def test_invalid_ranges_are_rejected(fields):
    with pytest.raises(rgi.InputError, match=next(iter(fields))):
        rgi.RoomPrior(**fields)


def test_a_prior_read_from_json_is_the_same_static_argument(unchecked):
    assert hash(rgi.RoomPrior(back=[0.2, 1.0])) == hash(rgi.RoomPrior())
