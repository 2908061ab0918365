"""Generating an exponential sweep on each channel in sequence, and the sweep file format."""

import json
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.io.checks import check_file, prefix_errors
from rgi_jax.io.readers.audio import open_audio, read_audio
from rgi_jax.io.writers.wav import create_wav
from rgi_jax.measurement import MAX_CHANNELS, MIN_CHANNELS, check_rate
from rgi_jax.sweep.deconvolution import MIN_FREQUENCY
from rgi_jax.sweep.excitation import (
    EARLY_SECONDS,
    MIN_GAP_SECONDS,
    Burst,
    Excitation,
    Signal,
)

FORMAT_VERSION = 2  # version 1 has no lead-in
MAX_FREQUENCY, MAX_FRACTION_OF_RATE = 20_000.0, 0.45  # the sweep ends at the lower of the two
FADE_IN_OCTAVES, FADE_OUT_OCTAVES = 1.0, 0.25  # an abrupt end would click, and ring in the response
MIN_SECONDS = 0.5  # in a shorter sweep, the harmonic responses lie too near the direct sound
LEAD_IN_LEVEL = 0.05  # of the sweep's peak: above the standby threshold of players
MAX_TOTAL_SECONDS = 900.0
MAX_FILE_BYTES = 4_000_000_000  # the WAV format's limit


