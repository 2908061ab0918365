"""The least-squares problem that `fit_room` solves: spectra of simulated and observed responses."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Float

from rgi_jax.geometry import AnyRoom, Array, has_octave_bands
from rgi_jax.simulation.rendering import render, render_octave_bands, select_images
from rgi_jax.simulation.simulator import estimate_visible_count
from rgi_jax.simulation.tracing import trace

MIN_OVERSAMPLING = 2.5  # model rate over the highest fitted frequency, where `render` is flat
MIN_REFLECTION = 0.03  # of pressure; at zero, a wall's geometry would have no gradient
LEAD_SAMPLES = 16  # at the model rate, before the emission: they hold the low-pass's pre-ringing
FADE_OUT_FRACTION = 0.25  # of the window; a smooth end keeps late arrivals from causing jumps


class SpectrumGrid(NamedTuple):
    """The static sizes of a fit. The model is rendered at 1 / `decimation` of the data's rate."""

    model_fs: float
    decimation: int
    sample_count: int  # at the model rate, including `LEAD_SAMPLES`
    bin_count: int
    order: int

    @classmethod
    def from_options(
        cls, fs: float, duration: float, max_frequency_hz: float, order: int
    ) -> "SpectrumGrid":
        decimation = math.floor(fs / (MIN_OVERSAMPLING * max_frequency_hz))
        model_fs = fs / decimation
        sample_count = math.floor(duration * model_fs) + LEAD_SAMPLES
        bin_count = math.floor(max_frequency_hz / model_fs * sample_count) + 1
        return cls(model_fs, decimation, sample_count, bin_count, order)

    def build_lowpass(self, bandwidth_hz: float) -> Float[np.ndarray, "bins"]:
        """Return Gaussian frequency weights with the standard deviation `bandwidth_hz`."""
        hertz = np.arange(self.bin_count) * self.model_fs / self.sample_count
        return np.exp(-((hertz / bandwidth_hz) ** 2) / 2)

    def build_window(self, decimation: int) -> Float[np.ndarray, "samples"]:
        """Return the time window, sampled at `decimation` times the model rate."""
        times = np.arange(self.sample_count * decimation) / decimation
        fade_out = (self.sample_count - times) / (FADE_OUT_FRACTION * self.sample_count)
        ramp = np.minimum(np.minimum(times / LEAD_SAMPLES, fade_out), 1)
        return np.sin(np.pi / 2 * ramp) ** 2

    def transform_data(
        self, rirs: Float[np.ndarray, "channels samples"]
    ) -> Complex[np.ndarray, "channels bins"]:
        """Return the windowed spectra of `rirs`, comparable with those of `simulate_spectra`."""
        window = self.build_window(self.decimation)
        padded = np.pad(rirs, ((0, 0), (LEAD_SAMPLES * self.decimation, 0)))[:, : len(window)]
        return np.fft.rfft(padded * window)[:, : self.bin_count]


class FitProblem(NamedTuple):
    """The arrays that are constant during a fit.

    Attributes:
        elements: The array's element positions, in metres.
        speed_of_sound: In metres per second.
        spectra: From `SpectrumGrid.transform_data`.
    """

    elements: Float[Array, "channels 3"]
    speed_of_sound: Float[Array, ""]
    spectra: Complex[Array, "channels bins"]


def simulate_spectra(
    room: AnyRoom, problem: FitProblem, grid: SpectrumGrid
) -> Complex[jax.Array, "channels bins"]:
    """Return the windowed spectra of the responses in `room`."""
    images = trace(room, problem.elements, grid.order)
    count = min(estimate_visible_count(grid.order), len(images.positions))
    images = select_images(images, jax.lax.stop_gradient(images.gains.max(axis=(0, 2))), count)
    renderer = render_octave_bands if has_octave_bands(room) else render
    rirs = renderer(
        images,
        problem.elements,
        grid.model_fs,
        grid.sample_count,
        speed_of_sound=problem.speed_of_sound,
        latency=LEAD_SAMPLES / grid.model_fs,
    )
    return jnp.fft.rfft(rirs * grid.build_window(1))[:, : grid.bin_count]


def compute_residuals(
    room: AnyRoom, weights: Float[Array, "bins"], problem: FitProblem, grid: SpectrumGrid
) -> Float[jax.Array, "residuals"]:
    """Return model minus data, weighted by frequency, at the model's least-squares overall gain.

    The data is scaled to unit norm, so the norm of the result is from 0 to 1.
    """
    model, data = (
        jnp.stack([spectra.real * weights, spectra.imag * weights]).ravel()
        for spectra in (simulate_spectra(room, problem, grid), problem.spectra)
    )
    data /= jnp.linalg.norm(data)
    return model * ((model * data).sum() / (model**2).sum()) - data
