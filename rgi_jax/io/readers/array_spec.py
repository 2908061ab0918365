"""Reconciling user-specified element positions with those stored in a file."""

import os
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray, LinearArray, SpatialArray
from rgi_jax.io.readers.channels import ChannelMap
from rgi_jax.io.readers.elements import build_spatial_array, read_elements_file
from rgi_jax.measurement import Measurement

Elements: TypeAlias = str | os.PathLike | AnyArray | np.ndarray | Sequence[Sequence[float]]
ArraySpec: TypeAlias = float | AnyArray | None  # a uniform spacing, an array, or unspecified

POSITION_TOLERANCE = 0.002  # metres between a user-specified position and a stored one
MIN_PLACEHOLDER_GAP = 0.99  # metres: a line with such gaps holds indices, or another unit


class ArrayOptions(NamedTuple):
    """The user's array, with the channel map and notes of its elements file."""

    array_spec: ArraySpec
    channel_map: ChannelMap | None = None
    notes: tuple[str, ...] = ()


def parse_array_options(
    spacing: float | None,
    positions: Sequence[float] | np.ndarray | None,
    elements: Elements | None,
    up: str | None = None,
) -> ArrayOptions:
    """Validate the three mutually exclusive array options, and return the one that is set."""
    if sum(option is not None for option in (spacing, positions, elements)) > 1:
        raise InputError("give either --spacing, --positions or --elements, and only one.")
    if up is not None and (elements is None or isinstance(elements, LinearArray)):
        raise InputError(f"--up {up} applies only to the x, y and z of --elements. Omit --up.")
    if spacing is not None:
        if not 0 < spacing < np.inf:
            raise InputError(f"the spacing must be a positive number of metres, not {spacing:g}.")
        return ArrayOptions(float(spacing))
    if positions is not None:
        if np.ndim(positions) != 1:
            raise InputError(
                f"positions must have one number for each channel, not shape "
                f"{np.shape(positions)}. Pass rows of x, y and z as elements."
            )
        return ArrayOptions(LinearArray(np.array(positions, float)))
    if isinstance(elements, str | os.PathLike):
        return ArrayOptions(*read_elements_file(elements, up))
    if elements is None or isinstance(elements, LinearArray):
        return ArrayOptions(elements)
    points = elements.positions if isinstance(elements, SpatialArray) else elements
    return ArrayOptions(build_spatial_array(points, up))


def apply_channel_map(
    options: ArrayOptions, channel_count: int, selected: Int[np.ndarray, "selected"]
) -> tuple[ArraySpec, Int[np.ndarray, "_mapped"]]:
    """Restrict the array and the `selected` channels to those in the channel map, if it applies."""
    array, channel_map, _ = options
    if channel_map is None or not channel_map.is_applicable(channel_count):
        return array, selected
    assert isinstance(array, SpatialArray)  # only an elements file has a channel map
    mapped, element_indices, _ = np.intersect1d(channel_map.indices, selected, return_indices=True)
    if not len(mapped):
        raise InputError(f"--skip-channels excludes every element: {list(channel_map.indices)}.")
    return _select_elements(array, element_indices), mapped


def resolve_array(
    measurement: Measurement, array_spec: ArraySpec, selected: Int[np.ndarray, "selected"]
) -> AnyArray | None:
    """Return the array of the `selected` channels. `array_spec` may cover those, or all."""
    channel_count = len(measurement.rirs)
    stored = None if measurement.array is None else _select_elements(measurement.array, selected)
    if array_spec is None:
        return stored
    if isinstance(array_spec, float):
        array_spec = LinearArray.uniform(len(selected), array_spec)
    if array_spec.channels == channel_count:
        array_spec = _select_elements(array_spec, selected)
    if array_spec.channels != len(selected):
        remaining = f", {len(selected)} after skipping" if len(selected) < channel_count else ""
        advice = " Exclude channels that are not elements with --skip-channels."
        raise InputError(
            f"the file has {channel_count} channels{remaining}, but {array_spec.channels} "
            f"positions are given.{advice if array_spec.channels < len(selected) else ''}"
        )
    if stored is not None and not _is_placeholder(stored) and not _is_congruent(stored, array_spec):
        raise InputError(
            f"the given positions conflict with those stored in the file, which span "
            f"{_compute_distances(stored).max():.3f} m. Omit --spacing, --positions and --elements."
        )
    return array_spec


def is_same_array(one: AnyArray | None, other: AnyArray | None) -> bool:
    """Return whether both arrays exist and agree within `POSITION_TOLERANCE`."""
    if one is None or other is None or one.channels != other.channels:
        return False
    return np.allclose(one.elements, other.elements, rtol=0, atol=POSITION_TOLERANCE)


def _is_placeholder(array: AnyArray) -> bool:
    if not isinstance(array, LinearArray):
        return False
    return bool((np.diff(np.sort(array.x)) >= MIN_PLACEHOLDER_GAP).all())


def _select_elements(array: AnyArray, selected: Int[np.ndarray, "selected"]) -> AnyArray:
    return type(array)(np.asarray(array.positions)[selected])


def _is_congruent(stored: AnyArray, specified: AnyArray) -> bool:
    """Compare pairwise distances, because 3-D positions may use other axes than the file's."""
    if isinstance(stored, LinearArray) and isinstance(specified, LinearArray):
        return is_same_array(stored, specified)
    distances = _compute_distances(stored), _compute_distances(specified)
    return np.allclose(*distances, rtol=0, atol=2 * POSITION_TOLERANCE)


def _compute_distances(array: AnyArray) -> Float[np.ndarray, "channels channels"]:
    points = np.asarray(array.elements)
    return np.linalg.norm(points[:, None] - points, axis=-1)
