"""Embed a file's checksum in its own metadata, so that any later edit can be detected.

A writer stores `format_signature(kind)`, which ends in a placeholder, as the name of the generating
program. `write_checksum` then overwrites the placeholder with a digest of all the other bytes.
"""

import hashlib
import os
import re
import zlib
from pathlib import Path
from typing import BinaryIO, NamedTuple

DIGEST_LENGTH = 32  # hexadecimal digits
PLACEHOLDER = "0" * DIGEST_LENGTH
SIGNATURE = re.compile(rb"rgi_jax (?P<kind>[a-z]+) (?P<digest>[0-9a-f]{%d})" % DIGEST_LENGTH)
SEARCH_BYTES = 65_536  # metadata lies at the start of a file, or near the end of a PDF or glTF
PNG_MAGIC = b"\x89PNG"
PNG_CRC_BYTES = 4
BLOCK_BYTES = 1 << 20


class _Signature(NamedTuple):
    kind: str
    digest: bytes
    offset: int  # of the digest in the file
    is_png: bool


def format_signature(kind: str) -> str:
    """Return the generator name for an output of this `kind`, with a placeholder checksum."""
    return f"rgi_jax {kind} {PLACEHOLDER}"


def write_checksum(path: Path) -> None:
    """Replace the placeholder in the file at `path`. A file without one is left as it is."""
    with path.open("rb+") as file:
        signature = _find_signature(file)
        if signature is None or signature.digest != PLACEHOLDER.encode():
            return
        replacement = _compute_digest(file, signature)
        if signature.is_png:  # the digest ends a text chunk, whose CRC follows it
            file.seek(0)
            header = file.read(signature.offset)
            crc = zlib.crc32(header[header.rindex(b"tEXt") :] + replacement)
            replacement += crc.to_bytes(PNG_CRC_BYTES)
        file.seek(signature.offset)
        file.write(replacement)


def has_valid_checksum(path: Path, kind: str) -> bool:
    """Return whether the file at `path` is an unmodified output of this `kind`."""
    with path.open("rb") as file:
        signature = _find_signature(file)
        return (
            signature is not None
            and signature.kind == kind
            and signature.digest == _compute_digest(file, signature)
        )


def _find_signature(file: BinaryIO) -> _Signature | None:
    size = file.seek(0, os.SEEK_END)
    for start in (0, max(size - SEARCH_BYTES, 0)):
        file.seek(start)
        block = file.read(SEARCH_BYTES)
        if match := SIGNATURE.search(block):
            is_png = start == 0 and block.startswith(PNG_MAGIC)
            offset = start + match.start("digest")
            return _Signature(match["kind"].decode(), match["digest"], offset, is_png)
    return None


def _compute_digest(file: BinaryIO, signature: _Signature) -> bytes:
    """Hash `file` without the stored digest, and without a CRC that depends on it."""
    file.seek(0)
    digest = hashlib.sha256(file.read(signature.offset))
    file.seek(DIGEST_LENGTH + PNG_CRC_BYTES * signature.is_png, os.SEEK_CUR)
    while block := file.read(BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()[:DIGEST_LENGTH].encode()
