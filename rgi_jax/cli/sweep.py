"""`rgi sweep`: write an excitation and decode its recording, or play, record and decode at once."""

import os
import sys
from dataclasses import dataclass, fields
from functools import partial
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import OmitSubcommandPrefixes, Positional, arg, subcommand

from rgi_jax.cli.terminal import escape_control_characters, print_saved
from rgi_jax.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from rgi_jax.io.writers.provenance import OutputKind
    from rgi_jax.sweep import Decoded, Sweep

OUTPUT_PEAK = 0.5  # of the saved responses: 6 dB of headroom for resampling


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    fs: Annotated[int, arg(metavar="HZ")] = 48_000
    """The playback sample rate."""
    seconds: Annotated[float, arg(metavar="S")] = 2.0
    """The length of each sweep. Doubling it reduces the noise by 3 dB."""
    gap: Annotated[float, arg(metavar="S")] = 0.5
    """The silence after each sweep, and the length of the responses."""
    level_db: Annotated[float, arg(metavar="DB")] = -12.0
    """The peak level, relative to full scale."""
    lead_in: Annotated[float, arg(metavar="S")] = 5.0
    """The low-level noise at the start, for players that unmute slowly."""

    def build_sweep(self, channels: int) -> "Sweep":
        from rgi_jax.sweep import Sweep

        return Sweep(channels, self.fs, self.seconds, self.gap, self.level_db, self.lead_in)


@dataclass(frozen=True)
class Make(SweepOptions):
    """Write a file that plays a sweep from each loudspeaker in sequence."""

    out: Annotated[Positional[Path], arg(metavar="SWEEP.wav")]
    """The file to write, with one channel for each loudspeaker."""
    channels: Annotated[int, arg(metavar="N")]
    """The number of loudspeakers; 1 for a microphone array."""
    pad_channels: bool = False
    """Add a silent channel to an odd count, so that no player sends one channel to two outputs."""

    def run(self) -> int:
        from rgi_jax.io.writers.provenance import check_replaceable

        sweep = self.build_sweep(self.channels)
        check_replaceable([self.out], "sweep")
        sweep.save(self.out, pad_channels=self.pad_channels)
        print_saved(self.out)
        if sweep.channels % 2 and not self.pad_channels:
            behaviour = "A stereo player sends" if sweep.channels == 1 else "Some players send"
            print(
                f"{behaviour} channel {sweep.channels - 1} of this file to two outputs. If output "
                f"{sweep.channels} (from 0) has a loudspeaker, make the file with --pad-channels."
            )
        print(
            f"Start recording, play all {sweep.duration:.0f} s of it, stop, and then run:\n"
            "  rgi sweep decode SWEEP.wav RECORDING.wav --out responses.wav"
        )
        return 0


