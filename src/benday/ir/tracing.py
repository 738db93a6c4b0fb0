"""A record of what the importer and the passes do to a model's nodes and tensors.

No ordinary compilation keeps one. To explain a program, it is planned again inside `recording()`,
and each `Ir` that is made there has the `Trace` as its `trace`.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

if TYPE_CHECKING:
    from benday.ir.constants import Constant
    from benday.ir.graph import Graph, Ir, Op, Tensor

Place: TypeAlias = tuple[Hashable, ...]
"""Where a node or a graph lies in its file. Names do not say: any two nodes may share one."""

IMPORT, FOLDING = "import", "folding"
"""Causes of a change, besides the names of rewrites and stages."""

active: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Mark(NamedTuple):
    place: Place = ()
    phase: str = ""
    """In a training step: "forward", "backward" or "update"."""
    is_gone: bool = False
    """Whether the op only gives a value that the node's own op would have given again."""


class Credit(str):
    """A node's name in `Op.nodes`, which passes hand on as they would a plain one."""

    mark: Mark

    def __new__(cls, name: str, **changes: Any) -> Self:
        credit = super().__new__(cls, name)
        credit.mark = mark_of(name)._replace(**changes)
        return credit

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other) is True and getattr(other, "mark", self.mark) == self.mark

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def mark_of(name: str) -> Mark:
    return name.mark if isinstance(name, Credit) else Mark()


class Lowering(NamedTuple):
    """One time that a node was lowered."""

    place: Place
    values: Mapping[str, Any]
    """What the names that it reads and writes stood for."""


class Removal(NamedTuple):
    cause: str
    nodes: tuple[str, ...]
    heir: tuple[str, ...] = ()
    """The nodes of the op that gives its value now."""


class Trace:
    def __init__(self) -> None:
        self.model: Any = None
        self.source: Ir | None = None
        self.lowerings: list[Lowering] = []
        self.successors: defaultdict[Tensor, dict[Tensor, None]] = defaultdict(dict)
        """A tensor's copies, and what has replaced it."""
        self.roundings: dict[Tensor, Tensor] = {}
        """For a small float that is computed as float32: the tensor that stores it as declared."""
        self.removals: dict[Op, Removal] = {}
        self.ingredients: defaultdict[Constant, set[Constant]] = defaultdict(set)
        self.probing: set[str] = set()
        """In a training step: the nodes that ask a probe for something."""
        self.on_host: set[Place] = set()
        """Those of them that Python computes."""
        self.gradients: Mapping[Tensor, Tensor] = {}
        """In a training step, by their weights."""

    @contextlib.contextmanager
    def lowering(
        self, graph: Graph, place: Place, values: Callable[[], Mapping[str, Any]]
    ) -> Iterator[None]:
        """Around the lowering of a node, inside its `origin`. An attempt that fails is dropped."""
        ir, first, count = graph.ir, len(graph.ops), len(self.lowerings)
        if place:
            ir.set_origin(tuple(Credit(name, place=place) for name in ir.origin_nodes))
        try:
            yield
        except BaseException:
            del self.lowerings[count:]
            raise
        if place:
            _share(graph.ops[first:], ir.origin_nodes)
            self.lowerings.append(Lowering(place, values()))

    def succeeded(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        for old, new in pairs:
            if old is not new:
                self.successors[old][new] = None

    def derived(self, result: Tensor, operands: Iterable[Tensor]) -> None:
        """The constant `result` is computed from, or stands for, those among `operands`."""
        if result.data is not None:
            self.ingredients[result.data].update(x.data for x in operands if x.data is not None)

    def replaced(
        self, cause: str, gone: Sequence[Op], made: Sequence[Op], results: Sequence[Tensor]
    ) -> None:
        """`results`, of the ops `made`, replace those of `gone[0]`, which alone read the others."""
        op, heir = gone[0], results[0].producer
        self.succeeded(zip(op.outputs, results))
        for each in gone:
            self.removals[each] = Removal(cause, each.nodes, heir.nodes if heir else ())
        if op.calls:
            _share(made, op.nodes)
            return
        old = [x for each in gone for x in each.inputs]
        new = [*results, *(x for each in made for x in each.inputs)]
        kept = {x.data for x in new}
        for tensor in set(new).difference(old):
            if tensor.role == "constant" and tensor.data not in self.ingredients:
                self.derived(tensor, (x for x in old if x.data not in kept))
        if not made:
            op.nodes = tuple(Credit(name, is_gone=True) for name in op.nodes)

    def differentiated(
        self, loss: Tensor, gradients: Mapping[Tensor, Tensor], results: Iterable[Tensor]
    ) -> None:
        """The backward pass gives `results`. Whatever is added later is part of the update."""
        self.gradients, main = gradients, loss.graph
        _give_phase(main.needed_ops([loss]), "forward")
        _give_phase(main.needed_ops(results), "backward")
        _give_phase((op for op in main.ops if op.nodes), "forward")

    def planning(self, source: Ir) -> None:
        """The graph is complete, and the compiler starts on it."""
        self.source = source
        if self.gradients:
            _give_phase(source.main.ops, "update")


def phase_of(op: Op) -> str:
    """Empty for an op that the compiler has added on no node's behalf."""
    return mark_of(op.nodes[0]).phase if op.nodes else ""


def _give_phase(ops: Iterable[Op], phase: str) -> None:
    for op in ops:
        if not phase_of(op):
            op.nodes = tuple(Credit(name, phase=phase) for name in op.nodes or ("",))
            for graph, _ in op.calls:
                _give_phase(graph.ops, phase)


def _share(ops: Iterable[Op], nodes: tuple[str, ...]) -> None:
    """The ops of a body that is inlined also do the work of the node that called it."""
    for op in ops:
        op.nodes = tuple(dict.fromkeys((*op.nodes, *nodes)))


@contextlib.contextmanager
def recording() -> Iterator[Trace]:
    token = active.set(trace := Trace())
    try:
        yield trace
    finally:
        active.reset(token)


@contextlib.contextmanager
def rewriting(cause: str, graph: Graph) -> Iterator[None]:
    """The ops that the graph needs before this block, but not after it, were removed by `cause`."""
    if (trace := graph.ir.trace) is None:
        yield
        return
    before = _needed(graph)
    readers = {tensor: op for op in before for tensor in op.inputs}
    yield
    heirs = {op: op.nodes for op in _needed(graph)}
    for op in reversed(before):
        if op not in heirs:
            # Its work has gone to what replaced its result, or else to its reader.
            takers = [x.producer for x in trace.successors.get(op.result, ())]
            takers.append(readers.get(op.result))
            heirs[op] = next((heirs[x] for x in takers if x in heirs), ())
            trace.removals.setdefault(op, Removal(cause, op.nodes, heirs[op]))


def _needed(graph: Graph) -> list[Op]:
    ops = graph.needed_ops(graph.outputs_and_updates)
    return ops + [each for op in ops for callee, _ in op.calls for each in _needed(callee)]
