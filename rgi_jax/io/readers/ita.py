"""ITA-Toolbox .ita files: a MATLAB struct whose data is in the time or the frequency domain."""

import re
from functools import partial

import numpy as np

from rgi_jax.io.readers.variables import Variable

USED_FIELDS = re.compile(r"\.(data|samplingRate|channelCoordinates\.\w*cart)$", re.I)


def is_ita_field(name: str) -> bool:
    """Return whether the variable `name` belongs to an ITA-Toolbox audio object."""
    return name.startswith("ITA_TOOLBOX_AUDIO_")


def convert_ita_variables(variables: list[Variable]) -> list[Variable]:
    """Reduce an ITA-Toolbox object to its time-domain responses, sample rate and positions."""
    return [
        _to_time_domain(variable) if variable.is_spectrum else variable
        for variable in variables
        if not is_ita_field(variable.name) or USED_FIELDS.search(variable.name)
    ]


def _to_time_domain(spectra: Variable) -> Variable:
    """The first axis of `spectra` runs from 0 Hz to the Nyquist frequency."""
    bin_count, *channel_shape = spectra.shape
    shape = (2 * (bin_count - 1), *channel_shape)
    return Variable(spectra.name, shape, partial(_invert_spectra, spectra))


def _invert_spectra(spectra: Variable) -> np.ndarray:
    values = np.array(np.squeeze(spectra.load()))
    # Dividing by an excitation with no energy at 0 Hz leaves NaN or infinity in that bin.
    values[0] = np.where(np.isfinite(values[0]), values[0], 0)
    with np.errstate(invalid="ignore"):  # any other non-finite bin is rejected later
        return np.fft.irfft(values, axis=0)