@dataclass(frozen=True)
class Decode:
    """Deconvolve the recording of the sweeps into responses that `rgi infer` reads."""

    sweep: Annotated[Positional[Path], arg(metavar="SWEEP.wav")]
    """The file that was played: from `rgi sweep make`, or any other sweep or noise."""
    recording: Annotated[Positional[Path], arg(metavar="RECORDING")]
    """The microphone signal, as WAV or FLAC at any rate."""
    out: Annotated[Path, arg(metavar="OUT.wav")]
    """The file to write, with one response for each element."""
    channel: Annotated[int | None, arg(metavar="N")] = None
    """Which of the recording's channels is the microphone, counting from 0."""
    allow_silent: bool = False
    """Accept loudspeakers that did not play, or a majority of silent inputs."""
    skip_channels: Annotated[tuple[int, ...], arg(metavar="N ...")] = ()
    """Channels of the recording to omit, counted from 0: a loopback, or unused inputs."""

    def run(self) -> int:
        from rgi_jax.io.checks import check_file, prefix_errors
        from rgi_jax.io.readers.audio import read_audio
        from rgi_jax.io.writers.provenance import check_replaceable
        from rgi_jax.sweep import Excitation, decode, load_excitation
        from rgi_jax.sweep.generation import MAX_TOTAL_SECONDS, read_settings

        check_replaceable([self.out], "decoding", [self.sweep, self.recording])
        excitation = load_excitation(self.sweep)
        with prefix_errors(self.recording):
            check_file(self.recording)
            # Editors copy a file's comment, so a genuine recording may hold the settings too.
            if isinstance(excitation, Excitation) and read_settings(self.recording) is not None:
                raise InputError(
                    f"this is a sweep file, and {self.sweep} is not. Pass the file that was "
                    "played first, and the recording second."
                )
            recording = read_audio(self.recording, 2 * MAX_TOTAL_SECONDS)
            skip_channels = self.skip_channels
            if excitation.channels > 1 or self.channel is not None:
                microphone = self._find_microphone(recording.rirs)
                skip_channels = tuple(set(range(len(recording.rirs))) - {microphone})
            decoded = decode(
                recording.rirs,
                recording.fs,
                excitation,
                allow_silent=self.allow_silent,
                skip_channels=skip_channels,
            )
        _save_responses(decoded, self.out, "decoding")
        return 0

    def _find_microphone(self, tracks: "np.ndarray") -> int:
        """Return the index of the recording's only microphone channel."""
        from rgi_jax.io.readers.channels import select_channels

        candidates = select_channels(len(tracks), self.skip_channels).tolist()
        if self.channel is not None:
            if self.channel not in candidates:
                raise InputError(f"--channel must be one of {candidates}, not {self.channel}.")
            return self.channel
        # Recorders often save one microphone as stereo: duplicated, or next to a silent channel.
        first, *others = [index for index in candidates if tracks[index].any()] or candidates
        if all((tracks[index] == tracks[first]).all() for index in others):
            return first
        raise InputError(
            f"the recording has {len(tracks)} channels. Select the microphone's with --channel, "
            f"from 0 to {len(tracks) - 1}."
        )


