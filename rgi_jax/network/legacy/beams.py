"""Peaks of the beam power, refined by a differentiable fit to the channels' phases.

Unlike the positive part of the Radon map, power also detects phase-shifted reflections, such as
those emitted off a loudspeaker's axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Float

from rgi_jax.geometry import SPEED_OF_SOUND, Array
from rgi_jax.network import maps
from rgi_jax.network.legacy import grid
from rgi_jax.network.legacy.peaks import (
    DIRECT_AMPLITUDE_FRACTION,
    MIN_RANGE,
    PATCH_SHAPE,
    Peaks,
    mask_local_maxima,
)

# Fractions of the bandwidth. At low frequencies the diffuse field is strong and beams are wide.
HIGHPASS_FRACTION, CARRIER_FRACTION = 0.25, 0.35
LOW_BAND = (400.0, 5000.0)  # Hz; the band that a loudspeaker radiates backward
OVERSAMPLING = 4  # the nearest sample is then within an eighth of a cycle
PATH_STEP = SPEED_OF_SOUND / (OVERSAMPLING * grid.RATE)  # metres of path in a sample
RANGES = grid.RANGES.astype(np.float32)
COSINES = np.linspace(1, -1, 81, dtype=np.float32)
CELL_SHAPE = (2, 3)  # ranges by angles; too small to contain two peaks
CLUTTER_RANGES = 65  # 0.7 m, over which the mean power is taken as the clutter
CLUTTER_FLOOR = 1e-5  # the minimum clutter power, relative to the strongest beam
DIRECT_WINDOW = 0.2  # metres by which a side lobe of the direct sound may come before it
REFINEMENT_STEPS = 4
RESIDUAL_FLOOR = 0.02  # relative residual below which a channel is treated as free of interference
ENVELOPE_OFFSET = 0.008  # metres on either side of a peak at which its envelope is sampled
PATCH_STEPS = (0.012, 0.025)  # in range and in the cosine
EPSILON = 1e-12


def find_beam_peaks(
    rirs: Float[Array, "channels samples"],
    x: Float[Array, "channels"],
    bandwidth: float | Float[Array, ""],
    count: int,
) -> Peaks:
    """Return the `count` arrivals with the best signal-to-clutter ratio.

    `rirs` must be sampled at `grid.RATE`. Silent channels are ignored.
    """
    hertz = np.fft.rfftfreq(grid.SAMPLES, 1 / grid.RATE)
    spectra = jnp.fft.rfft(maps.fit_length(rirs / (jnp.abs(rirs).max() + EPSILON), grid.SAMPLES))
    high_band = maps.compute_lowpass_gain(hertz, bandwidth) * maps.compute_highpass_gain(
        hertz, HIGHPASS_FRACTION * bandwidth
    )
    low_band = maps.compute_lowpass_gain(hertz, LOW_BAND[1]) * maps.compute_highpass_gain(
        hertz, LOW_BAND[0]
    )
    signals, low_band_signals = (
        jnp.fft.ifft(spectra * band, OVERSAMPLING * grid.SAMPLES) for band in (high_band, low_band)
    )
    is_active = (jnp.abs(rirs).max(axis=1) > 0).astype(rirs.dtype)
    signals /= jax.lax.stop_gradient(abs(signals).max()) + EPSILON
    ranges, cosines, clutter, is_valid = _find_candidates(
        *jax.lax.stop_gradient((signals, x)), count
    )

    wavenumber = 2 * np.pi * CARRIER_FRACTION * bandwidth / SPEED_OF_SOUND
    sample_at = jax.tree_util.Partial(_sample_channels, signals, x, wavenumber)
    ranges, cosines = jax.lax.fori_loop(
        0,
        REFINEMENT_STEPS,
        lambda _, position: _refine_peaks(sample_at, x, is_active, wavenumber, *position),
        (ranges, cosines),
    )
    channel_values = sample_at(ranges, cosines)
    beams = channel_values.sum(axis=-1)
    heights = _compute_magnitude(beams)
    rows, columns = (
        s * (np.arange(n) - n // 2) for s, n in zip(PATCH_STEPS, PATCH_SHAPE, strict=True)
    )
    patch_values = sample_at(
        ranges[:, None, None] + rows[:, None], cosines[:, None, None] + columns
    )
    patches = _compute_magnitude(patch_values.sum(axis=-1)) / heights[:, None, None]
    low_band_ratios = (
        _compute_magnitude(_sample_channels(low_band_signals, x, 0.0, ranges, cosines).sum(axis=-1))
        / heights
    )
    phases = beams / heights * (beams[0] / heights[0]).conj()
    descriptors = [
        jnp.log(heights**2 / clutter + 0.1) - 2,
        4
        * heights**2
        / (is_active.sum() * (_compute_magnitude(channel_values) ** 2).sum(axis=-1) + EPSILON)
        - 2,
        jnp.log(low_band_ratios / low_band_ratios[0] + 0.05),
        phases.real,
        phases.imag,
    ]
    return Peaks(
        ranges,
        cosines,
        is_valid * heights / heights[0],
        jnp.minimum(patches, 2) * is_valid[:, None, None],
        jnp.stack(descriptors, axis=-1) * is_valid[:, None],
    )


def _compute_magnitude(values: Complex[Array, "*shape"]) -> Float[jax.Array, "*shape"]:
    """Return the absolute value, with a finite gradient at zero."""
    return jnp.sqrt(values.real**2 + values.imag**2 + EPSILON)


def _compute_path_lengths(
    x: Array, ranges: Array, cosines: Array
) -> Float[jax.Array, "*points channels"]:
    ranges, cosines = ranges[..., None], cosines[..., None]
    return jnp.sqrt(jnp.maximum(ranges**2 - 2 * ranges * cosines * x + x**2, PATH_STEP**2))


def _find_candidates(
    signals: Complex[jax.Array, "channels samples"], x: Array, count: int
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Return ranges, cosines, clutter power and validity of the top peaks, direct sound first."""
    nearest = jnp.rint(_compute_path_lengths(x, RANGES[:, None], COSINES) / PATH_STEP).astype(
        jnp.uint32
    )
    beams = sum(row.at[nearest[..., m]].get(mode="clip") for m, row in enumerate(signals))
    power = _compute_magnitude(beams * RANGES[:, None]) ** 2
    clutter = jnp.convolve(
        power.mean(axis=1), np.full(CLUTTER_RANGES, 1 / CLUTTER_RANGES), "same", precision="highest"
    )
    clutter += CLUTTER_FLOOR * power.max() + EPSILON
    # Late peaks are mostly clutter, so they need a higher signal-to-clutter ratio.
    weights = (RANGES >= MIN_RANGE) / (np.maximum(RANGES, MIN_RANGE) * clutter)
    scores, cells = _select_top_peaks(mask_local_maxima(power) * weights[:, None], count)

    rows = cells // len(COSINES)
    ranges = jnp.asarray(RANGES)[rows]
    levels = (scores > 0) * jnp.sqrt(power.ravel()[cells]) / jnp.maximum(ranges, MIN_RANGE)
    first = jnp.where(levels >= DIRECT_AMPLITUDE_FRACTION * levels.max(), ranges, np.inf).min()
    direct = cells[(levels * (ranges <= first + DIRECT_WINDOW)).argmax()]
    cells = jnp.sort(jnp.where((scores > 0) & (cells >= direct), cells, power.size))
    is_valid = cells < power.size
    rows, columns = jnp.divmod(jnp.where(is_valid, cells, direct), len(COSINES))
    return jnp.asarray(RANGES)[rows], jnp.asarray(COSINES)[columns], clutter[rows], is_valid


