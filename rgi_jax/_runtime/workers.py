"""An ordered parallel `map` with bounded memory, and the choice between threads and processes."""

import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from rgi_jax._runtime.cache import enable_cache_repair
from rgi_jax._runtime.memory import reuse_freed_memory

Item = TypeVar("Item")
Output = TypeVar("Output")

MAX_THREADS = 2  # about half of a room's time is spent holding the GIL
ITEMS_PER_PROCESS = 8  # a process with a compilation cache starts in the time of this many rooms
QUEUED_PER_WORKER = 8  # keeps the other workers busy while one slow item blocks the output
PARENT_POLL_SECONDS = 0.5
# Workers would compete for an accelerator's memory, and one room cannot saturate it.
WORKER_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
CACHE_OPTIONS = ("jax_compilation_cache_dir", "jax_enable_compilation_cache")

_shared_lock: AbstractContextManager = threading.Lock()


def get_shared_lock() -> AbstractContextManager:
    """Return the lock that all workers share, to serialize a memory-intensive step."""
    return _shared_lock


def map_in_workers(
    function: Callable[[Item], Output],
    items: Iterable[Item],
    item_count: int,
    max_workers: int,
    *,
    items_per_process: float = ITEMS_PER_PROCESS,
    max_threads: int = MAX_THREADS,
) -> Iterator[Output]:
    """Map `function` over `items`: in processes if that amortizes their start-up, else in threads.

    Args:
        function: Called with each item. It and the items must be serializable for processes.
        items: Consumed lazily, in the calling thread.
        item_count: The number of items.
        max_workers: The upper bound on threads and on processes.
        items_per_process: The number of items that justifies one process; `math.inf` for none.
        max_threads: The upper bound on threads; 1 if `function` is not thread-safe.

    Returns:
        The outputs, in the order of `items`.

    Raises:
        BrokenExecutor: If a worker process is killed.
    """
    process_count = min(max_workers, int(item_count // items_per_process))
    if process_count > 1:
        return map_in_processes(function, items, process_count)
    return map_in_threads(function, items, min(max_workers, max_threads, item_count))


def map_in_threads(
    function: Callable[[Item], Output], items: Iterable[Item], thread_count: int
) -> Iterator[Output]:
    """Map in threads, which share compiled code; in the calling thread if `thread_count` < 2."""
    if thread_count < 2:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count)
    try:
        yield from _map_in_order(lambda item: executor.submit(function, item), items, thread_count)
    finally:
        executor.shutdown(cancel_futures=True)


def map_in_processes(
    function: Callable[[Item], Output],
    items: Iterable[Item],
    process_count: int,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Output]:
    """Map in joblib's worker processes, which neither fork JAX nor import the main script.

    The workers use the caller's compilation cache, and have the variables of `environment`.

    Raises:
        BrokenExecutor: If a worker process is killed.
    """
    # `joblib.Parallel` would buffer every output that the caller has not consumed yet.
    from joblib.externals import loky

    executor = loky.ProcessPoolExecutor(
        process_count,
        initializer=_initialize_worker,
        initargs=(loky.backend.get_context().Lock(), os.getpid()),
        env={**_get_cache_environment(), **(environment or {}), **WORKER_ENVIRONMENT},
    )

    def submit_item(item: Item) -> Future[Output]:
        with _block_sigint():  # the first call starts the workers, which inherit the signal mask
            return executor.submit(function, item)

    try:
        yield from _map_in_order(submit_item, items, process_count)
    finally:
        executor.shutdown(kill_workers=sys.exception() is not None)


def prefetch_items(items: Iterator[Item], item_count: int, queue_size: int) -> Iterator[Item]:
    """Return `item_count` items, of which a thread at once starts to compute `queue_size`."""

    def iterate_items() -> Iterator[Any]:
        executor = ThreadPoolExecutor(1)
        try:
            pending = deque(executor.submit(next, items) for _ in range(item_count)[:queue_size])
            yield None
            for index in range(item_count):
                if index + queue_size < item_count:
                    pending.append(executor.submit(next, items))
                yield pending.popleft().result()
        finally:
            executor.shutdown(cancel_futures=True)

    next(iterator := iterate_items())
    return iterator


def _map_in_order(
    submit_item: Callable[[Item], Future[Output]], items: Iterable[Item], worker_count: int
) -> Iterator[Output]:
    pending: deque[Future[Output]] = deque()
    for item in items:
        pending.append(submit_item(item))
        while pending and (pending[0].done() or len(pending) > QUEUED_PER_WORKER * worker_count):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _get_cache_environment() -> dict[str, str]:
    """Return the cache options that were set through `jax.config`, as environment variables."""
    options = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    return {
        name.upper(): str(options[name]) for name in CACHE_OPTIONS if options.get(name) is not None
    }


@contextmanager
def _block_sigint() -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # starting it later would unblock SIGINT
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(lock: AbstractContextManager, parent_pid: int) -> None:
    from joblib.externals.loky import process_executor

    global _shared_lock
    _shared_lock = lock
    # Compiling a new shape can add 300 MB, which loky treats as a leak that needs a restart.
    process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    reuse_freed_memory()
    enable_cache_repair()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    if sys.platform != "win32":  # on Windows a parent's ID does not change when it exits
        threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)
