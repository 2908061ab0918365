"""The network's posterior over six-wall rooms, as a distribution to sample and evaluate."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Float, PRNGKeyArray

from rgi_jax._runtime.rows import map_rows
from rgi_jax.estimator.constraints import create_open_constraints
from rgi_jax.estimator.grid import DISTANCE_GRID, GRID_EDGES
from rgi_jax.estimator.refinement import refine_scene
from rgi_jax.geometry import Array, Room
from rgi_jax.geometry.rooms import make_enclosing_room, normals_to_tilts
from rgi_jax.geometry.scene import (
    Scene,
    compute_upright_normals,
    convert_to_level_frame,
    count_quarter_turns,
    rotate_vectors,
)
from rgi_jax.network.cost_volume.model import CostVolumeNetwork
from rgi_jax.network.cost_volume.posterior import rank_hypotheses
from rgi_jax.signal.observation import Observation

# Standard deviations about a hypothesis that is right, and about one that is wrong.
DISTANCE_STD = 0.015  # metres; if it is wrong, the distance follows its marginal instead
TILT_STDS = np.radians([0.6, 12.0]).astype(np.float32)
MICROPHONE_STDS = np.array([0.04, 1.0], np.float32)  # metres
# The distribution of a wall's distance when the responses hold no evidence.
PRIOR_MARGINAL = np.diff(GRID_EDGES) * (DISTANCE_GRID > 0) * np.exp(-np.abs(DISTANCE_GRID) / 3)
PRIOR_MARGINAL /= PRIOR_MARGINAL.sum()


class RoomPosterior(NamedTuple):
    """A mixture over hypotheses, within each of which the walls are independent.

    A wall is near its hypothesis with its probability, and otherwise follows a broad distribution.
    The walls of an L or a T are its outer ones, and the microphone is the first position's.

    Attributes:
        log_weights: Of the hypotheses.
        rooms: The hypotheses. Their absorption is 0.
        probabilities: That each wall is right.
        marginals: The probability of each cell of `DISTANCE_GRID`.
    """

    log_weights: Float[Array, "*batch hypotheses"]
    rooms: Room
    probabilities: Float[Array, "*batch hypotheses 6"]
    marginals: Float[Array, "*batch hypotheses 6 cells"]

    def sample(self, key: PRNGKeyArray, count: int) -> Room:
        """Return `count` rooms on a new leading axis, each widened to enclose its microphone."""
        return _sample_rooms(self, key, count)

    def log_prob(self, rooms: Room) -> Float[Array, "..."]:
        """Return the log density of the distances, tilts and microphone; batch axes broadcast."""
        return _compute_log_density(self, rooms)


def _get_microphone_probabilities(probabilities: Array) -> Array:
    """The microphone is right if the wall that is least certain of the six is right."""
    return probabilities.min(axis=-1)


@partial(jax.jit, static_argnames="count")
def _sample_rooms(posterior: RoomPosterior, key: PRNGKeyArray, count: int) -> Room:
    choice_key, cell_key, normal_key, uniform_key = jax.random.split(key, 4)
    shape = (count, *posterior.log_weights.shape[:-1])
    choices = jax.random.categorical(choice_key, posterior.log_weights, shape=shape)

    def select_hypotheses(values: Array) -> Array:
        indices = choices.reshape(shape + (1,) * (values.ndim + 1 - len(shape)))
        return jnp.take_along_axis(values[None], indices, len(shape)).squeeze(len(shape))

    _, rooms, probabilities, marginals = jax.tree.map(select_hypotheses, posterior)
    noise, uniform = (
        jax.random.normal(normal_key, (*shape, 13)),
        jax.random.uniform(uniform_key, (*shape, 13)),
    )
    is_right = uniform[..., :6] < probabilities
    is_located = uniform[..., 6:7] < _get_microphone_probabilities(probabilities)[..., None]
    cells = jax.random.categorical(cell_key, jnp.log(marginals + 1e-30))
    lower, upper = jnp.asarray(GRID_EDGES)[cells], jnp.asarray(GRID_EDGES)[cells + 1]
    guesses = lower + uniform[..., 7:] * (upper - lower)
    rooms = rooms._replace(
        distances=jnp.where(is_right, rooms.distances + DISTANCE_STD * noise[..., :6], guesses),
        tilts=rooms.tilts + jnp.where(is_right[..., :4], *TILT_STDS) * noise[..., 6:10],
        microphone=rooms.microphone + jnp.where(is_located, *MICROPHONE_STDS) * noise[..., 10:],
    )
    return make_enclosing_room(rooms)


@jax.jit
def _compute_log_density(posterior: RoomPosterior, rooms: Room) -> Array:
    distances, tilts, microphone = (field[..., None, :] for field in rooms[:3])
    hypotheses, probabilities = posterior.rooms, posterior.probabilities.clip(1e-6, 1 - 1e-6)
    # Interpolating between the cells' centres gives the density a gradient.
    densities = jnp.vectorize(jnp.interp, signature="(),(n),(n)->()")(
        distances, DISTANCE_GRID, posterior.marginals / np.diff(GRID_EDGES)
    )
    is_in_range = (distances > 0) & (distances < GRID_EDGES[-1])
    right, wrong = (
        jnp.insert(norm.logpdf(tilts, hypotheses.tilts, std), np.array([4, 4]), 0, axis=-1)
        for std in TILT_STDS
    )
    right += jnp.log(probabilities) + norm.logpdf(distances, hypotheses.distances, DISTANCE_STD)
    wrong += jnp.log1p(-probabilities) + jnp.log(densities * is_in_range + 1e-12)
    located, lost = (
        norm.logpdf(microphone, hypotheses.microphone, std).sum(axis=-1) for std in MICROPHONE_STDS
    )
    probability = _get_microphone_probabilities(probabilities)
    totals = jnp.logaddexp(right, wrong).sum(axis=-1)
    totals += jnp.logaddexp(located + jnp.log(probability), lost + jnp.log1p(-probability))
    return jax.nn.logsumexp(posterior.log_weights + totals, axis=-1)


def compute_room_posterior(
    variables: Any, observations: Observation, azimuth: Array, model: CostVolumeNetwork
) -> RoomPosterior:
    """Return the posterior of one room, whose observations' x axis is at `azimuth` radians."""
    is_valid = observations.setup.is_valid
    has_evidence, constraints = is_valid.any(), create_open_constraints(len(is_valid))
    setup = observations.setup._replace(is_valid=is_valid | ~has_evidence)
    observations = observations._replace(setup=setup)
    ranked, logits, scores = rank_hypotheses(
        variables, observations, constraints, jnp.int32(0), jnp.asarray(True), model
    )

    def describe_hypothesis(
        scene: Scene, peak_logits: Array, logits: Array, marginals: Array
    ) -> tuple:
        # The network's own refinement has no derivatives, and this last step supplies them.
        weights = jax.nn.sigmoid(peak_logits)
        scene = refine_scene(scene, observations, weights, constraints, step_count=1).scene
        turns = count_quarter_turns(scene.rotation[0] + azimuth)
        walls = jnp.where(np.arange(6) < 4, (np.arange(6) - turns) % 4, np.arange(6))
        normals = rotate_vectors(compute_upright_normals(scene)[walls], azimuth, 2)
        source = rotate_vectors(
            convert_to_level_frame(scene.sources[0], scene.rotation), azimuth, 2
        )
        tilts = normals_to_tilts(normals[:4, 0] + 1j * normals[:4, 1])
        scale = 1 / (1 + scene.scale_error)
        room = Room(scale * scene.distances[walls], tilts, scale * source, jnp.zeros(6))
        marginals = jnp.where(has_evidence, jnp.exp(marginals[walls]), PRIOR_MARGINAL)
        return room, jax.nn.sigmoid(logits[walls]) * has_evidence, marginals

    hypotheses = ranked.fits.scene, ranked.assessments.peak_types[..., 0], logits, ranked.marginals
    return RoomPosterior(jax.nn.log_softmax(scores), *map_rows(describe_hypothesis, *hypotheses))