@dataclass(frozen=True)
class Measure(SweepOptions):
    """Play the sweeps through a sound device, record them, and write the responses."""

    channels: Annotated[int | None, arg(metavar="N")] = None
    """The number of loudspeakers; 1 for a microphone array."""
    out: Annotated[Path | None, arg(metavar="OUT.wav")] = None
    """The file to write, with one response for each element. It must not exist."""
    inputs: Annotated[tuple[int, ...], arg(metavar="N [N ...]")] = (0,)
    """The input channel of the microphone, or of each in the array, counting from 0."""
    output_device: Annotated[int | str | None, arg(metavar="DEVICE")] = None
    """The playback device's number, or words of its name and host API; by default the system's."""
    input_device: Annotated[int | str | None, arg(metavar="DEVICE")] = None
    """The same for the recording device."""
    recording: Annotated[Path | None, arg(metavar="RECORDING.wav")] = None
    """Always save the recording, here. By default it is saved next to --out only on failure."""
    allow_silent: bool = False
    """Accept loudspeakers that did not play, or a majority of silent inputs."""
    buffer_size: Annotated[int | None, arg(metavar="FRAMES")] = None
    """The audio buffer size. Increase it if samples are lost."""
    asio: bool = False
    """Include ASIO devices, on Windows."""
    list_devices: bool = False
    """Print the sound devices, and play nothing."""

    def run(self) -> int:
        from rgi_jax.sweep import RecordingError, decode, list_devices, play_and_record

        if self.list_devices:
            print(
                *map(escape_control_characters, list_devices(asio=self.asio).splitlines()), sep="\n"
            )
            return 0
        if self.channels is None or self.out is None:
            raise InputError("pass --channels and --out to measure, or --list-devices.")
        sweep = self.build_sweep(self.channels)
        if (sweep.channels > 1) == (len(self.inputs) > 1):
            raise InputError(
                f"--channels {sweep.channels} conflicts with {len(self.inputs)} --inputs. Measure "
                "several loudspeakers with one microphone, or one loudspeaker with several."
            )
        _check_new_outputs([self.out, *filter(None, [self.recording])])
        from tqdm import tqdm

        print(f"Playing for {sweep.duration:.0f} s. Keep still.", file=sys.stderr)
        try:
            tracks = play_and_record(
                sweep,
                self.inputs,
                input_device=self.input_device,
                output_device=self.output_device,
                buffer_size=self.buffer_size,
                asio=self.asio,
                progress=partial(tqdm, desc="measuring", leave=False, disable=None),
            )
        except RecordingError as error:
            path = self._save_recording(error.recording, self.out)
            raise InputError(f"{error} The faulty recording is saved as {path}.") from error
        recording_path = self._save_recording(tracks, self.out) if self.recording else None
        try:
            decoded = decode(tracks, sweep.fs, sweep, allow_silent=self.allow_silent)
            _save_responses(decoded, self.out, "measurement")
        except BaseException as error:  # a measurement cannot be repeated, whatever the failure
            recording_path = recording_path or self._save_recording(tracks, self.out)
            if not isinstance(error, InputError):
                raise
            raise InputError(f"{error} {self._describe_recovery(recording_path)}") from error
        return 0

    def _save_recording(self, tracks: "np.ndarray", out: Path) -> Path:
        """Write `tracks` to --recording, or else to an unused name next to `out`."""
        from rgi_jax.io.writers.atomic import find_unused_path
        from rgi_jax.io.writers.wav import write_wav

        path = self.recording or find_unused_path(out.with_stem(f"{out.stem}-recording"))
        write_wav(path, tracks, self.fs, "measurement")
        print_saved(path)
        return path

    def _describe_recovery(self, path: Path) -> str:
        """Name the saved recording, and give the commands that decode it."""
        order = ""
        if self.inputs != tuple(range(len(self.inputs))):
            order = f", whose channels from 0 are inputs {' '.join(map(str, self.inputs))}"
        options = "".join(
            f" --{field.name.replace('_', '-')} {getattr(self, field.name)}"
            for field in fields(SweepOptions)
            if getattr(self, field.name) != field.default
        )
        return (
            f"The recording is saved as {path}{order}. To decode it, run `rgi sweep make sweep.wav "
            f"--channels {self.channels}{options}`, then `rgi sweep decode`."
        )


@dataclass(frozen=True)
class SweepSteps:
    """Measure responses: make sweeps and decode their recording, or do it all through a device."""

    step: OmitSubcommandPrefixes[
        Annotated[Make, subcommand("make")]
        | Annotated[Decode, subcommand("decode")]
        | Annotated[Measure, subcommand("measure")]
    ]

    def run(self) -> int:
        return self.step.run()


def _check_new_outputs(paths: list[Path]) -> None:
    """Require unused, writable paths before playback, because a measurement is irreplaceable."""
    from rgi_jax.io.suffixes import WAV_SUFFIXES, check_suffix
    from rgi_jax.io.writers.atomic import check_outputs

    check_outputs(paths)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InputError(f"--out and --recording must be different files, but both are {paths[0]}.")
    for path in paths:
        check_suffix(path, WAV_SUFFIXES)
        if path.exists():
            raise InputError(
                f"{path} exists, and a measurement replaces nothing. Choose another name."
            )


def _save_responses(decoded: "Decoded", out: Path, kind: "OutputKind") -> None:
    from rgi_jax.io.writers.wav import write_wav

    write_wav(out, decoded.rirs * (OUTPUT_PEAK / abs(decoded.rirs).max()), decoded.fs, kind)
    drift = (
        "" if isnan(decoded.drift_ppm) else f"drift of {decoded.drift_ppm:+z.1f} ppm corrected; "
    )
    print(
        f"{len(decoded.rirs)} response{'s' * (len(decoded.rirs) > 1)}; {drift}peak over noise "
        f"{decoded.snr_db.min():.0f} dB in the weakest, channel {decoded.snr_db.argmin()}.",
        *decoded.notes,
        sep="\n",
    )
    print_saved(out)
