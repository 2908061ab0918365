"""The architecture's config. A checkpoint stores it, so loading needs only a path."""

import math
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rgi_jax.errors import InputError

Config = TypeVar("Config")

SIZE_FIELDS = (
    "channels",
    "gru_width",
    "dense_width",
    "peaks",
    "map_pool",
    "block_pool",
    "first_pool",
    "token_width",
    "encoder_layers",
)
# The key in a field's metadata for its value in runs that predate the field.
LEGACY_DEFAULT = "legacy_default"


def fill_legacy_defaults(config: Config, record: dict[str, Any]) -> Config:
    """Return `config` with each field that `record` lacks set to its legacy default."""
    changes = {}
    for config_field in fields(config):  # type: ignore[arg-type]
        value = getattr(config, config_field.name)
        if config_field.name not in record:
            changes[config_field.name] = config_field.metadata.get(
                LEGACY_DEFAULT, config_field.default
            )
        elif is_dataclass(value) and isinstance(record[config_field.name], dict):
            changes[config_field.name] = fill_legacy_defaults(value, record[config_field.name])
    return replace(config, **changes)  # type: ignore[type-var]


def _convert_lists_to_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """Replace list values with tuples, because a module's config must be hashable."""
    return {key: tuple(item) if isinstance(item, list) else item for key, item in values.items()}


@dataclass(frozen=True)
class NetworkConfig:
    """The architecture and its sizes; the defaults are the `compact` preset's.

    Attributes:
        architecture: "paper" regresses twelve coordinates from the whole Radon map. "peaks"
            extracts peaks and scores each as the reflection from each wall. "cost-volume" takes
            any array and room, and has only the last two fields.
        channels: The number of channels of each convolution block.
        gru_width: The state size per direction in each of the two GRU layers.
        dense_width: The size of the hidden dense layer after the GRU.
        peaks: The number of peaks that "peaks" extracts.
        revision: The revision of "peaks". 1 uses a Radon map and first-order reflections; 2 uses
            beam power and some second-order reflections too.
        map_pool: The (range, angle) max-pooling window of "paper" before its first block.
        block_pool: The (range, angle) max-pooling window of "paper" in each block.
        first_pool: The window of the first block, if it differs from `block_pool`.
        treble_hz: The stopband edge of the low-pass filter of "paper", or None for no filter.
        conv_dropout: The dropout rate in the convolution blocks.
        dropout: The dropout rate around the hidden dense layer.
        bfloat16: Run the layers in bfloat16. Weights, maps, geometry and loss stay in float32.
        token_width: The width of the cost-volume network's tokens; a multiple of 4.
        encoder_layers: The number of attention layers that embed its peaks.
    """

    architecture: Literal["peaks", "paper", "cost-volume"] = "peaks"
    channels: tuple[int, ...] = (32, 128)
    gru_width: int = 96
    dense_width: int = 128
    peaks: int = 48
    revision: Literal[1, 2] = field(default=2, metadata={LEGACY_DEFAULT: 1})
    map_pool: tuple[int, int] = (1, 1)
    block_pool: tuple[int, int] = (2, 2)
    first_pool: tuple[int, int] | None = None
    treble_hz: float | None = None
    conv_dropout: float = 0.0
    dropout: float = 0.0
    bfloat16: bool = False
    token_width: int = 96
    encoder_layers: int = 4

    def __post_init__(self) -> None:
        for name, value in _convert_lists_to_tuples(vars(self)).items():
            object.__setattr__(self, name, value)
        if self.architecture not in ("peaks", "paper", "cost-volume"):
            raise InputError(
                f"architecture must be cost-volume, peaks or paper, not {self.architecture!r}."
            )
        for name in SIZE_FIELDS:
            value = getattr(self, name)
            if value is not None and min(np.ravel(value), default=0) < 1:
                raise InputError(f"{name} needs sizes of at least 1, not {value}.")
        if self.token_width % 4:
            raise InputError(f"token_width must be a multiple of 4, not {self.token_width}.")
        if self.treble_hz is not None and not 0 < self.treble_hz < math.inf:
            raise InputError(f"treble_hz must be positive, not {self.treble_hz}.")
        if not (0 <= self.conv_dropout < 1 and 0 <= self.dropout < 1):
            raise InputError(
                f"conv_dropout and dropout must be in [0, 1), not {self.conv_dropout} and "
                f"{self.dropout}."
            )

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "NetworkConfig":
        """Return the config that a checkpoint of any format version stores as `record`."""
        return fill_legacy_defaults(cls(**_convert_lists_to_tuples(record)), record)

    @property
    def pools(self) -> list[tuple[int, int]]:
        """The pooling window of each block."""
        return [self.first_pool or self.block_pool] + [self.block_pool] * (len(self.channels) - 1)

    @property
    def dtype(self) -> DTypeLike:
        return jnp.bfloat16 if self.bfloat16 else jnp.float32
