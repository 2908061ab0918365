"""Test whether a finite reflector, such as a wardrobe, explains a side wall's echoes.

A wall reflects over its whole area. A finite reflector returns only paths whose reflection points
are low and close together, so it is likelier than a wall if the other paths are missing.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, logsumexp

from rgi_jax.geometry import Wall
from rgi_jax.geometry.image_sources import compute_image_sources
from rgi_jax.solver.evidence import MAX_ECHOES
from rgi_jax.solver.forward import UNDETECTED_OFFSET
from rgi_jax.solver.scene import FLOOR, Scenes
from rgi_jax.solver.tuning import HOMES, WARDROBES

POSITION_COUNT = 17  # candidate reflector positions along the wall


def compute_finite_reflector_ratio(
    scene: Scenes,
    wall: int,
    sequences: Int[np.ndarray, "paths order"],
    odds: Float[np.ndarray, "observationspaths"],
    echoes: Int[np.ndarray, "observationspaths"],
    temperature: float,
) -> float:
    """Return the tempered log likelihood ratio of a finite reflector at `wall`, against a wall.

    Args:
        scene: One scene, with its undetected surfaces imputed.
        sequences: The surfaces on each path.
        odds, echoes: Each path's unshared log likelihood ratio, and its echo index.
    """
    observations, paths = np.nonzero(odds)
    odds, echoes, sequences = (
        odds[observations, paths],
        echoes[observations, paths],
        sequences[paths],
    )
    sources = scene.sources.reshape(-1, 3)
    walls = Wall(scene.normals[..., 0].T, scene.distances[:, 0])
    images = np.array([compute_image_sources(walls, source, sequences) for source in sources])
    images = images[observations, np.arange(len(paths))]
    # Unless the echoes put the furniture on the floor, the scene may be the room's mirror image.
    orientations = (1,) if scene.furnished[0, 0] > 0 else (1, -1)
    hit_probabilities = np.vstack(
        [_compute_hit_probabilities(scene, wall, images, upward) for upward in orientations]
    )
    exists = np.where((sequences == wall).any(axis=1), hit_probabilities, 1)
    hypotheses = np.vstack([odds, np.log(exists * np.exp(odds.astype(float)) + (1 - exists))])

    # Each echo is still counted once, for the best remaining path.
    claiming = (echoes > 0) & (odds > 0)
    best = np.zeros((len(sources) * MAX_ECHOES, len(hypotheses)))
    np.maximum.at(best, (observations * MAX_ECHOES + echoes)[claiming], hypotheses[:, claiming].T)
    wall_score, *partial = (best.sum(axis=0) + hypotheses[:, ~claiming].sum(axis=1)) / temperature
    return float(logsumexp(partial) - np.log(len(partial)) - wall_score)


def _compute_hit_probabilities(
    scene: Scenes, wall: int, images: Float[np.ndarray, "paths 3"], upward: int
) -> Float[np.ndarray, "reflectors paths"]:
    """Return the probability that each path hits the reflector, per size and position."""
    below, above = scene.distances[FLOOR:, 0][::upward]
    has_floor, has_ceiling = scene.is_detected[FLOOR:, 0][::upward]
    below = HOMES.height - above if has_ceiling and not has_floor else below
    above = above if has_ceiling else UNDETECTED_OFFSET

    nx, ny, _ = scene.normals[:, wall, 0]
    axes = np.array([[nx, ny], [-ny, nx]])
    (inward, sideways), (toward, aside) = axes @ scene.corners[..., 0], axes @ images[:, :2].T
    # Unfolded, a path meets the wall itself, or else its image in the facing one.
    plane_distance = scene.distances[wall, 0] + 2 * inward.max() * (toward > 0)
    fraction, z = np.abs(plane_distance) / (np.abs(toward) + 1e-6), upward * images[:, 2]
    along = sideways.min() + _fold_coordinates(fraction * aside, sideways.min(), sideways.max())
    # Only a path via the ceiling shows that the plane extends above the furniture.
    height = _fold_coordinates(fraction * z, -below, above) * (z >= above)

    centres = np.linspace(sideways[wall], sideways[(wall + 1) % scene.sides], POSITION_COUNT)
    centres = centres[:, None, None, None]
    halves, tops = (
        np.reshape(WARDROBES.widths, (-1, 1, 1)) / 2,
        np.c_[list(WARDROBES.heights)],
    )
    inside = expit((halves - np.abs(along - centres)) / WARDROBES.edge)
    probabilities = inside * expit((tops - height) / WARDROBES.edge)
    return probabilities.reshape(POSITION_COUNT * halves.size * tops.size, len(images))


def _fold_coordinates(
    coordinates: Float[np.ndarray, "paths"], start: float, end: float
) -> Float[np.ndarray, "paths"]:
    """Fold unfolded `coordinates` into [`start`, `end`], and return the distance from `start`."""
    period = 2 * max(end - start, 0.1)
    return np.abs(coordinates - start - period * np.round((coordinates - start) / period))
