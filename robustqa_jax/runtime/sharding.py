"""A one-axis mesh over all devices, array sharding over it, and collectives between hosts."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from robustqa_jax.errors import UserError

AXIS = "devices"


@functools.cache
def get_global_mesh() -> Mesh:
    return Mesh(sorted(jax.devices(), key=lambda device: device.process_index), (AXIS,))


def get_local_device_indices(mesh: Mesh) -> list[int]:
    """Returns the indices along the mesh axis of this host's devices."""
    return [index for index, device in enumerate(mesh.devices) if device in mesh.local_devices]


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copies values that are identical on all hosts to every device."""
    sharding = NamedSharding(mesh, PartitionSpec())

    def replicate_leaf(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and leaf.sharding == sharding:
            return leaf
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf), np.shape(leaf))

    return jax.tree.map(replicate_leaf, tree)


def distribute(tree: Any, mesh: Mesh) -> Any:
    """Shards the leading axis over the devices. Each host passes the shards of its own devices."""
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(AXIS)), tree)


def broadcast_from_primary(*numbers: int) -> list[int]:
    """Returns host 0's `numbers`, which must fit in uint32, on every host."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.broadcast_one_to_all(np.array(numbers, np.uint32)).tolist()


def reduce_any(*flags: bool) -> list[bool]:
    """Returns the logical OR of each flag over all hosts."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags)).any(axis=0).tolist()


@contextlib.contextmanager
def synchronize_errors(operation: str) -> Iterator[None]:
    """Raises on every host if the block raises on any. The block must contain no collective.

    Otherwise the hosts that succeed would block in their next collective.
    """
    try:
        yield
    except Exception:
        reduce_any(True)
        raise
    if reduce_any(False)[0]:
        raise UserError(f"{operation} failed on another host. See that host's log.")
