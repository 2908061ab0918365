"""The recordings of one layout. Faces of boxes reflect with up to two walls, as walls do."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from rgi_jax.geometry import Array, PolygonRoom
from rgi_jax.geometry.image_sources import enumerate_surface_sequences
from rgi_jax.geometry.planes import compute_lengths, dot, trace_planes
from rgi_jax.simulation import effects
from rgi_jax.simulation.diffuse_field import (
    AIR_ATTENUATION,
    OBJECT_BAND_GAINS,
    compute_diffuse_energy,
)
from rgi_jax.simulation.furniture import HARD, Furniture, arrange_furniture
from rgi_jax.simulation.mixture.conditions import Conditions
from rgi_jax.simulation.mixture.layouts import Layout
from rgi_jax.simulation.obstacles import (
    Boxes,
    compute_edge_gain,
    compute_fresnel_parameter,
    compute_occlusion_gains,
)
from rgi_jax.simulation.rays import join_points, normalize_vectors
from rgi_jax.simulation.recording import furnish
from rgi_jax.simulation.rendering import render
from rgi_jax.simulation.tracing import Images

SAMPLE_RATE, SAMPLE_COUNT = 48_000, 5888
ORDER = 5
WALL_PATH_COUNT, BOX_PATH_COUNT = 320, 192  # the loudest, which are rendered
REFLECTOR_COUNT = 8
DIFFUSE_RANGE, PULSES_PER_METRE = 28, 260  # metres of path after the direct sound
STRUCTURE_COUNT = 2  # the first boxes, which are part of the building


def simulate_layout(
    key: PRNGKeyArray, layout: Layout, conditions: Conditions
) -> tuple[Float[Array, "positions channels samples"], Float[Array, "positions reflectors 4"]]:
    """Return one room's impulse responses, and the first-order echoes of its furniture.

    Such an echo is its image source, and 1 for a level face, 2 for an upright one or 0 for padding.
    """
    layout, conditions = jax.tree.map(jnp.asarray, (layout, conditions))
    furniture_key, clutter_key, positions_key = jax.random.split(key, 3)
    room = PolygonRoom(*map(jnp.asarray, layout.room.polygon))
    furniture = _sample_boxes(furniture_key, layout, room, conditions)

    def record_position(
        key: PRNGKeyArray, source: Array, receiver: Array, latency: Array
    ) -> tuple[Array, Array]:
        path_key, diffuse_key, aim_key, noise_key = jax.random.split(key, 4)
        here, elements = room._replace(microphone=source), layout.elements + receiver
        elements += conditions.placement_errors
        images, departures, reflectors = _trace_paths(
            path_key, layout, conditions, furniture.boxes, source, receiver
        )
        positions, gains = effects.compute_object_echoes(*furniture[1:], source)
        images = effects.add_echoes(images, positions, gains[None, :, None] * OBJECT_BAND_GAINS)
        departures = jnp.vstack([departures, normalize_vectors(furniture[1] - source)])
        images = furnish(
            clutter_key, images, here, conditions.clutter, jax.random.bits(key).astype(int)
        )
        boxes = jax.tree.map(lambda leaf: leaf[STRUCTURE_COUNT:], furniture.boxes)
        images = effects.add_echoes(
            images, *_sample_diffuse_field(diffuse_key, here, boxes, conditions)
        )

        others = jax.random.normal(aim_key, (1 + len(images.positions) - len(departures), 3))
        facing = normalize_vectors(
            departures[0] + conditions.aim_std * others[0] * jnp.array([1, 1, 0.3])
        )
        from_source = (jnp.vstack([departures, normalize_vectors(others[1:])]) * facing).sum(axis=1)
        offsets = images.positions.T[:, None] - elements.T[..., None]
        from_array = offsets[1] / compute_lengths(offsets)
        cosines = jnp.where(conditions.is_array_directive, from_array, from_source)
        images = effects.radiate(images, cosines, conditions.rear_loss_db, conditions.rear_delay)
        speed = conditions.speed_of_sound
        rirs = render(
            images, elements, SAMPLE_RATE, SAMPLE_COUNT, speed_of_sound=speed, latency=latency
        )
        coloured = effects.colour_loudspeaker(
            rirs, SAMPLE_RATE, conditions.band_hz, conditions.resonances
        )
        rirs = effects.apply_gains(
            jnp.where(conditions.is_coloured, coloured, rirs), conditions.gains_db
        )
        return effects.add_noise(noise_key, rirs, conditions.snr_db), reflectors

    keys = jax.random.split(positions_key, len(conditions.latencies))
    return jax.vmap(record_position)(
        keys, layout.scene.sources, layout.array_offsets, conditions.latencies
    )


def _sample_diffuse_field(
    key: PRNGKeyArray, room: PolygonRoom, boxes: Boxes, conditions: Conditions
) -> tuple[Float[Array, "pulses 3"], Float[Array, "1 pulses bands"]]:
    """Return pulses from all sides. Measured fields are nearly Gaussian, so most are not spiky."""
    count = DIFFUSE_RANGE * PULSES_PER_METRE
    normal = jax.random.normal(key, (count, 8))
    delays = (np.arange(count) + jax.scipy.special.ndtr(normal[:, 7])) / PULSES_PER_METRE
    ranges = compute_lengths(room.microphone) + 0.15 + delays
    energy = compute_diffuse_energy(ranges, room, boxes, conditions.acoustics, ORDER)
    energy *= conditions.acoustics.diffuse * (
        1 - jnp.exp(-delays[:, None] / conditions.diffuse_onset)
    )
    amplitudes = jnp.sign(normal[:, 3:6]) * jnp.abs(normal[:, 6:7]) ** conditions.spikiness
    amplitudes *= jnp.sqrt(jnp.maximum(energy, 0) / PULSES_PER_METRE / (amplitudes**2).mean())
    return normalize_vectors(normal[:, :3]) * ranges[:, None], (amplitudes * ranges[:, None])[None]


def _sample_boxes(
    key: PRNGKeyArray, layout: Layout, room: PolygonRoom, conditions: Conditions
) -> Furniture:
    """Return the structures, then a living room's furniture, and then a study's."""
    living_key, study_key, variation_key = jax.random.split(key, 3)
    arguments = room, layout.elements, layout.scene.sources
    living_room = arrange_furniture(living_key, *arguments, "living-room", 6)
    study = jax.tree.map(
        lambda leaf: leaf[2:], arrange_furniture(study_key, *arguments, "study", 0).boxes
    )
    boxes = jax.tree.map(lambda *parts: jnp.concatenate(parts), living_room.boxes, study)
    count = len(boxes.present)
    presence, length, loss = jax.random.uniform(variation_key, (3, count))
    is_piece, is_mount = np.arange(count) < 8, np.isin(np.arange(count), [8, 9])
    probability = jnp.where(is_mount, 0.85 * layout.is_against_wall, conditions.furniture_fraction)
    probability *= jnp.where(np.arange(count) >= count - 2, 1 - 0.8 * layout.is_against_wall, 1)
    boxes = boxes._replace(
        half_extents=boxes.half_extents.at[:, 0].multiply(
            1 + is_piece * jnp.maximum(5 * length - 4, 0)
        ),
        reflection=boxes.reflection * (1.1 - 0.45 * loss[:, None] ** 2 * np.array([0.4, 0.7, 1])),
        present=boxes.present & layout.is_furnished & (presence < probability),
    )
    rows, acoustics = layout.structures, conditions.acoustics
    walls = jnp.sqrt(acoustics.reflected * (1 - acoustics.scattering))
    structures = Boxes(
        rows[:, :3],
        rows[:, 3:6],
        rows[:, 6],
        jnp.stack([walls[0], walls[3], jnp.array(HARD[:3])]),
        jnp.full(3, HARD[3]),
        rows[:, 3] > 0,
    )
    boxes = jax.tree.map(lambda *parts: jnp.concatenate(parts), structures, boxes)
    return Furniture(boxes, living_room[1], living_room[2] * conditions.furniture_fraction)


def _enumerate_box_paths(face_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return sequences of one face and up to two walls, each one's face, and its index in them."""
    walls = [
        [wall for wall in row if wall >= 0] for row in enumerate_surface_sequences(6, 2).tolist()
    ]
    pairs = [(a, b) for a in walls for b in walls if len(a) + len(b) <= 2]
    rows = [
        ([*before, 6 + face, *after, -1, -1][:3], face, len(before))
        for before, after in pairs
        for face in range(face_count)
    ]
    sequences, faces, indices = (np.array(column, np.int32) for column in zip(*rows, strict=True))
    return sequences, faces, indices


