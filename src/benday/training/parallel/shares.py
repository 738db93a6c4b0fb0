"""The shares into which the ranks cut each weight, to keep and update its state apart.

A weight is flattened, padded with zeros and cut into equal parts, so that all ranks run the same
update. Zeros stay zeros under every optimizer, and add nothing to a norm.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from benday import ops
from benday.ir.dimensions import product
from benday.ir.graph import Tensor
from benday.ir.types import Array, TensorType
from benday.runtime.session_memory import SessionMemory, Storage
from benday.training import state
from benday.training.parallel.collectives import Collectives
from benday.training.parallel.replicas import Replicas

_LONG, _WIDTH = 1 << 15, 1 << 10
"""A long share is a matrix: the terms of a sum over one long axis would be stored."""


class Shares:
    def __init__(self, processes: Collectives) -> None:
        self.processes, self.rank, self.count = processes, processes.rank, processes.size

    def type(self, whole: TensorType) -> TensorType:
        return TensorType(whole.dtype, self._shape(int(product(whole.shape))))

    def _shape(self, size: int) -> tuple[int, ...]:
        length = -(-size // self.count)
        return (length,) if length < _LONG else (-(-length // _WIDTH), _WIDTH)

    def own(self, whole: Array) -> Array:
        """A copy of this rank's share."""
        length = math.prod(shape := self._shape(whole.size))
        part = whole.reshape(-1)[self.rank * length :][:length]
        return np.pad(part, (0, length - part.size)).reshape(shape)

    def gathered(self, own: Array, whole: TensorType) -> Array:
        """The whole value on rank 0, and this rank's share on the others. This is collective."""
        if not (parts := self.processes.gather(own)):
            return own
        shape = state.sizes(whole)
        return np.concatenate(parts, axis=None)[: math.prod(shape)].reshape(shape)

    def lay_out(self, memory: SessionMemory, types: Mapping[str, TensorType]) -> list[Storage]:
        """As `state.flatten`. Each variable's storage also holds its ROWS and this rank's SHARE."""
        rows = {
            state.slot(state.ROWS, name): TensorType(x.dtype, (self.count, *self.type(x).shape))
            for name, x in types.items()
        }
        flats = state.flatten(memory, rows)
        for (name, type), padded in zip(types.items(), map(memory.storage, rows), strict=True):
            block, dtype, shape = padded.block, padded.dtype, tuple(state.sizes(type))
            size, width = math.prod(shape), block.size // self.count
            memory.adopt(name, Storage(block.part(0, size * dtype.itemsize), dtype, shape))
            share = Storage(block.part(self.rank * width, width), dtype, padded.shape[1:])
            memory.adopt(state.slot(state.SHARE, name), share)
            with memory.mapped([padded]) as (array,):
                array.reshape(-1)[size:] = 0
        return flats


class ShareOps:
    """The ops by which one program's shares are related to the whole weights."""

    def __init__(self, shares: Shares) -> None:
        self.shares, self._replicas = shares, Replicas(shares.count, shares.processes)

    def summed(self, x: Tensor) -> Tensor:
        return self._replicas.all_reduce([x])[0]

    def anywhere(self, marks: Tensor, whole: TensorType, axes: Sequence[int]) -> Tensor:
        """For each element of a share: whether any along those axes of the whole is marked."""
        size, length = product(whole.shape), marks.size
        start, padded = self.shares.rank * length, self.shares.count * length
        flat = ops.reshape(ops.cast(marks, "float32"), [length])
        placed = ops.narrow(ops.pad(flat, [start], [padded - start - length]), 0, 0, size)
        found = self.summed(ops.reduce_max(ops.reshape(placed, whole.shape), axes, keepdims=True))
        flat = ops.pad(ops.reshape(ops.broadcast(found, whole.shape), [size]), [0], [padded - size])
        return ops.reshape(ops.narrow(flat, 0, start, length), marks.shape) > 0
