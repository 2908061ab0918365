"""A reference-counted limit of one BLAS thread."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_lock, _limit, _user_count = threading.Lock(), ExitStack(), 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread: on small matrices more are slower and change the rounding.

    The limit is process-wide, so the last thread that exits the context removes it.
    """
    from threadpoolctl import threadpool_limits

    global _user_count
    with _lock:
        if not _user_count:
            _limit.enter_context(threadpool_limits(1, "blas"))
        _user_count += 1
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _limit.close()
