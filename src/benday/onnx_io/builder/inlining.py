"""Putting the nodes of functions and of branches into the main graph."""

from __future__ import annotations

import copy

import onnx
from onnx import inliner

from benday.errors import UnsupportedError
from benday.onnx_io.builder import editing
from benday.onnx_io.builder.lowered import Lowered


def inline_functions(model: onnx.ModelProto) -> None:
    if not model.functions:
        return
    # The inliner serializes what it is given, so it gets the weights' names only.
    bare = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    bare.graph.node.extend(model.graph.node)
    names = [each.name for each in (*model.graph.input, *model.graph.initializer)]
    bare.graph.input.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names))
    try:
        inlined = inliner.inline_local_functions(bare)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise UnsupportedError(
            f"the model's functions cannot be inlined: {error}", hint="export it without functions"
        ) from None
    editing.replace(model.graph.node, inlined.graph.node)
    editing.replace(model.functions, inlined.functions)
    editing.replace(model.opset_import, inlined.opset_import)


def inline_decided_branches(model: onnx.ModelProto, lowered: Lowered) -> bool:
    """Replace each If whose condition is a constant by its branch. Tells whether there was one."""
    emitter, found = editing.Emitter.of(model, "branch"), False
    for node in model.graph.node:
        is_if = editing.qualified(node) == "If" and node.input[0] in lowered
        condition = lowered.constant(node.input[0]) if is_if else None
        if condition is None:
            emitter.nodes.append(node)
            continue
        found, key = True, "then_branch" if condition.item() else "else_branch"
        branch = copy.deepcopy(editing.attribute(node, key))
        stored = {x.name: {"value": x} for x in branch.initializer}
        stored.update({x.values.name: {"sparse_value": x} for x in branch.sparse_initializer})
        own = [*stored, *(name for each in branch.node for name in each.output if name)]
        # Two branches may use the same name, which one graph may not.
        names = {name: emitter.fresh(name) for name in own}
        editing.rename(branch.node, names)
        for name, attributes in stored.items():
            emitter.add("Constant", output=names[name], **attributes)
        for each in branch.node:
            each.name = emitter.fresh(each.name) if each.name else ""
        emitter.nodes += branch.node
        for result, name in zip(branch.output, node.output):
            if name:
                emitter.add("Identity", names.get(result.name, result.name), output=name)
    if found:
        editing.replace(model.graph.node, emitter.nodes)
    return found
