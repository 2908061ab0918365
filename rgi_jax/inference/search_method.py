"""The `hybrid` and `model` methods: the search of `solver`, from recordings to a result."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray, is_valid
from rgi_jax.inference.crnn_method import predict_room
from rgi_jax.inference.search_notes import (
    describe_ambiguities,
    describe_array_tilt,
    describe_violations,
)
from rgi_jax.inference.search_summary import build_search_result
from rgi_jax.inference.speed_of_sound import (
    MAX_SCALE_ERRORS,
    compute_air_fraction,
    create_scale_error,
    describe_scale,
)
from rgi_jax.inference.user_constraints import PAPER_BOUNDS, UserConstraints, WallBounds
from rgi_jax.result import Result
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording
from rgi_jax.solver.facts import HARD_PENALTY, SOFT_PENALTY, VIOLATION_THRESHOLD, PriorConstraints
from rgi_jax.solver.forward import scenes_to_rooms
from rgi_jax.solver.modes import Mode, select_best_mode
from rgi_jax.solver.posterior import Posterior, compute_temperature
from rgi_jax.solver.scene import Scenes, wrap_to_right_angle
from rgi_jax.solver.solve import find_modes
from rgi_jax.solver.tuning import ACOUSTICS
from rgi_jax.solver.view import View, build_view

OUTLIER_FRACTION, OUTLIER_MARGIN = 0.35, 10.0  # of the best position's log odds, and a margin
SCALE_MARGIN = 8.0  # tempered nats by which a wrong scale must beat every room at the right one


def run_search(
    recordings: list[PreprocessedRecording],
    fs: float,
    array: AnyArray,
    constraints: UserConstraints,
    positions: list[int],
    *,
    method: str,
    checkpoint: Any,
    is_speed_given: bool,
) -> Result:
    """Run the search. With `method="model"`, the result lies within the default bounds."""
    first = recordings[0]
    if checkpoint is not None and first.rank > 1:
        raise InputError(
            f"the network reads a line, but the array spans {first.rank} dimensions. "
            "Omit checkpoint."
        )
    observations = tuple(
        build_view(recording, constraints.get_distance_range(k))
        for k, recording in enumerate(recordings)
    )
    air_fraction = compute_air_fraction(
        observations[0].direct.relative_aperture_std, is_speed_given
    )
    temperature = compute_temperature(observations)
    posterior = Posterior(
        observations,
        _build_prior_constraints(
            constraints,
            air_fraction,
            SOFT_PENALTY * temperature,
            temperature / ACOUSTICS.temperature,
        ),
    )
    proposing = method == "hybrid" and first.rank == 1
    modes = find_modes(posterior, partial(_propose_scene, first, checkpoint) if proposing else None)
    if not modes:
        raise InputError("no room contains both the array and the direct sound's source.")
    _check_scale(modes, fs, array, first, is_speed_given)
    best = select_best_mode(modes)
    _check_one_room(best, observations, positions)

    # Constraints may be wrong, so the search may violate them, but the result must not.
    binding = constraints.add_default_bounds(PAPER_BOUNDS) if method == "model" else constraints
    hard_posterior = replace(
        posterior,
        constraints=_build_prior_constraints(
            binding, air_fraction, HARD_PENALTY, float(posterior.constraints.placement_prior_weight)
        ),
    )
    selected_mode, notes = best, []
    if not _is_within_constraints(hard_posterior, best) or (
        binding.specified_names and not _contains_sources(best)
    ):
        modes += find_modes(hard_posterior, scoring_constraints=posterior.constraints)
        allowed = [
            mode
            for mode in modes
            if _contains_sources(mode) and _is_within_constraints(hard_posterior, mode)
        ]
        if not allowed:
            raise InputError("no room fits both the direct sound and the constraints or bounds.")
        selected_mode = select_best_mode(allowed)
        if not _is_within_constraints(
            replace(
                hard_posterior,
                constraints=_build_prior_constraints(constraints, air_fraction, HARD_PENALTY),
            ),
            best,
        ):
            violated_names = [
                name
                for name in constraints.specified_names
                if _is_constraint_violated(posterior, _select_constraint(constraints, name), best)
            ]
            unconstrained_result = build_search_result(
                best, modes, posterior, recordings, UserConstraints(), method
            )
            notes.append(describe_violations(violated_names, unconstrained_result))
    result = build_search_result(selected_mode, modes, posterior, recordings, constraints, method)
    notes += describe_scale(
        float(selected_mode.scene.scale_error[0, 0]),
        selected_mode.scale_error_std,
        first.speed_of_sound,
        is_speed_given,
    ) + describe_ambiguities(result)
    return replace(result, notes=(*notes, *describe_array_tilt(selected_mode, result)))


def _check_one_room(mode: Mode, observations: tuple[View, ...], positions: list[int]) -> None:
    """Raise `InputError` if the room explains almost none of one position's specular echoes."""
    log_likelihood_ratios = mode.log_likelihood_ratios.sum(axis=1)
    for position, log_ratio, observation in zip(
        positions, log_likelihood_ratios, observations, strict=True
    ):
        if (
            observation.evidence.diffuse_fraction < 0.5
            and log_ratio < OUTLIER_FRACTION * log_likelihood_ratios.max() - OUTLIER_MARGIN
        ):
            raise InputError(
                f"position {position + 1} does not seem to be in the same room as the others, "
                "or the array was moved between them."
            )