def _trace_paths(
    key: PRNGKeyArray,
    layout: Layout,
    conditions: Conditions,
    boxes: Boxes,
    source: Array,
    receiver: Array,
) -> tuple[Images, Float[Array, "paths 3"], Float[Array, "reflectors 4"]]:
    """Return the loudest specular paths, their directions at the source, and `REFLECTOR_COUNT`."""
    # Along each axis, one face of a box reflects: that which faces the array and the source.
    cosine, sine = jnp.cos(boxes.rotations), jnp.sin(boxes.rotations)
    axes = jnp.array(
        [[cosine, sine, 0 * sine], [-sine, cosine, 0 * sine], [0 * sine, 0 * sine, 1 + 0 * sine]]
    )
    axes = jnp.moveaxis(axes, -1, 0)
    signs = jnp.sign((axes * (source / 2 - boxes.centres)[:, None]).sum(axis=-1))
    normals = axes * signs.at[:STRUCTURE_COUNT].set(1)[..., None]
    face_distances = -(normals * boxes.centres[:, None]).sum(axis=-1) - boxes.half_extents
    faces = jnp.vstack([normals.reshape(-1, 3).T, face_distances.ravel()])
    planes = jnp.hstack([layout.scene.planes[:, :6], faces])
    acoustics = conditions.acoustics
    walls = jnp.sqrt(acoustics.reflected * (1 - acoustics.scattering))
    reflection = jnp.vstack([walls, jnp.repeat(boxes.reflection, 3, axis=0), jnp.ones(3)])

    def select_strongest_paths(
        count: int, gains: Array, images: Array, *others: Array
    ) -> list[Array]:
        selected = jax.lax.top_k(gains[1] / compute_lengths(images) ** 2, count)[1]
        return [jnp.asarray(values)[..., selected] for values in (gains, images, *others)]

    sequences = enumerate_surface_sequences(6, ORDER)
    images, vertices, is_valid = trace_planes(planes, source, receiver, sequences)
    gains = reflection[sequences].prod(axis=1).T * is_valid
    owners = np.full(len(sequences), -1)
    wall_paths = select_strongest_paths(
        WALL_PATH_COUNT, gains, images, vertices, sequences.T, owners
    )

    sequences, face_indices, hit_indices = _enumerate_box_paths(faces.shape[1])
    images, vertices, is_valid = trace_planes(planes, source, receiver, sequences)
    owners, rows = face_indices // 3, np.arange(len(sequences))
    gains = reflection[sequences].prod(axis=1).T * (is_valid & boxes.present[owners])
    travelled = jnp.cumsum(compute_lengths(jnp.diff(vertices, axis=1)), axis=0)
    offsets = vertices[:, hit_indices + 1, rows] - boxes.centres[owners].T
    for shift in (1, 2):
        axis = (face_indices + shift) % 3
        along, half = dot(offsets, axes[owners, axis].T), boxes.half_extents[owners, axis]
        distances = travelled[hit_indices, rows], travelled[-1]
        edges = (compute_fresnel_parameter(half + sign * along, *distances) for sign in (1, -1))
        gains *= (jnp.add(*map(compute_edge_gain, edges)) - 1).T
    first_order = slice(3 * STRUCTURE_COUNT, faces.shape[1])
    kinds = np.where(face_indices % 3 == 2, 1, 2)[first_order]
    levels, *reflectors = select_strongest_paths(
        REFLECTOR_COUNT, gains[:, first_order], images[:, first_order], kinds
    )
    reflectors[1] *= levels[1] > 0.08
    vertices = jnp.pad(vertices, ((0, 0), (0, ORDER - 3), (0, 0)), mode="edge")
    sequences = np.pad(sequences, ((0, 0), (0, ORDER - 3)), constant_values=-1)
    box_paths = select_strongest_paths(BOX_PATH_COUNT, gains, images, vertices, sequences.T, owners)

    paths = [jnp.concatenate(parts, axis=-1) for parts in zip(wall_paths, box_paths, strict=True)]
    return *_apply_losses(key, conditions, boxes, source, paths), jnp.vstack(reflectors).T


