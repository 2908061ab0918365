"""The acoustic parameters that a result stores. `rgi_jax.acoustics` computes them."""

from dataclasses import dataclass, field

Point = tuple[float, float, float]
# One value for each octave band, keyed by its nominal centre frequency in hertz, as in "1000".
BandValues = dict[str, float | None]


@dataclass(frozen=True)
class Absorption:
    """A surface's absorption coefficient in one octave band, from its specular reflections.

    Attributes:
        coefficient: The fraction of incident energy that is not reflected specularly.
        interval: The lower and upper bound of its 95% interval.
    """

    coefficient: float
    interval: tuple[float, float]


@dataclass(frozen=True)
class RoomMode:
    """A resonance of a rectangular room.

    Attributes:
        frequency: In hertz.
        indices: The number of half wavelengths along the width, the depth and the height.
        confirmed: Whether the measured response peaks there; None if the recording cannot tell.
        reliable: Whether the extents that determine `frequency` are known.
    """

    frequency: float
    indices: tuple[int, int, int]
    confirmed: bool | None = None
    reliable: bool = False


@dataclass(frozen=True)
class Reflection:
    """The first-order path between the array's centre and one position, via one wall.

    Attributes:
        delay: Seconds after the direct sound.
        level_db: The measured level relative to the direct sound; None if it is not resolved.
        azimuth_deg: The direction from the array to the reflection point, anticlockwise from +x.
        elevation_deg: The same direction's angle above the horizontal plane.
        steering_delays: For each element, the delay in seconds that focuses along this path.
    """

    delay: float
    level_db: float | None
    azimuth_deg: float
    elevation_deg: float
    steering_delays: tuple[float, ...] = ()


@dataclass(frozen=True)
class Peak:
    """A peak of an energy-time curve.

    Attributes:
        delay: Seconds after the direct sound.
        level_db: Relative to the direct sound.
        walls: The reflection sequence with that delay, where "R1" is the first reflector: empty
            for the direct sound, and None if there is none.
    """

    delay: float
    level_db: float
    walls: tuple[str, ...] | None = None


@dataclass(frozen=True)
class EnergyTimeCurve:
    """The envelope of one channel's early response.

    Attributes:
        channel: The index of the element.
        start: The time of the first value, in seconds after the direct sound.
        step: Seconds between values.
        levels_db: Levels relative to the direct sound.
        peaks: The strongest peaks, in order of time.
    """

    channel: int
    start: float
    step: float
    levels_db: tuple[float, ...]
    peaks: tuple[Peak, ...] = ()


@dataclass(frozen=True)
class Acoustics:
    """A room's acoustic parameters. Tuples have one entry for each microphone position.

    Attributes:
        reverberation_time: T30, or T20 where the dynamic range is too small for it, in seconds.
        early_decay_time: EDT in seconds.
        clarity_50_db, clarity_80_db: C50 and C80.
        reasons: For each band in which one of those four is None, the cause.
        decay_time: `reverberation_time`, or where that is None an extrapolation of the measured
            part of the decay. Simulations of the room are matched to it.
        reverberant_level_db: The reverberant energy per second, extrapolated back to the emission,
            relative to the direct energy at 1 m. It has only the bands from 1000 Hz up.
        absorption: For each reliable wall, the bands in which its reflections give a coefficient.
        modes: The lowest modes in ascending order; empty unless the room is rectangular.
        reflection_points: For each wall, where the first-order path meets it; None if no such
            path exists or the wall is undetected.
        reflections: For each wall, the paths through `reflection_points`.
        energy_time_curves: None for a position whose direct sound is not in the recording.
    """

    reverberation_time: BandValues = field(default_factory=dict)
    early_decay_time: BandValues = field(default_factory=dict)
    clarity_50_db: BandValues = field(default_factory=dict)
    clarity_80_db: BandValues = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    decay_time: BandValues = field(default_factory=dict)
    reverberant_level_db: BandValues = field(default_factory=dict)
    absorption: dict[str, dict[str, Absorption]] = field(default_factory=dict)
    modes: tuple[RoomMode, ...] = ()
    reflection_points: dict[str, tuple[Point | None, ...]] = field(default_factory=dict)
    reflections: dict[str, tuple[Reflection | None, ...]] = field(default_factory=dict)
    energy_time_curves: tuple[EnergyTimeCurve | None, ...] = ()
