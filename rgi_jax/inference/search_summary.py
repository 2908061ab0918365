"""Convert the posterior's modes to a `Result`."""

from dataclasses import replace

import numpy as np
from jaxtyping import Int

from rgi_jax.geometry import SQUARE_NORMALS, WALL_NAMES
from rgi_jax.inference.search_echoes import estimate_reflectivities, label_echoes, list_view_echoes
from rgi_jax.inference.user_constraints import UserConstraints
from rgi_jax.result import Result
from rgi_jax.results.types import Reflector, WallEstimate, as_point, assign_side_names
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording
from rgi_jax.solver.forward import get_reflection_sequences
from rgi_jax.solver.modes import (
    RELIABLE_MASS,
    Marginal,
    Mode,
    compute_span_marginal,
    compute_wall_marginal,
)
from rgi_jax.solver.posterior import Posterior
from rgi_jax.solver.reflectors import find_reflectors
from rgi_jax.solver.scene import FLOOR

SPANS = {"width": ("left", "right"), "depth": ("back", "front"), "height": ("floor", "ceiling")}
# Of the front face's log odds; a weaker rear face is no evidence of a wall.
MIN_RECESS_RATIO = 0.25
MIN_STEP_DEPTH = 0.75  # metres; a shallower step in a wall is taken to be furniture


def build_search_result(
    mode: Mode,
    modes: list[Mode],
    posterior: Posterior,
    recordings: list[PreprocessedRecording],
    constraints: UserConstraints,
    method: str,
) -> Result:
    """Name the walls and echoes of `mode`, with each wall's marginal over all `modes`."""
    furniture_sides, recesses = _find_furniture_sides(mode)
    wall_indices = np.setdiff1d(np.arange(len(mode.is_detected)), furniture_sides)
    outline = assign_side_names(
        mode.normals[wall_indices[:FLOOR]], mode.distances[wall_indices[:FLOOR]]
    )
    names = dict(zip(wall_indices.tolist(), (*outline, "floor", "ceiling"), strict=True))
    surfaces = {name: surface for surface, name in names.items()}
    reflectivities = estimate_reflectivities(mode, posterior.observations)
    walls = {}
    for name in dict.fromkeys((*WALL_NAMES, *outline)):
        surface = surfaces[name]
        marginal = compute_wall_marginal(posterior, mode, surface, modes)
        if surface in recesses:
            marginal = Marginal(marginal.probability / 2, (recesses[surface],))
        walls[name] = WallEstimate(
            normal=as_point(mode.normals[surface]),
            distance=float(mode.distances[surface]),
            distance_std=float(mode.distance_stds[surface]),
            angle_std_deg=float(np.degrees(mode.angle_stds[surface])),
            reliable=marginal.probability >= RELIABLE_MASS,
            reflectivity=reflectivities[surface],
            rivals=marginal.alternatives,
            probability=float(np.clip(marginal.probability, 0, 1)),
            status="given"
            if constraints.is_given(name)
            else "uncertain"
            if mode.is_detected[surface]
            else "undetected",
        )
    walls = _clip_to_constraints(walls, constraints)
    certain = tuple(
        span
        for span, ends in SPANS.items()
        if not all(walls[end].reliable for end in ends)
        and compute_span_marginal(
            posterior, mode, surfaces[ends[0]], surfaces[ends[1]], modes
        ).probability
        >= RELIABLE_MASS
    )

    microphones, latencies, echoes = [], [], []
    labelled = tuple(names.get(surface, "") for surface in range(len(mode.is_detected)))
    for position, (recording, observation) in enumerate(
        zip(recordings, posterior.observations, strict=True)
    ):
        source = mode.scene.source(position)[:, 0].astype(float)
        point = constraints.clip_microphone(mode.scale * source, walls["floor"].distance, position)
        earlier = (recording.direct.arrival - np.linalg.norm(source)) / recording.speed_of_sound
        microphones.append(as_point(point))
        latencies.append(float(recording.latency + earlier * (not recording.is_latency_fixed)))
        labels = {
            k: label for k, label in label_echoes(mode, position, labelled).items() if all(label[0])
        }
        echoes += list_view_echoes(
            observation, float(np.linalg.norm(point)), labels, position, mode.scale
        )
    return Result(
        method=method,
        walls=walls,
        microphones=tuple(microphones),
        latencies=tuple(latencies),
        array=(),
        speed_of_sound=recordings[0].speed_of_sound * mode.scale,
        echoes=tuple(echoes),
        outline=outline,
        reflectors=_build_reflectors(mode, posterior, furniture_sides),
        certain=certain,
    )


