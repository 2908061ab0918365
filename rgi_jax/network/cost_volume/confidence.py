"""The confidence head: each wall's probability, given every hypothesis about the room."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Float

from rgi_jax.estimator.grid import DISTANCE_GRID
from rgi_jax.estimator.solution import compare_scenes
from rgi_jax.geometry import Array
from rgi_jax.geometry.scene import Scene, compute_upright_normals
from rgi_jax.network.cost_volume.assessment import Assessment
from rgi_jax.network.cost_volume.layers import create_output, join_features
from rgi_jax.results.types import RELIABLE_METRES


class ConfidenceHead(nn.Module):
    """Corrects each hypothesis's own logits by how the others agree with it."""

    @nn.compact
    def __call__(
        self, scenes: Scene, assessments: Assessment, marginals: Float[Array, "hypotheses 6 cells"]
    ) -> Float[Array, "hypotheses 17"]:
        logits, scores, marginals = jax.lax.stop_gradient(
            (assessments.is_right, assessments.score, marginals)
        )
        compare = jax.vmap(jax.vmap(compare_scenes, (None, 0, 0)), (0, None, None))
        matches = compare(scenes, scenes, jax.vmap(compute_upright_normals)(scenes))
        agrees = matches.any(axis=-1)  # this hypothesis, the other one, and this one's row
        agreeing_logits = jnp.where(matches, logits[:, None], -10).max(axis=-1)
        features: list[Array] = []
        for weights in (
            jax.nn.softmax(scores),
            jax.nn.softmax(scores / 3),
            jax.nn.softmax(0 * scores),
        ):
            mass = (weights[:, None] * agrees).sum(axis=1)
            mean_logit = (weights[:, None] * agrees * agreeing_logits).sum(axis=1) / (mass + 1e-6)
            alternative = (weights[:, None] * ~agrees * nn.sigmoid(logits)).sum(axis=1)
            features += [
                mass,
                jnp.log(1.003 - mass) / 3,
                mean_logit / 4,
                jnp.log(alternative + 0.003) / 3,
            ]
        is_near = jnp.abs(
            scenes.distances[:, :6, None] - DISTANCE_GRID
        ) < RELIABLE_METRES + 0.06 * (DISTANCE_GRID > 6)
        mixture = (jax.nn.softmax(scores / 3)[:, None, None] * jnp.exp(marginals)).sum(axis=0)
        mass = jnp.pad(
            (is_near * mixture).sum(axis=-1),
            ((0, 0), (0, logits.shape[1] - 6)),
            constant_values=0.5,
        )
        deficit = (scores.max() - scores)[:, None]
        features += [
            logits / 4,
            jnp.log(mass + 0.01) / 2,
            jnp.log(1.01 - mass) / 2,
            jnp.log1p(deficit),
        ]
        hidden = nn.relu(nn.Dense(48)(join_features(features, [assessments.embeddings])))
        hidden += nn.relu(
            nn.Dense(48)(hidden) + nn.Dense(48)(hidden[:, :6].mean(axis=1, keepdims=True))
        )
        return logits + 2 * create_output(1)(hidden)[..., 0]
