"""An on-disk cache of traced programs, beside JAX's compilation cache.

JAX's cache is keyed by the traced program, so every process would otherwise trace each function
again. For the solver that takes longer than importing JAX and solving a room together.
"""

import hashlib
import inspect
import secrets
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np

PACKAGE_DIRECTORY = Path(__file__).parent.parent
# Read on import: a process keeps running the code that it loaded, even after an upgrade.
SOURCE_HASH = hashlib.sha256(
    b"".join(map(Path.read_bytes, sorted(PACKAGE_DIRECTORY.rglob("*.py"))))
).hexdigest()
TRACE_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision")  # they change what is traced


def get_cache_directory() -> str:
    """Return JAX's compilation cache directory, or an empty string if it is disabled."""
    config = jax.config.values
    directory = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
    return str(directory or "")


def call_stored(function: Callable[..., Any], arrays: dict[str, Any], static: dict) -> Any:
    """Call a function that is being traced for a CPU, from its stored program if there is one.

    Nothing is read or written unless JAX's compilation cache is a local directory.
    """
    config, cache = jax.config.values, get_cache_directory()
    if not cache or "://" in cache or config["jax_disable_jit"]:
        return function(**arrays, **static)
    leaves, tree = jax.tree.flatten(arrays)
    key = (
        SOURCE_HASH, jax.__version__, np.__version__, [config[name] for name in TRACE_SETTINGS],
        function.__module__, sorted(_iter_constants(function.__module__)),
        static, tree, [str(jax.typeof(leaf)) + "~" * leaf.weak_type for leaf in leaves],
    )  # fmt: skip
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    path = Path(cache, "rgi_jax-programs", f"{function.__name__}-{digest}")
    _register_named_tuples(inspect.signature(function).return_annotation)
    try:
        stored = zlib.decompress(path.read_bytes())  # the checksum detects corruption
    except (OSError, zlib.error):
        flat = jax.jit(lambda *leaves: function(**jax.tree.unflatten(tree, leaves), **static))
        stored = bytes(jax.export.export(flat, platforms=["cpu"])(*leaves).serialize())
        _write_atomically(path, zlib.compress(stored))
    return jax.export.deserialize(bytearray(stored)).call(*leaves)


def _iter_constants(module: str) -> Iterator[tuple[str, str, bytes]]:
    """Yield the current numeric constants of `module` and of the modules that it imports from.

    A traced program embeds their values, which can be changed at run time without editing a file.
    """
    modules = [module]
    for module_name in modules:
        for name, value in list(vars(sys.modules[module_name]).items()):
            defining_module = (
                value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
            )
            if name.isupper():
                for leaf in jax.tree.leaves(value):
                    if isinstance(leaf, int | float | np.number | np.ndarray):
                        name += "."  # keeps the leaves' order
                        yield module_name, name, np.asarray(leaf).tobytes()
            elif (
                str(defining_module).startswith(f"{PACKAGE_DIRECTORY.name}.")
                and defining_module not in modules
            ):
                modules.append(defining_module)


def _register_named_tuples(annotation: Any) -> None:
    """Register the named tuples in `annotation` for serialization by `jax.export`."""
    inner = get_args(annotation)
    if hasattr(annotation, "_fields"):
        inner = tuple(annotation.__annotations__.values())
        name = f"{annotation.__module__}.{annotation.__qualname__}"
        with suppress(ValueError):  # it is registered already
            jax.export.register_namedtuple_serialization(annotation, serialized_name=name)
    for inner_type in inner:
        _register_named_tuples(inner_type)


def _write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, ignoring `OSError` since the cache is optional."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
