"""From a stored example to the network's inputs: a random variant, with random constraints."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from rgi_jax.estimator.constraints import UNBOUNDED, Constraints
from rgi_jax.geometry.scene import Scene, compute_tilts, convert_to_array_frame
from rgi_jax.network.cost_volume.loss import Targets
from rgi_jax.signal.observation import Observation
from rgi_jax.signal.peaks import FEATURE_COUNT, Peaks
from rgi_jax.training.examples import Example

MIRRORED_SLOTS = np.array([0, 3, 2, 1, 4, 5, 13, 12, 11, 10, 9, 8, 7, 6])
MAX_SCALE_CHANGE = 0.07
# The probability that the user gives each of `RANGE_NAMES`, and that a given value is wrong.
GIVEN_PROBABILITIES = np.array([0.07, 0.03, 0.03, 0.03, 0.5, 0.03, 0.06, 0.05], np.float32)
WRONG_PROBABILITY = 0.02
# Upper limits, drawn for each room. They keep the network from trusting the simulator's details.
MAX_FEATURE_NOISE = 0.2  # 3.5 dB of a level
MAX_DROPOUT = 0.08  # of the peaks


def augment_example(
    key: PRNGKeyArray, example: Example, other_room: Example, position_count: int
) -> tuple[Observation, Constraints, Targets]:
    """Return a random variant of `example` with `position_count` positions, some of them padding.

    Rarely the last position is taken from `other_room`, as when files of two rooms are mixed up.
    """
    order_key, constraint_key, peak_key, key = jax.random.split(key, 4)
    mirror_draw, scale_draw, count_draw, foreign_draw = jax.random.uniform(key, (4,))
    is_valid, has_moved = example.observations.setup.is_valid, example.has_moved
    ranks = jax.random.uniform(order_key, is_valid.shape) + 2 * has_moved + 4 * ~is_valid
    rows = jnp.argsort(ranks)[:position_count]
    observations, reflectors, has_moved, sources = jax.tree.map(
        lambda leaf: leaf[rows],
        (example.observations, example.reflectors, has_moved, example.scene.sources),
    )
    if position_count > 1:
        is_last = np.arange(position_count) == position_count - 1
        is_foreign = is_last & (foreign_draw < 0.015)
        is_foreign &= (other_room.observations.setup.spreads[0, 1] > 0) == (
            observations.setup.spreads[0, 1] > 0
        )
        observations = jax.tree.map(
            lambda original, other: jax.vmap(jnp.where, (0, None, 0))(
                is_foreign, other[0], original
            ),
            observations,
            other_room.observations,
        )
        has_moved |= is_foreign
        is_valid = observations.setup.is_valid & ~(is_last & (count_draw < 0.15))
        observations = observations._replace(setup=observations.setup._replace(is_valid=is_valid))
    setup = observations.setup
    setup = setup._replace(is_valid=setup.is_valid.at[0].set(True))

    is_mirrored, scale = mirror_draw < 0.5, 1 + MAX_SCALE_CHANGE * (2 * scale_draw - 1)
    signs = jnp.where(is_mirrored, np.array([-1, 1, 1], "f4"), 1)
    # Mirroring negates the first axis and its cosines together, so a line still runs along +x.
    setup = setup._replace(
        axes=setup.axes * signs * signs[:, None],
        direct_cosines=setup.direct_cosines * signs,
        distance=setup.distance * scale,
        curvature=setup.curvature / scale,
        curvature_std=setup.curvature_std / scale,
        zero_latency_distance=setup.zero_latency_distance * scale,
        max_delay=setup.max_delay * scale,
    )
    peaks = observations.peaks._replace(
        delays=observations.peaks.delays * scale, cosines=observations.peaks.cosines * signs
    )
    scene, slots = example.scene, jnp.where(is_mirrored, MIRRORED_SLOTS, np.arange(14))
    rotation = scene.rotation * jnp.where(is_mirrored, np.array([-1, -1, 1], "f4"), 1)
    apparent = scale * (1 + scene.scale_error)
    scene = Scene(
        convert_to_array_frame(scene.normals[slots] * signs, rotation),
        scene.distances[slots] * apparent,
        jnp.where(is_mirrored, scene.corner_types[::-1], scene.corner_types),
        rotation,
        scene.scale_error,
        convert_to_array_frame(sources * signs * apparent, rotation),
    )
    reflectors = reflectors.at[..., :3].set(
        convert_to_array_frame(reflectors[..., :3] * signs * apparent, rotation)
    )
    return (
        Observation(_perturb_peaks(peak_key, peaks), setup),
        _sample_constraints(constraint_key, scene),
        Targets(scene, reflectors, has_moved),
    )


def _perturb_peaks(key: PRNGKeyArray, peaks: Peaks) -> Peaks:
    """Remove some peaks, and add noise to the features of each peak and of the whole room."""
    amount_key, dropout_key, peak_key, room_key = jax.random.split(key, 4)
    noise_std, dropout = jax.random.uniform(amount_key, (2,)) ** 2
    noise = jax.random.normal(peak_key, peaks.features.shape)
    noise += jax.random.normal(room_key, (FEATURE_COUNT,))
    is_continuous = np.arange(FEATURE_COUNT) < FEATURE_COUNT - 1
    noise *= MAX_FEATURE_NOISE * noise_std * is_continuous * (peaks.delays > 0)[..., None]
    is_dropped = jax.random.uniform(dropout_key, peaks.delays.shape) < MAX_DROPOUT * dropout
    is_retained = ~is_dropped | (peaks.delays == 0)
    return jax.tree.map(
        lambda leaf: leaf * is_retained.reshape(is_retained.shape + (1,) * (leaf.ndim - 2)),
        peaks._replace(features=peaks.features + noise),
    )


def _sample_constraints(key: PRNGKeyArray, scene: Scene) -> Constraints:
    range_key, key = jax.random.split(key)
    all_walls, distance, nearer, nearer_error, rectangular = jax.random.uniform(key, (5,))
    floor, ceiling = scene.distances[4], scene.distances[5] / jnp.abs(scene.normals[5, 2]).clip(0.5)
    heights = jnp.stack([floor + ceiling, floor + scene.sources[0, 2]])
    values = jnp.concatenate([scene.distances[:6], heights, jnp.linalg.norm(scene.sources, axis=1)])
    given, width, offset, error, fault = jax.random.uniform(range_key, (5, len(values)))
    is_given = jnp.append(
        given[:8] < GIVEN_PROBABILITIES, jnp.full(len(scene.sources), distance < 0.12)
    )
    is_given |= (all_walls < 0.02) & (np.arange(len(values)) < 6)
    half_widths = jnp.select(
        [width < 0.35, width < 0.85], [0 * width, 0.02 + 0.3 * (width - 0.35)], 0.3 * values * error
    )
    half_widths = half_widths.at[7].max(jnp.ptp(scene.sources[:, 2]) * 2)
    centres = (
        values
        + half_widths * (2 * offset - 1)
        + 0.025 * (2 * error - 1) ** 3 * (1 + 2 * (np.arange(len(values)) > 7))
    )
    centres *= jnp.where(fault < WRONG_PROBABILITY, 0.5 + offset, 1)
    ranges = jnp.stack([centres - half_widths, centres + half_widths], axis=1).clip(0.005)
    ranges = jnp.where(is_given[:, None], ranges, np.array(UNBOUNDED, "f4"))
    is_rectangular = (jnp.abs(compute_tilts(scene)[:6]).max() < 0.015) & ~scene.is_active[6:].any()
    return Constraints(
        ranges[:8],
        ranges[8:],
        jnp.sign(ceiling - floor)
        * (nearer < jnp.where(is_given[4], 0.1, 0.55))
        * jnp.sign(nearer_error - 0.003),
        jnp.float32(np.pi),
        is_rectangular & (rectangular < 0.08),
        jnp.asarray(False),
    )
