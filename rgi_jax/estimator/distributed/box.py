"""A rectangular room with its sources and elements: its echoes, likelihood and refinement."""

from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from rgi_jax.estimator.distributed.evidence import PEAK_COUNT, Evidence, OddsTable
from rgi_jax.estimator.tuning import DISTRIBUTED_TUNING as TUNING
from rgi_jax.signal.preprocessing.layout import DISTRIBUTED_POSITION_STD

# An image's index along each axis counts its reflections, and is positive beyond the upper wall.
IMAGES = np.array([row for row in product(range(-3, 4), repeat=3) if 0 < np.abs(row).sum() <= 3])
ORDERS = np.abs(IMAGES).sum(axis=1)
WALL_AXES, WALL_SIGNS = np.array([1, 0, 1, 0, 2, 2]), np.array([-1, 1, 1, -1, -1, 1])
_OUTWARD = IMAGES[:, WALL_AXES] * WALL_SIGNS
BOUNCES = (np.abs(_OUTWARD) + (_OUTWARD > 0)) // 2  # of each path at each wall
# An image is `SOURCE_SIGNS * source + distances @ WALL_SHIFTS`.
SOURCE_SIGNS = 1.0 - 2 * (IMAGES % 2)
WALL_SHIFTS = (
    2.0 * (BOUNCES * np.sign(IMAGES[:, WALL_AXES])).T[..., None] * np.eye(3)[WALL_AXES, None]
)
DETECTIONS = np.array([1, *TUNING.detections], np.float32)
ABSENT_DISTANCE = 25.0  # metres, beyond the range of any echo


class Box(NamedTuple):
    """One hypothesis, along the room's own axes, which are turned by `yaw` radians.

    Attributes:
        distances: Of the walls in the order of `WALL_NAMES`.
        sources, elements: Their fitted positions.
        offsets: The arrival at a distance of zero, for each source.
    """

    yaw: float
    distances: Float[np.ndarray, "6"]
    sources: Float[np.ndarray, "positions 3"]
    elements: Float[np.ndarray, "elements 3"]
    offsets: Float[np.ndarray, "positions"]


class Matches(NamedTuple):
    """Each path's peak and log likelihood ratio. A peak counts only for its likeliest path."""

    peaks: Int[np.ndarray, "channels paths"]
    scores: Float[np.ndarray, "channels paths"]
    probabilities: Float[np.ndarray, "channels paths"]


def rotate_points(points: Float[np.ndarray, "points 3"], angle: float) -> np.ndarray:
    """Rotate `points` anticlockwise about z."""
    cosine, sine = np.cos(angle), np.sin(angle)
    return points @ np.array([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]])


def compute_scale_std(elements: np.ndarray) -> float:
    """Return the relative error of the array's size that its listed positions' errors cause."""
    return DISTRIBUTED_POSITION_STD / float(np.linalg.norm(elements - elements.mean(axis=0)))


def measure_scale_error(box: Box, listed: Float[np.ndarray, "elements 3"]) -> float:
    """Return the fitted elements' size over that of the `listed` ones, minus 1."""
    centred = listed - listed.mean(axis=0)
    return float((centred * rotate_points(box.elements, box.yaw)).sum() / (centred**2).sum() - 1)


def compute_rays(
    box: Box, evidence: Evidence, paths: Bool[np.ndarray, "all"] | slice = slice(None)
) -> tuple[Float[np.ndarray, "channels paths 3"], Float[np.ndarray, "channels 1 3"]]:
    """Return the vectors from each channel's element to its images, and to its source."""
    sources, elements = box.sources[evidence.positions, None], box.elements[evidence.elements, None]
    shifts = np.tensordot(box.distances, WALL_SHIFTS[:, paths], 1)
    return SOURCE_SIGNS[paths] * sources + shifts - elements, sources - elements