def _contains_sources(mode: Mode) -> bool:
    scenes = (mode.scene.select_source(index) for index in range(len(mode.log_likelihood_ratios)))
    return all(bool(is_valid(scenes_to_rooms(scene)).all()) for scene in scenes)


def _is_within_constraints(hard_posterior: Posterior, mode: Mode) -> bool:
    """Return whether `mode` scores as well under hard constraints as under soft ones."""
    hard_posterior = replace(hard_posterior, use_polygon_model=mode.use_polygon_model)
    lenient = replace(
        hard_posterior,
        constraints=hard_posterior.constraints._replace(penalty=np.array(VIOLATION_THRESHOLD)),
    )
    return bool(hard_posterior(mode.scene)[0] > lenient(mode.scene)[0] - 1)


def _is_constraint_violated(posterior: Posterior, constraint: UserConstraints, mode: Mode) -> bool:
    def replace_measured_distances(observations: tuple[View, ...]) -> tuple[View, ...]:
        measured_distance = (
            np.array(constraint.get_distance_range(k), np.float32) for k in range(len(observations))
        )
        return tuple(
            observation._replace(
                direct=observation.direct._replace(measured_distance=next(measured_distance))
            )
            for observation in observations
        )

    prior_constraints = _build_prior_constraints(
        constraint, float(posterior.constraints.air_fraction), HARD_PENALTY
    )
    return not _is_within_constraints(
        Posterior(replace_measured_distances(posterior.observations), prior_constraints), mode
    )


def _propose_scene(recording: PreprocessedRecording, checkpoint: Any) -> Scenes:
    """Return the network's room, rotated from the line's frame into the elements' frame."""
    scene = Scenes.from_room(predict_room(recording, checkpoint))
    rotation = np.arctan2(recording.axes[0, 1], recording.axes[0, 0])
    scene.angles[:] += rotation
    scene.yaw[:] = scene.angles[0] + wrap_to_right_angle(scene.angles - scene.angles[0]).mean()
    scene.source()[:] = recording.axes.T @ scene.source()
    return scene


def _build_prior_constraints(
    constraints: UserConstraints,
    air_fraction: float,
    penalty: float,
    placement_prior_weight: float = 1.0,
) -> PriorConstraints:
    pytree = constraints.build_pytree(np.zeros((0, 2)), 0.0)
    values = pytree.ranges, pytree.nearer, min(pytree.max_tilt, np.pi / 2), pytree.is_rectangular
    return PriorConstraints(
        *(
            np.asarray(value, "f4")
            for value in (*values, penalty, placement_prior_weight, air_fraction)
        )
    )


def _select_constraint(constraints: UserConstraints, name: str) -> UserConstraints:
    if hasattr(constraints.bounds, name):
        return UserConstraints(WallBounds(**{name: getattr(constraints.bounds, name)}))
    return UserConstraints(WallBounds(), **{name: getattr(constraints, name)})


def _check_scale(
    modes: list[Mode],
    fs: float,
    array: AnyArray,
    recording: PreprocessedRecording,
    is_speed_given: bool,
) -> None:
    """Raise `InputError` if a room at another scale clearly beats every room at the stated one."""
    best, limit = max(modes, key=lambda mode: mode.score), MAX_SCALE_ERRORS[is_speed_given]
    error = float(best.scene.scale_error[0, 0])
    within = [mode.score for mode in modes if abs(mode.scene.scale_error[0, 0]) <= limit]
    if (
        abs(error) - 2 * best.scale_error_std > limit
        and best.score >= max(within, default=-np.inf) + SCALE_MARGIN
    ):
        raise create_scale_error(error, fs, array, recording)
