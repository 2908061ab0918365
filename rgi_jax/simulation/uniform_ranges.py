"""Validation of uniform ranges, and sampling from many ranges in one call."""

import math
from dataclasses import fields
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from rgi_jax.errors import InputError
from rgi_jax.geometry import require_static

Range: TypeAlias = tuple[float, float]

UNIT_RANGE: Range = (0.0, 1.0)
TRACED_RANGE_REMEDY = "Trace the fields of a Room, or the arguments of an effect such as add_noise."


def check_ranges(settings: Any) -> None:
    """Validate a frozen dataclass's ranges, and convert lists from JSON to hashable tuples."""
    for field in fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, list):
            object.__setattr__(settings, field.name, tuple(value))
        require_static(type(settings).__name__, TRACED_RANGE_REMEDY, **{field.name: value})
        if value is None or np.asarray(value).dtype.kind == "U":
            continue
        if not np.isfinite(value).all():
            raise InputError(f"{field.name} must be finite, not {value}.")
        if isinstance(field.default, tuple | None):
            if np.shape(value) != (2,) or value[0] > value[1]:
                raise InputError(f"{field.name} must be a range from low to high, not {value}.")
            object.__setattr__(settings, field.name, tuple(value))


def draw_uniform(key: PRNGKeyArray, **ranges: Any) -> dict[str, jax.Array]:
    """Sample bounds named range, or nested list of ranges, preserving the nesting as a shape.

    All values come from one call to the generator, because bounds call is slow to compile.
    """
    limits = [np.asarray(value, float) for value in ranges.values()]
    low, high = np.concatenate([bounds.reshape(-1, 2) for bounds in limits]).T
    values = jax.random.uniform(key, low.shape, minval=low, maxval=high)
    ends = np.cumsum([math.prod(bounds.shape[:-1]) for bounds in limits])
    parts = zip(ranges, limits, jnp.split(values, ends[:-1]), strict=True)
    return {name: part.reshape(bounds.shape[:-1]) for name, bounds, part in parts}
