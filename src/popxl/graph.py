"""`Graph`: ops in the order of their creation, and the tensors between them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any, Self

from popart import popart_exception
from popxl.context import current
from popxl.tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from popxl.ir import Ir
    from popxl.op import Op
    from popxl.sites import Site


class Names:
    """Gives each name once. One that is taken gets a number."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._clashes: Counter[str] = Counter()

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._clashes[wanted] += 1
            name = f"{wanted}_{self._clashes[wanted]}"
        self._taken.add(name)
        return name


class Graph:
    """Inside `with graph:`, new ops go to this graph. An `Ir` makes them."""

    def __init__(self, ir: Ir, name: str) -> None:
        self.ir = ir
        self.name = self.id = name
        self._ops: list[Op] = []
        self._tensors: dict[str, Tensor] = {}
        self._inputs: list[Tensor] = []
        self._by_ref: set[Tensor] = set()
        self._outputs: list[Tensor] = []
        self._output_positions: dict[Tensor, int] = {}
        self._residuals: set[int] = set()
        """The positions of the outputs that `autodiff` has added."""
        self._callers: list[Site] = []
        self._callees: dict[Graph, None] = {}
        self._names = Names()
        self._hooks: dict[int, Callable[[Op], Any]] = {}
        self._handles = itertools.count()

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return tuple(self._callees)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {t.name: t for t in self._inputs}

    def get_tensor(self, tensor_id: str) -> Tensor:
        if tensor_id not in self._tensors:
            raise popart_exception(f"graph {self.name!r} has no tensor with the id {tensor_id!r}")
        return self._tensors[tensor_id]

    def register_op_created_hook(self, fn: Callable[[Op], Any]) -> int:
        handle = next(self._handles)
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        self._hooks.pop(handle, None)

    def _add_op(self, op: Op) -> None:
        self._ops.append(op)
        for hook in list(self._hooks.values()):
            hook(op)

    def _keep_only(self, ops: list[Op], tensors: Container[Tensor]) -> None:
        """Forget all other ops and tensors, and the graphs that only those ops called."""
        self._ops, kept = ops, set(ops)
        self._inputs = [t for t in self._inputs if t in tensors]
        self._tensors = {id: t for id, t in self._tensors.items() if t in tensors}
        for callee in list(self._callees):
            callee._callers = [x for x in callee._callers if x.graph is not self or x in kept]
            if all(site.graph is not self for site in callee._callers):
                del self._callees[callee]

    def _add_output(self, t: Tensor) -> None:
        self._output_positions.setdefault(t, len(self._outputs))
        self._outputs.append(t)
        for site in self._callers:
            site.callee_grew(t)

    @property
    def _results(self) -> list[Tensor]:
        """The outputs, without those that `autodiff` has put after them."""
        count = len(self._outputs)
        while count - 1 in self._residuals:
            count -= 1
        return self._outputs[:count]

    def _own(self, t: Any, role: str = "an operand") -> Tensor:
        """`t`, which must be a tensor of this graph."""
        if not isinstance(t, Tensor):
            raise TypeError(f"{role} must be a Tensor, not {t!r:.80}; see popxl.constant")
        if t._graph is not self:
            raise ValueError(
                f"{role} must be in graph {self.name!r}, but {t} is in graph {t._graph.name!r}"
                + ("; pass it as an input" if t.ir is self.ir else " of another Ir")
            )
        return t

    def __contains__(self, value: object) -> bool:
        if isinstance(value, Tensor):
            return value._graph is self
        return isinstance(value, str) and value in self._tensors

    def __enter__(self) -> Self:
        if current.graphs and current.graphs[-1].ir is not self.ir:
            raise RuntimeError(
                f"graph {self.name!r} cannot be entered inside a graph of another Ir"
            )
        current.graphs.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        current.graphs.pop()

    def __repr__(self) -> str:
        return f"Graph[id={self.id}]"

    def __str__(self) -> str:
        lines = [f"graph {self.name}({', '.join(map(str, self._inputs))}):"]
        lines += [f"  {op}" for op in self._ops]
        return "\n".join([*lines, f"  return {', '.join(t.name for t in self._outputs)}"])
