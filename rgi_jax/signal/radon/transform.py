"""The Radon transform's grid, argument validation and choice of implementation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax._runtime.batches import is_accelerator_backend
from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError
from rgi_jax.geometry import (
    SPEED_OF_SOUND,
    AnyArray,
    Array,
    LinearArray,
    get_namespace,
    require_static,
)
from rgi_jax.signal.radon.cpu import compute_tiled_maps
from rgi_jax.signal.radon.definition import Steering, compute_radon_maps, normalize_maps

# The paper's grid: 15 m in steps of one sample at 48 kHz, and 180 degrees in steps of one.
RANGE_STEP = SPEED_OF_SOUND / 48_000
RANGES = np.arange(2099) * RANGE_STEP
ANGLES_DEG = np.arange(181.0)
FULL_TURN_DEG = np.arange(360.0)  # for arrays without a front-back ambiguity

SAMPLE_COUNT_STEP = 128  # rounding the length read lets similar arrays share a compiled program
MIN_THREADED_SIZE = 2**22  # floats; for a smaller result, threads cost more than they save


class _StaticOptions(NamedTuple):
    """The static arguments of the compiled program."""

    shape: tuple[int, ...]  # of the result
    sample_count: int  # the number of samples read from each response
    parallel: bool  # use `compute_radon_maps` instead of the tiled CPU order
    normalize: bool


def radon_transform(
    rirs: Float[Array, "*batch channels samples"],
    fs: float | Float[Array, ""],
    array: AnyArray,
    *,
    ranges: Float[Array, "ranges"] = RANGES,
    angles_deg: Float[Array, "angles"] | None = None,
    elevation_deg: float | Float[Array, "*elevations"] = 0.0,
    speed_of_sound: float | Float[Array, ""] = SPEED_OF_SOUND,
    normalize: bool = True,
) -> Float[jax.Array, "..."]:
    """Sum the responses' positive parts at each grid point's delays, weighted by path length.

    The grid is physical, so maps from other arrays and rates are aligned. Every argument except
    `normalize` can be traced and differentiated. Responses are read as zero past their end. On a
    CPU, a batch is several times faster per map than single calls or `vmap`.

    Args:
        rirs: Responses whose first sample is the time of emission.
        fs: Their sample rate, in hertz.
        array: The elements' positions, shared by the whole batch.
        ranges: Distances from the array's centre, in metres.
        angles_deg: Azimuths, from +x towards +y. By default whole degrees: 0 to 180 for a
            `LinearArray`, and 0 to 359 for a `SpatialArray`.
        elevation_deg: The angle above the horizontal. A list of them adds a last axis to the map.
        speed_of_sound: In metres per second.
        normalize: Divide each map by its maximum. An all-zero map stays zero.

    Returns:
        Maps of shape (*batch, ranges, angles), or (*batch, ranges, angles, elevations).

    Raises:
        InputError: If `rirs` does not match `array`, `fs` or `speed_of_sound` is not positive, or
            a grid axis is empty or not finite.
    """
    require_static("radon_transform", normalize=normalize)
    if rirs.ndim < 2 or rirs.shape[-2] != array.channels:
        raise InputError(
            f"responses of shape {rirs.shape} do not fit an array of {array.channels} elements: "
            "pass (..., channels, samples)."
        )
    if any(
        is_concrete(value) and not 0 < np.asarray(value) < np.inf for value in (fs, speed_of_sound)
    ):
        raise InputError(f"fs and speed_of_sound must be positive, not {fs} and {speed_of_sound}.")
    if angles_deg is None:
        angles_deg = ANGLES_DEG if isinstance(array, LinearArray) else FULL_TURN_DEG
    ranges, azimuths = _validate_axis("ranges", ranges), _validate_axis("angles_deg", angles_deg)
    directions = _compute_directions(
        azimuths, _validate_axis("elevation_deg", elevation_deg, ndims=(0, 1))
    )
    elements = _validate_axis("positions", array.elements, ndims=(2,))
    steering = Steering(elements, directions.reshape(-1, 3), fs / speed_of_sound)
    count = math.prod(rirs.shape[:-2])
    options = _StaticOptions(
        shape=(*rirs.shape[:-2], len(ranges), *directions.shape[:-1]),
        sample_count=int(min(rirs.shape[-1], _count_required_samples(ranges, steering))),
        parallel=is_accelerator_backend() or not count,
        normalize=normalize,
    )
    threaded = not options.parallel and math.prod(options.shape) >= MIN_THREADED_SIZE
    return (_compute_maps if threaded else _compute_maps_jit)(rirs, ranges, steering, options)


def _compute_maps(
    rirs: Array, ranges: Array, steering: Steering, options: _StaticOptions
) -> jax.Array:
    dtype = jnp.result_type(rirs, ranges, *steering, jnp.float32)
    rirs = rirs.reshape(math.prod(rirs.shape[:-2]), *rirs.shape[-2:])
    rirs = rirs[..., : options.sample_count].astype(dtype)
    if not options.parallel:
        return compute_tiled_maps(rirs, ranges, steering, options.normalize).reshape(options.shape)
    maps = compute_radon_maps(rirs, ranges, steering)
    return (normalize_maps(maps) if options.normalize else maps).reshape(options.shape)


_compute_maps_jit = jax.jit(_compute_maps, static_argnames="options")


def _validate_axis(name: str, values: float | Array, ndims: tuple[int, ...] = (1,)) -> Array:
    axis = get_namespace(*jax.tree.leaves(values)).array(values)
    finite = not is_concrete(axis) or np.isfinite(axis).all()
    if axis.ndim not in ndims or not axis.size or not finite:
        actual = f"shape {axis.shape}" if finite else f"a list with {np.sum(axis)}"
        raise InputError(f"{name} must be a list of one or more finite numbers, not {actual}.")
    return axis


def _compute_directions(
    azimuths_deg: Float[Array, "angles"], elevations_deg: Float[Array, "*elevations"]
) -> Float[Array, "angles *elevations 3"]:
    """Convert azimuths and elevations to unit vectors."""
    xp = get_namespace(azimuths_deg, elevations_deg)
    azimuth = xp.deg2rad(azimuths_deg).reshape(-1, *[1] * elevations_deg.ndim)
    elevation = xp.deg2rad(elevations_deg)
    x, y = xp.cos(elevation) * xp.cos(azimuth), xp.cos(elevation) * xp.sin(azimuth)
    return xp.stack([x, y, xp.broadcast_to(xp.sin(elevation), x.shape)], axis=-1)


def _count_required_samples(ranges: Float[Array, "ranges"], steering: Steering) -> float:
    """Return an upper bound on the samples that the map reads; infinite for traced values."""
    if not is_concrete(ranges, steering.elements, steering.samples_per_metre):
        return np.inf
    metres = np.abs(ranges).max() + np.linalg.norm(steering.elements, axis=-1).max()
    return (
        -(-int(metres * float(steering.samples_per_metre) + 2) // SAMPLE_COUNT_STEP)
        * SAMPLE_COUNT_STEP
    )
