"""From preprocessed recordings to a posterior and a refined solution: the host's side of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from rgi_jax._runtime.compiled import jit_with_stored_trace
from rgi_jax.estimator.constraints import RANGE_NAMES, Constraints
from rgi_jax.estimator.solution import Posterior, Solution, compute_solution, measure_violations
from rgi_jax.geometry import Array
from rgi_jax.geometry.scene import Scene
from rgi_jax.inference.user_constraints import UserConstraints
from rgi_jax.signal.observation import Observation, choose_azimuth, extract_observation
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

PADDED_POSITION_COUNTS = (1, 3, 8, 32)  # each is compiled once
VIOLATION_TOLERANCE = 0.04  # metres; the final fit and clipping remove less
GIVEN_LATENCY_TOLERANCE = 0.005  # metres of path
CONSTRAINT_NAMES = (*RANGE_NAMES, "nearer", "microphone_distance")

Method = Callable[[Observation, Constraints], Posterior]


class Estimate(NamedTuple):
    """One room, as NumPy arrays in a frame whose x axis is at `azimuth` radians.

    Attributes:
        observations, posterior, solution: The inputs and outputs of the method.
        unconstrained: The posterior that the echoes prefer, if it violates the constraints.
        violated: The names of the user's constraints that it violates.
    """

    azimuth: float
    observations: Observation
    posterior: Posterior
    solution: Solution
    unconstrained: Posterior | None
    violated: tuple[str, ...]


def estimate_room(
    recordings: Sequence[PreprocessedRecording],
    constraints: UserConstraints,
    method: Method,
    *,
    is_refined: bool = True,
) -> Estimate:
    """Run `method`, and again with binding constraints if its room violates them."""
    azimuth, count = choose_azimuth(recordings[0]), len(recordings)
    padded_count = next(size for size in PADDED_POSITION_COUNTS if size >= count)
    rows = np.minimum(np.arange(padded_count), count - 1)
    per_position = [extract_observation(recording, azimuth) for recording in recordings]
    observations = jax.tree.map(lambda *leaves: np.stack(leaves)[rows], *per_position)
    is_valid = np.arange(padded_count) < count
    observations = observations._replace(setup=observations.setup._replace(is_valid=is_valid))
    padded = [recordings[row] for row in rows]
    pytree = build_constraints(padded, constraints.select_positions(rows.tolist()), azimuth)
    binding = pytree._replace(is_binding=np.asarray(True))

    posterior, unconstrained = jax.device_get(method(observations, pytree)), None
    violations = np.asarray(_measure_violations(posterior.scene, binding, is_valid))
    names = np.append(
        np.roll(CONSTRAINT_NAMES[:4], -round(azimuth / (np.pi / 2))), CONSTRAINT_NAMES[4:]
    )
    violated = tuple(names[violations > VIOLATION_TOLERANCE].tolist())
    if abs(posterior.scene.rotation[0]) > binding.max_tilt + np.radians(1):
        violated += ("tilt_deg",)
    if violated:
        posterior, unconstrained = jax.device_get(method(observations, binding)), posterior
    weights = posterior.peak_probabilities[..., 0]
    solution = _compute_solution(
        posterior.scene, observations, weights, pytree, np.asarray(is_refined)
    )
    return Estimate(
        azimuth, observations, posterior, jax.device_get(solution), unconstrained, violated
    )


def build_constraints(
    recordings: Sequence[PreprocessedRecording], constraints: UserConstraints, azimuth: float
) -> Constraints:
    """Return the constraints as a pytree, in which a given latency fixes a source's distance."""
    distance_ranges = [
        recording.direct.arrival + GIVEN_LATENCY_TOLERANCE * np.array([-1, 1])
        if recording.is_latency_fixed
        else constraints.get_distance_range(index)
        for index, recording in enumerate(recordings)
    ]
    return constraints.build_pytree(np.array(distance_ranges), azimuth)


def bind_network(network: Any, is_refined: bool) -> Method:
    """Return the method that runs a trained cost-volume `Network`."""
    fixed = np.int32(0), np.asarray(is_refined)
    return lambda *inputs: _estimate_posterior(
        network.variables, *inputs, *fixed, model=network.model
    )


@jit_with_stored_trace
def _measure_violations(
    scene: Scene, constraints: Constraints, is_valid: Bool[Array, "positions"]
) -> Array:
    return measure_violations(scene, constraints, is_valid)


@jit_with_stored_trace
def _compute_solution(
    scene: Scene,
    observations: Observation,
    weights: Array,
    constraints: Constraints,
    is_refined: Array,
) -> Solution:
    return compute_solution(scene, observations, weights, constraints, is_refined)


def _run_network(
    variables: Any,
    observations: Observation,
    constraints: Constraints,
    seed: Int[Array, ""],
    is_refined: Array,
    model: Any,
) -> Posterior:
    from rgi_jax.network.cost_volume.posterior import estimate_posterior

    return estimate_posterior(variables, observations, constraints, seed, is_refined, model)


_estimate_posterior = jit_with_stored_trace(_run_network, static_argnames="model")
