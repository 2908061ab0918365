"""Resampling, band filters and the paper's Radon map."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.geometry import Array, LinearArray, get_namespace
from rgi_jax.signal.radon import radon_transform

Rate: TypeAlias = float | int | np.number | Float[Array, ""] | Int[Array, ""]

EXCERPT_SECONDS = 0.08  # exceeds every map's range; an integer sample count at common rates
MAX_TRACED_RATE = 400_000  # Hz; bounds the excerpt's length when the rate is traced

PAPER_RATE = 48_000  # Hz
PAPER_SAMPLES = 2560  # a fast FFT length that covers the paper's map
# Not in the paper. Simulated responses have low frequencies that recordings lack, and a network
# that learns to use them has a third more error on recordings.
PAPER_HIGHPASS_HZ = 1000.0

BANDWIDTH = 16_000.0  # Hz; the low-pass stopband edge, within most loudspeakers' range
MIN_BANDWIDTH = 5_000.0  # Hz; the narrowest bandwidth in training
MAX_RESOLVED_APERTURE = 1.1  # metres; a longer array's beams are narrower than the angle step


def fit_length(rirs: Float[Array, "*batch samples"], samples: int) -> Float[Array, "*batch fitted"]:
    """Truncate or zero-pad the last axis of `rirs` to `samples`."""
    rirs = rirs[..., :samples]
    padding = [(0, 0)] * (rirs.ndim - 1) + [(0, samples - rirs.shape[-1])]
    return get_namespace(rirs).pad(rirs, padding)


def resample(
    rirs: Float[Array, "*batch samples"], fs: Rate, rate: int
) -> Float[Array, "*batch resampled"]:
    """Resample the first `EXCERPT_SECONDS` from `fs` to `rate`, up to a constant gain.

    `fs` may be traced. A NumPy input with a concrete `fs` gives a NumPy output.
    """
    samples = round(EXCERPT_SECONDS * rate)
    if not is_concrete(fs):
        return jnp.fft.irfft(_compute_spectrum(rirs, fs, samples // 2 + 1), samples)
    rirs = fit_length(rirs, round(EXCERPT_SECONDS * float(fs)))
    if rirs.shape[-1] == samples:
        return rirs
    fft = get_namespace(rirs).fft
    return fft.irfft(fft.rfft(rirs)[..., : samples // 2 + 1], samples)


def _compute_spectrum(rirs: Float[Array, "*batch samples"], fs: Rate, bins: int) -> jax.Array:
    """Compute the excerpt's DFT as a matrix product, because a traced `fs` cannot size an FFT."""
    rirs = rirs[..., : round(EXCERPT_SECONDS * MAX_TRACED_RATE)]
    times = jnp.arange(rirs.shape[-1])[:, None] / (EXCERPT_SECONDS * fs)
    harmonics = jnp.arange(bins)
    is_in_range = (times < 1) & (harmonics < EXCERPT_SECONDS * fs / 2)
    basis = is_in_range * jnp.exp(-2j * np.pi * (times * harmonics % 1))
    return jnp.matmul(rirs, basis, precision="highest")


def compute_max_bandwidth(x: Float[Array, "channels"]) -> Float[Array, ""]:
    """Return the bandwidth, in hertz, at which the beams of elements at `x` stay resolved."""
    xp = get_namespace(x)
    return xp.asarray(
        xp.clip(BANDWIDTH * MAX_RESOLVED_APERTURE / xp.ptp(x), MIN_BANDWIDTH, BANDWIDTH)
    )


def compute_highpass_gain(
    hertz: Float[np.ndarray, "bins"], passband_hz: float | Float[Array, ""]
) -> Float[Array, "bins"]:
    """Return a raised cosine that rises from 0 at 0 Hz to 1 at `passband_hz`."""
    xp = get_namespace(passband_hz)
    return xp.sin(np.pi / 2 * xp.minimum(hertz / passband_hz, 1)) ** 2


def compute_lowpass_gain(
    hertz: Float[np.ndarray, "bins"], stopband_hz: float | Float[Array, "*batch"]
) -> Float[jax.Array, "*batch 1 bins"]:
    """Return a raised cosine that falls from 1 at 0 Hz to 0 at `stopband_hz`."""
    return (
        jnp.cos(np.pi / 2 * jnp.minimum(hertz / jnp.asarray(stopband_hz)[..., None, None], 1)) ** 2
    )


def compute_paper_map(
    rirs: Float[Array, "*batch channels samples"],
    fs: Rate,
    array: LinearArray,
    treble_hz: float | None = None,
) -> Float[jax.Array, "*batch 2099 181"]:
    """Return the paper's Radon map of `rirs`, high-passed, and low-passed at any `treble_hz`."""
    hertz = np.fft.rfftfreq(PAPER_SAMPLES, 1 / PAPER_RATE)
    band = compute_highpass_gain(hertz, PAPER_HIGHPASS_HZ) * (
        1 if treble_hz is None else compute_lowpass_gain(hertz, treble_hz)
    )
    rirs = jnp.fft.irfft(jnp.fft.rfft(resample(rirs, fs, PAPER_RATE), PAPER_SAMPLES) * band)
    return radon_transform(rirs, PAPER_RATE, array)
