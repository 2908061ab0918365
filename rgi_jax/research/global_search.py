"""A large-neighbourhood search for a `Room`: replace some surfaces, refine, and keep the best.

A repeated search scans the residual of the other surfaces, which uncovers weak echoes.
"""

from functools import partial
from itertools import cycle, islice

import jax
import numpy as np

from rgi_jax.geometry import CEILING, FLOOR, Room, compute_first_order_images
from rgi_jax.research.beam_search import CANDIDATE_COUNT, remove_surfaces, search_rooms
from rgi_jax.research.candidates import MatchedFilter
from rgi_jax.research.parameters import MICROPHONE_Z
from rgi_jax.research.refinement import refine_room
from rgi_jax.research.waveform_model import FitProblem, SpectrumGrid
from rgi_jax.simulation import render, trace

# The surfaces that a round replaces: all, then the pairs. The floor and the ceiling count as one,
# because a horizontal array cannot tell their echoes apart.
ALL_SURFACES, HORIZONTAL = tuple(range(6)), (FLOOR, CEILING)
SURFACE_GROUPS = (
    ALL_SURFACES, (*HORIZONTAL, 2), (1, 3), (0, 2), (*HORIZONTAL, 0), (1, 2),
    ALL_SURFACES, (*HORIZONTAL, 3), (0, 1), (2, 3), (*HORIZONTAL, 1), (0, 3), HORIZONTAL,
)  # fmt: skip
# Successive rounds cycle through these, so that a repeated group gives other hypotheses. The
# lengths of the three cycles are coprime. A wide band discriminates better, and a narrow one
# tolerates larger errors. Without low frequencies, unmodelled orders do not bias the ranking.
RANKING_BANDS_HZ = ((1.0, 700.0), (200.0, 1200.0), (1.0, 350.0), (200.0, 700.0))
HEIGHT_OFFSETS = (0.0, 0.12, -0.12)  # metres added to the microphone's z
COARSE_BANDWIDTHS_HZ, FINE_BANDWIDTH_HZ = (300.0, 600.0), 1200.0
STEPS_PER_STAGE = 8
MAX_ROUNDS, MAX_STALLED_ROUNDS = 60, 20
MIN_IMPROVEMENT = 0.02  # a round that lowers the residual by a smaller fraction counts as stalled
MIN_WALL_CHANGE = 0.08  # metres; a hypothesis this near to an earlier one has the same minimum


def find_room(
    rirs: np.ndarray,
    fs: float,
    initial: Room,
    problem: FitProblem,
    grid: SpectrumGrid,
    fixed: tuple[str, ...],
    radius: float,
    tolerance: float,
) -> Room:
    """Return the best room within `radius` of `initial`, whose absorption must be broadband.

    The search stops at a relative residual below `tolerance`, or when it has stalled.
    """
    elements, speed_of_sound = np.asarray(problem.elements), float(problem.speed_of_sound)
    build_filter = partial(MatchedFilter, fs=fs, elements=elements, speed_of_sound=speed_of_sound)
    direct_filter = build_filter(rirs)
    scan_height = not {"microphone", MICROPHONE_Z} & set(fixed)
    if "microphone" not in fixed:
        microphone = direct_filter.locate_microphone(initial.microphone, radius, scan_height)
        initial = initial._replace(microphone=microphone)
    rirs = rirs / direct_filter.estimate_gains(initial.microphone)
    # Near walls first, since their higher orders overlap the first-order echoes of far walls.
    ranges = np.linalg.norm(compute_first_order_images(initial), axis=1)

    def replace_surfaces(room: Room, surfaces: tuple[int, ...], band_hz: tuple) -> Room:
        remainder = remove_surfaces(room, surfaces)
        residual = rirs - np.asarray(_simulate_rirs(remainder, problem, fs, rirs.shape[1], grid))
        find_candidates = partial(
            build_filter(residual).find_wall_candidates,
            initial._replace(microphone=room.microphone),
            radius=radius,
            scan_tilt="tilts" not in fixed,
            count=CANDIDATE_COUNT,
        )
        candidates = {i: find_candidates(i) for i in sorted(surfaces, key=ranges.__getitem__)}
        weights = grid.build_lowpass(band_hz[1]) - grid.build_lowpass(band_hz[0])
        return search_rooms(room, candidates, problem, grid, weights)

    def refine_hypothesis(room: Room) -> tuple[Room, float]:
        if "absorption" in fixed:
            room = room._replace(absorption=initial.absorption)
        # In a narrow band the microphone's height drifts to compensate for wrong walls.
        for bandwidth_hz in COARSE_BANDWIDTHS_HZ:
            coarse_fixed = (*fixed, MICROPHONE_Z)
            room, _ = refine_room(room, problem, grid, coarse_fixed, bandwidth_hz, STEPS_PER_STAGE)
        return refine_room(room, problem, grid, fixed, FINE_BANDWIDTH_HZ, STEPS_PER_STAGE)

    best, best_residual, stalled_rounds = initial, np.inf, 0
    visited = np.full((1, 6), np.inf)
    schedule = zip(*map(cycle, (SURFACE_GROUPS, RANKING_BANDS_HZ, HEIGHT_OFFSETS)), strict=True)
    for surfaces, band_hz, height_offset in islice(schedule, MAX_ROUNDS):
        room = best
        if FLOOR in surfaces:
            offset = np.array([0, 0, height_offset * scan_height])
            room = room._replace(microphone=initial.microphone + offset)
        rooms = replace_surfaces(room, surfaces, band_hz)
        changes = np.abs(rooms.distances[:, None] - visited).max(axis=-1).min(axis=-1)
        hypothesis = rooms.take(np.argmax(changes > MIN_WALL_CHANGE))
        room, residual = refine_hypothesis(hypothesis)
        visited = np.vstack([visited, hypothesis.distances, room.distances])
        has_improved = residual < (1 - MIN_IMPROVEMENT) * best_residual
        stalled_rounds = 0 if has_improved else stalled_rounds + 1
        if residual < best_residual:
            best, best_residual = room, residual
        if best_residual < tolerance or stalled_rounds == MAX_STALLED_ROUNDS:
            break
    return best


@partial(jax.jit, static_argnames=("fs", "sample_count", "grid"))
def _simulate_rirs(
    room: Room, problem: FitProblem, fs: float, sample_count: int, grid: SpectrumGrid
) -> jax.Array:
    """Like `simulate`, without rejecting the invalid rooms that a search can visit."""
    images = trace(room, problem.elements, grid.order)
    return render(images, problem.elements, fs, sample_count, speed_of_sound=problem.speed_of_sound)
