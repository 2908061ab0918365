"""Detection of responses whose onset a circular deconvolution moved to the end of the file."""

import numpy as np
from jaxtyping import Float, Int, Real

BLOCK_DURATION = 0.001  # seconds
END_DURATION = 0.4  # seconds searched at each end; an onset farther inside needs no unwrapping
MIN_DURATION = 0.04  # seconds; a shorter response does not decay, so its onset is ambiguous


def count_wrapped_samples(
    samples: Real[np.ndarray, "channels samples"],
    channels: Int[np.ndarray, "active"],
    peaks: Float[np.ndarray, "channels"],
    fs: float,
) -> int:
    """Return how many of the last samples belong before the first; 0 if none do.

    A wrapped response has an abrupt onset near its end, and its decay continues at its start.
    """
    if samples.shape[1] < MIN_DURATION * fs:
        return 0
    block_size = round(BLOCK_DURATION * fs)
    block_count = min(samples.shape[1] // 2, round(END_DURATION * fs)) // block_size
    end_length = block_count * block_size
    ends = np.hstack([samples[channels, :end_length], samples[channels, -end_length:]])
    blocks = (ends / peaks[channels, None]).reshape(len(channels), 2 * block_count, block_size)
    # `var` over so short a last axis is several times slower.
    blocks -= (blocks @ np.full(block_size, 1 / block_size))[..., None]
    power = np.einsum("cbs,cbs->b", blocks, blocks) / (len(channels) * block_size)

    window = min(block_count // 2, 40)
    window_power = np.convolve(np.append(power, power[: window - 1]), np.ones(window), "valid")
    growth = window_power / (np.roll(window_power, window) + 1e-4 * power.max() + 1e-30)
    window_start = int(growth.argmax())
    onset_power = np.roll(power, -window_start)[:window]
    onset = (window_start + int((onset_power >= 0.02 * onset_power.max()).argmax())) % len(power)
    is_abrupt = growth[window_start] > 3 and onset_power.max() > 1e-4 / block_size
    # Block 0 is excluded, because it may hold the audio interface's crosstalk.
    is_continued = power[1:window].mean() > 4 * np.roll(power, -onset)[-4:-1].mean()
    is_wrapped = onset >= block_count and is_abrupt and is_continued
    return (len(power) - onset + 2) * block_size if is_wrapped else 0
