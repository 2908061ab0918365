"""Split each surface's specular loss into absorption and scattering.

Early echoes measure the specular fraction (1 - absorption) (1 - scattering). Only absorption
removes energy from the room, so the decay time determines the split.
"""

import numpy as np
from jaxtyping import Float

from rgi_jax.results.acoustics import BandValues

DECAY_CONSTANT = 6 * np.log(10)  # energy falls by 60 dB in one reverberation time
# The relative variance of the free path lengths is 0.4 in a diffuse field. Partly specular walls
# act like a larger one; this value is fitted to decays from pyroomacoustics' ray tracer.
EFFECTIVE_PATH_VARIANCE = 0.8
REFERENCE_FREQUENCY = 2000.0  # hertz: the centre of the band in which reflectivities are measured
MAX_FURNISHED_ABSORPTION = 0.5  # furniture alone does not raise the mean absorption beyond this


def interpolate_decay_times(
    decay_times: BandValues, frequencies: Float[np.ndarray, "bands"]
) -> Float[np.ndarray, "bands"]:
    """Interpolate the measured `decay_times` to `frequencies`, holding the outermost values."""
    centres, values = np.transpose(sorted((float(k), v) for k, v in decay_times.items() if v))
    return np.interp(np.log(frequencies), np.log(centres), values)


def compute_mean_absorption(
    decay_times: Float[np.ndarray, "bands"], mean_free_time: float
) -> Float[np.ndarray, "bands"]:
    """Invert Eyring's formula, with Kuttruff's correction for unequal path lengths."""
    exponents = DECAY_CONSTANT * mean_free_time / decay_times
    return 1 - np.exp(-exponents * (1 + EFFECTIVE_PATH_VARIANCE / 2 * exponents))


def is_decay_truncated(mean_absorption: float, mean_specular: float) -> bool:
    """Return whether a decay is over twice as fast as the echoes allow, even with furniture.

    A windowed response, or a simulation of limited order, has such a decay.
    """
    return bool(mean_absorption > max(1 - mean_specular**2, MAX_FURNISHED_ABSORPTION))


def split_specular_loss(
    specular: Float[np.ndarray, "surfaces"],
    areas: Float[np.ndarray, "surfaces"],
    mean_absorption: Float[np.ndarray, "bands"],
) -> tuple[Float[np.ndarray, "surfaces bands"], Float[np.ndarray, "surfaces bands"]]:
    """Return absorption and scattering coefficients with the area-weighted `mean_absorption`.

    Every surface absorbs the same fraction of its loss `1 - specular`, and scatters the rest. If
    even the whole loss is too little, the decay takes precedence and `specular` is scaled down.
    """
    specular = specular.clip(1e-3, 1 - 1e-3)[:, None]
    mean_specular = np.average(specular[:, 0], weights=areas)
    absorption = np.where(
        mean_absorption <= 1 - mean_specular,
        (1 - specular) * mean_absorption / (1 - mean_specular),
        1 - specular * (1 - mean_absorption) / mean_specular,
    )
    return absorption, (1 - specular / np.maximum(1 - absorption, 1e-9)).clip(0, 1)
