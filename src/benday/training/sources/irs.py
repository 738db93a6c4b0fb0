"""A hand-written `Ir` as a `Source`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from benday.errors import InputError, ShapeError
from benday.ir.constants import digest
from benday.ir.dimensions import Dim, Symbol, example, guard, map_dimensions, substitute
from benday.ir.editing import Copier
from benday.ir.graph import Graph, Ir, Op, Tensor
from benday.ir.types import Array, TensorType
from benday.onnx_io import RANDOM_VARIABLES
from benday.ops.views import IDENTITY
from benday.runtime.feeds import Interface
from benday.runtime.ports import Port
from benday.training.sources.source import Source, StoredTensor
from benday.training.weights.usage import WeightUsage
from benday.training.weights.variables import usage_in_ir

if TYPE_CHECKING:
    from benday.inference import InferenceSession


class IrSource(Source):
    """The variables are the weights. Those that the graph writes itself count as statistics."""

    def __init__(self, ir: Ir) -> None:
        self.ir = ir
        ports = (map(Port.of_tensor, each) for each in (ir.main.inputs, ir.main.outputs))
        super().__init__(Interface(*ports), list(self._named()))

    def __reduce__(self) -> tuple[Any, ...]:
        from benday.runtime.pickling import PickledIr

        return IrSource, (PickledIr(self.ir),)

    def stored(self, name: str) -> StoredTensor:
        variable = self.ir.main.variables[name]
        assert variable.data is not None
        return variable.type, variable.data

    def stored_names(self) -> Collection[str]:
        return self.ir.main.variables.keys()

    def usage(
        self,
        predictions: Sequence[str],
        live: bool,
        targets: Sequence[str] = (),
        stopped: Sequence[str] = (),
    ) -> WeightUsage:
        named = self._named()
        groups = ([named[name] for name in each] for each in (predictions, targets, stopped))
        return usage_in_ir(self.ir, *groups)

    def on_the_way(self, names: Sequence[str], results: Sequence[str]) -> dict[str, str]:
        named = self._named()
        ends = [named[name] for name in results]
        read = {*ends, *(x for op in self.ir.main.needed_ops(ends) for x in op.inputs)}
        found = {}
        for name in names:
            same = named[name]
            while same not in read and (op := same.produced_by(IDENTITY)):
                same = op.inputs[0]
            if same in read:
                found[name] = next((x for x in named if named[x] is same), name)
        return found

    def trained_by_first_release(
        self, results: Sequence[str], patterns: Sequence[str] | None
    ) -> list[str]:
        ends = [self._named()[name] for name in results]
        return usage_in_ir(self.ir, ends, []).select(patterns)

    def structure(self) -> str:
        return digest([[op.type for op in graph.ops] for graph in self.ir.graph_schedule()])

    def _named(self) -> dict[str, Tensor]:
        main = self.ir.main
        return {**{x.name: x for x in main.outputs}, **{name: main[name] for name in main.names}}

    def lower(
        self, results: Sequence[str], values: Mapping[str, Array], variables: set[str], **how: Any
    ) -> Ir:
        """A copy, whose symbols have the sizes of `values` as theirs."""
        source, ir, named = self.ir.main, Ir(), self._named()
        ir.wide = self.ir.wide
        sizes: dict[Symbol, Dim] = {}
        pairs = [pair for x in source.inputs for pair in zip(x.shape, values[x.name].shape)]
        for symbol in self.ir.symbols.symbols:
            size = next((size for dim, size in pairs if dim == symbol.dim), symbol.example)
            sizes[symbol] = ir.symbols.new(symbol.name, size)
        resized = functools.partial(substitute, value_of=sizes.__getitem__)
        fits = all(guard(resized(x.expression), x.relation, 0) for x in self.ir.symbols.guards)
        if not fits or any(example(resized(dim)) != size for dim, size in pairs):
            declared = ", ".join(tensor.describe() for tensor in source.inputs)
            raise ShapeError(f"the graph was built for {declared}", "equal names mean equal sizes")
        copy = Resizer(ir.main, resized)
        copy.copy_graph(source)
        for tensor in (*source.inputs, *source.variables.values()):
            copy(tensor).name = tensor.name
        ir.main.variables = {name: copy(x) for name, x in source.variables.items()}
        ir.main.updates = {name: copy(x._current()) for name, x in source.updates.items()}
        ir.main.names = {name: copy(tensor) for name, tensor in named.items()}
        ir.main.names.update({x.name: x for x in (*ir.main.inputs, *ir.main.variables.values())})
        ir.main.outputs = [copy(named[name]) for name in results]
        return ir

    def opened(
        self, session: Callable[..., InferenceSession], weights: Mapping[str, Array]
    ) -> InferenceSession:
        copy = session(self.ir)
        copy.set_variables({name: weights[name] for name in weights.keys() - RANDOM_VARIABLES})
        return copy

    def save(self, path: str | os.PathLike[str], weights: Mapping[str, Array]) -> None:
        raise InputError(
            "a benday.Ir cannot be saved as ONNX", hint="use weights() or save_checkpoint"
        )


class Resizer(Copier):
    """Copies a graph, and those that it calls, into an `Ir` with other symbols."""

    def __init__(self, graph: Graph, resized: Callable[[Dim], Dim]) -> None:
        super().__init__(graph, {})
        self._resized = resized
        self._graphs: dict[Graph, Graph] = {}

    def copy_graph(self, source: Graph) -> None:
        main = self.graph
        for old in reversed(source.ir.graph_schedule()):
            new = main if old is source else main.ir.create_graph(old.name)
            self.graph = self._graphs[old] = new
            new.inputs, outputs = list(map(self, old.inputs)), old.outputs
            self.copy_ops(old.ops)
            new.outputs = map(self, outputs)

    def type_for(self, tensor: Tensor) -> TensorType:
        return TensorType(tensor.dtype, tuple(map(self._resized, tensor.shape)))

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        copy = super().copy_tensor(tensor)
        if tensor.dims is not None:
            dims = [self._resized(dim) for dim in tensor.dims.flat]
            copy.dims = np.array(dims, dtype=object).reshape(tensor.dims.shape)
        return copy

    def attributes_for(self, op: Op) -> dict[str, Any]:
        attributes: dict[str, Any] = map_dimensions(op.attributes, self._resized)
        if op.calls:
            attributes["graphs"] = tuple(self._graphs[callee] for callee, _ in op.calls)
        return attributes
