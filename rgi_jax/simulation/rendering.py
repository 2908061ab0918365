"""Rendering image sources to band-limited impulse responses.

Each arrival is spread over eight points of an oversampled grid by a B-spline. One filter then
deconvolves the spline, limits the band and resamples, so an arrival costs eight additions instead
of a long sinc. For few arrivals in a long response, summing the sincs is faster on a CPU.
"""

import operator
from functools import cache, partial, reduce
from itertools import accumulate
from math import comb, factorial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Complex, Float

from rgi_jax._runtime.batches import is_accelerator_backend
from rgi_jax.errors import InputError
from rgi_jax.geometry import OCTAVE_BANDS_HZ, SPEED_OF_SOUND, Array, require_static
from rgi_jax.simulation.tracing import Images

OVERSAMPLING = 1.5
SPLINE_TAPS = 8  # one CPU vector; with the oversampling, aliases are 65 dB down at 20 of 48 kHz
LOWPASS_HALF_WIDTH = 64  # samples; gives a 1.2 kHz transition band at 48 kHz
SINC_DEGREE = 6  # of the polynomials that interpolate the low-pass taps, with errors below -85 dB
SINC_COST, SPLINE_COST = 12, 2  # measured CPU time per arrival, relative to one FFT-filtered sample
MAX_RELATIVE_CUTOFF = 0.48  # of the sample rate, so that the transition band ends below Nyquist
PAPER_CUTOFF_HZ = 20_000.0
CROSSOVERS_HZ = (800.0, 4000.0)  # between the low, middle and high band of three-band images
OCTAVE_RINGING_SECONDS = 0.02  # the decay time of the lowest octave filters, on each side
MIN_PATH_LENGTH = 1e-3  # metres; keeps 1/r finite if the microphone coincides with an element


def render(
    images: Images,
    elements: Float[Array, "channels 3"],
    fs: float,
    samples: int,
    *,
    speed_of_sound: float | Float[Array, ""] = SPEED_OF_SOUND,
    latency: float | Float[Array, ""] = 0.0,
    cutoff_hz: float | None = None,
) -> Float[jax.Array, "channels samples"]:
    """Sum one band-limited pulse per image, with amplitude gain / r at time latency + r / c.

    Args:
        images: With one gain per image, or three: the low, middle and high band.
        elements: The array's element positions, in metres.
        fs: The sample rate, in hertz. Static under `jit`.
        samples: The length of the responses. Static under `jit`.
        speed_of_sound: In metres per second.
        latency: The time from the first sample to the emission, in seconds.
        cutoff_hz: The cutoff of a linear-phase low-pass; by default 0.48 `fs`. Static under `jit`.

    Returns:
        One response per element.

    Raises:
        InputError: If `images` has more than three bands, or a static argument is traced.
    """
    require_static("render", fs=fs, samples=samples, cutoff_hz=cutoff_hz)
    band_count = images.gains.shape[-1]
    if band_count > len(CROSSOVERS_HZ) + 1:
        raise InputError(
            f"render takes images with at most 3 bands, not {band_count}. Use render_octave_bands."
        )
    fft_size = get_fast_fft_size(samples + 3 * LOWPASS_HALF_WIDTH)
    path_lengths = compute_path_lengths(images, elements)
    delays = (path_lengths / speed_of_sound + latency) * fs
    filters = _build_shelf_filters(fs, fft_size, band_count)
    filters = filters * _build_resampling_filter(fs, fft_size, cutoff_hz)
    spectrum = sum(
        _compute_grid_spectrum(delays, images.gains[..., band] / path_lengths, samples, fft_size)
        * filters[band]
        for band in range(band_count)
    )
    return jnp.fft.irfft(spectrum, fft_size)[:, :samples]


