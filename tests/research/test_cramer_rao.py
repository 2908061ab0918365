"""The Cramér-Rao bound against the simulator's Jacobian, and arrays optimised with it."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.spatial.distance import pdist

import rgi_jax as rgi
from rgi_jax.research import compute_cramer_rao_bound, compute_wall_error, optimize_array

ARRAY = rgi.LinearArray.uniform(6, 0.12)
# The floor's and the back wall's echoes overlap.
ROOM = rgi.Room(
    distances=np.array([0.45, 2.1, 4.2, 1.6, 1.0, 1.62]),
    tilts=np.radians([4.0, -6.0, 3.0, 8.0]),
    microphone=np.array([0.62, 2.35, 0.3]),
    absorption=np.array([0.3, 0.2, 0.4, 0.3, 0.25, 0.5]),
)
MICROPHONES = np.array([ROOM.microphone, [-0.5, 1.5, 0.6]])


def sample_boxes(seed, count):
    """Return variations of `ROOM`, without the compile time of `sample_rooms`."""
    rng = np.random.default_rng(seed)
    spreads = (0.2, 0.1, 0.5, 0.1)
    pairs = zip(ROOM, spreads, strict=True)
    return rgi.Room(*(field + rng.uniform(-s, s, (count, len(field))) for field, s in pairs))


def test_the_bound_equals_the_inverse_information_of_simulated_samples():
    fs, bandwidth_hz, noise_std = 8_000, 2_000.0, 1e-3
    values, unflatten = ravel_pytree(ROOM._replace(microphone=MICROPHONES))

    @jax.jit
    def simulate_samples(values):
        options = {"order": 2, "duration": 0.06, "cutoff_hz": bandwidth_hz}
        return rgi.simulate(unflatten(values), fs, ARRAY, **options).ravel()

    # Central differences, so that the reference shares no derivative with the bound.
    steps = 5e-4 * np.eye(len(values))
    differences = [simulate_samples(values + s) - simulate_samples(values - s) for s in steps]
    jacobian = np.asarray(differences, float) / 1e-3
    expected = noise_std * np.sqrt(np.diag(np.linalg.inv(jacobian @ jacobian.T)))
    snr_db = 10 * np.log10(2 * bandwidth_hz / (fs * noise_std**2))
    bound = compute_cramer_rao_bound(
        ROOM, ARRAY, microphones=MICROPHONES, snr_db=snr_db, bandwidth_hz=bandwidth_hz, fixed=()
    )
    # The simulator's low-pass has a transition band, where the bound's is ideal.
    np.testing.assert_allclose(ravel_pytree(bound)[0], expected[:16], rtol=0.04)


def test_gradients_for_the_array_and_the_microphones_match_finite_differences():
    @jax.jit
    @jax.value_and_grad
    def compute_loss(inputs):
        array, microphones = rgi.SpatialArray(inputs[0]), inputs[1]
        options = {"microphones": microphones, "order": 1, "bandwidth_hz": 1000.0}
        return 1e3 * compute_wall_error(compute_cramer_rao_bound(ROOM, array, **options))

    rng = np.random.default_rng(0)
    inputs = rng.uniform(-0.3, 0.3, (5, 3)), MICROPHONES
    gradients = compute_loss(inputs)[1]
    for index in range(2):
        tangents = [1e-3 * rng.normal(size=x.shape) * (i == index) for i, x in enumerate(inputs)]
        forward, backward = (
            compute_loss(tuple(x + sign * t for x, t in zip(inputs, tangents, strict=True)))[0]
            for sign in (1, -1)
        )
        slope = np.vdot(gradients[index], tangents[index])
        assert slope == pytest.approx(float(forward - backward) / 2, rel=0.03)


def test_a_padded_polygon_has_the_bound_of_its_box():
    boxes = sample_boxes(1, 4)
    polygon = boxes.take(0).polygon
    padded = polygon._replace(
        corners=polygon.corners[[0, 1, 2, 3, 3]],
        absorption=polygon.absorption[[0, 1, 2, 3, 3, 4, 5]],
    )
    expected = compute_cramer_rao_bound(boxes, ARRAY, order=1)
    actual = compute_cramer_rao_bound(padded, ARRAY, order=1, fixed=("microphone_z", "slope"))
    for name in ("distance_std", "tilt_std"):
        unpadded = np.delete(np.asarray(getattr(actual, name)), 3)
        np.testing.assert_allclose(unpadded, getattr(expected, name)[0], rtol=0.02)
    assert actual.microphone_std[0, 2] == 0


def test_an_optimised_line_beats_the_uniform_one_in_held_out_rooms():
    optimized = optimize_array(sample_boxes(0, 4), ARRAY, min_spacing=0.04, order=1)
    assert isinstance(optimized, rgi.LinearArray)
    assert np.ptp(optimized.x) <= np.ptp(ARRAY.x) + 1e-6
    assert pdist(optimized.elements).min() >= 0.04 - 1e-5
    uniform_errors, optimized_errors = (
        compute_wall_error(compute_cramer_rao_bound(sample_boxes(1, 4), array, order=1))
        for array in (ARRAY, optimized)
    )
    assert (optimized_errors < 0.9 * uniform_errors).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": 0}, "order must be from 1 to 4, not 0"),
        ({"bandwidth_hz": -1.0}, "bandwidth_hz .* not -1"),
        ({"snr_db": np.nan}, "snr_db .* not nan"),
        ({"fixed": ("walls",)}, "fixed must list"),
        ({"microphones": np.array([[0, 9.0, 0]])}, "outside the room"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(rgi.InputError, match=message):
        compute_cramer_rao_bound(ROOM, ARRAY, **options)


def test_optimize_array_rejects_an_infeasible_spacing_and_tracers():
    with pytest.raises(rgi.InputError, match=r"0\.12 m, not 0\.2"):
        optimize_array(ROOM, ARRAY, min_spacing=0.2)
    with pytest.raises(rgi.InputError, match=r"static rooms.*compute_cramer_rao_bound"):
        jax.eval_shape(lambda room: optimize_array(room, ARRAY), ROOM)
