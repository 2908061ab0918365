"""The estimate of an array that is spread over a room, in the form that every method gives."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.estimator.distributed.box import (
    ABSENT_DISTANCE,
    WALL_AXES,
    Box,
    compute_scale_std,
    measure_scale_error,
    rotate_points,
)
from rgi_jax.estimator.distributed.evidence import gather_channel_evidence
from rgi_jax.estimator.distributed.search import (
    SCAN_DISTANCES,
    TILTS,
    Boxes,
    Problem,
    create_problem,
    search_boxes,
)
from rgi_jax.estimator.grid import GRID_EDGES
from rgi_jax.estimator.paths import SEQUENCES
from rgi_jax.estimator.refinement import Fit
from rgi_jax.estimator.solution import Posterior, Solution
from rgi_jax.geometry import WALL_NAMES, AnyArray, Room
from rgi_jax.geometry.image_sources import trace_paths
from rgi_jax.geometry.rooms import normals_to_tilts
from rgi_jax.geometry.scene import EXTENT_WALLS, SLOT_COUNT, SLOT_DIRECTIONS, Scene
from rgi_jax.inference.estimation import Estimate, build_constraints
from rgi_jax.inference.user_constraints import UserConstraints
from rgi_jax.measurement import MIN_CHANNELS
from rgi_jax.results.types import RELIABLE_DEGREES, RELIABLE_METRES
from rgi_jax.signal.observation import Observation, describe_setup
from rgi_jax.signal.peaks import FEATURE_COUNT, Peaks
from rgi_jax.signal.preprocessing.layout import (
    DISTRIBUTED_POSITION_STD,
    MIN_DISTRIBUTED_EXTENTS,
    compute_layout,
    compute_separations,
    validate_elements,
)
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

MIN_PAIR_POSITIONS, MIN_PAIR_SEPARATION = 4, 1.0  # the second in metres
CLOSING_MARGIN = 1.0  # metres from the outermost transducer to a wall that returns no echo
MIN_ECHO_RATIO = 2.0  # the geometric mean over the channels of a listed echo's likelihood ratio
WALL_SEQUENCES = SEQUENCES[SEQUENCES.max(axis=1) < 6]


def is_timed_pair(array: object, position_count: int, latency: object) -> bool:
    """Return whether two or three loudspeakers have the positions and timing that they need."""
    if not isinstance(array, AnyArray) or latency is None or position_count < MIN_PAIR_POSITIONS:
        return False
    if not (is_concrete(array) and 2 <= array.channels < MIN_CHANNELS):
        return False
    return bool(
        compute_separations(validate_elements(array, array.channels)).max() >= MIN_PAIR_SEPARATION
    )


def is_spread_over_room(elements: np.ndarray) -> bool:
    """Return whether the elements surround a floor area, unlike those of one large panel."""
    level = compute_layout(elements * [1, 1, 0])
    width = np.ptp(level.elements @ level.axes[1])
    return compute_layout(elements).is_distributed and bool(width >= MIN_DISTRIBUTED_EXTENTS[1])


def estimate_distributed_room(
    recordings: Sequence[PreprocessedRecording], array: AnyArray, constraints: UserConstraints
) -> Estimate:
    """Find six walls from the delays that each element measures."""
    problem = create_problem(
        gather_channel_evidence(recordings),
        np.asarray(array.elements, float),
        build_constraints(recordings, constraints, 0.0),
    )
    sources = np.array([item.direct.arrival * item.direct.direction for item in recordings])
    hypotheses = search_boxes(problem, sources)
    scenes = jax.tree.map(
        lambda *leaves: np.stack(leaves),
        *map(partial(_create_scene, problem.listed), hypotheses.boxes, hypotheses.marginals),
    )
    scene = jax.tree.map(lambda leaf: leaf[0], scenes)
    observations, paths, images = _list_echoes(problem, hypotheses.boxes[0], scene, recordings)
    marginals = np.tensordot(hypotheses.weights, hypotheses.marginals.sum(axis=2), 1)
    edges = np.append(GRID_EDGES[:-1], np.inf)
    # A constraint can rule out a wall's absence, although no echo confirms the wall.
    is_confirmed = (hypotheses.supports > 0) | ~np.array([*map(constraints.is_given, WALL_NAMES)])
    posterior = Posterior(
        scene=scene,
        probabilities=_compute_probabilities(hypotheses, scenes),
        detection_probabilities=(1 - marginals[:, -1]) * is_confirmed,
        marginals=np.array([_compute_grid_masses(row, edges) for row in marginals]),
        peak_probabilities=(paths >= 0)[..., None] * np.array([1.0, 0, 0]),
        moved_probabilities=np.zeros(len(recordings)),
        misoriented_probability=np.zeros(()),
        alternatives=scenes,
        weights=hypotheses.weights,
    )
    stds = np.column_stack(
        [np.full((SLOT_COUNT, 2), hypotheses.stds[0]), hypotheses.stds[1 + SLOT_DIRECTIONS]]
    )
    fit = Fit(
        scene,
        stds,
        np.asarray(compute_scale_std(problem.listed)),
        np.array(DISTRIBUTED_POSITION_STD),
    )
    solution = Solution(fit, scene.normals, scene.sources, paths, images)
    return Estimate(0.0, observations, posterior, solution, None, ())


def _compute_grid_masses(masses: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the masses of the grid's cells. A wall without an echo is likelier near than far."""
    located = np.histogram(SCAN_DISTANCES[:-1], edges, weights=masses[:-1])[0]
    unlocated = -np.diff(np.exp(-edges.clip(0) / 4))
    return located + masses[-1] * unlocated


