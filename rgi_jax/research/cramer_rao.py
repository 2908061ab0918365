"""The Cramér-Rao bound on a room's walls, for the waveform model of `simulate` in white noise.

Channel m holds  sum over images i of  a_mi p(t - r_mi / c),  where p is an ideal low-pass pulse.
The Fisher information is J'J / noise variance, with J the Jacobian of the samples. The sum over
samples has a closed form in the pulse's autocorrelation, sinc(k (r_mi - r_mj)), so no response is
rendered, and overlapping echoes are accounted for exactly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError
from rgi_jax.geometry import (
    SPEED_OF_SOUND,
    AnyArray,
    AnyRoom,
    Array,
    compute_safe_norm,
    has_octave_bands,
)
from rgi_jax.research.parameters import MICROPHONE_Z, build_free_mask, validate_fixed
from rgi_jax.simulation.batching import map_rooms
from rgi_jax.simulation.rendering import compute_path_lengths
from rgi_jax.simulation.tracing import trace
from rgi_jax.simulation.validation import validate_microphones, validate_order, validate_rooms

MAX_BOUND_ORDER = 4  # the memory grows with the square of the number of paths
SERIES_THRESHOLD = 0.5  # radians; below it, the closed form of sinc'' cancels in float32
# Added to the unit diagonal of the scaled information, in machine epsilons. More information can
# only lower a bound, so the result stays a valid lower bound, and stays finite with its gradient.
REGULARIZATION = 8
MIN_INFORMATION = 1e-12  # for a parameter that does not affect the responses at all
ROOMS_PER_CHUNK = 4


class CramerRaoBound(NamedTuple):
    """Lower bounds on the standard deviations of any unbiased estimator.

    Attributes:
        distance_std: Of each surface's distance from the array's centre, in metres.
        tilt_std: Of each side wall's rotation about the vertical, in radians.
        microphone_std: Of each microphone position's coordinates, in metres; 0 if they are fixed.
    """

    distance_std: Float[Array, "*batch surfaces"]
    tilt_std: Float[Array, "*batch sides"]
    microphone_std: Float[Array, "*batch positions 3"]


def compute_cramer_rao_bound(
    rooms: AnyRoom,
    array: AnyArray,
    *,
    microphones: Float[Array, "..."] | None = None,
    snr_db: float | Float[Array, ""] = 40.0,
    bandwidth_hz: float | Float[Array, ""] = 4000.0,
    order: int = 2,
    fixed: tuple[str, ...] = (MICROPHONE_Z,),
    speed_of_sound: float | Float[Array, ""] = SPEED_OF_SOUND,
) -> CramerRaoBound:
    """Compute the Cramér-Rao bound of the walls, for an array and its microphone positions.

    Every field of a room is unknown unless it is in `fixed`. All arguments except `order` and
    `fixed` can be traced and differentiated. The bound is local: it ignores grating lobes, mirror
    ambiguities and the risk of assigning an echo to the wrong wall.

    Args:
        rooms: A `Room` or a `PolygonRoom` with broadband absorption, with any batch axes.
        array: The array, shared by the whole batch.
        microphones: Positions of shape (..., positions, 3), in metres, that are measured jointly.
            By default, `rooms.microphone` alone.
        snr_db: The peak of the direct sound at 1 m over the noise's standard deviation, both
            limited to `bandwidth_hz`. For `simulate` plus white noise of standard deviation sigma
            per sample, it is 10 log10(2 `bandwidth_hz` / (fs sigma^2)).
        bandwidth_hz: The upper edge of the flat band that the estimator uses.
        order: The maximum number of reflections in a path that the estimator uses, from 1 to 4.
        fixed: The names of the fields of `rooms` that are known, such as "microphone".
            The default is the microphone's height alone, which a line array cannot separate from
            the floor and the ceiling if the microphone is level with it.
        speed_of_sound: In metres per second.

    Returns:
        The bounds, with the batch axes of `rooms`. A parameter that the responses do not determine
        gets a finite bound that is hundreds of times the others.

    Raises:
        InputError: If a room or a microphone position is invalid, or an option is out of range.
    """
    validate_order(order)
    rooms = validate_rooms(rooms, array)
    if has_octave_bands(rooms):
        raise InputError(
            f"the bound needs one absorption per surface, not shape {rooms.absorption.shape}. "
            "Pass the mean over the bands."
        )
    if not 1 <= order <= MAX_BOUND_ORDER:
        raise InputError(f"order must be from 1 to {MAX_BOUND_ORDER}, not {order}.")
    validate_fixed(fixed, rooms)
    for name, value in (("bandwidth_hz", bandwidth_hz), ("speed_of_sound", speed_of_sound)):
        if is_concrete(value) and not 0 < np.asarray(value) < np.inf:
            raise InputError(f"{name} must be positive and finite, not {value}.")
    if is_concrete(snr_db) and not np.isfinite(snr_db):
        raise InputError(f"snr_db must be finite, not {snr_db}.")
    positions = rooms.microphone[..., None, :]
    if microphones is not None:
        positions = validate_microphones(rooms, microphones)
    shared = array.elements, 2 * np.pi * bandwidth_hz / speed_of_sound, 10 ** (-snr_db / 20)
    static = order, tuple(fixed)
    return map_rooms(
        _compute_room_bound,
        rooms,
        positions,
        shared=shared,
        static=static,
        cpu_width=ROOMS_PER_CHUNK,
    )


def _compute_room_bound(
    room: AnyRoom,
    microphones: Float[Array, "positions 3"],
    elements: Float[Array, "channels 3"],
    wavenumber: Float[Array, ""],
    noise_std: Float[Array, ""],
    order: int,
    fixed: tuple[str, ...],
) -> CramerRaoBound:
    fields = room._asdict() | {"microphone": microphones}
    values, unflatten = ravel_pytree(type(room)(**fields))
    indices = np.flatnonzero(build_free_mask(fields, fixed)).astype(np.int32)
    parameters = values[indices]

    def compute_arrivals(parameters: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the amplitudes and phases, shaped (2, positions * channels, paths), twice."""
        current = unflatten(values.at[indices].set(parameters))

        def trace_position(microphone: jax.Array) -> jax.Array:
            images = trace(current._replace(microphone=microphone), elements, order)
            path_lengths = compute_path_lengths(images, elements)
            return jnp.stack([images.gains[..., 0] / path_lengths, wavenumber * path_lengths])

        arrivals = jax.vmap(trace_position, out_axes=1)(current.microphone)
        arrivals = arrivals.reshape(2, -1, arrivals.shape[-1])
        return arrivals, arrivals

    def compute_targets(parameters: jax.Array) -> CramerRaoBound:
        current = unflatten(values.at[indices].set(parameters))
        normals, distances = current.walls
        x, y = normals[:-2, 0], normals[:-2, 1]
        # A padding wall has a zero normal, where the angle's gradient would be NaN.
        angles = jnp.arctan2(y, jnp.where((x == 0) & (y == 0), 1, x))
        return CramerRaoBound(distances, angles, current.microphone)

    arrivals_jacobian, arrivals = jax.jacfwd(compute_arrivals, has_aux=True)(parameters)
    information = _compute_information(arrivals, arrivals_jacobian)
    scales = jax.lax.rsqrt(jnp.diag(information) + MIN_INFORMATION)
    jitter = REGULARIZATION * jnp.finfo(scales.dtype).eps * jnp.eye(len(scales))
    factor = jnp.linalg.cholesky(scales[:, None] * information * scales + jitter)

    # The variance of a derived quantity with the gradient g is g' F^-1 g.
    targets, unflatten_targets = ravel_pytree(compute_targets(parameters))
    gradients = jax.jacfwd(lambda x: ravel_pytree(compute_targets(x))[0])(parameters)
    whitened = jax.scipy.linalg.solve_triangular(factor, (gradients * scales).T, lower=True)
    return unflatten_targets(jnp.asarray(noise_std * compute_safe_norm(whitened.T), targets.dtype))