def _select_top_peaks(
    scores: Float[jax.Array, "ranges angles"], count: int
) -> tuple[jax.Array, jax.Array]:
    """Return `top_k` of the flattened `scores`, sorting only the maximum of each cell."""
    rows, columns = (
        sum_by_wall // size for sum_by_wall, size in zip(scores.shape, CELL_SHAPE, strict=True)
    )
    flat_indices = np.arange(scores.size, dtype=np.int32).reshape(scores.shape)

    def group_by_cell(values: Any) -> Any:
        cells = values.reshape(rows, CELL_SHAPE[0], columns, CELL_SHAPE[1]).swapaxes(1, 2)
        return cells.reshape(rows * columns, -1)

    best, cells = jax.lax.top_k(group_by_cell(scores).max(axis=1), count)
    return best, jnp.asarray(group_by_cell(flat_indices))[
        cells, group_by_cell(scores)[cells].argmax(axis=1)
    ]


def _sample_channels(
    signals: Complex[jax.Array, "channels samples"],
    x: Array,
    wavenumber: float | Array,
    ranges: Array,
    cosines: Array,
) -> Complex[jax.Array, "*points channels"]:
    """Sample each channel at the delay of each (range, cosine), scaled by the path length.

    Interpolation is done at baseband, so that the derivative is continuous.
    """
    paths = _compute_path_lengths(x, ranges, cosines)
    samples = jnp.minimum(paths / PATH_STEP, signals.shape[1] - 2)
    index, fraction = samples.astype(jnp.int32), samples % 1
    phase_step, channels = wavenumber * PATH_STEP, np.arange(len(signals))
    baseband = (1 - fraction) * signals[channels, index]
    baseband += fraction * signals[channels, index + 1] * jnp.exp(-1j * phase_step)
    return paths * baseband * jnp.exp(1j * phase_step * fraction)


