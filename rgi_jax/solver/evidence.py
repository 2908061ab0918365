"""Dense evidence of one recording: the odds of a wall's echo at each distance and direction.

A clutter echo is one that no wall of the scene produces. A path that matches a detection is scored
against the rate of clutter echoes of that level and delay. Detections are subtracted, and the
residual is scored per cell: with L the likelihood ratio of an echo against diffuse clutter and mu
the rate of clutter echoes per cell, the odds are L / (1 + mu sum L'), summed over neighbouring
cells.
"""

from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from rgi_jax._runtime.compiled import jit_with_stored_trace
from rgi_jax.geometry import Array
from rgi_jax.signal.beams import WINDOW, Grid
from rgi_jax.signal.detection import Echoes, Pursuit, compute_ringing_bound, make_gaussian_kernel
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording
from rgi_jax.solver.tuning import ACOUSTICS

CLASS_COUNT = 6  # path classes, ordered by decreasing level and timing accuracy
LEVELS_DB = np.arange(0.0, -49, -8)  # quadrature nodes of an echo's level distribution
MAX_ECHOES = 256  # peaks that can be assigned to paths; index 0 means no echo
MAX_SUBTHRESHOLD_PEAKS = 96  # the limit on peaks below the detection threshold
# Extent of a subtracted echo's residual, in the units of the next constant.
RINGING_RADIUS = np.array([2, 2, 32])
# A peak's half-width in polar cells, azimuth cells and rows.
PEAK_RADIUS = np.array([2, 2, 5])


