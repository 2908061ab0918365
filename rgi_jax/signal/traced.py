"""Observations of impulse responses that JAX is tracing, under `jit`, `vmap` and `grad`.

Preprocessing makes discrete choices, so it runs on the host, in a callback. With those choices
held constant it is a linear filter, and that filter carries the derivatives.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Float, Int

from rgi_jax._runtime.rows import map_rows
from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray, Array, SpatialArray
from rgi_jax.signal.beamforming import DIRECT_CYCLES, WINDOW, BeamInput, prepare_beam_input
from rgi_jax.signal.observation import Observation, Setup, choose_azimuth, describe_setup
from rgi_jax.signal.peaks import find_peaks
from rgi_jax.signal.preprocessing.layout import check_array
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording, preprocess_recording
from rgi_jax.signal.preprocessing.pulse import compute_pulse_spectrum
from rgi_jax.signal.preprocessing.validation import parse_sample_rate

# Samples in one argument of the callback. JAX copies over 100 kB in its thread pool, which the
# callback occupies, so a larger argument can deadlock on a CPU.
CHUNK_SIZE = 12_000

Observer = Callable[[Array], tuple[Observation, Array]]


class _Filter(NamedTuple):
    """What preprocessing does to each of the channels of a `BeamInput`.

    Attributes:
        channels: Their rows in the responses.
        emissions: The path length, in metres from the first sample, that becomes zero.
        responses: Their gains at each frequency bin.
        wavelength: The equalised pulse's shortest, in metres.
    """

    channels: Int[Array, "*batch channels"]
    emissions: Float[Array, "*batch channels"]
    responses: Complex[Array, "*batch channels bins"]
    wavelength: Float[Array, "*batch"]


def build_observer(
    fs: Any, array: Any, latency: Any, speed_of_sound: Any, is_aligned: bool
) -> Observer:
    """Return a compiled function from responses to observations and their frames' azimuths.

    It takes `(rooms, positions, channels, samples)`. A position that preprocessing rejects has no
    echoes, and is not `is_valid`.

    Args:
        fs, array, latency, speed_of_sound: As for `fuse`.
        is_aligned: Whether to turn the frame to the array, as the network needs.

    Raises:
        InputError: If an argument is traced or unusable.
    """
    if not is_concrete((fs, array, latency, speed_of_sound)):
        raise InputError(
            "fs, array, latency and speed_of_sound set the shapes of the analysis, so they cannot "
            "be traced. Make them constants of the traced function; only rirs may vary."
        )
    check_array(array)
    elements = tuple(map(tuple, np.asarray(array.elements, float).tolist()))
    latency = None if latency is None else float(latency)
    return _compile_observer(
        parse_sample_rate(fs), elements, latency, float(speed_of_sound), is_aligned
    )


@lru_cache(maxsize=8)
def _compile_observer(
    fs: float, elements: tuple, latency: float | None, speed: float, is_aligned: bool
) -> Observer:
    array = SpatialArray(np.array(elements))
    substitute = _create_anechoic_recording(fs, array, speed)

    def try_preprocessing(samples: np.ndarray) -> PreprocessedRecording | None:
        try:
            recording = preprocess_recording(
                samples, fs, array, latency=latency, speed_of_sound=speed
            )
        except InputError:
            return None
        return recording if recording.rank == substitute.rank else None

    def preprocess_positions(shape: tuple[int, ...], chunks: list) -> tuple:
        recordings = list(map(try_preprocessing, np.concatenate(chunks).reshape(shape)))
        azimuth = choose_azimuth(next(filter(None, recordings), substitute)) * is_aligned
        return _describe_recordings(recordings, substitute, azimuth)

    def extract_room(rirs: Array) -> tuple[Observation, Array]:
        if rirs.shape[1] != len(elements):
            raise InputError(
                f"rirs has {rirs.shape[1]} channels, but array has {len(elements)} elements."
            )
        shapes = _describe_recordings([None] * len(rirs), substitute, 0.0)
        samples = jax.lax.stop_gradient(rirs).ravel()
        chunks = jnp.split(samples, np.arange(CHUNK_SIZE, rirs.size, CHUNK_SIZE))
        *inputs, azimuth = jax.pure_callback(
            partial(preprocess_positions, rirs.shape), shapes, chunks, vmap_method="sequential"
        )
        extract_position = partial(_extract_position, step=speed / fs)
        return map_rows(extract_position, jnp.nan_to_num(rirs), *inputs), azimuth

    return jax.jit(partial(map_rows, extract_room))


def _create_anechoic_recording(fs: float, array: AnyArray, speed: float) -> PreprocessedRecording:
    elements = np.asarray(array.elements, float)
    source = np.array([0.3, 1.0, 0.1]) * (2 + 2 * np.abs(elements).max())
    paths = np.linalg.norm(source - elements, axis=1, keepdims=True)
    offsets = np.arange((paths.max() + WINDOW) * fs / speed) - paths * fs / speed
    pulses = np.sinc(0.9 * offsets) * np.exp(-((offsets / 12) ** 2)) / paths
    return preprocess_recording(pulses, fs, array, speed_of_sound=speed)


def _describe_recordings(
    recordings: list[PreprocessedRecording | None],
    substitute: PreprocessedRecording,
    azimuth: float,
) -> tuple[BeamInput, Setup, _Filter, np.ndarray]:
    """Return arrays whose shapes are the `substitute`'s, which stands in for each None."""
    channel_count, rows = len(prepare_beam_input(substitute).elements), []
    for given in recordings:
        recording = given or substitute
        beam_input = prepare_beam_input(recording, channel_count)
        setup = describe_setup(recording, float(beam_input.wavelength), azimuth)
        frequencies = (
            np.arange(len(beam_input.pulse)) * recording.speed_of_sound / beam_input.window
        )
        # `BeamInput.pulse` is the equalised pulse times the passband, over the pulse's integral.
        pulse = compute_pulse_spectrum(frequencies, recording.speed_of_sound / recording.wavelength)
        passband = beam_input.pulse / np.maximum(pulse, 1e-6)
        passband /= passband.max()
        padding = (0, channel_count - len(recording.channels))
        equalization = recording.equalization
        gains = np.pad(equalization.gains, padding) * (given is not None)
        response = np.interp(frequencies, equalization.frequencies, equalization.response, right=0)
        linear_filter = _Filter(
            np.pad(recording.channels, padding).astype(np.int32),
            np.pad(equalization.emissions, padding).astype(np.float32),
            np.outer(gains, response * passband).astype(np.complex64),
            np.asarray(recording.wavelength, np.float32),
        )
        rows.append((beam_input, setup._replace(is_valid=np.asarray(bool(given))), linear_filter))
    beam_inputs, setups, filters = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    return beam_inputs, setups, filters, np.asarray(azimuth, np.float32)


