"""Playing and recording a sweep through PortAudio, with the `measure` extra."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.sweep.generation import Sweep

Device = int | str | None

TAIL_SECONDS = 2.0  # recorded after the excitation ends; covers a wireless player's latency
STALL_TIMEOUT = 10.0  # seconds without progress, after which a device counts as stopped
POLL_INTERVAL = 0.02  # seconds
MIN_BUFFER_SIZE, MAX_BUFFER_SECONDS = 16, 0.5  # frames, and a latency that the tail can absorb
SUGGESTED_BUFFER_SIZE = 4096  # frames; two of them last 0.17 s at 48 kHz
LIST_ADVICE = "`rgi sweep measure --list-devices` lists the devices."


class RecordingError(InputError):
    """A fault during recording. `recording` holds the captured samples, one row for each input."""

    def __init__(self, message: str, recording: np.ndarray) -> None:
        super().__init__(message)
        self.recording = recording


def list_devices(*, asio: bool = False) -> str:
    """Describe the audio devices.

    Args:
        asio: Include ASIO devices, on Windows.

    Returns:
        One line for each device: its number, name, host API, and input and output counts.

    Raises:
        InputError: If `sounddevice` or PortAudio is not installed.
    """
    with _load_sounddevice(asio) as sounddevice:
        return str(sounddevice.query_devices()) or "There are no sound devices."


def play_and_record(
    sweep: Sweep,
    inputs: Sequence[int] = (0,),
    *,
    input_device: Device = None,
    output_device: Device = None,
    buffer_size: int | None = None,
    asio: bool = False,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Float[np.ndarray, "inputs samples"]:
    """Play a sweep and record it.

    Args:
        sweep: The excitation, which plays on the output device's first channels.
        inputs: The input channels to record, counted from 0.
        input_device: A number from `list_devices`, or words of a name and its host API; by
            default the system's device.
        output_device: The same, for playback.
        buffer_size: The frames in each audio buffer; by default the driver's high-latency setting.
        asio: Include ASIO devices, on Windows. It must be set in the first call of a process.
        progress: Wraps the range of elapsed seconds, as `tqdm` does.

    Returns:
        The recording at `sweep.fs`, for `decode`.

    Raises:
        RecordingError: If samples were lost or a device stopped. It holds what was recorded.
        InputError: If an argument is invalid, or a device cannot be opened.
    """
    if not inputs or min(inputs) < 0 or len(set(inputs)) < len(inputs):
        raise InputError(f"--inputs must be distinct, and count from 0, not {list(inputs)}.")
    max_buffer_size = round(MAX_BUFFER_SECONDS * sweep.fs)
    settings: dict[str, Any] = {"samplerate": sweep.fs, "dtype": "float32", "latency": "high"}
    if buffer_size is not None:
        if not MIN_BUFFER_SIZE <= buffer_size <= max_buffer_size:
            raise InputError(
                f"--buffer-size must be from {MIN_BUFFER_SIZE} to {max_buffer_size} frames, "
                f"not {buffer_size}."
            )
        # The block size alone does not enlarge the driver's buffer; the latency does.
        settings |= {"blocksize": buffer_size, "latency": 2 * buffer_size / sweep.fs}
    session = _Session(sweep, inputs)
    try:
        with _load_sounddevice(asio) as sounddevice, ExitStack() as streams:
            for stream in _iter_streams(
                sounddevice, session, input_device, output_device, settings
            ):
                streams.enter_context(stream)
            for second in progress(range(-(-session.frame_count // sweep.fs))):
                session.wait_for_frames(min((second + 1) * sweep.fs, session.frame_count))
    except InputError as error:
        if not session.blocks:
            raise
        raise RecordingError(str(error), session.get_recording()) from error
    if session.dropouts:
        frame, flags = session.dropouts[0]
        suggestion = min(max(SUGGESTED_BUFFER_SIZE, 2 * (buffer_size or 0)), max_buffer_size)
        raise RecordingError(
            f"the audio device lost samples in {len(session.dropouts)} of its buffers, first at "
            f"{frame / sweep.fs:.1f} s ({flags}), so the timing is invalid. Close other programs, "
            f"and measure again with --buffer-size {suggestion}.",
            session.get_recording(),
        )
    return session.get_recording()


class _Session:
    """The callbacks for PortAudio's threads, and their progress."""

    def __init__(self, sweep: Sweep, inputs: Sequence[int]) -> None:
        self.sweep, self.inputs = sweep, list(inputs)
        self.frame_count = sweep.samples + round(TAIL_SECONDS * sweep.fs)
        self.played_count = self.recorded_count = 0
        self.blocks: list[np.ndarray] = []
        self.dropouts: list[tuple[int, str]] = []  # the playback position and the status flags

    def play_block(self, output: np.ndarray, count: int, _time: Any, status: Any) -> None:
        self._log_status(status)
        output[:, : self.sweep.channels] = self.sweep.generate_frames(self.played_count, count)
        output[:, self.sweep.channels :] = 0
        self.played_count += count

    def record_block(self, block: np.ndarray, count: int, _time: Any, status: Any) -> None:
        self._log_status(status)
        self.blocks.append(block[:, self.inputs])  # copies, because PortAudio reuses the buffer
        self.recorded_count += count

    def process_duplex(
        self, block: np.ndarray, output: np.ndarray, count: int, _time: Any, status: Any
    ) -> None:
        self.record_block(block, count, _time, status)
        self.play_block(output, count, _time, None)

    def wait_for_frames(self, count: int) -> None:
        deadline = time.monotonic() + STALL_TIMEOUT
        while min(self.played_count, self.recorded_count) < count:
            if time.monotonic() > deadline:
                kind = "output" if self.played_count < count else "input"
                raise InputError(
                    f"the {kind} device has stopped: it timed out after {STALL_TIMEOUT:g} s. "
                    "Check that it is still connected."
                )
            time.sleep(POLL_INTERVAL)

    def get_recording(self) -> Float[np.ndarray, "inputs samples"]:
        return np.concatenate(self.blocks).T

    def _log_status(self, status: Any) -> None:
        # Streams often underflow as they start. Before the first sweep, that only adds latency.
        if status and self.sweep.excitation.bursts[0].start < self.played_count <= self.frame_count:
            self.dropouts.append((self.played_count, str(status)))


