"""The hand-tuned numbers of the refiner and the likelihoods, set on simulated rooms."""

from typing import NamedTuple

import numpy as np


class Tuning(NamedTuple):
    """Standard deviations in metres and radians, unless noted. Priors have Cauchy tails."""

    association_delay: float = 0.05  # within which a peak can belong to a path
    association_cosine: float = 2.5  # the same in direction, in cosine tolerances
    roughness: float = 0.015  # of a path's length, since real walls are not flat
    min_roughness: float = 0.001  # that the final fit can estimate, in an ideal room
    angular_roughness: float = 0.35  # of a direction cosine, for each metre of roughness
    order_growth: float = 0.4  # of the roughness with each further reflection
    degrees_of_freedom: float = 4.0  # of the Student's t distribution of the echoes' residuals
    tilt: float = float(np.radians(0.2))  # a builder's error
    attitude: float = float(np.radians(0.4))  # of an array that was set level
    scale_error: float = 0.005  # 3 degrees Celsius
    zero_latency: float = 0.01  # by which a real loudspeaker's peak trails the emission
    constraint: float = 0.02  # of a measured distance
    binding_constraint: float = 0.002
    step_length: float = 0.15  # damps one Gauss-Newton step
    step_angle: float = 0.05
    final_rounds: int = 3  # of matching and fitting, each with a new estimate of the roughness

    detection: float = 0.7  # the probability that an echo survives one reflection
    clutter_density: float = 0.1  # peaks for each metre of delay, just after the direct sound
    delay_scale: float = 2.5  # the delay at which a match counts half
    spike_odds: float = 20.0  # for a latency of zero
    max_clarity: float = 10.0  # the most that a peak's signal-to-clutter ratio raises its odds
    weak_strength: float = 0.3  # of a peak whose odds are halved for being faint
    cosine_width: float = 1.0  # of an echo in direction, in cosine tolerances


TUNING = Tuning()


class DistributedTuning(NamedTuple):
    """The same for an array that is spread over a room. Lengths are metres."""

    clutter_window: float = 0.7  # of the Gaussian average in delay that measures the clutter
    knee_level: float = 5.0  # times the clutter, beyond which a peak's odds grow only linearly
    delay_scale: float = 6.0  # the delay at which a match counts half
    band_weights: tuple[float, ...] = (0.7, 0.3)
    detections: tuple[float, ...] = (0.8, 0.4, 0.15)  # that an echo is heard, by its order
    delay_stds: tuple[float, ...] = (0.035, 0.018, 0.01)  # of the search's tables
    arrival: float = 0.005  # the standard deviation of the direct sound's path length
    given_latency: float = 0.02  # the same for the latency that the user gives
    step_length: float = 0.15  # damps one step
    distance_scale: float = 2.0  # of the exponential prior on a wall's distance
    skew_probability: float = 0.1  # that a side wall is not square to the others
    min_height: float = 2.0  # of a room
    temperature: float = 2.0  # divides the log likelihood, whose channels share their reflectors


DISTRIBUTED_TUNING = DistributedTuning()
