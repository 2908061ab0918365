"""The public name of `reuse_freed_memory`, for scripts that call `train`."""

from rgi_jax._runtime.memory import reuse_freed_memory

__all__ = ["reuse_freed_memory"]
