"""The standard streams: error messages, saved paths, progress bars and broken pipes."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import count, islice
from pathlib import Path
from typing import Any, TextIO, TypeVar

Item = TypeVar("Item")

PROGRESS_DELAY, REFRESH_SECONDS = 1.5, 0.25  # a quicker command shows nothing


class _BrokenPipeGuard:
    """A stream that discards its output once the reader, such as `head`, has closed the pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.is_pipe_closed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._suppress_broken_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._suppress_broken_pipe():
            self._stream.flush()

    @contextmanager
    def _suppress_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            self.is_pipe_closed = True
            # Otherwise the flush at interpreter exit prints an error.
            with Path(os.devnull).open("w") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())


@contextmanager
def suppress_broken_pipes() -> Iterator[None]:
    """Suppress `BrokenPipeError` on the standard streams, so that a command saves its files."""
    out, err = _BrokenPipeGuard(sys.stdout), _BrokenPipeGuard(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()


def is_stdout_closed() -> bool:
    """Return whether the reader of standard output has closed the pipe."""
    return getattr(sys.stdout, "is_pipe_closed", False)


def escape_control_characters(text: object) -> str:
    """Return `text` on one line, with its control characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_error(error: object) -> None:
    """Print `error` on one line of standard error."""
    print(f"error: {escape_control_characters(error)}", file=sys.stderr)


def print_saved(path: object) -> None:
    """Report on standard error that `path` was saved."""
    print(f"saved {escape_control_characters(path)}", file=sys.stderr)


@contextmanager
def show_progress(description: str, done: int = 0, total: int = 1) -> Iterator[None]:
    """Show `description` and a clock during the block, if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from tqdm import tqdm

    # The first step also compiles, so only a later one shows a bar.
    layout = "{desc}: {bar} {n}/{total}" if done else "{desc}: {elapsed}"
    options = {"initial": done, "total": total, "delay": 0 if done else PROGRESS_DELAY}
    is_finished = threading.Event()
    with tqdm(desc=description, bar_format=layout, leave=False, miniters=0, **options) as bar:

        def update_bar() -> None:
            while not is_finished.wait(REFRESH_SECONDS):
                bar.update(0)

        thread = threading.Thread(target=update_bar, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_finished.set()
            thread.join()


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yield `items`, and show progress while each is computed, so that the consumer may print."""
    iterator = iter(items)
    for done in count():
        with show_progress(description, done if done < total else 0, total):
            pending = list(islice(iterator, 1))
        if not pending:
            return
        yield pending[0]
