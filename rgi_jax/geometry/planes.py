"""Specular paths between arbitrary planes, with the paths on the last axis.

A CPU vectorises along that axis. A plane is four numbers: its unit normal and its distance.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.geometry.backend import Array

Points = Float[Array, "3 *#points"]
Planes = Float[Array, "4 *#points"]


def dot(first: Array, second: Array) -> Array:
    """Return the inner product over three leading rows, written out so that XLA fuses it."""
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


def compute_lengths(vectors: Points) -> Array:
    """Return the Euclidean norm over the leading axis, with a finite gradient at zero."""
    return jnp.sqrt(dot(vectors, vectors) + 1e-10)


def compute_heights(points: Points, planes: Planes) -> Array:
    """Return the signed distance of `points` in front of `planes`, in metres."""
    return dot(points, planes) + planes[3]


def mirror_points(points: Points, planes: Planes) -> Array:
    """Reflect `points` across `planes`. An all-zero plane leaves a point unchanged."""
    return points - 2 * compute_heights(points, planes) * planes[:3]


def select_planes(planes: Float[Array, "4 surfaces"], indices: Int[Array, "*paths"]) -> Array:
    """Return the planes at `indices`, and an all-zero plane for the index -1."""
    return jnp.pad(planes, ((0, 0), (0, 1)))[:, indices]


def compute_images(
    planes: Float[Array, "4 surfaces"],
    source: Float[Array, "3"],
    sequences: Int[Array, "paths order"],
) -> list[Float[Array, "3 paths"]]:
    """Return the image sources after each reflection, starting with the final image.

    A row of `sequences` lists surfaces in the order met from the receiver, padded with -1.
    """
    images = [source[:, None]]
    for surfaces in sequences.T[::-1]:
        images.insert(0, mirror_points(images[0], select_planes(planes, surfaces)))
    return images[:-1]


def trace_planes(
    planes: Float[Array, "4 surfaces"],
    source: Float[Array, "3"],
    receiver: Float[Array, "3"],
    sequences: Int[Array, "paths order"],
) -> tuple[Float[Array, "3 paths"], Float[Array, "3 vertices paths"], Bool[Array, "paths"]]:
    """Trace paths in the convex room of the first six planes; further planes do not occlude.

    Args:
        planes: The six walls, and then any reflectors of unlimited extent.
        source, receiver: In metres.
        sequences: Surfaces in the order met from the receiver, padded at the end with -1.

    Returns:
        Each path's image source; its vertices from the receiver to the source, which padding
        repeats; and whether it meets each surface from the front and inside the room.
    """
    images = compute_images(planes, source, sequences)
    vertices = [jnp.broadcast_to(receiver[:, None], images[0].shape)]
    is_valid = np.ones(len(sequences), bool)
    for surfaces, image in zip(sequences.T, images, strict=True):
        plane = select_planes(planes, surfaces)
        near, far = compute_heights(vertices[-1], plane), compute_heights(image, plane)
        fraction = jnp.where(surfaces < 0, 1, near / jnp.maximum(near - far, 1e-9))
        vertices.append(vertices[-1] + jnp.clip(fraction, 0, 1) * (image - vertices[-1]))
        clearance = compute_heights(vertices[-1][:, None], planes[:, :6, None]).min(axis=0)
        is_valid &= (surfaces < 0) | ((near > 0) & (far < 0) & (clearance > -2e-5))
    vertices.append(jnp.broadcast_to(source[:, None], images[0].shape))
    return images[0], jnp.stack(vertices, axis=1), is_valid
