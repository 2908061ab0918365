"""Scans of candidate planes in each of the six directions, for its wall and its corners' faces.

The candidates are a grid of square planes, the current planes, pivots of the current wall about
its first-order echo, and planes that a peak implies.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax.estimator.constraints import Constraints, compute_violations
from rgi_jax.estimator.grid import DISTANCE_GRID
from rgi_jax.estimator.paths import (
    compute_first_order_delays,
    predict_arrivals,
    solve_wall_distances,
)
from rgi_jax.geometry import Array
from rgi_jax.geometry.planes import (
    compute_heights,
    compute_lengths,
    dot,
    mirror_points,
    select_planes,
)
from rgi_jax.geometry.scene import (
    CUT,
    NOTCH,
    OPPOSITE_WALLS,
    PLAIN,
    SLOT_DIRECTIONS,
    Scene,
    compute_tilts,
    compute_wall_bases,
)
from rgi_jax.network.cost_volume.layers import (
    BASIS_COUNT,
    Inputs,
    Tokens,
    apply_softsign,
    create_output,
    encode_radial_basis,
    join_features,
    pool_evidence,
    summarize_distribution,
)
from rgi_jax.network.cost_volume.lookup import GATE_COUNT, PeakTable, read_embeddings
from rgi_jax.network.cost_volume.sampling import (
    EXCLUDED,
    Step,
    compute_choice_loss,
    compute_log_kernel,
    perturb_logits,
)
from rgi_jax.signal.observation import Observation, locate_points

PIVOT_ANGLES = np.radians([1, 2, 3.2, 4.5, 6, 8, 10, 12.5, 15.5, 19]).astype("f4")
PROPOSING_PEAKS, PROPOSAL_COUNT = 48, 59
CANDIDATE_KINDS = np.repeat(
    np.arange(8), [len(DISTANCE_GRID), 4 * len(PIVOT_ANGLES), PROPOSAL_COUNT, 1, 1, 1, 1, 1]
)
# For each direction: the opposite wall, and two pairs of adjacent ones.
PARTNERS = np.array(
    [
        [2, 1, 3, 4, 5],
        [3, 2, 0, 4, 5],
        [0, 3, 1, 4, 5],
        [1, 0, 2, 4, 5],
        [5, 1, 3, 0, 2],
        [4, 1, 3, 0, 2],
    ]
)
# The partners that a path meets before the candidate, twice, and after it; 5 stands for none.
_PATHS = [(5, 5, 5), *(row for i in range(5) for row in ((i, 5, 5), (5, 5, i)))]
_PATHS += [(i, j, 5) for i in (1, 2) for j in (3, 4)]
PATH_WALLS = np.pad(PARTNERS, ((0, 0), (0, 1)), constant_values=-1)[:, np.array(_PATHS).T].swapaxes(
    0, 1
)
PROPOSING_PATHS = 7
# For each direction: the slots of its wall, and of the faces at its next and previous corner.
OUTPUT_SLOTS = np.array([[0, 6, 13], [1, 8, 7], [2, 10, 9], [3, 12, 11], [4, 4, 4], [5, 5, 5]])
SLOT_OUTPUTS = np.array([np.flatnonzero(OUTPUT_SLOTS.ravel() == slot)[0] for slot in range(14)])
CUT_SINE, MIN_PROPOSAL_COSINE = np.sin(np.radians(18)), np.cos(np.radians(65))
MIN_NOTCH_SIZE = 0.3  # metres
HIDDEN_WIDTH = 40


class WallScanResult(NamedTuple):
    """The new state, each wall's log probabilities on `DISTANCE_GRID`, and the losses."""

    tokens: Tokens
    scene: Scene
    marginals: Float[Array, "6 cells"]
    choice_loss: Float[Array, ""]
    proposal_loss: Float[Array, ""]


