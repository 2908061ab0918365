"""The training objective of the cost-volume network."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from optax import sigmoid_binary_cross_entropy as compute_binary_loss

from rgi_jax.estimator.grid import GRID_EDGES
from rgi_jax.estimator.paths import (
    ORDERS,
    SLOT_MEMBERSHIP,
    compute_residuals,
    predict_arrivals,
    predict_paths,
)
from rgi_jax.estimator.solution import compare_scenes
from rgi_jax.geometry import Array
from rgi_jax.geometry.planes import compute_lengths
from rgi_jax.geometry.scene import (
    Scene,
    convert_to_level_frame,
    count_quarter_turns,
    rotate_wall_labels,
)
from rgi_jax.network.cost_volume.lookup import compute_gate
from rgi_jax.network.cost_volume.model import Output, select_ranked
from rgi_jax.signal.observation import Observation

MIXTURE_WEIGHT = 0.35  # of the chains' joint likelihood, which lets each commit to one solution
MAX_ERROR = 1.0  # metres


class Targets(NamedTuple):
    """The truth about one room, in the array's frame and at the assumed speed of sound.

    Attributes:
        scene: The true scene.
        reflectors: As `simulate_layout` returns them.
        has_moved: Whether a recording does not share the first one's room and pose.
    """

    scene: Scene
    reflectors: Float[Array, "*batch positions reflectors 4"]
    has_moved: Bool[Array, "*batch positions"]


def label_right_walls(scene: Scene, truth: Scene) -> Bool[jax.Array, "17"]:
    """Return which slots and extents are right, after each scene's own scale correction."""
    scale = 1 / (1 + scene.scale_error)
    true_metres = truth._replace(distances=truth.distances / (1 + truth.scale_error))
    normals = convert_to_level_frame(
        truth.normals, jnp.asarray(truth.rotation).at[2].multiply(jnp.abs(truth.rotation[2]) < 1)
    )
    return compare_scenes(scene, true_metres, normals, scale).any(axis=1)


