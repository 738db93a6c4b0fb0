"""The shares into which the ranks cut each weight, to keep and update its state apart.

A weight is flattened, padded with zeros and cut into equal rows, so that all ranks run the same
update. Zeros stay zeros under every optimizer, and add nothing to a norm.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from benday import ops
from benday.ir.dimensions import Shape
from benday.ir.graph import Tensor
from benday.ir.types import Array, TensorType
from benday.runtime.session_memory import SessionMemory, Storage
from benday.training import state
from benday.training.parallel.collectives import Collectives
from benday.training.parallel.replicas import Replicas, in_pieces


class Shares:
    def __init__(self, processes: Collectives) -> None:
        self.processes, self.rank, self.count = processes, processes.rank, processes.size

    def type(self, whole: TensorType) -> TensorType:
        return TensorType(whole.dtype, (self._length(whole.shape),))

    def _length(self, shape: Shape) -> int:
        return -(-math.prod(map(int, shape)) // self.count)

    def own(self, whole: Array) -> Array:
        """A copy of this rank's share."""
        length = self._length(whole.shape)
        part = whole.reshape(-1)[self.rank * length :][:length]
        return np.pad(part, (0, length - part.size))

    def gathered(self, own: Array, whole: TensorType) -> Array:
        """The whole value on rank 0, and this rank's share on the others. This is collective."""
        if not (parts := self.processes.gather(own)):
            return own
        shape = state.sizes(whole)
        return np.concatenate(parts)[: math.prod(shape)].reshape(shape)

    def lay_out(self, memory: SessionMemory, types: Mapping[str, TensorType]) -> list[Storage]:
        """As `state.flatten`. Each variable's storage also holds its ROWS and this rank's SHARE."""
        rows = {
            state.slot(state.ROWS, name): TensorType(x.dtype, (self.count, self._length(x.shape)))
            for name, x in types.items()
        }
        flats = state.flatten(memory, rows)
        for (name, type), padded in zip(types.items(), map(memory.storage, rows), strict=True):
            block, dtype, (_, length) = padded
            shape, width = tuple(state.sizes(type)), length * dtype.itemsize
            memory.adopt(
                name, Storage(block.part(0, math.prod(shape) * dtype.itemsize), dtype, shape)
            )
            share = Storage(block.part(self.rank * width, width), dtype, (length,))
            memory.adopt(state.slot(state.SHARE, name), share)
            with memory.mapped([padded]) as (array,):
                array.reshape(-1)[math.prod(shape) :] = 0
        return flats


class ShareOps:
    """The ops by which one program's shares are related to the whole weights."""

    def __init__(self, shares: Shares) -> None:
        self.shares, self._replicas = shares, Replicas(shares.count, shares.processes)

    def summed(self, x: Tensor) -> Tensor:
        return self._replicas.all_reduce([x])[0]

    def anywhere(self, marks: Tensor, whole: TensorType, axes: Sequence[int]) -> Tensor:
        """For each element of a share: whether any along those axes of the whole is marked."""
        rank, count, length = self.shares.rank, self.shares.count, marks.size
        placed = ops.pad(ops.cast(marks, "float32"), [rank * length], [(count - 1 - rank) * length])
        placed = ops.reshape(ops.narrow(placed, 0, 0, math.prod(state.sizes(whole))), whole.shape)
        found = self.summed(ops.reduce_max(placed, axes, keepdims=True))
        rows = in_pieces(ops.broadcast(found, whole.shape), count)
        return ops.reshape(ops.narrow(rows, 0, rank, 1), [length]) > 0
