"""Parameters of the likelihood and the prior. The search's budget is in `search`.

They were tuned on simulated furnished rooms, to maximize the fraction of correct walls.
"""

from typing import NamedTuple

import numpy as np


class Acoustics(NamedTuple):
    """Statistics of echoes and clutter in a furnished room."""

    # DB of a first-order echo, relative to the strongest arrival.
    first_level: float = -6.0
    level_step: float = -5.5  # dB for each class of path
    level_std: float = 6.0  # dB
    lowpass_bias: float = 0.4  # nats per class in favour of the next lower cutoff
    tail: int = 10  # Lomax shape of the clutter's power; infinite for Gaussian noise
    strangers: float = 3.0  # clutter echoes per metre of path
    masking: float = 0.03  # metres within which two echoes are unresolved
    tolerance: float = 0.009  # metres of path for a first reflection, as walls are not quite flat
    tolerance_step: float = 0.004  # metres more for each class
    unfurnished_loss: float = 0.55  # classes lost per reflection in an unfurnished room
    losses: tuple[float, float, float] = (0.95, 1.2, 0.4)  # at a furnished side, floor and ceiling
    rear_loss: float = 2.6  # classes lost directly behind a directive transducer
    unblocked: float = 2.4  # log odds that furniture does not occlude a path
    # Subtracted per side-wall reflection, unless the path meets the ceiling.
    blocking: float = 1.2
    occlusion_probability: float = 0.2  # that furniture occludes the wall behind a linear array
    dropout_probability: float = 0.6  # of a path of five or more reflections
    dropout_growth: float = 0.7  # of that probability, per class beyond the last
    support_count: int = 30  # strong detections after which paths are down-weighted
    # `half_weight_delay` divided by the last such detection's delay.
    horizon: float = 1.4
    ringing: float = 0.4  # the fraction of an echo's ringing left after subtraction
    clutter_exponent: float = 3.0  # of the delay, in an unfurnished room's clutter rate
    diffuse_gain: float = 1.7  # `diffuse_fraction` per unit of residual energy fraction
    min_cluttered_fraction: float = 0.8  # `diffuse_fraction` if all early detections are weak
    strong_echo_ratio: float = 0.15  # a low-order echo's minimum strength, relative to the maximum
    clutter_window: float = 1.5  # metres of path over which the clutter rate is estimated
    min_clutter_rate: float = 0.03  # clutter echoes per metre and decibel
    # Calibrates the reported probability to the fraction of correct walls.
    temperature: float = 1.5
    unfurnished_temperature_gain: float = (
        1.5  # the temperature's relative increase in an unfurnished room
    )


ACOUSTICS = Acoustics()


class FiniteReflectors(NamedTuple):
    """Tall, flat furniture that can be mistaken for a wall. Lengths are metres."""

    odds: float = 0.5  # that a vertical plane in a furnished room is furniture
    widths: tuple[float, ...] = (1.2, 2.0)  # as they are commonly sold
    heights: tuple[float, ...] = (2.1, 2.4)
    depths: tuple[float, float] = (0.05, 0.65)  # lower and upper bound
    edge: float = 0.1  # over which its echo fades: about a Fresnel zone


WARDROBES = FiniteReflectors()
Mixture = tuple[tuple[float, float], ...]  # each part's weight and standard deviation


class HomePrior(NamedTuple):
    """The prior over rooms and equipment placement. Lengths are metres, and angles radians."""

    cell: float = 0.025  # the width of the likelihood's peak in a wall's distance
    cell_angle: float = np.radians(0.3)  # and its standard deviation in a wall's angle
    # Construction tolerance, or a skewed wall.
    square: Mixture = ((0.98, np.radians(0.2)), (0.02, np.radians(15)))
    skewed: tuple[float, float] = (0.08, np.radians(10))  # rooms with no right angle
    # Parallel to a wall, or arbitrary.
    yaw: Mixture = ((0.5, np.radians(1.0)), (0.5, np.radians(36)))
    slope: Mixture = ((0.97, 0.001), (0.03, 0.25))  # of the ceiling
    attitude: Mixture = ((0.7, 0.002), (0.3, 0.035))  # levelled, or aligned by eye
    # 3 degrees Celsius, or a wrong sample rate or spacing.
    scale_error: Mixture = ((0.97, 0.006), (0.03, 0.05))
    spans: tuple[float, float, float] = (3.0, 1.5, 1.5)  # over which a side, floor or ceiling lies
    detection_odds: tuple[float, float, float] = (
        6.0,
        12.0,
        40.0,
    )  # the odds that each returns echoes
    distance_scale: float = 4.5  # the prior of a side wall's distance decays beyond this
    extent: float = 4.6  # the median width and depth
    extents: Mixture = ((0.85, 0.35), (0.15, 0.9))  # of their logarithms
    height: float = 2.65
    heights: Mixture = ((0.85, 0.12), (0.15, 0.4))
    min_height: float = 2.2  # of a horizontal ceiling, from building codes
    height_deficit: Mixture = (
        (1.0, 0.05),
        (0.002, 1.0),
    )  # of the logarithm of any height below that
    # Nats against a floor within 10 cm, which would match each echo's ringing.
    grazing: float = 25.0
    extra_side_penalty: float = 8.0  # nats for each wall past four, on top of its cell
    unfurnished: float = 8.0  # nats against an empty room, in each fully diffuse recording
    level: Mixture = ((0.08, 0.0), (0.92, 0.6))  # the source's height above the array
    known_latency_odds: float = 50.0  # that the latency is zero, or equals the first recording's
    max_elevation_sine: float = 0.87  # the sine of the source's elevation around a line
    ear_height: float = 1.05
    ear_heights: Mixture = ((0.9, 0.3), (0.1, 0.9))
    aperture_std: float = 0.001  # of the array's nominal length
    measured_distance_std: float = 0.008  # of a user-specified distance


HOMES = HomePrior()
