"""The transformer that embeds each position's peaks, once for all hypotheses."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax.estimator.constraints import UNBOUNDED, Constraints
from rgi_jax.geometry import Array
from rgi_jax.geometry.planes import compute_lengths
from rgi_jax.geometry.scene import SLOT_COUNT
from rgi_jax.network.cost_volume.layers import (
    TRAINED_POSITIONS,
    AttentionLayer,
    Inputs,
    Tokens,
    apply_softsign,
    encode_fourier,
    join_features,
)
from rgi_jax.network.cost_volume.lookup import PeakTable, look_up_peaks
from rgi_jax.signal.observation import Observation, locate_points


class Encoder(nn.Module):
    """Attention over the peaks, biased by the identity of perpendicular walls."""

    width: int
    layer_count: int

    @nn.compact
    def __call__(self, inputs: Inputs) -> Tokens:
        observations, constraints = inputs.observations, inputs.constraints
        is_valid = observations.setup.is_valid
        pairs = jax.vmap(_compute_pair_features)(observations, inputs.tables)
        peaks = jax.vmap(_describe_peaks, (0, 0, None))(observations, pairs, constraints)
        bounds = _describe_ranges(constraints.ranges).ravel()
        count = jnp.minimum(is_valid.sum(), TRAINED_POSITIONS)
        room = join_features(
            [constraints.nearer, constraints.is_rectangular, count - 2, count > 1], [bounds]
        )
        setups = join_features(
            [np.arange(len(is_valid)) == 0],
            [
                jax.vmap(_describe_setup)(observations),
                _describe_ranges(constraints.distance_ranges),
                room,
            ],
        )
        shared = nn.Dense(2 * self.width)(nn.gelu(nn.Dense(self.width)(setups)))
        peaks = nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(peaks) + shared[:, None]))
        queries = self.param("queries", nn.initializers.normal(0.5), (SLOT_COUNT + 1, self.width))
        tokens = Tokens(peaks, queries + 0.5 * nn.Dense(self.width)(room))
        pairs = jnp.pad(pairs, ((0, 0), (0, 0), (0, len(queries)), (0, len(queries))))

        def apply_layer(layer: AttentionLayer, tokens: Tokens, _: None) -> tuple[Tokens, None]:
            return layer(tokens, is_valid, pairs), None

        stack = nn.scan(
            apply_layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.layer_count,
        )
        return stack(AttentionLayer(name="layers"), tokens, None)[0]


def compute_implied_azimuths(observation: Observation) -> Float[Array, "2 peaks"]:
    """Return the azimuth of the wall that each peak implies for a level source, on either side."""
    peaks, setup = observation
    source = locate_points(setup, setup.direct_cosines, setup.distance, 0.0)
    sides = np.array([[1.0], [-1.0]], np.float32)
    images = locate_points(setup, peaks.cosines.T, setup.distance + peaks.delays, 0.0, sides)
    return jnp.arctan2(source[1] - images[1], source[0] - images[0] + 1e-6)


def _describe_ranges(ranges: Float[Array, "*batch 2"]) -> Array:
    lower, upper = ranges[..., 0], ranges[..., 1]
    is_bounded = upper < UNBOUNDED[1] / 2
    sharpness = 0.15 / (0.15 + upper - lower)
    return join_features([is_bounded, jnp.log1p(lower), is_bounded * jnp.log1p(upper), sharpness])


def _describe_setup(observation: Observation) -> Array:
    setup = observation.setup
    spreads = jnp.sqrt(((setup.axes * setup.spreads[:, None]) ** 2).sum(axis=0) + 1e-10)
    scalars = [
        setup.has_azimuth,
        jnp.log(jnp.minimum(setup.channel_count, 16) / 10),
        jnp.log(setup.wavelength / 0.04),
        jnp.log(setup.distance / 2.5),
        jnp.log(setup.curvature_std * setup.distance + 1e-3) / 2 + 1,
        jnp.log(setup.direct_timing_std / 3e-4),
        jnp.abs(setup.distance - setup.zero_latency_distance) < 0.02,
        jnp.minimum(setup.max_delay, 27) / 10 - 2,
    ]
    return join_features(
        scalars, [jnp.log(spreads + 0.005) / 2 + 1.5, setup.direct_cosines @ setup.axes]
    )


def _describe_peaks(observation: Observation, pairs: Array, constraints: Constraints) -> Array:
    peaks, setup = observation
    is_direct = np.arange(len(peaks.delays)) == 0
    directions = jnp.where(is_direct[:, None], setup.direct_cosines, peaks.cosines) @ setup.axes
    ranges = setup.distance + peaks.delays
    images, excess = directions * ranges[:, None], peaks.delays * (ranges + setup.distance)
    floor = constraints.ranges[4].mean()
    has_floor = floor < 10
    # The source's height, if this peak is the echo of the floor that the user gave.
    implied_height = has_floor * jnp.clip(excess / (4 * floor + 1e-3) - floor, -2, 2)
    azimuths = compute_implied_azimuths(observation).T
    scalars = [
        is_direct,
        peaks.strengths > 0,
        peaks.is_detected,
        jnp.log(peaks.strengths + 0.01) / 2 + 1,
        jnp.log(peaks.delays + 0.05) / 2,
        jnp.log(peaks.timing_stds + 1e-4) + 7,
        jnp.linalg.norm(directions + 1e-6, axis=1),
        implied_height,
    ]
    vectors = [
        peaks.features,
        directions,
        apply_softsign(images - images[0], 0.1),
        encode_fourier(jnp.sqrt(excess + 1e-6), 0.4, 6),
        encode_fourier(images - images[0], 1.0).reshape(len(ranges), -1),
        encode_fourier(directions, 0.3, 3).reshape(len(ranges), -1),
        encode_fourier(implied_height, 0.4),
        jnp.sin(4 * azimuths),
        jnp.cos(4 * azimuths),
        jnp.log1p((pairs * _compute_peak_weights(observation)).sum(axis=-1).T),
    ]
    return join_features(scalars, vectors)


def _compute_peak_weights(observation: Observation) -> Float[Array, "peaks"]:
    peaks = observation.peaks
    return (peaks.delays > 0.1) * jax.nn.sigmoid(5 * (peaks.features[:, :3].max(axis=1) + 0.2))


def _compute_pair_features(
    observation: Observation, table: PeakTable
) -> Float[Array, "6 peaks peaks"]:
    """Perpendicular walls add their images' squared ranges and coordinates; score such triples."""
    peaks, setup = observation
    ranges, weights = setup.distance + peaks.delays, _compute_peak_weights(observation)
    images = peaks.cosines.T * ranges
    pair_ranges = jnp.sqrt(ranges[:, None] ** 2 + ranges**2 - setup.distance**2)
    pair_images = (
        images[:, :, None]
        + images[:, None]
        - (setup.direct_cosines * setup.distance)[:, None, None]
    )
    children, gates = look_up_peaks(table, pair_ranges - setup.distance, pair_images / pair_ranges)
    match = (gates[0] + gates[1]) / 2 * (peaks.delays > 0.1) * (peaks.delays > 0.1)[:, None]
    rows = np.arange(len(ranges))[:, None]
    as_child = jnp.zeros_like(match).at[rows, children].add(match * weights)
    offsets = jnp.einsum(
        "ai,apq->ipq",
        setup.axes,
        (images[:, :, None] - images[:, None]) * setup.cosine_weights[:, None, None],
    )
    offsets /= 1.5 * (ranges[:, None] + ranges)
    is_above = jnp.exp(-(offsets[0] ** 2 + offsets[1] ** 2))
    is_level = jnp.exp(-(offsets[2] ** 2))
    lateral = compute_lengths(peaks.cosines.T[:, :, None] - peaks.cosines.T[:, None])
    is_adjacent = jnp.exp(-jnp.abs(ranges[:, None] - ranges) / 0.1 - lateral / 0.3)
    return jnp.stack(
        [match * weights[children], as_child, as_child.T, is_above, is_level, is_adjacent]
    ).clip(0, 2)