def render_octave_bands(
    images: Images,
    elements: Float[Array, "channels 3"],
    fs: float,
    samples: int,
    *,
    speed_of_sound: float | Float[Array, ""] = SPEED_OF_SOUND,
    latency: float | Float[Array, ""] = 0.0,
    cutoff_hz: float | None = None,
) -> Float[jax.Array, "channels samples"]:
    """Like `render`, for images with one gain per octave band, from 125 Hz upwards.

    An arrival has zero phase. Its magnitude equals its gain at each band's centre frequency, is
    interpolated between centres, and is constant below the first centre and above the last.

    Args:
        images: With up to eight bands, as `trace` returns for octave-band absorption.
        elements: The array's element positions, in metres.
        fs: The sample rate, in hertz. Static under `jit`.
        samples: The length of the responses. Static under `jit`.
        speed_of_sound: In metres per second.
        latency: The time from the first sample to the emission, in seconds.
        cutoff_hz: The cutoff of a linear-phase low-pass; by default 0.48 `fs`. Static under `jit`.

    Returns:
        One response per element.

    Raises:
        InputError: If a static argument is traced.
    """
    require_static("render_octave_bands", fs=fs, samples=samples, cutoff_hz=cutoff_hz)
    # Arrivals just after the end ring into the response, and the ringing must not wrap around.
    ringing = round(OCTAVE_RINGING_SECONDS * fs)
    fft_size = get_fast_fft_size(samples + 2 * ringing + 3 * LOWPASS_HALF_WIDTH)
    path_lengths = compute_path_lengths(images, elements)
    delays = (path_lengths / speed_of_sound + latency) * fs
    filters = _build_octave_filters(fs, fft_size, images.gains.shape[-1])
    filters = filters * _build_resampling_filter(fs, fft_size, cutoff_hz)
    spectra = jax.vmap(
        lambda gains: _compute_grid_spectrum(
            delays, gains / path_lengths, samples + ringing, fft_size
        ),
        in_axes=2,
    )(images.gains)
    return jnp.fft.irfft((spectra * filters[:, None]).sum(axis=0), fft_size)[:, :samples]


