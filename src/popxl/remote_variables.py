"""Variables that lie in a remote buffer, or in pieces on several replicas."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

from popxl import dtypes
from popxl.context import gir
from popxl.remote_buffer import RemoteBuffer
from popxl.replica_grouping import ReplicaGrouping
from popxl.tensor import Tensor, TensorSpec, Variable, variable
from popxl.utils import as_shape


def remote_variable(
    data: Any, remote_buffer: RemoteBuffer, offset: int = 0, *args: Any, **kwargs: Any
) -> Variable:
    """A name for one entry of a buffer. The other parameters are those of `variable`."""
    handle = variable(data, *args, **kwargs)
    handle._home, handle._offset = remote_buffer, operator.index(offset)
    return handle


def _count_pieces(handle: Variable, piece: int, shard_over: int | None = None) -> int:
    members = shard_over or handle.replica_grouping.group_size
    for count in range(1, members + 1):
        if members % count == 0 and count * piece >= handle.nelms:
            return count
    del handle._graph._tensors[handle.id]
    raise ValueError(f"{members} replicas with {piece} elements each cannot hold {handle}")


def remote_replica_sharded_variable(
    data: Any, remote_buffer: RemoteBuffer, offset: int = 0, *args: Any, **kwargs: Any
) -> Variable:
    """As `remote_variable`, but each member of a group holds one piece of the value."""
    if gir().replication_factor == 1:
        raise ValueError("a sharded variable needs several replicas; set ir.replication_factor")
    handle = remote_variable(data, remote_buffer, offset, *args, **kwargs)
    handle._pieces = _count_pieces(handle, math.prod(remote_buffer.tensor_shape))
    remote_buffer.meta_shape = handle.shape
    return handle


def _piece_size(elements: int, grouping: ReplicaGrouping, shard_over: int | None) -> int:
    most = grouping.const_rg.group_size
    count = most if shard_over is None else shard_over
    if count < 1 or most % count:
        raise ValueError(f"shard_over must divide the size of a strided group, {most}, not {count}")
    return -(-elements // count)


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A buffer for the pieces of values that have `shape` on the host."""
    grouping, sizes = replica_grouping or gir().replica_grouping(), as_shape(shape)
    if grouping.num_groups > 1:
        if sizes[:1] != (grouping.num_groups,):
            raise ValueError(f"{sizes} lacks a first axis for {grouping.num_groups} groups")
        sizes = sizes[1:]
    buffer = RemoteBuffer([_piece_size(math.prod(sizes), grouping, shard_over)], dtype, entries)
    buffer.meta_shape = sizes
    return buffer


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Variable, Tensor]:
    """The handle by which a session reads and writes the whole, and this replica's piece."""
    grouping = replica_grouping or gir().replica_grouping()
    _piece_size(0, grouping, shard_over)  # So that a refusal leaves no variable behind.
    handle = variable(data, dtype, name, downcast, grouping, *args, **kwargs)
    piece = _piece_size(handle.nelms, grouping, shard_over)
    spec = TensorSpec([piece], handle.dtype, handle.shape)
    handle._home = shard = Tensor(handle._graph, spec, f"{name or 't'}_shard")
    handle._pieces = _count_pieces(handle, piece, shard_over)
    return handle, shard
