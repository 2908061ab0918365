"""Training: configs, data sources, the optimiser step and the loop. See docs/training.md."""

from rgi_jax.training.config import PRESETS, FreshConfig, MeasuredConfig, MixtureConfig, TrainConfig
from rgi_jax.training.curve import plot_learning_curves
from rgi_jax.training.logs import read_metrics
from rgi_jax.training.loop import train
from rgi_jax.training.rendered import RoomSet

__all__ = [
    "PRESETS",
    "FreshConfig",
    "MeasuredConfig",
    "MixtureConfig",
    "RoomSet",
    "TrainConfig",
    "plot_learning_curves",
    "read_metrics",
    "train",
]