class WallScan(nn.Module):
    """Scores every candidate against the other walls of `scene`, and samples all slots at once."""

    @nn.compact
    def __call__(
        self,
        tokens: Tokens,
        context: Tokens,
        scene: Scene,
        previous: Scene,
        inputs: Inputs,
        step: Step,
        truth: Scene | None,
    ) -> WallScanResult:
        observations, constraints, width = (
            inputs.observations,
            inputs.constraints,
            tokens.room.shape[-1],
        )
        is_valid, bases = observations.setup.is_valid, compute_wall_bases(scene.rotation)
        source = scene.sources[step.anchor]

        def compute_kernel(planes: Array, slots: np.ndarray) -> Array | None:
            return (
                None
                if truth is None
                else _compute_plane_kernel(planes, source, truth, slots, step.anchor)
            )

        implied, is_possible = _compute_implied_planes(
            scene, source, jax.tree.map(lambda leaf: leaf[step.anchor], observations), bases
        )
        pointers = nn.Dense(6 * (PROPOSING_PATHS + 1))(
            context.peaks[step.anchor, 1 : PROPOSING_PEAKS + 1]
        )
        pointers = pointers.T.reshape(6, -1, 1, PROPOSING_PEAKS)
        skews = jnp.sqrt(
            jnp.maximum(2 - 2 * dot(implied, bases[:, 0].T[..., None, None, None]), 1e-6)
        )
        proposal_logits = (
            2 * pointers[:, 1:] - 5 * nn.softplus(pointers[:, :1]) * skews + EXCLUDED * ~is_possible
        ).reshape(6, -1)
        implied = implied.reshape(4, 6, -1)
        proposal_kernel = compute_kernel(implied, OUTPUT_SLOTS[:, :2])
        proposal_loss = jnp.zeros(())
        if truth is not None and proposal_kernel is not None:
            is_cut = jnp.append(truth.corner_types == CUT, np.zeros(2, bool))[:, None]
            proposal_kernel = jnp.where(is_cut, proposal_kernel[:, 1], proposal_kernel[:, 0])
            proposal_loss = compute_choice_loss(proposal_logits, proposal_kernel).mean()
        proposal_logits = jax.nn.log_softmax(jax.lax.stop_gradient(proposal_logits))
        proposal_scores, selected = jax.lax.top_k(proposal_logits, PROPOSAL_COUNT)
        proposals = jnp.take_along_axis(implied, selected[None], axis=2)
        planes = _list_candidates(scene, previous, source, proposals, bases, constraints, step)
        proposal_scores = (
            jnp.zeros(planes.shape[1:])
            .at[:, np.flatnonzero(CANDIDATE_KINDS == 2)]
            .set(proposal_scores)
        )

        embeddings = 1 + nn.Dense(GATE_COUNT * 12)(context.peaks)
        evidence = jax.vmap(_read_evidence, (None, None, 0, 0, 0, 0))(
            planes, scene, scene.sources, observations, inputs.tables, embeddings
        )
        features, violations = _describe_candidates(
            planes, scene, source, bases, constraints, proposal_scores
        )
        kernel = self.param(
            "kernel", nn.initializers.normal(0.15), (6, evidence.shape[2], HIDDEN_WIDTH)
        )
        position_term = nn.Dense(6 * HIDDEN_WIDTH, kernel_init=nn.initializers.normal(0.02))(
            context.peaks[:, 0]
        ).reshape(-1, 6, 1, HIDDEN_WIDTH)
        slots = nn.RMSNorm()(tokens.room)[OUTPUT_SLOTS]
        first, second = jnp.split(nn.Dense(2 * HIDDEN_WIDTH)(slots[:, 0])[:, None], 2, axis=-1)
        anchor_bias = self.param("anchor_bias", nn.initializers.normal(0.1), (HIDDEN_WIDTH,))
        position_term += (jnp.arange(len(is_valid)) == step.anchor)[
            :, None, None, None
        ] * anchor_bias
        hidden = pool_evidence(
            nn.relu(jnp.einsum("pdfc,dfh->pdch", evidence, kernel) + position_term + first / 2),
            is_valid,
        )
        hidden += nn.relu(
            nn.Dense(HIDDEN_WIDTH)(jnp.concatenate([hidden, features], axis=-1)) + second
        )
        hidden += nn.relu(nn.Dense(HIDDEN_WIDTH)(hidden))
        queries = jnp.concatenate(
            [create_output(HIDDEN_WIDTH + BASIS_COUNT)(part) for part in (slots, slots[:, :1])],
            axis=1,
        )
        basis = encode_radial_basis(jnp.sqrt(jnp.clip(planes[3] + 0.3, 0, 14) / 14))
        # One large product and its diagonal blocks are far quicker on a CPU than six thin ones.
        products = jnp.einsum("ekh,dch->ekdc", queries, jnp.concatenate([hidden, basis], axis=-1))
        logits = 2 * jnp.stack([products[index, :, index] for index in range(6)])
        marginals = jax.nn.log_softmax(
            logits[:, 3, : len(DISTANCE_GRID)] + EXCLUDED * (DISTANCE_GRID < 0)
        )

        is_outside = (planes[3] < 0) | (compute_heights(source[:, None, None], planes) < 0.02)
        is_skewed = dot(planes, bases[:, 0].T[..., None]) < np.cos(np.radians(1))
        is_excluded = (
            is_outside
            | (is_skewed & constraints.is_rectangular)
            | (constraints.is_binding & (violations > 0.02))
        )
        logits = logits[:, :3].at[:, 0].add(EXCLUDED * is_excluded)
        summaries = summarize_distribution(logits, hidden).reshape(18, -1)[SLOT_OUTPUTS]
        room = jnp.asarray(tokens.room).at[:-1].add(0.7 * nn.Dense(width)(summaries))
        normalizers = jax.nn.logsumexp(logits, axis=-1).ravel()[SLOT_OUTPUTS[6:]].reshape(4, 2)
        corners = jnp.concatenate(
            [nn.RMSNorm()(room[6:-1]).reshape(4, -1), normalizers / 4], axis=1
        )
        existence = (
            2 * nn.Dense(1)(nn.relu(nn.Dense(width)(corners)))
            - 2
            + EXCLUDED * constraints.is_rectangular
        )
        existence = jnp.concatenate([0 * existence, existence], axis=1)

        log_kernel, existence_kernel, loss = (
            compute_kernel(planes, OUTPUT_SLOTS),
            None,
            jnp.zeros(()),
        )
        if truth is not None and log_kernel is not None:
            existence_kernel = -20.0 * ((truth.corner_types != PLAIN)[:, None] != np.arange(2))
            losses = compute_choice_loss(logits, log_kernel).ravel()[SLOT_OUTPUTS] * truth.is_active
            loss = losses.sum() + 2 * compute_choice_loss(existence, existence_kernel).sum()
        choices = perturb_logits(step, 1, logits, log_kernel).argmax(axis=-1).ravel()[SLOT_OUTPUTS]
        exists = perturb_logits(step, 2, existence, existence_kernel).argmax(axis=-1) > 0
        selected_planes = planes[:, SLOT_DIRECTIONS, choices]
        scene = scene._replace(normals=selected_planes[:3].T, distances=selected_planes[3])
        scene = scene._replace(corner_types=_classify_corners(scene, exists, is_valid))
        odds = jnp.repeat(jax.lax.stop_gradient(existence[:, 1]), 2)[:, None].clip(-12, 12) / 4
        room = room.at[6:-1].add(nn.Dense(width)(odds) / 2)
        return WallScanResult(Tokens(tokens.peaks, room), scene, marginals, loss, proposal_loss)


