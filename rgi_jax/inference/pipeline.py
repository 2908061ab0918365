"""The one path from measurements to a result, for every method."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from rgi_jax._runtime.blas import limit_blas_threads
from rgi_jax._runtime.compiled import use_cpu_float32
from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.acoustics import analyze_room
from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, AnyArray
from rgi_jax.inference.crnn_method import load_weights, run_crnn
from rgi_jax.inference.diagnostics import check_scale, check_setup
from rgi_jax.inference.distributed import (
    estimate_distributed_room,
    is_spread_over_room,
    is_timed_pair,
)
from rgi_jax.inference.echo_labels import list_echoes
from rgi_jax.inference.estimation import (
    bind_network,
    estimate_room,
)
from rgi_jax.inference.recordings import (
    check_line_slope,
    describe_recordings,
    preprocess_recordings,
    restore_repeats,
)
from rgi_jax.inference.result_builder import build_result
from rgi_jax.inference.search_method import run_search
from rgi_jax.inference.speed_of_sound import resolve_speed
from rgi_jax.inference.user_constraints import (
    Nearer,
    Range,
    Shape,
    UserConstraints,
    WallBounds,
)
from rgi_jax.measurement import MIN_CHANNELS
from rgi_jax.result import Result
from rgi_jax.results.types import Echo, as_point
from rgi_jax.signal.observation import Observation, extract_observation
from rgi_jax.signal.preprocessing.repeats import find_repeated_recordings
from rgi_jax.signal.traced import build_observer

Method: TypeAlias = Literal["hybrid", "network", "crnn", "model"]

MAX_POSITIONS = 32


def infer(
    rirs: ArrayLike,
    fs: float,
    array: AnyArray,
    *,
    microphone_distance: Range | None = None,
    **options: Any,
) -> Result:
    """Find the room in which these impulse responses were measured.

    Args:
        rirs: One response for each element of the array, shaped (channels, samples).
        fs: Their sample rate in hertz.
        array: The elements' positions in metres.
        microphone_distance: Measured metres from the array's centre: one value, or a range.
        options: Those of `fuse`: `method`, `latency`, `speed_of_sound`, `temperature`, `nearer`,
            `bounds`, `height`, `microphone_height`, `shape` and `checkpoint`.

    Raises:
        InputError: If the responses, the array or an option cannot be used.
    """
    distances = None if microphone_distance is None else [microphone_distance]
    return fuse([rirs], fs, array, microphone_distance=distances, **options)


@limit_blas_threads()
def fuse(
    measurements: Sequence[ArrayLike] | ArrayLike,
    fs: float,
    array: AnyArray,
    *,
    method: Method = "hybrid",
    latency: float | Sequence[float] | None = None,
    speed_of_sound: float | None = None,
    temperature: float | None = None,
    nearer: Nearer | None = None,
    bounds: WallBounds | None = None,
    height: Range | None = None,
    microphone_height: Range | None = None,
    microphone_distance: Sequence[Range | None] | np.ndarray | float | None = None,
    shape: Shape = "any",
    checkpoint: Any = None,
) -> Result:
    """Find one room from several positions of the microphone. The array must not have moved.

    What you know enters the prior, and no result lies outside it. Each length is in metres, as one
    value or as the least and the greatest.

    Args:
        measurements: For each position, responses shaped (channels, samples).
        fs: Their sample rate in hertz.
        array: The elements' positions in metres.
        method: "hybrid" searches the posterior for any room. "model" keeps to `bounds`, and to the
            paper's rooms where they are omitted. "network" is the cost-volume network without
            refinement, and "crnn" a network that regresses six walls from a line.
        latency: Seconds from the first sample to the emission, negative if the flight time was
            trimmed: one value, or one for each position. By default each is estimated.
        speed_of_sound: In metres a second. By default 343, corrected by the echoes.
        temperature: In degrees Celsius, instead of `speed_of_sound`.
        nearer: Which of floor and ceiling the array is nearer. A line or a ring cannot tell, so
            without this or another fact those two are guesses.
        bounds: Where the walls can be.
        height: The room's, through the array's centre.
        microphone_height: Above the floor, at every position.
        microphone_distance: From the array's centre, one for each position.
        shape: "rectangular" if the plan is, under a level ceiling. By default the echoes choose.
        checkpoint: A `Network`, or weights from train.py, in place of the shipped network.
            Given a cost-volume network, "hybrid" refines its hypotheses instead of searching.
            Given a CRNN, it asks that for a room if a line's search leaves loud echoes unexplained.

    Raises:
        InputError: If the responses, the array or an option cannot be used.
    """
    measurements = list(measurements)  # type: ignore[arg-type]
    constraints = validate_options(
        len(measurements),
        method=method,
        checkpoint=checkpoint,
        bounds=bounds,
        nearer=nearer,
        height=height,
        microphone_height=microphone_height,
        microphone_distance=microphone_distance,
        shape=shape,
    )
    speed = resolve_speed(speed_of_sound, temperature)
    is_speed_given = speed_of_sound is not None or temperature is not None
    network = _select_network(method, checkpoint)
    can_distribute = network is None and method != "crnn"
    is_pair = can_distribute and is_timed_pair(array, len(measurements), latency)
    recordings = preprocess_recordings(
        measurements, fs, array, latency, speed, constraints, 2 if is_pair else MIN_CHANNELS
    )
    fs = float(np.asarray(fs).item())  # MATLAB files hold it as a matrix
    originals = find_repeated_recordings(recordings)
    positions = sorted(set(originals))
    distinct, constraints = (
        [recordings[i] for i in positions],
        constraints.select_positions(positions),
    )
    if is_pair or (can_distribute and is_spread_over_room(np.asarray(array.elements))):
        estimate = estimate_distributed_room(distinct, array, constraints)
        check_scale(estimate, fs, array, distinct[0], is_speed_given)
        size_std = float(estimate.solution.fit.scale_std)
        result = build_result(
            estimate, method, distinct, constraints, array, is_speed_given, size_std
        )
    elif network is not None and network.is_cost_volume:
        check_line_slope(distinct[0])
        is_refined = method == "hybrid"
        run = bind_network(network, is_refined)
        with jax.enable_x64(False):
            estimate = estimate_room(distinct, constraints, run, is_refined=is_refined)
            check_scale(estimate, fs, array, distinct[0], is_speed_given)
            check_setup(estimate, positions)
            result = build_result(estimate, method, distinct, constraints, array, is_speed_given)
    elif method in ("crnn", "network"):
        result = replace(run_crnn(distinct, array, network, nearer == "ceiling"), method=method)
    else:
        check_line_slope(distinct[0])
        with use_cpu_float32():
            result = run_search(
                distinct,
                fs,
                array,
                constraints,
                positions,
                method=method,
                checkpoint=checkpoint,
                is_speed_given=is_speed_given,
            )
    result = restore_repeats(result, recordings, originals)
    elements = tuple(map(as_point, np.asarray(array.elements)))
    notes = (*result.notes, *describe_recordings(recordings, originals, array))
    result = replace(result, array=tuple(x for x, _, _ in elements), elements=elements, notes=notes)
    return analyze_room(result, [np.asarray(rirs) for rirs in measurements], fs)


@limit_blas_threads()
def gather_evidence(
    rirs: ArrayLike,
    fs: float,
    array: AnyArray,
    *,
    latency: float | None = None,
    speed_of_sound: float = SPEED_OF_SOUND,
) -> Observation:
    """Return one measurement's peaks, as the pytree that `log_likelihood` reads.

    It works under `jit`, `vmap` and `grad` with respect to `rirs`. Traced responses cannot raise an
    error, so unusable ones give a log likelihood of NaN.

    Args:
        rirs, fs, array, latency, speed_of_sound: As for `infer`. Only `rirs` may be traced.

    Raises:
        InputError: If the responses, the array or an option cannot be used.
    """
    if is_concrete((rirs, fs, array, latency, speed_of_sound), jnp.zeros(())):
        speed = resolve_speed(speed_of_sound, None)
        [recording] = preprocess_recordings([rirs], fs, array, latency, speed, UserConstraints())
        with jax.enable_x64(False):
            return extract_observation(recording, 0.0)
    observe, samples = build_observer(fs, array, latency, speed_of_sound, False), jnp.asarray(rirs)
    if samples.ndim != 2:
        raise InputError(f"rirs must be shaped (channels, samples), not {samples.shape}.")
    peaks, setup = jax.tree.map(lambda leaf: leaf[0, 0], observe(samples[None, None])[0])
    return Observation(peaks, setup._replace(curvature=setup.curvature + 0.0 / setup.is_valid))


def detect_echoes(
    rirs: ArrayLike,
    fs: float,
    array: AnyArray,
    *,
    latency: float | None = None,
    speed_of_sound: float = SPEED_OF_SOUND,
) -> tuple[Echo, ...]:
    """Return the arrivals by distance, the direct sound first, with no room assumed.

    Unless `latency` is given or zero, distances share the error of its first estimate, which can be
    decimetres. The echoes in a result from `infer` are free of it, and carry their walls.

    Args:
        rirs, fs, array, latency, speed_of_sound: As for `infer`.

    Raises:
        InputError: If the responses, the array or an option cannot be used, or is traced.
    """
    speed = resolve_speed(speed_of_sound, None)
    [recording] = preprocess_recordings([rirs], fs, array, latency, speed, UserConstraints())
    with jax.enable_x64(False):
        observation = extract_observation(recording, 0.0)
    return tuple(list_echoes(observation, 0.0, float(observation.setup.distance), {}))


def validate_options(
    count: int,
    *,
    method: str,
    checkpoint: Any,
    bounds: Any,
    microphone_distance: Any,
    **others: Any,
) -> UserConstraints:
    """Return the constraints of `count` positions, or raise `InputError` for an invalid option."""
    if not 1 <= count <= MAX_POSITIONS:
        raise InputError(f"1 to {MAX_POSITIONS} positions can be fused, not {count}.")
    if method not in get_args(Method):
        raise InputError(f"method must be one of {', '.join(get_args(Method))}, not {method!r}.")
    if not isinstance(bounds, WallBounds | None):
        raise InputError("bounds must be an rgi.WallBounds, as in WallBounds(back=(0.2, 1.0)).")
    distances = microphone_distance
    if distances is not None:
        distances = tuple(distances) if np.iterable(distances) else (distances,)
        if len(distances) != count:
            raise InputError(
                f"there are {count} positions but {len(distances)} microphone distances. "
                "Give one for each."
            )
    constraints = UserConstraints(bounds or WallBounds(), microphone_distance=distances, **others)
    if method == "model" and checkpoint is not None:
        raise InputError("the model method uses no network, so it takes no checkpoint.")
    unsupported = sorted(set(constraints.specified_names) - {"nearer"})
    # This loads a checkpoint now, whether or not the room will need it.
    network = _select_network(method, checkpoint)
    if method in ("crnn", "network") and unsupported and not (network and network.is_cost_volume):
        raise InputError(
            f"the crnn method and its checkpoints take no wall bounds or other constraints, "
            f"such as {unsupported[0]}; hybrid, network and model do."
        )
    return constraints


def _select_network(method: str, checkpoint: Any) -> Any:
    """Return the user's network, or the default one of `network`, or None."""
    if checkpoint is None and method == "network":
        checkpoint = "cost-volume"
    return None if checkpoint is None else load_weights(checkpoint)
