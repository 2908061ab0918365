"""Search moves. Each proposes modified copies of scenes, which the posterior then scores.

A move that changes a nuisance parameter also moves the walls, to preserve their first-order echoes.
"""

from collections.abc import Callable
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rgi_jax.geometry import Array
from rgi_jax.solver.likelihood import SCAN_DISTANCES
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.refinement import find_explained_echoes
from rgi_jax.solver.scene import CEILING, FLOOR, Scenes, compute_norm, dot, mirror_points
from rgi_jax.solver.view import View, compute_sides, locate_points

SCAN_PEAK_COUNT = 5  # scan peaks that are scored with the full posterior
PROPOSAL_ECHO_COUNT = 22  # echoes that are proposed as first-order reflections
PERTURBATION_COUNT = 96  # random perturbations of the nuisance parameters per scene
MAX_SKEW = np.radians(32)
DAMPINGS = np.array([0, 0.6, 1.5, 3.0])
SCALE_ERRORS = np.arange(-0.12, 0.125, 0.005)  # 44.1 against 48 kHz is 9%
ARRAY_TILTS = np.radians(np.arange(-8, 8.1, 0.5))
# A wall with a larger skew has an angle independent of the yaw.
SKEW_THRESHOLD = np.radians(1.0)


class Proposal(NamedTuple):
    """Proposed scenes, their parents' indices, and optionally the index of the changed part."""

    scenes: Scenes
    parents: Int[np.ndarray, "proposals"]
    surfaces: Int[np.ndarray, "proposals"] | None = None


Move = Callable[[Posterior, Scenes, np.random.Generator], Proposal]


def scan_horizontal_surfaces(
    posterior: Posterior, scenes: Scenes, _: np.random.Generator
) -> Proposal:
    """Propose the floor or ceiling at another distance, or undetected."""
    return _scan_surfaces(posterior, scenes, np.arange(scenes.sides, scenes.sides + 2))


def scan_sides(posterior: Posterior, scenes: Scenes, _: np.random.Generator) -> Proposal:
    """Propose an axis-aligned side wall at another distance, or undetected."""
    return _scan_surfaces(posterior, scenes, np.arange(scenes.sides))


def propose_walls_from_echoes(
    posterior: Posterior, scenes: Scenes, rng: np.random.Generator
) -> Proposal:
    """Propose side walls, at any angle, whose first-order reflection matches a detection."""
    index = int(rng.integers(len(posterior.observations)))
    observation = posterior.observations[index]
    unclaimed = np.ones_like(observation.evidence.unclaimed)
    unclaimed[
        find_explained_echoes(
            posterior.select_observations(index), scenes[:1].select_source(index)
        )[0]
    ] = 0
    selected_indices = np.union1d(
        rank_first_order_echoes(observation, PROPOSAL_ECHO_COUNT),
        rank_first_order_echoes(observation, PROPOSAL_ECHO_COUNT, unclaimed),
    )
    angles, distances = compute_bisectors(observation, scenes, index, selected_indices)
    planes = [(angles, distances)]
    # A wall without a first-order echo may still have second-order ones.
    elites, unexplained_indices = (
        scenes[:2],
        rank_first_order_echoes(observation, PROPOSAL_ECHO_COUNT, unclaimed),
    )
    source, images = (
        elites.source(index),
        locate_images(observation, elites, index, unexplained_indices)[..., None, :],
    )
    walls = elites.normals[:, None, None, :FLOOR], elites.distances[:FLOOR]
    source = source[:, None, None, None]
    planes += [
        _compute_bisector(mirror_points(source, *walls), images),
        _compute_bisector(source, mirror_points(images, *walls)),
    ]
    parents = np.concatenate(
        [np.broadcast_to(np.arange(a.shape[-1]), a.shape).ravel() for a, _ in planes]
    )
    angles, distances = (
        np.concatenate([columns.ravel() for columns in part]) for part in zip(*planes, strict=True)
    )
    proposed, columns = scenes[parents], np.arange(len(parents))
    surfaces = np.cos(proposed.angles - angles).argmax(axis=0)
    proposed.angles[surfaces, columns], proposed.distances[surfaces, columns] = angles, distances
    proposed.is_detected[surfaces, columns] = 1
    valid_indices = np.flatnonzero(
        (distances > 0) & (np.abs(proposed.skew_angles[surfaces, columns]) < MAX_SKEW)
    )
    return Proposal(proposed[valid_indices], parents[valid_indices], surfaces[valid_indices])


