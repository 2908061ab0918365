"""Microphone positions in an ODAS configuration, which is in libconfig syntax."""

import re

import libconf
import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.io.readers.channels import ChannelMap


def is_odas_config(text: str) -> bool:
    """Return whether `text` assigns a libconfig list named `mics`."""
    return bool(re.search(r"\bmics\s*[=:]\s*\(", text))


def parse_odas_config(text: str) -> tuple[Float[np.ndarray, "mics 3"], ChannelMap]:
    """Return the positions in metres, sorted by input channel, and those channels' indices."""
    if re.search(r"^\s*@include", text, re.M):
        raise InputError("@include is not followed. Paste the included settings into this file.")
    try:
        config = libconf.loads(text)
    except (libconf.ConfigParseError, ValueError, RecursionError) as error:
        raise InputError(f"the ODAS configuration has a syntax error ({error}).") from None
    try:
        positions = np.array([mic["mu"] for mic in config["general"]["mics"]], float)
        positions = positions.reshape(len(positions), 3)
        # Entry k is the input channel of microphone k, counted from 1.
        numbers = list(config.get("mapping", {}).get("map", range(1, len(positions) + 1)))
        input_count = config.get("raw", {}).get("nChannels")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError("each entry of general.mics must have mu = (x, y, z).") from None
    is_valid = all(isinstance(number, int) and number >= 1 for number in numbers)
    if not (is_valid and len(set(numbers)) == len(numbers) == len(positions)):
        raise InputError(
            f"mapping.map must list a different channel, counted from 1, for each of the "
            f"{len(positions)} microphones, but is {numbers}."
        )
    indices = tuple(sorted(number - 1 for number in numbers))
    return positions[np.argsort(numbers)], ChannelMap(indices, input_count)
