"""Near-field delay-and-sum beams of any array, on one of two grids of fixed size.

The grid's size does not depend on the array, so that arrays share compiled code. An array that
resolves more directions than the grid has is analysed up to a lower frequency.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Float
from scipy import fft

from rgi_jax.geometry import SPEED_OF_SOUND, Array
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording
from rgi_jax.signal.preprocessing.pulse import compute_cosine_taper, compute_pulse_spectrum

WINDOW = 30.4  # metres of path that are analysed
LEAD = 1.7  # metres of the window before the direct sound reaches the array's centre
BLOCK_SIZE = 16  # frequency bins over which an echo's own spectrum is constant
STEPS_PER_ROW = 4  # samples between two ranges; the nearest is then within 1/16 of a wavelength
RUN_LENGTHS = (2, 16)  # rows that share their delays: in the nearest eighth, and beyond
MAX_COSINE = 1.12  # of a line's grid, since a scale error puts echoes past 1
LOW_CUT = 500.0  # Hz; below it room modes dominate and an array has no directivity
CROSSOVERS = (0.15, 0.38)  # between the three bands, as fractions of the top frequency
DIRECT_CYCLES = (1.4, 3.0)  # of the pulse's top frequency, over which the direct sound is muted


class GridSize(NamedTuple):
    """Static sizes: half wavelengths in `WINDOW`, and the ranges and directions of the beams."""

    window_rows: int
    row_count: int
    direction_count: int

    @property
    def range_step(self) -> float:
        return WINDOW / self.window_rows

    @property
    def bin_count(self) -> int:
        return BLOCK_SIZE * int(0.575 * self.window_rows / BLOCK_SIZE)


LINE_GRID = GridSize(2304, 2048, 128)  # 27 m after the direct sound, up to 13 kHz
SPATIAL_GRID = GridSize(1728, 1280, 640)  # 22.5 m, up to 9.7 kHz


class BeamInput(NamedTuple):
    """One recording, multiplied by path length and without its direct sound.

    Attributes:
        spectra: Time zero is a path of `start` metres. Padding channels are zero.
        elements: Positions along the array's principal axes, in metres.
        weights: One over the number of live channels, and 0 for padding.
        steering_solver: Maps the channels' path advances to a change of direction cosines.
        directions: The cosines of each beam.
        filters: Each gives an analytic band signal in which the direct sound would peak at 1.
        pulse: The spectrum that the direct sound was equalised to.
        start, arrival, end: Path lengths of the window's start, the direct sound and the
            recording's end, in metres.
        window: The window's exact length in metres.
        wavelength: The shortest that is analysed, in metres.
    """

    spectra: Complex[Array, "channels bins"]
    elements: Float[Array, "channels 3"]
    weights: Float[Array, "channels"]
    steering_solver: Float[Array, "3 channels"]
    directions: Float[Array, "directions 3"]
    filters: Float[Array, "3 bins"]
    pulse: Float[Array, "bins"]
    start: Float[Array, ""]
    arrival: Float[Array, ""]
    end: Float[Array, ""]
    window: Float[Array, ""]
    wavelength: Float[Array, ""]


def get_grid_size(direction_count: int) -> GridSize:
    """Return the grid that has `direction_count` beams."""
    return LINE_GRID if direction_count == LINE_GRID.direction_count else SPATIAL_GRID


@lru_cache(maxsize=4096)
def choose_directions(extents: tuple[float, ...]) -> tuple[Float[np.ndarray, "beams 3"], float]:
    """Return beams for an array with these extents, and the shortest wavelength that they cover."""
    if not any(extents[1:]):
        cosines = np.linspace(-MAX_COSINE, MAX_COSINE, LINE_GRID.direction_count)
        return np.outer(cosines, [1, 0, 0]), 1.4 * extents[0] * (cosines[1] - cosines[0])
    # Farthest-point sampling of a Fibonacci sphere, in the metric of the array's resolution.
    x = np.linspace(-1, 1, 6 * SPATIAL_GRID.direction_count)
    azimuths = np.arange(len(x)) * np.pi * (3 - np.sqrt(5))
    sphere = np.stack([x, *np.sqrt(1 - x**2) * [np.cos(azimuths), np.sin(azimuths)]])
    scaled = (sphere * np.array(extents)[:, None]).astype(np.float32)
    gaps, selected = np.full(len(x), np.inf, np.float32), []
    for _ in range(SPATIAL_GRID.direction_count):
        selected.append(gaps.argmax())
        gaps = np.minimum(gaps, ((scaled - scaled[:, selected[-1], None]) ** 2).sum(axis=0))
    return sphere.T[selected] * np.sign(extents), 1.6 * float(np.sqrt(gaps.max()))


def prepare_beam_input(recording: PreprocessedRecording, min_channels: int = 16) -> BeamInput:
    """Cut the analysis window out of a preprocessed recording, and design its filters.

    Args:
        recording: From `condition`.
        min_channels: Channels are padded to this count times a power of two.

    Returns:
        NumPy arrays whose shapes depend only on the padded count and on whether it is a line.
    """
    elements = recording.elements @ recording.axes.T * (np.arange(3) < recording.rank)
    extents = np.ceil(np.ptp(elements, axis=0) * 50 - 1e-3) / 50  # rounded up for the cache
    directions, shortest = choose_directions(tuple(np.abs(extents)))
    size = get_grid_size(len(directions))
    wavelength = max(shortest, 2 * size.range_step, recording.wavelength)
    direct, step = recording.direct, recording.step

    first, length = int((direct.arrival - LEAD) / step), round(WINDOW / step)
    length = min(
        fft.next_fast_len(length), fft.prev_fast_len(length), key=lambda n: abs(n - length)
    )
    paths = ((first + np.arange(length)) * step).astype(np.float32)
    samples = recording.rirs[:, max(first, 0) : first + length]
    signals = np.zeros((len(elements), length), np.float32)
    signals[:, max(-first, 0) :][:, : samples.shape[1]] = samples
    signals *= paths * compute_cosine_taper(paths, paths[-1] - 0.5, paths[-1])
    onsets = np.linalg.norm(direct.arrival * direct.direction - recording.elements, axis=1)
    early = np.searchsorted(paths, onsets.max() + DIRECT_CYCLES[1] * recording.wavelength)
    cycles = (paths[:early] - onsets[:, None]) / recording.wavelength
    signals[:, :early] *= 1 - compute_cosine_taper(cycles, *DIRECT_CYCLES)

    all_frequencies = np.arange(max(length // 2 + 1, size.bin_count)) * recording.fs / length
    frequencies, top = all_frequencies[: size.bin_count], recording.speed_of_sound / wavelength
    low_cut = min(LOW_CUT, 0.07 * top)
    edges = [
        (0.3 * low_cut, 1.3 * low_cut),
        *((0.65 * f * top, 1.35 * f * top) for f in CROSSOVERS),
    ]
    lowpasses = np.array(
        [compute_cosine_taper(frequencies, *edge) for edge in (*edges, (0.6 * top, 1.15 * top))]
    )
    passband = lowpasses[-1] - lowpasses[0]
    pulse = compute_pulse_spectrum(all_frequencies, recording.speed_of_sound / recording.wavelength)
    pulse = passband * pulse[: size.bin_count] / (2 * pulse.sum())
    filters = np.diff(lowpasses, axis=0) / (passband + 1e-9)

    count = len(elements)
    padded_count = min_channels * 2 ** max(0, int(np.ceil(np.log2(count / min_channels))))
    spectra = np.zeros((padded_count, size.bin_count), np.complex64)
    transform = fft.rfft(signals, norm="forward")[:, : size.bin_count]
    spectra[:count, : transform.shape[1]] = transform * passband[: transform.shape[1]]
    padding = ((0, padded_count - count), (0, 0))
    solver = np.linalg.pinv(elements - elements.mean(axis=0), rcond=0.02)
    values = (
        np.pad(elements, padding),
        (np.arange(padded_count) < count) / count,
        np.pad(solver.T, padding).T,
        directions,
        filters / (filters @ pulse)[:, None],
        pulse,
        paths[0],
        direct.arrival,
        recording.rirs.shape[1] * step - np.abs(elements).max(),
        length * step,
        wavelength,
    )
    return BeamInput(spectra, *(np.asarray(value, np.float32) for value in values))


def compute_band_frequencies(beam_input: BeamInput) -> Float[Array, "3"]:
    """Return the centre frequency of each band, in hertz at the standard speed of sound."""
    frequencies = jnp.arange(len(beam_input.pulse)) * SPEED_OF_SOUND / beam_input.window
    return (beam_input.filters * beam_input.pulse * frequencies).sum(axis=1)


def compute_beams(
    beam_input: BeamInput, spectra: Complex[Array, "channels bins"]
) -> Float[Array, "2 bands directions rows"]:
    """Return the real and imaginary mean over channels of `spectra` along each wavefront.

    A delay barely changes with range, so runs of rows share one and are read as slices.
    """
    size = get_grid_size(len(beam_input.directions))
    sample_count = size.window_rows * STEPS_PER_ROW
    filtered = (spectra * beam_input.weights[:, None])[:, None] * beam_input.filters
    signals = jnp.fft.ifft(filtered, sample_count) * sample_count
    parts = jnp.concatenate([signals.real, signals.imag], axis=1)
    channel_count, width = parts.shape[:2]
    interleaved = parts.reshape(channel_count, width, -1, STEPS_PER_ROW).transpose(0, 3, 2, 1)
    interleaved = interleaved.reshape(channel_count, -1)
    unit = beam_input.window / sample_count
    elements, start = beam_input.elements / unit, beam_input.start / unit
    ranges = beam_input.arrival / unit + STEPS_PER_ROW * jnp.arange(size.row_count)
    advances = (elements[:, None] * beam_input.directions).sum(axis=-1, keepdims=True)

    def compute_section(ranges: Array, run_length: int) -> jax.Array:
        middles = ranges.reshape(-1, run_length).mean(axis=1)
        squared = middles * (middles - 2 * advances) + (elements**2).sum(axis=-1)[:, None, None]
        samples = jnp.rint(jnp.sqrt(jnp.abs(squared)) - middles + ranges[::run_length] - start)
        row, phase = jnp.divmod(samples.astype(int), STEPS_PER_ROW)
        row = jnp.clip(row, 0, size.window_rows - run_length)

        def add_channel(total: jax.Array, channel: tuple) -> tuple[jax.Array, None]:
            signal, offsets = channel
            read = partial(
                jax.lax.dynamic_slice_in_dim,
                signal,
                slice_size=width * run_length,
                allow_negative_indices=False,
            )
            return total + jax.vmap(jax.vmap(read))(offsets), None

        total = jnp.zeros((size.direction_count, len(middles), width * run_length), parts.dtype)
        offsets = width * (phase * size.window_rows + row)
        total, _ = jax.lax.scan(add_channel, total, (interleaved, offsets))
        return total.reshape(size.direction_count, -1, 2, width // 2)

    near = size.row_count // 8
    sections = (
        compute_section(ranges[:near], RUN_LENGTHS[0]),
        compute_section(ranges[near:], RUN_LENGTHS[1]),
    )
    return jnp.concatenate(sections, axis=1).transpose(2, 3, 0, 1)
