"""A differentiable image-source simulator: a room prior, tracing, effects and rendering."""

from rgi_jax.simulation.diffuse_field import Acoustics, live_in
from rgi_jax.simulation.effects import (
    add_diffuse_tail,
    add_echoes,
    add_noise,
    add_objects,
    add_panels,
    apply_directivity,
    apply_gains,
    colour_loudspeaker,
    colour_walls,
    misplace,
    radiate,
    shadow,
)
from rgi_jax.simulation.examples import Simulated, simulate_example
from rgi_jax.simulation.furniture import Furniture, arrange_furniture
from rgi_jax.simulation.presets import HOME, HOME_BENCH, HOME_WALL, STUDY, Setting
from rgi_jax.simulation.recording import Effects, furnish, simulate_recording
from rgi_jax.simulation.rendering import render, render_octave_bands
from rgi_jax.simulation.room_sampling import RoomPrior, sample_microphones, sample_rooms
from rgi_jax.simulation.simulator import simulate
from rgi_jax.simulation.tracing import Images, element_positions, trace

__all__ = [
    "HOME",
    "HOME_BENCH",
    "HOME_WALL",
    "STUDY",
    "Acoustics",
    "Effects",
    "Furniture",
    "Images",
    "RoomPrior",
    "Setting",
    "Simulated",
    "add_diffuse_tail",
    "add_echoes",
    "add_noise",
    "add_objects",
    "add_panels",
    "apply_directivity",
    "apply_gains",
    "arrange_furniture",
    "colour_loudspeaker",
    "colour_walls",
    "element_positions",
    "furnish",
    "live_in",
    "misplace",
    "radiate",
    "render",
    "render_octave_bands",
    "sample_microphones",
    "sample_rooms",
    "shadow",
    "simulate",
    "simulate_example",
    "simulate_recording",
    "trace",
]
