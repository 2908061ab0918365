"""Priors and effects of furnished rooms, for `sample_rooms` and `simulate_recording`."""

from dataclasses import replace
from typing import NamedTuple

from rgi_jax.simulation.recording import Effects
from rgi_jax.simulation.room_sampling import RoomPrior


class Setting(NamedTuple):
    """A distribution of rooms, and the effects applied to their recordings."""

    prior: RoomPrior
    effects: Effects


_LIVING_ROOMS = RoomPrior(
    back=(0.02, 0.5),
    side=(1.2, 3.3),
    front=(2.8, 6.3),
    floor=(0.47, 1.45),
    height=(2.3, 3.3),
    tilt_deg=0.3,  # a typical construction tolerance
    yaw_deg=2.0,
    absorption=(0.02, 0.13),
    array_clearance=0.015,
    floor_nearer=False,
    microphone_height=(0.4, 1.7),
    microphone_distance=(1.0, 4.2),
)
_FURNISHED = Effects(
    wall_treble_db=(0.0, 0.6),
    speed_error=(-1.5, 1.5),
    latency=(0.0, 0.015),
    snr_db=(50.0, 70.0),
    diffuse=(0.35, 1.15),
    scattering=(0.1, 0.6),
    interior="living-room",
    pieces=4,
    rear_delay=(0.01, 0.04),
)

# A soundbar under a television: on a bench 0.45 m high, on the wall, or at any height between.
HOME_BENCH = Setting(replace(_LIVING_ROOMS, back=(0.2, 0.5), floor=(0.48, 0.52)), _FURNISHED)
HOME_WALL = Setting(
    replace(_LIVING_ROOMS, back=(0.02, 0.2), floor=(0.9, 1.45), yaw_deg=0.3), _FURNISHED
)
HOME = Setting(_LIVING_ROOMS, _FURNISHED)
# A microphone array at any position, and a loudspeaker that faces it. The four walls have the same
# distribution, so a yaw within 45 degrees covers every orientation.
_WALL_DISTANCE = (0.9, 4.0)
STUDY = Setting(
    replace(
        _LIVING_ROOMS,
        back=_WALL_DISTANCE,
        side=_WALL_DISTANCE,
        front=_WALL_DISTANCE,
        floor=(0.75, 1.6),
        yaw_deg=44.5,
        array_clearance=0.3,
    ),
    replace(_FURNISHED, interior="study", directive_end="microphone", rear_delay=(0.02, 0.06)),
)
