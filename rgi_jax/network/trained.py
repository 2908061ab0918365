"""A network with its weights: loading and prediction."""

import math
import os
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.errors import FlaxError
from jaxtyping import Float

from rgi_jax._runtime.batches import map_in_chunks
from rgi_jax._runtime.rows import map_rows
from rgi_jax._runtime.tracers import is_concrete
from rgi_jax.errors import InputError
from rgi_jax.geometry import (
    SPEED_OF_SOUND,
    AnyArray,
    Array,
    LinearArray,
    Room,
    get_namespace,
)
from rgi_jax.geometry.rooms import make_enclosing_room
from rgi_jax.network import store
from rgi_jax.network.base import RoomNetwork, describe_module
from rgi_jax.network.config import NetworkConfig
from rgi_jax.network.cost_volume.distribution import RoomPosterior, compute_room_posterior
from rgi_jax.network.cost_volume.model import CostVolumeNetwork
from rgi_jax.network.crnn import Crnn
from rgi_jax.network.legacy.peak_crnn import PeakCrnn
from rgi_jax.network.maps import EXCERPT_SECONDS, Rate, compute_max_bandwidth, resample
from rgi_jax.signal.observation import Observation
from rgi_jax.signal.traced import build_observer

CPU_CHUNK_SIZE = 8  # rooms per compiled call, which bounds the memory of a large batch


def build_network(config: NetworkConfig) -> Crnn | PeakCrnn | CostVolumeNetwork:
    """Construct a built-in architecture.

    Args:
        config: The architecture and its sizes.

    Returns:
        The Flax module, without weights.
    """
    if config.architecture == "cost-volume":
        return CostVolumeNetwork(config)
    return Crnn(config) if config.architecture == "paper" else PeakCrnn(config)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Network:
    """A Flax module and the variables that `model.apply` takes, which are its pytree leaves."""

    model: Any
    variables: Any

    @property
    def is_cost_volume(self) -> bool:
        """Whether the module is a `CostVolumeNetwork`, rather than a `RoomNetwork`."""
        return isinstance(self.model, CostVolumeNetwork)

    def predict(
        self,
        rirs: Float[Array, "*batch channels samples"],
        fs: Rate,
        array: LinearArray,
        speed_of_sound: Rate = SPEED_OF_SOUND,
    ) -> Room:
        """Estimate rooms from impulse responses. Any argument may be traced.

        Args:
            rirs: Responses of any length, with positive pulses and the emission at sample 0.
            fs: The sample rate, in hertz.
            array: Any line array.
            speed_of_sound: In metres per second.

        Returns:
            Convex rooms that contain their microphone, as NumPy arrays if `rirs` is one. Traced
            responses that are silent give NaN.

        Raises:
            InputError: If `rirs` is silent, is not finite or does not match `array`; if `fs` or
                `speed_of_sound` is not positive; or if the weights are unusable.
        """
        if self.is_cost_volume:
            raise InputError(
                "a cost-volume network reads preprocessed peaks, so it has no predict. Use "
                "predict_posterior, or pass it to rgi.infer as checkpoint."
            )
        rows, x = _prepare_inputs(self.model, rirs, fs, array, speed_of_sound)
        try:
            rooms = map_in_chunks(
                _predict_rooms,
                rows,
                (x, self.variables),
                (self.model,),
                cpu_chunk_size=CPU_CHUNK_SIZE,
            )
        except FlaxError as error:
            raise InputError(
                f"the checkpoint's weights do not fit its {type(self.model).__name__} module "
                f"({store.summarize_error(error)})."
            ) from error
        if is_concrete(rooms):
            if not all(np.isfinite(field).all() for field in rooms):
                raise InputError("the network's output is not finite: the checkpoint is unusable.")
            if get_namespace(rirs) is np:
                rooms = Room(*(np.asarray(field, float) for field in rooms))
        return Room(*(field.reshape(*rirs.shape[:-2], field.shape[-1]) for field in rooms))

    def predict_posterior(
        self,
        rirs: Float[Array, "*batch positions channels samples"],
        fs: float,
        array: AnyArray,
        speed_of_sound: float = SPEED_OF_SOUND,
    ) -> RoomPosterior:
        """Return the cost-volume network's distribution over rooms, under any JAX transformation.

        Args:
            rirs: Responses as for `fuse`. A position that `fuse` would reject is ignored, and with
                no other the posterior is broad. Only these and the weights may be traced.
            fs: The sample rate, in hertz.
            array: Any array.
            speed_of_sound: In metres per second.

        Returns:
            A pytree with `sample(key, count)` and `log_prob(rooms)`, and the batch axes of `rirs`.

        Raises:
            InputError: If this is another kind of network, or `rirs` does not match `array`.
        """
        if not self.is_cost_volume:
            raise InputError(
                f"a {type(self.model).__name__} gives one room, by predict, and no posterior. "
                'Use load_network("cost-volume").'
            )
        if rirs.ndim < 3 or not rirs.size:
            raise InputError(
                f"rirs must be shaped (..., positions, channels, samples), not {rirs.shape}."
            )
        rows = rirs.reshape(-1, *rirs.shape[-3:])
        observe = build_observer(fs, array, None, speed_of_sound, True)
        posteriors = _predict_posteriors(self.variables, *observe(rows), self.model)
        return jax.tree.map(lambda leaf: leaf.reshape(rirs.shape[:-3] + leaf.shape[1:]), posteriors)

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.variables,), self.model

    @classmethod
    def tree_unflatten(cls, model: Any, children: tuple[Any]) -> "Network":
        return cls(model, *children)


