"""Geometric features of peaks, computed so that the network need not learn trigonometry.

The features are scaled to about unit size for typical rooms. Trained weights depend on the factors.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rgi_jax.geometry import SQUARE_NORMALS, tilts_to_normals
from rgi_jax.geometry.rooms import MAX_TILT
from rgi_jax.network.legacy.mixture import ROLE_WALLS, SIDE_ROLE_SIGNS
from rgi_jax.network.legacy.peaks import Peaks

EPSILON = 1e-4  # under a square root, keeps the gradient finite on the axis and at the microphone
TYPICAL_TILT = 0.27  # radians; just past the paper's 15 degrees
SQUARE_TILT = 0.035  # radians; the typical misalignment of an array mounted along a wall
MAX_HEIGHT_OFFSET = 1.5  # metres that a microphone may be above or below the array
# Differences in the cosine within which two peaks share an x: in clean data, and in real data.
SAME_X_TOLERANCES = (0.005, 0.017)
MATCH_METRES, MATCH_COSINE = 0.03, 0.01  # tolerances between a predicted and a detected peak


class WallCandidates(NamedTuple):
    """The wall that each peak implies in each role, in metres and radians."""

    distances: Float[Array, "batch peaks roles"]
    tilts: Float[Array, "batch peaks roles"]


def compute_plan_positions(
    peaks: Peaks,
) -> tuple[Float[Array, "batch peaks"], Float[Array, "batch peaks"]]:
    """Return the peaks' x and y, assuming that they are in the array's plane and in front of it."""
    sines = jnp.sqrt(jnp.maximum(1 - peaks.cosines**2, EPSILON))
    return peaks.distances * peaks.cosines, peaks.distances * sines


def compute_bisectors(peaks: Peaks) -> tuple[Array, Array, Array, Array]:
    """Return the inward normal (x, y) and distance of the bisector of the microphone and each peak.

    The last axis has the peak in front of the array, then behind it. The fourth value is the
    distance of a floor or ceiling that would cause the peak.
    """
    x, y = compute_plan_positions(peaks)
    excess = jnp.maximum(peaks.distances**2 - peaks.distances[:, :1] ** 2, EPSILON)
    delta_x = (x[:, :1] - x)[..., None]
    delta_y = y[:, :1, None] - y[..., None] * np.array([1, -1], np.float32)
    # The direct sound defines no bisector; mask it so that rounding does not create one.
    is_distinct = delta_x**2 + delta_y**2 > EPSILON**2
    delta_x, delta_y = delta_x * is_distinct, delta_y * is_distinct
    separation = jnp.sqrt(delta_x**2 + delta_y**2 + EPSILON)
    return (
        delta_x / separation,
        delta_y / separation,
        excess[..., None] / (2 * separation),
        jnp.sqrt(excess) / 2,
    )


def compute_wall_candidates(peaks: Peaks) -> WallCandidates:
    """Return the wall that each peak implies if it is a first-order reflection in each role."""
    *sides, vertical_distances = compute_bisectors(peaks)
    normal_x, normal_y, distances = (part[..., (1 - SIDE_ROLE_SIGNS) // 2] for part in sides)
    square = SQUARE_NORMALS[ROLE_WALLS[: len(SIDE_ROLE_SIGNS)]].astype(np.complex64)
    sine = normal_y * square.real - normal_x * square.imag
    cosine = normal_x * square.real + normal_y * square.imag
    tilts = jnp.clip(jnp.arctan2(sine, cosine + EPSILON**2), -MAX_TILT, MAX_TILT)
    vertical_distances = jnp.stack([vertical_distances, vertical_distances], axis=-1)
    return WallCandidates(
        jnp.dstack([distances, vertical_distances]),
        jnp.dstack([tilts, jnp.zeros_like(vertical_distances)]),
    )


def compute_peak_features(
    peaks: Peaks, candidates: WallCandidates
) -> Float[Array, "batch peaks cues"]:
    """Return features of each peak's position, its candidate walls and the peaks that share its x.

    Floor and ceiling reflections preserve an image's x, so a first-order reflection is followed by
    a series of peaks with the same x.
    """
    ranges, cosines, strengths, _, descriptors = peaks
    x, y = compute_plan_positions(peaks)
    normal_x, normal_y, distances, vertical_distances = compute_bisectors(peaks)
    x_offsets, safe_ranges = x - x[:, :1], jnp.maximum(ranges, EPSILON)
    features = [
        *(ranges / 5 - 1.2, 2 * cosines, 2 * y / safe_ranges - 1.4, x / 3, y / 4 - 1),
        *jnp.broadcast_arrays(x[:, :1] / 1.5, y[:, :1] / 1.2 - 1.7, ranges)[:2],
        *(
            (ranges - ranges[:, :1]) / 4 - 1,
            jnp.tanh(x_offsets),
            jnp.tanh(15 * x_offsets / safe_ranges),
        ),
        *(jnp.log(strengths + 0.02) + 1, 2 * jnp.minimum(strengths, 3) - 1),
        *(vertical_distances / 2 - 1.2, jnp.tanh(vertical_distances - 1)),
        *(1.5 * normal_x, 1.5 * normal_y, jnp.minimum(distances / 2, 6) - 1.2),
        jnp.tanh(2 * distances - 2),
        jnp.tanh(15 * (TYPICAL_TILT - abs(candidates.tilts[..., : len(SIDE_ROLE_SIGNS)]))),
    ]
    relative_x_offsets = (
        2 * (x[:, :, None] - x[:, None]) / (safe_ranges[:, :, None] + safe_ranges[:, None])
    )
    earlier = np.tri(x.shape[1], k=-1, dtype=np.float32)
    for width in SAME_X_TOLERANCES:
        partners = jnp.sqrt(strengths[:, None] + EPSILON**2) / (
            1 + (relative_x_offsets / width) ** 4
        )
        features += [
            jnp.exp(-((x_offsets / safe_ranges / width) ** 2)),
            jnp.tanh(2 * (partners * earlier).sum(axis=-1)),
            (partners * earlier.T).sum(axis=-1),
        ]
    return jnp.dstack([*features, descriptors])


def unfold_peaks(peaks: Peaks, vertical_range: Float[Array, "batch"]) -> Peaks:
    """Return `peaks` with the floor or ceiling reflection at `vertical_range` removed from each.

    That reflection preserves an image's x, and adds the same amount to every squared range. Such
    paths often avoid furniture that occludes a wall's first-order reflection.
    """
    direct = peaks.distances[:, :1]
    squares = peaks.distances**2 - (vertical_range[:, None] ** 2 - direct**2)
    x, _ = compute_plan_positions(peaks)
    is_feasible = squares > jnp.maximum(direct + MATCH_METRES, abs(x)) ** 2
    ranges = jnp.sqrt(jnp.where(is_feasible, squares, direct**2 + EPSILON**2))
    return peaks._replace(
        distances=ranges,
        cosines=jnp.where(is_feasible, x / ranges, peaks.cosines[:, :1]),
        strengths=is_feasible * peaks.strengths,
    )


def solve_height_offset(
    vertical_distances: Float[Array, "batch peaks"], apparent_distances: Float[Array, "batch 2"]
) -> Float[Array, "batch peaks"]:
    """Return the microphone's height z above the array if each peak is a floor-ceiling reflection.

    `vertical_distances` are the peaks' candidate floor distances, and `apparent_distances` those of
    the first-order floor and ceiling reflections. In a room of height H the two second-order paths
    give sqrt(H (H + z)) and sqrt(H (H - z)), so the sign of z is ambiguous.
    """
    height_offset = jnp.zeros_like(vertical_distances)
    for _ in range(3):  # Newton's method
        half_paths = jnp.sqrt(apparent_distances[:, None] ** 2 + height_offset[..., None] ** 2 / 4)
        height, height_derivative = (
            half_paths.sum(axis=-1),
            (height_offset[..., None] / (4 * half_paths)).sum(axis=-1),
        )
        derivative = jnp.maximum(
            height + (2 * height + height_offset) * height_derivative, height / 4
        )
        height_offset = jnp.clip(
            height_offset
            + (vertical_distances**2 - height * (height + height_offset)) / derivative,
            -MAX_HEIGHT_OFFSET,
            MAX_HEIGHT_OFFSET,
        )
    return height_offset


def compute_vertical_distances(
    apparent_distances: Float[Array, "batch 2"], height_offset: Float[Array, "batch peaks"]
) -> Float[Array, "batch peaks 2"]:
    """Return floor f and ceiling c from apparent distances sqrt(f (f + z)) and sqrt(c (c - z))."""
    half = height_offset[..., None] / 2
    return jnp.sqrt(apparent_distances[:, None] ** 2 + half**2) + half * np.array(
        [-1, 1], np.float32
    )


def compute_pairing_features(
    peaks: Peaks, unfolded: Peaks, candidates: WallCandidates
) -> Float[Array, "batch peaks 15"]:
    """Return features of the matches between `peaks` and `unfolded`, and of the latter's walls."""
    range_residuals = (unfolded.distances[:, :, None] - peaks.distances[:, None]) / MATCH_METRES
    cosine_residuals = (unfolded.cosines[:, :, None] - peaks.cosines[:, None]) / MATCH_COSINE
    is_detected = (unfolded.strengths[:, :, None] > 0) & (peaks.strengths[:, None] > 0)
    pairs = is_detected / (1 + range_residuals**2 + cosine_residuals**2)
    sides = jnp.minimum(candidates.distances[..., : len(SIDE_ROLE_SIGNS)] / 2, 6) - 1.2
    pairing = 3 * pairs.max(axis=1), 3 * pairs.max(axis=2), unfolded.strengths > 0
    return jnp.dstack([*pairing, sides, compute_squareness(candidates)])


