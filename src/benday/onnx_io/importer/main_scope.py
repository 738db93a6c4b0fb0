"""Lowering into an `Ir`'s main graph, where a node can ask for a value or end the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benday.errors import UnsupportedError
from benday.ir.constants import SMALL
from benday.ir.dimensions import LARGEST_SYMBOL, Dim
from benday.ir.graph import Tensor
from benday.ir.types import Array, is_float
from benday.onnx_io import RANDOM_VARIABLES
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer.importer import Importer, Operand, Scope
from benday.onnx_io.importer.registry import NeedsPython, NeedsValue

Labels = tuple[int | str | None, ...]
"""For each size: any number if it never changes, else its name, if it has one."""


class MainScope(Scope):
    """The scope that knows the feeds, so that a node may make a symbol or a constant of one."""

    def __init__(
        self, importer: Importer, source: ModelGraph, outer: Callable[[str], Operand]
    ) -> None:
        super().__init__(importer, source, importer.ir.main, outer, importer.random_key)
        self.examples: dict[Tensor, Array] = {}
        """The inputs whose values may be looked at."""
        self.exact: dict[str, Array] = {}
        """The inputs that were taken as constants: the graph holds for these values only."""
        self._labelled: dict[tuple[str, int], Dim] = {}

    def open_sizes(self, name: str, sizes: Sequence[int], labels: Labels = ()) -> list[Dim]:
        """Symbols for the sizes that `labels` leaves open. Equal sizes of one label share one."""
        symbols = self.importer.ir.symbols
        dims: list[Dim] = []
        for position, size in enumerate(sizes):
            label = labels[position] if position < len(labels) else None
            if isinstance(label, int):
                dims.append(size)
                continue
            key = label or f"{name}[{position}]", size
            if not label or key not in self._labelled:
                self._labelled[key] = symbols.new(*key)
            dims.append(self._labelled[key])
        return dims

    def give_dims(self, tensor: Tensor, labels: Labels = ()) -> None:
        """Make the elements of an input the source of symbols."""
        numbers = [int(number) for number in self.examples[tensor].flat]
        dims = self.open_sizes(f"the value of {tensor.name}", numbers, labels)
        tensor.dims = np.array(dims, dtype=object).reshape(self.examples[tensor].shape)

    def advance(self, node: ModelNode) -> NeedsPython | NeedsValue | None:
        """Lower the node; or leave no trace of it, and return what it needs."""
        constants: dict[str, Operand] = {}
        while True:
            attempt = _Attempt(self.importer)
            try:
                self.lower(node)
                self.values.update(constants)
                return None
            except NeedsPython as need:
                attempt.undo()
                return need
            except NeedsValue as need:
                sources, derived = attempt.sources(need.tensor)
                attempt.undo()
                if sources is None or (derived and not self.importer.operators.lowering(node)):
                    return NeedsPython("a shape inside it depends on data")
                if not sources:
                    raise UnsupportedError(
                        f"{node.describe()}: it needs the value of {need.tensor.describe()}, "
                        "which cannot be computed beforehand"
                    ) from None
                if not all(x in self.examples or x.role == "variable" for x in sources):
                    return need
                for tensor in sources:
                    self._learn(tensor, need.exact, constants)

    def _learn(self, tensor: Tensor, exact: bool, hidden: dict[str, Operand]) -> None:
        if tensor.role == "variable" and tensor.data is not None:
            # A float initializer that sets a shape, such as Resize's scales, cannot be trained.
            constant = self.graph.stored(tensor.type, tensor.data)
        elif not exact and tensor.dims is None and holds_sizes(self.examples[tensor]):
            self.give_dims(tensor)
            return
        else:
            constant = self.graph.constant(self.examples.pop(tensor))
            assert constant.data is not None
            self.exact[tensor.name] = constant.data.read()
        for name, value in self.values.items():
            if value is tensor:
                self.values[name] = constant
                if tensor.role == "variable":
                    hidden[name] = tensor
            elif isinstance(value, list):
                self.values[name] = [constant if each is tensor else each for each in value]


def holds_sizes(array: Array) -> bool:
    if array.size > SMALL or array.dtype.kind not in "iuf":
        return False
    if is_float(array.dtype):
        return bool(((array == np.trunc(array)) & (abs(array) <= np.float64(LARGEST_SYMBOL))).all())
    return True


class _Attempt:
    """The state of an `Ir` before a node is lowered."""

    def __init__(self, importer: Importer) -> None:
        self._ir = importer.ir
        self._roll_back_symbols = self._ir.symbols.checkpoint()
        self._growing: list[dict[Any, Any]] = [self._ir.graphs, importer.called, importer.shared]
        self._lengths = [len(each) for each in self._growing]
        self._ops = len(self._ir.main.ops)

    def undo(self) -> None:
        self._roll_back_symbols()
        for each, length in zip(self._growing, self._lengths):
            while len(each) > length:
                each.popitem()
        while len(self._ir.main.ops) > self._ops:
            op = self._ir.main.ops.pop()
            for tensor in op.inputs:
                tensor.uses.remove(op)

    def sources(self, tensor: Tensor) -> tuple[list[Tensor] | None, bool]:
        """The unknown tensors from before that give `tensor`, and whether ops lie between.

        None if it also depends on something that only exists inside the node.
        """
        main = self._ir.main
        recent = set(main.ops[self._ops :])
        sources, derived, reached = [], False, {tensor}
        pending = [tensor]
        for each in pending:
            op = each.producer
            if each.role == "constant" or each.dims is not None:
                continue
            if op is not None and (each.graph is not main or op in recent):
                earlier, derived = op.inputs, True
            elif each.graph is main and each.name not in RANDOM_VARIABLES:
                sources.append(each)
                continue
            else:
                earlier = [outer for outer, inner in each.graph.captures.items() if inner is each]
                if not earlier:
                    return None, derived
            pending += [x for x in dict.fromkeys(earlier) if x not in reached]
            reached.update(earlier)
        return sources, derived