def compute_loss(
    output: Output, observations: Observation, targets: Targets
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Return one room's loss, and its terms and accuracies by name."""
    hypotheses, truth, is_valid = output.hypotheses, targets.scene, observations.setup.is_valid
    scenes, assessments = hypotheses.fits.scene, hypotheses.assessments
    is_misoriented = jnp.abs(truth.rotation[2]) > 1
    is_consistent = ~is_misoriented & ~(targets.has_moved & is_valid).any()
    is_right = jax.vmap(jax.vmap(label_right_walls, (0, None)), (0, None))(scenes, truth)
    is_counted = jnp.pad(scenes.is_active, ((0, 0), (0, 0), (0, 3)), constant_values=True)

    turns = count_quarter_turns(truth.rotation[0] - scenes.rotation[..., :1])
    walls = jnp.where(np.arange(6) < 4, (np.arange(6) - turns) % 4, np.arange(6))
    cells = (truth.distances[:6, None] > GRID_EDGES[1:-1]).sum(axis=1)[walls]
    marginal_losses = -jnp.take_along_axis(hypotheses.marginals, cells[..., None], axis=-1)[..., 0]
    mixture = np.log(is_right.shape[1]) - jax.nn.logsumexp(-hypotheses.choice_losses, axis=1)
    choice = (
        1 - MIXTURE_WEIGHT
    ) * hypotheses.choice_losses.mean() + MIXTURE_WEIGHT * mixture.mean()

    is_active = scenes.is_active
    quality = (is_right[..., :14] * is_active).sum(-1) - 0.5 * (~is_right[..., :14] & is_active)[
        ..., 6:
    ].sum(-1)
    # Early hypotheses are ranked too, so that the score has clear contrasts to learn from.
    preferred = jax.nn.softmax(3 * quality.ravel())
    ranking = -(preferred * jax.nn.log_softmax(assessments.score.ravel())).sum()

    count = len(output.confidence_logits)
    ranked_right, ranked_counted = (
        mask.reshape(-1, 17)[-count:] for mask in (is_right, is_counted)
    )
    scores = jax.lax.stop_gradient(select_ranked(hypotheses, count).assessments.score)
    weights = 0.7 * jax.nn.softmax(3 * scores) + 0.3 / count
    confidence = weights @ (
        compute_binary_loss(output.confidence_logits, ranked_right) * ranked_counted
    ).sum(-1)

    peak_types, is_detected = jax.vmap(label_peaks, (None, 0, 0, 0))(
        truth, truth.sources, observations, targets.reflectors
    )
    is_peak = (observations.peaks.delays > 0) * (is_valid / is_valid.sum())[:, None] / 10
    is_labelled = (np.arange(3) == 0) | (targets.reflectors[:, :1, 3:] >= 0)
    peaks = compute_binary_loss(assessments.peak_types, peak_types).mean(axis=(0, 1))
    peaks = (peaks * is_labelled).sum(axis=-1)
    peaks += compute_binary_loss(output.peak_logits, peak_types[..., 0])
    is_detected = jnp.any(is_detected & is_valid[:, None], axis=0)[walls]
    has_moved = (
        compute_binary_loss(assessments.has_moved, targets.has_moved).mean(axis=(0, 1)) @ is_valid
    )
    losses = {
        "choice": choice * jnp.where(is_consistent, 1, 0.3 * ~is_misoriented),
        "proposal": hypotheses.proposal_losses.mean() * is_consistent,
        "marginal": 0.3 * marginal_losses.sum(axis=-1).mean() * ~is_misoriented,
        "assessment": (compute_binary_loss(assessments.is_right, is_right) * is_counted)
        .sum(-1)
        .mean(),
        "ranking": 2 * ranking,
        "confidence": confidence,
        "peaks": 0.5 * (peaks * is_peak).sum() * is_consistent,
        "detection": compute_binary_loss(assessments.is_detected, is_detected).mean()
        * is_consistent,
        "faults": 3
        * (has_moved + compute_binary_loss(assessments.is_misoriented, is_misoriented).mean()),
    }
    best = scores.argmax()
    is_reliable = output.confidence_logits[best, :6] > 3
    scene = jax.tree.map(lambda leaf: leaf[best], select_ranked(hypotheses, count).fits.scene)
    matched = rotate_wall_labels(truth, count_quarter_turns(truth.rotation[0] - scene.rotation[0]))
    # A wall that is out of range would otherwise decide the mean.
    errors = jnp.clip(scene.distances[:6] - matched.distances[:6], -MAX_ERROR, MAX_ERROR)
    chords = jnp.linalg.norm(scene.normals[:4] - matched.normals[:4], axis=1)
    metrics = {
        "error_cm": 100 * jnp.sqrt((errors**2).mean()),
        "error_deg": jnp.degrees(jnp.sqrt((chords**2).mean())),
        "chain_right": is_right[-1, :, :6].mean(),
        "oracle_right": ranked_right[:, :6].mean(axis=1).max(),
        "right": ranked_right[best, :6].mean(),
        "reliable": is_reliable.mean(),
        "reliable_but_wrong": (is_reliable & ~ranked_right[best, :6]).mean(),
    }
    return sum(losses.values(), jnp.zeros(())), losses | metrics


def label_peaks(
    truth: Scene, source: Array, observation: Observation, reflectors: Array
) -> tuple[Array, Array]:
    """Return each peak's types, and whether each wall has a detected echo of low order."""
    paths = predict_paths(truth, source, observation.setup)
    matches = (
        compute_gate(*compute_residuals(observation, paths.delays, paths.cosines), 1)
        * paths.is_visible
        > 0.6
    )
    echoes = predict_arrivals(
        observation.setup, reflectors[:, :3].T, compute_lengths(source), truth.scale_error
    )
    is_reflector = compute_gate(*compute_residuals(observation, *echoes), 1) > 0.6
    is_specular = matches.any(axis=1)
    types = [
        (is_reflector & (reflectors[:, 3] == kind)).any(axis=1) & ~is_specular for kind in (1, 2)
    ]
    is_matched = (matches & observation.peaks.is_detected[:, None]).any(axis=0) & (ORDERS < 3)
    return jnp.stack([is_specular, *types], axis=-1), (
        is_matched[:, None] & SLOT_MEMBERSHIP[:, :6]
    ).any(axis=0)
