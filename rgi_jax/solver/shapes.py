"""Moves that change a room's shape: a sloping ceiling, a cut corner, and a step in a wall."""

import numpy as np
from jaxtyping import Float, Int

from rgi_jax.solver import moves
from rgi_jax.solver.likelihood import SCAN_DISTANCES
from rgi_jax.solver.moves import Proposal
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.reflectors import Plane
from rgi_jax.solver.scene import (
    CEILING,
    RIGHT_ANGLE,
    Scenes,
    compute_norm,
    dot,
    get_row_slices,
    wrap_to_right_angle,
)

SLOPES = np.arange(0.04, 0.62, 0.025)  # scanned ceiling gradients: up to 35 degrees
MIN_CUT_ANGLE = np.radians(18)  # the minimum skew of a wall across a corner
CUT_STEP = np.radians(1.2)
MIN_STEP_DEPTH, MAX_STEP_DEPTH = 0.25, 4.5  # metres: of a step
UNDETECTED_SPACING = 0.3  # metres between candidate positions of an undetected wall


def propose_ceiling_slopes(
    posterior: Posterior, scenes: Scenes, rng: np.random.Generator
) -> Proposal:
    """Propose ceilings that slope toward one wall, each at its best scanned distance."""
    sample_count = max(len(SLOPES) * 4 // len(scenes), 24)
    selected_indices = np.array(
        [rng.permutation(4 * len(SLOPES))[:sample_count] for _ in range(len(scenes))]
    )
    sloped, scores = scan_slopes(
        posterior, scenes.repeat_scenes(sample_count), selected_indices.ravel()
    )
    best = np.argsort(-scores.reshape(selected_indices.shape), axis=1)[:, : moves.SCAN_PEAK_COUNT]
    best = (best + sample_count * np.arange(len(scenes))[:, None]).ravel()
    return Proposal(sloped[best], best // sample_count)


def perturb_ceiling_slope(
    posterior: Posterior, scenes: Scenes, rng: np.random.Generator
) -> Proposal:
    """Perturb the ceiling's slope and the sources' heights, preserving first-order echoes."""
    proposed = scenes.repeat_scenes(moves.PERTURBATION_COUNT)
    before, count, anchor = (
        proposed[:],
        len(proposed),
        int(rng.integers(len(posterior.observations))),
    )
    heading = proposed.yaw[0] + RIGHT_ANGLE * rng.integers(2, size=count)
    steps = rng.normal(size=(2, count)) * np.exp(rng.uniform(-4, -1.2, count))
    proposed.slope[:] += steps[0] * np.array([np.cos(heading), np.sin(heading)])
    for index, observation in enumerate(posterior.observations):
        source = proposed.source(index)
        moves.set_source_position(
            observation,
            proposed,
            index,
            compute_norm(source),
            source[2] + steps[1] * (np.arange(count) % 2),
        )
    moved = moves.preserve_first_order_echoes(
        posterior.observations[anchor], before, proposed, anchor
    )
    return Proposal(
        moves.adjust_source_heights(posterior, before, moved, anchor),
        np.arange(count) // moves.PERTURBATION_COUNT,
    )


def enumerate_ceiling_slopes(posterior: Posterior, scene: Scenes) -> Scenes:
    """Return `scene` and its mirror image at many slopes, preserving first-order echoes."""
    selected_indices = np.arange(4 * len(SLOPES[1::3]))
    before = Scenes.concatenate(scene, moves.flip_vertically(scene)).repeat_scenes(
        len(selected_indices)
    )
    after, heading = before[:], before.yaw[0] + RIGHT_ANGLE * np.tile(selected_indices % 4, 2)
    after.slope[:] = np.tile(SLOPES[1::3][selected_indices // 4], 2) * np.array(
        [np.cos(heading), np.sin(heading)]
    )
    after.is_detected[CEILING] = 1
    return moves.adjust_source_heights(
        posterior,
        before,
        moves.preserve_first_order_echoes(posterior.observations[0], before, after, 0),
        0,
    )


def scan_slopes(
    posterior: Posterior, scenes: Scenes, selected_indices: Int[np.ndarray, "batch"]
) -> tuple[Scenes, Float[np.ndarray, "batch"]]:
    """Return each scene with one slope at its best ceiling distance, and the scan's log odds."""
    candidates, heading = scenes[:], scenes.yaw[0] + RIGHT_ANGLE * (selected_indices % 4)
    candidates.slope[:] = SLOPES[selected_indices // 4] * np.array(
        [np.cos(heading), np.sin(heading)]
    )
    candidates.is_detected[CEILING] = 1
    normals = candidates.normals[:, CEILING]
    scans = posterior.scan(
        candidates, normals, moves.select_partner_surfaces(candidates, normals, scenes.sides + 1)
    )
    scans[:, SCAN_DISTANCES < 0.3] = -np.inf
    candidates.distances[CEILING] = SCAN_DISTANCES[scans.argmax(axis=1)]
    return candidates, scans.max(axis=1)


def score_best_slope(posterior: Posterior, scene: Scenes) -> float:
    """Return the log odds of the best sloping plane, above or below, in unclaimed echoes."""
    both = Scenes.concatenate(scene, moves.flip_vertically(scene)).repeat_scenes(4 * len(SLOPES))
    return float(scan_slopes(posterior, both, np.arange(len(both)) % (4 * len(SLOPES)))[1].max())


def shift_undetected_walls(
    posterior: Posterior, scenes: Scenes, rng: np.random.Generator
) -> Proposal:
    """Perturb the distance of an undetected wall, which still affects path visibility."""
    proposed = scenes.repeat_scenes(8 * scenes.sides)
    columns = np.arange(len(proposed))
    walls = columns % scenes.sides
    proposed.distances[walls, columns] += 0.7 * rng.normal(size=len(columns))
    selected_indices = np.flatnonzero(proposed.is_detected[walls, columns] == 0)
    return Proposal(
        proposed[selected_indices], selected_indices // (8 * scenes.sides), walls[selected_indices]
    )


def find_step_faces(posterior: Posterior, scene: Scenes) -> list[Plane]:
    """Return planes parallel to the walls, in the unclaimed echoes, that may form a step.

    Such a face is short, so it may have only second-order echoes.
    """
    angles = scene.yaw[0, 0] + RIGHT_ANGLE * np.arange(4)
    normals = np.array([np.cos(angles), np.sin(angles), 0 * angles], np.float32)
    candidates = scene.repeat_scenes(4)
    scans = posterior.scan(
        candidates, normals, moves.select_partner_surfaces(candidates, normals, -1), blocked=0.8
    )
    parallel = (dot(scene.normals, normals) > 0.99)[..., None]
    gaps = np.where(parallel, SCAN_DISTANCES - scene.distances[..., None], np.inf)
    scans[(np.abs(gaps).min(axis=0) < MIN_STEP_DEPTH) | (gaps.min(axis=0) > MAX_STEP_DEPTH)] = 0
    outside = gaps.min(axis=0) > 0
    inner, outer = (
        moves.find_highest_peaks(np.where(part, scans, 0), 2) for part in (~outside, outside)
    )
    return [
        Plane(
            normals[:, side], float(SCAN_DISTANCES[index]), float(scans[side, index]), np.zeros(3)
        )
        for side in range(4)
        for index in (*inner[side], *outer[side])
    ]


def find_corner_cuts(posterior: Posterior, scene: Scenes) -> list[Plane]:
    """Return the likeliest planes across corners, in the unclaimed echoes."""
    angles = (
        scene.yaw[0, 0]
        + (
            RIGHT_ANGLE * np.arange(4)[:, None]
            + np.arange(MIN_CUT_ANGLE, RIGHT_ANGLE - MIN_CUT_ANGLE, CUT_STEP)
        ).ravel()
    )
    normals = np.array([np.cos(angles), np.sin(angles), 0 * angles], np.float32)
    candidates = scene.repeat_scenes(len(angles))
    scans = posterior.scan(
        candidates, normals, moves.select_partner_surfaces(candidates, normals, -1), blocked=0.8
    )
    extent = -(normals[:2].T @ scene.corners[..., 0]).min(axis=1, keepdims=True)
    scans[
        (extent - MIN_STEP_DEPTH < SCAN_DISTANCES) | (extent - MAX_STEP_DEPTH / 2 > SCAN_DISTANCES)
    ] = 0
    best = np.argsort(-scans.max(axis=1))[:3]
    return [
        Plane(
            normals[:, k],
            float(SCAN_DISTANCES[scans[k].argmax()]),
            float(scans[k].max()),
            np.zeros(3),
        )
        for k in best
    ]


def _is_corner_cut(scene: Scenes, plane: Plane) -> bool:
    rotation = wrap_to_right_angle(np.arctan2(plane.normal[1], plane.normal[0]) - scene.yaw[0, 0])
    return bool(plane.normal[2] == 0 and abs(rotation) > MIN_CUT_ANGLE)


def insert_plane(posterior: Posterior, scene: Scenes, plane: Plane) -> Scenes | None:
    """Return all scenes that add the vertical `plane` to `scene` as a wall, or None."""
    angle = np.arctan2(plane.normal[1], plane.normal[0])
    if _is_corner_cut(scene, plane):
        after, before = scene.angles[:, 0], np.roll(scene.angles[:, 0], 1)
        corners = np.flatnonzero((np.sin(angle - before) > 0.2) & (np.sin(after - angle) > 0.2))
        cuts = [_insert_walls(scene, corner, [angle], [plane.distance], [1]) for corner in corners]
        return Scenes.concatenate(*cuts) if cuts else None
    steps = []
    for wall in np.flatnonzero(np.cos(scene.angles[:, 0] - angle) > 0.95):
        deeper = np.sign(plane.distance - scene.distances[wall, 0])
        for first in (True, False):
            # Anticlockwise, the plan turns right to step out, and left to step in.
            joint = (
                scene.angles[wall, 0]
                - scene.skew_angles[wall, 0]
                + RIGHT_ANGLE * deeper * (1 if first else -1)
            )
            distances, is_detected = _propose_joint_walls(posterior, scene, joint)
            added = [angle, joint], [plane.distance, distances], [1, is_detected]
            ordered = added if first else [pair[::-1] for pair in added]
            steps.append(
                _insert_walls(scene.repeat_scenes(len(is_detected)), wall + (not first), *ordered)
            )
    return Scenes.concatenate(*steps) if steps else None


def _propose_joint_walls(
    posterior: Posterior, scene: Scenes, angle: float
) -> tuple[Float[np.ndarray, "joints"], Float[np.ndarray, "joints"]]:
    """Return candidate distances of the wall that joins a step's faces, and detection flags."""
    normal = np.array([[np.cos(angle)], [np.sin(angle)], [0]], np.float32)
    scan = posterior.scan(scene, normal, moves.select_partner_surfaces(scene, normal, -1))
    extent = -dot(normal[:, 0], [*scene.corners[..., 0], 0])
    scan[:, extent.max() < SCAN_DISTANCES] = -np.inf
    detected_distances = SCAN_DISTANCES[
        moves.find_highest_peaks(scan, 2 * moves.SCAN_PEAK_COUNT)[0]
    ]
    undetected_distances = np.arange(
        extent.min() + UNDETECTED_SPACING, extent.max(), UNDETECTED_SPACING
    )
    return np.append(detected_distances, undetected_distances), np.append(
        np.ones_like(detected_distances), np.zeros_like(undetected_distances)
    )


def _insert_walls(
    scenes: Scenes, before: int | np.integer, angles: list, distances: list, is_detected: list
) -> Scenes:
    values, rows = scenes.values, get_row_slices(scenes.sides)
    for name, added in (("is_detected", is_detected), ("distances", distances), ("angles", angles)):
        block = np.array([np.broadcast_to(row, len(scenes)) for row in added], np.float32)
        index = rows[name].start + before
        values = np.concatenate([values[:index], block, values[index:]])
    return Scenes(values, scenes.sides + len(angles))
