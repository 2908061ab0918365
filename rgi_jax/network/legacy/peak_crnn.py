"""A CRNN over peaks, which classifies each wall's reflection instead of regressing coordinates."""

from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax._runtime.batches import is_accelerator_backend
from rgi_jax.geometry import CEILING, FLOOR, Array, LinearArray, Room
from rgi_jax.network import maps
from rgi_jax.network.base import ConfiguredNetwork
from rgi_jax.network.gru import BidirectionalGru
from rgi_jax.network.legacy import grid
from rgi_jax.network.legacy.beams import find_beam_peaks
from rgi_jax.network.legacy.mixture import (
    Mixture,
    compute_median_walls,
    compute_mixture_loss,
    select_top_component,
    select_walls,
)
from rgi_jax.network.legacy.peak_geometry import (
    WallCandidates,
    compute_height_features,
    compute_pairing_features,
    compute_peak_features,
    compute_plan_positions,
    compute_second_order_features,
    compute_squareness,
    compute_vertical_distances,
    compute_wall_candidates,
    solve_height_offset,
    unfold_peaks,
)
from rgi_jax.network.legacy.peaks import Peaks, pool_peaks

INITIAL_LOSS_WEIGHT = 0.3  # of the loss on the first GRU layer's mixture
OUTPUTS_PER_COMPONENT = 5  # a logit, and an offset and a scale for both distance and tilt
UNUSED_LOGIT = -30.0
LOGIT_GAIN = 3.0  # lets one of a hundred components dominate while the weights are small
# In metres and radians: the unit of an offset, and a component's minimum and initial scale. Smaller
# scales would reward precision over selecting the correct reflection.
DISTANCE_UNIT, DISTANCE_SCALES = 0.02, (0.024, 0.1)
TILT_UNIT, TILT_SCALES = 0.005, (0.006, 0.03)
MAX_LOG_SCALE = 5.0  # larger than any room, and far from overflow


class PeakCrnn(ConfiguredNetwork):
    """Convolution blocks at the peaks, then two bidirectional GRU layers along range.

    The first layer gives an initial estimate. The second also receives each peak's second-order
    consistency with that estimate, and has components for paths via the estimated floor and
    ceiling. Both layers' mixtures are returned, the final one last.
    """

    rate: ClassVar[int] = grid.RATE
    duration: ClassVar[float] = 0.056
    reach: ClassVar[float] = float(grid.RANGES[-1])

    @nn.compact
    def __call__(self, peaks: Peaks, train: bool = False) -> tuple[Mixture, Mixture]:
        config, dtype = self.config, self.config.dtype
        candidates = compute_wall_candidates(peaks)

        def apply_block(inputs: jax.Array, channels: int) -> jax.Array:
            return self.apply_activation(
                nn.Dense(channels, use_bias=False, dtype=dtype)(inputs), train
            )

        def apply_gru(inputs: jax.Array) -> jax.Array:
            gru = BidirectionalGru(config.gru_width, layers=1, dtype=dtype)
            return gru(inputs.swapaxes(0, 1)).swapaxes(0, 1)

        def predict_mixture(
            hidden: list[jax.Array], components: Peaks, candidates: WallCandidates
        ) -> Mixture:
            shape = (
                *candidates.distances.shape[:2],
                OUTPUTS_PER_COMPONENT * candidates.distances.shape[-1],
            )
            size = shape[1] // peaks.distances.shape[1] * shape[2]
            raw = self.apply_head(jnp.dstack(hidden), size, train).reshape(shape)
            return _build_mixture(raw, candidates, components)

        # A convolution evaluated only at the peaks is one matrix product over their patches.
        local = apply_block(peaks.patches.reshape(*peaks.strengths.shape, -1), config.channels[0])
        extra_features = [compute_squareness(candidates)] if config.revision > 1 else []
        local = jnp.dstack(
            [local, compute_peak_features(peaks, candidates), *extra_features]
        ).astype(dtype)
        for channels in config.channels[1:]:
            local = apply_block(local, channels)
        local = nn.Dense(config.gru_width, dtype=dtype)(local)

        context = apply_gru(local)
        initial = predict_mixture([context, local], peaks, candidates)
        distances, tilts = (
            select_top_component(initial, v)[:, :FLOOR] for v in (initial.distances, initial.tilts)
        )
        consistency = 3 * compute_second_order_features(
            *jax.lax.stop_gradient((peaks, distances, tilts))
        )
        components = peaks
        if config.revision > 1:
            heights, components, candidates = _add_second_order_components(
                peaks, candidates, initial
            )
            consistency = jnp.dstack([consistency, heights])
        consistency = nn.relu(nn.Dense(config.gru_width, dtype=dtype)(consistency))
        context = apply_gru(jnp.dstack([context, consistency]))
        return initial, predict_mixture([context, local, consistency], components, candidates)

    @nn.nowrap
    def features(
        self,
        rirs: Float[Array, "batch channels samples"],
        fs: maps.Rate,
        array: LinearArray,
        bandwidth: float | Float[Array, "..."] = maps.BANDWIDTH,
    ) -> Peaks:
        rirs, count = jnp.asarray(maps.resample(rirs, fs, self.rate)), self.config.peaks
        if self.config.revision == 1:
            heights = grid.compute_root_map(rirs, array, bandwidth)
            return _map_rows(lambda row: pool_peaks(row, grid.RANGE_STEP, count), heights)
        rows = rirs, jnp.broadcast_to(bandwidth, len(rirs))
        return _map_rows(lambda row: find_beam_peaks(row[0], array.x, row[1], count), rows)

    @nn.nowrap
    def mirrored(self, features: Peaks) -> Peaks:
        return features._replace(cosines=-features.cosines, patches=features.patches[..., ::-1])

    @nn.nowrap
    def loss(self, outputs: tuple[Mixture, Mixture], truth: Room) -> Float[jax.Array, "batch"]:
        initial, final = outputs
        initial_truth = truth if self.config.revision == 1 else to_apparent_room(truth)
        initial_loss = compute_mixture_loss(initial, initial_truth)
        return compute_mixture_loss(final, truth) + INITIAL_LOSS_WEIGHT * initial_loss

    @nn.nowrap
    def rooms(self, outputs: tuple[Mixture, Mixture]) -> Room:
        estimate_walls = compute_median_walls if self.config.revision == 1 else select_walls
        distances, tilts = estimate_walls(outputs[-1])
        return Room(distances, tilts, outputs[-1].microphone, jnp.zeros_like(distances))