def _mirror_sources(
    scene: Scene, source: Array
) -> tuple[Float[Array, "3 6 paths"], Float[Array, "4 6 paths"]]:
    """Return each path's source as the candidate sees it, and the wall that it meets afterwards."""
    first, second, last = (select_planes(scene.planes, walls) for walls in PATH_WALLS)
    return mirror_points(mirror_points(source[:, None, None], second), first), last


def _compute_implied_planes(
    scene: Scene, source: Array, observation: Observation, bases: Array
) -> tuple[Array, Array]:
    """Return planes of shape (4, 6, paths, 2, peaks) that would make each peak such a path."""
    setup, peaks = (
        observation.setup,
        jax.tree.map(lambda leaf: leaf[1 : PROPOSING_PEAKS + 1], observation.peaks),
    )
    origins, last = (
        part[..., :PROPOSING_PATHS, None, None] for part in _mirror_sources(scene, source)
    )
    ranges, cosines = (
        compute_lengths(source) + peaks.delays,
        peaks.cosines.T / (1 + scene.scale_error),
    )
    signs = np.array([[1.0], [-1.0]], np.float32)
    upright = locate_points(setup, cosines, ranges, origins[2, :4], signs)
    x, y = (dot(setup.axes[:, axis], cosines) * ranges for axis in (0, 1))
    y = jnp.where(setup.has_azimuth, y, mirror_points(origins, last)[1, 4:])
    z = signs * jnp.sqrt(jnp.maximum(ranges**2 - x**2 - y**2, 1e-6))
    images = mirror_points(
        jnp.concatenate([upright, jnp.stack(jnp.broadcast_arrays(x, y, z))], axis=1), last
    )
    normals = (origins - images) / compute_lengths(origins - images)
    distances = -dot(normals, origins + images) / 2
    is_possible = (dot(normals, bases[:, 0].T[..., None, None, None]) > MIN_PROPOSAL_COSINE) & (
        distances > 0
    )
    is_duplicate = setup.has_azimuth & (signs < 0) & (np.arange(6) < 4)[:, None, None, None]
    planes = jnp.concatenate([normals, distances[None]])
    fallback = jnp.vstack([bases[:, 0].T, jnp.full(6, 3.0)])[..., None, None, None]
    is_possible &= ~is_duplicate & (peaks.strengths > 0)
    return jnp.where(is_possible, planes, fallback), is_possible


