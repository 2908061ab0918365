"""Detection of clipped impulse responses."""

import numpy as np
from jaxtyping import Float, Int, Real

from rgi_jax.errors import InputError

PLATEAU_TOLERANCE = 1e-4  # of the peak: the spread of clipped samples, with 16-bit dither
MIN_EDGE_RATIO = 20  # a plateau's edge over that, or the quantisation step; smooth peaks have less
MAX_PLATEAU_SPAN = 0.2  # seconds; an impulse response is near its peak level for no longer
QUANTISATION_MARGIN = 500  # samples around the peak from which the quantisation step is estimated


def check_clipping(
    samples: Real[np.ndarray, "channels samples"],
    channels: Int[np.ndarray, "active"],
    offsets: Float[np.ndarray, "channels"],
    peaks: Float[np.ndarray, "channels"],
    fs: float,
) -> None:
    """Raise `InputError` if `channels` have several samples at their extreme values.

    Peak normalisation leaves one sample at full scale, and a symmetric pulse leaves two.
    """
    counts = np.array(
        [_count_clipped_samples(samples[i], offsets[i], peaks[i], fs) for i in channels]
    )
    is_widespread = (counts >= 2).sum() >= max(3, len(counts) / 4) and (counts != 2).any()
    if is_widespread or (counts >= 3).sum() >= 2 or (counts >= 5).any():
        raise InputError(
            f"the responses are clipped: {counts.sum()} samples in {(counts > 0).sum()} of the "
            f"{len(samples)} channels are saturated. Save them at a lower level, or as floats."
        )


def _count_clipped_samples(
    channel: Real[np.ndarray, "samples"], offset: float, peak: float, fs: float
) -> int:
    maximum, minimum = float(channel.max()), float(channel.min())
    tolerance = PLATEAU_TOLERANCE * peak
    plateaus = [
        np.flatnonzero(channel >= maximum - tolerance),
        np.flatnonzero(channel <= minimum + tolerance),
    ]
    if abs(maximum + minimum) <= tolerance:
        plateaus = [np.concatenate(plateaus)]
    count = 0
    for indices in plateaus:
        if (
            len(indices) < 2
            or abs(channel[indices[0]] - offset) < 0.5 * peak
            or np.ptp(indices) > MAX_PLATEAU_SPAN * fs
        ):
            continue
        neighbours = channel[np.clip(indices + np.array([[-1], [1]]), 0, len(channel) - 1)]
        start = max(0, indices.min() - QUANTISATION_MARGIN)
        levels = np.unique(channel[start : indices.max() + QUANTISATION_MARGIN]).astype(float)
        quantisation_step = np.diff(levels).min() if len(levels) > 1 else np.inf
        edge_height = np.abs(channel[indices].astype(float) - neighbours).max()
        if edge_height > MIN_EDGE_RATIO * max(quantisation_step, tolerance):
            count += len(indices)
    return count
