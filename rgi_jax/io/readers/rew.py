"""Room EQ Wizard's "Export impulse response as text": a header, then one sample a line."""

import re
import warnings
from pathlib import Path

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.io.limits import check_shape
from rgi_jax.io.readers.options import ReadOptions
from rgi_jax.io.readers.text import NUMBER, read_text
from rgi_jax.measurement import MIN_CHANNELS, Measurement

SIGNATURE = re.compile(r"//[ \t]*Sample interval", re.I)
# The samples follow the last such line; older versions write no "Data start".
HEADER_LINE = re.compile(r"(//|Data start).*", re.I)
NO_REFERENCE = re.compile(r"^\W*(Excitation|Format):.*\b(no|without an?) timing ref", re.M | re.I)
LOST_TIMING_ADVICE = (
    "so the delays between channels are lost. Measure again with a loopback or an acoustic timing "
    "reference, and do not shift t = 0."
)
MAX_HEADER_BYTES = 16_384  # a header is under 1 kB, plus the user's notes
ZERO_TIME_TOLERANCE = 0.75  # samples: a peak that was shifted to t = 0 is within 0.5
# Each line holds one number, so a comma is a decimal mark. Spreadsheets add quotes and semicolons.
REPLACEMENTS = {",": ".", '"': " ", ";": " "}


def is_rew_export(text: str) -> bool:
    """Return whether `text` starts with the header of an impulse response export."""
    return bool(SIGNATURE.search(text, 0, MAX_HEADER_BYTES))


def check_timing_reference(channels: list[Measurement]) -> None:
    """Reject exports that all peak at t = 0. Older headers do not record a missing reference."""
    peak_times = (
        np.abs(export.rirs).argmax() + export.start_time * export.fs for export in channels
    )
    if len(channels) >= MIN_CHANNELS and all(abs(t) < ZERO_TIME_TOLERANCE for t in peak_times):
        raise InputError(
            "every export peaks at t = 0: they have no timing reference, or were aligned "
            f"afterwards, {LOST_TIMING_ADVICE}"
        )


def read_rew(path: Path, options: ReadOptions) -> Measurement:
    """Read one exported response, with its start time and its level before normalisation."""
    text = read_text(path)
    for old, new in REPLACEMENTS.items():
        text = text.replace(old, new)
    *_, last_header_line = HEADER_LINE.finditer(text, 0, MAX_HEADER_BYTES)
    header = text[: last_header_line.end()]
    if re.search(r"^[* \t]*IR is (the )?min(imum)? phase", header, re.M | re.I):
        raise InputError("a minimum-phase export has no timing. Export the measured response.")
    if NO_REFERENCE.search(header):
        raise InputError(f"the measurement had no timing reference, {LOST_TIMING_ADVICE}")
    interval = _parse_field(header, "Sample interval")
    sample_count = _parse_field(header, "Response length")
    fs = float(np.round(1 / interval)) if interval > 0 else 0.0
    check_shape(1, round(sample_count), fs)
    samples = _parse_samples(text[len(header) :])
    if len(samples) != sample_count:
        raise InputError(
            f"the file holds {len(samples)} samples, but the header states {sample_count:.0f}, "
            "so it is truncated or was edited. Export it again."
        )
    if re.search(r"^[* \t]*IR is normali[sz]ed", header, re.M | re.I):
        samples *= abs(_parse_field(header, "Peak value"))  # restores the relative channel levels
    return Measurement(samples[None], fs, start_time=_parse_field(header, "Start time"))


def _parse_field(header: str, label: str) -> float:
    """Parse the header line `number // label`."""
    match = re.search(rf"^[^\S\n]*({NUMBER.pattern})[^\S\n]*//\s*{label}", header, re.M | re.I)
    if not (match and np.isfinite(value := float(match[1]))):
        raise InputError(f"the header has no valid '{label}' line. Export the response again.")
    return value


def _parse_samples(body: str) -> np.ndarray:
    try:
        # NumPy before 2.3 only warns about invalid text, and parses whitespace alone as -1.
        with warnings.catch_warnings(action="error", category=DeprecationWarning):
            return np.fromstring(body.lstrip(), np.float32, sep=" ")
    except (ValueError, DeprecationWarning) as error:
        tokens = re.findall(r"\S+", body, re.ASCII)
        invalid = next((token for token in tokens if not NUMBER.fullmatch(token)), "")
        raise InputError(f"the sample {invalid[:40]!r} is not a number.") from error
