"""The paper's twelve coordinates, and its loss on them."""

import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import (
    Array,
    Room,
    compute_first_order_images,
    compute_safe_norm,
    get_namespace,
    images_to_room,
)


def room_coordinates(room: Room) -> Float[Array, "*batch 12"]:
    """Encode rooms as the paper's twelve coordinates.

    Args:
        room: Rooms with any batch shape.

    Returns:
        In metres: (x, y) of the microphone and of its four side-wall images, then z of its floor
        and ceiling images.
    """
    images = compute_first_order_images(room)
    xp = get_namespace(images)
    plan = xp.concatenate([room.microphone[..., None, :2], images[..., :4, :2]], axis=-2)
    return xp.concatenate([plan.reshape(*plan.shape[:-2], 10), images[..., 4:, 2]], axis=-1)


def room_from_coordinates(coordinates: Float[Array, "*batch 12"]) -> Room:
    """Invert `room_coordinates`.

    Args:
        coordinates: The paper's twelve coordinates, in metres.

    Returns:
        Rooms whose microphone is at the array's height.
    """
    xp = get_namespace(coordinates)
    plan = coordinates[..., :10].reshape(*coordinates.shape[:-1], 5, 2)
    points = xp.concatenate([plan, xp.zeros_like(plan[..., :1])], axis=-1)
    vertical_images = points[..., :1, :] + coordinates[..., 10:, None] * np.array([0, 0, 1], "int8")
    return images_to_room(
        points[..., 0, :], xp.concatenate([points[..., 1:, :], vertical_images], axis=-2)
    )


def coordinate_loss(
    found: Float[Array, "*batch 12"], truth: Float[Array, "*batch 12"]
) -> Float[Array, "*batch"]:
    """Compute the paper's loss.

    Args:
        found: The estimated coordinates, as from `room_coordinates`.
        truth: The true coordinates.

    Returns:
        The mean of five points' Euclidean errors and two heights' absolute errors, in metres.
    """
    error = found - truth
    distances = compute_safe_norm(error[..., :10].reshape(*error.shape[:-1], 5, 2))
    return (distances.sum(axis=-1) + get_namespace(error).abs(error[..., 10:]).sum(axis=-1)) / 7
