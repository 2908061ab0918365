"""The Radon map as the paper defines it. Accelerators run it in this form.

R(rho, u) = sum over m of  d_m * h+_m(d_m fs / c),   d_m = |rho u - s_m|

Here u is a direction, s_m an element's position, and h+_m the positive part of its response.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from rgi_jax.geometry import Array

MIN_PATH_LENGTH = 1e-9  # metres; keeps the gradient finite at a grid point on an element
PADDING_SAMPLES = 2  # zeros after a response, between which late arrivals are interpolated


class Steering(NamedTuple):
    """The parameters that, with the range, determine the arrival times."""

    elements: Float[Array, "channels 3"]
    directions: Float[Array, "directions 3"]
    samples_per_metre: float | Float[Array, ""]


def clip_negative_samples(
    rirs: Float[Array, "*batch samples"],
) -> Float[jax.Array, "*batch padded"]:
    """Return h+, the positive part of `rirs`, padded with zeros."""
    return jnp.pad(jax.nn.relu(rirs), [(0, 0)] * (rirs.ndim - 1) + [(0, PADDING_SAMPLES)])


def compute_path_length(
    rho: Float[Array, ""], direction: Float[Array, "3"], element: Float[Array, "3"]
) -> Float[jax.Array, ""]:
    """Return d_m, in metres."""
    x, y, z = (rho * direction[axis] - element[axis] for axis in range(3))
    return jnp.sqrt(x**2 + y**2 + z**2 + MIN_PATH_LENGTH**2)


def interpolate_weighted_sample(
    positive: Float[jax.Array, "samples *maps"],
    path: Float[jax.Array, ""],
    samples_per_metre: float | Float[Array, ""],
) -> Float[jax.Array, "*maps"]:
    """Return d_m * h+_m(d_m fs / c), by linear interpolation."""
    delay = jnp.fmin(path * samples_per_metre, len(positive) - PADDING_SAMPLES)
    row, next_weight = delay.astype(jnp.uint32), path * (delay - jnp.floor(delay))
    before, after = (
        h.at[row[None]].get(mode="promise_in_bounds")[0] for h in (positive[:-1], positive[1:])
    )
    return (path - next_weight) * before + next_weight * after


@jax.jit
def compute_radon_maps(
    rirs: Float[Array, "maps channels samples"], ranges: Float[Array, "ranges"], steering: Steering
) -> Float[jax.Array, "maps ranges directions"]:
    """Return R, without normalisation."""

    def compute_point(positive: jax.Array, rho: Array, direction: Array) -> jax.Array:
        paths = jax.vmap(compute_path_length, (None, None, 0))(rho, direction, steering.elements)
        terms = jax.vmap(interpolate_weighted_sample, (0, 0, None))(
            positive, paths, steering.samples_per_metre
        )
        return terms.sum()

    over_directions = jax.vmap(compute_point, (None, None, 0))
    over_ranges = jax.vmap(over_directions, (None, 0, None))
    over_maps = jax.vmap(over_ranges, (0, None, None))
    return over_maps(clip_negative_samples(rirs), ranges, steering.directions)


@jax.jit
def normalize_maps(
    maps: Float[jax.Array, "maps ranges directions"],
) -> Float[jax.Array, "maps ranges directions"]:
    """Divide each map by its maximum. An all-zero map stays zero."""
    peaks = maps.max(axis=(1, 2), keepdims=True)
    return maps / (peaks + (peaks == 0))
