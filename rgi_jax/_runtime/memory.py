"""Reuse of XLA's scratch memory between calls."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h
MAX_TRIM_THRESHOLD = 2**31 - 1


def reuse_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel; without glibc, do nothing.

    On a CPU, XLA allocates scratch memory for each call, and zeroing those pages takes about a
    quarter of the call. The setting is process-wide, so only entry points should call this, before
    they start a thread.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in (
            (M_ARENA_MAX, 1),
            (M_MMAP_MAX, 0),
            (M_TRIM_THRESHOLD, MAX_TRIM_THRESHOLD),
        ):
            ctypes.CDLL(None).mallopt(option, value)
