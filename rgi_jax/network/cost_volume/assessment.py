"""Judge one refined scene: which peaks it explains, and which of its walls are right."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax.estimator.constraints import compute_violations
from rgi_jax.estimator.paths import ORDERS, SLOT_MEMBERSHIP, compute_residuals, predict_paths
from rgi_jax.estimator.refinement import Fit
from rgi_jax.geometry import Array
from rgi_jax.geometry.scene import (
    EXTENT_WALLS,
    OPPOSITE_WALLS,
    SLOT_COUNT,
    SLOT_DIRECTIONS,
    Scene,
    compute_tilts,
)
from rgi_jax.network.cost_volume.layers import (
    AttentionLayer,
    Inputs,
    Tokens,
    apply_softsign,
    create_output,
    encode_fourier,
    join_features,
    pool_evidence,
)
from rgi_jax.network.cost_volume.lookup import compute_gate
from rgi_jax.signal.observation import Observation

_BY_ORDER = ORDERS[:, None] == np.arange(1, 4)
_BY_WALL = np.column_stack([SLOT_MEMBERSHIP[:, :6], SLOT_MEMBERSHIP[:, 6:].any(axis=1)])
# Paths by wall and order, as a peak sees them; and by order and other wall, as a slot sees them.
PEAK_CLASSES = (_BY_WALL[:, :, None] & _BY_ORDER[:, None]).reshape(len(ORDERS), -1).astype("f4")
_PARTNERS = np.column_stack(
    [_BY_ORDER, *(SLOT_MEMBERSHIP[:, :6] & (n == ORDERS)[:, None] for n in (2, 3))]
)
SLOT_CLASSES = (
    (SLOT_MEMBERSHIP[:, :, None] & _PARTNERS[:, None]).reshape(len(ORDERS), -1).astype("f4")
)


class Assessment(NamedTuple):
    """Logits about one scene.

    Attributes:
        is_right: That each slot, and then the width, depth and height, is within tolerance.
        is_detected: That each wall returns an echo.
        score: Ranks the scenes of one room.
        peak_types: That a peak is specular, from level furniture, and from upright furniture.
        has_moved: That a recording does not share the first one's room and pose.
        is_misoriented: That the array's z axis is not up.
        embeddings: A summary of each row of `is_right`.
        explained: Not a logit: how closely a visible path matches each peak, from 0 to 1.
    """

    is_right: Float[Array, "*batch 17"]
    is_detected: Float[Array, "*batch 6"]
    score: Float[Array, "*batch"]
    peak_types: Float[Array, "*batch positions peaks 3"]
    has_moved: Float[Array, "*batch positions"]
    is_misoriented: Float[Array, "*batch"]
    embeddings: Float[Array, "*batch 17 width"]
    explained: Float[Array, "*batch positions peaks"]


class Assessor(nn.Module):
    """Adds the scene's matches and parameters to the tokens, attends, and reads the logits."""

    @nn.compact
    def __call__(
        self, tokens: Tokens, fit: Fit, inputs: Inputs, anchor: Array
    ) -> tuple[Tokens, Assessment]:
        scene, width = fit.scene, tokens.room.shape[-1]
        setups = inputs.observations.setup
        weights = nn.sigmoid(nn.Dense(2)(tokens.peaks))
        match = jax.vmap(_match_scene, (None, 0, 0, 0, 0))
        peak_features, slot_features, slot_peaks, explained = match(
            scene, scene.sources, inputs.observations, weights, nn.Dense(16)(tokens.peaks)
        )
        distances, heights = jnp.linalg.norm(scene.sources, axis=1), scene.sources[:, 2]
        curvature_errors = (1 / distances - setups.curvature) / setups.curvature_std
        violations = compute_violations(
            inputs.constraints, scene.distances[:6], jnp.abs(scene.normals[5, 2]), heights[anchor]
        )
        left_over = (weights * (1 - explained[..., None])).sum(axis=1) / 10
        sources = join_features(
            [
                jnp.arange(len(heights)) == anchor,
                jnp.log1p(curvature_errors**2) / 4,
                apply_softsign(distances - setups.zero_latency_distance, 0.015) ** 2,
                apply_softsign(jnp.abs(heights), 0.02),
            ],
            [
                encode_fourier(heights, 0.4),
                encode_fourier(heights + scene.distances[4], 0.6),
                encode_fourier(distances, 0.8),
                left_over,
                (weights * explained[..., None]).sum(axis=1) / 10,
            ],
        )
        sources = nn.Dense(width)(sources)
        peaks = tokens.peaks + nn.Dense(width)(peak_features) + 0.3 * sources[:, None]

        slots = nn.relu(nn.Dense(width)(jnp.concatenate([slot_features, slot_peaks], axis=-1)))
        tilts, slot_violations = (
            compute_tilts(scene),
            violations[SLOT_DIRECTIONS] * (np.arange(SLOT_COUNT) < 6),
        )
        extents = scene.distances + scene.distances[OPPOSITE_WALLS[SLOT_DIRECTIONS]]
        state = join_features(
            [
                scene.is_active,
                jnp.abs(apply_softsign(slot_violations, 0.03)),
                apply_softsign(scene.distances[SLOT_DIRECTIONS] - scene.distances, 0.7),
            ],
            [
                encode_fourier(scene.distances, 0.6, 5),
                encode_fourier(extents, 2.0, 3),
                jnp.abs(apply_softsign(tilts, 0.02)),
                tilts,
                jnp.log(fit.slot_stds + 1e-4) / 2 + 2,
            ],
        )
        slots = nn.Dense(width)(
            jnp.concatenate([pool_evidence(slots, setups.is_valid), state], axis=-1)
        )
        whole = join_features(
            [
                apply_softsign(scene.scale_error, 0.01),
                jnp.log(fit.roughness + 1e-4) + 5,
                jnp.log(fit.scale_std + 1e-4) + 6,
            ],
            [
                jnp.abs(apply_softsign(scene.rotation, 0.03)),
                scene.rotation,
                jnp.abs(apply_softsign(violations, 0.05)),
                pool_evidence(sources, setups.is_valid),
            ],
        )
        room = tokens.room + 0.5 * nn.Dense(width)(whole) + jnp.pad(slots, ((0, 1), (0, 0)))
        tokens = AttentionLayer()(Tokens(peaks, room), setups.is_valid)
        tokens = Tokens(nn.RMSNorm()(tokens.peaks), nn.RMSNorm()(tokens.room))

        slots = jnp.asarray(tokens.room[:-1])
        whole = nn.relu(nn.Dense(width)(jnp.append(tokens.room[-1], slots[:6].mean(axis=0))))
        rows = jnp.vstack([slots, nn.Dense(width)(slots[EXTENT_WALLS].reshape(3, -1))])
        hidden = nn.relu(nn.Dense(width)(rows) + nn.Dense(width)(whole))
        is_right, is_detected = 3 * create_output(2)(hidden).T
        score, is_misoriented = 3 * create_output(2)(whole)
        is_counted = jnp.append(scene.is_active, np.zeros(3, bool))
        score += 3 * (create_output(1)(hidden)[:, 0] * is_counted).sum()
        has_moved = (
            3 * create_output(1)(nn.relu(nn.Dense(width)(tokens.peaks[:, 0]) + whole))[:, 0] - 3
        )
        peak_types = 2 * create_output(3)(tokens.peaks)
        embeddings = nn.Dense(16)(hidden)
        return tokens, Assessment(
            is_right,
            is_detected[:6],
            score,
            peak_types,
            has_moved,
            is_misoriented - 3,
            embeddings,
            explained,
        )


