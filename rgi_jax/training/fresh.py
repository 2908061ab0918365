"""The `fresh` source: online simulation on the device, without TFDS or pyroomacoustics."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, LinearArray, Room, compute_first_order_images
from rgi_jax.measurement import MIN_CHANNELS
from rgi_jax.network.base import RoomNetwork
from rgi_jax.network.maps import MAX_RESOLVED_APERTURE, MIN_BANDWIDTH, compute_max_bandwidth
from rgi_jax.simulation import Effects, RoomPrior, sample_rooms, simulate, simulate_recording
from rgi_jax.simulation.rendering import PAPER_CUTOFF_HZ, get_fast_fft_size
from rgi_jax.training import devices
from rgi_jax.training.config import FreshConfig, TrainConfig
from rgi_jax.training.source import iterate_padded_indices, iterate_shuffled_indices

PRIOR_CHECK_ROOMS = 32  # the sample size for validating a prior
HOME_MAX_ORDER = 3
CURVATURE_ERROR = 0.008  # per metre: the standard deviation for a 0.72 m array among furniture
MIN_APERTURE = 0.3  # metres
MAX_JITTER = 0.4  # the maximum displacement of inner elements, as a fraction of the spacing
TRAINING, VALIDATION = 1, 2  # streams of random keys


class FreshSource:
    """Simulates a pool of rooms and reuses it, because simulation costs more than a step."""

    def __init__(self, config: TrainConfig, model: RoomNetwork) -> None:
        if config.fresh.pool % config.batch_size:
            raise InputError(
                f"the pool of {config.fresh.pool} rooms must be a multiple of the batch size, "
                f"{config.batch_size}. Set --fresh.pool."
            )
        for prior in _get_active_priors(config.fresh).values():
            _check_prior(prior, model)
        self._config = config
        self._simulate = jax.jit(partial(_simulate_pool, config.fresh, model))
        self._take = jax.jit(_take_rows, out_shardings=devices.get_batch_sharding())
        self._validation_batches: list[tuple[Any, Bool[np.ndarray, "batch"]]] = []

    def iterate_training(self, first_step: int) -> Iterator[Any]:
        fresh, size = self._config.fresh, self._config.batch_size
        pool_index, pool = None, None
        index_batches = iterate_shuffled_indices(fresh.pool, size, self._config.seed, first_step)
        for step, rows in enumerate(index_batches, first_step):
            if pool_index != step * size // (fresh.pool * fresh.reuse):
                pool_index, pool = step * size // (fresh.pool * fresh.reuse), None
                # `pool` was reset first, so that only one pool is in memory.
                pool = self._generate_pool(TRAINING, pool_index)
            yield self._take(pool, devices.pad_batch(rows))

    def iterate_validation(self) -> Iterator[tuple[Any, Bool[np.ndarray, "batch"]]]:
        fresh = self._config.fresh
        if not self._validation_batches:
            for rows, is_valid in iterate_padded_indices(
                fresh.validation_rooms, self._config.batch_size
            ):
                pool_index, first = divmod(int(rows[0]), fresh.pool)
                if first == 0:
                    pool = self._generate_pool(VALIDATION, pool_index)
                indices = devices.pad_batch(first + np.arange(len(rows)))
                self._validation_batches.append((self._take(pool, indices), is_valid))
        return iter(self._validation_batches)

    def extract_examples(self, batch: Any) -> tuple[Any, Room]:
        return batch

    def _generate_pool(self, stream: int, pool_index: int) -> Any:
        return self._simulate(np.array([self._config.seed, stream, pool_index], np.uint32))


def _take_rows(pool: Any, rows: Array) -> Any:
    return jax.tree.map(lambda field: field[rows], pool)


def _simulate_pool(config: FreshConfig, model: RoomNetwork, seeds: Array) -> Any:
    """Simulate at least `config.pool` examples. A group's key does not depend on its device."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]), seeds[2])
    groups = jax.device_count() * -(-config.pool // (config.group * jax.device_count()))
    keys = jax.vmap(partial(jax.random.fold_in, key))(jnp.arange(groups))
    simulate_groups = partial(jax.lax.map, partial(simulate_group, config, model))
    pool = devices.map_over_shards(simulate_groups)(keys)
    return jax.tree.map(lambda field: jax.lax.collapse(field, 0, 2), pool)


def simulate_group(config: FreshConfig, model: RoomNetwork, key: PRNGKeyArray) -> tuple[Any, Room]:
    """Return the features and the ground truth of `config.group` random rooms."""
    array_key, effects_key, choice_key, *room_keys = jax.random.split(key, 5)
    is_wide, is_narrow, narrowing, kind = jax.random.uniform(choice_key, (4, config.group))
    priors = _get_active_priors(config)
    samples = [
        sample_rooms(key, config.group, priors[name])
        for key, name in zip(room_keys, ("prior", "wide"), strict=True)
        if name in priors
    ]
    choose = partial(jnp.where, is_wide[:, None] < config.wide)
    rooms = jax.tree.map(choose, samples[-1], samples[0])
    array, channel_mask = _draw_array(array_key, config)
    settings: dict[str, Any] = {
        "order": config.order,
        "duration": model.duration,
        "cutoff_hz": PAPER_CUTOFF_HZ,
    }

    def simulate_with(effects: Effects | None) -> tuple[Array, Room]:
        if effects is None:
            return simulate(rooms, model.rate, array, **settings), rooms
        return simulate_recording(effects_key, rooms, model.rate, array, effects, **settings), rooms

    def simulate_homes() -> tuple[Array, Room]:
        home_rooms = sample_rooms(room_keys[0], config.group, priors["lived_in"])
        # The diffuse field stands for the higher orders, at a lower cost.
        home_settings: dict[str, Any] = settings | {"order": min(config.order, HOME_MAX_ORDER)}
        effects = config.lived_in_effects
        rirs = simulate_recording(
            effects_key, home_rooms, model.rate, array, effects, **home_settings
        )
        return _add_latency_error(room_keys[1], rirs, model.rate, home_rooms), home_rooms

    other_fraction = 1 - config.lived_in
    kinds = [
        (other_fraction * config.device, partial(simulate_with, config.device_effects)),
        (other_fraction * config.furnished, partial(simulate_with, config.furnished_effects)),
        (other_fraction * (1 - config.device - config.furnished), partial(simulate_with, None)),
        (config.lived_in, simulate_homes),
    ]
    fractions, simulators = zip(*(entry for entry in kinds if entry[0] > 0), strict=True)
    rirs, rooms = jax.lax.switch((kind[0] >= np.cumsum(fractions)).sum(), simulators)
    max_bandwidth = compute_max_bandwidth(config.array.x)
    bandwidth_reduction = (
        (is_narrow < config.narrowband) * narrowing * (max_bandwidth - MIN_BANDWIDTH)
    )
    # One degenerate room must not end a long run.
    rirs = jnp.nan_to_num(rirs) * channel_mask[:, None]
    return model.features(rirs, model.rate, array, max_bandwidth - bandwidth_reduction), rooms


def _add_latency_error(
    key: PRNGKeyArray, rirs: Float[Array, "rooms channels samples"], fs: float, rooms: Room
) -> Float[Array, "rooms channels samples"]:
    """Delay `rirs` by the error of a latency estimated from the direct wavefront's curvature."""
    distances = jnp.linalg.norm(rooms.microphone, axis=-1)
    errors = CURVATURE_ERROR * jax.random.normal(key, distances.shape) * distances**2
    samples = rirs.shape[-1]
    size = get_fast_fft_size(samples + samples // 8)
    cycles = errors[:, None, None] / SPEED_OF_SOUND * np.fft.rfftfreq(size, 1 / fs)
    return jnp.fft.irfft(jnp.fft.rfft(rirs, size) * jnp.exp(-2j * np.pi * cycles))[..., :samples]


def _get_active_priors(config: FreshConfig) -> dict[str, RoomPrior]:
    """Return the priors in use, with `array_length` at least the configured aperture."""
    length = float(np.ptp(config.array.x))
    priors = {"prior": config.prior}
    if config.wide:
        priors["wide"] = config.wide_prior
    if config.lived_in:
        priors["lived_in"] = config.lived_in_prior
    return {n: replace(p, array_length=max(p.array_length, length)) for n, p in priors.items()}


def _check_prior(prior: RoomPrior, model: RoomNetwork) -> None:
    """Raise `InputError` if `prior` is infeasible or its typical paths exceed `model.reach`."""
    if prior.shapes != RoomPrior().shapes:
        raise InputError(
            f"a prior's shapes cannot be {prior.shapes}: the network supports only six walls."
        )
    rooms = jax.device_get(sample_rooms(jax.random.key(0), PRIOR_CHECK_ROOMS, prior))
    farthest = np.median(np.linalg.norm(compute_first_order_images(rooms), axis=-1).max(axis=1))
    if farthest > model.reach:
        raise InputError(
            f"in this prior's rooms the farthest wall's echo travels about {farthest:.0f} m, "
            f"beyond the map's {model.reach:.0f} m. Choose smaller rooms."
        )


def _draw_array(
    key: PRNGKeyArray, config: FreshConfig
) -> tuple[LinearArray, Float[Array | np.ndarray, "channels"]]:
    """Return the configured or a random array, and a mask that is 0 for absent elements."""
    x = config.array.x.astype(np.float32)
    if not config.varied_arrays:
        return LinearArray(x), np.ones_like(x)
    draws = jax.random.uniform(key, (4 + len(x),))
    varied, count_draw, length, jitter_draw = draws[:4]
    # The square root favours higher element counts, which are more common.
    count = jnp.floor(MIN_CHANNELS + jnp.sqrt(count_draw) * (len(x) + 1 - MIN_CHANNELS))
    indices = jnp.minimum(np.arange(len(x)), count - 1)
    inner = (indices > 0) & (indices < count - 1)
    indices += inner * MAX_JITTER * jitter_draw**2 * (2 * draws[4:] - 1)
    length = MIN_APERTURE + length * (MAX_RESOLVED_APERTURE - MIN_APERTURE)
    varied = varied < config.varied_arrays
    positions = jnp.where(varied, (indices / (count - 1) - 0.5) * length, x)
    return LinearArray(positions), jnp.where(varied, np.arange(len(x)) < count, 1.0)
