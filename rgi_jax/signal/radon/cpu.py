"""The Radon map in a CPU-friendly order: in tiles of ranges, with the maps on the last axis.

One gather then serves a whole vector of maps. Small changes here can cost a factor of three: run
`python -m benchmarks radon` after each, on the oldest and the newest supported JAX.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax._runtime.batches import map_in_chunks
from rgi_jax.geometry import Array
from rgi_jax.signal.radon.definition import (
    Steering,
    clip_negative_samples,
    compute_path_length,
    interpolate_weighted_sample,
)

VECTOR_WIDTH = 8  # floats in a vector register
FUSED_CHANNELS = 13  # summed in one pass; with many more, XLA materialises every gather
# The largest tile whose sums and path lengths fit in the cache.
TILE_FLOATS, TILE_POINTS = 2**19, 2**15

compute_path_lengths = jnp.vectorize(compute_path_length, signature="(),(3),(3)->()")


def compute_tiled_maps(
    rirs: Float[Array, "maps channels samples"],
    ranges: Float[Array, "ranges"],
    steering: Steering,
    normalize: bool,
) -> Float[jax.Array, "maps ranges directions"]:
    """Equivalent to `compute_radon_maps`, followed by `normalize_maps` if `normalize`."""
    rows = max(1, min(TILE_FLOATS // len(rirs), TILE_POINTS) // len(steering.directions))
    shared = _build_channel_tables(rirs), steering, steering.directions.T

    def normalize_outputs(outputs: tuple[Array, Array]) -> Array:
        maps, peaks = outputs[0], outputs[1].max(axis=1)[:, None, None]
        if normalize:
            maps *= 1 / (peaks + (peaks == 0))  # in place: allocation costs more than the sums
        return maps

    return map_in_chunks(
        _compute_tile,
        ranges,
        shared,
        (len(rirs),),
        cpu_chunk_size=rows,
        axis=1,
        finish=normalize_outputs,
    )


def sum_channel_terms(
    compute_term: Callable[[int], jax.Array], ranges: Array, steering: Steering, samples: int
) -> jax.Array:
    """Return a tile's sum over the channels, or zeros if it lies past the responses' end.

    The branch also makes XLA materialise the sum, rather than fuse it into the transposition that
    follows, where it would not be vectorised.
    """
    min_path_length = jnp.abs(ranges).min() - jnp.abs(steering.elements).sum(axis=-1).max()
    # Without the barrier, XLA would remove the branch from a grid that fits in one tile.
    is_past_end = jax.lax.optimization_barrier(
        min_path_length * steering.samples_per_metre > samples
    )
    make_zeros = partial(jnp.zeros_like, jax.eval_shape(partial(compute_term, 0)))

    def add_group(total: jax.Array | float, group: np.ndarray) -> jax.Array:
        return jax.lax.cond(
            is_past_end, make_zeros, lambda: sum(map(compute_term, group.tolist()), total)
        )

    channels = np.arange(len(steering.elements))
    groups = np.array_split(channels, -(-len(channels) // FUSED_CHANNELS))
    return reduce(add_group, groups[1:], add_group(0.0, groups[0]))


@jax.jit
def _build_channel_tables(
    rirs: Float[Array, "maps channels samples"],
) -> tuple[Float[jax.Array, "padded lanes"], ...]:
    """Return one table per channel, padded to whole vectors unless there are few maps."""
    padding = -len(rirs) % VECTOR_WIDTH if len(rirs) > VECTOR_WIDTH // 2 else 0
    return tuple(
        jnp.pad(clip_negative_samples(channel).T, ((0, 0), (0, padding)))
        for channel in rirs.swapaxes(0, 1)
    )


@partial(jax.checkpoint, static_argnums=4)
def _compute_tile(
    ranges: Float[Array, "rows"],
    tables: tuple[Float[jax.Array, "samples lanes"], ...],
    steering: Steering,
    columns: Float[Array, "3 directions"],
    count: int,
) -> tuple[Float[jax.Array, "maps rows directions"], Float[jax.Array, "maps rows"]]:
    """Return `ranges` of every map, and each range's peak. `columns` is the directions."""
    paths = compute_path_lengths(ranges[:, None], columns.T, steering.elements[:, None, None])
    read = jax.vmap(jax.vmap(interpolate_weighted_sample, (None, 0, None)), (None, 0, None))

    def compute_term(channel: int) -> jax.Array:
        return read(tables[channel], paths[channel], steering.samples_per_metre)

    sums = sum_channel_terms(compute_term, ranges, steering, len(tables[0]))
    return sums.transpose(2, 0, 1)[:count], sums.max(axis=1).T[:count]