def _iter_streams(
    sounddevice: Any,
    session: _Session,
    input_device: Device,
    output_device: Device,
    settings: dict[str, Any],
) -> Iterator[Any]:
    """Open one duplex stream for one device, which ASIO requires, or else one for each device."""
    input_count, output_count = max(session.inputs) + 1, session.sweep.channels
    recorder = _find_device(sounddevice, input_device, "input", input_count)
    player = _find_device(sounddevice, output_device, "output", output_count)
    # With an odd count, PortAudio on ALSA copies the last channel to the next output.
    output_count = min(output_count + output_count % 2, player["max_output_channels"])
    if recorder["index"] == player["index"]:
        yield sounddevice.Stream(
            device=player["index"],
            channels=(input_count, output_count),
            callback=session.process_duplex,
            **settings,
        )
        return
    yield sounddevice.InputStream(
        device=recorder["index"], channels=input_count, callback=session.record_block, **settings
    )
    yield sounddevice.OutputStream(
        device=player["index"], channels=output_count, callback=session.play_block, **settings
    )


@contextmanager
def _load_sounddevice(asio: bool) -> Iterator[Any]:
    """Import `sounddevice`, and convert PortAudio's errors to `InputError`."""
    if asio:
        os.environ.setdefault("SD_ENABLE_ASIO", "1")  # read once, on import
    try:
        import sounddevice
    except ImportError as error:
        raise InputError(
            "playback needs sounddevice: install rgi-jax with the extra [measure]."
        ) from error
    except OSError as error:
        raise InputError(
            "playback needs the PortAudio library: on Debian, install libportaudio2."
        ) from error
    try:
        yield sounddevice
    except sounddevice.PortAudioError as error:
        raise InputError(
            f"the audio device failed: {error.args[0]}. Check that it supports --fs, and that no "
            "other program is using it."
        ) from error


def _find_device(sounddevice: Any, query: Device, kind: str, channel_count: int) -> dict[str, Any]:
    """Return the `kind` ("input" or "output") device, which must have `channel_count` channels."""
    advice = LIST_ADVICE
    if sys.platform == "win32" and "SD_ENABLE_ASIO" not in os.environ:
        advice += " Many interfaces expose all their channels only with --asio."
    try:
        device = sounddevice.query_devices(query, kind)
    except (ValueError, sounddevice.PortAudioError) as error:
        cause, *matches = str(error).strip().splitlines()
        if matches:  # Windows lists each device once for every host API
            raise InputError(
                f"--{kind}-device {query!r} matches several devices: {'; '.join(matches)}. Pass "
                "one of these numbers, or add the host API to the name, as in "
                f'"{query} {matches[0].rpartition(", ")[2]}".'
            ) from error
        raise InputError(f"no {kind} device can be selected ({cause}). {advice}") from error
    if (max_count := device[f"max_{kind}_channels"]) < channel_count:
        raise InputError(
            f"{device['name']} has {max_count} {kind} channels, but {channel_count} are needed. "
            + advice
        )
    return device
