"""`Ir` and `Graph`, which hold the ops and tensors.

Graphs are pure and in SSA form at all times: `benday.ops.aliases` turns an in-place write into new
values as it is made.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np

from benday.errors import Error, ModelError
from benday.ir import tracing
from benday.ir.constants import Constant
from benday.ir.dimensions import LARGEST_SYMBOL, Dim, Symbolic, Symbols, canonical
from benday.ir.listing import listing
from benday.ir.operators import _call
from benday.ir.primitive import Kind
from benday.ir.tensors import Op, Tensor
from benday.ir.types import LARGEST_RANK, TensorType, as_dtype

__all__ = ["Graph", "Ir", "Op", "Tensor"]

_EXAMPLE_OF_NAMED_DIMENSION = 16


class Graph:
    """Ops in an order in which they can run. Inside `with graph:`, new ops go to this graph."""

    def __init__(self, ir: Ir, name: str) -> None:
        self.ir, self.name = ir, name
        self.ops: list[Op] = []
        self.inputs: list[Tensor] = []
        """The declared inputs, then one for each of `captures`."""
        self.captures: dict[Tensor, Tensor] = {}
        """Tensors of other graphs that this one reads, and the inputs that stand for them."""
        self.variables: dict[str, Tensor] = {}
        self.updates: dict[str, Tensor] = {}
        """The value that each written variable takes when a run ends.

        An input of the main graph may be among them, if its caller lends it to be appended to.
        """
        self.caches: dict[Tensor, Any] = {}
        """While a model is imported: its tensors that lie in such inputs. See `ops/caches.py`."""
        self.shared: dict[Any, Any] | None = None
        """While a model is imported: the results of functions in `ops/sharing.py`'s care."""
        self.volatile: set[str] = set()
        """Variables that other programs write so often that packing them ahead would not pay.

        An input is among them if it is a weight that its caller trains.
        """
        self.names: dict[str, Tensor] = {}
        """A tensor may have several. `graph[name]` also brings it up to date with writes."""
        self._outputs: list[Tensor] = []
        self._serial = next(ir._serials)

    @property
    def outputs(self) -> list[Tensor]:
        for tensor in self._outputs:
            tensor._current()
        return self._outputs

    @outputs.setter
    def outputs(self, tensors: Iterable[Tensor]) -> None:
        self._outputs = [self.capture(tensor) for tensor in tensors]

    @property
    def outputs_and_updates(self) -> list[Tensor]:
        """All that a run of the graph leaves behind."""
        return [*self.outputs, *self.updates.values()]

    def input(self, name: str | None, dtype: Any, shape: Iterable[Dim | str]) -> Tensor:
        """Add an input. A string in `shape` names a dimension that may change between runs."""
        tensor = Tensor(self, self._type(dtype, shape), "input")
        if tensor.rank > LARGEST_RANK:
            raise ModelError(f"input {name!r} has rank {tensor.rank}; the limit is {LARGEST_RANK}")
        if name is not None:
            tensor.named(name)
        self.inputs.insert(len(self.inputs) - len(self.captures), tensor)
        return tensor

    def variable(self, name: str, value: Any) -> Tensor:
        """Add a tensor whose value lasts across runs, starting as a copy of `value`."""
        given = np.asarray(value)
        # What a broadcast repeats is copied once.
        distinct = given[(*(slice(0, None if step else 1) for step in given.strides), ...)]
        array = np.array(distinct, as_dtype(given.dtype))
        array = array if array.shape == given.shape else np.broadcast_to(array, given.shape)
        return self.stored(TensorType(array.dtype, array.shape), Constant.of(array), name)

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        array = np.array(value, dtype=None if dtype is None else as_dtype(dtype))
        array = array.astype(as_dtype(array.dtype), copy=False)
        return self.stored(TensorType(array.dtype, array.shape), Constant.of(array))

    def stored(self, type: TensorType, data: Constant, variable: str | None = None) -> Tensor:
        """Add a constant, or the variable of that name, without reading or copying `data`."""
        tensor = Tensor(self, type, "constant" if variable is None else "variable")
        tensor.data = data
        if variable is not None:
            if self is not self.ir.main:
                raise ModelError(
                    f"variable {variable!r} cannot belong to graph {self.name!r}",
                    hint="create it in ir.main; other graphs can read it from there",
                )
            self.variables[variable] = tensor.named(variable)
        return tensor

    def zeros(self, dtype: Any, shape: Iterable[Dim | str]) -> Tensor:
        type = self._type(dtype, shape)
        return _call("broadcast", self.constant(0, type.dtype), type.shape)

    def capture(self, tensor: Tensor) -> Tensor:
        """The tensor that stands in this graph for `tensor`, which may belong to another."""
        if not isinstance(tensor, Tensor):
            raise ModelError(f"expected a tensor, but got a {type(tensor).__name__}")
        if tensor._current().graph is self:
            return tensor
        if tensor.graph.ir is not self.ir:
            raise ModelError(f"{tensor.describe()} belongs to another Ir")
        if tensor.role == "constant" and tensor.data is not None:
            return self.stored(tensor.type, tensor.data)
        if self is self.ir.main:
            raise ModelError(
                f"{tensor.describe()} belongs to graph {tensor.graph.name!r} and cannot be read "
                "in the main graph",
                hint="make it an output of its graph",
            )
        if tensor not in self.captures:
            self.captures[tensor] = inner = Tensor(self, tensor.type, "input")
            inner.dims = tensor.dims
            self.inputs.append(inner)
        return self.captures[tensor]

    @property
    def has_changing_weights(self) -> bool:
        return bool(self.variables or self.volatile)

    def updated(self, name: str) -> Tensor:
        """The variable or the input that `updates[name]` overwrites."""
        return self.variables[name] if name in self.variables else self.names[name]

    def needed_ops(self, wanted: Iterable[Tensor], first: int = 0) -> list[Op]:
        """The ops, from position `first` on, that `wanted` depend on, in order."""
        needed, live = set(wanted), []
        for op in reversed(self.ops[first:]):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                live.append(op)
        return live[::-1]

    def direct_view_chain(self, source: Tensor | str, target: Tensor | str) -> list[Op] | None:
        """The in-place view ops that lead from `source` to `target`, first op first, or None."""
        start, end = (self[end] if isinstance(end, str) else end for end in (source, target))
        for tensor in (start, end):
            if tensor.graph is not self:
                raise Error(
                    f"{tensor.describe()} is not a tensor of this graph, {self.name!r}",
                    hint="look it up with graph[name]",
                )
        onward: dict[Tensor, Op | None] = {end: None}
        pending = [end]
        for tensor in pending:
            op = tensor.producer
            if op is not None and op.kind is Kind.VIEW and op.inplace:
                fresh = [operand for operand in op.inputs if operand not in onward]
                onward.update(dict.fromkeys(fresh, op))
                pending += fresh
        if start not in onward:
            return None
        chain = []
        while (step := onward[start]) is not None:
            chain.append(step)
            start = step.result
        return chain

    def _type(self, dtype: Any, shape: Iterable[Dim | str]) -> TensorType:
        dims = tuple(self.ir._dimension(dim) for dim in shape)
        return TensorType(as_dtype(dtype), dims)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise Error(f"graph {self.name!r} has no tensor named {name!r}")
        return self.names[name]._current()

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __enter__(self) -> Self:
        self.ir._scopes.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.ir._scopes.pop()

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"


