"""Mapping a per-room function over a batch of rooms."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax

from rgi_jax._runtime.batches import map_in_chunks
from rgi_jax.geometry import AnyRoom, Array


def map_rooms(
    function: Callable[..., Any],
    rooms: AnyRoom,
    *batched: Array | None,
    shared: tuple[Any, ...] = (),
    static: tuple[Hashable, ...],
    cpu_width: int = 1,
) -> Any:
    """Map `function(room, *batched, *shared, *static)` over the batch axes of `rooms`.

    `batched` has the same batch axes. An accelerator processes the whole batch at once, and a CPU
    core `cpu_width` rooms at a time.
    """
    batch_shape = rooms.batch_shape
    flat_shape = (math.prod(batch_shape),)
    inputs = _reshape_batch((rooms, *batched), batch_shape, flat_shape)
    outputs = map_in_chunks(
        _map_chunk, inputs, (shared,), (function, static), cpu_chunk_size=cpu_width
    )
    return _reshape_batch(outputs, flat_shape, batch_shape)


def _map_chunk(chunk: tuple, shared: tuple, function: Callable[..., Any], static: tuple) -> Any:
    # Rematerialise in the backward pass: storing every room's paths takes far more memory.
    per_room = jax.checkpoint(
        lambda inputs, shared: function(*inputs, *shared, *static), prevent_cse=False
    )
    return jax.vmap(per_room, (0, None))(chunk, shared)


def _reshape_batch(tree: Any, old_shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(new_shape + leaf.shape[len(old_shape) :]), tree)
