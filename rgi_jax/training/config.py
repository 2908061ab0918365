"""The training config and its presets."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.geometry import LinearArray
from rgi_jax.measurement import MAX_CHANNELS, MIN_CHANNELS
from rgi_jax.network import NetworkConfig
from rgi_jax.network.config import LEGACY_DEFAULT
from rgi_jax.simulation import HOME, Effects, RoomPrior

SHIPPED_WEIGHTS = "shipped"
MAX_MIXTURE_ROOMS = 2_000_000  # 40 GB of memory
REPORTING_FIELDS = ("log_every",)  # they do not change the weights, so a resumed run may differ

# A real device after preprocessing: its directivity remains, and its response is nearly flat.
PREPROCESSED_EFFECTS = Effects(
    low_edge_hz=(20.0, 50.0),
    high_edge_hz=(15_000.0, 24_000.0),
    resonance_db=(-2.0, 2.0),
    rear_loss_db=(0.0, 28.0),
    gain_db=(-1.0, 1.0),
    inverted=0.0,
    snr_db=(40.0, 70.0),
)
FURNISHED_EFFECTS = replace(PREPROCESSED_EFFECTS, furniture=(0.3, 1.3), wall_loss_db=(0.0, 7.0))
HOME_EFFECTS = replace(
    PREPROCESSED_EFFECTS,
    **{name: getattr(HOME.effects, name) for name in ("interior", "pieces", "rear_delay")},
    rear_loss_db=(8.0, 28.0),
    wall_treble_db=(0.0, 1.2),
    speed_error=(-1.5, 1.5),
    diffuse=(0.25, 1.4),
    scattering=(0.05, 0.6),
)
# A line array cannot distinguish floor from ceiling, so the nearer one is labelled the floor.
HOME_PRIOR = replace(
    HOME.prior,
    back=(0.02, 0.6),
    side=(1.0, 4.8),
    front=(2.5, 6.5),
    absorption=(0.02, 0.25),
    microphone_height=(0.5, 1.6),
    floor_nearer=True,
)
WIDE_PRIOR = RoomPrior(
    back=(0.2, 2.5),
    side=(1.0, 5.0),
    front=(2.0, 9.0),
    height=(2.2, 5.0),
    tilt_deg=6.0,
    yaw_deg=25.0,
    microphone_z=(-0.3, 0.7),
    array_length=1.1,
)


def _check_counts(config: object, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None and value < 1:
            raise InputError(f"{name} must be at least 1, not {value}.")


@dataclass(frozen=True)
class FreshConfig:
    """Online simulation: rooms that are simulated on the device during training.

    Attributes:
        channels: The number of elements of a uniform array.
        spacing: Their spacing, in metres.
        positions: Each element's position along the array in metres, instead of a uniform array.
        varied_arrays: The fraction of rooms with a random array of at most as many elements.
        lived_in: The fraction of rooms with `lived_in_prior` and `lived_in_effects`. `wide`,
            `device` and `furnished` are fractions of the other rooms.
        lived_in_prior: Living rooms with a soundbar under a television.
        lived_in_effects: Furniture, a diffuse field and a preprocessed device.
        prior: The distribution of the other rooms.
        wide: The fraction of rooms from `wide_prior` instead of `prior`.
        wide_prior: Larger, rotated rooms, with the microphone above or below the array.
        device: The fraction of rooms with `device_effects`.
        device_effects: A preprocessed device in an empty room.
        furnished: The fraction of rooms with `furnished_effects`. The remainder is ideal.
        furnished_effects: The same device in a furnished room.
        narrowband: The fraction of rooms with a reduced bandwidth.
        order: The maximum reflection order.
        group: The number of rooms that share an array and an effects type in one vectorized call.
        pool: The number of rooms simulated at a time; a multiple of the batch size.
        reuse: The number of epochs over a pool before it is replaced.
        validation_rooms: The number of validation rooms.
    """

    channels: int = 13
    spacing: float = 0.06
    positions: tuple[float, ...] = ()
    varied_arrays: float = 0.35
    lived_in: float = field(default=0.5, metadata={LEGACY_DEFAULT: 0.0})
    lived_in_prior: RoomPrior = HOME_PRIOR
    lived_in_effects: Effects = HOME_EFFECTS
    prior: RoomPrior = RoomPrior()  # noqa: RUF009  # it is frozen
    wide: float = 0.25
    wide_prior: RoomPrior = WIDE_PRIOR
    device: float = 0.35
    device_effects: Effects = PREPROCESSED_EFFECTS
    furnished: float = 0.3
    furnished_effects: Effects = FURNISHED_EFFECTS
    narrowband: float = 0.3
    order: int = 5
    group: int = 32
    pool: int = 4096
    reuse: int = 4
    validation_rooms: int = 2048

    def __post_init__(self) -> None:
        names = ("varied_arrays", "lived_in", "wide", "device", "furnished", "narrowband")
        fractions = {name: getattr(self, name) for name in names}
        fractions["device + furnished"] = self.device + self.furnished
        for name, fraction in fractions.items():
            if not 0 <= fraction <= 1:
                raise InputError(f"{name} must be between 0 and 1, not {fraction}.")
        _check_counts(self, "order", "group", "pool", "reuse", "validation_rooms")
        channel_count = len(self.positions) or self.channels
        if not MIN_CHANNELS <= channel_count <= MAX_CHANNELS:
            raise InputError(
                f"channels or positions must give {MIN_CHANNELS} to {MAX_CHANNELS} elements, "
                f"not {channel_count}."
            )
        if not (np.diff(self.array.positions) > 0).all():
            raise InputError(
                f"positions must increase and spacing must be positive, not {self.positions} "
                f"and {self.spacing}."
            )

    @property
    def array(self) -> LinearArray:
        if self.positions:
            return LinearArray(np.array(self.positions))
        return LinearArray.uniform(self.channels, self.spacing)


@dataclass(frozen=True)
class MeasuredConfig:
    """Measurements with ground truth.

    Attributes:
        folder: The directory of measurements, each with its walls in a .json file of the same name.
        spacing: The element spacing in metres, if neither of those files has element positions.
        validation_share: The fraction that is held out for validation.
    """

    folder: str = ""
    spacing: float | None = None
    validation_share: float = 0.2

    def __post_init__(self) -> None:
        if not 0 < self.validation_share < 1:
            raise InputError(
                f"validation_share must be between 0 and 1, not {self.validation_share}."
            )


@dataclass(frozen=True)
class MixtureConfig:
    """The rooms and the chains of the cost-volume network.

    Attributes:
        elements: A file of element positions, to train for that array instead of random ones.
        rooms: The number of training rooms, each with three positions and 20 kB.
        validation_rooms: The number of further rooms for validation.
        shard_size: The number of rooms that are simulated and cached together.
        chains: The number of hypotheses that each room is estimated with.
        temperatures: The sampling temperature of each iteration.
        fused_every: Every this many steps, half as many rooms are seen from three positions
            instead of one; 0 for never.
        teacher_forcing: The greatest probability that a chain is steered to the truth at first.
    """

    elements: str = ""
    rooms: int = 100_000
    validation_rooms: int = 640
    shard_size: int = 32
    chains: int = 4
    temperatures: tuple[float, ...] = (1.0, 0.9, 0.6, 0.25, 0.0)
    fused_every: int = 2
    teacher_forcing: float = 0.5

    def __post_init__(self) -> None:
        _check_counts(self, "rooms", "validation_rooms", "shard_size", "chains")
        if self.rooms > MAX_MIXTURE_ROOMS:
            raise InputError(f"rooms must be at most {MAX_MIXTURE_ROOMS}, not {self.rooms}.")
        if not self.temperatures or not all(0 <= value <= 2 for value in self.temperatures):
            raise InputError(f"temperatures needs values from 0 to 2, not {self.temperatures}.")
        if self.fused_every < 0 or not 0 <= self.teacher_forcing <= 1:
            raise InputError(
                "fused_every must not be negative and teacher_forcing must be from 0 to 1, not "
                f"{self.fused_every} and {self.teacher_forcing}."
            )


@dataclass(frozen=True)
class TrainConfig:
    """A training run; the defaults are the `compact` preset.

    Attributes:
        source: The data source: online simulation, a TFDS data set, that set's rooms rendered on
            the device, measurements, or the mixture. The cost-volume network takes a data set,
            measurements or the mixture, and the others any but the mixture.
        dataset: The data set's config name, for the dataset and rendered sources.
        initial: The initial weights and their architecture: "shipped" or a checkpoint.
        steps: The maximum number of optimiser steps.
        batch_size: The number of rooms per step, over all devices and hosts.
        learning_rate: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay, applied to the kernels.
        warmup_steps: The number of steps of linear warm-up.
        decay: Decay the learning rate linearly to zero at the last step.
        clip_norm: The maximum global gradient norm, or None for no clipping.
        mirror: Exchange left and right in half of the rooms.
        validate_every: The number of steps between validations, each of which saves a checkpoint.
        patience: Stop after this many validations without a lower E_d; None disables this.
        log_every: The number of steps between progress lines.
        seed: The seed of the initial weights, the rooms and their order.
    """

    network: NetworkConfig = NetworkConfig()  # noqa: RUF009  # it is frozen
    source: Literal["fresh", "dataset", "rendered", "measured", "mixture"] = "fresh"
    mixture: MixtureConfig = MixtureConfig()
    fresh: FreshConfig = FreshConfig()
    dataset: str = "paper"
    measured: MeasuredConfig = MeasuredConfig()
    initial: str | None = None
    steps: int = 16_000
    batch_size: int = 64
    learning_rate: float = 3e-3
    weight_decay: float = 0.03
    warmup_steps: int = 100
    decay: bool = True
    clip_norm: float | None = 1.0
    mirror: bool = True
    validate_every: int = 1024
    patience: int | None = None
    log_every: int = 128
    seed: int = 0

    def __post_init__(self) -> None:
        _check_counts(self, "steps", "batch_size", "validate_every", "patience", "log_every")
        for name in ("learning_rate", "weight_decay", "warmup_steps"):
            if not 0 <= (value := getattr(self, name)) < np.inf:
                raise InputError(f"{name} must be finite and not negative, not {value}.")
        if self.clip_norm is not None and not 0 < self.clip_norm < np.inf:
            raise InputError(f"clip_norm must be finite and positive, not {self.clip_norm}.")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"seed must be from 0 to {2**31 - 1}, not {self.seed}.")

    def to_record(self) -> dict[str, Any]:
        """Return the config as JSON data, as a checkpoint stores it."""
        return json.loads(json.dumps(asdict(self)))


def restrict_record(record: dict[str, Any], template: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with only the fields that `template` has, recursively."""
    return {
        name: restrict_record(value, template[name]) if isinstance(value, dict) else value
        for name, value in record.items()
        if name in template
    }


