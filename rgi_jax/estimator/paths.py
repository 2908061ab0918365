"""The specular paths of a scene, and their residuals against a recording's peaks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.geometry import Array
from rgi_jax.geometry.image_sources import enumerate_surface_sequences
from rgi_jax.geometry.planes import Points, compute_heights, compute_lengths, dot, trace_planes
from rgi_jax.geometry.scene import NOTCH, PLAIN, SLOT_COUNT, Scene
from rgi_jax.signal.observation import Observation, Setup, project_on_axes

# Up to three reflections from the six walls; a corner's face alone, or with one of those walls.
SEQUENCES = np.vstack(
    [
        enumerate_surface_sequences(6, 3)[1:],
        *([face, wall, -1] for face in range(6, SLOT_COUNT) for wall in range(-1, 6)),
        *([wall, face, -1] for face in range(6, SLOT_COUNT) for wall in range(6)),
    ]
).astype(np.int32)
ORDERS = (SEQUENCES >= 0).sum(axis=1).astype(np.int32)
SLOT_MEMBERSHIP = (SEQUENCES[..., None] == np.arange(SLOT_COUNT)).any(axis=1)  # paths by slots
SURFACE_MARGIN = 1e-3  # metres, so that a point on a face is not inside its corner


class Paths(NamedTuple):
    """Each row of `SEQUENCES` as the array would measure it."""

    delays: Float[Array, "paths"]
    cosines: Float[Array, "3 paths"]
    is_visible: Bool[Array, "paths"]


def predict_arrivals(
    setup: Setup, images: Points, source_distance: Array, scale_error: Array
) -> tuple[Array, Array]:
    """Return the delays, in metres, and the direction cosines of image sources."""
    ranges = compute_lengths(images)
    return ranges - source_distance, project_on_axes(setup, images) * ((1 + scale_error) / ranges)


def compute_first_order_delays(planes: Array, source: Array) -> Array:
    """Return the delays of the planes' first-order echoes, in metres."""
    excess = 4 * planes[3] * (planes[3] + dot(planes, source))
    return jnp.sqrt(dot(source, source) + jnp.maximum(excess, 0) + 1e-10) - compute_lengths(source)


def solve_wall_distances(normals: Array, source: Array, delays: Array) -> Array:
    """Return the distances at which planes with these normals have these first-order delays."""
    along, delays = dot(normals, source), jnp.maximum(delays, 0)
    return (
        jnp.sqrt(along**2 + delays * (delays + 2 * compute_lengths(source)) + 1e-10) - along
    ) / 2


def predict_paths(scene: Scene, source: Float[Array, "3"], setup: Setup) -> Paths:
    """Trace every path from `source` to the array's centre."""
    planes = scene.planes
    images, vertices, is_visible = trace_planes(planes, source, jnp.zeros(3), SEQUENCES)
    is_visible &= ~(SLOT_MEMBERSHIP & ~scene.is_active).any(axis=1)

    # A corner's solid lies behind both of its faces; a cut has only the first.
    heights = compute_heights(vertices[:, None], planes[:, 6:, None, None]) + SURFACE_MARGIN
    first = jnp.where((scene.corner_types != PLAIN)[:, None, None], heights[::2], 1)
    second = jnp.where((scene.corner_types == NOTCH)[:, None, None], heights[1::2], -1)
    is_on_corner = np.arange(4)[:, None, None] == (SEQUENCES.T - 6) // 2
    is_past_edge = jnp.maximum(first, second)[:, 1:-1] > 2 * SURFACE_MARGIN
    (enter_a, exit_a), (enter_b, exit_b) = map(_find_interval_behind, (first, second))
    is_occluded = jnp.maximum(enter_a, enter_b) < jnp.minimum(exit_a, exit_b)
    is_visible &= ~(is_on_corner & is_past_edge).any(axis=(0, 1)) & ~is_occluded.any(axis=(0, 1))
    delays, cosines = predict_arrivals(setup, images, compute_lengths(source), scene.scale_error)
    # Without the barrier, XLA repeats this arithmetic for every peak that a path is compared with.
    return jax.lax.optimization_barrier(
        Paths(delays, cosines, is_visible & (delays < setup.max_delay))
    )


def compute_residuals(
    observation: Observation, delays: Float[Array, "paths"], cosines: Float[Array, "3 paths"]
) -> tuple[Float[Array, "peaks paths"], Float[Array, "peaks paths"]]:
    """Return the squared residuals of each peak and path: in metres, and in cosine tolerances."""
    peaks, weights = observation.peaks, observation.setup.cosine_weights
    lateral = sum((weights[i] * (peaks.cosines[:, i, None] - cosines[i])) ** 2 for i in range(3))
    along = (get_echo_delays(observation)[:, None] - delays) ** 2
    return jax.lax.optimization_barrier((along, lateral))


def get_echo_delays(observation: Observation) -> Float[Array, "peaks"]:
    """Return the peaks' delays, with the direct sound and padding out of every path's reach."""
    return jnp.where(observation.peaks.delays > 0, observation.peaks.delays, -99.0)


def _find_interval_behind(heights: Float[Array, "corners vertices paths"]) -> tuple[Array, Array]:
    """Return the fractions of each segment between which it lies behind a plane."""
    start, end = heights[:, :-1], heights[:, 1:]
    crossing = start / jnp.where(start == end, 1, start - end)
    enter = jnp.where(start < 0, 0, jnp.where(end < 0, crossing, 1))
    return enter, jnp.where(end < 0, 1, jnp.where(start < 0, crossing, 0))
