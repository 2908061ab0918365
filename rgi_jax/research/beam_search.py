"""A beam search that assigns echoes to the walls of a `Room`.

Far from the truth, the order in which the walls' echoes arrive can be wrong, and no low-pass filter
removes that local minimum. The search therefore adds one wall at a time to a free field, tries each
of the wall's candidate echoes, and ranks the partial rooms by their waveform residual. Higher-order
reflections distinguish the assignments that explain the first-order echoes equally well.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import FLOOR, Array, Room
from rgi_jax.research.candidates import WallCandidates
from rgi_jax.research.waveform_model import (
    MIN_REFLECTION,
    FitProblem,
    SpectrumGrid,
    compute_residuals,
)

CANDIDATE_COUNT = 12  # echoes per wall
BEAM_WIDTH = 16
SEARCH_ORDER = 3  # the lowest order with a path that reflects twice from one wall
ROOMS_PER_CHUNK = 16


def search_rooms(
    room: Room,
    candidates: dict[int, WallCandidates],
    problem: FitProblem,
    grid: SpectrumGrid,
    weights: Float[Array, "bins"],
) -> Room:
    """Return the best variants of `room`, sorted by residual under the frequency `weights`.

    `candidates` maps the index of each surface to replace to its hypotheses, in search order.
    """
    grid = grid._replace(order=min(grid.order, SEARCH_ORDER))
    beam = Room(*(field[None] for field in remove_surfaces(room, list(candidates))))
    for surface, (distances, tilts, reflection) in candidates.items():
        if not len(distances):
            continue
        # Repeating rows keeps one compiled shape.
        rows = np.arange(BEAM_WIDTH * CANDIDATE_COUNT)
        parents, choices = np.divmod(rows, len(distances))
        is_distinct = parents < len(beam.distances)
        rooms = beam.take(parents * is_distinct)
        rooms.distances[:, surface] = distances[choices]
        rooms.absorption[:, surface] = 1 - np.clip(reflection[choices], MIN_REFLECTION, 1) ** 2
        if surface < FLOOR:
            rooms.tilts[:, surface] = tilts[choices]
        costs = np.where(is_distinct, _compute_costs(rooms, weights, problem, grid), np.inf)
        beam = rooms.take(np.argsort(costs)[: min(BEAM_WIDTH, is_distinct.sum())])
    return beam


def remove_surfaces(room: Room, surfaces: Sequence[int]) -> Room:
    """Return `room` with an absorption of 1 on `surfaces`."""
    return room._replace(absorption=np.where(np.isin(np.arange(6), surfaces), 1, room.absorption))


@partial(jax.jit, static_argnames="grid")
def _compute_costs(
    rooms: Room, weights: Float[Array, "bins"], problem: FitProblem, grid: SpectrumGrid
) -> Float[jax.Array, "rooms"]:
    def compute_cost(room: Room) -> jax.Array:
        return jnp.sum(compute_residuals(room, weights, problem, grid) ** 2)

    return jax.lax.map(compute_cost, rooms, batch_size=ROOMS_PER_CHUNK)
