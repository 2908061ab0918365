"""The networks, their losses and the shipped weights. See docs/model-card.md."""

from rgi_jax.network.base import RoomNetwork
from rgi_jax.network.config import NetworkConfig
from rgi_jax.network.crnn import Crnn
from rgi_jax.network.legacy.peak_crnn import PeakCrnn
from rgi_jax.network.loss import coordinate_loss, room_coordinates, room_from_coordinates
from rgi_jax.network.trained import Network, build_network, load_network

__all__ = [
    "Crnn",
    "Network",
    "NetworkConfig",
    "PeakCrnn",
    "RoomNetwork",
    "build_network",
    "coordinate_loss",
    "load_network",
    "room_coordinates",
    "room_from_coordinates",
]
