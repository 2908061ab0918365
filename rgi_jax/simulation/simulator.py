"""Ideal impulse responses for batches of rooms."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.geometry import (
    SPEED_OF_SOUND,
    AnyArray,
    AnyRoom,
    Array,
    compute_safe_norm,
    has_octave_bands,
)
from rgi_jax.simulation.batching import map_rooms
from rgi_jax.simulation.rendering import is_visible, render_octave_bands, render_sparse
from rgi_jax.simulation.tracing import trace
from rgi_jax.simulation.validation import (
    check_path_overflow,
    validate_order,
    validate_render_options,
    validate_rooms,
)

SECONDS_PER_SEGMENT = 0.02  # times order + 1, covers every echo of the default prior's rooms
CPU_BATCH_ROWS = 52  # responses per chunk: fills the FFT's vector lanes, and fits in the cache
MAX_CPU_WIDTH = 4  # rooms per chunk
VISIBLE_IMAGE_FACTOR = 1.38  # over a shoebox's count; a 2 m array in the paper's rooms stays below
PULSE_TAIL = 16  # samples after an arrival that contain nearly all of its energy


def simulate(
    rooms: AnyRoom,
    fs: float,
    array: AnyArray,
    *,
    order: int = 5,
    duration: float | None = None,
    speed_of_sound: float | Float[Array, ""] = SPEED_OF_SOUND,
    cutoff_hz: float | None = None,
) -> Float[jax.Array, "*batch channels samples"]:
    """Simulate the responses between an ideal array and each room's microphone.

    It uses the image-source method: an arrival has amplitude 1/r, times sqrt(1 - absorption) for
    each reflection. `rooms`, the array's positions and `speed_of_sound` can be traced and
    differentiated. The other arguments are static under `jit`.

    Args:
        rooms: A `Room` or a `PolygonRoom`, with any batch axes. Its absorption has shape
            (..., surfaces), or (..., surfaces, bands) for up to eight octave bands from 125 Hz.
        fs: The sample rate, in hertz.
        array: The array, shared by the whole batch.
        order: The maximum number of reflections in a path, up to 10. Each further order takes
            about three times as many paths.
        duration: The length of the responses, in seconds. By default no echo is truncated: the
            length is 20 ms times (order + 1), or a multiple if a room needs it. A traced shape
            cannot grow, so under `jit`, `vmap` or `grad` such a room's responses are NaN unless
            `duration` is given.
        speed_of_sound: In metres per second.
        cutoff_hz: The cutoff of a linear-phase low-pass; the paper's is 20 kHz. By default
            0.48 `fs`.

    Returns:
        The responses. Sample 0 is the time of emission.

    Raises:
        InputError: If a room is invalid or does not contain the array and its microphone, or if an
            option is out of range.
    """
    validate_order(order)
    rooms = validate_rooms(rooms, array)
    seconds = SECONDS_PER_SEGMENT * (order + 1) if duration is None else duration
    width = min(max(CPU_BATCH_ROWS // array.channels, 1), MAX_CPU_WIDTH)

    def simulate_batch(seconds: float) -> tuple[jax.Array, jax.Array]:
        sample_count = validate_render_options(fs, seconds, order, speed_of_sound, cutoff_hz)
        static = (float(fs), order, sample_count, cutoff_hz, duration is None)
        shared = (array.elements, speed_of_sound)
        return map_rooms(_simulate_room, rooms, shared=shared, static=static, cpu_width=width)

    rirs, ends = simulate_batch(seconds)
    required = np.asarray(ends).max(initial=0) if duration is None and is_concrete(ends) else 0
    if required > rirs.shape[-1]:
        # An integer multiple, so that similar rooms share one compiled program.
        rirs, _ = simulate_batch(seconds * math.ceil((float(required) + 1) / (seconds * fs)))
    check_path_overflow(rooms, rirs, order)
    return rirs


def _simulate_room(
    room: AnyRoom,
    elements: Float[Array, "channels 3"],
    speed_of_sound: Float[Array, ""],
    fs: float,
    order: int,
    sample_count: int,
    cutoff_hz: float | None,
    nan_if_truncated: bool,
) -> tuple[Float[jax.Array, "channels samples"], Float[jax.Array, ""]]:
    """Return one room's responses, and the number of samples needed to contain every echo."""
    images = trace(room, elements, order)
    max_path_length = (compute_safe_norm(images.positions) * is_visible(images)).max()
    max_path_length += compute_safe_norm(elements).max()
    end = max_path_length / speed_of_sound * fs + PULSE_TAIL
    options: dict[str, Any] = {"speed_of_sound": speed_of_sound, "cutoff_hz": cutoff_hz}
    if has_octave_bands(room):
        rirs = render_octave_bands(images, elements, fs, sample_count, **options)
    else:
        rirs = render_sparse(
            images, elements, fs, sample_count, estimate_visible_count(order), **options
        )
    return rirs * jnp.where(nan_if_truncated & (end > sample_count), jnp.nan, 1), end


def estimate_visible_count(order: int) -> int:
    """Return a number of visible images up to `order` that few rooms exceed."""
    shoebox_image_count = (2 * order + 1) * (2 * order**2 + 2 * order + 3) // 3
    return math.ceil(VISIBLE_IMAGE_FACTOR * shoebox_image_count)
