"""A model's graphs as checked Python objects, with their nodes in an order that can run."""

from __future__ import annotations

import copy
import heapq
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from benday.errors import ModelError
from benday.ir.constants import digest
from benday.onnx_io.file import protos

if TYPE_CHECKING:
    import onnx

    from benday.ir.tracing import Place

DEEPEST_NESTING = 24
"""Of subgraphs and function calls together."""

Attributes: TypeAlias = "Mapping[str, onnx.AttributeProto]"


@dataclass(eq=False)
class ModelNode:
    name: str
    domain: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int]
    overload: str = ""
    attributes: dict[str, onnx.AttributeProto] = field(default_factory=dict)
    bodies: dict[str, ModelGraph] = field(default_factory=dict)
    reads: tuple[str, ...] = ()
    """The inputs that are given, and what the bodies read from outside."""
    chunk_of: ModelNode | None = None
    """The Loop of which this node runs some trips; see `control.loop_chunk`."""
    rows_along: int | None = None
    """Its first input's rows on this axis stand for a sequence; see `eliminate_sequences`."""
    lowered_by: Callable[..., Any] | None = None
    """A lowering for other inputs than the operator's own; see `masked_writes`."""
    place: Place = ()
    """That of its graph, then its position there. Empty if it is not in the model's file."""

    @property
    def opset(self) -> int:
        return self.opsets.get(self.domain, 1)

    @property
    def kind(self) -> tuple[str, str]:
        return self.domain, self.operator

    @property
    def qualified_operator(self) -> str:
        return f"{self.domain}.{self.operator}" if self.domain else self.operator

    def integer(self, attribute: str, default: int = 0) -> int:
        return self.attributes[attribute].i if attribute in self.attributes else default

    def string(self, attribute: str, default: str) -> str:
        given = self.attributes.get(attribute)
        return default if given is None else given.s.decode(errors="replace")

    def changed(self, **fields: Any) -> ModelNode:
        """A copy with these fields, and the `reads` that follow from them."""
        node = replace(self, **fields)
        node.reads = _reads_of(node)
        return node

    def describe(self) -> str:
        return f"node {self.name!r} ({repr(self.qualified_operator)[1:-1]}, opset {self.opset})"

    def digest(self) -> str:
        return digest(
            (self.name, self.kind, self.overload, sorted(self.opsets.items())),
            (self.inputs, self.outputs, _serialized(self.attributes)),
            [(name, body.digest()) for name, body in self.bodies.items()],
            (self.chunk_of and self.chunk_of.digest(), self.rows_along),
            self.lowered_by and self.lowered_by.__qualname__,
        )


class ModelGraph:
    """A main graph, a subgraph, or a function's body with its attributes filled in."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        nodes: Sequence[ModelNode],
        initializers: Mapping[str, Any] | None = None,
        declared: Mapping[str, onnx.TypeProto] | None = None,
    ) -> None:
        self.name, self.inputs, self.outputs = name, tuple(inputs), tuple(outputs)
        self.initializers = initializers or {}
        self.declared = declared or {}
        """The types that the file gives for inputs and outputs."""
        if len(set(self.inputs)) < len(self.inputs):
            raise ModelError(f"graph {name!r} has two inputs of the same name")
        given = {*self.inputs, *self.initializers}
        self.producers: dict[str, ModelNode] = {}
        for node in nodes:
            for output in filter(None, node.outputs):
                if output in self.producers or output in given:
                    raise ModelError(f"{node.describe()} defines {output!r} a second time")
                self.producers[output] = node
        self.nodes = _in_order(nodes, self.producers)
        read = dict.fromkeys([*(name for node in nodes for name in node.reads), *self.outputs])
        self.free = tuple(name for name in read if name not in given and name not in self.producers)
        """The names that belong to enclosing graphs."""

    def with_nodes(
        self, nodes: Sequence[ModelNode], outputs: Sequence[str] | None = None
    ) -> ModelGraph:
        """The graph itself if nothing differs."""
        if nodes == self.nodes and outputs is None:
            return self
        outputs = self.outputs if outputs is None else outputs
        return ModelGraph(self.name, self.inputs, outputs, nodes, self.initializers, self.declared)

    def producer(self, name: str, *operators: str) -> ModelNode | None:
        """The node that makes this tensor, if it is one of these standard operators."""
        node = self.producers.get(name)
        return node if node and not node.domain and node.operator in operators else None

    def original(self, name: str, *operators: str) -> str:
        """A tensor's name before any chain of Identity nodes, or else of these operators."""
        while (node := self.producer(name, *operators or ["Identity"])) and node.inputs:
            name = node.inputs[0]
        return name

    def constant(self, name: str) -> onnx.TensorProto | None:
        """A dense initializer that cannot be fed, or the `value` of a Constant node."""
        if (node := self.producer(name, "Constant")) and "value" in node.attributes:
            return node.attributes["value"].t
        stored = None if name in self.inputs else self.initializers.get(name)
        return stored if isinstance(stored, protos.TensorProto) else None

    def needed(self, names: Iterable[str]) -> list[ModelNode]:
        """The nodes that these tensors depend on, in order."""
        wanted, nodes = set(names) - {""}, []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                wanted.update(node.reads)
                nodes.append(node)
        return nodes[::-1]

    def digest(self) -> str:
        """Within one model, equal digests mean equal graphs, in whichever process."""
        held = _serialized(self.initializers), _serialized(self.declared)
        return digest(self.inputs, self.outputs, [node.digest() for node in self.nodes], held)

    def require_closed(self) -> None:
        for name in self.free:
            readers = [node.describe() for node in self.nodes if name in node.reads]
            reader = readers[0] if readers else f"the list of outputs of {self.name!r}"
            raise ModelError(
                f"{reader} reads the undefined tensor {name!r}",
                hint="no node, input or initializer has that name",
            )


