"""The public log likelihood, its derivatives, and the symmetries that an array leaves."""

import jax
import numpy as np
import pytest

import rgi_jax as rgi
from tests.rooms import ARRAY, CAGE, FS, RING, ROOM, SQUARE, flip_room, modify_room, simulate_ideal

GEOMETRY = 13  # six distances, four tilts, and the microphone
RAISED = modify_room(SQUARE, [0.7, 2.2, 0.3])
gradient = jax.jit(jax.grad(rgi.log_likelihood))


@pytest.fixture(scope="module")
def tilted(clean):
    return rgi.gather_evidence(clean, FS, ARRAY)


def gather_simulated(room, array=ARRAY):
    return rgi.gather_evidence(simulate_ideal(room, array), FS, array)


def perturb_room(room, step):
    """Return a batch with each geometric parameter increased by `step`, and then decreased."""
    values = np.concatenate(room) + step * np.stack([np.eye(19), -np.eye(19)])[:, :GEOMETRY]
    return rgi.Room(*np.split(values, [6, 10, GEOMETRY], axis=-1))


@pytest.mark.parametrize("recording", ["clean", "soundbar"])
def test_likelihood_peaks_at_true_room(recording, request):
    evidence = rgi.gather_evidence(request.getfixturevalue(recording), FS, ARRAY)
    peak, around = (rgi.log_likelihood(room, evidence) for room in (ROOM, perturb_room(ROOM, 0.04)))
    assert peak.shape == () and around.shape == (2, GEOMETRY)
    assert peak > 30 and (around[:, :-1] < peak - 5).all() and (around[:, -1] < peak).all()


def test_without_echoes_a_room_is_less_likely_than_an_open_field():
    anechoic = gather_simulated(ROOM._replace(absorption=np.ones(6)))
    vast = ROOM._replace(distances=np.full(6, 50.0))
    assert rgi.log_likelihood(ROOM, anechoic) < rgi.log_likelihood(vast, anechoic) - 2


def test_vmap_and_leading_axes_agree_with_one_room(tilted):
    rooms = perturb_room(ROOM, 0.01)
    mapped = jax.jit(jax.vmap(rgi.log_likelihood, (0, None)))(rooms.take(0), tilted)
    np.testing.assert_allclose(mapped, rgi.log_likelihood(rooms, tilted)[0], rtol=1e-3)
    np.testing.assert_allclose(mapped[2], rgi.log_likelihood(rooms.take((0, 2)), tilted), rtol=1e-3)


def test_polygon_and_box_have_equal_likelihood(tilted):
    box, polygon = (float(rgi.log_likelihood(room, tilted)) for room in (ROOM, ROOM.polygon))
    assert polygon == pytest.approx(box, rel=0.01)


def test_the_gradient_matches_finite_differences(tilted):
    room, step = modify_room(ROOM, [0.704, 2.207, 0.03], right=2.308, ceiling=1.943), 3e-5
    above, below = np.asarray(rgi.log_likelihood(perturb_room(room, step), tilted))
    exact = np.concatenate(gradient(room, tilted))[:GEOMETRY]
    np.testing.assert_allclose(exact, (above - below) / (2 * step), rtol=0.1, atol=8)
    assert np.median(np.abs(exact)) > 40


@pytest.mark.parametrize("error", [-0.012, 0.012])
def test_gradient_points_toward_true_distances(tilted, error):
    for wall in range(6):
        room = ROOM._replace(distances=ROOM.distances + error * np.eye(6)[wall])
        assert gradient(room, tilted).distances[wall] * error < 0, wall


@pytest.mark.parametrize(
    "room",
    [
        SQUARE,
        modify_room(SQUARE, [0, 2, 0], right=2, left=2, floor=1.5, ceiling=1.5),
        modify_room(ROOM, [2, 0, 0]),
        modify_room(ROOM, [0, 0, 0]),
        modify_room(ROOM, [9, 9, 9]),
        modify_room(ROOM, back=0, front=60),
    ],
    ids=["square", "symmetric", "on the axis", "at the origin", "outside", "extreme"],
)
def test_no_value_or_gradient_is_nan(room, tilted):
    assert np.isfinite(
        [rgi.log_likelihood(room, tilted), *np.concatenate(gradient(room, tilted))]
    ).all()


@pytest.mark.parametrize(
    ("array", "expected"),
    [(ARRAY, [True, True, True]), (RING, [True, True, False]), (CAGE, [False, False, False])],
    ids=["line", "ring", "cage"],
)
def test_symmetric_rooms_are_equally_likely_only_if_the_array_cannot_tell(array, expected):
    lowered = modify_room(RAISED, [0.7, 2.2, -0.3], floor=1.2, ceiling=1.65)
    swapped = modify_room(RAISED, back=4.1 - 2.2, front=0.62 + 2.2)
    evidence = gather_simulated(RAISED, array)
    true, *others = (
        float(rgi.log_likelihood(room, evidence))
        for room in (RAISED, flip_room(RAISED), lowered, swapped)
    )
    assert [value > 0.97 * true for value in others] == expected
    assert all(value > 0.97 * true or value < 0.8 * true for value in others)


def test_the_gradient_passes_through_the_evidence_to_the_responses(clean, tilted):
    guess = ROOM._replace(distances=ROOM.distances + 0.006)

    def score_responses(rirs):
        return rgi.log_likelihood(guess, rgi.gather_evidence(rirs, FS, ARRAY))

    evaluate = jax.jit(jax.value_and_grad(score_responses))
    value, derivatives = evaluate(clean)
    assert float(value) == pytest.approx(float(rgi.log_likelihood(guess, tilted)), rel=1e-3)
    # Moving the true wall toward the guess gains what moving the guess toward it would.
    expected = -np.asarray(gradient(guess, tilted).distances)
    for wall in range(4):
        rooms = perturb_room(ROOM, 1e-4).take((slice(None), wall))
        change = (simulate_ideal(rooms.take(0)) - simulate_ideal(rooms.take(1))) / 2e-4
        assert np.vdot(np.asarray(derivatives), change) == pytest.approx(expected[wall], rel=0.4)
    noise = np.random.default_rng(0).normal(size=clean.shape).astype(clean.dtype)
    assert np.isnan(evaluate(noise)[0])


def test_traced_arguments_are_named(clean):
    with pytest.raises(rgi.InputError, match="only rirs may vary"):
        jax.jit(lambda fs: rgi.gather_evidence(clean, fs, ARRAY))(FS)
    with pytest.raises(rgi.InputError, match="predict_posterior"):
        jax.jit(lambda rirs: rgi.infer(rirs, FS, ARRAY))(clean)
