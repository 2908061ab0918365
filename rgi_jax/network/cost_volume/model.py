"""The whole estimator from peaks to probabilities, as one Flax module with fixed shapes."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from rgi_jax._runtime.rows import map_rows
from rgi_jax.estimator.constraints import Constraints
from rgi_jax.estimator.refinement import Fit, refine_scene
from rgi_jax.geometry import Array
from rgi_jax.geometry.scene import (
    SLOT_DIRECTIONS,
    WALL_BASES,
    Scene,
    count_quarter_turns,
    rotate_wall_labels,
)
from rgi_jax.network.config import NetworkConfig
from rgi_jax.network.cost_volume.assessment import Assessment, Assessor
from rgi_jax.network.cost_volume.confidence import ConfidenceHead
from rgi_jax.network.cost_volume.encoder import Encoder
from rgi_jax.network.cost_volume.layers import Inputs, Tokens, create_output
from rgi_jax.network.cost_volume.lookup import build_peak_table
from rgi_jax.network.cost_volume.nuisance_scan import NuisanceScan
from rgi_jax.network.cost_volume.sampling import Step
from rgi_jax.network.cost_volume.wall_scan import WallScan
from rgi_jax.signal.observation import Observation, locate_points

INITIAL_DISTANCES = np.array([0.5, 2.5, 4.5, 2.5, 1.0, 1.6], np.float32)


class Hypotheses(NamedTuple):
    """What each iteration of each chain ends with; those are the two leading axes.

    Attributes:
        fits, assessments: The refined scene, and the network's logits about it.
        marginals: Each wall's log probabilities on the distance grid.
        choice_losses, proposal_losses: Of the scans; zero unless the truth was given.
    """

    fits: Fit
    assessments: Assessment
    marginals: Float[Array, "*batch 6 cells"]
    choice_losses: Float[Array, "*batch"]
    proposal_losses: Float[Array, "*batch"]


class Output(NamedTuple):
    """Every hypothesis, and the confidence head's logits for those of the last iterations."""

    hypotheses: Hypotheses
    confidence_logits: Float[Array, "ranked 17"]
    peak_logits: Float[Array, "positions peaks"]


def select_ranked(hypotheses: Hypotheses, count: int) -> Hypotheses:
    """Return the last `count` hypotheses, along one leading axis."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[-count:], hypotheses)


def create_steps(
    key: PRNGKeyArray, temperatures: Float[Array, "iterations chains"], is_valid: Array
) -> Step:
    """Return the chains' settings. They take the valid positions in turn as their anchor."""
    turns = jnp.arange(temperatures.shape[1]) % is_valid.sum()
    anchors = jnp.broadcast_to(jnp.argsort(~is_valid)[turns], temperatures.shape)
    return Step(
        jax.random.split(key, temperatures.shape),
        jnp.asarray(temperatures),
        anchors,
        jnp.zeros(temperatures.shape),
    )


class Iteration(nn.Module):
    """Scan the nuisance parameters, scan the walls, refine, and assess the result."""

    @nn.compact
    def __call__(
        self,
        state: tuple[Tokens, Scene, Array],
        step: Step,
        inputs: Inputs,
        truth: Scene | None,
        is_refined: bool | Array,
    ) -> tuple[tuple[Tokens, Scene, Array], Hypotheses]:
        context, previous, peak_logits = state
        tokens, scene, nuisance_loss = NuisanceScan()(
            context, context, previous, inputs, step, truth
        )
        if truth is not None:
            truth = rotate_wall_labels(
                truth, count_quarter_turns(truth.rotation[0] - scene.rotation[0])
            )
        scan = WallScan()(tokens, context, scene, previous, inputs, step, truth)
        arguments = scan.scene, inputs.observations, nn.sigmoid(peak_logits), inputs.constraints
        fit = refine_scene(
            *jax.lax.stop_gradient(arguments),
        )
        unrefined = jax.tree.map(jnp.zeros_like, fit)._replace(scene=scan.scene)
        fit = jax.tree.map(partial(jnp.where, is_refined), fit, unrefined)
        tokens, assessment = Assessor()(scan.tokens, fit, inputs, step.anchor)
        hypothesis = Hypotheses(
            fit, assessment, scan.marginals, nuisance_loss + scan.choice_loss, scan.proposal_loss
        )
        return (tokens, fit.scene, assessment.peak_types[..., 0]), hypothesis


class CostVolumeNetwork(nn.Module):
    """Runs several chains of iterations from the same start, and judges what they end with."""

    config: NetworkConfig

    @nn.compact
    def __call__(
        self,
        observations: Observation,
        constraints: Constraints,
        steps: Step,
        ranked_count: int,
        truth: Scene | None = None,
        is_refined: bool | Array = True,
    ) -> Output:
        """Estimate one room.

        Args:
            observations: With a leading axis of positions.
            constraints: The user's bounds.
            steps: From `create_steps`.
            ranked_count: How many of the last hypotheses the confidence head compares.
            truth: In training, the true scene in the array's frame.
            is_refined: Whether each iteration ends with Gauss-Newton steps.
        """
        setup, bounds = observations.setup, constraints.distance_ranges
        setup = setup._replace(
            distance=jnp.clip(setup.distance, jnp.maximum(bounds[:, 0], 0.1), bounds[:, 1])
        )
        observations = observations._replace(setup=setup)
        inputs = Inputs(observations, jax.vmap(build_peak_table)(observations), constraints)
        tokens = Tokens(
            *(
                nn.RMSNorm()(part)
                for part in Encoder(self.config.token_width, self.config.encoder_layers)(inputs)
            )
        )
        peak_logits = 2 * create_output(1)(tokens.peaks)[..., 0]
        sources = jax.vmap(locate_points)(
            setup, setup.direct_cosines, setup.distance, 0 * setup.distance
        )
        normals, distances = WALL_BASES[SLOT_DIRECTIONS, 0], INITIAL_DISTANCES[SLOT_DIRECTIONS]
        scene = Scene(normals, distances, jnp.zeros(4, int), jnp.zeros(3), jnp.zeros(()), sources)
        chain_count = steps.temperature.shape[1]
        state = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (chain_count, *leaf.shape)),
            (tokens, scene, peak_logits),
        )
        if self.is_initializing():
            first_state = jax.tree.map(lambda leaf: leaf[0], state)
            first_step = jax.tree.map(lambda leaf: leaf[0, 0], steps)
            Iteration(name="iteration")(first_state, first_step, inputs, truth, is_refined)
        # Plain JAX loops trace the iteration once, where Flax's lifted ones trace it repeatedly.
        apply = partial(
            Iteration(parent=None).apply, {"params": self.variables["params"]["iteration"]}
        )

        def run_iteration(states: tuple, steps: Step) -> tuple[tuple, Hypotheses]:
            return map_rows(
                lambda state, step: apply(state, step, inputs, truth, is_refined), states, steps
            )

        _, hypotheses = jax.lax.scan(run_iteration, state, steps)
        ranked = select_ranked(hypotheses, ranked_count)
        logits = ConfidenceHead()(ranked.fits.scene, ranked.assessments, ranked.marginals)
        return Output(hypotheses, logits, peak_logits)
