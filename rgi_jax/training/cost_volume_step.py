"""Initialisation, one optimiser step and one validation step of the cost-volume network."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Float

from rgi_jax._runtime.batches import is_accelerator_backend
from rgi_jax._runtime.rows import map_rows
from rgi_jax.geometry import Array
from rgi_jax.network.cost_volume.loss import compute_loss
from rgi_jax.network.cost_volume.model import CostVolumeNetwork, create_steps
from rgi_jax.training import devices
from rgi_jax.training.augmentation import augment_example
from rgi_jax.training.config import TrainConfig
from rgi_jax.training.examples import Example
from rgi_jax.training.pool import Batch
from rgi_jax.training.step import TrainState

UNREFINED_FRACTION = 0.06  # of the examples, so that the network also works without the refiner
FORCING_STEPS = 1000  # over which teacher forcing falls to zero
MIN_MATRIX_SIZE = 32  # smaller weights are inputs, outputs or gains, which Muon does not suit


def build_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """Return Muon for the hidden matrices and Adam for the rest, at a learning rate of 1."""

    def get_dimensions(parameter: Array) -> optax.contrib.MuonDimensionNumbers | None:
        if parameter.ndim < 2 or min(parameter.shape[-2:]) < MIN_MATRIX_SIZE:
            return None
        return optax.contrib.MuonDimensionNumbers(parameter.ndim - 2, parameter.ndim - 1)

    muon = optax.contrib.muon(
        1.0,
        weight_decay=config.weight_decay,
        adam_b2=0.98,
        muon_weight_dimension_numbers=partial(jax.tree.map, get_dimensions),
        consistent_rms=0.2,
    )
    return optax.chain(optax.clip_by_global_norm(config.clip_norm or np.inf), muon)


def initialize_state(
    config: TrainConfig, model: CostVolumeNetwork, batch: Batch, variables: Any = None
) -> TrainState:
    """Return the state at step 0, with random `variables` if None. Only `batch`'s shapes matter."""
    if variables is None:
        example = jax.tree.map(lambda leaf: jnp.ones(leaf.shape[1:], leaf.dtype), batch.examples)
        arguments, _ = _prepare_inputs(config, 1, jnp.int32(0), example, example, 0.0)
        variables = model.init(jax.random.key(config.seed), *arguments)
    return TrainState(jnp.int32(0), variables, build_optimizer(config).init(variables["params"]))


def train_step(
    config: TrainConfig, model: CostVolumeNetwork, state: TrainState, batch: Batch, rate: ArrayLike
) -> tuple[TrainState, Float[jax.Array, ""]]:
    """Return the next state and the batch's mean loss."""
    params = state.variables["params"]
    forcing = config.mixture.teacher_forcing * jnp.maximum(1 - state.step / FORCING_STEPS, 0)

    def sum_gradients(params: Any, forcing: Array, batch: Batch) -> tuple[Array, Any]:
        def compute_row_loss(params: Any, *row: Any) -> Array:
            return _evaluate_example(config, model, batch.position_count, params, forcing, *row)[0]

        rows = _list_rows(batch)
        if is_accelerator_backend():
            totals = jax.value_and_grad(
                lambda weights: jax.vmap(partial(compute_row_loss, weights))(*rows).sum()
            )(params)
        else:
            # One room at a time keeps the activations in the cache, and bounds the memory.
            def add_row(totals: tuple, row: tuple) -> tuple[tuple, None]:
                return jax.tree.map(
                    jnp.add, totals, jax.value_and_grad(compute_row_loss)(params, *row)
                ), None

            totals, _ = jax.lax.scan(
                add_row, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)), rows
            )
        return jax.tree.map(lambda leaf: leaf[None], totals)

    totals = devices.map_over_shards(sum_gradients, params, forcing)(batch)
    loss, gradients = jax.tree.map(lambda leaf: leaf.sum(axis=0) / len(batch.seeds), totals)
    # One room in many thousands is degenerate, such as a source on a wall; skip its batch.
    is_finite = jnp.isfinite(optax.tree.norm(gradients))
    gradients = jax.tree.map(lambda leaf: jnp.where(is_finite, leaf, 0), gradients)
    updates, optimizer = build_optimizer(config).update(gradients, state.optimizer, params)
    params = jax.tree.map(lambda value, update: value + rate * update, params, updates)
    return TrainState(state.step + 1, {"params": params}, optimizer), loss


def compute_validation_metrics(
    config: TrainConfig, model: CostVolumeNetwork, variables: Any, batch: Batch
) -> dict[str, Array]:
    """Return each room's loss with its terms, E_d and E_theta, and its fractions of right walls."""

    def evaluate_rows(params: Any, batch: Batch) -> dict[str, Array]:
        evaluate = partial(_evaluate_example, config, model, batch.position_count, params, 0.0)
        losses, metrics = map_rows(evaluate, *_list_rows(batch))
        return metrics | {"loss": losses}

    return devices.map_over_shards(evaluate_rows, variables["params"])(batch)


def _list_rows(batch: Batch) -> tuple[Any, Example, Example]:
    """Return each row's seed, its example, and another room's."""
    return (
        batch.seeds,
        batch.examples,
        jax.tree.map(lambda leaf: jnp.roll(leaf, 1, axis=0), batch.examples),
    )


def _prepare_inputs(
    config: TrainConfig,
    position_count: int,
    seed: Array,
    example: Example,
    other: Example,
    forcing: Any,
) -> tuple:
    """Return the network's arguments for one example, and its targets."""
    example_key, step_key, chain_key = jax.random.split(jax.random.key(seed), 3)
    observations, constraints, targets = augment_example(
        example_key, example, other, position_count
    )
    chain_count, temperatures = (
        config.mixture.chains,
        np.array(config.mixture.temperatures, np.float32),
    )
    scales, forced, refined = jax.random.uniform(chain_key, (3, chain_count))
    steps = create_steps(
        step_key, temperatures[:, None] * (0.3 + 0.8 * scales), observations.setup.is_valid
    )
    steps = steps._replace(teacher_forcing=steps.teacher_forcing + forcing * forced)
    ranked_count = chain_count * min(len(temperatures), 2)
    return (
        observations,
        constraints,
        steps,
        ranked_count,
        targets.scene,
        refined[0] > UNREFINED_FRACTION,
    ), targets


def _evaluate_example(
    config: TrainConfig,
    model: CostVolumeNetwork,
    position_count: int,
    params: Any,
    forcing: Any,
    seed: Array,
    example: Example,
    other: Example,
) -> tuple[Array, dict[str, Array]]:
    arguments, targets = _prepare_inputs(config, position_count, seed, example, other, forcing)
    output: Any = model.apply({"params": params}, *arguments)
    return compute_loss(output, arguments[0], targets)
