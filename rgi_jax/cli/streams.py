"""Tolerance of a closed standard error."""

import io
import os
import sys
from contextlib import suppress
from typing import Any

STDERR_DESCRIPTOR = 2


class _ErrorIgnoringFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        with suppress(OSError):
            return super().write(data)
        return memoryview(data).nbytes


def suppress_stderr_errors() -> None:
    """Discard writes to standard error that fail. This is process-wide, so for entry points."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115  # stays open until exit
        return
    stream = _ErrorIgnoringFile(STDERR_DESCRIPTOR, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(
        stream, sys.stderr.encoding, "backslashreplace", write_through=True
    )
