"""Decoding text files from editors and spreadsheets."""

import re
from pathlib import Path

from rgi_jax.io.limits import MAX_TEXT_BYTES, check_byte_count

NUMBER = re.compile(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)
# Numbers are ASCII except for some locales' minus sign, so dropping NUL also decodes UTF-16.
REPLACEMENTS = {"\0": "", "\N{MINUS SIGN}": "-", "\xa0": " ", "\r\n": "\n", "\r": "\n"}


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Read and decode a text file of at most `limit` bytes."""
    check_byte_count(path.stat().st_size, limit)
    return decode_text(path.read_bytes())


def decode_text(content: bytes) -> str:
    """Decode `content`, and normalise line endings, spaces and minus signs."""
    text = content.decode("utf-8-sig", "replace").lstrip("\N{REPLACEMENT CHARACTER}")
    # `str.translate` is a hundred times slower on non-ASCII text.
    for old, new in REPLACEMENTS.items():
        if old[0] in text:
            text = text.replace(old, new)
    return text
