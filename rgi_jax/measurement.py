"""The measurement type, and the limits on its size."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyArray

MIN_CHANNELS = 4  # three arrival times fix a point; a fourth rejects coincidences
MAX_CHANNELS = 256
MIN_RATE, MAX_RATE = 8_000, 384_000  # Hz
MAX_SECONDS = 120.0


def check_rate(fs: float) -> None:
    """Reject a sample rate outside `MIN_RATE` to `MAX_RATE`."""
    if not MIN_RATE <= fs <= MAX_RATE:
        raise InputError(f"the sample rate is {fs:.10g} Hz, outside {MIN_RATE} to {MAX_RATE} Hz.")


@dataclass(frozen=True, eq=False)
class Measurement:
    """Impulse responses with their metadata.

    Attributes:
        rirs: One row for each element of the array.
        fs: The sample rate, in hertz.
        array: The elements' positions, if known.
        start_time: The time of the first sample in seconds, if the file stores it.
        notes: Assumptions made in reading it, which the user should verify.
    """

    rirs: Float[np.ndarray, "channels samples"]
    fs: float
    array: AnyArray | None = None
    start_time: float = 0.0
    notes: tuple[str, ...] = ()
