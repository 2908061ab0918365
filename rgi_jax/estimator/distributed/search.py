"""The search for a rectangular room in the delays of a distributed array."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp, softmax

from rgi_jax.estimator.constraints import Constraints
from rgi_jax.estimator.distributed.box import (
    ABSENT_DISTANCE,
    BOUNCES,
    ORDERS,
    WALL_AXES,
    WALL_SHIFTS,
    WALL_SIGNS,
    Box,
    compute_deviations,
    compute_path_scores,
    compute_rays,
    compute_scale_std,
    match_paths,
    measure_scale_error,
    refine_box,
    rotate_points,
)
from rgi_jax.estimator.distributed.evidence import PEAK_COUNT, Evidence, OddsTable, build_odds_table
from rgi_jax.estimator.tuning import DISTRIBUTED_TUNING as TUNING
from rgi_jax.signal.preprocessing.layout import DISTRIBUTED_POSITION_STD

SCAN_DISTANCES = np.append(np.arange(0.05, 8, 0.015), ABSENT_DISTANCE).astype(np.float32)
YAWS = np.radians(np.arange(-45, 45, 1.5))
TILTS = np.radians(np.append(0, np.outer([1, -1], np.arange(1, 21))))  # of one wall from square
SOURCE_HEIGHTS = np.arange(-2.2, 2.2, 0.04)
YAW_COUNT, VERTICAL_COUNT = 4, 5  # of the starts, each of which is combined with each
MAX_HYPOTHESES, MAX_SEARCHES = 4, 4
SWEEP_TABLES = (0, 1, 1, 2)  # from coarse to fine


class Problem(NamedTuple):
    """The evidence, its tables from coarse to fine, the listed elements and the constraints."""

    evidence: Evidence
    tables: list[OddsTable]
    listed: Float[np.ndarray, "elements 3"]
    constraints: Constraints


class Boxes(NamedTuple):
    """The hypotheses, the best first.

    Attributes:
        weights: Their posterior probabilities.
        marginals: Each wall's probability at `TILTS` and `SCAN_DISTANCES`, given the others.
        stds: Of the best one's yaw and walls.
        supports: The log likelihood ratio of each of its walls' first-order echoes.
    """

    boxes: list[Box]
    weights: Float[np.ndarray, "hypotheses"]
    marginals: Float[np.ndarray, "hypotheses 6 tilts distances"]
    stds: Float[np.ndarray, "7"]
    supports: Float[np.ndarray, "6"]


def create_problem(evidence: Evidence, listed: np.ndarray, constraints: Constraints) -> Problem:
    """Tabulate the evidence at each of the search's widths."""
    tables = [build_odds_table(evidence, std) for std in TUNING.delay_stds]
    return Problem(evidence, tables, listed, constraints)


def search_boxes(problem: Problem, sources: Float[np.ndarray, "positions 3"]) -> Boxes:
    """Return the hypotheses, given the wavefronts' `sources`.

    If the elements come out clearly larger or smaller than listed, as with a wrong sample rate,
    their prior holds them back. The search is then repeated at the fitted size.
    """
    for _ in range(MAX_SEARCHES):
        hypotheses = _search_at_listed_size(problem, sources)
        error = measure_scale_error(hypotheses.boxes[0], problem.listed)
        if abs(error) < 2 * compute_scale_std(problem.listed):
            break
        problem, sources = (
            problem._replace(listed=problem.listed * (1 + error)),
            sources * (1 + error),
        )
    return hypotheses


