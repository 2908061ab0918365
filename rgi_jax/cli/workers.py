"""The command line's defaults for worker processes and the compilation cache."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import suppress

import platformdirs

from rgi_jax._runtime.cache import enable_cache_repair
from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax._runtime.workers import Item, Output, map_in_workers
from rgi_jax.errors import InputError

DEFAULT_MAX_WORKERS = 2  # a process takes about 500 MB, and 750 MB while it compiles


def use_compilation_cache() -> None:
    """Enable JAX's compilation cache, by default in the user's cache directory if writable."""
    enable_cache_repair()
    with suppress(OSError, RuntimeError):
        if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
            directory = platformdirs.user_cache_path("rgi_jax")
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(directory, os.W_OK):
                return
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def map_in_order(
    function: Callable[[Item], Output], items: Iterable[Item], count: int, workers: int | None
) -> Iterator[Output]:
    """Map over `count` items in `workers` processes, or as `map_in_workers` chooses if None.

    Raises:
        InputError: If `workers` is less than 1, or a worker process is killed.
    """
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, not {workers}.")
    try:
        if workers is None:
            yield from map_in_workers(
                function, items, count, min(count_usable_cores(), DEFAULT_MAX_WORKERS)
            )
        else:
            yield from map_in_workers(function, items, count, workers, items_per_process=1)
    except BrokenExecutor as error:
        raise InputError(
            "a worker process was killed, possibly because memory ran out. Try --workers 1."
        ) from error
