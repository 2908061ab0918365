"""Repair of JAX's persistent compilation cache.

JAX writes an entry non-atomically and never overwrites it. An entry that a full disk truncated
would therefore cause a warning and a recompilation in every later process.
"""

import glob
import re
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

CACHE_WARNING = r"Error (reading|writing) persistent compilation cache entry for '([^']+)'"


def enable_cache_repair() -> None:
    """Delete a corrupted cache entry when JAX warns about it, so that JAX writes it again.

    This replaces `warnings.showwarning` for the whole process, so only entry points call it.
    It does not import JAX.
    """
    show_original = warnings.showwarning

    def show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        match = re.match(CACHE_WARNING, str(message))
        is_repaired = match and _delete_corrupted_entries(match[2])
        # A failed write is still reported, because its cause persists.
        if not (match and is_repaired and match[1] == "reading"):
            show_original(message, *args, **kwargs)

    warnings.showwarning = show_warning
    warnings.filterwarnings("always", CACHE_WARNING)


def _delete_corrupted_entries(program_name: str) -> bool:
    """Delete the entries of `program_name` that do not decompress; return whether any did not.

    Where JAX compresses with Zstandard, that is every entry of this program.
    """
    import jax

    directory = Path(jax.config.values["jax_compilation_cache_dir"])
    has_deleted = False
    for path in directory.glob(f"{glob.escape(program_name)}-*-cache"):
        with suppress(OSError):
            try:
                zlib.decompress(path.read_bytes())
            except zlib.error:
                path.unlink()
                has_deleted = True
    return has_deleted