def _search_at_listed_size(problem: Problem, sources: Float[np.ndarray, "positions 3"]) -> Boxes:
    """Search from several yaws and pairs of floor and ceiling."""
    evidence, distances = problem.evidence, np.full(6, ABSENT_DISTANCE)
    start = _fit_offsets(Box(0.0, distances, sources, problem.listed, sources[:, 0]), evidence)
    verticals = _list_vertical_starts(problem, start)
    candidates = [
        _run_sweeps(problem, _rotate_box(box, yaw))
        for yaw in _list_yaws(problem, verticals[0])
        for box in verticals
    ]
    candidates.sort(key=partial(_score_box, problem), reverse=True)
    candidates += [
        _run_sweeps(problem, _update_source_heights(problem, box)) for box in candidates[:2]
    ]
    candidates.sort(key=partial(_score_box, problem), reverse=True)
    boxes: list[Box] = []
    for box in candidates:
        if not any(_is_same_wall(box, other).all() for other in boxes):
            boxes.append(box)
    weights = softmax([_score_box(problem, box) / TUNING.temperature for box in boxes])
    # The mass of the omitted hypotheses is left unassigned, so it lowers every probability.
    weights = weights[weights > 1e-3][:MAX_HYPOTHESES]
    boxes = boxes[: len(weights)]
    marginals = [[_compute_marginal(problem, box, wall) for wall in range(6)] for box in boxes]
    _, stds = refine_box(boxes[0], evidence, problem.listed, problem.tables[-1], 3)
    echoes = match_paths(boxes[0], evidence, problem.tables[1], ORDERS == 1).scores.sum(axis=0)
    return Boxes(boxes, weights, np.array(marginals), stds, echoes @ BOUNCES[ORDERS == 1])


def _is_same_wall(box: Box, other: Box) -> np.ndarray:
    """Return whether each wall of `box` is within half the tolerances of `other`'s."""
    is_parallel = (abs(box.yaw - other.yaw) < np.radians(1.5)) | (WALL_AXES == 2)
    return is_parallel & (np.abs(box.distances - other.distances) < 0.04)


def _fit_offsets(box: Box, evidence: Evidence) -> Box:
    _, direct = compute_rays(box, evidence, slice(0))
    sums = np.bincount(evidence.positions, evidence.arrivals - np.linalg.norm(direct[:, 0], axis=1))
    return box._replace(
        offsets=sums / np.bincount(evidence.positions) * (not evidence.offset_weight)
    )


def _rotate_box(box: Box, yaw: float) -> Box:
    sources, elements = (rotate_points(p, box.yaw - yaw) for p in (box.sources, box.elements))
    return box._replace(yaw=yaw, sources=sources, elements=elements)


def _compute_log_prior(
    problem: Problem, box: Box, distances: Float[np.ndarray, "*batch 6"]
) -> Float[np.ndarray, "*batch"] | float:
    """Penalise violated constraints, walls that cut off a transducer, and a low room."""
    ranges, floor, ceiling = (
        np.asarray(problem.constraints.ranges),
        distances[..., 4],
        distances[..., 5],
    )
    heights = np.stack([floor + ceiling, floor + box.sources[0, 2]], axis=-1)
    values = np.concatenate([distances, heights], axis=-1)
    points = np.vstack([box.sources, box.elements])
    others = [
        (points[:, WALL_AXES] * WALL_SIGNS).max(axis=0) - distances,
        (problem.constraints.nearer * (floor - ceiling))[..., None],
        TUNING.min_height - heights[..., :1],
    ]
    excess = np.concatenate([ranges[:, 0] - values, values - ranges[:, 1], *others], axis=-1)
    decay = (
        np.where(distances > SCAN_DISTANCES[-2] + 1, SCAN_DISTANCES[-2] / 2, distances)
        / TUNING.distance_scale
    )
    penalties = (excess.clip(0) / DISTRIBUTED_POSITION_STD) ** 2 / 2
    return -penalties.sum(axis=-1) - TUNING.temperature * decay.sum(axis=-1)


def _score_box(problem: Problem, box: Box) -> float:
    late, misplacement = compute_deviations(box, problem.evidence, problem.listed)
    echoes = match_paths(box, problem.evidence, problem.tables[-1], ORDERS > 0).scores.sum()
    prior = _compute_log_prior(problem, box, box.distances) - (misplacement**2).sum() / 2
    prior -= ((box.offsets * problem.evidence.offset_weight) ** 2).sum() / 2
    return float(echoes + prior - 2.5 * np.log1p(late**2 / 4).sum())


def _scan_paths(
    box: Box, evidence: Evidence, wall: int, paths: np.ndarray, distances: np.ndarray
) -> Float[np.ndarray, "distances channels paths"]:
    """Return the delays of `paths` with `wall` at each of `distances`."""
    rays, direct = compute_rays(
        box._replace(distances=box.distances * (np.arange(6) != wall)), evidence, paths
    )
    rays, axis = rays.astype(np.float32), WALL_AXES[wall]
    along = rays[..., axis] + distances[:, None, None] * WALL_SHIFTS[wall, paths, axis].astype("f4")
    across = (rays**2).sum(axis=-1) - rays[..., axis] ** 2
    return np.sqrt(along**2 + across) - np.linalg.norm(direct, axis=-1).astype(np.float32)