@dataclass(frozen=True)
class Sweep:
    """An excitation for an array of loudspeakers.

    Channel 0 plays again halfway and at the end. The arrival times of these repeats give the drift
    between the playback and recording clocks, and distinguish drift from lost samples.

    Attributes:
        channels: The number of loudspeakers; 1 for a microphone array.
        fs: The playback sample rate, in hertz.
        seconds: The length of each sweep. Doubling it reduces the noise by 3 dB.
        gap: The seconds of silence around each sweep, and the length of the responses.
        level_db: The peak level, in dB relative to full scale.
        lead_in: The seconds of low-level noise at the start, for players that unmute slowly.

    Raises:
        InputError: If an attribute is out of range.
    """

    channels: int
    fs: int = 48_000
    seconds: float = 2.0
    gap: float = 0.5
    level_db: float = -12.0
    lead_in: float = 5.0

    def __post_init__(self) -> None:
        check_rate(self.fs)
        if not (self.channels == 1 or MIN_CHANNELS <= self.channels <= MAX_CHANNELS):
            raise InputError(
                f"--channels must be from {MIN_CHANNELS} to {MAX_CHANNELS}, or 1 for a microphone "
                f"array, not {self.channels}."
            )
        for option, value, lower_bound in (
            ("--seconds", self.seconds, MIN_SECONDS),
            ("--gap", self.gap, MIN_GAP_SECONDS),
            ("--lead-in", self.lead_in, 0),
        ):
            if not value >= lower_bound:
                raise InputError(f"{option} must be at least {lower_bound} s, not {value:g}.")
        if not -60 <= self.level_db <= 0:
            raise InputError(f"--level-db must be from -60 to 0, not {self.level_db:g}.")
        if not self.duration <= MAX_TOTAL_SECONDS:
            raise InputError(
                f"the sweeps would last {self.duration:.0f} s in total, but the limit is "
                f"{MAX_TOTAL_SECONDS:.0f} s. Reduce --seconds or --gap."
            )

    @property
    def order(self) -> list[int]:
        """The channel that plays each sweep."""
        half = (self.channels + 1) // 2
        return [*range(half), 0, *range(half, self.channels), 0]

    @property
    def duration(self) -> float:
        """The length of the whole excitation, in seconds."""
        return self.lead_in + self.gap + len(self.order) * (self.seconds + self.gap)

    @property
    def period(self) -> int:
        """The samples from the start of one sweep to the start of the next."""
        return round((self.seconds + self.gap) * self.fs)

    @property
    def samples(self) -> int:
        """The length of the whole excitation, in samples."""
        return self.excitation.bursts[-1].start + self.period

    @cached_property
    def excitation(self) -> Excitation:
        """The schedule of the sweeps."""
        waveform, gap_samples = self.generate_waveform(), round(self.gap * self.fs)
        first_start = len(self._lead_in_noise) + gap_samples
        bursts = tuple(
            Burst(channel, first_start + index * self.period, waveform)
            for index, channel in enumerate(self.order)
        )
        margin = round(EARLY_SECONDS * self.fs)
        return Excitation(bursts, self.channels, self.fs, gap_samples, margin)

    def generate_waveform(self) -> Signal:
        """Return the samples of one sweep."""
        times = np.arange(int(self.seconds * self.fs)) / self.fs
        span = np.log2(min(MAX_FREQUENCY, MAX_FRACTION_OF_RATE * self.fs) / MIN_FREQUENCY)
        octaves = span * times / self.seconds
        phase = 2 * np.pi * MIN_FREQUENCY * self.seconds / (span * np.log(2)) * (2**octaves - 1)
        fade = np.minimum(octaves / FADE_IN_OCTAVES, (span - octaves) / FADE_OUT_OCTAVES).clip(0, 1)
        return 10 ** (self.level_db / 20) * np.sin(np.pi / 2 * fade) ** 2 * np.sin(phase)

    def signals(self) -> Float[np.ndarray, "channels samples"]:
        """Return the whole excitation, with one row for each loudspeaker."""
        return self.generate_frames(0, self.samples).T

    def generate_frames(self, start: int, count: int) -> Float[np.ndarray, "count channels"]:
        """Return `count` interleaved frames from frame `start`, with zeros past the end."""
        frames = np.zeros((count, self.channels), np.float32)
        noise = self._lead_in_noise[start : start + count]
        frames[: len(noise)] = noise[:, None]
        for channel, offset, waveform in self.excitation.bursts:
            begin, end = max(start, offset), min(start + count, offset + len(waveform))
            if begin < end:
                frames[begin - start : end - start, channel] = waveform[
                    begin - offset : end - offset
                ]
        return frames

    def save(self, path: str | os.PathLike, *, pad_channels: bool = False) -> None:
        """Write the excitation as 16-bit WAV, with these settings in its comment for `load`.

        Args:
            path: The file to write. An existing file is replaced.
            pad_channels: Add a silent channel to an odd count. Players send a mono file to both
                stereo outputs, and some copy the last of an odd count to the next output.

        Raises:
            InputError: If the file would exceed 4 GB, or cannot be written.
        """
        padding = self.channels % 2 if pad_channels else 0
        channel_count = self.channels + padding
        if (byte_count := 2 * channel_count * self.duration * self.fs) > MAX_FILE_BYTES:
            raise InputError(
                f"{path} would take {byte_count / 1e9:.1f} GB, but WAV files are limited to "
                f"{MAX_FILE_BYTES / 1e9:g} GB. Reduce --seconds or --fs."
            )
        with create_wav(path, channel_count, self.fs, "PCM_16", "sweep") as file:
            file.comment = json.dumps({"version": FORMAT_VERSION, "sweep": asdict(self)})
            for start in range(0, self.samples, self.fs):
                frames = self.generate_frames(start, min(self.fs, self.samples - start))
                file.write(np.pad(frames, ((0, 0), (0, padding))))

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Sweep":
        """Read the settings of a sweep file.

        Args:
            path: A file that `save` wrote.

        Returns:
            The sweep that the file holds.

        Raises:
            InputError: If the file's comment holds no valid settings.
        """
        with prefix_errors(path):
            if (settings := read_settings(Path(path))) is None:
                raise InputError(
                    "the file's comment holds no sweep settings. "
                    "Run `rgi sweep make` again with the same options."
                )
            try:
                return cls(**settings)
            except TypeError as error:
                raise InputError(
                    f"the sweep settings in the comment are damaged ({error})."
                ) from error

    @cached_property
    def _lead_in_noise(self) -> Signal:
        noise = np.random.default_rng(0).uniform(-1, 1, round(self.lead_in * self.fs))
        return LEAD_IN_LEVEL * 10 ** (self.level_db / 20) * noise


def load_excitation(path: str | os.PathLike) -> Sweep | Excitation:
    """Read the excitation in an audio file, for `decode`.

    Args:
        path: The file that was played.

    Returns:
        The `Sweep` in the file's comment if there is one, or else an `Excitation` of its samples.

    Raises:
        InputError: If the file is invalid, or its channels do not play in sequence.
    """
    with prefix_errors(path):
        if read_settings(Path(path)) is None:
            audio = read_audio(Path(path), MAX_TOTAL_SECONDS)
            return Excitation.from_signals(audio.rirs, audio.fs)
    return Sweep.load(path)


def read_settings(path: Path) -> dict[str, Any] | None:
    """Return the sweep settings in a file's comment, migrated to `FORMAT_VERSION`, or None."""
    check_file(path, MAX_FILE_BYTES)
    with open_audio(path) as file:
        comment = file.comment
    try:
        record = json.loads(comment)
        version, settings = int(record["version"]), dict(record["sweep"])
    except (ValueError, KeyError, TypeError):
        return None
    if version > FORMAT_VERSION:
        raise InputError(
            f"the sweep file has version {version}, newer than {FORMAT_VERSION}. Upgrade rgi_jax."
        )
    return settings | {"lead_in": 0.0} if version == 1 else settings
