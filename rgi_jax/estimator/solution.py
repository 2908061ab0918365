"""What every method finds, as a pytree of fixed shape from which the result is written."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from rgi_jax.estimator.constraints import Constraints, compute_excess, compute_violations
from rgi_jax.estimator.paths import ORDERS, SEQUENCES, compute_residuals, predict_paths
from rgi_jax.estimator.refinement import Fit, refine_scene
from rgi_jax.estimator.tuning import TUNING
from rgi_jax.geometry import Array
from rgi_jax.geometry.planes import compute_images
from rgi_jax.geometry.scene import (
    EXTENT_WALLS,
    SLOT_COUNT,
    Scene,
    compute_upright_normals,
    convert_to_level_frame,
)
from rgi_jax.results.types import RELIABLE_DEGREES, RELIABLE_METRES
from rgi_jax.signal.observation import Observation


class Posterior(NamedTuple):
    """The best scene, its probabilities, and the alternatives to it.

    Attributes:
        scene: The best hypothesis.
        probabilities: That each of its slots, and its width, depth and height, is right.
        detection_probabilities: That each of the six walls returns an echo.
        marginals: Each of those walls' probabilities on `DISTANCE_GRID`.
        peak_probabilities: That a peak is specular, or from level or from upright furniture.
        moved_probabilities: That a recording does not share the first one's room and pose.
        misoriented_probability: That the array's z axis is not up.
        alternatives, weights: Every ranked hypothesis, and its weight.
    """

    scene: Scene
    probabilities: Float[Array, "*batch 17"]
    detection_probabilities: Float[Array, "*batch 6"]
    marginals: Float[Array, "*batch 6 cells"]
    peak_probabilities: Float[Array, "*batch positions peaks 3"]
    moved_probabilities: Float[Array, "*batch positions"]
    misoriented_probability: Float[Array, "*batch"]
    alternatives: Scene
    weights: Float[Array, "*batch hypotheses"]


class Solution(NamedTuple):
    """The final fit of a scene, with z up.

    Attributes:
        fit: In the array's frame.
        normals, sources: The fit's, with z up and the side walls upright.
        paths: For each peak, its row of `SEQUENCES`, or -1 if the room does not explain it.
        images: The image source of that path.
    """

    fit: Fit
    normals: Float[Array, "*batch 14 3"]
    sources: Float[Array, "*batch positions 3"]
    paths: Int[Array, "*batch positions peaks"]
    images: Float[Array, "*batch positions peaks 3"]


def compare_scenes(
    scene: Scene, other: Scene, normals: Array, scale: Array | float = 1.0
) -> Bool[jax.Array, "17 17"]:
    """Return which slots and extents of `scene`, as reported, agree with which of `other`.

    Args:
        scene, other: The scenes. The distances of `scene` are multiplied by `scale`.
        normals: Those of `other`, with z up.
        scale: Converts the lengths of `scene` to those of `other`.
    """
    cosines = (compute_upright_normals(scene)[:, None] * normals).sum(axis=-1)
    is_near = jnp.abs(scale * scene.distances[:, None] - other.distances) < RELIABLE_METRES
    slots = is_near & (cosines > np.cos(np.radians(RELIABLE_DEGREES))) & other.is_active
    extents, others = (item.distances[EXTENT_WALLS].sum(axis=1) for item in (scene, other))
    is_parallel = jnp.abs(cosines[EXTENT_WALLS[:, :1], EXTENT_WALLS[:, 0]]) > 0.7
    is_equal = is_parallel & (jnp.abs(scale * extents[:, None] - others) < RELIABLE_METRES)
    return jnp.block(
        [[slots, jnp.zeros((SLOT_COUNT, 3), bool)], [jnp.zeros((3, SLOT_COUNT), bool), is_equal]]
    )


def measure_violations(
    scene: Scene, constraints: Constraints, is_valid: Bool[Array, "positions"]
) -> Float[Array, "10"]:
    """Return the metres by which a scene violates each range, `nearer`, and a source's distance."""
    distances = jnp.broadcast_to(scene.distances[:6], (len(is_valid), 6))
    violations = compute_violations(
        constraints, distances, jnp.abs(scene.normals[5, 2]), scene.sources[:, 2]
    )
    excess = compute_excess(jnp.linalg.norm(scene.sources, axis=1), constraints.distance_ranges)
    return (jnp.abs(jnp.column_stack([violations, excess])) * is_valid[:, None]).max(axis=0)


def compute_solution(
    scene: Scene,
    observations: Observation,
    peak_weights: Float[Array, "positions peaks"],
    constraints: Constraints,
    is_refined: Bool[Array, ""],
) -> Solution:
    """Refine a scene while estimating the roughness of its walls, and label the peaks.

    Args:
        scene, observations, peak_weights, constraints: As for `refine_scene`.
        is_refined: If false, the scene is kept as it is, and only its standard deviations are new.
    """

    def run_round(_: Array, fit: Fit) -> Fit:
        roughness = jnp.clip(fit.roughness, TUNING.min_roughness, TUNING.roughness)
        refined = refine_scene(fit.scene, observations, peak_weights, constraints, roughness)
        return refined._replace(
            scene=jax.tree.map(
                lambda new, old: jnp.where(is_refined, new, old), refined.scene, scene
            )
        )

    start = Fit(
        scene, jnp.zeros((len(scene.distances), 3)), jnp.zeros(()), jnp.full((), TUNING.roughness)
    )
    fit = jax.lax.fori_loop(0, TUNING.final_rounds, run_round, start)
    scene = fit.scene

    def label_peaks(source: Array, observation: Observation) -> tuple[Array, Array]:
        paths = predict_paths(scene, source, observation.setup)
        along, lateral = compute_residuals(observation, paths.delays, paths.cosines)
        costs = jnp.where(
            paths.is_visible,
            along / TUNING.association_delay**2 + lateral / TUNING.association_cosine**2,
            9,
        )
        # A path takes its nearest peak, and a peak the path of lowest order among those.
        costs = jnp.where((costs == costs.min(axis=0)) & (costs < 1), costs + ORDERS, np.inf)
        indices = costs.argmin(axis=1)
        images = compute_images(scene.planes, source, jnp.asarray(SEQUENCES)[indices])[0].T
        return jnp.where(jnp.isfinite(costs.min(axis=1)), indices, -1), images

    paths, images = jax.vmap(label_peaks)(scene.sources, observations)
    sources, images = (
        convert_to_level_frame(points, scene.rotation) for points in (scene.sources, images)
    )
    return Solution(fit, compute_upright_normals(scene), sources, paths, images)