def _list_candidates(
    scene: Scene,
    previous: Scene,
    source: Array,
    proposals: Array,
    bases: Array,
    constraints: Constraints,
    step: Step,
) -> Float[Array, "4 6 candidates"]:
    """Return the planes in the order of `CANDIDATE_KINDS`."""
    current, square = scene.planes[:, :6, None], bases[:, 0].T[..., None]
    grid = jnp.concatenate(
        [
            jnp.broadcast_to(square, (3, 6, len(DISTANCE_GRID))),
            jnp.broadcast_to(DISTANCE_GRID, (1, 6, len(DISTANCE_GRID))),
        ]
    )
    dither = jax.random.uniform(jax.random.fold_in(step.key, 3), minval=0.85, maxval=1.3)
    slopes = np.tan(np.append(PIVOT_ANGLES, -PIVOT_ANGLES)) * dither
    normals = jnp.concatenate(
        [current[:3] + bases[:, i].T[..., None] * slopes for i in (1, 2)], axis=-1
    )
    normals /= compute_lengths(normals)
    point = source[:, None, None]
    distances = solve_wall_distances(normals, point, compute_first_order_delays(current, point))
    bounded = jnp.clip(current[3], constraints.ranges[:6, :1], constraints.ranges[:6, 1:])
    others = [
        scene.planes[:, OUTPUT_SLOTS],
        previous.planes[:, :6, None],
        jnp.concatenate([square, bounded[None]]),
    ]
    return jnp.concatenate(
        [grid, jnp.concatenate([normals, distances[None]]), proposals, *others], axis=-1
    )


def _read_evidence(
    planes: Array,
    scene: Scene,
    source: Array,
    observation: Observation,
    table: PeakTable,
    embeddings: Array,
) -> Float[Array, "6 features candidates"]:
    origins, last = (part[..., None] for part in _mirror_sources(scene, source))
    images = mirror_points(mirror_points(origins, planes[:, :, None]), last)
    delays, cosines = predict_arrivals(
        observation.setup, images, compute_lengths(source), scene.scale_error
    )
    set_indices = 2 * np.arange(6)[:, None, None] + (np.arange(images.shape[2]) > 0)[:, None]
    weights = embeddings.reshape(-1, GATE_COUNT, 12).swapaxes(0, 1)
    evidence = read_embeddings(table, weights, set_indices, delays, cosines)
    margin = apply_softsign(compute_heights(source[:, None, None], planes), 0.3)
    return jnp.concatenate([*evidence, margin[:, None]], axis=1)


