"""Validation of the simulator's arguments. Traced values skip the checks that need a value."""

import jax
import numpy as np
from jaxtyping import Float

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError
from rgi_jax.geometry import (
    OCTAVE_BANDS_HZ,
    AnyArray,
    AnyRoom,
    Array,
    PolygonRoom,
    Room,
    check_room,
    get_namespace,
    require_static,
)
from rgi_jax.measurement import MAX_RATE, MAX_SECONDS

MAX_ORDER = 10  # 236,000 paths per element; each further order triples the memory
MAX_SIDES = 16
FIELD_SIZES = Room(6, 4, 3, 6)  # type: ignore[arg-type]


def validate_rooms(rooms: AnyRoom, array: AnyArray) -> AnyRoom:
    """Return `rooms` as floating-point arrays, broadcast to one batch shape."""
    xp = get_namespace(*jax.tree.leaves(rooms))
    fields = [xp.asarray(field) * 1.0 for field in rooms]
    shapes: list[tuple[int, ...]] = [(size,) for size in FIELD_SIZES]  # type: ignore[misc]
    if isinstance(rooms, PolygonRoom):
        side_count = fields[0].shape[-2] if fields[0].ndim > 1 else 0
        if not 3 <= side_count <= MAX_SIDES:
            raise InputError(
                f"a room's corners must be 3 to {MAX_SIDES} rows of x and y, "
                f"not shape {fields[0].shape}."
            )
        shapes = [(side_count, 2), (), (), (2,), (3,), (side_count + 2,)]
    shapes[-1] += _get_band_shape(fields, shapes)
    batch_shapes = []
    for name, field, shape in zip(rooms._fields, fields, shapes, strict=True):
        batch_shapes.append(field.shape[: field.ndim - len(shape)])
        if field.shape != batch_shapes[-1] + shape:
            expected = ", ".join(map(str, shape))
            options = f"(..., {expected})"
            if name == "absorption":
                options += f" or (..., {expected}, bands)"
            raise InputError(f"a room's {name} must have shape {options}, not {field.shape}.")
    try:
        batch_shape = np.broadcast_shapes(*batch_shapes)
    except ValueError:
        actual = dict(zip(rooms._fields, batch_shapes, strict=True))
        raise InputError(f"a room's fields have different batch shapes: {actual}.") from None
    pairs = zip(fields, shapes, strict=True)
    rooms = type(rooms)(*(xp.broadcast_to(field, batch_shape + shape) for field, shape in pairs))
    if is_concrete(rooms, elements := array.elements):
        check_room(rooms, elements)
    return rooms


def _get_band_shape(fields: list[Array], shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    """Return (bands,) if the last field, the absorption, has a band axis, and otherwise ().

    With as many bands as surfaces the shape is ambiguous. The second-last axis is then a batch
    axis only if the room's geometry has the same one.
    """
    *geometry, absorption = fields
    (surface_count,) = shapes[-1]
    if absorption.ndim < 2 or absorption.shape[-2] != surface_count:
        return ()
    pairs = zip(geometry, shapes, strict=False)
    batch_shapes = [field.shape[: field.ndim - len(shape)] for field, shape in pairs]
    is_batch_axis = any(
        shape[-1:] == (surface_count,) and len(shape) >= absorption.ndim - 1
        for shape in batch_shapes
    )
    band_count = absorption.shape[-1]
    if band_count == surface_count and is_batch_axis:
        return ()
    if not 1 <= band_count <= len(OCTAVE_BANDS_HZ):
        if band_count == surface_count:
            return ()
        raise InputError(
            f"a room's absorption must have 1 to {len(OCTAVE_BANDS_HZ)} octave bands, "
            f"not shape {absorption.shape}."
        )
    return (band_count,)


def validate_microphones(
    rooms: AnyRoom, microphones: Float[Array, "..."]
) -> Float[Array, "*batch positions 3"]:
    """Return `microphones` broadcast to the batch shape of `rooms`, which must be validated."""
    xp = get_namespace(microphones)
    try:
        microphones = xp.broadcast_to(microphones, (*rooms.batch_shape, microphones.shape[-2], 3))
    except (ValueError, IndexError):
        expected = ", ".join(map(str, (*rooms.batch_shape, "positions", 3)))
        raise InputError(
            f"microphones must have shape ({expected}), not {microphones.shape}."
        ) from None
    if is_concrete(rooms, microphones):
        for microphone in np.moveaxis(np.asarray(microphones), -2, 0):
            check_room(rooms._replace(microphone=microphone))
    return microphones * 1.0


def validate_latencies(latency: float | Array, shape: tuple[int, ...]) -> Array:
    """Return `latency` broadcast to `shape`, which has one entry per recording."""
    if is_concrete(latency) and not np.isfinite(latency).all():
        raise InputError(f"latency must be finite, not {np.sum(latency)}.")
    try:
        return get_namespace(latency).broadcast_to(latency, shape) * 1.0
    except ValueError:
        raise InputError(
            f"latency must be a scalar or have shape {shape}, not {np.shape(latency)}."
        ) from None


def check_path_overflow(rooms: AnyRoom, rirs: Array, order: int) -> None:
    """Raise `InputError` if `trace` returned NaN because a room overflowed its path buffer."""
    if isinstance(rooms, PolygonRoom) and is_concrete(rirs) and np.isnan(rirs[..., 0]).any():
        raise InputError(
            f"at order {order}, a room has more paths than the simulator's buffer. Lower the order."
        )


def validate_order(order: int) -> None:
    """Raise `InputError` unless `order` is a static integer from 0 to `MAX_ORDER`."""
    require_static("the simulator", order=order)
    if not (isinstance(order, int | np.integer) and 0 <= order <= MAX_ORDER):
        raise InputError(f"order must be an integer from 0 to {MAX_ORDER}, not {order}.")


def validate_render_options(
    fs: float, duration: float, order: int, speed_of_sound: float | Array, cutoff_hz: float | None
) -> int:
    """Check the options, and return the number of samples in a response."""
    validate_order(order)
    require_static("the simulator", fs=fs, duration=duration, cutoff_hz=cutoff_hz)
    # Inside `jit`, comparing even a constant JAX array gives a tracer.
    fs, duration, cutoff_hz = jax.device_get((fs, duration, cutoff_hz))
    if not 0 < fs <= MAX_RATE:
        raise InputError(f"fs must be above 0 and at most {MAX_RATE} Hz, not {fs}.")
    if not 1 / fs <= duration <= MAX_SECONDS:
        raise InputError(f"duration must be from one sample to {MAX_SECONDS:g} s, not {duration}.")
    if is_concrete(speed_of_sound) and not 0 < np.asarray(speed_of_sound) < np.inf:
        raise InputError(f"speed_of_sound must be positive, not {speed_of_sound}.")
    if cutoff_hz is not None and not cutoff_hz > 0:
        raise InputError(f"cutoff_hz must be positive, not {cutoff_hz}.")
    return round(float(duration * fs))
