"""Validation of an array's element positions, and their principal axes."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.errors import InputError
from rgi_jax.geometry.arrays import AnyArray, LinearArray, SpatialArray

APERTURE_RANGE = (0.04, 15.0)  # metres
MIN_DISTRIBUTED_EXTENTS = (1.5, 0.5)  # metres along the first two axes: larger than one device
DISTRIBUTED_POSITION_STD = 0.02  # metres: tape measurements across a room are up to 3.5 cm off
MAX_SPACING = 0.75  # metres; a line with a larger median spacing was specified in centimetres
MIN_EXTENT = 0.002  # metres; a smaller extent along an axis is within the positions' error
NORMAL_REFERENCE = (0.1, 0.4, 1.0)  # a plane's normal points up or, if vertical, to +y or else +x


class Layout(NamedTuple):
    """Elements and their principal axes.

    Attributes:
        elements: Their positions in the room's frame, in metres.
        axes: Orthonormal, right-handed rows, in order of decreasing extent.
        rank: The number of axes with an extent: 1 for a line, 2 for a plane, or 3.
    """

    elements: Float[np.ndarray, "channels 3"]
    axes: Float[np.ndarray, "3 3"]
    rank: int

    @property
    def aperture(self) -> float:
        """The extent along the first axis, in metres."""
        return float(np.ptp(self.points[:, 0]))

    @property
    def points(self) -> Float[np.ndarray, "channels rank"]:
        """The elements' coordinates along the first `rank` axes, in metres."""
        return self.elements @ self.axes[: self.rank].T

    @property
    def is_distributed(self) -> bool:
        """Whether the elements are spread over a room, as surround loudspeakers are."""
        extents = np.ptp(self.elements @ self.axes[:2].T, axis=0)
        return bool((extents >= MIN_DISTRIBUTED_EXTENTS).all())

    @property
    def position_std(self) -> float:
        """The error of the stated positions in metres; 0 for one device, where it is negligible."""
        return DISTRIBUTED_POSITION_STD if self.is_distributed else 0.0

    def select_channels(self, mask: Bool[np.ndarray, "channels"]) -> "Layout":
        """Return the layout of the channels for which `mask` is true."""
        return self if mask.all() else compute_layout(self.elements[mask])


def compute_separations(
    elements: Float[np.ndarray, "channels 3"],
) -> Float[np.ndarray, "channels channels"]:
    """Return the distance between each pair of `elements`."""
    return np.linalg.norm(elements[:, None] - elements, axis=-1)


def compute_layout(elements: Float[np.ndarray, "channels 3"]) -> Layout:
    """Compute the principal axes of `elements`.

    Args:
        elements: Positions in the room's frame, in metres.

    Returns:
        The layout. Its first axis points towards higher channel indices, and a line's third axis
        is as nearly vertical as possible.
    """
    centred = elements - elements.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1].T
    extents = np.ptp(centred @ axes.T, axis=0)
    first, _, third = axes[np.argsort(-extents, kind="stable")]
    rank = max(1, int((extents > MIN_EXTENT).sum()))
    first = first * np.copysign(1, np.arange(len(centred)) @ centred @ first)
    if rank > 1:
        third = third * np.copysign(1, third @ NORMAL_REFERENCE)
    else:
        up = np.eye(3)[2] if abs(first[2]) < 1 - 1e-6 else np.cross(first, [0, 1, 0])
        third = up - (up @ first) * first
        third /= np.linalg.norm(third)
    return Layout(elements, np.stack([first, np.cross(third, first), third]) + 0.0, rank)


def check_array(array: object) -> None:
    """Raise `InputError` unless `array` is a `LinearArray` or a `SpatialArray`."""
    if not isinstance(array, AnyArray):
        raise InputError(
            "the array's positions are needed, as in rgi.LinearArray.uniform(13, 0.06) or "
            f"rgi.SpatialArray(xyz), but array is of type {type(array).__name__}."
        )


def validate_elements(array: Any, channel_count: int) -> Float[np.ndarray, "channels 3"]:
    """Validate an array's positions.

    Args:
        array: The user's value, which should be a `LinearArray` or a `SpatialArray`.
        channel_count: The number of responses.

    Returns:
        One position for each channel, in metres in the room's frame.

    Raises:
        InputError: If the positions' type, shape, count or size is unusable.
    """
    check_array(array)
    positions = _parse_positions(array)
    if len(positions) != channel_count:
        raise InputError(
            f"there are {channel_count} channels but {len(positions)} array positions."
        )
    elements = np.asarray(type(array)(positions).elements)
    separations = compute_separations(elements)
    aperture = separations.max()
    np.fill_diagonal(separations, np.inf)
    if separations.min() == 0:
        first, second = np.argwhere(separations == 0)[0]
        raise InputError(f"elements {first} and {second} (counting from 0) have the same position.")
    if isinstance(array, LinearArray) and len(positions) > 3:
        spacing = np.median(np.diff(np.sort(positions)))
        if spacing > MAX_SPACING:
            raise InputError(
                f"a spacing of {spacing:g} m makes the array {aperture:g} m long. "
                f"Give metres, not centimetres: {spacing:g} cm is {spacing / 100:g}."
            )
    min_aperture, max_aperture = APERTURE_RANGE
    if aperture > max_aperture:
        raise InputError(
            f"the array is {aperture:.8g} m across, above the limit of {max_aperture:g} m. "
            "Give its positions in metres, not centimetres or millimetres."
        )
    if aperture < min_aperture - 1e-6:  # allows for rounding
        raise InputError(
            f"the array is {aperture:g} m across, but {min_aperture} m is needed. "
            "Check the spacing or positions, which are in metres."
        )
    return elements


def _parse_positions(array: AnyArray) -> Float[np.ndarray, "channels *xyz"]:
    try:
        positions = np.asarray(array.positions, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the array's positions must be numbers, equally many for each channel: {error}"
        ) from None
    shape = positions.shape
    if isinstance(array, LinearArray) and len(shape) != 1:
        raise InputError(
            f"a LinearArray takes one number for each channel, but its positions are "
            f"shaped {shape}. For rows of x, y and z, use rgi.SpatialArray."
        )
    if isinstance(array, SpatialArray) and shape[1:] != (3,):
        advice = (
            " For positions along a line, use rgi.LinearArray." if shape[1:] in ((), (1,))
            else " Transpose them." if shape[0] == 3 and len(shape) == 2
            else " Add a column of zeros for z." if shape[1:] == (2,)
            else ""
        )  # fmt: skip
        raise InputError(
            "a SpatialArray takes one row of x, y and z for each channel, but its positions are "
            f"shaped {shape}.{advice}"
        )
    if not np.isfinite(positions).all():
        index = np.argwhere(~np.isfinite(positions))[0, 0]
        raise InputError(
            f"the array's positions must be finite, but element {index} is at {positions[index]}."
        )
    return positions
