"""Ops as records. A session replays them into Benday's ops, and so does finding their types."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import benday
from popart import popart_exception
from popart.tensors import Array
from popxl import dtypes
from popxl.context import current, gcg
from popxl.tensor import Tensor, TensorSpec, Variable

if TYPE_CHECKING:
    from popxl.effects import Effects
    from popxl.replica_grouping import ReplicaGrouping
    from popxl.scope import Scope

Native: TypeAlias = benday.Tensor
Function: TypeAlias = Callable[..., Any]
"""From Benday's tensors, of one replica, to one such tensor or several."""
Gradient: TypeAlias = Callable[..., Sequence[Tensor]]
"""From the gradients of an op's outputs to those of its inputs, by making PopXL ops."""


def native_ir() -> benday.Ir:
    ir = benday.Ir()
    # Each PopXL tensor holds numbers of its own type, so float16 overflows where NumPy's would.
    ir.wide = False
    return ir


def several(results: Native | Sequence[Native]) -> list[Native]:
    return [results] if isinstance(results, Native) else list(results)


def operands(tensors: Sequence[Any]) -> list[Tensor]:
    """The tensors, if the current graph can read them all."""
    graph = gcg()
    for t in tensors:
        if isinstance(graph._own(t), Variable) and t._home is not t:
            raise popart_exception(f"{t} only names a value for the session; use {t._home}")
    return list(tensors)


def result_specs(type: str, function: Function, inputs: Sequence[Tensor]) -> list[TensorSpec]:
    try:
        with native_ir().main as graph:
            given = [graph.input(None, t.dtype._native, t.shape) for t in operands(inputs)]
            results = several(function(*given))
    except benday.Error as error:
        raise popart_exception(f"{type} of {', '.join(map(str, inputs))}: {error}") from error
    return [TensorSpec(map(int, x.shape), dtypes.dtype.as_dtype(x.dtype)) for x in results]


class Op:
    """Making one appends it to the current graph, once `finish` is called."""

    gradient: Gradient | None = None
    """Only where the specification asks for another than the derivative that Benday finds."""
    target: Tensor | None = None
    """The input that it overwrites."""
    touches: tuple[Hashable, ...] = ()
    """The streams and buffers that it uses."""
    changes: tuple[Hashable, ...] = ()
    """The parts of `Scope.state` that it replaces."""
    connects: tuple[ReplicaGrouping | None, ...] = ()

    def __init__(self, type: str, inputs: Sequence[Tensor]) -> None:
        self.type, self.inputs, self.graph = type, operands(inputs), gcg()
        self.outputs: list[Tensor] = []
        self.ipu, self.tile_set, self.blocks = current.ipu, current.tile_set, current.blocks

    def add_output(self, spec: TensorSpec, name: str | None = None) -> Tensor:
        t = Tensor(self.graph, spec, name or f"{self.type}_out")
        t._producer = self
        self.outputs.append(t)
        return t

    def overwrite(self, target: Tensor, meta_shape: tuple[int, ...] = ()) -> None:
        """Declare that it writes `target`, of which its next output is an alias."""
        spec = TensorSpec(target.shape, target.dtype, target.meta_shape or meta_shape)
        self.target, alias = target, self.add_output(spec)
        alias._same, alias._roots, alias._is_part = target._same, target._roots, target._is_part

    def finish(self) -> list[Tensor]:
        self.graph._add_op(self)
        return list(self.outputs)

    def written(self, effects: Effects) -> list[Tensor]:
        return [] if self.target is None else [self.target]

    def lower(self, scope: Scope) -> None:
        """Add Benday's ops for all replicas of the scope, and bind the outputs."""
        given = [scope[t] for t in self.inputs]
        rows = [[each[at] for each in given] for at in range(len(scope.replicas))]
        for t, values in zip(self.outputs, zip(*self.results(scope, rows)), strict=True):
            if self.target is not None and t is self.outputs[-1]:
                scope.write(self.target, values)
                scope.values[t] = scope[self.target]
            else:
                scope.bind(t, values)

    def results(self, scope: Scope, rows: list[list[Native]]) -> Sequence[Sequence[Native]]:
        """Each replica's results, from its operands."""
        raise NotImplementedError

    def __repr__(self) -> str:
        outputs, inputs = ", ".join(map(str, self.outputs)), ", ".join(t.name for t in self.inputs)
        return f"{outputs}{' = ' * bool(outputs)}{self.type}({inputs})"


class Computation(Op):
    """A pure function of one replica's operands."""

    def __init__(self, type: str, function: Function, inputs: Sequence[Tensor]) -> None:
        super().__init__(type, inputs)
        self.function = function

    def results(self, scope: Scope, rows: list[list[Native]]) -> Sequence[Sequence[Native]]:
        return [several(self.function(*row)) for row in rows]


class View(Computation):
    """`alias` makes Benday's alias, and `select` does the same to arrays."""

    alias: Function
    select: Callable[..., Array]

    def lower(self, scope: Scope) -> None:
        rows = zip(*(scope[t] for t in self.inputs))
        scope.values[self.outputs[0]] = [self.alias(*row) for row in rows]


def compute_all(
    type: str,
    function: Function,
    *inputs: Tensor,
    into: Tensor | None = None,
    name: str | None = None,
    elementwise: bool = False,
    gradient: Gradient | None = None,
) -> list[Tensor]:
    """Add an op. Its last result is written `into` that input.

    What is computed `elementwise` from a shard is a shard.
    """
    specs = result_specs(type, function, inputs)
    if into is not None and not (new := specs.pop())._fits(into):
        raise popart_exception(f"{type} cannot write {new.dtype.name} {new.shape} to {into}")
    op = Computation(type, function, inputs)
    op.gradient = gradient
    for spec in specs:
        shards = (t for t in inputs if elementwise and t.meta_shape and t.shape == spec.shape)
        meta_shape = next((t.meta_shape for t in shards), ())
        op.add_output(TensorSpec(spec.shape, spec.dtype, meta_shape) if meta_shape else spec, name)
    if into is not None:
        op.overwrite(into)
    return op.finish()


def compute(type: str, function: Function, *inputs: Tensor, **settings: Any) -> Tensor:
    return compute_all(type, function, *inputs, **settings)[0]


def view(
    type: str,
    function: Function,
    select: Callable[..., Array],
    *inputs: Tensor,
    alias: Function | None = None,
    meta_shape: tuple[int, ...] = (),
) -> Tensor:
    """Add a view. Unless `alias` is given, `function` makes one when it gets `inplace=True`."""
    (spec,), op = result_specs(type, function, inputs), View(type, function, inputs)
    op.alias, op.select = alias or (lambda *xs: function(*xs, inplace=True)), select
    result = op.add_output(TensorSpec(spec.shape, spec.dtype, meta_shape))
    result._roots = tuple(dict.fromkeys(root for t in inputs for root in t._roots))
    result._is_part = any(t._is_part for t in inputs) or result.nelms < sum(t.nelms for t in inputs)
    return op.finish()[0]
