"""Simulated recordings with randomly sampled effects."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, AnyArray, AnyRoom, Array, has_octave_bands
from rgi_jax.simulation import effects as fx
from rgi_jax.simulation.batching import map_rooms
from rgi_jax.simulation.diffuse_field import Acoustics, live_in
from rgi_jax.simulation.furniture import Interior, arrange_furniture
from rgi_jax.simulation.rendering import PAPER_CUTOFF_HZ, render
from rgi_jax.simulation.tracing import Images, trace
from rgi_jax.simulation.uniform_ranges import UNIT_RANGE, Range, check_ranges, draw_uniform
from rgi_jax.simulation.validation import (
    check_path_overflow,
    validate_latencies,
    validate_microphones,
    validate_render_options,
    validate_rooms,
)

RESONANCE_COUNT = 3
RESONANCE_HZ, RESONANCE_Q = (400.0, 12_000.0), (1.0, 4.0)
PANEL_DEPTH = (0.2, 0.6)  # metres: from a bookshelf to a wardrobe
PANEL_GAIN = (0.15, 0.6)
PANEL_PROBABILITY, TABLE_PROBABILITY = 0.5, 0.8
OBJECT_COUNT, OBJECT_RADIUS = 24, 0.12
TAIL_ECHO_COUNT, TAIL_LEVEL = 384, 0.1
OCCLUSION_PROBABILITY, OCCLUSION_LOSS_DB = 0.1, 18.0
SCATTERING_DB = 2.5  # the high band's loss per reflection in a furnished room
DEAD_WALL_DB = 40.0
SCATTERING_BAND_WEIGHTS = np.array([0.25, 0.6, 1.0], np.float32)  # relative to the high band
MAX_PIECES = 16

DirectiveEnd = Literal["array", "microphone"]


@dataclass(frozen=True)
class Effects:
    """Uniform ranges for a recording's effects. The defaults model a soundbar in an empty room.

    Attributes:
        low_edge_hz, high_edge_hz: The corner frequencies of the drivers' passband.
        resonance_db: The gain of each of the drivers' three resonances.
        rear_loss_db: The drivers' directivity, as the high band's loss at 180 degrees.
        gain_db: Each channel's gain.
        inverted: The probability that the whole array has negative polarity.
        placement: The standard deviation of each element's position error, in metres.
        wall_treble_db: The high band's additional loss per reflection, sampled for each surface.
        wall_loss_db: All bands' additional loss per reflection.
        dead_walls: The number of randomly selected surfaces that reflect nothing.
        furniture: The strength of point-like clutter: single echoes of cabinets, a table and small
            objects, random occlusion, and a weak diffuse tail.
        speed_error: The true speed of sound minus the nominal one, in metres per second.
        latency: The time from the first sample to the emission, in seconds.
        snr_db: The ratio of the largest peak to the noise's standard deviation.
        ideal: The probability that a recording has no effects, for training on a mixture.
        diffuse: The diffuse field's energy; 1 is the value that volume and absorption imply.
        scattering: The high band's scattering coefficient, sampled for each surface.
        interior: Furniture of finite size that reflects and occludes sound. A living room has a
            television, a bench under a low array, a sofa and a table, and a study has a desk.
            Both have a door, curtains and small objects.
        pieces: The number of shelves, cabinets, wardrobes and armchairs along the walls.
        directive_end: Which end is the loudspeaker. The array faces +y. The single transducer,
            which is called the microphone in both cases, faces approximately towards the array.
        rear_delay: The additional path length at 180 degrees from the loudspeaker, in metres.

    Raises:
        InputError: If a range is reversed, not finite, or outside its physical limits.
    """

    low_edge_hz: Range = (60.0, 300.0)
    high_edge_hz: Range = (8_000.0, 19_000.0)
    resonance_db: Range = (-6.0, 6.0)
    rear_loss_db: Range = (12.0, 28.0)
    gain_db: Range = (-1.5, 1.5)
    inverted: float = 0.5
    placement: float = 0.0005
    wall_treble_db: Range = (0.0, 3.0)
    wall_loss_db: Range = (0.0, 0.0)
    dead_walls: int = 0
    furniture: Range = (0.0, 0.0)
    speed_error: Range = (-0.5, 0.5)
    latency: Range = (0.0, 0.0)
    snr_db: Range = (50.0, 70.0)
    ideal: float = 0.0
    diffuse: Range = (0.0, 0.0)
    scattering: Range = (0.0, 0.0)
    interior: Interior = "empty"
    pieces: int = 0
    directive_end: DirectiveEnd = "array"
    rear_delay: Range = (0.0, 0.0)

    def __post_init__(self) -> None:
        check_ranges(self)
        if not 0 < self.low_edge_hz[0] <= self.low_edge_hz[1] < self.high_edge_hz[0]:
            raise InputError(
                f"low_edge_hz must be positive and below high_edge_hz {self.high_edge_hz}, "
                f"not {self.low_edge_hz}."
            )
        for name, upper_bound in (("inverted", 1), ("ideal", 1), ("dead_walls", 6)):
            if not 0 <= (value := getattr(self, name)) <= upper_bound:
                raise InputError(f"{name} must be from 0 to {upper_bound}, not {value}.")
        for name in ("diffuse", "scattering", "rear_delay"):
            if min(value := getattr(self, name)) < 0:
                raise InputError(f"{name} cannot be negative, but is {value}.")
        if self.scattering[1] >= 1:
            raise InputError(f"scattering must be below 1, not {self.scattering}.")
        if not (isinstance(self.pieces, int) and 0 <= self.pieces <= MAX_PIECES):
            raise InputError(
                f"pieces must be an integer from 0 to {MAX_PIECES}, not {self.pieces}."
            )
        for name, kind in (("interior", Interior), ("directive_end", DirectiveEnd)):
            if (value := getattr(self, name)) not in get_args(kind):
                raise InputError(f"{name} must be {' or '.join(get_args(kind))}, not {value!r}.")

    @property
    def needs_path_segments(self) -> bool:
        """Whether any effect depends on the segments of the paths, and so needs `live_in`."""
        furnished = self.interior != "empty" or self.pieces > 0
        return furnished or self.diffuse[1] > 0 or self.directive_end == "microphone"


SOUNDBAR = Effects()


def simulate_recording(
    key: PRNGKeyArray,
    rooms: AnyRoom,
    fs: float,
    array: AnyArray,
    effects: Effects = SOUNDBAR,
    *,
    microphones: Float[Array, "..."] | None = None,
    latency: float | Float[Array, "..."] | None = None,
    order: int = 5,
    duration: float = 0.1,
    speed_of_sound: float | Float[Array, ""] = SPEED_OF_SOUND,
    cutoff_hz: float | None = PAPER_CUTOFF_HZ,
) -> Float[jax.Array, "... channels samples"]:
    """Simulate recordings with transducer effects, furniture, a diffuse field and noise.

    The effects are sampled independently for each room. Its positions share the furniture, the
    walls and the transducers, and have independent latencies, diffuse fields and noise.

    Args:
        key: The random key.
        rooms: A `Room` or a `PolygonRoom`, with any batch axes.
        fs: The sample rate, in hertz.
        array: The array, shared by the whole batch.
        effects: The ranges from which the effects are sampled.
        microphones: Positions of shape (..., positions, 3), in metres, to use instead of
            `rooms.microphone`.
        latency: Seconds, for all recordings or for each. It overrides `effects.latency`.
        order: The maximum number of reflections in a specular path, up to 10.
        duration: The length of the recordings, in seconds.
        speed_of_sound: The nominal value, in metres per second.
        cutoff_hz: The cutoff of a linear-phase low-pass, or None for 0.48 `fs`.

    Returns:
        Recordings of shape (*batch, channels, samples), or (*batch, positions, channels, samples)
        if `microphones` is given.

    Raises:
        InputError: If a room is invalid or does not contain the array and the microphones, if its
            absorption has octave bands, or if an option is out of range.
    """
    rooms = validate_rooms(rooms, array)
    if has_octave_bands(rooms):
        raise InputError(
            f"simulate_recording takes one absorption per surface, not octave bands of shape "
            f"{rooms.absorption.shape}. Use simulate, or set Effects.wall_treble_db."
        )
    samples = validate_render_options(fs, duration, order, speed_of_sound, cutoff_hz)
    positions = rooms.microphone[..., None, :]
    if microphones is not None:
        positions = validate_microphones(rooms, microphones)
    latencies = None
    if latency is not None:
        shape = rooms.batch_shape if microphones is None else positions.shape[:-1]
        latencies = validate_latencies(latency, shape).reshape(positions.shape[:-1])
    keys = jax.random.split(key, rooms.batch_shape)
    shared = (array.elements, speed_of_sound)
    static = (float(fs), effects, order, samples, cutoff_hz)
    rirs = map_rooms(
        _simulate_room_recordings, rooms, keys, positions, latencies, shared=shared, static=static
    )
    check_path_overflow(rooms, rirs, order)
    return rirs[..., 0, :, :] if microphones is None else rirs


def _simulate_room_recordings(
    room: AnyRoom,
    key: PRNGKeyArray,
    microphones: Float[Array, "positions 3"],
    latencies: Float[Array, "positions"] | None,
    nominal_elements: Float[Array, "channels 3"],
    speed_of_sound: Float[Array, ""],
    fs: float,
    effects: Effects,
    order: int,
    samples: int,
    cutoff_hz: float | None,
) -> Float[jax.Array, "positions channels samples"]:
    key, placement_key, furniture_key, positions_key = jax.random.split(key, 4)
    values = _sample_effects(
        key, effects, len(nominal_elements), len(room.absorption), len(microphones)
    )
    has_effects = values["ideal"] >= effects.ideal
    elements = fx.misplace(placement_key, nominal_elements, has_effects * effects.placement)

    is_absorbing = values["dead_wall_rank"].argsort() < effects.dead_walls
    flat_loss = values["wall_loss"] + DEAD_WALL_DB * is_absorbing
    band_loss = values["high_band_loss"][:, None] * fx.HIGH_BAND_WEIGHTS
    wall_loss = has_effects * (flat_loss[:, None] + band_loss)
    scattering = has_effects * values["scattering"][:, None] * SCATTERING_BAND_WEIGHTS
    directivity = has_effects * values["rear_loss"], has_effects * values["rear_delay"]
    if effects.needs_path_segments:
        furniture = arrange_furniture(
            furniture_key, room, nominal_elements, microphones, effects.interior, effects.pieces
        ).apply_mask(has_effects)
        reflected = (1 - room.absorption[:, None]) * fx.db_to_amplitude(-2 * wall_loss)
        acoustics = Acoustics(reflected, scattering, has_effects * values["diffuse"])
        max_range = samples / fs * SPEED_OF_SOUND if effects.diffuse[1] > 0 else 0.0
        source_directivity = directivity if effects.directive_end == "microphone" else None
        add_furniture = partial(
            live_in, order=order, reach=max_range, directivity=source_directivity
        )

    def simulate_position(microphone: Array, latency: Array, position: Array) -> jax.Array:
        room_key, noise_key = jax.random.split(jax.random.fold_in(positions_key, position))
        position_room = room._replace(microphone=microphone)
        specular_loss = wall_loss - 10 * jnp.log10(1 - scattering)
        images = fx.colour_walls(trace(position_room, elements, order), specular_loss)
        if effects.needs_path_segments:
            images = add_furniture(
                room_key, images, position_room.polygon, elements, furniture, acoustics
            )
        if effects.furniture[1] > 0:
            images = furnish(
                furniture_key, images, position_room, has_effects * values["furniture"], position
            )
        if effects.directive_end == "array":
            images = fx.apply_directivity(images, elements, *directivity)
        ideal_rirs = render(
            images,
            elements,
            fs,
            samples,
            speed_of_sound=speed_of_sound + has_effects * values["speed_error"],
            latency=latency,
            cutoff_hz=cutoff_hz,
        )
        log_hz, quality, level_db = values["resonances"].T
        resonances = jnp.column_stack([jnp.exp(log_hz), quality, level_db])
        rirs = fx.colour_loudspeaker(ideal_rirs, fs, values["band"], resonances)
        polarity = jnp.where(values["inverted"] < effects.inverted, -1.0, 1.0)
        rirs = fx.apply_gains(rirs, values["gains"], polarity)
        return jnp.where(has_effects, fx.add_noise(noise_key, rirs, values["snr"]), ideal_rirs)

    latencies = has_effects * values["latency"] if latencies is None else latencies
    return jax.vmap(simulate_position)(microphones, latencies, jnp.arange(len(microphones)))


def _sample_effects(
    key: PRNGKeyArray, effects: Effects, channels: int, surfaces: int, positions: int
) -> dict[str, jax.Array]:
    return draw_uniform(
        key,
        ideal=UNIT_RANGE,
        dead_wall_rank=[UNIT_RANGE] * surfaces,
        wall_loss=effects.wall_loss_db,
        high_band_loss=[effects.wall_treble_db] * surfaces,
        scattering=[effects.scattering] * surfaces,
        diffuse=effects.diffuse,
        furniture=effects.furniture,
        rear_loss=effects.rear_loss_db,
        rear_delay=effects.rear_delay,
        speed_error=effects.speed_error,
        band=[effects.low_edge_hz, effects.high_edge_hz],
        resonances=[[np.log(RESONANCE_HZ), RESONANCE_Q, effects.resonance_db]] * RESONANCE_COUNT,
        inverted=UNIT_RANGE,
        snr=effects.snr_db,
        gains=[effects.gain_db] * channels,
        latency=[effects.latency] * positions,
    )


def furnish(
    key: PRNGKeyArray,
    images: Images,
    room: AnyRoom,
    amount: float | Float[Array, ""] = 1.0,
    position: int | Int[Array, ""] = 0,
) -> Images:
    """Add point-like clutter: panels, small objects, random occlusion and a weak diffuse tail.

    Args:
        key: The random key.
        images: From `trace`.
        room: One room.
        amount: The clutter's strength; 0 disables it.
        position: The microphone position's index. With the same `key`, all positions share the
            panels and objects, and have independent occlusion and tails.

    Returns:
        Three-band images.
    """
    panel_key, object_key, key = jax.random.split(key, 3)
    shadow_key, tail_key = jax.random.split(jax.random.fold_in(key, position))
    surface_count = len(room.absorption)
    panels = draw_uniform(
        panel_key, panels=[[PANEL_DEPTH, PANEL_GAIN, UNIT_RANGE]] * (surface_count - 1)
    )
    depths, gains, uniform = panels["panels"].T
    # The back wall has no panel, because the array is too close to it.
    present = uniform < np.array([0, *[PANEL_PROBABILITY] * (surface_count - 3), TABLE_PROBABILITY])
    images = fx.colour_walls(
        images, amount * SCATTERING_DB * np.tile(fx.HIGH_BAND_WEIGHTS, (surface_count, 1))
    )
    images = fx.shadow(shadow_key, images, OCCLUSION_PROBABILITY, amount * OCCLUSION_LOSS_DB)
    images = fx.add_panels(images, room, depths, amount * gains * present)
    images = fx.add_objects(object_key, images, room, OBJECT_COUNT, amount * OBJECT_RADIUS)
    return fx.add_diffuse_tail(tail_key, images, room, TAIL_ECHO_COUNT, amount * TAIL_LEVEL)
