"""Delay-and-sum beams of any array, over a grid of directions and distances that suits its size.

Directions are counted in the array's principal axes: a polar angle from the longest axis, and an
azimuth around it. A line needs one azimuth, a plane half a turn of them, and other arrays a whole.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Float, Int
from scipy import fft

from rgi_jax.geometry import SPEED_OF_SOUND, Array, get_namespace
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording
from rgi_jax.signal.preprocessing.pulse import compute_cosine_taper, compute_pulse_spectrum

MAX_FREQUENCY = 13_000.0  # Hz; above it loudspeakers are directive and walls scatter
LOW_CUT = 500.0  # Hz; below it room modes dominate and an array resolves no direction
CROSSOVERS = (0.15, 0.38)  # of the top frequency
WINDOW = 26.0  # metres of path after the direct sound: the first echoes of a room 13 m across
PLANAR_WINDOW_FRACTION = (
    0.75  # of that for an array with two axes of beams, whose map is far larger
)
MAX_CELLS = 2**20  # a larger array's bandwidth is reduced to fit
STEPS_PER_ROW = 6  # oversampling, so that nearest-sample delays are accurate enough
RUNS = (2, 16)  # rows that share their delays: in the nearest eighth, and beyond
BINS = 16  # of a spectrum, over which an echo's own spectrum is constant
BLOCK = 64  # the number of distances is a multiple of this
BEAMS_PER_WAVELENGTH = 1.4  # for each wavelength across the array and each unit of cosine
MAX_COSINE = 1.12  # the largest cosine of a line's grid; a wrong scale puts echoes past 1
DIRECT_CYCLES = (1.4, 3.0)  # of the pulse's top frequency: where the direct sound is faded out


class Grid(NamedTuple):
    """The mapping from directions and distances to indices of a map.

    Attributes:
        range_step: Metres of path between rows.
        rows, polars, azimuths: The map's size.
        max_polar: The polar coordinate runs from `-max_polar` to `max_polar`.
        warp: Increases the resolution near the poles, for arrays that are not lines.
        azimuth_extent: In right angles: 0, 2 or 4.
    """

    range_step: Float[Array, ""]
    rows: Int[Array, ""]
    polars: Int[Array, ""]
    azimuths: Int[Array, ""]
    max_polar: Float[Array, ""]
    warp: Float[Array, ""]
    azimuth_extent: Float[Array, ""]

    def compute_indices(
        self,
        along: Float[Array, "*batch"],
        across: Float[Array, "*batch"],
        up: Float[Array, "*batch"],
    ) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"]]:
        """Return the fractional polar and azimuth indices of principal-axis directions."""
        xp = get_namespace(along)
        polar = along * (1 - self.warp * xp.sqrt(across**2 + up**2 + 1e-9))
        # The diamond angle replaces arctan2, which is slower.
        azimuth = 1 - across / (xp.abs(across) + xp.abs(up) + 1e-9)
        azimuth = xp.where((up < 0) & (self.azimuth_extent > 2), 4 - azimuth, azimuth)
        steps = xp.where(self.azimuth_extent > 2, self.azimuths / 4, (self.azimuths - 1) / 2)
        return (polar / self.max_polar + 1) * ((self.polars - 1) / 2), azimuth * steps

    def compute_directions(self) -> Float[np.ndarray, "polars azimuths 3"]:
        """Return the inverse of `compute_indices` at integer indices."""
        cosines = np.linspace(-self.max_polar, self.max_polar, self.polars)
        if self.warp:
            angles = np.linspace(np.pi, 0, 721)
            warped = np.cos(angles) * (1 - self.warp * np.sin(angles))
            cosines = np.cos(np.interp(cosines, warped, angles))
        azimuth = np.linspace(
            0, self.azimuth_extent, self.azimuths, endpoint=bool(self.azimuth_extent < 4)
        )
        across = np.abs(azimuth - 2) - 1
        up = np.sign(2 - azimuth) * (1 - np.abs(across))
        sines = np.sqrt(np.maximum(1 - cosines**2, 0))[:, None] / np.hypot(across, up)
        return np.stack([cosines[:, None] + 0 * sines, sines * across, sines * up], axis=-1)


class Bands(NamedTuple):
    """A recording times distance, without the direct sound, as spectra to split into three bands.

    Attributes:
        spectra: Their time zero is a path of `start` metres. Bins come in whole `BINS`.
        filters: Each gives an analytic signal in which the direct sound would peak at 1.
        pulse: The spectrum that the direct sound was equalised to.
        samples, step: How many samples the signals have, and the metres of path between them.
        end: The path at which the recording stops.
    """

    spectra: Complex[np.ndarray, "channels bins"]
    filters: Float[np.ndarray, "bands bins"]
    pulse: Float[np.ndarray, "bins"]
    start: float
    samples: int
    step: float
    end: float

    @property
    def wavenumbers(self) -> Float[np.ndarray, "bins"]:
        return 2 * np.pi * np.arange(len(self.pulse)) / (self.samples * self.step)

    def compute_signals(self) -> Complex[np.ndarray, "channels samples bands"]:
        filtered = self.spectra[:, None] * self.filters
        return fft.ifft(filtered, self.samples, norm="forward").swapaxes(1, 2)


def build_grid(recording: PreprocessedRecording) -> Grid:
    """Return the finest grid within `MAX_CELLS` that the array and bandwidth resolve."""
    extents, rank = np.ptp(recording.elements @ recording.axes.T, axis=0), recording.rank
    # Sizes come in steps, so that recordings from one array share their compiled code.
    wavelength = SPEED_OF_SOUND / MAX_FREQUENCY
    while wavelength < recording.wavelength:
        wavelength *= 2 ** (1 / 3)
    while True:
        length, width = (
            BEAMS_PER_WAVELENGTH * np.array([extents[0], extents[1:].max()]) / wavelength
        )
        if rank == 1:
            polars, azimuths, azimuth_extent = max(2 * MAX_COSINE * length, 24), 1.0, 0.0
        else:
            # Two axes of beams overlap more than one does, so each can be coarser.
            azimuth_extent = 2.0 * (rank - 1)
            polars, azimuths = (
                max(1.7 * length + 0.4 * width, 14),
                azimuth_extent * max(1.05 * width, 5),
            )
        rows = BLOCK * round(
            2 * WINDOW * (1 if rank == 1 else PLANAR_WINDOW_FRACTION) / wavelength / BLOCK + 0.5
        )
        counts = np.array([rows, polars, azimuths], np.int32)
        if counts.astype(float).prod() <= MAX_CELLS:
            warp = 0.0 if rank == 1 else 0.1 + 0.4 * min(width / length, 1)
            max_polar = MAX_COSINE if rank == 1 else 1.0
            values = np.array([wavelength / 2, max_polar, warp, azimuth_extent], np.float32)
            return Grid(*map(np.asarray, (values[0], *counts, *values[1:])))
        wavelength *= 1.04


def split_bands(recording: PreprocessedRecording, grid: Grid) -> Bands:
    """Return the spectra of the part of `recording` that `grid` covers and resolves."""
    direct, c = recording.direct, recording.speed_of_sound
    onsets = np.linalg.norm(direct.arrival * direct.direction - recording.elements, axis=1)
    margin = np.linalg.norm(recording.elements, axis=1).max() + 0.5
    first = int((direct.arrival - margin) / recording.step)
    rows = fft.next_fast_len(int(grid.rows + (2 * np.ceil(margin) + 1) / grid.range_step))
    size = round(float(rows * grid.range_step) / recording.step)
    paths = ((first + np.arange(size)) * recording.step).astype(np.float32)
    segment = recording.rirs[:, max(first, 0) : first + size]
    signals = np.zeros((len(onsets), size), np.float32)
    signals[:, max(-first, 0) :][:, : segment.shape[1]] = segment
    signals *= paths * compute_cosine_taper(paths, paths[-1] - 0.5, paths[-1])
    early = np.searchsorted(paths, onsets.max() + DIRECT_CYCLES[1] * recording.wavelength)
    after = (paths[:early] - onsets[:, None]) / recording.wavelength
    signals[:, :early] *= 1 - compute_cosine_taper(after, *DIRECT_CYCLES)

    top = c / (2 * float(grid.range_step))
    all_frequencies = fft.rfftfreq(size, 1 / recording.fs)
    frequencies = all_frequencies[: BINS * ((all_frequencies < 1.15 * top).sum() // BINS)]
    low_cut = min(LOW_CUT, 0.07 * top)
    edges = [
        (0.3 * low_cut, 1.3 * low_cut),
        *((0.65 * f * top, 1.35 * f * top) for f in CROSSOVERS),
    ]
    below = np.array(
        [compute_cosine_taper(frequencies, *edge) for edge in (*edges, (0.6 * top, 1.15 * top))]
    )
    window = below[-1] - below[0]
    filters = np.diff(below, axis=0) / (window + 1e-9)
    pulse = compute_pulse_spectrum(all_frequencies, c / recording.wavelength)
    pulse = window * pulse[: len(frequencies)] / (2 * pulse.sum())
    filters /= filters @ pulse[:, None]
    return Bands(
        spectra=fft.rfft(signals, norm="forward")[:, : len(frequencies)] * window.astype("f4"),
        filters=filters.astype(np.float32),
        pulse=pulse.astype(np.float32),
        start=float(paths[0]),
        samples=rows * STEPS_PER_ROW,
        step=size * recording.step / (rows * STEPS_PER_ROW),
        end=recording.rirs.shape[1] * recording.step - margin + 0.5,
    )


def compute_beams(
    signals: Complex[Array, "channels samples bands"],
    elements: Float[Array, "channels 3"],
    directions: Float[Array, "directions 3"],
    distances: Float[Array, "rows"],
    start: Float[Array, ""],
) -> Complex[Array, "bands directions rows"]:
    """The mean over channels along each wavefront, at distances `STEPS_PER_ROW` apart.

    Lengths are in samples, and the signals begin at a path of `start`. A delay barely changes with
    distance, so runs of rows share one and are read as slices.
    """
    channels, _, bands = signals.shape
    parts = jnp.stack([signals.real, signals.imag], axis=-1)
    rows = parts.reshape(channels, -1, STEPS_PER_ROW, 2 * bands)
    interleaved = rows.swapaxes(1, 2).reshape(channels, -1)

    def compute_section(distances: Array, run: int) -> jax.Array:
        middles = distances.reshape(-1, run).mean(axis=1)
        projections = (elements[:, None] * directions).sum(axis=-1, keepdims=True)
        squared = middles * (middles - 2 * projections) + (elements**2).sum(axis=-1)[:, None, None]
        samples = jnp.rint(jnp.sqrt(jnp.abs(squared)) - middles + distances[::run] - start)
        row, step = jnp.divmod(samples.astype(int), STEPS_PER_ROW)

        def add_channel(
            total: jax.Array, channel: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, None]:
            signal, starts = channel
            read = partial(jax.lax.dynamic_slice_in_dim, signal, slice_size=2 * bands * run)
            return total + jax.vmap(jax.vmap(read))(starts), None

        zeros = jnp.zeros((len(directions), len(middles), 2 * bands * run), parts.dtype)
        starts = 2 * bands * (step * rows.shape[1] + row)
        total, _ = jax.lax.scan(add_channel, zeros, (interleaved, starts))
        return total.reshape(len(directions), -1, bands, 2)

    near = len(distances) // 8 // RUNS[1] * RUNS[1]
    beams = jnp.concatenate(
        [compute_section(distances[:near], RUNS[0]), compute_section(distances[near:], RUNS[1])],
        axis=1,
    )
    beams = jnp.moveaxis(beams, 2, 0) / channels
    return jax.lax.complex(beams[..., 0], beams[..., 1])