def list_differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """Return a message for each field that both records have with different values."""
    messages = []
    for name in sorted((old.keys() & new.keys()) - set(REPORTING_FIELDS)):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            messages += list_differences(before, after, f"{prefix}{name}.")
        elif before != after:
            messages.append(f"{prefix}{name} was {before} and is now {after}")
    return messages


PRESETS = {
    "cost-volume": TrainConfig(
        network=NetworkConfig(architecture="cost-volume"),
        source="mixture",
        steps=24_000,
        batch_size=80,
        warmup_steps=150,
        validate_every=1000,
        log_every=50,
    ),
    "compact": TrainConfig(),
    "paper": TrainConfig(
        network=NetworkConfig(
            architecture="paper",
            channels=(16, 32, 64, 64),
            gru_width=128,
            dense_width=256,
            conv_dropout=0.1,
            dropout=0.1,
        ),
        source="dataset",
        fresh=FreshConfig(lived_in=0, pool=50, reuse=1, validation_rooms=500),
        steps=200_000,
        batch_size=50,
        learning_rate=5e-4,
        weight_decay=1e-2,
        warmup_steps=0,
        decay=False,
        clip_norm=None,
        mirror=False,
        validate_every=1000,  # an epoch
        patience=10,
        log_every=10,
    ),
    "pooled": TrainConfig(
        network=NetworkConfig(architecture="paper", channels=(12, 24, 48), map_pool=(8, 3)),
        fresh=FreshConfig(lived_in=0, pool=1024, validation_rooms=512),
        steps=5000,
        batch_size=32,
        learning_rate=2e-3,
        validate_every=512,
        log_every=32,
    ),
    "smoke": TrainConfig(
        network=NetworkConfig(channels=(16, 48), gru_width=32, dense_width=48, peaks=32),
        source="dataset",
        dataset="smoke",
        fresh=FreshConfig(lived_in=0, wide=0, device=0, furnished=0, pool=512, validation_rooms=64),
        steps=200,
        batch_size=16,
        learning_rate=6e-3,
        warmup_steps=10,
        validate_every=50,
        log_every=10,
    ),
    "finetune": TrainConfig(
        source="measured",
        initial=SHIPPED_WEIGHTS,
        steps=400,
        batch_size=32,
        learning_rate=5e-4,
        warmup_steps=20,
        validate_every=25,
        patience=6,
        log_every=25,
    ),
}
