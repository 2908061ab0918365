"""K-max pooling: a map's strongest peaks in order of range, each with a surrounding patch."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

PATCH_SHAPE = (7, 5)  # ranges by angles: a pulse's main lobe and the flanks of its neighbours
NEIGHBOURHOOD_SHAPE = (3, 5)  # a peak is the largest cell among so many ranges and angles
MIN_RANGE = 0.25  # metres; an earlier arrival is electrical crosstalk
# The direct sound is the first peak above this fraction of the maximum.
DIRECT_AMPLITUDE_FRACTION = 0.5


class Peaks(NamedTuple):
    """A map's peaks, the direct sound first and then by range.

    Attributes:
        distances: From the array's centre, in metres.
        cosines: Of the angle from the array's axis.
        strengths: The map's height, relative to the direct sound's; 0 for padding.
        patches: The map around each peak, relative to the peak's height.
        descriptors: Further features of about unit scale; see `beams.find_beam_peaks`.
    """

    distances: Float[Array, "*batch peaks"]
    cosines: Float[Array, "*batch peaks"]
    strengths: Float[Array, "*batch peaks"]
    patches: Float[Array, "*batch peaks ranges angles"]
    descriptors: Float[Array, "*batch peaks traits"]


def _interpolate_vertex(before: Array, centre: Array, after: Array) -> Array:
    """Return the vertex of the parabola through three cells, as an offset from the centre cell."""
    return (after - before) / (2 * jnp.maximum(2 * centre - before - after, 1e-3))


def mask_local_maxima(heights: Float[Array, "ranges angles"]) -> Float[Array, "ranges angles"]:
    """Return `heights` with every cell that is not a local maximum set to zero."""
    largest = heights
    for axis, size in enumerate(NEIGHBOURHOOD_SHAPE):
        # Shifted slices fuse into one loop; `reduce_window` is several times slower on a CPU.
        padded = jnp.pad(largest, [(size // 2,) * 2 if a == axis else (0, 0) for a in range(2)])
        for shift in range(size):
            window = jax.lax.slice_in_dim(padded, shift, shift + heights.shape[axis], axis=axis)
            largest = jnp.maximum(largest, window)
    return jnp.where(heights >= largest, heights, 0)


def pool_peaks(heights: Float[Array, "ranges angles"], range_step: float, count: int) -> Peaks:
    """Return the `count` best peaks of a non-negative map with uniform cosines from 1 to -1."""
    ranges, angles = heights.shape
    grid = np.arange(ranges, dtype=np.float32) * range_step
    # Rank by height divided by range, because late peaks are mostly clutter.
    weights = (grid >= MIN_RANGE) / np.maximum(grid, MIN_RANGE)
    scores = mask_local_maxima(jax.lax.stop_gradient(heights)) * weights[:, None]
    scores, cells = jax.lax.top_k(scores.ravel(), count)
    direct = jnp.where(
        scores >= DIRECT_AMPLITUDE_FRACTION * scores.max(), cells, heights.size
    ).min()
    cells = jnp.sort(jnp.where((scores > 0) & (cells >= direct), cells, heights.size))
    is_valid = cells < heights.size
    rows, columns = jnp.divmod(jnp.where(is_valid, cells, direct), angles)

    padded = jnp.pad(heights, [(size // 2,) * 2 for size in PATCH_SHAPE])
    patches = jax.vmap(lambda *corner: jax.lax.dynamic_slice(padded, corner, PATCH_SHAPE))(
        rows, columns
    )
    row, column = PATCH_SHAPE[0] // 2, PATCH_SHAPE[1] // 2
    peak_heights = jnp.maximum(patches[:, row, column], 1e-12)
    patches = patches / peak_heights[:, None, None]
    range_profiles, angle_profiles = patches[:, :, column], patches[:, row, :]
    rows = rows + _interpolate_vertex(*range_profiles[:, row - 1 : row + 2].T)
    # On the map's edge, the parabola goes through the peak and the two cells inside it.
    inwards = (columns == 0).astype(int) - (columns == angles - 1)
    stencil = jnp.take_along_axis(
        angle_profiles, column + inwards[:, None] + np.arange(-1, 2), axis=1
    )
    columns = jnp.clip(
        columns + inwards + _interpolate_vertex(*stencil.T), columns - 0.5, columns + 0.5
    )
    cosines = jnp.clip(1 - 2 * columns / (angles - 1), -1, 1)
    strengths, patches = (
        is_valid * peak_heights / peak_heights[0],
        patches * is_valid[:, None, None],
    )
    return Peaks(rows * range_step, cosines, strengths, patches, jnp.zeros((count, 0)))
