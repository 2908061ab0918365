"""Random materials, clutter and devices for a layout, sampled on the host."""

from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.geometry import SPEED_OF_SOUND, Array
from rgi_jax.simulation.diffuse_field import Acoustics
from rgi_jax.simulation.mixture.arrays import MAX_CHANNELS, sample_log_uniform
from rgi_jax.simulation.mixture.layouts import POSITION_COUNT, Layout

Scalar: TypeAlias = float | Float[Array, "*batch"]  # an array once rooms are stacked
Flag: TypeAlias = bool | Bool[Array, "*batch"]


class Conditions(NamedTuple):
    """Everything but the geometry that shapes the recordings of one room.

    Attributes:
        acoustics: Of the six walls.
        surface_delays: The metres by which each wall delays a reflection.
        diffuse_onset: The metres of path over which the diffuse field builds up.
        spikiness: 0 if its pulses are equally loud, and 1 if their amplitudes are Gaussian.
        roughness: The standard deviation of a reflection's random delay, in metres.
        level_std_db: The standard deviation of a reflection's random level.
        furniture_fraction: The probability that each piece of furniture is present.
        clutter: The strength of single echoes from panels and objects, and of random shadows.
        is_array_directive: Whether the array is the loudspeaker, rather than the source.
        rear_loss_db, rear_delay: Its directivity, as in `radiate`.
        aim_std: The standard deviation of the source's aim at the array, in radians.
        placement_errors: Of each element, in metres.
        band_hz, resonances: The loudspeaker's colour, as in `colour_loudspeaker`.
        is_coloured: Whether that colour is applied.
        gains_db, snr_db, latencies, speed_of_sound: Of the recordings; latencies are seconds.
    """

    acoustics: Acoustics
    surface_delays: Float[Array, "*batch 6"]
    diffuse_onset: Scalar
    spikiness: Scalar
    roughness: Scalar
    level_std_db: Scalar
    furniture_fraction: Scalar
    clutter: Scalar
    is_array_directive: Flag
    rear_loss_db: Scalar
    rear_delay: Scalar
    aim_std: Scalar
    placement_errors: Float[Array, "*batch channels 3"]
    band_hz: Float[Array, "*batch 2"]
    resonances: Float[Array, "*batch 3 3"]
    is_coloured: Flag
    gains_db: Float[Array, "*batch channels"]
    snr_db: Scalar
    latencies: Float[Array, "*batch positions"]
    speed_of_sound: Scalar


def sample_conditions(rng: np.random.Generator, layout: Layout) -> Conditions:
    """Return random conditions: furnished, bare with a real device, or ideal."""
    is_furnished = bool(layout.is_furnished)
    is_real = is_furnished or rng.random() < 0.75
    is_diffuse = is_furnished or (is_real and rng.random() < 0.45)
    is_rough = is_diffuse and rng.random() < 0.5
    has_clutter = is_real and rng.random() < (0.15 if is_diffuse else 0.5)
    placement_std = sample_log_uniform(rng, 2e-4, 1.1e-3) * is_real
    placement_std *= 1 + rng.uniform(0, 1.5) * np.prod(np.sort(np.ptp(layout.elements, axis=0))[1:])
    is_narrowband = rng.random() < 0.15
    high_edge = rng.uniform(*((2_500, 8_000) if is_narrowband else (8_000, 19_000)))
    resonances = rng.uniform([np.log(400), 1, -6], [np.log(12_000), 4, 6], (3, 3))
    resonances[:, 0] = np.exp(resonances[:, 0])
    speed_error = rng.choice([0.0008, 0.004, 0.012], p=[0.4, 0.55, 0.05]) * rng.normal()
    # Bare rooms reveal a wrong scale clearly, so they can teach its search without biasing it.
    if rng.random() < (0.025 if is_diffuse else 0.15):
        speed_error = rng.choice([-1, 1]) * rng.uniform(0.02, 0.11)
    has_latency = rng.random() < (0.7 if is_diffuse else 0.3 * is_real)
    is_soundbar = bool(layout.is_against_wall) or not is_diffuse
    return Conditions(
        acoustics=_sample_acoustics(rng, is_furnished, is_diffuse, is_real),
        surface_delays=rng.uniform(0, 0.012, 6) * rng.random(6) * is_diffuse,
        diffuse_onset=rng.uniform(1, 4.5),
        spikiness=1.1 * rng.random() ** 1.5,
        roughness=rng.uniform(0, 0.009) * is_rough,
        level_std_db=rng.uniform(0, 4.5) * is_rough,
        furniture_fraction=min(rng.uniform(0.15, 1.4), 1) * is_furnished,
        clutter=rng.uniform(0.4, 1.2) * has_clutter,
        is_array_directive=rng.random() < (0.88 if is_soundbar else 0.08),
        rear_loss_db=rng.uniform(8, 44) * (is_real and rng.random() < 0.92),
        rear_delay=rng.uniform(0, 0.06) * (is_real and rng.random() < 0.8),
        aim_std=0.2 if rng.random() < 0.75 else 1.2,
        placement_errors=rng.normal(0, placement_std, (MAX_CHANNELS, 3)),
        band_hz=np.array([rng.uniform(50, 300), high_edge]),
        resonances=resonances,
        is_coloured=is_real,
        gains_db=rng.uniform(-1, 1, MAX_CHANNELS) * rng.uniform(0.5, 2.5) * is_real,
        snr_db=rng.uniform(42, 72) if is_real else 110.0,
        latencies=rng.uniform(0, 0.012, POSITION_COUNT) * has_latency,
        speed_of_sound=SPEED_OF_SOUND * (1 + speed_error * is_real),
    )


def _sample_acoustics(
    rng: np.random.Generator, is_furnished: bool, is_diffuse: bool, is_real: bool
) -> Acoustics:
    ramp = np.array([0.1, 0.55, 1.0])
    if is_diffuse:
        absorption = rng.uniform(0.03, 0.16 if is_furnished else 0.35, (6, 1)) * np.ones(3)
        is_soft = rng.random(6) < np.array([0.1, 0.17, 0.17, 0.17, 0.45, 0.12]) * is_furnished
        absorption += is_soft[:, None] * rng.uniform(0.3, 0.8, (6, 1)) * ramp ** rng.uniform(0.3, 1)
        scattering = rng.uniform(0.05, 0.72 if is_furnished else 0.15, (6, 1)) * ramp
        scattering[5] *= 0.65
        scattering += is_soft[:, None] * rng.uniform(0, 0.3, (6, 1))
    else:
        highest = 0.15 if rng.random() < 0.12 else 0.72 if is_real else 0.92
        absorption = (
            rng.uniform(0.05, highest, (6, 1)) + rng.uniform(0, 0.3, (6, 1)) * ramp * is_real
        )
        scattering = np.zeros((6, 3))
    reflected = 1 - absorption.clip(0.02, 0.96)
    if is_real and rng.random() < (0.08 if is_diffuse else 0.25):
        reflected *= 10 ** -rng.uniform(0.2, 1.2)
    if is_real and rng.random() < 0.14:
        reflected[rng.permutation(6)[: rng.choice([1, 2, 3], p=[0.8, 0.12, 0.08])]] *= 1e-4
    diffuse = sample_log_uniform(rng, 0.6, 4.0 if is_furnished else 2.5) * is_diffuse
    return Acoustics(reflected, scattering.clip(max=0.95), np.asarray(diffuse))