class Ir:
    """A main graph and the graphs that it calls."""

    def __init__(self, symbols: Symbols | None = None) -> None:
        self.symbols = symbols or Symbols()
        self.graphs: dict[str, Graph] = {}
        self.folding = False
        """Whether an op on known values yields a known value in place of the op."""
        self.wide = True
        """Whether small floats stay float32 between ops. If not, each op rounds its result."""
        self.casts_round = True
        """False while the casts to half precision that are made only restore a declared type."""
        self.continued = False
        """Whether other programs compute with the outputs, as the next segment does."""
        self.frugal = False
        """Whether loops compute again what they would otherwise stack, to meet a memory limit."""
        self.recomputes_scores = False
        """Whether attention may be an op whose gradient stores no scores, and has no gradient."""
        self._serials = itertools.count()
        self._scopes: list[Graph] = []
        self.origin_nodes: tuple[str, ...] = ()
        """The model's nodes that new ops come from; see `origin`."""
        self.trace = tracing.active.get()
        """Only while a program is being explained: where changes are recorded."""
        self.main = self.create_graph("main")

    def create_graph(self, name: str) -> Graph:
        """Add an empty graph. A name that is taken gets a number appended."""
        unique = name if name not in self.graphs else f"{name}#{len(self.graphs)}"
        while unique in self.graphs:
            unique += "#"
        self.graphs[unique] = Graph(self, unique)
        return self.graphs[unique]

    def dimension(self, name: str, example: int = _EXAMPLE_OF_NAMED_DIMENSION) -> Dim:
        """The size that `name` stands for in shapes. Its first mention sets its example.

        An op that must compare the size decides by the example, and the program then serves only
        sizes that compare in the same way.
        """
        known = [symbol.dim for symbol in self.symbols.symbols if symbol.name == name]
        if not known and not (isinstance(example, int) and 0 < example <= LARGEST_SYMBOL):
            raise ModelError(
                f"{example!r} is no example for the size {name!r}",
                hint=f"use a number from 1 to {LARGEST_SYMBOL}",
            )
        return known[0] if known else self.symbols.new(name, example)

    def graph_schedule(self) -> list[Graph]:
        """The main graph and every graph that it reaches, callers first."""
        finished: dict[Graph, None] = {}

        def visit(graph: Graph) -> None:
            for op in reversed(graph.ops):
                for callee, _ in reversed(op.calls):
                    if callee not in finished:
                        visit(callee)
            finished[graph] = None

        visit(self.main)
        return list(reversed(finished))

    def ops_of_type(self, type: str) -> list[Op]:
        return [op for graph in self.graphs.values() for op in graph.ops if op.type == type]

    @contextlib.contextmanager
    def origin(self, *nodes: str) -> Iterator[None]:
        """Ops made inside this block remember that they came from the model's `nodes`."""
        before = self.origin_nodes, self.symbols.asker
        self.set_origin(nodes)
        try:
            yield
        finally:
            self.origin_nodes, self.symbols.asker = before

    def set_origin(self, nodes: tuple[str, ...]) -> None:
        """Change the origin for the rest of an `origin` block, which is cheaper than a new one."""
        self.origin_nodes, self.symbols.asker = nodes, nodes[0] if nodes else ""

    def _dimension(self, dim: Dim | str) -> Dim:
        if isinstance(dim, Symbolic):
            return canonical(dim)
        if isinstance(dim, str):
            return self.dimension(dim)
        if not isinstance(dim, int | np.integer) or dim < 0:
            raise ModelError(f"{dim!r} is no dimension", hint="use a size or a name")
        return int(dim)

    def __str__(self) -> str:
        return listing(self)
