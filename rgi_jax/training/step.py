"""One optimiser step and one validation step, as pure functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from rgi_jax.geometry import Room
from rgi_jax.metrics import room_errors
from rgi_jax.network.base import RoomNetwork, can_mirror
from rgi_jax.training.config import TrainConfig

ExtractExamples = Callable[[Any], tuple[Any, Room]]

MIRRORED_WALLS = np.array([0, 3, 2, 1, 4, 5])


class TrainState(NamedTuple):
    """The step count, Flax's parameters and batch statistics, and AdamW's moments."""

    step: Int[Array, ""]
    variables: dict[str, Any]
    optimizer: optax.OptState


def compute_learning_rate(config: TrainConfig, step: int) -> np.float32:
    """Return the learning rate at `step`, on the host so that schedules share a compiled step."""
    peak, warmup = config.learning_rate, config.warmup_steps
    knots = [0, warmup, max(config.steps, warmup + 1)]
    rates = [peak / (warmup + 1), peak, 0 if config.decay else peak]
    return np.float32(np.interp(step, knots, rates))


def build_optimizer(config: TrainConfig, rate: ArrayLike = 0.0) -> optax.GradientTransformation:
    """Return AdamW with the learning rate `rate`, after any gradient clipping."""
    kernel_mask = partial(jax.tree.map, lambda parameter: parameter.ndim > 1)
    # A schedule, because its step counter is part of the stored optimiser state.
    adamw = optax.adamw(lambda _: rate, weight_decay=config.weight_decay, mask=kernel_mask)
    if config.clip_norm is None:
        return adamw
    return optax.chain(optax.clip_by_global_norm(config.clip_norm), adamw)


def initialize_state(
    config: TrainConfig, model: RoomNetwork, features: Any, variables: Any = None
) -> TrainState:
    """Return the state at step 0, with random `variables` if None. `features` may be shapes."""
    if variables is None:
        dummy_features = jax.tree.map(
            lambda leaf: jnp.ones((1, *leaf.shape[1:]), leaf.dtype), features
        )
        variables = model.init(jax.random.key(config.seed), dummy_features, train=False)
    return TrainState(jnp.int32(0), variables, build_optimizer(config).init(variables["params"]))


def mirror_room(room: Room) -> Room:
    """Return `room` with left and right exchanged."""
    return Room(
        room.distances[..., MIRRORED_WALLS],
        -room.tilts[..., MIRRORED_WALLS[:4]],
        room.microphone * np.array([-1, 1, 1], "int8"),
        room.absorption[..., MIRRORED_WALLS],
    )


def train_step(
    config: TrainConfig,
    model: RoomNetwork,
    extract_examples: ExtractExamples,
    state: TrainState,
    batch: Any,
    rate: ArrayLike,
) -> tuple[TrainState, Float[Array, ""]]:
    """Return the next state and the mean loss. Under `jit`, batch statistics span all devices."""
    key = jax.random.fold_in(jax.random.key(config.seed), state.step)
    mirror_key, dropout_key = jax.random.split(key)
    features, rooms = extract_examples(batch)
    if config.mirror and can_mirror(model):
        flip = jax.random.bernoulli(mirror_key, shape=(len(rooms.tilts),))
        features, rooms = jax.tree.map(
            lambda flipped, original: jax.vmap(jnp.where)(flip, flipped, original),
            (model.mirrored(features), mirror_room(rooms)),
            (features, rooms),
        )

    def compute_loss(params: Any) -> tuple[Float[Array, ""], Any]:
        outputs, statistics = model.apply(
            state.variables | {"params": params},
            features,
            train=True,
            rngs={"dropout": dropout_key},
            mutable="batch_stats",
        )
        return model.loss(outputs, rooms).mean(), statistics

    params = state.variables["params"]
    (loss, statistics), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
    updates, optimizer = build_optimizer(config, rate).update(gradients, state.optimizer, params)
    variables = state.variables | {"params": optax.apply_updates(params, updates), **statistics}
    return TrainState(state.step + 1, variables, optimizer), loss


def compute_validation_metrics(
    model: RoomNetwork, extract_examples: ExtractExamples, variables: Any, batch: Any
) -> dict[str, Float[Array | np.ndarray, "batch"]]:
    """Return each room's loss, E_d and E_theta."""
    features, rooms = extract_examples(batch)
    outputs = model.apply(variables, features, train=False)
    distance, angle_deg = room_errors(model.rooms(outputs), rooms)
    return {"loss": model.loss(outputs, rooms), "error_cm": 100 * distance, "error_deg": angle_deg}
