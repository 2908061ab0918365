"""The return value of inference: an estimate that can display and convert itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from rgi_jax.results.materials import (
    REFERENCE_FREQUENCY,
    compute_mean_absorption,
    interpolate_decay_times,
    is_decay_truncated,
    split_specular_loss,
)
from rgi_jax.results.types import (
    RELIABLE_DEGREES,
    RELIABLE_METRES,
    Echo,
    NextStep,
    Point,
    Reflector,
    RoomEstimate,
    WallEstimate,
    as_point,
    assign_side_names,
)
from rgi_jax.table import format_notebook_html, format_report

__all__ = [
    "RELIABLE_DEGREES",
    "RELIABLE_METRES",
    "Echo",
    "NextStep",
    "Point",
    "Reflector",
    "Result",
    "WallEstimate",
    "as_point",
    "assign_side_names",
]


@dataclass(frozen=True)
class Result(RoomEstimate):
    """An estimated room, with the attributes of `RoomEstimate`. It prints as a table."""

    @property
    def has_decay(self) -> bool:
        """Whether a decay time was measured that a room with these echoes can have."""
        if self.acoustics is None or not any(self.acoustics.decay_time.values()):
            return False
        specular, areas = self._get_specular_fractions()
        absorption = self._compute_mean_absorption(np.array([REFERENCE_FREQUENCY]))
        return not is_decay_truncated(float(absorption[0]), np.average(specular, weights=areas))

    def compute_materials(
        self, frequencies: Float[np.ndarray, "bands"]
    ) -> tuple[Float[np.ndarray, "surfaces bands"], Float[np.ndarray, "surfaces bands"]]:
        """Compute materials that reproduce both the measured decay and the early echoes.

        Args:
            frequencies: The centres of the bands, in hertz.

        Returns:
            The absorption and the scattering coefficients, in the order of `surfaces`. Unless
            `has_decay`, the absorption is that of `room` and nothing is scattered.
        """
        if not self.has_decay:
            absorption = np.outer(self.room.absorption, np.ones(len(frequencies)))
            return absorption, np.zeros_like(absorption)
        mean_absorption = self._compute_mean_absorption(frequencies)
        return split_specular_loss(*self._get_specular_fractions(), mean_absorption)

    def to_pyroomacoustics(self, fs: int = 48_000, max_order: int = 5) -> Any:
        """Convert the room to pyroomacoustics, with the materials of `compute_materials`.

        If `has_decay`, ray tracing is enabled, since image sources alone ignore
        scattering and end early. Reflectors are omitted, since their extent is unknown.

        Args:
            fs: The sample rate in hertz.
            max_order: The maximum order of the image sources.

        Returns:
            A `pyroomacoustics.Room` in the same frame. The array's elements are its sources, so
            `rir[0][channel]` matches the input's channel.
        """
        import pyroomacoustics as pra

        base_frequency = pra.constants.get("octave_bands_base_freq")
        centres = pra.acoustics.AntoniOctaveFilterBank(base_frequency, fs).centers
        materials = self.compute_materials(centres if self.has_decay else centres[:1])
        walls = [
            pra.wall_factory(face.T, absorption, scattering, name=name)
            for (name, face), absorption, scattering in zip(
                self.faces.items(), *materials, strict=True
            )
        ]
        model = pra.Room(walls, fs=fs, max_order=max_order, ray_tracing=self.has_decay)
        model.set_sound_speed(self.speed_of_sound)
        for element in self.element_positions:
            model.add_source(element)
        model.add_microphone_array(np.transpose(self.microphones))
        return model

    def _get_specular_fractions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the energy fraction that each surface reflects specularly, and its area."""
        room = self.room.polygon
        is_detected = [not self.walls[name].is_open for name in self.surfaces]
        return (1 - np.asarray(room.absorption)) * is_detected, np.asarray(room.surface_areas)

    def _compute_mean_absorption(self, frequencies: np.ndarray) -> np.ndarray:
        assert self.acoustics is not None
        room = self.room.polygon
        mean_free_time = float(4 * room.volume / (room.surface_areas.sum() * self.speed_of_sound))
        decay_times = interpolate_decay_times(self.acoustics.decay_time, frequencies)
        return compute_mean_absorption(decay_times, mean_free_time)

    def __str__(self) -> str:
        return format_report(self)

    def _repr_html_(self) -> str:
        """Return the table and the floor plan, for Jupyter."""
        from rgi_jax.plot.figures import drawing  # matplotlib is slow to import
        from rgi_jax.plot.rendering import encode_figure

        return format_notebook_html(self, encode_figure(drawing(self), ".svg"))
