"""Size limits, which are checked on a file's header before any sample is loaded."""

from rgi_jax.errors import InputError
from rgi_jax.measurement import MAX_CHANNELS, MAX_SECONDS, check_rate

MAX_SAMPLES = 100_000_000  # over all channels: 400 MB, or 4 s of 128 channels at 192 kHz
MAX_BYTES = 1_000_000_000  # holds MAX_SAMPLES in double precision
MAX_TEXT_BYTES = 100_000_000  # parsing needs ten times the file's size; exports are under 20 MB
TRIM_ADVICE = "Save only the first second or two of the responses."


def check_byte_count(byte_count: int, limit: int = MAX_BYTES) -> None:
    """Reject a file of more than `limit` bytes."""
    if byte_count > limit:
        raise InputError(
            f"the file holds {_format_above_limit(byte_count / 1e6, limit / 1e6)} MB, but the "
            f"limit is {limit / 1e6:,.0f} MB. {TRIM_ADVICE}"
        )


def check_shape(
    channel_count: int, sample_count: int, fs: float, max_seconds: float = MAX_SECONDS
) -> None:
    """Reject an unsupported sample rate, channel count or duration."""
    check_rate(fs)
    if channel_count * sample_count == 0:
        raise InputError("the file holds no samples.")
    if channel_count > MAX_CHANNELS:
        raise InputError(f"the file has {channel_count} channels, but the limit is {MAX_CHANNELS}.")
    if sample_count / fs > max_seconds:
        seconds = _format_above_limit(sample_count / fs, max_seconds)
        raise InputError(f"the signal lasts {seconds} s, but the limit is {max_seconds:g} s.")
    check_sample_count(channel_count * sample_count)


def check_sample_count(sample_count: int) -> None:
    """Reject more than `MAX_SAMPLES` samples over all channels."""
    if sample_count > MAX_SAMPLES:
        raise InputError(
            f"the file has {sample_count:,} samples in total, but the limit is {MAX_SAMPLES:,}. "
            + TRIM_ADVICE
        )


def _format_above_limit(value: float, limit: float) -> str:
    """Format `value` with the fewest decimals that show it to exceed `limit`."""
    decimals = next((count for count in range(9) if round(value, count) > limit), 9)
    return f"{value:,.{decimals}f}"