def _describe_candidates(
    planes: Array,
    scene: Scene,
    source: Array,
    bases: Array,
    constraints: Constraints,
    proposal_scores: Array,
) -> tuple[Float[Array, "6 candidates features"], Float[Array, "6 candidates"]]:
    """Return features that do not depend on the peaks, and each candidate's largest violation."""
    current, point = scene.planes[:, :6, None], source[:, None, None]
    is_scanned = np.eye(6, dtype=bool)[:, None]
    ceiling = jnp.abs(jnp.where(is_scanned[..., 5], planes[2], scene.normals[5, 2])) + 1e-3
    violations = compute_violations(
        constraints,
        jnp.where(is_scanned, planes[3, ..., None], scene.distances[:6]),
        ceiling,
        source[2],
    )
    scanned_violation = (violations[..., :6] * is_scanned).sum(axis=-1)
    vertical = violations[..., 6:] * (np.arange(6) > 3)[:, None, None]
    tilts = [dot(planes, bases[:, i].T[..., None]) for i in (1, 2)]
    delays = compute_first_order_delays(planes, point)
    extent = planes[3] + scene.distances[OPPOSITE_WALLS, None]
    scalars = [
        proposal_scores.clip(-15) / 5,
        apply_softsign(planes[3] - current[3], 0.3),
        apply_softsign(planes[3] - current[3], 0.04) ** 2,
        apply_softsign(delays - compute_first_order_delays(current, point), 0.04) ** 2,
        apply_softsign(compute_lengths(planes[:3] - current[:3]), 0.03),
        apply_softsign(compute_lengths(planes[:3] + scene.planes[:3, OPPOSITE_WALLS, None]), 0.03),
        *(apply_softsign(jnp.abs(tilt), scale) for tilt in tilts for scale in (0.015, 0.3)),
        tilts[0],
        apply_softsign(planes[3], 0.2),
        jnp.log(jnp.abs(extent) + 0.5) - 1.5,
        apply_softsign(extent - 2.2, 0.2),
        apply_softsign(extent - 3.3, 0.5),
        apply_softsign(scanned_violation, 0.2),
        jnp.abs(apply_softsign(scanned_violation, 0.02)),
    ]
    vectors = [np.eye(8, dtype="f4")[CANDIDATE_KINDS], jnp.abs(apply_softsign(vertical, 0.05))]
    return join_features(scalars, vectors), jnp.abs(scanned_violation) + jnp.abs(
        vertical[..., 0]
    ) * (np.arange(6) == 5)[:, None]


def _compute_plane_kernel(
    planes: Array, source: Array, truth: Scene, slots: np.ndarray, anchor: Array
) -> Array:
    """Credit the planes that give the true first-order delay from the current source.

    So a wall can take the right echo before the source is right, and then move along with it.
    """
    targets, planes = truth.planes[:, slots, None], planes[:, :, None]
    delays = compute_first_order_delays(targets, truth.sources[anchor][:, None, None, None])
    expected = solve_wall_distances(planes, source[:, None, None, None], delays)
    expected = jnp.where(delays > 0, expected, targets[3]).clip(DISTANCE_GRID[0], DISTANCE_GRID[-1])
    squared_angles = dot(planes[:3] - targets[:3], planes[:3] - targets[:3]) / np.radians(1) ** 2
    weight = 0.7 * jnp.exp(-squared_angles / 2) + 0.27 * jnp.exp(-squared_angles / 32) + 0.03
    tolerance = jnp.where((expected > 6) | (expected < 0), 0.045, 0.018)
    return compute_log_kernel(planes[3] - expected, tolerance, weight)


def _classify_corners(scene: Scene, exists: Array, is_valid: Array) -> Array:
    """Return the type of each corner, which is plain unless its faces make a possible room."""
    is_cut = compute_tilts(scene)[6::2, 0] > CUT_SINE
    depths = (scene.distances[SLOT_DIRECTIONS] - scene.distances)[6:].reshape(4, 2)
    points = jnp.vstack([jnp.zeros(3), scene.sources * is_valid[:, None]]).T
    heights = compute_heights(points[:, None], scene.planes[:, 6:, None]).reshape(4, 2, -1)
    is_clear = jnp.where(is_cut[:, None], heights[:, 0], heights.max(axis=1)).min(axis=1) > 0
    is_possible = is_clear & (is_cut | (depths.min(axis=1) > MIN_NOTCH_SIZE))
    return jnp.where(exists & is_possible, jnp.where(is_cut, CUT, NOTCH), PLAIN)
