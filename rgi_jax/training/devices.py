"""Data parallelism: batches are sharded over all devices, and weights are replicated."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rgi_jax.errors import InputError

BATCH_AXIS = "rooms"


def join_hosts(coordinator: str, hosts: int, host: int) -> None:
    """Connect to the other hosts. Call it before any other use of JAX.

    Args:
        coordinator: The ADDRESS:PORT at which host 0 listens.
        hosts: The number of hosts.
        host: The index of this host.

    Raises:
        InputError: If `coordinator` has no port or `host` is out of range.
    """
    if not 0 <= host < hosts or not coordinator.rpartition(":")[2].isdecimal():
        raise InputError(
            f"--coordinator must be ADDRESS:PORT and --host from 0 to {hosts - 1}, "
            f"not {coordinator!r} and {host}."
        )
    # The preemption service would consume SIGTERM until the training loop installs its handler.
    jax.config.update("jax_enable_preemption_service", False)
    # By default JAX would probe for clusters and listen on every interface.
    jax.distributed.initialize(
        coordinator,
        hosts,
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    # The first collective has a connection timeout, so run it before a host builds a data set.
    is_set_on_any_host(False)


@cache
def get_mesh() -> Mesh:
    """Return the one-dimensional mesh of all devices, ordered by host."""
    by_host = sorted(jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(by_host), (BATCH_AXIS,))


def get_batch_sharding() -> NamedSharding:
    """Return the sharding that divides the leading axis among the devices."""
    return NamedSharding(get_mesh(), PartitionSpec(BATCH_AXIS))


def get_replicated_sharding() -> NamedSharding:
    """Return the sharding that replicates an array on every device."""
    return NamedSharding(get_mesh(), PartitionSpec())


def map_over_shards(function: Callable[..., Any], *replicated: Any) -> Callable[..., Any]:
    """Wrap `function` to run on each device's shard, as XLA cannot partition a loop over rooms.

    `replicated` are its first arguments, which every device gets whole.
    """
    rows = PartitionSpec(BATCH_AXIS)
    mapped = jax.shard_map(
        lambda shared, sharded: function(*shared, *sharded),
        mesh=get_mesh(),
        in_specs=(PartitionSpec(), rows),
        out_specs=rows,
        check_vma=False,
    )
    return lambda *sharded: mapped(replicated, sharded)


def pad_batch(rows: np.ndarray) -> np.ndarray:
    """Repeat the first rows until the device count divides the batch size."""
    return rows[np.arange(len(rows) + -len(rows) % jax.device_count()) % len(rows)]


def trim_batch(tree: Any, size: int) -> Any:
    """Remove the padding under `jit`: XLA can shard values unevenly, but not arguments."""
    return jax.lax.with_sharding_constraint(
        jax.tree.map(lambda x: x[:size], tree), get_batch_sharding()
    )


def select_host_rows(rows: np.ndarray) -> np.ndarray:
    """Return this host's part of the padded batch."""
    return np.split(pad_batch(rows), jax.process_count())[jax.process_index()]


def copy_to_devices(tree: Any, sharding: NamedSharding) -> Any:
    """Build global arrays from NumPy: this host's rows if sharded, or all rows if replicated."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def is_set_on_any_host(flag: bool) -> bool:
    """Return whether `flag` is true on any host. This is a collective, and so a barrier."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.process_allgather(np.array(flag)).any())
