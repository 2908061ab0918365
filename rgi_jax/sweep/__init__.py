"""Measuring impulse responses with sweeps. See docs/measuring.md."""

from rgi_jax.sweep.audio_devices import RecordingError, list_devices, play_and_record
from rgi_jax.sweep.decoding import Decoded, decode
from rgi_jax.sweep.excitation import Excitation
from rgi_jax.sweep.generation import Sweep, load_excitation

__all__ = [
    "Decoded",
    "Excitation",
    "RecordingError",
    "Sweep",
    "decode",
    "list_devices",
    "load_excitation",
    "play_and_record",
]