def rotate_walls(posterior: Posterior, scenes: Scenes, rng: np.random.Generator) -> Proposal:
    """Rotate a side wall at constant first-order delay; direction is imprecise near endfire."""
    sample_count = PERTURBATION_COUNT // 8
    proposed, parents = _repeat_with_parents(scenes, sample_count * scenes.sides)
    columns, index = np.arange(len(proposed)), int(rng.integers(len(posterior.observations)))
    surfaces = columns // sample_count % scenes.sides
    before, source = proposed[:], proposed.source(index)
    image = mirror_points(
        source, proposed.normals[:, surfaces, columns], proposed.distances[surfaces, columns]
    )
    # Half start from the image mirrored across the array, which a line cannot distinguish.
    facing = posterior.observations[index].evidence.facing[:, None]
    image = np.where(
        columns % 2 * (np.abs(dot(image, facing)) < 2), mirror_points(image, facing, 0), image
    )
    rotation = rng.normal(size=len(columns)) * np.exp(rng.uniform(-5, -2, len(columns)))
    x, y = image[0] - rotation * image[1], image[1] + rotation * image[0]
    rotated = np.stack([x, y, image[2]]) / np.sqrt(1 + rotation**2 * np.array([[1], [1], [0]]))
    proposed.angles[surfaces, columns], proposed.distances[surfaces, columns] = _compute_bisector(
        source, rotated
    )
    selected_indices = np.flatnonzero(before.is_detected[surfaces, columns])
    return Proposal(
        proposed[selected_indices], parents[selected_indices], surfaces[selected_indices]
    )


def propose_nearer_surfaces(
    posterior: Posterior, scenes: Scenes, rng: np.random.Generator
) -> Proposal:
    """Move a surface inward so that its first-order echo becomes a second-order one."""
    surfaces = scenes.sides + 2
    proposed, parents = _repeat_with_parents(scenes, 2 * surfaces)
    columns = np.arange(len(proposed))
    changed = columns // 2 % surfaces
    normals = proposed.normals[:, changed, columns]
    facing = dot(proposed.normals, normals).argmin(axis=0)
    source = dot(normals, proposed.source(int(rng.integers(len(posterior.observations)))))
    proposed.distances[changed, columns] += (
        columns % 2 * source - proposed.distances[facing, columns]
    )
    selected_indices = np.flatnonzero(
        (proposed.distances[changed, columns] > 0) * proposed.is_detected[changed, columns]
    )
    return Proposal(
        proposed[selected_indices], parents[selected_indices], changed[selected_indices]
    )