def compute_path_scores(ratios: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """Return the log likelihood ratios of paths that may also be blocked."""
    return np.log1p(DETECTIONS[orders] * (ratios - 1))


def match_paths(
    box: Box, evidence: Evidence, table: OddsTable, paths: Bool[np.ndarray, "all"]
) -> Matches:
    """Look up the selected `paths` in every channel."""
    rays, direct = compute_rays(box, evidence, paths)
    peaks, ratios = table.look_up(np.linalg.norm(rays, axis=-1) - np.linalg.norm(direct, axis=-1))
    scores, rows = compute_path_scores(ratios, ORDERS[paths]), np.arange(len(peaks))[:, None]
    claims = scores - 1e-6 * np.arange(scores.shape[1])
    best = np.zeros((len(peaks), PEAK_COUNT))
    np.maximum.at(best, (rows, peaks), claims)
    scores = np.where(claims < best[rows, peaks], np.minimum(scores, 0), scores)
    probabilities = (1 - (1 - DETECTIONS[ORDERS[paths]]) * np.exp(-scores)) * (scores > 0)
    return Matches(peaks, scores, probabilities * (peaks > 0))


def compute_deviations(
    box: Box, evidence: Evidence, listed: Float[np.ndarray, "elements 3"]
) -> tuple[Float[np.ndarray, "channels"], Float[np.ndarray, "elements 3"]]:
    """Return the errors of the direct arrivals and of the listed elements, in their deviations."""
    distances = np.linalg.norm(
        box.sources[evidence.positions] - box.elements[evidence.elements], axis=1
    )
    late = distances + box.offsets[evidence.positions] - evidence.arrivals
    misplacement = box.elements - rotate_points(listed, -box.yaw)
    return late / TUNING.arrival, misplacement / DISTRIBUTED_POSITION_STD


def refine_box(
    box: Box, evidence: Evidence, listed: np.ndarray, table: OddsTable, order: int
) -> tuple[Box, Float[np.ndarray, "7"]]:
    """Take one step of expectation-maximisation; return the deviations of the yaw and the walls."""
    paths = order >= ORDERS
    matches = match_paths(box, evidence, table, paths)
    rays, direct = compute_rays(box, evidence, paths)
    lengths, distances = np.linalg.norm(rays, axis=-1), np.linalg.norm(direct[:, 0], axis=-1)
    toward, channels, columns = (
        direct[:, 0] / distances[:, None],
        *np.nonzero(matches.probabilities),
    )
    units = rays[channels, columns] / lengths[channels, columns, None]
    errors = lengths - distances[:, None] - np.take_along_axis(evidence.delays, matches.peaks, 1)
    weights = np.sqrt(matches.probabilities[channels, columns]) / table.delay_std
    late, misplacement = compute_deviations(box, evidence, listed)

    # The parameters are the yaw, the walls, the sources, the elements and the offsets.
    starts = np.cumsum([0, 1, 6, box.sources.size, box.elements.size, len(box.offsets)])
    indices = np.column_stack(
        [
            np.tile(1 + np.arange(6), (len(distances), 1)),
            starts[2] + 3 * evidence.positions[:, None] + np.arange(3),
            starts[3] + 3 * evidence.elements[:, None] + np.arange(3),
            starts[4] + evidence.positions,
        ]
    )
    echo_rows = [
        (WALL_SHIFTS[:, paths][:, columns] * units).sum(axis=-1).T,
        SOURCE_SIGNS[paths][columns] * units - toward[channels],
        toward[channels] - units,
        0 * weights,
    ]
    direct_rows = [np.zeros((len(toward), 6)), toward, -toward, np.ones(len(toward))]
    robustness = 1 / np.sqrt(1 + late**2 / 4)
    values = np.vstack(
        [
            np.column_stack(echo_rows) * weights[:, None],
            np.column_stack(direct_rows) * (robustness / TUNING.arrival)[:, None],
        ]
    )
    pointers = indices.shape[1] * np.arange(len(values) + 1)
    jacobian = sparse.csr_array(
        (values.ravel(), np.vstack([indices[channels], indices]).ravel(), pointers),
        (len(values), starts[-1]),
    )
    prior = np.eye(box.elements.size, starts[-1], starts[3])
    prior[:, 0] = np.cross([0, 0, 1], rotate_points(listed, -box.yaw)).ravel()
    timing = np.eye(len(box.offsets), starts[-1], starts[4]) * evidence.offset_weight
    prior = np.vstack([prior / DISTRIBUTED_POSITION_STD, timing])
    deviations = np.append(misplacement, box.offsets * evidence.offset_weight)
    normal = (jacobian.T @ jacobian).toarray() + prior.T @ prior
    covariance = np.linalg.inv(normal + np.eye(len(normal)) / TUNING.step_length**2)
    residuals = np.append(errors[channels, columns] * weights, late * robustness)
    steps = np.split(-covariance @ (jacobian.T @ residuals + prior.T @ deviations), starts[1:-1])
    yaw, walls, sources, elements, offsets = steps
    refined = Box(
        box.yaw + yaw[0],
        box.distances + walls,
        box.sources + sources.reshape(-1, 3),
        box.elements + elements.reshape(-1, 3),
        box.offsets + offsets,
    )
    return refined, np.sqrt(np.diag(covariance)[:7])
