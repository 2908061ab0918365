"""Selecting the unknown parameters of a room."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Bool

from rgi_jax.errors import InputError
from rgi_jax.geometry import AnyRoom, Array

MICROPHONE_Z = "microphone_z"  # in `fixed`, the last coordinate of the field "microphone"


def validate_fixed(fixed: tuple[str, ...], room: AnyRoom) -> None:
    """Raise `InputError` unless `fixed` names fields of `room` and leaves at least one free."""
    choices = (*room._fields, MICROPHONE_Z)
    if isinstance(fixed, str) or not set(fixed) <= set(choices) or set(room._fields) <= set(fixed):
        raise InputError(f"fixed must list some, but not all, of {choices}, not {fixed!r}.")


def build_free_mask(
    fields: Mapping[str, Array], fixed: tuple[str, ...]
) -> Bool[np.ndarray, "parameters"]:
    """Return which entries of the flattened and concatenated `fields` are not in `fixed`."""
    masks = {name: np.full(field.shape, name not in fixed) for name, field in fields.items()}
    masks["microphone"][..., 2] &= MICROPHONE_Z not in fixed
    return np.concatenate([mask.ravel() for mask in masks.values()])