def split_walls(posterior: Posterior, scenes: Scenes, rng: np.random.Generator) -> Proposal:
    """Place the floor or back wall at an early echo, and move the opposite surface inward.

    The opposite surface's former first-order echo becomes a second-order one.
    """
    index = int(rng.integers(len(posterior.observations)))
    observation = posterior.observations[index]
    early = observation.evidence.echoes.distances
    early = early[rank_first_order_echoes(observation, 8, (early < 2.5) & (early > 0))]
    proposed, parents = _repeat_with_parents(scenes, 4 * len(early))
    columns, source = np.arange(len(proposed)), proposed.source(index)
    behind = dot(proposed.normals[:, :FLOOR], observation.evidence.facing).argmax(axis=0)
    near = np.where(columns % 2, behind, scenes.sides)
    normals = proposed.normals[:, near, columns]
    far, toward = dot(proposed.normals, normals).argmin(axis=0), dot(normals, source)
    ranges = early[columns // 4 % len(early)] + compute_norm(source)
    proposed.distances[near, columns] = _compute_plane_distance(
        ranges, toward, compute_norm(source)
    )
    proposed.distances[far, columns] -= (
        proposed.distances[near, columns] + columns // 2 % 2 * toward
    )
    proposed.is_detected[near, columns] = 1
    return Proposal(proposed, parents)


def scan_unexplained(posterior: Posterior, scenes: Scenes, _: np.random.Generator) -> Proposal:
    """Rescan each surface of the first scene against the echoes that it leaves unexplained."""
    residual_posterior = posterior.exclude_echoes(find_explained_echoes(posterior, scenes[:1]))
    return _scan_surfaces(residual_posterior, scenes[:1], np.arange(scenes.sides + 2), blocked=0.8)


def shift_sources(posterior: Posterior, scenes: Scenes, rng: np.random.Generator) -> Proposal:
    """Perturb the distance and height of every source, which also changes the latency."""
    proposed, parents = _repeat_with_parents(scenes, PERTURBATION_COUNT)
    scale = np.exp(rng.uniform(-2.5, 0.3, (2, len(proposed))))
    farther, higher = rng.normal(size=scale.shape) * scale
    before = proposed[:]
    snaps = rng.random(scale.shape) < 0.08
    for index, observation in enumerate(posterior.observations):
        source = proposed.source(index)
        distance = compute_norm(source)
        along, up = compute_source_uncertainty(observation, distance)
        propagation_distance = distance + farther * along
        if 0.1 < observation.direct.propagation_distance < 25:
            propagation_distance = np.where(
                snaps[0], observation.direct.propagation_distance, propagation_distance
            )
        set_source_position(
            observation,
            proposed,
            index,
            propagation_distance,
            np.where(snaps[1], 0, source[2] + higher * up),
        )
    anchor_index = int(rng.integers(len(posterior.observations)))
    moved = preserve_first_order_echoes(
        posterior.observations[anchor_index], before, proposed, anchor_index
    )
    return Proposal(adjust_source_heights(posterior, before, moved, anchor_index), parents)


def shift_one_source(posterior: Posterior, scenes: Scenes, rng: np.random.Generator) -> Proposal:
    """Perturb one source in a fixed room. Each source's change is accepted independently."""
    observation_count = len(posterior.observations)
    proposed, parents = _repeat_with_parents(scenes, PERTURBATION_COUNT // 2 * observation_count)
    moved = np.arange(len(proposed)) % observation_count
    for index, observation in enumerate(posterior.observations):
        subset = proposed[moved == index]
        source = subset.source(index)
        steps = rng.normal(size=(2, len(subset))) * np.exp(rng.uniform(-2, 0.3, len(subset)))
        along, up = compute_source_uncertainty(observation, compute_norm(source))
        set_source_position(
            observation,
            subset,
            index,
            compute_norm(source) + steps[0] * along,
            source[2] + steps[1] * up,
        )
        proposed.values[:, moved == index] = subset.values
    return Proposal(proposed, parents, moved)


def shift_array(posterior: Posterior, scenes: Scenes, rng: np.random.Generator) -> Proposal:
    """Perturb the yaw, the array's tilt or scale error, or the acoustic settings."""
    proposed, parents = _repeat_with_parents(scenes, PERTURBATION_COUNT // 2)
    before, kind = proposed[:], np.arange(len(proposed)) % (PERTURBATION_COUNT // 2)
    steps = rng.normal(size=len(proposed)) * np.exp(rng.uniform(-1.5, 0.3, len(proposed)))
    proposed.directive[:] = np.where(kind < 3, [kind == 1, kind == 2], proposed.directive)
    proposed.furnished[:] = np.where((kind >= 3) & (kind < 6), kind - 4, proposed.furnished)
    proposed.damping[:] = np.where((kind >= 6) & (kind < 10), DAMPINGS[kind % 4], proposed.damping)
    kind = np.where(kind < 10, -1, kind % 3)
    rotation = 0.05 * steps * (kind == 0)
    proposed.angles[:] += rotation * (np.abs(proposed.skew_angles) < SKEW_THRESHOLD)
    proposed.yaw[:] += rotation
    anchor_index = int(rng.integers(len(posterior.observations)))
    axes, line = (
        posterior.observations[anchor_index].evidence.axes,
        posterior.observations[anchor_index].direct.rank == 1,
    )
    tilt_direction = axes[0, :2, None] if line else rng.normal(size=(2, len(proposed)))
    proposed.attitude[:] += 0.05 * steps * (kind == 1) * tilt_direction
    proposed.scale_error[:] = (proposed.scale_error + 0.06 * steps * (kind == 2)).clip(-0.2, 0.2)
    return Proposal(_compensate_array_change(posterior, before, proposed, anchor_index), parents)


def enumerate_furnishings(scenes: Scenes) -> Scenes:
    """Return each scene with each combination of directivity and furniture orientation."""
    ends, furnished = np.tile(np.array(list(product(range(3), (1, 0, -1)))).T, len(scenes))
    candidates = scenes.repeat_scenes(9)
    candidates.directive[:], candidates.furnished[:] = [ends == 1, ends == 2], furnished
    return candidates


def enumerate_acoustic_settings(scene: Scenes) -> Scenes:
    """Return `scene` under all acoustic settings, with at most one surface undetected."""
    surfaces = np.arange(scene.sides + 2)
    damping, undetected_indices = np.array(list(product(DAMPINGS, [-1, *surfaces]))).T
    candidates = scene.repeat_scenes(len(undetected_indices))
    candidates.damping[:], candidates.is_detected[:] = (
        damping,
        surfaces[:, None] != undetected_indices,
    )
    return enumerate_furnishings(candidates)


def scan_array(posterior: Posterior, scenes: Scenes, rng: np.random.Generator) -> Proposal:
    """Propose the first two scenes at each of `SCALE_ERRORS` and `ARRAY_TILTS`."""
    proposed, parents = _repeat_with_parents(scenes[:2], len(SCALE_ERRORS) + len(ARRAY_TILTS))
    before, kind = proposed[:], np.arange(len(proposed)) % (len(SCALE_ERRORS) + len(ARRAY_TILTS))
    values, is_scale_proposal = np.append(SCALE_ERRORS, ARRAY_TILTS)[kind], kind < len(SCALE_ERRORS)
    proposed.scale_error[:] = np.where(is_scale_proposal, values, proposed.scale_error)
    along = posterior.observations[0].evidence.axes[0, :2, None]
    proposed.attitude[:] = np.where(is_scale_proposal, proposed.attitude, values * along)
    return Proposal(
        _compensate_array_change(
            posterior, before, proposed, int(rng.integers(len(posterior.observations)))
        ),
        parents,
    )


def _compensate_array_change(
    posterior: Posterior, before: Scenes, proposed: Scenes, anchor_index: int
) -> Scenes:
    """Move sources and walls to preserve their arrivals after a change of array scale or tilt."""
    for index, observation in enumerate(posterior.observations):
        source = proposed.source(index)
        distance = compute_norm(source)
        # The distance implied by the wavefront's curvature scales with the aperture squared.
        curvature_distance = (
            distance * ((1 + proposed.scale_error[0]) / (1 + before.scale_error[0])) ** 2
        )
        has_zero_latency = np.abs(distance - observation.direct.propagation_distance) < 0.03
        set_source_position(
            observation,
            proposed,
            index,
            np.where(has_zero_latency, distance, curvature_distance),
            source[2],
        )
    return preserve_first_order_echoes(
        posterior.observations[anchor_index], before, proposed, anchor_index
    )


def permute_echoes(posterior: Posterior, scenes: Scenes, rng: np.random.Generator) -> Proposal:
    """Permute the first-order echoes of back, front, floor and ceiling, which a line confuses."""
    orders = np.array(list(permutations(range(4))) * 2).T
    signs = np.repeat([1, -1], orders.shape[1] // 2)
    proposed, parents = _repeat_with_parents(scenes, len(signs))
    anchor_index = int(rng.integers(len(posterior.observations)))
    permuted = apply_echo_permutation(
        posterior, proposed, np.tile(orders, len(scenes)), np.tile(signs, len(scenes)), anchor_index
    )
    return Proposal(permuted, parents)


def flip_vertically(scenes: Scenes) -> Scenes:
    """Return the vertical mirror images of scenes with horizontal ceilings."""
    flipped = scenes[:]
    for levels in (flipped.distances[FLOOR:], flipped.is_detected[FLOOR:]):
        levels[:] = levels[::-1]
    for upright in (flipped.sources[2::3], flipped.attitude, flipped.furnished):
        upright *= -1
    return flipped


def apply_echo_permutation(
    posterior: Posterior,
    scenes: Scenes,
    orders: Int[np.ndarray, "4 batch"],
    signs: Int[np.ndarray, "batch"],
    anchor_index: int = 0,
) -> Scenes:
    """Assign back, front, floor and ceiling the first-order echoes of the surfaces in `orders`.

    Where `signs` is -1, the sources' heights are also negated.
    """
    observation, permuted, columns = (
        posterior.observations[anchor_index],
        scenes[:],
        np.arange(len(scenes)),
    )
    facing = dot(scenes.normals[:, :FLOOR], observation.evidence.facing)
    horizontal_surfaces = np.full_like(columns, scenes.sides)
    surfaces = np.array(
        [facing.argmax(axis=0), facing.argmin(axis=0), horizontal_surfaces, horizontal_surfaces + 1]
    )
    donors = np.tile(np.arange(scenes.sides + 2)[:, None], len(scenes))
    donors[surfaces, columns] = np.take_along_axis(surfaces, orders, axis=0)
    permuted.is_detected[:] = scenes.is_detected[donors, columns]
    permuted.directive[:] = np.where(orders[0] == 1, scenes.directive[::-1], scenes.directive)
    for upright in (permuted.attitude, permuted.furnished):
        upright *= np.where(orders[2] == 3, -1, 1)
    for index, source_observation in enumerate(posterior.observations):
        source = permuted.source(index)
        set_source_position(
            source_observation, permuted, index, compute_norm(source), signs * source[2]
        )
    return preserve_first_order_echoes(observation, scenes, permuted, anchor_index, donors)


def rank_first_order_echoes(
    observation: View, count: int, eligible: Float[Array, "echoes"] | float = 1.0
) -> Int[np.ndarray, "count"]:
    """Return the indices of the `count` likeliest first-order echoes: strong and early ones."""
    echoes = observation.evidence.echoes
    merit = (
        observation.evidence.echo_log_odds
        + np.log(echoes.strengths + 1e-3)
        - 0.15 * echoes.distances
    )
    return np.argsort(-merit - 20 * eligible)[:count]


def compute_bisectors(
    observation: View, scenes: Scenes, index: int, selected_indices: Int[np.ndarray, "echoes"]
) -> tuple[Float[np.ndarray, "2 echoes batch"], Float[np.ndarray, "2 echoes batch"]]:
    """Return angles and distances of the vertical planes that produce the selected echoes."""
    return _compute_bisector(
        scenes.source(index)[:, None, None],
        locate_images(observation, scenes, index, selected_indices),
    )


def locate_images(
    observation: View, scenes: Scenes, index: int, selected_indices: Int[np.ndarray, "echoes"]
) -> Float[np.ndarray, "3 2 echoes batch"]:
    """Return the selected echoes' image sources at source height, on both sides of the array."""
    echoes, source = observation.evidence.echoes, scenes.source(index)
    return locate_points(
        observation,
        scenes,
        echoes.directions[selected_indices].T[..., None],
        echoes.distances[selected_indices, None] + compute_norm(source),
        source[2],
        np.array([1, -1])[:, None, None],
    )


def set_source_position(
    observation: View,
    scenes: Scenes,
    index: int,
    distances: Float[Array, "batch"],
    heights: Float[Array, "batch"],
) -> None:
    """Set source `index` in place to `distances` and `heights`, along the direct sound."""
    source = scenes.source(index)
    cosines = observation.direct.cosines[:, None]
    source[:] = locate_points(
        observation,
        scenes,
        cosines,
        distances.clip(0.05),
        heights,
        compute_sides(observation, source),
    )


def compute_source_uncertainty(
    observation: View, distance: Float[Array, "*batch"]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the radial and vertical displacement, in metres, that the direct sound allows."""
    direct = observation.direct
    along = np.clip(2.5 * direct.curvature_std * distance**2, 0.06, 0.7) * (
        1 - 0.8 * direct.is_latency_fixed
    )
    vertical_precision = np.hypot.reduce(direct.precisions * observation.evidence.axes[:, 2])
    return np.minimum(along, np.ptp(direct.measured_distance) + 0.05), np.minimum(
        2.5 * distance / (vertical_precision + 1e-3), 0.5
    )


def preserve_first_order_echoes(
    observation: View,
    before: Scenes,
    after: Scenes,
    index: int,
    donors: Int[np.ndarray, "surfaces batch"] | None = None,
) -> Scenes:
    """Move the surfaces of `after` to keep the first-order echoes of `before`, or of `donors`."""
    old, new = before.source(index)[:, None], after.source(index)[:, None]
    images = mirror_points(old, before.normals, before.distances)
    skewed = np.abs(before.skew_angles) > SKEW_THRESHOLD
    sides = compute_sides(observation, images[:, :FLOOR])
    if donors is not None:
        images = np.take_along_axis(images, donors[None], axis=1)
    ranges = compute_norm(images) - compute_norm(old) + compute_norm(new)
    if skewed.any():
        cosines = before.compute_apparent_cosines(
            images[:, :FLOOR] / compute_norm(images[:, :FLOOR]), observation.evidence.axes
        )
        cosines *= observation.evidence.element_stds[:, None, None] > 0
        angles, _ = _compute_bisector(
            new, locate_points(observation, after, cosines, ranges[:FLOOR], new[2], sides)
        )
        after.angles[:] = np.where(skewed & (after.is_detected[:FLOOR] > 0), angles, after.angles)
    distances = _compute_plane_distance(ranges, dot(after.normals, new), compute_norm(new))
    after.distances[:] = np.where(
        (after.is_detected > 0) & (before.distances > 0), distances, after.distances
    )
    return after


def adjust_source_heights(
    posterior: Posterior, before: Scenes, after: Scenes, anchor_index: int
) -> Scenes:
    """Adjust the height of every source except the anchor to preserve its ceiling echo."""
    normal, distance = after.normals[:, CEILING], after.distances[CEILING]
    for index, observation in enumerate(posterior.observations):
        if index != anchor_index:
            old, new = before.source(index), after.source(index)
            image = mirror_points(old, before.normals[:, CEILING], before.distances[CEILING])
            ranges = compute_norm(image) - compute_norm(old) + compute_norm(new)
            toward = (ranges**2 - compute_norm(new) ** 2) / (4 * distance.clip(0.01)) - distance
            height_offset = (toward - dot(normal, new)) / normal[2] * before.is_detected[CEILING]
            set_source_position(
                observation, after, index, compute_norm(new), new[2] + height_offset
            )
    return after


def select_partner_surfaces(
    scenes: Scenes, normals: Float[Array, "3 batch"], without: Int[np.ndarray, "batch"] | int
) -> Float[np.ndarray, "5 5 batch"]:
    """Return five partner surfaces for `scan_planes`, the opposite one first."""
    alignments = dot(scenes.normals, normals) + 3 * (
        np.arange(scenes.sides + 2)[:, None] == without
    )
    weights = scenes.is_detected * (alignments < 0.9)
    planes = np.concatenate([scenes.normals, scenes.distances[None], weights[None]])
    return np.take_along_axis(planes, np.argsort(alignments, axis=0)[None, :5], axis=1)


def find_highest_peaks(
    scans: Float[Array, "batch distances"], count: int
) -> Int[np.ndarray, "batch count"]:
    """Return the indices of each row's `count` highest local maxima."""
    inner = scans[:, 1:-1]
    peaks = np.where((inner >= scans[:, :-2]) & (inner > scans[:, 2:]), inner, -np.inf)
    return np.argpartition(-peaks, count, axis=1)[:, :count] + 1


def _scan_surfaces(
    posterior: Posterior, scenes: Scenes, surfaces: Int[np.ndarray, "selected"], **odds: float
) -> Proposal:
    candidates, parents = _repeat_with_parents(scenes, len(surfaces))
    changed = np.tile(surfaces, len(scenes))
    is_changed = np.arange(scenes.sides + 2)[:, None] == changed
    candidates.angles[:] -= candidates.skew_angles * is_changed[:FLOOR]
    normals = candidates.normals[:, changed, np.arange(len(candidates))]
    scans = posterior.scan(
        candidates, normals, select_partner_surfaces(candidates, normals, changed), **odds
    )
    nearest = np.max(
        [-dot(normals, candidates.source(k)) for k in range(len(posterior.observations))], axis=0
    )
    scans[(nearest[:, None] > SCAN_DISTANCES) & (scenes.sides == 4)] = -np.inf
    lower_bound, upper_bound = posterior.constraints.ranges[
        np.vstack([candidates.quadrants, 4 + 0 * candidates.yaw, 5 + 0 * candidates.yaw])
        .T[is_changed.T]
        .astype(int)
    ].T
    scans -= 4 * (
        (lower_bound[:, None] - 0.02 > SCAN_DISTANCES)
        | (upper_bound[:, None] + 0.02 < SCAN_DISTANCES)
    )
    distances = SCAN_DISTANCES[find_highest_peaks(scans, SCAN_PEAK_COUNT)]

    proposed, changed = (
        candidates.repeat_scenes(SCAN_PEAK_COUNT + 1),
        changed.repeat(SCAN_PEAK_COUNT + 1),
    )
    indices = changed, np.arange(len(proposed))
    is_detected = np.tile(np.arange(SCAN_PEAK_COUNT + 1) > 0, len(candidates))
    proposed.is_detected[indices] = is_detected
    proposed.distances[changed[is_detected], indices[1][is_detected]] = distances.ravel()
    return Proposal(proposed, parents.repeat(SCAN_PEAK_COUNT + 1), changed)


def _compute_plane_distance(ranges: Any, toward: Any, distance: Any) -> Any:
    """Return the plane distance for first-order `ranges`; `toward` is the source's projection."""
    return (np.sqrt(np.abs(toward**2 + ranges**2 - distance**2)) - toward) / 2


def _compute_bisector(source: Array, images: Array) -> tuple[np.ndarray, np.ndarray]:
    x, y = source[:2] - images[:2]
    middle = (source + images) / 2
    return np.arctan2(y, x), -(x * middle[0] + y * middle[1]) / (np.hypot(x, y) + 1e-9)


def _repeat_with_parents(scenes: Scenes, count: int) -> tuple[Scenes, Int[np.ndarray, "proposals"]]:
    return scenes.repeat_scenes(count), np.arange(len(scenes)).repeat(count)
