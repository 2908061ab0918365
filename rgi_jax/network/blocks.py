"""Faster implementations of a convolution block, equivalent to Flax's layers."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import Array

LAYOUT = ("NHWC", "HWIO", "NHWC")


def max_pool(
    maps: Float[Array, "batch ranges angles *channels"], window: tuple[int, int]
) -> Float[Array, "batch pooled_ranges pooled_angles *channels"]:
    """Max-pool with `where`, whose gradient is faster on a CPU. Crop angles symmetrically."""
    batch, _, _, *channels = maps.shape
    rows, columns, first_angle = _compute_pooled_shape(maps, window)
    maps = maps[:, : rows * window[0], first_angle : first_angle + columns * window[1]]
    cells = maps.reshape(batch, rows, window[0], columns, window[1], *channels)
    return _reduce_maximum(cells[:, :, row, :, column] for row, column in np.ndindex(window))


def apply_first_block(
    maps: Float[Array, "batch ranges angles"],
    conv: nn.Conv,
    norm: nn.BatchNorm,
    window: tuple[int, int],
    dtype: Any,
) -> Float[jax.Array, "batch pooled_ranges pooled_angles channels"]:
    """Apply a 3 x 3 convolution, batch normalisation, ReLU and pooling to single-channel maps.

    Each pooled cell depends on one small patch, so the convolution is one matrix product with the
    patches, and its statistics follow from theirs. The convolved map, the largest array of a step,
    is then written once and read once. The statistics exclude the cells that pooling crops.
    """
    (height, width), (rows, columns, first_angle) = window, _compute_pooled_shape(maps, window)
    padded = jnp.pad(maps.astype(dtype), ((0, 0), (1, 1), (1, 1)))[..., first_angle:]
    shifts = np.ndindex(height + 2, width + 2)
    patches = jnp.stack(
        [padded[:, r::height, c::width][:, :rows, :columns].ravel() for r, c in shifts]
    )
    size, count = patches.shape
    impulses = np.eye(size, dtype=np.float32).reshape(size, height + 2, width + 2, 1)
    kernels = conv(impulses)[:, 1:-1, 1:-1].reshape(size, height * width, -1)

    means = patches.mean(axis=1, dtype=jnp.float32)
    products = jnp.matmul(patches, patches.T, preferred_element_type=jnp.float32) / count
    mean = (means[:, None, None] * kernels).sum(axis=0).mean(axis=0)
    second_moment = jnp.einsum("mpc,mn,npc->pc", kernels, products, kernels, precision="highest")
    std = jnp.sqrt(jnp.maximum(second_moment.mean(axis=0) - mean**2, 1e-20))
    # Rows 0 and 1 update the layer's statistics; rows 2 and 3 measure its affine transform.
    probes = jnp.stack([mean + std, mean - std, 0 * mean, 0 * mean + 1])
    _, _, offset, output_at_one = norm(probes, mask=jnp.arange(4)[:, None] < 2)

    scaled = (kernels * (output_at_one - offset)).astype(dtype)
    pooled = _reduce_maximum(jnp.einsum("npc,nN->pcN", scaled, patches)).T + offset.astype(dtype)
    return nn.relu(pooled).reshape(len(maps), rows, columns, -1)


def convolve_for_cpu_training(maps: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> Any:
    """Compute a 3 x 3 "SAME" convolution for `nn.Conv`, with a faster kernel gradient on a CPU."""
    return _convolve_same(maps, kernel)


@jax.custom_vjp
def _convolve_same(maps: jax.Array, kernel: jax.Array) -> jax.Array:
    return jax.lax.conv_general_dilated(maps, kernel, (1, 1), "SAME", dimension_numbers=LAYOUT)


def _compute_convolution_vjp(
    inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[Any, Any]:
    """Accumulate the kernel gradient one example at a time, so that its patches stay in cache."""
    maps, kernel = inputs
    _, rows, columns, channels = maps.shape

    def accumulate_gradient(
        total: jax.Array, example: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        padded = jnp.pad(example[0], ((1, 1), (1, 1), (0, 0)))
        patches = jnp.dstack([padded[r : r + rows, c : c + columns] for r, c in np.ndindex(3, 3)])
        product = patches.reshape(-1, 9 * channels).T @ example[1].reshape(rows * columns, -1)
        return total + product.reshape(kernel.shape), None

    kernel_gradient, _ = jax.lax.scan(
        accumulate_gradient, jnp.zeros_like(kernel), (maps, cotangent)
    )
    return _convolve_same(cotangent, kernel[::-1, ::-1].swapaxes(2, 3)), kernel_gradient


_convolve_same.defvjp(lambda *inputs: (_convolve_same(*inputs), inputs), _compute_convolution_vjp)


def _compute_pooled_shape(maps: Array, window: tuple[int, int]) -> tuple[int, int, int]:
    """Return the pooled row and column counts, and the index of the first angle used."""
    _, ranges, angles, *_ = maps.shape
    rows, columns = ranges // window[0], angles // window[1]
    if not rows or not columns:
        raise InputError(
            f"the pooling window {window} exceeds the map's shape {(ranges, angles)}. "
            "Use smaller windows or fewer blocks."
        )
    return rows, columns, angles % window[1] // 2


def _reduce_maximum(entries: Iterable[Any]) -> Any:
    return reduce(lambda best, entry: jnp.where(best >= entry, best, entry), entries)