def _scan_wall(
    problem: Problem, box: Box, wall: int, table_index: int, order: int, tilts: Iterable[float] = ()
) -> np.ndarray:
    """Return the log posterior of each of `SCAN_DISTANCES`, from peaks that other paths leave.

    With `tilts`, it has a further row for each, from the paths that meet no other side wall.
    """
    evidence, table = problem.evidence, problem.tables[table_index]
    is_involved = BOUNCES[:, wall] > 0
    others = match_paths(box, evidence, table, ~is_involved & (order >= ORDERS))
    unclaimed, rows = (
        np.ones((len(others.peaks), PEAK_COUNT), "f4"),
        np.arange(len(others.peaks))[:, None],
    )
    np.minimum.at(unclaimed, (rows, others.peaks), 1 - others.probabilities)
    paths = is_involved & (order >= ORDERS)
    is_single_side = BOUNCES[:, :4].sum(axis=1) == 1
    variants = [
        (box, paths),
        *((_rotate_box(box, box.yaw + tilt), paths & is_single_side) for tilt in tilts),
    ]
    distances = np.where(np.arange(6) == wall, SCAN_DISTANCES[:, None], box.distances)
    scores = []
    for variant, selected in variants:
        peaks, ratios = table.look_up(
            _scan_paths(variant, evidence, wall, selected, SCAN_DISTANCES)
        )
        ratios = np.minimum(ratios, 1 + ratios * unclaimed.take(peaks + PEAK_COUNT * rows) ** 2)
        scores.append(compute_path_scores(ratios, ORDERS[selected]).sum(axis=(1, 2)))
    return np.array(scores) + _compute_log_prior(problem, box, distances)


def _compute_marginal(
    problem: Problem, box: Box, wall: int
) -> Float[np.ndarray, "tilts distances"]:
    """Return the tempered posterior of one wall, which may be absent or, if upright, skewed."""
    can_tilt = wall < 4 and not problem.constraints.is_rectangular
    logits = (
        _scan_wall(problem, box, wall, 1, 3, TILTS[1:] if can_tilt else ()) / TUNING.temperature
    )
    logits[0, -1] += np.log(len(SCAN_DISTANCES)) / 2
    logits[1:] += np.log(TUNING.skew_probability / len(TILTS))
    return np.pad(softmax(logits), ((0, len(TILTS) - len(logits)), (0, 0)))


def _list_yaws(problem: Problem, box: Box) -> list[float]:
    """Return the yaws at which four side walls have the best echoes of up to two reflections."""
    allowed = YAWS[np.abs(YAWS) <= problem.constraints.max_tilt + 1e-6]
    scores = np.array(
        [
            sum(
                logsumexp(_scan_wall(problem, _rotate_box(box, yaw), wall, 0, 2))
                for wall in range(4)
            )
            for yaw in allowed
        ]
    )
    yaws: list[float] = []
    while len(yaws) < YAW_COUNT and np.isfinite(scores).any():
        yaws.append(allowed[scores.argmax()])
        scores[np.abs(allowed - yaws[-1]) < np.radians(2)] = -np.inf
    return yaws


