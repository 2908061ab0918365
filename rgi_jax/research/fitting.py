"""Fitting a room's geometry and absorption to its impulse responses."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import (
    CEILING,
    FLOOR,
    SPEED_OF_SOUND,
    VERTICAL_FLIP_PERMUTATION,
    AnyArray,
    AnyRoom,
    Array,
    PolygonRoom,
    Room,
    has_octave_bands,
    reflect_points,
    require_static,
)
from rgi_jax.research.global_search import find_room
from rgi_jax.research.parameters import MICROPHONE_Z, validate_fixed
from rgi_jax.research.refinement import refine_room
from rgi_jax.research.waveform_model import MIN_OVERSAMPLING, FitProblem, SpectrumGrid
from rgi_jax.simulation.validation import validate_render_options, validate_rooms

MIN_FREQUENCY_HZ = 500.0  # a narrower band resolves too few echoes to constrain a room
MAX_SEARCH_RADIUS = 2.0  # metres; the scans' memory grows with it
LOCAL_BANDWIDTHS_HZ = (150.0, 300.0, 600.0, 1200.0)  # the coarse stages of a fit without a search
STEPS_PER_STAGE = 30
FLOOR_NEARER_ODDS = 4.0  # assumed prior odds that an array is in the lower half of its room


class RoomFit(NamedTuple):
    """The result of `fit_room`.

    Attributes:
        room: The fitted room, with the type and the shapes of the initial one.
        residual: The norm of model minus data, relative to the data's, in the fitted band and
            duration. A value well above the noise level indicates a local minimum or model error.
    """

    room: AnyRoom
    residual: float


def fit_room(
    rirs: Float[Array, "..."],
    fs: float,
    array: AnyArray,
    initial_room: AnyRoom,
    *,
    fixed: tuple[str, ...] = (),
    search_radius: float = 0.7,
    order: int = 5,
    duration: float = 0.05,
    max_frequency_hz: float = 1600.0,
    speed_of_sound: float = SPEED_OF_SOUND,
    tolerance: float = 0.03,
) -> RoomFit:
    """Fit a room's geometry, microphone position and absorption to waveforms, coarse to fine.

    It minimises the squared difference between `rirs` and the model of `simulate`, up to an
    overall gain. For a `Room`, a search first assigns echoes to walls. Gauss-Newton steps then
    refine the free parameters in successively wider bands. It runs on the host, not under `jit`.

    Args:
        rirs: Responses of shape (channels, samples), whose sample 0 is the time of emission. The
            transducers must be flat and omnidirectional up to `max_frequency_hz`.
        fs: The sample rate, in hertz.
        array: The array.
        initial_room: One room. Octave-band absorption is fitted per band. A `PolygonRoom` is only
            refined, without a search, and so must be within about 10 cm.
        fixed: The names of the fields of `initial_room` that must not change, or
            "microphone_z" for the microphone's height alone.
        search_radius: The maximum error of the initial distances and microphone coordinates, in
            metres. The tilts must be within 12 degrees. 0 disables the search.
        order: The model's maximum number of reflections in a path.
        duration: The number of seconds to fit, if `rirs` is that long. It must include every
            wall's first-order echo.
        max_frequency_hz: The upper edge of the fitted band, from 500 Hz to 0.4 `fs`.
        speed_of_sound: In metres per second.
        tolerance: The relative residual below which the search stops early.

    Returns:
        The fitted room and its relative residual. A horizontal array cannot distinguish a room
        from its vertical mirror image. The result is the one nearer to `initial_room`, or the one
        with the nearer floor if `initial_room` is too inaccurate to decide.

    Raises:
        InputError: If an argument is traced, has the wrong shape, or is out of range, or if
            `initial_room` is invalid.
    """
    require_static(
        "fit_room",
        "It runs on the host. Differentiate a loss on simulate instead.",
        rirs=rirs,
        array=array,
        initial_room=initial_room,
        speed_of_sound=speed_of_sound,
        options=(search_radius, max_frequency_hz, tolerance),
    )
    sample_count = validate_render_options(fs, duration, order, speed_of_sound, None)
    array, initial_room = jax.device_get((array, initial_room))
    data = _validate_rirs(rirs, array, sample_count)
    initial = validate_rooms(initial_room, array)
    initial = type(initial)(*(np.array(field, float) for field in initial))
    _validate_options(initial, fixed, search_radius, max_frequency_hz, fs)
    _check_duration(data.shape[1] / fs, initial, speed_of_sound)
    grid = SpectrumGrid.from_options(fs, data.shape[1] / fs, max_frequency_hz, order)
    problem = FitProblem(array.elements, np.array(float(speed_of_sound)), grid.transform_data(data))

    room, bandwidths_hz = initial, [*LOCAL_BANDWIDTHS_HZ, np.inf]
    if isinstance(initial, Room) and search_radius > 0 and "distances" not in fixed:
        broadband = initial._replace(absorption=initial.absorption.reshape(6, -1).mean(axis=1))
        room = find_room(data, fs, broadband, problem, grid, fixed, search_radius, tolerance)
        if np.ptp(array.elements[:, 2]) == 0:
            room = _resolve_vertical_flip(room, initial, fixed)
        if "absorption" in fixed:
            room = room._replace(absorption=initial.absorption)
        elif has_octave_bands(initial):
            room = room._replace(absorption=room.absorption[:, None] + 0 * initial.absorption)
        bandwidths_hz = [np.inf]
    for bandwidth_hz in bandwidths_hz:
        room, residual = refine_room(room, problem, grid, fixed, bandwidth_hz, STEPS_PER_STAGE)
    return RoomFit(room, residual)


def _validate_rirs(rirs: Array, array: AnyArray, sample_count: int) -> np.ndarray:
    """Return the first `sample_count` samples of `rirs`, scaled to a peak of 1."""
    data = np.asarray(rirs, float)
    if data.ndim != 2 or len(data) != array.channels:
        raise InputError(f"rirs must have shape ({array.channels}, samples), not {data.shape}.")
    data = data[:, :sample_count]
    peak = np.abs(data).max(initial=0)
    if not 0 < peak < np.inf:
        raise InputError(
            f"rirs must be finite and not all zero, but the peak of the first {sample_count} "
            f"samples is {peak}."
        )
    return data / peak


def _validate_options(
    room: AnyRoom, fixed: tuple[str, ...], search_radius: float, max_frequency_hz: float, fs: float
) -> None:
    if room.batch_shape:
        raise InputError(f"initial_room must be one room, not a batch of shape {room.batch_shape}.")
    if isinstance(room, PolygonRoom) and not room.edges.any(axis=-1).all():
        raise InputError("initial_room has a repeated corner. Pass initial_room.unpadded().")
    validate_fixed(fixed, room)
    if not 0 <= search_radius <= MAX_SEARCH_RADIUS:
        raise InputError(
            f"search_radius must be from 0 to {MAX_SEARCH_RADIUS:g} m, not {search_radius}."
        )
    if not MIN_FREQUENCY_HZ <= max_frequency_hz <= fs / MIN_OVERSAMPLING:
        raise InputError(
            f"max_frequency_hz must be from {MIN_FREQUENCY_HZ:g} Hz to 0.4 fs = "
            f"{fs / MIN_OVERSAMPLING:g} Hz, not {max_frequency_hz}."
        )


def _check_duration(duration: float, room: AnyRoom, speed_of_sound: float) -> None:
    images = reflect_points(room.microphone[None], room.walls)
    last_echo = np.linalg.norm(images, axis=1).max() / speed_of_sound
    if duration <= last_echo:
        raise InputError(
            f"the fitted part of rirs ends at {duration:.3g} s, before initial_room's last "
            f"first-order echo at {last_echo:.3g} s. Pass longer rirs, or a longer duration."
        )


def _resolve_vertical_flip(room: Room, initial: Room, fixed: tuple[str, ...]) -> Room:
    """Return `room` or its mirror image in the array's plane, whichever is more probable."""
    flipped = room._replace(
        distances=room.distances[VERTICAL_FLIP_PERMUTATION],
        microphone=room.microphone * np.array([1, 1, -1]),
        absorption=room.absorption[VERTICAL_FLIP_PERMUTATION],
    )
    is_height_fixed = "microphone" in fixed or MICROPHONE_Z in fixed
    if "absorption" in fixed or (is_height_fixed and initial.microphone[2] != 0):
        return room

    # The side walls show how accurate the initial distances are.
    variance = np.mean((room.distances - initial.distances)[:FLOOR] ** 2)

    def compute_cost(candidate: Room) -> float:
        """Return the negative log posterior, times twice `variance`."""
        offsets = candidate.distances - initial.distances, candidate.microphone - initial.microphone
        is_floor_nearer = candidate.distances[FLOOR] < candidate.distances[CEILING]
        log_prior = np.log(FLOOR_NEARER_ODDS) * is_floor_nearer
        return float(np.sum(np.concatenate(offsets) ** 2) - 2 * variance * log_prior)

    return min(room, flipped, key=compute_cost)
