"""Tensors, and the ways to make one that no op produces."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from popart.tensors import Array
from popxl import dtypes
from popxl.context import gcg, scoped
from popxl.errors import UndefinedValue
from popxl.operators import Operators
from popxl.utils import as_array, as_shape, to_numpy

if TYPE_CHECKING:
    from popxl.graph import Graph
    from popxl.ir import Ir
    from popxl.op import Op
    from popxl.remote_buffer import RemoteBuffer
    from popxl.replica_grouping import ReplicaGrouping


class TensorSpec(Mapping[str, Any]):
    """A shape and a type. `meta_shape` is the shape of the whole of which a tensor is a shard."""

    def __init__(
        self, shape: Iterable[int], dtype: dtypes.dtype, meta_shape: Iterable[int] | None = ()
    ) -> None:
        self.shape = as_shape(shape)
        self.dtype = dtypes.dtype.as_dtype(dtype)
        self.meta_shape = () if meta_shape is None else as_shape(meta_shape)

    def _fits(self, t: Tensor) -> bool:
        return t.shape == self.shape and t.dtype is self.dtype

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __hash__(self) -> int:
        return hash(tuple(self.values()))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={self.dtype}, meta_shape={self.meta_shape})"


class Tensor(Operators):
    """Storage in one graph. Tensors compare by identity."""

    def __init__(self, graph: Graph, spec: TensorSpec, name: str | None = None) -> None:
        self._graph, self.spec = graph, spec
        self.shape, self.dtype, self.meta_shape = spec.shape, spec.dtype, spec.meta_shape
        self.name = graph._names.claim(scoped(name or "t", graph))
        self.id = self.name if graph is graph.main_graph else f"{graph.id}/{self.name}"
        self._producer: Op | None = None
        self._same: Tensor = self
        """The first tensor that had these very elements: what an in-place op's result aliases."""
        self._roots: tuple[Tensor, ...] = (self,)
        """The tensors that own its storage."""
        self._is_part = False
        """Whether it may leave out some elements of its roots."""
        graph._tensors[self.id] = self

    @property
    def ir(self) -> Ir:
        return self._graph.ir

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    def strides(self) -> tuple[int, ...]:
        """In bytes, as of a dense array."""
        size = self.dtype._host.itemsize
        return tuple(size * math.prod(self.shape[axis + 1 :]) for axis in range(self.rank))

    @property
    def ipu(self) -> int:
        return self._produced_by("ipu").ipu

    @property
    def tile_set(self) -> str:
        return self._produced_by("tile_set").tile_set

    def _produced_by(self, wanted: str) -> Op:
        if self._producer is None:
            raise UndefinedValue(f"{self} has no {wanted}, since no op produces it")
        return self._producer

    def __len__(self) -> int:
        if not self.shape:
            raise ValueError(f"{self} is a scalar, and has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.id} {self.dtype.name} {self.shape}]"


class TensorByRef(Tensor):
    """As the annotation of a parameter: writes to that input reach the caller's tensor."""


class Constant(Tensor):
    def __init__(self, graph: Graph, data: Array, name: str | None) -> None:
        super().__init__(graph, TensorSpec(data.shape, dtypes.dtype.as_dtype(data)), name)
        self._data = data


class Variable(Tensor):
    """A tensor of the main graph that lasts across runs."""

    def __init__(
        self, data: Array, name: str | None, grouping: ReplicaGrouping | None, mode: str | None
    ) -> None:
        graph, groups = gcg(), 1 if grouping is None else grouping.num_groups
        if graph is not graph.main_graph:
            raise ValueError(f"a variable cannot be in graph {graph.name!r}; pass it as an input")
        if mode not in (None, "one_per_group", "all_replicas"):
            raise ValueError(f'retrieval_mode is "one_per_group" or "all_replicas", not {mode!r}')
        if groups > 1 and data.shape[:1] != (groups,):
            raise ValueError(f"data of shape {data.shape} lacks a first axis for {groups} groups")
        spec = TensorSpec(data.shape[groups > 1 :], dtypes.dtype.as_dtype(data))
        super().__init__(graph, spec, name)
        self.shape_on_host: tuple[int, ...] = data.shape
        self.shape_on_replica = self.shape
        self.retrieval_mode = mode or "one_per_group"
        self._data, self._grouping = data, grouping
        self._home: Tensor | RemoteBuffer = self
        """What holds each replica's value: itself, its shard, or entry `_offset` of a buffer."""
        self._offset = 0
        self._pieces: int | None = None
        """If it is sharded, into how many pieces."""

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self._grouping or self.ir.replica_grouping()


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Variable:
    """The data is copied, unless it is an `np.memmap`, which becomes the host's copy."""
    # Arithmetic on a memmap gives that class too, with no file behind it.
    if not (isinstance(data, np.memmap) and data._mmap is not None):  # type: ignore[attr-defined]
        data = to_numpy(data, dtype, downcast, log2_scale, nan_on_overflow)
    else:
        wanted = to_numpy(np.zeros((), data.dtype), dtype, downcast, log2_scale).dtype
        if data.dtype != wanted or not data.flags.c_contiguous:
            raise ValueError(
                f"a memmap is used as it lies, so this one of {data.dtype} must hold {wanted} in "
                "C order; give its own dtype, or a copy of it"
            )
    return Variable(data, name, replica_grouping, retrieval_mode)


def constant(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    downcast: bool = True,
    log2_scale: int | None = None,
    nan_on_overflow: bool | None = None,
) -> Constant:
    return Constant(gcg(), to_numpy(data, dtype, downcast, log2_scale, nan_on_overflow), name)


def as_tensor(value: Any, dtype: dtypes.dtype | None = None) -> Tensor:
    """A tensor as it is, and host data as a constant."""
    if isinstance(value, Tensor):
        return value
    if not as_array(value).size:
        raise ValueError(f"the operand {value!r} is empty")
    return constant(value, dtype)


def graph_input(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Iterable[int] | None = None,
) -> Tensor:
    """Append an input to the current graph."""
    graph = gcg()
    t = Tensor(graph, TensorSpec(shape, dtype, meta_shape), name)
    graph._inputs.append(t)
    if by_ref:
        graph._by_ref.add(t)
    return t


def graph_output(t: Tensor) -> None:
    """Append an output to the current graph."""
    gcg()._add_output(gcg()._own(t, "an output"))