def _find_furniture_sides(mode: Mode) -> tuple[Int[np.ndarray, "sides"], dict[int, float]]:
    """Return the sides to omit, of steps shallow enough to be furniture, and the alternatives.

    If the rear face is weak, the front face is reported as the wall, and the rear face's distance
    is returned as its alternative.
    """
    lengths, normals, count = mode.scene.lengths[:, 0], mode.normals, mode.scene.sides
    sequences = get_reflection_sequences(count, mode.use_polygon_model)
    omitted_sides: list[int] = []
    recesses = {}
    for joint in np.flatnonzero(lengths < MIN_STEP_DEPTH).tolist():
        faces = [(joint - 1) % count, (joint + 1) % count]
        front, behind = np.array(faces)[np.argsort(mode.distances[faces])].tolist()
        log_likelihood_ratios = [
            mode.log_likelihood_ratios[:, (sequences == face).any(axis=1)].sum()
            for face in (front, behind)
        ]
        if normals[faces[0]] @ normals[faces[1]] > 0.9 and not {joint, *faces} & set(omitted_sides):
            is_rear_weak = log_likelihood_ratios[1] <= MIN_RECESS_RATIO * log_likelihood_ratios[0]
            omitted_sides += [joint, behind if is_rear_weak else front]
            if is_rear_weak:
                recesses[front] = float(mode.distances[behind])
    return np.array(omitted_sides if count - len(omitted_sides) >= 4 else [], int), recesses


def _build_reflectors(
    mode: Mode, posterior: Posterior, furniture_sides: np.ndarray
) -> tuple[Reflector, ...]:
    scene = mode.scene[:]
    scene.is_detected[furniture_sides] = 0
    planes = find_reflectors(posterior, scene)
    return tuple(
        Reflector(as_point(normal), distance * mode.scale, log_odds, as_point(point * mode.scale))
        for normal, distance, log_odds, point in planes
    )


def _clip_to_constraints(
    walls: dict[str, WallEstimate], constraints: UserConstraints
) -> dict[str, WallEstimate]:
    """Clip `walls` to `constraints`, since the prior tolerates a small measurement error."""
    distances = {
        n: float(np.clip(walls[n].distance, *r))
        for n, r in zip(WALL_NAMES[:4], constraints.ranges, strict=False)
    }
    upright = -walls["ceiling"].normal[2]
    if upright == 1:
        distances["floor"], distances["ceiling"] = constraints.clip_vertical_distances(
            walls["floor"].distance, walls["ceiling"].distance
        )
    else:
        distances |= {
            n: float(np.clip(walls[n].distance, *constraints.ranges[k]))
            for k, n in ((4, "floor"), (5, "ceiling"))
        }
    walls = walls | {
        name: replace(walls[name], distance=value) for name, value in distances.items()
    }
    if len(walls) > len(WALL_NAMES):
        return walls
    skew_angles = np.angle(
        [complex(*walls[name].normal[:2]) for name in WALL_NAMES[:4]] / SQUARE_NORMALS
    )
    allowed = skew_angles
    if constraints.shape == "rectangular":
        weights = [(walls[name].angle_std_deg or 0) ** -2.0 for name in WALL_NAMES[:4]]
        allowed = np.full(4, np.average(skew_angles, weights=weights))
    if constraints.bounds.tilt_deg is not None:
        allowed = allowed.clip(*np.radians(constraints.bounds.tilt_deg) * np.array([-1, 1]))
    for name, normal in zip(WALL_NAMES[:4], np.exp(1j * allowed) * SQUARE_NORMALS, strict=True):
        walls[name] = replace(walls[name], normal=as_point(np.array([normal.real, normal.imag, 0])))
    return walls