def _compute_information(
    arrivals: Float[jax.Array, "2 channels paths"],
    jacobian: Float[jax.Array, "2 channels paths parameters"],
) -> Float[jax.Array, "parameters parameters"]:
    """Return the Fisher information at unit noise variance."""
    amplitudes, phases = arrivals
    # The derivative of a response is  sum over paths of  u p - v p'.
    u, v = jacobian[0], amplitudes[..., None] * jacobian[1]
    sinc, slope, curvature = _evaluate_sinc(phases[:, :, None] - phases[:, None, :])

    def compute_quadratic_form(left: jax.Array, kernel: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.einsum("cip,cij,cjq->pq", left, kernel, right, precision="highest")

    cross_term = compute_quadratic_form(v, slope, u)
    return (
        compute_quadratic_form(u, sinc, u)
        + cross_term
        + cross_term.T
        - compute_quadratic_form(v, curvature, v)
    )


def _evaluate_sinc(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return sin(x) / x and its first two derivatives."""
    is_small = jnp.abs(x) < SERIES_THRESHOLD
    large, squared = jnp.where(is_small, 1, x), jnp.where(is_small, x, 0) ** 2
    series = jnp.polyval(np.array([1 / 362880, -1 / 5040, 1 / 120, -1 / 6, 1]), squared)
    sinc = jnp.where(is_small, series, jnp.sin(large) / large)
    series = jnp.polyval(np.array([1 / 45360, -1 / 840, 1 / 30, -1 / 3]), squared)
    slope_over_x = jnp.where(is_small, series, (jnp.cos(large) - sinc) / large**2)
    return sinc, slope_over_x * x, -sinc - 2 * slope_over_x