@partial(jax.jit, static_argnames="model")
def _predict_posteriors(
    variables: Any, observations: Observation, azimuths: Array, model: CostVolumeNetwork
) -> RoomPosterior:
    return map_rows(partial(compute_room_posterior, variables, model=model), observations, azimuths)


def measurement_features(
    model: RoomNetwork,
    rirs: Float[Array, "*batch channels samples"],
    fs: Rate,
    array: LinearArray,
    speed_of_sound: Rate = SPEED_OF_SOUND,
) -> Any:
    """Return the features that `predict` computes, with the batch axes flattened to one."""
    rows, x = _prepare_inputs(model, rirs, fs, array, speed_of_sound)
    return map_in_chunks(_compute_features, rows, (x,), (model,), cpu_chunk_size=CPU_CHUNK_SIZE)


def _prepare_inputs(
    model: RoomNetwork, rirs: Array, fs: Rate, array: LinearArray, speed_of_sound: Rate
) -> tuple[Float[Array, "rooms channels samples"], Float[Array, "channels"]]:
    """Validate, resample and normalize, so that only a new channel count causes recompilation."""
    if not isinstance(array, LinearArray):
        raise InputError(
            f"array is a {type(array).__name__}, but a network needs a line array, such as "
            "rgi.LinearArray.uniform(13, 0.06)."
        )
    if rirs.ndim < 2 or rirs.shape[-2] != array.channels or not rirs.size:
        raise InputError(
            f"responses of shape {rirs.shape} do not fit an array of {array.channels} elements: "
            "pass (..., channels, samples)."
        )
    if any(is_concrete(value) and not 0 < value < np.inf for value in (fs, speed_of_sound)):
        raise InputError(f"fs and speed_of_sound must be positive, not {fs} and {speed_of_sound}.")
    rows = rirs.reshape(math.prod(rirs.shape[:-2]), *rirs.shape[-2:])
    # Scaling the sample rate by the speed ratio keeps the map's range grid fixed.
    rows = resample(rows, fs * SPEED_OF_SOUND / speed_of_sound, model.rate)
    peaks = get_namespace(rows).abs(rows).max(axis=(1, 2), keepdims=True)
    if is_concrete(peaks) and not ((peaks > 0) & (peaks < np.inf)).all():
        raise InputError(
            f"the first {EXCERPT_SECONDS} s of rirs are silence or have non-finite samples."
        )
    return (rows / peaks).astype(np.float32), array.x.astype(np.float32)


def _compute_features(rirs: jax.Array, x: jax.Array, model: RoomNetwork) -> Any:
    return model.features(rirs, model.rate, LinearArray(x), compute_max_bandwidth(x))


def _predict_rooms(rirs: jax.Array, x: jax.Array, variables: Any, model: RoomNetwork) -> Room:
    rooms = make_enclosing_room(
        model.rooms(model.apply(variables, _compute_features(rirs, x, model), train=False))
    )
    nan_if_invalid = 0 * jax.lax.stop_gradient(rirs).sum(axis=(1, 2))[:, None]
    return Room(*(field + nan_if_invalid for field in rooms))


def check_model(model: object) -> None:
    """Raise `InputError` unless `model` is None or a hashable `RoomNetwork`."""
    if not isinstance(model, RoomNetwork | None):
        raise InputError(
            f"model must be an instance of a RoomNetwork subclass, not {type(model).__name__}."
        )
    try:
        hash(model)
    except TypeError:
        raise InputError(
            f"the fields of model {type(model).__name__} must be hashable: use tuples, not lists."
        ) from None


def load_network(
    checkpoint: str | os.PathLike | Network | None = None, model: RoomNetwork | None = None
) -> Network:
    """Load a network with its weights. The result is cached.

    Args:
        checkpoint: None for the default network, "paper" or "cost-volume" for another
            packaged one, or the path of a checkpoint or a work directory (its best step).
            A `Network` is returned unchanged.
        model: The module that was passed to `train`, if any, because a checkpoint holds no code.

    Returns:
        The module and its variables.

    Raises:
        InputError: If `checkpoint` is missing, damaged, of a newer format or of another `model`.
    """
    if isinstance(checkpoint, Network):
        return checkpoint
    check_model(model)
    path = store.find_checkpoint(store.SHIPPED["shipped"] if checkpoint is None else checkpoint)
    try:
        modified_ns = (path / store.DESCRIPTION).stat().st_mtime_ns
    except OSError as error:
        raise store.make_damaged_error(path, error) from error
    return _load_checkpoint(path.resolve(), modified_ns, model)


@lru_cache(maxsize=4)
def _load_checkpoint(checkpoint: Path, modified_ns: int, model: RoomNetwork | None) -> Network:
    """Load `checkpoint`. `modified_ns` invalidates the cache entry when it is overwritten."""
    description = store.read_description(checkpoint)
    if (stored_model := description.get("model")) and (
        model is None or describe_module(model) != stored_model
    ):
        raise InputError(
            f"{checkpoint} holds the weights of a custom module, {stored_model}. In Python, "
            "load it with load_network(path, model=...), and pass the result as the checkpoint."
        )
    try:
        module = model or build_network(NetworkConfig.from_record(description["config"]["network"]))
    except (KeyError, TypeError) as error:
        raise store.make_damaged_error(checkpoint, error) from error
    # Packaged weights can be stored in half precision, to keep the package small.
    variables = jax.tree.map(
        lambda leaf: leaf.astype(np.promote_types(leaf.dtype, np.float32)),
        store.read_tree(checkpoint, "variables"),
    )
    return Network(module, jax.device_put(variables))
