"""Lowering a model's nodes to ops."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from benday import ops
from benday.errors import ModelError
from benday.ir.constants import Constant
from benday.ir.graph import Graph, Ir, Tensor
from benday.ir.types import STRING, Array, TensorType, is_float
from benday.onnx_io import RANDOM_COUNTER, RANDOM_SEED
from benday.onnx_io.file.structure import ModelGraph, ModelNode
from benday.onnx_io.importer import measuring, unrounded
from benday.onnx_io.importer.checks import check_signature
from benday.onnx_io.importer.registry import (
    Deferred,
    Lowering,
    NeedsPython,
    NeedsText,
    NeedsValue,
    Node,
    without_rounding,
)
from benday.onnx_io.importer.resolver import Resolver, blamed

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D

Operand: TypeAlias = Tensor | list[Tensor] | None
"""A tensor, a sequence whose elements are known, or an input that is left out."""


def mixed(key: Tensor, number: Tensor | str) -> Tensor:
    return key * _ODD_MULTIPLIER + (zlib.crc32(number.encode()) if type(number) is str else number)


class ControlLowerings(NamedTuple):
    """The lowerings that enter a node's graphs, and so are themselves built on `Scope`."""

    call: Callable[[Scope, ModelNode, ModelGraph], Sequence[Operand]]
    by_operator: Mapping[str, Callable[[Scope, ModelNode], Sequence[Operand]]]


class Importer:
    """What all the graphs of one `Ir` share while it is built."""

    def __init__(
        self,
        operators: Resolver,
        control: ControlLowerings,
        *,
        dropout: bool | None = None,
        live_statistics: bool | None = None,
        random_key: Callable[[Graph], Tensor] | None = None,
        wide: bool = True,
    ) -> None:
        self.operators, self.model, self.control = operators, operators.model, control
        self.dropout, self.live_statistics = dropout, live_statistics
        self.ir = Ir()
        self.ir.folding, self.ir.wide = True, wide
        if self.ir.trace:
            self.ir.trace.model = self.model
        self.shared: dict[Any, Any] = {}
        self.ir.main.shared = self.shared
        self.draws = 0
        self.called: dict[Any, Any] = {}
        self._key = None if random_key is None else random_key(self.ir.main)

    def random_key(self) -> Tensor:
        self.draws += 1
        return self._hidden(RANDOM_COUNTER) if self._key is None else self._key

    def with_session_seed(self, key: Tensor) -> Tensor:
        """A caller that gives its own `random_key` has put its seed there."""
        return mixed(key, self._hidden(RANDOM_SEED)) if self._key is None else key

    def _hidden(self, name: str) -> Tensor:
        main = self.ir.main
        return main.variables[name] if name in main.variables else main.variable(name, np.int64(0))

    def finish(self, outputs: Sequence[Tensor]) -> Ir:
        main = self.ir.main
        main.outputs = outputs
        if (counter := main.variables.get(RANDOM_COUNTER)) is not None:
            ops.assign(counter, counter + 1)
        self.ir.folding, main.shared = False, None
        return self.ir