def _create_scene(listed: np.ndarray, box: Box, marginals: np.ndarray) -> Scene:
    """Return the box with each wall at its most probable tilt and distance."""
    distances, tilts = box.distances.copy(), np.zeros(6)
    extents = np.abs(np.vstack([box.sources, box.elements])).max(axis=0)[WALL_AXES]
    for wall, masses in enumerate(marginals[..., :-1]):
        row, column = np.unravel_index(masses.argmax(), masses.shape)
        is_near = np.abs(SCAN_DISTANCES[:-1] - SCAN_DISTANCES[column]) < RELIABLE_METRES
        is_parallel = np.abs(TILTS - TILTS[row]) < np.radians(RELIABLE_DEGREES)
        mode = masses * is_near * is_parallel[:, None] + 1e-300
        if row or abs(SCAN_DISTANCES[column] - distances[wall]) > RELIABLE_METRES:
            tilts[wall] = mode.sum(axis=1) @ TILTS / mode.sum()
            distances[wall] = mode.sum(axis=0) @ SCAN_DISTANCES[:-1] / mode.sum()
        if box.distances[wall] >= ABSENT_DISTANCE and mode.sum() < 0.05:
            distances[wall], tilts[wall] = extents[wall] + CLOSING_MARGIN, 0
    normals = Room(distances, box.yaw + tilts[:4], np.zeros(3), np.zeros(6)).walls.normal
    return Scene(
        np.asarray(normals)[SLOT_DIRECTIONS],
        distances[SLOT_DIRECTIONS],
        np.zeros(4, int),
        np.array([box.yaw, 0, 0]),
        np.asarray(measure_scale_error(box, listed)),
        rotate_points(box.sources, box.yaw),
    )


def _compute_probabilities(hypotheses: Boxes, scenes: Scene) -> np.ndarray:
    """Return the posterior mass near each wall of the first scene.

    The extents get none, since two wrong rooms can agree on one that is twice the true extent.
    """
    distances, normals = scenes.distances[0, :6], scenes.normals[0, :6]
    angles = np.pad(normals_to_tilts(normals[:4, 0] + 1j * normals[:4, 1]), (0, 2))
    offsets = scenes.rotation[:, :1, None] + TILTS - angles[:, None]
    is_parallel = np.cos(offsets) > np.cos(np.radians(RELIABLE_DEGREES))
    is_parallel |= (WALL_AXES == 2)[:, None]
    is_near = np.abs(SCAN_DISTANCES - distances[:, None]) < RELIABLE_METRES
    masses = (hypotheses.marginals * is_parallel[..., None] * is_near[:, None]).sum(axis=(2, 3))
    return np.pad(hypotheses.weights @ masses, (0, SLOT_COUNT + len(EXTENT_WALLS) - 6))


def _list_echoes(
    problem: Problem, box: Box, scene: Scene, recordings: Sequence[PreprocessedRecording]
) -> tuple[Observation, np.ndarray, np.ndarray]:
    """Return the scene's paths that most channels confirm, as peaks, rows and image sources."""
    evidence, elements = problem.evidence, rotate_points(box.elements, box.yaw)
    tilts = normals_to_tilts(scene.normals[:4, 0] + 1j * scene.normals[:4, 1])
    rooms = Room(scene.distances[:6], tilts, scene.sources, np.zeros(6))
    images, margins = map(np.asarray, trace_paths(rooms.polygon, np.zeros(3), WALL_SEQUENCES))
    images = np.concatenate([scene.sources[:, None], images], axis=1)
    lengths = np.linalg.norm(
        images[evidence.positions] - elements[evidence.elements, None], axis=-1
    )
    indices, ratios = problem.tables[1].look_up(lengths - lengths[:, :1])
    strengths = np.take_along_axis(evidence.strengths, indices, 1)
    rows = []
    for position, recording in enumerate(recordings):
        channels, ranges = evidence.positions == position, np.linalg.norm(images[position], axis=1)
        is_detected = np.log(ratios[channels] + 0.1).mean(axis=0) > np.log(MIN_ECHO_RATIO)
        is_detected &= np.append(False, margins[position] > 0)
        setup = describe_setup(recording, recording.wavelength)
        peaks = Peaks(
            ranges - ranges[0],
            images[position] / ranges[:, None] @ setup.axes.T * (setup.spreads > 0),
            np.append(1, np.median(strengths[channels, 1:], axis=0)),
            np.full(len(ranges), DISTRIBUTED_POSITION_STD),
            is_detected,
            np.zeros((len(ranges), FEATURE_COUNT)),
        )
        rows.append(
            (Observation(peaks, setup), np.where(is_detected, np.arange(len(ranges)) - 1, -1))
        )
    observations, paths = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    return observations, paths, images
