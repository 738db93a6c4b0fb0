"""Lowering a model's nodes to ops."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from benday import ops
from benday.errors import Error, ModelError
from benday.ir.graph import Graph, Ir, Tensor
from benday.onnx_io.operators import Operators
from benday.onnx_io.registry import NeedsValue, Node
from benday.onnx_io.structure import ModelGraph, ModelNode

RANDOM_COUNTER = "benday.random_counter"
"""The hidden variable that makes random operators draw anew on each run."""

_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class NeedsPython(Exception):
    """A node cannot be part of a native program. `cause` may show that nothing can run it."""

    def __init__(self, reason: str, cause: Error | None = None) -> None:
        super().__init__(reason)
        self.reason, self.cause = reason, cause


@contextlib.contextmanager
def blamed(node: ModelNode) -> Iterator[None]:
    """Errors name the node. A lowering meets malformed attributes as whatever Python raises."""
    try:
        yield
    except (NeedsValue, NeedsPython):
        raise
    except Error as error:
        error.message = f"{node.describe()}: {error.message}"
        error.args = (error.message,)
        raise
    except Exception as error:
        raise ModelError(
            f"{node.describe()}: {type(error).__name__}: {error}",
            hint="check its inputs and attributes against the operator's specification",
        ) from error


def mixed(key: Tensor, number: Tensor | str) -> Tensor:
    return key * _ODD_MULTIPLIER + (zlib.crc32(number.encode()) if type(number) is str else number)


class Importer:
    """What all the graphs of one `Ir` share while it is built."""

    def __init__(
        self,
        operators: Operators,
        *,
        dropout: bool = False,
        live_statistics: bool = False,
        random_key: Callable[[Graph], Tensor] | None = None,
    ) -> None:
        self.operators, self.model = operators, operators.model
        self.dropout, self.live_statistics = dropout, live_statistics
        self.ir = Ir()
        self.ir.folding = True
        self.draws = 0
        self.called: dict[Any, Any] = {}
        self._make_key = random_key or _counter
        self._key: Tensor | None = None

    def random_key(self) -> Tensor:
        self.draws += 1
        if self._key is None:
            with self.ir.main:
                self._key = self._make_key(self.ir.main)
        return self._key


def _counter(main: Graph) -> Tensor:
    counter = main.variable(RANDOM_COUNTER, np.int64(0))
    key = counter + 1
    ops.assign(counter, key)
    return key


class Scope:
    """The tensors of one `ModelGraph`, as they are lowered into `graph`.

    A scope that is `inlined` shares its graph with another, and so leaves its tensors unnamed.
    """

    def __init__(
        self,
        importer: Importer,
        source: ModelGraph,
        graph: Graph,
        outer: Callable[[str], Tensor | None],
        random_key: Callable[[], Tensor],
        inlined: bool = False,
    ) -> None:
        self.importer, self.source, self.graph = importer, source, graph
        self.outer, self.random_key, self.inlined = outer, random_key, inlined
        self.tensors: dict[str, Tensor | None] = {"": None}
        self.results: frozenset[str] = frozenset()
        """The names that a tensor must bear as its own, not only answer to."""

    def find(self, name: str) -> Tensor | None:
        """The tensor of that name, in whichever graph holds it. None is an input left out."""
        if name not in self.tensors:
            if name not in self.source.initializers:
                return self.outer(name)
            self.define(name, self.initializer(name))
        return self.tensors[name]

    def initializer(self, name: str) -> Tensor:
        return self.graph.stored(*self.importer.model.stored(self.source.initializers[name]))

    def operand(self, name: str) -> Tensor | None:
        tensor = self.find(name)
        return None if tensor is None else self.graph.capture(tensor)

    def required(self, name: str) -> Tensor:
        tensor = self.operand(name)
        if tensor is None:
            raise ModelError(f"a tensor is needed where {name!r} is left out")
        return tensor

    def define(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and not self.inlined:
            tensor = self.graph.capture(tensor)
            if name in self.results and not tensor.name.startswith("%"):
                tensor = ops.identity(tensor)
            first = tensor.name
            tensor.named(name)
            tensor.name = name if first.startswith("%") else first
        self.tensors[name] = tensor

    def inner(self, node: ModelNode, source: ModelGraph, graph: Graph | None = None) -> Scope:
        """The scope of a body of `node`, which is inlined unless it has a `graph` of its own."""
        key = functools.partial(self._key_of, node)
        return Scope(self.importer, source, graph or self.graph, self.find, key, graph is None)

    def _key_of(self, node: ModelNode) -> Tensor:
        return mixed(self.random_key(), "\0".join(node.outputs))

    def lower_all(self, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """The outputs of the whole graph, for these inputs."""
        with self.graph:
            for position, name in enumerate(self.source.inputs):
                if position < len(inputs):
                    self.define(name, inputs[position])
                elif name not in self.source.initializers:
                    self.define(name, None)
            for node in self.source.needed(self.source.outputs):
                self.lower(node)
            return [self.required(name) for name in self.source.outputs]

    def lower(self, node: ModelNode) -> None:
        ir = self.importer.ir
        # The ops of a schema's function body belong to the node that the user wrote.
        names = ir._nodes if self.inlined and ir._nodes else (node.name,)
        with self.graph, ir.origin(*names), blamed(node):
            results = self._results(node)
            for position, name in enumerate(node.outputs):
                if name and (position >= len(results) or results[position] is None):
                    raise ModelError(f"it has no output {position} to call {name!r}")
                if name:
                    self.define(name, self.graph.capture(results[position]))

    def _results(self, node: ModelNode) -> Sequence[Any]:
        importer = self.importer
        operands = [self.operand(name) for name in node.inputs]
        if (lowering := importer.operators.lowering(node)) is None:
            return self.inner(node, importer.operators.expansion(node, operands)).lower_all(
                operands
            )
        attributes = importer.model.attributes(node)
        if lowering.takes_node:
            attributes["node"] = Node(
                node.name,
                self.graph,
                node.opset,
                tuple(map(bool, node.outputs)),
                importer.dropout,
                importer.live_statistics,
                functools.partial(self._key_of, node),
            )
        while operands and operands[-1] is None:
            operands.pop()
        results = lowering.function(*operands, **attributes)
        return [results] if isinstance(results, Tensor) else list(results)