def _extract_position(
    rirs: Array, beam_input: BeamInput, setup: Setup, linear_filter: _Filter, step: float
) -> Observation:
    """Find the peaks, after giving the host's values the derivatives of its linear filter."""
    length = round(WINDOW / step)
    first = (linear_filter.emissions.mean(where=beam_input.weights > 0) + beam_input.start) / step
    indices = first.astype(int) + jnp.arange(length)
    samples = jnp.take(rirs[linear_filter.channels], indices, axis=1, mode="clip")
    samples = (samples * ((indices >= 0) & (indices < rirs.shape[1]))).astype(jnp.float32)
    changes = samples - jax.lax.stop_gradient(samples)  # zero, with the samples' derivatives
    paths = indices * step - linear_filter.emissions[:, None]
    elements, distance = beam_input.elements, setup.distance
    onsets = jnp.sqrt(
        distance * (distance - 2 * elements @ setup.direct_cosines) + (elements**2).sum(axis=1)
    )
    cycles = (paths - onsets[:, None]) / linear_filter.wavelength

    wavenumbers = 2 * np.pi * jnp.arange(len(beam_input.pulse)) / beam_input.window
    transform = jnp.exp(-1j * step * jnp.arange(length)[:, None] * wavenumbers)
    echoes = changes * paths * jnp.clip((cycles - DIRECT_CYCLES[0]) / np.ptp(DIRECT_CYCLES), 0, 1)
    spectra = jnp.matmul(echoes, transform, precision="highest") * step / beam_input.window
    spectra *= linear_filter.responses * jnp.exp(
        1j * (beam_input.start - paths[:, :1]) * wavenumbers
    )

    # A small delay of the direct sound adds its slope to it; the wavefront is fitted to the delays.
    signal = jax.lax.stop_gradient(samples)
    frequencies = 2j * np.pi * np.fft.rfftfreq(length, step).astype("f4")
    slopes = jnp.fft.irfft(jnp.fft.rfft(signal) * frequencies, length)
    gated = slopes * jnp.exp(-((cycles / DIRECT_CYCLES[1]) ** 2))
    is_live = beam_input.weights > 0
    delays = -(gated * changes).sum(axis=1) / ((gated * slopes).sum(axis=1) + 1e-30) * is_live
    jacobian = jnp.column_stack([distance - elements @ setup.direct_cosines, -distance * elements])
    update = jnp.linalg.pinv(jacobian * (is_live / onsets)[:, None], rtol=1e-4) @ delays
    setup = setup._replace(
        direct_cosines=setup.direct_cosines + update[1:],
        distance=distance + update[0],
        curvature=setup.curvature - update[0] / distance**2,
        zero_latency_distance=setup.zero_latency_distance + update[0],
    )
    peaks = find_peaks(beam_input._replace(spectra=beam_input.spectra + spectra))
    return Observation(peaks._replace(delays=peaks.delays - update[0] * (peaks.delays > 0)), setup)