def compute_height_features(
    height_offset: Float[Array, "batch peaks"], apparent_distances: Float[Array, "batch 2"]
) -> Float[Array, "batch peaks 7"]:
    """Return features of each peak's `height_offset` and its implied floor and ceiling."""
    plausibility = 1 - (height_offset / MAX_HEIGHT_OFFSET) ** 2
    above, below = (
        compute_vertical_distances(apparent_distances, sign * abs(height_offset)) - 1.3
        for sign in (1, -1)
    )
    return jnp.dstack(
        [
            plausibility,
            2 * height_offset * plausibility,
            2 * abs(height_offset) * plausibility,
            above,
            below,
        ]
    )


def compute_squareness(candidates: WallCandidates) -> Float[Array, "batch peaks sides"]:
    """Return 1 for a side wall with zero tilt, decreasing to 0 beyond `SQUARE_TILT`."""
    return 1 / (1 + (candidates.tilts[..., : len(SIDE_ROLE_SIGNS)] / SQUARE_TILT) ** 2)


def compute_second_order_features(
    peaks: Peaks, distances: Float[Array, "batch 4"], tilts: Float[Array, "batch 4"]
) -> Float[Array, "batch peaks 32"]:
    """Return each peak's consistency, from 0 to 1, with an initial estimate of the side walls.

    Sixteen features match the second-order images between the peak's wall and each estimated wall,
    which resolves the front-back ambiguity. Sixteen match the peak itself with the second-order
    images of two estimated walls.
    """
    x, y = compute_plan_positions(peaks)
    normal_x, normal_y, peak_wall_distances, _ = compute_bisectors(peaks)
    peak_walls = (normal_x[..., None], normal_y[..., None], peak_wall_distances[..., None])
    normals = jnp.asarray(tilts_to_normals(tilts))
    initial_walls = tuple(part[:, None, None] for part in (normals.real, normals.imag, distances))
    microphone = x[:, :1, None, None], y[:, :1, None, None]
    images = reflect_point(microphone, initial_walls)

    def match_images(*groups: tuple[Array, Array]) -> Float[Array, "batch peaks predictions"]:
        px, py = (jnp.concatenate(c, -1).reshape(len(x), 1, -1) for c in zip(*groups, strict=True))
        ranges = jnp.sqrt(px**2 + py**2 + EPSILON)
        range_residuals = (ranges - peaks.distances[..., None]) / MATCH_METRES
        cosine_residuals = (px / ranges - peaks.cosines[..., None]) / MATCH_COSINE
        return (peaks.strengths[..., None] > 0) / (1 + range_residuals**2 + cosine_residuals**2)

    peak_wall_matches = match_images(
        reflect_point(reflect_point(microphone, peak_walls), initial_walls),
        reflect_point(images, peak_walls),
    )
    initial_matches = match_images(reflect_point((images[0].mT, images[1].mT), initial_walls))
    return jnp.dstack([peak_wall_matches.max(axis=1).reshape(*x.shape, -1), initial_matches])


def reflect_point(point: tuple[Array, Array], wall: tuple[Array, ...]) -> tuple[Array, Array]:
    """Reflect `point` across `wall`. Separate coordinates let a CPU vectorize over the peaks."""
    (x, y), (normal_x, normal_y, distance) = point, wall
    displacement = 2 * (x * normal_x + y * normal_y + distance)
    return x - displacement * normal_x, y - displacement * normal_y
