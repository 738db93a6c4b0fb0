"""Converting each node of a model.

`onnx.version_converter` cannot serve. It refuses the operators that ONNX Runtime adds to the
standard domain. Downward, it refuses an operator that the older opset lacks, such as Gelu, and the
Split of opset 18. It takes no model over 2 GiB. And it drops the metadata of `value_info`, by which
training tells weights from other constants.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

import onnx
from onnx import helper
from onnx.defs import OpSchema

from benday.errors import Error, ModelError
from benday.onnx_io.builder import editing, inlining, signatures
from benday.onnx_io.builder.editing import Emitter
from benday.onnx_io.builder.opsets.changes import DOWNWARD, UPWARD, Conversion
from benday.onnx_io.builder.opsets.facts import Facts
from benday.onnx_io.file.structure import (
    DEEPEST_NESTING,
    domain_of,
    is_annotation,
    opsets_of,
    subgraphs,
)
from benday.onnx_io.importer.schemas import definition, definition_versions

_OLDEST_SOURCE = 6
_OLDEST_TARGET = 11
"""Of a conversion downward. Before it, most operators take no negative axis or index."""


def convert(model: onnx.ModelProto, target: int) -> None:
    source = opsets_of(model.opset_import)[""]
    hint = f"leave opset out, or export the model again with opset {target}"
    newest = onnx.defs.onnx_opset_version()
    if not _OLDEST_SOURCE <= source <= newest or target < min(source, _OLDEST_TARGET):
        raise ModelError(
            f"cannot convert from opset {source} to {target}: opsets {_OLDEST_SOURCE} to {newest} "
            f"convert to any later one, and to earlier ones down to {_OLDEST_TARGET}",
            hint,
        )
    ends = editing.ends(model)
    try:
        inlining.inline_functions(model)
        if model.functions:
            raise ModelError(f"function {model.functions[0].name!r} has opsets of its own")
        for _ in range(DEEPEST_NESTING):
            nodes = editing.all_nodes(model.graph.node)
            if not any(_needs_expansion(node, source, target) for node in nodes):
                break
            _rewrite(model, source, lambda conversion: _expand(conversion, source, target))
        _rewrite(model, target, lambda conversion: _convert(conversion, source, target))
    except Error as error:
        what = f"cannot convert from opset {source} to {target}: {error.message}"
        raise ModelError(what, hint) from None
    for entry in model.opset_import:
        if not domain_of(entry.domain):
            entry.version = target
    editing.prune(model, ends)
    needed = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)


def _rewrite(model: onnx.ModelProto, opset: int, change: Callable[[Conversion], None]) -> None:
    """`change` emits what takes a node's place, in `opset`."""
    facts, emitter = Facts(model), Emitter.of(model, f"opset{opset}")
    emitter.opset = opset

    def rewritten(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        outer, emitter.nodes = emitter.nodes, []
        with facts.within(graph):
            for old in graph.node:
                node = copy.deepcopy(old)
                for body in subgraphs(node):
                    editing.replace(body.node, rewritten(body))
                try:
                    change(Conversion(node, facts, emitter))
                except Error as error:
                    raise ModelError(f"{editing.describe(old)}: {error.message}") from None
        nodes, emitter.nodes = emitter.nodes, outer
        return nodes

    editing.replace(model.graph.node, rewritten(model.graph))


def _schema(node: onnx.NodeProto, opset: int) -> OpSchema | None:
    return None if domain_of(node.domain) else signatures.find(node.op_type, opset)


def _convert(conversion: Conversion, source: int, target: int) -> None:
    node = conversion.node
    old = _schema(node, source)
    if not domain_of(node.domain):
        table = UPWARD if source < target else DOWNWARD
        versions = range(source + 1, target + 1) if source < target else range(source, target, -1)
        for version in versions:
            if change := table.get((node.op_type, version)):
                change(conversion)
    # ONNX Runtime has operators in the standard domain that no opset lists.
    if old is not None and (new := _schema(node, target)) is not None:
        _fit(node, old, new, conversion.facts)
    conversion.emitter.nodes.append(node)
    for emit in conversion.after:
        emit()


def _fit(node: onnx.NodeProto, old: OpSchema, new: OpSchema, facts: Facts) -> None:
    """Leave out what the new version lacks and the node does not use; refuse what it does use."""
    if old.since_version == new.since_version:
        return
    for name in [each.name for each in node.attribute if each.name not in new.attributes]:
        stated = old.attributes.get(name)
        default = onnx.NodeProto(attribute=[stated.default_value] if stated else [])
        value = editing.attribute(node, name)
        if value == editing.attribute(default, name) or (name == "dilations" and set(value) == {1}):
            editing.set_attribute(node, name, None)
        elif not is_annotation(name):
            raise ModelError(f"it has {name}={value!r:.80}, which that opset lacks")
    while node.input and not node.input[-1]:
        node.input.pop()
    signatures.check(new, node)
    for formals, names in ((new.inputs, node.input), (new.outputs, node.output)):
        for position, name in enumerate(names):
            code = facts.stated_dtype(name)
            type = onnx.TensorProto.DataType.Name(code).lower()
            if code and f"tensor({type})" not in formals[min(position, len(formals) - 1)].types:
                raise ModelError(f"{name!r} holds {type}, which it does not take there")


def _needs_expansion(node: onnx.NodeProto, source: int, target: int) -> bool:
    """GroupNormalization meant something else before opset 21."""
    if _schema(node, source) is None or source < target:
        return False
    return _schema(node, target) is None or (node.op_type == "GroupNormalization" and target < 21)


def _expand(conversion: Conversion, source: int, target: int) -> None:
    """Emit the operator's definition in other operators, if the target lacks it."""
    node, emitter, schema = conversion.node, conversion.emitter, _schema(conversion.node, source)
    if schema is None or not _needs_expansion(node, source, target):
        emitter.nodes.append(node)
        return
    body = onnx.FunctionProto.FromString(_definition(node, schema, source, conversion.facts))
    if not body.node:
        raise ModelError("that opset lacks the operator, and ONNX defines it by no others")
    stem = node.name or node.output[0]
    made = (name for each in body.node for name in each.output if name)
    names = {name: emitter.fresh(f"{stem}/{name}") for name in made}
    names.update(zip(body.input, [*node.input, *[""] * len(body.input)]))
    names.update({formal: name for formal, name in zip(body.output, node.output) if name})
    editing.rename(body.node, names)
    given = {name: stated.default_value for name, stated in schema.attributes.items()}
    given.update({each.name: each for each in node.attribute})
    for each in body.node:
        each.name = emitter.fresh(f"{stem}/{each.op_type}")
        each.metadata_props.extend(node.metadata_props)
        for reference in each.attribute:
            if reference.ref_attr_name:
                name = reference.name
                reference.CopyFrom(given[reference.ref_attr_name])
                reference.name = name
        editing.retain(each.attribute, lambda attribute: bool(attribute.type))
    emitter.nodes += body.node


def _definition(node: onnx.NodeProto, schema: OpSchema, opset: int, facts: Facts) -> bytes:
    version = max((each for each in definition_versions(schema) if each <= opset), default=None)
    types = (
        signatures.tensor_type(facts.dtype(name), facts.shape(name)) if name else onnx.TypeProto()
        for name in node.input
    )
    return b"" if version is None else definition(schema, version, node, types)
