"""Mapping inside a compiled function, in the way that suits the device."""

from collections.abc import Callable
from typing import Any

import jax


def map_rows(function: Callable[..., Any], *rows: Any) -> Any:
    """Map over the leading axis: all at once on an accelerator, and in a loop on a CPU.

    One row at a time stays in a CPU's cache, and needs none of the transposes that `vmap` adds.
    """
    device = jax.default_device.value or jax.default_backend()
    if getattr(device, "platform", device) == "cpu":
        return jax.lax.map(lambda row: function(*row), rows)
    return jax.vmap(function)(*rows)
