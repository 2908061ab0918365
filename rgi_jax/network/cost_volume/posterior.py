"""Run the trained network on one room, and select and calibrate its best hypothesis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.estimator.constraints import Constraints
from rgi_jax.estimator.solution import Posterior, measure_violations
from rgi_jax.geometry import Array
from rgi_jax.geometry.scene import count_quarter_turns
from rgi_jax.network.cost_volume.model import (
    CostVolumeNetwork,
    Hypotheses,
    create_steps,
    select_ranked,
)
from rgi_jax.signal.observation import Observation

# For each iteration and chain. Every chain ends with its most probable choices.
TEMPERATURES = np.outer([1.0, 0.9, 0.6, 0.25, 0.0], np.linspace(0.3, 1.1, 6)).astype(np.float32)
VIOLATION_PENALTY = 100.0  # of the score, for each metre by which a binding constraint is violated


def estimate_posterior(
    variables: Any,
    observations: Observation,
    constraints: Constraints,
    seed: Int[Array, ""],
    is_refined: Bool[Array, ""],
    model: CostVolumeNetwork,
    temperatures: Float[np.ndarray, "iterations chains"] = TEMPERATURES,
) -> Posterior:
    """Estimate one room from its peaks. This is pure, so it runs under `jit` and `vmap`.

    Args:
        variables: The trained weights of `model`.
        observations: With a leading axis of positions.
        constraints: The user's bounds.
        seed: For the chains' samples.
        is_refined: Whether each iteration ends with Gauss-Newton steps.
        model: The architecture.
        temperatures: Of each iteration of each chain.
    """
    ranked, logits, scores = rank_hypotheses(
        variables, observations, constraints, seed, is_refined, model, temperatures
    )
    is_valid, scenes, assessments = (
        observations.setup.is_valid,
        ranked.fits.scene,
        ranked.assessments,
    )
    best, weights = scores.argmax(), jax.nn.softmax(scores)
    scene, assessment = jax.tree.map(lambda leaf: leaf[best], (scenes, assessments))

    turns = count_quarter_turns(scenes.rotation[:, :1] - scene.rotation[0])
    walls = jnp.where(np.arange(6) < 4, (np.arange(6) - turns) % 4, np.arange(6))
    marginals = jnp.take_along_axis(jnp.exp(ranked.marginals), walls[..., None], axis=1)
    return Posterior(
        scene=scene,
        probabilities=jax.nn.sigmoid(logits[best]),
        detection_probabilities=jax.nn.sigmoid(assessment.is_detected),
        marginals=(weights[:, None, None] * marginals).sum(axis=0),
        peak_probabilities=jax.nn.sigmoid(assessment.peak_types),
        moved_probabilities=(weights[:, None] * jax.nn.sigmoid(assessments.has_moved)).sum(axis=0)
        * is_valid,
        misoriented_probability=(weights * jax.nn.sigmoid(assessments.is_misoriented)).sum(),
        alternatives=scenes,
        weights=weights,
    )


def rank_hypotheses(
    variables: Any,
    observations: Observation,
    constraints: Constraints,
    seed: Int[Array, ""],
    is_refined: Bool[Array, ""],
    model: CostVolumeNetwork,
    temperatures: Float[np.ndarray, "iterations chains"] = TEMPERATURES,
) -> tuple[Hypotheses, Float[Array, "ranked 17"], Float[Array, "ranked"]]:
    """Return the last two hypotheses of each chain, with their confidence logits and scores."""
    is_valid, count = observations.setup.is_valid, 2 * temperatures.shape[1]
    steps = create_steps(jax.random.key(seed), temperatures, is_valid)
    output: Any = model.apply(variables, observations, constraints, steps, count, None, is_refined)
    ranked = select_ranked(output.hypotheses, count)
    scenes, assessments = ranked.fits.scene, ranked.assessments
    violations = jax.vmap(measure_violations, (0, None, None))(scenes, constraints, is_valid).sum(
        axis=1
    )
    scores = (
        jnp.nan_to_num(assessments.score, nan=-1e6)
        - VIOLATION_PENALTY * violations * constraints.is_binding
    )
    return ranked, output.confidence_logits, scores