def to_apparent_room(room: Room) -> Room:
    """Return `room` with the floor and ceiling that their delays imply for microphone z = 0."""
    vertical_distances = room.distances[..., FLOOR:]
    height_offset = room.microphone[..., 2:] * np.array([1, -1], "int8")
    apparent_distances = jnp.sqrt(
        jnp.abs(vertical_distances * (vertical_distances + height_offset))
    )
    return room._replace(
        distances=jnp.concatenate([room.distances[..., :FLOOR], apparent_distances], axis=-1)
    )


def _map_rows(function: Callable[[Any], Peaks], rows: Any) -> Peaks:
    """Use `vmap` on an accelerator, and on a CPU a loop, whose working set fits the cache."""
    return jax.vmap(function)(rows) if is_accelerator_backend() else jax.lax.map(function, rows)


def _add_second_order_components(
    peaks: Peaks, candidates: WallCandidates, initial: Mixture
) -> tuple[jax.Array, Peaks, WallCandidates]:
    """Return features of the initial floor and ceiling, and three components for each peak.

    The first component is the peak itself. For a side wall, the other two assume a path via the
    floor and via the ceiling. For floor and ceiling they assume a path via both, with the
    microphone above and below the array.
    """
    ranges = select_top_component(
        initial, jnp.broadcast_to(peaks.distances[..., None], initial.logits.shape)
    )
    apparent_distances = select_top_component(initial, candidates.distances)[:, FLOOR:]
    height_offset = solve_height_offset(candidates.distances[..., -1], apparent_distances)
    features = [compute_height_features(height_offset, apparent_distances)]
    components = [(peaks, candidates)]
    for wall, sign in ((FLOOR, 1), (CEILING, -1)):
        unfolded = unfold_peaks(peaks, ranges[:, wall])
        unfolded_candidates = compute_wall_candidates(unfolded)
        vertical_distances = compute_vertical_distances(
            apparent_distances, sign * abs(height_offset)
        )
        components.append(
            (
                unfolded,
                unfolded_candidates._replace(
                    distances=unfolded_candidates.distances.at[..., -2:].set(vertical_distances)
                ),
            )
        )
        features.append(compute_pairing_features(peaks, unfolded, unfolded_candidates))
    peaks, candidates = jax.tree.map(
        lambda *fields: jax.lax.collapse(jnp.stack(fields, 2), 1, 3), *components
    )
    return jax.lax.stop_gradient(jnp.dstack(features)), peaks, candidates


def _build_mixture(
    raw: Float[jax.Array, "batch peaks raw"], candidates: WallCandidates, peaks: Peaks
) -> Mixture:
    logits, distance_offsets, tilt_offsets, log_distance_scales, log_tilt_scales = jnp.split(
        raw, OUTPUTS_PER_COMPONENT, -1
    )
    x, y = compute_plan_positions(peaks)
    # The cubic term allows large offsets, for walls with only higher-order reflections detected.
    return Mixture(
        jnp.where(peaks.strengths[..., None] > 0, LOGIT_GAIN * logits, UNUSED_LOGIT),
        candidates.distances + DISTANCE_UNIT * (distance_offsets + distance_offsets**3),
        candidates.tilts + TILT_UNIT * (tilt_offsets + tilt_offsets**3),
        DISTANCE_SCALES[0]
        + DISTANCE_SCALES[1] * jnp.exp(jnp.minimum(log_distance_scales, MAX_LOG_SCALE)),
        TILT_SCALES[0] + TILT_SCALES[1] * jnp.exp(jnp.minimum(log_tilt_scales, MAX_LOG_SCALE)),
        jnp.stack([x[:, 0], y[:, 0], jnp.zeros(len(x))], axis=-1),
    )
