"""Dispatch between NumPy and JAX, and rejection of tracers where a value is required."""

from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError

if TYPE_CHECKING:
    Array: TypeAlias = jax.Array | np.ndarray
else:
    # NumPy reductions return scalars, which the run-time shape checks must accept.
    Array = jax.Array | np.ndarray | np.generic


def get_namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any of `arrays` is a JAX array or tracer, otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def require_static(
    function_name: str,
    remedy: str = "Pass a Python value, or list it in static_argnames.",
    /,
    **arguments: object,
) -> None:
    """Raise `InputError`, ending with `remedy`, if any of `arguments` contains a tracer."""
    for name, value in arguments.items():
        if not is_concrete(value):
            raise InputError(
                f"{function_name} needs a static {name}, but it is traced by jit, vmap or grad. "
                f"{remedy}"
            )


def index_field(field: Array, index: Any) -> Array:
    """Return `field[index]` as an array. Unlike NumPy's indexing, it accepts a traced `index`."""
    xp = get_namespace(field) if is_concrete(index) else jnp
    return xp.asarray(xp.asarray(field)[index])