def _match_scene(
    scene: Scene, source: Array, observation: Observation, weights: Array, values: Array
) -> tuple[Array, Array, Array, Array]:
    """Return features of each peak and each slot, the slots' peaks' `values`, and `explained`."""
    paths = predict_paths(scene, source, observation.setup)
    along, lateral = compute_residuals(observation, paths.delays, paths.cosines)
    gates = jnp.stack([compute_gate(along, lateral, index) for index in (0, 1)]) * paths.is_visible
    peak_features = jnp.concatenate(list(jnp.minimum(gates @ PEAK_CLASSES, 2)), axis=-1)
    totals = peak_features.reshape(len(along), 2, -1, 3).sum(axis=2) / np.arange(1, 4)
    totals = totals.sum(axis=-1)
    # A peak that several paths claim is shared between them.
    shares = weights.T / jnp.maximum(totals.T, 1)
    per_path = jnp.vstack([jnp.einsum("gk,gkn->gn", shares, gates), paths.is_visible])
    slot_features = jnp.log1p(per_path @ SLOT_CLASSES).reshape(3, SLOT_COUNT, -1).swapaxes(0, 1)
    slot_peaks = (gates[1] @ (SLOT_MEMBERSHIP / ORDERS[:, None] ** 2).astype("f4")).T @ values / 2
    return (
        peak_features,
        slot_features.reshape(SLOT_COUNT, -1),
        slot_peaks,
        jnp.minimum(totals[:, 1], 1),
    )