def _serialized(messages: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    return [(name, message.SerializeToString()) for name, message in messages.items()]


def is_annotation(attribute: str) -> bool:
    """ONNX lets tools leave notes of their own on any node, under such names."""
    return attribute.startswith("__")


def _in_order(nodes: Sequence[ModelNode], producers: Mapping[str, ModelNode]) -> list[ModelNode]:
    """The file's order, mended where a node comes before one that it reads."""
    readers: dict[ModelNode, list[int]] = defaultdict(list)
    waiting = []
    for position, node in enumerate(nodes):
        sources = {producers[name] for name in node.reads if name in producers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(position)
    ready = [position for position, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        for position in readers[ordered[-1]]:
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(ready, position)
    if len(ordered) < len(nodes):
        stuck = {node: None for node, count in zip(nodes, waiting) if count}
        node, seen = next(iter(stuck)), set()
        while node not in seen:
            seen.add(node)
            node = next(producers[name] for name in node.reads if producers.get(name) in stuck)
        raise ModelError(f"the graph has a cycle: {node.describe()} depends on its own result")
    return ordered


def unused_name(name: str, *taken: Container[str]) -> str:
    while any(name in each for each in taken):
        name += "_"
    return name


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """This one, and then those nested in it at any depth."""
    yield graph
    for node in graph.node:
        for body in subgraphs(node):
            yield from all_graphs(body)


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Of a domain that is imported more than once, the highest version counts."""
    ascending = sorted(imports, key=lambda entry: entry.version)
    return {domain_of(entry.domain): entry.version for entry in ascending}


def too_deep(what: str) -> ModelError:
    return ModelError(
        f"{what} is nested more than {DEEPEST_NESTING} subgraphs and function calls deep",
        hint="flatten the model; a function may not call itself",
    )


def read_node(
    proto: onnx.NodeProto,
    opsets: Mapping[str, int],
    arguments: Attributes,
    depth: int = 0,
    place: Place = (),
) -> ModelNode:
    """`arguments` are the attributes of the call, if the node is part of a function."""
    inputs, outputs = tuple(proto.input), tuple(proto.output)
    name = proto.name or next(filter(None, outputs), proto.op_type)
    domain = domain_of(proto.domain)
    node = ModelNode(name, domain, proto.op_type, inputs, outputs, opsets, proto.overload)
    node.place = place
    names = [name, domain, proto.op_type, *inputs, *outputs, *(x.name for x in proto.attribute)]
    if not all(isinstance(text, str) for text in names):
        raise ModelError(f"node {name!r} has a name that is not UTF-8 text")
    for listed in proto.attribute:
        attribute = _referred(listed, arguments) if listed.ref_attr_name else listed
        if attribute is not None and attribute.HasField("g"):
            inner = (*place, listed.name) if place else None
            node.bodies[listed.name] = read_graph(attribute.g, opsets, arguments, depth + 1, inner)
        if attribute is not None:
            node.attributes[listed.name] = attribute
    node.reads = _reads_of(node)
    return node


def _referred(reference: onnx.AttributeProto, arguments: Attributes) -> onnx.AttributeProto | None:
    """The call's attribute, under the name by which the node knows it."""
    given = arguments.get(reference.ref_attr_name)
    if given is None or given.name == reference.name:
        return given
    renamed = copy.deepcopy(given)
    renamed.name = reference.name
    return renamed


def _reads_of(node: ModelNode) -> tuple[str, ...]:
    captured = [name for body in node.bodies.values() for name in body.free]
    return tuple(dict.fromkeys([*filter(None, node.inputs), *captured]))


def read_nodes(
    protos: Iterable[onnx.NodeProto],
    opsets: Mapping[str, int],
    arguments: Attributes,
    depth: int,
    place: Place | None,
) -> list[ModelNode]:
    return [
        read_node(proto, opsets, arguments, depth, () if place is None else (*place, position))
        for position, proto in enumerate(protos)
    ]


def read_graph(
    proto: onnx.GraphProto,
    opsets: Mapping[str, int],
    arguments: Attributes,
    depth: int = 0,
    place: Place | None = (),
) -> ModelGraph:
    if depth > DEEPEST_NESTING:
        raise too_deep(f"graph {proto.name!r}")
    initializers: dict[str, Any] = {tensor.name: tensor for tensor in proto.initializer}
    initializers.update({sparse.values.name: sparse for sparse in proto.sparse_initializer})
    return ModelGraph(
        str(proto.name),
        [value.name for value in proto.input],
        [value.name for value in proto.output],
        read_nodes(proto.node, opsets, arguments, depth, place),
        initializers,
        {value.name: value.type for value in (*proto.output, *proto.input)},
    )


def read_function(
    proto: onnx.FunctionProto,
    call: ModelNode,
    defaults: Iterable[onnx.AttributeProto],
    place: Place | None = None,
) -> ModelGraph:
    arguments = {**{default.name: default for default in defaults}, **call.attributes}
    opsets = {**call.opsets, **opsets_of(proto.opset_import)}
    nodes = read_nodes(proto.node, opsets, arguments, 0, place)
    body = ModelGraph(str(proto.name), proto.input, proto.output, nodes)
    body.require_closed()
    if len(call.inputs) > len(body.inputs) or len(call.outputs) > len(body.outputs):
        raise ModelError(
            f"function {body.name!r} has only {len(body.inputs)} inputs "
            f"and {len(body.outputs)} outputs"
        )
    return body