def _refine_peaks(
    sample_at: Any,
    x: Array,
    is_active: Array,
    wavenumber: float | Array,
    ranges: Array,
    cosines: Array,
) -> tuple[jax.Array, jax.Array]:
    """Take one step towards equal phases across the channels and the maximum of the envelope.

    A crossing reflection corrupts a few channels and would bias the position by its relative phase,
    so each channel is weighted by the inverse of its squared residual.
    """
    early, channel_values, late = sample_at(
        ranges + ENVELOPE_OFFSET * np.array([[-1], [0], [1]], np.float32), cosines
    )
    weights = is_active / (is_active.sum() + EPSILON)
    for _ in range(3):
        mean = (weights * channel_values).sum(axis=-1, keepdims=True)
        ratios = channel_values * mean.conj() / _compute_magnitude(mean) ** 2
        squared_residuals = _compute_magnitude(ratios - 1) ** 2
        mean_squared_residual = (weights * squared_residuals).sum(axis=-1, keepdims=True)
        weights = is_active / (squared_residuals + mean_squared_residual + RESIDUAL_FLOOR**2)
        weights /= weights.sum(axis=-1, keepdims=True) + EPSILON
    centred_x = x - (weights * x).sum(axis=-1, keepdims=True)
    phase_slopes = (weights * centred_x * ratios.imag).sum(-1) / (
        (weights * centred_x**2).sum(-1) + 1e-4
    )
    cosine_step = jnp.clip(phase_slopes / wavenumber, -PATCH_STEPS[1] / 2, PATCH_STEPS[1] / 2)

    before, centre, after = (
        jnp.log(_compute_magnitude((weights * z).sum(axis=-1)))
        for z in (early, channel_values, late)
    )
    range_step = (
        ENVELOPE_OFFSET * (after - before) / (2 * jnp.maximum(2 * centre - before - after, 0.01))
    )
    return jnp.clip(range_step, -ENVELOPE_OFFSET, ENVELOPE_OFFSET) + ranges, jnp.clip(
        cosines + cosine_step, -1, 1
    )
