"""A bidirectional GRU whose input products are computed for all time steps at once."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rgi_jax._runtime.batches import is_accelerator_backend

ACCELERATOR_UNROLL = 16  # amortizes the kernel launch, which takes longer than a step


class Recurrence(nn.Module):
    """One step of `flax.linen.GRUCell`, given its input's reset, update and candidate terms."""

    @nn.compact
    def __call__(
        self, state: Float[Array, "batch width"], terms: Float[Array, "batch 3*width"]
    ) -> tuple[Float[Array, "batch width"], Float[Array, "batch width"]]:
        width = state.shape[-1]
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (width, 3 * width))
        bias = self.param("candidate_bias", nn.initializers.zeros, (width,))
        reset_in, update_in, candidate_in = jnp.split(terms, 3, axis=-1)
        reset, update, candidate = jnp.split(state @ kernel.astype(state.dtype), 3, axis=-1)
        reset, update = nn.sigmoid(reset_in + reset), nn.sigmoid(update_in + update)
        candidate = jnp.tanh(candidate_in + reset * (candidate + bias.astype(state.dtype)))
        state = candidate + update * (state - candidate)
        return state, state


class Gru(nn.Module):
    """One GRU layer along the leading axis, from a zero state."""

    width: int
    reverse: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, inputs: Float[Array | np.ndarray, "time batch features"]
    ) -> Float[Array, "time batch width"]:
        terms = nn.Dense(3 * self.width, dtype=self.dtype, name="input")(inputs)
        scan = nn.scan(
            Recurrence,
            variable_broadcast="params",
            split_rngs={"params": False},
            reverse=self.reverse,
            unroll=ACCELERATOR_UNROLL if is_accelerator_backend() else 1,
        )
        return scan(name="recurrence")(jnp.zeros_like(terms[0, :, : self.width]), terms)[1]


class BidirectionalGru(nn.Module):
    """Stacked GRU layers, each read in both directions; the forward features come first."""

    width: int
    layers: int = 2
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, inputs: Float[Array | np.ndarray, "time batch features"]
    ) -> Float[Array, "time batch both_widths"]:
        for layer in range(self.layers):
            forward = Gru(self.width, False, self.dtype, name=f"forward_{layer}")(inputs)
            backward = Gru(self.width, True, self.dtype, name=f"backward_{layer}")(inputs)
            inputs = jnp.concatenate([forward, backward], axis=-1)
        return jnp.asarray(inputs)
