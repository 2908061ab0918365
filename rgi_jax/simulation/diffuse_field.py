"""Furnished rooms: occlusion and reflection by furniture, and the diffuse field.

A source whose direct sound has energy 1 at one metre gives a room of volume V an energy of 4 pi / V
per metre of path length r, which decays by Eyring's law:

    E(r) = 4 pi / V exp(-r (A / l + m)),    A = -ln(1 - mean absorption),

with the mean free path l = 4 V / S and the air attenuation m. The specular paths carry the fraction
of E that is not scattered, occluded, or truncated by the reflection order. The remainder is
synthesised as random pulses from all directions.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from rgi_jax.geometry import Array, PolygonRoom, compute_safe_norm, require_static
from rgi_jax.simulation import effects as fx
from rgi_jax.simulation.furniture import Furniture
from rgi_jax.simulation.obstacles import Boxes, compute_occlusion_gains, trace_box_reflections
from rgi_jax.simulation.rays import normalize_vectors, trace_segments
from rgi_jax.simulation.rendering import compute_path_lengths
from rgi_jax.simulation.tracing import Images

# Of energy, per metre and band, at 20 degrees Celsius and 50% relative humidity.
AIR_ATTENUATION = np.array([0.0005, 0.002, 0.018], np.float32)
PULSES_PER_METRE = 200  # 20 per resolution cell of a 3 kHz band, so that they are not resolved
DENSE_PATH_LENGTH = 40.0  # metres; the pulse density falls beyond it, to bound a long tail's cost
DIFFUSE_ONSET = 0.1  # metres of path length after the direct sound
EXPOSED_FRACTION = 0.35  # of a box's area; the rest touches the floor, a wall or another box
OBJECT_BAND_GAINS = np.array([0.25, 0.7, 1.0], np.float32)  # small objects scatter little bass
AIM_ERROR_STD = 0.2  # radians between a loudspeaker's axis and the direction of the array


class Acoustics(NamedTuple):
    """The acoustic properties of a room's surfaces, in the low, middle and high band.

    Attributes:
        reflected: The energy reflection coefficient, 1 - absorption.
        scattering: The scattering coefficient: the non-specular fraction of the reflected energy.
        diffuse: A factor on the diffuse field's energy; 1 is the theoretical value.
    """

    reflected: Float[Array, "surfaces bands"]
    scattering: Float[Array, "surfaces bands"]
    diffuse: Float[Array, ""]


def live_in(
    key: PRNGKeyArray,
    images: Images,
    room: PolygonRoom,
    elements: Float[Array, "channels 3"],
    furniture: Furniture,
    acoustics: Acoustics,
    *,
    order: int,
    reach: float,
    directivity: tuple[Float[Array, ""], Float[Array, ""]] | None = None,
) -> Images:
    """Apply occlusion to one room's images, and add the furniture's echoes and the diffuse field.

    Occlusion and the furniture's echoes are evaluated at the array's centre.

    Args:
        key: The random key for the diffuse field and the loudspeaker's orientation.
        images: From `trace`, with the walls' absorption and scattering losses already applied.
        room: One room.
        elements: The array's element positions, in metres.
        furniture: From `arrange_furniture`.
        acoustics: The surfaces' reflection and scattering coefficients.
        order: The reflection order of `images`.
        reach: The path length after the direct sound that the diffuse field covers, in metres.
            0 disables the diffuse field.
        directivity: If the single transducer is the loudspeaker, `radiate`'s `rear_loss_db` and
            `rear_delay`.

    Returns:
        Three-band images: `images`, followed by the furniture's echoes and the diffuse pulses.
    """
    require_static("live_in", order=order, reach=reach)
    diffuse_key, aim_key = jax.random.split(key)
    boxes = furniture.boxes
    segments = trace_segments(room, images.positions, order)
    is_direct = np.arange(len(images.positions)) == 0
    occlusion = compute_occlusion_gains(boxes, segments, is_direct)
    images = images._replace(gains=images.gains * occlusion)
    directions = [segments.directions[-1]]

    specular = jnp.sqrt(jnp.maximum(acoustics.reflected * (1 - acoustics.scattering), 1e-20))
    positions, gains, segments = trace_box_reflections(boxes, room, specular)
    box_count = len(boxes.rotations)
    paths_per_box = len(positions) // max(box_count, 1)
    is_reflector = np.repeat(np.eye(box_count, dtype=bool), paths_per_box, axis=1)
    gains *= compute_occlusion_gains(boxes, segments, is_reflector)
    images = fx.add_echoes(images, positions, gains[None])
    directions.append(segments.directions[-1])

    positions, gains = fx.compute_object_echoes(
        furniture.object_positions, furniture.object_radii, room.microphone
    )
    images = fx.add_echoes(images, positions, gains[None, :, None] * OBJECT_BAND_GAINS)
    directions.append(normalize_vectors(room.microphone - furniture.object_positions))

    if reach > 0:
        air_gains = jnp.exp(-compute_safe_norm(images.positions)[:, None] * AIR_ATTENUATION / 2)
        air_gains = jnp.where(acoustics.diffuse > 0, air_gains, 1)
        images = images._replace(gains=images.gains * air_gains)
        images, pulse_directions = _add_diffuse_field(
            diffuse_key, images, room, elements, boxes, acoustics, order, reach
        )
        directions.append(pulse_directions)
    if directivity is None:
        return images
    aim_error = AIM_ERROR_STD * jax.random.normal(aim_key, (3,))
    axis = normalize_vectors(normalize_vectors(room.microphone) + aim_error)
    cosines = (jnp.concatenate(directions) * axis).sum(axis=1)
    return fx.radiate(images, cosines[None], *directivity)


def compute_diffuse_energy(
    path_lengths: Float[Array, "paths"],
    room: PolygonRoom,
    boxes: Boxes,
    acoustics: Acoustics,
    order: int,
) -> Float[Array, "paths bands"]:
    """Return the part of E(r), per metre, that no specular path up to `order` carries."""
    areas = room.surface_areas[:, None]
    quarter_faces = boxes.half_extents * jnp.roll(boxes.half_extents, 1, axis=1)
    box_areas = EXPOSED_FRACTION * 8 * quarter_faces.sum(axis=1) * boxes.present
    total_area = areas.sum() + box_areas.sum()
    reflective_area = (areas * acoustics.reflected).sum(axis=0)
    reflected = (reflective_area + (box_areas * (1 - boxes.absorption)).sum()) / total_area
    specular = (areas * acoustics.reflected * (1 - acoustics.scattering)).sum(axis=0) / total_area
    reflection_count = path_lengths[:, None] * total_area / (4 * room.volume)
    # The orders of equally long paths differ by about 1, so the truncation at `order` is gradual.
    traced = jax.nn.sigmoid(2 * (order + 0.5 - reflection_count * areas.sum() / total_area))
    remainder = jnp.maximum(reflected, 1e-9) ** reflection_count
    remainder -= traced * jnp.maximum(specular, 1e-9) ** reflection_count
    return 4 * np.pi / room.volume * remainder * jnp.exp(-path_lengths[:, None] * AIR_ATTENUATION)


def _add_diffuse_field(
    key: PRNGKeyArray,
    images: Images,
    room: PolygonRoom,
    elements: Float[Array, "channels 3"],
    boxes: Boxes,
    acoustics: Acoustics,
    order: int,
    max_range: float,
) -> tuple[Images, Float[Array, "pulses 3"]]:
    """Return `images` with the diffuse pulses, and each pulse's direction at the microphone."""
    sparse_range = DENSE_PATH_LENGTH * max(math.log(max_range / DENSE_PATH_LENGTH), 0)
    count = math.ceil(PULSES_PER_METRE * (min(max_range, DENSE_PATH_LENGTH) + sparse_range))
    normal = jax.random.normal(key, (8, count))
    stratified = (np.arange(count) + jax.scipy.special.ndtr(normal[7])) / PULSES_PER_METRE
    thinning = jnp.exp(jnp.maximum(stratified / DENSE_PATH_LENGTH - 1, 0))
    delays = jnp.minimum(stratified, DENSE_PATH_LENGTH) * thinning
    ranges = compute_safe_norm(room.microphone) + DIFFUSE_ONSET + delays
    energy = compute_diffuse_energy(ranges, room, boxes, acoustics, order) * acoustics.diffuse
    pulse_energy = jnp.maximum(energy * thinning[:, None] / PULSES_PER_METRE, 1e-30)
    pressure = normal[0, :, None] * jnp.sqrt(pulse_energy)

    pulses = images._replace(positions=normalize_vectors(normal[1:4].T) * ranges[:, None])
    path_lengths = compute_path_lengths(pulses, elements)
    # The field builds up over about one mean free path, and never precedes the direct sound.
    lag = path_lengths - compute_safe_norm(room.microphone - elements)[:, None] - DIFFUSE_ONSET
    onset = jnp.clip(lag * room.surface_areas.sum() / (4 * room.volume), 0, 1)
    gains = (onset * (2 - onset) * path_lengths)[..., None] * pressure
    return fx.add_echoes(images, pulses.positions, gains), normalize_vectors(normal[4:7].T)