def _compute_grid_spectrum(
    delays: Float[Array, "channels images"],
    amplitudes: Float[Array, "#channels images"],
    samples: int,
    fft_size: int,
) -> Complex[jax.Array, "channels frequencies"]:
    """Return the spectrum of B-spline pulses at `delays` in samples, up to the Nyquist rate."""
    times = OVERSAMPLING * (delays + LOWPASS_HALF_WIDTH)
    in_window = (times >= 0) & (times < OVERSAMPLING * (samples + 2 * LOWPASS_HALF_WIDTH))
    grid_size = int(OVERSAMPLING * fft_size)
    grids = _accumulate_pulses(times, amplitudes, in_window, _build_spline_table(), grid_size)
    return jnp.fft.rfft(grids)[:, : fft_size // 2 + 1]


def render_sparse(
    images: Images,
    elements: Float[Array, "channels 3"],
    fs: float,
    samples: int,
    expected_count: int,
    *,
    speed_of_sound: float | Float[Array, ""],
    cutoff_hz: float | None,
) -> Float[jax.Array, "channels samples"]:
    """Equivalent to `render` for one band, and faster if at most `expected_count` are visible."""
    image_count = len(images.positions)
    expected_count = min(expected_count, image_count)

    def render_all() -> jax.Array:
        return render(
            images, elements, fs, samples, speed_of_sound=speed_of_sound, cutoff_hz=cutoff_hz
        )

    if is_accelerator_backend() or SINC_COST * expected_count > samples + SPLINE_COST * image_count:
        return render_all()
    visible = is_visible(images)

    def sum_sincs() -> jax.Array:
        selected = select_images(images, visible.astype(jnp.float32), expected_count)
        path_lengths = compute_path_lengths(selected, elements)
        times = path_lengths / speed_of_sound * fs
        amplitudes = selected.gains[..., 0] / path_lengths
        in_window = times < samples + LOWPASS_HALF_WIDTH
        grid_size = samples + 3 * LOWPASS_HALF_WIDTH
        table = _fit_sinc_table(fs, cutoff_hz)
        sums = _accumulate_pulses(times, amplitudes, in_window, table, grid_size)
        return sums[:, LOWPASS_HALF_WIDTH - 1 :][:, :samples]

    return jax.lax.cond(_reduce_over_vmap(visible.sum() <= expected_count), sum_sincs, render_all)


def select_images(images: Images, scores: Float[Array, "images"], count: int) -> Images:
    """Return the `count` images with the highest `scores`."""
    _, rows = jax.lax.top_k(scores, count)
    return Images(images.positions[rows], images.gains[:, rows], jnp.asarray(images.bounces)[rows])


def is_visible(images: Images) -> Bool[jax.Array, "images"]:
    """Return whether each image has a non-zero gain at any element, in any band."""
    return jnp.any(images.gains != 0, axis=(0, 2))


@jax.custom_batching.custom_vmap
def _reduce_over_vmap(predicate: jax.Array) -> jax.Array:
    """Return the conjunction over `vmap` axes, so that a `cond` on it runs only one branch."""
    return predicate


@_reduce_over_vmap.def_vmap
def _reduce_batched_predicate(
    axis_size: int, in_batched: list[bool], predicate: jax.Array
) -> tuple[jax.Array, bool]:
    return _reduce_over_vmap(predicate.all()), False


def _accumulate_pulses(
    times: Array, amplitudes: Array, in_window: Array, table: np.ndarray, grid_size: int
) -> Float[jax.Array, "channels grid"]:
    """Scatter-add the taps of each arrival that is `in_window`, from grid index floor(`times`)."""
    starts = jnp.where(in_window, times, 0).astype(jnp.int32)
    fractions = jnp.where(in_window, times - starts, 0)
    taps = _evaluate_taps(table.astype(times.dtype), jnp.where(in_window, amplitudes, 0), fractions)

    def accumulate_channel(starts: jax.Array, taps: jax.Array) -> jax.Array:
        grid = jnp.zeros(grid_size, taps.dtype)
        windows = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
        return jax.lax.scatter_add(grid, starts[:, None], taps, windows, mode="promise_in_bounds")

    return jax.vmap(accumulate_channel)(starts, taps)


def compute_path_lengths(
    images: Images, elements: Float[Array, "channels 3"]
) -> Float[jax.Array, "channels images"]:
    """Return the distance from each element to each image, in metres."""
    squared = sum((images.positions[:, axis] - elements[:, axis, None]) ** 2 for axis in range(3))
    return jnp.sqrt(jnp.maximum(squared, MIN_PATH_LENGTH**2))


def get_fast_fft_size(samples: int) -> int:
    """Return the smallest FFT size of at least `samples` that is 1, 3 or 5 times a power of two."""
    return min(odd * 2 ** max(1, int(np.ceil(np.log2(samples / odd)))) for odd in (1, 3, 5))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _evaluate_taps(table: np.ndarray, amplitudes: jax.Array, fractions: jax.Array) -> jax.Array:
    """Evaluate each arrival's taps, which are polynomials in its fractional delay."""
    terms = zip(_compute_powers(len(table), amplitudes, fractions), table, strict=True)
    return reduce(operator.add, (power[..., None] * coefficients for power, coefficients in terms))


@_evaluate_taps.defjvp
def _evaluate_taps_jvp(
    table: np.ndarray, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    """Use a matrix product: on a CPU it is slower forwards, but its transpose is far faster."""
    power_tangents = jnp.stack(jax.jvp(partial(_compute_powers, len(table)), primals, tangents)[1])
    tap_tangents = jnp.tensordot(power_tangents, table, (0, 0), precision="highest")
    return _evaluate_taps(table, *primals), tap_tangents


def _compute_powers(count: int, amplitudes: jax.Array, fractions: jax.Array) -> list[jax.Array]:
    """Return `amplitudes * fractions**k` for k from `count` - 1 down to 0."""
    return list(accumulate([fractions] * (count - 1), operator.mul, initial=amplitudes))[::-1]


@cache
def _build_spline_table() -> Float[np.ndarray, "powers taps"]:
    """Return each B-spline tap's polynomial coefficients in the fractional delay."""
    degree = SPLINE_TAPS - 1
    polynomials = [
        sum(
            (-1) ** knot * comb(SPLINE_TAPS, knot) * np.poly([knot + tap - degree] * degree)
            for knot in range(SPLINE_TAPS - tap)
        )
        for tap in range(SPLINE_TAPS)
    ]
    return np.transpose(polynomials) / factorial(degree)


@cache
def _fit_sinc_table(fs: float, cutoff_hz: float | None) -> Float[np.ndarray, "powers taps"]:
    """Return each low-pass tap's polynomial coefficients in the fractional delay."""
    fractions = (np.polynomial.chebyshev.chebpts2(SINC_DEGREE + 1) + 1) / 2
    offsets = np.arange(1 - LOWPASS_HALF_WIDTH, LOWPASS_HALF_WIDTH + 1) - fractions[:, None]
    return np.polyfit(fractions, _evaluate_lowpass(offsets, fs, cutoff_hz), SINC_DEGREE)


def _evaluate_lowpass(offsets: np.ndarray, fs: float, cutoff_hz: float | None) -> np.ndarray:
    """Evaluate a Hamming-windowed sinc at `offsets` in samples, with unit sum on the last axis."""
    cutoff = min(MAX_RELATIVE_CUTOFF, (cutoff_hz or fs) / fs)
    window = 0.54 + 0.46 * np.cos(np.pi * offsets / LOWPASS_HALF_WIDTH)
    taps = np.sinc(2 * cutoff * offsets) * window
    return taps / taps.sum(axis=-1, keepdims=True)


@cache
def _build_resampling_filter(
    fs: float, fft_size: int, cutoff_hz: float | None
) -> Complex[np.ndarray, "frequencies"]:
    """Return the filter that removes the grid's B-spline and delay, and applies the low-pass."""
    frequencies = np.fft.rfftfreq(fft_size)  # in cycles per sample
    taps = _evaluate_lowpass(np.arange(-LOWPASS_HALF_WIDTH, LOWPASS_HALF_WIDTH + 1), fs, cutoff_hz)
    grid_delay = LOWPASS_HALF_WIDTH + (SPLINE_TAPS / 2 - 1) / OVERSAMPLING
    lowpass = np.abs(np.fft.rfft(taps, fft_size)) * np.exp(2j * np.pi * frequencies * grid_delay)
    return lowpass / np.sinc(frequencies / OVERSAMPLING) ** SPLINE_TAPS


def _build_shelf_filters(fs: float, fft_size: int, band_count: int) -> np.ndarray:
    """Return first-order crossovers, which are causal like walls and drivers, and sum to 1."""
    hertz = np.fft.rfftfreq(fft_size) * fs
    shelves = [1 / (1 + 1j * hertz / edge) for edge in CROSSOVERS_HZ[: band_count - 1]]
    return np.diff([0 * hertz, *shelves, 1 + 0 * hertz], axis=0)


def _build_octave_filters(fs: float, fft_size: int, band_count: int) -> np.ndarray:
    """Return zero-phase raised-cosine filters in log frequency, which sum to 1."""
    octaves = np.log2(np.maximum(np.fft.rfftfreq(fft_size) * fs / OCTAVE_BANDS_HZ[0], 1))
    offsets = np.minimum(octaves, band_count - 1) - np.arange(band_count)[:, None]
    return np.cos(np.pi / 2 * offsets) ** 2 * (np.abs(offsets) < 1)
