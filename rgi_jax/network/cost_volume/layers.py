"""The tokens of the network, and the layers that its parts share."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.estimator.constraints import Constraints
from rgi_jax.geometry import Array
from rgi_jax.network.cost_volume.lookup import PeakTable
from rgi_jax.signal.observation import Observation

HEAD_COUNT = 4
BASIS_COUNT = 32
TRAINED_POSITIONS = 3  # more are pooled as if they were this many, with less noise


class Tokens(NamedTuple):
    """One token for each peak, where peak 0 stands for the source; 14 slots; and the whole room."""

    peaks: Float[Array, "positions peaks width"]
    room: Float[Array, "15 width"]


class Inputs(NamedTuple):
    """What every iteration reads, each with a leading axis of positions."""

    observations: Observation
    tables: PeakTable
    constraints: Constraints


def encode_fourier(values: Array, shortest_period: float, count: int = 4) -> Array:
    """Return sines and cosines of `values` on a new last axis, at periods 2.5 times apart."""
    turns = values[..., None] / (shortest_period * 2.5 ** np.arange(count)).astype("f4")
    turns = jnp.concatenate([turns, turns + 0.25], axis=-1)
    fractions = turns - jnp.rint(turns)
    return 8 * fractions * (1 - 2 * jnp.abs(fractions))  # a parabola, since `sin` is slow on a CPU


def encode_radial_basis(fractions: Array) -> Array:
    """Return overlapping bumps that cover `fractions` from 0 to 1, on a new last axis."""
    offsets = fractions[..., None] * (BASIS_COUNT - 1) - np.arange(BASIS_COUNT, dtype="f4")
    return jnp.maximum(1 - offsets**2 / 4, 0) ** 2


def apply_softsign(values: Array, scale: float) -> Array:
    """Map `values / scale` smoothly into the range from -1 to 1."""
    return values / (scale + jnp.abs(values))


def join_features(scalars: list, vectors: list | tuple = ()) -> Array:
    """Broadcast scalar and vector features together, and join them on the last axis."""
    parts = [jnp.asarray(value, jnp.float32)[..., None] for value in scalars] + list(vectors)
    shape = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return jnp.concatenate([jnp.broadcast_to(part, (*shape, part.shape[-1])) for part in parts], -1)


def average_positions(values: Array, is_valid: Bool[Array, "positions"]) -> Array:
    """Return the mean of `values` over the valid positions on its leading axis."""
    weights = (is_valid / is_valid.sum()).reshape(-1, *[1] * (values.ndim - 1))
    return (values * weights).sum(axis=0)


def pool_evidence(values: Array, is_valid: Bool[Array, "positions"]) -> Array:
    """Like `average_positions`, but growing with the number of positions as evidence does."""
    return average_positions(values, is_valid) * jnp.sqrt(
        jnp.minimum(is_valid.sum(), TRAINED_POSITIONS)
    )


def summarize_distribution(logits: Array, hidden: Array) -> Array:
    """Return the mean of `hidden` under the distribution, with its entropy and normaliser."""
    logits = jax.lax.stop_gradient(logits)
    log_probabilities = jax.nn.log_softmax(logits)
    probabilities = jnp.exp(log_probabilities)
    entropy = -(probabilities * log_probabilities).sum(axis=-1)
    scalars = [entropy / 2, jnp.log(entropy + 0.02) / 2, jnp.maximum(logits.max(axis=-1), -10) / 8]
    return join_features(
        scalars,
        [
            probabilities @ hidden
            if hidden.ndim == 2
            else jnp.einsum("...kc,...ch->...kh", probabilities, hidden)
        ],
    )


def create_output(width: int, name: str | None = None) -> nn.Dense:
    """Return a dense layer that starts near zero."""
    return nn.Dense(width, kernel_init=nn.initializers.normal(0.01), name=name)


class AttentionLayer(nn.Module):
    """Self-attention within each position. The room's tokens are shared between positions."""

    @nn.compact
    def __call__(
        self, tokens: Tokens, is_valid: Bool[Array, "positions"], pairs: Array | None = None
    ) -> Tokens:
        position_count, peak_count, width = tokens.peaks.shape
        hidden = jnp.concatenate([tokens.peaks, jnp.tile(tokens.room, (position_count, 1, 1))], 1)
        projected = nn.Dense(3 * width)(nn.RMSNorm()(hidden)).reshape(
            *hidden.shape[:2], 3, HEAD_COUNT, -1
        )
        query, key, value = projected.transpose(2, 0, 3, 1, 4)
        query, key = (nn.RMSNorm()(part) for part in (query, key))
        # Keys come first, since a CPU reduces quickly over any axis but the last.
        logits = jnp.einsum("phjc,phic->phji", key, query) * (HEAD_COUNT / width) ** 0.5
        if pairs is not None:
            gains = self.param(
                "pair_gains", nn.initializers.normal(0.7), (HEAD_COUNT, pairs.shape[1])
            )
            logits += 2 * sum(
                gains[:, i, None, None] * pairs[:, i, None] for i in range(pairs.shape[1])
            )
        mixed = jnp.einsum("phji,phjc->pihc", jax.nn.softmax(logits, axis=-2), value)
        hidden += 0.5 * nn.Dense(width)(mixed.reshape(hidden.shape))
        peaks, room = hidden[:, :peak_count], average_positions(hidden[:, peak_count:], is_valid)

        def apply_mlp(values: Array, factor: int) -> Array:
            return values + 0.5 * nn.Dense(width)(
                nn.relu(nn.Dense(factor * width)(nn.RMSNorm()(values)))
            )

        return Tokens(apply_mlp(peaks, 2), apply_mlp(room, 3))
