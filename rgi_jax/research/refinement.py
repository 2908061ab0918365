"""Bounded Gauss-Newton refinement of a room in one frequency band."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from scipy import optimize

from rgi_jax.geometry import AnyRoom, Array
from rgi_jax.research.parameters import build_free_mask
from rgi_jax.research.waveform_model import (
    MIN_REFLECTION,
    FitProblem,
    SpectrumGrid,
    compute_residuals,
)

RoomType = TypeVar("RoomType", bound=AnyRoom)

MIN_DISTANCE = 1e-3  # metres from the array's centre to a surface
# For each field: its lower bound, its upper bound, and the size of a typical first step.
FIELD_LIMITS = {
    "distances": (MIN_DISTANCE, np.inf, 0.05),
    "floor": (MIN_DISTANCE, np.inf, 0.05),
    "ceiling": (MIN_DISTANCE, np.inf, 0.05),
    "tilts": (-np.pi / 2, np.pi / 2, 0.02),
    "slope": (-np.inf, np.inf, 0.02),
    "corners": (-np.inf, np.inf, 0.05),
    "microphone": (-np.inf, np.inf, 0.05),
    "absorption": (MIN_REFLECTION, 1.0, 0.1),  # as a pressure reflection coefficient
}
BOUND_MARGIN = 1e-6  # SciPy needs an initial point strictly inside its bounds
COST_TOLERANCE = 1e-3  # the refinement ends when a step lowers the cost by a smaller fraction


def refine_room(
    room: RoomType,
    problem: FitProblem,
    grid: SpectrumGrid,
    fixed: tuple[str, ...],
    bandwidth_hz: float,
    max_steps: int,
) -> tuple[RoomType, float]:
    """Return the refined room, and its relative residual under a low-pass of `bandwidth_hz`."""
    # Reflection coefficients, unlike absorption, have a finite gradient at both of their bounds.
    template: AnyRoom = room._replace(absorption=np.sqrt(1 - room.absorption))
    sizes = [field.size for field in template]
    is_free = build_free_mask(template._asdict(), fixed)
    limits = np.repeat([FIELD_LIMITS[name] for name in room._fields], sizes, axis=0)
    lower, upper, scales = limits[is_free].T
    values = np.concatenate([field.ravel() for field in template])
    start = np.clip(values[is_free], lower, upper)
    arguments = *jax.device_put((template, grid.build_lowpass(bandwidth_hz), problem)), grid

    def apply_offsets(offsets: np.ndarray) -> np.ndarray:
        updated = values.copy()
        updated[is_free] = np.clip(start + offsets, lower, upper)
        return updated

    def evaluate_on_host(function: Callable[..., jax.Array], offsets: np.ndarray) -> np.ndarray:
        return np.asarray(function(apply_offsets(offsets), *arguments), float)

    # SciPy sizes its first trust region by the initial point, unless that is zero.
    solution = optimize.least_squares(
        partial(evaluate_on_host, _compute_flat_residuals),
        np.zeros_like(start),
        lambda offsets: evaluate_on_host(_compute_jacobian, offsets)[:, is_free],
        bounds=(lower - start - BOUND_MARGIN, upper - start + BOUND_MARGIN),
        x_scale=scales,
        ftol=COST_TOLERANCE,
        max_nfev=max_steps,
    )
    parts = np.split(apply_offsets(solution.x), np.cumsum(sizes)[:-1])
    refined: AnyRoom = type(room)(
        *(part.reshape(f.shape) for part, f in zip(parts, room, strict=True))
    )
    absorption = room.absorption if "absorption" in fixed else 1 - refined.absorption**2
    refined = refined._replace(absorption=absorption)
    return cast(RoomType, refined), float(np.sqrt(2 * solution.cost))


@partial(jax.jit, static_argnames="grid")
def _compute_flat_residuals(
    values: Float[jax.Array, "parameters"],
    template: AnyRoom,
    weights: Float[Array, "bins"],
    problem: FitProblem,
    grid: SpectrumGrid,
) -> Float[jax.Array, "residuals"]:
    room = ravel_pytree(template)[1](values)
    room = room._replace(absorption=1 - room.absorption**2)
    return compute_residuals(room, weights, problem, grid)


# For all parameters, so that every choice of `fixed` shares one compiled program.
_compute_jacobian = jax.jit(jax.jacfwd(_compute_flat_residuals), static_argnums=4)
