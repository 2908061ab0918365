"""Common configurations that could produce a reliable but incorrect wall."""

import numpy as np
import pytest

import rgi_jax as rgi
from tests.rooms import (
    ARRAY,
    FS,
    SQUARE,
    assert_calibrated,
    assert_near,
    assert_near_and_reliable,
    flip_room,
    get_correct_mask,
    get_reliable_mask,
    infer,
    modify_room,
    sample_test_rooms,
    simulate_ideal,
    simulate_realistic,
)

# A soundbar near its wall, in a room that is rectangular to construction tolerance.
LOUNGES = rgi.RoomPrior(
    back=(0.08, 0.3), floor=(0.5, 1.1), height=(2.3, 3.0), tilt_deg=0.3, absorption=(0.05, 0.6)
)
parametrize_seeds = pytest.mark.parametrize("seed", range(3))


@pytest.fixture
def lounge(seed):
    return sample_test_rooms(3, 20, LOUNGES)[seed]


@pytest.fixture
def on_a_bench(lounge):
    return modify_room(
        lounge, [*lounge.microphone[:2], 0.6], floor=0.46, ceiling=lounge.height - 0.46
    )


@parametrize_seeds
def test_low_microphone_gives_calibrated_result(lounge, seed):
    room = modify_room(lounge, [*lounge.microphone[:2], -0.4 - 0.2 * seed], floor=1.3, ceiling=1.7)
    result = infer(simulate_realistic(room, seed))
    assert_calibrated(result, room, min_reliable=2)
    assert get_correct_mask(result, room)[:4].all() and get_reliable_mask(result)[[1, 3]].all()
    assert result.height == pytest.approx(3.0, abs=0.02)


@parametrize_seeds
def test_an_array_near_the_ceiling_does_not_swap_it_with_the_floor(lounge, seed):
    room = flip_room(lounge)
    result = rgi.infer(simulate_realistic(room, seed), FS, ARRAY)
    assert_calibrated(result, room, min_reliable=2)
    assert get_correct_mask(result, room)[:4].all() and get_reliable_mask(result)[[1, 3]].all()
    assert not get_reliable_mask(result)[4:].any()


@parametrize_seeds
def test_wall_mounted_array_gives_calibrated_result(lounge, seed):
    room = modify_room(lounge, back=0.02 + 0.02 * seed)
    result = infer(simulate_realistic(room, seed))
    assert_calibrated(result, room, min_reliable=2)
    assert get_reliable_mask(result)[[1, 3]].all()


@parametrize_seeds
def test_low_array_with_bounded_floor(on_a_bench, seed):
    result = rgi.infer(
        simulate_realistic(on_a_bench, seed), FS, ARRAY, bounds=rgi.WallBounds(floor=(0.4, 0.52))
    )
    assert_near(result, on_a_bench, 0.03, 1)
    assert get_reliable_mask(result)[[1, 3, 4, 5]].all()


@parametrize_seeds
def test_all_walls_bounded(on_a_bench, seed):
    ranges = on_a_bench.distances[:, None] + [-0.02, 0.02]
    result = rgi.infer(
        simulate_realistic(on_a_bench, seed), FS, ARRAY, bounds=rgi.WallBounds(*ranges)
    )
    assert_near_and_reliable(result, on_a_bench, 0.02 + 1e-6, 1)
    assert not any("contradict" in note for note in result.notes)


def test_five_drivers():
    array = rgi.LinearArray(np.array([-0.45, -0.28, 0.0, 0.28, 0.45]))
    for room in sample_test_rooms(3, seed=21):
        assert_near_and_reliable(infer(simulate_ideal(room, array), array), room)


def test_highly_reflective_walls_are_reliable():
    room = SQUARE._replace(absorption=np.full(6, 0.1))
    positions = [[0.7, 2.2, 0], [-0.6, 1.3, 0]]
    rirs = [simulate_ideal(modify_room(room, position), order=7) for position in positions]
    single_result = infer(rirs[0])
    assert_calibrated(single_result, room, min_reliable=4)
    assert get_reliable_mask(single_result)[[1, 3, 4, 5]].all()
    assert_near_and_reliable(rgi.fuse(rirs, FS, ARRAY, nearer="floor"), room)


@pytest.mark.parametrize("options", [{}, {"temperature": 20}])
def test_wrong_sample_rate_is_rejected_with_possible_causes(soundbar, options):
    with pytest.raises(
        rgi.InputError, match=r"rate is 48000 Hz.*spacing is 0\.06[56]"
    ) as rejection:
        infer(soundbar, fs=44_100, **options)
    assert "--temperature" not in str(rejection.value)


def test_wrong_temperature_is_rejected_with_possible_causes():
    with pytest.raises(
        rgi.InputError, match=r"sample rate.*spacing.*temperature is -?[01] degrees"
    ):
        infer(simulate_ideal(speed_of_sound=331.5), temperature=20)


def test_clipped_responses_are_rejected(clean):
    with pytest.raises(rgi.InputError, match="clipped"):
        infer(clean.clip(-0.06 * clean.max(), 0.06 * clean.max()))


def test_peak_aligned_responses_are_rejected(soundbar):
    onsets = (np.abs(soundbar) > 0.5 * np.abs(soundbar).max(axis=1, keepdims=True)).argmax(axis=1)
    with pytest.raises(rgi.InputError, match="aligned to its own peak"):
        infer(np.array([np.roll(*item) for item in zip(soundbar, 100 - onsets, strict=True)]))
