"""The schedule of any excitation: which loudspeaker plays which waveform, and when."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.io.checks import check_finite_samples
from rgi_jax.measurement import MIN_CHANNELS, check_rate

Signal = Float[np.ndarray, "_samples"]

MAX_RESPONSE_SECONDS = 0.5  # a response is shorter if the next loudspeaker starts sooner
PRE_ROLL_SECONDS = 0.04  # before the direct sound: 14 m of path, but after the harmonic responses
EARLY_SECONDS = 0.1  # the part of a response that holds the wall reflections
MIN_GAP_SECONDS = 0.2  # a shorter response would lack reflections
SILENCE_THRESHOLD = 1e-3  # of a channel's peak; above the dither of a 16-bit file
MIN_PAUSE_SECONDS = 0.05  # silence that ends a burst: longer than the period of any audible tone
MIN_BURST_LEVEL = 0.2  # of a channel's peak; a weaker burst is a lead-in or a timing marker
REPEAT_TOLERANCE = 0.02  # relative difference in length and energy between repeats of a burst
MAX_MISSING_FRACTION = 0.1  # of a waveform, lost to latency if the recording is as long as the file


class Burst(NamedTuple):
    """One waveform on one channel, beginning at sample `start` of the excitation."""

    channel: int
    start: int
    waveform: Signal


class Excitation(NamedTuple):
    """Any signal in which the loudspeakers play in sequence. Build one with `from_signals`.

    Attributes:
        bursts: In order of their start.
        channels: The number of loudspeakers.
        fs: The playback sample rate, in hertz.
        response_samples: The length of each decoded response.
        margin: The samples that the recording must hold after the end of a burst. If negative,
            that many may be missing at either end.
        alternatives: The file's other tracks, if it is one loudspeaker's. One may be an inverse
            filter, so `decode` uses the track that matches the recording.
    """

    bursts: tuple[Burst, ...]
    channels: int
    fs: int
    response_samples: int
    margin: int
    alternatives: tuple["Excitation", ...] = ()

    @classmethod
    def from_signals(
        cls, signals: Float[np.ndarray, "*channels samples"], fs: float
    ) -> "Excitation":
        """Segment a sweep, noise or any other broadband signal into bursts.

        Args:
            signals: The played samples. With fewer than 4 non-silent channels, or identical ones,
                they are one loudspeaker's signal, and `decode` finds which of them was played.
            fs: Their sample rate, in hertz.

        Returns:
            The excitation, for `decode`.

        Raises:
            InputError: If `signals` is silent, or its channels do not play in sequence.
        """
        check_rate(fs)
        tracks = np.atleast_2d(np.asarray(signals, np.float32))
        check_finite_samples(tracks)
        active = [track for track in tracks if np.ptp(track) > 0]
        if not active:
            raise InputError("the excitation is silent. Pass the file that was played.")
        if all(np.array_equal(active[0], track) for track in active):
            active = active[:1]
        if len(active) >= MIN_CHANNELS:
            return _split_into_bursts(tracks, fs)
        active.sort(key=np.var, reverse=True)
        strongest, *alternatives = (_split_into_bursts(track[None], fs) for track in active)
        return strongest._replace(alternatives=tuple(alternatives))

    @property
    def repeat_indices(self) -> list[int]:
        """The indices of the bursts of the most repeated channel, which measure clock drift."""
        [(channel, _)] = Counter(burst.channel for burst in self.bursts).most_common(1)
        return [index for index, burst in enumerate(self.bursts) if burst.channel == channel]


def _split_into_bursts(tracks: Float[np.ndarray, "channels samples"], fs: float) -> Excitation:
    bursts = _deduplicate_waveforms(
        Burst(channel, span.start, track[span])
        for channel, track in enumerate(tracks)
        if np.ptp(track) > 0
        for span in _find_burst_spans(track, fs)
    )
    intervals = np.diff([burst.start for burst in bursts])
    response_samples = int(intervals.min(initial=round(MAX_RESPONSE_SECONDS * fs)))
    if response_samples < MIN_GAP_SECONDS * fs:
        raise InputError(
            f"two channels start {response_samples / fs:.3f} s apart, but the loudspeakers must "
            f"play in sequence, at least {MIN_GAP_SECONDS} s apart. Pass the file that was played "
            "first, and the recording second."
        )
    margin = -int(MAX_MISSING_FRACTION * min(len(burst.waveform) for burst in bursts))
    return Excitation(bursts, len(tracks), round(fs), response_samples, margin)


def _find_burst_spans(track: Signal, fs: float) -> list[slice]:
    """Return one span for each burst if all repeat the first, and otherwise one over them all."""
    level = np.abs(track) / np.abs(track).max()
    active_indices = np.flatnonzero(level > SILENCE_THRESHOLD)
    pauses = np.flatnonzero(np.diff(active_indices) > MIN_PAUSE_SECONDS * fs) + 1
    runs = [run for run in np.split(active_indices, pauses) if level[run].max() > MIN_BURST_LEVEL]
    spans = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]
    features = np.array([(span.stop - span.start, np.sum(level[span] ** 2)) for span in spans])
    are_separated = all(np.diff([span.start for span in spans]) >= MIN_GAP_SECONDS * fs)
    if are_separated and np.allclose(features, features[0], rtol=REPEAT_TOLERANCE):
        return spans
    return [slice(spans[0].start, spans[-1].stop)]


def _deduplicate_waveforms(bursts: Iterable[Burst]) -> tuple[Burst, ...]:
    """Sort `bursts`, and share one array among equal waveforms so that each is searched once."""
    unique: dict[bytes, Signal] = {}
    return tuple(
        burst._replace(waveform=unique.setdefault(burst.waveform.tobytes(), burst.waveform))
        for burst in sorted(bursts, key=lambda burst: burst.start)
    )