def _apply_losses(
    key: PRNGKeyArray, conditions: Conditions, boxes: Boxes, source: Array, paths: list[jax.Array]
) -> tuple[Images, Float[Array, "paths 3"]]:
    """Apply shadows, rough surfaces and air to the paths; return them with their departures."""
    gains, images, vertices, sequences, owners = paths
    is_ignored = (owners == np.arange(len(boxes.present))[:, None]) | (sequences[0] < 0)
    gains = gains.T * compute_occlusion_gains(
        boxes, join_points(jnp.moveaxis(vertices, 0, -1)), is_ignored
    )
    orders, lengths = (sequences >= 0).sum(axis=0), compute_lengths(images)
    bounces = (sequences[..., None] == np.arange(6)).sum(axis=0)
    noise = jax.random.normal(key, (7, len(orders))) * jnp.sqrt(orders)
    delays = (bounces * conditions.surface_delays).sum(axis=1) + conditions.roughness * noise[0]
    images = images * (1 + delays / lengths) + 2 * conditions.roughness * noise[1:4] * (
        1 - (images / lengths) ** 2
    )
    gains *= effects.db_to_amplitude(
        conditions.level_std_db * (noise[4:].T + noise[5, :, None]) / 2
        - conditions.level_std_db * orders[:, None] ** 1.5 / 4
    )
    gains *= jnp.exp(-lengths[:, None] * AIR_ATTENUATION / 2 * (conditions.acoustics.diffuse > 0))
    departures = normalize_vectors(vertices[:, orders, np.arange(len(orders))].T - source)
    return Images(images.T, gains[None], bounces), departures
