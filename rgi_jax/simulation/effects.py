"""The effects of real transducers and rooms, each as a pure function for one room.

Effects on `Images` apply between `trace` and `render`; effects on responses apply after `render`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from rgi_jax.geometry import (
    AnyRoom,
    Array,
    Wall,
    compute_clearance,
    compute_safe_norm,
    reflect_points,
    require_static,
)
from rgi_jax.simulation.rendering import compute_path_lengths, get_fast_fft_size
from rgi_jax.simulation.tracing import Images

# The fraction of a high-band loss, in decibels, that applies to the low, middle and high band.
HIGH_BAND_WEIGHTS = np.array([0.0, 0.35, 1.0], np.float32)
RINGING_SECONDS = 0.02  # the decay time of a driver's high-pass, used as FFT padding
MIN_OBJECT_DISTANCE = 0.4  # metres; the point-scatterer model fails at shorter distances
TAIL_REFLECTION_COUNT = 10  # the length of the diffuse tail, in mean free paths


def db_to_amplitude(level_db: float | Float[Array, "*batch"]) -> Float[jax.Array, "*batch"]:
    """Convert `level_db` to an amplitude ratio."""
    return jnp.exp(level_db * (np.log(10) / 20))


def misplace(
    key: PRNGKeyArray, elements: Float[Array, "channels 3"], deviation: float | Float[Array, ""]
) -> Float[jax.Array, "channels 3"]:
    """Add Gaussian position errors to an array's elements.

    Args:
        key: The random key.
        elements: The nominal positions, in metres.
        deviation: The errors' standard deviation along each axis, in metres.

    Returns:
        The perturbed positions.
    """
    return jax.random.normal(key, elements.shape) * deviation + elements


def colour_walls(images: Images, loss_db: Float[Array, "surfaces bands"]) -> Images:
    """Apply an additional frequency-dependent loss at each reflection.

    Args:
        images: From `trace`.
        loss_db: The loss per reflection, for each surface and band.

    Returns:
        The images, with one gain per band of `loss_db`.
    """
    total_db = sum(images.bounces[:, wall, None] * loss for wall, loss in enumerate(loss_db))
    return images._replace(gains=images.gains * db_to_amplitude(-total_db))


def apply_directivity(
    images: Images,
    elements: Float[Array, "channels 3"],
    rear_loss_db: float | Float[Array, ""],
    rear_delay: float | Float[Array, ""] = 0.0,
) -> Images:
    """Apply `radiate` to array elements whose axes point along +y.

    Args:
        images: From `trace`.
        elements: The element positions, in metres.
        rear_loss_db: The high band's loss at 180 degrees. The loss at 90 degrees is half of it.
        rear_delay: The additional path length at 180 degrees, in metres.

    Returns:
        Three-band images.
    """
    y_offsets = images.positions[:, 1] - elements[:, 1, None]
    cosines = y_offsets / compute_path_lengths(images, elements)
    return radiate(images, cosines, rear_loss_db, rear_delay)


def radiate(
    images: Images,
    cosines: Float[Array, "#channels images"],
    rear_loss_db: float | Float[Array, ""],
    rear_delay: float | Float[Array, ""] = 0.0,
) -> Images:
    """Apply a loudspeaker's directivity.

    Args:
        images: From `trace`.
        cosines: The cosine of the angle between each path and the loudspeaker's axis.
        rear_loss_db: The high band's loss at 180 degrees.
        rear_delay: The additional path length around the cabinet at 180 degrees, in metres.

    Returns:
        Three-band images.
    """
    loss_db = rear_loss_db * (1 - cosines[..., None]) / 2 * HIGH_BAND_WEIGHTS
    extra_length = rear_delay * jnp.maximum(-cosines.mean(axis=0), 0)
    scale = 1 + extra_length / jnp.maximum(compute_safe_norm(images.positions), MIN_OBJECT_DISTANCE)
    gains = images.gains * db_to_amplitude(-loss_db)
    return Images(images.positions * scale[:, None], gains, images.bounces)


def shadow(
    key: PRNGKeyArray,
    images: Images,
    chance: float | Float[Array, ""],
    loss_db: float | Float[Array, ""],
) -> Images:
    """Occlude random paths. The direct path and the low band are unaffected.

    Args:
        key: The random key.
        images: From `trace`.
        chance: The probability of occlusion per reflection.
        loss_db: The high band's loss on an occluded path.

    Returns:
        Three-band images.
    """
    pass_probability = (1 - chance) ** images.bounces.sum(axis=1)
    is_occluded = jax.random.uniform(key, pass_probability.shape) >= pass_probability
    gains = db_to_amplitude(-loss_db * is_occluded[:, None] * HIGH_BAND_WEIGHTS)
    return images._replace(gains=images.gains * gains)


def add_echoes(
    images: Images,
    positions: Float[Array, "echoes 3"],
    gains: Float[Array, "echoes"] | Float[Array, "#channels echoes bands"],
) -> Images:
    """Append image sources that belong to no surface of the room.

    Args:
        images: From `trace`.
        positions: The new images' positions, in metres.
        gains: Their gains, either shared by all channels and bands or given for each.

    Returns:
        `images`, followed by the new ones.
    """
    gains = gains[None, :, None] if gains.ndim == 1 else gains
    channels, bands = len(images.gains), max(images.gains.shape[-1], gains.shape[-1])
    parts = [jnp.broadcast_to(g, (channels, g.shape[1], bands)) for g in (images.gains, gains)]
    return Images(
        jnp.concatenate([images.positions, positions]),
        jnp.concatenate(parts, axis=1),
        jnp.pad(images.bounces, ((0, len(positions)), (0, 0))),
    )


def add_panels(
    images: Images, room: AnyRoom, depths: Float[Array, "panels"], gains: Float[Array, "panels"]
) -> Images:
    """Add a first-order echo from a panel parallel to each side wall and to the floor.

    The panels model cabinet fronts and a table top, which are too small for higher orders.

    Args:
        images: From `trace`.
        room: One room.
        depths: Each panel's distance from its surface, in metres.
        gains: Each panel's pressure reflection coefficient.

    Returns:
        `images`, followed by one echo per panel. Its gain is 0 if the array or the microphone is
        behind the panel.
    """
    normals, distances = room.walls
    panels = Wall(normals[:-1], distances[:-1] - depths)
    is_visible = (panels.distance > 0) & (compute_clearance(room.microphone, panels) > 0)
    return add_echoes(images, reflect_points(room.microphone, panels), gains * is_visible)


def add_objects(
    key: PRNGKeyArray, images: Images, room: AnyRoom, count: int, radius: float | Float[Array, ""]
) -> Images:
    """Add the echoes of small spheres at random positions in the lower half of the room.

    Args:
        key: The random key.
        images: From `trace`.
        room: One room.
        count: The number of spheres.
        radius: Their maximum radius, in metres.

    Returns:
        `images`, followed by one echo per sphere.
    """
    require_static("add_objects", count=count)
    positions, strengths = sample_objects(key, room, count)
    echoes = compute_object_echoes(positions, radius * strengths, room.microphone)
    return add_echoes(images, *echoes)


def sample_objects(
    key: PRNGKeyArray, room: AnyRoom, count: int
) -> tuple[Float[jax.Array, "objects 3"], Float[jax.Array, "objects"]]:
    """Sample positions in the lower half of `room`, and strengths in [-1, 1]; 0 outside it."""
    polygon, uniform = room.polygon, jax.random.uniform(key, (count, 4))
    low, high = polygon.corners.min(axis=0), polygon.corners.max(axis=0)
    xy = low + uniform[:, :2] * (high - low)
    z = uniform[:, 2] * polygon.compute_heights(xy) / 2 - polygon.floor
    positions = jnp.column_stack([xy, z])
    is_inside = (polygon.compute_clearances(positions) > 0).all(axis=1)
    return positions, (2 * uniform[:, 3] - 1) * is_inside


def compute_object_echoes(
    positions: Float[Array, "objects 3"],
    radii: Float[Array, "objects"],
    microphone: Float[Array, "3"],
) -> tuple[Float[Array, "objects 3"], Float[Array, "objects"]]:
    """Return the equivalent image positions and the gains of small spheres at `positions`."""
    to_array = jnp.maximum(compute_safe_norm(positions), MIN_OBJECT_DISTANCE)
    to_microphone = jnp.maximum(compute_safe_norm(positions - microphone), MIN_OBJECT_DISTANCE)
    path_lengths = to_array + to_microphone
    # A sphere's echo has amplitude radius / (2 r1 r2), and `render` divides by r1 + r2.
    gains = radii / 2 * path_lengths / (to_array * to_microphone)
    return positions * (path_lengths / compute_safe_norm(positions))[:, None], gains


def add_diffuse_tail(
    key: PRNGKeyArray, images: Images, room: AnyRoom, count: int, level: float | Float[Array, ""]
) -> Images:
    """Add weak echoes from all directions, which decay with the room's mean absorption.

    Args:
        key: The random key.
        images: From `trace`.
        room: One room.
        count: The number of echoes.
        level: The standard deviation of the earliest echoes' gains. The direct sound's gain is 1.

    Returns:
        `images`, followed by the echoes.
    """
    require_static("add_diffuse_tail", count=count)
    normal = jax.random.normal(key, (count, 5))
    directions = normal[:, :3] / compute_safe_norm(normal[:, :3])[:, None]
    mean_free_path = 4 * room.polygon.volume / room.polygon.surface_areas.sum()
    orders = TAIL_REFLECTION_COUNT * jnp.sqrt(jax.scipy.special.ndtr(normal[:, 3]))
    path_lengths = (
        compute_safe_norm(room.microphone) + MIN_OBJECT_DISTANCE + orders * mean_free_path
    )
    gains = level * normal[:, 4] * jnp.exp(-orders * room.absorption.mean() / 2)
    return add_echoes(images, directions * path_lengths[:, None], gains)


def colour_loudspeaker(
    rirs: Float[Array, "channels samples"],
    fs: float,
    band_hz: Float[Array, "2"],
    resonances: Float[Array, "count 3"],
) -> Float[jax.Array, "channels samples"]:
    """Filter responses with a minimum-phase model of a loudspeaker driver.

    Args:
        rirs: The responses.
        fs: Their sample rate, in hertz.
        band_hz: The corner frequencies of a second-order Butterworth high-pass and low-pass.
        resonances: One row per peaking filter: its frequency in hertz, Q, and gain in decibels.

    Returns:
        The filtered responses, with the same length.
    """
    require_static("colour_loudspeaker", fs=fs)
    sample_count = rirs.shape[-1]
    fft_size = get_fast_fft_size(sample_count + round(RINGING_SECONDS * fs))
    # The bilinear transform keeps the filter causal at this sample rate.
    warped = 1j * np.tan(np.pi * np.minimum(np.fft.rfftfreq(fft_size), 0.4999))

    def normalize_frequency(corner_hz: Float[Array, "..."]) -> jax.Array:
        return warped / jnp.tan(np.pi * jnp.minimum(corner_hz / fs, 0.49))

    low, high = normalize_frequency(band_hz[0]), normalize_frequency(band_hz[1])
    spectrum = low**2 / (low**2 + 2**0.5 * low + 1) / (high**2 + 2**0.5 * high + 1)
    for centre_hz, quality, level_db in resonances:
        s, gain = normalize_frequency(centre_hz), db_to_amplitude(level_db / 2)
        spectrum *= (s**2 + s * gain / quality + 1) / (s**2 + s / (gain * quality) + 1)
    return jnp.fft.irfft(jnp.fft.rfft(rirs, fft_size) * spectrum, fft_size)[..., :sample_count]


def apply_gains(
    rirs: Float[Array, "channels samples"],
    gains_db: Float[Array, "channels"],
    polarity: float | Float[Array, "..."] = 1.0,
) -> Float[jax.Array, "channels samples"]:
    """Scale each channel.

    Args:
        rirs: The responses.
        gains_db: Each channel's gain.
        polarity: 1 or -1, for all channels or for each.

    Returns:
        The scaled responses.
    """
    return (db_to_amplitude(gains_db) * polarity)[:, None] * rirs


def add_noise(
    key: PRNGKeyArray, rirs: Float[Array, "channels samples"], snr_db: float | Float[Array, ""]
) -> Float[jax.Array, "channels samples"]:
    """Add white Gaussian noise.

    Args:
        key: The random key.
        rirs: The responses.
        snr_db: The ratio of the largest absolute sample to the noise's standard deviation.

    Returns:
        The noisy responses.
    """
    noise_std = jnp.abs(rirs).max() * db_to_amplitude(-snr_db)
    return jax.random.normal(key, rirs.shape) * noise_std + rirs