class Evidence(NamedTuple):
    """The likelihood's input. Its shapes depend only on the array's size class.

    Attributes:
        odds: The flattened (polars, azimuths, rows) map of each path class. Row 0 is at the direct
            sound's distance.
        echo_indices: The echo that each cell belongs to.
        echoes: Peaks, from index 1. Distances are relative to the direct sound's.
        echo_log_odds: Their log odds for a path of class 1.
        unclaimed: 1 for an echo that may increase a path's score, otherwise 0.
        axes: The array's principal axes, as rows.
        element_stds: The elements' standard deviation along each axis, in metres.
        facing: The horizontal unit vector perpendicular to the longest axis, on the source's side.
        assumed: The source distance that the beams were focused at, in metres.
        half_weight_delay: The delay, in metres of path, at which a path's weight is about half.
        detection_count: The number of echoes above the detection threshold, which come first.
        diffuse_fraction: From 0 in an unfurnished room, where detections hold all of the energy, to
            1 in a furnished one.
    """

    odds: Float[Array, "classes cells"]
    echo_indices: Int[Array, "cells"]
    grid: Grid
    echoes: Echoes
    echo_log_odds: Float[Array, "echoes"]
    unclaimed: Float[Array, "echoes"]
    axes: Float[Array, "3 3"]
    element_stds: Float[Array, "3"]
    facing: Float[Array, "3"]
    assumed: Float[Array, ""]
    half_weight_delay: Float[Array, ""]
    detection_count: Int[Array, ""]
    diffuse_fraction: Float[Array, ""]

    def compute_path_weights(self, delays: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Return the weight of paths that arrive `delays` metres after the direct sound.

        In an unfurnished room most late echoes are of a higher order than any scene traces. A
        larger room could match them with first-order paths, so they are down-weighted.
        """
        return jax.lax.rsqrt(1 + (delays / self.half_weight_delay) ** 4)


def build_evidence(recording: PreprocessedRecording) -> Evidence:
    """Detect the echoes of `recording`, score each cell of the residual, and merge both."""
    pursuit = Pursuit(recording)
    detections, grid, element_stds = (
        pursuit.detect_echoes(),
        pursuit.grid,
        pursuit.elements.std(axis=0),
    )
    delays = detections.distances - recording.direct.arrival
    # If the loudspeaker faces away, the direct sound is weaker than its echoes.
    max_strength = float(detections.strengths[delays < WINDOW / 3].max(initial=1.0))
    signal_to_clutter_ratio = pursuit.matched.signal_to_clutter_ratio.reshape(
        -1, grid.polars, grid.azimuths, grid.rows
    )
    ringing_power = _compute_ringing_power(
        detections._replace(distances=delays), recording, grid
    ) / np.float32(max_strength**2)
    maps = _compute_residual_odds(
        signal_to_clutter_ratio,
        pursuit.matched.gain * np.float32(max_strength**2),
        ringing_power,
        range_step=round(float(grid.range_step), 3),
        is_periodic=bool(grid.azimuth_extent > 2),
    )
    odds, peaks = np.array(maps[0]), np.asarray(maps[1]).ravel()
    peak_cells = np.flatnonzero(peaks)
    peak_cells = peak_cells[
        np.argsort(-peaks[peak_cells])[: min(MAX_SUBTHRESHOLD_PEAKS, MAX_ECHOES - 1 - len(delays))]
    ]
    echoes = Echoes(
        *map(
            np.concatenate,
            zip(detections, pursuit.measure_subthreshold_peaks(peak_cells), strict=True),
        )
    )
    echoes = echoes._replace(distances=echoes.distances - recording.direct.arrival)

    cells, offsets = _compute_patches(echoes.distances, echoes.directions, grid, PEAK_RADIUS)
    kernels = _compute_detection_odds(
        detections, delays, max_strength, offsets[:, : len(delays)], grid, element_stds
    )
    strong_delays = np.sort(
        delays[detections.strengths > ACOUSTICS.strong_echo_ratio * max_strength]
    )
    support_delay = np.append(strong_delays, np.full(ACOUSTICS.support_count + 1, WINDOW))[
        ACOUSTICS.support_count
    ]
    # Detections can be clutter too. Early wall echoes are strong, and furniture echoes weak.
    earliest = detections.strengths[np.argsort(delays)[: ACOUSTICS.support_count]]
    weak_fraction = (
        earliest < ACOUSTICS.strong_echo_ratio * max_strength
    ).sum() / ACOUSTICS.support_count
    diffuse_fraction = min(
        max(
            ACOUSTICS.diffuse_gain * pursuit.residual_fraction,
            ACOUSTICS.min_cluttered_fraction * weak_fraction**2,
        ),
        1.0,
    )
    # Most early echoes of an unfurnished room come from walls, so the clutter rate is lower.
    clutter_fractions = (
        diffuse_fraction**ACOUSTICS.clutter_exponent
        + (delays / support_delay) ** ACOUSTICS.clutter_exponent
    )
    kernels /= np.minimum(clutter_fractions, 1)[:, None].astype("f4")
    for class_odds, kernel in zip(odds, kernels, strict=True):
        np.add.at(class_odds, cells[: len(delays)].ravel(), kernel.ravel())
    echo_log_odds = np.log(np.append(kernels[1].max(axis=1, initial=0), peaks[peak_cells]) + 1e-9)
    echo_indices = np.zeros(odds.shape[1], np.int32)
    squared_offsets = (offsets**2).sum(axis=0) + 4 * (np.arange(len(echo_log_odds)) >= len(delays))[
        :, None
    ]
    farthest_first = np.argsort(-squared_offsets, axis=None)
    echo_indices[cells.ravel()[farthest_first]] = farthest_first // cells.shape[1] + 1

    facing = np.cross([0, 0, 1], recording.axes[0])
    facing *= np.copysign(1, facing @ recording.direct.direction) / (np.linalg.norm(facing) + 1e-9)

    def pad_to_max_echoes(values: Array, fill: float) -> np.ndarray:
        padded = np.full((MAX_ECHOES, *values.shape[1:]), fill, np.float32)
        padded[1 : 1 + len(values)] = values
        return padded

    return Evidence(
        odds=odds,
        echo_indices=echo_indices,
        grid=grid,
        echoes=Echoes(*map(pad_to_max_echoes, echoes, (0, 0, 0, 1, 1))),
        echo_log_odds=pad_to_max_echoes(echo_log_odds, -10),
        unclaimed=np.ones(MAX_ECHOES, np.float32),
        axes=recording.axes.astype(np.float32),
        element_stds=element_stds.astype(np.float32),
        facing=facing.astype(np.float32),
        assumed=np.asarray(recording.direct.arrival, np.float32),
        half_weight_delay=np.asarray(
            ACOUSTICS.horizon * support_delay / max(1 - diffuse_fraction, 0.1),
            np.float32,
        ),
        diffuse_fraction=np.asarray(diffuse_fraction, np.float32),
        detection_count=np.asarray(len(delays), np.int32),
    )


def _compute_patches(
    delays: Float[Array, "echoes"],
    directions: Float[Array, "echoes 3"],
    grid: Grid,
    radius: Int[np.ndarray, "3"],
) -> tuple[Int[np.ndarray, "echoes patch"], Float[np.ndarray, "3 echoes patch"]]:
    """Return the cells within `radius` of each echo, and their offsets along the map's axes."""
    along, across, up = directions.T
    if grid.azimuth_extent == 2:
        up = np.sqrt(np.maximum(1 - along**2 - across**2, 0))
    centres = np.array([*grid.compute_indices(along, across, up), delays / grid.range_step])[
        ..., None
    ]
    radius = radius * [1, grid.azimuths > 1, 1]
    steps = np.mgrid[tuple(slice(-extent, extent + 1) for extent in radius)].reshape(3, 1, -1)
    neighbours = np.rint(centres).astype(int) + steps
    offsets, shape = neighbours - centres, np.array([grid.polars, grid.azimuths, grid.rows])
    if grid.azimuth_extent > 2:
        neighbours[1] %= grid.azimuths
    inside = ((neighbours >= 0) & (neighbours < shape[:, None, None])).all(axis=0)
    cells = np.ravel_multi_index(tuple(neighbours), tuple(shape), "clip")
    return cells, np.where(inside, offsets, 99).astype(np.float32)


def _compute_ringing_power(
    echoes: Echoes, recording: PreprocessedRecording, grid: Grid
) -> Float[np.ndarray, "polars azimuths rows"]:
    """Return the residual power that subtraction may leave near detections and the direct sound."""
    direct = recording.axes @ recording.direct.direction
    delays, directions = np.append(0, echoes.distances), np.vstack([direct, echoes.directions])
    cells, (polar, azimuth, row) = _compute_patches(delays, directions, grid, RINGING_RADIUS)
    fractions = (
        compute_ringing_bound(np.abs(row) / 2, np.hypot(polar, azimuth) / 1.4) * ACOUSTICS.ringing
    )
    power = np.zeros((grid.polars, grid.azimuths, grid.rows), np.float32)
    strengths = np.append(1, echoes.strengths).astype(np.float32)[:, None]
    np.add.at(power.ravel(), cells.ravel(), ((strengths * fractions) ** 2).ravel())
    return power


def _compute_detection_odds(
    echoes: Echoes,
    delays: Float[Array, "echoes"],
    max_strength: float,
    offsets: Float[Array, "3 echoes patch"],
    grid: Grid,
    element_stds: Float[Array, "3"],
) -> Float[np.ndarray, "classes echoes patch"]:
    """Return the density of a path's echo at each detection, divided by the clutter density."""
    levels = 20 * np.log10(echoes.strengths / max_strength + 1e-6)
    classes = np.arange(CLASS_COUNT)[:, None]
    level_errors = levels - ACOUSTICS.first_level - ACOUSTICS.level_step * classes
    expected = 0.8 * _compute_gaussian_density(
        level_errors, ACOUSTICS.level_std
    ) + 0.2 * _compute_gaussian_density(level_errors, 2.5 * ACOUSTICS.level_std)
    similarities = _compute_gaussian_density(
        delays[:, None] - delays, ACOUSTICS.clutter_window
    ) * _compute_gaussian_density(levels[:, None] - levels, 3.5)
    clutter_density = (
        (similarities.sum(axis=1) + ACOUSTICS.min_clutter_rate)
        * grid.range_step
        / (grid.polars * grid.azimuths)
    )

    widths = 2 * grid.max_polar / grid.polars, np.pi / 2 * grid.azimuth_extent / grid.azimuths
    angular_stds = [
        echoes.lever_stds / (spread * width + 1e-9)
        for spread, width in zip(element_stds, widths, strict=False)
    ]
    stds = np.array(
        [
            *(
                np.hypot(np.minimum(std, 1.5), _compute_angular_std(classes))
                for std in angular_stds
            ),
            np.hypot(
                echoes.distance_stds / grid.range_step,
                _compute_row_std(classes, float(grid.range_step)),
            ),
        ],
        np.float32,
    )
    kernels = np.exp(-0.5 * np.minimum(((offsets[:, None] / stds[..., None]) ** 2).sum(axis=0), 60))
    return (
        kernels
        * (expected / clutter_density / (kernels.sum(axis=-1) + 1e-3)).astype(np.float32)[..., None]
    )


@partial(jit_with_stored_trace, static_argnames=("range_step", "is_periodic"))
def _compute_residual_odds(
    signal_to_clutter_ratio: Float[Array, "shapes polars azimuths rows"],
    gain: Float[Array, "shapes rows"],
    ringing_power: Float[Array, "polars azimuths rows"],
    range_step: float,
    is_periodic: bool,
) -> tuple[Float[Array, "classes cells"], Float[Array, "polars azimuths rows"]]:
    """Return the odds per cell, padded to a size that arrays share, and their local maxima."""
    signal_to_clutter_ratio = signal_to_clutter_ratio / (1 + gain[:, None, None] * ringing_power)
    *ratios, clutter_ratio = jax.lax.optimization_barrier(
        _compute_likelihood_ratios(signal_to_clutter_ratio, gain)
    )
    rate = ACOUSTICS.strangers * range_step * signal_to_clutter_ratio.shape[-1] / clutter_ratio.size
    neighbour_sum = _apply_gaussian_blur(
        clutter_ratio, max(ACOUSTICS.masking / range_step, 2.0), 2.0, is_periodic, normalised=False
    )
    fraction = jax.lax.optimization_barrier(1 / (1 + rate * neighbour_sum))
    odds = [
        _apply_gaussian_blur(
            ratio * fraction,
            float(_compute_row_std(index, range_step)),
            _compute_angular_std(index),
            is_periodic,
        )
        for index, ratio in enumerate(ratios)
    ]
    local_max = odds[1]
    for window in ((3, 1, 1), (1, 3, 1), (1, 1, 5)):
        local_max = jax.lax.reduce_window(local_max, 0.0, jax.lax.max, window, (1, 1, 1), "SAME")
    peaks = jnp.where((odds[1] >= local_max) & (odds[1] > 2), odds[1], 0)
    flat = jnp.stack(odds).reshape(CLASS_COUNT, -1)
    size = max(2**18, 2 ** int(np.ceil(np.log2(flat.shape[1]))))
    return jnp.pad(flat, ((0, 0), (0, size - flat.shape[1]))), peaks


def _compute_likelihood_ratios(
    signal_to_clutter_ratio: Float[Array, "shapes polars azimuths rows"],
    gain: Float[Array, "shapes rows"],
) -> list[Float[Array, "polars azimuths rows"]]:
    """Return echo-to-clutter likelihood ratios for each path class, then for a clutter echo."""
    classes = np.arange(CLASS_COUNT)[:, None, None]
    mean_levels = ACOUSTICS.first_level + ACOUSTICS.level_step * classes
    lowpass_log_weights = np.arange(len(gain))[:, None] * (ACOUSTICS.lowpass_bias * classes - 0.5)
    weights = np.exp(
        lowpass_log_weights - ((LEVELS_DB - mean_levels) / ACOUSTICS.level_std) ** 2 / 2
    )
    weights /= weights.sum(axis=(1, 2), keepdims=True)
    weights = np.concatenate([weights, weights.mean(axis=0, keepdims=True)])

    scales = 1 + jnp.minimum(gain[:, None] * 10 ** (LEVELS_DB[:, None] / 10), 1000)
    excess = signal_to_clutter_ratio.reshape(len(gain), 1, -1, gain.shape[1]) / ACOUSTICS.tail
    excess, inverse = jax.lax.optimization_barrier((excess, 1 / scales[:, :, None]))
    ratios = inverse * ((1 + excess) / (1 + excess * inverse)) ** (ACOUSTICS.tail + 1)
    ratios = jax.lax.optimization_barrier(ratios).reshape(-1, signal_to_clutter_ratio[0].size)
    mixed = jnp.matmul(weights.reshape(len(weights), -1), ratios, precision="highest")
    return list(mixed.reshape(-1, *signal_to_clutter_ratio.shape[1:]))


def _compute_row_std(classes: Int[np.ndarray, "*batch"] | int, range_step: float) -> np.ndarray:
    """Return a path's position std in rows, bounded below so that it always covers a row."""
    return np.maximum((ACOUSTICS.tolerance + classes * ACOUSTICS.tolerance_step) / range_step, 0.55)


def _compute_angular_std(classes: Any) -> Any:
    return 0.55 + 0.08 * classes


def _compute_gaussian_density(values: Array, std: float) -> np.ndarray:
    return np.exp(-0.5 * np.minimum((values / std) ** 2, 60)) / (np.sqrt(2 * np.pi) * std)


def _apply_gaussian_blur(
    values: Float[Array, "polars azimuths rows"],
    rows: float,
    cells: float,
    is_periodic: bool,
    normalised: bool = True,
) -> Float[Array, "polars azimuths rows"]:
    """Blur `values` with standard deviations of `rows` in range and `cells` in direction."""
    modes = ("reflect", "wrap" if is_periodic else "reflect", "edge")
    for axis, (std, mode) in enumerate(zip((cells, cells, rows), modes, strict=True)):
        if (length := values.shape[axis]) > 1:
            taps = make_gaussian_kernel(std) / (
                make_gaussian_kernel(std).sum() if normalised else 1
            )
            padding = [(len(taps) // 2 * (other_axis == axis),) * 2 for other_axis in range(3)]
            padded = jax.lax.optimization_barrier(jnp.pad(values, padding, mode))
            shifted = (
                jax.lax.slice_in_dim(padded, k, k + length, axis=axis) for k in range(len(taps))
            )
            values = reduce(
                add, (float(tap) * part for tap, part in zip(taps, shifted, strict=True))
            )
            values = jax.lax.optimization_barrier(values)
    return values