class Scope:
    """The tensors of one `ModelGraph`, as they are lowered into `graph`.

    A scope that is `inlined` shares its graph with another, and so leaves its tensors unnamed.
    """

    def __init__(
        self,
        importer: Importer,
        source: ModelGraph,
        graph: Graph,
        outer: Callable[[str], Operand],
        random_key: Callable[[], Tensor],
        inlined: bool = False,
    ) -> None:
        self.importer, self.source, self.graph = importer, source, graph
        self.outer, self.random_key, self.inlined = outer, random_key, inlined
        self.values: dict[str, Operand] = {"": None}
        self.deferred: dict[str, Deferred] = {}
        self.texts: dict[str, measuring.Text] = {}
        """In training: the strings and maps that are fed, or that Python has computed."""
        self.used: Collection[str] = ()
        """The names that something will read."""
        self.origin: tuple[str, ...] = ()
        """The node that all ops are credited to, in place of their own."""
        self.measurements: measuring.Measurements | None = None
        """Set if the nodes here may ask for sizes that depend on data."""

    def find(self, name: str) -> Operand:
        """The value of that name, in whichever graph holds it."""
        if name not in self.values:
            if name in self.deferred or name in self.texts:
                raise NeedsText
            if name not in self.source.initializers:
                return self.outer(name)
            stored = self.importer.model.stored(self.source.initializers[name])
            self.define(name, self.constant(*stored))
        return self.values[name]

    def constant(self, type: TensorType, data: Constant) -> Tensor:
        if type.dtype == STRING:
            raise NeedsText
        return self.graph.stored(type, data)

    def operand(self, name: str) -> Operand:
        return self._captured(self.find(name))

    def _captured(self, value: Operand) -> Operand:
        if isinstance(value, list):
            # The elements of a sequence all belong to one graph.
            if value and value[0].graph is self.graph:
                return value
            return [self.graph.capture(tensor) for tensor in value]
        return None if value is None else self.graph.capture(value)

    def tensor(self, name: str) -> Tensor:
        """An operand that native control flow can take."""
        return only_tensors([self.operand(name)])[0]

    def define(self, name: str, value: Operand) -> None:
        if isinstance(value, Tensor) and not self.inlined:
            value = self.graph.capture(value)
            first = value.name
            value.named(name)
            value.name = name if first.startswith("%") else first
        self.values[name] = value

    def inner(self, node: ModelNode, source: ModelGraph, graph: Graph | None = None) -> Scope:
        """The scope of a body of `node`, which is inlined unless it has a `graph` of its own."""
        key = functools.partial(self._key_of, node)
        inner = Scope(self.importer, source, graph or self.graph, self.find, key, graph is None)
        if self.measurements and inner.inlined:
            inner.measurements = self.measurements.within(node)
        return inner

    def _key_of(self, node: ModelNode) -> Tensor:
        return mixed(self.random_key(), "\0".join(node.outputs))

    def _unseeded_key_of(self, node: ModelNode) -> Tensor:
        return self.importer.with_session_seed(self._key_of(node))

    def lower_all(self, inputs: Sequence[Operand]) -> list[Operand]:
        """The outputs of the whole graph, for these inputs."""
        source = self.source
        nodes = source.needed(source.outputs)
        self.used = {*source.outputs, *(name for node in nodes for name in node.reads)}
        with self.graph:
            for position, name in enumerate(source.inputs):
                if position < len(inputs):
                    self.define(name, inputs[position])
                elif name not in source.initializers:
                    self.define(name, None)
            for node in nodes:
                self.lower(node)
            return [self.operand(name) for name in source.outputs]

    def lower(self, node: ModelNode) -> None:
        ir = self.importer.ir
        with self.graph, ir.origin(*self.origin or [node.name]), blamed(node):
            if ir.trace is None:
                self._define_results(node)
                return
            with ir.trace.lowering(self.graph, node.place, lambda: self._values_at(node)):
                self._define_results(node)

    def _define_results(self, node: ModelNode) -> None:
        results = self._measured_results(node)
        for position, name in enumerate(node.outputs):
            result = results[position] if name and position < len(results) else None
            if isinstance(result, Deferred):
                self.deferred[name] = result
            elif isinstance(result, measuring.Text):
                self.texts[name] = result
            elif result is not None:
                self.define(name, self._captured(result))
            elif name and (name in self.used or not node.bodies):
                raise ModelError(f"it has no output {position} to call {name!r}")

    def _values_at(self, node: ModelNode) -> dict[str, Any]:
        kinds: list[Mapping[str, Any]] = [self.values, self.deferred, self.texts]
        names = filter(None, (*node.reads, *node.outputs))
        return {name: kind[name] for name in names for kind in kinds if name in kind}

    def _measured_results(self, node: ModelNode) -> Sequence[Operand | Deferred | measuring.Text]:
        if self.measurements is None:
            return self._results(node)
        try:
            return self._results(node)
        except NeedsValue as need:
            tensor = measuring.outermost(need.tensor)
            name = next((name for name in node.reads if self.find(name) is tensor), None)
            if name is None or (known := self.measurements.known(name, tensor)) is None:
                raise
        except NeedsPython as need:
            if (results := self._by_python(node, self.measurements, need)) is None:
                raise
            return results
        self.values[name] = known
        try:
            return self._measured_results(node)
        finally:
            # The other readers of a float give it a gradient.
            if is_float(tensor.dtype):
                self.values[name] = tensor

    def _by_python(
        self, node: ModelNode, measurements: measuring.Measurements, need: NeedsPython
    ) -> Sequence[Operand | Deferred | measuring.Text] | None:
        """The results of a node that Python computes after a probe, if it can."""
        operators = self.importer.operators
        if isinstance(need, NeedsText):
            if node.kind == ("", "Identity") and node.inputs[0] in self.texts:
                return [self.texts[node.inputs[0]]]
            if (text_op := operators.text_op(node)) is None:
                return None
            function = text_op.bound(operators.attributes(node))
            return measurements.results(node, function, list(map(self._text_operand, node.inputs)))
        if (restated := operators.probed(node)) is None:
            return None
        on_host = functools.partial(measurements.on_host, node)
        operands = list(map(self._plain_operand, node.inputs))
        return self._apply(node, Lowering(functools.partial(restated, on_host), 1), operands)

    def _text_operand(self, name: str) -> Tensor | measuring.Text | Array | None:
        if name in self.texts or not name:
            return self.texts.get(name)
        if name in self.source.initializers:
            return self.importer.model.stored(self.source.initializers[name])[1].read()
        return self.tensor(name)

    def _results(self, node: ModelNode) -> Sequence[Operand | Deferred]:
        importer, operators = self.importer, self.importer.operators
        lowering, host_op = operators.lowering(node), operators.host_op(node)
        if not operators.is_replaced(node):
            check_signature(node)
            if node.kind == ("", "Constant") and list(node.attributes) == ["value"]:
                return [self.constant(*importer.model.stored(node.attributes["value"].t))]
            if node.kind == ("", "Identity") and node.inputs[0] in self.deferred:
                return [self.deferred[node.inputs[0]]]
        if lowering is None and host_op is None:
            if function := operators.function(node):
                return importer.control.call(self, node, function)
            if operators.is_control_flow(node):
                return importer.control.by_operator[node.operator](self, node)
            if operators.text_op(node):
                raise NeedsText
        if host_op is not None:
            operands = [self.operand(name) for name in node.inputs]
            if node.operator == "Identity" and isinstance(operands[0], list):
                return operands
            if lowering is None:
                return self._folded(node, host_op.function, operands)
        else:
            operands = [self._plain_operand(name) for name in node.inputs]
        if lowering is not None:
            return self._apply(node, lowering, operands)
        inner = self.inner(node, operators.expansion(node, operands))
        inner.origin = importer.ir.origin_nodes
        return without_rounding(lambda *given: inner.lower_all(given))(*operands)

    def _plain_operand(self, name: str) -> Operand:
        try:
            if not isinstance(value := self.operand(name), list):
                return value
        except NeedsText:
            raise
        except NeedsPython:
            pass
        raise ModelError(f"it takes tensors, but {name!r} is a sequence or an absent optional")

    def _apply(
        self, node: ModelNode, lowering: Lowering, operands: list[Operand]
    ) -> list[Operand | Deferred]:
        importer = self.importer
        attributes = importer.operators.attributes(node)
        if lowering.takes_node:
            key_of = self._key_of if "seed" in attributes else self._unseeded_key_of
            attributes["node"] = Node(
                node.name,
                self.graph,
                node.opset,
                tuple(map(bool, node.outputs)),
                importer.dropout,
                importer.live_statistics,
                functools.partial(key_of, node),
                functools.partial(self.measurements.sizes_by, node) if self.measurements else None,
            )
        while operands and operands[-1] is None:
            operands.pop()
        results = lowering.function(*operands, **attributes)
        return [results] if isinstance(results, Tensor | Deferred) else list(results)

    def _folded(
        self, node: ModelNode, function: Callable[..., Any], operands: list[Operand]
    ) -> list[Operand]:
        """The results of a host op whose operands are all constants."""
        known = all(x is None or (isinstance(x, Tensor) and x.role == "constant") for x in operands)
        if known and "Optional" not in node.operator:
            arrays = [
                unrounded.array_of(x.type, x.data) if isinstance(x, Tensor) and x.data else None
                for x in operands
            ]
            if self.importer.operators.is_replaced(node):
                arrays = unrounded.rounded(arrays)
            attributes = self.importer.model.attributes(node)
            results = unrounded.call(functools.partial(function, **attributes), arrays)
            listed = results if type(results) is tuple else [results]
            return [unrounded.constant_of(self.graph, x) for x in listed]
        raise NeedsPython("NumPy computes it between two native programs")


def only_tensors(values: Sequence[Operand]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise NeedsPython(
            "it passes on a sequence or an optional",
            mend="pass tensors instead; a Loop may carry a list only to append to it",
        )
    return tensors
