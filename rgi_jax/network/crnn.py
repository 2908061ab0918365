"""The paper's CRNN, which regresses twelve coordinates from the Radon map."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax._runtime.batches import is_accelerator_backend
from rgi_jax.geometry import Array, LinearArray
from rgi_jax.network import blocks
from rgi_jax.network.base import NORM_MOMENTUM, ConfiguredNetwork, RoomNetwork
from rgi_jax.network.blocks import max_pool
from rgi_jax.network.gru import BidirectionalGru
from rgi_jax.network.maps import BANDWIDTH, Rate, compute_paper_map

# Approximate statistics of the coordinates under the default prior, in metres. The output layer is
# standardized with them, so that training starts from the mean room.
COORDINATE_MEANS = np.array([0, 2.2, 0, -3.4, 4.6, 2.2, 0, 6.6, -4.6, 2.2, -2, 4.3], np.float32)
COORDINATE_STDS = np.array([1.2, 1.2, 1.4, 1.3, 1.7, 1.4, 1.4, 1.7, 1.7, 1.4, 0.6, 1.1], np.float32)


class Crnn(ConfiguredNetwork):
    """Convolution blocks, a two-layer bidirectional GRU along range, and two dense layers."""

    @nn.compact
    def __call__(
        self, maps: Float[Array, "batch ranges angles"], train: bool = False
    ) -> Float[jax.Array, "batch 12"]:
        config = self.config
        dtype = config.dtype
        hidden: Any = maps
        is_single_cpu = (
            not is_accelerator_backend() and jax.device_count() == 1 and not config.bfloat16
        )
        method = blocks.convolve_for_cpu_training if train and is_single_cpu else None
        conv = partial(nn.Conv, kernel_size=(3, 3), use_bias=False)
        for index, (channels, pool) in enumerate(zip(config.channels, config.pools, strict=True)):
            if index == 0 and not (train and config.conv_dropout):
                norm = nn.BatchNorm(not train, momentum=NORM_MOMENTUM)
                hidden = blocks.apply_first_block(
                    hidden, conv(channels, precision="highest"), norm, pool, dtype
                )
            else:
                layer = conv(channels, dtype=dtype, conv_general_dilated=method)
                hidden = layer(hidden.reshape(*hidden.shape[:3], -1))
                hidden = max_pool(self.apply_activation(hidden, train), pool)
        hidden = hidden.reshape(*hidden.shape[:2], -1).swapaxes(0, 1)
        # Always float32: the state encodes distances, which bfloat16 would round to centimetres.
        hidden = BidirectionalGru(config.gru_width)(hidden)
        return (
            self.apply_head(hidden.mean(axis=0), len(COORDINATE_MEANS), train) * COORDINATE_STDS
            + COORDINATE_MEANS
        )

    @nn.nowrap
    def features(
        self,
        rirs: Float[Array, "batch channels samples"],
        fs: Rate,
        array: LinearArray,
        bandwidth: float | Float[Array, "..."] = BANDWIDTH,
    ) -> Float[jax.Array, "batch ranges angles"]:
        maps = compute_paper_map(rirs, fs, array, self.config.treble_hz)
        # Pooling both orientations keeps `mirrored` exact if the window does not divide the angles.
        pooled, flipped = (max_pool(m, self.config.map_pool) for m in (maps, maps[..., ::-1]))
        return jnp.maximum(pooled, flipped[..., ::-1])

    mirrored = RoomNetwork.mirrored
