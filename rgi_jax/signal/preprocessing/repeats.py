"""Detection of recordings that repeat a microphone position: copies and second takes.

Fusion treats its recordings as independent, so a repeat would count the same evidence twice.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording
from rgi_jax.signal.preprocessing.pulse import compute_cosine_taper, compute_rfft

BLOCK_LENGTH = 0.5  # metres of path; block 0 holds noise, and block 1 the direct sound
BLOCK_COUNT = 32  # includes the first reflections; a temperature drift decorrelates later ones
BLOCK_SIZE = 16  # samples; limits the band to 5.5 kHz, where equalisers of two takes agree
FILTER_LAGS = np.arange(-8, 29)  # samples: about the span of the equaliser's longest gate
MAX_WAVEFRONT_DIFFERENCE = 0.03  # metres by which the direct paths of two takes may differ
MIN_CORRELATION = 0.5  # of the reflections of two takes, with noise
MAX_RELATIVE_DIFFERENCE = 0.04  # of their energy, that may differ beyond the noise
NOISE_QUANTILE = 0.25  # of the blocks' difference energies: the estimate of the noise floor
NOISE_MARGIN = 2.0  # a factor on that estimate, which covers its variation between blocks


class EarlyResponse(NamedTuple):
    """A recording's early part, independent of latency, gain and sample rate.

    Attributes:
        channels: The channels' indices in the measurement.
        distances: Their distances to the source, in metres.
        blocks: Their samples, aligned to and normalised by each channel's direct sound.
    """

    channels: Int[np.ndarray, "channels"]
    distances: Float[np.ndarray, "channels"]
    blocks: Float[np.ndarray, "channels blocks samples"]


def find_repeated_recordings(recordings: Sequence[PreprocessedRecording]) -> list[int]:
    """Group recordings of one array that differ only in noise, gain and latency.

    Args:
        recordings: The preprocessed recordings.

    Returns:
        For each recording, the index of the first one with the same content: its own index if it
        repeats no earlier one.
    """
    responses = [_extract_early_response(recording) for recording in recordings]
    originals: list[int] = []
    for index, response in enumerate(responses):
        matches = (i for i in sorted(set(originals)) if _is_repeat(responses[i], response))
        originals.append(next(matches, index))
    return originals


def _extract_early_response(recording: PreprocessedRecording) -> EarlyResponse:
    source = recording.direct.arrival * recording.direct.direction
    distances = np.linalg.norm(recording.elements - source, axis=1)
    length = round(BLOCK_COUNT * BLOCK_LENGTH / recording.step)
    starts = np.rint((distances - 1.5 * BLOCK_LENGTH) / recording.step).astype(int)
    windows = np.zeros((len(starts), length), np.float32)
    for window, rir, start in zip(windows, recording.rirs, starts, strict=True):
        samples = rir[max(start, 0) : start + length]
        window[max(-start, 0) :][: len(samples)] = samples
    bin_count = BLOCK_COUNT * BLOCK_SIZE // 2
    spectra = compute_rfft(windows, length)[:, :bin_count]
    spectra *= compute_cosine_taper(np.arange(spectra.shape[1]), bin_count / 2, bin_count)
    blocks = np.fft.irfft(spectra, 2 * bin_count).reshape(-1, BLOCK_COUNT, BLOCK_SIZE)
    direct_levels = np.linalg.norm(blocks[:, 1:2], axis=2, keepdims=True)
    return EarlyResponse(recording.channels, distances, blocks / (direct_levels + 1e-30))


def _is_repeat(first: EarlyResponse, second: EarlyResponse) -> bool:
    _, first_rows, second_rows = np.intersect1d(
        first.channels, second.channels, return_indices=True
    )
    path_differences = first.distances[first_rows] - second.distances[second_rows]
    if len(path_differences) == 0 or np.ptp(path_differences) > MAX_WAVEFRONT_DIFFERENCE:
        return False
    reference = first.blocks[first_rows]
    matched = _match_equalisation(second.blocks[second_rows], reference)
    correlation, difference = _compare_reflections(reference, matched)
    return correlation > MIN_CORRELATION and difference < MAX_RELATIVE_DIFFERENCE


def _match_equalisation(
    blocks: Float[np.ndarray, "channels blocks samples"],
    reference: Float[np.ndarray, "channels blocks samples"],
) -> Float[np.ndarray, "channels blocks samples"]:
    """Fit `blocks` to `reference` with one short filter: two takes may get different gates."""
    signals = blocks.reshape(len(blocks), -1).astype(float)
    design = np.stack([np.roll(signals, lag, axis=1).ravel() for lag in FILTER_LAGS], axis=1)
    gram = design.T @ design
    ridge = (1e-3 * gram[0, 0] + 1e-30) * np.eye(len(gram))
    taps = np.linalg.solve(gram + ridge, design.T @ (reference - blocks).ravel())
    return blocks + (design @ taps).reshape(blocks.shape)


def _compare_reflections(
    first: Float[np.ndarray, "channels blocks samples"],
    second: Float[np.ndarray, "channels blocks samples"],
) -> tuple[float, float]:
    """Return the correlation, and the fraction of the energy that differs beyond the noise.

    Noise is stationary, whereas a reflection that has moved changes only a few blocks.
    """
    # The direct sound is the same at every position, so its block is excluded.
    energies = (first**2 + second**2).sum(axis=(0, 2))[2:] + 1e-30
    all_differences = ((first - second) ** 2).sum(axis=(0, 2))
    differences = all_differences[2:]
    noise = np.quantile(differences, NOISE_QUANTILE)
    excess = np.maximum(differences - NOISE_MARGIN * noise, 0)
    # Compensate for spreading, so that no early reflection dominates, and suppress the blocks that
    # hold only noise. Block 0 tells noise from the diffuse sound of another position.
    signal_fractions = np.maximum(1 - NOISE_MARGIN * min(noise, all_differences[0]) / energies, 0)
    weights = signal_fractions * (2.0 + BLOCK_LENGTH * np.arange(len(energies))) ** 2
    total = weights @ energies + 1e-30
    return float(weights @ (energies - differences) / total), float(weights @ excess / total)
