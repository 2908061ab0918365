"""The range and angle grid of the `peaks` architecture, and revision 1's Radon map on it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from rgi_jax.geometry import SPEED_OF_SOUND, Array, LinearArray
from rgi_jax.network.maps import BANDWIDTH, compute_highpass_gain, compute_lowpass_gain, fit_length
from rgi_jax.signal.radon import radon_transform

RATE = 32_000  # Hz; twice `BANDWIDTH`
HIGHPASS_HZ = 400.0  # a short array resolves no direction below this
SAMPLES = 2048  # a fast FFT length that covers `RANGES`
RANGE_STEP = SPEED_OF_SOUND / RATE
RANGES = np.arange(1760) * RANGE_STEP  # up to 18.9 m: the reflection from a wall 9 m away
# Uniform in the cosine, like a line array's resolution. A step is 9 mm at a 0.7 m array's ends.
ANGLES_DEG = np.degrees(np.arccos(np.linspace(1, -1, 81)))


def compute_root_map(
    rirs: Float[Array, "*batch channels samples"],
    array: LinearArray,
    bandwidth: float | Float[Array, "..."] = BANDWIDTH,
) -> Float[jax.Array, "*batch ranges angles"]:
    """Return the squared Radon map of the square roots of `rirs`, which are sampled at `RATE`.

    An arrival on all M channels keeps its amplitude, while a pulse on one channel is scaled by
    1 / M**2 instead of 1 / M. Weak reflections then exceed the side lobes of strong ones.
    """
    hertz = np.fft.rfftfreq(SAMPLES, 1 / RATE)
    band = compute_lowpass_gain(hertz, bandwidth) * compute_highpass_gain(hertz, HIGHPASS_HZ)
    pulses = jnp.fft.irfft(jnp.fft.rfft(fit_length(rirs, SAMPLES)) * band)
    # The transform multiplies by the path length, so divide by it before taking the root.
    pulses /= np.maximum(np.arange(SAMPLES), 1) * RANGE_STEP
    roots = jnp.where(pulses > 0, jnp.sqrt(jnp.where(pulses > 0, pulses, 1)), 0)
    maps = radon_transform(
        roots, RATE, array, ranges=RANGES, angles_deg=ANGLES_DEG, normalize=False
    )
    return maps**2
