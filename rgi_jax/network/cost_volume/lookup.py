"""The cost volume's one primitive: read the peak nearest to a predicted echo."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from rgi_jax.estimator.paths import get_echo_delays
from rgi_jax.geometry import Array
from rgi_jax.signal.observation import Observation

# The gates' widths, from narrow to wide: in metres of delay, and in cosine tolerances.
DELAY_STDS = np.array([0.015, 0.04, 0.11], np.float32)
COSINE_STDS = np.array([0.9, 2.0, 4.5], np.float32)
GATE_COUNT = len(DELAY_STDS)
DELAY_CELL, DELAY_CELL_COUNT = 0.025, 1088
COSINE_CELL, COSINE_CELL_COUNT = 0.1, 24


class PeakTable(NamedTuple):
    """One recording's peaks, and the nearest of them to each cell of delay and first cosine."""

    indices: Int[Array, "*batch cells"]
    delays: Float[Array, "*batch peaks"]
    cosines: Float[Array, "*batch 3 peaks"]
    cosine_weights: Float[Array, "*batch 3"]


def build_peak_table(observation: Observation) -> PeakTable:
    """Tabulate the nearest peak, so that a query costs one gather rather than a search."""
    delays, cosines = get_echo_delays(observation), observation.peaks.cosines.T
    weights = observation.setup.cosine_weights
    delay_grid = (np.arange(DELAY_CELL_COUNT, dtype="f4") + 0.5) * DELAY_CELL
    cosine_grid = (
        np.arange(COSINE_CELL_COUNT, dtype="f4") + 0.5 - COSINE_CELL_COUNT / 2
    ) * COSINE_CELL
    along = ((delay_grid - delays[:, None]) / DELAY_STDS[1]) ** 2
    lateral = jnp.maximum(jnp.abs(cosine_grid - cosines[0, :, None]) - COSINE_CELL / 2, 0)
    lateral = (lateral * weights[0] / COSINE_STDS[1]) ** 2

    # With the peak's index in the low bits, a minimum replaces the far slower argmin.
    def update_minimum(best: jax.Array, peak: tuple) -> tuple[jax.Array, None]:
        index, along, lateral = peak
        bits = jax.lax.bitcast_convert_type(along + lateral[:, None], jnp.int32)
        return jnp.minimum(best, (bits & ~127) | index), None

    farthest = jnp.full((COSINE_CELL_COUNT, DELAY_CELL_COUNT), np.iinfo(np.int32).max, jnp.int32)
    peaks = jnp.arange(len(delays), dtype=jnp.int32), *jax.lax.stop_gradient((along, lateral))
    indices = jax.lax.scan(update_minimum, farthest, peaks, unroll=4)[0] & 127
    return PeakTable(indices.ravel(), delays, cosines, weights)


def gather_values(values: Array, indices: Int[Array, "*queries"]) -> Array:
    """Index a vector with indices that are known to be in range."""
    return (
        jnp.asarray(values).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def look_up_peaks(
    table: PeakTable, delays: Float[Array, "*queries"], cosines: Float[Array, "3 *queries"]
) -> tuple[Int[Array, "*queries"], list[Float[Array, "*queries"]]]:
    """Return the nearest peak to each query, and its Gaussian gate at each width."""
    # The barriers keep the gathers out of the arithmetic, which XLA then vectorises.
    delays, cosines = jax.lax.optimization_barrier((delays, cosines))
    row = jnp.clip((delays / DELAY_CELL).astype(jnp.int32), 0, DELAY_CELL_COUNT - 1)
    column = (cosines[0] / COSINE_CELL + COSINE_CELL_COUNT / 2).astype(jnp.int32)
    cells = jnp.clip(column, 0, COSINE_CELL_COUNT - 1) * DELAY_CELL_COUNT + row
    indices = jax.lax.optimization_barrier(gather_values(table.indices, cells))
    along = (delays - gather_values(table.delays, indices)) ** 2
    lateral = sum(
        (table.cosine_weights[i] * (cosines[i] - gather_values(table.cosines[i], indices))) ** 2
        for i in range(3)
    )
    along, lateral = jax.lax.optimization_barrier((along, lateral))
    return indices, [compute_gate(along, lateral, index) for index in range(GATE_COUNT)]


def compute_gate(along: Array, lateral: Array, index: int) -> Array:
    """Return gate `index` of squared residuals: nearly Gaussian, and exactly 0 far away."""
    cost = along / DELAY_STDS[index] ** 2 + lateral / COSINE_STDS[index] ** 2
    return jnp.where(cost < 16, 1 - cost / 16, 0) ** 8


def read_embeddings(
    table: PeakTable,
    embeddings: Float[Array, "gates peaks sets"],
    set_indices: Int[np.ndarray, "*#queries"],
    delays: Float[Array, "*queries"],
    cosines: Float[Array, "3 *queries"],
) -> Float[Array, "gates *queries"]:
    """Return the nearest peak's learned weight for each query, gated by the residual."""
    indices, gates = look_up_peaks(table, delays, cosines)
    indices = indices * embeddings.shape[-1] + set_indices.astype(np.int32)
    return jnp.stack(
        [
            gate * gather_values(values.ravel(), indices)
            for gate, values in zip(gates, embeddings, strict=True)
        ]
    )
