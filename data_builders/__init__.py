"""Data sets of simulated rooms, in TFDS's format and without TensorFlow."""

from data_builders.configs import CONFIGS, FORMAT_VERSION, DataConfig
from data_builders.preparation import prepare
from data_builders.rooms import build_room_set

__all__ = ["CONFIGS", "FORMAT_VERSION", "DataConfig", "build_room_set", "prepare"]
