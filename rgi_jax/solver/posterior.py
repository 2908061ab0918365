"""The log posterior: the prior, plus every recording's log likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax._runtime.compiled import jit_with_stored_trace, map_over_columns
from rgi_jax.geometry import Array, get_namespace, is_valid
from rgi_jax.solver import prior
from rgi_jax.solver.evidence import MAX_ECHOES
from rgi_jax.solver.facts import PriorConstraints
from rgi_jax.solver.forward import scenes_to_rooms
from rgi_jax.solver.likelihood import PathScores, scan_planes, score_paths
from rgi_jax.solver.scene import Scenes, compute_norm
from rgi_jax.solver.tuning import ACOUSTICS
from rgi_jax.solver.view import View

# Scenes per call of a compiled function, for any population size.
BATCH_SIZE, SCAN_BATCH_SIZE = 256, 16
EXCLUSION_PENALTY = 100.0  # nats
NO_SHARED_LATENCY = 1e3  # metres: a sentinel that matches no recording's latency


class Terms(NamedTuple):
    """One recording's terms of the log posterior.

    Attributes:
        room: The room's log prior, which is counted once.
        per_observation: The log prior of this recording's source, plus its log likelihood.
    """

    room: Float[Array, "batch"]
    per_observation: Float[Array, "batch"]


def compute_terms(
    scenes: Scenes,
    first_latency_path: Float[Array, "batch"],
    observation: View,
    constraints: PriorConstraints,
    path_scores: PathScores,
    use_polygon_model: bool,
) -> Terms:
    """Return the log posterior terms of scenes with one source, given their `path_scores`."""
    room = jax.tree.map(jnp.square, prior.compute_room_residuals(scenes, observation, constraints))
    source_squares = jax.tree.map(
        jnp.square,
        prior.compute_source_residuals(scenes, observation, constraints, first_latency_path),
    )
    observation_term = prior.compute_source_log_prior(
        source_squares, scenes, observation, constraints
    ) + path_scores.log_likelihood_ratios.sum(axis=0)
    if scenes.sides > 4:
        ends = (
            np.array([[-1], [1]])
            * observation.direct.half_aperture[0]
            * observation.evidence.axes[0]
        )
        observation_term = jnp.where(
            is_valid(scenes_to_rooms(scenes), ends), observation_term, prior.IMPOSSIBLE
        )
    return Terms(
        prior.compute_room_log_prior(room, scenes, observation, constraints), observation_term
    )


def sum_terms(parts: Sequence[Terms]) -> Float[Array, "batch"]:
    """Return the log posterior, up to a constant."""
    return parts[0].room + sum(part.per_observation for part in parts)


def compute_temperature(observations: Sequence[View]) -> float:
    """Return the divisor of log odds that compensates for model error correlated across paths."""
    specular_fraction = 1 - np.mean(
        [observation.evidence.diffuse_fraction for observation in observations]
    )
    return float(
        ACOUSTICS.temperature
        * (1 + ACOUSTICS.unfurnished_temperature_gain * specular_fraction)
        * len(observations) ** 0.3
    )


def compute_first_latency_paths(
    scenes: Scenes, observations: Sequence[View]
) -> list[Float[Array, "batch"]]:
    """Return per recording the first recording's latency in metres, which it may share."""
    first = observations[0].direct.propagation_distance - compute_norm(scenes.source())
    return [get_namespace(first).full_like(first, NO_SHARED_LATENCY)] + [first] * (
        len(observations) - 1
    )


@partial(jit_with_stored_trace, static_argnames="use_polygon_model")
def _compute_coarse_terms(
    scenes: Scenes,
    first_latency_path: Float[Array, "batch"],
    observation: View,
    constraints: PriorConstraints,
    use_polygon_model: bool,
) -> Terms:
    path_scores = score_paths(scenes, observation.evidence, use_polygon_model, is_coarse=True)
    return compute_terms(
        scenes, first_latency_path, observation, constraints, path_scores, use_polygon_model
    )


_scan_planes_compiled = jit_with_stored_trace(scan_planes)


@dataclass(frozen=True)
class Posterior:
    """The log posterior, which the host-side search evaluates on batches of any size.

    Attributes:
        use_polygon_model: Whether scenes may have a sloping ceiling or more sides; slower.
        required: A predicate that restricts a search to scenes that would otherwise be outscored.
        device_observations: `observations`, on the device.
    """

    observations: tuple[View, ...]
    constraints: PriorConstraints
    use_polygon_model: bool = False
    required: Callable[[Scenes], Bool[np.ndarray, "batch"]] | None = None
    device_observations: tuple[View, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not self.device_observations:
            object.__setattr__(self, "device_observations", jax.device_put(self.observations))
        object.__setattr__(self, "constraints", jax.tree.map(np.float32, self.constraints))

    @property
    def temperature(self) -> float:
        return compute_temperature(self.observations)

    @cached_property
    def device_constraints(self) -> PriorConstraints:
        return jax.device_put(self.constraints)

    def select_observations(self, *indices: int) -> Self:
        selections = (
            tuple(group[index] for index in indices)
            for group in (self.observations, self.device_observations)
        )
        return replace(self, observations=next(selections), device_observations=next(selections))

    def exclude_echoes(self, claimed: Sequence[Int[np.ndarray, "_"]]) -> Self:
        """Return a copy in which `claimed` echoes add nothing to scans and polygon scenes."""

        def mask_observation(observation: View, echoes: np.ndarray) -> View:
            unclaimed = np.isin(np.arange(MAX_ECHOES), echoes[echoes > 0], invert=True).astype("f4")
            return observation._replace(evidence=observation.evidence._replace(unclaimed=unclaimed))

        observations, device_observations = (
            tuple(map(mask_observation, group, claimed))
            for group in (self.observations, self.device_observations)
        )
        return replace(self, observations=observations, device_observations=device_observations)

    def __call__(self, scenes: Scenes) -> Float[np.ndarray, "batch"]:
        constraints, parts = self.device_constraints, []
        for index, propagation_distance in enumerate(
            compute_first_latency_paths(scenes, self.observations)
        ):
            score = partial(
                _compute_coarse_terms,
                observation=self.device_observations[index],
                constraints=constraints,
                use_polygon_model=self.use_polygon_model,
            )
            parts.append(
                map_over_columns(
                    score,
                    BATCH_SIZE // (8 if scenes.sides > 4 else 1),
                    scenes.select_source(index),
                    propagation_distance,
                )
            )
        scores = np.nan_to_num(sum_terms(parts), nan=prior.IMPOSSIBLE)
        return (
            scores if self.required is None else scores - EXCLUSION_PENALTY * ~self.required(scenes)
        )

    def scan(
        self,
        scenes: Scenes,
        normals: Float[Array, "3 batch"],
        partners: Float[np.ndarray, "5 partners batch"],
        blocked: float = 0.35,
    ) -> Float[np.ndarray, "batch distances"]:
        """Return `scan_planes`, summed over the recordings."""
        log_odds, probability = 0, np.full((1, 1), blocked, np.float32)
        for index, observation in enumerate(self.device_observations):
            log_odds += map_over_columns(
                lambda single_source, *planes, observation=observation: _scan_planes_compiled(
                    single_source, observation.evidence, *planes, probability
                ),
                SCAN_BATCH_SIZE,
                scenes.select_source(index),
                normals,
                partners,
                axis=0,
            )
        return np.asarray(log_odds)
