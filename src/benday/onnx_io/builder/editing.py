"""Changing the nodes of a model in place."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benday.errors import UnsupportedError
from benday.onnx_io.builder import signatures
from benday.onnx_io.file.structure import all_graphs, domain_of, opsets_of, read_graph, subgraphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their bodies."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body.node)


def names_defined(graph: onnx.GraphProto) -> Iterator[str]:
    """With those of its bodies."""
    for each in all_graphs(graph):
        yield from (value.name for value in itertools.chain(each.input, each.initializer))
        yield from (sparse.values.name for sparse in each.sparse_initializer)
        yield from (name for node in each.node for name in node.output)


def names_read(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in all_nodes(nodes):
        yield from filter(None, node.input)
        yield from (output.name for body in subgraphs(node) for output in body.output)


def qualified(node: onnx.NodeProto) -> str:
    return ".".join(filter(None, (domain_of(node.domain), node.op_type)))


def describe(node: onnx.NodeProto) -> str:
    name = node.name or next(filter(None, node.output), node.op_type)
    return f"node {name!r} ({repr(qualified(node))[1:-1]})"


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    value = next(found, default)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def set_attribute(node: onnx.NodeProto, name: str, value: Any) -> None:
    """None takes the attribute away."""
    retain(node.attribute, lambda each: each.name != name)
    if value is not None:
        node.attribute.append(signatures.attribute(None, name, value))


def operand(node: onnx.NodeProto, position: int) -> str:
    """The input's name, which is empty if it is left out."""
    return str(node.input[position]) if position < len(node.input) else ""


def set_operand(node: onnx.NodeProto, position: int, name: str) -> None:
    node.input.extend([""] * (position + 1 - len(node.input)))
    node.input[position] = name


def become(node: onnx.NodeProto, op_type: str, *inputs: str, **attributes: Any) -> None:
    """Make it a node of another operator, with the same name and outputs."""
    node.op_type, node.input[:] = op_type, inputs
    del node.attribute[:]
    for name, value in attributes.items():
        set_attribute(node, name, value)


def retain(field: Any, wanted: Callable[[Any], bool]) -> None:
    """Filter a repeated field without copying the messages that stay."""
    for position in reversed(range(len(field))):
        if not wanted(field[position]):
            del field[position]


def replace(field: Any, messages: Iterable[Any]) -> None:
    listed = list(messages)
    del field[:]
    field.extend(listed)


def rename(nodes: Iterable[onnx.NodeProto], names: Mapping[str, str]) -> None:
    """Wherever these nodes define or read the tensors, also inside their bodies."""
    for node in nodes:
        for field in (node.input, node.output):
            field[:] = [names.get(name, name) for name in field]
        for body in subgraphs(node):
            own = {each.name for each in itertools.chain(body.input, body.initializer)}
            outer = {old: new for old, new in names.items() if old not in own}
            rename(body.node, outer)
            for info in itertools.chain(body.output, body.value_info):
                info.name = outer.get(info.name, info.name)


def in_order(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Copies of the main graph's nodes, each after those that it reads."""
    protos = {tuple(node.output): node for node in model.graph.node}
    ordered = read_graph(model.graph, opsets_of(model.opset_import), {}).nodes
    return [copy.deepcopy(protos[node.outputs]) for node in ordered]


def needed(model: onnx.ModelProto, names: Iterable[str]) -> set[str]:
    """These tensors, and all that the main graph computes them from."""
    producers = {name: node for node in model.graph.node for name in node.output}
    reached = set(names) - {""}
    pending = list(reached)
    for name in pending:
        earlier = set(names_read([producers[name]]) if name in producers else ()) - reached
        reached |= earlier
        pending += earlier
    return reached


def prune(model: onnx.ModelProto, names: Collection[str]) -> None:
    """Drop the nodes and the initializers that these tensors do not need."""
    graph, wanted = model.graph, needed(model, names)
    unused = {tensor.name for tensor in graph.initializer} - wanted
    retain(graph.node, lambda node: not wanted.isdisjoint(node.output))
    retain(graph.initializer, lambda tensor: tensor.name in wanted)
    retain(graph.sparse_initializer, lambda sparse: sparse.values.name in wanted)
    retain(graph.input, lambda info: info.name not in unused)
    defined = set(names_defined(graph))
    retain(graph.value_info, lambda info: info.name in defined)
    retain(graph.quantization_annotation, lambda note: note.tensor_name in defined)


def computed_from(nodes: Iterable[onnx.NodeProto], names: Iterable[str]) -> set[str]:
    """These tensors, and all that the nodes, which are in order, compute from them."""
    reached = set(names)
    for node in nodes:
        if not reached.isdisjoint(names_read([node])):
            reached.update(filter(None, node.output))
    return reached


def ends(model: onnx.ModelProto) -> set[str]:
    """The outputs, and the tensors that nothing reads, which a user may yet build on."""
    graph = model.graph
    made = {name for node in graph.node for name in node.output}
    made |= {tensor.name for tensor in graph.initializer}
    return (made - set(names_read(graph.node)) - {""}) | {info.name for info in graph.output}


@contextlib.contextmanager
def restored_on_error(model: onnx.ModelProto) -> Iterator[None]:
    """For changes to the nodes, the functions and the opsets, and for added initializers."""
    fields: list[Any] = [model.graph.node, model.functions, model.opset_import]
    saved, count = [copy.deepcopy(list(field)) for field in fields], len(model.graph.initializer)
    try:
        yield
    except BaseException:
        for field, messages in zip(fields, saved):
            replace(field, messages)
        del model.graph.initializer[count:]
        raise


class Emitter:
    """Collects nodes in order, and makes new ones of `opset` under names that are not `taken`."""

    def __init__(self, taken: Iterable[str], opset: int, stem: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.opset = opset
        self._taken, self._stem = set(taken), stem
        self._serials = itertools.count()

    @staticmethod
    def of(model: onnx.ModelProto, stem: str) -> Emitter:
        taken = [*names_defined(model.graph), *(x.name for x in all_nodes(model.graph.node))]
        return Emitter(taken, opsets_of(model.opset_import)[""], stem)

    def fresh(self, name: str) -> str:
        numbered = (f"{name}_{serial}" for serial in self._serials)
        name = next(x for x in itertools.chain([name], numbered) if x not in self._taken)
        self._taken.add(name)
        return name

    def add(self, op_type: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Add a node of one output. An input that is no name becomes a constant."""
        schema = signatures.find(op_type, self.opset)
        if schema is None:
            raise UnsupportedError(
                f"that takes the operator {op_type}, which opset {self.opset} lacks",
                hint="convert the model first, with Builder(model, opset=21)",
            )
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = self.fresh(f"{self._stem}/{op_type}_{next(self._serials)}")
        node = helper.make_node(op_type, names, [output or self.fresh(f"{name}_output_0")], name)
        node.attribute.extend(signatures.attribute(schema, *each) for each in attributes.items())
        self.nodes.append(node)
        return str(node.output[0])

    def constant(self, value: Any) -> str:
        """Python's whole numbers become int64."""
        array = value if isinstance(value, np.ndarray | np.generic) else np.array(value, np.int64)
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(array)))
