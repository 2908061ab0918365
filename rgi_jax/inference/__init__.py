"""From measurements to a result."""

from rgi_jax.inference.pipeline import (
    Method,
    detect_echoes,
    fuse,
    gather_evidence,
    infer,
    validate_options,
)
from rgi_jax.inference.speed_of_sound import resolve_speed

__all__ = [
    "Method",
    "detect_echoes",
    "fuse",
    "gather_evidence",
    "infer",
    "resolve_speed",
    "validate_options",
]