def _list_vertical_starts(problem: Problem, box: Box) -> list[Box]:
    """Return the best pairs of floor and ceiling, each with its sources' heights.

    Elements at similar heights hardly measure a source's height, so it is scanned with the pair.
    """
    evidence, distances = problem.evidence, SCAN_DISTANCES[:-1:2]
    membership = np.eye(len(box.sources), dtype="f4")[evidence.positions]
    lifted, scores = [], []
    for height in SOURCE_HEIGHTS:
        moved = _fit_level_sources(box, evidence, height)
        late, _ = compute_deviations(moved, evidence, problem.listed)
        direct = -((late * TUNING.arrival / DISTRIBUTED_POSITION_STD) ** 2) / 4 @ membership
        echoes = []
        for wall in (4, 5):
            delays = _scan_paths(moved, evidence, wall, (BOUNCES[:, wall] == ORDERS), distances)
            ratios = problem.tables[0].look_up(delays)[1]
            is_outside = distances[:, None] < WALL_SIGNS[wall] * height + 0.1
            echoes.append(
                compute_path_scores(ratios, np.ones(1, int))[..., 0] @ membership
                + direct / 2
                - 1e3 * is_outside
            )
        lifted.append(moved.sources)
        scores.append(echoes)
    floors, ceilings = np.swapaxes(scores, 0, 1).astype(np.float32)
    totals = np.zeros((len(distances), len(distances)))
    for floor, ceiling in zip(floors.T, ceilings.T, strict=True):
        rows = np.argsort(-(floor.max(axis=0) + ceiling.max(axis=0)))[: len(SOURCE_HEIGHTS) // 3]
        totals += (floor.T[rows, :, None] + ceiling.T[rows, None]).max(axis=0)
    pairs = np.tile(box.distances, (*totals.shape, 1))
    pairs[..., 4], pairs[..., 5] = distances[:, None], distances
    priors = _compute_log_prior(problem, box._replace(sources=0 * box.sources), pairs)
    totals += priors - np.max(priors)
    starts = []
    for _ in range(VERTICAL_COUNT):
        floor, ceiling = np.unravel_index(totals.argmax(), totals.shape)
        rows = (floors[:, floor] + ceilings[:, ceiling]).argmax(axis=0)
        sources = np.array(lifted)[rows, np.arange(len(rows))]
        starts.append(
            _fit_offsets(box._replace(distances=pairs[floor, ceiling], sources=sources), evidence)
        )
        totals[max(floor - 3, 0) : floor + 4, max(ceiling - 3, 0) : ceiling + 4] = -np.inf
    return starts


def _fit_level_sources(box: Box, evidence: Evidence, height: float) -> Box:
    """Return `box` with its sources at `height`, and their x and y fitted to the arrivals."""
    sources = np.column_stack([box.sources[:, :2], np.full(len(box.sources), height)])
    membership = np.eye(len(sources))[evidence.positions]
    # A large ridge fixes a known offset. A small one keeps a source on its side of a pair.
    ridge = np.diag([0.03, 0.03, 1e6 * bool(evidence.offset_weight)])
    for _ in range(6):
        rays = sources[evidence.positions] - box.elements[evidence.elements]
        distances = np.linalg.norm(rays, axis=1)
        rows = np.column_stack([rays[:, :2] / distances[:, None], np.ones(len(rays))])
        normal = np.einsum("cp,ci,cj->pij", membership, rows, rows) + ridge
        gradient = membership.T @ (rows * (evidence.arrivals - distances)[:, None])
        sources[:, :2] += np.linalg.solve(normal, gradient[..., None])[:, :2, 0].clip(-0.4, 0.4)
    return _fit_offsets(box._replace(sources=sources), evidence)


def _update_source_heights(problem: Problem, box: Box) -> Box:
    """Move each source to the height at which all six walls explain its channels best."""
    evidence = problem.evidence
    candidates = [box, *(_fit_level_sources(box, evidence, height) for height in SOURCE_HEIGHTS)]
    scores = []
    for moved in candidates:
        late, _ = compute_deviations(moved, evidence, problem.listed)
        echoes = match_paths(moved, evidence, problem.tables[0], ORDERS < 3).scores.sum(axis=1)
        direct = (late * TUNING.arrival / DISTRIBUTED_POSITION_STD) ** 2 / 4
        scores.append(np.bincount(evidence.positions, echoes - direct))
    sources = [candidates[row].sources[i] for i, row in enumerate(np.argmax(scores, axis=0))]
    return _fit_offsets(box._replace(sources=np.array(sources)), evidence)


def _run_sweeps(problem: Problem, box: Box) -> Box:
    """Alternate between choosing each wall and refining everything, with ever finer tables."""
    for sweep, table_index in enumerate(SWEEP_TABLES):
        for wall in range(6 if sweep else 4):
            scores = _scan_wall(problem, box, wall, min(table_index, 1), 2)
            distance = SCAN_DISTANCES[scores.argmax()]
            box = box._replace(distances=np.where(np.arange(6) == wall, distance, box.distances))
        for _ in range(3):
            box, _ = refine_box(
                box, problem.evidence, problem.listed, problem.tables[table_index], 2
            )
    return box
