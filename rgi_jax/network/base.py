"""The interface that training and prediction use, and the built-in networks' shared layers."""

from dataclasses import fields
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Float

from rgi_jax.geometry import Array, LinearArray, Room
from rgi_jax.network.config import NetworkConfig
from rgi_jax.network.loss import coordinate_loss, room_coordinates, room_from_coordinates
from rgi_jax.network.maps import BANDWIDTH, Rate, compute_paper_map
from rgi_jax.signal.radon import RANGES

NORM_MOMENTUM = 0.9  # with Flax's 0.99 the running statistics lag in a short run


class RoomNetwork(nn.Module):
    """A Flax module that estimates rooms. Subclass it and define `__call__(features, train=False)`.

    Impulse responses pass through `features`, `__call__` and `rooms`; only `__call__` has weights.
    The defaults are the paper's Radon map, its twelve output coordinates and its loss.

    Attributes:
        rate: The sample rate at which training and `Network.predict` call `features`, in hertz.
        duration: The length of the responses that training simulates, in seconds.
        reach: The maximum path length that the features cover, in metres.
    """

    rate: ClassVar[int] = 48_000
    duration: ClassVar[float] = 0.048
    reach: ClassVar[float] = float(RANGES[-1])

    @nn.nowrap
    def features(
        self,
        rirs: Float[Array, "batch channels samples"],
        fs: Rate,
        array: LinearArray,
        bandwidth: float | Float[Array, "..."] = BANDWIDTH,
    ) -> Any:
        """Compute the network's input.

        Args:
            rirs: Impulse responses of any length and scale.
            fs: The sample rate, in hertz.
            array: The element positions.
            bandwidth: The highest frequency that suits the aperture, in hertz. It may be ignored.

        Returns:
            A pytree of arrays with a leading batch axis, whose shapes do not depend on `samples`.
        """
        return compute_paper_map(rirs, fs, array)

    @nn.nowrap
    def mirrored(self, features: Any) -> Any:
        """Return `features` for the same rooms with left and right exchanged.

        A class that overrides `features` but not this method is trained without mirroring.
        """
        return features[..., ::-1]

    @nn.nowrap
    def loss(self, outputs: Any, truth: Room) -> Float[jax.Array, "batch"]:
        """Return the loss of each room, given the `outputs` of `__call__` and the `truth`."""
        return jnp.asarray(coordinate_loss(outputs, room_coordinates(truth)))

    @nn.nowrap
    def rooms(self, outputs: Any) -> Room:
        """Decode the `outputs` of `__call__` into a batch of rooms."""
        return room_from_coordinates(outputs)


class ConfiguredNetwork(RoomNetwork):
    """A built-in architecture, which the `NetworkConfig` in a checkpoint fully specifies."""

    config: NetworkConfig

    @nn.nowrap
    def apply_activation(self, convolved: jax.Array, train: bool) -> jax.Array:
        """Apply batch normalisation, ReLU and dropout to a convolution's output."""
        norm = nn.BatchNorm(not train, momentum=NORM_MOMENTUM, dtype=self.config.dtype)
        return nn.Dropout(self.config.conv_dropout)(nn.relu(norm(convolved)), not train)

    @nn.nowrap
    def apply_head(self, hidden: jax.Array, outputs: int, train: bool) -> jax.Array:
        """Apply dropout, a dense layer with ReLU, dropout and a linear layer, in float32."""
        dropout = nn.Dropout(self.config.dropout, deterministic=not train)
        hidden = nn.Dense(self.config.dense_width)(dropout(hidden))
        output_layer = nn.Dense(outputs, kernel_init=nn.initializers.zeros, precision="highest")
        return output_layer(dropout(nn.relu(hidden)))


def can_mirror(model: RoomNetwork) -> bool:
    """Return whether no subclass overrides `features` after the one that defines `mirrored`."""
    defined = (vars(cls).keys() & {"features", "mirrored"} for cls in type(model).__mro__)
    return "mirrored" in next(filter(None, defined))


def describe_module(value: Any) -> Any:
    """Return a module's class name and field values as JSON data, to identify a checkpoint's.

    The description is only compared; nothing is imported or constructed from it.
    """
    if isinstance(value, nn.Module):
        names = [field.name for field in fields(value) if field.name not in ("parent", "name")]
        return {"class": type(value).__name__} | {
            n: describe_module(getattr(value, n)) for n in names
        }
    if isinstance(value, NetworkConfig):
        return {name: describe_module(item) for name, item in vars(value).items()}
    if isinstance(value, tuple | list):
        return [describe_module(item) for item in value]
    if isinstance(value, bool | int | float | str | None):
        return value
    return getattr(value, "__name__", type(value).__name__)
