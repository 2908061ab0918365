"""Finding a file's sample rate, from a variable name or a time axis."""

import re

import numpy as np
from jaxtyping import Shaped

from rgi_jax.errors import InputError
from rgi_jax.measurement import MAX_RATE, MIN_RATE

RATE_NAME = re.compile(r"(fs|fsamp|sr|s?rate|(samp(le|ling)?)(rate|freq(uency)?))(hz)?")
COMMON_RATES = (8000, 11025, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 176400, 192000)
NO_RATE_MESSAGE = "the file does not state its sample rate. Pass it in hertz with --fs."
TIME_UNITS = (1.0, 1e-3, 1e-6)  # seconds; at most one of them gives a supported rate
RATE_TOLERANCE = 1e-3  # relative error from times that were printed with few digits
PROBE_SAMPLES = 64  # almost every response decreases within this many samples


def is_axis(values: Shaped[np.ndarray, "samples"]) -> bool:
    """Return whether `values` increase monotonically, as times do. NaN is ignored."""
    if not _is_non_decreasing(values[:PROBE_SAMPLES]) or not _is_non_decreasing(values):
        return False
    finite = values[np.isfinite(values)]
    return bool(2 * len(finite) > len(values) and finite[-1] > finite[0])


def check_finite_times(times: Shaped[np.ndarray, "samples"]) -> None:
    """Reject a time axis with NaN, infinity or an empty cell."""
    if not (is_finite := np.isfinite(times)).all():
        index = int(is_finite.argmin())
        raise InputError(
            f"the time axis is empty or not finite ({times[index]}) at sample {index}, counting "
            "from 0. Fill it in, or remove the time axis and pass --fs."
        )


def infer_rate(times: Shaped[np.ndarray, "samples"], expected_rate: float | None) -> float | None:
    """Return the rate of a time axis in any of `TIME_UNITS`, or None for row indices."""
    check_finite_times(times)
    steps = np.diff(times)
    mean_step = float(times[-1] - times[0]) / len(steps)
    if steps.min() > 0.6 * mean_step and steps.max() > 1.6 * mean_step:  # beyond rounding
        raise InputError(f"the time axis jumps after {times[steps.argmax()]:g}: rows are missing.")
    for rate in (1 / (mean_step * unit) for unit in TIME_UNITS):
        if (1 - RATE_TOLERANCE) * MIN_RATE <= rate <= (1 + RATE_TOLERANCE) * MAX_RATE:
            candidates = (expected_rate or 0, *COMMON_RATES, round(rate))
            return float(next(fs for fs in candidates if abs(fs - rate) < RATE_TOLERANCE * rate))
    return None


def _is_non_decreasing(values: Shaped[np.ndarray, "samples"]) -> bool:
    finite = values[np.isfinite(values)]
    return bool((finite[1:] >= finite[:-1]).all())
