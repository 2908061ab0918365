"""Research tools on top of the differentiable simulator: waveform fits, bounds and array design."""

from rgi_jax.research.array_design import compute_wall_error, optimize_array
from rgi_jax.research.cramer_rao import CramerRaoBound, compute_cramer_rao_bound
from rgi_jax.research.fitting import RoomFit, fit_room

__all__ = [
    "CramerRaoBound",
    "RoomFit",
    "compute_cramer_rao_bound",
    "compute_wall_error",
    "fit_room",
    "optimize_array",
]
