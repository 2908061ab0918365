"""Delivery of Ctrl-C to an entry point as a `KeyboardInterrupt`."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SIGINT_STATUS = 128 + signal.SIGINT  # the shell's exit status for Ctrl-C
RETRY_SECONDS = 0.05


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Make SIGINT leave the block as a `KeyboardInterrupt`, wherever it is raised.

    An extension module that is being imported converts the exception to an `ImportError`. In a
    finalizer or in JAX's garbage collection callback, Python prints it and continues.
    """
    previous_handler, previous_hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
    if previous_handler == signal.SIG_IGN or threading.current_thread() != threading.main_thread():
        yield
        return
    interrupted, previous_excepthook = threading.Event(), sys.excepthook

    def raise_interrupt(*_: object) -> None:
        interrupted.set()
        sys.excepthook = lambda *_: None  # NumPy's extension modules print what they convert
        raise KeyboardInterrupt

    def retry_interrupt(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            previous_hook(unraisable)
            return
        timer = threading.Timer(RETRY_SECONDS, signal.raise_signal, [signal.SIGINT])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, raise_interrupt)
    sys.unraisablehook = retry_interrupt
    try:
        yield
    except Exception as error:
        if interrupted.is_set():
            raise KeyboardInterrupt from error
        raise
    finally:
        sys.unraisablehook, sys.excepthook = previous_hook, previous_excepthook
        signal.signal(signal.SIGINT, previous_handler or signal.SIG_DFL)
